"""Parsing a PNG's chunks, without inflating any. Anything unusual or malformed is left to Pillow."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.checked import array_at
from feedline.kernels.jit import Record, helper, no_alloc
from feedline.kernels.libdeflate import crc32
from feedline.kernels.metadata import (
    ABSENT,
    read_exif_orientation,
    read_uint,
    read_xmp_orientation,
    starts_with,
)

HEADER = np.dtype(
    [
        ("ours", np.int64),  # whether its chunks are valid; if not, the other fields mean nothing
        ("address", np.int64),
        ("length", np.int64),  # up to IEND
        ("height", np.int64),
        ("width", np.int64),
        ("depth", np.int64),  # bits in a sample
        ("samples", np.int64),  # in a pixel: grey or an index; grey and alpha; RGB; RGBA
        ("row_bytes", np.int64),  # without the filter's
        ("interlaced", np.int64),
        ("palette", np.int64),  # its offset in the file, or 0 unless the samples are indices
        ("colors", np.int64),
        ("transparent", np.int64),  # whether tRNS makes any colour transparent
        ("compressed", np.int64),  # bytes in all IDAT chunks
        ("zipped_metadata", np.int64),  # whether there is any
    ]
)
FIRST_CHUNK = 33  # after IHDR
IDAT, ICCP, ZTXT, _IEND, _PLTE, _TRNS, _EXIF, _TEXT, _ITXT = (
    int.from_bytes(name) for name in b"IDAT iCCP zTXt IEND PLTE tRNS eXIf tEXt iTXt".split()
)
_GAMA, _CHRM, _SRGB, _PHYS, _ACTL, _FCTL, _FDAT = (
    int.from_bytes(name) for name in b"gAMA cHRM sRGB pHYs acTL fcTL fdAT".split()
)
_SAMPLES = np.array([1, 0, 3, 1, 2, 0, 4])  # by colour type
_INDEXED = 3
_MAX_WIDTH = 2**16  # so that the spare rows of a band take little memory
_MAX_RATIO = 1032  # of DEFLATE
_MAX_ANCILLARIES, MAX_ANCILLARY_BYTES = 63, 2**20 - 1  # within Pillow's limits on text
_SIGNATURE, _XMP = (
    np.frombuffer(text, np.uint8) for text in (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"XML:com.adobe.xmp\0")
)
# Pillow keeps text with its own notes on the image, so under these keywords it changes the decoding.
_KEYWORDS = np.frombuffer(
    b"exif\0xmp\0Raw profile type exif\0interlace\0bbox\0transparency\0default_image\0", np.uint8
)


@no_alloc
def read(
    headers: Array,
    addresses: Array,
    lengths: Array,
    apply_exif: bool,
    max_pixels: int,
    heights: Array,
    widths: Array,
) -> None:
    """Fill in `headers`, and the sizes of the images whose chunks are valid."""
    for row in range(len(headers)):
        header, content = headers[row], array_at(addresses[row], lengths[row])
        header.address = addresses[row]
        header.ours = _read_ihdr(header, content, max_pixels) and _read_chunks(header, content, apply_exif)
        if header.ours:
            heights[row], widths[row] = header.height, header.width


@helper
def read_chunk(content: Array, at: int) -> tuple[int, int, int]:
    """Return a chunk's type, and the start and end of its data. The type is 0 if the file does not hold it all."""
    if at + 12 > len(content):
        return 0, at, at
    end = at + 8 + read_uint(content, at, 4, True)
    return read_uint(content, at + 4, 4, True) if end + 4 <= len(content) else 0, at + 8, end


@helper
def has_valid_crc(content: Array, start: int, end: int) -> bool:
    """Return whether the chunk with this data has the right CRC."""
    return crc32(content[start - 4 : end]) == read_uint(content, end, 4, True)


@helper
def skip_keyword(content: Array, start: int, end: int) -> int:
    """Return the offset after the next NUL, which is beyond `end` if there is none."""
    while start < end and content[start]:
        start += 1
    return start + 1


@helper
def _read_ihdr(header: Record, content: Array, max_pixels: int) -> bool:
    """Read the signature and IHDR, and return whether the kernels support them."""
    if not (len(content) > FIRST_CHUNK and starts_with(content, 0, FIRST_CHUNK, _SIGNATURE)):
        return False
    width, height = read_uint(content, 16, 4, True), read_uint(content, 20, 4, True)
    depth, kind = content[24], content[25]
    if kind > 6 or content[26] or content[27] or content[28] > 1 or not has_valid_crc(content, 16, 29):
        return False
    header.height, header.width, header.depth, header.interlaced = height, width, depth, content[28]
    header.samples, header.palette = _SAMPLES[kind], -1 if kind == _INDEXED else 0
    header.row_bytes = (width * header.samples * header.depth + 7) >> 3
    header.colors = header.transparent = header.compressed = header.zipped_metadata = 0
    min_depth, max_depth = 1 if header.samples == 1 else 8, 8 if kind == _INDEXED else 16
    is_known = header.samples > 0 and min_depth <= depth <= max_depth and depth & (depth - 1) == 0
    return bool(is_known and 0 < width <= _MAX_WIDTH and 0 < height * width <= max_pixels)


@helper
def _read_chunks(header: Record, content: Array, apply_exif: bool) -> bool:
    """Read the chunks after IHDR, and return whether all are acceptable. IDAT's CRCs are checked when it is decoded."""
    end, previous, ancillaries = FIRST_CHUNK - 4, IDAT, 0
    while True:
        kind, start, end = read_chunk(content, end + 4)
        if kind == IDAT:
            if previous != IDAT if header.compressed else start == end:  # they are one run, which starts here
                return False
            header.compressed += end - start
        elif not kind or not has_valid_crc(content, start, end):
            return False
        elif kind == _IEND:
            header.length = start - 8
            plausible = header.height * header.row_bytes <= _MAX_RATIO * header.compressed
            return bool(plausible and header.palette >= 0)
        else:
            ancillaries += 1
            if ancillaries > _MAX_ANCILLARIES or end - start > MAX_ANCILLARY_BYTES:
                return False
            if not _read_ancillary(header, content, kind, start, end, apply_exif):
                return False
        previous = kind


@helper
def _read_ancillary(
    header: Record, content: Array, kind: int, start: int, end: int, apply_exif: bool
) -> bool:
    """Read a chunk other than IDAT, and return False for whatever Pillow might refuse or act on."""
    length = end - start
    if kind == _PLTE:
        if header.palette:
            header.palette, header.colors = start, length // 3
        return not header.compressed and 0 < length <= 768 and length % 3 == 0
    if kind == _TRNS:
        for at in range(start, end):
            header.transparent |= not header.palette or content[at] != 255
        return bool(length <= header.colors if header.palette else length == 2 * header.samples)
    if kind == _EXIF:
        return not apply_exif or _is_upright(read_exif_orientation(content, start, end))
    if kind in (_TEXT, _ITXT, ZTXT, ICCP):
        text = skip_keyword(content, start, end)
        zipped = kind in (ZTXT, ICCP)
        header.zipped_metadata |= zipped
        if text >= end or (kind != _TEXT and content[text]) or _has_special_keyword(content, start, end):
            return False  # that byte is an unknown method, or in iTXt it says that the text is compressed
        if apply_exif and starts_with(content, start, end, _XMP):
            return not zipped and _is_upright(read_xmp_orientation(content, text, end + 1))
        return True
    for at in range(start - 4, start):
        if not 0x61 <= content[at] | (0x20 if at > start - 4 else 0) <= 0x7A:  # letters, the first one small
            return False
    fixed_length = 4 * (kind == _GAMA) + 32 * (kind == _CHRM) + (kind == _SRGB) + 9 * (kind == _PHYS)
    return (not fixed_length or length == fixed_length) and kind not in (_ACTL, _FCTL, _FDAT)


@helper
def _is_upright(orientation: int) -> bool:
    return orientation in (ABSENT, 1)


@helper
def _has_special_keyword(content: Array, start: int, end: int) -> bool:
    at = 0
    for stop in range(len(_KEYWORDS)):
        if not _KEYWORDS[stop]:
            if starts_with(content, start, end, _KEYWORDS[at : stop + 1]):
                return True
            at = stop + 1
    return False
