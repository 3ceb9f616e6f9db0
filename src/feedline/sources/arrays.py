"""Arrays that are already in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

from feedline.core import checks
from feedline.core.spec import Layout
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.plan.arrays import ArraysTable


def from_arrays(
    columns: Mapping[str, Any], *, layout: Layout | None = None, classes: Sequence[str] | None = None
) -> Dataset:
    """A dataset of arrays or lists with a value for each row. Arrays are not copied, so leave them unchanged.

    Args:
        columns: Such as `{"image": images, "label": labels}`. An array on disk, as h5py and Zarr have, is read
            row by row.
        layout: Of the columns whose rows have three axes: "HWC" or "CHW". By default it is CHW where the first
            axis is plainly the channels, as in (3, 32, 32).
        classes: The name of each label.
    """
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
        raise TypeError(f'columns must map names to arrays, as in {{"image": images}}, not {columns!r:.80}')
    if not columns:
        raise ValueError("columns is empty. Give at least one")
    table = ArraysTable(columns, layout and checks.one_of("layout", layout, ("HWC", "CHW")))
    names = None if classes is None else checks.class_names(classes)
    return dataset_of(table, classes=names, call=("from_arrays", {"columns": table, "classes": names}))
