"""Decoding text, and reading the rows of CSV as spreadsheets save it."""

import codecs
import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from feedline.core.errors import DataError, format_list
from feedline.io.sniff import refuse_failed_download

_SEPARATORS = ",;\t| "
MAX_BYTES = 1 << 30
SNIFFED_ROWS = 200
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class NotTextError(DataError):
    """A file is not in the encoding that it was read in."""


def decode_text(content: bytes, encoding: str | None = None, *, errors: str = "strict") -> str:
    """Decode in `encoding`, or else as UTF-8 or as the byte-order mark says. Code pages cannot be told apart."""
    try:
        return (
            content.decode(encoding or json.detect_encoding(content), errors).lstrip("\ufeff").rstrip("\x1a")
        )
    except UnicodeDecodeError as error:
        line = len((content[: error.start] + b".").splitlines())
        raise NotTextError(
            f"line {line:,} is not {encoding or error.encoding.upper()} text. Save the file as UTF-8, or name its "
            'encoding, as in encoding="cp1252", "cp1251", "shift_jis" or "mac_roman"'
        ) from error


def check_encoding(encoding: str | None) -> str | None:
    """Return the `encoding` argument, or raise if Python does not know it."""
    try:
        if encoding is not None:
            "a".encode(codecs.lookup(encoding).name)
    except (LookupError, TypeError):
        raise ValueError(
            f'encoding must name one that Python knows, such as "cp1252", not {encoding!r:.80}'
        ) from None
    return encoding


class Row(NamedTuple):
    """A row of CSV, and the number of its line."""

    line: int
    cells: list[str]
    """The cells without spaces round them, and without empty ones at the end."""
    width: int = 0
    """The number of cells, counting the empty ones at the end."""

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def decode_table(content: bytes, encoding: str | None) -> str:
    """Decode a table or a list, refusing workbooks and failed downloads."""
    refuse_failed_download(content)
    if content.startswith(_WORKBOOKS):
        raise DataError("it is a workbook or an archive. Save the sheet as CSV")
    return decode_text(content, encoding)


def iter_lines(text: str) -> Iterator[str]:
    return (match[0] for match in _LINE.finditer(text))  # StringIO would copy it at four bytes a letter


def skip_lines(text: str, count: int) -> str:
    return text[sum(map(len, islice(iter_lines(text), count))) :]


def read_first_rows(text: str) -> dict[str, list[Row]]:
    """Return the first rows as each separator would give them."""
    first_rows = {}
    for separator in _SEPARATORS:
        with suppress(DataError):
            first_rows[separator] = list(islice(iter_rows(text, separator), SNIFFED_ROWS))
    return first_rows


def format_first_rows(text: str) -> str:
    """Quote the first rows, for a message."""
    return format_list(", ".join(row.cells)[:60] for row in islice(iter_rows(text, ","), 3))


def iter_rows(text: str, separator: str, lines_before: int = 0) -> Iterator[Row]:
    """Yield the rows that are not empty."""
    reader = csv.reader(iter_lines(text), delimiter=separator, skipinitialspace=True)
    try:
        for record in reader:
            cells = [cell.rstrip("\0").strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(lines_before + reader.line_num, cells, len(record))
    except csv.Error as error:
        line = lines_before + reader.line_num
        raise DataError(f"line {line:,} is not CSV ({error}). Look for a stray quote") from error
