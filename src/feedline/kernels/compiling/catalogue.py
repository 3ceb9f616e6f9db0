"""The kernels with the types that they are called with, so that they can be compiled before a call.

`signatures.txt` has a line for each, such as `views.pad(views.VIEW[1, C], int64[1, C], int64[1, C])`, and
`tests/signatures.py` writes it. A signature that it lacks is compiled when it is called.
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

from feedline.kernels.compiling.numba_internals import get_cache

FILE = Path(__file__).with_name("signatures.txt")


@functools.cache
def read_lines() -> list[str]:
    return FILE.read_text().splitlines()


def parse_line(line: str) -> tuple[Any, tuple[Any, ...]]:
    """Return the kernel that a line names, and the Numba types of its arguments."""
    call = ast.parse(line, mode="eval").body
    assert isinstance(call, ast.Call)
    return _import_name(call.func), tuple(map(_parse_type, call.args))


def find_uncompiled(prefixes: Iterable[str | tuple[str, ...]]) -> list[str]:
    """Return the lines with these prefixes that this system can compile and the cache lacks."""
    matching = [line for prefix in prefixes for line in read_lines() if line.startswith(prefix)]
    uncompiled = []
    for line in matching:
        kernel, signature = parse_line(line)
        cache = get_cache(kernel)
        if cache and not cache.has(signature) and _can_link(kernel):
            uncompiled.append(line)
    return uncompiled


def _parse_type(node: ast.expr) -> Any:
    match node:
        case ast.Name(name):
            return numba.from_dtype(np.dtype(name))
        case ast.Subscript(element, ast.Tuple([ast.Constant(ndim), ast.Name(layout)])):
            return types.Array(_parse_type(element), ndim, layout)
        case ast.Call(ast.Name("readonly"), [array]):
            return _parse_type(array).copy(readonly=True)
        case ast.Call(named_tuple, fields):
            return types.BaseTuple.from_types([*map(_parse_type, fields)], _import_name(named_tuple))
        case ast.Tuple(items):
            return types.BaseTuple.from_types([*map(_parse_type, items)])
    return numba.from_dtype(_import_name(node))


def _import_name(node: ast.expr) -> Any:
    module, _, name = ast.unparse(node).rpartition(".")
    return getattr(importlib.import_module(f"feedline.kernels.{module}"), name)


def _can_link(kernel: Any) -> bool:
    """Return whether this system has the C functions that a kernel's module and helpers name. LLVM aborts if not."""
    helpers = [value for value in kernel.py_func.__globals__.values() if isinstance(value, type(kernel))]
    return all(
        binding.address_of_symbol(value.symbol)
        for helper in helpers
        for value in helper.py_func.__globals__.values()
        if isinstance(value, types.ExternalFunction)
    )
