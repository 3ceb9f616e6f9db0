"""The interface of executors: a function that blocks until its result is there."""

import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Input = TypeVar("Input")
Output = TypeVar("Output")
TaskOutput = TypeVar("TaskOutput")


class BaseExecutor(Generic[Input, Output]):
    """Runs a function for up to `workers` threads at once. This base class runs it on the thread that calls."""

    uses_threads = True
    machines: Sequence[int] = (0,)
    """For each CPU that may run a worker, the number of its machine."""

    def __init__(self, function: Callable[[Input], Output], workers: int) -> None:
        self.function, self.workers = function, workers

    def __call__(self, argument: Input) -> Output:
        return self.function(argument)

    def call_on(self, machine: int, argument: Input) -> Output:
        """Run the function on one machine, or on any other if that has died."""
        return self(argument)

    def run_beside_workers(
        self, machine: int, task: Callable[[threading.Event], TaskOutput], stop: threading.Event
    ) -> TaskOutput | None:
        """Run a task on a machine, without taking up a worker. `stop` cancels it."""
        return task(stop)

    def describe(self) -> str:
        return f"on {self.workers} threads" if self.workers else "inline"

    def close(self) -> None:
        """Stop the workers, as dropping the executor also does."""
