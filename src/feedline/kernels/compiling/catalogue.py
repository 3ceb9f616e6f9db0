"""The kernels with the types that they are called with, so that they can be compiled before a call.

`signatures.txt` has a line for each, which `tests/signatures.py` writes. One that it lacks is compiled when called.
"""

import ast
import functools
import importlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba import types

from feedline.kernels.compiling.disk_cache import DiskCache
from feedline.kernels.compiling.numba_internals import cache_of

FILE = Path(__file__).with_name("signatures.txt")


@functools.cache
def lines() -> list[str]:
    return FILE.read_text().splitlines()


def parsed(line: str) -> tuple[Any, tuple[Any, ...]]:
    """The kernel, and its arguments' types."""
    call = ast.parse(line, mode="eval").body
    assert isinstance(call, ast.Call)
    return _named(call.func), tuple(map(_type, call.args))


def missing(prefixes: Iterable[str]) -> list[str]:
    """The lines that start so, and could be compiled but are not yet."""
    found = []
    for line in (line for prefix in prefixes for line in lines() if line.startswith(prefix)):
        kernel, signature = parsed(line)
        if isinstance(cache := cache_of(kernel), DiskCache) and not cache.has(signature) and _links(kernel):
            found.append(line)
    return found


def _type(node: ast.expr) -> Any:
    match node:
        case ast.Name(name):
            return numba.from_dtype(np.dtype(name))
        case ast.Subscript(element, ast.Tuple([ast.Constant(axes), ast.Name(layout)])):
            return types.Array(_type(element), axes, layout)
        case ast.Call(ast.Name("readonly"), [array]):
            return _type(array).copy(readonly=True)
        case ast.Call(named_tuple, fields):
            return types.BaseTuple.from_types([*map(_type, fields)], _named(named_tuple))
        case ast.Tuple(items):
            return types.BaseTuple.from_types([*map(_type, items)])
    return numba.from_dtype(_named(node))


def _named(node: ast.expr) -> Any:
    module, _, name = ast.unparse(node).rpartition(".")
    return getattr(importlib.import_module(f"feedline.kernels.{module}"), name)


def _links(kernel: Any) -> bool:
    """Whether this system has the C functions of its module and its helpers'. LLVM aborts at one that it lacks."""
    helpers = [each for each in kernel.py_func.__globals__.values() if isinstance(each, type(kernel))]
    return all(
        binding.address_of_symbol(each.symbol)
        for helper in helpers
        for each in helper.py_func.__globals__.values()
        if isinstance(each, types.ExternalFunction)
    )
