"""A cell is one column of one row. This turns values into the bytes of cells, and back without a copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline import kernels
from feedline.batch.annotations import Annotations
from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, Values
from feedline.batch.deferred import Gather, Spans, Stack
from feedline.batch.framed import Framed
from feedline.batch.views import ImageViews
from feedline.core.spec import Array, ObjectsSpec, Spec, either, is_text
from feedline.formats.cache import objects

CELL, OFFSET, SIZE, SHAPE, CHECKSUM = 0, 1, 2, 3, -1
"""The int64 fields of a record. The shape has a field for each axis of the column that has most."""


class Cells(NamedTuple):
    """Some cells of one column, to be stored."""

    contents: Sequence[Array]
    """The bytes of each."""
    sizes: Array
    shapes: Array


def fits(column: Column, spec: Spec) -> bool:
    """Whether a loaded column is as promised. A user's step may not keep to what it gave for the first row."""
    rows = range(len(column) if isinstance(column.values, list) else 1)
    return all(either(found, spec) == spec for found in {column.spec(row) for row in rows})


def cells_of(values: Array | list[Any] | Annotations, spec: Spec) -> Cells:
    if isinstance(values, Annotations):
        return cells_of(objects.packed(values), Spec(np.uint8, (None,)))
    if isinstance(values, np.ndarray) and not is_text(spec):
        stacked: Any = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
        shapes = np.full((len(values), values.ndim - 1), values.shape[1:], np.int64)
        return Cells(stacked, np.full(len(values), stacked.shape[1]), shapes)
    if is_text(spec) and not spec.shape:
        encoded = (each.encode(errors="surrogatepass") if isinstance(each, str) else each for each in values)
        contents = [np.frombuffer(each, np.uint8) for each in encoded]
    else:
        contents = [np.ascontiguousarray(each).reshape(-1).view(np.uint8) for each in values]
    shapes = np.array([each.shape if spec.shape else () for each in values], np.int64)
    return Cells(contents, np.array([*map(len, contents)]), shapes)


def values_of(records: Array, content: Array, spec: Spec) -> Values:
    """Checked records as read-only views of `content`."""
    if isinstance(spec, ObjectsSpec):
        return objects.unpacked(_spans(records, content).load(Buffers()), spec)
    if is_text(spec):
        return _texts(records, content, spec)
    indices, itemsize = np.empty(len(records), np.int64), spec.dtype.itemsize
    shapes = records[:, SHAPE : SHAPE + len(spec.shape)]
    if not kernels.storage.cache.locate_cells(indices, records, itemsize):
        if spec.dtype == np.uint8 and spec.layout == "HWC" and spec.shape[2] and shapes.all():
            return _framed(records[:, OFFSET] + content.ctypes.data, shapes, content)
        places = zip(shapes.tolist(), records[:, OFFSET].tolist(), strict=True)
        return [np.ndarray(shape, spec.dtype, content, offset) for shape, offset in places]
    # A row may start at any item, so these rows overlap.
    first: Array = np.ndarray(shapes[0].tolist(), spec.dtype, content)
    count = (len(content) - first.nbytes) // itemsize + 1
    rows: Array = np.ndarray((count, *first.shape), spec.dtype, content, strides=(itemsize, *first.strides))
    return _OverlappingRows(Stack([rows]), indices, content)


def _framed(addresses: Array, shapes: Array, content: Array) -> Framed:
    """Photos, with no Python object for each."""
    table, channels = np.zeros(len(shapes), kernels.geometry.views.VIEW), int(shapes[0, 2])
    table["address"], table["height"], table["width"] = addresses, shapes[:, 0], shapes[:, 1]
    table["row_step"], table["pixel_step"], table["channel_step"] = shapes[:, 1] * channels, channels, 1
    spec = Spec(np.uint8, (None, None, channels), "HWC")
    return Framed(ImageViews(table, channels, content), shapes[:, :2].copy(), None, spec)


def _spans(records: Array, content: Array) -> Spans:
    return Spans(records[:, OFFSET] + content.ctypes.data, records[:, SIZE].copy(), content)


def _texts(records: Array, content: Array, spec: Spec) -> Values:
    spans = _spans(records, content)
    if spec.dtype.kind == "S" and not spec.shape:
        return spans
    strings = spans.load(Buffers())
    if not spec.shape:
        return [string.decode(errors="surrogatepass") for string in strings]
    arrays: list[Array] = []
    for string, shape in zip(strings, records[:, SHAPE : SHAPE + len(spec.shape)].tolist(), strict=True):
        letters = len(string) // max(math.prod(shape), 1) // (4 if spec.dtype.kind == "U" else 1)
        arrays.append(np.ndarray(shape, f"{spec.dtype.kind}{max(letters, 1)}", string))
    return arrays


@dataclass(frozen=True)
class _OverlappingRows(Gather):
    """NumPy would copy overlapping rows twice."""

    content: Array

    def load(self, buffers: Buffers) -> Array:
        out = buffers.empty((len(self), *self.stack.row_shape), self.stack.dtype)
        if not self.stack.row_shape or not out.size:
            return super().load(buffers)
        kernels.storage.cache.copy_cells(
            out.reshape(len(out), -1).view(np.uint8), self.content, self.indices, out.itemsize
        )
        return out
