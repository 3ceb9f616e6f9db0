"""`fl.from_table`."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.core import checks
from feedline.core.errors import listing
from feedline.dataset.dataset import Dataset
from feedline.sources.format import Format
from feedline.sources.paths import PathLike, existing, naming


def from_table(
    table: Any,
    *,
    image: str | int,
    root: PathLike | None = None,
    label: str | int | Sequence[str | int] | None = None,
    classes: Sequence[str] | None = None,
) -> Dataset:
    """The images that a table lists, with the columns `image`, `label`, `path` and the table's others.

    Args:
        table: A pandas or polars frame, an Arrow table, a dict of columns, or the path of a CSV, text,
            JSON Lines or Parquet file.
        image: The column that names the files, by its heading or its number from 0. Extensions may be left out.
        root: The folder of the images. By default the table's folder, or for a frame the working folder.
        label: The column of classes. A list of columns, each of tags or of flags, gives a multi-hot label.
        classes: The name of each label. Pass the training set's, so that a validation set's labels agree.
    """
    from feedline.formats import grid
    from feedline.sources.tables import layout, listed

    image = _key("image", image)
    labels = [_key("label", each) for each in label] if isinstance(label, list | tuple) else None
    label = labels if label is None or labels is not None else _key("label", label)
    if labels == [] or (classes is not None and label is None):
        raise ValueError("label must name the column of classes, or several columns of tags")
    names = None if classes is None else checks.class_names(classes)
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"classes must name each class once, but it repeats {listing(twice)}")
    is_file = isinstance(table, str | os.PathLike)
    file = existing(table, "a table") if is_file else None
    if file and file.is_dir():
        raise IsADirectoryError(f"{file} is a folder, not a table. Pass the table's file, and this as root")
    given = root if root is not None else os.path.dirname(table) if is_file else ""
    if not existing(given, "a folder of images").is_dir():
        raise NotADirectoryError(f"root must be the folder of the images, but {given} is a file")
    folder = listed.Root(given)
    with naming(file or "the table"):
        content = grid.load(file) if file else grid.of_frame(table)
        if isinstance(content, str):
            content = layout.parsed(content, image, labels or [label], folder.known)
        rows, names_found = listed.of_grid(content, folder, image, label, names)
    arguments: dict[str, Any] = {
        "image": image,
        "root": root and os.fspath(root),
        "label": label,
        "classes": names,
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


FORMAT = Format("table", from_table)
