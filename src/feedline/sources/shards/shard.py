"""One file of a dataset, on disk or in a remote store, and the folder listings that one opening shares."""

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
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from feedline.core.errors import DataError, FileChanged
from feedline.core.spec import Array
from feedline.core.threads import NEVER_STOP, Lock
from feedline.engine.source import count_fetch
from feedline.io.disk_cache import ShardCache
from feedline.io.mapping import FileVersion, map_array
from feedline.io.remote import Status, Url
from feedline.sources.paths import read_stamp

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_REQUESTS = 32  # at once
MAX_DOWNLOADS = 8  # at once

_MAPPED_SHARDS: "weakref.WeakValueDictionary[int, RemoteShard]" = weakref.WeakValueDictionary()
_STATUS_LOCKS = [Lock() for _ in range(1024)]
"""These make threads ask a store once, and so see one version. Shards share them, as a lock cannot be pickled."""
_LISTINGS = contextvars.ContextVar["Listings | None"]("listings", default=None)


class Shard(ABC):
    """A file that can be read in parts or mapped whole, and that raises `FileChanged` if it changes."""

    name: str
    """The path, or the URL without its secrets, for messages."""
    file_name: str
    size: int
    stamp: str
    """Text that differs whenever the content could."""
    is_remote: bool
    is_explicit: bool
    """Whether the user named this very file, rather than a folder or a glob."""
    found_in: str | None = None
    """The folder that the user named, if the file was found in one and not by a glob."""
    version: FileVersion | None = None
    """What a `OverwriteDetector` checks. A remote shard has none: its map is of a copy that nobody writes to."""

    _content: Array | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_content"}

    def __repr__(self) -> str:
        return f"Shard({self.name!r})"

    @abstractmethod
    def read(self, start: int, length: int) -> bytes:
        """Read `length` bytes, or fewer at the end of the file, without fetching the rest."""

    def read_head(self) -> bytes:
        """Read enough of the file's start to recognise its format."""
        return self.read(0, 512)

    @abstractmethod
    def content(self) -> Array:
        """Return a read-only map. Ask again for each batch: the cache cannot free a file while its map is held."""

    def release(self) -> None:
        """Drop the map, so that the pages that were read stop counting against this process."""
        vars(self).pop("_content", None)

    @abstractmethod
    def find_sibling(self, file_name: str) -> "Shard | None":
        """Return the file of that name in the same folder, if there is one."""

    @abstractmethod
    def list_siblings(self) -> list[str]:
        """Return all the names in this file's folder, or none if it cannot be listed."""


class LocalShard(Shard):
    """A file on a local or mounted disk."""

    is_remote = False
    version: FileVersion

    def __init__(self, path: Path, is_explicit: bool = False) -> None:
        self.path, self.name, self.file_name = path, str(path), path.name
        self.is_explicit = is_explicit
        self.stamp = read_stamp(path)
        self.version = FileVersion.from_path(path)
        self.size = self.version.size

    def read(self, start: int, length: int) -> bytes:
        self._check_unchanged()
        with self.path.open("rb") as file:
            file.seek(min(start, self.size))
            return file.read(max(min(length, self.size - start), 0))

    def content(self) -> Array:
        if (content := self._content) is None:
            self.version.inode = self._check_unchanged().inode  # inodes differ between machines
            content = map_array(self.path)
            if len(content) != self.size:
                raise FileChanged(self.name)
            content = vars(self).setdefault("_content", content)  # threads that race must get the same map
        return content

    def find_sibling(self, file_name: str) -> "LocalShard | None":
        path = self.path.parent / file_name
        return LocalShard(path) if path.is_file() else None

    def list_siblings(self) -> list[str]:
        return sorted(path.name for path in self.path.parent.glob("*"))

    def _check_unchanged(self) -> FileVersion:
        if (current := self.version.read_current()) is None or current != self.version:
            raise FileChanged(self.name)
        return current


class RemoteShard(Shard):
    """A file in a remote store, which is downloaded into a `ShardCache` to be mapped. It is a `RemoteFile`."""

    is_remote = True
    _touched_at = 0.0

    def __init__(self, url: Url, status: Status, cache: ShardCache, is_explicit: bool = False) -> None:
        self.url, self.name, self.file_name = url, str(url), url.file_name
        self.cache, self.is_explicit = cache, is_explicit
        self._status = status
        # A file with no version is fetched again by each opening, since an old copy cannot be told from a new.
        self._key = f"{url.unsigned} {status.version or secrets.token_hex(16)}"
        self.size = self._download_to_measure() if status.size is None else status.size
        self.stamp = f"{self.name}:{cache.path(self._key, self.size).name}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _touched_at=0.0)

    def read(self, start: int, length: int) -> bytes:
        if (length := min(length, self.size - start)) <= 0:
            return b""
        if (content := self.cache.find(self._key, self.size)) is None:
            part, is_verified = self.url.read(start, length, self._status)
            if len(part) == length:
                self._check_unchanged(is_verified)
                return part
            content = self.content()
        return content[start : start + length].tobytes()

    def content(self) -> Array:
        if (content := self._content) is None:
            content = self._content = self.cache.get(self._key, self.size, self._download)
            _MAPPED_SHARDS[id(self)] = self
            _release_evicted()
        elif time.monotonic() - self._touched_at > 1:
            self._touched_at = time.monotonic()
            self.keep()
        return content

    @property
    def cache_bytes(self) -> int:
        return self.cache.limit

    @property
    def known_size(self) -> int | None:
        return self.size

    def look_up(self) -> None:
        """Do nothing, since the size and version have been known from the start."""

    def fetch(self, stop: threading.Event) -> None:
        self.cache.get(self._key, self.size, functools.partial(self._download, stop=stop), stop)

    def keep(self) -> None:
        self.cache.touch(self._key, self.size)

    def finish(self, age: float) -> None:
        self.release()
        self.cache.touch(self._key, self.size, age)

    def find_sibling(self, file_name: str) -> "RemoteShard | None":
        url = self.url.parent().child(file_name)
        try:
            status = url.status()
        except FileNotFoundError:
            return None
        return None if status.is_folder else RemoteShard(url, status, self.cache)

    def list_siblings(self) -> list[str]:
        try:
            return sorted(self.url.parent().list_folder())
        except (FileNotFoundError, PermissionError, ValueError):
            return []

    def _download(self, target: Path, stop: threading.Event = NEVER_STOP) -> None:
        _release_evicted()
        try:
            is_verified = self.url.download(target, self._status, stop)
        except FileNotFoundError:
            raise FileChanged(self.name) from None
        self._check_unchanged(is_verified)
        if (received := target.stat().st_size) != self.size:
            raise ConnectionError(f"The server sent {received:,} of the {self.size:,} bytes of {self.name}.")
        count_fetch(f"{socket.gethostname()}:{target}", self.size, self.cache_bytes)

    def _download_to_measure(self) -> int:
        """Return the size of a file whose server does not state it, and leave the file in the cache."""
        with tempfile.TemporaryDirectory(dir=self.cache.folder) as folder:
            copy = Path(folder, "shard")
            self._check_unchanged(self.url.download(copy, self._status))
            return len(self.cache.get(self._key, copy.stat().st_size, copy.replace))

    def _check_unchanged(self, is_verified: bool) -> None:
        """Check that a finished transfer came from the version that was opened, unless its response showed so."""
        if not is_verified and self.url.status() != self._status:
            raise FileChanged(self.name)


class LazyRemoteShard(RemoteShard):
    """A remote file whose version no listing gave. The store is asked when that is first needed."""

    def __init__(
        self, url: Url, cache: ShardCache, is_explicit: bool = False, size: int | None = None
    ) -> None:
        self.url, self.name, self.file_name = url, str(url), url.file_name
        self.cache, self.is_explicit = cache, is_explicit
        if size is not None:
            self.size = size

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "url" not in vars(self):  # pickle looks for its hooks
            raise AttributeError(name)
        if "_resolved" not in vars(self):
            with _STATUS_LOCKS[hash(self.name) % len(_STATUS_LOCKS)]:
                if "_resolved" not in vars(self):
                    resolved = RemoteShard(self.url, self.url.status(), self.cache, self.is_explicit)
                    if self.known_size not in (None, resolved.size):
                        raise make_size_error(resolved, self.size)
                    self.size, self._resolved = resolved.size, resolved
        return getattr(self._resolved, name)

    @property
    def known_size(self) -> int | None:
        return self.size if "size" in vars(self) else None

    def look_up(self) -> None:
        _ = self.stamp

    def keep(self) -> None:
        if "_resolved" in vars(self):  # the copy's name holds the version
            super().keep()


class Listings:
    """The folder listings made while opening one dataset, so that no folder is listed twice."""

    def __init__(self) -> None:
        self.local: dict[str, Any] = {}
        """The listings of `tree.Folder`, by path."""
        self.lazy_shards: dict[Url, LazyRemoteShard] = {}
        """These are kept from one search to the next, so that the store is asked about each only once."""
        self._remote: dict[str, dict[str, Status]] = {}
        self._locks: dict[str, Lock] = {}

    def list_folder(self, folder: Url) -> dict[str, Status]:
        key = _make_listing_key(folder)
        with self._locks.setdefault(key, Lock()):
            if key not in self._remote:
                self._remote[key] = folder.list_folder()
            return self._remote[key]

    def peek(self, folder: Url) -> dict[str, Status] | None:
        """Return the folder's listing if it has been made already."""
        return self._remote.get(_make_listing_key(folder))


@contextlib.contextmanager
def shared_listings() -> Iterator[Listings]:
    """Yield the `Listings` of the enclosing block on this thread, or new ones if there is no such block."""
    listings = _LISTINGS.get() or Listings()
    token = _LISTINGS.set(listings)
    try:
        yield listings
    finally:
        _LISTINGS.reset(token)


def map_shards(function: Callable[[Shard], Result], shards: Sequence[Shard]) -> list[Result]:
    """Return `function` of each shard, in order. Calls overlap if any shard is remote."""
    return map_in_threads(function, shards, MAX_REQUESTS if any(shard.is_remote for shard in shards) else 1)


def map_in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int = MAX_REQUESTS
) -> list[Result]:
    """Return `function` of each item, in order. One item, or one thread, runs on the caller's thread."""
    if min(threads, len(items)) < 2:
        return [*map(function, items)]
    with ThreadPoolExecutor(threads, "feedline-remote") as pool:
        return [*pool.map(function, items)]


def make_size_error(shard: Shard, stated_size: int) -> DataError:
    return DataError(
        f"{shard.name} has {shard.size:,} bytes, but its manifest says {stated_size:,}. "
        "Run `feedline index` again."
    )


def _release_evicted() -> None:
    """Unmap the copies that the cache has deleted, which take up the disk for as long as they are mapped."""
    for reference in _MAPPED_SHARDS.valuerefs():
        if (shard := reference()) and not shard.cache.path(shard._key, shard.size).exists():
            _MAPPED_SHARDS.pop(id(shard), None)
            shard.release()


def _make_listing_key(folder: Url) -> str:
    return folder.with_path(folder.path.rstrip("/")).text
