"""What is known of folders, local and remote, while one dataset is opened, so that each is listed once."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from feedline.core.errors import DataError
from feedline.core.interrupts import Lock
from feedline.sources.shards.cache import ShardCache
from feedline.sources.shards.shard import RemoteShard
from feedline.sources.shards.urls import Status, Url


class Listings:
    def __init__(self) -> None:
        self._found: dict[str, dict[str, Status]] = {}
        self.local: dict[str, Any] = {}
        """The listings of `tree.Folder`, by path."""
        self._locks: dict[str, Lock] = {}
        self.named: dict[Url, UnlistedShard] = {}
        """Kept from one search to the next, so that each is asked about once."""

    def of(self, folder: Url) -> dict[str, Status]:
        with self._locks.setdefault(key := _key(folder), Lock()):
            if key not in self._found:
                self._found[key] = folder.listing()
            return self._found[key]

    def known(self, folder: Url) -> dict[str, Status] | None:
        """The listing, if that takes no request."""
        return self._found.get(_key(folder))


_SHARED = contextvars.ContextVar[Listings | None]("listings", default=None)


@contextlib.contextmanager
def shared_listings() -> Iterator[Listings]:
    """Blocks inside this one, on the same thread, get the same listings."""
    listings = _SHARED.get() or Listings()
    token = _SHARED.set(listings)
    try:
        yield listings
    finally:
        _SHARED.reset(token)


def _key(folder: Url) -> str:
    return folder.with_path(folder.path.rstrip("/")).text


_ASKING = [Lock() for _ in range(1024)]
"""So that threads ask once, and see one version. Shards share them, as a lock cannot be pickled."""


class UnlistedShard(RemoteShard):
    """One whose version no listing gave. The store is asked when that is first needed."""

    def __init__(self, url: Url, cache: ShardCache, named: bool = False, size: int | None = None) -> None:
        self.name, self.file_name, self.named, self.cache = str(url), url.file_name, named, cache
        self._url = url
        if size is not None:
            self.size = size

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_url" not in vars(self):  # pickle looks for its hooks
            raise AttributeError(name)
        if "_found" not in vars(self):
            with _ASKING[hash(self.name) % len(_ASKING)]:
                if "_found" not in vars(self):
                    found = RemoteShard(self._url, self._url.status(), self.cache, self.named)
                    if vars(self).get("size", found.size) != found.size:
                        raise DataError(resized(self.name, found.size, self.size))
                    self.size, self._found = found.size, found
        return getattr(self._found, name)

    @property
    def known_size(self) -> int | None:
        return self.size if "size" in vars(self) else None

    def look_up(self) -> None:
        _ = self.stamp

    def keep(self) -> None:
        if "_found" in vars(self):  # the copy's name holds the version
            super().keep()


def resized(name: str, size: int, stated: int) -> str:
    return f"{name} has {size:,} bytes, but its manifest says {stated:,}. Run `feedline index` again."
