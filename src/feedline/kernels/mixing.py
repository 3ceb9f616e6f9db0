"""MixUp and CutMix on a batch, and the random weights that mixtures are made with.

Both work in place. Each sample in `ring` takes from the next, and the last takes from `first`, a copy of the first.
"""

import math
from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, kernel, with_gil
from feedline.kernels.random import gaussian, random_bits, uniform


@kernel
def blend(
    rows: Array, ring: Array, first: Array, weight: float, donor_weight: float, rounding: float
) -> None:
    """Replace each row by a weighted sum of itself and the next. `rounding` is 0.5 for integers, and else 0."""
    for index in range(len(ring)):
        row, donor = rows[ring[index]], rows[ring[index + 1]] if index + 1 < len(ring) else first
        for at in range(len(row)):
            row[at] = weight * row[at] + donor_weight * donor[at] + rounding


@kernel
def paste(images: Array, ring: Array, first: Array, top: int, bottom: int, left: int, right: int) -> None:
    """Copy a box into each image from the next. `images` is bytes, as (samples, planes, height, bytes of a row)."""
    for index in range(len(ring)):
        image, donor = images[ring[index]], images[ring[index + 1]] if index + 1 < len(ring) else first
        for plane in range(len(image)):
            for y in range(top, bottom):
                row, source = image[plane, y, left:right], donor[plane, y, left:right]
                for x in range(len(row)):
                    row[x] = source[x]


@with_gil
def fill_dirichlet(shares: Array, seeds: Array, alpha: float) -> None:
    """Draw for each seed a column of shares that add up to 1. With two rows, the first is Beta(alpha, alpha)."""
    for sample in range(len(seeds)):
        largest, total = -math.inf, 0.0
        for part in range(len(shares)):
            shares[part, sample] = _draw_log_gamma(np.int64(random_bits(seeds[sample], part)), alpha)
            largest = max(largest, shares[part, sample])
        for part in range(len(shares)):
            shares[part, sample] = math.exp(shares[part, sample] - largest)
            total += shares[part, sample]
        for part in range(len(shares)):
            shares[part, sample] /= total


@helper
def _draw_log_gamma(stream: Any, alpha: float) -> float:
    """Draw the logarithm of a Gamma(alpha) number, which would itself underflow for a small alpha.

    Marsaglia and Tsang's method gives Gamma(alpha + 1), and a power of a uniform number takes the 1 off.
    """
    shape, counter = alpha + 2 / 3, 1
    while True:
        normal = gaussian(stream, counter)
        cube = (1 + normal / math.sqrt(9 * shape)) ** 3
        limit = normal**2 / 2 + shape * (1 - cube + math.log(cube)) if cube > 0 else -math.inf
        if math.log(1 - uniform(stream, counter + 1)) <= limit:
            return math.log(shape * cube) + math.log(1 - uniform(stream, 0)) / alpha
        counter += 2
