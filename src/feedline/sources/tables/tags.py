"""Several labels to a row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.core.errors import DataError, listing
from feedline.core.spec import Array
from feedline.formats.grid import TEXT, Cells, Grid, as_text, flags, is_list, is_string
from feedline.sources.splits import share_classes
from feedline.sources.tables.labels import labels_of
from feedline.sources.tables.sides import typed


class Tags(NamedTuple):
    """The labels of all rows, one after another. They are made multi-hot a batch at a time."""

    starts: Array
    labels: Array
    classes: Sequence[str]

    def take(self, rows: Array) -> "Tags":
        """`rows` are in order."""
        counts = np.diff(self.starts)
        is_kept = np.isin(np.arange(len(counts)), rows)
        return Tags(np.r_[0, counts[rows].cumsum()], self.labels[is_kept.repeat(counts)], self.classes)

    def multi_hot(self, indices: Array) -> Array:
        out = np.zeros((len(indices), len(self.classes)), np.float32)
        for place, row in enumerate(indices.tolist()):
            out[place, self.labels[self.starts[row] : self.starts[row + 1]]] = 1
        return out


def tags_of(
    table: Grid, columns: list[int], classes: Sequence[str] | None, training: Sequence[str] | None
) -> Tags:
    """From one column of tags, or from a column of flags for each class."""
    if len(columns) == 1:
        rows, cells = _split(table.columns[columns[0]], table.names[columns[0]])
    else:
        names = [table.names[column] for column in columns]
        rows, places = np.nonzero(np.stack([_flags(table, column) for column in columns], axis=1))
        cells, classes = pa.array(names, TEXT).take(places), classes or share_classes(names, training)
    labels, classes = labels_of(cells, classes, lambda tag: table.place(int(rows[tag])), training)
    return Tags(np.searchsorted(rows, np.arange(len(table) + 1)), labels, classes)


def _split(cells: Cells, name: str) -> tuple[Array, Cells]:
    """Every tag, and its row."""
    if not is_list(cells.type):
        cells = as_text(cells, name)
        has_marks = pc.any(pc.match_substring_regex(cells, r"[,;|\[]")).as_py()
        cells = pc.split_pattern_regex(cells, "[,;|]") if has_marks else pc.utf8_split_whitespace(cells)
        tags = pc.utf8_trim(cells.flatten(), " []'\"")  # pandas saves a list as Python writes it
    else:
        tags = as_text(cells.flatten(), name)
    rows = np.repeat(np.arange(len(cells)), flags(cells.value_lengths().fill_null(0)))
    is_tag = flags(pc.not_equal(tags, ""))
    return rows[is_tag], tags.filter(is_tag)


def _flags(table: Grid, column: int) -> Array:
    given = table.columns[column]
    cells = typed(given) if is_string(given.type) else given
    values = flags(cells.cast(pa.float64())) if pa.types.is_primitive(cells.type) else np.array([np.nan])
    if not (np.isin(values, (0, 1)).all() or np.isin(values, (-1, 1)).all()):
        found = listing(as_text(given, table.names[column]).unique().to_pylist(), 5)
        raise DataError(
            f"each of several label columns must hold 0 and 1, or -1 and 1, but {table.names[column]!r} has "
            f"{found}. Leave it out of label=, and it comes along as it is"
        )
    is_set: Array = values == 1
    return is_set
