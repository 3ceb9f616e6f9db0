"""A Hugging Face image folder: images beside a `metadata.csv`, `.jsonl` or `.parquet`."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.core.errors import DataError, listing
from feedline.formats import grid, sheet
from feedline.formats.grid import TEXT, Cells, Grid, as_text, flags
from feedline.sources.missing import Missing
from feedline.sources.paths import naming
from feedline.sources.splits import find_training_twin, share_classes
from feedline.sources.tables.columns import parse_table
from feedline.sources.tables.listed import ListedTable, locate_images, read_rows
from feedline.sources.tables.root import Root
from feedline.sources.tables.sides import typed
from feedline.sources.tree import Folder, read_table_file

_FILE = re.compile(r"(\w+_)?file_name", re.IGNORECASE)


def read_metadata(
    file: str, folder: Folder, missing: Missing, encoding: str | None
) -> tuple[ListedTable, Sequence[str] | None]:
    """With the classes. `file` lies in `folder`, or above it and serves every split."""
    root, training, classes = Root(folder), None, None
    if (twin := find_training_twin(folder.path)) and (beside := Folder.at(twin)):
        own = beside.file(os.path.basename(file).lower())
        if own or not folder.holds(file):
            training = read_metadata(own.path if own else file, beside, "skip", encoding)[1]
    with naming(file):
        table, image = _read_own_rows(file, root, encoding)
        label = _find_label_column(table)
        if in_folders := _join_to_class_folders(table, image, label, root, training, missing):
            table, label = in_folders, len(table.names)
            classes = share_classes([each.name for each in folder.folders], training)
        return read_rows(table, root, image, label, classes, training, missing)


def _read_own_rows(file: str, root: Root, encoding: str | None) -> tuple[Grid, int]:
    """The rows that are `root`'s, with paths from there, and the column of those."""
    if isinstance(table := grid.load(content := read_table_file(file), encoding), str):
        headings = [cell for rows in sheet.heads(table).values() for row in rows for cell in row.cells]
        table = parse_table(content, encoding, _find_file_heading(headings), (), root.pick_images)
    image = table.names.index(_find_file_heading(table.names))
    way = os.path.join(root.folder.path, "")[len(os.path.dirname(file)) + 1 :].replace(os.sep, "/")
    cells = pc.replace_substring(as_text(table.columns[image], "file_name"), "\\", "/")
    cells = pc.replace_substring_regex(cells, r"^\./", "")
    columns = [*table.columns]
    columns[image] = pc.utf8_slice_codeunits(cells, len(way))
    return replace(table, columns=columns).take(np.flatnonzero(flags(pc.starts_with(cells, way)))), image


def _find_file_heading(headings: list[str]) -> str:
    if not (found := [*filter(_FILE.fullmatch, headings)]):
        raise DataError(f"it has no column 'file_name' among {listing(headings)}. See fl.from_table")
    return min(found, key=lambda heading: heading.lower() != "file_name")


def _find_label_column(table: Grid) -> int | None:
    """One headed `label` that holds classes. Scores, lists and a test set's blanks come along as they are."""
    for column in (column for column, name in enumerate(table.names) if name.lower() == "label"):
        cells = typed(table.columns[column]) if table.separator else table.columns[column]
        if pa.types.is_integer(cells.type) and (pc.min(cells).as_py() or 0) >= 0 and cells.null_count == 0:
            return column
        if cells.type == TEXT and cells.null_count == 0 and not flags(pc.equal(cells, "")).any():
            return column
    return None


def _join_to_class_folders(
    table: Grid, image: int, label: int | None, root: Root, training: Sequence[str] | None, missing: Missing
) -> Grid | None:
    """The rows and labels that class folders give, with the table's columns, unless the table contradicts them."""
    folders = root.name_folders(root.paths)
    is_inside = pc.not_equal(folders, "")
    paths, folders = root.paths.view(TEXT).filter(is_inside), folders.filter(is_inside)
    names = folders.unique().to_pylist()
    # A lone folder is an ordinary `images`, unless it is a class of the training split.
    if not names or (len(names) == 1 and names[0] not in (training or ())):
        return None
    kept, listed = locate_images(table, root, image, missing)
    table, listed = table if kept is None else table.take(kept), listed.view(TEXT)
    rows = flags(pc.index_in(paths, listed).fill_null(-1))
    unlisted = paths.filter(rows < 0)
    if any(flags(pc.is_in(cells, unlisted)).any() for cells in table.columns if cells.type == TEXT):
        return None  # the other folders hold partners, such as masks
    joined = table.take(rows)
    if len(listed.unique()) < len(listed) and label is None:
        raise DataError(
            "it has several rows for one image, and no labels but the class folders. For its rows, use fl.from_table. "
            "For a row an image, use fl.image_folder"
        )
    if len(listed.unique()) < len(listed) or (
        label is not None and not are_one_to_one(folders, joined.columns[label])
    ):
        return None
    columns = [*joined.columns, folders]
    columns[image] = paths
    return replace(joined, names=[*joined.names, ""], columns=columns)


def are_one_to_one(folders: Cells, labels: Cells) -> bool:
    pairs = (
        pa.table({"folder": folders, "label": labels}).drop_null().group_by(["folder", "label"]).aggregate([])
    )
    return len(pairs) == len(pairs["folder"].unique()) == len(pairs["label"].unique())
