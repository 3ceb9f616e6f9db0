"""Arrow's record batches, read where they lie in memory or in a mapped file."""

import functools
import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Values
from feedline.batch.deferred import Spans, take
from feedline.core.errors import DataError
from feedline.core.interrupts import Lock
from feedline.core.spec import Array, Spec
from feedline.core.urls import redacted
from feedline.dataset.decoding import with_decoding
from feedline.formats.arrow import Chunk, Leaf, chunk_of
from feedline.plan.pipeline import Pipeline
from feedline.sources.shards import arrow_table
from feedline.sources.shards.arrow_schemas import parsing
from feedline.sources.shards.arrow_table import ArrowTable, Parts
from feedline.sources.shards.shard import Shard
from feedline.transforms.decoding import Decode


@dataclass(frozen=True)
class _Stored:
    """One column of the whole table."""

    chunks: Sequence[Chunk]
    missing: Array
    whole: Spans | Array | None


class BatchesTable(ArrowTable):
    """Nothing needs decompressing, so a column is indexed once, when it is first read, and never evicted."""

    def __init__(self, shards: Sequence[Shard], columns: str | Sequence[str] | None) -> None:
        self.shards = shards
        super().__init__(shards, [[*map(len, batches)] for batches in self._batches], columns)

    def decoded(self, names: Sequence[str]) -> Pipeline:
        """With these columns as pixels, in the mode that their `Image` feature asks for."""
        pipeline = Pipeline(self)
        for name in names:
            if (mode := self.feature(name).get("mode")) not in (None, "RGB", "L"):
                raise DataError(
                    f"{name!r} asks for the mode {mode!r}, but images are decoded as RGB or L. Cast the column to "
                    'datasets.Image(decode=False), and map T.Decode(mode="raw", dtype=...) or T.Decode() over it'
                )
            pipeline = with_decoding(pipeline, name, Decode("L" if mode == "L" else "RGB"))
        return pipeline

    def read(self, name: str, indices: Array) -> Values:
        self._check_files(indices)
        stored = self._stored(leaf := self._leaf(name))
        missing = take(stored.missing, indices)
        if missing.any():
            if leaf.is_file:
                return self._with_files(name, indices, missing)
            self._check_nulls(name, missing, np.arange(len(indices)))
        if stored.whole is None:
            return arrow_table.copied(self._parts(stored, indices), len(indices), self.columns[name])
        return stored.whole.take(indices) if isinstance(stored.whole, Spans) else take(stored.whole, indices)

    def origin(self, index: int) -> str:
        paths = [path for name in self._file_columns for path in self._paths_among(name, np.array([index]))]
        return redacted(paths[0]) if paths else super().origin(index)

    @property
    @abstractmethod
    def _batches(self) -> Sequence[Sequence[Any]]:
        """For each schema, its record batches that have rows."""

    @abstractmethod
    def _check_files(self, indices: Array) -> None:
        """Raise `FileChanged` if the maps that hold these rows cannot be trusted."""

    def _may_have_nulls(self, name: str) -> bool:
        leaf = self._leaf(name)
        columns = (batch.column(leaf.path[0]) for batches in self._batches for batch in batches)
        return any(column.null_count for column in columns) or (
            len(leaf.path) > 1 and bool(self._stored(leaf).missing.any())
        )

    def _first_chunk(self, name: str) -> Chunk:
        return next(self._chunks(self._leaf(name)))

    def _chunks(self, leaf: Leaf) -> Iterator[Chunk]:
        self._check_files(self.shard_starts[:-1][np.diff(self.shard_starts) > 0])
        for schema, batches in zip(self._schemas, self._batches, strict=True):
            for batch in batches:
                with parsing(schema.owner, f"the column {leaf.path[0]!r}"):
                    array = batch.column(leaf.path[0])
                    array.validate(full=True)  # kernels trust its offsets
                    chunk = chunk_of(array, leaf)
                yield chunk

    def _stored(self, leaf: Leaf) -> _Stored:
        assert leaf.spec
        lock, known = self._indexed
        if leaf not in known:
            with lock:
                if leaf not in known:
                    chunks = [*self._chunks(leaf)]
                    whole = arrow_table.joined(leaf.spec, chunks) if arrow_table.is_flat(leaf.spec) else None
                    known[leaf] = _Stored(chunks, np.concatenate([each.missing for each in chunks]), whole)
        return known[leaf]

    @functools.cached_property
    def _indexed(self) -> tuple[Lock, dict[Leaf, _Stored]]:
        return Lock(), {}

    @functools.cached_property
    def _starts(self) -> Array:
        return np.cumsum([0, *(len(batch) for batches in self._batches for batch in batches)])

    def _parts(self, stored: _Stored, indices: Array) -> Parts:
        groups = np.searchsorted(self._starts, indices, side="right") - 1
        for places in arrow_table.places_by_group(groups):
            group = groups[places[0]]
            yield stored.chunks[group], places, indices[places] - self._starts[group]

    def _paths(self, name: str, indices: Array) -> list[str]:
        stored = self._stored(Leaf((*self._leaf(name).path[:-1], "path"), Spec(bytes)))
        assert isinstance(stored.whole, Spans)
        paths = zip(stored.whole.take(indices).load(Buffers()), stored.missing[indices].tolist(), strict=True)
        return ["" if is_null else os.fsdecode(path) for path, is_null in paths]

    def _paths_among(self, name: str, indices: Array) -> list[str]:
        """Of those rows that have a path in place of bytes."""
        absent = indices[self._stored(self._leaf(name)).missing[indices]]
        return [*filter(None, self._paths(name, absent))] if len(absent) else []

    def _all_paths(self) -> list[str]:
        rows = np.arange(len(self))
        return [path for name in self._file_columns for path in self._paths_among(name, rows)]
