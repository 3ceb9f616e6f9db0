"""Parquet files, such as those in which Hugging Face stores image sets."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.batch.column import Column, Values
from feedline.batch.deferred import Spans, take
from feedline.batch.samples import Samples
from feedline.core.errors import DataError, FileChanged, RowError
from feedline.core.spec import Array, Spec, is_fixed
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.formats.arrow import Chunk
from feedline.plan.source import Options, Reader
from feedline.sources.format import Format
from feedline.sources.paths import PathLike
from feedline.sources.shards import search
from feedline.sources.shards.names import of_split
from feedline.sources.shards.parquet_footers import MAGIC, Footer, agreed_classes, agreed_columns, classes_in
from feedline.sources.shards.row_groups import RowGroups, Whole
from feedline.sources.shards.search import Paths
from feedline.sources.shards.shard import Shard
from feedline.sources.shards.table import ShardTable, overflows_cache

_BYTES = Spec(bytes)
_IMAGE_STARTS = b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*"
_Parts = Iterator[tuple[Chunk, Array, Array]]
"""For each row group: the column, its rows' places in the batch, and their places in the group."""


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
    images = [name for name in table.columns if table.holds_images(name)]
    if len(images) == 1 and "image" not in table.columns:
        table.rename(images.pop(), "image")
        images = ["image"]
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


class _ParquetTable(ShardTable):
    title = "Parquet"

    def __init__(self, shards: Sequence[Shard], columns: str | Sequence[str] | None) -> None:
        self.shards = shards
        super().__init__(shards, [footer.groups for footer in self._footers])
        self.columns = agreed_columns(shards, self._footers, columns)
        self.classes = agreed_classes(shards, self._footers, self.columns)
        self._stored_as = {name: name for name in self.columns}
        self._groups = [
            (owner, group) for owner, rows in enumerate(self.blocks) for group in range(len(rows))
        ]
        self._group_starts = np.cumsum([0, *(count for rows in self.blocks for count in rows)])
        self._filled_groups = int(np.count_nonzero(np.diff(self._group_starts)))
        self._cache = RowGroups()

    def holds_images(self, name: str) -> bool:
        if self.columns[name] != _BYTES or not len(self):
            return False
        if self._footers[0].feature(name).get("_type") == "Image":
            return True
        chunk = self._chunk(name, int(np.searchsorted(self._group_starts, 0, side="right")) - 1, None)
        return any(_is_image(chunk.values[start : start + 16].tobytes()) for start in chunk.offsets[0][:8])

    def classes_of(self, name: str) -> Sequence[str] | None:
        return classes_in(self.shards, self._footers, self._stored_as[name])

    def rename(self, old: str, new: str) -> None:
        self.columns = {new if name == old else name: spec for name, spec in self.columns.items()}
        self._stored_as[new] = old

    def origin(self, index: int) -> str:
        owner = self.owner(index)
        return f"{self.shards[owner].name}: row {index - self.shard_starts[owner]}"

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        return _ParquetReader(self, names, super().reader(names, options))

    def read(self, name: str, indices: Array, epoch: Hashable = None) -> Values:
        spec = self.columns[name]
        if spec == _BYTES or (is_fixed(spec) and not spec.shape):
            whole = self._cache.whole(name, self._filled_groups, functools.partial(_whole, spec))
            if whole is not None:
                return whole.take(indices) if isinstance(whole, Spans) else take(whole, indices)
        parts = self._parts(name, indices, epoch)
        if spec == _BYTES:
            return _spans(parts, len(indices), most_held=self._cache.limit // 2)
        return _numbers(parts, len(indices), spec) if is_fixed(spec) else _listed(parts, len(indices), spec)

    @functools.cached_property
    def _footers(self) -> list[Footer]:
        return search.each(Footer.of, self.shards)

    def _parts(self, name: str, indices: Array, epoch: Hashable) -> _Parts:
        groups = np.searchsorted(self._group_starts, indices, side="right") - 1
        absent = {group for group in set(groups.tolist()) if (name, group) not in self._cache}
        if absent and self.shards[0].is_remote:
            overflows_cache(self.shards, [self._groups[each][0] for each in groups if each in absent])
        order = np.argsort(groups, kind="stable")
        runs = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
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
        footer = self._footers[owner]
        read = functools.partial(
            footer.read, self.shards[owner], number, footer.fields[self._stored_as[name]]
        )
        return self._cache.get((name, group), read, epoch)

    def _null(self, name: str) -> str:
        if self._footers[0].fields[self._stored_as[name]].is_file:
            return f'{name!r} holds no bytes, at most a path. Embed the files, or pass on_error="skip"'
        return f'{name!r} is null. Leave the column out with keep, or such samples with on_error="skip"'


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


def _is_image(content: bytes) -> bool:
    is_bitmap = content[:2] == b"BM" and content[6:10] == bytes(4)
    return content.startswith(_IMAGE_STARTS) or content[8:12] == b"WEBP" or is_bitmap


def _whole(spec: Spec, chunks: list[Chunk]) -> Whole:
    """Of bytes or single numbers. Nulls are left to the route that names them."""
    if any(chunk.missing.any() for chunk in chunks):
        return None
    if spec != _BYTES:
        return np.concatenate([chunk.values for chunk in chunks])
    addresses = np.concatenate([chunk.values.ctypes.data + chunk.offsets[0][:-1] for chunk in chunks])
    return Spans(addresses, np.concatenate([np.diff(chunk.offsets[0]) for chunk in chunks]), chunks)


def _spans(parts: _Parts, count: int, most_held: int) -> Spans:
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


def _numbers(parts: _Parts, count: int, spec: Spec) -> Array:
    shape: Any = spec.shape
    out = np.empty((count, *shape), spec.dtype)
    for chunk, places, rows in parts:
        if shape and chunk.missing.any():  # a null list takes no room
            out[places] = [chunk.sample(row, spec) for row in rows.tolist()]
        else:
            out[places] = chunk.values.reshape(len(chunk.missing), *shape)[rows]
    return out


def _listed(parts: _Parts, count: int, spec: Spec) -> list[Any]:
    out: list[Any] = [None] * count
    for chunk, places, rows in parts:
        for place, row in zip(places.tolist(), rows.tolist(), strict=True):
            try:
                out[place] = chunk.sample(row, spec)
            except ValueError as error:
                raise RowError(place, f"{error}. Leave the column out with keep") from None
    return out
