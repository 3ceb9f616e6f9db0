"""Transforms that blur or sharpen. They take any number of channels."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import AfterValidator, Field

from feedline.batch.context import Draws
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes
from feedline.kernels.edits import Kind
from feedline.ops.apply_moves import blur_images, require_blendable
from feedline.ops.arguments import (
    MAX_SIDE_PIXELS,
    FractionRange,
    NonNegative,
    NumberRange,
    Positive,
    PositiveRange,
    Side,
    SignedRange,
    as_pair,
    as_range,
    constrain_ranges,
    must_be,
)
from feedline.ops.image import Lengths, as_hwc, from_hwc, require_image
from feedline.ops.pixel_ops import PixelOp, require_editable_size

MAX_MEDIAN_SIDE = 9
_MAX_SIDE = 255  # so that a sum of the pixels on a line fits in 16 bits
_SIGMAS_IN_RADIUS = 3.5


def _check_odd(side: int) -> int:
    if side % 2 == 0:
        raise ValueError("an even kernel has no middle")
    return side


_OddSide: TypeAlias = Annotated[Side, AfterValidator(_check_odd)]
_SmallSide: TypeAlias = Annotated[_OddSide, Field(le=_MAX_SIDE)]
_KernelSizes: TypeAlias = Annotated[
    _SmallSide | Annotated[Sequence[_SmallSide], *constrain_ranges(2)],
    must_be(f"an odd int from 1 to {_MAX_SIDE}, or two of them: (least, most)"),
]


class _Filter(PixelOp):
    _takes_any_channels = True


class _SeparableBlur(_Filter):
    """A blur by a BLUR edit. It also takes integers of up to 32 bits, and floats in any range."""

    @property
    @abstractmethod
    def _max_radii(self) -> Sequence[int]:
        """The furthest that the kernel reaches from its centre, along x and then y."""

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        require_blendable(spec, "Cast it first")
        require_editable_size(spec)
        height, width, _ = image_axes(spec)
        radius_x, radius_y = self._max_radii
        if (width and width <= radius_x) or (height and height <= radius_y):
            raise DataError(
                f"the image is {spec}, too small to reflect half of the kernel. "
                "Use a kernel_size under twice its sides"
            )
        return spec

    def apply(self, batch: Array, drawn: Array, spec: Spec) -> Any:
        if batch.dtype == np.uint8:
            return super().apply(batch, drawn, spec)
        return from_hwc(blur_images(as_hwc(batch, spec), drawn[0]), spec)


class GaussianBlur(_SeparableBlur):
    """Blur the image with a Gaussian kernel of random width, reflecting it at the edges.

    It takes any number of channels, of floats or of integers up to 32 bits.

    Args:
        kernel_size: One odd int, or (width, height), in pixels. Each must be under twice the image's side. With
            None, the kernel reaches 3.5 times the drawn `sigma` from its centre.
        sigma: The Gaussian's standard deviation in pixels, above 0: a number, or (min, max) to draw it from.
    """

    kernel_size: Annotated[
        _OddSide | Annotated[Sequence[_OddSide], Field(min_length=1, max_length=2)] | None,
        must_be("an odd int above 0, or two of them: (width, height)"),
    ]
    sigma: Annotated[Positive | PositiveRange, must_be("a number above 0, or (least, most)")] = (0.1, 2.0)

    @property
    def _max_radii(self) -> Sequence[int]:
        if self.kernel_size is None:
            return [int(min(np.max(self.sigma) * _SIGMAS_IN_RADIUS, MAX_SIDE_PIXELS))] * 2
        return [side // 2 for side in as_pair(self.kernel_size)]

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        low, high = self.sigma if isinstance(self.sigma, Sequence) else (self.sigma, self.sigma)
        edits["kind"], edits["amount"] = Kind.BLUR, (sigmas := draws.uniform(low, high))
        edits["radius"] = self._max_radii if self.kernel_size else sigmas[:, None] * _SIGMAS_IN_RADIUS


class BoxBlur(_SeparableBlur):
    """Replace each pixel by the mean of a square around it, reflecting the image at the edges.

    It takes any number of channels, of floats or of integers up to 32 bits.

    Args:
        kernel_size: The square's side in pixels, odd and up to 255: one int, or (min, max) to draw it from. It must
            be under twice the image's sides.
    """

    kernel_size: _KernelSizes = (3, 7)

    @property
    def _max_radii(self) -> Sequence[int]:
        return [as_pair(self.kernel_size)[1] // 2] * 2

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        edits["kind"], edits["amount"] = Kind.BLUR, np.inf  # an endless Gaussian is flat
        edits["radius"] = _draw_radii(draws, self.kernel_size)


class MedianBlur(_Filter):
    """Replace each value by the median of a square around it, repeating the edges. Floats go through 8 bits.

    Args:
        kernel_size: The square's side in pixels, odd and from 3 to 9: one int, or (min, max) to draw it from.
    """

    kernel_size: _KernelSizes = (3, 7)

    _rounds_floats = True

    def _check(self) -> None:
        if not all(3 <= side <= MAX_MEDIAN_SIDE for side in as_pair(self.kernel_size)):
            raise ValueError(
                f"MedianBlur: kernel_size must be from 3 to {MAX_MEDIAN_SIDE}, not {self.kernel_size}"
            )

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        edits["kind"], edits["radius"] = Kind.MEDIAN, _draw_radii(draws, self.kernel_size)


class MotionBlur(_Filter):
    """Replace each pixel by the mean of those on a random line, as when a camera moves. Edges are reflected.

    Args:
        kernel_size: The side of the square that holds the line, in pixels, odd and up to 255: one int, or
            (min, max) to draw it from.
        angle: The (min, max) of the line's angle, in degrees clockwise from the horizontal.
        direction: The (min, max) of the line's bias, from -1 to 1. At 0 it reaches equally far both ways, and at 1
            only forwards.
        shifted: Whether the line is moved off the pixel, by up to a quarter of the square.
    """

    kernel_size: _KernelSizes = (3, 7)
    angle: NumberRange = (0.0, 360.0)
    direction: SignedRange = (-1.0, 1.0)
    shifted: bool = True

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        edits["kind"], edits["radius"] = Kind.MOTION, (radii := _draw_radii(draws, self.kernel_size))
        edits["amount"] = np.radians(draws.uniform(*as_range(self.angle)))
        edits["matrix"][0, :, 0] = draws.uniform(*as_range(self.direction))
        for axis in (1, 2) if self.shifted else ():
            edits["matrix"][0, :, axis] = draws.uniform(-0.5, 0.5) * radii[:, 0]


class Sharpen(_Filter):
    """Blend the image with its 3 x 3 Laplacian sharpening by a random amount. Edges are reflected.

    Args:
        alpha: The (min, max) of the sharpened image's share, from 0 to 1.
        lightness: The (min, max) of the sharpened image's brightness, from 0. At 1 it is the image's own.
    """

    alpha: FractionRange = (0.2, 0.5)
    lightness: Annotated[
        Sequence[NonNegative], *constrain_ranges(2), must_be("(least, most), both from 0")
    ] = (0.5, 1.0)

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        alpha, lightness = draws.uniform(*self.alpha), draws.uniform(*self.lightness)
        edits["kind"], edits["amount"] = Kind.LAPLACIAN, -alpha
        edits["matrix"][0, :, 0] = 1 + alpha * (8 + lightness)


def _draw_radii(draws: Draws, kernel_size: int | Sequence[int]) -> Array:
    """Draw each sample's radius, as a column, with equal chances for the odd sides in a range."""
    low, high = as_pair(kernel_size)
    return draws.integers(low // 2, high // 2 + 1)[:, None]
