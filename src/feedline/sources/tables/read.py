"""Reading one split of a table: for `fl.from_table`, for `fl.image_folder(labels=)`, and Hugging Face's metadata."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.core.errors import DataError, format_list
from feedline.core.spec import Array
from feedline.io import tables, text
from feedline.io.tables import TEXT, ArrowColumns, as_text, to_mask
from feedline.sources.folders.table import StringArray
from feedline.sources.names import parse_name
from feedline.sources.paths import (
    Missing,
    MissingFiles,
    PathLike,
    make_absolute,
    name_file_in_errors,
    require_path,
)
from feedline.sources.splits import (
    find_training_folder,
    find_training_path,
    list_training_classes,
    share_classes,
)
from feedline.sources.tables.columns import LabelKey, find_column, infer_columns, parse_table
from feedline.sources.tables.image_root import ImageRoot, to_string_array
from feedline.sources.tables.labels import (
    are_one_to_one,
    encode_labels,
    infer_type,
    read_labels,
    refuse_boxes,
)
from feedline.sources.tables.rows import ListedTable, find_split_column, make_table, select_split
from feedline.sources.tree import Folder, read_table_file

_FILE_NAME_HEADER = re.compile(r"(\w+_)?file_name", re.IGNORECASE)


def read_table(
    source: Any,
    root: ImageRoot,
    image: str | int,
    label: LabelKey,
    classes: Sequence[str] | None,
    split: str | None,
    missing: Missing,
    encoding: str | None,
    keep: Sequence[str],
) -> tuple[ListedTable, Sequence[str] | None]:
    """Read a table whose columns the user has named, and its classes. `source` is a `Path` or a frame."""
    file = source if isinstance(source, Path) else None
    table = (
        parse_table(read_table_file(file), encoding, root.pick_images, image, label)
        if file
        else tables.from_frame(source)
    )
    table, training_rows = select_split(table, label, split)
    training = None
    if label is not None and not classes:
        training = _find_training_classes(training_rows, file, root, encoding, image, label)
    return make_table(table, root, image, label, classes, training, missing, keep)


def read_label_file(
    path: PathLike,
    folder: Folder,
    classes: Sequence[str] | None,
    extensions: tuple[str, ...],
    split: str | None,
    missing: Missing,
    encoding: str | None,
) -> tuple[StringArray, Array, Sequence[str] | None]:
    """Read the images, labels and classes of a table whose two columns are inferred. Its others are ignored."""
    is_in_archive = Folder.from_path(make_absolute(path).parent) and folder.archive
    file = make_absolute(path) if is_in_archive else require_path(path, "a CSV of labels")
    root, column_arguments = ImageRoot(folder, extensions), "image=COLUMN, label=COLUMN"
    with name_file_in_errors(file):
        try:
            table = parse_table(read_table_file(file), encoding, root.pick_images)
            image, label, problem, _ = infer_columns(table, root.pick_images)
            column_arguments = f"image={image!r}" if label is None else f"image={image!r}, label={label!r}"
            if problem:
                raise DataError(problem)
            if not split and (column := find_split_column(table, label)) and column.divides_rows:
                raise DataError(
                    f'its column {column.header!r} names splits, whose rows must not mix. Pass split="train" or "all"'
                )
            table, training_rows = select_split(table, label, split)
            rows, paths = root.locate_images(table, image, missing)
            if label is None:
                cells, rows = root.get_class_folders(paths), None
                if pc.any(pc.equal(cells, "")).as_py():
                    raise DataError(
                        "it has no column of labels, and some of its images are in no class folder"
                    )
                # Folders that the list leaves out are classes too, so that two lists agree.
                classes = classes or [child.name for child in folder.folders if child.has_images()]
            else:
                assert not isinstance(label, list)  # which comes with a problem
                cells = as_text(table.columns[find_column(table, label)], str(label))
            if classes is None:
                refuse_boxes(cells, table.describe_row)
            training = None
            if not classes:
                training = _find_training_classes(training_rows, file, root, encoding, None, label)
            labels, classes = encode_labels(cells, classes, table.describe_row, training)
        except MissingFiles:
            raise
        except DataError as error:
            call = f"fl.from_table({str(file)!r}, {column_arguments}, root={folder.path!r})"
            raise DataError(f"{error}. To name the columns yourself, call {call}") from error.__cause__
    return to_string_array(paths), labels if rows is None else labels[rows], classes


def _find_training_classes(
    training_rows: ArrowColumns | None,
    file: Path | None,
    root: ImageRoot,
    encoding: str | None,
    image: str | int | None,
    label: LabelKey,
) -> Sequence[str] | None:
    """Find the classes that a held-out split shares. `image` is None if the columns were inferred.

    They are those of the table's own training rows, or else of the training table beside it, or else of the
    training split's class folders.
    """
    if training_rows:
        return read_labels(training_rows, label, None)[1]
    if not file:
        return None
    if training_file := find_training_path(file):
        with suppress(DataError):  # a table that cannot be read this way has no numbering to share
            training_root = ImageRoot(find_training_folder(root.folder) or root.folder, root.extensions)
            named_label = None if image is None else label
            table = parse_table(
                read_table_file(training_file), encoding, training_root.pick_images, image, named_label
            )
            return read_labels(table, label, None)[1]
    return list_training_classes(root.folder) or None


def read_metadata(
    file: str, folder: Folder, missing: Missing, encoding: str | None
) -> tuple[ListedTable, Sequence[str] | None]:
    """Read Hugging Face's `metadata` table, and its classes. It lies in `folder`, or above all the splits."""
    root, training, classes = ImageRoot(folder), None, None
    if training_folder := find_training_folder(folder):
        training_file = training_folder.find_file(os.path.basename(file).lower())
        if training_file or not folder.contains(file):
            _, training = read_metadata(
                training_file.path if training_file else file, training_folder, "skip", encoding
            )
    with name_file_in_errors(file):
        table, image = _read_rows_below(file, root, encoding)
        label = _find_label_column(table)
        column = None if parse_name(folder.name).split else find_split_column(table, label)
        if column and column.divides_rows:
            raise DataError(
                f"its column {column.header!r} names splits, whose rows must not mix. Choose one with "
                f'fl.from_table({file!r}, image="file_name", label=..., split="train")'
            )
        if joined := _join_to_class_folders(table, image, label, root, training, missing):
            table, label = joined, len(table.names)
            classes = share_classes([child.name for child in folder.folders], training)
        return make_table(table, root, image, label, classes, training, missing)


def _read_rows_below(file: str, root: ImageRoot, encoding: str | None) -> tuple[ArrowColumns, int]:
    """Return the rows whose images lie below `root`, with their paths made relative to it, and the paths' column."""
    content = read_table_file(file)
    if isinstance(table := tables.parse_table(content, encoding), str):
        headers = [
            cell for rows in text.read_first_rows(table).values() for row in rows for cell in row.cells
        ]
        table = parse_table(content, encoding, root.pick_images, _find_file_header(headers))
    image = table.names.index(_find_file_header(table.names))
    prefix = os.path.join(root.folder.path, "")[len(os.path.dirname(file)) + 1 :].replace(os.sep, "/")
    paths = pc.replace_substring(as_text(table.columns[image], "file_name"), "\\", "/")
    paths = pc.replace_substring_regex(paths, r"^\./", "")
    columns = [*table.columns]
    columns[image] = pc.utf8_slice_codeunits(paths, len(prefix))
    return replace(table, columns=columns).take(np.flatnonzero(to_mask(pc.starts_with(paths, prefix)))), image


def _find_file_header(headers: list[str]) -> str:
    if not (matches := [*filter(_FILE_NAME_HEADER.fullmatch, headers)]):
        raise DataError(f"it has no column 'file_name' among {format_list(headers)}. See fl.from_table")
    return min(matches, key=lambda header: header.lower() != "file_name")


def _find_label_column(table: ArrowColumns) -> int | None:
    """Find a column `label` that holds classes. Scores, lists and a test set's blanks stay ordinary columns."""
    for column in (column for column, name in enumerate(table.names) if name.lower() == "label"):
        cells = infer_type(table.columns[column]) if table.separator else table.columns[column]
        if pa.types.is_integer(cells.type) and (pc.min(cells).as_py() or 0) >= 0 and cells.null_count == 0:
            return column
        if cells.type == TEXT and cells.null_count == 0 and not to_mask(pc.equal(cells, "")).any():
            return column
    return None


def _join_to_class_folders(
    table: ArrowColumns,
    image: int,
    label: int | None,
    root: ImageRoot,
    training: Sequence[str] | None,
    missing: Missing,
) -> ArrowColumns | None:
    """Return a row for each image in a class folder, with the table's columns and then the folder's name.

    Return None if there are no class folders, or the table contradicts them.
    """
    folders = root.get_class_folders(root.paths)
    is_in_folder = pc.not_equal(folders, "")
    paths, folders = root.paths.view(TEXT).filter(is_in_folder), folders.filter(is_in_folder)
    names = folders.unique().to_pylist()
    # A lone folder is an ordinary `images`, unless it is a class of the training split.
    if not names or (len(names) == 1 and names[0] not in (training or ())):
        return None
    kept, listed = root.locate_images(table, image, missing)
    table, listed = table if kept is None else table.take(kept), listed.view(TEXT)
    rows = to_mask(pc.index_in(paths, listed).fill_null(-1))
    unlisted = paths.filter(rows < 0)
    if any(to_mask(pc.is_in(cells, unlisted)).any() for cells in table.columns if cells.type == TEXT):
        return None  # the other folders hold targets, such as masks
    joined, has_repeats = table.take(rows), len(listed.unique()) < len(listed)
    if has_repeats and label is None:
        raise DataError(
            "it has several rows for one image, and no labels but the class folders. For its rows, use fl.from_table. "
            "For a row an image, use fl.image_folder"
        )
    if has_repeats or (label is not None and not are_one_to_one(folders, joined.columns[label])):
        return None
    columns = [*joined.columns, folders]
    columns[image] = paths
    return replace(joined, names=[*joined.names, ""], columns=columns)
