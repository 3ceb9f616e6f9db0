"""Transforms that add a sensor's noise or a codec's artefacts."""

from collections.abc import Sequence
from typing import Annotated, TypeAlias

import numpy as np
from pydantic import Field

from feedline.batch.context import Draws
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes
from feedline.io.recompress import recompress
from feedline.kernels.edits import Kind
from feedline.ops.arguments import NonNegative, Number, as_pair, constrain_ranges, must_be
from feedline.ops.image import Lengths, NonGeometric, as_hwc, from_hwc
from feedline.ops.pixel_ops import PixelOp, require_grey_or_rgb, to_bytes, to_unit_floats

_MAX_JPEG_SIDE = 65500
_Quality: TypeAlias = Annotated[int, Field(ge=1, le=100)]


class GaussianNoise(PixelOp):
    """Add Gaussian noise to each value of a uint8 or float image, with any number of channels.

    Args:
        mean: The mean of the noise, on a scale where white is 1, also for uint8: a number, or (min, max) to draw
            it from.
        sigma: The standard deviation of the noise, in the same form and on the same scale. From 0.
        clip: Whether to clip the result to 0 to 1, or to 0 to 255 for uint8. Without it floats may leave that
            range and uint8 wraps, as in torchvision.
        per_channel: Whether each channel has its own noise. Otherwise it is grey.
    """

    mean: Annotated[
        Number | Annotated[Sequence[Number], *constrain_ranges(2)], must_be("a number, or (least, most)")
    ] = 0.0
    sigma: Annotated[
        NonNegative | Annotated[Sequence[NonNegative], *constrain_ranges(2)],
        must_be("a number from 0, or (least, most)"),
    ] = 0.1
    clip: bool = True
    per_channel: bool = True

    _takes_any_channels = True

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        # The first numbers of a sample's stream would otherwise decide both the ranges and the first pixels.
        has_range = isinstance(self.sigma, Sequence) or isinstance(self.mean, Sequence)
        edits["kind"], edits["seed"] = Kind.NOISE, draws.integers(0, 2**53) if has_range else draws.streams
        edits["amount"], edits["matrix"][0, :, 0] = (
            draws.uniform(*value) if isinstance(value, Sequence) else value
            for value in (self.sigma, self.mean)
        )
        edits["matrix"][..., 1:3] = self.per_channel, self.clip


class JPEG(NonGeometric):
    """Add JPEG artefacts, as compressing the image with Pillow and decoding it would. Floats go through 8 bits.

    Args:
        quality: From 1, the worst, to 100: one int, or (min, max) to draw it from, with both ends included.
        bgr: Whether the codec takes the first channel for blue, as when OpenCV is given an RGB image.
    """

    quality: Annotated[
        _Quality | Annotated[Sequence[_Quality], *constrain_ranges(2)],
        must_be("an int from 1 to 100, or two of them: (least, most)"),
    ]
    bgr: bool = False

    def spec(self, spec: Spec) -> Spec:
        require_grey_or_rgb(spec, floats=True)
        if any((side or 0) > _MAX_JPEG_SIDE for side in image_axes(spec)):
            raise DataError(f"{spec} is over the {_MAX_JPEG_SIDE:,} pixels a side that a JPEG can have")
        return spec

    def draw(self, draws: Draws, spec: Spec) -> Array:
        low, high = as_pair(self.quality)
        return draws.integers(low, high + 1)

    def apply(self, batch: Array, drawn: Array, spec: Spec) -> Array:
        if batch.dtype != np.uint8:
            return to_unit_floats(self.apply(to_bytes(batch), drawn, spec), batch.dtype)
        images, qualities = as_hwc(batch, spec), drawn.tolist()
        if self.bgr:  # a copy, since torch takes no negative strides
            return from_hwc(recompress(images[..., ::-1], qualities)[..., ::-1].copy(order="K"), spec)
        return from_hwc(recompress(images, qualities), spec)
