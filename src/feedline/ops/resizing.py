"""Transforms that resize: each image by itself or a whole batch to one size."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import numpy as np
from pydantic import AfterValidator, Field

from feedline import kernels
from feedline.batch.context import Draws
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec
from feedline.io.codecs import MAX_PIXELS
from feedline.ops.arguments import (
    MAX_NUMBER,
    BorderFill,
    Filter,
    Finite,
    Interpolation,
    Positive,
    PositiveRange,
    Scales,
    Side,
    Size,
    as_pair,
    choose_filter,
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


def _check_area(bounds: Sequence[float]) -> Sequence[float]:
    if not bounds[1]:
        raise ValueError("a box needs some area")
    return bounds


_Antialias: TypeAlias = Annotated[
    bool | None, AfterValidator(lambda value: value is not False), must_be("True or False")
]
_MaskInterpolation: TypeAlias = Literal["nearest", "nearest-floor"]
_Sides: TypeAlias = Annotated[
    Side | Annotated[Sequence[Side], Field(min_length=1)], must_be("an int above 0, or a list of them")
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
        interpolation: "nearest", "bilinear", "bicubic" or "lanczos" as in Pillow, or an `InterpolationMode` or
            Pillow constant for one. Or "area" or "nearest-floor", which are OpenCV's area and nearest.
        max_size: The longest that the longer side may become, in pixels. An image that would exceed it is
            scaled down to fit. `size` must then be None or one smaller int.
        antialias: Whether bilinear, bicubic and Lanczos filters widen when they shrink an image, as in Pillow.
            With False they are OpenCV's, and fine detail aliases. None means True.
        mask_interpolation: How masks are resized: "nearest" takes the pixel under each centre, and "nearest-floor"
            that under each top left corner, as OpenCV does.

    Examples:
        >>> import numpy as np
        >>> from feedline import transforms as T
        >>> T.Resize(256)(np.zeros((375, 500, 3), np.uint8)).shape
        (256, 341, 3)
    """

    size: Size | None
    interpolation: Interpolation = "bilinear"
    max_size: Annotated[Side, must_be("an int above size")] | None = None
    antialias: _Antialias = True
    mask_interpolation: _MaskInterpolation = "nearest"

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
        builder.resize(*size, *_choose_filters(self))


class RandomResize(RandomGeometric):
    """Resize the image so that its shorter side has a random length, keeping the aspect ratio.

    Args:
        min_size: The smallest length of the shorter side, in pixels.
        max_size: One more than its largest length. It must be above `min_size`.
        interpolation: The filter, as for `Resize`.
        antialias: Whether to widen the filter when shrinking, as for `Resize`.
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
        builder.resize(
            *_fit_shorter_side(builder, shorter, None), choose_filter(self.interpolation, self.antialias)
        )


class RandomShortestSize(RandomGeometric):
    """Resize the image so that its shorter side has a length drawn from a list, keeping the aspect ratio.

    Args:
        min_size: The lengths to draw from, in pixels, or just one.
        max_size: The longest that the longer side may become, in pixels. An image that would exceed it is
            scaled down to fit. None sets no limit.
        interpolation: The filter, as for `Resize`.
        antialias: Whether to widen the filter when shrinking, as for `Resize`.
    """

    min_size: _Sides
    max_size: Annotated[Side, must_be("an int above 0")] | None = None
    interpolation: Interpolation = "bilinear"
    antialias: _Antialias = True

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        sides = np.array(self.min_size, ndmin=1)
        factors = sides[draws.integers(0, len(sides))] / np.minimum(builder.height, builder.width)
        if self.max_size:
            factors = np.minimum(factors, self.max_size / np.maximum(builder.height, builder.width))
        builder.resize(*_scale_sides(builder, factors), choose_filter(self.interpolation, self.antialias))


class ScaleJitter(RandomGeometric):
    """Resize the image to fit inside a target size, times a random factor, keeping the aspect ratio.

    Args:
        target_size: One int for a square, or (width, height), in pixels. The width comes first, as in
            torchvision.
        scale_range: The (min, max) of the factor, both above 0.
        interpolation: The filter, as for `Resize`.
        antialias: Whether to widen the filter when shrinking, as for `Resize`.
    """

    target_size: Annotated[Size, must_be("an int above 0, or two of them: (width, height)")]
    scale_range: PositiveRange = (0.1, 2.0)
    interpolation: Interpolation = "bilinear"
    antialias: _Antialias = True

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        out_width, out_height = as_pair(self.target_size)
        fit = np.minimum(out_height / builder.height, out_width / builder.width)
        factors = fit * draws.uniform(*self.scale_range)
        builder.resize(*_scale_sides(builder, factors), choose_filter(self.interpolation, self.antialias))


class RandomResizedCrop(RandomGeometric):
    """Crop a window of random area, aspect ratio and position, and resize it to a fixed size.

    If none of ten attempts fits inside the image, it takes the largest central window of an allowed aspect
    ratio.

    Args:
        size: The size of the result: one int for a square, or (height, width), in pixels.
        scale: The (min, max) of the window's area, as a fraction of the image's.
        ratio: The (min, max) of the window's width over its height, both above 0. It is drawn on a log scale.
        interpolation: The filter, as for `Resize`.
        antialias: Whether to widen the filter when shrinking, as for `Resize`.
        mask_interpolation: "nearest" or "nearest-floor", as for `Resize`.

    Examples:
        >>> import numpy as np
        >>> from feedline import transforms as T
        >>> T.RandomResizedCrop(224)(np.zeros((375, 500, 3), np.uint8)).shape
        (224, 224, 3)
    """

    size: Size
    scale: _Areas = (0.08, 1.0)
    ratio: PositiveRange = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    antialias: _Antialias = True
    mask_interpolation: _MaskInterpolation = "nearest"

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
        builder.resize(*as_pair(self.size), *_choose_filters(self))


class RandomSizedCrop(RandomGeometric):
    """Crop a window of random height and position, and resize it to a fixed size.

    Args:
        size: The size of the result: one int for a square, or (height, width), in pixels.
        heights: The (min, max) of the window's height in pixels, with both ends included.
        ratio: The window's width over its height, above 0. A side that would exceed the image's is cut to that.
        interpolation: The filter, as for `Resize`.
        antialias: Whether to widen the filter when shrinking, as for `Resize`.
        mask_interpolation: "nearest" or "nearest-floor", as for `Resize`.
    """

    size: Size
    heights: Annotated[Sequence[Side], *constrain_ranges(2), must_be("(least, most), both ints above 0")]
    ratio: Annotated[Positive, Field(le=MAX_NUMBER), must_be("a number above 0")] = 1.0
    interpolation: Interpolation = "bilinear"
    antialias: _Antialias = True
    mask_interpolation: _MaskInterpolation = "nearest"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        drawn = draws.integers(self.heights[0], self.heights[1] + 1)
        height = np.minimum(drawn, builder.height)
        width = np.minimum((drawn * self.ratio).clip(1).astype(np.int64), builder.width)
        top, left = (
            draws.integers(0, builder.height - height + 1),
            draws.integers(0, builder.width - width + 1),
        )
        builder.crop(top, left, height, width)
        builder.resize(*as_pair(self.size), *_choose_filters(self))


class RandomScale(RandomGeometric):
    """Resize the image by a random factor, keeping the aspect ratio. Sides are rounded down.

    Args:
        scale: The (min, max) of the factor, both above 0.
        interpolation: The filter, as for `Resize`.
        antialias: Whether to widen the filter when shrinking, as for `Resize`.
        mask_interpolation: "nearest" or "nearest-floor", as for `Resize`.
    """

    scale: Scales
    interpolation: Interpolation = "bilinear"
    antialias: _Antialias = True
    mask_interpolation: _MaskInterpolation = "nearest"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        builder.resize(*_scale_sides(builder, draws.uniform(*self.scale)), *_choose_filters(self))


class _MaxSize(RandomGeometric):
    """Scales the image until one side reaches its length. Sides are rounded to the nearest pixel."""

    max_size: _Sides | None = None
    max_size_hw: (
        Annotated[tuple[Side | None, Side | None], must_be("(height, width), of which one may be None")]
        | None
    ) = None
    interpolation: Interpolation = "bilinear"
    antialias: _Antialias = True
    mask_interpolation: _MaskInterpolation = "nearest"

    _pick: ClassVar[np.ufunc]
    """Picks among the factors that would give each side its length."""

    @property
    def random(self) -> bool:
        return np.size(self.max_size or 0) > 1

    def _check(self) -> None:
        if bool(self.max_size) == any(self.max_size_hw or ()):
            raise ValueError(f"{type(self).__name__}: give either max_size or max_size_hw")

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        sides, choices = (builder.height, builder.width), np.array(self.max_size or 0, ndmin=1)
        lengths = self.max_size_hw or (choices[draws.integers(0, len(choices)) if self.random else 0],) * 2
        factors = [length / side for length, side in zip(lengths, sides, strict=True) if length is not None]
        factor = self._pick(factors[0], factors[-1])
        height, width = (np.rint(side * factor).clip(1).astype(np.int64) for side in sides)
        builder.resize(*_check_pixel_count(height, width), *_choose_filters(self))


class LongestMaxSize(_MaxSize):
    """Resize the image so that its longer side has a given length, or so that it just fits inside a size.

    Args:
        max_size: The length in pixels, or a list of lengths to draw from.
        max_size_hw: In its place, the (height, width) to fit inside. One of them may be None.
        interpolation: The filter, as for `Resize`.
        antialias: Whether to widen the filter when shrinking, as for `Resize`.
        mask_interpolation: "nearest" or "nearest-floor", as for `Resize`.
    """

    _pick = np.minimum


class SmallestMaxSize(_MaxSize):
    """Resize the image so that its shorter side has a given length, or so that it just covers a size.

    Args:
        max_size: The length in pixels, or a list of lengths to draw from.
        max_size_hw: In its place, the (height, width) to cover. One of them may be None.
        interpolation: The filter, as for `Resize`.
        antialias: Whether to widen the filter when shrinking, as for `Resize`.
        mask_interpolation: "nearest" or "nearest-floor", as for `Resize`.
    """

    _pick = np.maximum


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
        # A direct call has no earlier steps to scale it by.
        if self.fill == YOLO_GREY and spec.dtype.kind == "f":
            raise DataError(UNKNOWN_RANGE_MESSAGE)
        return super().apply(batch, drawn, spec)


class ResizeAndCrop(RandomGeometric):
    """Resize the image to cover a size, keeping the aspect ratio, and crop what is left over.

    Args:
        size: The size of the result: one int for a square, or (height, width), in pixels.
        align: Which part to keep: "center", or "random" for a random one.
        interpolation: The filter, as for `Resize`.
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


def _choose_filters(
    op: Resize | RandomResizedCrop | RandomSizedCrop | RandomScale | _MaxSize,
) -> tuple[Filter, Filter]:
    """Return a transform's filters for images and for masks."""
    return choose_filter(op.interpolation, op.antialias), op.mask_interpolation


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
