"""Arrays that are already in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

from feedline.core import checks
from feedline.core.errors import warn
from feedline.core.spec import Layout, guess_layout
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.plan.arrays import ArraysTable


def from_arrays(
    columns: Mapping[str, Any], *, layout: Layout = "HWC", classes: Sequence[str] | None = None
) -> Dataset:
    """A dataset of arrays or lists with a value for each row. Arrays are not copied, so leave them unchanged.

    Args:
        columns: Such as `{"image": images, "label": labels}`.
        layout: Of the columns whose rows have three axes: "HWC" or "CHW".
        classes: The name of each label.
    """
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
        raise TypeError(f'columns must map names to arrays, as in {{"image": images}}, not {columns!r:.80}')
    if not columns:
        raise ValueError("columns is empty. Give at least one")
    table = ArraysTable(columns, checks.one_of("layout", layout, ("HWC", "CHW")))
    for name, spec in table.columns.items():
        if spec.layout == "HWC" and guess_layout([length or 0 for length in spec.shape]) == "CHW":
            warn(f'The column {name!r} is taken as {spec}. If its channels come first, pass layout="CHW"')
    names = None if classes is None else checks.class_names(classes)
    return dataset_of(table, classes=names, call=("from_arrays", {"columns": table, "classes": names}))
