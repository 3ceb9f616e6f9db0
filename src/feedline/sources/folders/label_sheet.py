"""A table of file and label, matched to the images in a folder."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.formats import grid, sheet
from feedline.formats.grid import Cells, Grid, as_text, flags
from feedline.formats.sheet import Row
from feedline.sources.folders import label_columns
from feedline.sources.folders.label_columns import Columns, Unclear
from feedline.sources.folders.label_lookup import Lookup, names_of
from feedline.sources.folders.label_values import labels_of
from feedline.sources.folders.table import Names
from feedline.sources.labels import judge
from feedline.sources.paths import naming

_WITH_BOX = r"^(\S+\s+)?(-?[\d.]+\s+){3}-?[\d.]+(\s|$)"


def read_labels(
    path: Path, top: Path, images: Names, classes: Sequence[str] | None
) -> tuple[Array, Names, Array, Sequence[str]]:
    """For each row of the table, its place in `images`, its name there and its label; and the classes."""
    columns, is_settled, lookup = None, classes is not None, Lookup(top, images)
    with naming(path):
        try:
            content = grid.load(path)
            columns = _columns(content, lookup)
            if isinstance(content, str):
                content = grid.of_text(content, columns.separator, columns.heading, [""] * columns.width)
            rows = lookup.rows(as_text(content.columns[columns.file], "of files"), content.place)
            if columns.label is None:
                labels, classes = _by_folder(lookup, rows, content, classes)
            else:
                cells = as_text(content.columns[columns.label], str(columns.key(columns.label)))
                if classes is None:
                    _refuse_boxes(cells, content)
                labels, classes = labels_of(cells, classes, content.place)
        except DataError as error:
            likeliest = error.columns if isinstance(error, Unclear) else columns
            raise DataError(f"{error}. {_explicit_call(path, top, likeliest)}") from error.__cause__
    if not is_settled:
        heading = None if columns.label is None else str(columns.key(columns.label))
        judge(path, labels, classes, remedy=_explicit_call(path, top, columns), column=heading)
    return rows, names_of(pc.replace_substring(lookup.paths.take(rows), "/", os.sep)), labels, classes


def _columns(content: Grid | str, lookup: Lookup) -> Columns:
    if isinstance(content, str):
        found = label_columns.find(sheet.heads(content), lookup)
    else:
        starts = [column[: sheet.ROWS_LOOKED_AT].to_pylist() for column in content.columns]
        texts = [["" if cell is None else str(cell) for cell in row] for row in zip(*starts, strict=True)]
        rows = [Row(line, cells) for line, cells in enumerate(texts, 1)]
        found = label_columns.find({",": rows}, lookup, Row(0, content.names))
    if found:
        return found
    start = sheet.start_of(content if isinstance(content, str) else ",".join(content.names))
    raise DataError(
        f"it has no row with both a label and the name of an image in the folder. It starts {start}. "
        "Check that the folder and the table belong together"
    )


def _by_folder(
    lookup: Lookup, rows: Array, table: Grid, classes: Sequence[str] | None
) -> tuple[Array, Sequence[str]]:
    """Folders that the list leaves out are classes too, so that the lists of two splits agree."""
    folders = lookup.folders(rows)
    for row in np.flatnonzero(flags(pc.equal(folders, "")))[:1].tolist():
        raise DataError(
            f"it has no row with both a label and an image, and that of {table.place(row)} is in no class folder"
        )
    if classes is None:
        classes = sorted(filter(None, names_of(lookup.folders(np.arange(len(lookup.paths))).unique())))
    return labels_of(folders, classes, table.place)


def _refuse_boxes(cells: Cells, table: Grid) -> None:
    distinct = cells.unique()
    for text in distinct.filter(pc.match_substring_regex(distinct, _WITH_BOX))[:1].to_pylist():
        raise DataError(
            f"{table.place(pc.index(cells, text).as_py())} has the label {text[:60]!r}, which holds a box or "
            "other numbers. Give the class a column of its own, in the file or in a frame"
        )


def _explicit_call(path: Path, top: Path, columns: Columns | None) -> str:
    named = "image=COLUMN, label=COLUMN"
    if columns:
        label = "" if columns.label is None else f", label={columns.key(columns.label)!r}"
        named = f"image={columns.key(columns.file)!r}{label}"
    return f"To name the columns yourself, call fl.from_table({str(path)!r}, {named}, root={str(top)!r})"
