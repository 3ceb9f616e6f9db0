"""Pixels to image files. Images come as a uint8 batch, NHWC."""

import io
import struct
import zlib

import deflate
import numpy as np

from feedline.core.errors import RowError
from feedline.core.spec import Array

JPEG_QUALITY = 95  # as in MindSpore's converters

_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by the number of channels
_QUICKEST = 1  # of libdeflate's levels: photographs hardly have repeats to search for
_AVERAGE = 3  # the filter that takes from each byte the mean of those to its left and above it
_LONGEST_JPEG_SIDE = 65_500


def pngs(images: Array) -> list[bytes]:
    """Filtered a batch at a time: Pillow takes over twice as long for small images."""
    count, height, width, channels = images.shape
    if channels not in _PNG_COLOUR_TYPES or not height * width:
        raise RowError(0, f"PNG cannot hold {height}x{width} pixels of {channels} channels. Store it raw")
    padded = np.pad(images, ((0, 0), (1, 0), (1, 0), (0, 0)))
    left, above = padded[:, 1:, :-1], padded[:, :-1, 1:]
    filtered = np.full((count, height, 1 + width * channels), _AVERAGE, np.uint8)
    mean = (left & above) + ((left ^ above) >> 1)  # which cannot overflow
    filtered[..., 1:] = (images - mean).reshape(count, height, width * channels)
    description = struct.pack(">IIBB3x", width, height, 8, _PNG_COLOUR_TYPES[channels])
    start, end = b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR", description), _chunk(b"IEND", b"")
    return [
        b"".join((start, _chunk(b"IDAT", deflate.zlib_compress(rows.data, _QUICKEST)), end))
        for rows in filtered
    ]


def _chunk(kind: bytes, content: bytes | bytearray) -> bytes:
    body = kind + content
    return b"".join((len(content).to_bytes(4, "big"), body, zlib.crc32(body).to_bytes(4, "big")))


def mask_png(mask: Array) -> bytes:
    """Of one (H, W) uint8 or uint16 mask. Unlike a photograph it is all repeats, so Pillow searches for them."""
    from PIL import Image

    Image.fromarray(mask).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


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
