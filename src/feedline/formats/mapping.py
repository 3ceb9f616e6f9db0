"""Large runs of bytes, held as memory maps so that dropping one gives its pages back at once."""

import ctypes
import functools
import mmap
import os
import weakref
from pathlib import Path
from typing import TypeAlias

import numpy as np

from feedline.core.spec import Array

Bytes: TypeAlias = mmap.mmap | bytes
_MAP_FAILED = ctypes.c_void_p(-1).value


def mapped(path: Path) -> Bytes:
    """A file's content, read-only. It stays mapped while any view of it lives."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return b""  # which cannot be mapped
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def blank(size: int) -> mmap.mmap:
    """Memory to write to. malloc would keep blocks of a CIFAR batch's size after they are freed."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


def evict(content: Bytes) -> None:
    """Stop counting the pages of a `mapped` file against this process. They come back when read."""
    if isinstance(content, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        content.madvise(mmap.MADV_DONTNEED)


def mapped_array(path: Path) -> Array:
    """A file's content as read-only uint8. Unlike `mapped` it holds no descriptor: shards come in thousands."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if os.name != "posix" or not size:  # Windows has handles to spare
            return np.frombuffer(mapped(path), np.uint8)
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return np.asarray(_Mapping(address, size))


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, True)}
        weakref.finalize(self, _libc().munmap, address, size).atexit = False  # workers may still be reading


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return libc
