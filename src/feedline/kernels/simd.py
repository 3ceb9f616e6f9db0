"""Vectors and raw memory for kernels, as portable LLVM: each processor gets its own instructions.

LLVM vectorises long loops by itself, but not rows of 30 pixels, reversals or transposes.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


register_model(Vector)(_VectorModel)


def _instruction(typing: Callable[..., Any]) -> Callable[..., Any]:
    made: Callable[..., Any] = intrinsic(typing)
    return made


def _lanes(numbers: Iterable[int]) -> Any:
    chosen = list(numbers)
    return ir.Constant(ir.VectorType(ir.IntType(32), len(chosen)), chosen)


def loader(dtype: type[np.generic], lanes: int | None = None) -> Callable[..., Any]:
    """`load(address)`: a vector of `lanes` elements, or one number, at any alignment."""
    element = numba.from_dtype(np.dtype(dtype))
    result = Vector(element, lanes) if lanes else element

    def load(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pointer = builder.inttoptr(values[0], context.get_value_type(result).as_pointer())
            return builder.load(pointer, align=1)

        return result(types.int64), emit

    return _instruction(load)


def shuffler(order: Iterable[int]) -> Callable[..., Any]:
    """`shuffle(first, second)`: the lanes named by `order`, counting through both vectors."""
    chosen = list(order)

    def shuffle(typing: Any, first: Any, second: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.shuffle_vector(*values, _lanes(chosen))

        return Vector(first.element, len(chosen))(first, second), emit

    return _instruction(shuffle)


def converter(dtype: type[np.generic]) -> Callable[..., Any]:
    """`convert(vector)`: each lane cast as C would."""
    target = numba.from_dtype(np.dtype(dtype))

    def convert(typing: Any, vector: Any) -> Any:
        source, result = vector.element, Vector(target, vector.lanes)
        if isinstance(target, types.Float):
            cast = "sitofp" if source.signed else "uitofp"
        elif isinstance(source, types.Float):
            cast = "fptosi"
        elif target.bitwidth < source.bitwidth:
            cast = "trunc"
        else:
            cast = "sext" if source.signed else "zext"

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return getattr(builder, cast)(values[0], context.get_value_type(result))

        return result(vector), emit

    return _instruction(convert)


@_instruction
def store(typing: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[1], builder.inttoptr(values[0], values[1].type.as_pointer()), align=1)

    return types.none(types.int64, value), emit


@_instruction
def splat(typing: Any, number: Any) -> Any:
    """`LANES` copies of a number."""
    result = Vector(number, LANES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        empty = ir.Constant(context.get_value_type(result), None)
        first = builder.insert_element(empty, values[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, empty, _lanes([0] * LANES))

    return result(number), emit


@_instruction
def set_bytes(typing: Any, address: Any, value: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(values[0], cgutils.voidptr_t), values[2], values[1])

    return types.none(types.int64, types.uint8, types.int64), emit


@_instruction
def prefetch(typing: Any, address: Any) -> Any:
    """Ask for a cache line early. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, into_level_two, of_data = word(0), word(2), word(1)
        builder.call(hint, [builder.inttoptr(values[0], cgutils.voidptr_t), for_reading, into_level_two, of_data])

    return types.none(types.int64), emit


@_instruction
def address_of(typing: Any, array: Any) -> Any:
    """Where an array starts. Numba frees an array after its last use, so pass only those a caller holds."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, ir.IntType(64))

    return types.int64(array), emit


def _define(symbol: Callable[..., Any], emit_for: Callable[[Any, bool, Any, Any], Any]) -> None:
    @_instruction
    def operate(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit_for(builder, isinstance(left.element, types.Float), *values)

        return left(left, right), emit

    def choose(left: Any, right: Any) -> Any:
        if isinstance(left, Vector) and left == right:
            return lambda left, right: operate(left, right)
        return None

    # Numba compares the two signatures, annotations included.
    choose.__annotations__ = {}
    overload(symbol)(choose)


_define(operator.add, lambda builder, floats, a, b: builder.fadd(a, b) if floats else builder.add(a, b))
_define(operator.mul, lambda builder, floats, a, b: builder.fmul(a, b) if floats else builder.mul(a, b))

load_byte = loader(np.uint8)
load_bytes = loader(np.uint8, LANES)
