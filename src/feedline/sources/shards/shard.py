"""One file of a dataset, on disk or in a remote store, and the listings that one opening shares."""

import contextlib
import contextvars
import functools
import secrets
import socket
import tempfile
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from feedline.core.errors import DataError, FileChanged
from feedline.core.spec import Array
from feedline.core.threads import NEVER, Lock
from feedline.engine.source import count_fetch
from feedline.io.disk_cache import ShardCache
from feedline.io.mapping import Version, mapped_array
from feedline.io.remote import Status, Url
from feedline.sources.paths import stamp

_MAPPED: "weakref.WeakValueDictionary[int, RemoteShard]" = weakref.WeakValueDictionary()


_ASKING = [Lock() for _ in range(1024)]
"""So that threads ask once, and see one version. Shards share them, as a lock cannot be pickled."""


class Shard(ABC):
    name: str
    """Its path, or its URL without secrets, for messages."""
    file_name: str
    size: int
    stamp: str
    """Text that differs whenever the content could."""
    is_remote: bool
    named: bool
    """The user named this very file. It was not found in a folder or by a glob."""

    found_in: str | None = None
    """The folder that the user named, if it was found in one and not by a glob."""
    version: Version | None = None
    """For a `MapWatch`. A remote shard has none: its map is of a copy that nobody writes to."""

    _content: Array | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_content"}

    def __repr__(self) -> str:
        return f"Shard({self.name!r})"

    @abstractmethod
    def read(self, start: int, length: int) -> bytes:
        """Some bytes, or fewer at the end, without fetching the rest."""

    def head(self) -> bytes:
        """Enough to recognise a format by."""
        return self.read(0, 512)

    @abstractmethod
    def content(self) -> Array:
        """A read-only map. Ask again for each batch: the cache cannot free a file while its map is held."""

    def release(self) -> None:
        """Drop the map, so that the pages that were read stop counting against this process."""
        vars(self).pop("_content", None)

    @abstractmethod
    def sibling(self, file_name: str) -> "Shard | None":
        """Another file of the same folder."""

    @abstractmethod
    def neighbours(self) -> list[str]:
        """The names in its folder, if that can be listed."""


class LocalShard(Shard):
    is_remote = False
    version: Version

    def __init__(self, path: Path, named: bool = False) -> None:
        self.path, self.name, self.file_name, self.named = path, str(path), path.name, named
        self.stamp = stamp(path)
        self.version = Version.of(path)
        self.size = self.version.size

    def read(self, start: int, length: int) -> bytes:
        self._check()
        with self.path.open("rb") as file:
            file.seek(min(start, self.size))
            return file.read(max(min(length, self.size - start), 0))

    def content(self) -> Array:
        if (content := self._content) is None:
            self.version.inode = self._check().inode  # which is another on another machine
            content = mapped_array(self.path)
            if len(content) != self.size:
                raise FileChanged(self.name)
            content = vars(self).setdefault("_content", content)  # threads that race must get the same map
        return content

    def sibling(self, file_name: str) -> "LocalShard | None":
        path = self.path.parent / file_name
        return LocalShard(path) if path.is_file() else None

    def neighbours(self) -> list[str]:
        return sorted(path.name for path in self.path.parent.glob("*"))

    def _check(self) -> Version:
        if (now := self.version.now()) is None or now != self.version:
            raise FileChanged(self.name)
        return now


class RemoteShard(Shard):
    is_remote = True
    _touched = 0.0

    def __init__(self, url: Url, status: Status, cache: ShardCache, named: bool = False) -> None:
        self.name, self.file_name, self.named, self.cache = str(url), url.file_name, named, cache
        self._url, self._status = url, status
        # What has no version is fetched again by each opening, since an old copy cannot be told from a new.
        self._key = f"{url.unsigned} {status.version or secrets.token_hex(16)}"
        self.size = self._fetch_to_measure() if status.size is None else status.size
        self.stamp = f"{self.name}:{cache.path(self._key, self.size).name}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _touched=0.0)

    def read(self, start: int, length: int) -> bytes:
        if (length := min(length, self.size - start)) <= 0:
            return b""
        if (content := self.cache.find(self._key, self.size)) is None:
            part, is_proven = self._url.read(start, length, self._status)
            if len(part) == length:
                self._check(is_proven)
                return part
            content = self.content()
        return content[start : start + length].tobytes()

    def content(self) -> Array:
        if (content := self._content) is None:
            content = self._content = self.cache.get(self._key, self.size, self._fetch)
            _MAPPED[id(self)] = self
            _release_evicted()
        elif time.monotonic() - self._touched > 1:
            self._touched = time.monotonic()
            self.keep()
        return content

    @property
    def room(self) -> int:
        return self.cache.limit

    @property
    def known_size(self) -> int | None:
        return self.size

    def look_up(self) -> None:
        """It was, on opening."""

    def fetch(self, stop: threading.Event) -> None:
        self.cache.get(self._key, self.size, functools.partial(self._fetch, stop=stop), stop)

    def keep(self) -> None:
        self.cache.touch(self._key, self.size)

    def finish(self, age: float) -> None:
        self.release()
        self.cache.touch(self._key, self.size, age)

    def sibling(self, file_name: str) -> "RemoteShard | None":
        url = self._url.parent().child(file_name)
        try:
            status = url.status()
        except FileNotFoundError:
            return None
        return None if status.is_folder else RemoteShard(url, status, self.cache)

    def neighbours(self) -> list[str]:
        try:
            return sorted(self._url.parent().listing())
        except (FileNotFoundError, PermissionError, ValueError):
            return []

    def _fetch(self, target: Path, stop: threading.Event = NEVER) -> None:
        _release_evicted()
        try:
            is_proven = self._url.download(target, self._status, stop)
        except FileNotFoundError:
            raise FileChanged(self.name) from None
        self._check(is_proven)
        if (received := target.stat().st_size) != self.size:
            raise ConnectionError(f"The server sent {received:,} of the {self.size:,} bytes of {self.name}.")
        count_fetch(f"{socket.gethostname()}:{target}", self.size, self.room)

    def _fetch_to_measure(self) -> int:
        with tempfile.TemporaryDirectory(dir=self.cache.folder) as folder:
            fetched = Path(folder, "shard")
            self._check(self._url.download(fetched, self._status))
            return len(self.cache.get(self._key, fetched.stat().st_size, fetched.replace))

    def _check(self, is_proven: bool) -> None:
        """Asked after a transfer, this shows that all of it came from the version that was opened."""
        if not is_proven and self._url.status() != self._status:
            raise FileChanged(self.name)


def _release_evicted() -> None:
    """A deleted file takes up the disk for as long as it is mapped."""
    for reference in _MAPPED.valuerefs():
        if (shard := reference()) and not shard.cache.path(shard._key, shard.size).exists():
            _MAPPED.pop(id(shard), None)
            shard.release()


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
