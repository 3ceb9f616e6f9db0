"""Painting over part of an image."""

import math
from typing import Annotated, Literal

import numpy as np

from feedline import kernels
from feedline.batch.context import Draws
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec
from feedline.ops.arguments import ByChannel, Fraction, Ratios, Shares, Size, meaning, pair
from feedline.ops.image import Erasing, as_hwc, check_color, from_hwc, height_and_width, require_image
from feedline.ops.value import TakesP


def _erased(batch: Array, boxes: Array, spec: Spec, paint: Array | None) -> Array:
    images = as_hwc(batch.copy(), spec)
    for sample, (top, left, height, width, _) in enumerate(boxes.tolist()):
        box = images[sample, top : top + height, left : left + width]
        if paint is None:
            patch = np.empty((box.shape[2], height, width), np.float32)
            kernels.rects.fill_noise(patch, boxes, sample)
            box[...] = patch.transpose(1, 2, 0)
        else:
            box[...] = paint
    return from_hwc(images, spec)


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

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        if self._fill_color(spec) is None and spec.dtype.kind != "f":
            raise DataError(f"normal noise cannot be stored in {spec.dtype}. Put this step after T.Normalize")
        return spec

    def draw(self, draws: Draws, spec: Spec) -> Array:
        boxes = np.empty(len(draws), kernels.rects.RECT)
        scale = self.scale[0], self.scale[1]
        log_ratio = math.log(self.ratio[0]), math.log(self.ratio[1])
        noisy = self.value == "random"
        kernels.rects.draw_erasures(
            boxes, draws.streams, *height_and_width(spec), self.prob, scale, log_ratio, noisy
        )
        return boxes

    def apply(self, batch: Array, drawn: Array, spec: Spec) -> Array:
        return _erased(batch, drawn, spec, self._fill_color(spec))

    def _fill_color(self, spec: Spec) -> Array | None:
        return None if isinstance(self.value, str) else check_color("value", self.value, spec)


class Cutout(Erasing):
    """Paint a box of `size` with `fill`. Its centre is any pixel, so part of it may fall outside."""

    size: Size
    fill: ByChannel = 0

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        self._fill_color(spec)
        return spec

    def draw(self, draws: Draws, spec: Spec) -> Array:
        boxes = np.empty(len(draws), kernels.rects.RECT)
        kernels.rects.draw_cutouts(boxes, draws.streams, *height_and_width(spec), *pair(self.size))
        return boxes

    def apply(self, batch: Array, drawn: Array, spec: Spec) -> Array:
        return _erased(batch, drawn, spec, self._fill_color(spec))

    def _fill_color(self, spec: Spec) -> Array:
        return check_color("fill", self.fill, spec)
