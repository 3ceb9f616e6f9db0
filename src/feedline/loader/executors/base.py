"""The interface of executors: a function that blocks until its result is there."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Input = TypeVar("Input")
Output = TypeVar("Output")
TaskOutput = TypeVar("TaskOutput")


class BaseExecutor(Generic[Input, Output]):
    """Runs a function for up to `workers` threads at once. This base class runs it on the thread that calls."""

    uses_threads = True

    def __init__(self, function: Callable[[Input], Output], workers: int) -> None:
        self.function, self.workers = function, workers

    def __call__(self, argument: Input) -> Output:
        return self.function(argument)

    def run_on_each_machine(
        self, task: Callable[[threading.Event], TaskOutput], stop: threading.Event
    ) -> list[TaskOutput]:
        """Run a task once on each machine that has workers, without taking up a worker. `stop` cancels it."""
        return [task(stop)]

    def describe(self) -> str:
        return f"on {self.workers} threads" if self.workers else "inline"

    def close(self) -> None:
        """Stop the workers, as dropping the executor also does."""
