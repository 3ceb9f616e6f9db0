"""Memory with a guard page at one end, so that a kernel which strays past that end crashes."""

import ctypes
import math
import mmap
import os

import numpy as np


def guarded_empty(shape, dtype, *, guard_before=False, alignment=1):
    size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    end = page + size + -size % page
    memory = np.frombuffer(mmap.mmap(-1, end + page), np.uint8)
    if os.name == "posix":
        for guard in (0, end):
            address = ctypes.c_void_p(memory.ctypes.data + guard)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page if guard_before else (end - size) // alignment * alignment
    return np.ndarray(shape, dtype, memory, start)


def guarded(array, *, guard_before=False):
    copy = guarded_empty(array.shape, array.dtype, guard_before=guard_before)
    copy[...] = array
    return copy
