"""What the tables of every kind of shard have in common."""

import hashlib
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from feedline.batch.lazy import ByteRanges
from feedline.core import checks
from feedline.core.errors import suggest_name
from feedline.core.spec import Array
from feedline.engine.source import RemoteFile, Table
from feedline.io.mapping import MapWatch
from feedline.sources.shards import search
from feedline.sources.shards.shard import RemoteShard, Shard


class ShardTable(Table):
    def __init__(self, shards: Sequence[Shard], blocks: Sequence[Sequence[int]]) -> None:
        self.shards = shards
        self.blocks = blocks
        """For each shard, the rows in each part of it that is read as a whole."""
        self.shard_starts = np.cumsum([0, *map(sum, blocks)], dtype=np.int64)

    def __len__(self) -> int:
        return int(self.shard_starts[-1])

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached properties, which each process makes for itself."""
        members = [vars(cls) for cls in type(self).__mro__]
        cached = {name for each in members for name in each if isinstance(each[name], cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}

    def describe_rows(self) -> object:
        return len(self), [shard.file_name for shard in self.shards if len(self.shards) > 1]

    def identity(self) -> str:
        facts = "\0".join([self.title, *search.each(lambda shard: shard.stamp, self.shards)])
        return hashlib.blake2b(facts.encode(errors="surrogatepass"), digest_size=16).hexdigest()

    @cached_property
    def is_remote(self) -> bool:
        return any(shard.is_remote for shard in self.shards)

    def remote_files(self, names: Sequence[str], indices: Array) -> list[RemoteFile]:
        owners = dict.fromkeys(self.owners(indices).tolist()) if self.is_remote else ()
        return [shard for owner in owners if isinstance(shard := self.shards[owner], RemoteShard)]

    def owner(self, index: int) -> int:
        return int(self.owners(np.array(index)))

    def owners(self, indices: Array) -> Array:
        return np.searchsorted(self.shard_starts, indices, side="right") - 1

    @cached_property
    def _watch(self) -> MapWatch:
        return MapWatch([shard.version for shard in self.shards], self.shard_starts)


def chosen_columns(columns: str | Sequence[str], known: Collection[str]) -> tuple[str, ...]:
    names = checks.names("columns", columns)
    for name in names:
        if name not in known:
            raise ValueError(f"columns: there is no column {name!r}. {suggest_name(name, known)}")
    return names


def spans_in(shards: Sequence[Shard], owners: Array, offsets: Array, lengths: Array) -> ByteRanges:
    """For each row, bytes that the caller knows to lie inside `shards[owner]`."""
    places = owners.tolist()
    if not overflows_cache(shards, places):
        maps = {owner: shards[owner].content() for owner in dict.fromkeys(places)}
        starts = {owner: content.ctypes.data for owner, content in maps.items()}
        return ByteRanges(np.array([starts[owner] for owner in places], np.int64) + offsets, lengths, maps)
    copies = [b""] * len(places)
    for row in np.argsort(owners, kind="stable").tolist():
        copies[row] = shards[places[row]].content()[offsets[row] : offsets[row] + lengths[row]].tobytes()
    return ByteRanges.of(copies)


def overflows_cache(shards: Sequence[Shard], owners: list[int]) -> bool:
    """Whether one batch needs more than the cache holds."""
    needed = [shard for owner in set(owners) if isinstance(shard := shards[owner], RemoteShard)]
    return len(needed) > 1 and sum(shard.size for shard in needed) > needed[0].room
