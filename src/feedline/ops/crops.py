"""Transforms that pad, crop, flip and make quarter turns. They copy pixels, and never blend them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import Field

from feedline.batch.context import Draws
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec, image_axes, resize_spec
from feedline.ops.arguments import (
    MAX_SIDE_PIXELS,
    BorderFill,
    Fraction,
    Padding,
    PaddingMode,
    Size,
    as_pair,
    constrain_ranges,
    get_fill,
    must_be,
)
from feedline.ops.geometric import Geometric, RandomGeometric
from feedline.ops.image import Lengths, as_hwc, check_color, from_hwc, get_image_size, require_image
from feedline.ops.moves import MoveBuilder, clamp_min
from feedline.ops.transform import Transform
from feedline.ops.value import TakesP

_MAX_ATTEMPTS = 10  # windows that RandomCrop tries for max_class_share
_Offset: TypeAlias = Annotated[int, Field(ge=0, le=MAX_SIDE_PIXELS), must_be("an int from 0")]
Alignment: TypeAlias = Literal["top_left", "top_right", "bottom_left", "bottom_right", "center", "random"]


class Pad(Geometric):
    """Add a border around the image.

    Args:
        padding: The border's width in pixels, from 0: one int for all sides, (horizontal, vertical), or
            (left, top, right, bottom).
        fill: The border's value: a number, one for each channel, or a dict of those by "image" and "mask".
        padding_mode: "constant" for `fill`, "edge" to repeat the last pixel, "reflect" to mirror the image
            without repeating that pixel, or "symmetric" to mirror it with that pixel.
    """

    padding: Padding
    fill: BorderFill = 0
    padding_mode: PaddingMode = "constant"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        left, top, right, bottom = _expand_padding(self.padding)
        height, width = top + builder.height + bottom, left + builder.width + right
        builder.pad(top, left, height, width, self.fill, self.padding_mode)


class PadTo(RandomGeometric):
    """Pad the image up to a size or to a multiple. It never crops.

    Args:
        size: The smallest size of the result: one int for a square, or (height, width), in pixels.
        multiple: Each side is then rounded up to a multiple of this many pixels: one int, or (height, width).
            Give this, `size` or both.
        fill: The border's value: a number, one for each channel, or a dict of those by "image" and "mask".
        padding_mode: "constant", "edge", "reflect" or "symmetric", as for `Pad`.
        align: Where the image lies in the result: "top_left", "top_right", "bottom_left", "bottom_right",
            "center" or "random".
    """

    size: Size | None = None
    multiple: Size | None = None
    fill: BorderFill = 0
    padding_mode: PaddingMode = "constant"
    align: Alignment = "top_left"

    @property
    def random(self) -> bool:
        return self.align == "random"

    def _check(self) -> None:
        if self.size is None and self.multiple is None:
            raise ValueError("PadTo: give size, multiple or both")

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        (min_height, min_width), (rows, columns) = as_pair(self.size or 1), as_pair(self.multiple or 1)
        height, width = clamp_min(builder.height, min_height), clamp_min(builder.width, min_width)
        height, width = height + -height % rows, width + -width % columns
        top = self._place(height - builder.height, "bottom", draws)
        left = self._place(width - builder.width, "right", draws)
        builder.pad(top, left, height, width, self.fill, self.padding_mode)

    def _place(self, spare: Lengths, far_side: str, draws: Draws) -> Lengths:
        """Return how much of the spare room along one axis comes before the image."""
        if self.random:
            return draws.integers(0, spare + 1)
        return spare // 2 if self.align == "center" else spare if far_side in self.align else 0


class RandomZoomOut(RandomGeometric, TakesP):
    """Zoom out at random, by putting the image at a random position on a larger canvas, as SSD does.

    Args:
        fill: The canvas's value: a number, one for each channel, or a dict of those by "image" and "mask".
        side_range: The (min, max) of the canvas's sides, as multiples of the image's. From 1 to 100.
        prob: The probability of zooming out, from 0 to 1. Also spelled `p`.
    """

    fill: BorderFill = 0
    side_range: Annotated[
        Sequence[Annotated[float, Field(ge=1, le=100)]],
        *constrain_ranges(2),
        must_be("(least, most), both from 1 to 100"),
    ] = (1.0, 4.0)
    prob: Fraction = 0.5

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        zoom = np.where(draws.chance(self.prob), draws.uniform(*self.side_range), 1)
        height, width = ((side * zoom).astype(np.int64) for side in (builder.height, builder.width))
        top = ((height - builder.height) * draws.uniform()).astype(np.int64)
        left = ((width - builder.width) * draws.uniform()).astype(np.int64)
        builder.pad(top, left, height, width, self.fill)


class CenterCrop(Geometric):
    """Crop the centre of the image. One that is smaller than `size` is padded with zeros.

    Args:
        size: The size of the result: one int for a square, or (height, width), in pixels.
        round_down: Whether an offset that falls on half a pixel is rounded down, as by Hugging Face's image
            processors. Otherwise it is rounded to even, as in torchvision.
    """

    size: Size
    round_down: bool = False

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        crop_height, crop_width = as_pair(self.size)
        height, width = clamp_min(builder.height, crop_height), clamp_min(builder.width, crop_width)
        builder.pad((height - builder.height) // 2, (width - builder.width) // 2, height, width, None)
        if self.round_down:
            top, left = (height - crop_height) // 2, (width - crop_width) // 2
        else:
            top, left = _center_offset(height, crop_height), _center_offset(width, crop_width)
        builder.crop(top, left, crop_height, crop_width)


class RandomCrop(RandomGeometric):
    """Crop a window of a fixed size at a random position, after any padding.

    Args:
        size: The window's size: one int for a square, or (height, width), in pixels.
        padding: A border to add first, in pixels: one int for all sides, (horizontal, vertical), or
            (left, top, right, bottom).
        pad_if_needed: Whether to pad an image that is still too small, on both sides by what it lacks.
            Otherwise such an image is an error.
        fill: The border's value: a number, one for each channel, or a dict of those by "image" and "mask".
        padding_mode: "constant", "edge", "reflect" or "symmetric", as for `Pad`.
        max_class_share: The largest fraction of the window that one class of the mask may cover, from 0 to 1.
            Up to ten windows are drawn, and the last is kept if none passes. Pixels of the mask's `fill` do not
            count, unless that is 0. It needs a Dataset with a mask.
    """

    size: Size
    padding: Padding | None = None
    pad_if_needed: bool = False
    fill: BorderFill = 0
    padding_mode: PaddingMode = "constant"
    max_class_share: Fraction | None = None

    @property
    def _reference_kind(self) -> Literal["mask"] | None:
        return None if self.max_class_share is None else "mask"

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        check_color("fill", get_fill("image", self.fill) or 0, spec)
        padded = Pad(self.padding or 0).spec(spec)
        if not self.pad_if_needed and _is_smaller(padded, self.size):
            height, width, _ = image_axes(padded)
            crop_height, crop_width = as_pair(self.size)
            raise DataError(
                f"the image is {height or '?'}x{width or '?'}{' with its padding' if self.padding else ''}, "
                f"too small for {crop_height}x{crop_width}. Resize it first, or pass pad_if_needed=True"
            )
        return super().spec(spec)

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        corners = self._draw_candidates(builder, draws)
        if not (self._reference_kind and len(draws)):
            builder.crop(*corners[0], *as_pair(self.size))
        elif draws._chosen is None:
            raise ValueError(f"{self!r} needs a mask to look at. Declare one with with_targets")
        else:
            top, left = np.array(corners)[draws._chosen, :, np.arange(len(draws))].T
            builder.crop(top, left, *as_pair(self.size))

    def _draw_candidates(self, builder: MoveBuilder, draws: Draws) -> list[tuple[Array, Array]]:
        """Add the padding to `builder`, and draw the (top, left) of each candidate window."""
        crop_height, crop_width = as_pair(self.size)
        left, top, right, bottom = _expand_padding(self.padding)
        height, width = top + builder.height + bottom, left + builder.width + right
        if self.padding and self.pad_if_needed and self.padding_mode in ("reflect", "symmetric"):
            # The second padding mirrors the first, so the two cannot be one move.
            builder.pad(top, left, height, width, self.fill, self.padding_mode)
            top = left = 0
        if self.pad_if_needed:
            extra_y, extra_x = clamp_min(crop_height - height, 0), clamp_min(crop_width - width, 0)
            height, width = height + 2 * extra_y, width + 2 * extra_x
            builder.pad(top + extra_y, left + extra_x, height, width, self.fill, self.padding_mode)
        elif self.padding:
            builder.pad(top, left, height, width, self.fill, self.padding_mode)
        top_limit, left_limit = builder.height - crop_height + 1, builder.width - crop_width + 1
        count = _MAX_ATTEMPTS if self._reference_kind else 1
        return [(draws.integers(0, top_limit), draws.integers(0, left_limit)) for _ in range(count)]


class Crop(Geometric):
    """Crop a fixed window. An image that does not hold all of it is an error.

    Args:
        size: The window's size: one int for a square, or (height, width), in pixels.
        top: The window's first row, from 0. None centres it, rounding down.
        left: The same for its first column.
    """

    size: Size
    top: _Offset | None = None
    left: _Offset | None = None

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        height, width = as_pair(self.size)
        if np.any(
            cut := (builder.height < (self.top or 0) + height) | (builder.width < (self.left or 0) + width)
        ):
            raise RowError(int(np.argmax(cut)), "the window reaches beyond it. Pad or resize it first")
        top = (builder.height - height) // 2 if self.top is None else self.top
        builder.crop(top, (builder.width - width) // 2 if self.left is None else self.left, height, width)


class FiveCrop(Transform):
    """Crop the four corners and the centre of the image.

    The five outputs are top left, top right, bottom left, bottom right and centre. Name them with
    `output_columns` in `map`.

    Args:
        size: The size of each crop: one int for a square, or (height, width), in pixels. It must fit inside the
            image.
    """

    size: Size

    def spec(self, spec: Spec) -> tuple[Spec, ...]:
        require_image(spec)
        height, width = as_pair(self.size)
        if _is_smaller(spec, self.size):
            raise DataError(f"the image is {spec}, too small for {height}x{width}. Resize it first")
        return (resize_spec(spec, height, width),) * 5

    def apply(self, batch: Array, drawn: None, spec: Spec) -> tuple[Array, ...]:
        height, width = get_image_size(spec)
        crop_height, crop_width = as_pair(self.size)
        corners = [(top, left) for top in (0, height - crop_height) for left in (0, width - crop_width)]
        center = _center_offset(height, crop_height), _center_offset(width, crop_width)
        return tuple(
            from_hwc(as_hwc(batch, spec)[:, top : top + crop_height, left : left + crop_width], spec)
            for top, left in [*corners, center]
        )


class TenCrop(Transform):
    """Crop the four corners and the centre of the image, and then of the flipped image.

    Each half of the ten outputs is in the order of `FiveCrop`. Name them with `output_columns` in `map`.

    Args:
        size: The size of each crop: one int for a square, or (height, width), in pixels. It must fit inside the
            image.
        vertical_flip: Whether to flip from top to bottom, instead of from left to right.
    """

    size: Size
    vertical_flip: bool = False

    def spec(self, spec: Spec) -> tuple[Spec, ...]:
        return FiveCrop(self.size).spec(spec) * 2

    def apply(self, batch: Array, drawn: None, spec: Spec) -> tuple[Array, ...]:
        mirrored = from_hwc(np.flip(as_hwc(batch, spec), 1 if self.vertical_flip else 2), spec)
        five = FiveCrop(self.size)
        return five.apply(batch, None, spec) + five.apply(mirrored, None, spec)


class RandomHorizontalFlip(RandomGeometric, TakesP):
    """Flip the image from left to right, at random.

    Args:
        prob: The probability of flipping, from 0 to 1. Also spelled `p`.
    """

    prob: Fraction = 0.5

    _can_mirror = True

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        builder.flip(draws.chance(self.prob), vertical=False)


class RandomVerticalFlip(RandomGeometric, TakesP):
    """Flip the image from top to bottom, at random.

    Args:
        prob: The probability of flipping, from 0 to 1. Also spelled `p`.
    """

    prob: Fraction = 0.5

    _can_mirror = True

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        builder.flip(draws.chance(self.prob), vertical=True)


class RandomRotate90(RandomGeometric, TakesP):
    """Rotate the image by 0, 90, 180 or 270 degrees, with equal probability.

    A quarter turn swaps the height and width, so images that are not square come out in two sizes.

    Args:
        prob: The probability of drawing an angle at all, from 0 to 1. Also spelled `p`.
    """

    prob: Fraction = 1.0

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        turns = draws.chance(self.prob) * draws.integers(0, 4)
        builder.flip((turns == 1) | (turns == 2), vertical=False)
        builder.flip(turns >= 2, vertical=True)
        builder.transpose(turns % 2 == 1)


class RandomTranspose(RandomGeometric, TakesP):
    """Swap the image's rows and columns at random, which mirrors it in its diagonal.

    Args:
        prob: The probability of transposing, from 0 to 1. Also spelled `p`.
    """

    prob: Fraction = 0.5

    _can_mirror = True

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        builder.transpose(draws.chance(self.prob))


def _expand_padding(padding: int | Sequence[int] | None) -> tuple[int, int, int, int]:
    """Return a `padding` argument as (left, top, right, bottom)."""
    sides = tuple(padding) if isinstance(padding, Sequence) else (padding or 0,)
    left, top, right, bottom = sides * (4 // len(sides))
    return left, top, right, bottom


def _center_offset(length: Lengths, window: int) -> Any:
    """Return where a window starts in the middle of `length`. Halves round to even, as in torchvision."""
    return np.rint((length - window) / 2).astype(np.int64)


def _is_smaller(spec: Spec, size: int | Sequence[int]) -> bool:
    """Whether the image's height or width is known to be less than that of `size`."""
    sides = zip(image_axes(spec)[:2], as_pair(size), strict=True)
    return any(side is not None and side < needed for side, needed in sides)
