"""XXH64, a fast hash of bytes. Stored seek indexes depend on its values."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper
from feedline.kernels.simd.checked import read_word

_P1, _P2, _P3, _P4, _P5 = np.array(
    [0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5],
    np.uint64,
)
_ZERO = np.uint64(0)


@helper
def digest(content: Array, seed: int) -> np.int64:
    length, at, start = len(content), 0, np.uint64(seed)
    state = start + _P5
    if length >= 32:
        a, b, c, d = start + _P1 + _P2, start + _P2, start, start - _P1
        while at + 32 <= length:
            a, b = _round(a, read_word(content, at)), _round(b, read_word(content, at + 8))
            c, d = _round(c, read_word(content, at + 16)), _round(d, read_word(content, at + 24))
            at += 32
        state = _rotated(a, 1) + _rotated(b, 7) + _rotated(c, 12) + _rotated(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _round(_ZERO, lane)) * _P1 + _P4
    state += np.uint64(length)
    while at + 8 <= length:
        state = _rotated(state ^ _round(_ZERO, read_word(content, at)), 27) * _P1 + _P4
        at += 8
    if at + 4 <= length:
        word = content[at] | content[at + 1] << 8 | content[at + 2] << 16 | content[at + 3] << 24
        state = _rotated(state ^ np.uint64(word) * _P1, 23) * _P2 + _P3
        at += 4
    while at < length:
        state = _rotated(state ^ content[at] * _P5, 11) * _P1
        at += 1
    state = (state ^ state >> 33) * _P2
    state = (state ^ state >> 29) * _P3
    return np.int64(state ^ state >> 32)


@helper
def _round(state: np.uint64, word: np.uint64) -> np.uint64:
    word = state + word * _P2
    return np.uint64((word << 31 | word >> 33) * _P1)


@helper
def _rotated(word: np.uint64, count: int) -> np.uint64:
    return word << count | word >> 64 - count
