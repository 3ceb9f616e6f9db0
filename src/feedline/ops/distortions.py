"""Warps that draw their parameters as Albumentations does, and sample as OpenCV does.

So the image's edge is blended into the fill, and levels are rounded to the nearest.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field

from feedline.batch.context import Draws
from feedline.core.spec import Array
from feedline.kernels.edits import Map
from feedline.ops.arguments import (
    MAX_NUMBER,
    MAX_SIDE_PIXELS,
    BorderFill,
    NonNegative,
    Number,
    NumberRange,
    PaddingMode,
    SignedRange,
    WarpInterpolation,
    as_range,
    constrain_ranges,
    must_be,
)
from feedline.ops.geometric import RandomGeometric
from feedline.ops.image import Lengths
from feedline.ops.moves import MoveBuilder
from feedline.ops.warps import make_inverse_affine, solve_perspective

_MAX_PULL = 0.32  # of a side, so that the corners of a perspective keep their order
_APPROXIMATE_RADIUS = 8
_BY_AXIS = must_be("(least, most) for both axes, or four numbers: for x, then for y")
_Ranges: TypeAlias = Annotated[Sequence[Number], *constrain_ranges(4), _BY_AXIS]
_PixelRanges: TypeAlias = Annotated[
    Sequence[Annotated[int, Field(ge=-MAX_SIDE_PIXELS, le=MAX_SIDE_PIXELS)]], *constrain_ranges(4), _BY_AXIS
]
_Factors: TypeAlias = Annotated[
    Sequence[Annotated[float, Field(ge=1 / MAX_NUMBER, le=MAX_NUMBER)]],
    *constrain_ranges(4),
    must_be("(least, most) for both axes, or four numbers: for x, then for y. All are above 0"),
]


class _Distortion(RandomGeometric):
    _: KW_ONLY
    interpolation: WarpInterpolation = "bilinear"
    fill: BorderFill = 0
    padding_mode: PaddingMode = "constant"

    def _warp(
        self, builder: MoveBuilder, matrix: Sequence[Array], size: tuple[Lengths, Lengths] | None = None
    ) -> None:
        builder.warp(matrix, self.interpolation, self.fill, self.padding_mode, size=size, like_opencv=True)

    def _displace(self, builder: MoveBuilder, draws: Draws, map: Map, *options: float) -> None:
        builder.displace(draws.streams, map, options, self.interpolation, self.fill, self.padding_mode)


class Affine(_Distortion):
    """Scale, rotate, shear and shift the image about its centre, in that order, by random amounts.

    Unlike `RandomAffine`, it draws each axis's scale by itself and takes any range of shifts. A range by axis is
    (min, max) for both, or (min x, max x, min y, max y).

    Args:
        scale: The range of the factor by axis, above 0.
        rotate: The (min, max) of the angle, in degrees anticlockwise. One number `d` means from `-d` to `d`.
        shear: The range of the shear by axis, in degrees.
        translate: The range of the shift right and down by axis, as fractions of the side. It is cut to whole pixels.
        translate_px: The range of a further shift by axis, in whole pixels with both ends included.
        keep_ratio: Whether y takes the factor that was drawn for x.
        balanced_scale: Whether shrinking and enlarging are equally likely, whatever the range of `scale`. Each
            reaches from 1 to its end of the range.
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: The value beyond the image: a number, one for each channel, or a dict of those by "image" and "mask".
        padding_mode: "constant" for `fill`, or "edge", "reflect" or "symmetric", as for `Pad`.
    """

    scale: _Factors = (1.0, 1.0)
    rotate: NumberRange = 0
    shear: _Ranges = (0.0, 0.0)
    translate: _Ranges = (0.0, 0.0)
    translate_px: _PixelRanges = (0, 0)
    keep_ratio: bool = False
    balanced_scale: bool = False

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        scale_x, scale_y = (self._draw_scale(draws, *ends) for ends in (self.scale[:2], self.scale[-2:]))
        scale_y = scale_x if self.keep_ratio else scale_y
        angle = np.radians(draws.uniform(*as_range(self.rotate)))
        cos, sin = np.cos(angle).round(15), np.sin(angle).round(15)  # so that right angles are exact
        slope_x, slope_y = (
            np.tan(np.radians(draws.uniform(*ends))) for ends in (self.shear[:2], self.shear[-2:])
        )
        shift = [
            np.trunc(draws.uniform(*self.translate[axis]) * side)
            + draws.integers(self.translate_px[axis][0], self.translate_px[axis][1] + 1)
            for axis, side in ((slice(2), builder.width), (slice(-2, None), builder.height))
        ]
        squash = 1 - slope_x * slope_y
        squash[squash == 0] = np.finfo(np.float64).eps  # such shears flatten the image to a line
        across = (entry / (squash * scale_x) for entry in (cos - sin * slope_y, cos * slope_x - sin))
        down = (entry / (squash * scale_y) for entry in (sin + cos * slope_y, sin * slope_x + cos))
        center = builder.width / 2, builder.height / 2
        self._warp(builder, make_inverse_affine([*across, *down], center, shift))

    def _draw_scale(self, draws: Draws, low: float, high: float) -> Array:
        if not self.balanced_scale:
            return draws.uniform(low, high)
        shrinks = draws.chance(0.5 if low < 1 < high else float(low < 1))
        return np.asarray(1 + (np.where(shrinks, low, high) - 1) * draws.uniform())


class Perspective(_Distortion):
    """Stretch a random quadrilateral inside the image over the whole result. `RandomPerspective` does the reverse.

    Args:
        scale: The (min, max) of the standard deviation of each corner's distance from the image's, as a fraction
            of the side. From 0.
        keep_size: Whether the result has the image's size, and not the quadrilateral's.
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: The value beyond the image: a number, one for each channel, or a dict of those by "image" and "mask".
        padding_mode: "constant" for `fill`, or "edge", "reflect" or "symmetric", as for `Pad`.
    """

    scale: Annotated[Sequence[NonNegative], *constrain_ranges(2), must_be("(least, most), both from 0")] = (
        0.05,
        0.1,
    )
    keep_size: bool = True

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        height, width, deviation = builder.height, builder.width, draws.uniform(*self.scale)
        xs, ys = (
            np.array([side * abs(far - abs(draws.normal() * deviation) % _MAX_PULL) for far in at_far_end])
            for side, at_far_end in ((width, (0, 1, 1, 0)), (height, (0, 0, 1, 1)))
        )
        edges = np.hypot(xs - np.roll(xs, 1, axis=0), ys - np.roll(ys, 1, axis=0))
        own_height, own_width = (edges[first::2].max(axis=0).clip(2).astype(np.int64) for first in (0, 1))
        right, bottom = (
            (width * width / own_width, height * height / own_height) if self.keep_size else (width, height)
        )
        entries = solve_perspective([*xs + 0.5], [*ys + 0.5], right, bottom)  # corners are centres of pixels
        forward = np.vstack([entries, np.ones(len(draws))]).T.reshape(-1, 3, 3)
        forward[:, :2] += forward[:, 2:] / 2
        inverse = np.linalg.inv(forward).reshape(-1, 9).T
        self._warp(builder, [*inverse[:8] / inverse[8]], None if self.keep_size else (own_height, own_width))


class ElasticDistortion(_Distortion):
    """Move the pixels along a field of blurred noise. It is `ElasticTransform` with Albumentations' units.

    Args:
        alpha: The largest shift before blurring, in pixels from 0.
        sigma: The standard deviation of the blur, in pixels from 1 to 1000. The blur repeats the noise at the
            edges, so shifts are largest there.
        noise: The distribution of the noise: "gaussian" or "uniform".
        same_field: Whether each pixel moves as far down as right.
        approximate: Whether to cut the blur off at 17 x 17 pixels, which gives larger and rougher shifts.
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: The value beyond the image: a number, one for each channel, or a dict of those by "image" and "mask".
        padding_mode: "constant" for `fill`, or "edge", "reflect" or "symmetric", as for `Pad`.
    """

    alpha: Annotated[NonNegative, must_be("a number from 0")] = 1.0
    sigma: Annotated[float, Field(ge=1, le=1000), must_be("a number from 1 to 1000")] = 50.0
    noise: Literal["gaussian", "uniform"] = "gaussian"
    same_field: bool = False
    approximate: bool = False

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        radius = _APPROXIMATE_RADIUS if self.approximate else 4 * self.sigma
        options = self.alpha, self.sigma, radius, 2 - self.same_field, self.noise == "uniform"
        self._displace(builder, draws, Map.ELASTIC, *options)


class GridDistortion(_Distortion):
    """Divide the image into a grid, and stretch or squeeze each of its columns and rows at random.

    Args:
        cells: How many columns and rows the grid has, from 1 to 1000.
        limit: Each shows from `1 + min` to `1 + max` times as much of the image as before: (min, max) from -1 to 1,
            or one number `d` for `-d` to `d`.
        normalized: Whether those factors are scaled so that the result shows the whole image and no more.
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: The value beyond the image: a number, one for each channel, or a dict of those by "image" and "mask".
        padding_mode: "constant" for `fill`, or "edge", "reflect" or "symmetric", as for `Pad`.
    """

    cells: Annotated[int, Field(ge=1, le=1000), must_be("an int from 1 to 1000")] = 5
    limit: SignedRange = 0.3
    normalized: bool = True

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        self._displace(builder, draws, Map.GRID, *as_range(self.limit), self.cells, self.normalized)


class OpticalDistortion(_Distortion):
    """Bend the image as a lens does, into a barrel or a pincushion.

    Args:
        limit: The (min, max) of the radial coefficient, which gives a barrel if it is above 0. One number `d`
            means from `-d` to `d`.
        model: "camera" for OpenCV's model with that number as `k1` and `k2`, or "fisheye".
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: The value beyond the image: a number, one for each channel, or a dict of those by "image" and "mask".
        padding_mode: "constant" for `fill`, or "edge", "reflect" or "symmetric", as for `Pad`.
    """

    limit: NumberRange = 0.05
    model: Literal["camera", "fisheye"] = "camera"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        self._displace(builder, draws, Map[self.model.upper()], *as_range(self.limit))
