"""Whether a table that names a tree's images is their labels, repeats their folders, or is something else."""

import functools
from contextlib import suppress

from feedline.core.errors import DataError
from feedline.formats.grid import TEXT, Cells, Grid
from feedline.sources.evidence import Evidence
from feedline.sources.folders.image_folder import image_folder
from feedline.sources.matching import pick_image_names
from feedline.sources.names import parse_name
from feedline.sources.reading import ReaderCall, Reading
from feedline.sources.splits import SplitView
from feedline.sources.tables.columns import (
    Columns,
    column_of,
    has_boxes,
    infer_columns,
    parse_table,
    read_head,
)
from feedline.sources.tables.listed import locate_images
from feedline.sources.tables.metadata import are_one_to_one
from feedline.sources.tables.root import Root
from feedline.sources.tables.source import from_table
from feedline.sources.tree import File, read_table_file

_MAX_WORDS_IN_A_LABEL = 5


class ImageList:
    """A file that names the images of a split. Making one raises `DataError` if it is no table of them."""

    def __init__(self, view: Evidence, file: File) -> None:
        self._view, self._file = view, file
        folder = view.find_image_root()
        self._has_classes = len(classes := view.list_filled(folder)) > 1
        self._own_class = next(
            (each for each in classes if self._has_classes and each.holds(file.path)), None
        )
        self._root = Root(self._own_class or folder)
        self._table = parse_table(read_table_file(file.path), view.encoding, None, (), self._root.pick_images)
        self._columns = infer_columns(self._table, self._root.pick_images)
        if (
            view.split == "test" and not self._columns.is_certain
        ):  # it has the features, and the labels are hidden
            self._columns = Columns(self._columns.image, None, is_certain=True)

    @functools.cached_property
    def _own_rows(self) -> tuple[Grid, Cells] | None:
        """Those that name this split's images, and their paths. None if they are assigned to several splits."""
        with suppress(DataError):
            rows, paths = locate_images(self._table, self._root, self._columns.image, "skip")
            own = self._table if rows is None else self._table.take(rows)
            return None if self._find_split_column(own) else (own, paths)
        return None

    @property
    def lists_all(self) -> bool:
        """Whether it names every image of the split alike, so that leaving it unread changes no row."""
        masks = {pairing.folder for pairing in self._view.pairings}
        folders = (each for each in self._view.image_folders if self._root.folder.holds(each.path))
        count = sum(folder.image_count for folder in folders if folder not in masks)
        return self._own_rows is not None and len(self._own_rows[1].unique()) >= count

    @functools.cached_property
    def repeats_folders(self) -> bool:
        """Whether its labels are the class folders over again, or it has none and lists every image."""
        view, (image, label, _, is_certain) = self._view, self._columns
        is_subset = view.only or (view.split_of_file(self._file) and not view.has_own_images)
        if is_subset or not self._has_classes or isinstance(label, list) or not self._own_rows:
            return False
        own, paths = self._own_rows
        if label is None:
            return self.lists_all
        labels = own.columns[column_of(own, label)]
        if self._own_class:
            return is_certain and len(labels.unique()) == 1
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
        if is_plain or view.top.archive:
            call = ReaderCall.of(image_folder, folder.given, labels=file.given)
        else:
            labels = {} if label is None else {"label": label}
            call = ReaderCall.of(from_table, file.given, image=image, **labels, root=folder.given)
        return Reading(
            "table", call, [self._own_class or view.top], [file], is_listed=True, doubt=self._find_doubt()
        )

    def _find_split_column(self, table: Grid) -> str | None:
        """The heading of one that assigns the rows to several splits."""
        for name, head, cells in zip(table.names, read_head(table), table.columns, strict=True):
            has_splits = any((word := parse_name(cell)).split and not word.rest for cell in {*head})
            is_flag = parse_name(name).split and parse_name(name).rest == "is"
            if (has_splits or is_flag) and name != self._columns.label and len(cells.unique()) > 1:
                return name
        return None

    def _find_doubt(self) -> str | None:
        view, table, (image, label, problem, is_certain) = self._view, self._table, self._columns
        head = read_head(table)
        names = head[column_of(table, image)]
        if has_boxes(table) or len({*names}) < len(names):
            return "has boxes, or several rows for an image. For detection, export as COCO, YOLO or VOC"
        if heading := self._find_split_column(table):
            return f"joins the splits that the column {heading!r} names. Choose one with filter"
        if isinstance(label, list):
            if self._has_classes:
                return "has a column for each class, though the images are in class folders"
        elif problem:
            return f"In {self._file.name}, {problem}"
        elif label is not None:
            is_prose = any(
                len(cell.split()) > _MAX_WORDS_IN_A_LABEL for cell in head[column_of(table, label)]
            )
            if not is_certain or (is_prose and isinstance(label, int)):
                return f"takes the column {label!r} for labels, though it is not headed as such"
        in_own_folder = any(view.split_of(each) and each.holds(self._file.path) for each in view.folders)
        if view.only or view.split_of_file(self._file) or in_own_folder:
            return None
        if len(table) < view.image_count / (1 if label is None else 2):
            return f"has rows for only {len(table):,} of the images"
        if view.split != "train" and view.has_own_images:
            own = pick_image_names([name for name in names if "/" not in name], view.image_folders)
            if pick_image_names(own, SplitView(view.top, "train").image_folders):
                return "may give the training split's labels, as its images have the same names"
        return None
