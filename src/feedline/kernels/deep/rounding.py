"""From a weighted sum to a value of some dtype."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload


def rounded(value: float, dtype: np.dtype[Any]) -> Any:
    """For integers, the nearest that the dtype holds. It exists only inside kernels."""
    raise NotImplementedError


@overload(rounded, strict=False)  # type: ignore[untyped-decorator]
def _by_dtype(value: Any, dtype: Any) -> Callable[..., Any]:
    if isinstance(dtype.dtype, types.Float):
        return lambda value, dtype: value
    least, most = float(dtype.dtype.minval), float(dtype.dtype.maxval)
    return lambda value, dtype: min(max(np.floor(value + 0.5), least), most)
