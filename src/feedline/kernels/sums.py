"""Exact sums of pixels."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import kernel

_PIXELS, _ROUNDS = 256, 2**16  # summed side by side, and so often that the squares still fit 32 bits


@kernel
def sum_channels(out: Array, values: Array) -> None:
    """Add to `out[0]` the sum of each channel of flat, interleaved bytes, and to `out[1]` that of their squares."""
    channels = out.shape[1]
    length = _PIXELS * channels
    for first in range(0, len(values), length * _ROUNDS):
        sums, squares = np.zeros(length, np.uint32), np.zeros(length, np.uint32)
        for start in range(first, min(first + length * _ROUNDS, len(values)), length):
            block = values[start : start + length]
            for at in range(len(block)):
                sums[at] += block[at]
                squares[at] += np.uint16(block[at] * block[at])
        for at in range(length):
            out[0, at % channels] += sums[at]
            out[1, at % channels] += squares[at]
