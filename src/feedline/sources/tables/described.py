"""The rows of a Hugging Face image folder, or of one of its splits."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.core.errors import DataError, listing, warn
from feedline.formats import grid, sheet
from feedline.formats.grid import TEXT, Cells, Grid, as_text, flags
from feedline.sources.folders.label_lookup import have_extensions
from feedline.sources.labels import judge
from feedline.sources.paths import naming
from feedline.sources.tables import layout
from feedline.sources.tables.listed import ListedTable, Root, of_grid
from feedline.sources.tables.sides import typed

_FILE = re.compile(r"(\w+_)?file_name", re.IGNORECASE)


def described(
    file: Path, folder: str, classes: Sequence[str] | None
) -> tuple[ListedTable, Sequence[str] | None]:
    """With the classes. `file` lies in `folder`, or just above it and serves every split."""
    root, is_settled = Root(folder), classes is not None
    call = f"fl.from_table({str(file)!r}, image='file_name', label=COLUMN)"
    with naming(file):
        try:
            table, image = _read(file, root)
            label = _label_column(table)
            if in_folders := _in_class_folders(table, image, label, root, classes):
                table, label = in_folders, len(table.names)
                classes = classes or [each.name for each in root.scan.folders]
            elif (unlisted := len(root.lookup.paths) - _count_named(table)) > 0:
                warn(f"Skipped {unlisted:,} file(s) in {root.path}, which {file.name} does not list")
            rows, found = of_grid(table, root, image, label, None if label is None else classes)
        except DataError as error:
            raise DataError(f"{error}. To name the columns yourself, call {call}") from error.__cause__
    if rows.labels is not None and not is_settled:
        judge(file, rows.labels, found, remedy=f"To name the columns yourself, call {call}")
    return rows, found


def _read(file: Path, root: Root) -> tuple[Grid, int]:
    """The rows that are `root`'s, with paths from there, and the column of those."""
    table = grid.load(file)
    if isinstance(table, str):
        headings = [cell for rows in sheet.heads(table).values() for row in rows for cell in row.cells]
        table = layout.parsed(table, _file_heading(headings), (), root.known)
    image = table.names.index(_file_heading(table.names))
    way = "" if file.parent == root.path else f"{root.path.name}/"
    cells = pc.replace_substring(as_text(table.columns[image], "file_name"), "\\", "/")
    cells = pc.replace_substring_regex(cells, r"^\./", "")
    rows = np.flatnonzero(flags(pc.starts_with(cells, way)))
    columns = [*table.columns]
    columns[image] = pc.utf8_slice_codeunits(cells, len(way))
    return replace(table, columns=columns).take(rows), image


def _file_heading(headings: list[str]) -> str:
    if not (found := [*filter(_FILE.fullmatch, headings)]):
        raise DataError(f"it has no column 'file_name' among {listing(headings)}")
    return min(found, key=lambda heading: heading.lower() != "file_name")


def _label_column(table: Grid) -> int | None:
    """One headed `label` that holds classes. Scores, lists and a test set's blanks come along as they are."""
    for column in (column for column, name in enumerate(table.names) if name.lower() == "label"):
        cells = typed(table.columns[column]) if table.is_text else table.columns[column]
        if pa.types.is_integer(cells.type) and (pc.min(cells).as_py() or 0) >= 0 and cells.null_count == 0:
            return column
        if cells.type == TEXT and cells.null_count == 0 and not flags(pc.equal(cells, "")).any():
            return column
    return None


def _in_class_folders(
    table: Grid, image: int, label: int | None, root: Root, classes: Sequence[str] | None
) -> Grid | None:
    """The rows and labels that class folders give, unless the table contradicts those, with its columns."""
    lookup, listed = root.lookup, table.columns[image]
    folders = lookup.folders(np.arange(len(lookup.paths)))
    is_inside = pc.not_equal(folders, "")
    paths, folders = lookup.paths.filter(is_inside), folders.filter(is_inside)
    names = folders.unique().to_pylist()
    # A lone folder is an ordinary `images`, unless it is a class of the training split.
    if not names or (len(names) == 1 and names[0] not in (classes or ())):
        return None
    if not flags(pc.is_in(listed, paths)).any():
        with suppress(DataError):  # they may be names without their folders
            listed = root.paths(listed.fill_null(""), table.place)
    rows = flags(pc.index_in(paths, listed).fill_null(-1))
    unlisted = paths.filter(rows < 0)
    if any(flags(pc.is_in(cells, unlisted)).any() for cells in table.columns if cells.type == TEXT):
        return None  # the other folders hold partners, such as masks
    joined = table.take(rows)
    if len(listed.unique()) < len(listed) or not (rows >= 0).any():
        if label is not None:
            return None
        warn(
            f"Left out the metadata of {root.path}, as it does not have one row for each image in the class "
            "folders. To read its rows instead, use fl.from_table"
        )
        joined = replace(joined, names=[""] * len(table.names))
    elif label is not None and not _agree(folders, joined.columns[label]):
        return None
    elif lost := len(table) - int((rows >= 0).sum()):
        warn(
            f"{lost:,} row(s) of the metadata of {root.path} name no image in a class folder, and are left out"
        )
    columns = [*joined.columns, folders]
    columns[image] = paths
    return replace(joined, names=[*joined.names, ""], columns=columns)


def _agree(folders: Cells, labels: Cells) -> bool:
    pairs = (
        pa.table({"folder": folders, "label": labels}).drop_null().group_by(["folder", "label"]).aggregate([])
    )
    return len(pairs) == len(pairs["folder"].unique()) == len(pairs["label"].unique())


def _count_named(table: Grid) -> int:
    """Of the files that the rows name, in any column."""
    files = [cells for cells in table.columns if cells.type == TEXT]
    return sum(len(cells.filter(have_extensions(cells.fill_null(""))).unique()) for cells in files)
