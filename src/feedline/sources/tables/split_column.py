"""The column of a table that assigns its rows to splits, such as `split`, `set` or `is_valid`."""

import re
from typing import NamedTuple

import numpy as np

from feedline.core.errors import DataError, listing
from feedline.core.spec import Array
from feedline.formats.grid import TEXT, Grid
from feedline.sources.names import SPLITS, parse_name
from feedline.sources.tables.columns import read_head
from feedline.sources.tables.listed import LabelKey, find_label_columns

_HEADING = re.compile(r"(?i).*(split|set|partition|stage|phase|usage)")
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class SplitColumn(NamedTuple):
    heading: str
    rows: dict[str, Array]
    """The rows of each split that has any. A row with another value, such as "extra", is in none."""


def find_split_column(table: Grid, label: LabelKey) -> SplitColumn | None:
    """Find the column that names splits. A lone `train` among other words counts only under a heading for splits."""
    labels = find_label_columns(table, label)
    for column, (heading, head) in enumerate(zip(table.names, read_head(table), strict=True)):
        flag = parse_name(heading)
        is_flag = flag.split and flag.rest in ("is", "is image")
        is_headed = is_flag or _HEADING.fullmatch(heading)
        if column in labels or table.columns[column].type.num_fields:
            continue
        if is_headed or any(map(_parse_split, {*head})):
            cells = table.columns[column].cast(TEXT).fill_null("").dictionary_encode()
            values = cells.dictionary.to_pylist()
            splits = [_parse_flag(value, flag.split) if is_flag else _parse_split(value) for value in values]
            if len({*splits} - {None}) > (not is_headed):
                codes = cells.indices.to_numpy()
                rows = {
                    split: np.flatnonzero(np.array([own == split for own in splits])[codes])
                    for split in SPLITS
                    if split in splits
                }
                return SplitColumn(heading, rows)
    return None


def choose_rows(table: Grid, label: LabelKey, split: str | None) -> tuple[Grid, Grid | None]:
    """Return the rows of a split, and for a held-out one the training rows, whose numbering it shares."""
    if split in (None, "all"):
        return table, None
    if not (column := find_split_column(table, label)):
        raise DataError(f"none of its columns {listing(table.names)} names splits. Leave split out")
    if split not in column.rows:
        raise DataError(f"its column {column.heading!r} has no split {split!r}, but {listing(column.rows)}")
    training = None if split == "train" else column.rows.get("train")
    return table.take(column.rows[split]), None if training is None else table.take(training)


def _parse_split(value: str) -> str | None:
    return None if (name := parse_name(value)).rest else name.split


def _parse_flag(value: str, split: str | None) -> str | None:
    """A row that is not `is_valid` is for training, and one that is not `is_train` is for testing."""
    is_set = _FLAGS.get(value.strip().lower())
    return None if is_set is None else split if is_set else "test" if split == "train" else "train"
