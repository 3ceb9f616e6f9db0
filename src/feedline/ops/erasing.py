"""Transforms that fill random rectangles of each image."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field

from feedline import kernels
from feedline.batch.context import Draws
from feedline.core.spec import Array, Spec
from feedline.ops.arguments import (
    BorderFill,
    Fraction,
    FractionRange,
    NonNegative,
    PerChannel,
    PositiveRange,
    Size,
    as_pair,
    constrain_ranges,
    get_fill,
    must_be,
)
from feedline.ops.image import Erasing, check_color, get_image_size
from feedline.ops.value import TakesP

_HoleSides: TypeAlias = Annotated[
    Sequence[NonNegative], *constrain_ranges(2), must_be("(least, most), both from 0")
]


class RandomErasing(Erasing, TakesP):
    """Fill a rectangle of random size, shape and position with a colour or with noise.

    The image is left as it is if none of ten attempts gives a rectangle that fits inside it.

    Args:
        prob: The probability of erasing, from 0 to 1. Also spelled `p`.
        scale: The (min, max) of the rectangle's area, as a fraction of the image's. From 0 to 1.
        ratio: The (min, max) of the rectangle's height over its width. Above 0.
        value: The fill, on the image's own scale: a number, or one for each channel. "random" gives standard
            normal noise, which needs a float image.
        inplace: Has no effect, and is accepted as torchvision has it. No transform changes its input.
    """

    prob: Fraction = 0.5
    scale: FractionRange = (0.02, 0.33)
    ratio: PositiveRange = (0.3, 3.3)
    value: Annotated[
        PerChannel | Literal["random"], must_be('a number, one for each channel, or "random"')
    ] = 0
    inplace: bool = False

    def draw(self, draws: Draws, spec: Spec) -> Array:
        boxes = np.empty(len(draws), kernels.rects.RECT)
        scale = self.scale[0], self.scale[1]
        log_ratio = math.log(self.ratio[0]), math.log(self.ratio[1])
        noisy = self.value == "random"
        kernels.rects.draw_erasures(
            boxes, draws.streams, *get_image_size(spec), self.prob, scale, log_ratio, noisy
        )
        return boxes[None]

    def _get_fill(self, spec: Spec) -> Array | None:
        return None if isinstance(self.value, str) else check_color("value", self.value, spec)


class Cutout(Erasing):
    """Fill a rectangle of a fixed size, centred on a random pixel. Part of it may fall outside the image.

    Args:
        size: The rectangle's size: one int for a square, or (height, width), in pixels.
        fill: The fill, on the image's own scale: a number, or one for each channel.
    """

    size: Size
    fill: PerChannel = 0

    def draw(self, draws: Draws, spec: Spec) -> Array:
        boxes = np.empty(len(draws), kernels.rects.RECT)
        kernels.rects.draw_cutouts(boxes, draws.streams, *get_image_size(spec), *as_pair(self.size))
        return boxes[None]

    def _get_fill(self, spec: Spec) -> Array:
        return check_color("fill", self.fill, spec)


class CoarseDropout(Erasing, TakesP):
    """Fill a random number of rectangles, of random sizes and positions. It takes images of any dtype and channels.

    Args:
        holes: The (min, max) of their number, from 0 to 1,000, with both ends included.
        height: The (min, max) of a rectangle's height: fractions of the image's if `max` is under 1, and otherwise
            whole pixels.
        width: The (min, max) of its width, in the same unit.
        fill: The fill, on the image's own scale: a number, or one for each channel. With a dict of those by
            "image" and "mask", masks get the same holes. Objects stay as they are.
        prob: The probability of filling any, from 0 to 1. Also spelled `p`.
    """

    holes: Annotated[
        Sequence[Annotated[int, Field(ge=0, le=1000)]],
        *constrain_ranges(2),
        must_be("(least, most), from 0 to 1,000"),
    ] = (1, 2)
    height: _HoleSides = (0.1, 0.2)
    width: _HoleSides = (0.1, 0.2)
    fill: BorderFill = 0
    prob: Fraction = 1.0

    def _check(self) -> None:
        if (self.height[1] < 1) != (self.width[1] < 1):
            raise ValueError(
                "CoarseDropout: height and width must both be fractions under 1, or both be pixels"
            )

    @property
    def _rect_count(self) -> int:
        return self.holes[1]

    def draw(self, draws: Draws, spec: Spec) -> Array:
        boxes = np.empty((self._rect_count, len(draws)), kernels.rects.RECT)
        counts = draws.chance(self.prob) * draws.integers(self.holes[0], self.holes[1] + 1)
        sides = (float(self.height[0]), float(self.height[1])), (float(self.width[0]), float(self.width[1]))
        kernels.rects.draw_holes(boxes, draws.streams, counts, *get_image_size(spec), *sides)
        return boxes

    def _get_fill(self, spec: Spec) -> Array:
        return check_color("fill", get_fill("image", self.fill) or 0, spec)
