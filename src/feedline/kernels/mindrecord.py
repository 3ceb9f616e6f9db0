"""Finding and unpacking MindRecord's records, in memory maps of their files.

These read only inside the ranges that they are given. Those that return an int give the first damaged row, or -1.
"""

from typing import Any

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined, kernel, with_gil
from feedline.kernels.simd import load_byte, load_int16, load_int32, make_loader

_load_int8, _load_int64 = make_loader(np.int8), make_loader(np.int64)


@kernel
def find_records(
    addresses: Array,
    lengths: Array,
    indices: Array,
    firsts: Array,
    ranges: Array,
    bases: Array,
    offsets: Array,
) -> int:
    """Write the address and length of the record of each of `indices`.

    Each group of records has its first row in `firsts`, and its shard, start and stop in `ranges`. `offsets` has
    a guess for each row. When one proves wrong, its group is walked and its guesses are mended.
    """
    for row in range(len(indices)):
        index, group, above = indices[row], 0, len(ranges)
        if not 0 <= index < len(offsets):
            raise IndexError("a row is outside the shards")
        while above - group > 1:
            middle = (group + above) // 2
            group, above = (middle, above) if firsts[middle] <= index else (group, middle)
        base, start, stop = bases[ranges[group, 0]], ranges[group, 1], ranges[group, 2]
        last = firsts[group + 1]
        if not base:
            raise IndexError("a row lies in a shard that is not mapped")
        offset, length = _check_offset(offsets, index, last, base, start, stop)
        if length < 0 and _walk_group(offsets, firsts[group], last, base, start, stop):
            offset, length = _check_offset(offsets, index, last, base, start, stop)
        if length < 0:
            return row
        addresses[row], lengths[row] = base + offset + 8, length
    return -1


@kernel
def narrow_to_blob(addresses: Array, lengths: Array, wanted: int, count: int) -> int:
    """Narrow each range from a record of `count` fields, each behind its length, to the field `wanted`."""
    for row in range(len(addresses)):
        at, stop = addresses[row], addresses[row] + lengths[row]
        for field in range(count):
            length = _load_big_endian(at, 8) if at + 8 <= stop else -1
            if not 0 <= length <= stop - at - 8:
                return row
            if field == wanted:
                addresses[row], lengths[row] = at + 8, length
            at += 8 + length
        if at != stop:
            return row
    return -1


@with_gil
def count_packed(counts: Array, addresses: Array, lengths: Array) -> int:
    """Write how many integers each packed array holds."""
    for row in range(len(addresses)):
        counts[row] = _load_big_endian(addresses[row], 4) if lengths[row] >= 4 else 0
        if 4 + (counts[row] + 3) // 4 + counts[row] > lengths[row]:
            return row
    return -1


@kernel
def unpack(out: Array, addresses: Array, lengths: Array, counts: Array) -> int:
    """Unpack integers of 1, 2, 4 or 8 bytes, which follow their two-bit width codes, one row after another."""
    index = 0
    for row in range(len(addresses)):
        codes, stop = addresses[row] + 4, addresses[row] + lengths[row]
        at = codes + (counts[row] + 3) // 4
        for element in range(counts[row]):
            width = 1 << (int64(load_byte(codes + element // 4)) >> (6 - 2 * (element & 3)) & 3)
            if at + width > stop:
                return row
            number = _load_signed(at, width)
            out[index] = number
            if out[index] != number:
                return row
            index += 1
            at += width
        if at != stop:
            return row
    return -1


@kernel
def concat_ranges(out: Array, addresses: Array, lengths: Array) -> None:
    """Copy ranges of bytes into `out`, end to end."""
    start = 0
    for row in range(len(addresses)):
        part, address = out[start : start + lengths[row]], addresses[row]
        for index in range(len(part)):
            part[np.uint64(index)] = load_byte(address + index)
        start += len(part)


@helper
def _load_big_endian(address: int, size: int) -> int:
    number = 0
    for index in range(size):
        number = number << 8 | load_byte(address + index)
    return number


@helper
def _find_record_end(base: int, offset: int, stop: int) -> int:
    """Return where the record at `offset` ends, or -1 if that is after `stop`."""
    if offset > stop - 8:
        return -1
    length: int = _load_int64(base + offset)
    return offset + 8 + length if 0 <= length <= stop - 8 - offset else -1


@helper
def _walk_group(offsets: Array, first: int, last: int, base: int, start: int, stop: int) -> bool:
    """Note where a group's records start. Other threads may be reading, so do it only if they fill its range."""
    offset = start
    for _ in range(first, last):
        offset = _find_record_end(base, offset, stop)
        if offset < 0:
            return False
    if offset != stop:
        return False
    for index in range(first, last):
        offsets[index] = start
        start = max(_find_record_end(base, start, stop), 0)
    return True


@helper
def _check_offset(offsets: Array, index: int, last: int, base: int, start: int, stop: int) -> tuple[int, int]:
    """Return a record's noted offset, and its length or -1. Each offset is read once, as other threads may mend it."""
    offset: int = offsets[index]
    following: int = offsets[index + 1] if index + 1 < last else stop
    is_valid = offset >= start and _find_record_end(base, offset, stop) == following
    return offset, following - offset - 8 if is_valid else -1


@inlined
def _load_signed(address: int, size: int) -> Any:
    if size == 1:
        return _load_int8(address)
    if size == 2:
        return load_int16(address)
    return load_int32(address) if size == 4 else _load_int64(address)
