"""Numba's compiler, less the work that our kernels do not need. It takes little over half the time.

This reaches into Numba, so a release that it was not tried with gets the stock compiler.
"""

from typing import Any

import numba
from numba.core import codegen, compiler

_IS_TRIED = (0, 61) <= numba.version_info.short <= (0, 68)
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


FOR_KERNELS = _KernelCompiler if _IS_TRIED else compiler.Compiler
FOR_HELPERS = _HelperCompiler if _IS_TRIED else compiler.Compiler
