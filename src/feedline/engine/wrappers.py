"""Sources made of other sources: selections, concatenations, joins and mosaics."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from feedline.batch.column import Column, merge_columns
from feedline.batch.context import BatchContext, Draws
from feedline.batch.lazy import take
from feedline.core.errors import SampleError
from feedline.core.spec import Array, ObjectsSpec, Spec
from feedline.engine.source import (
    BlockLayout,
    FunctionReader,
    Lineage,
    Options,
    Reader,
    RemoteFile,
    RowGetter,
    Source,
    StoredRows,
    describe_random,
)
from feedline.ops.branching import RoutedStep
from feedline.ops.mosaic import MixGroups, MixGroupStep
from feedline.ops.step import Step

_MAX_REDRAWS = 16
_FIRST_EXTRA_POSITION = 2**62  # of extra samples, and so past any epoch


class Wrapper(Source):
    """A source made of others. By default it has the rows and columns of the first, `source`."""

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
        by_child = self._group_by_child(names)
        return [file for child, columns in by_child for file in child.remote_files(columns, indices)]

    def _group_by_child(self, names: Sequence[str]) -> list[tuple[Source, list[str]]]:
        """Pair each child that has any of these columns with those that it has."""
        groups = ((child, [name for name in names if name in child.columns]) for child in self.children)
        return [(child, columns) for child, columns in groups if columns]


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
        inner, indices = self.source.reader(names, options), self.indices
        return FunctionReader(
            lambda context: inner(context.with_indices(take(indices, context.indices))), inner.explain
        )

    def make_row_getter(self, name: str) -> RowGetter | None:
        get_row, indices = self.source.make_row_getter(name), self.indices
        return get_row and (lambda row: get_row(indices[row]))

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


class Concatenated(Source):
    """The rows of one source, then those of the next. The specs in `columns` cover them all."""

    def __init__(self, sources: Sequence[Source], columns: Mapping[str, Spec]) -> None:
        nested = (source.children if isinstance(source, Concatenated) else [source] for source in sources)
        self.children = [child for children in nested for child in children]
        self.starts = np.cumsum([0, *map(len, self.children)])
        self.columns = columns

    def __len__(self) -> int:
        return int(self.starts[-1])

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        readers = [child.reader(names, options) for child in self.children]

        def read(context: BatchContext) -> dict[str, Column]:
            owners = np.searchsorted(self.starts, context.indices, side="right") - 1
            neighbours = None if context.neighbours is None else self._localize(context.neighbours, owners)
            inner = context.with_indices(context.indices - self.starts[owners], neighbours)
            return _read_by_owner(readers, owners, inner, names)

        return FunctionReader(read, lambda: _explain_all("concat", readers))

    def origin(self, index: int) -> str | None:
        child, row = self._find_child(index)
        return child.origin(row)

    def lineage(self, name: str, row: int) -> Lineage:
        child, row = self._find_child(row)
        return child.lineage(name, row)

    def block_layout(self, block_size: int | None) -> BlockLayout:
        layouts = [child.block_layout(block_size) for child in self.children]
        first_files = np.cumsum([0, *(layout.files.max(initial=-1) + 1 for layout in layouts)])
        files = [layout.files + first for layout, first in zip(layouts, first_files, strict=False)]
        rows = _concat_indices([layout.rows for layout in layouts], [*map(len, self.children)])
        return BlockLayout(np.concatenate([layout.sizes for layout in layouts]), np.concatenate(files), rows)

    def locate_rows(self) -> StoredRows:
        parts = [child.locate_rows() for child in self.children]
        lengths = [sum(map(len, part.tables)) for part in parts]
        tables = [table for part in parts for table in part.tables]
        return StoredRows(tables, _concat_indices([part.indices for part in parts], lengths))

    def remote_files(self, names: Sequence[str], indices: Array) -> list[RemoteFile]:
        owners = np.searchsorted(self.starts, indices, side="right") - 1
        files = []
        for owner in dict.fromkeys(owners.tolist()):
            files += self.children[owner].remote_files(names, indices[owners == owner] - self.starts[owner])
        return files

    def _find_child(self, index: int) -> tuple[Source, int]:
        """Return the child that has a row, and the row's index there."""
        owner = int(np.searchsorted(self.starts, index, side="right")) - 1
        return self.children[owner], index - int(self.starts[owner])

    def _localize(self, neighbours: Array, owners: Array) -> Array:
        """Renumber each sample's neighbours for its child, repeating those in the child to replace the rest."""
        start, stop = self.starts[owners, None], self.starts[owners + 1, None]
        inside = (start <= neighbours) & (neighbours < stop)
        kept = np.take_along_axis(neighbours - start, np.argsort(~inside, axis=1, kind="stable"), axis=1)
        return np.take_along_axis(kept, np.arange(kept.shape[1]) % inside.sum(axis=1, keepdims=True), axis=1)


class Joined(Wrapper):
    """The columns of two sources of one length, which have no name in common."""

    def __init__(self, left: Source, right: Source) -> None:
        super().__init__(left, right)
        self.columns = {**left.columns, **right.columns}

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        readers = [child.reader(columns, options) for child, columns in self._group_by_child(names)]
        return FunctionReader(
            lambda context: {name: column for read in readers for name, column in read(context).items()},
            lambda: [line for reader in readers for line in reader.explain()],
        )


class Mixed(Wrapper):
    """Makes each sample from a mix group, as `Mosaic` does: the sample's own row, and some extra samples.

    An extra sample has a position of its own, hashed from its sample's, which decides its row and all its draws.
    `scales` names the image and its targets, with each one's size as a multiple of the image's.
    """

    def __init__(self, source: Source, step: MixGroupStep, scales: Mapping[str, int]) -> None:
        super().__init__(source)
        self.step, self.scales = step, scales
        self.columns = {
            **source.columns,
            **step.op._infer_specs({name: source.columns[name] for name in scales}, scales),
        }

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        if not (mixed := [name for name in names if name in self.scales]):
            return self.source.reader(names, options)
        if self.step.op._needs_objects:
            mixed += [name for name in self.scales if isinstance(self.columns[name], ObjectsSpec)]
        inner = self.source.reader([*dict.fromkeys([*names, *mixed])], replace(options, exact=True))
        return FunctionReader(
            functools.partial(self._mix, inner, names, mixed),
            lambda: [*inner.explain(), *self.step.explain()],
        )

    def steps_on(self, name: str) -> tuple[Step, ...]:
        """Return the mixing step with this column's specs, or nothing if the column is not mixed."""
        if name not in self.scales:
            return ()
        return (replace(self.step, inputs=(self.source.columns[name],), outputs=(self.columns[name],)),)

    def lineage(self, name: str, row: int) -> Lineage:
        earlier = self.source.lineage(name, row)
        return earlier._replace(steps=earlier.steps + self.steps_on(name))

    def find_random(self) -> str:
        return describe_random(self.step)

    def _mix(
        self, inner: Reader, names: Sequence[str], mixed: Sequence[str], context: BatchContext
    ) -> dict[str, Column]:
        """Read a batch. Columns that are not `mixed` keep the value of each sample's own row."""
        step = self.step
        with context.timer(step.heading):
            draws = context.draws(step.id.key)
            # Both are by sample and slot. Slot 0 is the sample's own row.
            is_used, params = step.op._draw_params(draws)
            extra = [_FIRST_EXTRA_POSITION + draws.integers(0, 2**53) for _ in range(is_used.shape[1] - 1)]
            positions = np.column_stack([context.positions, *extra])[is_used]
            owners, slots = is_used.nonzero()
            groups = MixGroups(owners, np.flatnonzero(slots == 0), params[is_used])
            if step.op._row_op:
                choices = context.choices.setdefault(step.id.key, {})
                choices.update(zip(positions.tolist(), groups.params, strict=True))
            columns = self._read_groups(inner, context, groups, positions)
            with context.error_context(step.id.title):
                inputs = {name: columns[name] for name in mixed}
                outputs = step.op._combine(inputs, self.scales, groups, context.buffers)
            return {
                name: outputs[name] if name in outputs else columns[name].take(groups.own_rows)
                for name in names
            }

    def _read_groups(
        self, inner: Reader, context: BatchContext, groups: MixGroups, positions: Array
    ) -> dict[str, Column]:
        """Read every row of the mix groups. If bad samples are skipped, a bad extra sample is drawn again."""
        redraws = np.zeros_like(positions)
        offsets = (context.rows - context.indices)[groups.owners]
        near = None if context.neighbours is None else context.neighbours[groups.owners]
        while True:
            draws = Draws(0, positions + redraws)
            if near is not None:
                indices = near[np.arange(len(near)), draws.integers(1, near.shape[1])]
            elif context.eligible is not None:
                first, stop = np.searchsorted(context.eligible, [offsets, offsets + len(self)])
                indices = context.eligible[first + draws.integers(0, stop - first)] - offsets
            else:
                indices = draws.integers(0, len(self))
            indices[groups.own_rows] = context.indices
            if near is not None:
                near[:, 0] = indices
            members = replace(
                context, rows=indices + offsets, indices=indices, positions=positions, neighbours=near
            )
            try:
                with members.error_context():
                    return {name: column.to_numpy() for name, column in inner(members).items()}
            except SampleError as error:
                bad = positions == error.position
                if not bad.any() or bad[groups.own_rows].any():
                    raise
                if not context.skips or redraws[bad].max() == _MAX_REDRAWS:
                    owner, problem = int(groups.owners[bad][0]), f"its partner is bad: {error}"
                    raise context.error(owner, problem, self.step.id.title) from error.__cause__
                redraws[bad] += 1


class Routed(Wrapper):
    """A container, such as `RandomApply`, that holds a step like `Mosaic` or a `JointLambda`.

    Each branch is a source of the same rows.
    """

    def __init__(self, step: RoutedStep, branches: Sequence[Source], columns: Mapping[str, Spec]) -> None:
        super().__init__(*branches)
        self.step, self.columns = step, columns

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        readers = [branch.reader(names, options) for branch in self.children]

        def read(context: BatchContext) -> dict[str, Column]:
            (owners,) = self.step.op._route(context.draws(self.step.id.key), context.epoch)
            return _read_by_owner(readers, owners.astype(np.int64), context, names)

        return FunctionReader(read, lambda: _explain_all(type(self.step.op).__name__, readers))

    def lineage(self, name: str, row: int) -> Lineage:
        """Trace the value through the first branch that mixes samples, or else that with the most steps."""
        if mixing := next(filter(find_mix_group_step, self.children), None):
            return mixing.lineage(name, row)
        return max(
            (child.lineage(name, row) for child in self.children), key=lambda lineage: len(lineage.steps)
        )

    def find_random(self) -> str:
        return describe_random(self.step)


def find_mix_group_step(source: Source) -> Step | None:
    """Find a step that makes one sample from several rows, anywhere in a source."""
    if isinstance(source, Mixed):
        return source.step
    return next(filter(None, map(find_mix_group_step, source.children)), None)


def _read_by_owner(
    readers: Sequence[Reader], owners: Array, context: BatchContext, names: Sequence[str]
) -> dict[str, Column]:
    """Read sample `i` with `readers[owners[i]]`, and merge the results in the batch's order."""
    parts = []
    for owner in sorted(set(owners.tolist())):
        rows = np.flatnonzero(owners == owner)
        parts.append((rows, readers[owner](context.take(rows))))
    with context.error_context():
        return {
            name: merge_columns(
                [(rows, columns[name]) for rows, columns in parts], context.buffers
            ).to_numpy()
            for name in names
        }


def _explain_all(heading: str, readers: Sequence[Reader]) -> list[str]:
    """Return the readers' explanations as a bulleted list."""
    lines = [f"{heading}:"]
    for first, *rest in filter(None, (reader.explain() for reader in readers)):
        lines += [f"  - {first}", *(f"    {line}" for line in rest)]
    return lines


def _concat_indices(parts: Sequence[Array | None], lengths: Sequence[int]) -> Array | None:
    """Join indices into tables of these lengths, laid end to end. None stands for every row, in order."""
    if all(indices is None for indices in parts):
        return None
    shifted, start = [], 0
    for indices, length in zip(parts, lengths, strict=True):
        shifted.append(start + (np.arange(length) if indices is None else indices))
        start += length
    return np.concatenate(shifted)
