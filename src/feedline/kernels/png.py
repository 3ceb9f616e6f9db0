"""PNG's filtering and compression, with Huffman codes that are made in advance."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, kernel
from feedline.kernels.simd.vectors import address_of, store

_AVERAGE = 3
_END_OF_BLOCK = 256


@helper
def _filter(out: Array, rows: Array, channels: int) -> None:
    """Each byte less the mean of those to its left and above it."""
    for y in range(len(rows)):
        line, row, above, weight = out[y], rows[y], rows[max(y - 1, 0)], min(y, 1)
        line[0] = _AVERAGE
        for x in range(channels):
            line[1 + x] = row[x] - (weight * above[x] >> 1)
        rest, here, up = line[1 + channels :], row[channels:], above[channels:]
        for x in range(len(rest)):
            at = np.uint64(x)
            rest[at] = here[at] - (np.int64(row[at]) + weight * up[at] >> 1)


@helper
def _cheapest(content: Array, sizes: Array) -> int:
    counts = np.zeros(_END_OF_BLOCK, np.int64)
    for byte in content:
        counts[byte] += 1
    best, least = 0, 2**62
    for code in range(len(sizes)):
        bits = 0
        for byte in range(_END_OF_BLOCK):
            bits += counts[byte] * sizes[code, byte]
        if bits < least:
            best, least = code, bits
    return best


@helper
def _put(at: int, pending: int, held: int, word: int, size: int) -> tuple[int, int, int]:
    pending |= word << held
    store(at, pending)
    held += size
    return at + (held >> 3), pending >> (held & ~7), held & 7


@kernel
def compress(
    out: Array, lengths: Array, filtered: Array, images: Array, channels: int, words: Array, sizes: Array
) -> None:
    """One deflate block for each image, in whichever code is shortest for it.

    A code is a row of `words` and of their `sizes` in bits: for each byte, the block's end, and then the
    words of the block's header. A row of `out` must have room for the longest, and eight bytes more.
    """
    for image in range(len(images)):
        _filter(filtered[image], images[image], channels)
        content = filtered[image].reshape(-1)
        code = _cheapest(content, sizes)
        word, size = words[code], sizes[code]
        start = address_of(out) + image * out.shape[1]
        at, pending, held = start, 0, 0
        for place in range(_END_OF_BLOCK + 1, len(word)):
            at, pending, held = _put(at, pending, held, word[place], size[place])
        for byte in content:
            at, pending, held = _put(at, pending, held, word[byte], size[byte])
        at, pending, held = _put(at, pending, held, word[_END_OF_BLOCK], size[_END_OF_BLOCK])
        lengths[image] = at - start + (held > 0)
