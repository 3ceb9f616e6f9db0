"""The Python side of our PNG kernels: their memory."""

import itertools

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.deferred import Spans
from feedline.core.spec import Array
from feedline.formats.images.codecs import MOST_PIXELS, Decoding
from feedline.formats.jpeg.decoder import STOCK
from feedline.kernels.compiling import background

PNG_ROUTES = STOCK, "png"


class Pngs:
    """The headers of a batch of images. Those that `is_ours` marks are regular PNGs that need no turn."""

    def __init__(self, spans: Spans, decoding: Decoding, heights: Array, widths: Array) -> None:
        """Fills in their `heights` and `widths`."""
        if not spans.addresses.shape == spans.lengths.shape == heights.shape == widths.shape == (len(spans),):
            raise IndexError(f"{len(spans.addresses)} addresses for {len(spans)} lengths")
        self._spans = spans  # which own the memory that the headers point into
        self._channels = decoding.channels
        self._headers = np.empty(len(spans), kernels.png.headers.HEADER)
        self.is_ours = [0] * len(spans)
        if kernels.png.libdeflate.IS_LINKED and not background.is_compiling("png."):
            kernels.png.headers.read(
                self._headers,
                np.require(spans.addresses, np.int64, ["C", "W"]),
                np.require(spans.lengths, np.int64, ["C", "W"]),
                decoding.apply_exif,
                MOST_PIXELS,
                heights,
                widths,
            )
            if decoding.as_pillow:  # which clips deep grey
                self._headers["ours"][self._headers["depth"] == 16] = 0
            self.is_ours = self._headers["ours"].tolist()

    def decode(self, rows: slice, windows: Array, views: Array, buffers: Buffers) -> tuple[list[str], Array]:
        """Fill the views of those that decode. Returns each row's route, and the memory that is viewed."""
        headers = self._headers[rows]
        if windows.shape != (len(headers), 4) or views.shape != headers.shape:
            raise IndexError(
                f"{len(views)} views and windows of shape {windows.shape} for {len(headers)} PNGs"
            )
        jobs, pixels, scratch = _planned(headers, windows, self._channels, buffers)
        out = buffers.empty((pixels,), np.uint8)
        if pixels:
            kernels.png.decode.decode(jobs, headers, views, out.ctypes.data, self._channels, *scratch)
        return [*map(PNG_ROUTES.__getitem__, jobs["wanted"].tolist())], out

    def stored(self, buffers: Buffers) -> list[Array | None]:
        arrays: list[Array | None] = [None] * len(self._headers)
        if not any(self.is_ours):
            return arrays
        headers, as_stored = self._headers, kernels.png.samples.AS_STORED
        kinds = headers[["height", "width", "samples", "depth"]].tolist()
        windows = np.array([(0, 0, height, width) for height, width, _, _ in kinds], np.int64)
        jobs, _, scratch = _planned(headers, windows, as_stored, buffers)
        places = jobs["place"]
        for row in itertools.compress(range(len(jobs)), jobs["wanted"].tolist()):
            height, width, samples, depth = kinds[row]
            shape = (height, width, samples) if samples > 1 else (height, width)
            arrays[row] = array = np.empty(shape, np.uint16 if depth == 16 else np.uint8)
            places[row] = array.ctypes.data
        views = np.empty(len(jobs), kernels.geometry.views.VIEW)
        kernels.png.decode.decode(jobs, headers, views, 0, as_stored, *scratch)
        return [array if done else None for array, done in zip(arrays, jobs["wanted"].tolist(), strict=True)]


def stored_pixels(spans: Spans, buffers: Buffers) -> list[Array | None]:
    """Each PNG's samples as they are stored, in an array of its own: HW for indices or grey, else HWC.

    Samples of 16 bits are uint16, and the others uint8, not scaled. `tRNS` is ignored. None stands for a file
    that is left to Pillow: no PNG, or one that is interlaced, animated, turned by its metadata or damaged.
    """
    return Pngs(spans, Decoding(), *np.empty((2, len(spans)), np.int64)).stored(buffers)


def _planned(
    headers: Array, windows: Array, channels: int, buffers: Buffers
) -> tuple[Array, int, list[Array]]:
    """The jobs, the bytes of their pixels, and scratch memory of the sizes that these very jobs ask for."""
    jobs = np.empty(len(headers), kernels.png.decode.JOB)
    pixels, *sizes = kernels.png.decode.plan(jobs, headers, windows, channels)
    return jobs, pixels, [buffers.empty((size,), np.uint8) for size in sizes]
