"""A table's rows as images, labels and other columns."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from feedline.batch.column import Values
from feedline.batch.deferred import Spans
from feedline.core.errors import DataError, warn
from feedline.core.spec import Array, Spec
from feedline.formats.arrow import Chunk, chunk_of, fields_of
from feedline.formats.grid import TEXT, Cells, Grid, as_text, is_list
from feedline.sources.folders.table import ImageTable
from feedline.sources.missing import Missing
from feedline.sources.shards.arrow_table import BYTES, copied
from feedline.sources.tables.columns import column_of
from feedline.sources.tables.labels import labels_of
from feedline.sources.tables.root import Root, to_names
from feedline.sources.tables.sides import filled, has_decimal_commas, may_have_thousands, typed
from feedline.sources.tables.tags import Tags, tags_of

LabelKey: TypeAlias = str | int | Sequence[str | int] | None


class ListedTable(ImageTable):
    def __init__(
        self, root: Root, paths: Cells, labels: Array | Tags | None, sides: Mapping[str, Cells]
    ) -> None:
        self._tags = labels if isinstance(labels, Tags) else None
        self.labels = None if isinstance(labels, Tags) else labels
        prefix = os.path.join(os.path.expanduser(root.folder.given), "")
        super().__init__(
            f"table of {root.folder.name}", root.folder.path, prefix, to_names(paths), self.labels
        )
        columns = dict(self.columns)
        if self._tags:
            columns = {"image": Spec(bytes), "label": Spec(np.float32, (len(self._tags.classes),))} | columns
        self._sides: dict[str, Chunk] = {}
        for heading, cells in sides.items():
            for name, leaf in fields_of(f"table.{heading}" if heading in columns else heading, cells.type):
                if leaf.spec:
                    columns[name], self._sides[name] = leaf.spec, chunk_of(cells, leaf)
                else:
                    warn(f"Left out the column {name!r}, whose type no array can hold")
        self.columns = columns

    def read(self, name: str, indices: Array) -> Values:
        if name == "label" and self._tags:
            return self._tags.multi_hot(indices)
        if name == "path" and not self._all_in_folder:
            return [os.path.join(self._prefix, self._names[index]) for index in indices.tolist()]
        if name not in self._sides:
            return super().read(name, indices)
        chunk, spec = self._sides[name], self.columns[name]
        if spec == BYTES:
            starts, ends = chunk.offsets[0][indices], chunk.offsets[0][indices + 1]
            return Spans(chunk.values.ctypes.data + starts, ends - starts, chunk)
        return copied(iter([(chunk, np.arange(len(indices)), indices)]), len(indices), spec)

    def identity(self) -> str:
        digest = hashlib.blake2b()
        arrays = [array for chunk in self._sides.values() for array in (chunk.values, *chunk.offsets)]
        for array in (*arrays, *(self._tags[:2] if self._tags else ())):
            digest.update(np.ascontiguousarray(array).data)
        return f"{super().identity()} with {digest.hexdigest()}"


def read_label_columns(
    table: Grid, label: LabelKey, classes: Sequence[str] | None, training: Sequence[str] | None = None
) -> tuple[Array | Tags | None, Sequence[str] | None]:
    """The labels of every row, and the classes."""
    if not (used := find_label_columns(table, label)):
        return None, classes
    if isinstance(label, list) or is_list(table.columns[used[0]].type):
        tags = tags_of(table, used, classes, training)
        return tags, tags.classes
    return labels_of(as_text(table.columns[used[0]], str(label)), classes, table.place, training)


def find_label_columns(table: Grid, label: LabelKey) -> list[int]:
    return [column_of(table, key) for key in ([label] if isinstance(label, str | int) else label or [])]


def locate_images(table: Grid, root: Root, image: str | int, missing: Missing) -> tuple[Array | None, Cells]:
    """As `Root.locate`."""
    cells = table.columns[column_of(table, image)]
    if not len(table):
        raise DataError("it has no rows")
    if pa.types.is_binary(cells.type) or pa.types.is_struct(cells.type):
        raise DataError(f"the column {image!r} holds {cells.type}, not files' names. See fl.parquet")
    return root.locate(as_text(cells, str(image)), table.place, missing)


def read_rows(
    table: Grid,
    root: Root,
    image: str | int,
    label: LabelKey,
    classes: Sequence[str] | None,
    training: Sequence[str] | None,
    missing: Missing,
) -> tuple[ListedTable, Sequence[str] | None]:
    """With the classes, which are those of skipped rows too."""
    used = [column_of(table, image), *find_label_columns(table, label)]
    rows, paths = locate_images(table, root, image, missing)
    labels, classes = read_label_columns(table, label, classes, training)
    sides: dict[str, Cells] = {}
    for column, (name, cells) in enumerate(zip(table.names, table.columns, strict=True)):
        if name in sides:
            raise DataError(f"it has two columns headed {name!r}. Rename one")
        if name and column not in used:
            is_doubtful = table.separator and (
                has_decimal_commas(cells) or (table.separator == ";" and may_have_thousands(cells))
            )
            if is_doubtful:
                warn(
                    f"The column {name!r} stays text, as its commas or points could be decimal or mark thousands"
                )
            cells = filled(typed(cells) if table.separator and not is_doubtful else cells)
            cells = root.make_absolute(cells) if cells.type == TEXT else cells
            sides[name] = cells if rows is None else cells.take(rows)
    return ListedTable(
        root, paths, labels if labels is None or rows is None else labels.take(rows), sides
    ), classes
