"""`fl.from_table`. It only checks its arguments here, so that Arrow is not imported until a table is read."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.core import checks
from feedline.engine.dataset import Dataset
from feedline.io.text import check_encoding
from feedline.ops.decoding import DecodeMode
from feedline.sources.folders.table import check_classes, check_extensions, check_mode, get_extensions
from feedline.sources.names import check_split
from feedline.sources.paths import Missing, PathLike, check_missing, name_file_in_errors, require_path
from feedline.sources.shards.shard import shared_listings
from feedline.sources.tree import Folder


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
    keep: str | Sequence[str] | None = None,
    decode: bool = True,
    mode: DecodeMode = "RGB",
    extensions: str | Sequence[str] | None = None,
) -> Dataset:
    """Open the images that a table lists, with the columns `image`, `label`, `path` and the table's others.

    Args:
        table: A pandas or polars frame, an Arrow table, a dict of columns, or the path of a CSV, text,
            JSON Lines or Parquet file.
        image: The column that names the files, by its header or its number from 0. Extensions may be left out.
        root: The folder of the images. By default the table's folder, or for a frame the working folder.
        label: The column of classes. A list of one column of tags, or of a column of flags for each class, gives a
            multi-hot label. By default there is no label.
        classes: The name of each label. By default they are sorted, and a file such as `val.csv` has those of the
            `train.csv` beside it.
        split: "train", "val" or "test", where a column such as `split` or `is_valid` names them. By default all rows.
        missing: "error" refuses rows whose images are absent. "skip" leaves them out.
        encoding: The encoding of a text file that is not Unicode, such as "cp1252" or "shift_jis".
        keep: The header or headers, among those of `image` and `label`, whose cells are to be columns too, such as the
            "id" that a submission needs. In a text file they stay text. One that is headed as a column of the dataset
            becomes `table.image` or `table.label`.
        decode: If False, `image` holds each file's bytes.
        mode: "RGB", "L" for grey, or "raw", as for `fl.image_folder`.
        extensions: The extension or extensions of the files that cells without one may mean, such as ".dcm". By
            default all that feedline decodes.

    Examples:
        >>> import feedline as fl
        >>> table = {"file": ["cat/0.jpg", "dog/0.jpg"], "tags": ["indoor pet", "pet"]}
        >>> tagged = fl.from_table(table, image="file", root="photos", label=["tags"])
        >>> tagged.classes, tagged[1]["label"].tolist()
        (['indoor', 'pet'], [0.0, 1.0])

    Notes:
        The case, the kind of slash and leading zeros of a file's name need not match. Names of classes are sorted,
        and whole numbers are the labels themselves. Tags are split at commas, semicolons or bars, or else at
        spaces. Flags are 0 and 1, or -1 and 1.

        In other columns, a null becomes NaN, empty text or an empty list. Paths of images become absolute, ready
        for `with_targets`. A struct gives a column for each part.

        Text may have any usual separator, titles above the headings, and empty rows. A column with decimal commas,
        or with `1.200` between semicolons, stays text. A missing or ambiguous image, an empty label, a word among
        numbers, and two spellings such as `cat` and `Cat` are errors.
    """
    from feedline.sources.tables.image_root import ImageRoot
    from feedline.sources.tables.read import read_table

    image = _check_column("image", image)
    if isinstance(label, list | tuple):
        label = [_check_column("label", column) for column in label]
    elif label is not None:
        label = _check_column("label", label)
    if label == [] or (classes is not None and label is None):
        raise ValueError("label must name the column of classes, or several columns of tags")
    classes, missing, encoding = check_classes(classes), check_missing(missing), check_encoding(encoding)
    keep = None if keep is None else checks.require_names("keep", keep)
    decode, mode = checks.require_bool("decode", decode), check_mode(mode)
    extensions = check_extensions("extensions", extensions)
    file = require_path(table, "a table") if isinstance(table, str | os.PathLike) else None
    if file and file.is_dir():
        raise IsADirectoryError(f"{file} is a folder, not a table. Pass the table's file, and this as root")
    root_path = root if root is not None else os.path.dirname(table) if file else ""
    if not require_path(root_path, "a folder of images").is_dir():
        raise NotADirectoryError(f"root must be the folder of the images, but {root_path} is a file")
    with shared_listings(), name_file_in_errors(file or "the table"):
        folder = Folder.require(root_path, "a folder of images")
        rows, class_names = read_table(
            file or table,
            ImageRoot(folder, get_extensions(mode, extensions)),
            image,
            label,
            classes,
            check_split(split),
            missing,
            encoding,
            keep or (),
        )
    arguments = {
        "table": os.fspath(table) if file else rows,
        "image": image,
        "root": root and os.fspath(root),
        "label": label,
        "classes": classes,
        "split": split,
        "missing": missing,
        "encoding": encoding,
        "keep": keep,
        "decode": decode,
        "mode": mode,
        "extensions": extensions,
    }
    return rows.to_dataset(
        ("from_table" if file else "from_table with a table in memory", arguments), class_names, decode, mode
    )


def _check_column(argument: str, column: object) -> str | int:
    if isinstance(column, str):
        return column
    if isinstance(column, bool) or not isinstance(column, int | np.integer):
        raise TypeError(f"{argument} must be a column's heading or its number from 0, not {column!r:.80}")
    return checks.require_int(argument, column)
