"""Copies of batches of images that change their layout or dtype, by kernels where NumPy would be slow."""

from typing import Any

import numpy as np

from feedline import kernels
from feedline.batch.buffers import allocate
from feedline.core.spec import Array

_MIN_VALUES = 2**11  # for a kernel to be worth its call


def copy_batch(out: Array, values: Array) -> Array:
    """Copy a batch into a contiguous array of its shape and dtype, and return that."""
    if values.ndim == 4 and values.size >= _MIN_VALUES and values.dtype in (np.uint8, np.float32, np.uint32):
        for to_planes, axis, order in (True, 1, (0, 2, 3, 1)), (False, 3, (0, 3, 1, 2)):
            stored = values.transpose(order)
            if values.shape[axis] == 3 and stored.flags.c_contiguous and stored.flags.aligned:
                word = f"u{values.itemsize}"
                source = make_read_only(stored.reshape(len(out), -1).view(word))
                kernels.layouts.transpose(out.reshape(source.shape).view(word), source, 3, to_planes)
                return out
    np.copyto(out, values)
    return out


def to_contiguous(values: Array) -> Array:
    """Return a batch as it is if it is contiguous, and else a copy."""
    return values if values.flags.c_contiguous else copy_batch(allocate(values.shape, values.dtype), values)


def cast(values: Array, dtype: np.dtype[Any]) -> Array:
    """Return `values.astype(dtype)`."""
    if not (
        values.dtype == np.float32
        and dtype == np.float16
        and values.size >= _MIN_VALUES
        and values.flags.aligned
    ):
        return values.astype(dtype)
    out = allocate(values.shape, dtype)
    flat = make_read_only(to_contiguous(values).reshape(-1))
    return out if kernels.layouts.to_float16(out.reshape(-1).view(np.uint16), flat) else values.astype(dtype)


def make_read_only(view: Array) -> Array:
    """Make a view read-only, since Numba would otherwise compile a kernel for each kind."""
    view.flags.writeable = False
    return view
