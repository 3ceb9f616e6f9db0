"""`fl.from_table`, and the tables that `fl.image_folder` takes as `labels`.

Arrow is imported only when one is read.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from feedline.core import checks
from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.engine.dataset import Dataset
from feedline.io.text import check_encoding
from feedline.sources.folders.table import StringArray, check_distinct
from feedline.sources.names import check_split
from feedline.sources.paths import (
    Missing,
    MissingFiles,
    PathLike,
    check_missing,
    make_absolute,
    name_file_in_errors,
    require_path,
)
from feedline.sources.shards.shard import shared_listings
from feedline.sources.splits import find_training_twin, list_training_folders
from feedline.sources.tree import Folder, read_table_file


def from_table(
    table: Any,
    *,
    image: str | int,
    root: PathLike | None = None,
    label: str | int | Sequence[str | int] | None = None,
    classes: Sequence[str] | None = None,
    split: str | None = None,
    missing: Missing = "error",
    encoding: str | None = None,
) -> Dataset:
    """The images that a table lists, with the columns `image`, `label`, `path` and the table's others.

    Args:
        table: A pandas or polars frame, an Arrow table, a dict of columns, or the path of a CSV, text,
            JSON Lines or Parquet file.
        image: The column that names the files, by its heading or its number from 0. Extensions may be left out.
        root: The folder of the images. By default the table's folder, or for a frame the working folder.
        label: The column of classes. A list of columns, each of tags or of flags, gives a multi-hot label.
        classes: The name of each label. By default they are sorted, and a file such as `val.csv` has those of the
            `train.csv` beside it.
        split: "train", "val" or "test", where a column such as `split` or `is_valid` names them. By default all rows.
        missing: "skip" leaves out the rows whose images are absent.
        encoding: Of a text file that is not Unicode, such as "cp1252" or "shift_jis".
    """
    from feedline.io import tables
    from feedline.sources.tables import columns
    from feedline.sources.tables.rows import Root, choose_rows, read_label_columns, read_rows

    image = _key("image", image)
    labels = [_key("label", each) for each in label] if isinstance(label, list | tuple) else None
    label = labels if label is None or labels is not None else _key("label", label)
    if labels == [] or (classes is not None and label is None):
        raise ValueError("label must name the column of classes, or several columns of tags")
    names, missing, encoding = check_distinct(classes), check_missing(missing), check_encoding(encoding)
    is_file = isinstance(table, str | os.PathLike)
    file = require_path(table, "a table") if is_file else None
    if file and file.is_dir():
        raise IsADirectoryError(f"{file} is a folder, not a table. Pass the table's file, and this as root")
    given = root if root is not None else os.path.dirname(table) if is_file else ""
    if not require_path(given, "a folder of images").is_dir():
        raise NotADirectoryError(f"root must be the folder of the images, but {given} is a file")
    with shared_listings(), name_file_in_errors(file or "the table"):
        folder = Root(Folder.require(given, "a folder of images"))
        if file:
            content = columns.parse_table(
                read_table_file(file), encoding, image, labels or [label], folder.pick_images
            )
        else:
            content = tables.of_frame(table)
        content, training_rows = choose_rows(content, label, check_split(split))
        training = None
        if training_rows and not names:
            training = read_label_columns(training_rows, label, None)[1]
        elif file and not names and label is not None:
            training = _read_training_classes(file, folder.folder, encoding, image, labels or [label], label)
        rows, names_found = read_rows(content, folder, image, label, names, training, missing)
    arguments: dict[str, Any] = {
        "image": image,
        "root": root and os.fspath(root),
        "label": label,
        "classes": names,
        "split": split,
        "missing": missing,
        "encoding": encoding,
    }
    call = "from_table" if file else "from_table with a table in memory"
    arguments = {"table": os.fspath(table) if file else rows, **arguments}
    return rows.dataset((call, arguments), True, "RGB", names_found)


def _key(argument: str, given: object) -> str | int:
    if isinstance(given, str):
        return given
    if isinstance(given, bool) or not isinstance(given, int | np.integer):
        raise TypeError(f"{argument} must be a column's heading or its number from 0, not {given!r:.80}")
    return checks.whole_number(argument, given)


def read_labels(
    given: PathLike,
    folder: Folder,
    classes: Sequence[str] | None,
    extensions: tuple[str, ...],
    split: str | None,
    missing: Missing,
    encoding: str | None,
) -> tuple[StringArray, Array, Sequence[str] | None]:
    """The images, labels and classes of a table whose two columns are inferred."""
    import pyarrow.compute as pc

    from feedline.io.tables import as_text
    from feedline.sources.tables import columns, labels
    from feedline.sources.tables.rows import (
        Root,
        choose_rows,
        find_split_column,
        locate_images,
        read_label_columns,
        to_names,
    )

    file = (
        make_absolute(given)
        if Folder.at(make_absolute(given).parent) and folder.archive
        else require_path(given, "a CSV of labels")
    )
    root, named = Root(folder, extensions), "image=COLUMN, label=COLUMN"
    with name_file_in_errors(file):
        try:
            table = columns.parse_table(read_table_file(file), encoding, None, (), root.pick_images)
            image, label, problem, _ = columns.infer_columns(table, root.pick_images)
            named = f"image={image!r}" + f", label={label!r}" * (label is not None)
            if problem:
                raise DataError(problem)
            if not split and (column := find_split_column(table, label)) and len(column.rows) > 1:
                raise DataError(
                    f'its column {column.heading!r} names splits, whose rows must not mix. Pass split="train" or "all"'
                )
            table, training_rows = choose_rows(table, label, split)
            rows, paths = locate_images(table, root, image, missing)
            if label is None:  # folders that the list leaves out are classes too, so that two lists agree
                cells, rows = root.name_folders(paths), None
                if pc.any(pc.equal(cells, "")).as_py():
                    raise DataError(
                        "it has no column of labels, and some of its images are in no class folder"
                    )
                classes = classes or [each.name for each in folder.folders if each.has_images()]
            else:
                assert not isinstance(label, list)
                cells = as_text(table.columns[columns.column_of(table, label)], str(label))
            if classes is None:
                labels.refuse_boxes(cells, table.place)
            if training_rows and not classes:
                training = read_label_columns(training_rows, label, None)[1]
            else:
                training = (
                    None if classes else _read_training_classes(file, folder, encoding, None, (), label)
                )
            numbers, classes = labels.labels_of(cells, classes, table.place, training)
        except MissingFiles:
            raise
        except DataError as error:
            call = f"fl.from_table({str(file)!r}, {named}, root={folder.path!r})"
            raise DataError(f"{error}. To name the columns yourself, call {call}") from error.__cause__
    return to_names(paths), numbers if rows is None else numbers[rows], classes


def _read_training_classes(
    file: Path,
    folder: Folder,
    encoding: str | None,
    image: str | int | None,
    keys: Sequence[object],
    label: Any,
) -> Sequence[str] | None:
    """Those of the same column in the training split's table, if one lies beside this, or else its class folders."""
    from feedline.sources.tables import columns
    from feedline.sources.tables.rows import Root, read_label_columns

    if twin := find_training_twin(file):
        with suppress(DataError):  # a table that cannot be read this way has no numbering to share
            root = Root(Folder.at(find_training_twin(folder.path) or folder.path) or folder)
            table = columns.parse_table(read_table_file(twin), encoding, image, keys, root.pick_images)
            return read_label_columns(table, label, None)[1]
    return list_training_folders(folder) or None
