"""Tables that `fl.open` finds among images: Hugging Face's metadata, and lists of labels."""

import functools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.core.errors import DataError, format_list
from feedline.io import tables, text
from feedline.io.tables import TEXT, ArrowArray, ArrowColumns, as_text, flags
from feedline.sources.evidence import Evidence, ReaderCall, Reading, find_split_of
from feedline.sources.folders.image_folder import image_folder
from feedline.sources.matching import pick_image_names
from feedline.sources.paths import Missing, name_file_in_errors
from feedline.sources.splits import SplitView, find_training_twin, share_classes
from feedline.sources.tables.columns import (
    Columns,
    column_of,
    has_boxes,
    infer_columns,
    parse_table,
    read_head,
)
from feedline.sources.tables.labels import typed
from feedline.sources.tables.rows import ListedTable, Root, find_split_column, locate_images, read_rows
from feedline.sources.tables.source import from_table
from feedline.sources.tree import File, Folder, read_table_file

_FILE = re.compile(r"(\w+_)?file_name", re.IGNORECASE)

_MAX_WORDS_IN_A_LABEL = 5


def read_metadata(
    file: str, folder: Folder, missing: Missing, encoding: str | None
) -> tuple[ListedTable, Sequence[str] | None]:
    """With the classes. `file` lies in `folder`, or above it and serves every split."""
    root, training, classes = Root(folder), None, None
    if (twin := find_training_twin(folder.path)) and (beside := Folder.at(twin)):
        own = beside.file(os.path.basename(file).lower())
        if own or not folder.holds(file):
            training = read_metadata(own.path if own else file, beside, "skip", encoding)[1]
    with name_file_in_errors(file):
        table, image = _read_own_rows(file, root, encoding)
        label = _find_label_column(table)
        if in_folders := _join_to_class_folders(table, image, label, root, training, missing):
            table, label = in_folders, len(table.names)
            classes = share_classes([each.name for each in folder.folders], training)
        return read_rows(table, root, image, label, classes, training, missing)


def _read_own_rows(file: str, root: Root, encoding: str | None) -> tuple[ArrowColumns, int]:
    """The rows that are `root`'s, with paths from there, and the column of those."""
    if isinstance(table := tables.load(content := read_table_file(file), encoding), str):
        headings = [cell for rows in text.heads(table).values() for row in rows for cell in row.cells]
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
        raise DataError(f"it has no column 'file_name' among {format_list(headings)}. See fl.from_table")
    return min(found, key=lambda heading: heading.lower() != "file_name")


def _find_label_column(table: ArrowColumns) -> int | None:
    """One headed `label` that holds classes. Scores, lists and a test set's blanks come along as they are."""
    for column in (column for column, name in enumerate(table.names) if name.lower() == "label"):
        cells = typed(table.columns[column]) if table.separator else table.columns[column]
        if pa.types.is_integer(cells.type) and (pc.min(cells).as_py() or 0) >= 0 and cells.null_count == 0:
            return column
        if cells.type == TEXT and cells.null_count == 0 and not flags(pc.equal(cells, "")).any():
            return column
    return None


def _join_to_class_folders(
    table: ArrowColumns,
    image: int,
    label: int | None,
    root: Root,
    training: Sequence[str] | None,
    missing: Missing,
) -> ArrowColumns | None:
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


def are_one_to_one(folders: ArrowArray, labels: ArrowArray) -> bool:
    pairs = (
        pa.table({"folder": folders, "label": labels}).drop_null().group_by(["folder", "label"]).aggregate([])
    )
    return len(pairs) == len(pairs["folder"].unique()) == len(pairs["label"].unique())


class ImageList:
    """A file that names the images of a split. Making one raises `DataError` if it is no table of them."""

    def __init__(self, view: Evidence, file: File) -> None:
        self._view, self._file = view, file
        folder = view.find_image_root()
        self._has_classes = len(classes := view.list_filled(folder)) > 1
        self._own_class = next(
            (each for each in classes if self._has_classes and each.holds(file.path)), None
        )
        self._is_subset = bool(view.only or (view.split_of_file(file) and not view.has_own_images))
        self._root = Root(self._own_class or folder)
        self._table = parse_table(read_table_file(file.path), view.encoding, None, (), self._root.pick_images)
        self._columns = infer_columns(self._table, self._root.pick_images)
        image, label, _, is_certain = self._columns
        cells = self._table.columns[column_of(self._table, label)] if isinstance(label, str | int) else None
        is_constant = cells is not None and len(cells.unique()) == 1
        self._is_placeholder = view.split == "test" and is_constant and not self._is_own
        """As in a competition's sample of a submission."""
        if view.split == "test" and not is_certain:  # it has the features, and the labels are hidden
            self._columns = Columns(image, None, is_certain=True)
        elif (
            isinstance(label, str)
            and cells is not None
            and (label.lower() == "tags" or any("|" in str(cell) for cell in cells[:200]))
        ):
            self._columns = Columns(image, [label], is_certain=True)

    @functools.cached_property
    def _own_rows(self) -> tuple[ArrowColumns, ArrowArray] | None:
        """Those that name this split's images, and their paths. None if they are assigned to several splits."""
        with suppress(DataError):
            rows, paths = locate_images(self._table, self._root, self._columns.image, "skip")
            own = self._table if rows is None else self._table.take(rows)
            return None if self._mixes_splits(own) else (own, paths)
        return None

    @functools.cached_property
    def is_redundant(self) -> bool:
        return self._is_placeholder or self._is_for_training() or self._repeats_folders()

    @property
    def _is_own(self) -> bool:
        """Whether its name or its place ties it to this split."""
        view = self._view
        in_own_folder = any(view.split_of(each) and each.holds(self._file.path) for each in view.folders)
        return bool(view.only or view.split_of_file(self._file) or in_own_folder)

    def _is_for_training(self) -> bool:
        """A competition's `labels.csv` seems to name the test images too, where both splits count from 1."""
        if self._is_own or self._view.split == "train" or not self._view.has_own_images:
            return False
        bare = [
            name
            for name in read_head(self._table)[column_of(self._table, self._columns.image)]
            if "/" not in name
        ]
        own = pick_image_names(bare, self._view.image_folders)
        return bool(own and pick_image_names(own, SplitView(self._view.top, "train").image_folders))

    def _repeats_folders(self) -> bool:
        """Whether its labels are the class folders over again, or it has none and lists every image."""
        view, (image, label, _, is_certain) = self._view, self._columns
        if self._is_subset or not self._has_classes or isinstance(label, list) or not self._own_rows:
            return False
        own, paths = self._own_rows
        if label is None:
            return len(paths.unique()) >= view.image_count
        labels = own.columns[column_of(own, label)]
        if self._own_class:
            return is_certain and len(labels.unique()) == 1
        if view.split_of_file(self._file) and _are_numbered_otherwise(labels, self._root, paths):
            return False  # the other splits' lists will have its numbers, and not the folders'
        files, folders = own.columns[column_of(own, image)], self._root.name_folders(paths)
        candidates = (
            [labels]
            if is_certain
            else (each for each in own.columns if each.type == TEXT and each is not files)
        )
        return any(are_one_to_one(folders, cells) for cells in candidates)

    def make_reading(self) -> Reading:
        view, file, folder, (image, label, _, _) = self._view, self._file, self._root.folder, self._columns
        width = len(self._table.names)
        # Only `labels=` takes the rest of a line for the label, and a bare list's labels from its folders.
        is_plain = (isinstance(image, int) and isinstance(label, int) and width == 2) or (
            width == 1 and self._has_classes
        )
        # A column chooses among splits that have no folders or files of their own, and must otherwise agree with those.
        column = find_split_column(self._table, label)
        has_own = view.splits or find_split_of(file) or view.named_split
        splits = tuple(column.rows) if column and len(column.rows) > 1 else ()
        options = {"split": view.split if has_own else view.asked or "train"} if splits else {}
        if is_plain or view.top.archive:
            call = ReaderCall.of(image_folder, folder.given, labels=file.given, **options)
        else:
            labels = {} if label is None else {"label": label}
            call = ReaderCall.of(from_table, file.given, image=image, **labels, root=folder.given, **options)
        doubt = self._find_doubt()
        if column and splits and has_own and not self._own_rows:
            doubt = f"goes by the column {column.heading!r}, which gives other splits than the folders or files do"
        own = self._own_class or view.top
        return Reading(
            "table",
            call,
            [own],
            [file],
            splits=None if has_own else splits or None,
            is_listed=True,
            doubt=doubt,
        )

    def _mixes_splits(self, rows: ArrowColumns) -> bool:
        column = find_split_column(rows, self._columns.label)
        return bool(column and len(column.rows) > 1)

    def _find_doubt(self) -> str | None:
        view, table, (image, label, problem, is_certain) = self._view, self._table, self._columns
        head = read_head(table)
        names = head[column_of(table, image)]
        if has_boxes(table) or len({*names}) < len(names):
            return "has boxes, or several rows for an image. For detection, export as COCO, YOLO or VOC"
        if isinstance(label, list):
            if self._has_classes:
                return "gives several labels an image, though the images are in class folders"
        elif problem:
            return f"In {self._file.name}, {problem}"
        elif label is not None:
            is_prose = any(
                len(cell.split()) > _MAX_WORDS_IN_A_LABEL for cell in head[column_of(table, label)]
            )
            if not is_certain or (is_prose and isinstance(label, int)):
                return f"takes the column {label!r} for labels, though it is not headed as such"
        labels = head[column_of(table, label)] if isinstance(label, str | int) else []
        if (
            self._has_classes
            and not self._is_subset
            and not {*labels}.isdisjoint(self._root.folder.listing.folders)
        ):
            return "gives some images other labels than their class folders do"
        if not self._is_own and len(table) < view.image_count / (1 if label is None else 2):
            return f"has rows for only {len(table):,} of the images"
        return None


def _are_numbered_otherwise(labels: ArrowArray, root: Root, paths: ArrowArray) -> bool:
    """Whether labels are numbers, but neither the names of their folders nor those folders' places."""
    pairs = pa.table({"label": labels.cast(TEXT), "folder": root.name_folders(paths)}).group_by(
        ["label", "folder"]
    )
    places = {name: str(place) for place, name in enumerate(root.folder.listing.folders)}
    rows = pairs.aggregate([]).to_pylist()
    return all(str(row["label"]).isdecimal() for row in rows) and any(
        row["label"] not in (row["folder"], places.get(row["folder"])) for row in rows
    )
