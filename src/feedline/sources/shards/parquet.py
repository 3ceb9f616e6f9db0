"""Parquet files, such as those in which Hugging Face stores image sets."""

import contextlib
import functools
import os
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from feedline.batch.column import Column, Values
from feedline.batch.context import BatchContext
from feedline.batch.lazy import ByteRanges, take
from feedline.core.errors import DataError, FileChanged, RowError, redacted, warn
from feedline.core.machine import local_ranks, total_memory
from feedline.core.spec import Array, Spec
from feedline.core.threads import Lock
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.source import Options, Reader
from feedline.io.arrow import Chunk, Leaf, pyarrow
from feedline.io.disk_cache import size_setting
from feedline.io.sniff import refuse_failed_download
from feedline.sources.paths import IMAGE_EXTENSIONS, Missing, name_file_in_errors
from feedline.sources.shards import arrow, search
from feedline.sources.shards.arrow import BYTES, ArrowTable, Parts, Schema, parsing
from feedline.sources.shards.search import Paths, choose_shards
from feedline.sources.shards.shard import LocalShard, Shard
from feedline.sources.tree import search as search_folder

MAGIC = b"PAR1"

_TAIL = 64 * 2**10  # most footers fit, so one request gets them

Whole: TypeAlias = ByteRanges | Array | None
"""Every row of a column, unless it cannot be had so."""

_MAX_BY_DEFAULT = 2 * 2**30
_MIN_KEPT = 2  # however large they are: threads that read in order straddle two
_READS_THAT_SHOW_THRASHING = 4
_EPOCHS_COUNTED = 4

_FILES_SNIFFED = 8


@dataclass(frozen=True)
class Footer:
    schema: Schema
    groups: list[int]
    """The rows in each."""
    metadata: Any

    @classmethod
    def of(cls, shard: Shard) -> "Footer":
        from pyarrow import parquet

        tail = shard.read(max(shard.size - _TAIL, 0), _TAIL)
        size = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(MAGIC) or size + len(MAGIC) > shard.size:
            _refuse(shard)
        tail = tail[-size:] if size <= len(tail) else shard.read(shard.size - size, size)
        with parsing(shard.name, "its footer"):
            file = parquet.ParquetFile(pyarrow().BufferReader(MAGIC + tail))
            schema, metadata = file.schema_arrow, file.metadata
            groups = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
            if min(groups, default=0) < 0 or sum(groups) != metadata.num_rows:
                raise ValueError("its counts of rows disagree")
        return cls(Schema.of(shard.name, schema), groups, metadata)

    def may_have_nulls(self, group: int, field: Leaf) -> bool:
        """False if the group is empty, or its statistics count none."""
        stored = self.metadata.row_group(group)
        columns = map(stored.column, range(stored.num_columns))
        counts = next(
            (each.statistics for each in columns if each.path_in_schema == ".".join(field.path)), None
        )
        return bool(self.groups[group]) and not (counts and counts.has_null_count and not counts.null_count)

    def counts_nulls(self, group: int, field: Leaf) -> bool:
        """Whether its statistics say that there are some."""
        stored = self.metadata.row_group(group)
        columns = (stored.column(index) for index in range(stored.num_columns))
        return any(
            each.path_in_schema == ".".join(field.path) and each.statistics and each.statistics.null_count
            for each in columns
        )

    def read(self, shard: Shard, group: int, field: Leaf) -> Chunk:
        from pyarrow import parquet

        source = pyarrow().BufferReader(pyarrow().py_buffer(shard.content()))
        # So the next read checks the file again, and pages that were read do not count against this process.
        shard.release()
        with parsing(shard.name, f"row group {group}"):
            file = parquet.ParquetFile(source, metadata=self.metadata, page_checksum_verification=True)
            column = file.read_row_group(group, [field.path[0]], use_threads=False).column(field.path[0])
            column.validate(full=True)  # kernels trust its offsets
            if len(column) != self.groups[group]:
                raise ValueError(f"it has {len(column):,} of its {self.groups[group]:,} rows")
            return Chunk.of(column, field)


def _refuse(shard: Shard) -> None:
    head = shard.read(0, 256)
    with name_file_in_errors(shard.name):
        refuse_failed_download(head)
        if head.startswith(MAGIC):
            raise DataError("it is cut short or damaged at its end. Download or copy it again")
        raise DataError("it is encrypted" if head.startswith(b"PARE") else "it is not a Parquet file")


class RowGroups:
    """The least recently used go first. Of threads that want an absent one, only one reads it."""

    def __init__(self) -> None:
        limit = size_setting("FEEDLINE_PARQUET_CACHE_BYTES")
        share = total_memory() // 4 // local_ranks()
        self.limit: int = min(share, _MAX_BY_DEFAULT) if limit is None else limit
        self._lock = Lock()
        self._chunks: OrderedDict[tuple[str, int], Chunk] = OrderedDict()
        self._reading: dict[tuple[str, int], Lock] = {}
        self._bytes, self._kept = 0, Counter[str]()
        self._reads: dict[Hashable, Counter[tuple[str, int]]] = {}
        self._warned = self._has_evicted = False
        self._wholes: dict[str, Whole] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RowGroups, ()

    def __contains__(self, key: tuple[str, int]) -> bool:
        return key in self._chunks

    def get(self, key: tuple[str, int], read: Callable[[], Chunk], epoch: Hashable) -> Chunk:
        """`key` is a column and a row group. `epoch` is None for a read that belongs to none."""
        if (chunk := self._find(key)) is not None:
            return chunk
        with self._reading.setdefault(key, Lock()):
            if (chunk := self._find(key)) is not None:
                return chunk
            chunk = read()
            with self._lock:
                self._keep(key, chunk)
                thrashes = epoch is not None and self._begins_to_thrash(key, epoch)
        if thrashes:
            warnings.warn(
                "Parquet row groups are read again and again, as they do not fit in the cache of "
                f"{self.limit:,} bytes. Shuffle with sampler=fl.samplers.Blocks(), with a window of half as "
                "many row groups as fit, or raise FEEDLINE_PARQUET_CACHE_BYTES.",
                stacklevel=1,
            )
        return chunk

    def whole(self, name: str, groups: int, join: Callable[[list[Chunk]], Whole]) -> Whole:
        """What `join` makes of a column's `groups`, once they are all here.

        A shuffled batch then needs no Python for each group. Since its use is not recorded, and a batch
        keeps all of it alive, this holds only while the cache is no more than half full.
        """
        if self._has_evicted or not 0 < groups == self._kept[name] or 2 * self._bytes > self.limit:
            return None
        with self._lock:
            if name not in self._wholes and not self._has_evicted:
                keys = sorted(key for key in self._chunks if key[0] == name)
                self._wholes[name] = join([self._chunks[key] for key in keys])
            return self._wholes.get(name)

    def _find(self, key: tuple[str, int]) -> Chunk | None:
        with self._lock:
            if (chunk := self._chunks.get(key)) is not None:
                self._chunks.move_to_end(key)
            return chunk

    def _keep(self, key: tuple[str, int], chunk: Chunk) -> None:
        self._chunks[key] = chunk
        self._bytes += chunk.nbytes
        self._kept[key[0]] += 1
        while self._bytes > self.limit:
            oldest = next((each for each in self._chunks if self._kept[each[0]] > _MIN_KEPT), None)
            if oldest is None:
                break
            self._bytes -= self._chunks.pop(oldest).nbytes
            self._kept[oldest[0]] -= 1
            self._has_evicted = True
            self._wholes.clear()

    def _begins_to_thrash(self, key: tuple[str, int], epoch: Hashable) -> bool:
        reads = self._reads.setdefault(epoch, Counter())
        reads[key] += 1
        if len(self._reads) > _EPOCHS_COUNTED:
            del self._reads[next(iter(self._reads))]
        begins = reads[key] >= _READS_THAT_SHOW_THRASHING and not self._warned
        self._warned |= begins
        return begins


def parquet(
    path_or_paths: Paths,
    *,
    columns: str | Sequence[str] | None = None,
    split: str | None = None,
    decode: bool = False,
    missing: Missing = "error",
) -> Dataset:
    """Parquet files, with their columns as stored. An image is its file's bytes, unless `decode` is set.

    Args:
        path_or_paths: A file, folder, glob, brace pattern or URL, or a list of them.
        columns: The stored columns to read. By default all.
        split: "train", "val", "test" or "all", by the files' names. Without one, a folder must hold only one.
        decode: Decode the columns of images as RGB, and name a sole one `image`, as `fl.open` does.
        missing: "skip" goes on without the shards that a numbering or a list shows to be absent.
    """
    table = _ParquetTable(choose_shards(find(path_or_paths, missing), split, missing), columns)
    call = "parquet", search.record_arguments(path_or_paths, columns, split, decode, missing)
    images = table.image_columns() if decode else []
    if decode and not images and (name := table.column_of_file_names()):
        warn(
            f"{name!r} holds the names of image files, and is given as text. To read them, call "
            f"fl.from_table({table.shards[0].name!r}, image={name!r})."
        )
    return make_dataset(table, classes=table.classes, call=call, decode=images)


def find(paths: Paths, missing: Missing = "error") -> list[Shard]:
    return search.find(paths, "Parquet files", _belongs, missing)


def _belongs(name: str) -> bool:
    return name.lower().endswith((".parquet", ".parq", ".pq")) and not name.startswith("_")


def starts_like(head: bytes) -> bool:
    return head.startswith(MAGIC)


def describes_a_tar(shard: Shard) -> bool:
    """img2dataset leaves `00000.parquet`, which has no image, beside `00000.tar`."""
    stem, _, extension = shard.file_name.rpartition(".")
    if extension != "parquet" or not shard.sibling(f"{stem}.tar"):
        return False
    try:
        return all(leaf.spec != BYTES for leaf in Footer.of(shard).schema.fields.values())
    except (ImportError, DataError):  # the tar can be read without it
        return True


def recognises(path: Path) -> bool:
    files = (
        file for level in search_folder(path) for file in level if _belongs(file.name) and file.is_file()
    )
    if path.is_dir() and all(describes_a_tar(LocalShard(file)) for file in islice(files, _FILES_SNIFFED)):
        return False
    return search.holds(path, _belongs, starts_like)


class _ParquetTable(ArrowTable):
    title = "Parquet"

    def __init__(self, shards: Sequence[Shard], columns: str | Sequence[str] | None) -> None:
        self.shards = shards
        super().__init__(shards, [footer.groups for footer in self._footers], columns)
        self._groups = [
            (owner, group) for owner, rows in enumerate(self.blocks) for group in range(len(rows))
        ]
        self._group_starts = np.cumsum([0, *(count for rows in self.blocks for count in rows)])
        self._filled_groups = int(np.count_nonzero(np.diff(self._group_starts)))
        self._cache = RowGroups()

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        return _ParquetReader(self, names, super().reader(names, options))

    def read(self, name: str, indices: Array, epoch: Hashable = None) -> Values:
        spec = self.columns[name]
        if arrow.is_flat(spec):
            whole = self._cache.whole(name, self._filled_groups, functools.partial(_whole, spec))
            if whole is not None:
                return whole.take(indices) if isinstance(whole, ByteRanges) else take(whole, indices)
        parts = self._parts(name, indices, epoch)
        missing = np.zeros(len(indices), bool)
        parts = self._noting_nulls(name, parts, missing)
        if spec != BYTES:
            return arrow.copied(parts, len(indices), spec)
        spans = _spans(parts, len(indices), most_held=self._cache.limit // 2)
        return self._with_files(name, indices, missing) if missing.any() else spans

    def _may_have_nulls(self, name: str) -> bool:
        groups = (
            (footer, owner, group)
            for owner, footer in enumerate(self._footers)
            for group in range(len(footer.groups))
        )
        return any(footer.counts_nulls(group, self._leaf(name, owner)) for footer, owner, group in groups)

    def column_of_file_names(self) -> str | None:
        if self.shards[0].is_remote or not len(self):
            return None
        for name, spec in self.columns.items():
            with contextlib.suppress(ValueError):  # which is reported when the row is read
                if spec == Spec(str) and self._first_chunk(name).sample(0, spec).lower().endswith(
                    IMAGE_EXTENSIONS
                ):
                    return name
        return None

    @functools.cached_property
    def _footers(self) -> list[Footer]:
        return search.each(Footer.of, self.shards)

    @functools.cached_property
    def _schemas(self) -> list[Schema]:
        return [footer.schema for footer in self._footers]

    def _first_chunk(self, name: str) -> Chunk:
        return self._chunk(name, int(np.searchsorted(self._group_starts, 0, side="right")) - 1, None)

    def _parts(self, name: str, indices: Array, epoch: Hashable) -> Parts:
        groups = np.searchsorted(self._group_starts, indices, side="right") - 1
        absent = {group for group in set(groups.tolist()) if (name, group) not in self._cache}
        runs = arrow.places_by_group(groups)
        # Those at hand come first, before reading the others can evict them. Each batch then starts with
        # its own first row, so that threads read different groups and do not queue for one.
        for places in sorted(runs, key=lambda run: (groups[run[0]] in absent, groups[run[0]] < groups[0])):
            group = int(groups[places[0]])
            try:
                chunk = self._chunk(name, group, epoch)
            except FileChanged:
                raise
            except DataError as error:
                raise RowError(places[0], str(error)) from error.__cause__
            yield chunk, places, indices[places] - self._group_starts[group]

    def _noting_nulls(self, name: str, parts: Parts, without_bytes: Array) -> Parts:
        for chunk, places, rows in parts:
            if self._leaf(name).is_file:
                without_bytes[places] = chunk.missing[rows]
            else:
                self._check_nulls(name, chunk.missing[rows], places)
            yield chunk, places, rows

    def _chunk(self, name: str, group: int, epoch: Hashable) -> Chunk:
        owner, number = self._groups[group]
        read = functools.partial(
            self._footers[owner].read, self.shards[owner], number, self._leaf(name, owner)
        )
        return self._cache.get((name, group), read, epoch)

    def _paths(self, name: str, indices: Array) -> list[str]:
        groups = np.searchsorted(self._group_starts, indices, side="right") - 1
        chunks = {group: self._path_chunk(name, group) for group in set(groups.tolist())}
        rows = zip(groups.tolist(), (indices - self._group_starts[groups]).tolist(), strict=True)
        return [self._located(chunks[group].sample(row, Spec(str)), group) for group, row in rows]

    def _path_chunk(self, name: str, group: int) -> Chunk:
        owner, number = self._groups[group]
        leaf = Leaf((*self._leaf(name, owner).path[:-1], "path"), Spec(str))
        read = functools.partial(self._footers[owner].read, self.shards[owner], number, leaf)
        return self._cache.get((f"{name}\0path", group), read, None)

    def _located(self, path: str, group: int) -> str:
        """A relative one starts beside the Parquet file or, as `datasets` has it, in the working folder."""
        if not path or "://" in path or os.path.isabs(path):
            return path
        beside = os.path.join(os.path.dirname(self.shards[self._groups[group][0]].name), path)
        return beside if os.path.exists(beside) else path

    def _path_problem(self, name: str, path: str) -> str | None:
        """A file from elsewhere must not be able to ask for just any file of this machine."""
        if any(shard.is_remote for shard in self.shards) or not path.lower().endswith(IMAGE_EXTENSIONS):
            return f"{name!r} holds no bytes, and {redacted(path)!r:.200} is no local image file. Embed the files"
        return super()._path_problem(name, path)

    def _all_paths(self) -> list[str]:
        paths: list[str] = []
        for name in self._file_columns:
            for group, (owner, number) in enumerate(self._groups):
                leaf, is_local = self._leaf(name, owner), not self.shards[owner].is_remote
                if is_local and self._footers[owner].may_have_nulls(number, leaf):
                    rows = np.flatnonzero(self._chunk(name, group, None).missing)
                    paths += filter(None, self._paths(name, rows + self._group_starts[group]))
        return paths


@dataclass(frozen=True)
class _ParquetReader:
    """Passes the epoch on, since a row group that one epoch reads often is the sign of thrashing."""

    table: _ParquetTable
    names: Sequence[str]
    plain: Reader

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        table, epoch = self.table, (context.seed, context.epoch)
        with context.timing("read"), context.error_context():
            return {
                name: Column(table.read(name, context.indices, epoch), table.columns[name].layout)
                for name in self.names
            }

    def explain(self) -> list[str]:
        return self.plain.explain()


def _whole(spec: Spec, chunks: list[Chunk]) -> Whole:
    """Nulls are left to the route that names them."""
    return None if any(chunk.missing.any() for chunk in chunks) else arrow.joined(spec, chunks)


def _spans(parts: Parts, count: int, most_held: int) -> ByteRanges:
    """Bytes stay where Arrow put them, until the batch would keep too many row groups alive."""
    addresses, lengths = np.empty((2, count), np.int64)
    owners, held = [], 0
    for chunk, places, rows in parts:
        values, starts, ends = chunk.values, chunk.offsets[0][rows], chunk.offsets[0][rows + 1]
        lengths[places] = sizes = ends - starts
        held += chunk.nbytes
        if held > most_held:
            values = np.concatenate([values[start:end] for start, end in zip(starts, ends, strict=True)])
            starts = np.cumsum(sizes) - sizes
        addresses[places] = values.ctypes.data + starts
        owners.append(values)
    return ByteRanges(addresses, lengths, owners)
