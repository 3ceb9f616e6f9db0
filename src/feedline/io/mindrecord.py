"""Reading and writing the records of MindRecord shards, and the SQLite index beside each."""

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
from feedline.core.spec import Array, Shape, Spec, either, is_text
from feedline.io.mindrecord_header import (
    MAX_HEADER,
    MAX_PAGE,
    MIN_HEADER,
    MIN_PAGE,
    PREFIX,
    Blueprint,
    Field,
    Header,
    Schema,
    Stored,
)

PLACE = (
    *("ROW_ID", "PAGE_ID_RAW", "PAGE_OFFSET_RAW", "PAGE_OFFSET_RAW_END"),
    *("ROW_GROUP_ID", "PAGE_ID_BLOB", "PAGE_OFFSET_BLOB", "PAGE_OFFSET_BLOB_END"),
)
_SQL_TYPES = {"int32": "INTEGER", "int64": "INTEGER", "float32": "REAL", "float64": "REAL", "string": "TEXT"}
_MAX_FIELDS = 100
_MIN_BLOB_WORTH_A_QUERY = 2**14

_REMEDY = "Copy or write the file again."
_RANGES = {"int32": range(-(2**31), 2**31), "int64": range(-(2**63), 2**63)}

_MSGPACK_ERRORS = msgspec.DecodeError, ValueError, RecursionError
_LONG_LIST = b"\xdd"  # MessagePack's tag for a list with a 32-bit length

_USUAL_PAGE = 2**25
_PAGES_IN_A_SMALL_SHARD = 16
_HEADER_BYTES_A_PAGE = 256
# What stands in for the part of a row that the schema has no field for.
_NO_SCALARS, _NO_BLOBS = msgspec.msgpack.encode({"id": 0}), bytes(4)


def index_path(shard: Path) -> Path:
    return shard.with_name(f"{shard.name}.db")


def fields_to_index(schema: Schema, columns: Sequence[str] | None) -> list[str]:
    """The fields of these columns. By default, every integer and text that MindSpore can index."""
    field_of = {column.name: column.field for column in schema.columns}
    chosen: dict[str, str] = {}
    for name in field_of if columns is None else columns:
        if name not in field_of:
            raise ValueError(f"index_fields: there is no column {name!r}. {suggest_name(name, field_of)}")
        field = field_of[name]
        if problem := _obstacle(schema, field, chosen):
            if columns is not None:
                raise ValueError(f"index_fields: {name!r} cannot be indexed, since {problem}. Leave it out")
        elif columns is not None or "float" not in schema.fields[field].type:
            chosen[field.lower()] = field
    return list(chosen.values())


def _obstacle(schema: Schema, field: str, chosen: dict[str, str]) -> str | None:
    if schema.fields[field].is_blob:
        return "it is not a single number or text"
    if field[0].isdigit():
        return "its name starts with a digit"
    if field.lower() in {"inc", *chosen}:
        return f"the index ignores case, and has {format_list([chosen.get(field.lower(), 'INC')])} already"
    return f"an index has at most {_MAX_FIELDS} fields" if len(chosen) == _MAX_FIELDS else None


class Index:
    def __init__(
        self, connection: sqlite3.Connection, name: str, schema: Schema, fields: Sequence[str]
    ) -> None:
        columns, key = [f"{column} INT NOT NULL" for column in PLACE], ["ROW_ID"]
        for number, heading in enumerate(fields):  # a field's name is only letters, digits and underscores
            columns += [f"INC_{number} INT", f"{heading}_0 {_SQL_TYPES[schema.fields[heading].type]}"]
            key.append(f"INC_{number}")
        connection.execute("CREATE TABLE SHARD_NAME(NAME TEXT NOT NULL)")
        connection.execute(f"CREATE TABLE INDEXES({', '.join(columns)}, PRIMARY KEY({', '.join(key)}))")
        connection.execute("INSERT INTO SHARD_NAME VALUES (?)", [name])
        self._connection = connection
        self._insert = (
            f"INSERT INTO INDEXES VALUES ({', '.join(['?'] * len(PLACE) + ['0, ?'] * len(fields))})"
        )

    def add(self, rows: Iterable[Sequence[Any]]) -> None:
        """Each row has the numbers of `PLACE`, then its values of the index fields."""
        self._connection.executemany(self._insert, rows)


@contextmanager
def new_index(shard: Path, schema: Schema, fields: Sequence[str]) -> Iterator[Index]:
    path = index_path(shard)
    path.unlink(missing_ok=True)
    try:
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("PRAGMA journal_mode = OFF")  # an unfinished file is never used
            yield Index(connection, shard.name, schema, fields)
    except sqlite3.OperationalError as error:
        raise OSError(f"Cannot write {path.name}: {error}") from error


def guess_blob_offsets(shard: Path, header: Header, offsets: Array) -> None:
    """Fill `offsets` from the index, if there is a plausible one.

    Finding large records by their lengths would read the whole shard from disk before the first few batches.
    """
    counts, starts, stops = np.array([group[:3] for group in header.groups], np.int64).reshape(-1, 3).T
    if (stops - starts).sum() <= _MIN_BLOB_WORTH_A_QUERY * len(offsets):
        return
    try:
        uri = f"{index_path(shard).as_uri()}?mode=ro&immutable=1"
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            if connection.execute("SELECT 1 FROM sqlite_master WHERE type = 'view'").fetchone():
                return  # which could run for ever
            rows = connection.execute("SELECT PAGE_OFFSET_BLOB FROM INDEXES ORDER BY ROW_ID")
            found = np.fromiter((offset for (offset,) in rows), np.int64)
    except (sqlite3.Error, TypeError, ValueError, OverflowError):
        return
    firsts = np.cumsum(counts) - counts
    if len(found) == len(offsets) and not found[firsts].any():
        found += np.repeat(starts, counts)
        if (np.diff(found) >= PREFIX).all():
            offsets[:] = found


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

    def _records(self, indices: Array, ranges: Array, offsets: Array, maps: Maps) -> ByteRanges:
        addresses, lengths = np.empty((2, len(indices)), np.int64)
        row = kernels.mindrecord.find_records(
            addresses, lengths, indices, self._firsts, ranges, maps.bases, offsets
        )
        if row >= 0:
            raise RowError(row, f"the page that holds it is damaged. {_REMEDY}")
        return ByteRanges(addresses, lengths, maps)

    def _scalars(self, column: Stored, records: ByteRanges) -> Array | list[str]:
        field, stored = column.field, self._schema.fields[column.field].type
        decode, content = _make_scalar_decoder(field, stored).decode, _end_to_end(records).tobytes()
        values: list[Any] = []
        try:
            for start, stop in pairwise(accumulate(records.lengths.tolist(), initial=0)):
                values.append(decode(content[start:stop]).value)
        except _MSGPACK_ERRORS as error:
            problem = "not UTF-8" if "UTF-8" in str(error).upper() else "missing or damaged"
            raise RowError(len(values), f"its field {field!r} is {problem}. {_REMEDY}") from None
        if fitting := _RANGES.get(stored):  # MindSpore's writer does not check
            for row, value in enumerate(values):
                if value not in fitting:
                    remedy = "Store it as int64." if stored == "int32" else _REMEDY
                    raise RowError(row, f"{field!r} is {value}, too large for {stored}. {remedy}")
        if stored == "string":
            return values
        return _cast(np.array(values, np.int64 if fitting else np.float64), column.spec.dtype)

    def _blob(self, field: str, records: ByteRanges) -> ByteRanges:
        names = self._schema.blob_fields
        if len(names) == 1:
            return records
        addresses, lengths = records.addresses.copy(), records.lengths.copy()
        _check(
            kernels.mindrecord.narrow_to_blob(addresses, lengths, names.index(field), len(names)),
            field,
        )
        return ByteRanges(addresses, lengths, records.owner)

    def _elements(
        self, field: str, spans: ByteRanges, dtype: np.dtype[Any] | None = None
    ) -> tuple[Array, list[int]]:
        """The numbers of all rows end to end, and how many each has. A `bytes` field holds `dtype`."""
        stored = self._schema.fields[field].type
        dtype = np.dtype(dtype if stored == "bytes" else stored)
        if self._packed and stored.startswith("int"):
            counts = np.empty(len(spans), np.int64)
            _check(kernels.mindrecord.count_packed(counts, spans.addresses, spans.lengths), field)
            out = aligned_empty((sum(counts.tolist()),), dtype)
            _check(kernels.mindrecord.unpack(out, spans.addresses, spans.lengths, counts), field)
            return out, counts.tolist()
        sizes, width = spans.lengths.tolist(), dtype.itemsize
        _check(next((row for row, size in enumerate(sizes) if size % width), -1), field)
        return _end_to_end(spans).view(dtype), [size // width for size in sizes]

    def _arrays(
        self, column: Stored, spans: ByteRanges, shapes: list[tuple[int, ...]] | None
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


def _end_to_end(spans: ByteRanges) -> Array:
    out = aligned_empty((sum(spans.lengths.tolist()),), np.uint8)
    kernels.mindrecord.join(out, spans.addresses, spans.lengths)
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


@functools.lru_cache(maxsize=1024)
def _make_scalar_decoder(field: str, stored_type: str) -> msgspec.msgpack.Decoder[Any]:
    """Return a decoder of one field of a raw record, as `.value`. Bad text in the other fields is skipped."""
    kind: Any = str if stored_type == "string" else int if stored_type in _RANGES else int | float
    return msgspec.msgpack.Decoder(msgspec.defstruct("Record", [("value", kind)], rename={"value": field}))


def _texts(row: int, content: bytes, column: Stored) -> Array:
    """Decode an array of text or bytes, which is stored as a flat MessagePack list."""
    kind: Any = str if column.spec.dtype.kind == "U" else bytes
    if content.startswith(_LONG_LIST) and int.from_bytes(content[1:5]) > len(content):
        _check(row, column.field)  # msgspec would allocate whatever length it claims
    try:
        items = msgspec.msgpack.decode(content, type=list[kind])
    except _MSGPACK_ERRORS:
        _check(row, column.field)
    return np.array(items, kind)


class Encoded(NamedTuple):
    raws: list[bytes]
    blobs: list[bytes]
    indexed: list[tuple[Any, ...]]
    """Each row's values of the index fields."""


def encode(columns: Mapping[str, Column], schema: Schema, index_fields: Sequence[str]) -> Encoded:
    """The columns are loaded. A row that cannot be stored is a `RowError`."""
    values: dict[str, list[Any]] = {}
    for stored in schema.columns:
        rows, field = _checked(stored, columns[stored.name]), schema.fields[stored.field]
        values[stored.field] = _blobs(rows, stored.spec, field) if field.is_blob else _scalars(rows, field)
        if stored.shape_field:
            values[stored.shape_field] = [_narrowed(np.array(row.shape, np.int64)) for row in rows]
    for name in index_fields:
        if schema.fields[name].type.startswith("float") and (nans := np.isnan(values[name])).any():
            raise RowError(int(nans.argmax()), f"{name!r} is NaN. Leave it out of index_fields")
    count = len(rows)
    blobs = _joined([values[name] for name in schema.blob_fields], count)
    raws = _maps({name: each for name, each in values.items() if name not in schema.blob_fields}, count)
    for records in (raws, blobs):
        if (size := len(largest := max(records, key=len))) > MAX_PAGE - PREFIX:
            problem = f"it takes {size:,} bytes, but a MindRecord page holds 256 MiB. Shrink or encode it"
            raise RowError(records.index(largest), problem)
    indexed = [*zip(*(values[name] for name in index_fields), strict=True)] if index_fields else [()] * count
    return Encoded(raws, blobs, indexed)


def _checked(stored: Stored, column: Column) -> Any:
    """The rows, which users' steps may have made of another kind than the first."""
    values, spec = column.values, stored.spec
    kinds = map(_kind, values) if isinstance(values, list) else [None]
    for row in {kind: row for row, kind in reversed([*enumerate(kinds)])}.values():
        found = column.spec(row)
        if (
            len(found.shape) != len(spec.shape)
            or either(spec, Spec(found.dtype, found.shape, spec.layout)) != spec
        ):
            problem = f"{stored.name!r} is {found}, but the column is {spec}."
            raise RowError(row, f"{problem} Make the step or source give one dtype and number of axes")
    return values


def _kind(value: Any) -> object:
    return type(value) if isinstance(value, str | bytes) else (value.dtype, value.shape)


def _scalars(rows: Any, field: Field) -> list[Any]:
    values: list[Any] = rows if field.type == "string" else np.asarray(rows).astype(field.type).tolist()
    return values


def _blobs(rows: Any, spec: Spec, field: Field) -> list[bytes]:
    if is_text(spec):
        return (
            [_pack_message(place, row.ravel().tolist()) for place, row in enumerate(rows)]
            if spec.shape
            else rows
        )
    if field.type.startswith("int"):
        return [_narrowed(row) for row in rows]
    return [np.asarray(row, spec.dtype if field.type == "bytes" else field.type).tobytes() for row in rows]


def _narrowed(integers: Array) -> bytes:
    """Every element gets the narrowest width that holds them all, so NumPy can do the packing."""
    integers = integers.view(np.int64) if integers.dtype == np.uint64 else integers
    magnitude = max(int(integers.max(initial=0)), ~int(integers.min(initial=0)))
    code = (magnitude >= 2**7) + (magnitude >= 2**15) + (magnitude >= 2**31)
    codes = bytes([code * 0b01010101]) * -(-integers.size // 4)
    return integers.size.to_bytes(4, "big") + codes + integers.astype(f"<i{2**code}").tobytes()


def _joined(fields: list[list[bytes]], count: int) -> list[bytes]:
    if len(fields) < 2:
        return fields[0] if fields else [_NO_BLOBS] * count
    rows = zip(*fields, strict=True)
    return [b"".join(part for blob in row for part in (len(blob).to_bytes(8, "big"), blob)) for row in rows]


def _maps(fields: dict[str, list[Any]], count: int) -> list[bytes]:
    if not fields:
        return [_NO_SCALARS] * count
    rows = map(dict, map(zip, repeat(fields), zip(*fields.values(), strict=True)))
    return [_pack_message(place, row) for place, row in enumerate(rows)]


def _pack_message(row: int, value: object) -> bytes:
    try:
        return msgspec.msgpack.encode(value, enc_hook=str)  # the hook is for `np.str_`
    except UnicodeEncodeError as error:
        raise RowError(
            row, f"MindRecord's text is UTF-8, which {error.object!r:.200} is not. Rename it"
        ) from None


class Outgrown(Exception):
    """The sizes, which had to be chosen before the first row, proved too small. It holds the largest record's."""


def sized(blueprint: Blueprint, mean_row: int, largest_record: int) -> Blueprint:
    """With pages and a header to suit such rows. MindSpore's own sizes make the least file 48 MiB long."""
    rows = -(-blueprint.rows // len(blueprint.shard_names))
    wanted = min(max(rows * mean_row // _PAGES_IN_A_SMALL_SHARD, 8 * largest_record), _USUAL_PAGE)
    page_size = min(max(_power_of_two(max(wanted, largest_record + PREFIX)), MIN_PAGE), MAX_PAGE)
    pages = min(2 * rows, 32 * (rows * mean_row // page_size + 8))
    header_size = _power_of_two(len(blueprint.header(0, [])) + _HEADER_BYTES_A_PAGE * (pages + 1))
    return replace(blueprint, header_size=min(max(header_size, MIN_HEADER), MAX_HEADER), page_size=page_size)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def write_shard(folder: Path, blueprint: Blueprint, shard_id: int, chunks: Iterable[Encoded]) -> None:
    """The data file and its index."""
    path = folder / blueprint.shard_names[shard_id]
    with path.open("wb") as file, new_index(path, blueprint.schema, blueprint.index_fields) as index:
        pages = _Pages(file, blueprint, shard_id)
        for chunk in chunks:
            index.add(pages.add(chunk))
        file.seek(0)
        file.write(blueprint.header(shard_id, [page.entry(shard_id) for page in pages.all]))
        file.flush()
        os.fsync(file.fileno())


@dataclass(slots=True)
class _Page:
    kind: str
    slot: int
    number: int
    """Among the pages of its kind. A blob page's is its row group's."""
    first_row: int = 0
    rows: int = 0
    groups: list[dict[str, int]] = field(default_factory=list)
    used: int = 0
    unwritten: list[bytes] = field(default_factory=list)

    def add(self, record: bytes) -> int:
        """Returns where it starts."""
        start = self.used
        self.unwritten += len(record).to_bytes(PREFIX, "little"), record
        self.used += PREFIX + len(record)
        return start

    def entry(self, shard_id: int) -> dict[str, Any]:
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


class _Pages:
    """A row group ends when either its blob page or its raw page is full, so no record ever has to move."""

    def __init__(self, file: BinaryIO, blueprint: Blueprint, shard_id: int) -> None:
        self.all: list[_Page] = []
        self._file, self._blueprint = file, blueprint
        self._most = (blueprint.header_size - len(blueprint.header(shard_id, []))) // _HEADER_BYTES_A_PAGE
        self._counts: Counter[str] = Counter()
        self._rows = 0
        self._blobs = self._raws = _Page("none yet", 0, 0, used=blueprint.page_size)

    def add(self, chunk: Encoded) -> list[tuple[Any, ...]]:
        """Write the rows, and return their entries for the index."""
        room, entries = self._blueprint.page_size - PREFIX, []
        blobs, raws, pages_before = self._blobs, self._raws, len(self.all)
        for row, (raw, blob, indexed) in enumerate(zip(*chunk, strict=True), self._rows):
            raws_full = raws.used + len(raw) > room
            if raws_full or blobs.used + len(blob) > room:
                if max(len(raw), len(blob)) > room or len(self.all) + 1 + raws_full > self._most:
                    raise Outgrown(max(len(raw), len(blob)))
                blobs = self._new("BLOB_DATA", row)
                raws = self._new("RAW_DATA", 0) if raws_full else raws
                raws.groups.append({"id": blobs.number, "offset": raws.used})
            blobs.rows += 1
            raw_place = row, raws.slot, raws.add(raw), raws.used
            entries.append((*raw_place, blobs.number, blobs.slot, blobs.add(blob), blobs.used, *indexed))
        for page in (self._blobs, self._raws, *self.all[pages_before:]):
            self._flush(page)
        self._blobs, self._raws, self._rows = blobs, raws, self._rows + len(entries)
        return entries

    def _new(self, kind: str, first_row: int) -> _Page:
        self.all.append(_Page(kind, len(self.all), self._counts[kind], first_row))
        self._counts[kind] += 1
        return self.all[-1]

    def _flush(self, page: _Page) -> None:
        if content := b"".join(page.unwritten):
            start = self._blueprint.header_size + page.slot * self._blueprint.page_size
            self._file.seek(start + page.used - len(content))
            self._file.write(content)
            page.unwritten.clear()
