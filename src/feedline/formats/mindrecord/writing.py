"""Columns to records, and records into the pages of one shard as they arrive."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgpack
import numpy as np

from feedline.batch.column import Column
from feedline.core.errors import RowError
from feedline.core.spec import Array, Spec, either, is_text
from feedline.formats.mindrecord.header import (
    LEAST_HEADER,
    LEAST_PAGE,
    MOST_HEADER,
    MOST_PAGE,
    PREFIX,
    Blueprint,
)
from feedline.formats.mindrecord.index import new_index
from feedline.formats.mindrecord.schema import Field, Schema, Stored

_USUAL_PAGE = 2**25
_PAGES_IN_A_SMALL_SHARD = 16
_HEADER_BYTES_A_PAGE = 256
# What stands in for the part of a row that the schema has no field for.
_NO_SCALARS, _NO_BLOBS = msgpack.packb({"id": 0}), bytes(4)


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
        if (size := len(largest := max(records, key=len))) > MOST_PAGE - PREFIX:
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
    packer = msgpack.Packer()
    return [_pack_message(place, row, packer) for place, row in enumerate(rows)]


def _pack_message(row: int, value: object, packer: Any = None) -> bytes:
    try:
        packed: bytes = (packer or msgpack.Packer()).pack(value)
    except UnicodeEncodeError as error:
        raise RowError(
            row, f"MindRecord's text is UTF-8, which {error.object!r:.200} is not. Rename it"
        ) from None
    return packed


class Outgrown(Exception):
    """The sizes, which had to be chosen before the first row, proved too small. It holds the largest record's."""


def sized(blueprint: Blueprint, mean_row: int, largest_record: int) -> Blueprint:
    """With pages and a header to suit such rows. MindSpore's own sizes make the least file 48 MiB long."""
    rows = -(-blueprint.rows // len(blueprint.shard_names))
    wanted = min(max(rows * mean_row // _PAGES_IN_A_SMALL_SHARD, 8 * largest_record), _USUAL_PAGE)
    page_size = min(max(_power_of_two(max(wanted, largest_record + PREFIX)), LEAST_PAGE), MOST_PAGE)
    pages = min(2 * rows, 32 * (rows * mean_row // page_size + 8))
    header_size = _power_of_two(len(blueprint.header(0, [])) + _HEADER_BYTES_A_PAGE * (pages + 1))
    return replace(
        blueprint, header_size=min(max(header_size, LEAST_HEADER), MOST_HEADER), page_size=page_size
    )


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
