"""One column of a batch, in whichever form is cheapest, and the ways between those forms."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.lazy import ByteRanges, Deferred, Files, Gather, RaggedImages, Stack
from feedline.batch.objects import Annotations
from feedline.batch.user_values import adopt
from feedline.core.errors import RowError, renumber_errors
from feedline.core.spec import Array, Layout, Spec, is_text

Values: TypeAlias = Array | list[Any] | Deferred | Annotations
"""A stacked array of numbers; a list of text, bytes or arrays that may differ in shape; either, unread; or objects."""


@dataclass(frozen=True)
class Column:
    values: Values
    layout: Layout | None = None
    owned: bool = False
    """The memory is nobody else's, so the caller or a user's step may have it with no copy."""
    user_objects: bool = False
    """A list of whatever users' code gave, such as PIL images. Their next step gets those as they are."""
    asked_for: bool = False
    """The foreign values are ToPIL's, which a direct call gives as they are."""

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Array) -> "Column":
        values = self.values
        if isinstance(values, list):
            return replace(self, values=[values[row] for row in rows.tolist()])
        chosen = Gather(Stack([values]), rows) if isinstance(values, np.ndarray) else values.take(rows)
        return Column(chosen, self.layout)

    def load(self, buffers: Buffers) -> "Column":
        """The column as an array or as a list of arrays, text or bytes. Objects stay as they are."""
        if isinstance(self.values, Deferred):
            return Column(self.values.load(buffers), self.layout, owned=True)
        return self.to_numpy()

    @property
    def paths(self) -> Sequence[str | bytes]:
        """The file of each row, while it is known."""
        return self.values.paths if isinstance(self.values, Files | ByteRanges | Annotations) else ()

    def spans(self, buffers: Buffers) -> Iterator[tuple[range, ByteRanges]]:
        """A column of files' contents, in groups of rows that are small enough to hold."""
        if isinstance(values := self.values, Files):
            return ((range(first, first + len(spans)), spans) for first, spans in values.groups(buffers))
        assert isinstance(values, ByteRanges | list)
        return iter(
            [(range(len(values)), values if isinstance(values, ByteRanges) else ByteRanges.of(values))]
        )

    def to_numpy(self) -> "Column":
        if not (self.user_objects and isinstance(self.values, list)):
            return self
        return Column(adopt(self.values, self.layout), self.layout)

    def spec(self, row: int = 0) -> Spec:
        """The exact spec of one sample of a loaded column."""
        if isinstance(self.values, np.ndarray):
            return Spec(self.values.dtype, self.values.shape[1:], self.layout)
        if isinstance(self.values, Annotations):
            return self.values.spec
        assert isinstance(self.values, list)
        value = self.values[row]
        if isinstance(value, str | bytes):
            return Spec(str if isinstance(value, str) else bytes)
        return Spec(value.dtype, value.shape, self.layout)


def image_sizes(column: Column) -> Array:
    """The height and width of each row of a column of pixels."""
    values = column.to_numpy().values
    if isinstance(values, RaggedImages | Annotations):
        return values.sizes
    if isinstance(values, list):
        shapes = [np.shape(value) for value in values]
    else:
        assert isinstance(values, Gather | np.ndarray)
        shapes = [values.stack.row_shape if isinstance(values, Gather) else values.shape[1:]] * len(values)
    first = column.layout == "CHW"
    return np.array([(*shape, 1, 1)[first : first + 2] for shape in shapes], np.int64)


def dense_groups(columns: Sequence[Column]) -> Iterator[tuple[Array | None, list[Spec], list[Array]]]:
    """Split loaded columns into groups of samples with equal specs: rows (None for all), specs and arrays.

    Text and bytes are stacked as objects, since NumPy's own strings drop trailing zeros.
    """
    if all(isinstance(column.values, np.ndarray) for column in columns):
        yield None, [column.spec() for column in columns], [np.asarray(c.values) for c in columns]
        return
    groups = defaultdict(list)
    for row in range(len(columns[0])):
        groups[tuple(column.spec(row) for column in columns)].append(row)
    for specs, rows in groups.items():
        arrays = [_stack(column.values, rows, spec) for column, spec in zip(columns, specs, strict=True)]
        yield (np.array(rows) if len(groups) > 1 else None), list(specs), arrays


def _stack(values: Any, rows: list[int], spec: Spec) -> Array:
    if len(rows) == 1 and not is_text(spec):
        return np.asarray(values[rows[0]])[None]
    out = np.empty((len(rows), *np.shape(values[rows[0]])), np.dtype(object) if is_text(spec) else spec.dtype)
    for place, row in enumerate(rows):
        out[place] = values[row]
    return out


def from_dense(batch: Array | list[Any], spec: Spec) -> Column:
    """The inverse of `dense_groups`, for what a step returns."""
    if isinstance(batch, np.ndarray) and is_text(spec):
        batch = [row.astype(spec.dtype) for row in batch] if spec.shape else batch.tolist()
    return Column(batch, spec.layout)


def merge(pieces: Sequence[tuple[Array, Column]], buffers: Buffers) -> Column:
    """Put columns of disjoint rows back in one. Together the rows are 0 to n - 1."""
    if len(pieces) == 1:
        return pieces[0][1]
    count = sum(len(rows) for rows, _ in pieces)
    if all(column.user_objects and column.layout == pieces[0][1].layout for _, column in pieces):
        return Column(_interleave(pieces, count), pieces[0][1].layout, user_objects=True)
    if (whole := _concatenated([column.values for _, column in pieces])) is not None:
        return Column(
            whole.take(np.argsort(np.concatenate([rows for rows, _ in pieces]))), pieces[0][1].layout
        )
    pieces = [(rows, _renumbered(rows, column, buffers)) for rows, column in pieces]
    layout = pieces[0][1].layout
    for rows, column in pieces:
        if column.layout != layout:
            raise RowError(rows[0], f"it is {column.layout}, but others in its batch are {layout}")
    gathers = [gather for _, column in pieces if (gather := _as_gather(column.values))]
    if len(gathers) < len(pieces) or len({(g.stack.dtype, g.stack.row_shape) for g in gathers}) > 1:
        return Column(_interleave([(rows, c.load(buffers)) for rows, c in pieces], count), layout)
    indices, start = np.empty(count, np.int64), 0
    for (rows, _), gather in zip(pieces, gathers, strict=True):
        indices[rows] = gather.indices + start
        start += len(gather.stack)
    return Column(Gather(Stack([part for g in gathers for part in g.stack.parts]), indices), layout)


def _concatenated(parts: Sequence[Any]) -> Annotations | RaggedImages | None:
    kind = type(parts[0])
    return (
        parts[0].concatenated(parts)
        if kind in (Annotations, RaggedImages) and {*map(type, parts)} == {kind}
        else None
    )


def _renumbered(rows: Array, column: Column, buffers: Buffers) -> Column:
    """The piece as arrays or a `Gather`, with any error counted in the whole batch's rows."""
    with renumber_errors(rows):
        return column if isinstance(column.values, Gather) else column.load(buffers)


def _as_gather(values: Values) -> Gather | None:
    if isinstance(values, np.ndarray):
        return Gather(Stack([values]), np.arange(len(values)))
    return values if isinstance(values, Gather) else None


def _interleave(pieces: Sequence[tuple[Array, Column]], count: int) -> list[Any]:
    out: list[Any] = [None] * count
    for rows, column in pieces:
        assert isinstance(column.values, list | np.ndarray)
        for row, value in zip(rows.tolist(), column.values, strict=True):
            out[row] = value
    return out
