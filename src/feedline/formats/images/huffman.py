"""Deflate codes (RFC 1951) for filtered pixels, from those of flat pictures to those of noise."""

import functools
import heapq
from itertools import groupby

import numpy as np

from feedline.core.spec import Array

_SPREADS = 0.1, 0.5, 2, 5, 8, 12, 17, 24, 34, 50, 1e9
_LEAST_SHARE = 2**-13  # which keeps words within deflate's 15 bits

# The header writes each word's size, 1 to 15, or a repeat of the last, in four bits.
_REPEAT = 16
_SIZE_ORDER = 16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15

_Word = tuple[int, int]  # bits, first in the lowest place, and how many


@functools.cache
def codes() -> tuple[Array, Array]:
    """The words and sizes that `kernels.png.compress` takes."""
    distances = np.abs(np.arange(256).astype(np.int8).astype(float))
    rows = []
    for spread in _SPREADS:
        weights = (1 + distances / spread) ** -3.5
        sizes = _sizes(np.maximum([*weights / weights.sum(), 0], _LEAST_SHARE).tolist())
        rows.append(_canonical(sizes) + _header(sizes))
    table = np.array([row + [(0, 0)] * (max(map(len, rows)) - len(row)) for row in rows], np.int64)
    return table[..., 0].copy(), table[..., 1].copy()


def _sizes(weights: list[float]) -> list[int]:
    sizes, trees = [0] * len(weights), sorted((weight, [symbol]) for symbol, weight in enumerate(weights))
    while len(trees) > 1:
        (weight, symbols), (other, more) = heapq.heappop(trees), heapq.heappop(trees)
        for symbol in symbols + more:
            sizes[symbol] += 1
        heapq.heappush(trees, (weight + other, symbols + more))
    return sizes


def _canonical(sizes: list[int]) -> list[_Word]:
    words, number, last = [(0, 0)] * len(sizes), 0, 0
    for size, symbol in sorted((size, symbol) for symbol, size in enumerate(sizes) if size):
        number <<= size - last
        words[symbol] = int(f"{number:0{size}b}"[::-1], 2), size
        number, last = number + 1, size
    return words


def _header(sizes: list[int]) -> list[_Word]:
    """Of a final block with 257 literal codes, and one distance code that is never used."""
    size_sizes = [0, *[4] * _REPEAT, 0, 0]
    word_for = _canonical(size_sizes)
    words = [(1, 1), (2, 2), (0, 5), (0, 5), (len(_SIZE_ORDER) - 4, 4)]
    words += [(size_sizes[symbol], 3) for symbol in _SIZE_ORDER]
    for size, run in groupby([*sizes, 1]):
        words.append(word_for[size])
        left = len([*run]) - 1
        while left >= 3:
            words += word_for[_REPEAT], (min(left, 6) - 3, 2)
            left -= min(left, 6)
        words += [word_for[size]] * left
    return words
