"""One column of a batch, in whichever form is cheapest, and the conversions between those forms."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.lazy import ByteRanges, Deferred, Files, Gather, RaggedImages, Stack
from feedline.batch.objects import Annotations
from feedline.batch.user_values import as_samples
from feedline.core.errors import RowError, renumber_errors
from feedline.core.spec import Array, Layout, Spec, is_text

Values: TypeAlias = Array | list[Any] | Deferred | Annotations
"""A stacked array, a list of text, bytes or arrays of any shapes, either of those still unread, or objects."""


@dataclass(frozen=True)
class Column:
    """The values of one column for every row of a batch, and who may use their memory."""

    values: Values
    layout: Layout | None = None
    owned: bool = False
    """Nothing else refers to the memory, so the caller or a user's step may have it without a copy."""
    user_objects: bool = False
    """The values are a list of whatever users' code returned, such as PIL images, for their next step to take."""
    is_pil_output: bool = False
    """The user objects come from `ToPIL`, so a direct call returns them as they are."""

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Array) -> "Column":
        """Select rows, without reading or copying pixels."""
        values = self.values
        if isinstance(values, list):
            return replace(self, values=[values[row] for row in rows.tolist()])
        chosen = Gather(Stack([values]), rows) if isinstance(values, np.ndarray) else values.take(rows)
        return Column(chosen, self.layout)

    def load(self, buffers: Buffers) -> "Column":
        """Read the column into an array, or a list of arrays, text or bytes. Objects stay as they are."""
        if isinstance(self.values, Deferred):
            return Column(self.values.load(buffers), self.layout, owned=True)
        return self.to_numpy()

    @property
    def is_bare_views(self) -> bool:
        """Whether the values are `RaggedImages` with no border, so that their views show every pixel."""
        return isinstance(self.values, RaggedImages) and self.values.fill is None

    @property
    def paths(self) -> Sequence[str]:
        """The file of each row, or nothing once that is no longer known."""
        return self.values.paths if isinstance(self.values, Files | ByteRanges | Annotations) else ()

    def read_groups(self, buffers: Buffers) -> Iterator[tuple[range, ByteRanges]]:
        """Read a column of files' contents, in groups of rows that are small enough to hold in memory."""
        values = self.values
        if isinstance(values, Files):
            return ((range(first, first + len(group)), group) for first, group in values.read_groups(buffers))
        assert isinstance(values, ByteRanges | list)
        contents = values if isinstance(values, ByteRanges) else ByteRanges.from_bytes(values)
        return iter([(range(len(contents)), contents)])

    def to_numpy(self) -> "Column":
        """Convert user objects, such as PIL images and tensors, to arrays. Other values stay as they are."""
        if not (self.user_objects and isinstance(self.values, list)):
            return self
        return Column(as_samples(self.values, self.layout), self.layout)

    def spec(self, row: int = 0) -> Spec:
        """Return the exact spec of one sample of a loaded column."""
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
    """Return the height and width of each row of a column of pixels, as int64."""
    values = column.to_numpy().values
    if isinstance(values, RaggedImages | Annotations):
        return values.sizes
    if isinstance(values, list):
        shapes = [np.shape(value) for value in values]
    else:
        assert isinstance(values, Gather | np.ndarray)
        shapes = [values.stack.row_shape if isinstance(values, Gather) else values.shape[1:]] * len(values)
    axis = 1 if column.layout == "CHW" else 0
    return np.array([(*shape, 1, 1)[axis : axis + 2] for shape in shapes], np.int64)


def group_by_spec(columns: Sequence[Column]) -> Iterator[tuple[Array | None, list[Spec], list[Array]]]:
    """Split loaded columns into groups of samples with equal specs, and stack each group.

    Yields the rows (None for all), and each column's spec and array.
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


def from_dense(batch: Array | list[Any], spec: Spec) -> Column:
    """Make a column of what a step returned for a group from `group_by_spec`."""
    if isinstance(batch, np.ndarray) and is_text(spec):
        batch = [row.astype(spec.dtype) for row in batch] if spec.shape else batch.tolist()
    return Column(batch, spec.layout)


def merge_columns(parts: Sequence[tuple[Array, Column]], buffers: Buffers) -> Column:
    """Merge columns that each hold some rows of a batch. Together their rows are 0 to n - 1, each once."""
    if len(parts) == 1:
        return parts[0][1]
    count, layout = sum(len(rows) for rows, _ in parts), parts[0][1].layout
    if all(column.user_objects and column.layout == layout for _, column in parts):
        return Column(_interleave(parts, count), layout, user_objects=True)
    if (ragged := _concat_ragged([column.values for _, column in parts])) is not None:
        return Column(ragged.take(np.argsort(np.concatenate([rows for rows, _ in parts]))), layout)

    parts = [(rows, _load_part(rows, column, buffers)) for rows, column in parts]
    for rows, column in parts:
        if column.layout != layout:
            raise RowError(rows[0], f"it is {column.layout}, but others in its batch are {layout}")
    gathers = [gather for _, column in parts if (gather := _as_gather(column.values))]
    if len(gathers) < len(parts) or len({(g.stack.dtype, g.stack.row_shape) for g in gathers}) > 1:
        return Column(_interleave([(rows, column.load(buffers)) for rows, column in parts], count), layout)

    # The rows are all alike, so one `Gather` can name them where they lie.
    indices, start = np.empty(count, np.int64), 0
    for (rows, _), gather in zip(parts, gathers, strict=True):
        indices[rows] = gather.indices + start
        start += len(gather.stack)
    return Column(Gather(Stack([array for g in gathers for array in g.stack.parts]), indices), layout)


def _concat_ragged(parts: Sequence[Any]) -> Annotations | RaggedImages | None:
    """Concatenate values that are all `Annotations` or all `RaggedImages`. For any others, return None."""
    if {*map(type, parts)} not in ({Annotations}, {RaggedImages}):
        return None
    ragged: Annotations | RaggedImages | None = parts[0].concat(parts)
    return ragged


def _load_part(rows: Array, column: Column, buffers: Buffers) -> Column:
    """Load a column unless it is a `Gather`, with any error counted in the whole batch's rows."""
    with renumber_errors(rows):
        return column if isinstance(column.values, Gather) else column.load(buffers)


def _as_gather(values: Values) -> Gather | None:
    if isinstance(values, np.ndarray):
        return Gather(Stack([values]), np.arange(len(values)))
    return values if isinstance(values, Gather) else None


def _interleave(parts: Sequence[tuple[Array, Column]], count: int) -> list[Any]:
    out: list[Any] = [None] * count
    for rows, column in parts:
        assert isinstance(column.values, list | np.ndarray)
        for row, value in zip(rows.tolist(), column.values, strict=True):
            out[row] = value
    return out


def _stack(values: Any, rows: list[int], spec: Spec) -> Array:
    if len(rows) == 1 and not is_text(spec):
        return np.asarray(values[rows[0]])[None]
    out = np.empty((len(rows), *np.shape(values[rows[0]])), np.dtype(object) if is_text(spec) else spec.dtype)
    for index, row in enumerate(rows):
        out[index] = values[row]
    return out
