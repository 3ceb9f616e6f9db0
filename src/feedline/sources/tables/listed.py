"""A table's rows as images, labels and other columns."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.batch.column import Values
from feedline.core.errors import DataError, RowError, listing, suggestion, warn
from feedline.core.spec import Array, Spec, is_fixed
from feedline.formats.arrow import Chunk, chunk_of, fields_of
from feedline.formats.grid import TEXT, Cells, Grid, as_text, flags, is_list
from feedline.formats.sheet import ROWS_LOOKED_AT
from feedline.sources.folders.label_lookup import Lookup, have_extensions, names_of
from feedline.sources.folders.label_values import labels_of
from feedline.sources.folders.scan import Scan
from feedline.sources.folders.table import ImageTable, Names
from feedline.sources.paths import PathLike, absolute, contents
from feedline.sources.tables.layout import plain
from feedline.sources.tables.sides import filled, has_decimal_commas, typed
from feedline.sources.tables.tags import Tags, tags_of


class Root:
    """The folder of the images. It is listed only if the cells are not simply their paths."""

    def __init__(self, given: PathLike) -> None:
        self.path, self.prefix = absolute(given), os.path.join(os.path.expanduser(given), "")

    @functools.cached_property
    def scan(self) -> Scan:
        return Scan(self.path)

    @functools.cached_property
    def lookup(self) -> Lookup:
        if not (images := Names(self.scan.everything())):
            raise DataError(
                f"there is no image in {self.path}, which holds {contents(self.path)}. Check root"
            )
        return Lookup(self.path, images)

    def has(self, cell: str) -> bool:
        return os.path.isfile(os.path.join(self.path, cell))

    def known(self, cells: Iterable[str]) -> set[str]:
        distinct = set(cells)
        return {*filter(self.has, distinct)} or self.lookup.known(distinct)

    def paths(self, cells: Cells, place: Callable[[int], str]) -> Cells:
        is_no_name = pc.or_(pc.equal(cells, ""), pc.match_substring(cells, "\0"))
        for row in np.flatnonzero(flags(is_no_name))[:1].tolist():
            raise DataError(f"{place(row)} names no image. Give it one, or remove the row")
        tried = cells.take(np.linspace(0, len(cells) - 1, min(len(cells), ROWS_LOOKED_AT), dtype=np.int64))
        are_there = [*map(self.has, tried.to_pylist())]
        if all(are_there) or (any(are_there) and have_extensions(cells).all()):
            return cells
        return self.lookup.paths.take(self.lookup.rows(cells, place))

    def joined(self, cells: Cells) -> Cells:
        """A column that names image files here, such as masks, as paths that can be opened from anywhere."""
        is_empty = pc.equal(cells, "")
        named = cells.filter(pc.invert(is_empty))
        tried = pc.replace_substring(named[:ROWS_LOOKED_AT], "\\", "/")
        if not (have_extensions(tried).all() and any(map(self.has, tried.to_pylist()))):
            return cells
        start, nothing = pa.scalar(os.path.join(self.path, ""), TEXT), pa.scalar("", TEXT)
        whole = pc.binary_join_element_wise(start, pc.replace_substring(cells, "\\", "/"), nothing)
        return pc.if_else(pc.match_substring_regex(cells, r"^($|/|[A-Za-z]:)"), cells, whole)


class ListedTable(ImageTable):
    def __init__(
        self, root: Root, paths: Cells, labels: Array | Tags | None, sides: Mapping[str, Cells]
    ) -> None:
        self._tags = labels if isinstance(labels, Tags) else None
        self.labels = None if isinstance(labels, Tags) else labels
        super().__init__(
            f"table of {root.path.name}", str(root.path), root.prefix, names_of(paths), self.labels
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
        if is_fixed(spec) and not spec.shape:
            return chunk.values[indices]
        rows = []
        for place, row in enumerate(indices.tolist()):
            try:
                rows.append(_sample(chunk, row, spec))
            except ValueError as error:
                raise RowError(place, f"{name!r}: {error}. Leave the column out with keep") from None
        return np.stack(rows) if is_fixed(spec) else rows

    def identity(self) -> str:
        digest = hashlib.blake2b()
        arrays = [array for chunk in self._sides.values() for array in (chunk.values, *chunk.offsets)]
        for array in (*arrays, *(self._tags[:2] if self._tags else ())):
            digest.update(np.ascontiguousarray(array).data)
        return f"{super().identity()} with {digest.hexdigest()}"


def _sample(chunk: Chunk, row: int, spec: Spec) -> Any:
    if spec == Spec(bytes):
        return chunk.values[chunk.offsets[0][row] : chunk.offsets[0][row + 1]].tobytes()
    return chunk.sample(row, spec)


def of_grid(
    table: Grid,
    root: Root,
    image: str | int,
    label: str | int | Sequence[str | int] | None,
    classes: Sequence[str] | None,
) -> tuple[ListedTable, Sequence[str] | None]:
    """With the classes."""
    file = column_of(table, image)
    used = [column_of(table, key) for key in ([label] if isinstance(label, str | int) else label or [])]
    if not len(table):
        raise DataError("it has no rows")
    if pa.types.is_binary(kind := table.columns[file].type) or pa.types.is_struct(kind):
        raise DataError(f"the column {image!r} holds {kind}, not files' names. See fl.parquet")
    paths = root.paths(as_text(table.columns[file], str(image)), table.place)
    labels: Array | Tags | None = None
    if used and (isinstance(label, list) or is_list(table.columns[used[0]].type)):
        labels = tags_of(table, used, classes)
        classes = labels.classes
    elif used:
        labels, classes = labels_of(as_text(table.columns[used[0]], str(label)), classes, table.place)
    sides: dict[str, Cells] = {}
    for column, (name, cells) in enumerate(zip(table.names, table.columns, strict=True)):
        if name in sides:
            raise DataError(f"it has two columns headed {name!r}. Rename one")
        if name and column not in (file, *used):
            cells = filled(typed(cells) if table.is_text else cells)
            if table.is_text and has_decimal_commas(cells):
                warn(
                    f"The column {name!r} stays text. If its commas are decimal, save it with points instead"
                )
            sides[name] = root.joined(cells) if cells.type == TEXT else cells
    return ListedTable(root, paths, labels, sides), classes


def column_of(table: Grid, key: str | int) -> int:
    if isinstance(key, int):
        if key >= len(table.names):
            raise DataError(f"it has no column {key}. Counted from 0, its columns are {listing(table.names)}")
        return key
    found = [column for column, name in enumerate(table.names) if name == key] or [
        column for column, name in enumerate(table.names) if plain(name) == plain(key)
    ]
    if not found:
        raise DataError(f"it has no column {key!r}. {suggestion(key, table.names).rstrip('.')}")
    if len(found) > 1:
        raise DataError(f"its columns {listing(found)} are each headed {key!r}. Give the number of one")
    return found[0]
