"""What the engine asks of a source of rows."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from feedline.batch.column import Column, Values
from feedline.batch.context import BatchContext
from feedline.core.spec import Array, Spec
from feedline.io.seek_index import SeekIndex
from feedline.ops.python import PythonStep
from feedline.ops.step import Step

_DEFAULT_BLOCK_ROWS = 1024

RowGetter: TypeAlias = Callable[[int], Any]
"""Takes a row that is in range, and returns a NumPy scalar or a view of the stored array."""


class Source(ABC):
    """Rows that can be read by number. A `Table` stores them, and any other source is made of its `children`."""

    columns: Mapping[str, Spec]
    children: Sequence["Source"] = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def reader(self, names: Sequence[str], options: "Options") -> "Reader":
        """Plan the reading of these columns."""

    @abstractmethod
    def origin(self, index: int) -> str | None:
        """Return the file that a row comes from, for messages."""

    @abstractmethod
    def lineage(self, name: str, row: int) -> "Lineage":
        """Trace one row of a column back to the table that stores it."""

    @abstractmethod
    def block_layout(self, block_size: int | None) -> "BlockLayout":
        """Say which rows are stored together. A `block_size`, in rows, overrides the files' own blocks."""

    @property
    def runs_python(self) -> bool:
        """Whether reading calls users' code."""
        return any(child.runs_python for child in self.children)

    @property
    def is_remote(self) -> bool:
        """Whether reading may fetch files."""
        return any(child.is_remote for child in self.children)

    def name_sample(self, row: int) -> str:
        """Return what messages call a row, as in `sample 3 (cats/1.jpg)`."""
        origin = self.origin(row)
        return f"sample {row} ({origin})" if origin else f"sample {row}"

    def remote_files(self, names: Sequence[str], indices: Array) -> list["RemoteFile"]:
        """List the files that reading these columns and rows is sure to need, so that they can be prefetched."""
        return []

    def make_row_getter(self, name: str) -> "RowGetter | None":
        """Return a quick way to read one row of a column, if it is an array in memory."""
        return None

    def find_random(self) -> str | None:
        """Describe, for a message, the first thing that may make a row differ between epochs."""
        return next(filter(None, (child.find_random() for child in self.children)), None)

    def locate_rows(self) -> "StoredRows":
        """Find where the rows are stored, through every `select` and `concat`."""
        return self.children[0].locate_rows()

    def tables(self) -> Iterator["Table"]:
        """Yield the tables that this source reads, in order."""
        if isinstance(self, Table):
            yield self
        for child in self.children:
            yield from child.tables()


class Table(Source):
    """Stored rows. A subclass sets `columns` and `title`, and defines `__len__`, `read` and `identity`."""

    title: str
    """What `explain` calls the table."""
    values: Any = None
    """The rows, if they are objects that the user holds and could edit."""
    blocks: Sequence[Sequence[int]] = ()
    """For each file, how many rows are in each part that is read whole. Empty if random access is cheap."""

    @abstractmethod
    def read(self, name: str, indices: Array) -> Values:
        """Read one column at int64 indices that are in range. A bad row raises `RowError`."""

    @abstractmethod
    def identity(self) -> str:
        """Return text that changes whenever anything that was read at opening does.

        It need not cover `values`, nor files that are read row by row as `Files`: a cache checks those itself.
        """

    def __str__(self) -> str:
        return self.title

    def get_class_names(self, name: str) -> Sequence[str] | None:
        """Return the class names that the files give to the numbers in a column, if there are any."""
        return None

    def describe_rows(self) -> object:
        """Return plain values that identify these rows, and that survive moving or correcting the files."""
        return len(self)

    def list_files(self) -> list[str] | None:
        """Return the path of each row's image, if each row is a file of its own."""
        return None

    def identify_images(self) -> list[str] | None:
        """Return text for each row that is equal for the rows of one image, if that is known."""
        return self.list_files()

    def reader(self, names: Sequence[str], options: "Options") -> "Reader":
        def read(context: BatchContext) -> dict[str, Column]:
            with context.timer("read"), context.error_context():
                return {
                    name: Column(self.read(name, context.indices), self.columns[name].layout)
                    for name in names
                }

        def explain() -> list[str]:
            columns = ", ".join(f"{name} ({self.columns[name]})" for name in names)
            return [f"read {self.title}: {columns}"] if names else []

        return FunctionReader(read, explain)

    def origin(self, index: int) -> str | None:
        return None

    def lineage(self, name: str, row: int) -> "Lineage":
        return Lineage(self, name, row)

    def locate_rows(self) -> "StoredRows":
        return StoredRows([self], None)

    def block_layout(self, block_size: int | None) -> "BlockLayout":
        files: Sequence[Sequence[int] | Array] = self.blocks
        if block_size or not files:
            size = min(block_size or _DEFAULT_BLOCK_ROWS, max(len(self), 1))
            files = [np.diff(np.r_[0:rows:size, rows]) for rows in map(sum, self.blocks or [[len(self)]])]
        sizes = np.concatenate([np.asarray(blocks, np.int64) for blocks in files])
        return BlockLayout(sizes, np.repeat(np.arange(len(files)), [*map(len, files)]))


@dataclass(frozen=True)
class Options:
    """How to plan a reader. None of these changes more than the last bits of a float."""

    fuse: bool = True
    exact: bool = False
    """Later steps read the result and could magnify the last bit of a float, so fusion may not change it."""
    seek_index: SeekIndex | None = None
    takes_views: bool = False
    """Whatever reads the result can take images where they were decoded."""


class Reader(Protocol):
    """A source that has been planned for some of its columns. Threads share it."""

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        """Read the rows `context.indices`, of which there is at least one."""

    def explain(self) -> list[str]:
        """Return lines for `Loader.explain`."""


@dataclass(frozen=True)
class FunctionReader:
    """A `Reader` made of two functions."""

    read: Callable[[BatchContext], dict[str, Column]]
    explain: Callable[[], list[str]]

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        return self.read(context)


class Lineage(NamedTuple):
    """Where a value is stored, and every step that it has been through since."""

    table: Table
    name: str
    row: int
    steps: tuple[Step, ...] = ()


class StoredRows(NamedTuple):
    """The rows of a source, as rows of its tables."""

    tables: Sequence[Table]
    indices: Array | None
    """Indices into the tables laid end to end. None stands for every row, in order."""


class BlockLayout(NamedTuple):
    """Which rows are stored together, and so are cheapest to read together."""

    sizes: Array
    """The number of rows in each block."""
    files: Array
    """The number of the file that holds each block."""
    rows: Array | None = None
    """The row numbers, block after block. None if the rows are in that order already."""


def load_columns(
    read: Callable[[BatchContext], dict[str, Column]], context: BatchContext, keeps_views: bool = False
) -> dict[str, Column]:
    """Call a reader, and load its columns into arrays or lists. Their rows may differ in shape.

    With `keeps_views`, images that need no border stay where they were decoded.
    """
    with context.error_context():
        return {
            name: column if keeps_views and column.is_bare_views else column.load(context.buffers)
            for name, column in read(context).items()
        }


def describe_random(step: Step) -> str:
    """Return what `Source.find_random` says of a random step."""
    if not any(isinstance(inner, PythonStep) for inner in step.iter_steps()):
        return f"{step.id.title}, which is random"
    return (
        f"{step.id.title}, which may be random. If a function always gives the same output, declare that with "
        "fl.not_random"
    )


class RemoteFile(Protocol):
    """A remote file and its local copy. Once unpickled, it stands for the copy on that machine."""

    @property
    def known_size(self) -> int | None:
        """The size in bytes, or None if the store would have to be asked."""

    @property
    def cache_bytes(self) -> int:
        """The capacity, in bytes, of the cache that holds the copy."""

    def look_up(self) -> None:
        """Ask the store for the size and version, unless they are known."""

    def fetch(self, stop: threading.Event) -> None:
        """Make the copy, unless it is there."""

    def keep(self) -> None:
        """Mark the copy as needed soon, so that others are evicted first."""

    def finish(self, age: float) -> None:
        """Release the copy, and have it evicted as if it was last used `age` seconds ago."""


class Fetch(NamedTuple):
    """One download of a remote file, for the loader's statistics."""

    copy: str
    """Names the file and the machine."""
    size: int
    cache_bytes: int
    """The capacity of the cache. It is in bytes, as `size` is."""
    epoch: int


_fetch_log: ContextVar[tuple[list[Fetch], int] | None] = ContextVar("fetch_log", default=None)


@contextmanager
def counting_fetches(fetches: list[Fetch], epoch: int) -> Iterator[None]:
    """Append to `fetches` every download that this thread makes inside the block."""
    token = _fetch_log.set((fetches, epoch))
    try:
        yield
    finally:
        _fetch_log.reset(token)


def count_fetch(copy: str, size: int, capacity: int) -> None:
    """Report a download to `counting_fetches`, if that is under way."""
    if log := _fetch_log.get():
        fetches, epoch = log
        fetches.append(Fetch(copy, size, capacity, epoch))
