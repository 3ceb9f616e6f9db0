"""Exact sums of pixels."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.checked import array_at
from feedline.kernels.jit import inlined, no_alloc

_MAX_RUN = 2**16  # values, whose squares still add up in 32 bits


@no_alloc
def sum_channels(out: Array, views: Array) -> None:
    """Add to `out[0]` the sum of each channel of uint8 images, and to `out[1]` that of their squares."""
    for view in views:
        # Order does not matter to a sum, so any image is read upwards through memory.
        rows, row_step, count, step = view.height, view.row_step, view.width, view.pixel_step
        first = view.address + min((rows - 1) * row_step, 0) + min((count - 1) * step, 0)
        row_step, step = abs(row_step), abs(step)
        if row_step < step:
            rows, row_step, count, step = count, step, rows, row_step
        if row_step == count * step:
            rows, count = 1, rows * count
        for row in range(rows):
            for start in range(0, count, _MAX_RUN):
                for channel in range(out.shape[1]):
                    at = first + row * row_step + start * step + channel * view.channel_step
                    length = min(count - start, _MAX_RUN)
                    if step == 1:  # a loop is vectorised only if its step is a constant
                        total, squares = _sum_run(at, 1, length)
                    elif step == 3:
                        total, squares = _sum_run(at, 3, length)
                    else:
                        total, squares = _sum_run(at, step, length)
                    out[0, channel] += total
                    out[1, channel] += squares


@inlined
def _sum_run(address: int, step: int, length: int) -> tuple[np.uint32, np.uint32]:
    values, total, squares = array_at(address, (length - 1) * step + 1), np.uint32(0), np.uint32(0)
    for index in range(length):
        value = values[np.uint64(index * step)]
        total, squares = np.uint32(total + value), np.uint32(squares + value * value)
    return total, squares
