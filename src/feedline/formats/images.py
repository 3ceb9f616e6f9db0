"""Encoded images to pixels, a batch at a time."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.spans import Spans
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array
from feedline.formats.codecs import MOST_PIXELS, Decoding, decode, pixels_of, size_of
from feedline.formats.jpeg.index import SeekIndex

__all__ = ["MOST_PIXELS", "Decoding", "Pictures", "decode"]

Result = TypeVar("Result")


class Pictures:
    def __init__(self, spans: Spans, decoding: Decoding, index: SeekIndex | None = None) -> None:
        self._spans, self._decoding = spans, decoding
        self.heights, self.widths = np.empty((2, len(spans)), np.int64)
        self.counts = {"stock decoder": 0}
        for row in range(len(spans)):
            self.heights[row], self.widths[row] = self._stock(size_of, row)

    def decode(self, rows: range, windows: Array, buffers: Buffers) -> tuple[Array, object]:
        views, kept = np.empty(len(rows), kernels.views.VIEW), []
        for place, row in enumerate(rows):
            top, left, height, width = windows[place].tolist()
            window = self._stock(pixels_of, row)[top : top + height, left : left + width]
            views[place] = (window.ctypes.data, height, width, *window.strides, 0, 0)
            kept.append(window)
        self.counts["stock decoder"] += len(rows)
        return views, kept

    def whole(self, buffers: Buffers) -> list[Array]:
        return [self._stock(decode, row) for row in range(len(self._spans))]

    def _stock(self, read: Callable[[bytes, Decoding], Result], row: int) -> Result:
        try:
            return read(self._spans[row], self._decoding)
        except DataError as error:
            raise RowError(row, str(error)) from error.__cause__
