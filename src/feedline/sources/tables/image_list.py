"""Deciding what a table that `fl.open` finds among images says about them, and whether that is safe to follow."""

import functools
from contextlib import suppress

import pyarrow as pa

from feedline.core.errors import DataError, format_list
from feedline.io.tables import TEXT, ArrowArray, ArrowColumns
from feedline.sources.candidates import Candidate, ReaderCall
from feedline.sources.folders.image_folder import image_folder
from feedline.sources.inventory import Inventory, find_split_in_path
from feedline.sources.matching import pick_image_names
from feedline.sources.splits import SplitView
from feedline.sources.tables.columns import (
    InferredColumns,
    find_column,
    has_boxes,
    infer_columns,
    parse_table,
    read_head,
)
from feedline.sources.tables.image_root import ImageRoot
from feedline.sources.tables.labels import are_one_to_one
from feedline.sources.tables.rows import find_split_column
from feedline.sources.tables.source import from_table
from feedline.sources.tree import File, read_table_file

_MAX_WORDS_IN_A_LABEL = 5


class ImageList:
    """A file that names the images of a split. The constructor raises `DataError` if it is no table of them."""

    def __init__(self, view: Inventory, file: File) -> None:
        self._view, self._file = view, file
        folder = view.find_image_root()
        subfolders = view.list_nonempty(folder)
        self._has_classes = len(subfolders) > 1
        self._class_folder = next(
            (child for child in subfolders if self._has_classes and child.contains(file.path)), None
        )
        """The class folder that the file lies in, as each of GTSRB's tables does."""
        self._selects_rows = bool(
            view.opened_file or (view.get_file_split(file) and not view.has_split_folder)
        )
        """Whether the file says which of the images are the split's."""
        self._root = ImageRoot(self._class_folder or folder)
        self._table = parse_table(read_table_file(file.path), view.encoding, self._root.pick_images)
        self._columns = infer_columns(self._table, self._root.pick_images)
        image, label, _, is_certain = self._columns
        cells = self._table.columns[find_column(self._table, label)] if isinstance(label, str | int) else None
        is_constant = cells is not None and len(cells.unique()) == 1
        self._is_sample_submission = view.split == "test" and is_constant and not self._belongs_to_split
        if view.split == "test" and not is_certain:  # it has the features, and the labels are hidden
            self._columns = InferredColumns(image, None, is_certain=True)
        elif (
            isinstance(label, str)
            and cells is not None
            and (label.lower() == "tags" or any("|" in str(cell) for cell in cells[:200]))
        ):
            self._columns = InferredColumns(image, [label], is_certain=True)

    @functools.cached_property
    def is_redundant(self) -> bool:
        """Whether the split loses nothing if the file is left unread."""
        return self._is_sample_submission or self._is_for_training() or self._repeats_folders()

    def make_candidate(self) -> Candidate:
        view, file, folder = self._view, self._file, self._root.folder
        image, label, _, _ = self._columns
        # A column chooses among splits that have no folders or files of their own, and must otherwise agree with those.
        column = find_split_column(self._table, label)
        splits = tuple(column.rows) if column and column.divides_rows else None
        is_split_by_path = view.splits or find_split_in_path(file) or view.top_split
        options = {"split": view.split if is_split_by_path else view.requested or "train"} if splits else {}
        # Only `labels=` takes the rest of a line for the label, and a bare list's labels from its folders.
        width = len(self._table.names)
        is_name_and_label = isinstance(image, int) and isinstance(label, int) and width == 2
        if is_name_and_label or (width == 1 and self._has_classes) or view.top.archive:
            call = ReaderCall.from_function(image_folder, folder.given, labels=file.given, **options)
        else:
            label_option = {} if label is None else {"label": label}
            call = ReaderCall.from_function(
                from_table, file.given, image=image, **label_option, root=folder.given, **options
            )
        ambiguity = self._find_ambiguity()
        if column and column.other_values and not self._split_rows:
            ambiguity = (
                f"leaves out the rows whose {column.header!r} is {format_list(column.other_values, 3)}"
            )
        elif column and splits and is_split_by_path and not self._split_rows:
            ambiguity = (
                f"goes by the column {column.header!r}, which gives other splits than the folders or files do"
            )
        return Candidate(
            "table",
            call,
            [self._class_folder or view.top],
            [file],
            splits=None if is_split_by_path else splits,
            is_listed=True,
            reads_archives=True,
            ambiguity=ambiguity,
        )

    @property
    def _belongs_to_split(self) -> bool:
        """Whether the file's name or folder says that it is this split's."""
        view = self._view
        in_split_folder = any(
            view.get_split(folder) and folder.contains(self._file.path) for folder in view.folders
        )
        return bool(view.opened_file or view.get_file_split(self._file) or in_split_folder)

    @functools.cached_property
    def _split_rows(self) -> tuple[ArrowColumns, ArrowArray] | None:
        """The rows that name this split's images, and their paths, or None if a column puts them in several splits."""
        with suppress(DataError):
            rows, paths = self._root.locate_images(self._table, self._columns.image, "skip")
            table = self._table if rows is None else self._table.take(rows)
            column = find_split_column(table, self._columns.label)
            return None if column and column.divides_rows else (table, paths)
        return None

    def _is_for_training(self) -> bool:
        """Whether the file is the training split's, and seems to name these images only as both splits count from 1."""
        view = self._view
        if self._belongs_to_split or view.split == "train" or not view.has_split_folder:
            return False
        cells = read_head(self._table)[find_column(self._table, self._columns.image)]
        names = pick_image_names([cell for cell in cells if "/" not in cell], view.image_folders)
        return bool(names and pick_image_names(names, SplitView(view.top, "train").image_folders))

    def _repeats_folders(self) -> bool:
        """Whether the labels are the class folders over again, or there are none and every image is listed."""
        image, label, _, is_certain = self._columns
        if self._selects_rows or not self._has_classes or isinstance(label, list) or not self._split_rows:
            return False
        table, paths = self._split_rows
        if label is None:
            return len(paths.unique()) >= self._view.image_count
        labels = table.columns[find_column(table, label)]
        if self._class_folder:
            return is_certain and len(labels.unique()) == 1
        folders = self._root.get_class_folders(paths)
        if self._view.get_file_split(self._file) and self._are_numbered_differently(labels, folders):
            return False  # the other splits' lists will have its numbers, and not the folders'
        if is_certain:
            return are_one_to_one(folders, labels)
        files = table.columns[find_column(table, image)]
        return any(
            are_one_to_one(folders, cells)
            for cells in table.columns
            if cells.type == TEXT and cells is not files
        )

    def _are_numbered_differently(self, labels: ArrowArray, folders: ArrowArray) -> bool:
        """Whether the labels are numbers, but neither the names of their folders nor those folders' indices."""
        table = pa.table({"label": labels.cast(TEXT), "folder": folders})
        pairs = table.group_by(["label", "folder"]).aggregate([]).to_pylist()
        indices = {name: str(index) for index, name in enumerate(self._root.folder.listing.folders)}
        return all(str(pair["label"]).isdecimal() for pair in pairs) and any(
            pair["label"] not in (pair["folder"], indices.get(pair["folder"])) for pair in pairs
        )

    def _find_ambiguity(self) -> str | None:
        """Say why the table may not mean what its inferred columns suggest, if there is a reason."""
        table, head = self._table, read_head(self._table)
        image, label, problem, is_certain = self._columns
        names = head[find_column(table, image)]
        labels = head[find_column(table, label)] if isinstance(label, str | int) else []
        if has_boxes(table) or len({*names}) < len(names):
            return "has boxes, or several rows for an image. For detection, export as COCO, YOLO or VOC"
        if isinstance(label, list):
            if self._has_classes:
                return "gives several labels an image, though the images are in class folders"
        elif problem:
            return f"In {self._file.name}, {problem}"
        elif label is not None:
            is_prose = any(len(cell.split()) > _MAX_WORDS_IN_A_LABEL for cell in labels)
            if not is_certain or (is_prose and isinstance(label, int)):
                return f"takes the column {label!r} for labels, though it is not headed as such"
        names_folders = not {*labels}.isdisjoint(self._root.folder.listing.folders)
        if self._has_classes and not self._selects_rows and names_folders:
            return "gives some images other labels than their class folders do"
        if not self._belongs_to_split and len(table) < self._view.image_count / (1 if label is None else 2):
            return f"has rows for only {len(table):,} of the images"
        return None
