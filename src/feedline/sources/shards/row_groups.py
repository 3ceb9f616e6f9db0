"""Parquet's row groups in memory: a bounded cache that threads share."""

import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from feedline.batch.deferred import Spans
from feedline.core.interrupts import Lock
from feedline.core.machine import local_ranks, total_memory
from feedline.core.spec import Array
from feedline.formats.arrow import Chunk
from feedline.sources.shards.cache import size_setting

Whole: TypeAlias = Spans | Array | None
"""Every row of a column, unless it cannot be had so."""

_MOST_BY_DEFAULT = 2 * 2**30
_LEAST_KEPT = 2  # however large they are: threads that read in order straddle two
_READS_THAT_SHOW_THRASHING = 4
_EPOCHS_COUNTED = 4


class RowGroups:
    """The least recently used go first. Of threads that want an absent one, only one reads it."""

    def __init__(self) -> None:
        limit = size_setting("FEEDLINE_PARQUET_CACHE_BYTES")
        share = total_memory() // 4 // local_ranks()
        self.limit: int = min(share, _MOST_BY_DEFAULT) if limit is None else limit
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
            oldest = next((each for each in self._chunks if self._kept[each[0]] > _LEAST_KEPT), None)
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
