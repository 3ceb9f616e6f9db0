"""The decorators that make kernels: compiled at first use, and cached on disk where that is possible."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])

_SIBLING_IMPORT = re.compile(rb"^from feedline\.kernels\.(\w+) import", re.MULTILINE)


def kernel(function: Function) -> Function:
    """A long loop, which runs without the GIL."""
    return _cached(numba.njit(function, nogil=True, error_model="numpy"), function)


def lean(function: Function) -> Function:
    """A kernel that makes no array, so that it and its helpers need not count references to those they pass.

    Each count is an atomic instruction, which Numba leaves in loops that have several ways out.
    """
    return _cached(numba.njit(function, nogil=True, error_model="numpy", _nrt=False), function)


def brief(function: Function) -> Function:
    """A loop of microseconds, which keeps the GIL.

    Beside a busy Python thread, getting the GIL back takes 5 ms. NumPy gives it up for any array of over
    500 elements, so the bookkeeping for a batch is done in these instead.
    """
    return _cached(numba.njit(function, error_model="numpy"), function)


def helper(function: Function) -> Function:
    """A part of a kernel, never called from Python."""
    dispatcher = numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
    dispatcher.targetoptions["forceinline"] = False  # else it is inherited from whichever caller comes first
    resolve = dispatcher.get_call_template
    # Numba would compile it anew for each constant that it is given.
    dispatcher.get_call_template = lambda kinds, named: resolve(tuple(map(types.unliteral, kinds)), named)
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """A helper that LLVM must inline, so that its vectors and counters stay in registers."""
    dispatcher: Any = helper(function)
    dispatcher.targetoptions["forceinline"] = True
    return cast(Function, dispatcher)


def _cached(dispatcher: Any, function: Function) -> Function:
    with contextlib.suppress(RuntimeError):  # no folder is writable, so each process compiles for itself
        dispatcher._cache = _Cache(function)
    return cast(Function, dispatcher)


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, which also notices edits to imported helpers and survives a full or damaged folder."""

    def _index_key(self, signature: object, codegen: object) -> tuple[object, ...]:
        source = _digest(Path(self._py_func.__code__.co_filename))
        return (*super()._index_key(signature, codegen), source, numba.config.BOUNDSCHECK)

    def load_overload(self, signature: object, context: object) -> object:
        try:
            return super().load_overload(signature, context)
        except Exception:  # a damaged entry can fail in any way, and compiling again mends it
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, compiled)


@functools.cache
def _digest(path: Path) -> bytes:
    """A hash of a kernel module and of all those that it imports."""
    source = path.read_bytes()
    imported = (_digest(path.with_name(f"{name.decode()}.py")) for name in _SIBLING_IMPORT.findall(source))
    return hashlib.sha256(source + b"".join(imported)).digest()
