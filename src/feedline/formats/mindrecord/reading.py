"""Columns out of the mapped shards of a dataset."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import msgpack
import numpy as np

from feedline import kernels
from feedline.batch.buffers import aligned_empty
from feedline.batch.column import Values
from feedline.batch.deferred import Spans
from feedline.core.errors import RowError
from feedline.core.spec import Array, Shape, is_text
from feedline.formats.mindrecord.header import Header
from feedline.formats.mindrecord.schema import Stored

_REMEDY = "Copy or write the file again."
_RANGES = {"int32": range(-(2**31), 2**31), "int64": range(-(2**63), 2**63)}


class Maps(NamedTuple):
    """Some shards in memory, as `Records.maps` gives them."""

    bases: Array
    """The address of each shard, or 0."""
    contents: tuple[Array, ...]


class Records:
    """The rows of shards with one schema, counted as one run. Records are located when first asked for."""

    def __init__(self, headers: Sequence[Header]) -> None:
        self._schema, self._packed = headers[0].schema, headers[0].packs_integers
        listed = [(shard, *group) for shard, header in enumerate(headers) for group in header.groups]
        groups = np.array(listed, np.int64).reshape(-1, 6)
        self._firsts = np.cumsum([0, *groups[:, 1]], dtype=np.int64)
        self._blob_ranges, self._raw_ranges = groups[:, [0, 2, 3]].copy("C"), groups[:, [0, 4, 5]].copy("C")
        self.blob_offsets, self._raw_offsets = np.zeros((2, self._firsts[-1]), np.int64)
        self._extents = np.zeros(len(headers), np.int64)
        np.maximum.at(self._extents, groups[:, 0], np.maximum(groups[:, 3], groups[:, 5]))

    def maps(self, contents: Mapping[int, Array]) -> Maps:
        """From the content of shards by number. The kernels read only inside the ranges checked here."""
        bases = np.zeros(len(self._extents), np.int64)
        for shard, content in contents.items():
            if content.nbytes < self._extents[shard]:
                raise IndexError(f"shard {shard} has {content.nbytes:,} of {self._extents[shard]:,} bytes")
            bases[shard] = content.ctypes.data
        return Maps(bases, tuple(contents.values()))

    def read(self, column: Stored, indices: Array, maps: Maps) -> Values:
        if not self._schema.fields[column.field].is_blob:
            records = self._records(indices, self._raw_ranges, self._raw_offsets, maps)
            return self._scalars(column, records)
        records = self._records(indices, self._blob_ranges, self.blob_offsets, maps)
        spans = self._blob(column.field, records)
        if is_text(column.spec) and not column.shape:
            return spans
        shapes = None
        if column.shape_field:
            lengths, counts = self._elements(column.shape_field, self._blob(column.shape_field, records))
            _shapes(column.shape_field, (len(column.shape),), counts)
            shapes = [tuple(shape) for shape in lengths.reshape(len(counts), -1).tolist()]
        return self._arrays(column, spans, shapes)

    def _records(self, indices: Array, ranges: Array, offsets: Array, maps: Maps) -> Spans:
        addresses, lengths = np.empty((2, len(indices)), np.int64)
        row = kernels.storage.mindrecord.find_records(
            addresses, lengths, indices, self._firsts, ranges, maps.bases, offsets
        )
        if row >= 0:
            raise RowError(row, f"the page that holds it is damaged. {_REMEDY}")
        return Spans(addresses, lengths, maps)

    def _scalars(self, column: Stored, records: Spans) -> Array | list[str]:
        field, stored = column.field, self._schema.fields[column.field].type
        kinds = (bytes,) if stored == "string" else (int,) if stored in _RANGES else (int, float)
        key, content = field.encode(), _end_to_end(records).tobytes()
        bounds = pairwise(accumulate(records.lengths.tolist(), initial=0))
        # Raw, so that bad text in one field spoils no other.
        maps = [_unpack_message(content[start:stop], raw=True) for start, stop in bounds]
        values: list[Any] = [each.get(key) if isinstance(each, dict) else None for each in maps]
        _check(next((row for row, value in enumerate(values) if type(value) not in kinds), -1), field)
        if fitting := _RANGES.get(stored):  # MindSpore's writer does not check
            for row, value in enumerate(values):
                if value not in fitting:
                    remedy = "Store it as int64." if stored == "int32" else _REMEDY
                    raise RowError(row, f"{field!r} is {value}, too large for {stored}. {remedy}")
        if stored == "string":
            return [_text(row, value, field) for row, value in enumerate(values)]
        return _cast(np.array(values, np.int64 if fitting else np.float64), column.spec.dtype)

    def _blob(self, field: str, records: Spans) -> Spans:
        names = self._schema.blob_fields
        if len(names) == 1:
            return records
        addresses, lengths = records.addresses.copy(), records.lengths.copy()
        _check(
            kernels.storage.mindrecord.narrow_to_blob(addresses, lengths, names.index(field), len(names)),
            field,
        )
        return Spans(addresses, lengths, records.owner)

    def _elements(
        self, field: str, spans: Spans, dtype: np.dtype[Any] | None = None
    ) -> tuple[Array, list[int]]:
        """The numbers of all rows end to end, and how many each has. A `bytes` field holds `dtype`."""
        stored = self._schema.fields[field].type
        dtype = np.dtype(dtype if stored == "bytes" else stored)
        if self._packed and stored.startswith("int"):
            counts = np.empty(len(spans), np.int64)
            _check(kernels.storage.mindrecord.count_packed(counts, spans.addresses, spans.lengths), field)
            out = aligned_empty((sum(counts.tolist()),), dtype)
            _check(kernels.storage.mindrecord.unpack(out, spans.addresses, spans.lengths, counts), field)
            return out, counts.tolist()
        sizes, width = spans.lengths.tolist(), dtype.itemsize
        _check(next((row for row, size in enumerate(sizes) if size % width), -1), field)
        return _end_to_end(spans).view(dtype), [size // width for size in sizes]

    def _arrays(
        self, column: Stored, spans: Spans, shapes: list[tuple[int, ...]] | None
    ) -> Array | list[Any]:
        spec = column.spec
        if is_text(spec):
            parts = [_texts(row, spans[row], column) for row in range(len(spans))]
            counts = [*map(len, parts)]
        else:
            elements, counts = self._elements(column.field, spans, spec.dtype)
            elements = _cast(elements, spec.dtype)
        if shapes is None:
            shapes = _shapes(column.field, spec.shape, counts)
        else:
            for row, (shape, count) in enumerate(zip(shapes, counts, strict=True)):
                allowed = all(
                    0 <= n < 2**31 and fixed in (None, n) for n, fixed in zip(shape, spec.shape, strict=True)
                )
                _check(-1 if allowed and math.prod(shape) == count else row, column.field)
        if not is_text(spec):
            if None not in spec.shape or len(set(shapes)) == 1:
                return elements.reshape(len(counts), *shapes[0])
            parts = [elements[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _end_to_end(spans: Spans) -> Array:
    out = aligned_empty((sum(spans.lengths.tolist()),), np.uint8)
    kernels.storage.mindrecord.join(out, spans.addresses, spans.lengths)
    return out


def _check(damaged_row: int, field: str) -> None:
    if damaged_row >= 0:
        raise RowError(damaged_row, f"its field {field!r} is missing or damaged. {_REMEDY}")


def _shapes(field: str, shape: Shape, counts: list[int]) -> list[tuple[int, ...]]:
    """The shape of each row, whose count of elements gives the length of the varying axis."""
    step, by_count = math.prod(length for length in shape if length is not None), {}
    for count in dict.fromkeys(counts):
        by_count[count] = tuple(count // step if length is None else length for length in shape)
        if math.prod(by_count[count]) != count:
            problem = f"its field {field!r} has {count:,} elements, which do not fill the shape {shape}."
            raise RowError(counts.index(count), f"{problem} {_REMEDY}")
    return [by_count[count] for count in counts]


def _cast(numbers: Array, dtype: np.dtype[Any]) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):  # MindSpore stores any double in a float32 field
        return numbers.astype(dtype, copy=False)


def _unpack_message(content: bytes, raw: bool) -> object:
    """None if it is damaged."""
    try:
        return msgpack.unpackb(content, raw=raw)
    except ValueError:
        return None


def _text(row: int, content: bytes, field: str) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise RowError(row, f"its field {field!r} is not UTF-8. {_REMEDY}") from None


def _texts(row: int, content: bytes, column: Stored) -> Array:
    """An array of text or bytes, which is stored as a flat MessagePack list."""
    items = _unpack_message(content, raw=False)
    kind = str if column.spec.dtype.kind == "U" else bytes
    _check(-1 if isinstance(items, list) and all(type(item) is kind for item in items) else row, column.field)
    return np.array(items, kind)
