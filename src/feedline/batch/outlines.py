"""Objects' masks as polygons, which move exactly and are filled last."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feedline import kernels
from feedline.core.spec import Array


def starts_of(counts: Sequence[int] | Array) -> Array:
    """Where each of some groups starts in a flat array, and where the last ends."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def counts_of(starts: Array) -> Array:
    return np.asarray(starts[1:] - starts[:-1])


def chained(starts: Iterable[Array]) -> Array:
    """The starts of several flat arrays, once those are concatenated."""
    return starts_of(np.concatenate([*map(counts_of, starts)]))


class Runs(NamedTuple):
    """The pixels of some masks. A run is (y, first x, last x + 1), and those of a mask lie from `starts`."""

    runs: Array
    starts: Array

    def measured(self) -> tuple[Array, Array]:
        """Each mask's area, in which what two of its rings share counts twice, and the box round it."""
        return kernels.objects.runs.measure(*self)

    def paint(self, out: Array, masks: Array, origins: Array, widths: Array, values: Array) -> None:
        """Clear the contiguous `out`, and paint these masks in turn, each in an image at its origin there."""
        strokes = np.column_stack([masks, origins, widths, values]).astype(np.int64, copy=False)
        kernels.objects.runs.paint(out.reshape(-1), strokes, *self)


@dataclass(frozen=True)
class Outlines:
    """A mask is the union of its rings. One that came as pixels has a rectangle for each run."""

    points: Array
    """x and y, where an image spans 0 to its width."""
    rings: Array
    """Where each ring starts among the points."""
    starts: Array
    """Where each mask starts among the rings. Both are int64, and end with the total."""

    @classmethod
    def of_runs(cls, runs: Array, starts: Array) -> "Outlines":
        corners = runs[:, [1, 0, 2, 0, 2, 0, 1, 0]] + np.array([0.0, 0, 0, 0, 0, 1, 0, 1])
        return cls(corners.reshape(-1, 2), np.arange(0, 4 * len(runs) + 1, 4), starts)

    @classmethod
    def of_counts(cls, counts: Array, starts: Array, heights: Array) -> "Outlines":
        """From COCO's run lengths, which lie from `starts`. They are not negative, and add up to their image."""
        given = (np.ascontiguousarray(each, np.int64) for each in (counts, starts, heights))
        return cls.of_runs(*kernels.objects.runs.of_counts(*given))

    @classmethod
    def of_numbers(cls, numbers: Array) -> tuple["Outlines", Array]:
        """A mask for each number but 0 in an image of whole numbers, and those numbers, in order."""
        runs, owners = kernels.objects.runs.of_numbers(np.require(numbers, requirements=["C", "W"]))
        found, counts = np.unique(owners, return_counts=True)
        return cls.of_runs(runs[np.argsort(owners, kind="stable")], starts_of(counts)), found

    @classmethod
    def of_pixels(cls, masks: Iterable[Array]) -> "Outlines":
        """From images that are 0 outside their object."""
        found = [
            kernels.objects.runs.of_numbers(np.not_equal(mask, 0, order="C").view(np.uint8))[0]
            for mask in masks
        ]
        return cls.of_runs(
            np.concatenate([np.empty((0, 3), np.int32), *found]), starts_of([*map(len, found)])
        )

    @classmethod
    def concatenated(cls, parts: Sequence["Outlines"]) -> "Outlines":
        points = np.concatenate([part.points for part in parts])
        return cls(points, chained(part.rings for part in parts), chained(part.starts for part in parts))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def take(self, masks: Array) -> "Outlines":
        starts, rings = kernels.rows.spread(self.starts, masks)
        firsts, points = kernels.rows.spread(self.rings, rings)
        return Outlines(self.points.take(points, axis=0), firsts, starts)

    def moved(self, starts: Array, matrices: Array, sizes: Array) -> "Outlines":
        """The masks from each of `starts` have one matrix, and are clipped to one size."""
        points, rings = self.points.astype(np.float64, order="C"), self.rings.copy()
        points = kernels.objects.moves.move_rings(points, rings, self.starts[starts], matrices, sizes)
        return Outlines(points, rings, self.starts)

    def traced(self, sizes: Array, stride: int = 1) -> Runs:
        """On a grid of so many rows and columns for each mask, whose cells are `stride` pixels wide."""
        points = np.divide(self.points, stride, dtype=np.float64, order="C")
        return Runs(*kernels.objects.runs.of_rings(points, self.rings, self.starts, sizes))
