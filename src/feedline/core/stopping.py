"""Waits that another thread can call off, and processes that end with their parent."""

import concurrent.futures
import contextlib
import os
import threading
import time
from typing import TypeVar

Answer = TypeVar("Answer")

_SECONDS_BETWEEN_LOOKS = 0.25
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


def exit_with_parent(parent: int) -> None:
    """End this process once the one with that id has ended, however it did. Run it on a daemon thread.

    Waiting on a pipe would be quicker, but on Windows a thread that reads one makes importing NumPy hang.
    """
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    os._exit(1)
