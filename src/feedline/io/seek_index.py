"""The seek index: entry points into JPEG files, from which a crop is decoded without the rows above it."""

import contextlib
import os
import warnings
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from feedline import kernels
from feedline.batch.context import hash_key
from feedline.core.files import make_private_folder
from feedline.core.machine import free_memory, identify_launch, total_memory
from feedline.core.spec import Array
from feedline.core.threads import Lock
from feedline.io.append_log import AppendOnlyFile, ScratchFiles
from feedline.io.disk_cache import get_cache_folder

MEMORY_SHARE = 1 / 4
"""Of the machine, which an index in memory may fill. It also leaves half as much free."""
_BYTES_BETWEEN_CHECKS = 64 * 2**20

# A new layout of either file, or a new rule for where entry points lie, is a new version.
_FILE_NAMES = "jpeg-seek-v1.keys", "jpeg-seek-v1.entries"
_RECORD_BYTES = 16  # a key, and the offset of its entry
_READ_BYTES = 2**16  # of records, read at a time


class IndexFiles:
    """One process's view of a seek index: two append-only files, and a hash table of the keys read so far.

    Writers take no lock. A write that is torn, lost or interleaved leaves a key that points at no entry with a good
    checksum, and then the decoder makes the entry again.
    """

    def __init__(self, keys_path: Path, entries_path: Path, max_bytes: int | None) -> None:
        self.growing = True
        self.max_bytes, self._next_check = max_bytes, _BYTES_BETWEEN_CHECKS
        self._lock = Lock()
        try:
            self._keys, self._entries = AppendOnlyFile(keys_path, "a+"), AppendOnlyFile(entries_path, "a+")
        except OSError:
            if not keys_path.is_file():
                raise
            self.growing = False  # a read-only index still serves the files that it knows
            self._keys, self._entries = AppendOnlyFile(keys_path, "r"), AppendOnlyFile(entries_path, "r")
        self._key_reader = AppendOnlyFile(keys_path, "r")
        self._unread = b""  # the start of a record whose end is not written yet
        self._table, self._count = np.zeros((1024, 2), np.int64), 0

    def size(self) -> int:
        return self._keys.size() + self._entries.size()

    def count(self) -> int:
        with self._lock:
            self._read_keys()
            return self._count

    def find(self, keys: Array, offsets: Array) -> Array:
        """Fill `offsets`, with -1 for a key that has no entry, and return the bytes that they point into.

        System calls are few, since each gives up the GIL: in memory, none while every key is known.
        """
        with self._lock:
            missing, furthest = kernels.hashing.find(self._table, keys, offsets)
            if missing and self._read_keys():
                _, furthest = kernels.hashing.find(self._table, keys, offsets)
            if self.max_bytes is None:  # anyone may cut a file in a folder
                self._entries.unmap_if_truncated()
            if furthest >= len(self._entries.content):
                with contextlib.suppress(ValueError, OSError):  # unmapped entries count as damaged
                    self._entries.remap()
            return self._entries.content

    def add(self, keys: Array, offsets: Array, entries: Array) -> None:
        """Append entries, and then their keys. `offsets` point into `entries`."""
        with self._lock:
            if self.max_bytes and self.growing:
                needed = self._entries.size() + entries.nbytes + _RECORD_BYTES * (self._count + len(keys))
                self.growing = needed <= self.max_bytes
                if needed > self._next_check:
                    self._next_check = needed + _BYTES_BETWEEN_CHECKS
                    self.growing &= free_memory() > self.max_bytes // 2
            if not self.growing:
                return
            try:
                records = np.empty((len(keys), 2), np.int64)
                start = self._entries.append(entries.data)
                records[:, 0], records[:, 1] = keys, start + offsets
                padding = bytes(-len(self._unread) % _RECORD_BYTES)  # after a writer that was cut short
                self._keys.append(padding + records.tobytes())
                if padding:
                    self._read_keys()
            except OSError as error:
                self.growing = False
                warnings.warn(
                    f"The seek index cannot grow ({error}), so further files are decoded in full, with the "
                    f"same pixels. Make room for {self._entries.path}, or choose another folder.",
                    stacklevel=1,
                )
            else:
                self._insert(records)  # these may replace damaged entries, whose keys are not absent

    def _read_keys(self) -> bool:
        """Read the records that were added since the last call, and return whether there were any."""
        has_new = False
        while True:
            piece = self._key_reader.read(_READ_BYTES)
            content = self._unread + piece
            records = np.frombuffer(content, np.int64, len(content) // _RECORD_BYTES * 2).reshape(-1, 2)
            self._unread = content[records.nbytes :]
            if len(records):
                self._insert(records)
                has_new = True
            if len(piece) < _READ_BYTES:
                return has_new

    def _insert(self, records: Array) -> None:
        needed = (self._count + len(records)) * 4 // 3 + 1
        if needed > len(self._table):
            old, self._table = self._table, np.zeros((1 << needed.bit_length(), 2), np.int64)
            kernels.hashing.insert(self._table, old)
        # Too high until the end, in case of Ctrl-C: a table that filled up unnoticed would be searched for ever.
        before, self._count = self._count, self._count + len(records)
        self._count = before + kernels.hashing.insert(self._table, np.require(records, requirements="W"))


class SeekIndex:
    """A seek index in memory or in a folder. One in memory holds nothing until it is used or pickled.

    Threads share one index. So do a machine's ranks, the processes that unpickle it, and all users of a folder.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        self._scratch: ScratchFiles | None = None
        # Both by process, since forks would share file positions and locks.
        self._stores: dict[int, IndexFiles] = {}
        self._locks: dict[int, Lock] = {}
        if self.folder:
            self.store()  # a folder that cannot be used is an error now

    def __getstate__(self) -> dict[str, Any]:
        self.store()
        return self.__dict__ | {"_stores": {}, "_locks": {}}

    def store(self) -> IndexFiles:
        """Return this process's view of the index, opening it on first use."""
        if store := self._stores.get(process := os.getpid()):
            return store
        with self._locks.setdefault(process, Lock()):
            if process not in self._stores:
                self._stores[process] = (
                    self._open_in_folder(self.folder) if self.folder else self._open_in_memory()
                )
            return self._stores[process]

    def describe(self) -> str:
        store = self.store()
        location = (
            f"in {self.folder}" if self.folder else f"in memory (up to {(store.max_bytes or 0) >> 20:,} MiB)"
        )
        state = "" if store.growing else "; it cannot grow, so other files are decoded in full"
        return f"seek index {location}: {store.count():,} files, {store.size() / 2**20:,.1f} MiB{state}"

    @staticmethod
    def _open_in_folder(folder: Path) -> IndexFiles:
        keys, entries = (folder / name for name in _FILE_NAMES)
        try:
            make_private_folder(folder)
            return IndexFiles(keys, entries, None)
        except OSError as error:
            problem = f"a seek index cannot be kept in {folder} ({error.strerror})"
            raise type(error)(f"{problem}. Give a folder that can be written, or True for memory.") from error

    def _open_in_memory(self) -> IndexFiles:
        if not (self._scratch and self._scratch.is_reachable()):
            self._scratch = _make_scratch_files()
        keys, entries = self._scratch.paths
        return IndexFiles(keys, entries, int(total_memory() * MEMORY_SHARE))


_shared: "weakref.WeakSet[SeekIndex]" = weakref.WeakSet()
_sharing = Lock()


def get_shared_index() -> SeekIndex:
    """Return the index in memory that lasts while any caller holds it. It is open, so later forks share it too."""
    with _sharing:
        _shared.add(index := next(iter(_shared), None) or SeekIndex())
    index.store()
    return index


def _make_scratch_files() -> ScratchFiles:
    """Return the files of a new index in memory, or those that another rank of this run has made."""
    if launch := identify_launch():
        with contextlib.suppress(OSError):
            make_private_folder(folder := get_cache_folder("shared-seek-indexes"))
            return ScratchFiles.share(2, folder / f"{hash_key(launch, *_FILE_NAMES) % 2**64:016x}")
    return ScratchFiles(2)
