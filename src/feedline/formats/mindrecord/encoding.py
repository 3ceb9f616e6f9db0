"""Columns to records: for each row, a MessagePack map of its scalars and a blob of everything else."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import msgpack
import numpy as np

from feedline.batch.column import Column
from feedline.core.errors import RowError
from feedline.core.spec import Array, Spec, either, is_text
from feedline.formats.mindrecord.header import MOST_PAGE, PREFIX
from feedline.formats.mindrecord.schema import Field, Schema, Stored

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
            values[stored.shape_field] = [_packed(np.array(row.shape, np.int64)) for row in rows]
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
            [_message(place, row.ravel().tolist()) for place, row in enumerate(rows)] if spec.shape else rows
        )
    if field.type.startswith("int"):
        return [_packed(row) for row in rows]
    return [np.asarray(row, spec.dtype if field.type == "bytes" else field.type).tobytes() for row in rows]


def _packed(integers: Array) -> bytes:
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
    return [_message(place, row, packer) for place, row in enumerate(rows)]


def _message(row: int, value: object, packer: Any = None) -> bytes:
    try:
        packed: bytes = (packer or msgpack.Packer()).pack(value)
    except UnicodeEncodeError as error:
        raise RowError(
            row, f"MindRecord's text is UTF-8, which {error.object!r:.200} is not. Rename it"
        ) from None
    return packed
