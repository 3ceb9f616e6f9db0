"""What the headers of JPEG and PNG share: numbers, signatures and the orientation. Callers check the bounds."""

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.jit import helper

ABSENT, UNCLEAR = -1, -2  # in place of an orientation
_XMP_TAG = np.frombuffer(b"tiff:Orientation", np.uint8)


@helper
def holds(content: Array, at: int, end: int, text: Array) -> bool:
    matched = 0
    while matched < len(text) and at + matched < end and content[at + matched] == text[matched]:
        matched += 1
    return matched == len(text)


@helper
def exif_orientation(content: Array, start: int, end: int) -> int:
    """From the first directory of the TIFF structure at `start`."""
    if end - start < 8 or content[start] != content[start + 1] or content[start] not in (0x49, 0x4D):
        return UNCLEAR
    big = content[start] == 0x4D
    directory = start + number_at(content, start + 4, 4, big)
    if number_at(content, start + 2, 2, big) != 42 or directory + 2 > end:
        return UNCLEAR
    orientation, beyond = ABSENT, directory + 2 + 12 * number_at(content, directory, 2, big)
    if beyond > end:
        return UNCLEAR
    for entry in range(directory + 2, beyond, 12):
        if number_at(content, entry, 2, big) == 274:
            one_short = (
                number_at(content, entry + 2, 2, big) == 3 and number_at(content, entry + 4, 4, big) == 1
            )
            orientation = number_at(content, entry + 8, 2, big) if one_short else UNCLEAR
    return orientation


@helper
def number_at(content: Array, at: int, size: int, big_endian: bool) -> int:
    number = 0
    for place in range(size):
        number = number << 8 | content[at + (place if big_endian else size - 1 - place)]
    return number


@helper
def xmp_orientation(content: Array, start: int, end: int) -> int:
    """The digit in `tiff:Orientation="6` or `tiff:Orientation>6`, where Pillow also looks."""
    for at in range(start + len(_XMP_TAG), end - 2):
        if content[at] in (0x3D, 0x3E) and holds(content, at - len(_XMP_TAG), end, _XMP_TAG):
            digit = int64(content[at + 1 if content[at] == 0x3E else at + 2]) - 0x30
            if 0 <= digit <= 9 and (content[at] == 0x3E or content[at + 1] == 0x22):
                return int(digit)
    return ABSENT
