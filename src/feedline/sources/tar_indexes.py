"""Indexes of tar shards, kept between runs where making one means a download or a long read."""

import contextlib
import hashlib
from pathlib import Path

from feedline.core.atomic import replacing
from feedline.formats.tar import TarIndex, index_of
from feedline.sources.files import naming
from feedline.sources.shard import Shard
from feedline.sources.shard_cache import cache_folder

LEAST_KEPT = 16 * 2**20
"""Bytes in a local shard whose index is worth keeping."""
MOST_KEPT = 2 * 2**30


def indexed(shard: Shard) -> TarIndex:
    if not shard.is_remote and shard.size < LEAST_KEPT:
        return _made(shard)
    name = hashlib.blake2b(shard.stamp.encode(errors="surrogatepass"), digest_size=16).hexdigest()
    path = _folder() / f"{name}.npz"
    if (index := TarIndex.load(path, shard.size)) is None:
        index = _made(shard)
        with contextlib.suppress(OSError):  # it only saves time
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as temporary:
                index.save(temporary)
    return index


def prune() -> None:
    """Delete the oldest, past `MOST_KEPT` bytes."""
    with contextlib.suppress(OSError):  # another process is doing it
        kept, found = 0, [(path.stat(), path) for path in _folder().glob("*.npz")]
        for status, path in sorted(found, key=lambda each: -each[0].st_mtime):
            kept += status.st_size
            if kept > MOST_KEPT:
                path.unlink()


def _folder() -> Path:
    return cache_folder("tar-indexes")


def _made(shard: Shard) -> TarIndex:
    content = shard.content()
    with naming(shard.name):
        index = index_of(content)
    shard.release()  # the walk has touched nearly every page
    return index
