"""Sources made of other sources: selections, concatenations, joins and mosaics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from feedline.batch.column import Column, merge
from feedline.batch.context import BatchContext, Draws
from feedline.batch.lazy import take
from feedline.core.errors import SampleError
from feedline.core.spec import Array, ObjectsSpec, Spec
from feedline.engine.source import (
    BlockLayout,
    Lineage,
    Options,
    Reader,
    RemoteFile,
    Source,
    StoredRows,
    describe_random,
)
from feedline.ops.branching import RoutedStep
from feedline.ops.mosaic import Parties, PartnerStep
from feedline.ops.step import Step

_MAX_REDRAWS = 16
_FIRST_POSITION = 2**62  # of partners, and so past any epoch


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

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        return self.inner(context.at(take(self.indices, context.indices)))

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

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        owners = np.searchsorted(self.starts, context.indices, side="right") - 1
        neighbours = None if context.neighbours is None else self._within(owners, context.neighbours)
        inner = context.at(context.indices - self.starts[owners], neighbours)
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
    parts: Sequence[Reader], owners: Array, context: BatchContext, names: Sequence[str]
) -> dict[str, Column]:
    """Each sample from the part that has its number in `owners`."""
    pieces = []
    for owner in sorted(set(owners.tolist())):
        rows = np.flatnonzero(owners == owner)
        pieces.append((rows, parts[owner](context.take(rows))))
    with context.error_context():
        return {
            name: merge([(rows, columns[name]) for rows, columns in pieces], context.buffers).to_numpy()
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

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        return {name: column for side in self.sides for name, column in side(context).items()}

    def explain(self) -> list[str]:
        return [line for side in self.sides for line in side.explain()]


class Partnered(Wrapper):
    """A partner has a position of its own, hashed from its sample's. That gives it its row and all its draws.

    `scales` names the image and its targets, with how many times the image's size each is.
    """

    def __init__(self, source: Source, step: PartnerStep, scales: Mapping[str, int]) -> None:
        super().__init__(source)
        self.step, self.scales = step, scales
        self.columns = {
            **source.columns,
            **step.op._specs({name: source.columns[name] for name in scales}, scales),
        }

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        if not (joined := [name for name in names if name in self.scales]):
            return self.source.reader(names, options)
        if self.step.op._looks_at_objects:
            joined += [name for name in self.scales if isinstance(self.columns[name], ObjectsSpec)]
        inner = self.source.reader([*dict.fromkeys([*names, *joined])], replace(options, exact=True))
        return _PartneredReader(self, inner, names, joined)

    def steps_on(self, name: str) -> tuple[Step, ...]:
        """Its own, if that makes the column anew."""
        if name not in self.scales:
            return ()
        return (replace(self.step, inputs=(self.source.columns[name],), outputs=(self.columns[name],)),)

    def lineage(self, name: str, row: int) -> Lineage:
        earlier = self.source.lineage(name, row)
        return earlier._replace(steps=earlier.steps + self.steps_on(name))

    def find_random(self) -> str:
        return describe_random(self.step)


@dataclass(frozen=True)
class _PartneredReader:
    source: Partnered
    inner: Reader
    names: Sequence[str]
    joined: Sequence[str]

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        step = self.source.step
        with context.timing(step.heading):
            draws = context.draws(step.id.key)
            taken, drawn = step.op._draw(draws)
            others = [_FIRST_POSITION + draws.integers(0, 2**53) for _ in range(taken.shape[1] - 1)]
            positions, (owners, seats) = np.column_stack([context.positions, *others])[taken], taken.nonzero()
            parties = Parties(owners, np.flatnonzero(seats == 0), drawn[taken])
            if step.op._first:
                choices = context.choices.setdefault(step.id.key, {})
                choices.update(zip(positions.tolist(), parties.drawn, strict=True))
            columns = self._read(context, parties, positions)
            with context.error_context(step.id.title):
                joined = {name: columns[name] for name in self.joined}
                made = step.op._joined(joined, self.source.scales, parties, context.buffers)
            return {
                name: made[name] if name in made else columns[name].take(parties.firsts)
                for name in self.names
            }

    def _read(self, context: BatchContext, parties: Parties, positions: Array) -> dict[str, Column]:
        redraws, offsets = np.zeros_like(positions), (context.rows - context.indices)[parties.owners]
        near = None if context.neighbours is None else context.neighbours[parties.owners]
        while True:
            draws = Draws(0, positions + redraws)
            if near is None and context.eligible is not None:
                first, stop = np.searchsorted(context.eligible, [offsets, offsets + len(self.source)])
                indices = context.eligible[first + draws.integers(0, stop - first)] - offsets
            elif near is None:
                indices = draws.integers(0, len(self.source))
            else:
                indices = near[np.arange(len(near)), draws.integers(1, near.shape[1])]
            indices[parties.firsts] = context.indices
            party = replace(
                context, rows=indices + offsets, indices=indices, positions=positions, neighbours=near
            )
            if near is not None:
                near[:, 0] = indices
            try:
                with party.error_context():
                    return {name: each.to_numpy() for name, each in self.inner(party).items()}
            except SampleError as error:
                bad = positions == error.position
                if not bad.any() or bad[parties.firsts].any():
                    raise
                if not context.skips or redraws[bad].max() == _MAX_REDRAWS:
                    owner = int(parties.owners[bad][0])
                    raise context.error(
                        owner, f"its partner is bad: {error}", self.source.step.id.title
                    ) from error.__cause__
                redraws[bad] += 1

    def explain(self) -> list[str]:
        return [*self.inner.explain(), *self.source.step.explain()]


class Routed(Wrapper):
    """A container that holds a step with partners. Each branch is a source of the same rows."""

    def __init__(self, step: RoutedStep, branches: Sequence[Source], columns: Mapping[str, Spec]) -> None:
        super().__init__(*branches)
        self.step, self.columns = step, columns

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        return _RoutedReader(self.step, [branch.reader(names, options) for branch in self.children], names)

    def lineage(self, name: str, row: int) -> Lineage:
        """By way of a branch that takes partners."""
        return next(filter(step_with_partners, self.children), self.source).lineage(name, row)

    def find_random(self) -> str:
        return describe_random(self.step)


@dataclass(frozen=True)
class _RoutedReader:
    step: RoutedStep
    branches: Sequence[Reader]
    names: Sequence[str]

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        (owners,) = self.step.op._route(context.draws(self.step.id.key), context.epoch)
        return read_by_owner(self.branches, owners.astype(np.int64), context, self.names)

    def explain(self) -> list[str]:
        return listed_plans(type(self.step.op).__name__, self.branches)


def step_with_partners(source: Source) -> Step | None:
    if isinstance(source, Partnered):
        return source.step
    return next(filter(None, map(step_with_partners, source.children)), None)
