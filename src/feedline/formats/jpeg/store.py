"""One process's hold on a seek index: two files that only grow, and a table of the keys read so far.

Writers take no lock. A write that is torn, lost or interleaved leaves a key that points at no entry with a
good checksum, and then the decoder makes the entry again.
"""

import io
import mmap
import os
import threading
import warnings
import weakref

import numpy as np

from feedline import kernels
from feedline.core.spec import Array

_PAIR = 16  # bytes: a key, and the place of its entry


class Store:
    def __init__(self, keys_path: str, entries_path: str, most_bytes: int | None) -> None:
        self.growing = True
        self._most_bytes = most_bytes
        self._lock = threading.Lock()
        try:
            self._keys, self._entries = self._open(keys_path, "a+"), self._open(entries_path, "a+")
        except OSError:
            if not os.path.isfile(keys_path):
                raise
            self.growing = False  # a read-only index still serves the files that it knows
            self._keys, self._entries = self._open(keys_path, "r"), self._open(entries_path, "r")
        self._key_reader, self._unread = self._open(keys_path, "r"), b""
        self._table, self._count = np.zeros((1024, 2), np.int64), 0
        self._mapped = np.frombuffer(b"", np.uint8)

    def _open(self, path: str, mode: str) -> io.FileIO:
        file = io.FileIO(path, mode)
        weakref.finalize(self, file.close).atexit = False
        return file

    def size(self) -> int:
        return sum(os.fstat(file.fileno()).st_size for file in (self._keys, self._entries))

    def count(self) -> int:
        with self._lock:
            self._read_keys()
            return self._count

    def find(self, keys: Array, places: Array) -> Array:
        """Fill `places`, with -1 for a key that has no entry, and return the bytes that they count in.

        While every key is known this makes no system call, each of which would give up the GIL.
        """
        with self._lock:
            absent, furthest = kernels.table.find(self._table, keys, places)
            if absent and self._read_keys():
                _, furthest = kernels.table.find(self._table, keys, places)
            if furthest >= len(self._mapped):
                self._map()
            return self._mapped

    def add(self, keys: Array, places: Array, entries: Array) -> None:
        """Append entries, and then their keys. `places` count in `entries`."""
        with self._lock:
            if self._most_bytes and self.size() + entries.nbytes + _PAIR * len(keys) > self._most_bytes:
                self.growing = False
            if not self.growing:
                return
            try:
                pairs = np.empty((len(keys), 2), np.int64)
                pairs[:, 0], pairs[:, 1] = keys, places + _append(self._entries, entries.data.cast("B"))
                if torn := _append(self._keys, pairs.tobytes()) % _PAIR:  # an earlier writer was cut short
                    _append(self._keys, bytes(_PAIR - torn) + pairs.tobytes())
            except OSError as error:
                self.growing = False
                warnings.warn(
                    f"The seek index cannot grow ({error}), so further files are decoded in full, with the "
                    f"same pixels. Make room for {self._entries.name}, or choose another folder.",
                    stacklevel=1,
                )
            else:
                self._remember(pairs)  # these may replace damaged entries, whose keys are not absent

    def _read_keys(self) -> bool:
        """Take in what was added since the last time, and say if there was any."""
        content = self._unread + self._key_reader.readall()
        pairs = np.frombuffer(content, np.int64, len(content) // _PAIR * 2).reshape(-1, 2)
        self._unread = content[pairs.nbytes :]
        self._remember(pairs)
        return len(pairs) > 0

    def _remember(self, pairs: Array) -> None:
        needed = (self._count + len(pairs)) * 4 // 3 + 1
        if needed > len(self._table):
            old, self._table = self._table, np.zeros((1 << needed.bit_length(), 2), np.int64)
            kernels.table.insert(self._table, old)
        self._count += kernels.table.insert(self._table, np.require(pairs, requirements="W"))

    def _map(self) -> None:
        """Decoders that are running keep the old map alive."""
        try:
            content = mmap.mmap(self._entries.fileno(), 0, access=mmap.ACCESS_READ)
        except (ValueError, OSError):  # it is empty, or cannot be mapped: its entries count as damaged
            return
        self._mapped = np.frombuffer(content, np.uint8)


def _append(file: io.FileIO, content: bytes | memoryview) -> int:
    """Returns where the content landed, which depends on the other writers."""
    if file.write(content) != len(content):
        raise OSError("the disk is full")
    return file.tell() - len(content)
