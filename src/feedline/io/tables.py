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
from feedline.io import text as sheet
from feedline.io.arrow import is_list as is_list
from feedline.io.arrow import is_string as is_string
from feedline.io.text import Row

ArrowArray: TypeAlias = Any
"""An Arrow array, in one chunk."""

TEXT = pa.large_string()
_BLOCK = 16 << 20
_JSON_LINES = re.compile(r'(\s*(#|//)[^\r\n]*)*+\s*\{\s*"')  # below comments too, so that those get the blame


@dataclass(frozen=True)
class ArrowColumns:
    names: list[str]
    """Empty text for a column that has no heading."""
    columns: list[ArrowArray]
    place: Callable[[int], str] = "row {:,}".format
    """What a message calls a row."""
    separator: str | None = None
    """That of delimited text, which has no types, so that a column of text may hold numbers."""

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def take(self, rows: Array) -> "ArrowColumns":
        """Row -1 is all nulls."""
        indices = pa.array(rows, mask=rows < 0)
        columns = [column.take(indices) for column in self.columns]
        return ArrowColumns(self.names, columns, lambda row: self.place(int(rows[row])), self.separator)


def load(content: bytes, encoding: str | None) -> ArrowColumns | str:
    """Delimited text is given as it is, since its layout depends on the columns that are wanted."""
    if content.startswith(b"PAR1"):
        return _parquet(content)
    text = sheet.text_of(content, encoding)
    if re.match(r'\s*\[\s*[\[{"]', text):
        raise DataError("it is a JSON array, not JSON Lines. Load it with pandas, and pass the frame")
    if not _JSON_LINES.match(text):
        return text
    try:
        table = _json_lines(text.encode())
    except (pa.ArrowException, UnicodeError):
        table = _odd_json_lines(text)
    return replace(table, place=lambda row: f"record {row + 1:,}")


def _parquet(content: bytes) -> ArrowColumns:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(pa.BufferReader(content)) as stored:
            return _of_arrow(stored.read())
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"it is damaged, or is not Parquet ({str(error).strip()})") from error


def _json_lines(content: bytes) -> ArrowColumns:
    def read(texts: list[str]) -> Any:
        schema = pa.schema([(name, pa.string()) for name in texts])
        options = pa.json.ReadOptions(block_size=_BLOCK), pa.json.ParseOptions(explicit_schema=schema)
        return pa.json.read_json(pa.BufferReader(content), *options)

    table = read([])
    if dates := [field.name for field in table.schema if pa.types.is_timestamp(field.type)]:
        table = read(dates).select(table.column_names)  # Arrow would respell them
    return _of_arrow(table)


def _odd_json_lines(text: str) -> ArrowColumns:
    """Arrow takes neither Python's NaN nor a column of two types, and does not say where a file is wrong."""
    records = []
    for number, line in enumerate(sheet.lines(text), 1):
        try:
            records += [{**json.loads(line)}] if line.strip() else []
        except (ValueError, TypeError, RecursionError) as error:
            raise DataError(
                f"line {number:,} is not one JSON object ({getattr(error, 'msg', error)}). Mend or remove it"
            ) from error
    names = dict.fromkeys(name for record in records for name in record)
    try:
        return of_frame({name: [record.get(name) for record in records] for name in names})
    except (TypeError, UnicodeError) as error:
        raise DataError(str(error)) from error


def of_frame(frame: Any) -> ArrowColumns:
    """A pandas or polars frame, an Arrow table or a dict of columns."""
    if hasattr(frame, "to_arrow"):
        return _of_arrow(frame.to_arrow())
    if isinstance(frame, Mapping):
        given = list(frame.items())
    elif hasattr(frame, "iloc") and hasattr(frame, "columns"):
        levels = [(name, frame.index.get_level_values(name)) for name in frame.index.names if name]
        given = [*frame.items(), *(level for level in levels if level[0] not in frame.columns)]
    elif hasattr(frame, "__arrow_c_stream__") and hasattr(frame, "schema"):
        return _of_arrow(pa.table(frame))
    else:
        raise TypeError(
            "table must be a file's path, a pandas or polars frame, an Arrow table or a dict of columns, "
            f"not {frame!r:.80}"
        )
    grid = ArrowColumns([str(name) for name, _ in given], [_column(name, values) for name, values in given])
    if len({*map(len, grid.columns)}) > 1:
        lengths = dict(zip(grid.names, map(len, grid.columns), strict=True))
        raise ValueError(f"Every column needs the same number of rows, but they have {lengths}")
    return grid


def _of_arrow(table: Any) -> ArrowColumns:
    return ArrowColumns(table.column_names, [_whole(column) for column in table.columns])


def _column(name: object, values: Any) -> ArrowArray:
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
        raise TypeError(f"The column {name!r} must be an array or a list with a value for each row")
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _whole(values)
    if hasattr(values, "shape") and not hasattr(values, "dropna"):
        values = np.asarray(values)
    if isinstance(values, np.ndarray) and values.ndim > 1:
        inner = _column(name, values.reshape(-1, *values.shape[2:]))
        return pa.FixedSizeListArray.from_arrays(inner, values.shape[1])
    with suppress(pa.ArrowException, OverflowError):
        return _whole(pa.array(values, from_pandas=True))
    if odd := [each for each in values if not isinstance(each, str | os.PathLike | int | float | None)]:
        raise TypeError(f"The column {name!r} holds {odd[0]!r:.80}, which no table can. Leave it out")
    return pa.array([None if each is None or each != each else str(each) for each in values], TEXT)


def _whole(column: Any) -> ArrowArray:
    if pa.types.is_dictionary(column.type):
        kind = column.type.value_type
        column = column.cast(pa.dictionary(pa.int32(), TEXT if is_string(kind) else kind))
        column = column.cast(column.type.value_type)
    if is_string(column.type):
        column = column.cast(TEXT)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def of_text(text: str, separator: str, above: Row | None, names: list[str]) -> ArrowColumns:
    """The rows that follow the line `above`, less empty ones and repeats of it, as joined tables have."""
    skipped, width = above.line if above else 0, len(names)
    body = sheet.after(text, skipped)
    columns = _regular(body, separator, width) or _ragged(body, separator, width, skipped)
    is_kept = reduce(np.logical_or, (flags(pc.not_equal(column, "")) for column in columns))
    repeated = above.cells if above and len(above.cells) == width else None
    if repeated:
        is_kept &= reduce(np.logical_or, map(flags, map(pc.not_equal, columns, repeated)))

    def place(row: int) -> str:
        lines = (each.line for each in sheet.rows(body, separator) if each.cells != repeated)
        return f"line {skipped + next(islice(lines, row, None)):,}"

    return ArrowColumns(
        names, columns if is_kept.all() else [each.filter(is_kept) for each in columns], place, separator
    )


def _regular(body: str, separator: str, width: int) -> list[ArrowArray] | None:
    """By Arrow's parser, which needs rows of one length and no padding before a quote."""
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
            pa.csv.ReadOptions(autogenerate_column_names=True, block_size=_BLOCK),
            pa.csv.ParseOptions(delimiter=separator, newlines_in_values='"' in body),
            pa.csv.ConvertOptions(column_types={f"f{column}": TEXT for column in range(width)}),
        )
    except pa.ArrowInvalid:
        return None
    if table.num_columns < width or any(each.null_count < len(each) for each in table.columns[width:]):
        return None
    columns = [column.combine_chunks() for column in table.columns[:width]]
    is_padded = not body.isascii() or any(space in body for space in {*' \t\v\f"'} - {separator})
    return [*map(pc.utf8_trim_whitespace, columns)] if is_padded else columns


def _ragged(body: str, separator: str, width: int, skipped: int) -> list[ArrowArray]:
    columns: list[list[str]] = [[] for _ in range(width)]
    for row in sheet.rows(body, separator, skipped):
        if len(row.cells) > width:
            raise DataError(
                f"line {row.line:,} has {len(row.cells)} cells, not {width}. "
                f"Put quotes round any with {separator!r} in it"
            )
        for number, column in enumerate(columns):
            column.append(row.cell(number))
    return [pa.array(column, TEXT) for column in columns]


def refuse_stray_quotes(text: str, separator: str, grid: ArrowColumns) -> None:
    """One that is left open would make the rows below it part of a cell."""
    if '"' in text and any(flags(pc.match_substring_regex(each, "[\r\n]")).any() for each in grid.columns):
        reader, line = csv.reader(sheet.lines(text), delimiter=separator, strict=True), 0
        try:
            for _ in reader:
                line = reader.line_num
        except csv.Error as error:
            raise DataError(f"line {line + 1:,} is not CSV ({error}). Look for a stray quote") from error


def as_text(cells: ArrowArray, name: str) -> ArrowArray:
    """A null is empty text."""
    try:
        return cells.cast(TEXT).fill_null("")
    except pa.ArrowException as error:
        raise DataError(f"the column {name!r} holds {cells.type}, not text or numbers") from error


def flags(cells: ArrowArray) -> Array:
    found: Array = cells.to_numpy(zero_copy_only=False)
    return found
