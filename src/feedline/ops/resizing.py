"""Resizing with Pillow's pixels, each image by itself or a whole batch to one size."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import AfterValidator, Field

from feedline import kernels
from feedline.batch.context import Draws
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec
from feedline.io.codecs import MAX_PIXELS
from feedline.ops.arguments import (
    BorderFill,
    Finite,
    Interpolation,
    Ratios,
    Side,
    Size,
    meaning,
    pair,
    range_of,
)
from feedline.ops.containers import Steps
from feedline.ops.geometric import Geometric, RandomGeometric
from feedline.ops.image import Lengths, each
from feedline.ops.moves import Move, MoveBuilder, draw_moves

GREY = 114
"""YOLO's border. On floats it is scaled as the pixels were."""


UNKNOWN_RANGE = (
    f"its fill of {GREY} is grey among pixels from 0 to 255, but the range of these floats is not known. "
    f"Pass a fill that suits them, such as fill={GREY / 255:.3f}, or fill=[{GREY}] for just that"
)


_SAME_SHAPE = 1e-9


def _antialiased(value: bool | None) -> bool:
    if value is False:
        raise ValueError("it cannot be turned off")
    return True


def _not_only_zero(bounds: Sequence[float]) -> Sequence[float]:
    if not bounds[1]:
        raise ValueError("a box needs some area")
    return bounds


Antialias: TypeAlias = Annotated[
    bool | None, AfterValidator(_antialiased), meaning("True: like Pillow, feedline always antialiases")
]
Areas: TypeAlias = Annotated[
    Sequence[Annotated[Finite, Field(ge=0, le=1e6)]],
    *range_of(2),
    AfterValidator(_not_only_zero),
    meaning("(least, most), as shares of the image's area"),
]


class Resize(Geometric):
    """To (height, width), or so that the shorter side is `size` and the longer at most `max_size`.

    With a `size` of None, the longer side is `max_size`.
    """

    size: Size | None
    interpolation: Interpolation = "bilinear"
    max_size: Annotated[Side, meaning("an int above size")] | None = None
    antialias: Antialias = True

    def _check(self) -> None:
        if self.size is None:
            if self.max_size is None:
                raise TypeError("Resize: size may be None only with a max_size")
        elif self.max_size is not None and (np.size(self.size) > 1 or self.max_size <= pair(self.size)[0]):
            raise ValueError(
                f"Resize: max_size={self.max_size} needs one smaller number as size, not {self.size}"
            )

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        size: tuple[Lengths, Lengths]
        if self.size is None:
            most, long = self.max_size or 0, np.maximum(builder.height, builder.width)
            size = _bounded(*(np.maximum(most * side // long, 1) for side in (builder.height, builder.width)))
        elif np.size(self.size) > 1:
            size = pair(self.size)
        else:
            size = _by_shorter_side(builder, pair(self.size)[0], self.max_size)
        builder.resize(*size, self.interpolation)


def _by_shorter_side(builder: MoveBuilder, short: Lengths, most: int | None) -> tuple[Lengths, Lengths]:
    """The size at which the shorter side is `short`, unless the longer would then exceed `most`."""
    height, width = builder.height, builder.width
    long = short * np.maximum(height, width) // np.minimum(height, width)
    if most:
        short, long = (
            np.where(long > most, np.maximum(most * short // long, 1), short),
            np.minimum(long, most),
        )
    return _bounded(np.where(width <= height, long, short), np.where(width <= height, short, long))


def _scaled(builder: MoveBuilder, factors: Array) -> tuple[Array, Array]:
    height, width = ((side * factors).clip(1).astype(np.int64) for side in (builder.height, builder.width))
    return _bounded(height, width)


def _bounded(height: Array, width: Array) -> tuple[Array, Array]:
    if np.any(too_large := height * width > MAX_PIXELS):
        problem = f"it would have over {MAX_PIXELS:,} pixels. Pass max_size, or leave it out"
        raise RowError(int(np.argmax(too_large)), problem)
    return height, width


class RandomResize(RandomGeometric):
    """So that the shorter side is from `min_size` up to, but not including, `max_size`."""

    min_size: Annotated[Side, meaning("an int above 0")]
    max_size: Annotated[Side, meaning("an int above min_size")]
    interpolation: Interpolation = "bilinear"
    antialias: Antialias = True

    def _check(self) -> None:
        if self.max_size <= self.min_size:
            raise ValueError(
                f"RandomResize: max_size must be above min_size ({self.min_size}), not {self.max_size}"
            )

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        builder.resize(
            *_by_shorter_side(builder, draws.integers(self.min_size, self.max_size), None), self.interpolation
        )


class RandomShortestSize(RandomGeometric):
    """So that the shorter side is one of `min_size`, unless the longer would then exceed `max_size`."""

    min_size: Annotated[
        Side | Annotated[Sequence[Side], Field(min_length=1)], meaning("an int above 0, or a list of them")
    ]
    max_size: Annotated[Side, meaning("an int above 0")] | None = None
    interpolation: Interpolation = "bilinear"
    antialias: Antialias = True

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        sides = np.array(self.min_size, ndmin=1)
        factors = sides[draws.integers(0, len(sides))] / np.minimum(builder.height, builder.width)
        if self.max_size:
            factors = np.minimum(factors, self.max_size / np.maximum(builder.height, builder.width))
        builder.resize(*_scaled(builder, factors), self.interpolation)


class ScaleJitter(RandomGeometric):
    """Fit inside `target_size`, times a factor from `scale_range`. As in torchvision, that is (width, height)."""

    target_size: Annotated[Size, meaning("an int above 0, or two of them: (width, height)")]
    scale_range: Ratios = (0.1, 2.0)
    interpolation: Interpolation = "bilinear"
    antialias: Antialias = True

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        wide, tall = pair(self.target_size)
        factors = np.minimum(tall / builder.height, wide / builder.width) * draws.uniform(*self.scale_range)
        builder.resize(*_scaled(builder, factors), self.interpolation)


class RandomResizedCrop(RandomGeometric):
    """Resize a box of a random share of the area (`scale`) and a random width over height (`ratio`)."""

    size: Size
    scale: Areas = (0.08, 1.0)
    ratio: Ratios = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    antialias: Antialias = True

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        rects = np.empty(len(draws), kernels.rects.RECT)
        scale, ratio = (self.scale[0], self.scale[1]), (self.ratio[0], self.ratio[1])
        log_ratio = math.log(ratio[0]), math.log(ratio[1])
        kernels.rects.draw_crops(
            rects, draws.streams, each(builder.height), each(builder.width), scale, ratio, log_ratio
        )
        builder.crop(rects["top"], rects["left"], rects["height"], rects["width"])
        builder.resize(*pair(self.size), self.interpolation)


class Letterbox(Geometric):
    """Resize to the largest that fits inside `size` with the same shape, and pad the rest with `fill`.

    The default `fill` is a grey, which is scaled as the pixels were if `ToTensor` or `Normalize` came first.
    """

    size: Size
    fill: BorderFill = GREY
    align: Literal["center", "top_left"] = "center"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        tall, wide = pair(self.size)
        scale = np.minimum(tall / builder.height, wide / builder.width)
        height, width = (
            np.rint(side * scale).clip(1).astype(np.int64) for side in (builder.height, builder.width)
        )
        builder.resize(height, width, "bilinear")
        top, left = ((tall - height) // 2, (wide - width) // 2) if self.align == "center" else (0, 0)
        builder.pad(top, left, tall, wide, self.fill)

    def _drawn_moves(self, drawn: Any, spec: Spec) -> list[Move]:
        """A direct call knows no earlier steps."""
        if self.fill == GREY and spec.dtype.kind == "f":
            raise DataError(UNKNOWN_RANGE)
        return self._traced(spec)


class ResizeAndCrop(RandomGeometric):
    """Resize to the smallest that covers `size` with the same shape, and keep the middle, or a random part."""

    size: Size
    align: Literal["center", "random"] = "center"
    interpolation: Interpolation = "bilinear"

    @property
    def random(self) -> bool:
        return self.align == "random"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        tall, wide = pair(self.size)
        scale = np.maximum(tall / builder.height, wide / builder.width)
        height, width = (np.rint(side * scale).astype(np.int64) for side in (builder.height, builder.width))
        builder.resize(*_bounded(height, width), self.interpolation)
        spare = height - tall, width - wide
        top, left = (draws.integers(0, each + 1) if self.random else each // 2 for each in spare)
        builder.crop(top, left, tall, wide)

    def _drawn_moves(self, drawn: list[Move], spec: Spec) -> list[Move]:
        return drawn if self.random else self._traced(spec)


_SIZED = Resize, RandomResizedCrop, Letterbox, ResizeAndCrop


class BatchChoice(RandomGeometric):
    """Give a whole batch one of these steps, the same on every rank. They are one kind of resize, at several sizes.

    They are equally likely. With `fl.samplers.AspectBuckets`, only those nearest to the bucket's shape are.
    """

    transforms: Annotated[Steps, meaning("a list of resizing steps")]

    def _check(self) -> None:
        kinds = {type(step) for step in self.transforms}
        if len(kinds) != 1 or not kinds <= {*_SIZED}:
            known = ", ".join(kind.__name__ for kind in _SIZED)
            raise ValueError(
                f"BatchChoice takes steps of one kind, from {known}. "
                f"Write [T.Resize((side, side)) for side in sides], not {self.transforms!r:.80}"
            )

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        if not len(draws):  # a trace, in which the sizes are not known
            none = np.empty(0, np.int64)
            for move in draw_moves(self.transforms[0], draws, none, none):
                builder.add(replace(move, height=none, width=none))
            return
        steps = self._nearest(draws._batch.aspect)
        steps[draws._one_for_the_batch(len(steps))]._move(builder, draws)

    def _nearest(self, aspect: float | None) -> list[Any]:
        if aspect is None:
            return list(self.transforms)
        sizes = (pair(step.size or 1) for step in self.transforms)
        gaps = [abs(math.log(width / height / aspect)) for height, width in sizes]
        least = min(gaps) + _SAME_SHAPE
        return [step for step, gap in zip(self.transforms, gaps, strict=True) if gap <= least]


def kind_of(op: object) -> object:
    """For a `BatchChoice`, a step like any that it may choose."""
    return op.transforms[0] if isinstance(op, BatchChoice) else op
