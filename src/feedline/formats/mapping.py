"""Maps that hold no file descriptor. `mmap.mmap` keeps one each, and there may be thousands of shards."""

import ctypes
import functools
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from feedline.core.spec import Array
from feedline.formats.memory import mapped

_MAP_FAILED = ctypes.c_void_p(-1).value


def mapped_array(path: Path) -> Array:
    """A file's content as read-only uint8. It stays mapped while any view of it lives."""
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
