"""The conversions of torchvision's version 2. A Dataset gives arrays for them, and a direct call tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field, WithJsonSchema

from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec, image_axes
from feedline.steps.arguments import DType, by_kind, meaning
from feedline.transforms.conversion import ConvertImageDtype, PILToTensor, ToPIL, TypeCast
from feedline.transforms.image import Pointwise, Rearranging

DTypeByKind: TypeAlias = Annotated[
    dict[Literal["image", "mask", "aligned", "boxes", "keypoints", "others"], DType | None],
    BeforeValidator(by_kind),
    WithJsonSchema({"type": "object", "required": ["$dict"]}),
]


class Identity(Rearranging):
    """Changes nothing."""

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return batch


class ToPureTensor(Identity):
    """In a direct call, plain tensors in place of torchvision's `tv_tensors`. In a Dataset it changes nothing."""


class ToImage(PILToTensor):
    """Channels first, with the values as they are. It fuses wherever it stands."""


class ToDtype(Pointwise):
    """Another dtype. With `scale` the range is scaled to suit, as by `ConvertImageDtype`.

    A dict has a dtype, or None to keep it, by "image", "mask" and "others" or by torchvision's classes. Only
    the image is scaled.
    """

    dtype: Annotated[
        DTypeByKind | DType,
        Field(union_mode="left_to_right"),
        meaning('a dtype, such as torch.float32, or a dict of those by "image", "mask" and "others"'),
    ]
    scale: bool = False

    def _dtype_for(self, kind: str) -> str | None:
        dtypes: Mapping[Any, Any] = self.dtype if isinstance(self.dtype, dict) else {"image": self.dtype}
        return dtypes.get(kind, dtypes.get("others"))  # type: ignore[no-any-return]

    def _casts(self, spec: Spec) -> list[Pointwise]:
        if (dtype := self._dtype_for("image")) in (None, spec.dtype.name):
            return []
        if self.scale and dtype == "bfloat16":
            return [ConvertImageDtype("float32"), TypeCast(dtype)]
        return [ConvertImageDtype(dtype) if self.scale else TypeCast(dtype)]

    def spec(self, spec: Spec) -> Spec:
        made: Any = spec
        for cast in self._casts(spec):
            made = cast.spec(made)
        return replace(spec, dtype=made.dtype)

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        for cast in self._casts(spec):
            batch = cast.apply(batch, None, replace(spec, dtype=batch.dtype))
        return batch


class ToPILImage(ToPIL):
    """As `ToPIL`, but it also takes floats from 0 to 1. A `mode` must suit the number of channels."""

    mode: Literal["L", "LA", "RGB", "RGBA"] | None = None

    def spec(self, spec: Spec) -> Spec:
        made = super().spec(replace(spec, dtype=np.dtype(np.uint8)) if spec.dtype.kind == "f" else spec)
        if self.mode and image_axes(made)[2] not in (None, len(self.mode)):
            raise DataError(f"mode {self.mode} has {len(self.mode)} channel(s), but the image is {spec}")
        return made

    def apply(self, batch: Array, drawn: None, spec: Spec) -> list[Any]:
        if spec.dtype.kind == "f":
            levels = np.trunc(batch * 255)
            inside = ((levels >= 0) & (levels <= 255)).reshape(len(batch), -1).all(axis=1)
            if not inside.all():
                problem = (
                    "it has values outside 0 to 1, which uint8 would wrap. Undo any Normalize, or clip it"
                )
                raise RowError(int(inside.argmin()), problem)
            batch = levels.astype(np.uint8)
        return super().apply(batch, None, spec)
