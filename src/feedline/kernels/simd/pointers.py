"""Typed pointers, for loops that LLVM is to vectorise by itself.

It can see that `pointer[place]` walks through memory, but not that `load(address + place)` does.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from feedline.kernels.compiling.numba_internals import cgutils
from feedline.kernels.simd.vectors import instruction


@instruction
def copy_run(typing: Any, target: Any, source: Any, count: Any) -> Any:
    """`count` bytes from one address to another, which do not overlap."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in values[:2])
        cgutils.raw_memcpy(builder, *pointers, values[2], 1)

    return types.none(types.int64, types.int64, types.int64), emit


def _pointer_to(dtype: type[np.generic]) -> Callable[..., Any]:
    result = types.CPointer(numba.from_dtype(np.dtype(dtype)))

    def point(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(result))

        return result(types.int64), emit

    return instruction(point)


bytes_at, ints_at = _pointer_to(np.uint8), _pointer_to(np.int32)
floats_at, doubles_at = _pointer_to(np.float32), _pointer_to(np.float64)
