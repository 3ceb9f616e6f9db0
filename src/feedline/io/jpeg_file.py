"""One JPEG file that is checked at once, and of which windows are decoded later."""

import threading

import numpy as np

from feedline import kernels
from feedline.batch.buffers import aligned_empty
from feedline.batch.calls import run_kernel
from feedline.core.spec import Array
from feedline.io import codecs
from feedline.io.codecs import MAX_PIXELS, DecodeOptions
from feedline.io.seek_index import IndexFiles

_AS_PILLOW = DecodeOptions(apply_exif=False, as_pillow=True)
_NO_ENTRIES = np.frombuffer(b"", np.uint8)


class _Scratch(threading.local):
    """A thread's working memory for the decoder. Allocating it costs a twentieth as much as a photo's crop."""

    def __init__(self) -> None:
        self.state, self.planes = np.empty(0), np.empty(0)

    def reserve(self, plane_bytes: int) -> tuple[Array, Array]:
        if len(self.planes) < plane_bytes:
            self.state = aligned_empty((1,), kernels.jpeg.decode.SCRATCH)
            self.planes = aligned_empty((plane_bytes,), np.uint8)
        return self.state, self.planes


_scratch = _Scratch()


class JpegFile:
    """A JPEG with its header read. If `is_supported`, it has the `height`, `width` and `channels` that are stored.

    It is `BatchDecoder` for callers that must know whether a file is sound before they know which window they want.
    """

    height: int
    width: int
    channels: int

    def __init__(self, content: bytes, index: IndexFiles, read_exif: bool = False) -> None:
        """With `read_exif`, a file that its metadata would turn is not supported."""
        self._content, self._index = content, index
        self._headers = np.empty(1, kernels.jpeg.headers.HEADER)
        address = np.frombuffer(content, np.uint8).ctypes.data
        numbers = np.array([[address], [len(content)], [0], [0], [0], [-1]], np.int64)
        addresses, lengths, heights, widths, self._keys, self._offsets = numbers
        run_kernel(
            kernels.jpeg.headers.read,
            self._headers,
            addresses,
            lengths,
            lengths[:0],
            read_exif,
            (0, 0),
            MAX_PIXELS,
            True,
            heights,
            widths,
            self._keys,
        )
        is_ours, _, _, self.height, self.width, orientation, self.channels, *_ = self._headers.item()
        self.is_supported = is_ours == 1 and orientation == 1
        self._entries = index.find(self._keys, self._offsets) if self.is_supported else _NO_ENTRIES

    def check(self) -> bool:
        """Return whether the scan is regular to its end. An entry in the index proves that, or else one is made."""
        if self._offsets[0] >= 0:
            return True
        self._keys[0] = self._keys[0] or 1  # a file that is too small for the index keeps an entry of its own
        return self._run_kernel((0, 0, 1, 1), only_walks=True) is not None

    def try_decode(self, window: tuple[int, int, int, int]) -> tuple[Array, object] | None:
        """Decode a window, given as (top, left, height, width).

        Returns a table of one view, and its memory, or None if the scan is not regular.
        """
        return self._run_kernel(window, only_walks=False)

    def decode(self, window: tuple[int, int, int, int]) -> tuple[Array, object]:
        """Decode a window of a file that has passed `check`."""
        if decoded := self.try_decode(window):
            return decoded
        # The coefficients overflow the kernel's arithmetic.
        top, left, height, width = window
        pixels = codecs.decode_view(self._content, _AS_PILLOW)[top : top + height, left : left + width]
        return np.array(
            [(pixels.ctypes.data, height, width, *pixels.strides, 0, 0)], kernels.views.VIEW
        ), pixels

    def _run_kernel(self, window: tuple[int, int, int, int], only_walks: bool) -> tuple[Array, Array] | None:
        decode, headers = kernels.jpeg.decode, self._headers
        jobs, views = np.empty(1, decode.JOB), np.empty(1, kernels.views.VIEW)
        sizes = decode.plan(jobs, views, headers, np.array([window], np.int64), self.channels, False)
        out, stream, entry = (
            np.empty(sizes[0], np.uint8),
            np.empty(sizes[1], np.uint8),
            np.empty(sizes[3], np.uint8),
        )
        if only_walks:
            is_worth_keeping = jobs["worth_keeping"][0] and self._keys[0] != 1
            jobs["last_row"], jobs["worth_keeping"] = -1, True
        outcomes, walking = (
            np.empty(1, np.int64),
            (np.empty(sizes[4], np.int64), np.empty(sizes[5], np.uint32)),
        )
        state, planes = _scratch.reserve(sizes[2])
        entries = self._keys, self._offsets, self._entries, entry, True
        kernels.views.place(views, out)
        run_kernel(decode.decode, jobs, headers, outcomes, out, *entries, state, stream, planes, *walking)
        if outcomes[0] == decode.INDEXED:
            entry.flags.writeable, self._entries = False, entry
            if not only_walks or is_worth_keeping:
                self._index.add(self._keys, self._offsets, entry)
        return (views, out) if outcomes[0] else None
