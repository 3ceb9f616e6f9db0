"""What the planner asks of a source."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from feedline.batch.column import Column, Values
from feedline.batch.samples import Samples
from feedline.core.spec import Array, Spec
from feedline.formats.jpeg.index import SeekIndex
from feedline.steps.step import Step


@dataclass(frozen=True)
class Options:
    """How to plan. None of these changes a value."""

    fuse: bool = True
    exact: bool = False
    """Later steps read the result and could magnify the last bit of a float, so fusion may not change it."""
    seek_index: SeekIndex | None = None


class Reader(Protocol):
    """A source made ready to give some of its columns. Threads share it."""

    def __call__(self, samples: Samples) -> dict[str, Column]:
        """The rows `samples.indices`, of which there is at least one."""

    def explain(self) -> list[str]: ...


class Source(ABC):
    """Rows that can be read by number. Most sources are a `Table`; the others wrap another source."""

    columns: Mapping[str, Spec]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def reader(self, names: Sequence[str], options: Options) -> Reader: ...

    @abstractmethod
    def origin(self, index: int) -> str | None:
        """The file that a row comes from, for messages."""

    @property
    @abstractmethod
    def runs_python(self) -> bool:
        """Whether reading calls users' code."""

    def recipe(self) -> object:
        """All that the rows depend on, for a `Fingerprinter`. A `ValueError` if that cannot be known."""
        raise ValueError(f"there is no telling when the rows of {self} change")

    def random_step(self) -> Step | None:
        """The first step that is random, or not declared otherwise."""
        return None


class Table(Source):
    """Stored rows. A subclass sets `columns`, and gives its length, a title and `read`."""

    title: str
    """What `explain` calls it."""

    @abstractmethod
    def read(self, name: str, indices: Array) -> Values:
        """One column at int64 indices that are in range. A bad row is a `RowError`."""

    def __str__(self) -> str:
        return self.title

    def identity(self) -> str | None:
        """Text that differs whenever the rows could, or None if that cannot be known."""
        return None

    def recipe(self) -> object:
        if (identity := self.identity()) is None:
            return super().recipe()
        return identity, len(self), tuple(self.columns.items())

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        return _TableReader(self, names)

    def origin(self, index: int) -> str | None:
        return None

    @property
    def runs_python(self) -> bool:
        return False


@dataclass(frozen=True)
class _TableReader:
    table: Table
    names: Sequence[str]

    def __call__(self, samples: Samples) -> dict[str, Column]:
        with samples.timing("read"), samples.blaming():
            return {
                name: Column(self.table.read(name, samples.indices), self.table.columns[name].layout)
                for name in self.names
            }

    def explain(self) -> list[str]:
        read = ", ".join(f"{name} ({self.table.columns[name]})" for name in self.names)
        return [f"read {self.table.title}: {read}"] if read else []
