"""Rotations, affine maps, changes of perspective and elastic displacements."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import Field

from feedline.batch.context import Draws
from feedline.core.spec import Array
from feedline.ops.arguments import (
    MOST,
    Fraction,
    FromZero,
    Number,
    WarpInterpolation,
    bounds,
    meaning,
    range_of,
)
from feedline.ops.geometric import RandomGeometric
from feedline.ops.image import Lengths
from feedline.ops.moves import MoveBuilder
from feedline.ops.pixel_ops import FillColour
from feedline.ops.value import TakesP

_TWO = Field(min_length=2, max_length=2)
Degrees: TypeAlias = Annotated[
    FromZero | Annotated[Sequence[Number], *range_of(2)], meaning("degrees from 0, or (least, most)")
]
Shear: TypeAlias = Annotated[
    FromZero | Annotated[Sequence[Number], *range_of(4)],
    meaning("degrees from 0, or (least, most) along x, or four numbers to shear along y too"),
]
Scales: TypeAlias = Annotated[
    Sequence[Annotated[float, Field(ge=1 / MOST, le=MOST)]],
    *range_of(2),
    meaning("(least, most), both from 1e-6 to 1e6"),
]
Centre: TypeAlias = Annotated[Sequence[Number], _TWO, meaning("(x, y), in pixels from the top left corner")]

_ONE_OR_TWO = Field(min_length=1, max_length=2)
_Sigma: TypeAlias = Annotated[float, Field(ge=0, le=1000)]


def _uniform(draws: Draws, least: float, most: float) -> Array:
    """Rounded to float32 like torchvision's, so that a fixed value sends ties to the same pixel."""
    return draws.uniform(least, most).astype(np.float32).astype(np.float64)


def _about(
    linear: Sequence[Array], centre: Sequence[Any], shift: Sequence[Any] = (0, 0)
) -> tuple[Array, ...]:
    """The map from result to source that undoes `shift`, and then applies `linear` around `centre`."""
    (a, b, d, e), x, y = linear, -centre[0] - shift[0], -centre[1] - shift[1]
    return a, b, a * x + b * y + centre[0], d, e, d * x + e * y + centre[1]


class RandomRotation(RandomGeometric):
    """Turn anticlockwise by a random angle. With `expand`, each image grows to hold its corners."""

    degrees: Degrees
    interpolation: WarpInterpolation = "nearest"
    expand: bool = False
    center: Centre | None = None
    fill: FillColour = 0

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        angle = np.radians(_uniform(draws, *bounds(self.degrees)) % 360)
        cos, sin = np.cos(angle).round(15), np.sin(angle).round(15)  # so that right angles are exact
        matrix = _about((cos, -sin, sin, cos), self.center or (builder.width / 2, builder.height / 2))
        matrix, size = (
            self._expanded(matrix, builder.height, builder.width) if self.expand else (matrix, None)
        )
        builder.warp(matrix, self.interpolation, self.fill, size=size)

    def _expanded(
        self, matrix: Sequence[Array], height: Lengths, width: Lengths
    ) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
        """The size that holds the whole turned image, and the matrix moved to the middle of that."""
        a, b, c, d, e, f = matrix
        x, y = np.array([[0], [1], [1], [0]]) * width, np.array([[0], [0], [1], [1]]) * height
        corners = d * x + e * y + f, a * x + b * y + c
        tall, wide = ((np.ceil(each.max(0)) - np.floor(each.min(0))).astype(np.int64) for each in corners)
        if self.center is None:  # Pillow makes a quarter turn by transposing
            tall, wide = np.where(a == 0, width, tall), np.where(a == 0, height, wide)
        left, top = (width - wide) / 2, (height - tall) / 2
        return (a, b, a * left + b * top + c, d, e, d * left + e * top + f), (tall, wide)


class RandomAffine(RandomGeometric):
    """Turn clockwise, move by a share of (width, height), scale and shear, all by random amounts."""

    degrees: Degrees
    translate: Annotated[Sequence[Fraction], _TWO, meaning("(across, down), both from 0 to 1")] | None = None
    scale: Scales | None = None
    shear: Shear | None = None
    interpolation: WarpInterpolation = "nearest"
    fill: FillColour = 0
    center: Centre | None = None

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        height, width = builder.height, builder.width
        angle = np.radians(_uniform(draws, *bounds(self.degrees)))
        reaches = zip(self.translate or (0, 0), (width, height), strict=True)
        shift = [np.rint(draws.uniform(-share, share) * side) for share, side in reaches]
        scale, shears = _uniform(draws, *self.scale or (1, 1)), (*bounds(self.shear or 0), 0, 0)
        along_x, along_y = (np.radians(_uniform(draws, *shears[start : start + 2])) for start in (0, 2))
        cos, sin = np.cos(angle - along_y) / np.cos(along_y), np.sin(angle - along_y) / np.cos(along_y)
        slope = np.tan(along_x)
        inverse = np.cos(angle) - sin * slope, np.sin(angle) + cos * slope, -sin, cos
        centre = self.center or (width / 2, height / 2)
        builder.warp(
            _about([entries / scale for entries in inverse], centre, shift),
            self.interpolation,
            self.fill,
        )


class RandomPerspective(RandomGeometric, TakesP):
    """With probability `prob`, pull each corner inwards by up to `distortion_scale` of half of each side."""

    distortion_scale: Fraction = 0.5
    prob: Fraction = 0.5
    interpolation: WarpInterpolation = "bilinear"
    fill: FillColour = 0

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        height, width = builder.height, builder.width
        chosen = draws.chance(self.prob)
        xs, ys = self._corners(draws, width, (0, 1, 1, 0)), self._corners(draws, height, (0, 0, 1, 1))
        with np.errstate(all="ignore"):  # corners that meet or lie on a line have no such map
            matrix = _to_rectangle(xs, ys, width - 1, height - 1)
        builder.warp(
            list(matrix), self.interpolation, self.fill, chosen=chosen & np.isfinite(matrix).all(axis=0)
        )

    def _corners(self, draws: Draws, side: Lengths, at_far_end: Sequence[int]) -> list[Array]:
        """Along one axis, clockwise from the top left."""
        most = np.asarray(self.distortion_scale * (side // 2)).astype(np.int64)
        pulls = [draws.integers(0, most + 1).astype(np.float64) for _ in at_far_end]
        return [side - 1 - pull if far else pull for pull, far in zip(pulls, at_far_end, strict=True)]


def _to_rectangle(xs: Sequence[Array], ys: Sequence[Array], right: Lengths, bottom: Lengths) -> Array:
    """The coefficients that take each quadrilateral to (0, 0, right, bottom), in torchvision's float32.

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
    return np.hstack([*rows, horizon[:, :2]]).T.astype(np.float32)


class ElasticTransform(RandomGeometric):
    """Move each pixel by uniform noise of up to `alpha / 2` pixels, which is first blurred by `sigma`."""

    alpha: Annotated[
        Number | Annotated[Sequence[Number], _ONE_OR_TWO], meaning("a number, or two of them: (across, down)")
    ] = 50.0
    sigma: Annotated[
        _Sigma | Annotated[Sequence[_Sigma], _ONE_OR_TWO],
        meaning("a number from 0 to 1000, or two of them: (across, down)"),
    ] = 5.0
    interpolation: WarpInterpolation = "bilinear"
    fill: FillColour = 0

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        builder.displace(draws.streams, _both(self.alpha), _both(self.sigma), self.interpolation, self.fill)


def _both(given: float | Sequence[float]) -> tuple[float, float]:
    return (given[0], given[-1]) if isinstance(given, Sequence) else (given, given)
