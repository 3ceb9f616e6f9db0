"""Comparing and choosing among the lanes of unsigned vectors."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from feedline.kernels.compiling.numba_internals import cgutils
from feedline.kernels.simd.vectors import instruction


def _extreme(comparison: str) -> Callable[..., Any]:
    def extreme(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.select(builder.icmp_unsigned(comparison, *values), *values)

        return left(left, left), emit

    return instruction(extreme)


minimum, maximum = _extreme("<"), _extreme(">")


@instruction
def excess(typing: Any, left: Any, right: Any) -> Any:
    """`left - right`, or 0 where that would be negative."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind, name = values[0].type, f"llvm.usub.sat.v{left.lanes}i{left.element.bitwidth}"
        subtract = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * 2), name)
        return builder.call(subtract, values)

    return left(left, left), emit


@instruction
def where_equal(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.icmp_unsigned("==", *values[:2]), *values[2:])

    return left(left, left, left, left), emit
