"""The indexes that say where each sample lies in a tar shard, cached in memory and on disk."""

import contextlib
import hashlib
import itertools
from dataclasses import dataclass, field

import numpy as np

from feedline.core.errors import FileChanged
from feedline.core.files import atomic_write, make_private_folder
from feedline.core.spec import Array
from feedline.io.disk_cache import get_cache_folder
from feedline.io.tar import TarIndex, build_index
from feedline.sources.paths import name_file_in_errors
from feedline.sources.shards.memory_cache import MemoryCache
from feedline.sources.shards.search import MAX_MAPPED
from feedline.sources.shards.shard import Shard

_FOLDER = "tar-indexes"
_MIN_SHARD_BYTES = 16 * 2**20  # in a local shard whose index is worth saving
_MAX_SAVED_BYTES = 2 * 2**30
_SAVES_BETWEEN_PRUNINGS = 256

_save_counter = itertools.count(1)


@dataclass(frozen=True)
class IndexedShard:
    """A tar shard with its index."""

    shard: Shard
    index: TarIndex
    _ranges: dict[tuple[str, ...], Array] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """The memory that this takes once every column has been located."""
        return 4 * self.index.starts.nbytes + self.index.keys.nbytes + self.index.key_bounds.nbytes

    def locate(self, extensions: tuple[str, ...]) -> Array:
        """Return the start and size of each sample's file with one of these extensions.

        The start is 0 for a sample that has no such file, and -1 for one that has several.
        """
        if (ranges := self._ranges.get(extensions)) is None:
            is_wanted = np.array([extension in extensions for extension in self.index.extensions], bool)
            starts, sizes = self.index.starts[is_wanted], self.index.sizes[is_wanted]
            # Kernels read these ranges unchecked, and an index may have come from the cache folder.
            if (starts + sizes > self.shard.size).any():
                raise FileChanged(self.shard.name)
            starts = np.where((starts > 0).sum(axis=0) > 1, -1, starts.sum(axis=0))
            ranges = self._ranges[extensions] = np.stack([starts, sizes.sum(axis=0)], axis=1)
        return ranges


class TarIndexCache(MemoryCache[int, IndexedShard]):
    """The indexes in memory, by shard number. A shard is unmapped when its index is evicted."""

    def _is_over_limit(self) -> bool:
        return len(self._values) > MAX_MAPPED or super()._is_over_limit()

    def _on_evict(self, key: int, value: IndexedShard) -> None:
        value.shard.release()


def load_index(shard: Shard) -> TarIndex:
    """Return a shard's index. It is saved for later runs if building it takes a download or a long read."""
    if not shard.is_remote and shard.size < _MIN_SHARD_BYTES:
        return _build_index(shard)
    name = hashlib.blake2b(shard.stamp.encode(errors="surrogatepass"), digest_size=16).hexdigest()
    path = get_cache_folder(_FOLDER) / f"{name}.npz"
    if (index := TarIndex.load(path, shard.size)) is None:
        index = _build_index(shard)
        with contextlib.suppress(OSError):  # it only saves time
            make_private_folder(path.parent)
            with atomic_write(path) as temporary:
                index.save(temporary)
        if next(_save_counter) % _SAVES_BETWEEN_PRUNINGS == 0:
            prune_saved_indexes()
    return index


def prune_saved_indexes() -> None:
    """Delete the oldest saved indexes, until the rest fit in `_MAX_SAVED_BYTES`."""
    with contextlib.suppress(OSError):  # another process is doing it
        statuses = {path: path.stat() for path in get_cache_folder(_FOLDER).glob("*.npz")}
        total = 0
        for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime):
            total += statuses[path].st_size
            if total > _MAX_SAVED_BYTES:
                path.unlink()


def _build_index(shard: Shard) -> TarIndex:
    content = shard.content()
    with name_file_in_errors(shard.name):
        index = build_index(content)
    shard.release()  # the walk has touched nearly every page
    return index
