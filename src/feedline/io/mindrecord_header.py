"""The header of a MindRecord shard: its schema, its sibling shards and where its rows lie."""

import functools
import importlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from feedline.core.errors import DataError
from feedline.core.spec import Layout, Spec, guess_layout, is_text
from feedline.io.sniff import refuse_failed_download

Count = Annotated[int, Meta(ge=0, lt=2**48)]
Length = Annotated[int, Meta(ge=-1, lt=2**48)]  # of an axis, which is -1 if it varies
Name = Annotated[str, Meta(pattern=r"^[0-9A-Za-z_]+\Z")]
Type = Literal["int32", "int64", "float32", "float64", "string", "bytes"]

_NUMBERS: tuple[Type, ...] = ("int32", "int64", "float32", "float64")
_MAX_AXES = 32

LENGTH_BYTES = 8
"""Bytes of the length that comes before the header and before each record."""
MIN_HEADER, MAX_HEADER = 2**14, 2**27
MIN_PAGE, MAX_PAGE = 2**15, 2**28

_ENCRYPTED = b"ENCRYPT"
_KEYS = re.compile(rb'"(compression_size|header_size|index_fields|page|page_size|schema|shard_\w+|feedline)"')
_REMEDY = "Copy or write it again"


class Field(Struct, frozen=True, omit_defaults=True):
    """A field of MindRecord's schema."""

    type: Type
    shape: Annotated[tuple[Length, ...], Meta(max_length=_MAX_AXES)] | None = None

    @property
    def is_blob(self) -> bool:
        """Whether it lies in a row's blob record, rather than among the scalars of its raw record."""
        return self.type == "bytes" or self.shape is not None

    def __str__(self) -> str:
        return self.type if self.shape is None else f"{self.type} {list(self.shape)}"


class StoredColumn(Struct, frozen=True, dict=True):
    """A dataset's column, and the field that holds it."""

    name: str
    dtype: Annotated[str, Meta(pattern=r"^[a-z]{1,12}[0-9]{0,4}\Z")]
    shape: Annotated[tuple[Count | None, ...], Meta(max_length=_MAX_AXES)]
    layout: Layout | None
    field: Name
    shape_field: Name | None = None
    """The field that holds each row's shape, where the number of elements does not give it."""

    @cached_property
    def spec(self) -> Spec:
        if self.dtype == "bfloat16":
            importlib.import_module("ml_dtypes")  # which teaches NumPy the name
        return Spec(self.dtype, self.shape, self.layout)


@dataclass(frozen=True)
class Schema:
    """The fields of a shard, and the columns that they make."""

    fields: Mapping[str, Field]
    columns: tuple[StoredColumn, ...]

    @classmethod
    def from_columns(cls, specs: Mapping[str, Spec]) -> "Schema":
        """Choose the fields in which to write these columns."""
        taken, columns = set(specs), []
        fields: dict[str, Any] = {}
        for name, spec in specs.items():
            legal = re.sub("[^0-9A-Za-z_]", "_", name) or "_"
            field = name if legal == name else _claim_name(legal, taken)
            shape_field = None if _can_infer_shape(spec) else _claim_name(f"{field}_shape", taken)
            columns.append(_describe_column(name, spec, field, shape_field))
            fields |= _make_fields(columns[-1])
        return cls(fields, tuple(columns))

    @classmethod
    def from_fields(cls, fields: Mapping[str, Field], columns: tuple[StoredColumn, ...] | None) -> "Schema":
        """Make the schema of a file that is being read. Only feedline's own files describe their `columns`."""
        if columns is None:
            return cls(
                fields,
                tuple(
                    _describe_column(name, _infer_spec(name, fields[name]), name) for name in sorted(fields)
                ),
            )
        try:
            expected = {name: field for column in columns for name, field in _make_fields(column).items()}
        except (TypeError, ValueError) as error:
            raise DataError(f"its header is damaged: {error}") from error
        has_shapes = all(column.shape_field or _can_infer_shape(column.spec) for column in columns)
        if expected != fields or not has_shapes or len({column.name for column in columns}) < len(columns):
            raise DataError("its header is damaged: the columns do not match the fields")
        return cls(fields, columns)

    @cached_property
    def blob_fields(self) -> list[str]:
        return sorted(name for name, field in self.fields.items() if field.is_blob)

    def __str__(self) -> str:
        return ", ".join(f"{column.name}: {column.spec}" for column in self.columns)


class StoredTarget(Struct, frozen=True):
    """A column that is attached to `image` as a target."""

    name: str
    kind: str
    arguments: dict[str, Any]
    scale: Annotated[int, Meta(ge=1, le=2**16)]
    encoded: Literal["uint8", "uint16"] | None
    """The dtype of a mask that is stored as an image file."""

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "StoredTarget":
        """Make a note, with the checks that reading it back will make."""
        return msgspec.convert(fields, cls)


class RowGroup(NamedTuple):
    """Consecutive rows, and the ranges of the file that hold their records."""

    rows: int
    blob_start: int
    blob_stop: int
    raw_start: int
    raw_stop: int


@dataclass(frozen=True)
class Header:
    """A shard's header, parsed and checked."""

    schema: Schema
    description: str
    classes: tuple[str, ...] | None
    packs_integers: bool
    shard_names: tuple[str, ...]
    shard_id: int
    total_rows: int | None
    """The rows of all the shards, if that is recorded."""
    groups: tuple[RowGroup, ...]
    targets: tuple[StoredTarget, ...]
    category_ids: tuple[int, ...] | None

    @property
    def rows(self) -> int:
        return sum(group.rows for group in self.groups)


@dataclass(frozen=True)
class ShardLayout:
    """What the shards of a dataset that is being written have in common."""

    schema: Schema
    description: str
    classes: Sequence[str] | None
    index_fields: Sequence[str]
    shard_names: Sequence[str]
    rows: int
    targets: Sequence[StoredTarget] = ()
    category_ids: Sequence[int] | None = None
    header_size: int = MIN_HEADER
    page_size: int = MIN_PAGE

    def encode_header(self, shard_id: int, pages: Sequence[dict[str, Any]]) -> bytes:
        """Encode the header of one shard, with its length before it."""
        fields, columns = msgspec.to_builtins([dict(self.schema.fields), self.schema.columns])
        extras = {"version": 1, "columns": columns, "classes": self.classes, "rows": self.rows}
        if self.targets:
            extras |= {"version": 2, "targets": [*map(msgspec.structs.asdict, self.targets)]}
        if self.category_ids:
            extras["category_ids"] = self.category_ids
        content = {
            "version": "3.0",
            "header_size": self.header_size,
            "page_size": self.page_size,
            "schema": [{"blob_fields": self.schema.blob_fields, "desc": self.description, "schema": fields}],
            "index_fields": [{"index_field": name, "schema_id": 0} for name in self.index_fields] or None,
            "page": pages or None,
            "shard_addresses": self.shard_names,
            "shard_id": shard_id,
            "compression_size": 0,
            "statistics": None,
            "feedline": extras,
        }
        text = json.dumps(content, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        encoded = text.encode(errors="replace")  # a class may be named after a folder that is not UTF-8
        return len(encoded).to_bytes(LENGTH_BYTES, "little") + encoded


class _GroupStart(Struct, frozen=True):
    id: Count
    offset: Count


class _Page(Struct, frozen=True):
    page_type: Literal["BLOB_DATA", "RAW_DATA"]
    page_id: Count
    page_size: Count
    page_type_id: Count = 0
    start_row_id: Count = 0
    end_row_id: Count = 0
    row_group_ids: tuple[_GroupStart, ...] | None = None


class _Extras(Struct, frozen=True):
    """What MindRecord has no field for. It lies under the key "feedline", which MindSpore ignores."""

    version: Literal[1, 2]
    """2 only where there are targets, which a reader of version 1 would not attach."""
    columns: tuple[StoredColumn, ...]
    classes: tuple[str, ...] | None
    rows: Count
    targets: tuple[StoredTarget, ...] = ()
    category_ids: tuple[int, ...] | None = None


class _SchemaJson(Struct, frozen=True):
    fields: Annotated[dict[Name, Field], Meta(min_length=1)] = msgspec.field(name="schema")
    blob_fields: tuple[str, ...] | None = None
    desc: str = ""


class _HeaderJson(Struct, frozen=True):
    version: Literal["2.0", "3.0"]
    header_size: Count
    page_size: Count
    schemas: tuple[_SchemaJson] = msgspec.field(name="schema")
    page: tuple[_Page, ...] | None
    shard_addresses: tuple[Annotated[str, Meta(min_length=1)], ...]
    shard_id: Count
    feedline: _Extras | None = None


def read_header(read: Callable[[int, int], bytes], size: int) -> Header:
    """Parse the header of a file of `size` bytes, which `read(start, length)` gives."""
    head = read(0, MIN_HEADER)
    if not _starts_with_json(head):
        refuse_failed_download(head)
        if is_encrypted(read, size):
            raise DataError("it is encrypted. Read it with MindSpore and its key, and write a plain copy")
        if head.startswith(b"SQLite format 3"):
            raise DataError("it is an SQLite index. Pass the data file, whose name has no .db")
        raise DataError(f"it is damaged, or is not a MindRecord file: it starts {head[:12]!r}")
    stop = LENGTH_BYTES + int.from_bytes(head[:LENGTH_BYTES], "little")
    if stop > size:
        raise DataError(f"it is cut short, within its header. {_REMEDY}")
    document = _parse_json((head if stop <= len(head) else read(0, stop))[LENGTH_BYTES:stop])
    listed = document.schemas[0]
    extras = document.feedline
    schema = Schema.from_fields(listed.fields, extras.columns if extras else None)
    _require(sorted(listed.blob_fields or ()) == schema.blob_fields, "blob_fields do not match the schema")
    _require(document.shard_id < len(document.shard_addresses), "shard_id is not among shard_addresses")
    _require(stop <= document.header_size, "it is longer than header_size")
    classes, ids = (extras.classes, extras.category_ids) if extras else (None, None)
    _require(not ids or len(ids) == len(classes or ()), "category_ids do not match the classes")
    return Header(
        schema,
        listed.desc,
        classes,
        document.version != "2.0",
        _strip_folders(document.shard_addresses),
        document.shard_id,
        extras.rows if extras else None,
        _locate_groups(document, size),
        extras.targets if extras else (),
        ids,
    )


def is_mindrecord(head: bytes) -> bool:
    """Whether a file's first bytes are a MindRecord header's.

    The format has no magic number: only a length, then JSON, as safetensors has too. So the keys are looked at.
    """
    return _starts_with_json(head) and bool(_KEYS.search(head))


def is_encrypted(read: Callable[[int, int], bytes], size: int) -> bool:
    """Whether a file of `size` bytes, which `read(start, length)` gives, ends as MindSpore's encrypted ones do."""
    return read(max(size - len(_ENCRYPTED), 0), len(_ENCRYPTED)) == _ENCRYPTED


def name_shards(name: str, count: int) -> list[str]:
    """Return the file names of `count` shards, numbered as MindSpore does."""
    return [name] if count == 1 else [f"{name}{shard:0{len(str(count - 1))}}" for shard in range(count)]


def _starts_with_json(head: bytes) -> bool:
    length = int.from_bytes(head[:LENGTH_BYTES], "little")
    return 0 < length <= MAX_HEADER and head[LENGTH_BYTES:].lstrip().startswith(b"{")


def _parse_json(text: bytes) -> _HeaderJson:
    try:
        tree = json.loads(text.decode())  # msgspec's parser refuses the NaN that `json.dumps` can write
        _check_versions(tree)
        return msgspec.convert(tree, _HeaderJson)
    except DataError:
        raise
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise DataError(f"its header is damaged ({error!s:.200}). {_REMEDY}") from None


def _check_versions(tree: object) -> None:
    match tree:
        case {"version": str(version)} if version not in ("2.0", "3.0"):
            raise DataError(f"it is MindRecord version {version!r:.20}. Only 2.0 and 3.0 are known")
        case {"feedline": {"version": int(version)}} if version not in (1, 2):
            raise DataError(f"it describes its columns in version {version}. Upgrade feedline")


def _locate_groups(document: _HeaderJson, size: int) -> tuple[RowGroup, ...]:
    """Return where each row group's records lie, after checking that the pages add up and fit in the file."""
    blobs, raws = [], {}
    for slot, page in enumerate(document.page or ()):
        _require(page.page_id == slot and page.page_size <= document.page_size, f"page {slot} is misplaced")
        start = document.header_size + slot * document.page_size
        if page.page_size and start + page.page_size > size:
            raise DataError(f"it is cut short: page {slot} ends past its {size:,} bytes. {_REMEDY}")
        if page.page_type == "BLOB_DATA":
            blobs.append((page, start))
            continue
        stop = page.page_size
        for group in sorted(page.row_group_ids or (), key=lambda group: -group.offset):
            _require(group.id not in raws and group.offset <= stop, f"row group {group.id} is misplaced")
            raws[group.id] = start + group.offset, start + stop
            stop = group.offset
    groups, rows_before = [], 0
    for page, start in blobs:
        rows = page.end_row_id - page.start_row_id
        raw_start, raw_stop = raws.pop(page.page_type_id, (0, 0))
        max_rows = min(page.page_size, raw_stop - raw_start) // LENGTH_BYTES
        adds_up = page.start_row_id == rows_before and bool(page.page_size) <= rows <= max_rows
        _require(adds_up, f"the rows of page {page.page_id} do not add up")
        if rows:
            groups.append(RowGroup(rows, start, start + page.page_size, raw_start, raw_stop))
        rows_before += rows
    _require(all(start == stop for start, stop in raws.values()), "a row group has no blob page")
    return tuple(groups)


@functools.lru_cache(maxsize=1)  # each of a thousand shards may list the same thousand
def _strip_folders(addresses: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(address.replace("\\", "/").rpartition("/")[2] for address in addresses)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise DataError(f"its header is damaged: {problem}. {_REMEDY}")


def _describe_column(name: str, spec: Spec, field: str, shape_field: str | None = None) -> StoredColumn:
    shape = tuple(None if length is None else int(length) for length in spec.shape)
    column = StoredColumn(name, spec.dtype.name, shape, spec.layout, field, shape_field)
    # Converting checks that it can be read back.
    return msgspec.convert(msgspec.structs.asdict(column), StoredColumn)


def _infer_spec(name: str, field: Field) -> Spec:
    shape = [None if length == -1 else length for length in field.shape or ()]
    layout = guess_layout([2**31 if length is None else length for length in shape])
    spec = Spec({"string": "str"}.get(field.type, field.type), shape, layout)
    if not _can_infer_shape(spec):
        raise DataError(f"its header is damaged: the field {name!r} cannot be {field}")
    return spec


def _make_fields(column: StoredColumn) -> dict[str, Field]:
    spec, kind = column.spec, _choose_type(column.spec)
    shape = tuple(-1 if length is None else length for length in spec.shape)
    if column.shape_field:
        return {
            column.field: Field(type=kind, shape=None if kind == "bytes" else (-1,)),
            column.shape_field: Field(type="int64", shape=(len(shape),)),
        }
    return {column.field: Field(type=kind, shape=shape if shape and kind != "bytes" else None)}


def _choose_type(spec: Spec) -> Type:
    dtype: np.dtype[Any] = spec.dtype
    if spec == Spec(str):
        return "string"
    if is_text(spec) or dtype.kind == "c" or (dtype == np.uint8 and spec.shape):
        return "bytes"
    if dtype == np.uint64:
        return "int64"  # the same bits
    for kind in _NUMBERS:
        if np.can_cast(dtype, kind):
            return kind
    raise TypeError(f"MindRecord cannot hold {dtype}. Convert the column with T.TypeCast")


def _can_infer_shape(spec: Spec) -> bool:
    """Whether a row's number of elements gives its shape."""
    return not spec.shape or (spec.shape.count(None) <= 1 and 0 not in spec.shape and not is_text(spec))


def _claim_name(name: str, taken: set[str]) -> str:
    """Add underscores to a name until it is not taken, and take it."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name
