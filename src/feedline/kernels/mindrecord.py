"""Finding and unpacking MindRecord's records, in maps of their files.

These read only inside the ranges that they are given. Each returns the first row that is damaged, or -1.
"""

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.jit import helper, kernel, with_gil
from feedline.kernels.simd import load_byte, load_int16, load_int32, loader

_load_int8, _load_int64 = loader(np.int8), loader(np.int64)


@helper
def _big_endian(address: int, size: int) -> int:
    number = 0
    for place in range(size):
        number = number << 8 | load_byte(address + place)
    return number


@helper
def _after(base: int, offset: int, stop: int) -> int:
    """Where the record at `offset` ends, or -1 if that is not by `stop`."""
    if offset > stop - 8:
        return -1
    length: int = _load_int64(base + offset)
    return offset + 8 + length if 0 <= length <= stop - 8 - offset else -1


@helper
def _walk(offsets: Array, first: int, last: int, base: int, start: int, stop: int) -> bool:
    """Note where a group's records start. Other threads may be looking, so only if they fill its range."""
    offset = start
    for _ in range(first, last):
        offset = _after(base, offset, stop)
        if offset < 0:
            return False
    if offset != stop:
        return False
    for index in range(first, last):
        offsets[index] = start
        start = max(_after(base, start, stop), 0)
    return True


@helper
def _record(offsets: Array, index: int, last: int, base: int, start: int, stop: int) -> tuple[int, int]:
    """The noted offset, read once as other threads mend it, and the length if it leads to the next, or -1."""
    offset: int = offsets[index]
    following: int = offsets[index + 1] if index + 1 < last else stop
    leads = offset >= start and _after(base, offset, stop) == following
    return offset, following - offset - 8 if leads else -1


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
    """Each group has its first row in `firsts`, and its shard, start and stop in `ranges`.

    `offsets` has a guess for each row. A group is walked, and its guesses mended, when one proves wrong.
    """
    for row in range(len(indices)):
        index, group, above = indices[row], 0, len(ranges)
        if not 0 <= index < len(offsets):
            raise IndexError("a row is outside the shards")
        while above - group > 1:
            middle = (group + above) // 2
            group, above = (middle, above) if firsts[middle] <= index else (group, middle)
        base, start, stop, last = (
            bases[ranges[group, 0]],
            ranges[group, 1],
            ranges[group, 2],
            firsts[group + 1],
        )
        if not base:
            raise IndexError("a row lies in a shard that is not mapped")
        offset, length = _record(offsets, index, last, base, start, stop)
        if length < 0 and _walk(offsets, firsts[group], last, base, start, stop):
            offset, length = _record(offsets, index, last, base, start, stop)
        if length < 0:
            return row
        addresses[row], lengths[row] = base + offset + 8, length
    return -1


@kernel
def narrow_to_blob(addresses: Array, lengths: Array, wanted: int, count: int) -> int:
    """From records of `count` fields, each behind its length, to one of the fields."""
    for row in range(len(addresses)):
        at, stop = addresses[row], addresses[row] + lengths[row]
        for field in range(count):
            length = _big_endian(at, 8) if at + 8 <= stop else -1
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
    for row in range(len(addresses)):
        counts[row] = _big_endian(addresses[row], 4) if lengths[row] >= 4 else 0
        if 4 + (counts[row] + 3) // 4 + counts[row] > lengths[row]:
            return row
    return -1


@kernel
def unpack(out: Array, addresses: Array, lengths: Array, counts: Array) -> int:
    """Integers of 1, 2, 4 or 8 bytes behind their two-bit width codes, one row after another."""
    place = 0
    for row in range(len(addresses)):
        codes, stop = addresses[row] + 4, addresses[row] + lengths[row]
        at = codes + (counts[row] + 3) // 4
        for element in range(counts[row]):
            width = 1 << (int64(load_byte(codes + element // 4)) >> (6 - 2 * (element & 3)) & 3)
            if at + width > stop:
                return row
            number = (
                _load_int8(at)
                if width == 1
                else load_int16(at)
                if width == 2
                else load_int32(at)
                if width == 4
                else _load_int64(at)
            )
            out[place] = number
            if out[place] != number:
                return row
            place += 1
            at += width
        if at != stop:
            return row
    return -1


@kernel
def join(out: Array, addresses: Array, lengths: Array) -> None:
    start = 0
    for row in range(len(addresses)):
        part, address = out[start : start + lengths[row]], addresses[row]
        for place in range(len(part)):
            part[np.uint64(place)] = load_byte(address + place)
        start += len(part)
