"""What the engine asks of a source of rows."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from feedline.batch.column import Column, Values
from feedline.batch.context import BatchContext
from feedline.core.spec import Array, Spec
from feedline.io.seek_index import SeekIndex
from feedline.ops.python import PythonStep
from feedline.ops.step import Step

_ROWS_IN_A_PLAIN_BLOCK = 1024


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


@dataclass(frozen=True)
class Options:
    """How to plan. None of these changes a value."""

    fuse: bool = True
    exact: bool = False
    """Later steps read the result and could magnify the last bit of a float, so fusion may not change it."""
    seek_index: SeekIndex | None = None


class Reader(Protocol):
    """A source made ready to give some of its columns. Threads share it."""

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        """The rows `samples.indices`, of which there is at least one."""

    def explain(self) -> list[str]: ...


def loaded(read: Callable[[BatchContext], dict[str, Column]], context: BatchContext) -> dict[str, Column]:
    """What a reader gives, as arrays or lists, whose rows may differ in shape."""
    with context.error_context():
        return {name: column.load(context.buffers) for name, column in read(context).items()}


class Lineage(NamedTuple):
    """A stored value, and every step since."""

    table: "Table"
    name: str
    row: int
    steps: tuple[Step, ...] = ()


class StoredRows(NamedTuple):
    """The rows of a source, as rows of its tables."""

    tables: Sequence["Table"]
    indices: Array | None
    """They count on from one table into the next. None stands for every row, in order."""


class BlockLayout(NamedTuple):
    """Which rows are stored together."""

    sizes: Array
    files: Array
    """For each block."""
    rows: Array | None = None
    """Those of one block after another. None if that is their order anyway."""


class Source(ABC):
    """Rows that can be read by number. A `Table` stores them, and any other source is made of its `children`."""

    columns: Mapping[str, Spec]
    children: Sequence["Source"] = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def reader(self, names: Sequence[str], options: Options) -> Reader: ...

    @abstractmethod
    def origin(self, index: int) -> str | None:
        """The file that a row comes from, for messages."""

    @abstractmethod
    def lineage(self, name: str, row: int) -> Lineage: ...

    @abstractmethod
    def block_layout(self, block_size: int | None) -> BlockLayout:
        """With a `block_size`, files are cut into blocks of that many rows in place of their own."""

    @property
    def runs_python(self) -> bool:
        """Whether reading calls users' code."""
        return any(child.runs_python for child in self.children)

    @property
    def is_remote(self) -> bool:
        """Whether reading may fetch files."""
        return any(child.is_remote for child in self.children)

    def remote_files(self, names: Sequence[str], indices: Array) -> list[RemoteFile]:
        """Those that reading these columns and rows is sure to need, so that they can be fetched ahead."""
        return []

    def find_random(self) -> str | None:
        """Words for the first thing that makes a row differ between epochs, or may do so, with a remedy."""
        return next(filter(None, (child.find_random() for child in self.children)), None)

    def locate_rows(self) -> StoredRows:
        """Where its rows are stored, through every `select` and `concat`."""
        return self.children[0].locate_rows()

    def tables(self) -> Iterator["Table"]:
        """The tables that it reads, in order."""
        if isinstance(self, Table):
            yield self
        for child in self.children:
            yield from child.tables()


class Table(Source):
    """Stored rows. A subclass sets `columns`, and gives its length, a title and `read`."""

    title: str
    """What `explain` calls it."""
    values: Any = None
    """The rows, if they are objects that the user holds and could edit."""
    blocks: Sequence[Sequence[int]] = ()
    """For each file, the rows in each part that is read as a whole. Empty if any row is as cheap as the next."""

    @abstractmethod
    def read(self, name: str, indices: Array) -> Values:
        """One column at int64 indices that are in range. A bad row is a `RowError`."""

    def __str__(self) -> str:
        return self.title

    def classes_of(self, name: str) -> Sequence[str] | None:
        """The names of the numbers in a column, if the files have some for it."""
        return None

    @abstractmethod
    def identity(self) -> str:
        """Text that differs whenever what was read at opening does.

        It need not cover `values`, nor files that are read row by row as `Files`: a cache looks at those itself.
        """

    def locate_rows(self) -> StoredRows:
        return StoredRows([self], None)

    def describe_rows(self) -> object:
        """Plain values that tell these rows from others. They stay the same when files are moved or corrected."""
        return len(self)

    def list_files(self) -> list[str] | None:
        """The path of each row's image, if rows are files of their own."""
        return None

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        return _TableReader(self, names)

    def origin(self, index: int) -> str | None:
        return None

    def lineage(self, name: str, row: int) -> Lineage:
        return Lineage(self, name, row)

    def block_layout(self, block_size: int | None) -> BlockLayout:
        files: Sequence[Sequence[int] | Array] = self.blocks
        if block_size or not files:
            size = min(block_size or _ROWS_IN_A_PLAIN_BLOCK, max(len(self), 1))
            files = [np.diff(np.r_[0:rows:size, rows]) for rows in map(sum, self.blocks or [[len(self)]])]
        sizes = np.concatenate([np.asarray(blocks, np.int64) for blocks in files])
        return BlockLayout(sizes, np.repeat(np.arange(len(files)), [*map(len, files)]))


@dataclass(frozen=True)
class _TableReader:
    table: Table
    names: Sequence[str]

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        with context.timing("read"), context.error_context():
            return {
                name: Column(self.table.read(name, context.indices), self.table.columns[name].layout)
                for name in self.names
            }

    def explain(self) -> list[str]:
        read = ", ".join(f"{name} ({self.table.columns[name]})" for name in self.names)
        return [f"read {self.table.title}: {read}"] if read else []


def describe_random(step: Step) -> str:
    """What `Source.find_random` says of a random step."""
    if not any(isinstance(inner, PythonStep) for inner in step.within()):
        return f"{step.id.title}, which is random"
    return (
        f"{step.id.title}, which may be random. If a function always gives the same output, declare that with "
        "fl.not_random"
    )
