"""Indexing that keeps the GIL."""

from feedline.core.spec import Array
from feedline.kernels.jit import brief


@brief
def take(out: Array, values: Array, indices: Array) -> None:
    for row in range(len(out)):
        out[row] = values[indices[row]]
