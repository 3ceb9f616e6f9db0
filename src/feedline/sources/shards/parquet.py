"""Parquet files, such as those in which Hugging Face stores image sets."""

import contextlib
import functools
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from feedline.batch.column import Column, Values
from feedline.batch.deferred import Spans, take
from feedline.batch.samples import Samples
from feedline.core.errors import DataError, FileChanged, RowError, warn
from feedline.core.spec import Array, Spec
from feedline.core.urls import redacted
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.formats.arrow import Chunk, Leaf
from feedline.plan.source import Options, Reader
from feedline.sources.missing import Missing
from feedline.sources.paths import IMAGE_EXTENSIONS
from feedline.sources.shards import arrow_table, search
from feedline.sources.shards.arrow_schemas import Schema
from feedline.sources.shards.arrow_table import BYTES, ArrowTable, Parts
from feedline.sources.shards.names import choose_shards
from feedline.sources.shards.parquet_footers import MAGIC, Footer
from feedline.sources.shards.row_groups import RowGroups, Whole
from feedline.sources.shards.search import Paths
from feedline.sources.shards.shard import LocalShard, Shard
from feedline.sources.tree import search as search_folder

_FILES_SNIFFED = 8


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
    return dataset_of(table, classes=table.classes, call=call, decode=images)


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
        if arrow_table.is_flat(spec):
            whole = self._cache.whole(name, self._filled_groups, functools.partial(_whole, spec))
            if whole is not None:
                return whole.take(indices) if isinstance(whole, Spans) else take(whole, indices)
        parts = self._parts(name, indices, epoch)
        missing = np.zeros(len(indices), bool)
        parts = self._noting_nulls(name, parts, missing)
        if spec != BYTES:
            return arrow_table.copied(parts, len(indices), spec)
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
        runs = arrow_table.places_by_group(groups)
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

    def __call__(self, samples: Samples) -> dict[str, Column]:
        table, epoch = self.table, (samples.seed, samples.epoch)
        with samples.timing("read"), samples.blaming():
            return {
                name: Column(table.read(name, samples.indices, epoch), table.columns[name].layout)
                for name in self.names
            }

    def explain(self) -> list[str]:
        return self.plain.explain()


def _whole(spec: Spec, chunks: list[Chunk]) -> Whole:
    """Nulls are left to the route that names them."""
    return None if any(chunk.missing.any() for chunk in chunks) else arrow_table.joined(spec, chunks)


def _spans(parts: Parts, count: int, most_held: int) -> Spans:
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
    return Spans(addresses, lengths, owners)
