"""Sources made of other sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from feedline.batch.column import Column, merge
from feedline.batch.deferred import take
from feedline.batch.samples import Samples
from feedline.core.spec import Array, Spec
from feedline.plan.remote import RemoteFile
from feedline.plan.source import BlockLayout, Lineage, Options, Reader, Source, StoredRows


class Wrapper(Source):
    """By default it has the rows and columns of `source`."""

    def __init__(self, source: Source, *others: Source) -> None:
        self.source, self.children, self.columns = source, (source, *others), source.columns

    def __len__(self) -> int:
        return len(self.source)

    def origin(self, index: int) -> str | None:
        return self.source.origin(index)

    def lineage(self, name: str, row: int) -> Lineage:
        return next(child for child in self.children if name in child.columns).lineage(name, row)

    def block_layout(self, block_size: int | None) -> BlockLayout:
        return self.source.block_layout(block_size)

    def remote_files(self, names: Sequence[str], indices: Array) -> list[RemoteFile]:
        wanted = ((child, [name for name in names if name in child.columns]) for child in self.children)
        return [file for child, its in wanted if its for file in child.remote_files(its, indices)]


class Selected(Wrapper):
    """Some rows of a source, in any order."""

    def __init__(self, source: Source, indices: Array) -> None:
        if isinstance(source, Selected):
            indices, source = source.indices[indices], source.source
        super().__init__(source)
        self.indices: Array = indices

    def __len__(self) -> int:
        return len(self.indices)

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        return _SelectedReader(self.source.reader(names, options), self.indices)

    def origin(self, index: int) -> str | None:
        return self.source.origin(int(self.indices[index]))

    def lineage(self, name: str, row: int) -> Lineage:
        return self.source.lineage(name, int(self.indices[row]))

    def block_layout(self, block_size: int | None) -> BlockLayout:
        sizes, files, rows = self.source.block_layout(block_size)
        stored_at = self.indices if rows is None else np.argsort(rows)[self.indices]
        blocks = np.searchsorted(np.cumsum(sizes), stored_at, side="right")
        return BlockLayout(
            np.bincount(blocks, minlength=len(sizes)), files, np.argsort(blocks, kind="stable")
        )

    def remote_files(self, names: Sequence[str], indices: Array) -> list[RemoteFile]:
        return self.source.remote_files(names, self.indices[indices])

    def locate_rows(self) -> StoredRows:
        tables, indices = self.source.locate_rows()
        return StoredRows(tables, self.indices if indices is None else indices[self.indices])


@dataclass(frozen=True)
class _SelectedReader:
    inner: Reader
    indices: Array

    def __call__(self, samples: Samples) -> dict[str, Column]:
        return self.inner(samples.at(take(self.indices, samples.indices)))

    def explain(self) -> list[str]:
        return self.inner.explain()


class Concatenated(Source):
    """The rows of one source, then those of the next. `columns` covers them all."""

    def __init__(self, sources: Sequence[Source], columns: Mapping[str, Spec]) -> None:
        nested = (each.children if isinstance(each, Concatenated) else [each] for each in sources)
        self.children = [part for parts in nested for part in parts]
        self.starts = np.cumsum([0, *map(len, self.children)])
        self.columns = columns

    def __len__(self) -> int:
        return int(self.starts[-1])

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        return _ConcatenatedReader(
            [part.reader(names, options) for part in self.children], self.starts, names
        )

    def origin(self, index: int) -> str | None:
        part, row = self._located(index)
        return part.origin(row)

    def lineage(self, name: str, row: int) -> Lineage:
        part, row = self._located(row)
        return part.lineage(name, row)

    def block_layout(self, block_size: int | None) -> BlockLayout:
        layouts = [part.block_layout(block_size) for part in self.children]
        first_files = np.cumsum([0, *(each.files.max(initial=-1) + 1 for each in layouts)])
        sizes = np.concatenate([each.sizes for each in layouts])
        files = np.concatenate(
            [each.files + first for each, first in zip(layouts, first_files, strict=False)]
        )
        if all(each.rows is None for each in layouts):
            return BlockLayout(sizes, files)
        rows = [
            start + (np.arange(len(part)) if each.rows is None else each.rows)
            for part, each, start in zip(self.children, layouts, self.starts, strict=False)
        ]
        return BlockLayout(sizes, files, np.concatenate(rows))

    def remote_files(self, names: Sequence[str], indices: Array) -> list[RemoteFile]:
        owners = np.searchsorted(self.starts, indices, side="right") - 1
        return [
            file
            for owner in dict.fromkeys(owners.tolist())
            for file in self.children[owner].remote_files(
                names, indices[owners == owner] - self.starts[owner]
            )
        ]

    def locate_rows(self) -> StoredRows:
        parts = [part.locate_rows() for part in self.children]
        tables = [table for part in parts for table in part.tables]
        if all(part.indices is None for part in parts):
            return StoredRows(tables, None)
        indices, start = [], 0
        for part in parts:
            length = sum(map(len, part.tables))
            indices.append(start + (np.arange(length) if part.indices is None else part.indices))
            start += length
        return StoredRows(tables, np.concatenate(indices))

    def _located(self, index: int) -> tuple[Source, int]:
        owner = int(np.searchsorted(self.starts, index, side="right")) - 1
        return self.children[owner], index - int(self.starts[owner])


@dataclass(frozen=True)
class _ConcatenatedReader:
    parts: Sequence[Reader]
    starts: Array
    names: Sequence[str]

    def __call__(self, samples: Samples) -> dict[str, Column]:
        owners = np.searchsorted(self.starts, samples.indices, side="right") - 1
        neighbours = None if samples.neighbours is None else self._within(owners, samples.neighbours)
        inner = samples.at(samples.indices - self.starts[owners], neighbours)
        return read_by_owner(self.parts, owners, inner, self.names)

    def _within(self, owners: Array, neighbours: Array) -> Array:
        """Those in each sample's own part, as that numbers them, and repeated to take the others' places."""
        start, stop = self.starts[owners, None], self.starts[owners + 1, None]
        inside = (start <= neighbours) & (neighbours < stop)
        kept = np.take_along_axis(neighbours - start, np.argsort(~inside, axis=1, kind="stable"), axis=1)
        return np.take_along_axis(kept, np.arange(kept.shape[1]) % inside.sum(axis=1, keepdims=True), axis=1)

    def explain(self) -> list[str]:
        return listed_plans("concat", self.parts)


def read_by_owner(
    parts: Sequence[Reader], owners: Array, samples: Samples, names: Sequence[str]
) -> dict[str, Column]:
    """Each sample from the part that has its number in `owners`."""
    pieces = []
    for owner in sorted(set(owners.tolist())):
        rows = np.flatnonzero(owners == owner)
        pieces.append((rows, parts[owner](samples.take(rows))))
    with samples.blaming():
        return {
            name: merge([(rows, columns[name]) for rows, columns in pieces], samples.buffers).adopted()
            for name in names
        }


def listed_plans(heading: str, parts: Sequence[Reader]) -> list[str]:
    lines = [f"{heading}:"]
    for first, *rest in filter(None, (part.explain() for part in parts)):
        lines += [f"  - {first}", *(f"    {line}" for line in rest)]
    return lines


class Joined(Wrapper):
    """The columns of two sources of one length, which have no name in common."""

    def __init__(self, left: Source, right: Source) -> None:
        super().__init__(left, right)
        self.columns = {**left.columns, **right.columns}

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        wanted = [(side, [name for name in names if name in side.columns]) for side in self.children]
        return _JoinedReader([side.reader(its_names, options) for side, its_names in wanted if its_names])


@dataclass(frozen=True)
class _JoinedReader:
    sides: Sequence[Reader]

    def __call__(self, samples: Samples) -> dict[str, Column]:
        return {name: column for side in self.sides for name, column in side(samples).items()}

    def explain(self) -> list[str]:
        return [line for side in self.sides for line in side.explain()]
