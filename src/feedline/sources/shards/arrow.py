"""The one table of Arrow columns, which Parquet files and Hugging Face datasets supply with chunks."""

import contextlib
import functools
import json
import os
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, Values, merge_columns
from feedline.batch.lazy import ByteRanges, Files, take
from feedline.core.errors import DataError, FileChanged, RowError, format_list, renumber_errors, warn
from feedline.core.spec import Array, Spec, is_fixed
from feedline.io.arrow import Chunk, Leaf, import_pyarrow, iter_leaves
from feedline.sources.paths import IMAGE_EXTENSIONS
from feedline.sources.shards.shard import Shard
from feedline.sources.shards.table import ShardTable, check_columns

Slices: TypeAlias = Iterator[tuple[Chunk, Array, Array]]
"""For each chunk that a batch reads: the chunk, its rows' positions in the batch, and those rows in the chunk."""

BYTES = Spec(bytes)

_IMAGE_MAGIC = b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*"
_ROWS_SNIFFED = 8
_NO_ROWS = np.empty(0, np.int64)


@dataclass(frozen=True)
class Schema:
    """The columns of one file, with structs flattened."""

    file_name: str
    """What messages call the file."""
    fields: dict[str, Leaf]
    features: dict[str, Any]
    """What Hugging Face's `datasets` says of each column, if it wrote the file."""

    @classmethod
    def from_arrow(cls, file_name: str, schema: Any) -> "Schema":
        with report_damage(file_name, "its schema"):
            pairs = [pair for column in schema for pair in iter_leaves(column.name, column.type)]
        if len(fields := dict(pairs)) < len(pairs):
            raise DataError(f"Cannot read {file_name}: two of its columns have the same name. Rename one.")
        try:
            features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"].items())
        except (ValueError, KeyError, TypeError, AttributeError):
            features = {}
        return cls(file_name, fields, features)

    def get_feature(self, column: str) -> dict[str, Any]:
        """Return the Hugging Face feature of a column's innermost values, through any structs and lists."""
        feature: Any = self.features
        for part in _get_column_path(self.fields[column]):
            feature = _unwrap_lists(feature.get(part))
        return dict(feature)

    def get_class_names(self, column: str) -> list[str] | None:
        feature = self.get_feature(column)
        names = feature.get("names") if feature.get("_type") == "ClassLabel" else None
        return [*map(str, names)] if isinstance(names, list) else None

    def match_leaf(self, leaf: Leaf) -> Leaf:
        """Return this file's leaf for another file's: one may hold plain bytes where the other has a struct."""
        return self.fields.get(".".join(_get_column_path(leaf)), leaf)._replace(spec=leaf.spec)


@dataclass(frozen=True)
class ResidentColumn:
    """A column whose chunks are all in memory, indexed so that a shuffled batch needs no Python for each chunk."""

    chunks: Sequence[Chunk]
    null_mask: Array | None
    """Whether each row holds a null. None if no row does."""
    values: ByteRanges | Array | None
    """Every row, for a column of bytes or of single numbers. Bytes stay where Arrow put them."""

    @classmethod
    def from_chunks(cls, chunks: Sequence[Chunk], leaf: Leaf) -> "ResidentColumn":
        values: ByteRanges | Array | None = None
        if leaf.spec == BYTES:
            addresses = np.concatenate([chunk.values.ctypes.data + chunk.offsets[0][:-1] for chunk in chunks])
            lengths = np.concatenate([np.diff(chunk.offsets[0]) for chunk in chunks])
            values = ByteRanges(addresses, lengths, chunks)
        elif leaf.spec and is_fixed(leaf.spec) and not leaf.spec.shape:
            values = np.concatenate([chunk.values for chunk in chunks])
        null_mask = np.concatenate([chunk.missing for chunk in chunks])
        return cls(chunks, null_mask if null_mask.any() else None, values)

    def find_nulls(self, indices: Array) -> Array:
        """Return the positions in `indices` of the rows that hold a null."""
        return _NO_ROWS if self.null_mask is None else take(self.null_mask, indices).nonzero()[0]


class ArrowTable(ShardTable):
    """A table whose columns are stored in Arrow chunks: row groups or record batches.

    This class gathers batches, checks nulls and follows the paths of images that are not embedded. A subclass
    only provides the chunks, by the methods before `read`. Those that have rows are numbered across all the files.
    """

    def __init__(
        self, shards: Sequence[Shard], blocks: Sequence[Sequence[int]], columns: str | Sequence[str] | None
    ) -> None:
        super().__init__(shards, blocks)
        self.columns = _merge_columns(self._schemas, columns)
        self.classes = _find_label_classes(self._schemas, self.columns)
        self._chunk_starts = np.cumsum([0, *(rows for sizes in blocks for rows in sizes if rows)])
        self._stored_names = {name: name for name in self.columns}
        self._leaves = {name: self._schemas[0].fields[name] for name in self.columns}
        self._working_folder = os.getcwd()
        self._nullable: set[str] = set()
        """The columns whose nulls are given as NaN or as empty values, since the row still has its image."""

    @property
    @abstractmethod
    def _schemas(self) -> Sequence[Schema]: ...

    @abstractmethod
    def _get_chunk(self, leaf: Leaf, chunk_id: int, epoch: Hashable = None) -> Chunk: ...

    @abstractmethod
    def _get_resident(self, leaf: Leaf) -> ResidentColumn | None:
        """Return the whole column, or None if it has to be read chunk by chunk."""

    @abstractmethod
    def _has_nulls(self, leaf: Leaf) -> bool: ...

    @abstractmethod
    def _find_null_rows(self, leaf: Leaf) -> Array:
        """Return all the rows that hold a null, in files whose paths may be followed."""

    def _is_cached(self, leaf: Leaf, chunk_id: int) -> bool:
        return True

    @property
    def _max_pinned_bytes(self) -> float:
        """The total size of the chunks that one batch may keep alive."""
        return float("inf")

    def read(self, name: str, indices: Array, epoch: Hashable = None) -> Values:
        """Read rows of one column. `epoch` identifies the epoch that asks for them, if one does."""
        leaf, spec = self._leaves[name], self.columns[name]
        if spec == BYTES:
            ranges, nulls = self._read_bytes(leaf, indices, epoch)
            if leaf.is_file and len(nulls):
                return self._read_files(name, indices, nulls)
            self._check_nulls(name, nulls)
            return ranges
        if (column := self._get_resident(leaf)) is None:
            slices = self._check_slices(name, self._load_slices(leaf, indices, epoch))
            return copy_rows(slices, len(indices), spec)
        self._check_nulls(name, column.find_nulls(indices))
        if isinstance(column.values, np.ndarray):
            return take(column.values, indices)
        groups = self._group_by_chunk(indices)
        slices = ((column.chunks[chunk_id], positions, rows) for chunk_id, positions, rows in groups)
        return copy_rows(slices, len(indices), spec)

    def prepare_images(self) -> list[str]:
        """Find the columns of image files, name a sole one `image`, and let the other columns hold nulls."""
        images = [name for name in self.columns if self._holds_images(name)]
        columns = dict(self.columns)
        for name, spec in self.columns.items():
            if not images or name in images or not self._can_be_blank(name):
                continue
            self._nullable.add(name)
            if spec.dtype.kind in "iub" and not spec.shape and self._has_nulls(self._leaves[name]):
                columns[name] = Spec(np.float64)  # as in pandas, so that no number passes for a null
                self._leaves[name] = self._leaves[name]._replace(spec=columns[name])
        if len(images) == 1 and "image" not in columns:
            columns = {"image" if name in images else name: spec for name, spec in columns.items()}
            self._stored_names["image"], self._leaves["image"] = images[0], self._leaves[images[0]]
            images = ["image"]
        self.columns = columns
        return images

    def get_class_names(self, name: str) -> Sequence[str] | None:
        return _merge_class_names(self._schemas, self._stored_names[name])

    def get_feature(self, name: str) -> dict[str, object]:
        return self._schemas[0].get_feature(self._stored_names[name])

    def origin(self, index: int) -> str:
        shard_id = self.find_shard_id(index)
        return f"{self._schemas[shard_id].file_name}: row {index - self.shard_starts[shard_id]}"

    def identity(self) -> str:
        return f"{super().identity()} with paths from {self._working_folder}"

    def _group_by_chunk(self, indices: Array) -> Iterator[tuple[int, Array, Array]]:
        """Yield each chunk's number, the positions in `indices` of its rows, and those rows within the chunk."""
        chunk_ids = np.searchsorted(self._chunk_starts, indices, side="right") - 1
        rows = indices - self._chunk_starts[chunk_ids]
        order = np.argsort(chunk_ids, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(chunk_ids[order])) + 1):
            yield int(chunk_ids[positions[0]]), positions, rows[positions]

    def _load_slices(self, leaf: Leaf, indices: Array, epoch: Hashable) -> Slices:
        """Load the chunks that a batch needs, one by one.

        Cached chunks come first, before reading the others can evict them. Each batch then starts with its own
        first row, so that threads read different chunks and do not queue for one.
        """
        first = int(np.searchsorted(self._chunk_starts, indices[0], side="right")) - 1
        groups = [*self._group_by_chunk(indices)]
        groups.sort(key=lambda group: (not self._is_cached(leaf, group[0]), group[0] < first))
        for chunk_id, positions, rows in groups:
            try:
                chunk = self._get_chunk(leaf, chunk_id, epoch)
            except FileChanged:
                raise
            except DataError as error:
                raise RowError(positions[0], str(error)) from error.__cause__
            yield chunk, positions, rows

    def _read_bytes(self, leaf: Leaf, indices: Array, epoch: Hashable = None) -> tuple[ByteRanges, Array]:
        """Return rows of bytes, and the positions of the nulls among them.

        The bytes stay where Arrow put them, until the batch would keep too many chunks alive.
        """
        if (column := self._get_resident(leaf)) is not None:
            assert isinstance(column.values, ByteRanges)
            return column.values.take(indices), column.find_nulls(indices)
        addresses, lengths = np.empty((2, len(indices)), np.int64)
        is_null = np.empty(len(indices), bool)
        buffers, spare_bytes = [], self._max_pinned_bytes
        for chunk, positions, rows in self._load_slices(leaf, indices, epoch):
            buffer, starts, ends = chunk.values, chunk.offsets[0][rows], chunk.offsets[0][rows + 1]
            lengths[positions] = sizes = ends - starts
            is_null[positions] = chunk.missing[rows]
            spare_bytes -= chunk.nbytes
            if spare_bytes < 0:
                buffer = np.concatenate([buffer[start:end] for start, end in zip(starts, ends, strict=True)])
                starts = np.cumsum(sizes) - sizes
            addresses[positions] = buffer.ctypes.data + starts
            buffers.append(buffer)
        return ByteRanges(addresses, lengths, buffers), is_null.nonzero()[0]

    def _can_be_blank(self, name: str) -> bool:
        """Whether some value can stand for a null. None can for a label, a file, or a list of a fixed size."""
        is_label = name in ("label", "labels") or self.get_feature(name).get("_type") == "ClassLabel"
        return not is_label and not self._leaves[name].is_file and not any(self.columns[name].shape)

    def _check_nulls(self, name: str, nulls: Array) -> None:
        """Refuse nulls at these positions of a batch, unless the column allows them. No integer or bool does."""
        if len(nulls) and (name not in self._nullable or self.columns[name].dtype.kind in "iub"):
            raise RowError(int(nulls[0]), _describe_null(name))

    def _check_slices(self, name: str, slices: Slices) -> Slices:
        for chunk, positions, rows in slices:
            self._check_nulls(name, positions[chunk.missing[rows]])
            yield chunk, positions, rows

    def _read_files(self, name: str, indices: Array, by_path: Array) -> Files | list[bytes]:
        """Read a batch of files, of which those at the positions `by_path` have a path in place of bytes."""
        with renumber_errors(by_path):
            paths = self._read_paths(name, indices[by_path])
            for position, path in enumerate(paths):
                if problem := self._find_path_problem(name, path) if path else _describe_null(name):
                    raise RowError(position, problem)
        files = Files([os.path.join(self._working_folder, path) for path in paths], lambda: self._root)
        if len(by_path) == len(indices):
            return files
        embedded = np.delete(np.arange(len(indices)), by_path)
        with renumber_errors(embedded):
            ranges = self.read(name, indices[embedded])
        contents = merge_columns([(by_path, Column(files)), (embedded, Column(ranges))], Buffers()).values
        assert isinstance(contents, list)
        return contents

    def _read_paths(self, name: str, indices: Array) -> list[str]:
        """Read the `path` of Hugging Face's struct of bytes and path. A null gives an empty one."""
        ranges, nulls = self._read_bytes(Leaf((*self._leaves[name].path[:-1], "path"), BYTES), indices)
        paths = [*map(os.fsdecode, ranges.load(Buffers()))]
        for position in nulls.tolist():
            paths[position] = ""
        return paths

    def _find_path_problem(self, name: str, path: str) -> str | None:
        """Return why a row's path cannot be followed, or None if it can."""
        if "://" not in path:
            return None
        return (
            f"{name!r} is a URL or lies in an archive. Embed the files with the dataset's save_to_disk, "
            "and open that folder with fl.open"
        )

    @property
    def _file_columns(self) -> list[str]:
        return [name for name in self.columns if self._leaves[name].is_file and len(self)]

    @functools.cached_property
    def _root(self) -> str:
        """The lowest folder that holds every image that is given by its path."""
        paths: list[str] = []
        for name in self._file_columns:
            if len(rows := self._find_null_rows(self._leaves[name])):
                paths += filter(None, self._read_paths(name, rows))
        return os.path.commonpath(
            {os.path.dirname(os.path.join(self._working_folder, path)) for path in paths}
        )

    def _holds_images(self, name: str) -> bool:
        """Whether a column holds image files, by its Hugging Face feature or else by its first rows."""
        if self.columns[name] != BYTES or not len(self):
            return False
        if self.get_feature(name).get("_type") == "Image":
            return True
        chunk = self._get_chunk(self._leaves[name], 0)
        if self._leaves[name].is_file and chunk.missing.all():
            paths = self._read_paths(name, np.arange(min(len(chunk.missing), _ROWS_SNIFFED)))
            return any(path.lower().endswith(IMAGE_EXTENSIONS) for path in paths)
        starts = chunk.offsets[0][:-1][~chunk.missing][:_ROWS_SNIFFED]
        return any(_is_image_file(chunk.values[start : start + 16].tobytes()) for start in starts)


def copy_rows(slices: Slices, count: int, spec: Spec) -> Values:
    """Copy the `count` rows of a batch out of their chunks. The column may hold anything but bytes."""
    if is_fixed(spec):
        shape: Any = spec.shape
        batch = np.empty((count, *shape), spec.dtype)
        for chunk, positions, rows in slices:
            if shape and chunk.missing.any():  # a null list takes no space, so the values make no grid
                batch[positions] = [chunk.read_row(row, spec) for row in rows.tolist()]
            else:
                batch[positions] = chunk.values.reshape(len(chunk.missing), *shape)[rows]
        return batch
    samples: list[Any] = [None] * count
    for chunk, positions, rows in slices:
        for position, row in zip(positions.tolist(), rows.tolist(), strict=True):
            try:
                samples[position] = chunk.read_row(row, spec)
            except ValueError as error:
                raise RowError(position, f"{error}. Leave the column out with keep") from None
    return samples


@contextlib.contextmanager
def report_damage(file_name: str, part: str) -> Iterator[None]:
    """Turn Arrow's errors in the block into a `DataError` that names the file and its damaged part."""
    try:
        yield
    except MemoryError:
        raise
    except (OSError, ValueError, LookupError, import_pyarrow().ArrowException) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise DataError(
            f"Cannot read {file_name}: {part} is damaged ({cause}). Download or copy it again."
        ) from error


def _merge_columns(schemas: Sequence[Schema], columns: str | Sequence[str] | None) -> dict[str, Spec]:
    """Return the specs of the wanted columns, on which all the files must agree."""
    fields = {name: field for schema in schemas for name, field in schema.fields.items()}
    names = list(fields) if columns is None else check_columns(columns, fields)
    specs = {name: spec for name in names if (spec := fields[name].spec)}
    if unsupported := [name for name in names if name not in specs]:
        problem = f"No array can hold the type of {format_list(unsupported)} in {schemas[0].file_name}"
        if columns is not None or not specs:
            raise DataError(f"{problem}. Choose other columns, or store it as numbers, text or bytes.")
        warn(f"{problem}, so it is left out. Choose with columns=.")
    if not specs:
        raise DataError(f"Cannot read {schemas[0].file_name}: it has no columns.")
    for schema in schemas:
        for name, spec in specs.items():
            if (stored := name in schema.fields and schema.fields[name].spec) != spec:
                raise DataError(
                    f"The column {name!r} is {stored or 'absent'} in {schema.file_name}, but {spec} in another "
                    "file. Open files of one dataset, or name the columns that they share in columns=."
                )
    return specs


def _find_label_classes(schemas: Sequence[Schema], columns: Mapping[str, Spec]) -> list[str] | None:
    """Return the class names of `label`, or else of the first column that has any and is no list or struct."""
    scalars = [name for name in columns if len(schemas[0].fields[name].path) == 1 and not columns[name].shape]
    classes = {name: _merge_class_names(schemas, name) for name in scalars}
    return classes.get("label") if "label" in columns else next(filter(None, classes.values()), None)


def _merge_class_names(schemas: Sequence[Schema], name: str) -> list[str] | None:
    """Return a column's class names, on which the files that give any must agree."""
    by_file = [(schema.file_name, names) for schema in schemas if (names := schema.get_class_names(name))]
    if not by_file:
        return None
    first_file, first_names = by_file[0]
    for file_name, names in by_file:
        if names != first_names:
            raise DataError(
                f"The classes of {name!r} differ between {first_file} and {file_name}, so a label "
                "would mean two things. Open files of one dataset."
            )
    return first_names


def _get_column_path(leaf: Leaf) -> tuple[str, ...]:
    """Return the parts of a column's name, which for a file leave out the final `bytes`."""
    return leaf.path[:-1] if leaf.is_file else leaf.path


def _unwrap_lists(feature: Any) -> dict[str, Any]:
    """Return the feature of a list's items. A list is written as one, or as a "feature" beside its "_type"."""
    while True:
        if isinstance(feature, list) and feature:
            feature = feature[0]
        elif isinstance(feature, dict) and isinstance(feature.get("_type"), str) and "feature" in feature:
            feature = feature["feature"]
        else:
            return feature if isinstance(feature, dict) else {}


def _describe_null(name: str) -> str:
    return f'{name!r} is null. Leave the column out with keep, or such samples with on_error="skip"'


def _is_image_file(head: bytes) -> bool:
    is_bitmap = head[:2] == b"BM" and head[6:10] == bytes(4)
    return head.startswith(_IMAGE_MAGIC) or head[8:12] == b"WEBP" or is_bitmap
