"""Files with only pixels in them, for which Pillow would take longer than the pixels: BMP, PPM, GIF and WebP."""

import ctypes
import functools
import importlib
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feedline import kernels
from feedline.core.spec import Array

_BMP = struct.Struct("<2s8xIIiiHHI")
_BMP_HEADER_SIZES = 40, 108, 124
_GAP = rb"\s(?:\s|#[^\r\n]*[\r\n])*"
_PPM = re.compile(rb"P([56])%b(\d{1,9})%b(\d{1,9})%b255\s" % (_GAP, _GAP, _GAP))
_MAX_PPM_HEADER_BYTES = 1024
_GIF, _GIF_FRAME = struct.Struct("<6sHHBxx"), struct.Struct("<cHHHHBB")
_GIF_HAS_PALETTE, _GIF_INTERLACED = 0x80, 0x40
# A comment's start, a count of loops, or a frame's delay. The lowest bit of the flags before that would make a colour
# transparent.
_GIF_EXTENSION = re.compile(
    rb"(?P<comment>!\xfe)|!\xff\x0bNETSCAPE2\.0\x03\x01..\0|!\xf9\x04[\0\x04\x08\x0c]...\0", re.DOTALL
)
_WEBP_ABI, _WEBP_EXIF_OR_XMP = 0x0209, 0x0C


class PlainImage(NamedTuple):
    """An upright, opaque image of 8 bits."""

    height: int
    width: int
    channels: int
    decode: Callable[[], Array | None]
    """Returns HWC pixels with any strides, or None if the file is damaged."""
    views_file: bool = False
    """Whether those are the file's own bytes."""
    palette: bytes = b""
    """If there is one, the pixels are HW indices for `look_up`."""


def open_plain(content: memoryview) -> PlainImage | None:
    """Return None for a file of any other kind, or an unusual one."""
    openers = {b"BM": _open_bmp, b"P5": _open_ppm, b"P6": _open_ppm, b"GI": _open_gif, b"RI": _open_webp}
    opener = openers.get(bytes(content[:2]))
    return opener(content) if opener and len(content) >= _BMP.size else None


def look_up(indices: Array, palette: bytes) -> Array:
    """Return the colours of HW indices, as an HWC view of planes."""
    flat = indices.tobytes()  # which `translate` looks up several times as fast as NumPy would
    planes = b"".join(flat.translate(palette[channel::3].ljust(256)) for channel in range(3))
    return np.frombuffer(planes, np.uint8).reshape(3, *indices.shape).transpose(1, 2, 0)


def _open_bmp(content: memoryview) -> PlainImage | None:
    _, start, header_size, width, height, _, bits, compression = _BMP.unpack_from(content)
    if header_size not in _BMP_HEADER_SIZES or (bits, compression) != (24, 0) or start < 14 + header_size:
        return None
    pixels = _view_rows(content[start:], abs(height), width, 3, -(-3 * width // 4) * 4)
    return None if pixels is None else _wrap(pixels[:: -1 if height > 0 else 1, :, ::-1])


def _open_ppm(content: memoryview) -> PlainImage | None:
    if not (header := _PPM.match(content[:_MAX_PPM_HEADER_BYTES])):
        return None
    channels, width, height = 1 if header[1] == b"5" else 3, int(header[2]), int(header[3])
    pixels = _view_rows(content[header.end() :], height, width, channels, width * channels)
    return None if pixels is None else _wrap(pixels)


def _open_gif(content: memoryview) -> PlainImage | None:
    """Open the first frame, if it fills the picture with opaque colours from the global palette."""
    signature, width, height, flags = _GIF.unpack_from(content)
    at = palette_end = _GIF.size + (6 << (flags & 7))
    if signature not in (b"GIF87a", b"GIF89a") or not (flags & _GIF_HAS_PALETTE and height and width):
        return None
    while extension := _GIF_EXTENSION.match(content, at):
        at = _read_gif_blocks(content, extension.end())[1] if extension["comment"] else extension.end()
    if at + _GIF_FRAME.size > len(content):
        return None
    *frame, flags, literal_bits = _GIF_FRAME.unpack_from(content, at)
    if frame != [b",", 0, 0, width, height] or flags & _GIF_HAS_PALETTE or not 2 <= literal_bits <= 8:
        return None

    palette = bytes(content[_GIF.size : palette_end])

    def decode() -> Array | None:
        stream, _ = _read_gif_blocks(content, at + _GIF_FRAME.size)
        indices = kernels.lzw.decompress(stream, height * width, literal_bits, is_gif=True)
        if len(indices) < height * width or indices.max() >= len(palette) // 3:
            return None
        rows = indices.reshape(height, width)
        if flags & _GIF_INTERLACED:
            return rows[np.argsort(np.r_[0:height:8, 4:height:8, 2:height:4, 1:height:2])]
        return rows

    return PlainImage(height, width, 3, decode, palette=palette)


def _read_gif_blocks(content: memoryview, at: int) -> tuple[bytes, int]:
    """Return the data of the blocks from `at` on, or none if they are cut short, and where they end."""
    blocks = []
    while at < len(content) and (length := content[at]):
        blocks.append(content[at + 1 : (at := at + 1 + length)])
    return b"".join(blocks) if at < len(content) else b"", at + 1


def _open_webp(content: memoryview) -> PlainImage | None:
    may_be_turned = bytes(content[12:16]) == b"VP8X" and content[20] & _WEBP_EXIF_OR_XMP
    if may_be_turned or not (library := _load_libwebp()):
        return None
    file, features = np.frombuffer(content, np.uint8), (ctypes.c_int * 10)()
    failed = library.WebPGetFeaturesInternal(file.ctypes.data, len(file), features, _WEBP_ABI)
    width, height, has_alpha, is_animated = features[:4]

    def decode() -> Array | None:
        out = np.empty((height, width, 3), np.uint8)
        is_sound = library.WebPDecodeRGBInto(
            file.ctypes.data, len(file), out.ctypes.data, out.size, 3 * width
        )
        return out if is_sound else None

    return None if failed or has_alpha or is_animated else PlainImage(height, width, 3, decode)


def _view_rows(content: memoryview, height: int, width: int, channels: int, row_bytes: int) -> Array | None:
    if min(height, width) < 1 or len(content) < height * row_bytes:
        return None
    return np.ndarray((height, width, channels), np.uint8, content, 0, (row_bytes, channels, 1))


def _wrap(pixels: Array) -> PlainImage:
    height, width, channels = pixels.shape
    return PlainImage(height, width, channels, lambda: pixels, views_file=True)


@functools.cache
def _load_libwebp() -> ctypes.CDLL | None:
    """Return Pillow's own libwebp, or None where it is linked in without its names, as on Windows."""
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    try:
        library = ctypes.CDLL(importlib.import_module("PIL._webp").__file__)
        library.WebPGetFeaturesInternal.argtypes = address, size, address, number
        library.WebPDecodeRGBInto.argtypes = address, size, address, size, number
    except (ImportError, OSError, AttributeError):
        return None
    library.WebPDecodeRGBInto.restype = address
    return library
