"""Encoded images to pixels, a batch at a time: common JPEGs and PNGs by our kernels, the rest by stock decoders."""

import ctypes
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.deferred import Spans
from feedline.batch.views import ImageViews
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array
from feedline.formats.images.codecs import Decoding, orientation_of, pixels_of, size_of
from feedline.formats.images.png import Pngs
from feedline.formats.jpeg.decoder import STOCK, Jpegs
from feedline.formats.jpeg.index import SeekIndex

Result = TypeVar("Result")

MOST_PIXELS_A_RUN = 12 * 2**20


class Pictures:
    """Encoded images with their headers read. A bad one raises `RowError`, here or when it is decoded.

    `heights` and `widths` are the upright sizes. `counts` says how many were decoded by each route so far.
    `flaws` has what to warn of, by row.
    """

    def __init__(self, spans: Spans, decoding: Decoding, index: SeekIndex | None = None) -> None:
        self._spans, self._decoding = spans, decoding
        self.heights, self.widths = np.empty((2, len(spans)), np.int64)
        self._decoders, self._others = _read_headers(spans, decoding, self.heights, self.widths, index)
        self.counts: Counter[str] = Counter()
        self.flaws: dict[int, str] = {}
        for row in self._others:
            self.heights[row], self.widths[row] = self._stock(size_of, row)

    def decode(self, rows: range, windows: Array, buffers: Buffers) -> ImageViews:
        """Each row's upright window: (top, left, height, width)."""
        windows = np.require(windows, np.int64, ["C", "W"])
        if (
            rows.step != 1
            or not 0 <= rows.start <= rows.stop <= len(self._spans)
            or windows.shape != (len(rows), 4)
        ):
            raise IndexError(f"windows of shape {windows.shape} for {rows} of {len(self._spans)} pictures")
        views, chosen = np.empty(len(rows), kernels.geometry.views.VIEW), slice(rows.start, rows.stop)
        routes = [STOCK] * len(rows)
        kept: list[Array] = []
        for decoder in self._decoders:
            if any(decoder.is_ours[chosen]):  # else it need not be compiled
                taken, memory = decoder.decode(chosen, windows, views, buffers)
                routes = [*map(_either, routes, taken)] if kept else taken
                kept.append(memory)
        for place in _places_of(STOCK, routes):
            kept.append(window := self._stock_window(rows[place], *windows[place].tolist()))
            views[place] = (window.ctypes.data, *window.shape[:2], *window.strides, 0, 0)
        self.counts.update(routes)
        return ImageViews(views, self._decoding.channels, kept)

    def turned(self) -> dict[int, int]:
        """By row, the EXIF orientation of each picture that it turns or mirrors."""
        found = (each.orientations() for each in self._decoders if isinstance(each, Jpegs))
        of_others = {row: self._stock(orientation_of, row) for row in self._others}
        return {
            row: orientation
            for row, orientation in (dict(enumerate(next(found, []))) | of_others).items()
            if orientation > 1
        }

    def whole(self, buffers: Buffers) -> list[Array]:
        """Every picture, as a contiguous HWC array of its own."""
        channels = self._decoding.channels
        sizes = list(zip(self.heights.tolist(), self.widths.tolist(), strict=True))
        pictures: list[Array] = []
        for run in runs([height * width for height, width in sizes]):
            rows = range(run.start, run.stop)
            views = self.decode(rows, np.array([(0, 0, *sizes[row]) for row in rows]), buffers)
            arrays = [np.empty((*sizes[row], channels), np.uint8) for row in rows]
            views.copy_into(ImageViews.of_images(arrays))
            pictures += arrays
        return pictures

    def _stock_window(self, row: int, top: int, left: int, height: int, width: int) -> Array:
        note = functools.partial(self.flaws.__setitem__, row)
        pixels = self._stock(functools.partial(pixels_of, on_flaw=note), row)
        if pixels.shape != (self.heights[row], self.widths[row], self._decoding.channels):
            raise RowError(
                row, "the image's headers disagree about its size. Replace the file, or leave it out."
            )
        window = pixels[top : top + height, left : left + width]
        if min(top, left) < 0 or min(height, width) < 1 or window.shape[:2] != (height, width):
            raise IndexError("a window is empty or outside its picture")
        return (
            window.copy() if 2 * window.size < pixels.size else window
        )  # so that memory follows the windows

    def _stock(self, read: Callable[[bytes, Decoding], Result], row: int) -> Result:
        try:
            return read(self._spans[row], self._decoding)
        except DataError as error:
            raise RowError(row, str(error)) from error.__cause__


def pixel_counts(spans: Spans) -> list[int]:
    """Of each image as it is stored, and 0 for what is no image."""
    heights, widths = np.empty((2, len(spans)), np.int64)
    _, others = _read_headers(spans, Decoding(), heights, widths, None)
    counts = [*map(operator.mul, heights.tolist(), widths.tolist())]
    for row in others:
        try:
            counts[row] = math.prod(size_of(spans[row], Decoding()))
        except DataError:
            counts[row] = 0
    return counts


def runs(pixel_counts: Sequence[int], most: int | None = None) -> Iterator[slice]:
    """Rows that may be held at full size together."""
    most = most or MOST_PIXELS_A_RUN
    if sum(pixel_counts) <= most:
        yield slice(0, len(pixel_counts))
        return
    start = total = 0
    for row, count in enumerate(pixel_counts):
        if total and total + count > most:
            yield slice(start, row)
            start, total = row, 0
        total += count
    yield slice(start, len(pixel_counts))


def _read_headers(
    spans: Spans, decoding: Decoding, heights: Array, widths: Array, index: SeekIndex | None
) -> tuple[list[Jpegs | Pngs], list[int]]:
    """Our decoders, which have filled in the sizes that they know, and the other rows.

    A decoder is called, and so compiled, only once a file's first byte asks for it.
    """
    untried: dict[bytes, Callable[..., Jpegs | Pngs]] = {
        b"\xff": functools.partial(Jpegs, index=index),
        b"\x89": Pngs,
    }
    decoders: list[Jpegs | Pngs] = []
    others: Sequence[int] = range(len(spans))
    while first := next((byte for row in others if (byte := _first_byte(spans, row)) in untried), None):
        decoders.append(decoder := untried.pop(first)(spans, decoding, heights, widths))
        others = [] if all(decoder.is_ours) else [row for row in others if not decoder.is_ours[row]]
    return decoders, [*others]


def _first_byte(spans: Spans, row: int) -> bytes:
    return ctypes.string_at(int(spans.addresses[row]), min(int(spans.lengths[row]), 1))


def _either(route: str, other: str) -> str:
    return other if route == STOCK else route


def _places_of(route: str, routes: list[str]) -> list[int]:
    return [place for place, each in enumerate(routes) if each == route] if route in routes else []
