"""Choosing the rows of a table's split, and turning them into images, labels and further columns."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from feedline.batch.column import Values
from feedline.batch.lazy import ByteRanges
from feedline.core.errors import DataError, format_list, warn
from feedline.core.spec import Array, Spec
from feedline.io.arrow import Chunk, iter_leaves, make_chunk
from feedline.io.tables import TEXT, ArrowArray, ArrowColumns
from feedline.sources.folders.table import ImageTable
from feedline.sources.names import SPLITS, parse_name
from feedline.sources.paths import Missing
from feedline.sources.shards.arrow import BYTES, copy_rows
from feedline.sources.tables.columns import LabelKey, find_column, find_label_columns, read_head
from feedline.sources.tables.image_root import ImageRoot, to_string_array
from feedline.sources.tables.labels import Tags, fill_nulls, has_ambiguous_numbers, infer_type, read_labels

_SPLIT_HEADER = re.compile(r"(?i).*(split|set|partition|stage|phase|usage)")
_BOOLEANS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(
    ("0", "0.0", "false", "no"), False
)


class ListedTable(ImageTable):
    """The images that a table lists, with its labels and its other columns."""

    def __init__(
        self,
        root: ImageRoot,
        paths: ArrowArray,
        labels: Array | Tags | None,
        extras: Mapping[str, ArrowArray],
    ) -> None:
        folder, class_labels = root.folder, None if isinstance(labels, Tags) else labels
        super().__init__(
            f"table of {folder.name}", folder.path, folder.path_prefix, to_string_array(paths), class_labels
        )
        self._tags = labels if isinstance(labels, Tags) else None
        columns = dict(self.columns)
        if self._tags:
            columns = {"image": Spec(bytes), "label": Spec(np.float32, (len(self._tags.classes),))} | columns
        self._extras: dict[str, Chunk] = {}
        for header, cells in extras.items():
            for name, leaf in iter_leaves(f"table.{header}" if header in columns else header, cells.type):
                if leaf.spec:
                    columns[name], self._extras[name] = leaf.spec, make_chunk(cells, leaf)
                else:
                    warn(f"Left out the column {name!r}, whose type no array can hold")
        self.columns = columns

    def read(self, name: str, indices: Array) -> Values:
        if name == "label" and self._tags:
            return self._tags.to_multi_hot(indices)
        if name == "path" and not self._are_names_relative:
            return [os.path.join(self._prefix, self._names[index]) for index in indices.tolist()]
        if name not in self._extras:
            return super().read(name, indices)
        chunk, spec = self._extras[name], self.columns[name]
        if spec == BYTES:
            starts, ends = chunk.offsets[0][indices], chunk.offsets[0][indices + 1]
            return ByteRanges(chunk.values.ctypes.data + starts, ends - starts, chunk)
        return copy_rows(iter([(chunk, np.arange(len(indices)), indices)]), len(indices), spec)

    def identity(self) -> str:
        digest = hashlib.blake2b()
        arrays = [array for chunk in self._extras.values() for array in (chunk.values, *chunk.offsets)]
        if self._tags:
            arrays += [self._tags.starts, self._tags.labels]
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
        return f"{super().identity()} with {digest.hexdigest()}"


def make_table(
    table: ArrowColumns,
    root: ImageRoot,
    image: str | int,
    label: LabelKey,
    classes: Sequence[str] | None,
    training: Sequence[str] | None,
    missing: Missing,
    keep: Sequence[str] = (),
) -> tuple[ListedTable, Sequence[str] | None]:
    """Return the rows whose images are there, and the classes, which include those of skipped rows."""
    used = [find_column(table, image), *find_label_columns(table, label)]
    rows, paths = root.locate_images(table, image, missing)
    labels, classes = read_labels(table, label, classes, training)
    if labels is not None and rows is not None:
        labels = labels.take(rows)
    extras: dict[str, ArrowArray] = {}
    kept = [find_column(table, header) for header in keep]
    for column, (name, cells) in enumerate(zip(table.names, table.columns, strict=True)):
        if name in extras:
            raise DataError(f"it has two columns headed {name!r}. Rename one")
        if not name or column in used:
            if column in kept:
                extras[name] = cells if rows is None else cells.take(rows)
            continue
        if table.separator and has_ambiguous_numbers(cells, table.separator):
            warn(
                f"The column {name!r} stays text, as its commas or points could be decimal or mark thousands"
            )
        elif table.separator:
            cells = infer_type(cells)
        cells = fill_nulls(cells)
        if cells.type == TEXT:
            cells = root.resolve_paths(cells)
        extras[name] = cells if rows is None else cells.take(rows)
    return ListedTable(root, paths, labels, extras), classes


class SplitColumn(NamedTuple):
    header: str
    rows: dict[str, Array]
    """The rows of each split that has any."""
    other_values: list[str]
    """Values such as "holdout" or "", whose rows are in no split."""

    @property
    def divides_rows(self) -> bool:
        """Whether the rows are not all of one split."""
        return len(self.rows) > 1 or bool(self.other_values)


def select_split(
    table: ArrowColumns, label: LabelKey, split: str | None
) -> tuple[ArrowColumns, ArrowColumns | None]:
    """Return the rows of a split, and for a held-out one the training rows, whose numbering it shares."""
    if split in (None, "all"):
        return table, None
    if not (column := find_split_column(table, label)):
        raise DataError(f"none of its columns {format_list(table.names)} names splits. Leave split out")
    if split not in column.rows:
        raise DataError(
            f"its column {column.header!r} has no split {split!r}, but {format_list(column.rows)}"
        )
    training = None if split == "train" else column.rows.get("train")
    return table.take(column.rows[split]), None if training is None else table.take(training)


def find_split_column(table: ArrowColumns, label: LabelKey) -> SplitColumn | None:
    """Find the column that names the most splits. Several flags, such as `is_train` and `is_val`, count as one.

    A lone `train` among other words counts only under a header for splits.
    """
    label_columns = find_label_columns(table, label)
    columns, flags = [], {}
    for index, (header, head) in enumerate(zip(table.names, read_head(table), strict=True)):
        if index in label_columns or table.columns[index].type.num_fields:
            continue
        name = parse_name(header)
        flagged_split = name.split if name.rest in ("is", "is image") else None
        has_split_header = flagged_split or _SPLIT_HEADER.fullmatch(header)
        if has_split_header or any(map(_parse_split, {*head})):
            column = _read_split_column(header, table.columns[index], flagged_split)
            if len(column.rows) >= (1 if has_split_header else 2):
                columns.append(column)
            if flagged_split in column.rows:
                flags[str(flagged_split)] = column
    if len(flags) > 1:
        rows = {split: flags[split].rows[split] for split in SPLITS if split in flags}
        counts = np.bincount(np.concatenate([*rows.values()]), minlength=len(table))
        problems = ["no flag or several"] if (counts != 1).any() else []
        columns.insert(0, SplitColumn(" and ".join(flag.header for flag in flags.values()), rows, problems))
    return max(columns, key=lambda column: (len(column.rows), column.divides_rows), default=None)


def _read_split_column(header: str, cells: ArrowArray, flagged_split: str | None) -> SplitColumn:
    encoded = cells.cast(TEXT).fill_null("").dictionary_encode()
    values, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    if flagged_split:
        splits = [_parse_flag(value, flagged_split) for value in values]
    else:  # beside `test`, `eval` is something else
        usual = {_parse_split(value) for value in values if not parse_name(value).is_rare}
        splits = [
            None if parse_name(value).is_rare and _parse_split(value) in usual else _parse_split(value)
            for value in values
        ]
    rows = {
        split: np.flatnonzero(np.array([named == split for named in splits])[codes])
        for split in SPLITS
        if split in splits
    }
    return SplitColumn(
        header, rows, [value for value, split in zip(values, splits, strict=True) if not split]
    )


def _parse_split(value: str) -> str | None:
    return None if (name := parse_name(value)).rest else name.split


def _parse_flag(value: str, split: str) -> str | None:
    """Return a flag's split. A false `is_valid` means training, and a false `is_train` means testing."""
    if (is_set := _BOOLEANS.get(value.strip().lower())) is None:
        return None
    opposite = "test" if split == "train" else "train"
    return split if is_set else opposite
