"""Rows that are named but not yet copied, so that a fused kernel can read them where they lie."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers, aligned_empty
from feedline.batch.views import ImageViews, require
from feedline.core.spec import Array, Spec, known_axes

_NUMPY_KEEPS_GIL = 500  # elements: NPY_BEGIN_THREADS_THRESHOLDED


def take(values: Array, indices: Array) -> Array:
    """`values[indices]` for one axis of numbers and indices known to be in range. See `kernels.jit.brief`."""
    out = aligned_empty((len(indices),), values.dtype)
    if len(indices) <= _NUMPY_KEEPS_GIL or values.itemsize > 8 or not values.flags.aligned:
        out[:] = values[indices]
    else:
        bits = f"u{values.itemsize}"
        kernels.rows.take(out.view(bits), values.view(bits), indices)
    return out


class Deferred(ABC):
    """Values that have not been read yet."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Array) -> "Deferred":
        """Some of the rows, still unread."""

    @abstractmethod
    def load(self, buffers: Buffers) -> Array | list[Any]:
        """The values, in memory of their own."""


class Stack:
    """Arrays with rows of one dtype and shape, counted as one long array. Any strides will do."""

    def __init__(self, parts: Sequence[Array]) -> None:
        self.parts = tuple(parts)
        self.starts = np.cumsum([0, *map(len, parts)])
        self.dtype = parts[0].dtype
        self.row_shape = parts[0].shape[1:]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Stack, (self.parts,)  # addresses mean nothing in another process

    @cached_property
    def is_planar_rgb(self) -> bool:
        """Whether the rows are HWC views of three planes of bytes, as CIFAR's are."""
        is_rgb = self.dtype == np.uint8 and self.row_shape[2:] == (3,) and all(self.row_shape)
        return is_rgb and all(part.strides[2] == 1 for part in self.parts)

    @cached_property
    def memory(self) -> Array:
        """A row for each part: its address, then its strides."""
        return np.array([(part.ctypes.data, *part.strides) for part in self.parts], np.int64)


@dataclass(frozen=True)
class Gather(Deferred):
    """Rows of a `Stack`. The indices are int64 and in range."""

    stack: Stack
    indices: Array

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, rows: Array) -> "Gather":
        return Gather(self.stack, take(self.indices, rows))

    def views(self, *, planar: bool) -> ImageViews:
        """Of rows that are uint8 images."""
        stack, table = self.stack, np.empty(len(self), kernels.views.VIEW)
        height, width, channels = known_axes(Spec(stack.dtype, stack.row_shape, "CHW" if planar else None))
        require(stack.dtype == np.uint8)
        require(kernels.views.locate(table, self.indices, stack.starts, stack.memory, planar, height, width))
        return ImageViews(table, channels, stack)

    def load(self, buffers: Buffers) -> Array:
        parts, starts = self.stack.parts, self.stack.starts
        if len(parts) == 1 and parts[0].ndim == 1:
            return take(parts[0], self.indices)
        out = buffers.empty((len(self), *self.stack.row_shape), self.stack.dtype)
        if len(parts) == 1 and parts[0].flags.c_contiguous:
            return parts[0].take(self.indices, axis=0, out=out, mode="clip")  # "raise" would copy twice
        if len(self) and self.stack.is_planar_rgb:  # which NumPy would interleave a byte at a time
            self.views(planar=False).copy_into(views_of(out))
            return out
        owners = np.searchsorted(starts, self.indices, side="right") - 1
        for owner in np.unique(owners):
            rows = np.flatnonzero(owners == owner)
            out[rows] = parts[owner][self.indices[rows] - starts[owner]]
        return out


def views_of(images: Array) -> ImageViews:
    """Of a uint8 NHWC batch."""
    return Gather(Stack([images]), np.array(range(len(images)), np.int64)).views(planar=False)
