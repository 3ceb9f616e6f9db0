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
Result = TypeVar("Result")

NEVER_STOP = threading.Event()
"""The `stop` event of work that nobody cancels."""
POLL_SECONDS = 0.02
"""Seconds between checks of a `stop` event, while waiting for something else."""

_PARENT_POLL_SECONDS = 0.25
_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()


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


class DeferredInterrupt:
    """A SIGINT handler that remembers the signal, and passes it to the real handler later."""

    def __init__(self, handler: Any) -> None:
        self._handler, self._pending, self._allowed = handler, False, False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_due = self._allowed or self._pending  # a second Ctrl-C is never deferred
        self._pending = True
        if is_due:
            self.deliver(frame)

    def deliver(self, frame: FrameType | None = None) -> None:
        """Call the real handler, if a signal is pending."""
        if self._pending:
            self._pending = False
            self._handler(signal.SIGINT, frame)

    def call_interruptibly(self, function: Callable[..., object], *arguments: object) -> None:
        """Make a long call, during which Ctrl-C takes effect at once."""
        try:
            self._allowed = True
            self.deliver()
            function(*arguments)
        finally:
            self._allowed = False


@contextmanager
def defer_interrupts() -> Iterator[DeferredInterrupt]:
    """Defer Ctrl-C until the block ends, unless it is pressed twice.

    A lock that is written in Python, as Numba's and filelock's are, stays locked if `KeyboardInterrupt` is
    raised while it is being taken or released.
    """
    is_main = threading.current_thread() is threading.main_thread()  # the only one that handlers run on
    handler = signal.getsignal(signal.SIGINT)
    interrupt = DeferredInterrupt(handler)
    if not (is_main and callable(handler)):
        yield interrupt
        return
    try:
        signal.signal(signal.SIGINT, interrupt)
        yield interrupt
    finally:
        signal.signal(signal.SIGINT, handler)
        interrupt.deliver()


class RestartingIterator(Iterator[Item]):
    """An iterator that goes on after Ctrl-C, which would end a generator for good.

    Args:
        start: Takes the index of an item, and returns a generator of the items from that one on.
    """

    def __init__(self, start: Callable[[int], Generator[Item, None, None]]) -> None:
        self._start, self._count = start, 0
        self._items: Generator[Item, None, None] | None = None

    def __next__(self) -> Item:
        try:
            self._items = self._items or self._start(self._count)
            item = next(self._items)
        except KeyboardInterrupt:
            self._items = None
            raise
        self._count += 1
        return item

    def close(self) -> None:
        """Stop the work that runs ahead, as dropping the iterator does."""
        self._items = self._items or self._start(self._count)
        self._items.close()


def pause(seconds: float, stop: threading.Event) -> None:
    """Sleep, but raise `CancelledError` as soon as `stop` is set."""
    if stop.wait(max(seconds, 0)):
        raise concurrent.futures.CancelledError


def wait_for_result(future: "concurrent.futures.Future[Result]", stop: threading.Event) -> Result:
    """Wait for a future's result. Setting `stop`, or Ctrl-C, cancels it."""
    try:
        while not concurrent.futures.wait([future], POLL_SECONDS).done:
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
            time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


@contextlib.contextmanager
def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Iterator[Result]]:
    """Map a function over items on threads, and give the results in order.

    At most two items for each worker are in progress. With no workers, the caller's thread does it all.
    """

    def results() -> Iterator[Result]:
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


def split_range(rows: range, size: int) -> list[range]:
    """Cut a range into ranges of `size`, of which the last may be shorter."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def drain(queue: deque[Item]) -> list[Item]:
    """Take every item out of a queue that other threads may add to, or drain too."""
    items = []
    with contextlib.suppress(IndexError):
        while True:
            items.append(queue.popleft())
    return items
