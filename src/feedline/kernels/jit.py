"""The decorators that make kernels: compiled at first use, and cached on disk where that is possible."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from feedline.core.interrupts import uninterrupted
from feedline.kernels.compiling import background, lean, turns
from feedline.kernels.compiling.disk_cache import DiskCache, sources_of

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """A long loop, which runs without the GIL."""
    return _cached(function, nogil=True)


def no_alloc(function: Function) -> Function:
    """A kernel that makes no array, so that it and its helpers need not count references to those they pass.

    Each count is an atomic instruction, which Numba leaves in loops that have several ways out.
    """
    return _cached(function, nogil=True, _nrt=False)


def with_gil(function: Function) -> Function:
    """A loop of microseconds, which keeps the GIL.

    Beside a busy Python thread, getting the GIL back takes 5 ms. NumPy gives it up for any array of over
    500 elements, so the bookkeeping for a batch is done in these instead.
    """
    return _cached(function)


def helper(function: Function) -> Function:
    """A part of a kernel, never called from Python."""
    with contextlib.suppress(OSError):
        sources_of(function)  # as they are now, though a kernel that uses it may be imported much later
    dispatcher = numba.njit(function, no_cpython_wrapper=True, pipeline_class=lean.FOR_HELPERS, **_OPTIONS)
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


def _cached(function: Function, **options: bool) -> Function:
    dispatcher = numba.njit(function, pipeline_class=lean.FOR_KERNELS, **_OPTIONS, **options)
    cache, load_or_compile = None, dispatcher.compile
    with contextlib.suppress(OSError):  # there is no source to go by
        dispatcher._cache = cache = DiskCache(function)

    def provide(signature: tuple[Any, ...]) -> Any:
        with uninterrupted(), global_compiler_lock:
            if signature in dispatcher.overloads or (cache and cache.has(signature)):
                return load_or_compile(signature)
            turns.announce()
            background.start()
            with turns.turn(cache.path_of(signature) if cache else None), _collecting_later():
                return load_or_compile(signature)

    dispatcher.compile = provide
    return cast(Function, dispatcher)


@contextlib.contextmanager
def _collecting_later() -> Iterator[None]:
    """Numba makes millions of objects, and the garbage collector would spend a tenth of the time on them."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
