"""The separator and header of a table, and which columns hold its files and labels where nobody has said."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import pyarrow.compute as pc

from feedline.core.errors import DataError, format_list, suggest_name
from feedline.io import tables
from feedline.io import text as sheet
from feedline.io.tables import ArrowColumns
from feedline.io.text import Row
from feedline.sources.paths import RAW_EXTENSIONS

PickImages: TypeAlias = Callable[[Iterable[str]], set[str]]
"""Picks out the cells that name images."""

_COLUMNS_LOOKED_AT = 50
# Headings, as lower-case letters and digits. The earlier pattern of each pair wins.
_FILE = r"(image|img|photo|picture)?(file)?(name|path|id)?s?(?<=...)|fname", r"id|idcode"
_LABEL = (
    r"labels?",
    r"(label|class|category|target)(es|name|id)?|findinglabels|breed|species|diagnosis|level|dx|y",
)
_ROW_NUMBER = re.compile(r"|unnamed\d+|index|idx|row|no")
_MEASURE = re.compile(r"x|[xy]([012]|min|max|cent(er|re))|c[xy]|left|top|width|height|size|bbox")
_UNHEADED = re.compile(r"column_\d+")
_FLAG = re.compile(r"(?i)-?[01](\.0*)?(e[-+]?0+)?")
_NUMBER = re.compile(r"-?[\d.]+")


class Columns(NamedTuple):
    """What `from_table` would take as `image` and `label`."""

    image: str | int
    label: str | int | list[str] | None
    """None in a bare list of images."""
    problem: str | None = None
    """Why these are only the likeliest."""
    is_certain: bool = False
    """The labels are headed as such, or are all that a list holds besides its files."""


def parse_table(
    content: bytes, encoding: str | None, image: str | int | None, labels: Sequence[object], pick: PickImages
) -> ArrowColumns:
    """Text is split where that brings out the named headings, or else the most images."""
    if not isinstance(text := tables.load(content, encoding), str):
        return text
    heads = sheet.heads(text)
    if wanted := [key for key in (image, *labels) if isinstance(key, str)]:
        separator, above, names = _find_headings(heads, wanted)
    elif layout := _find_images(heads, image if isinstance(image, int) else None, pick):
        separator, above, names = layout
    else:
        which = "no column names an image" if image is None else f"its column {image} names no image"
        raise DataError(
            f"{which} in the folder. It starts {sheet.start_of(text)}. Check that the two belong together"
            + ", and count columns from 0" * (image is not None)
        )
    try:
        table = tables.of_text(text, separator, above, names)
        is_ragged = (
            image is None
            and separator == " "
            and len(names) > 2
            and pc.any(pc.equal(table.columns[-1], "")).as_py()
        )
    except DataError:
        if not (is_ragged := image is None and separator == " ") or not _UNHEADED.fullmatch(names[0]):
            raise
    if is_ragged and _UNHEADED.fullmatch(names[0]):  # a name, and then a label that may have spaces
        table = tables.of_text(
            re.sub(r"(?m)^ *(\S+) +", "\\1\t", text), "\t", above, ["column_0", "column_1"]
        )
    tables.refuse_stray_quotes(text, separator, table)
    return table


def column_of(table: ArrowColumns, key: str | int) -> int:
    if isinstance(key, int):
        if key >= len(table.names):
            raise DataError(
                f"it has no column {key}. Counted from 0, its columns are {format_list(table.names)}"
            )
        return key
    found = [column for column, name in enumerate(table.names) if name == key] or [
        column for column, name in enumerate(table.names) if _plain(name) == _plain(key)
    ]
    if not found:
        raise DataError(f"it has no column {key!r}. {suggest_name(key, table.names).rstrip('.')}")
    if len(found) > 1:
        raise DataError(f"its columns {format_list(found)} are each headed {key!r}. Give the number of one")
    return found[0]


def read_head(table: ArrowColumns) -> list[list[str]]:
    """The first cells of each column, as text."""
    heads = (column[: sheet.ROWS_LOOKED_AT].to_pylist() for column in table.columns)
    return [["" if cell is None else str(cell) for cell in head] for head in heads]


def infer_columns(table: ArrowColumns, pick: PickImages) -> Columns:
    head = read_head(table)
    images = pick(cell for column in head[:_COLUMNS_LOOKED_AT] for cell in column)
    hits = [[cell for cell in dict.fromkeys(column) if cell in images] for column in head]
    if not any(hits):
        raise DataError(f"none of its columns {format_list(table.names)} names an image in the folder")
    is_headed = not all(map(_UNHEADED.fullmatch, table.names))
    words = [_plain(name) for name in table.names]

    def key(column: int) -> str | int:
        return table.names[column] if is_headed and table.names[column] else column

    def merit(column: int) -> tuple[bool, int, int]:
        # Numbered files match any column of small numbers, so extensions and headings come before counts.
        is_other = _ROW_NUMBER.fullmatch(words[column]) or _rank(words[column], _LABEL) < 2
        return (
            any(map(_is_file_name, hits[column])),
            -3 if is_other else -_rank(words[column], _FILE),
            len(hits[column]),
        )

    file = max((column for column, cells in enumerate(hits) if cells), key=merit)
    others = [
        column
        for column, word in enumerate(words)
        if column != file and not _ROW_NUMBER.fullmatch(word) and any(head[column])
    ]
    if any(words[column] == "x" for column in others):  # then y is a coordinate
        words = ["x" if word == "y" else word for word in words]
    if not others:
        return Columns(key(file), None, is_certain=True)
    rank = min(_rank(words[column], _LABEL) for column in others)
    chosen = [column for column in others if _rank(words[column], _LABEL) == rank]
    if not is_headed and len(chosen) > 1:  # as Tiny-ImageNet has a box after each class
        chosen = [column for column in chosen if not all(map(_NUMBER.fullmatch, head[column]))] or chosen
    is_certain = rank < 2 or (not is_headed and len(others) == 1)
    columns = Columns(key(file), key(chosen[-1]), None, is_certain)
    # Row numbers headed `id` name numbered images just as well as the column that is meant to.
    rivals = [
        each
        for each in others
        if each not in chosen and len(hits[each]) >= len(hits[file]) > 1 and hits[each] != hits[file]
    ]
    if (
        len(chosen) > 1
        and is_headed
        and all(_FLAG.fullmatch(cell) for column in others for cell in head[column])
    ):
        return Columns(
            key(file), [table.names[column] for column in others], "it has a column for each class", True
        )
    if len(chosen) > 1:
        among = format_list(table.names) if is_headed else f"{len(words)} with no headings"
        return columns._replace(
            problem=f"it is not clear which column has the labels, among {among}. Head that one 'label'"
        )
    if _MEASURE.fullmatch(words[chosen[0]]):
        return columns._replace(
            label=None, problem=f"its column {table.names[chosen[0]]!r} holds a measure, and no labels"
        )
    if rivals and not any(map(_is_file_name, hits[file])) and _rank(words[file], _FILE) > 0:
        both = format_list(map(key, sorted([file, *rivals])))
        return columns._replace(
            problem=f"the columns {both} each name images, but differently. Head the right one 'file'"
        )
    return columns


def has_boxes(table: ArrowColumns) -> bool:
    return (
        sum(
            bool(_MEASURE.fullmatch(word))
            for word in {*map(_plain, table.names)} - {"width", "height", "size"}
        )
        > 0
    )


def _find_headings(heads: dict[str, list[Row]], wanted: list[str]) -> tuple[str, Row | None, list[str]]:
    """The header is the first row that has them all. A space separates only where nothing else does."""
    for separator, rows in heads.items():
        for number, row in enumerate(rows):
            if {*map(_plain, wanted)} <= {*map(_plain, row.cells)}:
                return separator, row, _name_columns(separator, row, rows[number + 1 :])
    starts = [row.cells for rows in heads.values() for row in rows[:5]]
    nearest = max(starts, key=lambda cells: (len({*wanted} & {*cells}), len(cells)), default=[])
    lacking = next((name for name in wanted if _plain(name) not in map(_plain, nearest)), wanted[0])
    raise DataError(
        f"it has no column {lacking!r}. {suggest_name(lacking, nearest)} If it has no headings, give numbers from 0"
    )


def _name_columns(separator: str, header: Row, body: list[Row]) -> list[str]:
    """R and CelebA put no heading over the names of the rows."""
    is_short = separator.isspace() and {len(row.cells) for row in body} == {len(header.cells) + 1}
    return [""] * is_short + header.cells


def _find_images(
    heads: dict[str, list[Row]], image: int | None, pick: PickImages
) -> tuple[str, Row | None, list[str]] | None:
    """The rows start below a usual header, or with the first image, or above it with one that is missing."""
    columns = range(_COLUMNS_LOOKED_AT) if image is None else [image]
    images = pick({row.cell(column) for rows in heads.values() for row in rows for column in columns} - {""})

    def count(separator: str, column: int) -> tuple[int, bool]:
        cells = [row.cell(column) for row in heads[separator] if row.cell(column) in images]
        is_split = any(len(row.cells) > 1 for row in heads[separator] if row.cell(column) in images)
        return len({*cells}), is_split and separator != " "

    places = [(separator, column) for separator in heads for column in columns]
    separator, column = max(places, key=lambda place: count(*place), default=(",", 0))
    if not (hits := [row for row in heads.get(separator, ()) if row.cell(column) in images]):
        return None
    rows = heads[separator]
    start = rows.index(hits[0])
    for number, row in reversed([*enumerate(rows[: start + 1])]):
        words = [_plain(cell) for cell in row.cells]
        kinds = sum(any(_rank(word, kind) < 2 for word in words) for kind in (_FILE, _LABEL))
        is_wide = len(row.cells) >= min(len(hits[-1].cells), 2)
        if is_wide and kinds > (number == start) and not _is_file_name(row.cell(column)):
            return separator, row, _name_columns(separator, row, rows[number + 1 :])
    first, values = hits[0], {cell for row in hits for cell in row.cells if cell}

    def is_data(row: Row) -> bool:
        looks_like_it = re.search(r"[\d/\\]", row.cell(column)) or not values.isdisjoint(row.cells)
        return _is_file_name(row.cell(column)) or bool(looks_like_it and len(row.cells) == len(first.cells))

    start = next(number for number, row in enumerate(rows) if number == start or is_data(row))
    above = rows[start - 1] if start else None
    names = _name_columns(separator, above, rows[start:]) if above else []
    if above and (len(above.cells) > 1 or len(first.cells) == 1) and len(names) >= len(first.cells):
        return separator, above, names
    width = len(first.cells) if separator == " " else first.width
    return separator, above, [f"column_{number}" for number in range(width)]


def _is_file_name(cell: str) -> bool:
    return cell.lower().endswith(RAW_EXTENSIONS)


def _plain(heading: str) -> str:
    """Without what differs from one typist to the next."""
    return re.sub(r"[\s_:.-]+", "", heading.casefold())


def _rank(word: str, patterns: tuple[str, ...]) -> int:
    return next((rank for rank, each in enumerate(patterns) if re.fullmatch(each, word)), len(patterns))
