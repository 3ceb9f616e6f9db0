"""Walking the headers of a tar archive: ustar, with the long names and sizes of pax and GNU."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, kernel

BLOCK = 512
MAX_NAME_BYTES = 4096
MEMBER = np.dtype(
    [(field, np.int64) for field in ("start", "size", "key", "key_end", "extension", "name", "name_size")]
)
"""`key` and `extension` are hashes. `name` is where the last part of the name lies in the archive, and
`key_end` is how much of `keys` is filled, which grows only where a key differs from the one before."""
DONE, FULL, DAMAGED, CUT_SHORT, LINK, LONG_NAME = range(6)  # why a walk ended
IS_FOLDER, IS_SPECIAL = -1, -2
"""What a member that is no plain file has as its size."""

_SLASH, _DOT, _SPACE, _ZERO = b"/. 0"
_FILE, _HARD_LINK, _SOFT_LINK, _FOLDER, _CONTIGUOUS, _PAX, _GNU_NAME, _SPARSE = b"01257xLS"
_PAX_PATH, _PAX_SIZE, _PAX_SPARSE, _USTAR = (
    np.frombuffer(text, np.uint8) for text in (b"path=", b"size=", b"GNU.sparse.", b"ustar\0")
)


@kernel
def walk(tar: Array, at: int, members: Array, keys: Array, everything: bool) -> tuple[int, int, int]:
    """List the files named `key.extension`, from `at` on. Return why and where the walk ended, and their count.

    With `everything`, list each entry, with its whole name as the key.
    """
    count = filled = 0
    name = np.empty(MAX_NAME_BYTES, np.uint8)
    long_at, long_size, pax_size, sparse, ended = 0, 0, -1, False, False
    while at + BLOCK <= len(tar):
        header = tar[at : at + BLOCK]
        total = 0
        for index in range(BLOCK):
            total += header[index]
        ended = total == 0
        if ended:  # but go on, for archives that were joined with cat
            at += BLOCK
            continue
        for index in range(148, 156):
            total += _SPACE - int(np.int64(header[index]))
        kind, size, start = header[156], _parse_number(header[124:136], 8), at + BLOCK
        is_file = kind in (0, _FILE, _CONTIGUOUS)
        if total != _parse_number(header[148:156], 8) or size < 0:
            return DAMAGED, at, count
        if is_file and pax_size >= 0:
            size = pax_size
        elif _HARD_LINK <= kind < _CONTIGUOUS:
            size = 0
        if size > len(tar) - start:
            return CUT_SHORT, at, count
        after = start + (size + BLOCK - 1) // BLOCK * BLOCK

        if kind == _GNU_NAME:
            long_at, long_size = start, _strlen(tar[start : start + size])
        elif kind == _PAX:  # records of the form "<length> <keyword>=<value>\n"
            record = start
            while record < start + size and tar[record]:
                space = record
                while space < start + size and tar[space] != _SPACE:
                    space += 1
                length = _parse_number(tar[record:space], 10)
                if length < space - record + 3 or length > start + size - record:
                    return DAMAGED, at, count
                record += length
                text = tar[space + 1 : record - 1]
                if _starts_with(text, _PAX_PATH):
                    long_at, long_size = space + 6, len(text) - 5
                elif _starts_with(text, _PAX_SIZE):
                    pax_size = _parse_number(text[5:], 10)
                sparse |= _starts_with(text, _PAX_SPARSE)
        elif is_file or kind <= _FOLDER or kind == _SPARSE:
            if long_size > MAX_NAME_BYTES:
                return LONG_NAME, at, count
            length = 0
            if not long_size:
                long_at, long_size = at, _strlen(header[:100])
                if _starts_with(header[257:], _USTAR) and header[345]:
                    length = _append(name, 0, header[345 : 345 + _strlen(header[345:500])]) + 1
                    name[length - 1] = _SLASH
            length = _append(name, length, tar[long_at : long_at + long_size])
            dot = length if everything else _measure_key(name[:length])
            if everything and (sparse or not is_file):
                size = IS_FOLDER if kind == _FOLDER else IS_SPECIAL
            elif dot and (sparse or kind in (_HARD_LINK, _SOFT_LINK, _SPARSE)):
                return LINK, at, count
            if dot and (is_file or everything):
                member = members[count]
                member.start, member.size, member.name_size = start, size, length - dot - 1
                member.name = long_at + long_size - member.name_size
                member.key, member.extension = _hash(name[:dot]), _hash(name[dot:length])
                if everything or not count or member.key != members[count - 1].key:
                    for index in range(dot):
                        keys[filled + index] = name[index]
                    filled += dot
                member.key_end = filled
                count += 1
                if count == len(members) or filled + MAX_NAME_BYTES > len(keys):
                    return FULL, after, count
            long_size, pax_size, sparse = 0, -1, False
        at = after
    return DONE if ended else CUT_SHORT, at, count


@helper
def _parse_number(text: Array, base: int) -> int:
    """Parse digits padded with spaces or NULs, or GNU's big-endian bytes. Anything else is -1."""
    value, binary = 0, len(text) > 0 and text[0] == 0x80
    for index in range(1 if binary else 0, len(text)):
        byte = np.int64(text[index])
        if value >> 54:
            return -1
        if binary:
            value = value * 256 + int(byte)
        elif _ZERO <= byte < _ZERO + base:
            value = value * base + int(byte) - _ZERO
        elif byte == 0:
            break
        elif byte != _SPACE:
            return -1
    return value


@helper
def _measure_key(name: Array) -> int:
    """Return a path's length up to the first dot of its file name, or 0 for no dot, a dotfile or a `__note__`."""
    first = dot = top = 0
    for index in range(len(name)):
        if name[index] == _SLASH:
            first, dot, top = index + 1, 0, top or index
        elif name[index] == _DOT and not dot:
            dot = index
    top = top or len(name)
    is_note = top >= 4 and name[0] == name[1] == name[top - 2] == name[top - 1] == ord("_")
    return 0 if not dot or name[first] == _DOT or is_note else dot


@helper
def _strlen(text: Array) -> int:
    length = 0
    while length < len(text) and text[length]:
        length += 1
    return length


@helper
def _starts_with(text: Array, prefix: Array) -> bool:
    index = 0
    while index < min(len(prefix), len(text)) and text[index] == prefix[index]:
        index += 1
    return index == len(prefix)


@helper
def _append(out: Array, at: int, text: Array) -> int:
    """Copy `text` into `out` at `at`, and return where it ends."""
    for index in range(len(text)):
        out[at + index] = text[index]
    return at + len(text)


@helper
def _hash(text: Array) -> np.int64:
    """Return the FNV-1a hash."""
    value = np.uint64(0xCBF29CE484222325)
    for index in range(len(text)):
        value = (value ^ np.uint64(text[index])) * np.uint64(0x100000001B3)
    return np.int64(value)
