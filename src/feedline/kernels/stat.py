"""Asking Linux about many files in one call. Unlike `stat`, `statx` has one layout on every processor."""

import numpy as np
from numba import types

from feedline.core.spec import Array
from feedline.kernels.jit import brief, helper, kernel
from feedline.kernels.simd import address_of

_statx = types.ExternalFunction(
    "statx", types.intc(types.intc, types.intp, types.intc, types.uintc, types.intp)
)

_AT_FDCWD, _STATX_MTIME, _STATX_SIZE = -100, 0x40, 0x200
_SIZE, _SECONDS, _NANOSECONDS, _WORDS = 5, 14, 15, 32  # of `struct statx`, in 64-bit words


@helper
def _differing(paths: Array, sizes: Array, times: Array, starts: Array, indices: Array, out: Array) -> int:
    """List in `out` the files that hold these rows and lack their size or time, and return their count.

    `paths` holds the addresses of C strings, and `starts` each file's first row. One of size 0 is passed over.
    """
    seen, status, count = np.zeros(len(paths), np.bool_), np.empty(_WORDS, np.int64), 0
    unseen = len(paths)
    for index in indices:
        if not unseen:
            break
        file, above = 0, len(paths)
        while above - file > 1:
            middle = (file + above) // 2
            file, above = (middle, above) if starts[middle] <= index else (file, middle)
        if seen[file] or not sizes[file]:
            continue
        seen[file], unseen = True, unseen - 1
        failed = _statx(_AT_FDCWD, paths[file], 0, _STATX_MTIME | _STATX_SIZE, address_of(status))
        time = status[_SECONDS] * 10**9 + (status[_NANOSECONDS] & 0xFFFFFFFF)
        if failed or status[_SIZE] != sizes[file] or time != times[file]:
            out[count] = file
            count += 1
    return count


@brief
def of_few(paths: Array, sizes: Array, times: Array, starts: Array, indices: Array, out: Array) -> int:
    return _differing(paths, sizes, times, starts, indices, out)


@kernel
def of_many(paths: Array, sizes: Array, times: Array, starts: Array, indices: Array, out: Array) -> int:
    return _differing(paths, sizes, times, starts, indices, out)
