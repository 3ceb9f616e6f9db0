"""Where a sheet of labels keeps its file names and its labels, when nobody has said."""

import re
from typing import NamedTuple

from feedline.core.errors import DataError, listing
from feedline.formats.sheet import Row
from feedline.sources.folders.label_lookup import Lookup
from feedline.sources.paths import RAW_EXTENSIONS

_COLUMNS_LOOKED_AT = 50
# Headings, as lower-case letters and digits. The earlier pattern of each pair wins.
_FILE = (r"(image|img|photo|picture)?(file)?(name|path|id)?s?(?<=...)|fname", r"id|idcode")
_LABEL = (
    r"labels?",
    r"(label|class|category|target)(es|name|id)?|breed|species|diagnosis|level|dx|y",
)
_WORD_AND_BOX = re.compile(r"[^\d\W][^\t]*(\t\d+){4}")  # as Tiny-ImageNet has after each file
_ROW_NUMBER = r"|unnamed\d+|index|row|no"


class Columns(NamedTuple):
    separator: str
    file: int
    label: int | None
    """None in a bare list of images, whose folders are their classes."""
    heading: Row | None
    width: int

    def key(self, column: int) -> str | int:
        """What `from_table` takes for a column."""
        name = self.heading.cell(column) if self.heading else ""
        return column if name in ("", f"column {column + 1}") else name


class Unclear(DataError):
    """The sheet does not say which columns are meant. `columns` are the likeliest."""

    def __init__(self, problem: str, columns: Columns) -> None:
        super().__init__(problem)
        self.columns = columns


def find(heads: dict[str, list[Row]], lookup: Lookup, heading: Row | None = None) -> Columns | None:
    """The separator and the file column are those that lead to images. `heading` is given where it is certain."""
    cells = (cell for rows in heads.values() for row in rows for cell in row.cells[:_COLUMNS_LOOKED_AT])
    known = lookup.known(cells)
    hits = {separator: _hits(rows, known) for separator, rows in heads.items()}
    best = max(hits, key=lambda separator: max(map(len, hits[separator].values()), default=0), default=",")
    if hits.get(best):
        return _columns(best, heads[best], hits[best], heading)
    rows = heads.get(",", [])
    if not any(row.cells[0] in known for row in rows) or any(len(row.cells) > 1 for row in rows):
        return None
    if rows[0].cells[0] not in known and _rank(_word(rows[0].cells[0]), _FILE) < 2:
        heading = rows[0]
    return Columns(",", 0, None, heading, 1)


def _hits(rows: list[Row], known: set[str]) -> dict[int, dict[str, int]]:
    """For each column, the cells that name an image, and the first row of each."""
    hits: dict[int, dict[str, int]] = {}
    for number, row in enumerate(rows):
        words = [_word(cell) for cell in row.cells[:_COLUMNS_LOOKED_AT] if not _is_file_name(cell)]
        if not hits and all(any(_rank(word, kind) < 2 for word in words) for kind in (_FILE, _LABEL)):
            continue  # headings, even if there is an image.jpg
        for column, cell in enumerate(row.cells[:_COLUMNS_LOOKED_AT]):
            if cell and len(row.cells) > 1 and cell in known:
                hits.setdefault(column, {}).setdefault(cell, number)
    return hits


def _columns(
    separator: str, rows: list[Row], hits: dict[int, dict[str, int]], heading: Row | None
) -> Columns:
    likely = max(hits, key=lambda column: len(hits[column]))
    heading = heading or _heading(rows, min(hits[likely].values()), likely)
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
        problem = "it names images, but has no column with labels in it. For no labels, omit labels="
        raise Unclear(problem, Columns(separator, file, None, heading, width))
    if any(words[column] == "x" for column in others):  # then y is a coordinate
        words = ["x" if word == "y" else word for word in words]
    if not heading and file == 0 and all(_WORD_AND_BOX.fullmatch("\t".join(row.cells[1:])) for row in body):
        others = [1]
    least = min((_rank(words[column], _LABEL) for column in others), default=0)
    chosen = [column for column in others if _rank(words[column], _LABEL) == least]
    columns = Columns(separator, file, chosen[-1], heading, width)
    if len(chosen) != 1:
        found = f"among {listing(heading.cells)}" if heading else f"among {width} with no headings"
        raise Unclear(f"it is not clear which column has the labels, {found}. Head that one 'label'", columns)
    # Row numbers headed `id` name numbered images just as well as the column that is meant to.
    rivals = [
        column for column in others if column != chosen[0] and _competes(hits.get(column, {}), hits[file])
    ]
    if rivals and not any(map(_is_file_name, hits[file])) and _rank(words[file], _FILE) > 0:
        found = listing(heading.cell(each) if heading else each + 1 for each in sorted([file, *rivals]))
        raise Unclear(
            f"the columns {found} each name images, but differently. Head the right one 'file'", columns
        )
    return columns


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
