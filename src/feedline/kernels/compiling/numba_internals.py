"""Every private name of Numba's that feedline uses, behind one check of its version.

To support a new release, raise the bound here and in `pyproject.toml`, and run the tests.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types

if not (0, 61) <= numba.version_info.short < (0, 69):
    raise ImportError(
        f"feedline does not support Numba {numba.__version__}. Run: pip install 'numba>=0.61,<0.69'"
    )

from numba.core import cgutils as cgutils
from numba.core import codegen, compiler
from numba.core.caching import NullCache
from numba.core.compiler_lock import global_compiler_lock as global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.serialize import dumps as dumps
from numba.np.arrayobj import populate_array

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


class KernelCache(NullCache):  # type: ignore[misc]
    """Adapts Numba's cache interface to a subclass that only stores and loads picklable values."""

    def load(self, signature: object) -> Iterator[Any]:
        """Yield the values that were saved for this signature, the best first."""
        raise NotImplementedError

    def save(self, signature: object, code: object) -> None:
        """Store a value, which `dumps` can pickle."""
        raise NotImplementedError

    def load_overload(self, signature: object, context: Any) -> object:
        context.refresh()
        for code in self.load(signature):
            with contextlib.suppress(Exception):  # whatever is wrong with it, compiling again mends it
                return compiler.CompileResult._rebuild(context, *code)
        return None

    def save_overload(self, signature: object, compiled: Any) -> None:
        if not compiled.library.has_dynamic_globals:
            self.save(signature, compiled._reduce())


def make_kernel(
    function: Callable[..., Any],
    cache: KernelCache | None,
    wrap_compile: Callable[..., Any],
    *,
    nogil: bool,
    allocates: bool,
) -> Any:
    """Return a dispatcher that Python can call, and that keeps its machine code in `cache`.

    For new argument types it calls `wrap_compile(dispatcher, load_or_compile, signature)`.
    """
    options = {"nogil": nogil} | ({} if allocates else {"_nrt": False})
    dispatcher = numba.njit(function, pipeline_class=_KernelCompiler, **_OPTIONS, **options)
    if cache:
        dispatcher._cache = cache
    dispatcher.compile = functools.partial(wrap_compile, dispatcher, dispatcher.compile)
    return dispatcher


def make_helper(function: Callable[..., Any], *, is_inlined: bool, allocates: bool | None = None) -> Any:
    """Return a dispatcher that only kernels can call. By default it may make arrays if its first caller may."""
    dispatcher = numba.njit(function, no_cpython_wrapper=True, pipeline_class=_HelperCompiler, **_OPTIONS)
    # Unless it is set, this option is inherited from whichever caller comes first.
    dispatcher.targetoptions["forceinline"] = is_inlined
    if allocates is not None:
        dispatcher.targetoptions["_nrt"] = allocates
    resolve = dispatcher.get_call_template
    # Numba would compile it anew for each constant that it is given.
    dispatcher.get_call_template = lambda args, kwargs: resolve(tuple(map(types.unliteral, args)), kwargs)
    return dispatcher


def get_cache(kernel: Any) -> Any:
    """Return the cache that `make_kernel` was given, or None."""
    return kernel._cache if isinstance(kernel._cache, KernelCache) else None


def describe_target() -> tuple[str, ...]:
    """Return LLVM's names for the system, the CPU and the CPU features that kernels are compiled for."""
    return tuple(cpu_target.target_context.codegen().magic_tuple())


def emit_byte_array(context: Any, builder: Any, array_type: Any, address: Any, length: Any) -> Any:
    """Emit the LLVM value of a flat array of bytes that does not own its memory."""
    array, one = context.make_array(array_type)(context, builder), length.type(1)
    data = builder.inttoptr(address, array.data.type)
    populate_array(array, data=data, shape=[length], strides=[one], itemsize=one, meminfo=None)
    return array._getvalue()


@contextlib.contextmanager
def emit_entry_point(context: Any, module: Any, arguments: Sequence[Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Emit a function that returns nothing, and may raise. Yields it, a builder for its body, and its arguments."""
    convention = context.call_conv
    kind = convention.get_function_type(types.none, arguments)
    function = ir.Function(module, kind, module.get_unique_name("entry_point"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    yield function, builder, convention.decode_arguments(builder, arguments, function)
    convention.return_native_none(builder)


def emit_call(
    context: Any, builder: Any, address: Any, arguments: Sequence[Any], values: Sequence[Any]
) -> None:
    """Emit a call of the `emit_entry_point` at an address, and pass on what it raises."""
    convention = context.call_conv
    function = builder.inttoptr(address, convention.get_function_type(types.none, arguments).as_pointer())
    status, _ = convention.call_function(builder, function, types.none, arguments, values)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)


class _KernelCompiler(compiler.Compiler):  # type: ignore[misc]
    """Numba's compiler without the unused passes. With `_HelperCompiler`, it takes little over half the time."""

    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0].__name__ not in _UNUSED_PASSES]
        return [pipeline]


class _HelperCompiler(_KernelCompiler):
    """Skips optimising a helper and making its machine code, since every caller up the chain does both again."""

    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.library = _LinkOnlyLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
        # Numba looks a helper up by its entry point, which must be a built-in of its own but is never called.
        state.targetctx = state.targetctx.subtarget(get_executable=lambda library, *_: library.__sizeof__)
        return super().define_pipelines()


class _LinkOnlyLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
