"""Aligned memory for batches, which is reused once no array refers to it."""

import ctypes
import itertools
import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from feedline.core.spec import Array

ALIGNMENT = 64
_MIN_RECYCLED_BYTES = 256 * 1024  # malloc recycles smaller blocks well by itself
_MAX_ROUNDED_BYTES = 128 * 2**20


class Buffers:
    """Allocates arrays, and reuses the memory of the last `spares` that were dropped.

    The system takes longer to supply fresh pages than we take to fill them.
    """

    def __init__(self, spares: int = 0) -> None:
        self._spares: deque[Array] = deque(maxlen=spares)
        self._is_recycling = True

    def empty(self, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
        """Return an uninitialised, aligned array. It stays valid for as long as any view of it lives."""
        size = math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT
        if size < _MIN_RECYCLED_BYTES or not self._spares.maxlen:
            return aligned_empty(shape, dtype)
        block = self._take_block(size)
        # NumPy points a view at the last array in its chain of bases. The memoryview makes that the lease,
        # which therefore dies only with the last view.
        lease = np.frombuffer(block.data, np.uint8)
        if usage := _usage.get():
            usage.held += size
            usage.peak = max(usage.peak, usage.held)
        weakref.finalize(lease, self._recycle, block, usage, size).atexit = False
        return _view_aligned(lease, shape, dtype)

    def release(self) -> None:
        """Give the spares back to the system, and also all memory that is dropped until `resume`."""
        self._is_recycling = False
        self._spares.clear()

    def resume(self) -> None:
        self._is_recycling = True

    def empty_planes(self, shape: Sequence[int]) -> Array:
        """Return uninitialised uint8 images of this NHWC shape, which lie in memory as NCHW."""
        count, height, width, channels = shape
        return self.empty((count, channels, height, width), np.uint8).transpose(0, 2, 3, 1)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Let `allocate` use these buffers, on this thread. A transform's `apply` has no argument for them."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def _recycle(self, block: Array, usage: "Usage | None", size: int) -> None:
        if usage:
            usage.held -= size
        if self._is_recycling:
            self._spares.append(block)

    def _take_block(self, size: int) -> Array:
        """Take the newest spare that fits, or else allocate a block in place of one that has been outgrown.

        There is no lock, as a finalizer could not take one. Each deque call is atomic.
        """
        for _ in range(len(self._spares)):
            try:
                spare = self._spares.pop()
            except IndexError:
                break
            if size <= len(spare) < 4 * size:
                return spare
            self._spares.appendleft(spare)
        for _ in range(len(self._spares)):
            with suppress(IndexError):
                if size // 2 <= len(spare := self._spares.popleft()) < size:
                    break
                self._spares.append(spare)
        # A power of two fits later requests of about this size, and pages that stay untouched cost nothing.
        return np.empty(1 << (size - 1).bit_length() if size < _MAX_ROUNDED_BYTES else size, np.uint8)


@dataclass
class Usage:
    """The bytes of reusable memory that some work holds, and the most that it has held at once."""

    held: int = 0
    peak: int = 0


_active: ContextVar[Buffers | None] = ContextVar("buffers", default=None)
_usage: ContextVar[Usage | None] = ContextVar("usage", default=None)


@contextmanager
def measuring_usage() -> Iterator[Usage]:
    """Count what this thread takes from any `Buffers` inside the block."""
    token = _usage.set(usage := Usage())
    try:
        yield usage
    finally:
        _usage.reset(token)


def allocate(shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
    """Return an uninitialised, aligned array, from the active buffers if there are any."""
    return (_active.get() or Buffers()).empty(shape, dtype)


def aligned_empty(shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
    """Return an uninitialised array whose address is a multiple of `ALIGNMENT`."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return _view_aligned(np.empty(size + ALIGNMENT, np.uint8), shape, dtype)


def cut_aligned(array: Array, sizes: Sequence[int]) -> list[Array]:
    """Cut an array into aligned arrays of so many rows. They are views of it wherever those would be aligned."""
    parts: list[Array] = []
    for size, run in itertools.groupby(sizes):
        count = len([*run])
        stacked, array = array[: count * size].reshape(count, size, *array.shape[1:]), array[count * size :]
        stride = max(-(-stacked[0].nbytes // ALIGNMENT), 1) * ALIGNMENT
        if not (stacked.size and is_aligned(stacked) and (count == 1 or stride == stacked[0].nbytes)):
            padded = aligned_empty((count, stride), np.uint8)[:, : stacked[0].nbytes]
            aligned = padded.view(array.dtype).reshape(stacked.shape)
            aligned[...], stacked = stacked, aligned
        parts += [*stacked]
    return parts


def is_aligned(array: Array) -> bool:
    """Whether an array is contiguous, and its address a multiple of `ALIGNMENT`."""
    return array.flags.c_contiguous and get_address(array) % ALIGNMENT == 0


def get_address(array: Array) -> int:
    """Return the address of an array's first element."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))  # quicker than `array.ctypes`
    except (TypeError, ValueError, BufferError):  # it is read-only, strided, empty or of an exotic dtype
        return array.ctypes.data


def _view_aligned(block: Array, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
    return np.ndarray(shape, dtype, buffer=block, offset=-get_address(block) % ALIGNMENT)
