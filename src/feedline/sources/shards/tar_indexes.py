"""The indexes of a dataset's tar shards: made when first needed, and kept in memory and between runs."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from feedline.core.atomic import make_private_folder, replacing
from feedline.core.errors import FileChanged
from feedline.core.interrupts import Lock
from feedline.core.machine import local_ranks, total_memory
from feedline.core.spec import Array
from feedline.formats.tar import TarIndex, index_of
from feedline.sources.paths import naming
from feedline.sources.shards.cache import cache_folder
from feedline.sources.shards.names import MOST_MAPPED
from feedline.sources.shards.shard import Shard

LEAST_KEPT = 16 * 2**20
"""Bytes in a local shard whose index is worth keeping."""
MOST_KEPT = 2 * 2**30

_FOLDER = "tar-indexes"
_WRITES_BETWEEN_PRUNINGS = 256
_writes = itertools.count()


@dataclass(frozen=True)
class Held:
    shard: Shard
    index: TarIndex
    _places: dict[tuple[str, ...], Array] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """With the places of every column."""
        return 4 * self.index.starts.nbytes + self.index.keys.nbytes + self.index.key_bounds.nbytes

    def places(self, extensions: tuple[str, ...]) -> Array:
        """The start and size of each sample's file with one of these. The start is 0 for none, and -1 for several."""
        if (places := self._places.get(extensions)) is None:
            chosen = np.array([each in extensions for each in self.index.extensions], bool)
            starts, sizes = self.index.starts[chosen], self.index.sizes[chosen]
            # Kernels read these places unchecked, and an index may have come from the cache folder.
            if (starts + sizes > self.shard.size).any():
                raise FileChanged(self.shard.name)
            firsts = np.where((starts > 0).sum(axis=0) > 1, -1, starts.sum(axis=0))
            places = self._places[extensions] = np.stack([firsts, sizes.sum(axis=0)], axis=1)
        return places


class TarIndexes:
    """The oldest leave memory first, and with them the maps of their shards."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards, self._limit = shards, total_memory() // 4 // local_ranks()
        self._lock = Lock()
        self._held: dict[int, Held] = {}
        self._bytes = 0

    def of(self, owners: Sequence[int], check: Callable[[int, TarIndex], None]) -> Mapping[int, Held]:
        """Those that are absent pass `check` before anyone reads by them.

        They are made on this thread, as a pool's would delay exit and go uncounted. A Loader fetches ahead.
        """

        def made(owner: int) -> Held:
            index = indexed(self._shards[owner])
            check(owner, index)
            return self.keep(owner, index)

        return {owner: self._held.get(owner) or made(owner) for owner in dict.fromkeys(owners)}

    def keep(self, owner: int, index: TarIndex) -> Held:
        with self._lock:
            if (held := self._held.get(owner)) is None:
                held = self._held[owner] = Held(self._shards[owner], index)
                self._bytes += held.nbytes
            while len(self._held) > MOST_MAPPED or self._bytes > self._limit:
                oldest = self._held.pop(next(iter(self._held)))
                self._bytes -= oldest.nbytes
                oldest.shard.release()
            return held


def indexed(shard: Shard) -> TarIndex:
    """Kept between runs where making it means a download or a long read."""
    if not shard.is_remote and shard.size < LEAST_KEPT:
        return _new_index(shard)
    name = hashlib.blake2b(shard.stamp.encode(errors="surrogatepass"), digest_size=16).hexdigest()
    path = cache_folder(_FOLDER) / f"{name}.npz"
    if (index := TarIndex.load(path, shard.size)) is None:
        index = _new_index(shard)
        with contextlib.suppress(OSError):  # it only saves time
            make_private_folder(path.parent)
            with replacing(path) as temporary:
                index.save(temporary)
        if next(_writes) % _WRITES_BETWEEN_PRUNINGS == _WRITES_BETWEEN_PRUNINGS - 1:
            prune()
    return index


def prune() -> None:
    """Delete the oldest, past `MOST_KEPT` bytes."""
    with contextlib.suppress(OSError):  # another process is doing it
        kept, found = 0, [(path.stat(), path) for path in cache_folder(_FOLDER).glob("*.npz")]
        for status, path in sorted(found, key=lambda each: -each[0].st_mtime):
            kept += status.st_size
            if kept > MOST_KEPT:
                path.unlink()


def _new_index(shard: Shard) -> TarIndex:
    content = shard.content()
    with naming(shard.name):
        index = index_of(content)
    shard.release()  # the walk has touched nearly every page
    return index
