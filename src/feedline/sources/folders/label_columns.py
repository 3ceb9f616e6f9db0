"""Where a table of labels keeps its file names and its labels, and which image a cell means."""

import os
import posixpath
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feedline.core.errors import DataError, listing
from feedline.formats import sheet
from feedline.formats.sheet import Row
from feedline.sources.folders.table import Names
from feedline.sources.paths import RAW_EXTENSIONS

_ROWS_LOOKED_AT, _COLUMNS_LOOKED_AT = 200, 50
# Headings, as lower-case letters and digits. The earlier pattern of each pair wins.
_FILE = (r"(image|img|photo|picture)?(file)?(name|path|id)?s?(?<=...)|fname", r"id|idcode")
_LABEL = (
    r"labels?",
    r"(label|class|category|target)(es|name|id)?|breed|species|diagnosis|level|dx|y",
)
_ROW_NUMBER = r"|unnamed\d+|index|row|no"
_NUMBER = re.compile(r"0*(\d+)(?:[.,]0+)?")


def _path(name: str) -> str:
    return name.replace(os.sep, "/")


def _base(name: str) -> str:
    return name.rpartition(os.sep)[2]


# The ways to name an image, from the most exact.
_SPELLINGS: tuple[Callable[[str], str], ...] = (
    _path,
    lambda name: _path(name).rpartition(".")[0],
    _base,
    lambda name: _base(name).rpartition(".")[0],
)


def _loose_name(text: str) -> str:
    """Without what is lost in a spreadsheet or between systems: case, accents' form and leading zeros."""
    if number := _NUMBER.fullmatch(text):
        return number[1]
    return unicodedata.normalize("NFC", text).lower()


class Lookup:
    """Sorted hashes of the spellings that turn out to be needed. A dict would take ten times the memory."""

    def __init__(self, top: Path, images: Names) -> None:
        self._images, self._top = images, Path(os.path.normpath(top)).name.lower()
        self._top_as_given = f"{top.as_posix()}/"
        self._indexes: dict[Callable[[str], str], tuple[memoryview, memoryview]] = {}

    def rows(self, cell: str) -> list[int]:
        """The images that fit best. More than one means that the cell is ambiguous."""
        name = cell.replace("\\", "/")
        if "/" not in name:
            return self._matches(name)
        name = posixpath.normpath(name).removeprefix(self._top_as_given)
        return self._matches(name) or self._from_above(name.split("/"))

    def _from_above(self, parts: list[str]) -> list[int]:
        """A path that starts outside the folder, perhaps on another machine, and passes through it."""
        for place, part in enumerate(parts[:-1], 1):
            if part.lower() == self._top and (rows := self._matches("/".join(parts[place:]))):
                return rows
        return []

    def _matches(self, name: str) -> list[int]:
        loose, has_extension = _loose_name(name), name.lower().endswith(RAW_EXTENSIONS)
        for spelling in _SPELLINGS if has_extension else _SPELLINGS[1::2]:
            if spelling not in self._indexes:
                self._indexes[spelling] = self._new_index(spelling)
            hashes, order = self._indexes[spelling]
            place, spelled = bisect_left(hashes, hash(loose)), {}
            while place < len(hashes) and hashes[place] == hash(loose):
                spelled[order[place]] = spelling(self._images[order[place]])
                place += 1
            rows = [row for row, text in spelled.items() if text == name]
            if rows := rows or [row for row, text in spelled.items() if _loose_name(text) == loose]:
                return sorted(rows)
        return []

    def _new_index(self, spelling: Callable[[str], str]) -> tuple[memoryview, memoryview]:
        hashes = np.fromiter((hash(_loose_name(spelling(name))) for name in self._images), np.int64)
        order = hashes.argsort().astype(np.uint32)
        hashes.sort()
        return hashes.data, order.data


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
    return cell.lower().endswith(RAW_EXTENSIONS)


def _word(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _rank(word: str, patterns: tuple[str, ...]) -> int:
    return next((rank for rank, each in enumerate(patterns) if re.fullmatch(each, word)), len(patterns))
