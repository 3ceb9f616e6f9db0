"""Making a batch a few rows at a time, where its steps would hold every photo at full size."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, image_sizes, merge
from feedline.batch.context import BatchContext
from feedline.batch.lazy import ByteRanges, Files, RaggedImages
from feedline.core.errors import renumber_errors
from feedline.core.spec import Array, Spec, image_axes, is_image
from feedline.io import decoder
from feedline.io.decoder import pixel_counts

Columns: TypeAlias = dict[str, Column]

MAX_PIXELS_A_PIECE = 36 * 2**20  # joining pieces costs a copy, so a usual batch of photos should be one
_MAX_PIXELS_OF_A_SMALL_IMAGE = 2**19
_ROWS_RISKED = 4


def may_be_large(spec: Spec) -> bool:
    if not is_image(spec):
        return False
    height, width, _ = image_axes(spec)
    return height is None or width is None or height * width > _MAX_PIXELS_OF_A_SMALL_IMAGE


class ChunkedReader:
    """Reads a source and runs steps on it, in pieces cut by the pixels of the columns `weighed`.

    Headers tell the sizes of encoded images. A source that gives pixels tells only afterwards, so it is
    asked for as many rows as would fit if all were like the largest so far.
    """

    def __init__(
        self,
        read: Callable[[BatchContext], Columns],
        run: Callable[[Columns, BatchContext], Columns],
        weighed: Mapping[str, Spec],
    ) -> None:
        self._read, self._run, self._weighed = read, run, weighed
        self._unsized = [name for name, spec in weighed.items() if None in spec.shape]
        self._largest = 0

    def __call__(self, context: BatchContext) -> Columns:
        pieces: list[Columns] = []
        done = 0
        while done < len(context):
            asked = context.part(done, min(done + self._rows_at_once(len(context)), len(context)))
            with asked.error_context():
                for columns, some in self._cut(self._read(asked), asked):
                    made = self._run(columns, some)
                    pieces.append(made if len(some) == len(context) else _written(made, context.buffers))
            done += len(asked)
        if len(pieces) == 1:
            return pieces[0]
        with context.error_context():
            return {name: _joined([piece[name] for piece in pieces], context.buffers) for name in pieces[0]}

    def _rows_at_once(self, wanted: int) -> int:
        if not self._unsized:
            return wanted
        return max(MAX_PIXELS_A_PIECE // self._largest, 1) if self._largest else _ROWS_RISKED

    def _cut(self, columns: Columns, context: BatchContext) -> Iterator[tuple[Columns, BatchContext]]:
        for group, some in _with_files_read(columns, self._weighed, context):
            counts = [*map(max, zip(*(_pixel_counts(group[name]) for name in self._weighed), strict=True))]
            self._largest = max(self._largest, *counts, 1)
            for rows in decoder.runs(counts, MAX_PIXELS_A_PIECE):
                yield _rows_of(group, rows.start, rows.stop), some.part(rows.start, rows.stop)


def _written(columns: Columns, buffers: Buffers) -> Columns:
    """Views would keep alive all that they look into."""
    return {
        name: each.load(buffers) if isinstance(each.values, RaggedImages) else each
        for name, each in columns.items()
    }


def _with_files_read(
    columns: Columns, names: Collection[str], context: BatchContext
) -> Iterator[tuple[Columns, BatchContext]]:
    """A group at a time, so that each file is read once for both its header and its pixels."""
    name = next((name for name in names if isinstance(columns[name].values, Files)), None)
    if name is None:
        yield columns, context
        return
    for rows, spans in columns[name].spans(context.buffers):
        group = _rows_of(columns, rows.start, rows.stop) | {name: Column(spans)}
        with renumber_errors(rows):
            yield from _with_files_read(group, names, context.part(rows.start, rows.stop))


def _pixel_counts(column: Column) -> list[int]:
    values = column.values
    if isinstance(values, list) and isinstance(values[0], bytes):
        values = ByteRanges.of(values)
    return (
        pixel_counts(values) if isinstance(values, ByteRanges) else image_sizes(column).prod(axis=1).tolist()
    )


def _rows_of(columns: Columns, start: int, stop: int) -> Columns:
    rows = np.arange(start, stop)
    return {name: each if len(each) == len(rows) else each.take(rows) for name, each in columns.items()}


def _joined(pieces: Sequence[Column], buffers: Buffers) -> Column:
    arrays: list[Array] = [piece.values for piece in pieces if isinstance(piece.values, np.ndarray)]
    if 1 < len(arrays) == len(pieces) and len({(each.dtype, each.shape[1:]) for each in arrays}) == 1:
        out = buffers.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
        return Column(np.concatenate(arrays, out=out), pieces[0].layout, owned=True)
    ends = np.cumsum([*map(len, pieces)])
    return merge(
        [(np.arange(end - len(piece), end), piece) for end, piece in zip(ends, pieces, strict=True)], buffers
    )
