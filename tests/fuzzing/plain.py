"""Damaged BMP, PPM, GIF and WebP files, and LZW."""

import io

import numpy as np
from PIL import Image
from support import assert_same
from support.jpegs import by_feedline, scene

from feedline.batch.lazy import ByteRanges
from feedline.io.codecs import DecodeOptions, decode
from feedline.io.decoder import count_pixels
from feedline.kernels import lzw


def save(format, mode="RGB", **options):
    Image.fromarray(scene(9, 11)).convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def files():
    gifs = [save("GIF"), save("GIF", "1", loop=0), save("GIF", "L", optimize=False, duration=9)]
    return [*gifs, save("BMP"), save("PPM"), save("PPM", "L"), save("WEBP"), save("WEBP", lossless=True)]


def read_file(content):
    """What bypasses Pillow has Pillow's pixels."""
    if count_pixels(ByteRanges.from_bytes([content]))[0] > 10**6:
        return "too large"
    (picture,), (route,) = by_feedline([content])
    try:
        expected = decode(content, DecodeOptions())
    except ValueError:
        assert content.startswith(b"RIFF")  # Pillow also checks the container, which no pixel depends on
        return "read though Pillow refuses"
    assert_same(picture, expected)
    return route


def strips():
    """Pillow writes a TIFF's only strip between its header and its tags."""
    Image.fromarray(scene(60, 80) // 32).save(file := io.BytesIO(), "TIFF", compression="tiff_lzw")
    return [file.getvalue()[8:], save("TIFF", compression="tiff_lzw")[8:]]


def read_strip(content):
    """A shorter read is the start of a longer one."""
    short, long = (lzw.decompress(memoryview(content), size) for size in (200, 14_400))
    assert np.array_equal(short, long[:200])
    return "read" if len(short) == 200 else "cut short"
