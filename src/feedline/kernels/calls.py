"""Calls as data: the address of a function's code and then its arguments, in `CALL_WORDS` words.

A kernel that is made by `jit.by_rows` only writes such a call, and `rows.run_calls` makes it later.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types

from feedline.core.spec import Array
from feedline.kernels.compiling.numba_internals import cgutils, emit_call, emit_entry_point
from feedline.kernels.simd import instruction

CALL_WORDS = 160
_ENTRY_ARGUMENTS = (types.int64,) * 3  # the address of the arguments, the first row and the end of the rows


def make_binder(function: Any) -> Callable[..., None]:
    """Return the source of a kernel that writes a call of `function(start, stop, *arguments)`."""

    @instruction
    def write_call(typing: Any, arguments: Any, call: Any) -> Any:
        callee = numba.typeof(function)
        typed = typing.resolve_function_type(callee, (types.int64, types.int64, *arguments), {})

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            packed = context.get_data_type(arguments)
            assert context.get_abi_sizeof(packed) < 8 * CALL_WORDS
            with emit_entry_point(context, builder.module, _ENTRY_ARGUMENTS) as (entry, inner, given):
                loaded = context.unpack_value(inner, arguments, inner.inttoptr(given[0], packed.as_pointer()))
                context.get_function(callee, typed)(inner, [*given[1:], *cgutils.unpack_tuple(inner, loaded)])
            words = context.make_array(call)(context, builder, values[1]).data
            builder.store(builder.ptrtoint(entry, ir.IntType(64)), words)
            rest = builder.bitcast(builder.gep(words, [ir.IntType(64)(1)]), packed.as_pointer())
            context.pack_value(builder, arguments, values[0], rest)

        return types.none(arguments, call), emit

    def bind(arguments: tuple[Any, ...], call: Array) -> None:
        write_call(arguments, call)

    return bind


@instruction
def make_call(typing: Any, entry: Any, arguments: Any, start: Any, stop: Any) -> Any:
    """Make a call for some rows, given its first word and the address of the others."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_call(context, builder, values[0], _ENTRY_ARGUMENTS, values[1:])

    return types.none(types.int64, *_ENTRY_ARGUMENTS), emit
