"""What tables of Arrow columns share, whether they come from Parquet or from Hugging Face."""

import contextlib
import functools
import json
import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, Values, merge
from feedline.batch.lazy import ByteRanges, Files
from feedline.core.errors import DataError, RowError, format_list, renumber_errors, warn
from feedline.core.spec import Array, Spec, is_fixed
from feedline.io.arrow import Chunk, Leaf, fields_of, pyarrow
from feedline.sources.paths import IMAGE_EXTENSIONS
from feedline.sources.shards.shard import Shard
from feedline.sources.shards.table import ShardTable, chosen_columns

BYTES = Spec(bytes)
Parts = Iterator[tuple[Chunk, Array, Array]]
"""For each row group: the column, its rows' places in the batch, and their places in the group."""

_IMAGE_STARTS = b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*"


@dataclass(frozen=True)
class Schema:
    owner: str
    """The file's name, for messages."""
    fields: dict[str, Leaf]
    features: dict[str, Any]
    """What Hugging Face's `datasets` says of each column, if it wrote the file."""

    @classmethod
    def of(cls, owner: str, schema: Any) -> "Schema":
        with parsing(owner, "its schema"):
            pairs = [pair for column in schema for pair in fields_of(column.name, column.type)]
        if len(fields := dict(pairs)) < len(pairs):
            raise DataError(f"Cannot read {owner}: two of its columns have the same name. Rename one.")
        return cls(owner, fields, _features(schema.metadata or {}))

    def feature(self, column: str) -> dict[str, Any]:
        """That of the column's innermost values, through any structs and lists."""
        feature: Any = self.features
        leaf = self.fields[column]
        for part in leaf.path[: len(leaf.path) - leaf.is_file]:
            feature = _item_of(feature.get(part))
        return dict(feature)

    def classes(self, column: str) -> list[str] | None:
        feature = self.feature(column)
        names = feature.get("names") if feature.get("_type") == "ClassLabel" else None
        return [*map(str, names)] if isinstance(names, list) else None


def agreed_columns(schemas: Sequence[Schema], columns: str | Sequence[str] | None) -> dict[str, Spec]:
    fields = {name: field for schema in schemas for name, field in schema.fields.items()}
    names = list(fields) if columns is None else chosen_columns(columns, fields)
    specs = {name: spec for name in names if (spec := fields[name].spec)}
    if odd := [name for name in names if name not in specs]:
        problem = f"No array can hold the type of {format_list(odd)} in {schemas[0].owner}"
        if columns is not None or not specs:
            raise DataError(f"{problem}. Choose other columns, or store it as numbers, text or bytes.")
        warn(f"{problem}, so it is left out. Choose with columns=.")
    if not specs:
        raise DataError(f"Cannot read {schemas[0].owner}: it has no columns.")
    for schema in schemas:
        for name, spec in specs.items():
            if (found := name in schema.fields and schema.fields[name].spec) != spec:
                raise DataError(
                    f"The column {name!r} is {found or 'absent'} in {schema.owner}, but {spec} in another file. "
                    "Open files of one dataset, or name the columns that they share in columns=."
                )
    return specs


def agreed_classes(schemas: Sequence[Schema], columns: Mapping[str, Spec]) -> list[str] | None:
    """Those of `label`, or else of the first column that has any and is no list or part of a struct."""
    plain = [name for name in columns if len(schemas[0].fields[name].path) == 1 and not columns[name].shape]
    found = {name: classes_in(schemas, name) for name in plain}
    return found.get("label") if "label" in columns else next(filter(None, found.values()), None)


def classes_in(schemas: Sequence[Schema], name: str) -> list[str] | None:
    named = [(schema.owner, names) for schema in schemas if (names := schema.classes(name))]
    for owner, names in named:
        if names != named[0][1]:
            raise DataError(
                f"The classes of {name!r} differ between {named[0][0]} and {owner}, so a label "
                "would mean two things. Open files of one dataset."
            )
    return named[0][1] if named else None


@contextlib.contextmanager
def parsing(owner: str, part: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (OSError, ValueError, LookupError, pyarrow().ArrowException) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise DataError(
            f"Cannot read {owner}: {part} is damaged ({cause}). Download or copy it again."
        ) from error


def _item_of(feature: Any) -> dict[str, Any]:
    """A list is written as one, or as a "feature" beside its "_type"."""
    while True:
        if isinstance(feature, list) and feature:
            feature = feature[0]
        elif isinstance(feature, dict) and isinstance(feature.get("_type"), str) and "feature" in feature:
            feature = feature["feature"]
        else:
            return feature if isinstance(feature, dict) else {}


def _features(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata[b"huggingface"])["info"]["features"].items())
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}


class ArrowTable(ShardTable):
    def __init__(
        self, shards: Sequence[Shard], blocks: Sequence[Sequence[int]], columns: str | Sequence[str] | None
    ) -> None:
        super().__init__(shards, blocks)
        self.columns = agreed_columns(self._schemas, columns)
        self.classes = agreed_classes(self._schemas, self.columns)
        self._stored_as = {name: name for name in self.columns}
        self._folder = os.getcwd()
        self._as_floats: set[str] = set()
        self._side_columns: set[str] = set()
        """Those whose nulls are given as blanks, since the row still has its image."""

    def image_columns(self) -> list[str]:
        """Those that hold image files. A sole one is named `image` from now on."""
        images = [name for name in self.columns if self._holds_images(name)]
        self._side_columns = {
            name for name in self.columns if images and name not in images and self._has_blank(name)
        }
        for name in self._side_columns:
            # As in pandas, so that no number passes for a null.
            if (
                (spec := self.columns[name]).dtype.kind in "iub"
                and not spec.shape
                and self._may_have_nulls(name)
            ):
                self.columns = {**self.columns, name: Spec(np.float64)}
                self._as_floats.add(name)
        if len(images) != 1 or "image" in self.columns:
            return images
        self.columns = {"image" if name in images else name: spec for name, spec in self.columns.items()}
        self._stored_as["image"] = images[0]
        return ["image"]

    def classes_of(self, name: str) -> Sequence[str] | None:
        return classes_in(self._schemas, self._stored_as[name])

    def feature(self, name: str) -> dict[str, object]:
        return self._schemas[0].feature(self._stored_as[name])

    def origin(self, index: int) -> str:
        owner = self.owner(index)
        return f"{self._schemas[owner].owner}: row {index - self.shard_starts[owner]}"

    @property
    @abstractmethod
    def _schemas(self) -> Sequence[Schema]: ...

    @abstractmethod
    def _may_have_nulls(self, name: str) -> bool: ...

    @abstractmethod
    def _first_chunk(self, name: str) -> Chunk:
        """The first that has rows."""

    @abstractmethod
    def _paths(self, name: str, indices: Array) -> list[str]:
        """What a struct of bytes and path has as its paths. A null is an empty one."""

    @abstractmethod
    def _all_paths(self) -> list[str]:
        """Of every image that has a path in place of bytes."""

    def _has_blank(self, name: str) -> bool:
        """A label has none, as any number would name a class. Nor has a list of a fixed size."""
        is_label = name in ("label", "labels") or self.feature(name).get("_type") == "ClassLabel"
        return not is_label and not self._leaf(name).is_file and not any(self.columns[name].shape)

    def _check_nulls(self, name: str, missing: Array, places: Array) -> None:
        """No whole number or bool can stand for a null."""
        if missing.any() and (name not in self._side_columns or self.columns[name].dtype.kind in "iub"):
            raise RowError(int(places[missing.argmax()]), null_problem(name))

    def _with_files(self, name: str, indices: Array, missing: Array) -> Files | list[bytes]:
        """Rows of which some have no bytes, and so are given by their paths."""
        places, others = np.flatnonzero(missing), np.flatnonzero(~missing)
        paths = self._paths(name, indices[places])
        for place, path in zip(places.tolist(), paths, strict=True):
            if problem := self._path_problem(name, path) if path else null_problem(name):
                raise RowError(place, problem)
        files = Files([os.path.join(self._folder, path) for path in paths], lambda: self._root)
        if not len(others):
            return files
        with renumber_errors(others):
            embedded = self.read(name, indices[others])
        contents = merge([(places, Column(files)), (others, Column(embedded))], Buffers()).values
        assert isinstance(contents, list)
        return contents

    def _path_problem(self, name: str, path: str) -> str | None:
        if "://" not in path:
            return None
        return (
            f"{name!r} is a URL or lies in an archive. Embed the files with the dataset's save_to_disk, "
            "and open that folder with fl.open"
        )

    def identity(self) -> str:
        return f"{super().identity()} with paths from {self._folder}"

    @property
    def _file_columns(self) -> list[str]:
        return [name for name in self.columns if self._leaf(name).is_file and len(self)]

    @functools.cached_property
    def _root(self) -> str:
        return os.path.commonpath(
            {os.path.dirname(os.path.join(self._folder, path)) for path in self._all_paths()}
        )

    def _leaf(self, name: str, owner: int = 0) -> Leaf:
        leaf = self._schemas[owner].fields[self._stored_as[name]]
        return leaf._replace(spec=Spec(np.float64)) if name in self._as_floats else leaf

    def _holds_images(self, name: str) -> bool:
        if self.columns[name] != BYTES or not len(self):
            return False
        if self.feature(name).get("_type") == "Image":
            return True
        chunk = self._first_chunk(name)
        if self._leaf(name).is_file and chunk.missing.all():
            paths = self._paths(name, np.arange(min(len(chunk.missing), 8)))
            return any(path.lower().endswith(IMAGE_EXTENSIONS) for path in paths)
        starts = chunk.offsets[0][:-1][~chunk.missing][:8]
        return any(_is_image(chunk.values[start : start + 16].tobytes()) for start in starts)


def null_problem(name: str) -> str:
    return f'{name!r} is null. Leave the column out with keep, or such samples with on_error="skip"'


def places_by_group(groups: Array) -> list[Array]:
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


def is_flat(spec: Spec) -> bool:
    """Whether it is bytes or a single number, which `joined` takes."""
    return spec == BYTES or (is_fixed(spec) and not spec.shape)


def joined(spec: Spec, chunks: Sequence[Chunk]) -> ByteRanges | Array:
    """Every row of a column. Bytes stay where they are."""
    if spec != BYTES:
        return np.concatenate([chunk.values for chunk in chunks])
    addresses = np.concatenate([chunk.values.ctypes.data + chunk.offsets[0][:-1] for chunk in chunks])
    return ByteRanges(addresses, np.concatenate([np.diff(chunk.offsets[0]) for chunk in chunks]), chunks)


def copied(parts: Parts, count: int, spec: Spec) -> Values:
    """A batch's rows of anything but bytes."""
    return _numbers(parts, count, spec) if is_fixed(spec) else _listed(parts, count, spec)


def _is_image(content: bytes) -> bool:
    is_bitmap = content[:2] == b"BM" and content[6:10] == bytes(4)
    return content.startswith(_IMAGE_STARTS) or content[8:12] == b"WEBP" or is_bitmap


def _numbers(parts: Parts, count: int, spec: Spec) -> Array:
    shape: Any = spec.shape
    out = np.empty((count, *shape), spec.dtype)
    for chunk, places, rows in parts:
        if shape and chunk.missing.any():  # a null list takes no room
            out[places] = [chunk.sample(row, spec) for row in rows.tolist()]
        else:
            out[places] = chunk.values.reshape(len(chunk.missing), *shape)[rows]
    return out


def _listed(parts: Parts, count: int, spec: Spec) -> list[Any]:
    out: list[Any] = [None] * count
    for chunk, places, rows in parts:
        for place, row in zip(places.tolist(), rows.tolist(), strict=True):
            try:
                out[place] = chunk.sample(row, spec)
            except ValueError as error:
                raise RowError(place, f"{error}. Leave the column out with keep") from None
    return out
