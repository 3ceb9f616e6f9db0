"""Pixels to image files. Images come as a uint8 batch, NHWC."""

import struct
import zlib

import numpy as np

from feedline.core.errors import RowError
from feedline.core.spec import Array

JPEG_QUALITY = 95  # as in MindSpore's converters

_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # by the number of channels
_PNG_AVERAGE = 3
_LONGEST_JPEG_SIDE = 65_500


def pngs(images: Array) -> list[bytes]:
    """One filter for the whole batch, and no search for repeats, which photographs hardly have.

    For small images that is several times quicker than Pillow, at nearly the same size.
    """
    count, height, width, channels = images.shape
    if channels not in _PNG_COLOUR_TYPES or not height * width:
        raise RowError(0, f"PNG cannot hold {height}x{width} pixels of {channels} channels. Store it raw")
    rows = images.reshape(count, height, width * channels)
    around = np.zeros(rows.shape, np.uint16)
    around[:, 1:] = rows[:, :-1]
    around[..., channels:] += rows[..., :-channels]
    around >>= 1
    filtered = np.full((count, height, 1 + width * channels), _PNG_AVERAGE, np.uint8)
    np.subtract(rows, around.astype(np.uint8), out=filtered[..., 1:])
    description = struct.pack(">IIBB3x", width, height, 8, _PNG_COLOUR_TYPES[channels])
    start, end = b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR", description), _chunk(b"IEND", b"")
    return [b"".join((start, _chunk(b"IDAT", _deflated(image)), end)) for image in filtered]


def _deflated(image: Array) -> bytes:
    # zlib clears tables of these sizes for each image, which at their defaults costs as much as a small one.
    compressor = zlib.compressobj(1, zlib.DEFLATED, wbits=9, memLevel=6, strategy=zlib.Z_RLE)
    return compressor.compress(image.data) + compressor.flush()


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
