"""Typed pointers, for loops that LLVM is to vectorise by itself.

It can see that `pointer[place]` walks through memory, but not that `load(address + place)` does.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from feedline.kernels.simd import instruction


def _pointer_to(dtype: type[np.generic]) -> Callable[..., Any]:
    result = types.CPointer(numba.from_dtype(np.dtype(dtype)))

    def point(typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(result))

        return result(types.int64), emit

    return instruction(point)


bytes_at, ints_at = _pointer_to(np.uint8), _pointer_to(np.int32)
floats_at, doubles_at = _pointer_to(np.float32), _pointer_to(np.float64)
