"""The decorators that make kernels: compiled at first use, and cached on disk where that is possible."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba import types

from feedline.core.interrupts import uninterrupted
from feedline.kernels.disk_cache import DiskCache, sources_of

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """A long loop, which runs without the GIL."""
    return _cached(numba.njit(function, nogil=True, error_model="numpy"), function)


def no_alloc(function: Function) -> Function:
    """A kernel that makes no array, so that it and its helpers need not count references to those they pass.

    Each count is an atomic instruction, which Numba leaves in loops that have several ways out.
    """
    return _cached(numba.njit(function, nogil=True, error_model="numpy", _nrt=False), function)


def with_gil(function: Function) -> Function:
    """A loop of microseconds, which keeps the GIL.

    Beside a busy Python thread, getting the GIL back takes 5 ms. NumPy gives it up for any array of over
    500 elements, so the bookkeeping for a batch is done in these instead.
    """
    return _cached(numba.njit(function, error_model="numpy"), function)


def helper(function: Function) -> Function:
    """A part of a kernel, never called from Python."""
    with contextlib.suppress(OSError):
        sources_of(function)  # as they are now, though a kernel that uses it may be imported much later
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
    with contextlib.suppress(RuntimeError, OSError):  # no folder is writable, or there is no source to go by
        dispatcher._cache = DiskCache(function)
    dispatcher.compile = uninterrupted()(dispatcher.compile)
    return cast(Function, dispatcher)
