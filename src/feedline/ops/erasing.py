"""Painting over part of an image."""

import math
from typing import Annotated, Literal

import numpy as np

from feedline import kernels
from feedline.batch.context import Draws
from feedline.core.spec import Array, Spec
from feedline.ops.arguments import ByChannel, Fraction, Ratios, Shares, Size, meaning, pair
from feedline.ops.image import Erasing, check_color, height_and_width
from feedline.ops.value import TakesP


class RandomErasing(Erasing, TakesP):
    """With probability `prob`, paint a box of a random share of the area (`scale`) and shape (`ratio`).

    `value="random"` paints standard normal noise. `inplace` is accepted for torchvision's sake.
    """

    prob: Fraction = 0.5
    scale: Shares = (0.02, 0.33)
    ratio: Ratios = (0.3, 3.3)
    value: Annotated[
        ByChannel | Literal["random"], meaning('a number, one for each channel, or "random"')
    ] = 0
    inplace: bool = False

    def draw(self, draws: Draws, spec: Spec) -> Array:
        boxes = np.empty(len(draws), kernels.rects.RECT)
        scale = self.scale[0], self.scale[1]
        log_ratio = math.log(self.ratio[0]), math.log(self.ratio[1])
        noisy = self.value == "random"
        kernels.rects.draw_erasures(
            boxes, draws.streams, *height_and_width(spec), self.prob, scale, log_ratio, noisy
        )
        return boxes

    def _fill_color(self, spec: Spec) -> Array | None:
        return None if isinstance(self.value, str) else check_color("value", self.value, spec)


class Cutout(Erasing):
    """Paint a box of `size` with `fill`. Its centre is any pixel, so part of it may fall outside."""

    size: Size
    fill: ByChannel = 0

    def draw(self, draws: Draws, spec: Spec) -> Array:
        boxes = np.empty(len(draws), kernels.rects.RECT)
        kernels.rects.draw_cutouts(boxes, draws.streams, *height_and_width(spec), *pair(self.size))
        return boxes

    def _fill_color(self, spec: Spec) -> Array:
        return check_color("fill", self.fill, spec)
