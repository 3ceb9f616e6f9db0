"""The decorators that make kernels: compiled at first use, and cached on disk where that is possible."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from feedline.core.threads import uninterrupted
from feedline.kernels.compiling import background, disk_cache
from feedline.kernels.compiling.disk_cache import DiskCache, sources_of
from feedline.kernels.compiling.numba_internals import global_compiler_lock, make_helper, make_kernel

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """A long loop, which runs without the GIL."""
    return _cached(function, nogil=True)


def no_alloc(function: Function) -> Function:
    """A kernel that makes no array, so that it and its helpers need not count references to those they pass.

    Each count is an atomic instruction, which Numba leaves in loops that have several ways out.
    """
    return _cached(function, nogil=True, allocates=False)


def with_gil(function: Function) -> Function:
    """A loop of microseconds, which keeps the GIL.

    Beside a busy Python thread, getting the GIL back takes 5 ms. NumPy gives it up for any array of over
    500 elements, so the bookkeeping for a batch is done in these instead.
    """
    return _cached(function)


def helper(function: Function) -> Function:
    """A part of a kernel, never called from Python."""
    return _as_helper(function, is_inlined=False)


def inlined(function: Function) -> Function:
    """A helper that LLVM must inline, so that its vectors and counters stay in registers."""
    return _as_helper(function, is_inlined=True)


def _as_helper(function: Function, *, is_inlined: bool) -> Function:
    with contextlib.suppress(OSError):
        sources_of(function)  # as they are now, though a kernel that uses it may be imported much later
    return cast(Function, make_helper(function, is_inlined=is_inlined))


def _cached(function: Function, *, nogil: bool = False, allocates: bool = True) -> Function:
    cache = None
    with contextlib.suppress(OSError):  # there is no source to go by
        cache = DiskCache(function)
    dispatcher = make_kernel(function, cache, nogil=nogil, allocates=allocates)
    load_or_compile = dispatcher.compile

    def provide(signature: tuple[Any, ...]) -> Any:
        with uninterrupted(), global_compiler_lock:
            if signature in dispatcher.overloads or (cache and cache.has(signature)):
                return load_or_compile(signature)
            disk_cache.announce()
            background.start()
            with disk_cache.turn(cache.path_of(signature) if cache else None), _collecting_later():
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
