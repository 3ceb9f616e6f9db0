"""`fl.parquet`: Parquet files, such as those in which Hugging Face stores image datasets."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.core.errors import DataError, redact_urls, warn
from feedline.core.spec import Array, Spec
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.source import Options, Reader
from feedline.io.arrow import Chunk, Leaf, import_pyarrow
from feedline.io.disk_cache import read_size_setting
from feedline.io.sniff import refuse_failed_download
from feedline.sources.paths import IMAGE_EXTENSIONS, Missing, name_file_in_errors
from feedline.sources.shards import search
from feedline.sources.shards.arrow import BYTES, ArrowTable, ResidentColumn, Schema, report_damage
from feedline.sources.shards.memory_cache import MemoryCache
from feedline.sources.shards.notes import NAME, Notes, refuse_different_notes
from feedline.sources.shards.search import Paths
from feedline.sources.shards.shard import Shard, map_shards
from feedline.sources.shards.splits import select_split

_ColumnPath: TypeAlias = tuple[str, ...]
_ChunkKey: TypeAlias = tuple[_ColumnPath, int]

_MAGIC = b"PAR1"
_TAIL_BYTES = 64 * 2**10  # most footers fit, so one request gets them

_MAX_DEFAULT_CACHE_BYTES = 2 * 2**30
_MIN_CACHED_CHUNKS = 2  # of each column, however large they are: threads that read in order straddle two
_THRASHING_READS = 4  # of one row group in one epoch
_EPOCHS_COUNTED = 4


def parquet(
    path_or_paths: Paths,
    *,
    columns: str | Sequence[str] | None = None,
    split: str | None = None,
    decode: bool = False,
    missing: Missing = "error",
) -> Dataset:
    """Open Parquet files, with their columns as stored. An image is its file's bytes, unless `decode` is set.

    Args:
        path_or_paths: A file, folder, glob, brace pattern or URL, or a list of them.
        columns: The name or names of the stored columns to read. A struct's fields are named `struct.field`.
            By default all columns are read.
        split: "train", "val", "test" or "all", chosen by the files' names. Without it, a folder must hold only
            one split.
        decode: Whether to decode the columns of images as RGB, and name a sole one `image`, as `fl.open` does.
        missing: "error" or "skip", for the shards that a numbering or a list shows to be absent.

    Notes:
        Hugging Face's `Image` gives its bytes, or those of the local file at its path. A `ClassLabel` gives its
        number, with the names in `classes`. A list or tensor gives an array, and a date, time or duration Arrow's
        integer. Decimals, maps and lists of binaries are left out, with a warning. `key=value` folders do not
        become columns.

        A null image or label is an error for its row. `fl.open` gives other nulls as empty text, an empty list or
        NaN, so whole numbers and bools with nulls become floats.
    """
    table = _ParquetTable(select_split(list_shards(path_or_paths, missing), split, missing), columns, decode)
    call = "parquet", search.record_arguments(path_or_paths, columns, split, decode, missing)
    if table.notes:
        return table.notes.make_dataset(table, call)
    images = table.prepare_images() if decode else []
    if decode and not images and (name := table.find_file_name_column()):
        warn(
            f"{name!r} holds the names of image files, and is given as text. To read them, call "
            f"fl.from_table({table.shards[0].name!r}, image={name!r})."
        )
    return make_dataset(table, classes=table.classes, call=call, decode=images)


def list_shards(paths: Paths, missing: Missing = "error") -> list[Shard]:
    return search.list_shards(paths, "Parquet files", is_parquet_name, missing)


def is_parquet_name(name: str) -> bool:
    return name.lower().endswith((".parquet", ".parq", ".pq")) and not name.startswith("_")


def has_magic(head: bytes) -> bool:
    return head.startswith(_MAGIC)


def is_tar_metadata(shard: Shard) -> bool:
    """Whether this is a file with no images that describes a tar, as img2dataset's `00000.parquet` does."""
    stem, _, extension = shard.file_name.rpartition(".")
    if extension != "parquet" or not shard.find_sibling(f"{stem}.tar"):
        return False
    try:
        return all(leaf.spec != BYTES for leaf in _ParquetFile.from_shard(shard).schema.fields.values())
    except (ImportError, DataError):  # the tar can be read without it
        return True


class _ParquetTable(ArrowTable):
    """An Arrow table whose chunks are row groups, which are decompressed on demand into a bounded cache."""

    title = "Parquet"

    def __init__(self, shards: Sequence[Shard], columns: str | Sequence[str] | None, decode: bool) -> None:
        self.shards = shards
        self.notes = self._read_notes() if decode is True else None
        columns = self.notes.list_stored(columns) if self.notes else columns
        super().__init__(shards, [file.group_sizes for file in self._files], columns)
        if self.notes:  # Arrow's types say no layout
            self.columns = {name: self.notes.columns[name].spec for name in self.columns}
        self._cache = RowGroups()

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        return _ParquetReader(self, names, super().reader(names, options))

    def _read_notes(self) -> Notes | None:
        """Return feedline's notes, unless another program has changed the columns and copied the notes along."""
        contents = {
            file.shard.name: (file.metadata.metadata or {}).get(NAME.encode(), b"") for file in self._files
        }
        if not any(contents.values()):
            return None
        refuse_different_notes(contents)
        notes = Notes.from_json(contents[first := self.shards[0].name], first)
        stored = {
            name: leaf.spec and replace(leaf.spec, layout=None)
            for name, leaf in self._schemas[0].fields.items()
        }
        noted = {name: replace(column.spec, layout=None) for name, column in notes.columns.items()}
        return notes if stored == noted else None

    def find_file_name_column(self) -> str | None:
        """Return the first column of text whose first row is the name of an image file."""
        if self.shards[0].is_remote or not len(self):
            return None
        for name in (name for name, spec in self.columns.items() if spec == Spec(str)):
            with contextlib.suppress(ValueError):  # which is reported when the row is read
                text = self._get_chunk(self._leaves[name], 0).read_row(0, Spec(str))
                if text.lower().endswith(IMAGE_EXTENSIONS):
                    return name
        return None

    @functools.cached_property
    def _files(self) -> list[_ParquetFile]:
        return map_shards(_ParquetFile.from_shard, self.shards)

    @functools.cached_property
    def _schemas(self) -> list[Schema]:
        return [file.schema for file in self._files]

    @functools.cached_property
    def _row_groups(self) -> list[tuple[_ParquetFile, int]]:
        """The file and the row group of each chunk."""
        return [(file, group) for file in self._files for group, rows in enumerate(file.group_sizes) if rows]

    def _get_chunk(self, leaf: Leaf, chunk_id: int, epoch: Hashable = None) -> Chunk:
        file, group = self._row_groups[chunk_id]
        return self._cache.get((leaf.path, chunk_id), functools.partial(file.read_chunk, group, leaf), epoch)

    def _get_resident(self, leaf: Leaf) -> ResidentColumn | None:
        return self._cache.get_resident(leaf, len(self._chunk_starts) - 1)

    def _has_nulls(self, leaf: Leaf) -> bool:
        return any(file.count_nulls(group, leaf) for file, group in self._row_groups)

    def _find_null_rows(self, leaf: Leaf) -> Array:
        rows = [
            self._chunk_starts[chunk_id] + np.flatnonzero(self._get_chunk(leaf, chunk_id).missing)
            for chunk_id, (file, group) in enumerate(self._row_groups)
            if not file.shard.is_remote and file.count_nulls(group, leaf) != 0
        ]
        return np.concatenate([np.empty(0, np.int64), *rows])

    def _is_cached(self, leaf: Leaf, chunk_id: int) -> bool:
        return self._cache.peek((leaf.path, chunk_id)) is not None

    @property
    def _max_pinned_bytes(self) -> int:
        return self._cache.limit // 2

    def _read_paths(self, name: str, indices: Array) -> list[str]:
        """Read paths. A relative one starts beside the Parquet file or, as in `datasets`, in the working folder."""
        paths = super()._read_paths(name, indices)
        for position, shard_id in enumerate(self.find_shard_ids(indices).tolist()):
            if (path := paths[position]) and "://" not in path and not os.path.isabs(path):
                beside = os.path.join(os.path.dirname(self.shards[shard_id].name), path)
                paths[position] = beside if os.path.exists(beside) else path
        return paths

    def _find_path_problem(self, name: str, path: str) -> str | None:
        # A file from elsewhere must not be able to ask for just any file of this machine.
        if self.is_remote or not path.lower().endswith(IMAGE_EXTENSIONS):
            return f"{name!r} holds no bytes, and {redact_urls(path)!r:.200} is no local image file. Embed the files"
        return super()._find_path_problem(name, path)


@dataclass(frozen=True)
class _ParquetReader:
    """A reader that passes on the epoch, since a row group that one epoch reads often is the sign of thrashing."""

    table: _ParquetTable
    names: Sequence[str]
    default_reader: Reader

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        table, epoch = self.table, (context.seed, context.epoch)
        with context.timer("read"), context.error_context():
            return {
                name: Column(table.read(name, context.indices, epoch), table.columns[name].layout)
                for name in self.names
            }

    def explain(self) -> list[str]:
        return self.default_reader.explain()


@dataclass(frozen=True)
class _ParquetFile:
    """A shard with its parsed footer."""

    shard: Shard
    schema: Schema
    group_sizes: list[int]
    """The number of rows in each row group."""
    metadata: Any

    @classmethod
    def from_shard(cls, shard: Shard) -> _ParquetFile:
        from pyarrow import parquet

        tail = shard.read(max(shard.size - _TAIL_BYTES, 0), _TAIL_BYTES)
        footer_size = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(_MAGIC) or footer_size + len(_MAGIC) > shard.size:
            _refuse_file(shard)
        if footer_size > len(tail):
            tail = shard.read(shard.size - footer_size, footer_size)
        with report_damage(shard.name, "its footer"):
            file = parquet.ParquetFile(import_pyarrow().BufferReader(_MAGIC + tail[-footer_size:]))
            schema, metadata = file.schema_arrow, file.metadata
            sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
            if min(sizes, default=0) < 0 or sum(sizes) != metadata.num_rows:
                raise ValueError("its counts of rows disagree")
        return cls(shard, Schema.from_arrow(shard.name, schema), sizes, metadata)

    def count_nulls(self, group: int, leaf: Leaf) -> int | None:
        """Return the number of nulls by the row group's statistics, or None if those do not say."""
        path, row_group = ".".join(self.schema.match_leaf(leaf).path), self.metadata.row_group(group)
        for column in map(row_group.column, range(row_group.num_columns)):
            if column.path_in_schema == path and column.statistics and column.statistics.has_null_count:
                return int(column.statistics.null_count)
        return None

    def read_chunk(self, group: int, leaf: Leaf) -> Chunk:
        """Decompress one column of one row group."""
        from pyarrow import parquet

        leaf = self.schema.match_leaf(leaf)
        source = import_pyarrow().BufferReader(import_pyarrow().py_buffer(self.shard.content()))
        # So the next read checks the file again, and pages that were read do not count against this process.
        self.shard.release()
        with report_damage(self.shard.name, f"row group {group}"):
            file = parquet.ParquetFile(source, metadata=self.metadata, page_checksum_verification=True)
            column = file.read_row_group(group, [leaf.path[0]], use_threads=False).column(leaf.path[0])
            column.validate(full=True)  # kernels trust its offsets
            if len(column) != self.group_sizes[group]:
                raise ValueError(f"it has {len(column):,} of its {self.group_sizes[group]:,} rows")
            return Chunk.from_column(column, leaf)


class RowGroups(MemoryCache[_ChunkKey, Chunk]):
    """The cache of decompressed chunks, by column and row group. It warns once if it thrashes."""

    def __init__(self) -> None:
        super().__init__()
        limit = read_size_setting("FEEDLINE_PARQUET_CACHE_BYTES")
        self.limit = min(self.limit, _MAX_DEFAULT_CACHE_BYTES) if limit is None else limit
        self._chunk_counts = Counter[_ColumnPath]()
        self._resident: dict[_ColumnPath, ResidentColumn] = {}
        self._reads_by_epoch: dict[Hashable, Counter[_ChunkKey]] = {}
        self._has_warned = self._has_evicted = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RowGroups, ()

    def get(self, key: _ChunkKey, read: Callable[[], Chunk], epoch: Hashable) -> Chunk:
        """Return a chunk, reading it if need be. `epoch` is None for a read that belongs to no epoch."""

        def read_and_count() -> Chunk:
            chunk = read()
            if epoch is not None:
                self._count_read(key, epoch)
            return chunk

        return self.get_or_load(key, read_and_count)

    def get_resident(self, leaf: Leaf, chunk_count: int) -> ResidentColumn | None:
        """Return a whole column, once all its chunks are cached.

        Its use is not recorded and a batch keeps all of it alive, so the cache must be no more than half full.
        """
        path = leaf.path
        if (
            self._has_evicted
            or not 0 < chunk_count == self._chunk_counts[path]
            or 2 * self._nbytes > self.limit
        ):
            return None
        with self._lock:
            if path not in self._resident and not self._has_evicted:
                chunks = [self._values[path, chunk_id] for chunk_id in range(chunk_count)]
                self._resident[path] = ResidentColumn.from_chunks(chunks, leaf)
            return self._resident.get(path)

    def _can_evict(self, key: _ChunkKey) -> bool:
        return self._chunk_counts[key[0]] > _MIN_CACHED_CHUNKS

    def _on_add(self, key: _ChunkKey) -> None:
        self._chunk_counts[key[0]] += 1

    def _on_evict(self, key: _ChunkKey, value: Chunk) -> None:
        self._chunk_counts[key[0]] -= 1
        self._has_evicted = True
        self._resident.clear()

    def _count_read(self, key: _ChunkKey, epoch: Hashable) -> None:
        with self._lock:
            reads = self._reads_by_epoch.setdefault(epoch, Counter())
            reads[key] += 1
            if len(self._reads_by_epoch) > _EPOCHS_COUNTED:
                del self._reads_by_epoch[next(iter(self._reads_by_epoch))]
            if reads[key] < _THRASHING_READS or self._has_warned:
                return
            self._has_warned = True
        warnings.warn(
            "Parquet row groups are read again and again, as they do not fit in the cache of "
            f"{self.limit:,} bytes. Shuffle with sampler=fl.samplers.Blocks(), with a window of half as "
            "many row groups as fit, or raise FEEDLINE_PARQUET_CACHE_BYTES.",
            stacklevel=1,
        )


def _refuse_file(shard: Shard) -> None:
    """Raise the error that says why a file has no Parquet footer."""
    head = shard.read(0, 256)
    with name_file_in_errors(shard.name):
        refuse_failed_download(head)
        if head.startswith(_MAGIC):
            raise DataError("it is cut short or damaged at its end. Download or copy it again")
        raise DataError("it is encrypted" if head.startswith(b"PARE") else "it is not a Parquet file")
