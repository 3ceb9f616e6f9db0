"""Whole tables as Arrow's columns: from delimited text, JSON Lines, Parquet or a frame in memory."""

import csv
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json

from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.io.arrow import is_string
from feedline.io.text import Row, decode_table, iter_lines, iter_rows, skip_lines

ArrowArray: TypeAlias = Any
"""An Arrow array, in one chunk."""

TEXT = pa.large_string()
_BLOCK_BYTES = 16 << 20
_JSON_LINES = re.compile(r'(\s*(#|//)[^\r\n]*)*+\s*\{\s*"')  # below comments too, so that those get the blame


@dataclass(frozen=True)
class ArrowColumns:
    """A table as a list of Arrow arrays, whose names may be empty or repeat."""

    names: list[str]
    """The headers, with empty text for a column that has none."""
    columns: list[ArrowArray]
    describe_row: Callable[[int], str] = "row {:,}".format
    """Names a row in messages."""
    separator: str | None = None
    """Set for CSV, which has no types, so that a column of text may hold numbers."""

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def take(self, rows: Array) -> "ArrowColumns":
        """Select rows. Row -1 is all nulls."""
        indices = pa.array(rows, mask=rows < 0)
        columns = [column.take(indices) for column in self.columns]
        return ArrowColumns(
            self.names, columns, lambda row: self.describe_row(int(rows[row])), self.separator
        )


def parse_table(content: bytes, encoding: str | None) -> ArrowColumns | str:
    """Parse Parquet or JSON Lines. CSV is returned as text, since its layout depends on the columns that are wanted."""
    if content.startswith(b"PAR1"):
        return _read_parquet(content)
    text = decode_table(content, encoding)
    if re.match(r'\s*\[\s*[\[{"]', text):
        raise DataError("it is a JSON array, not JSON Lines. Load it with pandas, and pass the frame")
    if not _JSON_LINES.match(text):
        return text
    try:
        table = _read_json_lines(text.encode())
    except (pa.ArrowException, UnicodeError):
        table = _read_json_lines_slowly(text)
    return replace(table, describe_row=lambda row: f"record {row + 1:,}")


def from_frame(frame: Any) -> ArrowColumns:
    """Convert a pandas or polars frame, an Arrow table or a dict of columns."""
    if hasattr(frame, "to_arrow"):
        return _from_arrow(frame.to_arrow())
    if isinstance(frame, Mapping):
        items = list(frame.items())
    elif hasattr(frame, "iloc") and hasattr(frame, "columns"):
        levels = [(name, frame.index.get_level_values(name)) for name in frame.index.names if name]
        items = [*frame.items(), *(level for level in levels if level[0] not in frame.columns)]
    elif hasattr(frame, "__arrow_c_stream__") and hasattr(frame, "schema"):
        return _from_arrow(pa.table(frame))
    else:
        raise TypeError(
            "table must be a file's path, a pandas or polars frame, an Arrow table or a dict of columns, "
            f"not {frame!r:.80}"
        )
    table = ArrowColumns(
        [str(name) for name, _ in items], [_convert_column(name, values) for name, values in items]
    )
    if len({*map(len, table.columns)}) > 1:
        lengths = dict(zip(table.names, map(len, table.columns), strict=True))
        raise ValueError(f"Every column needs the same number of rows, but they have {lengths}")
    return table


def parse_csv(text: str, separator: str, header: Row | None, names: list[str]) -> ArrowColumns:
    """Parse the rows below `header`, less empty ones and repeats of it, as concatenated files have."""
    skipped = header.line if header else 0
    width = len(names)
    body = skip_lines(text, skipped)
    columns = _parse_with_arrow(body, separator, width) or _parse_with_python(body, separator, width, skipped)
    is_kept = reduce(np.logical_or, (to_mask(pc.not_equal(column, "")) for column in columns))
    repeated = header.cells if header and len(header.cells) == width else None
    if repeated:
        is_kept &= reduce(np.logical_or, map(to_mask, map(pc.not_equal, columns, repeated)))

    def describe_row(row: int) -> str:
        numbers = (record.line for record in iter_rows(body, separator) if record.cells != repeated)
        return f"line {skipped + next(islice(numbers, row, None)):,}"

    return ArrowColumns(
        names,
        columns if is_kept.all() else [column.filter(is_kept) for column in columns],
        describe_row,
        separator,
    )


def refuse_stray_quotes(text: str, separator: str, table: ArrowColumns) -> None:
    """Raise if a quote is left open, which would make the rows below it part of a cell."""
    if '"' in text and any(
        to_mask(pc.match_substring_regex(column, "[\r\n]")).any() for column in table.columns
    ):
        reader, line = csv.reader(iter_lines(text), delimiter=separator, strict=True), 0
        try:
            for _ in reader:
                line = reader.line_num
        except csv.Error as error:
            raise DataError(f"line {line + 1:,} is not CSV ({error}). Look for a stray quote") from error


def as_text(column: ArrowArray, name: str) -> ArrowArray:
    """Cast a column to text, in which a null is empty."""
    try:
        return column.cast(TEXT).fill_null("")
    except pa.ArrowException as error:
        raise DataError(f"the column {name!r} holds {column.type}, not text or numbers") from error


def to_mask(booleans: ArrowArray) -> Array:
    """Convert Arrow's booleans to NumPy's."""
    return np.asarray(booleans.to_numpy(zero_copy_only=False))


def _read_parquet(content: bytes) -> ArrowColumns:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(pa.BufferReader(content)) as stored:
            return _from_arrow(stored.read())
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"it is damaged, or is not Parquet ({str(error).strip()})") from error


def _read_json_lines(content: bytes) -> ArrowColumns:
    def read(texts: list[str]) -> Any:
        schema = pa.schema([(name, pa.string()) for name in texts])
        options = pa.json.ReadOptions(block_size=_BLOCK_BYTES), pa.json.ParseOptions(explicit_schema=schema)
        return pa.json.read_json(pa.BufferReader(content), *options)

    table = read([])
    if dates := [field.name for field in table.schema if pa.types.is_timestamp(field.type)]:
        table = read(dates).select(table.column_names)  # Arrow would respell them
    return _from_arrow(table)


def _read_json_lines_slowly(text: str) -> ArrowColumns:
    """Parse in Python. Arrow takes neither NaN nor a column of two types, and does not say where a file is wrong."""
    records = []
    for number, line in enumerate(iter_lines(text), 1):
        try:
            if line.strip():
                records.append({**json.loads(line)})
        except (ValueError, TypeError, RecursionError) as error:
            raise DataError(
                f"line {number:,} is not one JSON object ({getattr(error, 'msg', error)}). Mend or remove it"
            ) from error
    names = dict.fromkeys(name for record in records for name in record)
    try:
        return from_frame({name: [record.get(name) for record in records] for name in names})
    except (TypeError, UnicodeError) as error:
        raise DataError(str(error)) from error


def _from_arrow(table: Any) -> ArrowColumns:
    return ArrowColumns(table.column_names, [_normalize(column) for column in table.columns])


def _convert_column(name: object, values: Any) -> ArrowArray:
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        raise TypeError(f"The column {name!r} must be an array or a list with a value for each row")
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _normalize(values)
    if hasattr(values, "shape") and not hasattr(values, "dropna"):
        values = np.asarray(values)
    if isinstance(values, np.ndarray) and values.ndim > 1:
        inner = _convert_column(name, values.reshape(-1, *values.shape[2:]))
        return pa.FixedSizeListArray.from_arrays(inner, values.shape[1])
    with suppress(pa.ArrowException, OverflowError):
        return _normalize(pa.array(values, from_pandas=True))
    if unsupported := [
        value for value in values if not isinstance(value, str | os.PathLike | int | float | None)
    ]:
        raise TypeError(f"The column {name!r} holds {unsupported[0]!r:.80}, which no table can. Leave it out")
    return pa.array([None if value is None or value != value else str(value) for value in values], TEXT)


def _normalize(column: Any) -> ArrowArray:
    """Return a column in one chunk, with dictionaries decoded and all text of one type."""
    if pa.types.is_dictionary(column.type):
        kind = column.type.value_type
        column = column.cast(pa.dictionary(pa.int32(), TEXT if is_string(kind) else kind))
        column = column.cast(column.type.value_type)
    if is_string(column.type):
        column = column.cast(TEXT)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _parse_with_arrow(body: str, separator: str, width: int) -> list[ArrowArray] | None:
    """Return None unless the rows are of one length and no quote is padded, as Arrow's parser needs."""
    if "\0" in body or ('"' in body and (separator == " " or ' "' in body.replace(' ""', ""))):
        return None
    content = body.encode()
    if separator == " ":
        while b"  " in content:
            content = content.replace(b"  ", b" ")
        content = content.replace(b"\r", b"\n").replace(b" \n", b"\n").replace(b"\n ", b"\n").strip(b" ")
    try:
        table = pa.csv.read_csv(
            pa.BufferReader(content),
            pa.csv.ReadOptions(autogenerate_column_names=True, block_size=_BLOCK_BYTES),
            pa.csv.ParseOptions(delimiter=separator, newlines_in_values='"' in body),
            pa.csv.ConvertOptions(column_types={f"f{column}": TEXT for column in range(width)}),
        )
    except pa.ArrowInvalid:
        return None
    if table.num_columns < width or any(extra.null_count < len(extra) for extra in table.columns[width:]):
        return None
    columns = [column.combine_chunks() for column in table.columns[:width]]
    is_padded = not body.isascii() or any(space in body for space in {*' \t\v\f"'} - {separator})
    return [*map(pc.utf8_trim_whitespace, columns)] if is_padded else columns


def _parse_with_python(body: str, separator: str, width: int, skipped: int) -> list[ArrowArray]:
    columns: list[list[str]] = [[] for _ in range(width)]
    for row in iter_rows(body, separator, skipped):
        if len(row.cells) > width:
            raise DataError(
                f"line {row.line:,} has {len(row.cells)} cells, not {width}. "
                f"Put quotes round any with {separator!r} in it"
            )
        for number, column in enumerate(columns):
            column.append(row.cell(number))
    return [pa.array(column, TEXT) for column in columns]
