"""Decoding a batch of images: common JPEGs and PNGs by our kernels, and the rest by `codecs`."""

import ctypes
import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers, aligned_empty
from feedline.batch.lazy import ByteRanges, ImageViews
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array
from feedline.io.codecs import MAX_PIXELS, Decoding, orientation_of, pixels_of, size_of
from feedline.io.seek_index import SeekIndex
from feedline.kernels.compiling import background

STOCK = "stock decoder"
JPEG_ROUTES = STOCK, "in full", "indexed", "sought"  # by the kernel's number for each

_NO_ENTRIES = np.frombuffer(b"", np.uint8)

PNG_ROUTES = STOCK, "png"

Result = TypeVar("Result")

MAX_PIXELS_A_RUN = 12 * 2**20


class Jpegs:
    """The headers of a batch of images. Those that `is_ours` marks are JPEGs of the common kinds."""

    def __init__(
        self, spans: ByteRanges, decoding: Decoding, heights: Array, widths: Array, index: SeekIndex | None
    ) -> None:
        """Fills in their upright `heights` and `widths`."""
        addresses, lengths = _require_spans(spans, heights, widths)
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
            addresses,
            lengths,
            decoding.apply_exif,
            decoding.at_least or (0, 0),
            MAX_PIXELS,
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
        _check_windows(headers, windows, views)
        # Every other buffer has the size that the plan of these very jobs asks for.
        jobs = np.empty(len(headers), kernels.jpeg.decode.JOB)
        pixels, stream, planes, entries, intervals = kernels.jpeg.decode.plan(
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


class Pngs:
    """The headers of a batch of images. Those that `is_ours` marks are regular PNGs that need no turn."""

    def __init__(self, spans: ByteRanges, decoding: Decoding, heights: Array, widths: Array) -> None:
        """Fills in their `heights` and `widths`."""
        addresses, lengths = _require_spans(spans, heights, widths)
        self._spans = spans  # which own the memory that the headers point into
        self._channels = decoding.channels
        self._headers = np.empty(len(spans), kernels.png.headers.HEADER)
        self.is_ours = [0] * len(spans)
        if kernels.libdeflate.IS_LINKED and not background.is_compiling("png."):
            kernels.png.headers.read(
                self._headers, addresses, lengths, decoding.apply_exif, MAX_PIXELS, heights, widths
            )
            if decoding.as_pillow:  # which clips deep grey
                self._headers["ours"][self._headers["depth"] == 16] = 0
            self.is_ours = self._headers["ours"].tolist()

    def decode(self, rows: slice, windows: Array, views: Array, buffers: Buffers) -> tuple[list[str], Array]:
        """Fill the views of those that decode. Returns each row's route, and the memory that is viewed."""
        headers = self._headers[rows]
        _check_windows(headers, windows, views)
        jobs, pixels, scratch = _planned(headers, windows, self._channels, buffers)
        out = buffers.empty((pixels,), np.uint8)
        if pixels:
            kernels.png.decode.decode(jobs, headers, views, out.ctypes.data, self._channels, *scratch)
        return [*map(PNG_ROUTES.__getitem__, jobs["wanted"].tolist())], out

    def stored(self, buffers: Buffers) -> list[Array | None]:
        arrays: list[Array | None] = [None] * len(self._headers)
        if not any(self.is_ours):
            return arrays
        headers, as_stored = self._headers, kernels.png.decode.AS_STORED
        kinds = headers[["height", "width", "samples", "depth"]].tolist()
        windows = np.array([(0, 0, height, width) for height, width, _, _ in kinds], np.int64)
        jobs, _, scratch = _planned(headers, windows, as_stored, buffers)
        places = jobs["place"]
        for row in itertools.compress(range(len(jobs)), jobs["wanted"].tolist()):
            height, width, samples, depth = kinds[row]
            shape = (height, width, samples) if samples > 1 else (height, width)
            arrays[row] = array = np.empty(shape, np.uint16 if depth == 16 else np.uint8)
            places[row] = array.ctypes.data
        views = np.empty(len(jobs), kernels.views.VIEW)
        kernels.png.decode.decode(jobs, headers, views, 0, as_stored, *scratch)
        return [array if done else None for array, done in zip(arrays, jobs["wanted"].tolist(), strict=True)]


def stored_pixels(spans: ByteRanges, buffers: Buffers) -> list[Array | None]:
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


class BatchDecoder:
    """Encoded images with their headers read. A bad one raises `RowError`, here or when it is decoded.

    `heights` and `widths` are the upright sizes. `counts` says how many were decoded by each route so far.
    `flaws` has what to warn of, by row.
    """

    def __init__(self, spans: ByteRanges, decoding: Decoding, index: SeekIndex | None = None) -> None:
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
        views, chosen = np.empty(len(rows), kernels.views.VIEW), slice(rows.start, rows.stop)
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
        pixels = self._stock(functools.partial(pixels_of, on_warning=note), row)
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


def pixel_counts(spans: ByteRanges) -> list[int]:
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
    most = most or MAX_PIXELS_A_RUN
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
    spans: ByteRanges, decoding: Decoding, heights: Array, widths: Array, index: SeekIndex | None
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


def _first_byte(spans: ByteRanges, row: int) -> bytes:
    return ctypes.string_at(int(spans.addresses[row]), min(int(spans.lengths[row]), 1))


def _either(route: str, other: str) -> str:
    return other if route == STOCK else route


def _places_of(route: str, routes: list[str]) -> list[int]:
    return [place for place, each in enumerate(routes) if each == route] if route in routes else []


def _require_spans(spans: ByteRanges, heights: Array, widths: Array) -> tuple[Array, Array]:
    """Return the addresses and lengths as the kernels take them. Those check no bounds, so shapes are checked here."""
    if not spans.addresses.shape == spans.lengths.shape == heights.shape == widths.shape == (len(spans),):
        raise IndexError(f"{len(spans.addresses)} addresses for {len(spans)} lengths")
    return np.require(spans.addresses, np.int64, ["C", "W"]), np.require(spans.lengths, np.int64, ["C", "W"])


def _check_windows(headers: Array, windows: Array, views: Array) -> None:
    if windows.shape != (len(headers), 4) or views.shape != headers.shape:
        raise IndexError(f"{len(views)} views and windows of shape {windows.shape} for {len(headers)} images")
