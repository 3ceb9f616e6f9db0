"""Gaussians that reflect at the edges: of images, and of the noise that displaces them."""

import math

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.deep.rounding import rounded
from feedline.kernels.jit import helper, inlined, kernel
from feedline.kernels.random import bits


@kernel
def blur(out: Array, images: Array, sigmas: Array, across: Array, down: Array) -> None:
    """`across` and `down` are room for the weights from the middle outwards, in the dtype of the sums."""
    count, height, _, channels = images.shape
    lines, results = images.reshape(count, height, -1), out.reshape(count, height, -1)
    for sample in range(count):
        _gaussian(across, sigmas[sample])
        _gaussian(down, sigmas[sample])
        _convolve(results[sample], lines[sample], channels, across, down)


@kernel
def smooth_noise(out: Array, seeds: Array, sigma: tuple[float, float], radii: tuple[int, int]) -> None:
    """Two planes for each seed: uniform from -1 to 1, and blurred. `radii` has one for each plane."""
    noise = np.empty(out.shape[1:], np.float32)
    first, second = noise[0].reshape(-1), noise[1].reshape(-1)
    for sample in range(len(out)):
        for at in range(len(first)):
            drawn = bits(seeds[sample], at)
            first[at], second[at] = np.int32(drawn) * 2.0**-31, np.int32(drawn >> np.uint64(32)) * 2.0**-31
        for plane in range(2):
            across, down = np.empty(radii[plane] + 1, np.float32), np.empty(radii[plane] + 1, np.float32)
            _gaussian(across, sigma[0])
            _gaussian(down, sigma[1])
            _convolve(out[sample, plane], noise[plane], 1, across, down)


@helper
def _gaussian(weights: Array, sigma: float) -> None:
    total = 1.0
    for tap in range(1, len(weights)):
        total += 2 * math.exp(-0.5 * (tap / sigma) ** 2)
    weights[0] = 1 / total
    for tap in range(1, len(weights)):
        weights[tap] = math.exp(-0.5 * (tap / sigma) ** 2) / total


@inlined
def _reflected(place: int, length: int) -> int:
    period = max(2 * length - 2, 1)
    place = abs(place) if abs(place) < period else place % period
    return min(place, period - place)


@helper
def _convolve(out: Array, lines: Array, channels: int, across: Array, down: Array) -> None:
    """Each line is blurred down into the middle of `padded`, and from there across into `sums`."""
    (height, length), margin = lines.shape, (len(across) - 1) * channels
    padded, sums = np.empty(length + 2 * margin, across.dtype), np.empty(length, across.dtype)
    middle, width = padded[margin : margin + length], length // channels
    for y in range(height):
        _scale(middle, lines[y], down[0])
        for tap in range(1, len(down)):
            _add(middle, lines[_reflected(y - tap, height)], lines[_reflected(y + tap, height)], down[tap])
        for tap in range(1, len(across)):
            for x in (-tap, width - 1 + tap):
                for channel in range(channels):
                    source = _reflected(x, width) * channels + channel
                    padded[margin + x * channels + channel] = middle[source]
        _scale(sums, middle, across[0])
        for tap in range(1, len(across)):
            _add(sums, padded[margin - tap * channels :], padded[margin + tap * channels :], across[tap])
        for at in range(length):
            out[y, at] = rounded(sums[at], out.dtype)


@inlined
def _scale(sums: Array, line: Array, weight: float) -> None:
    for at in range(len(sums)):
        sums[at] = line[at] * weight


@inlined
def _add(sums: Array, one: Array, other: Array, weight: float) -> None:
    for at in range(len(sums)):
        sums[at] += one[at] * weight + other[at] * weight
