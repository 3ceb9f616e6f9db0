"""Reading and writing the records of MindRecord shards, and the SQLite index beside each.

A row is two records, each after its length: a raw record, which is a MessagePack map of its scalars, and a blob
record, which holds its arrays and bytes. Each kind fills pages of its own.
"""

import functools
import math
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise, repeat
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np

from feedline import kernels
from feedline.batch.buffers import aligned_empty
from feedline.batch.column import Column, Values
from feedline.batch.lazy import ByteRanges
from feedline.core.errors import RowError, format_list, suggest_name
from feedline.core.spec import Array, Shape, Spec, is_text, unify_specs
from feedline.io.mindrecord_header import (
    LENGTH_BYTES,
    MAX_HEADER,
    MAX_PAGE,
    MIN_HEADER,
    MIN_PAGE,
    Field,
    Header,
    Schema,
    ShardLayout,
    StoredColumn,
)

_LOCATION_COLUMNS = (
    *("ROW_ID", "PAGE_ID_RAW", "PAGE_OFFSET_RAW", "PAGE_OFFSET_RAW_END"),
    *("ROW_GROUP_ID", "PAGE_ID_BLOB", "PAGE_OFFSET_BLOB", "PAGE_OFFSET_BLOB_END"),
)
_SQL_TYPES = {"int32": "INTEGER", "int64": "INTEGER", "float32": "REAL", "float64": "REAL", "string": "TEXT"}
_MAX_FIELDS = 100
_MIN_BLOB_WORTH_A_QUERY = 2**14

_REMEDY = "Copy or write the file again."
_INTEGER_RANGES = {"int32": range(-(2**31), 2**31), "int64": range(-(2**63), 2**63)}

_MSGPACK_ERRORS = msgspec.DecodeError, ValueError, RecursionError
_LONG_LIST = b"\xdd"  # MessagePack's tag for a list with a 32-bit length

_USUAL_PAGE_BYTES = 2**25
_PAGES_IN_A_SMALL_SHARD = 16
_HEADER_BYTES_PER_PAGE = 256
# What stands in for the part of a row that the schema has no field for.
_NO_SCALARS, _NO_BLOBS = msgspec.msgpack.encode({"id": 0}), bytes(4)


class ShardMaps(NamedTuple):
    """Some shards in memory, for `RecordReader.read`."""

    bases: Array
    """The address of each shard, or 0."""
    contents: tuple[Array, ...]


class RecordReader:
    """Reads the rows of shards with one schema, counted as one run. Records are located when first asked for."""

    def __init__(self, headers: Sequence[Header]) -> None:
        self._schema = headers[0].schema
        self._packs_integers = headers[0].packs_integers
        listed = [(shard, *group) for shard, header in enumerate(headers) for group in header.groups]
        groups = np.array(listed, np.int64).reshape(-1, 6)
        self._firsts = np.cumsum([0, *groups[:, 1]], dtype=np.int64)
        self._blob_ranges, self._raw_ranges = groups[:, [0, 2, 3]].copy("C"), groups[:, [0, 4, 5]].copy("C")
        self.blob_offsets, self._raw_offsets = np.zeros((2, self._firsts[-1]), np.int64)
        self._extents = np.zeros(len(headers), np.int64)
        np.maximum.at(self._extents, groups[:, 0], np.maximum(groups[:, 3], groups[:, 5]))

    def collect_maps(self, contents: Mapping[int, Array]) -> ShardMaps:
        """Collect the content of shards, by number. The kernels read only inside the ranges that are checked here."""
        bases = np.zeros(len(self._extents), np.int64)
        for shard, content in contents.items():
            if content.nbytes < self._extents[shard]:
                raise IndexError(f"shard {shard} has {content.nbytes:,} of {self._extents[shard]:,} bytes")
            bases[shard] = content.ctypes.data
        return ShardMaps(bases, tuple(contents.values()))

    def read(self, column: StoredColumn, indices: Array, maps: ShardMaps) -> Values:
        """Read one column of these rows."""
        if not self._schema.fields[column.field].is_blob:
            records = self._locate(indices, self._raw_ranges, self._raw_offsets, maps)
            return self._read_scalars(column, records)
        records = self._locate(indices, self._blob_ranges, self.blob_offsets, maps)
        spans = self._select_blob(column.field, records)
        if is_text(column.spec) and not column.shape:
            return spans
        shapes = None
        if column.shape_field:
            lengths, counts = self._read_elements(
                column.shape_field, self._select_blob(column.shape_field, records)
            )
            _infer_shapes(column.shape_field, (len(column.shape),), counts)
            shapes = [tuple(shape) for shape in lengths.reshape(len(counts), -1).tolist()]
        return self._read_arrays(column, spans, shapes)

    def _locate(self, indices: Array, ranges: Array, offsets: Array, maps: ShardMaps) -> ByteRanges:
        addresses, lengths = np.empty((2, len(indices)), np.int64)
        row = kernels.mindrecord.find_records(
            addresses, lengths, indices, self._firsts, ranges, maps.bases, offsets
        )
        if row >= 0:
            raise RowError(row, f"the page that holds it is damaged. {_REMEDY}")
        return ByteRanges(addresses, lengths, maps)

    def _read_scalars(self, column: StoredColumn, records: ByteRanges) -> Array | list[str]:
        field, stored_type = column.field, self._schema.fields[column.field].type
        decode = _make_scalar_decoder(field, stored_type).decode
        content = _concat_bytes(records).tobytes()
        values: list[Any] = []
        try:
            for start, stop in pairwise(accumulate(records.lengths.tolist(), initial=0)):
                values.append(decode(content[start:stop]).value)
        except _MSGPACK_ERRORS as error:
            problem = "not UTF-8" if "UTF-8" in str(error).upper() else "missing or damaged"
            raise RowError(len(values), f"its field {field!r} is {problem}. {_REMEDY}") from None
        if valid_range := _INTEGER_RANGES.get(stored_type):  # MindSpore's writer does not check
            for row, value in enumerate(values):
                if value not in valid_range:
                    remedy = "Store it as int64." if stored_type == "int32" else _REMEDY
                    raise RowError(row, f"{field!r} is {value}, too large for {stored_type}. {remedy}")
        if stored_type == "string":
            return values
        return _cast(np.array(values, np.int64 if valid_range else np.float64), column.spec.dtype)

    def _select_blob(self, field: str, records: ByteRanges) -> ByteRanges:
        """Narrow blob records to one field's bytes."""
        names = self._schema.blob_fields
        if len(names) == 1:
            return records
        addresses, lengths = records.addresses.copy(), records.lengths.copy()
        _raise_if_damaged(
            kernels.mindrecord.narrow_to_blob(addresses, lengths, names.index(field), len(names)),
            field,
        )
        return ByteRanges(addresses, lengths, records.owner)

    def _read_elements(
        self, field: str, spans: ByteRanges, dtype: np.dtype[Any] | None = None
    ) -> tuple[Array, list[int]]:
        """Return the numbers of all rows end to end, and how many each has. A `bytes` field holds `dtype`."""
        stored_type = self._schema.fields[field].type
        dtype = np.dtype(dtype if stored_type == "bytes" else stored_type)
        if self._packs_integers and stored_type.startswith("int"):
            counts = np.empty(len(spans), np.int64)
            _raise_if_damaged(kernels.mindrecord.count_packed(counts, spans.addresses, spans.lengths), field)
            out = aligned_empty((sum(counts.tolist()),), dtype)
            _raise_if_damaged(kernels.mindrecord.unpack(out, spans.addresses, spans.lengths, counts), field)
            return out, counts.tolist()
        sizes, width = spans.lengths.tolist(), dtype.itemsize
        _raise_if_damaged(next((row for row, size in enumerate(sizes) if size % width), -1), field)
        return _concat_bytes(spans).view(dtype), [size // width for size in sizes]

    def _read_arrays(
        self, column: StoredColumn, spans: ByteRanges, shapes: list[tuple[int, ...]] | None
    ) -> Array | list[Any]:
        spec = column.spec
        if is_text(spec):
            parts = [_decode_texts(row, spans[row], column) for row in range(len(spans))]
            counts = [*map(len, parts)]
        else:
            elements, counts = self._read_elements(column.field, spans, spec.dtype)
            elements = _cast(elements, spec.dtype)
        if shapes is None:
            shapes = _infer_shapes(column.field, spec.shape, counts)
        else:
            for row, (shape, count) in enumerate(zip(shapes, counts, strict=True)):
                allowed = all(
                    0 <= n < 2**31 and fixed in (None, n) for n, fixed in zip(shape, spec.shape, strict=True)
                )
                _raise_if_damaged(-1 if allowed and math.prod(shape) == count else row, column.field)
        if not is_text(spec):
            if None not in spec.shape or len(set(shapes)) == 1:
                return elements.reshape(len(counts), *shapes[0])
            parts = [elements[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def guess_blob_offsets(shard: Path, header: Header, offsets: Array) -> None:
    """Fill `offsets` from the index, if there is a plausible one.

    Finding large records by their lengths would read the whole shard from disk before the first few batches.
    """
    counts, starts, stops = np.array([group[:3] for group in header.groups], np.int64).reshape(-1, 3).T
    if (stops - starts).sum() <= _MIN_BLOB_WORTH_A_QUERY * len(offsets):
        return
    try:
        uri = f"{get_index_path(shard).as_uri()}?mode=ro&immutable=1"
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            if connection.execute("SELECT 1 FROM sqlite_master WHERE type = 'view'").fetchone():
                return  # which could run for ever
            rows = connection.execute("SELECT PAGE_OFFSET_BLOB FROM INDEXES ORDER BY ROW_ID")
            stored = np.fromiter((offset for (offset,) in rows), np.int64)
    except (sqlite3.Error, TypeError, ValueError, OverflowError):
        return
    firsts = np.cumsum(counts) - counts
    if len(stored) == len(offsets) and not stored[firsts].any():
        stored += np.repeat(starts, counts)
        if (np.diff(stored) >= LENGTH_BYTES).all():
            offsets[:] = stored


@functools.lru_cache(maxsize=1024)
def _make_scalar_decoder(field: str, stored_type: str) -> msgspec.msgpack.Decoder[Any]:
    """Return a decoder of one field of a raw record, as `.value`. Bad text in the other fields is skipped."""
    kind: Any = str if stored_type == "string" else int if stored_type in _INTEGER_RANGES else int | float
    return msgspec.msgpack.Decoder(msgspec.defstruct("Record", [("value", kind)], rename={"value": field}))


def _decode_texts(row: int, content: bytes, column: StoredColumn) -> Array:
    """Decode an array of text or bytes, which is stored as a flat MessagePack list."""
    kind: Any = str if column.spec.dtype.kind == "U" else bytes
    if content.startswith(_LONG_LIST) and int.from_bytes(content[1:5]) > len(content):
        _raise_if_damaged(row, column.field)  # msgspec would allocate whatever length it claims
    try:
        items = msgspec.msgpack.decode(content, type=list[kind])
    except _MSGPACK_ERRORS:
        _raise_if_damaged(row, column.field)
    return np.array(items, kind)


def _infer_shapes(field: str, shape: Shape, counts: list[int]) -> list[tuple[int, ...]]:
    """Return the shape of each row, whose count of elements gives the length of the varying axis."""
    step = math.prod(length for length in shape if length is not None)
    by_count = {}
    for count in dict.fromkeys(counts):
        by_count[count] = tuple(count // step if length is None else length for length in shape)
        if math.prod(by_count[count]) != count:
            problem = f"its field {field!r} has {count:,} elements, which do not fill the shape {shape}."
            raise RowError(counts.index(count), f"{problem} {_REMEDY}")
    return [by_count[count] for count in counts]


def _concat_bytes(spans: ByteRanges) -> Array:
    out = aligned_empty((sum(spans.lengths.tolist()),), np.uint8)
    kernels.mindrecord.concat_ranges(out, spans.addresses, spans.lengths)
    return out


def _cast(numbers: Array, dtype: np.dtype[Any]) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):  # MindSpore stores any double in a float32 field
        return numbers.astype(dtype, copy=False)


def _raise_if_damaged(damaged_row: int, field: str) -> None:
    if damaged_row >= 0:
        raise RowError(damaged_row, f"its field {field!r} is missing or damaged. {_REMEDY}")


class EncodedRows(NamedTuple):
    """The raw and blob records of some rows."""

    raws: list[bytes]
    blobs: list[bytes]
    indexed: list[tuple[Any, ...]]
    """Each row's values of the index fields."""


def encode_rows(columns: Mapping[str, Column], schema: Schema, index_fields: Sequence[str]) -> EncodedRows:
    """Encode loaded columns as records. A row that cannot be stored raises `RowError`."""
    values: dict[str, list[Any]] = {}
    for stored in schema.columns:
        rows, field = _require_spec(stored, columns[stored.name]), schema.fields[stored.field]
        values[stored.field] = (
            _encode_blobs(rows, stored.spec, field) if field.is_blob else _encode_scalars(rows, field)
        )
        if stored.shape_field:
            values[stored.shape_field] = [_pack_integers(np.array(row.shape, np.int64)) for row in rows]
    for name in index_fields:
        if schema.fields[name].type.startswith("float") and (nans := np.isnan(values[name])).any():
            raise RowError(int(nans.argmax()), f"{name!r} is NaN. Leave it out of index_fields")
    count = len(rows)
    blobs = _make_blob_records([values[name] for name in schema.blob_fields], count)
    raws = _make_raw_records(
        {name: column_values for name, column_values in values.items() if name not in schema.blob_fields},
        count,
    )
    for records in (raws, blobs):
        largest = max(records, key=len)
        if (size := len(largest)) > MAX_PAGE - LENGTH_BYTES:
            problem = f"it takes {size:,} bytes, but a MindRecord page holds 256 MiB. Shrink or encode it"
            raise RowError(records.index(largest), problem)
    indexed = [*zip(*(values[name] for name in index_fields), strict=True)] if index_fields else [()] * count
    return EncodedRows(raws, blobs, indexed)


def _require_spec(stored: StoredColumn, column: Column) -> Any:
    """Return the column's values, once checked: a user's step may have made some unlike the first."""
    values, spec = column.values, stored.spec
    kinds = map(_get_kind, values) if isinstance(values, list) else [None]
    first_rows = {kind: row for row, kind in reversed([*enumerate(kinds)])}
    for row in first_rows.values():
        actual = column.spec(row)
        if (
            len(actual.shape) != len(spec.shape)
            or unify_specs(spec, Spec(actual.dtype, actual.shape, spec.layout)) != spec
        ):
            problem = f"{stored.name!r} is {actual}, but the column is {spec}."
            raise RowError(row, f"{problem} Make the step or source give one dtype and number of axes")
    return values


def _get_kind(value: Any) -> object:
    return type(value) if isinstance(value, str | bytes) else (value.dtype, value.shape)


def _encode_scalars(rows: Any, field: Field) -> list[Any]:
    values: list[Any] = rows if field.type == "string" else np.asarray(rows).astype(field.type).tolist()
    return values


def _encode_blobs(rows: Any, spec: Spec, field: Field) -> list[bytes]:
    if is_text(spec):
        if not spec.shape:
            return list(rows)
        return [_pack_message(index, row.ravel().tolist()) for index, row in enumerate(rows)]
    if field.type.startswith("int"):
        return [_pack_integers(row) for row in rows]
    return [np.asarray(row, spec.dtype if field.type == "bytes" else field.type).tobytes() for row in rows]


def _pack_integers(integers: Array) -> bytes:
    """Pack integers in MindSpore's code. All get the narrowest width that holds them all, so that NumPy can do it."""
    integers = integers.view(np.int64) if integers.dtype == np.uint64 else integers
    magnitude = max(int(integers.max(initial=0)), ~int(integers.min(initial=0)))
    code = (magnitude >= 2**7) + (magnitude >= 2**15) + (magnitude >= 2**31)
    codes = bytes([code * 0b01010101]) * -(-integers.size // 4)
    return integers.size.to_bytes(4, "big") + codes + integers.astype(f"<i{2**code}").tobytes()


def _make_blob_records(fields: list[list[bytes]], count: int) -> list[bytes]:
    if len(fields) < 2:
        return fields[0] if fields else [_NO_BLOBS] * count
    rows = zip(*fields, strict=True)
    return [b"".join(part for blob in row for part in (len(blob).to_bytes(8, "big"), blob)) for row in rows]


def _make_raw_records(fields: dict[str, list[Any]], count: int) -> list[bytes]:
    if not fields:
        return [_NO_SCALARS] * count
    rows = map(dict, map(zip, repeat(fields), zip(*fields.values(), strict=True)))
    return [_pack_message(index, row) for index, row in enumerate(rows)]


def _pack_message(row: int, value: object) -> bytes:
    try:
        return msgspec.msgpack.encode(value, enc_hook=str)  # the hook is for `np.str_`
    except UnicodeEncodeError as error:
        raise RowError(
            row, f"MindRecord's text is UTF-8, which {error.object!r:.200} is not. Rename it"
        ) from None


class LayoutTooSmall(Exception):
    """The page or header size, chosen before the first row, proved too small. It holds the largest record's size."""


def fit_layout(layout: ShardLayout, mean_row: int, largest_record: int) -> ShardLayout:
    """Return the layout with pages and a header to suit such rows. MindSpore's own make the least file 48 MiB long."""
    rows = -(-layout.rows // len(layout.shard_names))
    wanted = min(max(rows * mean_row // _PAGES_IN_A_SMALL_SHARD, 8 * largest_record), _USUAL_PAGE_BYTES)
    page_size = min(max(_ceil_power_of_two(max(wanted, largest_record + LENGTH_BYTES)), MIN_PAGE), MAX_PAGE)
    pages = min(2 * rows, 32 * (rows * mean_row // page_size + 8))
    header_size = _ceil_power_of_two(len(layout.encode_header(0, [])) + _HEADER_BYTES_PER_PAGE * (pages + 1))
    return replace(layout, header_size=min(max(header_size, MIN_HEADER), MAX_HEADER), page_size=page_size)


def _ceil_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def write_shard(folder: Path, layout: ShardLayout, shard_id: int, chunks: Iterable[EncodedRows]) -> None:
    """Write one shard's data file and its index."""
    path = folder / layout.shard_names[shard_id]
    with path.open("wb") as file, _create_index(path, layout.schema, layout.index_fields) as index:
        writer = _PageWriter(file, layout, shard_id)
        for chunk in chunks:
            index.add(writer.add(chunk))
        file.seek(0)
        file.write(layout.encode_header(shard_id, [page.describe(shard_id) for page in writer.pages]))
        file.flush()
        os.fsync(file.fileno())


@dataclass(slots=True)
class _Page:
    kind: str
    slot: int
    number: int
    """Its number among the pages of its kind. A blob page's is its row group's."""
    first_row: int = 0
    rows: int = 0
    groups: list[dict[str, int]] = field(default_factory=list)
    used: int = 0
    unwritten: list[bytes] = field(default_factory=list)

    def add(self, record: bytes) -> int:
        """Add a record, and return its offset in the page."""
        start = self.used
        self.unwritten += len(record).to_bytes(LENGTH_BYTES, "little"), record
        self.used += LENGTH_BYTES + len(record)
        return start

    def describe(self, shard_id: int) -> dict[str, Any]:
        return {
            "page_type": self.kind,
            "page_id": self.slot,
            "page_type_id": self.number,
            "shard_id": shard_id,
            "page_size": self.used,
            "start_row_id": self.first_row,
            "end_row_id": self.first_row + self.rows,
            "row_group_ids": self.groups or [{"id": 0, "offset": 0}],
        }


class _PageWriter:
    """Writes rows into pages. A row group ends when its blob page or its raw page is full, so no record has to move."""

    def __init__(self, file: BinaryIO, layout: ShardLayout, shard_id: int) -> None:
        self.pages: list[_Page] = []
        self._file, self._layout = file, layout
        self._max_pages = (
            layout.header_size - len(layout.encode_header(shard_id, []))
        ) // _HEADER_BYTES_PER_PAGE
        self._counts: Counter[str] = Counter()
        self._rows = 0
        self._blobs = self._raws = _Page("none yet", 0, 0, used=layout.page_size)

    def add(self, chunk: EncodedRows) -> list[tuple[Any, ...]]:
        """Write the rows, and return their entries for the index."""
        capacity = self._layout.page_size - LENGTH_BYTES
        entries = []
        blobs, raws, pages_before = self._blobs, self._raws, len(self.pages)
        for row, (raw, blob, indexed) in enumerate(zip(*chunk, strict=True), self._rows):
            raws_full = raws.used + len(raw) > capacity
            if raws_full or blobs.used + len(blob) > capacity:
                if max(len(raw), len(blob)) > capacity or len(self.pages) + 1 + raws_full > self._max_pages:
                    raise LayoutTooSmall(max(len(raw), len(blob)))
                blobs = self._add_page("BLOB_DATA", row)
                raws = self._add_page("RAW_DATA", 0) if raws_full else raws
                raws.groups.append({"id": blobs.number, "offset": raws.used})
            blobs.rows += 1
            raw_location = row, raws.slot, raws.add(raw), raws.used
            entries.append((*raw_location, blobs.number, blobs.slot, blobs.add(blob), blobs.used, *indexed))
        for page in (self._blobs, self._raws, *self.pages[pages_before:]):
            self._flush(page)
        self._blobs, self._raws, self._rows = blobs, raws, self._rows + len(entries)
        return entries

    def _add_page(self, kind: str, first_row: int) -> _Page:
        self.pages.append(_Page(kind, len(self.pages), self._counts[kind], first_row))
        self._counts[kind] += 1
        return self.pages[-1]

    def _flush(self, page: _Page) -> None:
        if content := b"".join(page.unwritten):
            start = self._layout.header_size + page.slot * self._layout.page_size
            self._file.seek(start + page.used - len(content))
            self._file.write(content)
            page.unwritten.clear()


def get_index_path(shard: Path) -> Path:
    return shard.with_name(f"{shard.name}.db")


def choose_index_fields(schema: Schema, columns: Sequence[str] | None) -> list[str]:
    """Return the fields of these columns, or by default every integer and text that MindSpore can index."""
    field_of = {column.name: column.field for column in schema.columns}
    chosen: dict[str, str] = {}
    for name in field_of if columns is None else columns:
        if name not in field_of:
            raise ValueError(f"index_fields: there is no column {name!r}. {suggest_name(name, field_of)}")
        field = field_of[name]
        if problem := _explain_unindexable(schema, field, chosen):
            if columns is not None:
                raise ValueError(f"index_fields: {name!r} cannot be indexed, since {problem}. Leave it out")
        elif columns is not None or "float" not in schema.fields[field].type:
            chosen[field.lower()] = field
    return list(chosen.values())


def _explain_unindexable(schema: Schema, field: str, chosen: dict[str, str]) -> str | None:
    """Return why a field cannot be indexed beside those that are chosen, or None if it can."""
    if schema.fields[field].is_blob:
        return "it is not a single number or text"
    if field[0].isdigit():
        return "its name starts with a digit"
    if field.lower() in {"inc", *chosen}:
        return f"the index ignores case, and has {format_list([chosen.get(field.lower(), 'INC')])} already"
    return f"an index has at most {_MAX_FIELDS} fields" if len(chosen) == _MAX_FIELDS else None


class _IndexWriter:
    def __init__(
        self, connection: sqlite3.Connection, name: str, schema: Schema, fields: Sequence[str]
    ) -> None:
        columns, key = [f"{column} INT NOT NULL" for column in _LOCATION_COLUMNS], ["ROW_ID"]
        for number, field_name in enumerate(fields):  # a field's name is only letters, digits and underscores
            columns += [f"INC_{number} INT", f"{field_name}_0 {_SQL_TYPES[schema.fields[field_name].type]}"]
            key.append(f"INC_{number}")
        connection.execute("CREATE TABLE SHARD_NAME(NAME TEXT NOT NULL)")
        connection.execute(f"CREATE TABLE INDEXES({', '.join(columns)}, PRIMARY KEY({', '.join(key)}))")
        connection.execute("INSERT INTO SHARD_NAME VALUES (?)", [name])
        self._connection = connection
        placeholders = ["?"] * len(_LOCATION_COLUMNS) + ["0, ?"] * len(fields)
        self._insert = f"INSERT INTO INDEXES VALUES ({', '.join(placeholders)})"

    def add(self, rows: Iterable[Sequence[Any]]) -> None:
        """Insert rows, each with the numbers of `_LOCATION_COLUMNS` and then its values of the index fields."""
        self._connection.executemany(self._insert, rows)


@contextmanager
def _create_index(shard: Path, schema: Schema, fields: Sequence[str]) -> Iterator[_IndexWriter]:
    path = get_index_path(shard)
    path.unlink(missing_ok=True)
    try:
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("PRAGMA journal_mode = OFF")  # an unfinished file is never used
            yield _IndexWriter(connection, shard.name, schema, fields)
    except sqlite3.OperationalError as error:
        raise OSError(f"Cannot write {path.name}: {error}") from error
