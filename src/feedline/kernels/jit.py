"""The decorators that make kernels: compiled at first use, and cached on disk where that is possible."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar, cast

from feedline.core.threads import defer_interrupts
from feedline.kernels.calls import make_binder
from feedline.kernels.compiling import background, disk_cache
from feedline.kernels.compiling.numba_internals import (
    get_cache,
    global_compiler_lock,
    make_helper,
    make_kernel,
)
from feedline.kernels.compiling.sources import hash_sources

Function = TypeVar("Function", bound=Callable[..., Any])

Record: TypeAlias = Any
"""One element of a structured array, which Numba passes as a pointer."""


def kernel(function: Function) -> Function:
    """Compile a long loop, which runs without the GIL."""
    return _as_kernel(function, nogil=True)


def no_alloc(function: Function) -> Function:
    """Compile a kernel that makes no array, so that it and its helpers need not count references.

    Each count is an atomic instruction, which Numba leaves in loops that have several exits.
    """
    return _as_kernel(function, nogil=True, allocates=False)


def with_gil(function: Function) -> Function:
    """Compile a loop of microseconds, which keeps the GIL.

    Beside a busy Python thread, getting the GIL back takes 5 ms. NumPy releases it for any array of over
    500 elements, so the bookkeeping for a batch is done in these kernels instead.
    """
    return _as_kernel(function, nogil=False)


def by_rows(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function(start, stop, *arguments)`, which makes no array, for `batch.calls.Calls` to call."""
    return _as_binder(function, allocates=False)


def by_rows_with_alloc(function: Callable[..., None]) -> Callable[..., None]:
    """Do as `by_rows` does, for a function that makes arrays."""
    return _as_binder(function, allocates=True)


def helper(function: Function) -> Function:
    """Compile a function that kernels call, and Python never does."""
    return _as_helper(function, is_inlined=False)


def inlined(function: Function) -> Function:
    """Compile a helper that LLVM must inline, so that its vectors and counters stay in registers."""
    return _as_helper(function, is_inlined=True)


def _as_binder(function: Callable[..., None], *, allocates: bool) -> Callable[..., None]:
    bind = make_binder(make_helper(function, is_inlined=False, allocates=allocates))
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(bind, name, getattr(function, name))
    # With no counts of references, arrays arrive as bare addresses, which outlive the binder's call.
    return _as_kernel(bind, nogil=False, allocates=False, source=function)


def _as_kernel(
    function: Function, *, nogil: bool, allocates: bool = True, source: Callable[..., Any] | None = None
) -> Function:
    cache = None
    with contextlib.suppress(OSError):  # without its source file, it cannot be cached
        cache = disk_cache.DiskCache(source or function)
    return cast(Function, make_kernel(function, cache, _compile_once, nogil=nogil, allocates=allocates))


def _as_helper(function: Function, *, is_inlined: bool) -> Function:
    with contextlib.suppress(OSError):
        hash_sources(function)  # read them now, since a kernel that uses it may be imported much later
    return cast(Function, make_helper(function, is_inlined=is_inlined))


def _compile_once(dispatcher: Any, load_or_compile: Callable[..., Any], signature: tuple[Any, ...]) -> Any:
    """Load a kernel from the cache, or else compile it under a lock, so that other processes can load it."""
    cache = get_cache(dispatcher)
    with defer_interrupts(), global_compiler_lock:
        if signature in dispatcher.signatures or (cache and cache.has(signature)):
            return load_or_compile(signature)
        disk_cache.print_notice()
        background.start_scheduled()
        with disk_cache.lock_entry(cache and cache.get_path(signature)), _pause_gc():
            return load_or_compile(signature)


@contextlib.contextmanager
def _pause_gc() -> Iterator[None]:
    """Turn off the garbage collector, which would spend a tenth of the time on Numba's millions of objects."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
