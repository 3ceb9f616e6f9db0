"""Cutting the tiles or strips under a window out of a TIFF, as a small TIFF that any decoder reads.

The compressed data is copied as it is, so the pixels are those that the same decoder makes of the whole file.
"""

import contextlib
import itertools
import re
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from feedline.batch.lazy import TIFF_STARTS
from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.io.codecs import ORIENTATION_TAG, REMEDY, check_size

_SUBFILE_TYPE, _WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC = 254, 256, 257, 258, 259, 262
_DESCRIPTION, _SAMPLES, _PLANAR, _PREDICTOR, _XMP, _DEPTH = 270, 277, 284, 317, 700, 32997
_STRIP_OFFSETS, _STRIP_ROWS, _STRIP_LENGTHS = 273, 278, 279
_TILE_WIDTH, _TILE_HEIGHT, _TILE_OFFSETS, _TILE_LENGTHS = 322, 323, 324, 325
# The tags that say what the data means: bits, codec and its tables, colours, and GDAL's value for absent tiles.
_COPIED = frozenset(
    {_BITS, _COMPRESSION, _PHOTOMETRIC, 266, _SAMPLES, _PLANAR, 292, 293, _PREDICTOR, 320, 338, 339, 347}
    | {529, 530, 531, 532, 42113, 50674}
)
_DTYPES = {1: "u1", 2: "u1", 3: "u2", 4: "u4", 5: "u8", 7: "u1", 16: "u8"}  # by type; 5 is a fraction
_LONG, _LONG8 = 4, 16
_UNCOMPRESSED, _OLD_JPEG, _YCBCR, _IS_MASK = 1, 6, 6, 4
_HAS_UNLISTED_PAGES = re.compile(rb'^ImageJ=.*\nimages=(?!1\n)|"truncated": true', re.DOTALL)
_MAX_SIDE, _MAX_CUT_BYTES = 2**20, 2**31


class _Field(NamedTuple):
    kind: int
    values: Array


class Cut(NamedTuple):
    """A file that holds part of an image, and where that part begins."""

    content: bytes
    top: int
    left: int


class SeekableTiff:
    """A TIFF of one upright image, whose tiles or strips can be decoded apart. Overviews and masks are ignored."""

    def __init__(self, content: memoryview) -> None:
        """Read the tags. Raises `ValueError`, `LookupError` or `struct.error` for any other file."""
        self._content, self._order = content, "<" if content[0] == ord("I") else ">"
        self._is_big = content[2] + content[3] == ord("+")
        (start,) = self._unpack("8xQ" if self._is_big else "4xI", 0)
        self._fields, following = self._read_page(start)
        self.height, self.width = self._get(_HEIGHT), self._get(_WIDTH)
        self._is_tiled = _TILE_WIDTH in self._fields
        self._planes = self._get(_SAMPLES, 1) if self._get(_PLANAR, 1) == 2 else 1
        if self._is_tiled:
            self._block = self._get(_TILE_HEIGHT), self._get(_TILE_WIDTH)
        else:
            self._block = min(self._get(_STRIP_ROWS, self.height), self.height), self.width
        if not all(
            0 < side <= _MAX_SIDE for side in (self.height, self.width, *self._block)
        ) or not self._is_whole_image(following):
            raise ValueError("it cannot be cut")
        grid = self._planes, -(-self.height // self._block[0]), -(-self.width // self._block[1])
        tags = (_TILE_OFFSETS, _TILE_LENGTHS) if self._is_tiled else (_STRIP_OFFSETS, _STRIP_LENGTHS)
        self._offsets, self._lengths = (self._fields[tag].values.reshape(grid) for tag in tags)

    @classmethod
    def open(cls, content: memoryview) -> "SeekableTiff | None":
        """Return None for a file of any other kind, or a damaged one. Those are decoded whole."""
        if content[:4] in TIFF_STARTS:
            with contextlib.suppress(ValueError, LookupError, OverflowError, struct.error):
                return cls(content)
        return None

    def has_part(self, top: int, left: int, height: int, width: int) -> bool:
        """Whether a window lies inside the image, and is not all of it."""
        is_inside = top + height <= self.height and left + width <= self.width
        return is_inside and (height, width) != (self.height, self.width)

    def cut(self, top: int, left: int, height: int, width: int) -> Cut:
        """Return a TIFF that holds a window, which must lie inside the image."""
        check_size(height, width)
        if pixel_bytes := self._count_plain_pixel_bytes():
            strips = self._copy_rows(top, left * pixel_bytes, height, width * pixel_bytes, pixel_bytes)
            return Cut(self._write(strips, height, width, {_STRIP_ROWS: height}), top, left)
        block_height, block_width = self._block
        rows = slice(top // block_height, -(-(top + height) // block_height))
        columns = slice(left // block_width, -(-(left + width) // block_width))
        offsets, lengths = (
            grid[:, rows, columns].ravel().tolist() for grid in (self._offsets, self._lengths)
        )
        top, left = rows.start * block_height, columns.start * block_width
        height = min(rows.stop * block_height, self.height) - top
        width = min(columns.stop * block_width, self.width) - left
        layout = (
            {_TILE_HEIGHT: block_height, _TILE_WIDTH: block_width}
            if self._is_tiled
            else {_STRIP_ROWS: block_height}
        )
        return Cut(self._write(self._slice(offsets, lengths), height, width, layout), top, left)

    def _unpack(self, layout: str, start: int) -> tuple[int, ...]:
        return struct.unpack_from(self._order + layout, self._content, start)

    def _read_page(self, start: int) -> tuple[dict[int, _Field], int]:
        """Return a page's fields by tag, as views of the file, and where the next page starts."""
        count_layout, word, size = ("Q", "Q", 8) if self._is_big else ("H", "I", 4)
        (count,) = self._unpack(count_layout, start)
        start, fields = start + struct.calcsize(count_layout), {}
        for _ in range(min(count, 2**16)):
            tag, kind, length, offset = self._unpack(f"HH{word}{word}", start)
            if kind in _DTYPES:
                dtype = np.dtype(self._order + _DTYPES[kind])
                offset = offset if length * dtype.itemsize > size else start + 4 + size
                fields[tag] = _Field(kind, np.frombuffer(self._content, dtype, length, offset))
            start += 4 + 2 * size
        return fields, self._unpack(word, start)[0]

    def _get(self, tag: int, default: int | None = None) -> int:
        return int(self._fields[tag].values[0]) if default is None or tag in self._fields else default

    def _get_text(self, tag: int) -> bytes:
        return self._fields[tag].values.tobytes() if tag in self._fields else b""

    def _is_whole_image(self, following: int) -> bool:
        """Whether the first page has all of the image's bands, and lies as it is shown."""
        if following:
            page = {tag: field.values[:1].tolist() for tag, field in self._read_page(following)[0].items()}
            is_mask = page.get(_SUBFILE_TYPE, [0])[0] & _IS_MASK
            if not is_mask and page[_HEIGHT] + page[_WIDTH] == [self.height, self.width]:
                return False
        return (
            self._get(ORIENTATION_TAG, 1) == self._get(_DEPTH, 1) == 1
            and self._get(_COMPRESSION, _UNCOMPRESSED) != _OLD_JPEG
            and b"tiff:Orientation" not in self._get_text(_XMP)
            and not _HAS_UNLISTED_PAGES.search(self._get_text(_DESCRIPTION))
        )

    def _count_plain_pixel_bytes(self) -> int:
        """Return the bytes of a pixel in one plane if any can be found by arithmetic, and otherwise 0."""
        is_plain = self._get(_COMPRESSION, _UNCOMPRESSED) == self._get(_PREDICTOR, 1) == _UNCOMPRESSED
        if (
            self._is_tiled
            or not is_plain
            or self._get(_PHOTOMETRIC, 1) == _YCBCR
            or _BITS not in self._fields
        ):
            return 0
        bits, *others = {*self._fields[_BITS].values.tolist()} or {0}
        return 0 if others or bits % 8 else bits // 8 * self._get(_SAMPLES, 1) // self._planes

    def _copy_rows(self, top: int, skipped: int, height: int, length: int, pixel_bytes: int) -> list[bytes]:
        """Return a strip for each plane, of `length` bytes from each row. One strip may hold a whole scan."""
        strips, rows = np.divmod(np.arange(top, top + height), self._block[0])
        starts = self._offsets[:, strips, 0].astype(np.int64) + rows * (self.width * pixel_bytes) + skipped
        return [b"".join(self._slice(plane, [length] * height)) for plane in starts.tolist()]

    def _slice(self, offsets: Sequence[int], lengths: Sequence[int]) -> list[memoryview]:
        if sum(lengths) > _MAX_CUT_BYTES:
            raise DataError(f"a window takes over {_MAX_CUT_BYTES:,} bytes of the file. Save it in tiles.")
        blocks = [
            self._content[start : start + length] for start, length in zip(offsets, lengths, strict=True)
        ]
        if [*map(len, blocks)] != lengths:
            raise DataError(f"the image is truncated. {REMEDY}")
        return blocks

    def _write(
        self, blocks: Sequence[bytes | memoryview], height: int, width: int, layout: Mapping[int, int]
    ) -> bytes:
        """Write a header, the blocks, the values of long fields, and last the page that points at them."""
        lengths = [*map(len, blocks)]
        *starts, end = itertools.accumulate(lengths, initial=8)
        offsets = [length and start for start, length in zip(starts, lengths, strict=True)]  # 0 if absent
        tags = (_TILE_OFFSETS, _TILE_LENGTHS) if self._is_tiled else (_STRIP_OFFSETS, _STRIP_LENGTHS)
        numbers = {**layout, _HEIGHT: height, _WIDTH: width, tags[0]: offsets, tags[1]: lengths}
        fields = {tag: field for tag, field in self._fields.items() if tag in _COPIED}
        numbers |= {tag: field.values for tag, field in fields.items() if field.kind == _LONG8}
        fields |= {
            tag: _Field(_LONG, np.array(values, self._order + "u4")) for tag, values in numbers.items()
        }
        long_values, page = bytes(end % 2), struct.pack(self._order + "H", len(fields))
        for tag, (kind, values) in sorted(fields.items()):
            if len(packed := values.tobytes()) > 4:
                pointer = struct.pack(self._order + "I", end + len(long_values))
                long_values, packed = long_values + packed + bytes(len(packed) % 2), pointer
            page += struct.pack(self._order + "HHI4s", tag, kind, values.size, packed)
        header = struct.pack(self._order + "2sHI", bytes(self._content[:2]), 42, end + len(long_values))
        return b"".join([header, *blocks, long_values, page, bytes(4)])
