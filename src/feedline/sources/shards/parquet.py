"""Parquet files, such as those in which Hugging Face stores image sets."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from feedline.batch.column import Column, Values
from feedline.batch.deferred import Spans, take
from feedline.batch.samples import Samples
from feedline.core.errors import DataError, FileChanged, RowError
from feedline.core.spec import Array, Spec
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.formats.arrow import Chunk
from feedline.plan.source import Options, Reader
from feedline.sources.format import Format
from feedline.sources.paths import PathLike
from feedline.sources.shards import arrow_table, search
from feedline.sources.shards.arrow_schemas import Schema
from feedline.sources.shards.arrow_table import BYTES, ArrowTable, Parts
from feedline.sources.shards.names import of_split
from feedline.sources.shards.parquet_footers import MAGIC, Footer
from feedline.sources.shards.row_groups import RowGroups, Whole
from feedline.sources.shards.search import Paths
from feedline.sources.shards.shard import Shard
from feedline.sources.shards.table import overflows_cache


def parquet(path_or_paths: Paths, *, columns: str | Sequence[str] | None = None) -> Dataset:
    """Parquet files, with their columns as stored. An image is its file's bytes, which `fl.open` decodes.

    Args:
        path_or_paths: A file, folder, glob, brace pattern or URL, or a list of them.
        columns: Only these.
    """
    table = _ParquetTable(_find(path_or_paths), columns)
    names = None if columns is None else tuple(table.columns)
    arguments = {"path_or_paths": search.given(path_or_paths), "columns": names}
    return dataset_of(table, classes=table.classes, call=("parquet", arguments))


def _open(path: PathLike, split: str | None) -> Dataset:
    table = _ParquetTable(of_split(_find(path), split), None)
    images = table.image_columns()
    return dataset_of(table, classes=table.classes, call=search.call_of_open(path, split), decode=images)


def _find(paths: Paths) -> list[Shard]:
    return search.find(paths, "Parquet files", _belongs)


def _belongs(name: str) -> bool:
    return name.lower().endswith((".parquet", ".parq", ".pq"))


def _starts_like(head: bytes) -> bool:
    return head.startswith(MAGIC)


FORMAT = Format(
    "Parquet",
    parquet,
    _open,
    splits=lambda path: search.splits_at(path, _starts_like),
    recognises=lambda path: search.holds(path, _belongs, _starts_like),
    starts_like=_starts_like,
)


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
        if spec == BYTES:
            return _spans(parts, len(indices), most_held=self._cache.limit // 2)
        return arrow_table.copied(parts, len(indices), spec)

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
        if absent and self.shards[0].is_remote:
            overflows_cache(self.shards, [self._groups[each][0] for each in groups if each in absent])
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
            rows = indices[places] - self._group_starts[group]
            if (missing := chunk.missing[rows]).any():
                raise RowError(places[missing.argmax()], self._null(name))
            yield chunk, places, rows

    def _chunk(self, name: str, group: int, epoch: Hashable) -> Chunk:
        owner, number = self._groups[group]
        read = functools.partial(
            self._footers[owner].read, self.shards[owner], number, self._leaf(name, owner)
        )
        return self._cache.get((name, group), read, epoch)

    def _null(self, name: str) -> str:
        if self._leaf(name).is_file:
            return f'{name!r} holds no bytes, at most a path. Embed the files, or pass on_error="skip"'
        return arrow_table.null_problem(name)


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
