"""Decoding only a window of each file, with a decoder that takes whole files."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from feedline.batch.lazy import ByteRanges
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array
from feedline.io.tiff import SeekableTiff

DecodePart: TypeAlias = Callable[[int, bytes | Array], Array]
"""Takes a row, and its file, a TIFF of a part of that, or the window's stored samples as HWC."""
TakesSamples: TypeAlias = Callable[[SeekableTiff], object]
"""Says whether a `DecodePart` may be given this TIFF's samples."""


class Window(NamedTuple):
    """Some pixels of an image, and the height and width of all of it."""

    pixels: Array
    image_size: Sequence[int]


def read_size(spans: ByteRanges, row: int, read: Callable[[bytes], Sequence[int]]) -> Sequence[int]:
    """Return the height and width that `read` finds in a file. A TIFF, which may be gigabytes, is not copied."""
    try:
        return (tiff.height, tiff.width) if (tiff := SeekableTiff.open(spans.view(row))) else read(spans[row])
    except DataError as error:
        raise RowError(row, str(error)) from error.__cause__


def read_orientation(spans: ByteRanges, row: int, read: Callable[[bytes], int]) -> int:
    """Return the EXIF orientation that `read` finds in a file, whose size has been read."""
    return 1 if SeekableTiff.open(spans.view(row)) else read(spans[row])


def decode_windows(
    spans: ByteRanges, windows: Array, decode: DecodePart, takes_samples: TakesSamples
) -> list[Window]:
    """Return each row's window, given as (top, left, height, width). What lies outside its image is left out.

    A file that is no seekable TIFF is decoded whole, once for all the consecutive rows that share it.
    """
    repeats, results = {*spans.find_repeats()}, []
    whole: Array | None = None
    for row, (top, left, height, width) in enumerate(windows.tolist()):
        if row not in repeats:
            tiff, whole = SeekableTiff.open(spans.view(row)), None
        refusal = None
        if tiff and whole is None and tiff.is_worth_seeking(top, left, height, width):
            try:
                if takes_samples(tiff) and tiff.has_blocks(top, left, height, width):
                    pixels = decode(row, tiff.read_samples(top, left, height, width))
                else:
                    cut = tiff.cut(top, left, height, width)
                    pixels = crop_window(
                        decode(row, cut.content), top - cut.top, left - cut.left, height, width
                    )
                results.append(Window(pixels, (tiff.height, tiff.width)))
                continue
            except (
                DataError
            ) as error:  # a part may look blank, or like a further band, where the whole does not
                refusal = error
        try:
            whole = decode(row, spans[row]) if whole is None else whole
        except DataError as error:
            raise RowError(row, str(refusal or error)) from error.__cause__
        results.append(Window(crop_window(whole, top, left, height, width), whole.shape[:2]))
    return results


def crop_window(pixels: Array, top: int, left: int, height: int, width: int) -> Array:
    """Return a window. A small one is copied, so that it does not keep the whole image in memory."""
    window = pixels[top : top + height, left : left + width]
    return window.copy() if 2 * window.size < pixels.size else window
