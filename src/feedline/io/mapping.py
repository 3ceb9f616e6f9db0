"""Memory maps of files, and noticing that a mapped file was overwritten."""

import bisect
import ctypes
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np

from feedline import kernels
from feedline.batch.lazy import ByteRanges
from feedline.core.errors import FileChanged
from feedline.core.spec import Array

Bytes: TypeAlias = mmap.mmap | bytes

_MAP_FAILED = ctypes.c_void_p(-1).value
_MADV_POPULATE_WRITE = 23
_HAS_STATX = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "statx")
_FEW_FILES = 8  # which are asked about in less time than it takes to get the GIL back


def map_file(path: Path) -> Bytes:
    """Map a file, read-only. It stays mapped while any view of it lives."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return b""  # which cannot be mapped
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def map_anonymous(size: int) -> mmap.mmap:
    """Allocate memory that goes back to the system when freed. malloc would keep blocks of a CIFAR batch's size."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def evict(content: Bytes) -> None:
    """Stop counting the pages of a mapped file against this process. They come back when read."""
    if isinstance(content, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        content.madvise(mmap.MADV_DONTNEED)


def map_array(path: Path) -> Array:
    """Map a file as read-only uint8. Unlike `map_file` it holds no descriptor, since shards come in thousands."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if os.name != "posix" or not size:  # Windows has handles to spare
            return np.frombuffer(map_file(path), np.uint8)
        try:
            return map_descriptor(file.fileno(), size, is_writable=False)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None


def map_descriptor(descriptor: int, size: int, *, is_writable: bool) -> Array:
    """Map an open file as shared uint8, on POSIX. The descriptor may then be closed."""
    access = mmap.PROT_READ | mmap.PROT_WRITE * is_writable
    address = _load_libc().mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = _Memory(address, size, is_writable)
    weakref.finalize(
        memory, _load_libc().munmap, address, size
    ).atexit = False  # workers may still be reading
    return np.asarray(memory)


def populate(memory: Array) -> None:
    """Have Linux supply the pages of a writable map at once. Before 5.14 it declines, and they come when touched."""
    _load_libc().madvise(memory.ctypes.data, memory.nbytes, _MADV_POPULATE_WRITE)


def view_memory(address: int, size: int) -> Array:
    """View memory as writable uint8. The caller keeps it alive."""
    return np.asarray(_Memory(address, size, is_writable=True))


class _Memory:
    def __init__(self, address: int, size: int, is_writable: bool) -> None:
        data = address, not is_writable
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}


@functools.cache
def _load_libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return libc


@dataclass
class FileVersion:
    """A file's size and time when it was opened. Copies that keep the time are equal, as on a cluster's machines."""

    path: Path
    size: int
    modified: int
    inode: int = field(compare=False)

    @classmethod
    def from_path(cls, path: Path) -> "FileVersion":
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns, status.st_ino)

    def read_current(self) -> "FileVersion | None":
        """Return the file's present version, or None if it is gone."""
        try:
            return self.from_path(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def is_overwritten(self) -> bool:
        """Whether it was changed in place. Deleting a file, or renaming another over it, does its map no harm."""
        current = self.read_current()
        return current is not None and current != self and current.inode == self.inode


class OverwriteDetector:
    """Notices when one of a table's mapped files is overwritten.

    `starts` has the first row of each file, and None stands for no file.
    """

    def __init__(self, files: Sequence[FileVersion | None], starts: Array) -> None:
        if not 0 < len(files) <= len(starts):
            raise IndexError(f"{len(starts)} starts for {len(files)} files")
        self._files, self._starts = files, starts
        self._paths = ByteRanges.from_bytes(
            [os.fsencode(file.path if file else "") + b"\0" for file in files]
        )
        self._sizes = np.array([file.size if file else 0 for file in files], np.int64)
        self._times = np.array([file.modified if file else 0 for file in files], np.int64)

    def __reduce__(self) -> tuple[object, ...]:
        return OverwriteDetector, (self._files, self._starts)  # addresses mean nothing in another process

    def check(self, indices: Array) -> None:
        """Raise `FileChanged` if a file that holds any of these rows was overwritten."""
        for number in self._find_candidates(indices):
            self._check_file(number)

    def check_row(self, row: int) -> None:
        """Do as `check` does, for one row."""
        self._check_file(bisect.bisect_right(self._starts, row, hi=len(self._files)) - 1)

    def _check_file(self, number: int) -> None:
        if (file := self._files[number]) and file.is_overwritten():
            raise FileChanged(str(file.path))

    def _find_candidates(self, indices: Array) -> list[int]:
        """Return the numbers of the files that may have changed. `os.stat` would give up the GIL for each."""
        if not _HAS_STATX:
            return [*set((np.searchsorted(self._starts, indices, side="right") - 1).tolist())]
        files = kernels.files
        out = files.allocate_changed(len(self._files))
        find_changed = files.find_changed_with_gil if len(self._files) <= _FEW_FILES else files.find_changed
        indices = np.require(indices, np.int64, ["C", "W"])
        count = find_changed(self._paths.addresses, self._sizes, self._times, self._starts, indices, out)
        return [*out[:count].tolist()]
