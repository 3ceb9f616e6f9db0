"""Transforms of color, channels, sharpness and noise."""

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeAlias

import numpy as np
from pydantic import AfterValidator, Field

from feedline import kernels
from feedline.batch.context import Draws
from feedline.batch.lazy import views_of
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes, known_axes
from feedline.kernels.edits import ORDERS, Kind
from feedline.ops.apply_moves import blurred, require_blendable
from feedline.ops.arguments import (
    Finite,
    Fraction,
    FromZero,
    Number,
    Positive,
    Ratios,
    Side,
    bounds,
    meaning,
    pair,
    range_of,
)
from feedline.ops.image import (
    Lengths,
    NonGeometric,
    as_hwc,
    from_hwc,
    height_and_width,
    require_image,
    to_pil,
    with_channels,
)
from feedline.ops.pixel_ops import (
    PixelOp,
    edited_planes,
    grey,
    require_editable_size,
    require_grey_or_rgb,
    require_unit_range,
)
from feedline.ops.value import TakesP

_Turns: TypeAlias = Annotated[float, Field(ge=-0.5, le=0.5)]
Jitter: TypeAlias = Annotated[
    FromZero | Annotated[Sequence[FromZero], *range_of(2)] | None,
    meaning("a number from 0, or (least, most), both from 0"),
]
Factors: TypeAlias = Annotated[Sequence[FromZero], *range_of(2), meaning("(least, most), both from 0")]
HueJitter: TypeAlias = Annotated[
    Annotated[float, Field(ge=0, le=0.5)] | Annotated[Sequence[_Turns], *range_of(2)] | None,
    meaning("a number from 0 to 0.5, or (least, most), both from -0.5 to 0.5"),
]

_MAX_JPEG_SIDE = 65500
_Quality: TypeAlias = Annotated[int, Field(ge=1, le=100)]


def _odd(side: int) -> int:
    if side % 2 == 0:
        raise ValueError("an even kernel has no middle")
    return side


_Odd: TypeAlias = Annotated[Side, AfterValidator(_odd)]


class ColorJitter(PixelOp):
    """Scale brightness, contrast and saturation and turn the hue, by random amounts and in a random order.

    A number `b` means a factor from `max(0, 1 - b)` to `1 + b`, and for `hue` a turn from `-b` to `b`.
    """

    brightness: Jitter = 0
    contrast: Jitter = 0
    saturation: Jitter = 0
    hue: HueJitter = 0

    _edit_count = 4

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        places = np.argsort([draws.uniform() for _ in edits], axis=0, kind="stable")
        kinds, samples = (Kind.BRIGHTNESS, Kind.CONTRAST, Kind.SATURATION, Kind.HUE), np.arange(len(draws))
        for place, kind in zip(places, kinds, strict=True):
            neutral = float(kind != Kind.HUE)
            least, most = bounds(getattr(self, kind.name.lower()) or 0, around=neutral)
            amounts = draws.uniform(max(least, 0) if neutral else least, most)
            if not least == most == neutral:
                edits["kind"][place, samples], edits["amount"][place, samples] = kind, amounts


class RandomPhotometricDistort(PixelOp, TakesP):
    """SSD's jitter: brightness, contrast, saturation, hue and the channels' order, each with probability `prob`.

    Contrast comes before saturation and hue, or after them, by the toss of a coin.
    """

    brightness: Factors = (0.875, 1.125)
    contrast: Factors = (0.5, 1.5)
    saturation: Factors = (0.5, 1.5)
    hue: Annotated[Sequence[_Turns], *range_of(2), meaning("(least, most), both from -0.5 to 0.5")] = (
        -0.05,
        0.05,
    )
    prob: Fraction = 0.5

    _edit_count = 6

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        kinds = Kind.BRIGHTNESS, Kind.CONTRAST, Kind.SATURATION, Kind.HUE
        for edit, kind in zip(edits[:4], kinds, strict=True):
            edit["kind"] = draws.chance(self.prob) * kind
            edit["amount"] = draws.uniform(*getattr(self, kind.name.lower()))
        _, early, _, _, late, permutation = edits
        late["kind"], late["amount"] = early["kind"] * draws.chance(0.5), early["amount"]
        early["kind"] -= late["kind"]
        permutation["kind"] = draws.chance(self.prob) * Kind.PERMUTE
        permutation["amount"] = draws.integers(0, len(ORDERS))


class RandomHSV(PixelOp):
    """YOLO's jitter: turn the hue by up to `hue` of the wheel, and scale saturation and value by 1 ± these."""

    hue: Annotated[float, Field(ge=0, le=0.5), meaning("a number from 0 to 0.5")] = 0.015
    saturation: Fraction = 0.7
    value: Fraction = 0.4

    _takes_floats = False

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        edits["kind"], edits["amount"] = Kind.HSV, draws.uniform(-self.hue, self.hue)
        for place, gain in enumerate([self.saturation, self.value]):
            edits["matrix"][0, :, place] = draws.uniform(1 - gain, 1 + gain)


class _Sometimes(PixelOp, TakesP):
    """One fixed edit, with a probability."""

    _kind: ClassVar[Kind]

    if TYPE_CHECKING:  # each subclass declares this field itself, in torchvision's order of arguments

        @property
        def prob(self) -> float: ...

    @property
    def _amount(self) -> float:
        return 0

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        edits["kind"], edits["amount"] = draws.chance(self.prob) * self._kind, self._amount


class RandomGrayscale(_Sometimes):
    """With probability `prob`, put the luma in every channel."""

    prob: Fraction = 0.1

    _kind = Kind.SATURATION


class RandomInvert(_Sometimes):
    """With probability `prob`, make the negative."""

    prob: Fraction = 0.5

    _kind = Kind.INVERT


class RandomPosterize(_Sometimes):
    """With probability `prob`, keep only the highest `bits` of each channel."""

    bits: Annotated[int, Field(ge=0, le=8), meaning("an int from 0 to 8")]
    prob: Fraction = 0.5

    _takes_floats = False
    _kind = Kind.POSTERIZE

    @property
    def _amount(self) -> float:
        return self.bits


class RandomSolarize(_Sometimes):
    """With probability `prob`, invert values from `threshold` up. It is in the image's own scale."""

    threshold: Annotated[Finite, Field(ge=0, le=256), meaning("a number from 0 to 256")]
    prob: Fraction = 0.5

    _kind = Kind.SOLARIZE

    def _require(self, spec: Spec) -> None:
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


class RandomAutocontrast(_Sometimes):
    """With probability `prob`, stretch each channel to the full range."""

    prob: Fraction = 0.5

    _kind = Kind.AUTOCONTRAST


class RandomEqualize(_Sometimes):
    """With probability `prob`, flatten each channel's histogram."""

    prob: Fraction = 0.5

    _takes_floats = False
    _kind = Kind.EQUALIZE


class RandomAdjustSharpness(_Sometimes):
    """With probability `prob`, sharpen (a factor above 1) or soften (below 1)."""

    sharpness_factor: Annotated[FromZero, meaning("a number from 0")]
    prob: Fraction = 0.5

    _kind = Kind.SHARPNESS

    @property
    def _amount(self) -> float:
        return self.sharpness_factor


class GaussianBlur(PixelOp):
    """Blur with a random `sigma`, reflecting at the edges. Two kernel sizes are (width, height)."""

    kernel_size: Annotated[
        _Odd | Annotated[Sequence[_Odd], Field(min_length=1, max_length=2)],
        meaning("an odd int above 0, or two of them: (width, height)"),
    ]
    sigma: Annotated[Positive | Ratios, meaning("a number above 0, or (least, most)")] = (0.1, 2.0)

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        require_blendable(spec, "Cast it first")
        require_editable_size(spec)
        (height, width, _), (across, down) = image_axes(spec), self._radii
        if (width and width <= across) or (height and height <= down):
            raise DataError(
                f"the image is {spec}, too small to reflect half of the kernel. "
                "Use a kernel_size under twice its sides"
            )
        return spec

    def apply(self, batch: Array, drawn: Array, spec: Spec) -> Any:
        images = as_hwc(batch, spec)
        if images.dtype != np.uint8:
            return from_hwc(blurred(images, drawn[0]["amount"], self._radii), spec)
        if images.shape[3] in (1, 3):
            return super().apply(batch, drawn, spec)
        return from_hwc(edited_planes(images, height_and_width(spec), [drawn] * images.shape[3]), spec)

    @property
    def _radii(self) -> list[int]:
        return [side // 2 for side in pair(self.kernel_size)]

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        least, most = self.sigma if isinstance(self.sigma, Sequence) else (self.sigma, self.sigma)
        edits["kind"], edits["amount"], edits["radius"] = Kind.BLUR, draws.uniform(least, most), self._radii


def _one_or_three(channels: int) -> int:
    if channels not in (1, 3):
        raise ValueError("an image is grey or RGB")
    return channels


class Grayscale(NonGeometric):
    """The luma of each pixel, in one channel or repeated in three. A grey image keeps its values."""

    num_output_channels: Annotated[int, AfterValidator(_one_or_three), meaning("1 or 3")] = 1

    def spec(self, spec: Spec) -> Spec:
        require_grey_or_rgb(spec, floats=True)
        if len(spec.shape) == 2 and self.num_output_channels == 1:
            return spec
        return with_channels(spec, self.num_output_channels)

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        images = as_hwc(batch, spec)
        if images.dtype == np.uint8 and images.shape[3] == 3:
            luma = np.empty((*images.shape[:3], 1), np.uint8)
            views = views_of(images)
            kernels.color.to_grey(luma.ctypes.data, views.real(3))
        else:
            luma = grey(images)
        return from_hwc(np.broadcast_to(luma, (*luma.shape[:3], self.num_output_channels)), self.spec(spec))


class RGB(NonGeometric):
    """Three channels: grey is repeated, and alpha is dropped."""

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        if (image_axes(spec)[2] or 1) > 4:
            raise DataError(f"it takes grey or RGB, with or without alpha, not {spec}")
        return with_channels(spec, 3)

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        images = as_hwc(batch, spec)
        colours = images[..., : 1 if images.shape[3] < 3 else 3]
        return from_hwc(np.broadcast_to(colours, (*images.shape[:3], 3)), self.spec(spec))


class RandomChannelPermutation(PixelOp):
    """Put red, green and blue in a random order."""

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        edits["kind"], edits["amount"] = Kind.PERMUTE, draws.integers(0, len(ORDERS))


def _own_floats(given: Array) -> Array:
    if given.dtype.kind != "f" or not np.isfinite(given).all():
        raise ValueError("it holds something other than finite floats")
    (own := given.copy()).flags.writeable = False
    return own


_Floats: TypeAlias = Annotated[
    np.ndarray, AfterValidator(_own_floats), meaning("an array or tensor of floats")
]


class LinearTransformation(NonGeometric):
    """`(image - mean_vector) @ transformation_matrix`, as for whitening. The image is flattened as CHW."""

    transformation_matrix: _Floats
    mean_vector: _Floats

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
    """Add normal noise to each value. `mean` and `sigma` are on a scale of 0 to 1, also for uint8.

    Without `clip`, floats may leave 0 to 1 and uint8 wraps, as in torchvision.
    """

    mean: Annotated[Number, meaning("a number")] = 0.0
    sigma: Annotated[FromZero, meaning("a number from 0")] = 0.1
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
        out, (height, width, channels) = np.empty(batch.shape, batch.dtype), known_axes(spec)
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
    """Compress with Pillow and decode again, at a `quality` that is fixed or drawn from (least, most)."""

    quality: Annotated[
        _Quality | Annotated[Sequence[_Quality], *range_of(2)],
        meaning("an int from 1 to 100, or two of them: (least, most)"),
    ]

    def spec(self, spec: Spec) -> Spec:
        require_grey_or_rgb(spec, floats=False)
        if any((side or 0) > _MAX_JPEG_SIDE for side in image_axes(spec)):
            raise DataError(f"{spec} is over the {_MAX_JPEG_SIDE:,} pixels a side that a JPEG can have")
        return spec

    def draw(self, draws: Draws, spec: Spec) -> Array:
        least, most = pair(self.quality)
        return draws.integers(least, most + 1)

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
