"""Crops whose window is chosen by the image's objects or its mask."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from feedline import kernels
from feedline.batch.column import Column, image_sizes
from feedline.batch.context import Draws
from feedline.batch.objects import Annotations, starts_to_counts
from feedline.core.errors import RowError
from feedline.core.spec import Array
from feedline.ops.arguments import Count, Fraction, NonNegative, Size, as_pair, must_be
from feedline.ops.geometric import RandomGeometric
from feedline.ops.moves import MoveBuilder

_IOU_THRESHOLDS = 0, 0.1, 0.3, 0.5, 0.7, 0.9, 1


class TargetCrop(RandomGeometric):
    """A crop whose window is chosen once, from the target of its `_reference_kind`, for every column."""

    @abstractmethod
    def _choose_windows(self, column: Column, draws: Draws) -> tuple[Array, Column]:
        """Draw a (top, left, height, width) for each row of the target. Also return the target, less what is lost."""

    def _get_windows(self, draws: Draws) -> Array:
        """Return the chosen tops, lefts, heights and widths."""
        if (windows := draws._chosen) is None and len(draws):
            target = "a mask" if self._reference_kind == "mask" else "objects"
            raise ValueError(f"{self!r} needs {target} to look at. Map it over a dataset that has that")
        return (np.empty((0, 4), np.int64) if windows is None else windows).T.copy()

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        builder.crop(*self._get_windows(draws))


class RandomIoUCrop(TargetCrop):
    """Crop a random window that overlaps some object's box enough, as SSD does.

    Objects whose centre is outside the window are removed. An image with no objects is left as it is.

    Args:
        min_scale: The smallest height and width of the window, as fractions of the image's. From 0 to 1.
        max_scale: The largest such fraction, from `min_scale` to 1.
        min_aspect_ratio: The smallest width over height of the window, from 0.
        max_aspect_ratio: The largest width over height, from `min_aspect_ratio`.
        sampler_options: Thresholds, of which one is drawn: the window's IoU with some box must reach it. One of
            1 or more means no crop. None means (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1).
        trials: How many windows to try before another threshold is drawn, from 1 to 1000.
    """

    min_scale: Fraction = 0.3
    max_scale: Fraction = 1.0
    min_aspect_ratio: NonNegative = 0.5
    max_aspect_ratio: NonNegative = 2.0
    sampler_options: (
        Annotated[Sequence[NonNegative], Field(min_length=1), must_be("a list of numbers from 0")] | None
    ) = None
    trials: Annotated[Count, Field(le=1000), must_be("an int from 1 to 1000")] = 40

    def _check(self) -> None:
        if self.min_scale > self.max_scale or self.min_aspect_ratio > self.max_aspect_ratio:
            raise ValueError(f"{self!r}: a min is above its max")

    @property
    def _reference_kind(self) -> Literal["objects"]:
        return "objects"

    def _choose_windows(self, column: Column, draws: Draws) -> tuple[Array, Column]:
        objects = column.values
        assert isinstance(objects, Annotations)
        windows = np.hstack([np.zeros_like(objects.sizes), objects.sizes])
        kept = np.ones(len(objects.boxes), bool)
        thresholds = np.array(self.sampler_options or _IOU_THRESHOLDS, np.float64)
        limits = self.min_scale, self.max_scale, self.min_aspect_ratio, self.max_aspect_ratio
        kernels.objects.draw_iou_crops(
            windows, kept, draws.streams, objects.boxes, objects.starts, thresholds, limits, self.trials
        )
        return windows, Column(objects.keep(kept))


class RandomBoxSafeCrop(TargetCrop):
    """Crop a random window that holds every box. Each of its sides lies anywhere between the boxes and the edge.

    Args:
        erosion: How much of the width and height of the boxes' hull may be cut off if there are several, from 0
            to 1. An image with no objects loses up to this fraction of its sides.
    """

    erosion: Fraction = 0.0

    @property
    def _reference_kind(self) -> Literal["objects"]:
        return "objects"

    def _choose_windows(self, column: Column, draws: Draws) -> tuple[Array, Column]:
        objects = column.values
        assert isinstance(objects, Annotations)
        sizes, counts = objects.sizes, starts_to_counts(objects.starts)[:, None]
        low, high = sizes.astype(np.float64), np.zeros(sizes.shape)
        np.minimum.at(low, objects.owners, objects.boxes[:, 1::-1])
        np.maximum.at(high, objects.owners, objects.boxes[:, :1:-1])
        eroded = (high - low) * (self.erosion / 2) * (counts > 1)
        first, second = (np.column_stack([draws.uniform(), draws.uniform()]) for _ in range(2))
        starts = ((low + eroded) * first).astype(np.int64)
        stops = (sizes - (sizes - high + eroded) * second).astype(np.int64)
        around = np.hstack([starts, (stops - starts).clip(1)])

        least = (sizes[:, 0] * (1 - self.erosion)).astype(np.int64).clip(1)
        heights = least + draws.integers(0, sizes[:, 0] - least + 1)
        sides = np.column_stack([heights, (heights * sizes[:, 1] // sizes[:, 0]).clip(1)])
        anywhere = np.hstack([((sizes - sides + 1) * first).astype(np.int64), sides])
        return np.where((counts > 0) & (self.erosion < 1), around, anywhere), column


class RandomForegroundCrop(TargetCrop):
    """Crop a window of a fixed size that holds a random pixel of the mask's foreground, or any window if it has none.

    Args:
        size: The window's size: one int for a square, or (height, width), in pixels. It must fit inside the image.
        background: The classes that are not foreground.
    """

    size: Size
    background: Annotated[Sequence[int], must_be("a list of classes")] = (0,)

    @property
    def _reference_kind(self) -> Literal["mask"]:
        return "mask"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        top, left, _, _ = self._get_windows(draws)
        builder.crop(top, left, *as_pair(self.size))

    def _choose_windows(self, column: Column, draws: Draws) -> tuple[Array, Column]:
        masks: Any = column.values
        size = np.array(as_pair(self.size))
        if ((spare := image_sizes(column) - size) < 0).any():
            raise RowError(int((spare < 0).any(axis=1).argmax()), "it is smaller than the crop")
        picks, shares = draws.uniform(), np.column_stack([draws.uniform(), draws.uniform()])
        corners = ((spare + 1) * shares).astype(np.int64)
        for row, mask in enumerate(masks):
            is_foreground = np.ones(mask.shape, bool)
            for label in self.background:
                is_foreground &= mask != label
            if len(pixels := np.flatnonzero(is_foreground)):
                pixel = np.unravel_index(pixels[int(picks[row] * len(pixels))], mask.shape)[:2]
                corners[row] = (pixel - (size * shares[row]).astype(np.int64)).clip(0, spare[row])
        return np.hstack([corners, np.broadcast_to(size, corners.shape)]), column


class WindowCrop(TargetCrop):
    """Crop each row to the (x1, y1, x2, y2) in its column of windows. `size` is their size, if all have one."""

    size: tuple[int, int] | None = None

    @property
    def random(self) -> bool:
        return False

    @property
    def _reference_kind(self) -> Literal["window"]:
        return "window"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        top, left, height, width = self._get_windows(draws)
        if len(draws) and (cut := (builder.height < top + height) | (builder.width < left + width)).any():
            raise RowError(
                int(cut.argmax()), "it has shrunk since its windows were made. Open the dataset again"
            )
        builder.crop(top, left, *(self.size or (height, width)))

    def _choose_windows(self, column: Column, draws: Draws) -> tuple[Array, Column]:
        corners = np.asarray(column.values)
        return np.hstack([corners[:, 1::-1], corners[:, :1:-1] - corners[:, 1::-1]]), column
