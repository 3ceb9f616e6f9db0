"""Transforms that convert pixels to the dtype, range and layout that a model takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field, WithJsonSchema

from feedline.batch.copying import cast
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec, image_axes, is_text
from feedline.ops.arguments import (
    DType,
    Finite,
    PerChannel,
    Positive,
    is_numeric_dtype,
    must_be,
    parse_dtype,
    rekey_by_kind,
)
from feedline.ops.image import (
    LayoutTransform,
    NonGeometric,
    Pointwise,
    as_hwc,
    expand_to_channels,
    from_hwc,
    require_image,
    to_pil,
)

_Deviations: TypeAlias = Annotated[
    Positive | Annotated[Sequence[Positive], Field(min_length=1)],
    must_be("a number above 0, or one for each channel"),
]

_DTypeByKind: TypeAlias = Annotated[
    dict[Literal["image", "mask", "aligned", "boxes", "keypoints", "others"], DType | None],
    BeforeValidator(rekey_by_kind),
    WithJsonSchema({"type": "object", "required": ["$dict"]}),
]


class ToTensor(LayoutTransform):
    """Put the channels first, and scale uint8 to float32 from 0 to 1. Other dtypes keep their values.

    In a Dataset the result is a NumPy array, and the Loader's `output` makes tensors.
    """

    def spec(self, spec: Spec) -> Spec:
        return replace(
            _to_chw_spec(spec), dtype=np.dtype(np.float32) if spec.dtype == np.uint8 else spec.dtype
        )

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        batch = _as_chw(batch, spec)
        return np.divide(batch, np.float32(255), order="C") if batch.dtype == np.uint8 else batch


class PILToTensor(LayoutTransform):
    """Put the channels first, keeping the dtype and values. An image with no channel axis gets one."""

    def spec(self, spec: Spec) -> Spec:
        return _to_chw_spec(spec)

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return _as_chw(batch, spec)


class ToImage(PILToTensor):
    """Put the channels first, keeping the dtype and values, as torchvision's `ToImage` does.

    It does not keep the steps around it from fusing, wherever it stands.
    """


class HWC2CHW(LayoutTransform):
    """Move the channels from the last axis to the first, as MindSpore's `HWC2CHW` does.

    An image with no channel axis is left as it is, and one that is CHW already is an error.
    """

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        if spec.layout == "CHW":
            raise DataError(f"the image is {spec} already. Leave this step out")
        return _to_chw_spec(spec) if len(spec.shape) == 3 else spec

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return _as_chw(batch, spec) if len(spec.shape) == 3 else batch


class Identity(LayoutTransform):
    """Return the input unchanged."""

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return batch


class ToPureTensor(Identity):
    """Turn torchvision's `tv_tensors` into plain tensors in a direct call. In a Dataset it changes nothing."""


class Normalize(Pointwise):
    """Compute `(value - mean) / std` for each channel, in either layout.

    Integers become float32 without being scaled, so for them a `mean` and `std` meant for 0 to 1 are an error.

    Args:
        mean: A number, or one for each channel, on the image's own scale.
        std: The standard deviation, in the same form. Above 0.
        inplace: Has no effect, and is accepted as torchvision has it. No transform changes its input.

    Examples:
        >>> import numpy as np
        >>> from feedline import transforms as T
        >>> T.Normalize(0.5, 0.25)(np.ones((1, 2), np.float32))
        array([[2., 2.]], dtype=float32)
    """

    mean: PerChannel
    std: _Deviations
    inplace: bool = False

    def _check(self) -> None:
        if len({np.size(self.mean), np.size(self.std)} - {1}) > 1:
            raise ValueError(
                f"Normalize: mean has {np.size(self.mean)} values, but std has {np.size(self.std)}"
            )

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        mean, std = expand_to_channels("mean", self.mean, spec), expand_to_channels("std", self.std, spec)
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
        return from_hwc(self._compute_floats(floats, lambda values: np.full(row, values, dtype)), spec)

    def _compute_floats(self, floats: Any, per_channel: Callable[[Any], Any]) -> Any:
        return (floats - per_channel(self.mean)) / per_channel(self.std)


class Rescale(Pointwise):
    """Compute `value * rescale + shift` for every element, as float32.

    Args:
        rescale: The factor, such as `1 / 255`.
        shift: What is added after the factor is applied.
    """

    rescale: Finite
    shift: Finite

    def spec(self, spec: Spec) -> Spec:
        if spec.dtype.kind not in "biuf":
            raise DataError(f"it takes numbers, not {spec}")
        return replace(spec, dtype=np.dtype(np.float32))

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return np.asarray(self._compute_floats(batch.astype(np.float32), np.asarray))

    def _compute_floats(self, floats: Any, per_channel: Callable[[Any], Any]) -> Any:
        return floats * self.rescale + self.shift


class ConvertImageDtype(Pointwise):
    """Convert the image to another dtype, and scale its values to that dtype's range.

    The range is 0 to 1 for floats, and 0 to the largest value for integers. When converting to an integer, a
    value outside the input's range is an error.

    Args:
        dtype: An integer or float dtype, by name or as NumPy's or torch's.
    """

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
                return cast(batch, target)
            working_dtype = np.promote_types(target, np.float32)
            return np.divide(batch, np.iinfo(source).max, dtype=working_dtype).astype(target, copy=False)
        top = 1 if source.kind == "f" else np.iinfo(source).max
        if (row := _find_out_of_range(batch, top)) is not None:
            raise RowError(row, f"it has values outside 0 to {top}, which {target} would wrap")
        if source.kind == "f":
            scaled = batch.astype(np.promote_types(source, np.float32)) * (np.iinfo(target).max + 1.0 - 1e-3)
            return np.asarray(np.minimum(scaled, np.iinfo(target).max), target)
        extra_bits = np.iinfo(target).max.bit_length() - top.bit_length()
        return batch.astype(target) << extra_bits if extra_bits > 0 else (batch >> -extra_bits).astype(target)


class TypeCast(Pointwise):
    """Cast to another dtype without scaling, as C does.

    Floats lose their fraction, integers wrap, and all but zero is true. float16 and bfloat16 round to the
    nearest, as in torch and JAX. Cast to them last.

    Args:
        data_type: The dtype, by name or as NumPy's or torch's. "bfloat16" is allowed. Numbers, text and bytes
            cannot be cast to one another.
    """

    data_type: DType

    def spec(self, spec: Spec) -> Spec:
        target = replace(spec, dtype=parse_dtype(self.data_type))
        if spec.dtype != target.dtype and not (
            is_numeric_dtype(spec.dtype) and is_numeric_dtype(target.dtype)
        ):
            raise DataError(f"{spec} cannot be cast to {self.data_type}: numbers, text and bytes do not mix")
        return target

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return batch if is_text(spec) else cast_like_c(batch, parse_dtype(self.data_type))


class ToDtype(Pointwise):
    """Convert the image, and optionally its targets, to another dtype.

    Args:
        dtype: The image's new dtype, by name or as NumPy's or torch's. A dict gives one for each of "image",
            "mask", "aligned", "boxes", "keypoints" and "others", or of torchvision's classes, where None keeps
            the dtype. A Dataset's boxes and keypoints are always float32.
        scale: Whether to scale the image's values to the new dtype's range, as `ConvertImageDtype` does.
            Otherwise they are cast as by `TypeCast`. Targets are never scaled.
    """

    dtype: Annotated[
        _DTypeByKind | DType,
        Field(union_mode="left_to_right"),
        must_be('a dtype, such as torch.float32, or a dict of those by "image", "mask" and "others"'),
    ]
    scale: bool = False

    def _get_dtype(self, kind: str) -> str | None:
        """Return the new dtype for the image or for one kind of target, or None if it keeps its own."""
        dtypes: Mapping[Any, Any] = self.dtype if isinstance(self.dtype, dict) else {"image": self.dtype}
        return dtypes.get(kind, dtypes.get("others"))  # type: ignore[no-any-return]

    def _plan_casts(self, spec: Spec) -> list[Pointwise]:
        """Return the transforms that together convert an image of this spec."""
        if (dtype := self._get_dtype("image")) in (None, spec.dtype.name):
            return []
        if self.scale and dtype == "bfloat16":
            return [ConvertImageDtype("float32"), TypeCast(dtype)]
        return [ConvertImageDtype(dtype) if self.scale else TypeCast(dtype)]

    def spec(self, spec: Spec) -> Spec:
        output: Any = spec
        for conversion in self._plan_casts(spec):
            output = conversion.spec(output)
        return replace(spec, dtype=output.dtype)

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        for conversion in self._plan_casts(spec):
            batch = conversion.apply(batch, None, replace(spec, dtype=batch.dtype))
        return batch


class ToPIL(NonGeometric):
    """Convert a uint8 image of up to four channels to a PIL image, as MindSpore's `ToPIL` does.

    Use it before Pillow code or torchvision's transforms. Built-in transforms take the result as it is.
    """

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
        images = np.array(as_hwc(batch, spec), order="C")  # a copy, since Pillow may share the memory
        return [to_pil(image) for image in images]


class ToPILImage(ToPIL):
    """Convert an image of up to four channels to a PIL image. It takes uint8, or floats from 0 to 1.

    Args:
        mode: "L", "LA", "RGB" or "RGBA", which must match the number of channels, or None to go by that number.
    """

    mode: Literal["L", "LA", "RGB", "RGBA"] | None = None

    def spec(self, spec: Spec) -> Spec:
        output = super().spec(replace(spec, dtype=np.dtype(np.uint8)) if spec.dtype.kind == "f" else spec)
        if self.mode and image_axes(output)[2] not in (None, len(self.mode)):
            raise DataError(f"mode {self.mode} has {len(self.mode)} channel(s), but the image is {spec}")
        return output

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


def cast_like_c(values: Array, dtype: np.dtype[np.generic]) -> Array:
    """Cast numbers as C does, truncating and wrapping with no warning."""
    if values.dtype.name == "bfloat16":
        values = values.astype(np.float32)  # this is exact, and then casts as any float does
    with np.errstate(all="ignore"):
        if values.dtype.kind == "f" and dtype.kind in "iu" and dtype.name not in ("int32", "int64", "uint64"):
            values = values.astype(np.int64)  # otherwise a negative float's result depends on its index
        return cast(values, dtype)


def _to_chw_spec(spec: Spec) -> Spec:
    require_image(spec)
    height, width, channels = image_axes(spec)
    return Spec(spec.dtype, (channels, height, width), "CHW")


def _as_chw(batch: Array, spec: Spec) -> Array:
    return as_hwc(batch, spec).transpose(0, 3, 1, 2)


def _find_out_of_range(batch: Array, top: int) -> int | None:
    """Return the first row with a NaN or a value outside 0 to `top`, if there is one."""
    in_range = ((batch >= 0) & (batch <= top)).reshape(len(batch), -1).all(axis=1)
    return None if in_range.all() else int(in_range.argmin())
