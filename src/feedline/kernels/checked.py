"""Wide loads and stores that go through arrays, so that `NUMBA_BOUNDSCHECK=1` checks them.

Kernels that follow offsets found in a file use these instead of raw addresses. The arrays are flat and
contiguous.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from feedline.kernels.compiling.numba_internals import cgutils, emit_byte_array
from feedline.kernels.simd import Vector, instruction

_WORD = ir.IntType(64)


def make_reader(lanes: int) -> Callable[..., Any]:
    """Return `read(array, index)`, which loads `lanes` elements as a vector."""

    def read(typing: Any, array: Any, index: Any) -> Any:
        result = Vector(array.dtype, lanes)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pointee, size = context.get_value_type(result), lanes * array.dtype.bitwidth // 8
            return builder.load(emit_pointer(context, builder, signature, values, pointee, size), align=1)

        return result(array, types.int64), emit

    return instruction(read)


@instruction
def write(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Store the bytes of a vector or a number."""
    bits = value.lanes * value.element.bitwidth if isinstance(value, Vector) else value.bitwidth

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(
            values[2], emit_pointer(context, builder, signature, values, values[2].type, bits // 8), align=1
        )

    return types.none(array, types.int64, value), emit


@instruction
def read_word(typing: Any, array: Any, index: Any) -> Any:
    """Read eight bytes as a uint64. Numba runs on little-endian processors only."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(emit_pointer(context, builder, signature, values, _WORD, 8), align=1)

    return types.uint64(array, types.int64), emit


@instruction
def read_bits(typing: Any, array: Any, position: Any) -> Any:
    """Return a uint64 that starts with the next 57 or more bits from a bit position, highest bit first."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        at_byte = values[0], builder.lshr(values[1], _WORD(3))
        word = builder.load(emit_pointer(context, builder, signature, at_byte, _WORD, 8), align=1)
        return builder.shl(builder.bswap(word), builder.and_(values[1], _WORD(7)))

    return types.uint64(array, types.int64), emit


@instruction
def array_at(typing: Any, address: Any, length: Any) -> Any:
    """Return a uint8 array over memory that the caller keeps alive."""
    result = types.Array(types.uint8, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_byte_array(context, builder, result, *values)

    return result(types.int64, types.int64), emit


def emit_pointer(context: Any, builder: Any, signature: Any, values: Any, pointee: Any, size: int) -> Any:
    """Emit a pointer to `size` bytes, at the array and index that are an intrinsic's first two arguments."""
    kind = signature.args[0]
    array, index = context.make_array(kind)(context, builder, values[0]), values[1]
    if context.enable_boundscheck:
        last = builder.add(index, _WORD(size * 8 // kind.dtype.bitwidth - 1))
        for end in (index, last):
            cgutils.do_boundscheck(context, builder, end, array.nitems)
    return builder.bitcast(builder.gep(array.data, [index]), pointee.as_pointer())
