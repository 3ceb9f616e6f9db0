"""Changing the dtype."""

from dataclasses import replace

import numpy as np

from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, is_text
from feedline.transforms.arguments import DType, dtype_named, is_number
from feedline.transforms.image import Pointwise
from feedline.transforms.names import built_in


@built_in
class TypeCast(Pointwise):
    """Cast as C does: floats lose their fraction, integers wrap, and all but zero is true.

    float16 and bfloat16 round to the nearest, as in torch and JAX. Cast to them last.
    """

    data_type: DType

    def spec(self, spec: Spec) -> Spec:
        target = replace(spec, dtype=dtype_named(self.data_type))
        if spec.dtype != target.dtype and not (is_number(spec.dtype) and is_number(target.dtype)):
            raise DataError(f"{spec} cannot be cast to {self.data_type}: numbers, text and bytes do not mix")
        return target

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return batch if is_text(spec) else c_cast(batch, dtype_named(self.data_type))


def c_cast(values: Array, dtype: np.dtype[np.generic]) -> Array:
    if values.dtype.name == "bfloat16":
        values = values.astype(np.float32)  # which is exact, and casts on as any float does
    with np.errstate(all="ignore"):
        if values.dtype.kind == "f" and dtype.kind in "iu" and dtype.name not in ("int32", "int64", "uint64"):
            values = values.astype(np.int64)  # else what a negative float becomes varies with its place
        return values.astype(dtype)
