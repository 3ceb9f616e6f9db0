"""Keeping Ctrl-C and forks from leaving a lock held for good, or ending an iterator."""

import _thread
import os
import signal
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

Item = TypeVar("Item")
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
