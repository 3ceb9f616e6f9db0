"""Reading many files in one call, through the C library of a POSIX system."""

import os

from numba import types

from feedline.core.spec import Array
from feedline.kernels.jit import kernel
from feedline.kernels.simd import address_of

# Linked by name, unlike ctypes functions, so that the kernel can be cached.
_strlen = types.ExternalFunction("strlen", types.intp(types.intp))
_open = types.ExternalFunction("open", types.intc(types.intp, types.intc))
_lseek = types.ExternalFunction("lseek", types.int64(types.intc, types.int64, types.intc))
_pread = types.ExternalFunction("pread", types.intp(types.intc, types.intp, types.intp, types.int64))
_close = types.ExternalFunction("close", types.intc(types.intc))

_FLAGS = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)
_SEEK_END = os.SEEK_END


@kernel
def read(paths: Array, path_lengths: Array, memory: Array, addresses: Array, lengths: Array) -> int:
    """Read files into `memory` until one fails or does not fit, and return how many were read.

    `paths` holds the addresses of C strings. Their lengths count the NUL, and one with another inside fails.
    """
    used = 0
    for row in range(len(paths)):
        if _strlen(paths[row]) + 1 != path_lengths[row]:
            return row
        file = _open(paths[row], _FLAGS)
        if file < 0:
            return row
        address, length = address_of(memory) + used, _lseek(file, 0, _SEEK_END)
        complete = 0 < length <= len(memory) - used and _pread(file, address, length, 0) == length
        _close(file)
        if not complete:
            return row
        addresses[row], lengths[row] = address, length
        used += length
    return len(paths)
