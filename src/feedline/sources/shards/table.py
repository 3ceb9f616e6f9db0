"""The base of the tables whose rows are stored in shards."""

import hashlib
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from feedline.core import checks
from feedline.core.errors import suggest_name
from feedline.core.spec import Array
from feedline.engine.pipeline import Pipeline
from feedline.engine.rows import read_scalars
from feedline.engine.source import RemoteFile, Table
from feedline.io.mapping import OverwriteDetector
from feedline.sources.shards.shard import RemoteShard, Shard, map_shards

IMAGE_NUMBER = "__image__"
"""A column that feedline writes if rows share an image, as tiles do. It is equal for those, and datasets hide it."""


class ShardTable(Table):
    """A table whose rows are those of one shard after another.

    `blocks` has, for each shard, the number of rows in each part of it that is read as a whole.
    """

    def __init__(self, shards: Sequence[Shard], blocks: Sequence[Sequence[int]]) -> None:
        self.shards = shards
        self.blocks = blocks
        self.shard_starts = np.cumsum([0, *map(sum, blocks)], dtype=np.int64)

    def __len__(self) -> int:
        return int(self.shard_starts[-1])

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached properties, which each process computes for itself."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    def describe_rows(self) -> object:
        return len(self), [shard.file_name for shard in self.shards if len(self.shards) > 1]

    def identify_images(self) -> list[str] | None:
        if IMAGE_NUMBER not in self.columns:
            return None
        numbers, first = read_scalars(Pipeline(self), IMAGE_NUMBER), self.shards[0].name
        return [f"{first}: image {number}" for number in numbers.tolist()]

    def identity(self) -> str:
        text = "\0".join([self.title, *map_shards(lambda shard: shard.stamp, self.shards)])
        return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()

    @cached_property
    def is_remote(self) -> bool:
        return any(shard.is_remote for shard in self.shards)

    def remote_files(self, names: Sequence[str], indices: Array) -> list[RemoteFile]:
        shard_ids = dict.fromkeys(self.find_shard_ids(indices).tolist()) if self.is_remote else ()
        return [shard for shard_id in shard_ids if isinstance(shard := self.shards[shard_id], RemoteShard)]

    def find_shard_id(self, index: int) -> int:
        return int(self.find_shard_ids(np.array(index)))

    def find_shard_ids(self, indices: Array) -> Array:
        """Return, for each row, the index of the shard that holds it."""
        return np.searchsorted(self.shard_starts, indices, side="right") - 1

    @cached_property
    def _watch(self) -> OverwriteDetector:
        return OverwriteDetector([shard.version for shard in self.shards], self.shard_starts)


def check_columns(columns: str | Sequence[str], known: Collection[str]) -> tuple[str, ...]:
    """Return the names in a reader's `columns` argument, after checking that each exists."""
    names = checks.require_names("columns", columns)
    for name in names:
        if name not in known:
            raise ValueError(f"columns: there is no column {name!r}. {suggest_name(name, known)}")
    return names
