"""Inferring a table's separator and header, and which of its columns hold the files and the labels."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import pyarrow.compute as pc

from feedline.core.errors import DataError, format_list, suggest_name
from feedline.io import tables
from feedline.io.tables import ArrowColumns
from feedline.io.text import SNIFFED_ROWS, Row, format_first_rows, read_first_rows
from feedline.sources.paths import RAW_EXTENSIONS

LabelKey: TypeAlias = str | int | Sequence[str | int] | None
"""The argument `label` of `from_table`: a column's header or number, or a list of those."""
PickImages: TypeAlias = Callable[[Iterable[str]], set[str]]
"""Returns those of some cells that name images."""

_MAX_COLUMNS_TRIED = 50
# Patterns for normalised headers. In each pair, the first is the better match.
_FILE_HEADERS = r"(image|img|photo|picture)?(file)?(name|path|id)?s?(?<=...)|fname", r"id|idcode"
_LABEL_HEADERS = (
    r"labels?",
    r"(label|class|category|target)(es|name|id)?|findinglabels|breed|species|diagnosis|level|dx|y",
)
_NO_MATCH = 2
"""The rank of a header that matches neither pattern of a pair."""
_ROW_NUMBER_HEADER = re.compile(r"|unnamed\d+|index|idx|row|no")
_MEASURE_HEADER = re.compile(r"x|[xy]([012]|min|max|cent(er|re))|c[xy]|left|top|width|height|size|bbox")
_GENERATED_HEADER = re.compile(r"column_\d+")
_FLAG = re.compile(r"(?i)-?[01](\.0*)?(e[-+]?0+)?")
_NUMBER = re.compile(r"-?[\d.]+")


class InferredColumns(NamedTuple):
    """What `from_table` would take as `image` and `label`."""

    image: str | int
    label: str | int | list[str] | None
    """It is None for a bare list of images."""
    problem: str | None = None
    """Why these are only the likeliest columns."""
    is_certain: bool = False
    """Whether the labels are headed as such, or are all that a list holds besides its files."""


class _Dialect(NamedTuple):
    separator: str
    last_skipped: Row | None
    """The row just above the data, which is the header if there is one."""
    names: list[str]


def parse_table(
    content: bytes,
    encoding: str | None,
    pick_images: PickImages,
    image: str | int | None = None,
    label: LabelKey = None,
) -> ArrowColumns:
    """Parse a table in any format. Text is split where that brings out the named headers, or else the most images."""
    if not isinstance(text := tables.parse_table(content, encoding), str):
        return text
    first_rows = read_first_rows(text)
    if headers := [key for key in (image, *_list_keys(label)) if isinstance(key, str)]:
        separator, last_skipped, names = _find_dialect_by_headers(first_rows, headers)
    elif dialect := _find_dialect_by_images(
        first_rows, image if isinstance(image, int) else None, pick_images
    ):
        separator, last_skipped, names = dialect
    else:
        problem = "no column names an image" if image is None else f"its column {image} names no image"
        advice = "" if image is None else ", and count columns from 0"
        raise DataError(
            f"{problem} in the folder. It starts {format_first_rows(text)}. Check that the two belong together{advice}"
        )
    # In a list with no header, a name may be followed by a label that has spaces.
    may_be_ragged = image is None and separator == " " and _GENERATED_HEADER.fullmatch(names[0])
    try:
        table = tables.parse_csv(text, separator, last_skipped, names)
        is_ragged = may_be_ragged and len(names) > 2 and pc.any(pc.equal(table.columns[-1], "")).as_py()
    except DataError:
        if not may_be_ragged:
            raise
        is_ragged = True
    if is_ragged:
        table = tables.parse_csv(
            re.sub(r"(?m)^ *(\S+) +", "\\1\t", text), "\t", last_skipped, ["column_0", "column_1"]
        )
    tables.refuse_stray_quotes(text, separator, table)
    return table


def infer_columns(table: ArrowColumns, pick_images: PickImages) -> InferredColumns:
    """Choose the columns of files and of labels, by the headers and the first rows."""
    head = read_head(table)
    images = pick_images(cell for column in head[:_MAX_COLUMNS_TRIED] for cell in column)
    hits = [[cell for cell in dict.fromkeys(column) if cell in images] for column in head]
    if not any(hits):
        raise DataError(f"none of its columns {format_list(table.names)} names an image in the folder")
    has_header = not all(map(_GENERATED_HEADER.fullmatch, table.names))
    headers = [_normalize(name) for name in table.names]

    def get_key(column: int) -> str | int:
        return table.names[column] if has_header and table.names[column] else column

    def score_as_files(column: int) -> tuple[bool, int, int]:
        # Numbered files match any column of small numbers, so extensions and headers come before counts.
        header = headers[column]
        is_something_else = _ROW_NUMBER_HEADER.fullmatch(header) or _rank(header, _LABEL_HEADERS) < _NO_MATCH
        rank = _NO_MATCH + 1 if is_something_else else _rank(header, _FILE_HEADERS)
        return any(map(_is_file_name, hits[column])), -rank, len(hits[column])

    file = max((column for column, cells in enumerate(hits) if cells), key=score_as_files)
    others = [
        column
        for column, header in enumerate(headers)
        if column != file and not _ROW_NUMBER_HEADER.fullmatch(header) and any(head[column])
    ]
    if not others:
        return InferredColumns(get_key(file), None, is_certain=True)
    if any(headers[column] == "x" for column in others):  # then y is a coordinate
        headers = ["x" if header == "y" else header for header in headers]
    best_rank = min(_rank(headers[column], _LABEL_HEADERS) for column in others)
    labels = [column for column in others if _rank(headers[column], _LABEL_HEADERS) == best_rank]
    if not has_header and len(labels) > 1:  # as Tiny-ImageNet has a box after each class
        labels = [column for column in labels if not all(map(_NUMBER.fullmatch, head[column]))] or labels
    is_certain = best_rank < _NO_MATCH or (not has_header and len(others) == 1)
    inferred = InferredColumns(get_key(file), get_key(labels[-1]), None, is_certain)
    are_flags = all(_FLAG.fullmatch(cell) for column in others for cell in head[column])
    if len(labels) > 1 and has_header and are_flags:
        flag_columns = [table.names[column] for column in others]
        return InferredColumns(get_key(file), flag_columns, "it has a column for each class", True)
    if len(labels) > 1:
        among = format_list(table.names) if has_header else f"{len(headers)} with no headings"
        return inferred._replace(
            problem=f"it is not clear which column has the labels, among {among}. Head that one 'label'"
        )
    if _MEASURE_HEADER.fullmatch(headers[labels[0]]):
        return inferred._replace(
            label=None, problem=f"its column {table.names[labels[0]]!r} holds a measure, and no labels"
        )
    # Row numbers headed `id` name numbered images just as well as the column that is meant to.
    alternatives = [
        column
        for column in others
        if column not in labels and len(hits[column]) >= len(hits[file]) > 1 and hits[column] != hits[file]
    ]
    if alternatives and not any(map(_is_file_name, hits[file])) and _rank(headers[file], _FILE_HEADERS) > 0:
        keys = format_list(map(get_key, sorted([file, *alternatives])))
        return inferred._replace(
            problem=f"the columns {keys} each name images, but differently. Head the right one 'file'"
        )
    return inferred


def find_column(table: ArrowColumns, key: str | int) -> int:
    """Return the index of the column with this number or header, or else with a header that is spelled nearly so."""
    if isinstance(key, int):
        if key >= len(table.names):
            raise DataError(
                f"it has no column {key}. Counted from 0, its columns are {format_list(table.names)}"
            )
        return key
    matches = [column for column, name in enumerate(table.names) if name == key] or [
        column for column, name in enumerate(table.names) if _normalize(name) == _normalize(key)
    ]
    if not matches:
        raise DataError(f"it has no column {key!r}. {suggest_name(key, table.names).rstrip('.')}")
    if len(matches) > 1:
        raise DataError(f"its columns {format_list(matches)} are each headed {key!r}. Give the number of one")
    return matches[0]


def find_label_columns(table: ArrowColumns, label: LabelKey) -> list[int]:
    return [find_column(table, key) for key in _list_keys(label)]


def read_head(table: ArrowColumns) -> list[list[str]]:
    """Return the first cells of each column, as text."""
    columns = (column[:SNIFFED_ROWS].to_pylist() for column in table.columns)
    return [["" if cell is None else str(cell) for cell in cells] for cells in columns]


def has_boxes(table: ArrowColumns) -> bool:
    """Whether some header is that of a coordinate. An image's own size does not count."""
    return any(map(_MEASURE_HEADER.fullmatch, {*map(_normalize, table.names)} - {"width", "height", "size"}))


def _list_keys(label: LabelKey) -> Sequence[str | int]:
    return [label] if isinstance(label, str | int) else label or []


def _find_dialect_by_headers(first_rows: dict[str, list[Row]], headers: list[str]) -> _Dialect:
    """Take the first row that has all the headers. A space is the separator only if nothing else works."""
    for separator, rows in first_rows.items():
        for number, row in enumerate(rows):
            if {*map(_normalize, headers)} <= {*map(_normalize, row.cells)}:
                return _Dialect(separator, row, _name_columns(separator, row, rows[number + 1 :]))
    top_rows = [row.cells for rows in first_rows.values() for row in rows[:5]]
    nearest = max(top_rows, key=lambda cells: (len({*headers} & {*cells}), len(cells)), default=[])
    absent = next((name for name in headers if _normalize(name) not in map(_normalize, nearest)), headers[0])
    raise DataError(
        f"it has no column {absent!r}. {suggest_name(absent, nearest)} If it has no headings, give numbers from 0"
    )


def _find_dialect_by_images(
    first_rows: dict[str, list[Row]], image: int | None, pick_images: PickImages
) -> _Dialect | None:
    """Take the separator under which a column names the most images, or return None if none names any.

    The data starts below a usual header, or at the first image, or above that with an image that is missing.
    """
    columns = range(_MAX_COLUMNS_TRIED) if image is None else [image]
    images = pick_images(
        {row.cell(column) for rows in first_rows.values() for row in rows for column in columns} - {""}
    )

    def list_image_rows(separator: str, column: int) -> list[Row]:
        return [row for row in first_rows.get(separator, ()) if row.cell(column) in images]

    def score(separator: str, column: int) -> tuple[int, bool]:
        rows = list_image_rows(separator, column)
        return len({row.cell(column) for row in rows}), separator != " " and any(
            len(row.cells) > 1 for row in rows
        )

    options = [(separator, column) for separator in first_rows for column in columns]
    separator, column = max(options, key=lambda option: score(*option), default=(",", 0))
    if not (image_rows := list_image_rows(separator, column)):
        return None
    rows, first = first_rows[separator], image_rows[0]
    start = rows.index(first)
    for number, row in reversed([*enumerate(rows[: start + 1])]):
        headers = [_normalize(cell) for cell in row.cells]
        has_file, has_label = (
            any(_rank(header, patterns) < _NO_MATCH for header in headers)
            for patterns in (_FILE_HEADERS, _LABEL_HEADERS)
        )
        # A row that itself seems to name an image needs both kinds of header.
        is_header = has_file and has_label if number == start else has_file or has_label
        is_wide = len(row.cells) >= min(len(image_rows[-1].cells), 2)
        if is_header and is_wide and not _is_file_name(row.cell(column)):
            return _Dialect(separator, row, _name_columns(separator, row, rows[number + 1 :]))
    values = {cell for row in image_rows for cell in row.cells if cell}

    def is_data(row: Row) -> bool:
        is_similar = re.search(r"[\d/\\]", row.cell(column)) or not values.isdisjoint(row.cells)
        return _is_file_name(row.cell(column)) or bool(is_similar and len(row.cells) == len(first.cells))

    start = next(number for number, row in enumerate(rows) if number == start or is_data(row))
    above = rows[start - 1] if start else None
    names = _name_columns(separator, above, rows[start:]) if above else []
    if above and (len(above.cells) > 1 or len(first.cells) == 1) and len(names) >= len(first.cells):
        return _Dialect(separator, above, names)
    width = len(first.cells) if separator == " " else first.width
    return _Dialect(separator, above, [f"column_{number}" for number in range(width)])


def _name_columns(separator: str, header: Row, body: list[Row]) -> list[str]:
    """Return a name for every column. R and CelebA put no header over the names of the rows."""
    is_short = separator.isspace() and {len(row.cells) for row in body} == {len(header.cells) + 1}
    return ["", *header.cells] if is_short else [*header.cells]


def _is_file_name(cell: str) -> bool:
    return cell.lower().endswith(RAW_EXTENSIONS)


def _normalize(header: str) -> str:
    """Remove the case, spaces and punctuation that differ from one typist to the next."""
    return re.sub(r"[\s_:.-]+", "", header.casefold())


def _rank(header: str, patterns: tuple[str, str]) -> int:
    return next((rank for rank, pattern in enumerate(patterns) if re.fullmatch(pattern, header)), _NO_MATCH)
