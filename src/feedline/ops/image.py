"""What the image transforms share."""

import enum
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline import kernels
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes, is_image, known_axes
from feedline.ops.transform import Transform

Lengths: TypeAlias = int | Array
"""One number for all samples, or an int64 for each."""


class InterpolationMode(enum.StrEnum):
    """The filters. Both nearest ones are Pillow's, and no step takes `BOX` or `HAMMING`."""

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"


class AutoAugmentPolicy(enum.StrEnum):
    """The datasets on which `AutoAugment` was learned."""

    IMAGENET = "imagenet"
    CIFAR10 = "cifar10"
    SVHN = "svhn"


def require_image(spec: Spec) -> None:
    if spec.dtype.kind == "S":
        raise DataError("it takes pixels, not bytes. Put T.Decode() before it")
    if not is_image(spec) or spec.dtype.name == "bfloat16":
        raise DataError(f"it takes an image of two or three axes, not {spec}")


def by_channel(name: str, given: float | Sequence[float], spec: Spec) -> Array:
    """One float64 for each channel, or one for all while their number is unknown."""
    values, channels = np.array(given, np.float64, ndmin=1), image_axes(spec)[2]
    if channels is None:
        return values
    if len(values) not in (1, channels):
        raise DataError(f"{name} has {len(values)} values, but the image is {spec}. Give 1 or {channels}")
    return np.broadcast_to(values, (channels,))


def check_color(name: str, given: float | Sequence[float], spec: Spec) -> Array:
    """A pixel in the image's dtype, which must be able to hold it."""
    values = by_channel(name, given, spec)
    with np.errstate(all="ignore"):
        pixel = values.astype(spec.dtype)
    if spec.dtype.kind != "f" and (pixel != values).any():
        raise DataError(f"{name}={given} cannot be stored in {spec.dtype}. Give whole numbers in its range")
    return pixel


def as_hwc(batch: Array, spec: Spec) -> Array:
    """A view of a batch as (samples, height, width, channels)."""
    if batch.ndim == 3:
        return batch[..., None]
    return batch.transpose(0, 2, 3, 1) if spec.layout == "CHW" else batch


def from_hwc(batch: Array, spec: Spec) -> Array:
    """The inverse of `as_hwc`."""
    if len(spec.shape) == 2:
        return batch[..., 0]
    return batch.transpose(0, 3, 1, 2) if spec.layout == "CHW" else batch


def with_channels(spec: Spec, channels: int) -> Spec:
    """Return the spec of the same image with this many channels. They go last unless the image is CHW."""
    height, width, _ = image_axes(spec)
    if spec.layout == "CHW":
        return Spec(spec.dtype, (channels, height, width), "CHW")
    return Spec(spec.dtype, (height, width, channels), "HWC")


def to_pil(image: Array) -> Any:
    """Convert one uint8 HWC array to a PIL image, which may share its memory."""
    from PIL import Image

    return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)


def height_and_width(spec: Spec) -> tuple[int, int]:
    """Of a spec that describes actual samples."""
    return known_axes(spec)[:2]


def each(lengths: Lengths) -> Array:
    """As kernels take numbers: an array of one for all samples, or of one for each."""
    return np.array(lengths, np.int64, ndmin=1, copy=None, order="C")


class NonGeometric(Transform):
    """A transform that moves no pixel, so the image's targets stay as they are."""

    _column_by_column = _keeps_geometry = True


class Pointwise(NonGeometric):
    """Each output value depends only on the value and channel of one input. The layout may change."""

    def _formula(self, floats: Any, by_channel: Callable[[Any], Any]) -> Any:
        """What it computes from floats before it casts them, in operators that every array library has."""
        return floats


class Rearranging(Pointwise):
    """Changes the layout, and no value but those of uint8."""


class Erasing(NonGeometric):
    """Paints over one box of each image. `draw` gives an array of `kernels.rects.RECT`."""

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        if self._fill_color(spec) is None and spec.dtype.kind != "f":
            raise DataError(f"normal noise cannot be stored in {spec.dtype}. Put this step after T.Normalize")
        return spec

    def apply(self, batch: Array, drawn: Array, spec: Spec) -> Array:
        images, color = as_hwc(batch.copy(), spec), self._fill_color(spec)
        for sample, (top, left, height, width, _) in enumerate(drawn.tolist()):
            box = images[sample, top : top + height, left : left + width]
            if color is None:
                noise = np.empty((box.shape[2], height, width), np.float32)
                kernels.rects.fill_noise(noise, drawn, sample)
                box[...] = noise.transpose(1, 2, 0)
            else:
                box[...] = color
        return from_hwc(images, spec)

    @abstractmethod
    def _fill_color(self, spec: Spec) -> Array | None:
        """What the box is painted with, or None for noise."""
