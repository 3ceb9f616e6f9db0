"""The Python side of our JPEG kernels: their memory, and their dealings with a seek index."""

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers, aligned_empty
from feedline.batch.deferred import Spans
from feedline.core.spec import Array
from feedline.formats.images.codecs import MOST_PIXELS, Decoding
from feedline.formats.jpeg.index import SeekIndex
from feedline.kernels.compiling import background

STOCK = "stock decoder"
JPEG_ROUTES = STOCK, "in full", "indexed", "sought"  # by the kernel's number for each

_NO_ENTRIES = np.frombuffer(b"", np.uint8)


class Jpegs:
    """The headers of a batch of images. Those that `is_ours` marks are JPEGs of the common kinds."""

    def __init__(
        self, spans: Spans, decoding: Decoding, heights: Array, widths: Array, index: SeekIndex | None
    ) -> None:
        """Fills in their upright `heights` and `widths`."""
        if not spans.addresses.shape == spans.lengths.shape == heights.shape == widths.shape == (len(spans),):
            raise IndexError(f"{len(spans.addresses)} addresses for {len(spans)} lengths")
        self._spans = spans  # which own the memory that the headers point into
        self._channels, self._index = decoding.channels, index
        # NumPy gives up the GIL to make zeros, so here the kernels fill what is empty.
        self._headers = np.empty(len(spans), kernels.jpeg.headers.HEADER)
        self._keys = np.empty(len(spans), np.int64)
        if background.is_compiling("jpeg."):  # the stock decoder serves meanwhile
            self.is_ours = [0] * len(spans)
            return
        kernels.jpeg.headers.read(
            self._headers,
            np.require(spans.addresses, np.int64, ["C", "W"]),
            np.require(spans.lengths, np.int64, ["C", "W"]),
            decoding.apply_exif,
            decoding.at_least or (0, 0),
            MOST_PIXELS,
            index is not None,
            heights,
            widths,
            self._keys,
        )
        self.is_ours = self._headers["ours"].tolist()

    def orientations(self) -> list[int]:
        return [
            each if ours else 1
            for each, ours in zip(self._headers["orientation"].tolist(), self.is_ours, strict=True)
        ]

    def decode(self, rows: slice, windows: Array, views: Array, buffers: Buffers) -> tuple[list[str], Array]:
        """Fill the views of those that decode. Returns each row's route, and the memory that is viewed."""
        headers, keys = self._headers[rows], self._keys[rows]
        if windows.shape != (len(headers), 4) or views.shape != headers.shape:
            raise IndexError(
                f"{len(views)} views and windows of shape {windows.shape} for {len(headers)} JPEGs"
            )
        # Every other buffer has the size that the plan of these very jobs asks for.
        jobs = np.empty(len(headers), kernels.jpeg.plan.JOB)
        pixels, stream, planes, entries, intervals = kernels.jpeg.plan.plan(
            jobs, views, headers, windows, self._channels
        )
        out = buffers.empty((pixels,), np.uint8)
        scratch = (
            aligned_empty((1,), kernels.jpeg.decode.SCRATCH),
            np.empty(stream, np.uint8),
            aligned_empty((planes,), np.uint8),
            np.empty(intervals, np.int64),
        )

        store = self._index.store() if self._index else None
        outcomes, places = np.empty((2, len(headers)), np.int64)
        stored = store.find(keys, places) if store else _NO_ENTRIES
        fresh, growing = np.empty(entries, np.uint8), bool(store and store.growing)
        used = kernels.jpeg.decode.decode(
            jobs, views, headers, outcomes, out, keys, places, stored, fresh, growing, *scratch
        )
        if store and used:
            new = outcomes == kernels.jpeg.decode.INDEXED
            store.add(keys[new], places[new], fresh[:used])
        return [JPEG_ROUTES[outcome] for outcome in outcomes.tolist()], out
