"""Transforms of colour, levels and channels."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeAlias

import numpy as np
from pydantic import AfterValidator, Field

from feedline import kernels
from feedline.batch.context import Draws
from feedline.batch.lazy import view_batch
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes
from feedline.kernels.edits import CHANNEL_ORDERS, Kind, Rounding
from feedline.ops.arguments import (
    Finite,
    Fraction,
    NonNegative,
    NumberRange,
    Scales,
    as_pair,
    as_range,
    constrain_ranges,
    must_be,
)
from feedline.ops.image import (
    Lengths,
    NonGeometric,
    as_hwc,
    from_hwc,
    require_image,
    with_channels,
)
from feedline.ops.pixel_ops import (
    PixelOp,
    compute_luma,
    require_grey_or_rgb,
)
from feedline.ops.value import TakesP

_JITTERS = Kind.BRIGHTNESS, Kind.CONTRAST, Kind.SATURATION, Kind.HUE


def _check_channels(channels: int) -> int:
    if channels not in (1, 3):
        raise ValueError("an image is grey or RGB")
    return channels


def _copy_floats(values: Array) -> Array:
    """Return a read-only copy, so that the transform stays immutable."""
    if values.dtype.kind != "f" or not np.isfinite(values).all():
        raise ValueError("it holds something other than finite floats")
    copy = values.copy()
    copy.flags.writeable = False
    return copy


_HueShift: TypeAlias = Annotated[float, Field(ge=-0.5, le=0.5)]
_Jitter: TypeAlias = Annotated[
    NonNegative | Annotated[Sequence[NonNegative], *constrain_ranges(2)] | None,
    must_be("a number from 0, or (least, most), both from 0"),
]
_Factors: TypeAlias = Annotated[
    Sequence[NonNegative], *constrain_ranges(2), must_be("(least, most), both from 0")
]
_HueJitter: TypeAlias = Annotated[
    Annotated[float, Field(ge=0, le=0.5)] | Annotated[Sequence[_HueShift], *constrain_ranges(2)] | None,
    must_be("a number from 0 to 0.5, or (least, most), both from -0.5 to 0.5"),
]
_HueRange: TypeAlias = Annotated[
    Sequence[_HueShift], *constrain_ranges(2), must_be("(least, most), both from -0.5 to 0.5")
]
_Tiles: TypeAlias = Annotated[int, Field(ge=1, le=256)]
_FloatArray: TypeAlias = Annotated[
    np.ndarray, AfterValidator(_copy_floats), must_be("an array or tensor of floats")
]


class ColorJitter(PixelOp):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    It takes grey or RGB images, as uint8 or as floats from 0 to 1. An argument of 0 or None turns that change
    off.

    Args:
        brightness: The (min, max) of the factor for brightness, both from 0. One number `b` means from
            `max(0, 1 - b)` to `1 + b`. A factor of 0 gives black, and 1 changes nothing.
        contrast: The same for contrast. A factor of 0 gives the image's mean grey.
        saturation: The same for saturation. A factor of 0 gives a grey image.
        hue: The (min, max) of the shift in hue, as a fraction of the colour wheel from -0.5 to 0.5. One number
            `h` means from `-h` to `h`.
        rounding: Whose arithmetic uint8 gets: "pillow" as in torchvision, or "opencv" as in Albumentations, where
            the hue has 180 steps.
    """

    brightness: _Jitter = 0
    contrast: _Jitter = 0
    saturation: _Jitter = 0
    hue: _HueJitter = 0
    rounding: Literal["pillow", "opencv"] = "pillow"

    _edit_count = 4

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        positions = np.argsort([draws.uniform() for _ in edits], axis=0, kind="stable")
        samples = np.arange(len(draws))
        jitters = self.brightness, self.contrast, self.saturation, self.hue
        for position, kind, jitter in zip(positions, _JITTERS, jitters, strict=True):
            neutral = 0.0 if kind == Kind.HUE else 1.0
            low, high = as_range(jitter or 0, around=neutral)
            amounts = draws.uniform(low if kind == Kind.HUE else max(low, 0), high)
            if not low == high == neutral:
                edits["kind"][position, samples] = kind
                edits["amount"][position, samples] = amounts
        if self.rounding == "opencv":
            edits["rounding"] = (edits["kind"] != Kind.NOTHING) * Rounding.OPENCV


class RandomPhotometricDistort(PixelOp, TakesP):
    """Jitter colours as SSD does: brightness, contrast, saturation and hue, and then the order of the channels.

    Contrast comes either before saturation and hue or after them, with equal probability.

    Args:
        brightness: The (min, max) of the factor for brightness, both from 0. A factor of 1 changes nothing.
        contrast: The same for contrast.
        saturation: The same for saturation.
        hue: The (min, max) of the shift in hue, as a fraction of the colour wheel from -0.5 to 0.5.
        prob: The probability of each of the five changes by itself, from 0 to 1. Also spelled `p`.
    """

    brightness: _Factors = (0.875, 1.125)
    contrast: _Factors = (0.5, 1.5)
    saturation: _Factors = (0.5, 1.5)
    hue: _HueRange = (-0.05, 0.05)
    prob: Fraction = 0.5

    _edit_count = 6

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        ranges = self.brightness, self.contrast, self.saturation, self.hue
        for edit, kind, (low, high) in zip(edits[:4], _JITTERS, ranges, strict=True):
            edit["kind"] = draws.chance(self.prob) * kind
            edit["amount"] = draws.uniform(low, high)
        # For half of the samples, contrast moves to a slot after the hue.
        _, contrast, _, _, late_contrast, permutation = edits
        late_contrast["kind"] = contrast["kind"] * draws.chance(0.5)
        late_contrast["amount"] = contrast["amount"]
        contrast["kind"] -= late_contrast["kind"]
        permutation["kind"] = draws.chance(self.prob) * Kind.PERMUTE
        permutation["amount"] = draws.integers(0, len(CHANNEL_ORDERS))


class RandomHSV(PixelOp):
    """Jitter hue, saturation and value as YOLO does. It takes only uint8.

    Args:
        hue: The largest shift in hue either way, as a fraction of the colour wheel. From 0 to 0.5.
        saturation: Saturation is scaled by a factor from `1 - saturation` to `1 + saturation`. From 0 to 1.
        value: The same for value, which is the brightest of a pixel's channels.
    """

    hue: Annotated[float, Field(ge=0, le=0.5), must_be("a number from 0 to 0.5")] = 0.015
    saturation: Fraction = 0.7
    value: Fraction = 0.4

    _takes_floats = False

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        edits["kind"], edits["amount"] = Kind.HSV, draws.uniform(-self.hue, self.hue)
        for index, gain in enumerate([self.saturation, self.value]):
            edits["matrix"][0, :, index] = draws.uniform(1 - gain, 1 + gain)


class HueSaturationValue(PixelOp):
    """Add random amounts to hue, saturation and value, in OpenCV's 8-bit HSV. Floats go through 8 bits.

    Each argument is (min, max), or one number `d` for `-d` to `d`. Grey pixels stay grey.

    Args:
        hue: The shift in hue, as a fraction of the colour wheel. It is rounded down to one of 180 steps.
        saturation: The shift in saturation, where full saturation is 1.
        value: The shift in value, which is the brightest of a pixel's channels, where white is 1.
    """

    hue: NumberRange = 0.1
    saturation: NumberRange = 0.1
    value: NumberRange = 0.1

    _rounds_floats = True

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        shifts = np.array(
            [draws.uniform(*as_range(limit)) for limit in (self.hue, self.saturation, self.value)]
        )
        edits["kind"], edits["amount"] = shifts.any(axis=0) * Kind.SHIFT_HSV, shifts[0]
        edits["matrix"][0, :, :2] = shifts[1:].T


class BrightnessContrast(PixelOp):
    """Multiply every value by a random factor and add a random offset, clipping the result.

    It takes any number of channels, as uint8 or as floats from 0 to 1. Each range is (min, max), or one number `d`
    for `-d` to `d`.

    Args:
        brightness: The range of the offset, where white is 1.
        contrast: The range of the factor, less 1.
        by_mean: Whether the offset is a fraction of the image's mean, and not of white. It then takes only grey
            or RGB images.
    """

    brightness: NumberRange = 0.2
    contrast: NumberRange = 0.2
    by_mean: bool = False

    @property
    def _takes_any_channels(self) -> bool:
        return not self.by_mean

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        edits["kind"], edits["amount"] = Kind.LINEAR, 1 + draws.uniform(*as_range(self.contrast))
        edits["matrix"][0, :, 0], edits["matrix"][0, :, 1] = (
            draws.uniform(*as_range(self.brightness)),
            self.by_mean,
        )


class Gamma(PixelOp):
    """Raise every value to a random power, on a scale where white is 1. It takes any number of channels.

    Args:
        gamma: The (min, max) of the power, both above 0. One above 1 darkens the image.
    """

    gamma: Scales = (0.8, 1.2)

    _takes_any_channels = True

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        edits["kind"], edits["amount"] = Kind.GAMMA, draws.uniform(*self.gamma)


class RGBShift(PixelOp):
    """Add a random offset to each channel, clipping the result. A grey image takes that of red.

    Args:
        red: The (min, max) of the offset, where white is 1. One number `d` means from `-d` to `d`.
        green: The same for green.
        blue: The same for blue.
    """

    red: NumberRange = 0.08
    green: NumberRange = 0.08
    blue: NumberRange = 0.08

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        edits["kind"] = Kind.OFFSET
        for channel, limit in enumerate([self.red, self.green, self.blue]):
            edits["matrix"][0, :, channel] = draws.uniform(*as_range(limit))


class CLAHE(PixelOp):
    """Equalize the histogram locally, with limited contrast, as OpenCV does. Floats go through 8 bits.

    In an RGB image, only the lightness of CIELAB is equalized.

    Args:
        clip_limit: The (min, max) of the most that one level may weigh in a histogram, as a multiple of the mean.
            Both are above 0.
        grid: How many tiles the image is divided into, from 1 to 256 a side: one int, or (rows, columns).
    """

    clip_limit: Scales = (1.0, 4.0)
    grid: Annotated[_Tiles | tuple[_Tiles, _Tiles], must_be("an int from 1 to 256, or (rows, columns)")] = 8

    _rounds_floats = True

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        edits["kind"], edits["amount"] = Kind.CLAHE, draws.uniform(*self.clip_limit)
        edits["matrix"][..., :2] = as_pair(self.grid)


class _SingleEdit(PixelOp, TakesP):
    """A transform that makes one fixed edit, `_kind` by `_amount`, with probability `prob`."""

    _kind: ClassVar[Kind]

    if TYPE_CHECKING:  # each subclass declares this field itself, in torchvision's order of arguments

        @property
        def prob(self) -> float: ...

    @property
    def _amount(self) -> float:
        return 0

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        edits["kind"], edits["amount"] = draws.chance(self.prob) * self._kind, self._amount


class RandomGrayscale(_SingleEdit):
    """Turn the image grey at random. It keeps its number of channels, each of which holds the luma.

    Args:
        prob: The probability of turning grey, from 0 to 1. Also spelled `p`.
    """

    prob: Fraction = 0.1

    _kind = Kind.SATURATION


class RandomInvert(_SingleEdit):
    """Invert the colours at random, to `255 - value` for uint8 or `1 - value` for floats.

    Args:
        prob: The probability of inverting, from 0 to 1. Also spelled `p`.
    """

    prob: Fraction = 0.5

    _kind = Kind.INVERT


class RandomPosterize(_SingleEdit):
    """Posterize the image at random, by clearing the low bits of each value. It takes only uint8.

    Args:
        bits: How many of the highest bits to keep, from 0 to 8.
        prob: The probability of posterizing, from 0 to 1. Also spelled `p`.
    """

    bits: Annotated[int, Field(ge=0, le=8), must_be("an int from 0 to 8")]
    prob: Fraction = 0.5

    _takes_floats = False
    _kind = Kind.POSTERIZE

    @property
    def _amount(self) -> float:
        return self.bits


class RandomSolarize(_SingleEdit):
    """Solarize the image at random, by inverting every value at or above a threshold.

    Args:
        threshold: The lowest value that is inverted: from 0 to 256 for uint8, and from 0 to 1 for floats.
        prob: The probability of solarizing, from 0 to 1. Also spelled `p`.
    """

    threshold: Annotated[Finite, Field(ge=0, le=256), must_be("a number from 0 to 256")]
    prob: Fraction = 0.5

    _kind = Kind.SOLARIZE

    def _check_input(self, spec: Spec) -> None:
        if spec.dtype.kind == "f" and self.threshold > 1:
            raise DataError(
                f"the image is {spec}, from 0 to 1, but the threshold is for 0 to 255. "
                "Divide it by 255, or put this step before T.ToTensor"
            )
        if spec.dtype.kind != "f" and 0 < self.threshold < 1:
            raise DataError(
                f"the image is {spec}, from 0 to 255, but the threshold is for 0 to 1. Multiply it by 255"
            )

    @property
    def _amount(self) -> float:
        return self.threshold


class RandomAutocontrast(_SingleEdit):
    """Maximise the contrast at random, by stretching each channel's values over the full range.

    Args:
        prob: The probability of stretching, from 0 to 1. Also spelled `p`.
    """

    prob: Fraction = 0.5

    _kind = Kind.AUTOCONTRAST


class RandomEqualize(_SingleEdit):
    """Equalize the histogram of each channel at random. It takes only uint8.

    Args:
        prob: The probability of equalizing, from 0 to 1. Also spelled `p`.
    """

    prob: Fraction = 0.5

    _takes_floats = False
    _kind = Kind.EQUALIZE


class RandomAdjustSharpness(_SingleEdit):
    """Sharpen or soften the image at random, by a fixed factor.

    Args:
        sharpness_factor: From 0. A factor of 0 gives a smoothed image, 1 changes nothing, and more sharpens.
        prob: The probability of adjusting, from 0 to 1. Also spelled `p`.
    """

    sharpness_factor: Annotated[NonNegative, must_be("a number from 0")]
    prob: Fraction = 0.5

    _kind = Kind.SHARPNESS

    @property
    def _amount(self) -> float:
        return self.sharpness_factor


class Grayscale(NonGeometric):
    """Convert an RGB image to grey, by its luma. A grey image keeps its values.

    Args:
        num_output_channels: 1, or 3 to repeat the luma in three channels.
    """

    num_output_channels: Annotated[int, AfterValidator(_check_channels), must_be("1 or 3")] = 1

    def spec(self, spec: Spec) -> Spec:
        require_grey_or_rgb(spec, floats=True)
        if len(spec.shape) == 2 and self.num_output_channels == 1:
            return spec
        return with_channels(spec, self.num_output_channels)

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        images = as_hwc(batch, spec)
        if images.dtype == np.uint8 and images.shape[3] == 3:
            luma = np.empty((*images.shape[:3], 1), np.uint8)
            views = view_batch(images)
            kernels.color.to_gray(luma.ctypes.data, views.get_checked_table(3))
        else:
            luma = compute_luma(images)
        return from_hwc(np.broadcast_to(luma, (*luma.shape[:3], self.num_output_channels)), self.spec(spec))


class RGB(NonGeometric):
    """Convert an image of up to four channels to RGB, by repeating grey and dropping alpha."""

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        if (image_axes(spec)[2] or 1) > 4:
            raise DataError(f"it takes grey or RGB, with or without alpha, not {spec}")
        return with_channels(spec, 3)

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        images = as_hwc(batch, spec)
        colors = images[..., : 1 if images.shape[3] < 3 else 3]
        return from_hwc(np.broadcast_to(colors, (*images.shape[:3], 3)), self.spec(spec))


class RandomChannelPermutation(PixelOp):
    """Put the red, green and blue channels in a random order. A grey image is left as it is."""

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        edits["kind"], edits["amount"] = Kind.PERMUTE, draws.integers(0, len(CHANNEL_ORDERS))


class LinearTransformation(NonGeometric):
    """Flatten a float image, subtract a mean and multiply by a matrix, as for whitening.

    The image is flattened in CHW order whatever its layout, and the result gets the input's shape back.

    Args:
        transformation_matrix: An (n, n) array or tensor of floats, where n is channels x height x width. It
            multiplies from the right.
        mean_vector: An (n,) array or tensor of floats.
    """

    transformation_matrix: _FloatArray
    mean_vector: _FloatArray

    def _check(self) -> None:
        matrix, mean = self.transformation_matrix.shape, self.mean_vector.shape
        if len(mean) != 1 or matrix != mean * 2:
            raise ValueError(
                "LinearTransformation: transformation_matrix must be (n, n) and mean_vector (n,), "
                f"not {matrix} and {mean}"
            )

    def __repr__(self) -> str:
        return f"LinearTransformation({len(self.mean_vector)} values)"

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        if spec.dtype.kind != "f":
            raise DataError(f"it takes floats, not {spec}. Put T.ToTensor() before it")
        if math.prod(length or 0 for length in spec.shape) not in (0, len(self.mean_vector)):
            raise DataError(f"the matrix is for {len(self.mean_vector)} values, but the image is {spec}")
        return spec

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Any:
        planes = as_hwc(batch, spec).transpose(0, 3, 1, 2)
        # One at a time, since a product's last bits depend on how many rows share it.
        rows = [(image.ravel() - self.mean_vector) @ self.transformation_matrix for image in planes]
        return from_hwc(np.array(rows, spec.dtype).reshape(planes.shape).transpose(0, 2, 3, 1), spec)
