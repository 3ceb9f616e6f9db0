"""Locks that survive Ctrl-C and forks, waits that can be cancelled, and an ordered map over threads."""

import _thread
import concurrent.futures
import contextlib
import itertools
import os
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

Item = TypeVar("Item")
_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()

Answer = TypeVar("Answer")

_SECONDS_BETWEEN_LOOKS = 0.25
NEVER = threading.Event()
"""The `stop` of work that nobody calls off."""
GLANCE = 0.02
"""Seconds between looks at a `stop`, while waiting for something else."""

Mapped = TypeVar("Mapped")


class Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that neither Ctrl-C nor a fork leaves held.

    Python 3.14 may raise `KeyboardInterrupt` between taking a plain lock and entering its `with` block. A forked
    child finds this one free, since the thread that held it is not there to release it.
    """

    def __init__(self) -> None:
        _locks.add(self)

    def __enter__(self) -> bool:  # type: ignore[override]
        was_held = self._is_owned()  # type: ignore[attr-defined]
        try:
            return self.acquire()
        except BaseException:
            if not was_held and self._is_owned():  # type: ignore[attr-defined]
                self.release()
            raise


def _free_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # as logging does with its own


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)


class HeldInterrupt:
    """A handler of SIGINT that stands in for another, and passes the signal on later."""

    def __init__(self, handler: Any) -> None:
        self._handler, self._pending, self._allowed = handler, False, False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_due, self._pending = self._allowed or self._pending, True
        if is_due:
            self.pass_on(frame)

    def pass_on(self, frame: FrameType | None = None) -> None:
        if self._pending:
            self._pending = False
            self._handler(signal.SIGINT, frame)

    def allowing(self, function: Callable[..., object], *arguments: object) -> None:
        """Make a long call, which Ctrl-C may stop."""
        try:
            self._allowed = True
            self.pass_on()
            function(*arguments)
        finally:
            self._allowed = False


@contextmanager
def uninterrupted() -> Iterator[HeldInterrupt]:
    """Ctrl-C takes effect when the block ends, or at once if it is pressed again.

    A lock that is written in Python, as Numba's and filelock's are, stays locked if `KeyboardInterrupt` is
    raised while it is being taken or released.
    """
    is_main = threading.current_thread() is threading.main_thread()  # the only one that handlers run on
    held = HeldInterrupt(handler := signal.getsignal(signal.SIGINT))
    if not (is_main and callable(handler)):
        yield held
        return
    try:
        signal.signal(signal.SIGINT, held)
        yield held
    finally:
        signal.signal(signal.SIGINT, handler)
        held.pass_on()


class Restarting(Iterator[Item]):
    """An iterator that goes on after Ctrl-C, which would end a generator for good.

    Args:
        start: Makes a generator of the items from this one on, counted from 0.
    """

    def __init__(self, start: Callable[[int], Generator[Item, None, None]]) -> None:
        self._start, self._given = start, 0
        self._items: Generator[Item, None, None] | None = None

    def __next__(self) -> Item:
        try:
            self._items = self._items or self._start(self._given)
            item = next(self._items)
        except KeyboardInterrupt:
            self._items = None
            raise
        self._given += 1
        return item

    def close(self) -> None:
        """Stop the work that runs ahead, as dropping the iterator does."""
        self._items = self._items or self._start(self._given)
        self._items.close()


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


@contextlib.contextmanager
def ordered_map(
    function: Callable[[Item], Mapped], items: Iterable[Item], workers: int
) -> Iterator[Iterator[Mapped]]:
    """Results in order, with two items a worker in hand at most. With no workers, the caller's thread does it all."""

    def results() -> Iterator[Mapped]:
        futures = (pool.submit(function, item) for item in items)
        ahead = deque(itertools.islice(futures, 2 * workers))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(itertools.islice(futures, 1))

    pool = ThreadPoolExecutor(max(workers, 1), "feedline")
    try:
        yield results() if workers else map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


def chunks(rows: range, size: int) -> list[range]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def drain(queue: deque[Item]) -> list[Item]:
    """Take every item out of a queue that other threads may add to, or drain too."""
    items = []
    with contextlib.suppress(IndexError):
        while True:
            items.append(queue.popleft())
    return items
