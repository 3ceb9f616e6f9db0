"""Files that are copied to a machine before their rows are read, and the count of those copies."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Protocol


class RemoteFile(Protocol):
    """It can be pickled, and then stands for the copy on the machine where it is loaded."""

    @property
    def known_size(self) -> int | None:
        """None if the store would have to be asked."""

    @property
    def room(self) -> int:
        """Bytes in the cache that holds the copy."""

    def look_up(self) -> None:
        """Ask the store for the size and version, unless they are known."""

    def fetch(self, stop: threading.Event) -> None:
        """Make the copy, unless it is there."""

    def keep(self) -> None:
        """It is needed soon, so other copies should be evicted first."""

    def finish(self, age: float) -> None:
        """Let go of the copy, and have it evicted as if last used so many seconds ago."""


class Fetch(NamedTuple):
    copy: str
    """Names the file and the machine."""
    size: int
    room: int
    epoch: int


_ledger: ContextVar[tuple[list[Fetch], int] | None] = ContextVar("ledger", default=None)


@contextmanager
def counting_fetches(fetches: list[Fetch], epoch: int) -> Iterator[None]:
    """Add to a list those that this thread makes."""
    token = _ledger.set((fetches, epoch))
    try:
        yield
    finally:
        _ledger.reset(token)


def count_fetch(copy: str, size: int, room: int) -> None:
    if ledger := _ledger.get():
        fetches, epoch = ledger
        fetches.append(Fetch(copy, size, room, epoch))
