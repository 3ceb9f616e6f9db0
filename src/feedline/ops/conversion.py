"""From pixels to the dtype, range and layout that a model takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field, WithJsonSchema

from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec, image_axes, is_text
from feedline.ops.arguments import (
    ByChannel,
    DType,
    Finite,
    Positive,
    by_kind,
    dtype_named,
    is_number,
    meaning,
)
from feedline.ops.image import (
    NonGeometric,
    Pointwise,
    Rearranging,
    as_hwc,
    by_channel,
    from_hwc,
    require_image,
    to_pil,
)

Deviations = Annotated[
    Positive | Annotated[Sequence[Positive], Field(min_length=1)],
    meaning("a number above 0, or one for each channel"),
]

DTypeByKind: TypeAlias = Annotated[
    dict[Literal["image", "mask", "aligned", "boxes", "keypoints", "others"], DType | None],
    BeforeValidator(by_kind),
    WithJsonSchema({"type": "object", "required": ["$dict"]}),
]


def _planar(spec: Spec) -> Spec:
    require_image(spec)
    height, width, channels = image_axes(spec)
    return Spec(spec.dtype, (channels, height, width), "CHW")


def _as_chw(batch: Array, spec: Spec) -> Array:
    return as_hwc(batch, spec).transpose(0, 3, 1, 2)


class ToTensor(Rearranging):
    """Channels first, and uint8 as float32 from 0 to 1. Other dtypes keep their values. Gives an array."""

    def spec(self, spec: Spec) -> Spec:
        return replace(_planar(spec), dtype=np.dtype(np.float32) if spec.dtype == np.uint8 else spec.dtype)

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        batch = _as_chw(batch, spec)
        return np.divide(batch, np.float32(255), order="C") if batch.dtype == np.uint8 else batch


class PILToTensor(Rearranging):
    """Channels first, with the values as they are."""

    def spec(self, spec: Spec) -> Spec:
        return _planar(spec)

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return _as_chw(batch, spec)


class HWC2CHW(Rearranging):
    """Channels from last to first. An image with no channel axis passes through."""

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        if spec.layout == "CHW":
            raise DataError(f"the image is {spec} already. Leave this step out")
        return _planar(spec) if len(spec.shape) == 3 else spec

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return _as_chw(batch, spec) if len(spec.shape) == 3 else batch


class ConvertImageDtype(Pointwise):
    """Another dtype, with the range scaled to suit: 0 to 1 for floats, and 0 to the largest for integers."""

    dtype: DType = "float32"

    def _check(self) -> None:
        if np.dtype(self.dtype).kind not in "iuf":
            raise ValueError(f"ConvertImageDtype: dtype must be an integer or a float, not {self.dtype}")

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        target = np.dtype(self.dtype)
        if spec.dtype.kind == "b":
            raise DataError("bool has no range to scale. Use T.TypeCast")
        if spec.dtype.kind == "f" and target.kind != "f" and target.itemsize >= max(spec.dtype.itemsize, 4):
            raise DataError(f"{spec.dtype} is too coarse to fill {target}. Choose a smaller integer")
        return replace(spec, dtype=target)

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        source = batch.dtype
        target: np.dtype[Any] = np.dtype(self.dtype)
        if target.kind == "f":
            if source.kind == "f":
                return batch.astype(target)
            exact = np.promote_types(target, np.float32)
            return np.divide(batch, np.iinfo(source).max, dtype=exact).astype(target, copy=False)
        top = 1 if source.kind == "f" else np.iinfo(source).max
        if (row := _find_out_of_range(batch, top)) is not None:
            raise RowError(row, f"it has values outside 0 to {top}, which {target} would wrap")
        if source.kind == "f":
            scaled = batch.astype(np.promote_types(source, np.float32)) * (np.iinfo(target).max + 1.0 - 1e-3)
            return np.asarray(np.minimum(scaled, np.iinfo(target).max), target)
        gained = np.iinfo(target).max.bit_length() - top.bit_length()
        return batch.astype(target) << gained if gained > 0 else (batch >> -gained).astype(target)


class Rescale(Pointwise):
    """`value * rescale + shift`, as float32."""

    rescale: Finite
    shift: Finite

    def spec(self, spec: Spec) -> Spec:
        if spec.dtype.kind not in "biuf":
            raise DataError(f"it takes numbers, not {spec}")
        return replace(spec, dtype=np.dtype(np.float32))

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return np.asarray(self._formula(batch.astype(np.float32), np.asarray))

    def _formula(self, floats: Any, by_channel: Callable[[Any], Any]) -> Any:
        return floats * self.rescale + self.shift


class Normalize(Pointwise):
    """`(value - mean) / std` for each channel, in either layout. Integers become float32, unscaled.

    `inplace` is accepted for torchvision's sake. No step ever changes its input.
    """

    mean: ByChannel
    std: Deviations
    inplace: bool = False

    def _check(self) -> None:
        if len({np.size(self.mean), np.size(self.std)} - {1}) > 1:
            raise ValueError(
                f"Normalize: mean has {np.size(self.mean)} values, but std has {np.size(self.std)}"
            )

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        mean, std = by_channel("mean", self.mean, spec), by_channel("std", self.std, spec)
        if spec.dtype.kind in "iu" and abs(mean).max() <= 1 and std.max() <= 1:
            top = np.iinfo(spec.dtype).max
            remedy = "T.ToTensor()" if top == 255 else f"T.Rescale(1 / {top}, 0), or the like for its range,"
            raise DataError(
                f"the image is {spec.dtype}, up to {top}, but mean and std are for 0 to 1. "
                f"Put {remedy} before it, or give both in the image's own units"
            )
        return spec if spec.dtype.kind == "f" else replace(spec, dtype=np.dtype(np.float32))

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        dtype = self.spec(spec).dtype
        floats = as_hwc(batch, spec).astype(dtype, copy=False)
        # With the values repeated along a row, NumPy's inner loop is that row and not one pixel.
        row = floats.shape[3:] if spec.layout == "CHW" else floats.shape[2:]
        return from_hwc(self._formula(floats, lambda values: np.full(row, values, dtype)), spec)

    def _formula(self, floats: Any, by_channel: Callable[[Any], Any]) -> Any:
        return (floats - by_channel(self.mean)) / by_channel(self.std)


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


class ToPIL(NonGeometric):
    """A PIL image, for Pillow code and torchvision's transforms. Built-in steps take it back as it is."""

    _gives_user_objects = True

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        height, width, channels = image_axes(spec)
        if spec.dtype != np.uint8 or (channels or 1) > 4:
            raise DataError(
                f'it takes uint8 of up to 4 channels, not {spec}. See T.ConvertImageDtype("uint8")'
            )
        return Spec(np.uint8, (height, width, channels), "HWC")

    def apply(self, batch: Array, drawn: None, spec: Spec) -> list[Any]:
        images = np.array(as_hwc(batch, spec), order="C")  # Pillow may keep looking at the memory
        return [to_pil(image) for image in images]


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
            if (row := _find_out_of_range(levels, 255)) is not None:
                raise RowError(
                    row,
                    "it has values outside 0 to 1, which uint8 would wrap. Undo any Normalize, or clip it",
                )
            batch = levels.astype(np.uint8)
        return super().apply(batch, None, spec)


def _find_out_of_range(batch: Array, top: int) -> int | None:
    """Return the first row with a NaN or a value outside 0 to `top`, if there is one."""
    in_range = ((batch >= 0) & (batch <= top)).reshape(len(batch), -1).all(axis=1)
    return None if in_range.all() else int(in_range.argmin())
