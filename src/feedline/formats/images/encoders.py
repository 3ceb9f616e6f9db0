"""Pixels to image files. Images come as a uint8 batch, NHWC."""

import struct
import zlib

import numpy as np

from feedline import kernels
from feedline.core.errors import RowError
from feedline.core.spec import Array
from feedline.formats.images import huffman

JPEG_QUALITY = 95  # as in MindSpore's converters

_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by the number of channels
_ZLIB_HEADER = b"\x78\x01"
_LONGEST_JPEG_SIDE = 65_500


def pngs(images: Array) -> list[bytes]:
    """With no search for repeats, which photographs hardly have, and which takes most of zlib's time."""
    count, height, width, channels = images.shape
    if channels not in _PNG_COLOUR_TYPES or not height * width:
        raise RowError(0, f"PNG cannot hold {height}x{width} pixels of {channels} channels. Store it raw")
    rows = np.require(images, requirements=["C", "W"]).reshape(count, height, width * channels)
    filtered, (words, sizes) = np.empty((count, height, 1 + width * channels), np.uint8), huffman.codes()
    out, lengths = np.empty((count, 2 * filtered[0].size + 512), np.uint8), np.empty(count, np.int64)
    kernels.png.compress(out, lengths, filtered, rows, channels, words, sizes)
    description = struct.pack(">IIBB3x", width, height, 8, _PNG_COLOUR_TYPES[channels])
    start, end = b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR", description), _chunk(b"IEND", b"")
    streams = (
        b"".join((_ZLIB_HEADER, block[:length].data, zlib.adler32(content.data).to_bytes(4, "big")))
        for block, length, content in zip(out, lengths.tolist(), filtered, strict=True)
    )
    return [b"".join((start, _chunk(b"IDAT", stream), end)) for stream in streams]


def _chunk(kind: bytes, content: bytes) -> bytes:
    body = kind + content
    return b"".join((len(content).to_bytes(4, "big"), body, zlib.crc32(body).to_bytes(4, "big")))


def jpegs(images: Array) -> list[bytes]:
    import simplejpeg

    _, height, width, channels = images.shape
    if channels not in (1, 3) or not height * width or max(height, width) > _LONGEST_JPEG_SIDE:
        raise RowError(0, f"JPEG cannot hold {height}x{width} pixels of {channels} channels. Choose PNG")
    space, subsampling = ("RGB", "420") if channels == 3 else ("GRAY", "Gray")
    contiguous = np.ascontiguousarray(images)
    return [
        simplejpeg.encode_jpeg(image, JPEG_QUALITY, space, subsampling, fastdct=False) for image in contiguous
    ]
