"""Waits that another thread can call off."""

import concurrent.futures
import threading
from typing import TypeVar

Answer = TypeVar("Answer")

NEVER = threading.Event()
"""The `stop` of work that nobody calls off."""
GLANCE = 0.02
"""Seconds between looks at a `stop`, while waiting for something else."""


def pause(seconds: float, stop: threading.Event) -> None:
    """A `CancelledError` as soon as `stop` is set."""
    if stop.wait(max(seconds, 0)):
        raise concurrent.futures.CancelledError


def outcome(future: "concurrent.futures.Future[Answer]", stop: threading.Event) -> Answer:
    """The result. `stop` and Ctrl-C cancel the future."""
    try:
        while not concurrent.futures.wait([future], GLANCE).done:
            pause(0, stop)
        return future.result()
    finally:
        future.cancel()
