"""The Python side of our JPEG kernels: their memory, and their dealings with a seek index."""

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers, aligned_empty
from feedline.batch.spans import Spans
from feedline.core.spec import Array
from feedline.formats.codecs import MOST_PIXELS, Decoding
from feedline.formats.jpeg.index import SeekIndex

STOCK = "stock decoder"
ROUTES = STOCK, "in full", "indexed", "sought"  # by the kernel's number for each

_NO_ENTRIES = np.frombuffer(b"", np.uint8)


class Jpegs:
    """The headers of a batch of images. Those that `is_ours` marks are JPEGs of the common kinds."""

    def __init__(self, spans: Spans, decoding: Decoding, index: SeekIndex | None) -> None:
        self._channels, self._index = decoding.channels, index
        self._headers = np.zeros(len(spans), kernels.jpeg_headers.HEADER)
        self.heights, self.widths, self._keys = np.zeros((3, len(spans)), np.int64)
        kernels.jpeg_headers.read(
            self._headers,
            np.require(spans.addresses, np.int64, "CW"),
            np.require(spans.lengths, np.int64, "CW"),
            decoding.apply_exif,
            decoding.at_least or (0, 0),
            MOST_PIXELS,
            self.heights,
            self.widths,
            self._keys if index else self._keys[:0],
        )
        self.is_ours: list[int] = self._headers["ours"].tolist()

    def decode(self, rows: slice, windows: Array, views: Array, buffers: Buffers) -> tuple[list[str], Array]:
        """Fill the views of those that decode. Returns each row's route, and the memory that is viewed."""
        headers, keys = self._headers[rows], self._keys[rows]
        jobs = np.empty(len(headers), kernels.jpeg_plan.JOB)
        pixels, stream, planes, entries, intervals = kernels.jpeg_plan.plan(
            jobs, views, headers, windows, self._channels
        )
        out = buffers.empty((_rounded_up(pixels),), np.uint8)
        layout = kernels.jpeg_decode.scratch_layout(stream, planes, intervals)
        scratch = kernels.jpeg_decode.Scratch(*(aligned_empty((count,), dtype) for count, dtype in layout))

        store = self._index.store() if self._index else None
        outcomes, places = np.zeros((2, len(headers)), np.int64)
        stored = store.find(keys, places) if store else _NO_ENTRIES
        fresh = np.empty(entries if store and store.growing else 0, np.uint8)
        used = kernels.jpeg_decode.decode(
            jobs, views, headers, outcomes, out, keys, places, stored, fresh, scratch
        )
        if store and used:
            new = outcomes == kernels.jpeg_decode.INDEXED
            store.add(keys[new], places[new], fresh[:used])
        return [ROUTES[outcome] for outcome in outcomes.tolist()], out


def _rounded_up(size: int) -> int:
    """To a power of two, so that `Buffers` can recycle memory between batches of differing windows."""
    return 1 << size.bit_length() if size < 2**26 else size
