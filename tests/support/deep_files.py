"""Writing the kinds of image file that Pillow cannot."""

import io
import struct
import zlib

import numpy as np
from support import reference


def samples(dtype, *shape):
    values = np.random.default_rng(0).uniform(0, 1, shape)
    return (values * (np.iinfo(dtype).max if np.dtype(dtype).kind in "iu" else 9)).astype(dtype)


def png16(pixels):
    """Of 1 to 4 channels, with each row less the one above."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width, channels = pixels.shape
    rows = np.diff(pixels.astype(">u2").view(np.uint8).reshape(height, -1), axis=0, prepend=np.uint8(0))
    header = struct.pack(">IIBBBBB", width, height, 16, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    data = zlib.compress(np.insert(rows, 0, 2, axis=1).tobytes())
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", data) + chunk(b"IEND", b"")


def tiff(pixels, **options):
    reference("tifffile").imwrite(file := io.BytesIO(), pixels, **{"photometric": "minisblack", **options})
    return file.getvalue()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
