"""Where a table of labels keeps its file names and its labels."""

import re
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from feedline.core.errors import DataError, listing
from feedline.formats import sheet
from feedline.formats.sheet import Row
from feedline.sources.files import IMAGE_EXTENSIONS
from feedline.sources.image_lookup import Lookup

_ROWS_LOOKED_AT, _COLUMNS_LOOKED_AT = 200, 50
# Headings, as lower-case letters and digits. The earlier pattern of each pair wins.
_FILE = (r"(image|img|photo|picture)?(file)?(name|path|id)?s?(?<=...)|fname", r"id|idcode")
_LABEL = (
    r"labels?",
    r"(label|class|category|target)(es|name|id)?|breed|species|diagnosis|level|dx|y",
)
_ROW_NUMBER = r"|unnamed\d+|index|row|no"


class Columns(NamedTuple):
    separator: str
    file: int
    label: int
    heading: Row | None
    width: int


def find(text: str, lookup: Lookup) -> Columns:
    """The separator and the file column are those that lead to images."""
    tables = {}
    for separator in sheet.SEPARATORS:
        with suppress(DataError):
            tables[separator] = list(islice(sheet.rows(text, separator), _ROWS_LOOKED_AT))
    hits = {separator: _hits(rows, lookup) for separator, rows in tables.items()}
    best = max(hits, key=lambda separator: max(map(len, hits[separator].values()), default=0), default=",")
    if not hits.get(best):
        shown = [", ".join(row.cells)[:60] for row in islice(sheet.rows(text, ","), 3)]
        raise DataError(
            f"it has no row with both a label and the name of an image in the folder. It starts "
            f"{listing(shown)}. Check that the folder and the table belong together"
        )
    return _columns(best, tables[best], hits[best])


def _hits(rows: list[Row], lookup: Lookup) -> dict[int, dict[str, int]]:
    """For each column, the cells that name an image, and the first row of each."""
    hits: dict[int, dict[str, int]] = {}
    for number, row in enumerate(rows):
        words = [_word(cell) for cell in row.cells[:_COLUMNS_LOOKED_AT] if not _is_file_name(cell)]
        if not hits and all(any(_rank(word, kind) < 2 for word in words) for kind in (_FILE, _LABEL)):
            continue  # headings, even if there is an image.jpg
        for column, cell in enumerate(row.cells[:_COLUMNS_LOOKED_AT]):
            if cell and len(row.cells) > 1 and lookup.rows(cell):
                hits.setdefault(column, {}).setdefault(cell, number)
    return hits


def _columns(separator: str, rows: list[Row], hits: dict[int, dict[str, int]]) -> Columns:
    likely = max(hits, key=lambda column: len(hits[column]))
    heading = _heading(rows, min(hits[likely].values()), likely)
    body = [row for row in rows if not heading or row.line > heading.line]
    width = len(heading.cells) if heading else len(body[0].cells)
    words = [_word(heading.cell(column)) if heading else "?" for column in range(width)]

    # Numbered files match any column of small numbers, so extensions and headings come before counts.
    def merit(column: int) -> tuple[bool, int, int]:
        word = words[column] if column < width else ""
        rank = 3 if re.fullmatch(_ROW_NUMBER, word) or _rank(word, _LABEL) < 2 else _rank(word, _FILE)
        return any(map(_is_file_name, hits[column])), -rank, len(hits[column])

    file = max(hits, key=merit)
    others = [
        column
        for column, word in enumerate(words)
        if column != file and not re.fullmatch(_ROW_NUMBER, word) and any(row.cell(column) for row in body)
    ]
    if not others:
        raise DataError("it names images, but has no column with labels in it. For no labels, omit labels=")
    least = min((_rank(words[column], _LABEL) for column in others), default=0)
    chosen = [column for column in others if _rank(words[column], _LABEL) == least]
    if len(chosen) != 1:
        found = f"among {listing(heading.cells)}" if heading else f"among {width} with no headings"
        raise DataError(
            f"it is not clear which column has the labels, {found}. Head that one 'label', "
            f"or use fl.image_files and with_columns"
        )
    # Row numbers headed `id` name numbered images just as well as the column that is meant to.
    rivals = [
        column for column in others if column != chosen[0] and _competes(hits.get(column, {}), hits[file])
    ]
    if rivals and not any(map(_is_file_name, hits[file])) and _rank(words[file], _FILE) > 0:
        found = listing(heading.cell(each) if heading else each + 1 for each in sorted([file, *rivals]))
        raise DataError(f"the columns {found} each name images, but differently. Head the right one 'file'")
    return Columns(separator, file, chosen[0], heading, width)


def _competes(hits: dict[str, int], chosen: dict[str, int]) -> bool:
    return len(hits) >= len(chosen) > 1 and hits != chosen


def _heading(rows: list[Row], first: int, file: int) -> Row | None:
    """The last row of headings above row `first`. A row whose image is missing must not pass for one."""
    above = rows[:first]
    for row in reversed(above):
        is_known = any(_rank(_word(cell), _FILE + _LABEL) < 4 for cell in row.cells)
        if is_known and len(row.cells) > 1 and not _is_file_name(row.cell(file)):
            return row
    values = {cell for row in rows[first:] for cell in row.cells if cell}
    for row in reversed(above):
        if _is_file_name(row.cell(file)):
            continue
        if len(row.cells) < len(rows[first].cells):
            return _untitled(row, rows[first])
        if not re.search(r"\d", row.cell(file)) and values.isdisjoint(row.cells):
            return row
    return None


def _untitled(title: Row, data: Row) -> Row:
    """Stands for the headings of a table that has a title but none."""
    return Row(title.line, [f"column {number}" for number in range(1, len(data.cells) + 1)])


def _is_file_name(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_EXTENSIONS)


def _word(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _rank(word: str, patterns: tuple[str, ...]) -> int:
    return next((rank for rank, each in enumerate(patterns) if re.fullmatch(each, word)), len(patterns))
