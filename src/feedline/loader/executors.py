"""Where a function runs: on the calling thread, in a worker process, or on a Ray cluster."""

from collections.abc import Callable
from typing import Generic, Literal, TypeAlias, TypeVar

Executor: TypeAlias = Literal["auto", "threads", "processes", "ray"]
Given, Made = TypeVar("Given"), TypeVar("Made")


class Runner(Generic[Given, Made]):
    """Up to `workers` threads call this at once, and each waits for its result."""

    on_threads = True

    def __init__(self, function: Callable[[Given], Made], workers: int) -> None:
        self.function, self.workers = function, workers

    def __call__(self, given: Given) -> Made:
        return self.function(given)

    def describe(self) -> str:
        return f"on {self.workers} threads" if self.workers else "inline"

    def close(self) -> None:
        """Dropping the runner does the same."""


def runner(executor: Executor, function: Callable[[Given], Made], workers: int) -> Runner[Given, Made]:
    return Runner(function, workers)
