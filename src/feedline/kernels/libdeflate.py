"""Calling libdeflate's C functions from kernels, through the `deflate` package's extension module."""

import ctypes
import importlib
from typing import Any

from llvmlite import binding
from numba import types

from feedline.core.spec import Array
from feedline.kernels.jit import helper
from feedline.kernels.simd import address_of

SUCCESS, SHORT_OUTPUT, INSUFFICIENT_SPACE = 0, 2, 3

# Linked by name, unlike ctypes functions, so that kernels can be cached.
_WORD = types.intp
new_decompressor = types.ExternalFunction("libdeflate_alloc_decompressor", _WORD())
free_decompressor = types.ExternalFunction("libdeflate_free_decompressor", types.none(_WORD))
_decompress = types.ExternalFunction("libdeflate_zlib_decompress", types.intc(*[_WORD] * 6))
_crc32 = types.ExternalFunction("libdeflate_crc32", types.uint32(types.uint32, _WORD, _WORD))


def link(*functions: Any) -> bool:
    """Tell LLVM where these functions are, and return whether the library exports them all."""
    try:
        library = ctypes.CDLL(importlib.import_module("deflate._deflate").__file__)
        for function in functions:
            binding.add_symbol(function.symbol, ctypes.cast(library[function.symbol], ctypes.c_void_p).value)
    except (ImportError, OSError, AttributeError):
        return False
    return True


IS_LINKED = link(new_decompressor, free_decompressor, _decompress, _crc32)
"""False with the wheels for Windows, which export no function. No PNG or zip kernel may be called then."""


@helper
def crc32(content: Array) -> int:
    return int(_crc32(0, address_of(content), len(content)))


@helper
def inflate(decompressor: int, stream: Array, out: Array) -> int:
    """Inflate a zlib stream, and return SUCCESS if it fills `out` exactly and its checksum is right."""
    return int(_decompress(decompressor, address_of(stream), len(stream), address_of(out), len(out), 0))
