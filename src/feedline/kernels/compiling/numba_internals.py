"""Every private name of Numba's that feedline uses. `pyproject.toml` allows only the releases that were tried.

It includes Numba's compiler less the work that our kernels do not need, which takes little over half the time.
"""

from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.core import cgutils as cgutils
from numba.core import codegen, compiler
from numba.core.caching import NullCache as NullCache
from numba.core.compiler_lock import global_compiler_lock as global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.serialize import dumps
from numba.np.arrayobj import populate_array as populate_array

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
# Kernels have no `with`, closures, array expressions or loops over literals.
_UNUSED_PASSES = {
    "WithLifting",
    "InlineClosureLikes",
    "MakeFunctionToJitFunction",
    "InlineInlinables",
    "FindLiterallyCalls",
    "LiteralUnroll",
    "InlineOverloads",
    "NopythonRewrites",
}


class _KernelCompiler(compiler.Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [each for each in pipeline.passes if each[0].__name__ not in _UNUSED_PASSES]
        return [pipeline]


class _HelperCompiler(_KernelCompiler):
    """Numba would optimise a helper and make its machine code, and do both again in every caller up the chain."""

    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.library = _ForLinking(state.targetctx.codegen(), state.func_id.func_qualname)
        # Numba looks a helper up by its entry point, which must be a built-in of its own but is never called.
        state.targetctx = state.targetctx.subtarget(get_executable=lambda library, *_: library.__sizeof__)
        return super().define_pipelines()


class _ForLinking(codegen.JITCodeLibrary):  # type: ignore[misc]
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def make_kernel(function: Callable[..., Any], cache: Any, *, nogil: bool, allocates: bool) -> Any:
    """A dispatcher that keeps its machine code in `cache`, if there is one."""
    options = {"nogil": nogil} | ({} if allocates else {"_nrt": False})
    dispatcher = numba.njit(function, pipeline_class=_KernelCompiler, **_OPTIONS, **options)
    if cache:
        dispatcher._cache = cache
    return dispatcher


def make_helper(function: Callable[..., Any], *, is_inlined: bool) -> Any:
    """A dispatcher that only kernels can call."""
    dispatcher = numba.njit(function, no_cpython_wrapper=True, pipeline_class=_HelperCompiler, **_OPTIONS)
    dispatcher.targetoptions["forceinline"] = (
        is_inlined  # else it is inherited from whichever caller comes first
    )
    resolve = dispatcher.get_call_template
    # Numba would compile it anew for each constant that it is given.
    dispatcher.get_call_template = lambda kinds, named: resolve(tuple(map(types.unliteral, kinds)), named)
    return dispatcher


def cache_of(kernel: Any) -> Any:
    return kernel._cache


def describe_target() -> tuple[str, ...]:
    """LLVM's names for the system, the processor and its features, as kernels are compiled for them."""
    return tuple(cpu_target.target_context.codegen().magic_tuple())


def pickle_compiled(key: object, compiled: Any) -> bytes:
    return bytes(dumps((key, compiled._reduce())))


def rebuild_compiled(context: Any, reduced: tuple[Any, ...]) -> object:
    return compiler.CompileResult._rebuild(context, *reduced)
