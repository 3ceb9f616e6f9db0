"""Encoded images to pixels, a batch at a time: common JPEGs by our kernels, the rest by the stock decoders."""

import functools
import math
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
from feedline.formats.images.codecs import Decoding, pixels_of, size_of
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
        self._jpegs = Jpegs(spans, decoding, index)
        self.heights, self.widths = self._jpegs.heights, self._jpegs.widths
        self.counts: Counter[str] = Counter()
        self.flaws: dict[int, str] = {}
        for row, ours in enumerate(self._jpegs.is_ours):
            if not ours:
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
        routes, kept = [STOCK] * len(rows), []
        if any(self._jpegs.is_ours[chosen]):  # else the decoder need not be compiled
            routes, memory = self._jpegs.decode(chosen, windows, views, buffers)
            kept.append(memory)
        for place, route in enumerate(routes):
            if route == STOCK:
                kept.append(window := self._stock_window(rows[place], *windows[place].tolist()))
                views[place] = (window.ctypes.data, *window.shape[:2], *window.strides, 0, 0)
        self.counts.update(routes)
        return ImageViews(views, self._decoding.channels, kept)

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
    jpegs = Jpegs(spans, Decoding(), None)
    counts = [
        height * width for height, width in zip(jpegs.heights.tolist(), jpegs.widths.tolist(), strict=True)
    ]
    for row in (row for row, ours in enumerate(jpegs.is_ours) if not ours):
        try:
            counts[row] = math.prod(size_of(spans[row], Decoding()))
        except DataError:
            counts[row] = 0
    return counts


def runs(pixel_counts: Sequence[int]) -> Iterator[slice]:
    """Rows that may be held at full size together."""
    start = total = 0
    for row, count in enumerate(pixel_counts):
        if total and total + count > MOST_PIXELS_A_RUN:
            yield slice(start, row)
            start, total = row, 0
        total += count
    yield slice(start, len(pixel_counts))
