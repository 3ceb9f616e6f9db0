"""Padding, cropping, flipping and quarter turns."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from feedline import kernels
from feedline.batch.context import Draws
from feedline.batch.objects import Annotations
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes, resized
from feedline.ops.arguments import (
    BorderFill,
    Count,
    Fraction,
    FromZero,
    Padding,
    PaddingMode,
    Side,
    Size,
    fill_for,
    meaning,
    pair,
    range_of,
)
from feedline.ops.geometric import Geometric, RandomGeometric
from feedline.ops.image import Lengths, as_hwc, check_color, from_hwc, height_and_width, require_image
from feedline.ops.moves import MoveBuilder, at_least
from feedline.ops.transform import Transform
from feedline.ops.value import TakesP

_MAX_ATTEMPTS = 10


def _margins(padding: int | Sequence[int] | None) -> tuple[int, int, int, int]:
    sides = tuple(padding) if isinstance(padding, Sequence) else (padding or 0,)
    left, top, right, bottom = sides * (4 // len(sides))
    return left, top, right, bottom


def _centred(length: Lengths, window: int) -> Any:
    """Where a window starts in the middle of `length`. Halves go to the even side, as in torchvision."""
    return np.rint((length - window) / 2).astype(np.int64)


class Pad(Geometric):
    """Add a border: one width for all sides, (horizontal, vertical), or (left, top, right, bottom)."""

    padding: Padding
    fill: BorderFill = 0
    padding_mode: PaddingMode = "constant"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        left, top, right, bottom = _margins(self.padding)
        builder.pad(
            top,
            left,
            top + builder.height + bottom,
            left + builder.width + right,
            self.fill,
            self.padding_mode,
        )


class PadTo(Geometric):
    """Pad on the right and below: to at least `size`, and then to a multiple of `multiple`."""

    size: Size | None = None
    multiple: Side | None = None
    fill: BorderFill = 0

    def _check(self) -> None:
        if self.size is None and self.multiple is None:
            raise ValueError("PadTo: give size, multiple or both")

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        (tall, wide), step = pair(self.size or 1), self.multiple or 1
        height, width = at_least(builder.height, tall), at_least(builder.width, wide)
        builder.pad(0, 0, height + -height % step, width + -width % step, self.fill)


class RandomCrop(RandomGeometric):
    """Keep a window at a random place, after any padding. `pad_if_needed` pads small images further.

    With `max_class_share` it draws up to ten times, until no class of the mask has more of the window than that.
    """

    size: Size
    padding: Padding | None = None
    pad_if_needed: bool = False
    fill: BorderFill = 0
    padding_mode: PaddingMode = "constant"
    max_class_share: Fraction | None = None

    @property
    def _looks_at(self) -> Literal["mask"] | None:
        return None if self.max_class_share is None else "mask"

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        check_color("fill", fill_for("image", self.fill) or 0, spec)
        (height, width, _), (tall, wide) = image_axes(Pad(self.padding or 0).spec(spec)), pair(self.size)
        if not self.pad_if_needed and ((height or tall) < tall or (width or wide) < wide):
            raise DataError(
                f"the image is {height or '?'}x{width or '?'}{' with its padding' * bool(self.padding)}, "
                f"too small for {tall}x{wide}. Resize it first, or pass pad_if_needed=True"
            )
        return super().spec(spec)

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        corners = self._attempts(builder, draws)
        if not (self._looks_at and len(draws)):
            builder.crop(*corners[0], *pair(self.size))
        elif draws._chosen is None:
            raise ValueError(f"{self!r} needs a mask to look at. Declare one with with_targets")
        else:
            top, left = np.array(corners)[draws._chosen, :, np.arange(len(draws))].T
            builder.crop(top, left, *pair(self.size))

    def _attempts(self, builder: MoveBuilder, draws: Draws) -> list[tuple[Array, Array]]:
        """Pad the frame, and draw the top and left of each window that may be kept."""
        (left, top, right, bottom), (tall, wide) = _margins(self.padding), pair(self.size)
        height, width = top + builder.height + bottom, left + builder.width + right
        if self.padding and self.pad_if_needed and self.padding_mode in ("reflect", "symmetric"):
            builder.pad(top, left, height, width, self.fill, self.padding_mode)  # which the next one mirrors
            top = left = 0
        down, across = (
            (at_least(tall - height, 0), at_least(wide - width, 0)) if self.pad_if_needed else (0, 0)
        )
        if self.padding or self.pad_if_needed:
            builder.pad(
                top + down, left + across, height + 2 * down, width + 2 * across, self.fill, self.padding_mode
            )
        return [
            (draws.integers(0, builder.height - tall + 1), draws.integers(0, builder.width - wide + 1))
            for _ in range(_MAX_ATTEMPTS if self._looks_at else 1)
        ]


class RandomIoUCrop(RandomGeometric):
    """SSD's crop: a window whose IoU with some box reaches a threshold from `sampler_options`, where 1 means no crop.

    Objects whose centre is outside the window are removed.
    """

    min_scale: Fraction = 0.3
    max_scale: Fraction = 1.0
    min_aspect_ratio: FromZero = 0.5
    max_aspect_ratio: FromZero = 2.0
    sampler_options: (
        Annotated[Sequence[FromZero], Field(min_length=1), meaning("a list of numbers from 0")] | None
    ) = None
    trials: Annotated[Count, Field(le=1000), meaning("an int from 1 to 1000")] = 40

    def _check(self) -> None:
        if self.min_scale > self.max_scale or self.min_aspect_ratio > self.max_aspect_ratio:
            raise ValueError(f"{self!r}: a min is above its max")

    @property
    def _looks_at(self) -> Literal["objects"]:
        return "objects"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        if (windows := draws._chosen) is None and len(draws):
            raise ValueError(f"{self!r} needs objects to look at. Map it over a dataset that has some")
        builder.crop(*(np.empty((0, 4), np.int64) if windows is None else windows).T.copy())

    def _windows(self, objects: Annotations, draws: Draws) -> tuple[Array, Array]:
        """The top, left, height and width for each image, and whether each object stays."""
        windows, kept = (
            np.hstack([np.zeros_like(objects.sizes), objects.sizes]),
            np.ones(len(objects.boxes), bool),
        )
        thresholds = np.array(self.sampler_options or (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1), np.float64)
        limits = self.min_scale, self.max_scale, self.min_aspect_ratio, self.max_aspect_ratio
        kernels.objects.draw_windows(
            windows, kept, draws.streams, objects.boxes, objects.starts, thresholds, limits, self.trials
        )
        return windows, kept


class RandomZoomOut(RandomGeometric, TakesP):
    """With probability `prob`, put the image at a random place on a canvas that is `side_range` times as large."""

    fill: BorderFill = 0
    side_range: Annotated[
        Sequence[Annotated[float, Field(ge=1, le=100)]],
        *range_of(2),
        meaning("(least, most), both from 1 to 100"),
    ] = (1.0, 4.0)
    prob: Fraction = 0.5

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        zoom = np.where(draws.chance(self.prob), draws.uniform(*self.side_range), 1)
        height, width = ((side * zoom).astype(np.int64) for side in (builder.height, builder.width))
        top, left = (
            (room * draws.uniform()).astype(np.int64)
            for room in (height - builder.height, width - builder.width)
        )
        builder.pad(top, left, height, width, self.fill)


class CenterCrop(Geometric):
    """Keep the middle. A smaller image is padded with zeros.

    An odd margin is split as in torchvision, or with `round_down` as by Hugging Face's processors.
    """

    size: Size
    round_down: bool = False

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        tall, wide = pair(self.size)
        height, width = at_least(builder.height, tall), at_least(builder.width, wide)
        builder.pad((height - builder.height) // 2, (width - builder.width) // 2, height, width, None)
        if self.round_down:
            builder.crop((height - tall) // 2, (width - wide) // 2, tall, wide)
        else:
            builder.crop(_centred(height, tall), _centred(width, wide), tall, wide)


class RandomHorizontalFlip(RandomGeometric, TakesP):
    """Swap left and right, with probability `prob`."""

    prob: Fraction = 0.5

    _mirrors = True

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        builder.flip(draws.chance(self.prob), vertical=False)


class RandomVerticalFlip(RandomGeometric, TakesP):
    """Swap top and bottom, with probability `prob`."""

    prob: Fraction = 0.5

    _mirrors = True

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        builder.flip(draws.chance(self.prob), vertical=True)


class RandomRotate90(RandomGeometric, TakesP):
    """With probability `prob`, make 0 to 3 quarter turns anticlockwise, each as likely as another."""

    prob: Fraction = 1.0

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        turns = draws.chance(self.prob) * draws.integers(0, 4)
        builder.flip((turns == 1) | (turns == 2), vertical=False)
        builder.flip(turns >= 2, vertical=True)
        builder.transpose(turns % 2 == 1)


class FiveCrop(Transform):
    """Five outputs: top left, top right, bottom left, bottom right and the centre."""

    size: Size

    def spec(self, spec: Spec) -> tuple[Spec, ...]:
        require_image(spec)
        (height, width, _), (tall, wide) = image_axes(spec), pair(self.size)
        if (height or tall) < tall or (width or wide) < wide:
            raise DataError(f"the image is {spec}, too small for {tall}x{wide}. Resize it first")
        return (resized(spec, tall, wide),) * 5

    def apply(self, batch: Array, drawn: None, spec: Spec) -> tuple[Array, ...]:
        (height, width), (tall, wide) = height_and_width(spec), pair(self.size)
        corners = [(top, left) for top in (0, height - tall) for left in (0, width - wide)]
        return tuple(
            from_hwc(as_hwc(batch, spec)[:, top : top + tall, left : left + wide], spec)
            for top, left in [*corners, (_centred(height, tall), _centred(width, wide))]
        )


class TenCrop(Transform):
    """Ten outputs: `FiveCrop` of the image, then of its mirror image."""

    size: Size
    vertical_flip: bool = False

    def spec(self, spec: Spec) -> tuple[Spec, ...]:
        return FiveCrop(self.size).spec(spec) * 2

    def apply(self, batch: Array, drawn: None, spec: Spec) -> tuple[Array, ...]:
        mirrored = from_hwc(np.flip(as_hwc(batch, spec), 1 if self.vertical_flip else 2), spec)
        five = FiveCrop(self.size)
        return five.apply(batch, None, spec) + five.apply(mirrored, None, spec)
