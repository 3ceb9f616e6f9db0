"""Encoding pixels as PNG and JPEG files."""

import io
import struct
import zlib

import deflate
import numpy as np

from feedline.core.errors import RowError
from feedline.core.spec import Array

_JPEG_QUALITY = 95  # as in MindSpore's converters

_PNG_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by the number of channels
_FASTEST_LEVEL = 1  # of libdeflate's levels: photographs hardly have repeats to search for
_AVERAGE_FILTER = 3  # the filter that takes from each byte the mean of those to its left and above it
_MAX_JPEG_SIDE = 65_500


def encode_pngs(images: Array) -> list[bytes]:
    """Encode a uint8 NHWC batch. It is filtered all at once: Pillow takes over twice as long for small images."""
    count, height, width, channels = images.shape
    if channels not in _PNG_COLOR_TYPES or not height * width:
        raise RowError(0, f"PNG cannot hold {height}x{width} pixels of {channels} channels. Store it raw")
    padded = np.pad(images, ((0, 0), (1, 0), (1, 0), (0, 0)))
    left, above = padded[:, 1:, :-1], padded[:, :-1, 1:]
    filtered = np.full((count, height, 1 + width * channels), _AVERAGE_FILTER, np.uint8)
    mean = (left & above) + ((left ^ above) >> 1)  # which cannot overflow
    filtered[..., 1:] = (images - mean).reshape(count, height, width * channels)
    description = struct.pack(">IIBB3x", width, height, 8, _PNG_COLOR_TYPES[channels])
    start, end = b"\x89PNG\r\n\x1a\n" + _make_chunk(b"IHDR", description), _make_chunk(b"IEND", b"")
    return [
        b"".join((start, _make_chunk(b"IDAT", deflate.zlib_compress(rows.data, _FASTEST_LEVEL)), end))
        for rows in filtered
    ]


def encode_jpegs(images: Array) -> list[bytes]:
    """Encode a uint8 NHWC batch."""
    import simplejpeg

    _, height, width, channels = images.shape
    if channels not in (1, 3) or not height * width or max(height, width) > _MAX_JPEG_SIDE:
        raise RowError(0, f"JPEG cannot hold {height}x{width} pixels of {channels} channels. Choose PNG")
    space, subsampling = ("RGB", "420") if channels == 3 else ("GRAY", "Gray")
    contiguous = np.ascontiguousarray(images)
    return [
        simplejpeg.encode_jpeg(image, _JPEG_QUALITY, space, subsampling, fastdct=False)
        for image in contiguous
    ]


def encode_mask(mask: Array) -> bytes:
    """Encode one (H, W) uint8 or uint16 mask as PNG. Unlike a photograph it is all repeats, which Pillow finds."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(mask).save(file, "PNG")
    return file.getvalue()


def _make_chunk(kind: bytes, content: bytes | bytearray) -> bytes:
    body = kind + content
    return b"".join((len(content).to_bytes(4, "big"), body, zlib.crc32(body).to_bytes(4, "big")))
