"""Copying pixels to new places, as in a flip, a transposition or a resize to the nearest."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import no_alloc


@no_alloc
def gather(out: Array, images: Array, chosen: Array, rows: Array, columns: Array) -> None:
    """Images and results are flat. A chosen one is read at each sum of a row's offset and a column's."""
    for sample in range(len(out)):
        if not chosen[sample]:
            for at in range(out.shape[1]):
                out[sample, at] = images[sample, at]
            continue
        for y in range(len(rows)):
            start, row = np.uint64(y * len(columns)), rows[y]
            for x in range(len(columns)):
                out[sample, start + np.uint64(x)] = images[sample, row + columns[x]]
