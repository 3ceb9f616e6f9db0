"""Changing the dtype."""

from dataclasses import replace

import numpy as np

from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, is_text
from feedline.transforms.arguments import DType
from feedline.transforms.image import Pointwise
from feedline.transforms.names import built_in


@built_in
class TypeCast(Pointwise):
    """Cast as C does: floats lose their fraction, integers wrap, and all but zero is true."""

    data_type: DType

    def spec(self, spec: Spec) -> Spec:
        target = replace(spec, dtype=np.dtype(self.data_type))
        if spec.dtype != target.dtype and (is_text(spec) or is_text(target) or spec.dtype.kind not in "biuf"):
            raise DataError(f"{spec} cannot be cast to {self.data_type}: numbers, text and bytes do not mix")
        return target

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return batch if is_text(spec) else c_cast(batch, np.dtype(self.data_type))


def c_cast(values: Array, dtype: np.dtype[np.generic]) -> Array:
    with np.errstate(all="ignore"):
        if values.dtype.kind == "f" and dtype.kind in "iu" and dtype.name not in ("int32", "int64", "uint64"):
            values = values.astype(np.int64)  # else what a negative float becomes varies with its place
        return values.astype(dtype)
