"""Parsing a JPEG's headers, up to its scan. Anything unusual or malformed is left to the fallback decoder."""

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.checked import array_at
from feedline.kernels.hashing import xxh64
from feedline.kernels.jit import Record, by_rows, helper, inlined
from feedline.kernels.metadata import (
    ABSENT,
    MALFORMED,
    read_exif_orientation,
    read_xmp_orientation,
    starts_with,
)
from feedline.kernels.simd import address_of, memset

HEADER = np.dtype(
    [
        # 1, or `PROGRESSIVE`, if the kernels can decode it. If 0, the other fields mean nothing.
        ("ours", np.int64),
        ("address", np.int64),
        ("length", np.int64),
        ("height", np.int64),  # as stored, before it is turned upright
        ("width", np.int64),
        ("orientation", np.int64),
        ("components", np.int64),
        ("h_sampling", np.int64),  # luma blocks across an MCU; each chroma component has one
        ("v_sampling", np.int64),
        ("mcus_across", np.int64),
        ("mcus", np.int64),
        ("interval", np.int64),  # MCUs from one restart to the next
        ("frame", np.int64),  # this and the next three are offsets in the file
        ("scan", np.int64),
        ("quant_offsets", np.int64, 4),
        ("codes", np.int64, 8),  # Huffman tables: four for AC, then four for DC
        ("quant_table", np.int64, 3),  # which of those each component uses
        ("ac", np.int64, 3),
        ("dc", np.int64, 3),
    ]
)
TABLES, FIRST_DC_TABLE, PROGRESSIVE = 8, 4, 2
_MIN_INDEXED_BYTES = 4096
_MAX_FILE_BYTES = 2**25 - 1  # an entry point has 28 bits for its position

_SOF0, _SOF1, _SOF2, DHT, SOS, _DQT, _DRI = 0xC0, 0xC1, 0xC2, 0xC4, 0xDA, 0xDB, 0xDD
_APP0, _APP1, _APP14, _APP15, _COM = 0xE0, 0xE1, 0xEE, 0xEF, 0xFE
_SOI, _EXIF, _XMP, _ADOBE = (
    np.frombuffer(text, np.uint8)
    for text in (b"\xff\xd8", b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0", b"Adobe")
)


@by_rows
def read(
    start: int,
    stop: int,
    headers: Array,
    addresses: Array,
    lengths: Array,
    hashes: Array,
    apply_exif: bool,
    at_least: tuple[int, int],
    max_pixels: int,
    indexing: bool,
    heights: Array,
    widths: Array,
    keys: Array,
) -> None:
    """Fill in `headers`, the upright sizes, and each file's key in the seek index, which is 0 if it is not indexed.

    An image that would still be `at_least` this large at half its size is left to the fallback, which can reduce it.
    `hashes` is empty, unless the files have been hashed already.
    """
    for row in range(start, stop):
        header, content = headers[row], array_at(addresses[row], lengths[row])
        memset(address_of(headers) + row * headers.itemsize, np.uint8(0), headers.itemsize)
        keys[row] = 0
        if len(content) > _MAX_FILE_BYTES or not _parse(header, content, apply_exif):
            continue
        header.address, header.length = addresses[row], lengths[row]
        height, width = header.height, header.width
        if header.orientation > 4:
            height, width = width, height
        heights[row], widths[row] = height, width
        reducible = 0 < at_least[0] <= (height + 1) // 2 and at_least[1] <= (width + 1) // 2
        header.ours = height * width <= max_pixels and not reducible
        is_repeat = row and addresses[row] == addresses[row - 1] and lengths[row] == lengths[row - 1]
        if header.ours and content[header.frame - 3] == _SOF2:
            header.ours = PROGRESSIVE
            if is_repeat:  # the fallback cuts consecutive windows from one decoding
                header.ours = headers[row - 1].ours = 0
        elif indexing and header.ours and len(content) >= _MIN_INDEXED_BYTES:
            if len(hashes):
                keys[row] = hashes[row]
            else:
                keys[row] = keys[row - 1] if is_repeat else xxh64(content, len(content))


@helper
def _parse(header: Record, content: Array, apply_exif: bool) -> bool:
    """Read the segments up to the scan, and return whether the kernels can decode this file."""
    if not starts_with(content, 0, len(content), _SOI):
        return False
    end, frame, ycbcr, from_exif, from_xmp = 2, int64(0), True, ABSENT, ABSENT
    while end + 4 <= len(content) and content[end] == 0xFF:
        marker, at = content[end + 1], end + 4
        end += 2 + (content[end + 2] << 8 | content[end + 3])
        if not at <= end <= len(content):
            break
        if marker == SOS:
            orientation = from_xmp if from_exif == ABSENT else from_exif
            header.orientation, header.scan = orientation if 1 <= orientation <= 8 else 1, end
            has_restarts = header.interval != 0
            if orientation == MALFORMED or not frame or not _read_frame(header, content, frame):
                break
            if has_restarts if content[frame - 3] == _SOF2 else not _read_scan(header, content, at):
                break
            return bool(ycbcr or header.components == 1)
        if _SOF0 <= marker <= _SOF2 and not frame and end - at >= 9 and end - at == 6 + 3 * content[at + 5]:
            frame = header.frame = at
        elif marker in (_DQT, DHT):
            if not find_tables(header, content, at, end, marker == DHT):
                break
        elif marker == _DRI and end - at == 2:
            header.interval = content[at] << 8 | content[at + 1]
        elif marker == _APP14 and starts_with(content, at, end, _ADOBE):
            ycbcr = end - at >= 12 and content[at + 11] == 1
        elif marker == _APP1 and apply_exif and starts_with(content, at, end, _EXIF):
            from_exif = read_exif_orientation(content, at + 6, end) if from_exif == ABSENT else MALFORMED
        elif marker == _APP1 and apply_exif and starts_with(content, at, end, _XMP):
            from_xmp = read_xmp_orientation(content, at, end)
        elif not (_APP0 <= marker <= _APP15 or marker == _COM):
            break
    return False


@helper
def find_tables(header: Record, content: Array, at: int, end: int, huffman: bool) -> bool:
    """Note where the tables of a DHT or DQT segment lie, and return whether the segment is valid."""
    while at < end:
        kind, number = content[at] >> 4, content[at] & 15
        if kind > 1 or number > 3 or at + 17 > end:
            return False
        if huffman:
            header.codes[number if kind else FIRST_DC_TABLE + number] = at + 1
            symbols = 0
            for length in range(1, 17):
                symbols += content[at + length]
            if symbols > 256:
                return False
            at += 17 + symbols
        else:
            header.quant_offsets[number] = at
            at += 129 if kind else 65
    return at == end


@helper
def _read_scan(header: Record, content: Array, at: int) -> bool:
    """Read the header of a sequential file's scan, and return whether it has every coefficient of the frame."""
    end, count = header.scan, header.components
    if end - at != 4 + 2 * count or content[at] != count:
        return False
    if content[end - 3] != 0 or content[end - 2] != 63 or content[end - 1] != 0:
        return False
    for component in range(count):
        choice = at + 1 + 2 * component
        dc, ac = FIRST_DC_TABLE + (content[choice + 1] >> 4), content[choice + 1] & 15
        if (
            content[choice] != content[header.frame + 6 + 3 * component]
            or dc >= TABLES
            or ac >= FIRST_DC_TABLE
        ):
            return False
        if not (header.codes[dc] and header.codes[ac]):
            return False
        header.dc[component], header.ac[component] = dc, ac
    return True


@helper
def _read_frame(header: Record, content: Array, frame: int) -> bool:
    """Read the frame's header, and return whether the kernels support it."""
    count = int64(content[frame + 5])
    if content[frame] != 8 or count not in (1, 3):
        return False
    for component in range(count):
        entry, max_sampling = frame + 6 + 3 * component, 1 if component else 2
        h_sampling, v_sampling, quant_table = (
            content[entry + 1] >> 4,
            content[entry + 1] & 15,
            content[entry + 2],
        )
        if not (1 <= h_sampling <= max_sampling and 1 <= v_sampling <= max_sampling and quant_table < 4):
            return False
        # Rising component ids are distinct, and are not R, G, B, which would mean another colour space.
        if not header.quant_offsets[quant_table] or (component and content[entry] <= content[entry - 3]):
            return False
        header.quant_table[component] = quant_table
    sampling = content[frame + 7] if count == 3 else 0x11  # a lone component is not interleaved
    header.components, header.h_sampling, header.v_sampling = count, sampling >> 4, sampling & 15
    header.height = content[frame + 1] << 8 | content[frame + 2]
    header.width = content[frame + 3] << 8 | content[frame + 4]
    if not (0 < header.height <= 65500 and 0 < header.width <= 65500):  # libjpeg's limit
        return False
    header.mcus_across = -(-header.width // (8 * header.h_sampling))
    header.mcus = header.mcus_across * -(-header.height // (8 * header.v_sampling))
    header.interval = header.interval or header.mcus
    # libjpeg upsamples the narrowest images in another way. A block takes two bits or more.
    return bool(
        (header.h_sampling == 1 or header.width > 4) and header.mcus <= 4 * (len(content) - header.scan)
    )


@inlined
def count_blocks(header: Record) -> int:
    """Return the number of blocks in an MCU."""
    return int(header.h_sampling * header.v_sampling + header.components - 1)
