"""Aligned memory for batches, recycled once nobody can see it."""

import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from feedline.core.spec import Array

ALIGNMENT = 64
_SMALLEST_RECYCLED = 256 * 1024  # malloc recycles smaller blocks well by itself
_LARGEST_ROUNDED = 128 * 2**20


def aligned_empty(shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return _carve(np.empty(size + ALIGNMENT, np.uint8), shape, dtype)


def is_aligned(array: Array) -> bool:
    return array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0


def _carve(block: Array, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
    return np.ndarray(shape, dtype, buffer=block, offset=-block.ctypes.data % ALIGNMENT)


class Buffers:
    """Hands out arrays, and keeps the last few that were dropped: fresh pages cost more than filling them."""

    def __init__(self, spares: int = 0) -> None:
        self._spares: deque[Array] = deque(maxlen=spares)

    def empty(self, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT
        if size < _SMALLEST_RECYCLED or not self._spares.maxlen:
            return aligned_empty(shape, dtype)
        block = self._block(size)
        # NumPy points a view at the last array in its chain of bases. The memoryview makes that the lease,
        # which therefore dies only with the last view.
        lease = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lease, self._spares.append, block).atexit = False
        return _carve(lease, shape, dtype)

    def empty_planes(self, shape: Sequence[int]) -> Array:
        """uint8 images of this NHWC shape, which lie in memory as NCHW."""
        count, height, width, channels = shape
        return self.empty((count, channels, height, width), np.uint8).transpose(0, 2, 3, 1)

    def _block(self, size: int) -> Array:
        """The newest spare that fits. Each deque call is atomic, and a finalizer could not take a lock."""
        for _ in range(len(self._spares)):
            try:
                spare = self._spares.pop()
            except IndexError:
                break
            if size <= len(spare) < 4 * size:
                return spare
            self._spares.appendleft(spare)
        # A power of two fits later requests of about this size, and pages that stay untouched cost nothing.
        return np.empty(1 << (size - 1).bit_length() if size < _LARGEST_ROUNDED else size, np.uint8)
