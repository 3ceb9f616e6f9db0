"""Mixing the images of a batch, and the random shares that mixtures are made with."""

import math
from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, kernel, with_gil
from feedline.kernels.random import bits, gaussian, unit


@with_gil
def fill_dirichlet(shares: Array, seeds: Array, alpha: float) -> None:
    """For each seed, a column of shares that add up to 1. Two of them are Beta(alpha, alpha) and the rest."""
    for sample in range(len(seeds)):
        largest, total = -math.inf, 0.0
        for part in range(len(shares)):
            shares[part, sample] = _log_gamma(np.int64(bits(seeds[sample], part)), alpha)
            largest = max(largest, shares[part, sample])
        for part in range(len(shares)):
            shares[part, sample] = math.exp(shares[part, sample] - largest)
            total += shares[part, sample]
        for part in range(len(shares)):
            shares[part, sample] /= total


@helper
def _log_gamma(stream: Any, alpha: float) -> float:
    """The logarithm of a Gamma(alpha) number, which would itself underflow for a small alpha.

    Marsaglia and Tsang's method gives Gamma(alpha + 1), and a power of a uniform number takes the 1 off.
    """
    shape, counter = alpha + 2 / 3, 1
    while True:
        normal = gaussian(stream, counter)
        cube = (1 + normal / math.sqrt(9 * shape)) ** 3
        limit = normal**2 / 2 + shape * (1 - cube + math.log(cube)) if cube > 0 else -math.inf
        if math.log(1 - unit(stream, counter + 1)) <= limit:
            return math.log(shape * cube) + math.log(1 - unit(stream, 0)) / alpha
        counter += 2


# These work in place. Each row in `ring` takes from the next, and the last from `first`, a copy of the first.


@kernel
def blend(rows: Array, ring: Array, first: Array, own: float, other: float, rounding: float) -> None:
    for place in range(len(ring)):
        row, partner = rows[ring[place]], rows[ring[place + 1]] if place + 1 < len(ring) else first
        for at in range(len(row)):
            row[at] = own * row[at] + other * partner[at] + rounding


@kernel
def paste(images: Array, ring: Array, first: Array, top: int, bottom: int, left: int, right: int) -> None:
    """`images` is bytes, as (samples, planes, height, bytes of a row)."""
    for place in range(len(ring)):
        image, partner = images[ring[place]], images[ring[place + 1]] if place + 1 < len(ring) else first
        for plane in range(len(image)):
            for y in range(top, bottom):
                row, source = image[plane, y, left:right], partner[plane, y, left:right]
                for x in range(len(row)):
                    row[x] = source[x]
