"""Decoding a batch of images: common JPEGs and PNGs by our kernels, plain files as such, and the rest by `codecs`."""

import ctypes
import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers, aligned_empty
from feedline.batch.calls import Calls, run_kernel
from feedline.batch.lazy import ByteRanges, ImageViews, view_as_array
from feedline.core.errors import DataError, RowError, renumber_errors
from feedline.core.spec import Array
from feedline.io import codecs
from feedline.io.codecs import MAX_PIXELS, DecodeOptions
from feedline.io.plain_images import look_up, open_plain
from feedline.io.seek_index import SeekIndex
from feedline.io.windows import crop_window, decode_windows, read_orientation, read_size
from feedline.kernels.compiling import background

MAX_PIXELS_PER_RUN = 12 * 2**20

# The routes that an image can take, as `Loader.stats` names them. JPEGs' go by the kernel's number.
_FALLBACK = "stock decoder"
_JPEG_ROUTES = {1: "in full", 2: "indexed", 3: "sought"}
_Finish: TypeAlias = Callable[[], tuple[dict[str, int], list[int]]]
"""Adds new entries to the seek index. Returns how many JPEGs took each route, and the rows that failed."""
_NO_ENTRIES = np.frombuffer(b"", np.uint8)


class BatchDecoder:
    """A batch of encoded images with their headers read. A bad one raises `RowError`, here or when it is decoded.

    `heights` and `widths` are the upright sizes. `counts` says how many were decoded by each route so far.
    `warnings` has what to warn of, by row.
    """

    def __init__(self, spans: ByteRanges, decoding: DecodeOptions, index: SeekIndex | None = None) -> None:
        self._spans, self._decoding = spans, decoding
        self.heights, self.widths = np.empty((2, len(spans)), np.int64)
        self._decoders, self._unsupported = _read_headers(spans, decoding, self.heights, self.widths, index)
        self.counts: Counter[str] = Counter()
        self.warnings: dict[int, str] = {}
        for row in self._unsupported:
            self.heights[row], self.widths[row] = read_size(
                spans, row, functools.partial(codecs.read_size, decoding=decoding)
            )

    @property
    def has_only_jpegs(self) -> bool:
        """Whether the JPEG kernels take every row, so that `plan` decodes none itself."""
        return not self._unsupported and all(isinstance(decoder, _JpegDecoder) for decoder in self._decoders)

    def decode(self, rows: range, windows: Array, buffers: Buffers) -> ImageViews:
        """Decode a window of each row's upright image, given as (top, left, height, width)."""
        views = self.plan(rows, windows, buffers, calls := Calls(len(rows)), is_transient=False)
        calls.run()
        return views

    def plan(
        self, rows: range, windows: Array, buffers: Buffers, calls: Calls, is_transient: bool
    ) -> ImageViews:
        """Do as `decode` does, but leave JPEGs to `calls`. Transient pixels last only for their own row's calls."""
        windows = np.require(windows, np.int64, ["C", "W"])
        if (
            rows.step != 1
            or not 0 <= rows.start <= rows.stop <= len(self._spans)
            or windows.shape != (len(rows), 4)
        ):
            raise IndexError(f"windows of shape {windows.shape} for {rows} of {len(self._spans)} images")
        views = np.empty(len(rows), kernels.views.VIEW)
        chosen = slice(rows.start, rows.stop)
        left, owners = [row - rows.start for row in self._unsupported if row in rows], list[object]()
        for decoder in self._decoders:
            if not any(decoder.is_supported[chosen]):  # then it need not be compiled
                continue
            if isinstance(decoder, _JpegDecoder):
                memory, finish = decoder.plan(chosen, windows, views, buffers, calls, is_transient)
                calls.then(functools.partial(self._finish_jpegs, finish, rows, windows, views, calls))
                owners.append(memory)
            else:
                failed, owner = decoder.decode(chosen, windows, views, buffers, is_transient)
                self.counts += Counter({decoder.route: sum(decoder.is_supported[chosen]) - len(failed)})
                left += failed
                owners.append(owner)
        if left:
            images = self._decode_with_fallback(rows.start + (order := np.sort(left)), windows[order])
            views[order] = ImageViews.from_images(images).table
            owners += images
        return ImageViews(views, self._decoding.channels, owners)

    def read_orientations(self) -> dict[int, int]:
        """Return the EXIF orientation of each image that is turned or mirrored, by row."""
        orientations: dict[int, int] = {}
        for decoder in self._decoders:
            if isinstance(decoder, _JpegDecoder):
                orientations.update(enumerate(decoder.get_orientations()))
        read = functools.partial(codecs.read_orientation, decoding=self._decoding)
        orientations.update((row, read_orientation(self._spans, row, read)) for row in self._unsupported)
        return {row: orientation for row, orientation in orientations.items() if orientation > 1}

    def decode_all(self, buffers: Buffers) -> list[Array]:
        """Decode every image in full, each to a contiguous HWC array of its own."""
        channels = self._decoding.channels
        sizes = list(zip(self.heights.tolist(), self.widths.tolist(), strict=True))
        images: list[Array] = []
        for run in split_by_pixels([height * width for height, width in sizes]):
            rows = range(run.start, run.stop)
            views = self.decode(rows, np.array([(0, 0, *sizes[row]) for row in rows]), buffers)
            arrays = [np.empty((*sizes[row], channels), np.uint8) for row in rows]
            views.copy_into(ImageViews.from_images(arrays))
            images += arrays
        return images

    def _finish_jpegs(
        self, finish: "_Finish", rows: range, windows: Array, views: Array, calls: Calls
    ) -> None:
        """Put the fallback's pixels where a JPEG proved irregular, and make the later calls of its row again."""
        counts, failed = finish()
        self.counts.update(counts)
        for row in failed:
            (image,) = self._decode_with_fallback(np.array([rows.start + row]), windows[[row]])
            view_as_array(views[row], self._decoding.channels)[...] = image
            calls.run_row(row)

    def _decode_with_fallback(self, rows: Array, windows: Array) -> list[Array]:
        self.counts[_FALLBACK] += len(rows)

        def decode(number: int, content: bytes | Array) -> Array:
            if isinstance(content, np.ndarray):
                return content
            on_warning = functools.partial(self.warnings.__setitem__, int(rows[number]))
            return codecs.decode_view(content, self._decoding, on_warning)

        sizes = np.column_stack([self.heights[rows], self.widths[rows]])
        if (windows < (0, 0, 1, 1)).any() or (windows[:, :2] + windows[:, 2:] > sizes).any():
            raise IndexError("a window is empty or outside its image")
        with renumber_errors(rows):
            results = decode_windows(
                self._spans.take(rows),
                windows,
                decode,
                lambda tiff: tiff.is_rgb and self._decoding.mode == "RGB",
            )
        for row, (pixels, size), window, expected in zip(
            rows, results, windows.tolist(), sizes.tolist(), strict=True
        ):
            if [*size, *pixels.shape] != [*expected, *window[2:], self._decoding.channels]:
                raise RowError(row, f"the image's headers disagree about its size. {codecs.REMEDY}")
        return [result.pixels for result in results]


def count_pixels(spans: ByteRanges) -> list[int]:
    """Return the number of pixels in each image, or 0 for what is no image."""
    heights, widths = np.empty((2, len(spans)), np.int64)
    _, unsupported = _read_headers(spans, DecodeOptions(), heights, widths, None)
    counts = [*map(operator.mul, heights.tolist(), widths.tolist())]
    for row in unsupported:
        try:
            counts[row] = math.prod(
                read_size(spans, row, functools.partial(codecs.read_size, decoding=DecodeOptions()))
            )
        except DataError:
            counts[row] = 0
    return counts


def split_by_pixels(counts: Sequence[int], max_pixels: int | None = None) -> Iterator[slice]:
    """Split rows, by their numbers of pixels, into runs that may be held at full size together."""
    max_pixels = max_pixels or MAX_PIXELS_PER_RUN
    if sum(counts) <= max_pixels:
        yield slice(0, len(counts))
        return
    start = total = 0
    for row, count in enumerate(counts):
        if total and total + count > max_pixels:
            yield slice(start, row)
            start, total = row, 0
        total += count
    yield slice(start, len(counts))


def decode_png_samples(spans: ByteRanges, buffers: Buffers) -> list[Array | None]:
    """Return each PNG's samples as they are stored, in an array of its own: HW for indices or grey, else HWC.

    Samples of 16 bits are uint16, and the others uint8, not scaled. `tRNS` is ignored. None stands for a file that
    is left to Pillow: no PNG, or one that is interlaced, animated, turned by its metadata or damaged.
    """
    return _PngDecoder(spans, DecodeOptions(), *np.empty((2, len(spans)), np.int64)).decode_samples(buffers)


def decode_png(content: bytes) -> Array | None:
    """Return the samples of one PNG, as `decode_png_samples` does."""
    return decode_png_samples(ByteRanges.from_bytes([content]), Buffers())[0]


class _JpegDecoder:
    """The JPEG kernels, with a batch's headers read. `is_supported` marks the JPEGs of the common kinds."""

    def __init__(
        self,
        spans: ByteRanges,
        decoding: DecodeOptions,
        heights: Array,
        widths: Array,
        index: SeekIndex | None,
    ) -> None:
        """Read the headers, and fill in the upright `heights` and `widths` of the supported rows."""
        addresses, lengths = _require_spans(spans, heights, widths)
        self._spans = spans  # which own the memory that the headers point into
        self._channels, self._index = decoding.channels, index
        # NumPy gives up the GIL to make zeros, so here the kernels fill what is empty.
        self._headers = np.empty(len(spans), kernels.jpeg.headers.HEADER)
        self._keys = np.empty(len(spans), np.int64)
        if background.is_compiling("jpeg."):  # the fallback decoder serves meanwhile
            self.is_supported = [0] * len(spans)
            return
        run_kernel(
            kernels.jpeg.headers.read,
            self._headers,
            addresses,
            lengths,
            self._keys[:0] if spans.hashes is None else spans.hashes,
            decoding.apply_exif,
            decoding.at_least or (0, 0),
            MAX_PIXELS,
            index is not None,
            heights,
            widths,
            self._keys,
            rows=len(spans),
            is_brief=spans.hashes is not None,  # otherwise it hashes, and may wait for a disk
        )
        ours, progressive = self._headers["ours"], kernels.jpeg.headers.PROGRESSIVE
        self.is_supported = ours.tolist()
        if progressive in self.is_supported and background.is_compiling("progressive."):
            ours[ours == progressive] = 0
            self.is_supported = ours.tolist()

    def get_orientations(self) -> list[int]:
        return [
            orientation if is_supported else 1
            for orientation, is_supported in zip(
                self._headers["orientation"].tolist(), self.is_supported, strict=True
            )
        ]

    def plan(
        self, rows: slice, windows: Array, views: Array, buffers: Buffers, calls: Calls, is_transient: bool
    ) -> tuple[Array, "_Finish"]:
        """Add the call that decodes the supported rows, and fill their views. The other views are spoilt.

        Returns the memory that is viewed, and what to call afterwards.
        """
        headers, keys = self._headers[rows], self._keys[rows]
        _check_windows(headers, windows, views)
        # Every other buffer has the size that the plan of these very jobs asks for.
        jobs = np.empty(len(headers), kernels.jpeg.decode.JOB)
        pixels, stream, planes, entries, intervals, notes = kernels.jpeg.decode.plan(
            jobs, views, headers, windows, self._channels, is_transient
        )
        kernels.views.place(views, out := buffers.empty((pixels,), np.uint8))
        scratch = (
            aligned_empty((1,), kernels.jpeg.decode.SCRATCH),
            np.empty(stream, np.uint8),
            aligned_empty((planes,), np.uint8),
            np.empty(intervals, np.int64),
            np.empty(notes, np.uint32),
        )

        store = self._index.store() if self._index else None
        outcomes, offsets = np.empty((2, len(headers)), np.int64)
        stored = store.find(keys, offsets) if store else _NO_ENTRIES
        new_entries = np.empty(entries, np.uint8)
        growing = bool(store and store.growing)
        arguments = jobs, headers, outcomes, out, keys, offsets, stored, new_entries, growing, *scratch
        calls.add(kernels.jpeg.decode.decode, *arguments)
        if kernels.jpeg.headers.PROGRESSIVE in self.is_supported[rows]:
            progressive = kernels.progressive
            masks, values = progressive.measure(jobs, headers)
            blocks = progressive.Blocks(buffers.empty((masks,), np.int64), buffers.empty((values,), np.int16))
            scan = np.empty(1, progressive.SCAN)
            calls.add(progressive.decode, jobs, headers, outcomes, out, *scratch[:3], scan, blocks)

        def finish() -> tuple[dict[str, int], list[int]]:
            if store and (used := int(scratch[0]["used"][0])):
                is_new = outcomes == kernels.jpeg.decode.INDEXED
                store.add(keys[is_new], offsets[is_new], new_entries[:used])
            routes, tried, failed = outcomes.tolist(), self.is_supported[rows], []
            if routes.count(0) > tried.count(0):
                failed = [row for row, route in enumerate(routes) if tried[row] and not route]
                headers["ours"][failed] = 0
            return {
                name: routes.count(route) for route, name in _JPEG_ROUTES.items() if route in routes
            }, failed

        return out, finish


class _PngDecoder:
    """The PNG kernels, with a batch's headers read. `is_supported` marks the regular PNGs that need no turn."""

    route = "png"

    def __init__(self, spans: ByteRanges, decoding: DecodeOptions, heights: Array, widths: Array) -> None:
        """Read the headers, and fill in the `heights` and `widths` of the supported rows."""
        addresses, lengths = _require_spans(spans, heights, widths)
        self._spans = spans  # which own the memory that the headers point into
        self._channels, self._repeats = decoding.channels, spans.find_repeats()
        self._headers = np.empty(len(spans), kernels.png.headers.HEADER)
        self.is_supported = [0] * len(spans)
        if kernels.libdeflate.IS_LINKED and not background.is_compiling("png."):
            kernels.png.headers.read(
                self._headers, addresses, lengths, decoding.apply_exif, MAX_PIXELS, heights, widths
            )
            if decoding.as_pillow:  # which clips 16-bit grey
                self._headers["ours"][self._headers["depth"] == 16] = 0
            self.is_supported = self._headers["ours"].tolist()

    def decode(
        self, rows: slice, windows: Array, views: Array, buffers: Buffers, is_transient: bool
    ) -> tuple[list[int], Array]:
        """Decode the supported rows, and fill their views. Returns those that failed, and the memory that is viewed."""
        headers = self._headers[rows]
        _check_windows(headers, windows, views)
        # A PNG is inflated whole, so consecutive windows of one file are cut from one decoding.
        repeats = [row - rows.start for row in self._repeats if rows.start < row < rows.stop]
        planned = windows
        if repeats:
            firsts = np.arange(len(headers))
            firsts[repeats] = 0
            firsts, headers, planned = np.maximum.accumulate(firsts), headers.copy(), windows.copy()
            headers["ours"][repeats] = 0
            planned[firsts[repeats]] = [
                (0, 0, *size) for size in headers[["height", "width"]][repeats].tolist()
            ]
        jobs, pixels, scratch = _plan_pngs(headers, planned, self._channels, buffers)
        out = buffers.empty((pixels,), np.uint8)
        if pixels:
            kernels.png.decode.decode(jobs, headers, views, out.ctypes.data, self._channels, *scratch)
        is_decoded = jobs["wanted"]
        if repeats:
            is_decoded = is_decoded[firsts]
            cut = np.flatnonzero(is_decoded)
            tops, lefts, heights, widths = windows[cut].T.copy()
            table, origins = views[firsts[cut]], planned[firsts[cut]]
            kernels.views.crop(table, tops - origins[:, 0], lefts - origins[:, 1], heights, widths, False)
            views[cut] = table
        has_failed = map(operator.gt, self.is_supported[rows], is_decoded.tolist())
        return [*itertools.compress(itertools.count(), has_failed)], out

    def decode_samples(self, buffers: Buffers) -> list[Array | None]:
        arrays: list[Array | None] = [None] * len(self._headers)
        if not any(self.is_supported):
            return arrays
        headers, as_stored = self._headers, kernels.png.decode.AS_STORED
        formats = headers[["height", "width", "samples", "depth"]].tolist()
        windows = np.array([(0, 0, height, width) for height, width, _, _ in formats], np.int64)
        jobs, _, scratch = _plan_pngs(headers, windows, as_stored, buffers)
        addresses = jobs["place"]
        for row in itertools.compress(range(len(jobs)), jobs["wanted"].tolist()):
            height, width, samples, depth = formats[row]
            shape = (height, width, samples) if samples > 1 else (height, width)
            arrays[row] = array = np.empty(shape, np.uint16 if depth == 16 else np.uint8)
            addresses[row] = array.ctypes.data
        views = np.empty(len(jobs), kernels.views.VIEW)
        kernels.png.decode.decode(jobs, headers, views, 0, as_stored, *scratch)
        return [array if done else None for array, done in zip(arrays, jobs["wanted"].tolist(), strict=True)]


class _PlainDecoder:
    """The decoder of `plain_images`, with a batch's headers read. It has the interface of `_PngDecoder`."""

    route = "plain"

    def __init__(self, spans: ByteRanges, decoding: DecodeOptions, heights: Array, widths: Array) -> None:
        self._spans, self._repeats = spans, {*spans.find_repeats()}
        self._images = [open_plain(spans.view(row)) for row in range(len(spans))]
        self.is_supported = [0] * len(spans)
        for row, image in enumerate(self._images):
            if image and image.channels <= decoding.channels and image.height * image.width <= MAX_PIXELS:
                heights[row], widths[row], self.is_supported[row] = image.height, image.width, 1

    def decode(
        self, rows: slice, windows: Array, views: Array, buffers: Buffers, is_transient: bool
    ) -> tuple[list[int], object]:
        """A window that views its file keeps all the files in memory, so it must be transient, or most of it."""
        failed, owners, pixels = list[int](), list[object](), None
        for number, (top, left, height, width) in enumerate(windows.tolist()):
            row = rows.start + number
            if not (self.is_supported[row] and (image := self._images[row])):
                continue
            if not (0 <= top < top + height <= image.height and 0 <= left < left + width <= image.width):
                raise IndexError("a window is empty or outside its image")
            if not (number and row in self._repeats):
                pixels = image.decode()
            if pixels is None:
                failed.append(number)
                continue
            window = pixels[top : top + height, left : left + width]
            if image.palette:
                window = look_up(window, image.palette)
            elif not image.views_file:
                window = crop_window(pixels, top, left, height, width)
            elif is_transient or 2 * window.size >= pixels.size:
                owners.append(self._spans)
            else:
                as_stored = slice(None, None, window.strides[2])  # BGR, in which order it is quick to copy
                window = window[..., as_stored].copy()[..., as_stored]
            owners.append(window)
            channel_step = window.strides[2] if image.channels > 1 else 0
            views[number] = window.ctypes.data, height, width, *window.strides[:2], channel_step, 0, 0
        return failed, owners


_Decoder: TypeAlias = _JpegDecoder | _PngDecoder | _PlainDecoder


def _read_headers(
    spans: ByteRanges, decoding: DecodeOptions, heights: Array, widths: Array, index: SeekIndex | None
) -> tuple[list[_Decoder], list[int]]:
    """Return the kernels' decoders, JPEG's first, and the rows that none supports. The others' sizes are filled in.

    A decoder is called, and so compiled, only once a file's first byte asks for it.
    """
    untried: dict[bytes, Callable[..., _Decoder]] = {
        b"\xff": functools.partial(_JpegDecoder, index=index),
        b"\x89": _PngDecoder,
        **dict.fromkeys([b"B", b"G", b"P", b"R"], _PlainDecoder),
    }
    decoders: list[_Decoder] = []
    unsupported: Sequence[int] = range(len(spans))
    while first := next(
        (byte for row in unsupported if (byte := _read_first_byte(spans, row)) in untried), None
    ):
        decoders.append(decoder := untried[first](spans, decoding, heights, widths))
        untried = {byte: make for byte, make in untried.items() if make is not untried[first]}
        unsupported = (
            [] if all(decoder.is_supported) else [row for row in unsupported if not decoder.is_supported[row]]
        )
    return sorted(decoders, key=lambda decoder: not isinstance(decoder, _JpegDecoder)), [*unsupported]


def _plan_pngs(
    headers: Array, windows: Array, channels: int, buffers: Buffers
) -> tuple[Array, int, list[Array]]:
    """Return the jobs, the bytes of their pixels, and scratch memory of the sizes that these very jobs ask for."""
    jobs = np.empty(len(headers), kernels.png.decode.JOB)
    pixels, *sizes = kernels.png.decode.plan(jobs, headers, windows, channels)
    return jobs, pixels, [buffers.empty((size,), np.uint8) for size in sizes]


def _read_first_byte(spans: ByteRanges, row: int) -> bytes:
    return ctypes.string_at(int(spans.addresses[row]), min(int(spans.lengths[row]), 1))


def _require_spans(spans: ByteRanges, heights: Array, widths: Array) -> tuple[Array, Array]:
    """Return the addresses and lengths as the kernels take them. Those check no bounds, so shapes are checked here."""
    if not spans.addresses.shape == spans.lengths.shape == heights.shape == widths.shape == (len(spans),):
        raise IndexError(f"{len(spans.addresses)} addresses for {len(spans)} lengths")
    return np.require(spans.addresses, np.int64, ["C", "W"]), np.require(spans.lengths, np.int64, ["C", "W"])


def _check_windows(headers: Array, windows: Array, views: Array) -> None:
    if windows.shape != (len(headers), 4) or views.shape != headers.shape:
        raise IndexError(f"{len(views)} views and windows of shape {windows.shape} for {len(headers)} images")
