"""Transforms that resize with Pillow's filters, each image by itself or a whole batch to one size."""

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
    PositiveRange,
    Side,
    Size,
    as_pair,
    constrain_ranges,
    must_be,
)
from feedline.ops.containers import Steps
from feedline.ops.geometric import Geometric, RandomGeometric
from feedline.ops.image import Lengths, as_int64_array
from feedline.ops.moves import MoveBuilder, draw_moves

YOLO_GREY = 114
"""The uint8 level of YOLO's border. For float images it is scaled as their pixels were."""
UNKNOWN_RANGE_MESSAGE = (
    f"its fill of {YOLO_GREY} is grey among pixels from 0 to 255, but the range of these floats is not known. "
    f"Pass a fill that suits them, such as fill={YOLO_GREY / 255:.3f}, or fill=[{YOLO_GREY}] for just that"
)
_ASPECT_TOLERANCE = 1e-9  # log aspect ratios that are closer than this count as equal


def _check_antialias(value: bool | None) -> bool:
    if value is False:
        raise ValueError("it cannot be turned off")
    return True


def _check_area(bounds: Sequence[float]) -> Sequence[float]:
    if not bounds[1]:
        raise ValueError("a box needs some area")
    return bounds


_Antialias: TypeAlias = Annotated[
    bool | None, AfterValidator(_check_antialias), must_be("True: like Pillow, feedline always antialiases")
]
_Areas: TypeAlias = Annotated[
    Sequence[Annotated[Finite, Field(ge=0, le=1e6)]],
    *constrain_ranges(2),
    AfterValidator(_check_area),
    must_be("(least, most), as shares of the image's area"),
]


class Resize(Geometric):
    """Resize the image to a given size, or so that its shorter side has a given length.

    Args:
        size: (height, width) in pixels, or one int for the shorter side, which keeps the aspect ratio. With
            None, the longer side becomes `max_size`.
        interpolation: "nearest", "bilinear", "bicubic", "lanczos", an `InterpolationMode` or a Pillow constant.
        max_size: The longest that the longer side may become, in pixels. An image that would exceed it is
            scaled down to fit. `size` must then be None or one smaller int.
        antialias: Must be True or None, since resizing is always antialiased, as in Pillow.
    """

    size: Size | None
    interpolation: Interpolation = "bilinear"
    max_size: Annotated[Side, must_be("an int above size")] | None = None
    antialias: _Antialias = True

    def _check(self) -> None:
        if self.size is None:
            if self.max_size is None:
                raise TypeError("Resize: size may be None only with a max_size")
        elif self.max_size is not None and (np.size(self.size) > 1 or self.max_size <= as_pair(self.size)[0]):
            raise ValueError(
                f"Resize: max_size={self.max_size} needs one smaller number as size, not {self.size}"
            )

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        size: tuple[Lengths, Lengths]
        if self.size is None:
            limit, longer = self.max_size or 0, np.maximum(builder.height, builder.width)
            height = np.maximum(limit * builder.height // longer, 1)
            width = np.maximum(limit * builder.width // longer, 1)
            size = _check_pixel_count(height, width)
        elif np.size(self.size) > 1:
            size = as_pair(self.size)
        else:
            size = _fit_shorter_side(builder, as_pair(self.size)[0], self.max_size)
        builder.resize(*size, self.interpolation)


class RandomResize(RandomGeometric):
    """Resize the image so that its shorter side has a random length, keeping the aspect ratio.

    Args:
        min_size: The smallest length of the shorter side, in pixels.
        max_size: One more than its largest length. It must be above `min_size`.
        interpolation: "nearest", "bilinear", "bicubic", "lanczos", an `InterpolationMode` or a Pillow constant.
        antialias: Must be True or None, since resizing is always antialiased, as in Pillow.
    """

    min_size: Annotated[Side, must_be("an int above 0")]
    max_size: Annotated[Side, must_be("an int above min_size")]
    interpolation: Interpolation = "bilinear"
    antialias: _Antialias = True

    def _check(self) -> None:
        if self.max_size <= self.min_size:
            raise ValueError(
                f"RandomResize: max_size must be above min_size ({self.min_size}), not {self.max_size}"
            )

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        shorter = draws.integers(self.min_size, self.max_size)
        builder.resize(*_fit_shorter_side(builder, shorter, None), self.interpolation)


class RandomShortestSize(RandomGeometric):
    """Resize the image so that its shorter side has a length drawn from a list, keeping the aspect ratio.

    Args:
        min_size: The lengths to draw from, in pixels, or just one.
        max_size: The longest that the longer side may become, in pixels. An image that would exceed it is
            scaled down to fit. None sets no limit.
        interpolation: "nearest", "bilinear", "bicubic", "lanczos", an `InterpolationMode` or a Pillow constant.
        antialias: Must be True or None, since resizing is always antialiased, as in Pillow.
    """

    min_size: Annotated[
        Side | Annotated[Sequence[Side], Field(min_length=1)], must_be("an int above 0, or a list of them")
    ]
    max_size: Annotated[Side, must_be("an int above 0")] | None = None
    interpolation: Interpolation = "bilinear"
    antialias: _Antialias = True

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        sides = np.array(self.min_size, ndmin=1)
        factors = sides[draws.integers(0, len(sides))] / np.minimum(builder.height, builder.width)
        if self.max_size:
            factors = np.minimum(factors, self.max_size / np.maximum(builder.height, builder.width))
        builder.resize(*_scale_sides(builder, factors), self.interpolation)


class ScaleJitter(RandomGeometric):
    """Resize the image to fit inside a target size, times a random factor, keeping the aspect ratio.

    Args:
        target_size: One int for a square, or (width, height), in pixels. The width comes first, as in
            torchvision.
        scale_range: The (min, max) of the factor, both above 0.
        interpolation: "nearest", "bilinear", "bicubic", "lanczos", an `InterpolationMode` or a Pillow constant.
        antialias: Must be True or None, since resizing is always antialiased, as in Pillow.
    """

    target_size: Annotated[Size, must_be("an int above 0, or two of them: (width, height)")]
    scale_range: PositiveRange = (0.1, 2.0)
    interpolation: Interpolation = "bilinear"
    antialias: _Antialias = True

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        out_width, out_height = as_pair(self.target_size)
        fit = np.minimum(out_height / builder.height, out_width / builder.width)
        factors = fit * draws.uniform(*self.scale_range)
        builder.resize(*_scale_sides(builder, factors), self.interpolation)


class RandomResizedCrop(RandomGeometric):
    """Crop a window of random area, aspect ratio and position, and resize it to a fixed size.

    If none of ten attempts fits inside the image, it takes the largest central window of an allowed aspect
    ratio.

    Args:
        size: The size of the result: one int for a square, or (height, width), in pixels.
        scale: The (min, max) of the window's area, as a fraction of the image's.
        ratio: The (min, max) of the window's width over its height, both above 0. It is drawn on a log scale.
        interpolation: "nearest", "bilinear", "bicubic", "lanczos", an `InterpolationMode` or a Pillow constant.
        antialias: Must be True or None, since resizing is always antialiased, as in Pillow.
    """

    size: Size
    scale: _Areas = (0.08, 1.0)
    ratio: PositiveRange = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    antialias: _Antialias = True

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        rects = np.empty(len(draws), kernels.rects.RECT)
        scale, ratio = (self.scale[0], self.scale[1]), (self.ratio[0], self.ratio[1])
        log_ratio = math.log(ratio[0]), math.log(ratio[1])
        kernels.rects.draw_crops(
            rects,
            draws.streams,
            as_int64_array(builder.height),
            as_int64_array(builder.width),
            scale,
            ratio,
            log_ratio,
        )
        builder.crop(rects["top"], rects["left"], rects["height"], rects["width"])
        builder.resize(*as_pair(self.size), self.interpolation)


class Letterbox(Geometric):
    """Resize the image to fit inside a size, keeping the aspect ratio, and pad the rest. The filter is bilinear.

    Args:
        size: The size of the result: one int for a square, or (height, width), in pixels.
        fill: The border's value: a number, one for each channel, or a dict of those by "image" and "mask". The
            default is YOLO's grey, which is scaled as the pixels were if `ToTensor` or `Normalize` came first.
        align: Where the image lies in the result: "center" or "top_left".
    """

    size: Size
    fill: BorderFill = YOLO_GREY
    align: Literal["center", "top_left"] = "center"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        out_height, out_width = as_pair(self.size)
        scale = np.minimum(out_height / builder.height, out_width / builder.width)
        height, width = (
            np.rint(side * scale).clip(1).astype(np.int64) for side in (builder.height, builder.width)
        )
        builder.resize(height, width, "bilinear")
        spare = out_height - height, out_width - width
        top, left = (length // 2 for length in spare) if self.align == "center" else (0, 0)
        builder.pad(top, left, out_height, out_width, self.fill)

    def apply(self, batch: Array, drawn: Any, spec: Spec) -> Any:
        if (
            self.fill == YOLO_GREY and spec.dtype.kind == "f"
        ):  # a direct call has no earlier steps to scale it by
            raise DataError(UNKNOWN_RANGE_MESSAGE)
        return super().apply(batch, drawn, spec)


class ResizeAndCrop(RandomGeometric):
    """Resize the image to cover a size, keeping the aspect ratio, and crop what is left over.

    Args:
        size: The size of the result: one int for a square, or (height, width), in pixels.
        align: Which part to keep: "center", or "random" for a random one.
        interpolation: "nearest", "bilinear", "bicubic", "lanczos", an `InterpolationMode` or a Pillow constant.
    """

    size: Size
    align: Literal["center", "random"] = "center"
    interpolation: Interpolation = "bilinear"

    @property
    def random(self) -> bool:
        return self.align == "random"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        out_height, out_width = as_pair(self.size)
        scale = np.maximum(out_height / builder.height, out_width / builder.width)
        height, width = (np.rint(side * scale).astype(np.int64) for side in (builder.height, builder.width))
        builder.resize(*_check_pixel_count(height, width), self.interpolation)
        spare = height - out_height, width - out_width
        top, left = (draws.integers(0, length + 1) if self.random else length // 2 for length in spare)
        builder.crop(top, left, out_height, out_width)


_BATCH_RESIZES = Resize, RandomResizedCrop, Letterbox, ResizeAndCrop


class BatchChoice(RandomGeometric):
    """Resize a whole batch with one transform drawn from a list, for multi-scale training.

    Every rank draws the same one. With `fl.samplers.AspectBuckets`, it is drawn only from those whose aspect
    ratio is nearest to the bucket's.

    Args:
        transforms: The transforms to draw from, with equal probability. They are all of one class: `Resize`,
            `RandomResizedCrop`, `Letterbox` or `ResizeAndCrop`.
    """

    transforms: Annotated[Steps, must_be("a list of resizing steps")]

    def _check(self) -> None:
        kinds = {type(step) for step in self.transforms}
        if len(kinds) != 1 or not kinds <= {*_BATCH_RESIZES}:
            known = ", ".join(kind.__name__ for kind in _BATCH_RESIZES)
            raise ValueError(
                f"BatchChoice takes steps of one kind, from {known}. "
                f"Write [T.Resize((side, side)) for side in sides], not {self.transforms!r:.80}"
            )

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        if not len(draws):  # the planner is tracing it, and cannot know which size a batch will get
            unknown = np.empty(0, np.int64)
            for move in draw_moves(self.transforms[0], draws, unknown, unknown):
                builder.add(replace(move, height=unknown, width=unknown))
            return
        steps = self._find_nearest(draws._batch.aspect)
        steps[draws._draw_for_batch(len(steps))]._move(builder, draws)

    def _find_nearest(self, aspect: float | None) -> list[Any]:
        """Return the transforms whose width over height is nearest to `aspect`, or all of them if that is None."""
        if aspect is None:
            return list(self.transforms)
        sizes = (as_pair(step.size or 1) for step in self.transforms)
        gaps = [abs(math.log(width / height / aspect)) for height, width in sizes]
        max_gap = min(gaps) + _ASPECT_TOLERANCE
        return [step for step, gap in zip(self.transforms, gaps, strict=True) if gap <= max_gap]


def unwrap_batch_choice(op: object) -> object:
    """Return the first transform of a `BatchChoice`, which is of the same class as the rest, or else `op` itself."""
    return op.transforms[0] if isinstance(op, BatchChoice) else op


def _fit_shorter_side(
    builder: MoveBuilder, shorter: Lengths, max_size: int | None
) -> tuple[Lengths, Lengths]:
    """Return the size whose shorter side is `shorter`, or less if the longer would exceed `max_size`."""
    height, width = builder.height, builder.width
    longer = shorter * np.maximum(height, width) // np.minimum(height, width)
    if max_size:
        shorter = np.where(longer > max_size, np.maximum(max_size * shorter // longer, 1), shorter)
        longer = np.minimum(longer, max_size)
    is_portrait = width <= height
    return _check_pixel_count(np.where(is_portrait, longer, shorter), np.where(is_portrait, shorter, longer))


def _scale_sides(builder: MoveBuilder, factors: Array) -> tuple[Array, Array]:
    """Return each image's height and width times its factor, rounded down to at least 1."""
    height, width = ((side * factors).clip(1).astype(np.int64) for side in (builder.height, builder.width))
    return _check_pixel_count(height, width)


def _check_pixel_count(height: Array, width: Array) -> tuple[Array, Array]:
    """Return the sizes unchanged, or raise a `RowError` for the first that has too many pixels."""
    if np.any(too_large := height * width > MAX_PIXELS):
        problem = f"it would have over {MAX_PIXELS:,} pixels. Pass max_size, or leave it out"
        raise RowError(int(np.argmax(too_large)), problem)
    return height, width
