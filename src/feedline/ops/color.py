"""Transforms of colour, channels, sharpness and noise."""

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeAlias

import numpy as np
from pydantic import AfterValidator, Field

from feedline import kernels
from feedline.batch.context import Draws
from feedline.batch.lazy import view_batch
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes, known_axes
from feedline.kernels.edits import CHANNEL_ORDERS, Kind
from feedline.ops.apply_moves import blur_images, require_blendable
from feedline.ops.arguments import (
    Finite,
    Fraction,
    NonNegative,
    Number,
    Positive,
    PositiveRange,
    Side,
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
    get_image_size,
    require_image,
    to_pil,
    with_channels,
)
from feedline.ops.pixel_ops import (
    PixelOp,
    compute_luma,
    edit_planes,
    require_editable_size,
    require_grey_or_rgb,
    require_unit_range,
)
from feedline.ops.value import TakesP

_MAX_JPEG_SIDE = 65500
_JITTERS = Kind.BRIGHTNESS, Kind.CONTRAST, Kind.SATURATION, Kind.HUE


def _check_odd(side: int) -> int:
    if side % 2 == 0:
        raise ValueError("an even kernel has no middle")
    return side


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
_OddSide: TypeAlias = Annotated[Side, AfterValidator(_check_odd)]
_FloatArray: TypeAlias = Annotated[
    np.ndarray, AfterValidator(_copy_floats), must_be("an array or tensor of floats")
]
_Quality: TypeAlias = Annotated[int, Field(ge=1, le=100)]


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
    """

    brightness: _Jitter = 0
    contrast: _Jitter = 0
    saturation: _Jitter = 0
    hue: _HueJitter = 0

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


class GaussianBlur(PixelOp):
    """Blur the image with a Gaussian kernel of random width, reflecting it at the edges.

    It takes any number of channels, of floats or of integers up to 32 bits.

    Args:
        kernel_size: One odd int, or (width, height), in pixels. Each must be under twice the image's side.
        sigma: The Gaussian's standard deviation in pixels, above 0: a number, or (min, max) to draw it from.
    """

    kernel_size: Annotated[
        _OddSide | Annotated[Sequence[_OddSide], Field(min_length=1, max_length=2)],
        must_be("an odd int above 0, or two of them: (width, height)"),
    ]
    sigma: Annotated[Positive | PositiveRange, must_be("a number above 0, or (least, most)")] = (0.1, 2.0)

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        require_blendable(spec, "Cast it first")
        require_editable_size(spec)
        height, width, _ = image_axes(spec)
        radius_x, radius_y = self._radii
        if (width and width <= radius_x) or (height and height <= radius_y):
            raise DataError(
                f"the image is {spec}, too small to reflect half of the kernel. "
                "Use a kernel_size under twice its sides"
            )
        return spec

    def apply(self, batch: Array, drawn: Array, spec: Spec) -> Any:
        images = as_hwc(batch, spec)
        if images.dtype != np.uint8:
            return from_hwc(blur_images(images, drawn[0]["amount"], self._radii), spec)
        if images.shape[3] in (1, 3):
            return super().apply(batch, drawn, spec)
        return from_hwc(edit_planes(images, get_image_size(spec), [drawn] * images.shape[3]), spec)

    @property
    def _radii(self) -> list[int]:
        """The kernel's reach from its centre, along x and then y."""
        return [side // 2 for side in as_pair(self.kernel_size)]

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        low, high = self.sigma if isinstance(self.sigma, Sequence) else (self.sigma, self.sigma)
        edits["kind"], edits["amount"], edits["radius"] = Kind.BLUR, draws.uniform(low, high), self._radii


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


class GaussianNoise(NonGeometric):
    """Add independent Gaussian noise to each value of a uint8 or float image.

    Args:
        mean: The mean of the noise, on a scale where white is 1, also for uint8.
        sigma: The standard deviation of the noise, on the same scale. From 0.
        clip: Whether to clip the result to 0 to 1, or to 0 to 255 for uint8. Without it floats may leave that
            range and uint8 wraps, as in torchvision.
    """

    mean: Annotated[Number, must_be("a number")] = 0.0
    sigma: Annotated[NonNegative, must_be("a number from 0")] = 0.1
    clip: bool = True

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        if spec.dtype != np.uint8 and spec.dtype.kind != "f":
            raise DataError(f'it takes uint8 or floats, not {spec}. Put T.ConvertImageDtype("float32") first')
        return spec

    def draw(self, draws: Draws, spec: Spec) -> Array:
        boxes = np.zeros(len(draws), kernels.rects.RECT)
        boxes["height"], boxes["width"], _ = known_axes(spec)
        boxes["noise"] = draws.streams
        return boxes

    def apply(self, batch: Array, drawn: Array, spec: Spec) -> Array:
        height, width, channels = known_axes(spec)
        out = np.empty(batch.shape, batch.dtype)
        normal = np.empty((channels, height, width), np.float32)
        for row, (image, noisy) in enumerate(zip(as_hwc(batch, spec), as_hwc(out, spec), strict=True)):
            kernels.rects.fill_noise(normal, drawn, row)
            noise = normal.transpose(1, 2, 0) * self.sigma + self.mean
            if spec.dtype == np.uint8:
                values, white = image + (noise * 255).astype(np.int64), 255
            else:
                values, white = image + noise, 1
                if self.clip:
                    require_unit_range(image, row)
            noisy[...] = values.clip(0, white) if self.clip else values
        return out


class JPEG(NonGeometric):
    """Add JPEG artefacts, by compressing the image with Pillow and decoding it again. It takes only uint8.

    Args:
        quality: From 1, the worst, to 100: one int, or (min, max) to draw it from, with both ends included.
    """

    quality: Annotated[
        _Quality | Annotated[Sequence[_Quality], *constrain_ranges(2)],
        must_be("an int from 1 to 100, or two of them: (least, most)"),
    ]

    def spec(self, spec: Spec) -> Spec:
        require_grey_or_rgb(spec, floats=False)
        if any((side or 0) > _MAX_JPEG_SIDE for side in image_axes(spec)):
            raise DataError(f"{spec} is over the {_MAX_JPEG_SIDE:,} pixels a side that a JPEG can have")
        return spec

    def draw(self, draws: Draws, spec: Spec) -> Array:
        low, high = as_pair(self.quality)
        return draws.integers(low, high + 1)

    def apply(self, batch: Array, drawn: Array, spec: Spec) -> Array:
        from PIL import Image

        out = np.empty(batch.shape, batch.dtype)
        for image, result, quality in zip(
            as_hwc(batch, spec), as_hwc(out, spec), drawn.tolist(), strict=True
        ):
            file = io.BytesIO()
            to_pil(image).save(file, "JPEG", quality=quality)
            result[...] = np.asarray(Image.open(file)).reshape(image.shape)
        return out
