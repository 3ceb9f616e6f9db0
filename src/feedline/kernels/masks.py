"""Loops over the classes of a mask. Each takes its pixels as one row."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import kernel


@kernel
def look_up(out: Array, pixels: Array, keys: Array, classes: Array) -> int:
    """`pixels` has a column for each channel, and `keys` are sorted. The first pixel with no key, or -1."""
    last, found = -1, 0
    for place in range(len(pixels)):
        key = 0
        for channel in range(pixels.shape[1]):
            key = key << 8 | pixels[place, channel]
        if key != last:  # which is seldom, as classes come in runs
            last, found = key, int(np.searchsorted(keys, key))
            if found == len(keys) or keys[found] != key:
                return place
        out[place] = classes[found]
    return -1


@kernel
def largest_share(window: Array, ignored: int, counts: Array) -> float:
    """Of the pixels that are not `ignored`, or 1 if all are. `counts` has room for any value."""
    counts[:] = 0
    for row in window:
        for value in row:
            counts[value] += 1
    if 0 <= ignored < len(counts):
        counts[ignored] = 0
    return float(counts.max() / counts.sum()) if counts.any() else 1.0
