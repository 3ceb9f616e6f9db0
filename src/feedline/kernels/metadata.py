"""Reading numbers, signatures and the orientation from file headers. Callers check the bounds."""

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.jit import helper

ABSENT, MALFORMED = -1, -2  # returned instead of an orientation
_XMP_TAG = np.frombuffer(b"tiff:Orientation", np.uint8)


@helper
def starts_with(content: Array, at: int, end: int, text: Array) -> bool:
    """Return whether `content[at:end]` begins with `text`."""
    matched = 0
    while matched < len(text) and at + matched < end and content[at + matched] == text[matched]:
        matched += 1
    return matched == len(text)


@helper
def read_uint(content: Array, at: int, size: int, big_endian: bool) -> int:
    """Read an unsigned integer of `size` bytes."""
    number = 0
    for index in range(size):
        number = number << 8 | content[at + (index if big_endian else size - 1 - index)]
    return number


@helper
def read_exif_orientation(content: Array, start: int, end: int) -> int:
    """Return the orientation in the first directory of the TIFF structure at `start`."""
    if end - start < 8 or content[start] != content[start + 1] or content[start] not in (0x49, 0x4D):
        return MALFORMED
    big = content[start] == 0x4D
    directory = start + read_uint(content, start + 4, 4, big)
    if read_uint(content, start + 2, 2, big) != 42 or directory + 2 > end:
        return MALFORMED
    orientation, entries_end = ABSENT, directory + 2 + 12 * read_uint(content, directory, 2, big)
    if entries_end > end:
        return MALFORMED
    for entry in range(directory + 2, entries_end, 12):
        if read_uint(content, entry, 2, big) == 274:
            is_short = (
                read_uint(content, entry + 2, 2, big) == 3 and read_uint(content, entry + 4, 4, big) == 1
            )
            orientation = read_uint(content, entry + 8, 2, big) if is_short else MALFORMED
    return orientation


@helper
def read_xmp_orientation(content: Array, start: int, end: int) -> int:
    """Return the digit in `tiff:Orientation="6` or `tiff:Orientation>6`, where Pillow also looks."""
    for at in range(start + len(_XMP_TAG), end - 2):
        if content[at] in (0x3D, 0x3E) and starts_with(content, at - len(_XMP_TAG), end, _XMP_TAG):
            digit = int64(content[at + 1 if content[at] == 0x3E else at + 2]) - 0x30
            if 0 <= digit <= 9 and (content[at] == 0x3E or content[at + 1] == 0x22):
                return int(digit)
    return ABSENT
