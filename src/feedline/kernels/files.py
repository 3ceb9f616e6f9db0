"""Reading many files, or checking them for changes, in one call to the C library of a POSIX system."""

import os

import numpy as np
from numba import types

from feedline.core.spec import Array
from feedline.kernels.checked import array_at
from feedline.kernels.hashing import xxh64
from feedline.kernels.jit import helper, kernel, with_gil
from feedline.kernels.simd import address_of

# Linked by name, unlike ctypes functions, so that the kernel can be cached.
_strlen = types.ExternalFunction("strlen", types.intp(types.intp))
_strcmp = types.ExternalFunction("strcmp", types.intc(types.intp, types.intp))
_open = types.ExternalFunction("open", types.intc(types.intp, types.intc))
_lseek = types.ExternalFunction("lseek", types.int64(types.intc, types.int64, types.intc))
_pread = types.ExternalFunction("pread", types.intp(types.intc, types.intp, types.intp, types.int64))
_close = types.ExternalFunction("close", types.intc(types.intc))
_statx = types.ExternalFunction(
    "statx", types.intc(types.intc, types.intp, types.intc, types.uintc, types.intp)
)

MIN_MAPPED_BYTES = 2**20
_FLAGS = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)
_SEEK_END = os.SEEK_END
_AT_FDCWD, _STATX_MTIME, _STATX_SIZE = -100, 0x40, 0x200
_SIZE, _SECONDS, _NANOSECONDS, _WORDS = 5, 14, 15, 32  # of `struct statx`, in 64-bit words


@kernel
def read(paths: Array, memory: Array, addresses: Array, lengths: Array, hashes: Array) -> int:
    """Read files into `memory` until one fails, does not fit or may be a large TIFF. Return how many were read.

    `paths` holds a C string for each row, end to end. What may be a JPEG is hashed for the seek index, while it is
    in the CPU's cache. Other files get 0.
    """
    used, path, following = 0, 0, address_of(paths)
    for row in range(len(addresses)):
        previous, path, following = path, following, following + _strlen(following) + 1
        if row and not _strcmp(path, previous):
            addresses[row], lengths[row], hashes[row] = addresses[row - 1], lengths[row - 1], hashes[row - 1]
            continue
        file = _open(path, _FLAGS)
        if file < 0:
            return row
        address, length = address_of(memory) + used, _lseek(file, 0, _SEEK_END)
        is_wanted = 0 < length <= len(memory) - used
        if is_wanted and length >= MIN_MAPPED_BYTES and _pread(file, address, 2, 0) == 2:
            is_wanted = memory[used] != memory[used + 1]  # a TIFF begins with II or MM
        complete = is_wanted and _pread(file, address, length, 0) == length
        _close(file)
        if not complete:
            return row
        addresses[row], lengths[row] = address, length
        hashes[row] = xxh64(array_at(address, length), length) if memory[used] == 0xFF else 0
        used += length
    return len(addresses)


def allocate_changed(files: int) -> Array:
    """Allocate `out` for `find_changed`. Most of it is scratch, since making arrays there would be slow to compile."""
    return np.empty(2 * files + _WORDS, np.int64)


@kernel
def find_changed(paths: Array, sizes: Array, times: Array, starts: Array, indices: Array, out: Array) -> int:
    """List in `out` the files that hold these rows and whose size or time has changed, and return their count.

    `paths` holds the addresses of C strings, and `starts` each file's first row. A file of size 0 is not checked.
    """
    return _find_changed(paths, sizes, times, starts, indices, out)


@with_gil
def find_changed_with_gil(
    paths: Array, sizes: Array, times: Array, starts: Array, indices: Array, out: Array
) -> int:
    """Do as `find_changed` does, for so few files that releasing the GIL would cost more."""
    return _find_changed(paths, sizes, times, starts, indices, out)


@helper
def _find_changed(paths: Array, sizes: Array, times: Array, starts: Array, indices: Array, out: Array) -> int:
    seen, status = out[len(paths) : -_WORDS], out[-_WORDS:]
    unseen, count = len(paths), 0
    for file in range(len(paths)):
        seen[file] = False
    for index in indices:
        if not unseen:
            break
        file, stop = 0, len(paths)
        while stop - file > 1:
            middle = (file + stop) // 2
            file, stop = (middle, stop) if starts[middle] <= index else (file, middle)
        if seen[file] or not sizes[file]:
            continue
        seen[file], unseen = True, unseen - 1
        failed = _statx(_AT_FDCWD, paths[file], 0, _STATX_MTIME | _STATX_SIZE, address_of(status))
        time = status[_SECONDS] * 10**9 + (status[_NANOSECONDS] & 0xFFFFFFFF)
        if failed or status[_SIZE] != sizes[file] or time != times[file]:
            out[count] = file
            count += 1
    return count
