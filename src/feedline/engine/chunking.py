"""Making a batch a few rows at a time, where its steps would hold every photo at full size."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, image_sizes, merge_columns
from feedline.batch.context import BatchContext
from feedline.batch.lazy import ByteRanges, Deferred, Files, Footprint, Gather, RaggedImages
from feedline.core.errors import renumber_errors
from feedline.core.spec import Array, Spec, image_axes, is_image, resize_spec
from feedline.engine.windows import is_pixels
from feedline.io import decoder

Columns: TypeAlias = dict[str, Column]

# Joining chunks costs a copy, so a usual job of photos or mosaics should be one.
MAX_CHUNK_PIXELS = 52 * 2**20
_MAX_SMALL_IMAGE_PIXELS = 2**19
_FIRST_CHUNK_ROWS = 4


class ChunkedReader:
    """Reads a source and runs steps on it, in chunks that bound the pixels of the columns in `images`.

    Headers tell the sizes of encoded images. A source that gives pixels tells only afterwards, so it is
    asked for as many rows as would fit if all were like the largest so far. Rows from a cache need no bound
    if `run` `takes_views`, and holds no large image.
    """

    def __init__(
        self,
        read: Callable[[BatchContext], Columns],
        run: Callable[[Columns, BatchContext], Columns],
        images: Mapping[str, Spec],
        takes_views: bool,
    ) -> None:
        self._read, self._run, self._images, self._takes_views = read, run, images, takes_views
        self._has_unknown_sizes = any(None in spec.shape for spec in images.values())
        self._max_pixels_seen = 0

    def __call__(self, context: BatchContext) -> Columns:
        chunks, done = list[Columns](), 0
        for are_free, group in itertools.groupby(self._read_chunks(context), self._is_free):
            for inputs in [self._join_free([*group], context)] if are_free else group:
                part = context.part(done, done + _count_rows(inputs))
                with part.error_context():
                    outputs = self._run(inputs, part)
                chunks.append(outputs if len(part) == len(context) else _load_views(outputs, context.buffers))
                done += len(part)
        return _join(chunks, context)

    def _is_free(self, columns: Columns) -> bool:
        """Whether a chunk's images take no memory, neither as they are nor in the steps."""
        return self._takes_views and all(
            is_pixels(spec)
            and spec.layout != "CHW"
            and image_axes(spec)[2]
            and isinstance(rows := columns[name].values, Deferred)
            and rows.footprint == Footprint.NONE
            for name, spec in self._images.items()
        )

    def _join_free(self, chunks: list[Columns], context: BatchContext) -> Columns:
        """Join chunks with no copy, though some may have images of one size, and others of several."""
        if len(chunks) > 1:
            chunks = [chunk | {name: _as_ragged(chunk[name]) for name in self._images} for chunk in chunks]
        return _join(chunks, context)

    def _read_chunks(self, context: BatchContext) -> Iterator[Columns]:
        """Yield the rows in order. A chunk is bounded by the sum of each row's largest image."""
        done = 0
        while done < len(context):
            part = context.part(done, min(done + self._count_rows_to_read(len(context)), len(context)))
            done += len(part)
            with part.error_context():
                for group in _read_files(self._read(part), self._images, context.buffers):
                    by_column = [_count_pixels(group[name]) for name in self._images]
                    counts = [*map(max, zip(*by_column, strict=True))]
                    self._max_pixels_seen = max(self._max_pixels_seen, *counts, 1)
                    for rows in decoder.split_by_pixels(counts, MAX_CHUNK_PIXELS):
                        yield _slice_rows(group, rows.start, rows.stop)

    def _count_rows_to_read(self, batch_size: int) -> int:
        if not self._has_unknown_sizes:
            return batch_size
        if not self._max_pixels_seen:
            return _FIRST_CHUNK_ROWS
        return max(MAX_CHUNK_PIXELS // self._max_pixels_seen, 1)


def may_be_large(spec: Spec) -> bool:
    """Whether a column holds images that are large, or of unknown size."""
    if not is_image(spec):
        return False
    height, width, _ = image_axes(spec)
    return height is None or width is None or height * width > _MAX_SMALL_IMAGE_PIXELS


def _as_ragged(column: Column) -> Column:
    if not isinstance(rows := column.values, Gather):
        return column
    spec = resize_spec(Spec(rows.stack.dtype, rows.stack.row_shape, column.layout), None, None)
    images = RaggedImages(rows.views(planar=False), image_sizes(column), None, spec, rows.footprint)
    return Column(images, column.layout)


def _load_views(columns: Columns, buffers: Buffers) -> Columns:
    """Copy the pixels out of any views that may keep the full-size images alive."""
    return {
        name: column.load(buffers)
        if isinstance(column.values, RaggedImages) and column.values.footprint == Footprint.UNKNOWN
        else column
        for name, column in columns.items()
    }


def _read_files(columns: Columns, names: Collection[str], buffers: Buffers) -> Iterator[Columns]:
    """Read these columns' files a group of rows at a time, so that one read serves both header and pixels."""
    name = next((name for name in names if isinstance(columns[name].values, Files)), None)
    if name is None:
        yield columns
        return
    for rows, contents in columns[name].read_groups(buffers):
        group = _slice_rows(columns, rows.start, rows.stop) | {name: Column(contents)}
        with renumber_errors(rows):
            yield from _read_files(group, names, buffers)


def _count_rows(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _count_pixels(column: Column) -> list[int]:
    values = column.values
    if isinstance(values, list) and isinstance(values[0], bytes):
        values = ByteRanges.from_bytes(values)
    if isinstance(values, ByteRanges):
        return decoder.count_pixels(values)
    return list(image_sizes(column).prod(axis=1).tolist())


def _slice_rows(columns: Columns, start: int, stop: int) -> Columns:
    rows = np.arange(start, stop)
    return {
        name: column if len(column) == len(rows) else column.take(rows) for name, column in columns.items()
    }


def _join(chunks: Sequence[Columns], context: BatchContext) -> Columns:
    if len(chunks) == 1:
        return chunks[0]
    with context.error_context():
        return {name: _concat([chunk[name] for chunk in chunks], context.buffers) for name in chunks[0]}


def _concat(chunks: Sequence[Column], buffers: Buffers) -> Column:
    arrays: list[Array] = [chunk.values for chunk in chunks if isinstance(chunk.values, np.ndarray)]
    if len(arrays) == len(chunks) and len({(array.dtype, array.shape[1:]) for array in arrays}) == 1:
        out = buffers.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
        return Column(np.concatenate(arrays, out=out), chunks[0].layout, owned=True)
    ends = np.cumsum([*map(len, chunks)])
    parts = [(np.arange(end - len(chunk), end), chunk) for end, chunk in zip(ends, chunks, strict=True)]
    return merge_columns(parts, buffers)
