"""COCO's run lengths as text: five bits a character from "0", lowest first, and a sixth that says more follow."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import with_gil


@with_gil
def unpacked(text: Array, most: int) -> tuple[Array, int]:
    """The counts and their sum, which is -1 unless every character is in the code and every count from 0 to `most`."""
    counts = np.empty(len(text), np.int32)
    found = total = value = shift = 0
    for code in text.astype(np.int64) - 48:
        if not 0 <= code < 64 or shift > 30:
            return counts, -1
        value |= (code & 31) << shift
        shift += 5
        if not code & 32:
            if code & 16:
                value -= 1 << shift
            if found > 2:  # from the fourth on, they are differences
                value += counts[found - 2]
            if not 0 <= value <= most:
                return counts, -1
            counts[found] = value
            found, total, value, shift = found + 1, total + value, 0, 0
    return counts[:found], -1 if shift else total
