"""Reading only the tiles or strips under a window of a TIFF.

Samples of whole bytes that are losslessly compressed are decoded here. Any others are cut out, still compressed, as a
small TIFF, so the pixels are those that the stock decoder makes of the whole file.
"""

import contextlib
import functools
import importlib.util
import itertools
import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import deflate
import numpy as np

from feedline import kernels
from feedline.batch.lazy import TIFF_STARTS
from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.io.codecs import MAX_PIXELS, ORIENTATION_TAG, REMEDY, check_size, make_decode_error

_SUBFILE_TYPE, _WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC = 254, 256, 257, 258, 259, 262
_DESCRIPTION, _SAMPLES, _PLANAR, _PREDICTOR, _XMP, _DEPTH = 270, 277, 284, 317, 700, 32997
_FILL_ORDER, _FORMAT, _STRIP_OFFSETS, _STRIP_ROWS, _STRIP_LENGTHS = 266, 339, 273, 278, 279
_TILE_WIDTH, _TILE_HEIGHT, _TILE_OFFSETS, _TILE_LENGTHS = 322, 323, 324, 325
# The tags that say what the data means: bits, codec and its tables, colours, and GDAL's value for absent tiles.
_COPIED = frozenset(
    {
        _BITS,
        _COMPRESSION,
        _PHOTOMETRIC,
        _FILL_ORDER,
        _SAMPLES,
        _PLANAR,
        292,
        293,
        _PREDICTOR,
        320,
        338,
        _FORMAT,
        347,
    }
    | {529, 530, 531, 532, 42113, 50674}
)
_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 7: 1, 16: 8}  # type 5 is a fraction, which is only copied
_DTYPES = {(order, kind): np.dtype(f"{order}u{size}") for order in "<>" for kind, size in _TYPE_BYTES.items()}
_LONG, _LONG8 = 4, 16
_KINDS = {1: "u", 2: "i", 3: "f"}  # by sample format
_UNCOMPRESSED, _LZW, _OLD_JPEG, _DEFLATE, _ZSTD = 1, 5, 6, (8, 32946), 50000
_YCBCR, _IS_MASK, _DIFFERENCES = 6, 4, 2
_HAS_UNLISTED_PAGES = re.compile(rb'^ImageJ=.*\nimages=(?!1\n)|"truncated": true', re.DOTALL)
_MAX_SIDE, _MAX_CUT_BYTES, _MIN_QUICK_BLOCK_PIXELS = 2**20, 2**31, 2**14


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
        self._is_packed = self._get(_COMPRESSION, _UNCOMPRESSED) != _UNCOMPRESSED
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
        if not (self._is_tiled or self._is_packed) and self.dtype is not None:
            self._join_strips(self.dtype.itemsize * self._get(_SAMPLES, 1) // self._planes)

    @classmethod
    def open(cls, content: memoryview) -> "SeekableTiff | None":
        """Return None for a file of any other kind, or a damaged one. Those are decoded whole."""
        if content[:4] in TIFF_STARTS:
            with contextlib.suppress(ValueError, LookupError, OverflowError, struct.error):
                return cls(content)
        return None

    def has_blocks(self, top: int, left: int, height: int, width: int) -> bool:
        """Whether the file has every block under a window. GDAL leaves out those that hold no data."""
        return bool(self._lengths[:, *self._find_blocks(top, left, height, width)].all())

    def _find_blocks(self, top: int, left: int, height: int, width: int) -> tuple[slice, slice]:
        block_height, block_width = self._block
        rows = slice(top // block_height, -(-(top + height) // block_height))
        return rows, slice(left // block_width, -(-(left + width) // block_width))

    def is_worth_seeking(self, top: int, left: int, height: int, width: int) -> bool:
        """Whether to read a window here. All of an image is left to the stock decoder, unless this is quicker."""
        is_inside = top + height <= self.height and left + width <= self.width
        is_quick = self.is_rgb and self._block[0] * self._block[1] >= _MIN_QUICK_BLOCK_PIXELS
        is_part = (height, width) != (self.height, self.width)
        return is_inside and (is_part or (is_quick and height * width <= MAX_PIXELS))

    @functools.cached_property
    def dtype(self) -> np.dtype[Any] | None:
        """The dtype of the samples, if `read_samples` can decode them."""
        bits, kinds = (
            {*self._fields[tag].values.tolist()} if tag in self._fields else {1} for tag in (_BITS, _FORMAT)
        )
        if len(bits) != 1 or len(kinds) != 1 or not bits <= {8, 16, 32, 64} or not kinds <= _KINDS.keys():
            return None
        kind, size, compression = _KINDS[kinds.pop()], bits.pop() // 8, self._get(_COMPRESSION, _UNCOMPRESSED)
        predictors = (1,) if kind == "f" or compression == _UNCOMPRESSED else (1, _DIFFERENCES)
        is_plain = (
            self._get(_PHOTOMETRIC, 1) != _YCBCR
            and self._get(_FILL_ORDER, 1) == 1
            and (kind, size) != ("f", 1)
        )
        if not (is_plain and self._get(_PREDICTOR, 1) in predictors and _find_decompressor(compression)):
            return None
        return np.dtype(f"{self._order}{kind}{size}")

    @property
    def is_rgb(self) -> bool:
        """Whether the samples are the red, green and blue of 8-bit pixels."""
        return self.dtype == np.uint8 and (self._get(_PHOTOMETRIC, 1), self._get(_SAMPLES, 1)) == (2, 3)

    @property
    def is_grey(self) -> bool:
        """Whether there is one band of 8 or 16 bits, with black as 0."""
        return (
            self.dtype in (np.uint8, np.uint16) and self._get(_PHOTOMETRIC, 0) == self._get(_SAMPLES, 1) == 1
        )

    def read_samples(self, top: int, left: int, height: int, width: int) -> Array:
        """Return a window as a new HWC array. It must lie inside the image, and `dtype` must be known."""
        assert self.dtype is not None
        bands, (block_height, block_width) = self._get(_SAMPLES, 1), self._block
        if (
            max(height * width, block_height * block_width * self._is_packed) * bands * self.dtype.itemsize
            > _MAX_CUT_BYTES
        ):
            raise DataError(f"a window takes over {_MAX_CUT_BYTES:,} bytes. Save it in tiles, or crop less.")
        out = np.empty((height, width, bands), self.dtype.newbyteorder("="))
        for plane, target in enumerate(np.split(out, self._planes, axis=2) if self._planes > 1 else [out]):
            for row, rows, out_rows in _list_overlaps(top, height, block_height):
                for column, columns, out_columns in _list_overlaps(left, width, block_width):
                    samples = self._read_block((plane, row, column), rows.stop, columns.stop, target.shape[2])
                    if self._get(_PREDICTOR, 1) == _DIFFERENCES:
                        samples = samples[rows].cumsum(axis=1, dtype=out.dtype)
                        target[out_rows, out_columns] = samples[:, columns]
                    else:
                        target[out_rows, out_columns] = samples[rows, columns]
        return out

    def _read_block(self, place: tuple[int, int, int], height: int, width: int, bands: int) -> Array:
        """Return the top left of a tile or strip. No more of it is decompressed, if its codec can stop."""
        assert self.dtype is not None
        decompress = _find_decompressor(self._get(_COMPRESSION, _UNCOMPRESSED))
        assert decompress
        start, pixel_bytes = self._offsets.item(place), bands * self.dtype.itemsize
        row_bytes, stored = (
            self._block[1] * pixel_bytes,
            self._content[start : start + self._lengths.item(place)],
        )
        needed = (height - 1) * row_bytes + width * pixel_bytes
        try:
            content = decompress(stored, needed, self._block[0] * row_bytes)
            if len(content) < needed:  # NumPy would not check an empty buffer
                raise ValueError("a tile or strip is truncated or damaged")
            return np.ndarray(
                (height, width, bands), self.dtype, content, 0, (row_bytes, pixel_bytes, self.dtype.itemsize)
            )
        except (RuntimeError, ValueError, TypeError, deflate.DeflateError) as error:
            raise make_decode_error(error) from error

    def cut(self, top: int, left: int, height: int, width: int) -> Cut:
        """Return a TIFF that holds a window, which must lie inside the image."""
        check_size(height, width)
        # One strip may hold the whole image.
        if self.dtype is not None and not self._is_packed and self.has_blocks(top, left, height, width):
            samples = self.read_samples(top, left, height, width).astype(self.dtype, copy=False)
            planes = [plane.tobytes() for plane in np.split(samples, self._planes, axis=2)]
            layout = {_STRIP_ROWS: height}
            return Cut(self._write(planes, height, width, layout), top, left)
        block_height, block_width = self._block
        rows, columns = self._find_blocks(top, left, height, width)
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

    def _join_strips(self, pixel_bytes: int) -> None:
        """Take each plane for one strip, if its plain strips lie end to end. They are often a row each."""
        strip_bytes = self._block[0] * self.width * pixel_bytes
        if (np.diff(self._offsets, axis=1) == strip_bytes).all() and (
            self._lengths[:, :-1] == strip_bytes
        ).all():
            self._block, self._offsets = (self.height, self.width), self._offsets[:, :1]
            self._lengths = self._lengths.sum(axis=1, keepdims=True)

    def _unpack(self, layout: str, start: int) -> tuple[int, ...]:
        return struct.unpack_from(self._order + layout, self._content, start)

    def _read_page(self, start: int) -> tuple[dict[int, _Field], int]:
        """Return a page's fields by tag, as views of the file, and where the next page starts."""
        count_layout, word, size = ("Q", "Q", 8) if self._is_big else ("H", "I", 4)
        (count,) = self._unpack(count_layout, start)
        entry = struct.Struct(f"{self._order}HH{word}{word}")
        start, fields = start + struct.calcsize(count_layout), {}
        stop = start + min(count, 2**16) * entry.size
        for number, (tag, kind, length, offset) in enumerate(entry.iter_unpack(self._content[start:stop]), 1):
            if (dtype := _DTYPES.get((self._order, kind))) is not None:
                offset = offset if length * dtype.itemsize > size else start + number * entry.size - size
                fields[tag] = _Field(kind, np.frombuffer(self._content, dtype, length, offset))
        return fields, self._unpack(word, stop)[0]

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
        tags = (_STRIP_OFFSETS, _STRIP_LENGTHS) if _STRIP_ROWS in layout else (_TILE_OFFSETS, _TILE_LENGTHS)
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


def _list_overlaps(start: int, length: int, block: int) -> Iterator[tuple[int, slice, slice]]:
    """Yield each block that a range meets along one axis, and where they overlap in the block and in the range."""
    for number in range(start // block, -(-(start + length) // block)):
        first, stop = max(start, number * block), min(start + length, (number + 1) * block)
        yield number, slice(first - number * block, stop - number * block), slice(first - start, stop - start)


@functools.cache
def _find_decompressor(compression: int) -> Callable[[memoryview, int, int], Any] | None:
    """Return a function of a block's data, the bytes that are needed of it, and the bytes of a whole block."""
    if compression == _UNCOMPRESSED:
        return lambda stored, needed, whole: stored
    if compression in _DEFLATE:
        return lambda stored, needed, whole: deflate.zlib_decompress(stored, whole)
    if compression == _LZW:
        return lambda stored, needed, whole: kernels.lzw.decompress(stored, needed)
    if compression != _ZSTD or not importlib.util.find_spec("imagecodecs"):
        return None
    imagecodecs = importlib.import_module("imagecodecs")
    return lambda stored, needed, whole: imagecodecs.zstd_decode(stored, out=whole)
