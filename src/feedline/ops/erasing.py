"""Transforms that fill a random rectangle of each image."""

import math
from typing import Annotated, Literal

import numpy as np

from feedline import kernels
from feedline.batch.context import Draws
from feedline.core.spec import Array, Spec
from feedline.ops.arguments import Fraction, FractionRange, PerChannel, PositiveRange, Size, as_pair, must_be
from feedline.ops.image import Erasing, check_color, get_image_size
from feedline.ops.value import TakesP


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
        return boxes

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
        return boxes

    def _get_fill(self, spec: Spec) -> Array:
        return check_color("fill", self.fill, spec)
