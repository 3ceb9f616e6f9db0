"""Tables of text as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from feedline.core.errors import DataError
from feedline.formats.sniff import refuse_failed_download

SEPARATORS = ",;\t| "
LARGEST = 1 << 30
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Row(NamedTuple):
    line: int
    cells: list[str]
    """Without spaces round them, or empty ones at the end."""

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def text_of(path: Path) -> str:
    if path.stat().st_size > LARGEST:
        raise DataError(f"it is over {LARGEST >> 30} GiB, too large for a table of labels")
    content = path.read_bytes()
    refuse_failed_download(content)
    if content.startswith(_WORKBOOKS):
        raise DataError("it is a workbook or an archive. Save the sheet as CSV")
    return decoded(content)


def decoded(content: bytes) -> str:
    import ftfy

    try:
        return ftfy.guess_bytes(content)[0].lstrip("\ufeff").rstrip("\x1a")
    except UnicodeError as error:
        raise DataError(f"its text is damaged ({error}). Save it as UTF-8") from error


def rows(text: str, separator: str) -> Iterator[Row]:
    """The rows that are not empty."""
    lines = (match[0] for match in _LINE.finditer(text))  # StringIO would copy it at four bytes a letter
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for record in reader:
            cells = [cell.rstrip("\0").strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise DataError(f"line {reader.line_num:,} is not CSV ({error}). Look for a stray quote") from error
