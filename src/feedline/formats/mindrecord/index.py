"""The SQLite file beside a shard. MindSpore cannot do without it; to us it is a shortcut."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from feedline.core.errors import listing, suggestion
from feedline.core.spec import Array
from feedline.formats.mindrecord.header import PREFIX, Header
from feedline.formats.mindrecord.schema import Schema

PLACE = (
    *("ROW_ID", "PAGE_ID_RAW", "PAGE_OFFSET_RAW", "PAGE_OFFSET_RAW_END"),
    *("ROW_GROUP_ID", "PAGE_ID_BLOB", "PAGE_OFFSET_BLOB", "PAGE_OFFSET_BLOB_END"),
)
_SQL_TYPES = {"int32": "INTEGER", "int64": "INTEGER", "float32": "REAL", "float64": "REAL", "string": "TEXT"}
_MOST_FIELDS = 100
_LEAST_BLOB_WORTH_A_QUERY = 2**14


def index_path(shard: Path) -> Path:
    return shard.with_name(f"{shard.name}.db")


def fields_to_index(schema: Schema, columns: Sequence[str] | None) -> list[str]:
    """The fields of these columns. By default, every integer and text that MindSpore can index."""
    field_of = {column.name: column.field for column in schema.columns}
    chosen: dict[str, str] = {}
    for name in field_of if columns is None else columns:
        if name not in field_of:
            raise ValueError(f"index_fields: there is no column {name!r}. {suggestion(name, field_of)}")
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
        return f"the index ignores case, and has {listing([chosen.get(field.lower(), 'INC')])} already"
    return f"an index has at most {_MOST_FIELDS} fields" if len(chosen) == _MOST_FIELDS else None


class Index:
    def __init__(
        self, connection: sqlite3.Connection, name: str, schema: Schema, fields: Sequence[str]
    ) -> None:
        columns, key = [f"{column} INT NOT NULL" for column in PLACE], ["ROW_ID"]
        for number, field in enumerate(fields):  # a field's name is only letters, digits and underscores
            columns += [f"INC_{number} INT", f"{field}_0 {_SQL_TYPES[schema.fields[field].type]}"]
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
    if (stops - starts).sum() <= _LEAST_BLOB_WORTH_A_QUERY * len(offsets):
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
