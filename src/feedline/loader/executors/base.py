"""What every executor offers: a function that blocks until its result is there."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Given = TypeVar("Given")
Made = TypeVar("Made")
Answer = TypeVar("Answer")


class Runner(Generic[Given, Made]):
    """Up to `workers` threads call this at once. This one runs the function on the thread that calls."""

    on_threads = True

    def __init__(self, function: Callable[[Given], Made], workers: int) -> None:
        self.function, self.workers = function, workers

    def __call__(self, given: Given) -> Made:
        return self.function(given)

    def on_each_machine(
        self, errand: Callable[[threading.Event], Answer], stop: threading.Event
    ) -> list[Answer]:
        """Call something once wherever workers run, without taking one of them up. `stop` calls it off."""
        return [errand(stop)]

    def describe(self) -> str:
        return f"on {self.workers} threads" if self.workers else "inline"

    def close(self) -> None:
        """Dropping the runner does the same."""
