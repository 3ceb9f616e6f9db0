"""Padding, cropping and flipping."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.batch.draws import Draws
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes, resized
from feedline.steps.arguments import ByChannel, Fraction, Padding, PaddingMode, Size, pair
from feedline.steps.names import built_in
from feedline.steps.transform import Transform
from feedline.transforms.geometry.frame import Frame, Lengths, Margins, at_least_zero
from feedline.transforms.image import (
    Geometric,
    RandomGeometric,
    as_hwc,
    colour,
    from_hwc,
    require_image,
    size_of,
)


def _margins(padding: int | Sequence[int] | None) -> tuple[int, int, int, int]:
    sides = tuple(padding) if isinstance(padding, Sequence) else (padding or 0,)
    left, top, right, bottom = sides * (4 // len(sides))
    return left, top, right, bottom


def _padded(spec: Spec, padding: int | Sequence[int] | None) -> Spec:
    left, top, right, bottom = _margins(padding)
    height, width, _ = image_axes(spec)
    return resized(spec, height and top + height + bottom, width and left + width + right)


@built_in
class Pad(Geometric):
    """Add a border: one width for all sides, (horizontal, vertical), or (left, top, right, bottom)."""

    padding: Padding
    fill: ByChannel = 0
    padding_mode: PaddingMode = "constant"

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        colour("fill", self.fill, spec)
        return _padded(spec, self.padding)

    def _paddings(self, spec: Spec) -> int:
        return 1

    def _move(self, frame: Frame, drawn: None) -> None:
        frame.pad(_margins(self.padding), self.fill, self.padding_mode)


@built_in
class RandomCrop(RandomGeometric):
    """Keep a window at a random place, after any padding. `pad_if_needed` pads small images further."""

    size: Size
    padding: Padding | None = None
    pad_if_needed: bool = False
    fill: ByChannel = 0
    padding_mode: PaddingMode = "constant"

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        colour("fill", self.fill, spec)
        height, width, _ = image_axes(_padded(spec, self.padding))
        tall, wide = pair(self.size)
        if not self.pad_if_needed and ((height or tall) < tall or (width or wide) < wide):
            raise DataError(
                f"the image is {height or '?'}x{width or '?'}{' with its padding' * bool(self.padding)}, "
                f"too small for {tall}x{wide}. Resize it first, or pass pad_if_needed=True"
            )
        return resized(spec, tall, wide)

    def _paddings(self, spec: Spec) -> int:
        return len(self._borders(1, 1))

    def _borders(self, height: Lengths, width: Lengths) -> list[Margins]:
        left, top, right, bottom = given = _margins(self.padding)
        if not self.pad_if_needed:
            return [given] if any(given) else []
        tall, wide = pair(self.size)
        down, across = at_least_zero(tall - height - top - bottom), at_least_zero(wide - width - left - right)
        if any(given) and self.padding_mode in ("reflect", "symmetric"):  # the second mirrors the first
            return [given, (across, down, across, down)]
        return [(left + across, top + down, right + across, bottom + down)]

    def _draw(self, draws: Draws, height: Lengths, width: Lengths) -> tuple[Array, Array]:
        for left, top, right, bottom in self._borders(height, width):
            height, width = top + height + bottom, left + width + right
        tall, wide = pair(self.size)
        return draws.integers(0, height - tall + 1), draws.integers(0, width - wide + 1)

    def _move(self, frame: Frame, drawn: tuple[Array, Array]) -> None:
        for margins in self._borders(frame.height, frame.width):
            frame.pad(margins, self.fill, self.padding_mode)
        frame.crop(*drawn, *pair(self.size))


def centred(length: Lengths, window: int) -> Any:
    """Where a window starts in the middle of `length`. Halves go to the even side, as in torchvision."""
    return np.rint((length - window) / 2).astype(np.int64)


@built_in
class CenterCrop(Geometric):
    """Keep the middle. A smaller image is padded with zeros."""

    size: Size

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        return resized(spec, *pair(self.size))

    def _paddings(self, spec: Spec) -> int:
        (height, width, _), (tall, wide) = image_axes(spec), pair(self.size)
        return int((height or 0) < tall or (width or 0) < wide)

    def _move(self, frame: Frame, drawn: None) -> None:
        tall, wide = pair(self.size)
        down, across = at_least_zero(tall - frame.height), at_least_zero(wide - frame.width)
        if np.any(down) or np.any(across):
            frame.pad((across // 2, down // 2, (across + 1) // 2, (down + 1) // 2), 0, "constant")
        frame.crop(centred(frame.height, tall), centred(frame.width, wide), tall, wide)


class _RandomFlip(RandomGeometric):
    prob: Fraction = 0.5

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        return spec

    def _draw(self, draws: Draws, height: Lengths, width: Lengths) -> Array:
        return draws.chance(self.prob)


@built_in
class RandomHorizontalFlip(_RandomFlip):
    """Swap left and right, with probability `prob`."""

    def _move(self, frame: Frame, drawn: Array) -> None:
        frame.flip(drawn, vertical=False)


@built_in
class RandomVerticalFlip(_RandomFlip):
    """Swap top and bottom, with probability `prob`."""

    def _move(self, frame: Frame, drawn: Array) -> None:
        frame.flip(drawn, vertical=True)


@built_in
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
        (height, width), (tall, wide) = size_of(spec), pair(self.size)
        corners = [(top, left) for top in (0, height - tall) for left in (0, width - wide)]
        return tuple(
            from_hwc(as_hwc(batch, spec)[:, top : top + tall, left : left + wide], spec)
            for top, left in [*corners, (centred(height, tall), centred(width, wide))]
        )


@built_in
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
