"""The rows of a table as images, labels, splits and other columns."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.batch.column import Values
from feedline.batch.lazy import ByteRanges
from feedline.core.errors import DataError, format_list, redacted, warn
from feedline.core.spec import Array, Spec
from feedline.io.arrow import Chunk, chunk_of, fields_of
from feedline.io.tables import TEXT, ArrowArray, ArrowColumns, as_text, flags, is_list
from feedline.io.text import ROWS_LOOKED_AT
from feedline.sources.folders.table import ImageTable, StringArray
from feedline.sources.matching import IDS, drop_extension, fold_id, match_names, pick_image_names
from feedline.sources.names import SPLITS, parse_name
from feedline.sources.paths import IMAGE_EXTENSIONS, Missing, refuse_missing
from feedline.sources.shards.arrow import BYTES, copied
from feedline.sources.tables.columns import column_of, read_head
from feedline.sources.tables.labels import (
    Tags,
    filled,
    has_decimal_commas,
    labels_of,
    may_have_thousands,
    tags_of,
    typed,
)
from feedline.sources.tree import Folder

_MANY_IMAGES = 10_000
_BYTES = pa.large_binary()
"""Files' names need not be UTF-8."""

LabelKey: TypeAlias = str | int | Sequence[str | int] | None


_HEADING = re.compile(r"(?i).*(split|set|partition|stage|phase|usage)")
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class Root:
    """It is listed in full only if the cells are not simply paths from it."""

    def __init__(self, folder: Folder, extensions: tuple[str, ...] = IMAGE_EXTENSIONS) -> None:
        self.folder, self._extensions = folder, extensions
        self._is_image: dict[str, bool] = {}

    @functools.cached_property
    def paths(self) -> ArrowArray:
        """Of every image, from here."""
        paths = _split(
            [self.folder.name_images(folder, self._extensions) for folder in self.folder.sort_below()]
        )
        if not len(paths):
            raise DataError(f"there is no image in {self.folder.path}. {self.folder.describe()}. Check root")
        return paths

    def has(self, cell: str) -> bool:
        return os.path.isfile(os.path.join(self.folder.path, cell))

    def pick_images(self, cells: Iterable[str]) -> set[str]:
        """The cells that name an image. Among many images, those that are spelled exactly are enough."""
        if new := (distinct := set(cells)) - self._is_image.keys():
            self._is_image |= dict.fromkeys(new, False) | dict.fromkeys(self._find_images(new), True)
        return {cell for cell in distinct if self._is_image[cell]}

    def _find_images(self, distinct: set[str]) -> set[str]:
        if paths := {*filter(self.has, distinct)}:
            return paths
        exact = pick_image_names(distinct, self.folder.walk())
        if exact and sum(folder.image_count for folder in self.folder.walk()) > _MANY_IMAGES:
            return exact
        ids = {fold_id(os.path.basename(path)) for path in _to_strings(self.paths)}
        return {cell for cell in distinct if fold_id(cell.replace("\\", "/").rpartition("/")[2]) in ids}

    def locate(
        self, cells: ArrowArray, place: Callable[[int], str], missing: Missing
    ) -> tuple[Array | None, ArrowArray]:
        """The rows whose images are there, unless that is all, and the path of each from here."""
        is_no_name = pc.or_(pc.equal(cells, ""), pc.match_substring(cells, "\0"))
        for row in np.flatnonzero(flags(is_no_name))[:1].tolist():
            raise DataError(f"{place(row)} names no image. Give it one, or remove the row")
        tried = cells.take(np.linspace(0, len(cells) - 1, min(len(cells), ROWS_LOOKED_AT), dtype=np.int64))
        are_there = np.array([*map(self.has, tried.to_pylist())])
        if len(tried) < len(cells):
            are_there = self._check(cells) if are_there.any() else np.zeros(len(cells), bool)
        if are_there.all():
            return None, cells.view(_BYTES)
        exact = None if are_there.any() else self._match_exactly(cells, tried[0].as_py())
        indices = self._match(cells, place) if exact is None else exact
        paths = self.paths.take(np.maximum(indices, 0))
        if are_there.any():  # these may lie outside the folder, or have any extension
            paths = pc.if_else(are_there, cells.view(_BYTES), paths)
        if (is_found := are_there | (indices >= 0)).all():
            return None, paths
        absent, where = np.flatnonzero(~is_found), f"an image in {self.folder.path}"
        names = [redacted(name[:200]) for name in cells.take(absent).to_pylist()]
        if not is_found.any():
            raise DataError(f"{place(0)} names {names[0]!r}, which is not {where}, nor is any other")
        problem = f"it is not {where}. Add the file, or remove its row."
        first = {names[0]: f"{place(int(absent[0]))} names it, but {problem}"}
        refuse_missing(dict.fromkeys(names, problem) | first, missing)
        return np.flatnonzero(is_found), paths.filter(is_found)

    def _check(self, cells: ArrowArray) -> Array:
        """Whether each path is a file. Only the folders that they name are listed."""
        runs = []
        for prefix in _cut(cells, "/", keeps_end=False).unique().to_pylist():
            if os.path.isdir(path := os.path.join(self.folder.path, prefix or os.curdir)) and (
                folder := Folder.at(path)
            ):
                names = "\0".join(filter(None, [folder.listing.images, *folder.listing.files]))
                runs.append(names and f"{prefix}/" + names.replace("\0", f"\0{prefix}/"))
        runs.append("\0".join([*self.folder.images, *self.folder.listing.files]))
        return flags(pc.is_in(cells.view(_BYTES), _split(runs)))

    def _match_exactly(self, cells: ArrowArray, first: str) -> Array | None:
        """`_match` with no Python for a row, where every cell is exactly a path or a name, as the first is."""
        keys = self.paths if "/" in first else _cut(self.paths, os.sep, keeps_end=True)
        if drop_extension(first) == first:
            keys = _cut(keys, ".", keeps_end=False)
        cells = (pc.utf8_ltrim(cells, "/") if first.startswith("/") else cells).view(_BYTES)
        if (found := pc.index_in(cells, keys)).null_count:
            return None
        indices, is_unlisted = flags(found), np.ones(len(keys), bool)
        is_unlisted[indices] = False
        has_rivals = is_unlisted.any() and pc.any(pc.is_in(cells, keys.filter(is_unlisted))).as_py()
        return None if has_rivals else indices

    def _match(self, cells: ArrowArray, place: Callable[[int], str]) -> Array:
        return match_names(cells.to_pylist(), _to_strings(self.paths), IDS, self.folder.path, place=place)

    def name_folders(self, paths: ArrowArray) -> ArrowArray:
        """The folder in this one that holds each image, or empty text."""
        first = pc.list_element(pc.split_pattern(paths, os.sep, max_splits=1), 0)
        return pc.if_else(pc.match_substring(paths, os.sep), first, pa.scalar(b"", _BYTES)).view(TEXT)

    def make_absolute(self, cells: ArrowArray) -> ArrowArray:
        """A column that names image files here, such as masks, as paths that can be opened from anywhere."""
        tried = pc.replace_substring(
            cells.filter(pc.not_equal(cells, ""))[:ROWS_LOOKED_AT], "\\", "/"
        ).to_pylist()
        if any(drop_extension(cell) == cell for cell in tried) or not any(map(self.has, tried)):
            return cells
        start, nothing = pa.scalar(os.path.join(self.folder.path, ""), TEXT), pa.scalar("", TEXT)
        whole = pc.binary_join_element_wise(start, pc.replace_substring(cells, "\\", "/"), nothing)
        return pc.if_else(pc.match_substring_regex(cells, r"^($|/|[A-Za-z]:)"), cells, whole)


def to_names(paths: ArrowArray) -> StringArray:
    return StringArray.of_bytes(_join(paths)) if len(paths) else StringArray()


def _to_strings(paths: ArrowArray) -> list[str]:
    return str(_join(paths), "utf-8", "surrogatepass").split("\0")


def _join(paths: ArrowArray) -> memoryview:
    whole = pa.LargeListArray.from_arrays([0, len(paths)], paths.view(_BYTES))
    return memoryview(pc.binary_join(whole, pa.scalar(b"\0", _BYTES))[0].as_buffer())


def _split(runs: list[str]) -> ArrowArray:
    """From names that are joined by NULs."""
    encoded = [run.encode("utf-8", "surrogatepass") for run in runs if run]
    return pc.split_pattern(pa.array(encoded, _BYTES), b"\0").flatten()


def _cut(names: ArrowArray, mark: str, *, keeps_end: bool) -> ArrowArray:
    """What is before or after the last mark. A name without one is whole if its end is kept."""
    parts = pc.split_pattern(names, mark, max_splits=1, reverse=True)
    starts = parts.offsets.to_numpy()
    return parts.values.take(
        starts[1:] - 1 if keeps_end else starts[:-1][np.diff(starts) > 1] if mark == "/" else starts[:-1]
    )


class ListedTable(ImageTable):
    def __init__(
        self, root: Root, paths: ArrowArray, labels: Array | Tags | None, sides: Mapping[str, ArrowArray]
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
            return ByteRanges(chunk.values.ctypes.data + starts, ends - starts, chunk)
        return copied(iter([(chunk, np.arange(len(indices)), indices)]), len(indices), spec)

    def identity(self) -> str:
        digest = hashlib.blake2b()
        arrays = [array for chunk in self._sides.values() for array in (chunk.values, *chunk.offsets)]
        for array in (*arrays, *(self._tags[:2] if self._tags else ())):
            digest.update(np.ascontiguousarray(array).data)
        return f"{super().identity()} with {digest.hexdigest()}"


def read_label_columns(
    table: ArrowColumns, label: LabelKey, classes: Sequence[str] | None, training: Sequence[str] | None = None
) -> tuple[Array | Tags | None, Sequence[str] | None]:
    """The labels of every row, and the classes."""
    if not (used := find_label_columns(table, label)):
        return None, classes
    if isinstance(label, list) or is_list(table.columns[used[0]].type):
        tags = tags_of(table, used, classes, training)
        return tags, tags.classes
    return labels_of(as_text(table.columns[used[0]], str(label)), classes, table.place, training)


def find_label_columns(table: ArrowColumns, label: LabelKey) -> list[int]:
    return [column_of(table, key) for key in ([label] if isinstance(label, str | int) else label or [])]


def locate_images(
    table: ArrowColumns, root: Root, image: str | int, missing: Missing
) -> tuple[Array | None, ArrowArray]:
    """As `Root.locate`."""
    cells = table.columns[column_of(table, image)]
    if not len(table):
        raise DataError("it has no rows")
    if pa.types.is_binary(cells.type) or pa.types.is_struct(cells.type):
        raise DataError(f"the column {image!r} holds {cells.type}, not files' names. See fl.parquet")
    return root.locate(as_text(cells, str(image)), table.place, missing)


def read_rows(
    table: ArrowColumns,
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
    sides: dict[str, ArrowArray] = {}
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


class SplitColumn(NamedTuple):
    heading: str
    rows: dict[str, Array]
    """The rows of each split that has any. A row with another value, such as "extra", is in none."""


def find_split_column(table: ArrowColumns, label: LabelKey) -> SplitColumn | None:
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


def choose_rows(
    table: ArrowColumns, label: LabelKey, split: str | None
) -> tuple[ArrowColumns, ArrowColumns | None]:
    """Return the rows of a split, and for a held-out one the training rows, whose numbering it shares."""
    if split in (None, "all"):
        return table, None
    if not (column := find_split_column(table, label)):
        raise DataError(f"none of its columns {format_list(table.names)} names splits. Leave split out")
    if split not in column.rows:
        raise DataError(
            f"its column {column.heading!r} has no split {split!r}, but {format_list(column.rows)}"
        )
    training = None if split == "train" else column.rows.get("train")
    return table.take(column.rows[split]), None if training is None else table.take(training)


def _parse_split(value: str) -> str | None:
    return None if (name := parse_name(value)).rest else name.split


def _parse_flag(value: str, split: str | None) -> str | None:
    """A row that is not `is_valid` is for training, and one that is not `is_train` is for testing."""
    is_set = _FLAGS.get(value.strip().lower())
    return None if is_set is None else split if is_set else "test" if split == "train" else "train"
