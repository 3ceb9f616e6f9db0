"""Vectors and raw memory for kernels, as portable LLVM: each processor gets its own instructions.

LLVM vectorises long loops by itself, but not rows of 30 pixels, reversals or transposes. It can see that
`pointer[index]` walks through memory, but not that `load(address + index)` does.

Each intrinsic here takes the types of its arguments, and returns its signature and a function that emits its code.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from feedline.kernels.compiling.numba_internals import cgutils

LANES = 16
CACHE_LINE = 64  # bytes


class Vector(types.Type):  # type: ignore[misc]
    """The Numba type of a SIMD vector. It has the operators + - * / & | << >>, with another vector or a number."""

    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


register_model(Vector)(_VectorModel)


def instruction(typing: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's `intrinsic`, with type annotations."""
    function: Callable[..., Any] = intrinsic(typing)
    return function


def make_loader(dtype: type[np.generic], lanes: int | None = None) -> Callable[..., Any]:
    """Return `load(address)`, which reads a vector of `lanes` elements, or one number, at any alignment."""
    element = numba.from_dtype(np.dtype(dtype))
    result = Vector(element, lanes) if lanes else element

    def load(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pointer = builder.inttoptr(values[0], context.get_value_type(result).as_pointer())
            return builder.load(pointer, align=1)

        return result(types.int64), emit

    return instruction(load)


def make_shuffler(order: Iterable[int]) -> Callable[..., Any]:
    """Return `shuffle(first, second)`, which picks the lanes in `order`, counting through both vectors."""
    indices = list(order)

    def shuffle(typing: Any, first: Any, second: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit_shuffle(builder, values[0], values[1], indices)

        return Vector(first.element, len(indices))(first, second), emit

    return instruction(shuffle)


def make_median_loader(side: int, lanes: int) -> Callable[..., Any]:
    """Return `median(address, row_step)`: for each of `lanes` bytes, the median of the square to its lower right.

    It emits Batcher's sorting network, from which LLVM drops whatever the middle value does not depend on.
    """
    result = Vector(types.uint8, lanes)

    def median(typing: Any, address: Any, row_step: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pointer, number, items = context.get_value_type(result).as_pointer(), values[0].type, []
            for y, x in itertools.product(range(side), repeat=2):
                at = builder.add(builder.add(values[0], builder.mul(values[1], number(y))), number(x))
                items.append(builder.load(builder.inttoptr(at, pointer), align=1))
            for low, high in _list_exchanges(len(items)):
                pair = items[low], items[high]
                is_sorted = builder.icmp_unsigned("<", *pair)
                items[low], items[high] = (
                    builder.select(is_sorted, *pair),
                    builder.select(is_sorted, *pair[::-1]),
                )
            return items[len(items) // 2]

        return result(types.int64, types.int64), emit

    return instruction(median)


def _list_exchanges(count: int) -> Iterator[tuple[int, int]]:
    """Yield the pairs that an odd-even merge sort of `count` items compares."""
    for power in range((count - 1).bit_length()):
        run = 1 << power
        for gap in (run >> shift for shift in range(power + 1)):
            for low in range(gap % run, count - gap):
                if (low - gap % run) % (2 * gap) < gap and low // (2 * run) == (low + gap) // (2 * run):
                    yield low, low + gap


def _make_converter(dtype: type[np.generic]) -> Callable[..., Any]:
    """Return `convert(vector)`, which casts each lane as C would."""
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

    return instruction(convert)


def _make_reinterpreter(dtype: type[np.generic]) -> Callable[..., Any]:
    """Return `reinterpret(vector)`, which gives the same bytes as lanes of another type."""
    target = numba.from_dtype(np.dtype(dtype))

    def reinterpret(typing: Any, vector: Any) -> Any:
        result = Vector(target, vector.lanes * vector.element.bitwidth // target.bitwidth)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.bitcast(values[0], context.get_value_type(result))

        return result(vector), emit

    return instruction(reinterpret)


@instruction
def store(typing: Any, address: Any, value: Any) -> Any:
    """Store a vector or a number, at any alignment."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[1], builder.inttoptr(values[0], values[1].type.as_pointer()), align=1)

    return types.none(types.int64, value), emit


@instruction
def store_streaming(typing: Any, address: Any, line: Any) -> Any:
    """Store a whole, aligned cache line without first reading it into the caches. A `fence` must follow."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        stored = builder.store(values[1], builder.inttoptr(values[0], values[1].type.as_pointer()), align=64)
        stored.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.none(types.int64, line), emit


@instruction
def fence(typing: Any) -> Any:
    """Make all earlier streaming stores visible to other threads."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.fence("seq_cst")

    return types.none(), emit


@instruction
def prefetch(typing: Any, address: Any) -> Any:
    """Ask for a cache line early. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for_reading, into_level_two, of_data = word(0), word(2), word(1)
        builder.call(
            hint, [builder.inttoptr(values[0], cgutils.voidptr_t), for_reading, into_level_two, of_data]
        )

    return types.none(types.int64), emit


@instruction
def memset(typing: Any, address: Any, value: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(values[0], cgutils.voidptr_t), values[2], values[1])

    return types.none(types.int64, types.uint8, types.int64), emit


@instruction
def memcpy(typing: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy `count` bytes between two addresses. The ranges must not overlap."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in values[:2])
        cgutils.raw_memcpy(builder, *pointers, values[2], 1)

    return types.none(types.int64, types.int64, types.int64), emit


@instruction
def address_of(typing: Any, array: Any) -> Any:
    """Return an array's address. Numba frees an array after its last use, so pass only those that a caller holds."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, ir.IntType(64))

    return types.int64(array), emit


@instruction
def pointer_like(typing: Any, array: Any, address: Any) -> Any:
    """Turn an address into a pointer to values of an array's dtype, which can be indexed like an array."""
    result = types.CPointer(array.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[1], context.get_value_type(result))

    return result(array, types.int64), emit


@instruction
def unlikely(typing: Any, condition: Any) -> Any:
    """Return the condition, with a hint that keeps the code it guards out of the way of a hot loop."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(cgutils.bool_t, [cgutils.bool_t] * 2)
        expect = cgutils.get_or_insert_function(builder.module, kind, "llvm.expect.i1")
        return builder.call(expect, [values[0], cgutils.false_bit])

    return types.boolean(types.boolean), emit


@instruction
def count_ones(typing: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ctpop(values[0])

    return types.int64(types.int64), emit


@instruction
def find_lowest_one(typing: Any, word: Any) -> Any:
    """Return the number of the lowest bit that is set, or 64."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], cgutils.false_bit)

    return types.int64(types.int64), emit


@instruction
def splat(typing: Any, number: Any) -> Any:
    """Return a vector of `LANES` copies of a number."""
    result = Vector(number, LANES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _broadcast(context, builder, values[0], number, result)

    return result(number), emit


@instruction
def clamp(typing: Any, vector: Any, low: Any, high: Any) -> Any:
    """Clamp each signed integer lane. A bound may be a number or a vector."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = values[0]
        for comparison, value, kind in zip("<>", values[1:], signature.args[1:], strict=True):
            bound = _broadcast(context, builder, value, kind, vector)
            result = builder.select(builder.icmp_signed(comparison, result, bound), bound, result)
        return result

    return vector(vector, low, high), emit


@instruction
def match_lanes(typing: Any, vector: Any, number: Any) -> Any:
    """Return a word with a bit for each lane that holds `number`. There are at most 64 lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        equal = builder.icmp_signed("==", values[0], _broadcast(context, builder, values[1], number, vector))
        return builder.zext(builder.bitcast(equal, ir.IntType(vector.lanes)), ir.IntType(64))

    return types.int64(vector, number), emit


@instruction
def has_nonzero_lane(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        nonzero = builder.icmp_signed("!=", values[0], values[0].type(None))
        return cgutils.is_true(builder, builder.bitcast(nonzero, ir.IntType(vector.lanes)))

    return types.boolean(vector), emit


@instruction
def dot_pairs(typing: Any, left: Any, right: Any) -> Any:
    """Multiply int16 lanes, and add each two neighbours into one int32. On x86 that is one instruction."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        products = builder.mul(*(builder.sext(v, ir.VectorType(ir.IntType(32), left.lanes)) for v in values))
        halves = (range(start, left.lanes, 2) for start in (0, 1))
        return builder.add(*(emit_shuffle(builder, products, products, half) for half in halves))

    return Vector(types.int32, left.lanes // 2)(left, left), emit


@instruction
def saturating_sub(typing: Any, left: Any, right: Any) -> Any:
    """Return `left - right` for unsigned vectors, with 0 where that would be negative."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind, name = values[0].type, f"llvm.usub.sat.v{left.lanes}i{left.element.bitwidth}"
        subtract = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * 2), name)
        return builder.call(subtract, values)

    return left(left, left), emit


@instruction
def where_equal(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, pick `then` if `left == right`, and `otherwise` if not."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.icmp_unsigned("==", *values[:2]), *values[2:])

    return left(left, left, left, left), emit


def emit_shuffle(builder: Any, first: Any, second: Any, order: Iterable[int]) -> Any:
    """Emit a vector of the lanes in `order`, counting through both of those given."""
    indices = list(order)
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(indices))(indices))


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    """Emit a number in every lane of `vector`, cast to its element type. A vector is returned as it is."""
    if isinstance(kind, Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), None)
    first = builder.insert_element(
        empty, context.cast(builder, value, kind, vector.element), ir.IntType(32)(0)
    )
    return emit_shuffle(builder, first, empty, [0] * vector.lanes)


def _define_operator(symbol: Callable[..., Any], signed: str, unsigned: str = "", floats: str = "") -> None:
    """Define an operator between a vector and its like or a number, given LLVM's names for the instruction."""

    def infer_result(left: Any, right: Any) -> Any:
        return (
            left if isinstance(left, Vector) and (left == right or isinstance(right, types.Number)) else None
        )

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, operand = signature.args
        if isinstance(vector.element, types.Float):
            name = floats
        else:
            name = signed if vector.element.signed else unsigned or signed
        return getattr(builder, name)(values[0], _broadcast(context, builder, values[1], operand, vector))

    type_callable(symbol)(lambda context: infer_result)
    lower_builtin(symbol, Vector, Vector)(emit)
    lower_builtin(symbol, Vector, types.Number)(emit)


def _make_min_or_max(comparison: str) -> Callable[..., Any]:
    """Return an intrinsic that compares two unsigned vectors, and picks the winner in each lane."""

    def extreme(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.select(builder.icmp_unsigned(comparison, *values), *values)

        return left(left, left), emit

    return instruction(extreme)


def _make_pointer_cast(dtype: type[np.generic]) -> Callable[..., Any]:
    """Return an intrinsic that turns an address into a pointer, which can be indexed like an array."""
    result = types.CPointer(numba.from_dtype(np.dtype(dtype)))

    def point(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(result))

        return result(types.int64), emit

    return instruction(point)


_define_operator(operator.add, "add", floats="fadd")
_define_operator(operator.sub, "sub", floats="fsub")
_define_operator(operator.mul, "mul", floats="fmul")
_define_operator(operator.truediv, "sdiv", floats="fdiv")
_define_operator(operator.and_, "and_")
_define_operator(operator.or_, "or_")
_define_operator(operator.lshift, "shl")
_define_operator(operator.rshift, "ashr", "lshr")
minimum, maximum = _make_min_or_max("<"), _make_min_or_max(">")

load_byte, load_bytes = make_loader(np.uint8), make_loader(np.uint8, LANES)
load_int16, load_int32 = make_loader(np.int16), make_loader(np.int32)
load_float_pixel = make_loader(np.float32, 4)
to_uint8, to_int16 = _make_converter(np.uint8), _make_converter(np.int16)
to_int32, to_float32 = _make_converter(np.int32), _make_converter(np.float32)
as_uint8, as_int16 = _make_reinterpreter(np.uint8), _make_reinterpreter(np.int16)
as_int32, as_uint32 = _make_reinterpreter(np.int32), _make_reinterpreter(np.uint32)
bytes_at, ints_at = _make_pointer_cast(np.uint8), _make_pointer_cast(np.int32)
floats_at, doubles_at = _make_pointer_cast(np.float32), _make_pointer_cast(np.float64)
