"""torchvision's warps: rotations, affine maps, changes of perspective and elastic displacements."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import Field

from feedline.batch.context import Draws
from feedline.core.spec import Array
from feedline.ops.arguments import (
    Fraction,
    NonNegative,
    Number,
    PaddingMode,
    Scales,
    WarpInterpolation,
    as_range,
    constrain_ranges,
    must_be,
)
from feedline.ops.geometric import RandomGeometric
from feedline.ops.image import Lengths
from feedline.ops.moves import MoveBuilder
from feedline.ops.pixel_ops import WarpFill
from feedline.ops.value import TakesP

_TWO = Field(min_length=2, max_length=2)
_ONE_OR_TWO = Field(min_length=1, max_length=2)
_Degrees: TypeAlias = Annotated[
    NonNegative | Annotated[Sequence[Number], *constrain_ranges(2)],
    must_be("degrees from 0, or (least, most)"),
]
_Shear: TypeAlias = Annotated[
    NonNegative | Annotated[Sequence[Number], *constrain_ranges(4)],
    must_be("degrees from 0, or (least, most) along x, or four numbers to shear along y too"),
]
_Center: TypeAlias = Annotated[Sequence[Number], _TWO, must_be("(x, y), in pixels from the top left corner")]
_Sigma: TypeAlias = Annotated[float, Field(ge=0, le=1000)]


class RandomRotation(RandomGeometric):
    """Rotate the image by a random angle.

    Args:
        degrees: The (min, max) of the angle, in degrees anticlockwise. One number `d` means from `-d` to `d`.
        interpolation: "nearest", "bilinear" or "bicubic", or an `InterpolationMode` or Pillow constant.
        expand: Whether to enlarge the result to hold the whole rotated image, so that sizes vary. As in
            torchvision, this assumes a rotation about the image's centre.
        center: The (x, y) of the centre of rotation, in pixels from the top left corner. None means the image's
            centre.
        fill: The value of pixels that come from outside the image: a number, one for each channel, or a dict of
            those by "image" and "mask". None means 0.
        padding_mode: "constant" for `fill`, or "edge", "reflect" or "symmetric", as for `Pad`.
    """

    degrees: _Degrees
    interpolation: WarpInterpolation = "nearest"
    expand: bool = False
    center: _Center | None = None
    fill: WarpFill = 0
    padding_mode: PaddingMode = "constant"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        angle = np.radians(_draw_float32(draws, *as_range(self.degrees)) % 360)
        cos, sin = np.cos(angle).round(15), np.sin(angle).round(15)  # so that right angles are exact
        center = self.center or (builder.width / 2, builder.height / 2)
        matrix, size = make_inverse_affine((cos, -sin, sin, cos), center), None
        if self.expand:
            matrix, size = self._expand(matrix, builder.height, builder.width)
        builder.warp(matrix, self.interpolation, self.fill, self.padding_mode, size=size)

    def _expand(
        self, matrix: Sequence[Array], height: Lengths, width: Lengths
    ) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
        """Return the matrix re-centred on a canvas that holds the whole rotated image, and that canvas's size."""
        a, b, c, d, e, f = matrix
        x, y = np.array([[0], [1], [1], [0]]) * width, np.array([[0], [0], [1], [1]]) * height
        corners = d * x + e * y + f, a * x + b * y + c
        out_height, out_width = (
            (np.ceil(coords.max(0)) - np.floor(coords.min(0))).astype(np.int64) for coords in corners
        )
        if self.center is None:  # Pillow makes a quarter turn by transposing
            out_height, out_width = np.where(a == 0, width, out_height), np.where(a == 0, height, out_width)
        left, top = (width - out_width) / 2, (height - out_height) / 2
        return (a, b, a * left + b * top + c, d, e, d * left + e * top + f), (out_height, out_width)


class RandomAffine(RandomGeometric):
    """Rotate, translate, scale and shear the image by random amounts, keeping its size.

    Args:
        degrees: The (min, max) of the angle, in degrees clockwise. One number `d` means from `-d` to `d`.
        translate: The largest (horizontal, vertical) shift either way, as fractions of the width and height
            from 0 to 1. Shifts are whole pixels. None means no shift.
        scale: The (min, max) of the factor for the size, both above 0. None means no scaling.
        shear: The shear in degrees: one number `s` for `-s` to `s` along x, (min, max) along x, or
            (min x, max x, min y, max y). None means no shear.
        interpolation: "nearest", "bilinear" or "bicubic", or an `InterpolationMode` or Pillow constant.
        fill: The value of pixels that come from outside the image: a number, one for each channel, or a dict of
            those by "image" and "mask". None means 0.
        center: The (x, y) of the point to rotate, scale and shear about, in pixels from the top left corner.
            None means the image's centre.
        padding_mode: "constant" for `fill`, or "edge", "reflect" or "symmetric", as for `Pad`.
    """

    degrees: _Degrees
    translate: Annotated[Sequence[Fraction], _TWO, must_be("(across, down), both from 0 to 1")] | None = None
    scale: Scales | None = None
    shear: _Shear | None = None
    interpolation: WarpInterpolation = "nearest"
    fill: WarpFill = 0
    center: _Center | None = None
    padding_mode: PaddingMode = "constant"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        height, width = builder.height, builder.width
        angle = np.radians(_draw_float32(draws, *as_range(self.degrees)))
        reaches = zip(self.translate or (0, 0), (width, height), strict=True)
        shift = [np.rint(draws.uniform(-fraction, fraction) * side) for fraction, side in reaches]
        scale = _draw_float32(draws, *self.scale or (1, 1))
        shears = (*as_range(self.shear or 0), 0, 0)  # the range along y is (0, 0) unless it is given
        shear_x, shear_y = (np.radians(_draw_float32(draws, *shears[start : start + 2])) for start in (0, 2))
        cos, sin = np.cos(angle - shear_y) / np.cos(shear_y), np.sin(angle - shear_y) / np.cos(shear_y)
        slope = np.tan(shear_x)
        inverse = np.cos(angle) - sin * slope, np.sin(angle) + cos * slope, -sin, cos
        center = self.center or (width / 2, height / 2)
        matrix = make_inverse_affine([entries / scale for entries in inverse], center, shift)
        builder.warp(matrix, self.interpolation, self.fill, self.padding_mode)


class RandomPerspective(RandomGeometric, TakesP):
    """Change the perspective at random, by pulling each corner of the image inwards.

    Args:
        distortion_scale: How far a corner may move inwards, as a fraction of half the side. From 0 to 1.
        prob: The probability of warping, from 0 to 1. Also spelled `p`.
        interpolation: "nearest", "bilinear" or "bicubic", or an `InterpolationMode` or Pillow constant.
        fill: The value of pixels that come from outside the image: a number, one for each channel, or a dict of
            those by "image" and "mask". None means 0.
        padding_mode: "constant" for `fill`, or "edge", "reflect" or "symmetric", as for `Pad`.
    """

    distortion_scale: Fraction = 0.5
    prob: Fraction = 0.5
    interpolation: WarpInterpolation = "bilinear"
    fill: WarpFill = 0
    padding_mode: PaddingMode = "constant"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        height, width = builder.height, builder.width
        chosen = draws.chance(self.prob)
        xs = self._draw_corners(draws, width, (0, 1, 1, 0))
        ys = self._draw_corners(draws, height, (0, 0, 1, 1))
        with np.errstate(all="ignore"):  # corners that meet or lie on a line have no such map
            matrix = solve_perspective(xs, ys, width - 1, height - 1).astype(np.float32)  # as torchvision's
        builder.warp(
            list(matrix),
            self.interpolation,
            self.fill,
            self.padding_mode,
            chosen=chosen & np.isfinite(matrix).all(axis=0),
        )

    def _draw_corners(self, draws: Draws, side: Lengths, at_far_end: Sequence[int]) -> list[Array]:
        """Draw the four corners' coordinates along one axis, clockwise from the top left."""
        max_pull = np.asarray(self.distortion_scale * (side // 2)).astype(np.int64)
        pulls = [draws.integers(0, max_pull + 1).astype(np.float64) for _ in at_far_end]
        return [side - 1 - pull if far else pull for pull, far in zip(pulls, at_far_end, strict=True)]


class ElasticTransform(RandomGeometric):
    """Distort the image elastically, by moving its pixels along a smooth random field.

    Args:
        alpha: The strength: before smoothing, each shift is uniform up to `alpha / 2` pixels either way. One
            number, or (horizontal, vertical).
        sigma: The standard deviation of the Gaussian that smooths the shifts, in pixels from 0 to 1000. One
            number, or (horizontal, vertical). A larger one gives smoother and smaller shifts.
        interpolation: "nearest", "bilinear" or "bicubic", or an `InterpolationMode` or Pillow constant.
        fill: The value of pixels that come from outside the image: a number, one for each channel, or a dict of
            those by "image" and "mask". None means 0.
        padding_mode: "constant" for `fill`, or "edge", "reflect" or "symmetric", as for `Pad`.
    """

    alpha: Annotated[
        Number | Annotated[Sequence[Number], _ONE_OR_TWO], must_be("a number, or two of them: (across, down)")
    ] = 50.0
    sigma: Annotated[
        _Sigma | Annotated[Sequence[_Sigma], _ONE_OR_TWO],
        must_be("a number from 0 to 1000, or two of them: (across, down)"),
    ] = 5.0
    interpolation: WarpInterpolation = "bilinear"
    fill: WarpFill = 0
    padding_mode: PaddingMode = "constant"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        options = _to_xy(self.alpha) + _to_xy(self.sigma)
        builder.displace(draws.streams, None, options, self.interpolation, self.fill, self.padding_mode)


def _draw_float32(draws: Draws, low: float, high: float) -> Array:
    """Draw uniform numbers rounded to float32, as torchvision's are, so that ties go to the same pixel."""
    return draws.uniform(low, high).astype(np.float32).astype(np.float64)


def make_inverse_affine(
    linear: Sequence[Array], center: Sequence[Any], shift: Sequence[Any] = (0, 0)
) -> tuple[Array, ...]:
    """Return the six entries of the map from output to input: undo `shift`, then apply `linear` about `center`."""
    a, b, d, e = linear
    x, y = -center[0] - shift[0], -center[1] - shift[1]
    return a, b, a * x + b * y + center[0], d, e, d * x + e * y + center[1]


def solve_perspective(xs: Sequence[Array], ys: Sequence[Array], right: Lengths, bottom: Lengths) -> Array:
    """Return the eight coefficients that map each quadrilateral to (0, 0, right, bottom).

    Corners and lines are homogeneous vectors. The new x is zero on the left side, the new y on the top, and
    the divisor on the horizon, where opposite sides meet.
    """
    corners = np.stack([xs, ys, np.ones_like(xs)], axis=2)
    top_side, right_side, bottom_side, left_side = np.cross(corners, np.roll(corners, -1, axis=0))
    horizon = np.cross(np.cross(top_side, bottom_side), np.cross(left_side, right_side))
    horizon /= horizon[:, 2:]
    rows = [
        line * (length * np.vecdot(horizon, corners[2]) / np.vecdot(line, corners[2]))[:, None]
        for line, length in ((left_side, right), (top_side, bottom))
    ]
    return np.hstack([*rows, horizon[:, :2]]).T


def _to_xy(value: float | Sequence[float]) -> tuple[float, float]:
    return (value[0], value[-1]) if isinstance(value, Sequence) else (value, value)
