"""Checking and inflating many entries of a zip archive in one call."""

import numpy as np
from numba import types

from feedline.core.spec import Array
from feedline.kernels import libdeflate
from feedline.kernels.jit import helper, kernel
from feedline.kernels.libdeflate import crc32, free_decompressor, new_decompressor
from feedline.kernels.metadata import read_uint
from feedline.kernels.simd import address_of

ENTRY = np.dtype([(name, np.int64) for name in ("start", "size", "packed", "crc", "is_deflated")])
"""A member of an archive. `start` is the offset of its content in a tar, and of its local header in a zip."""

_HEADER, _NAME_LENGTH, _EXTRA_LENGTH = 30, 26, 28  # of a local file header
_inflate = types.ExternalFunction("libdeflate_deflate_decompress", types.intc(*[types.intp] * 6))

IS_LINKED = libdeflate.IS_LINKED and libdeflate.link(_inflate)


@kernel
def read(archive: Array, entries: Array, rows: Array, memory: Array, addresses: Array, lengths: Array) -> int:
    """Read `entries[rows]` until one is damaged or does not fit, and return how many were read.

    Uncompressed entries stay where they are, and the others are inflated into `memory`.
    """
    decompressor = new_decompressor()
    if not decompressor:
        return 0
    count = used = 0
    for row in rows:
        entry = entries[row]
        start = _find_data(archive, entry.start)
        if start < 0 or not 0 <= entry.packed <= len(archive) - start:
            break
        if not 0 <= entry.size <= len(memory) - used:
            break
        packed, out = archive[start : start + entry.packed], memory[used : used + entry.size]
        if entry.is_deflated:
            failed = _inflate(decompressor, address_of(packed), len(packed), address_of(out), len(out), 0)
            if failed or crc32(out) != entry.crc:
                break
            addresses[count] = address_of(out)
        else:
            if len(packed) != entry.size or crc32(packed) != entry.crc:
                break
            addresses[count] = address_of(packed)
        lengths[count] = entry.size
        used += entry.size
        count += 1
    free_decompressor(decompressor)
    return count


@helper
def _find_data(archive: Array, header: int) -> int:
    """Return where an entry's data starts, or -1 if its local header is outside the archive."""
    if not 0 <= header <= len(archive) - _HEADER:
        return -1
    name_length = read_uint(archive, header + _NAME_LENGTH, 2, False)
    extra_length = read_uint(archive, header + _EXTRA_LENGTH, 2, False)
    return header + _HEADER + name_length + extra_length
