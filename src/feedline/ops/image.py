"""Base classes of the transforms that move no pixel, and helpers for image specs, layouts and colours."""

import enum
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline import kernels
from feedline.batch.buffers import allocate
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes, is_image, known_axes
from feedline.ops.transform import Transform

Lengths: TypeAlias = int | Array
"""A length in pixels: one int for all samples, or an int64 array with one for each."""


class InterpolationMode(enum.StrEnum):
    """The resampling filters, with the names and values of torchvision's enum.

    `NEAREST` and `NEAREST_EXACT` both give Pillow's nearest. `LANCZOS` is only for resizing. No transform takes
    `BOX` or `HAMMING`.
    """

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"


class AutoAugmentPolicy(enum.StrEnum):
    """The datasets on which the policies of `AutoAugment` were learned."""

    IMAGENET = "imagenet"
    CIFAR10 = "cifar10"
    SVHN = "svhn"


class NonGeometric(Transform):
    """A transform that moves no pixel, so the image's targets stay as they are."""

    _column_by_column = _keeps_geometry = True


class Pointwise(NonGeometric):
    """A transform whose every output value depends only on one input value and its channel.

    It may change the layout. On uint8 the planner runs it once on all 256 levels, and fuses the result.
    """

    def _compute_floats(self, floats: Any, per_channel: Callable[[Any], Any]) -> Any:
        """Compute the result from floats, before any cast, with operators that every array library has.

        `per_channel` turns an argument with a value for each channel into an array that broadcasts with `floats`.
        """
        return floats


class LayoutTransform(Pointwise):
    """A transform that changes at most the layout, except that it may also scale uint8 to floats."""


class Erasing(NonGeometric):
    """A transform that fills rectangles. Its `draw` returns `kernels.rects.RECT`s, as (`_rect_count`, samples)."""

    @property
    def _rect_count(self) -> int:
        return 1

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        if self._get_fill(spec) is None and spec.dtype.kind != "f":
            raise DataError(f"normal noise cannot be stored in {spec.dtype}. Put this step after T.Normalize")
        return spec

    def apply(self, batch: Array, drawn: Array, spec: Spec) -> Array:
        images, color = as_hwc(allocate(batch.shape, batch.dtype), spec), self._get_fill(spec)
        images[...] = as_hwc(batch, spec)
        for rects in drawn:
            for sample, (top, left, height, width, _) in enumerate(rects.tolist()):
                box = images[sample, top : top + height, left : left + width]
                if color is None:
                    noise = np.empty((box.shape[2], height, width), np.float32)
                    kernels.rects.fill_noise(noise, rects, sample)
                    box[...] = noise.transpose(1, 2, 0)
                else:
                    box[...] = color
        return from_hwc(images, spec)

    @abstractmethod
    def _get_fill(self, spec: Spec) -> Array | None:
        """Return the pixel that fills the rectangle, or None for standard normal noise."""


def require_image(spec: Spec) -> None:
    """Raise `DataError` unless the spec is that of decoded pixels, on two or three axes."""
    if spec.dtype.kind == "S":
        raise DataError("it takes pixels, not bytes. Put T.Decode() before it")
    if not is_image(spec) or spec.dtype.kind not in "biuf":
        raise DataError(f"it takes an image of two or three axes, not {spec}")


def expand_to_channels(name: str, value: float | Sequence[float], spec: Spec) -> Array:
    """Return the argument `name` as one float64 for each channel, or as given if their number is unknown."""
    values, channels = np.array(value, np.float64, ndmin=1), image_axes(spec)[2]
    if channels is None:
        return values
    if len(values) not in (1, channels):
        counts = "just one" if channels == 1 else f"1 or {channels}"
        raise DataError(f"{name} has {len(values)} values, but the image is {spec}. Give {counts}")
    return np.broadcast_to(values, (channels,))


def check_color(name: str, color: float | Sequence[float], spec: Spec) -> Array:
    """Return the argument `name` as a pixel of the image's dtype. Raise `DataError` if that cannot hold it."""
    values = expand_to_channels(name, color, spec)
    with np.errstate(all="ignore"):
        pixel = values.astype(spec.dtype)
    if spec.dtype.kind != "f" and (pixel != values).any():
        raise DataError(f"{name}={color} cannot be stored in {spec.dtype}. Give whole numbers in its range")
    return pixel


def as_hwc(batch: Array, spec: Spec) -> Array:
    """Return a view of a batch as (samples, height, width, channels)."""
    if batch.ndim == 3:
        return batch[..., None]
    return batch.transpose(0, 2, 3, 1) if spec.layout == "CHW" else batch


def from_hwc(batch: Array, spec: Spec) -> Array:
    """Return a view of an NHWC batch in the layout of `spec`. This undoes `as_hwc`."""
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


def get_image_size(spec: Spec) -> tuple[int, int]:
    """Return the height and width from a spec whose lengths are all known."""
    return known_axes(spec)[:2]


def as_int64_array(lengths: Lengths) -> Array:
    """Return lengths as kernels take them: an int64 array with one for all samples, or one for each."""
    return np.array(lengths, np.int64, ndmin=1, copy=None, order="C")
