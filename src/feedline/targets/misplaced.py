"""Boxes that do not lie in their image as they should. `check` lists them."""

from typing import Any, NamedTuple

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.batch.boxes import as_corners
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array
from feedline.targets.kinds import Objects

_HARMLESS_SHARE, _HARMLESS_PIXELS = 0.05, 2
_MOST_SHARE = 2
_MIN_BOXES_JUDGED = 4


class Misplaced(NamedTuple):
    """A bool for each box. One of them at most is true."""

    impossible: Array
    """Not finite, or of a negative size. That is an error."""
    empty: Array
    """Of no area, which is left out."""
    outside: Array
    """Wholly outside, which is left out."""
    overshooting: Array
    """Further out than rounding or a shaky hand explains. It is clipped, as harmless overshoot is."""


def misplaced(corners: Array, sides: Array, pixel: float = 1.0) -> Misplaced:
    """`sides` are the width and height of each box's image, or 0 if unknown. `pixel` is 0 for normalised boxes."""
    first, last = corners[:, :2], corners[:, 2:]
    impossible: Any = ~np.isfinite(corners).all(axis=1) | (last < first).any(axis=1)
    empty = (last == first).any(axis=1) & ~impossible
    judged = (sides > 0).all(axis=1) & ~(impossible | empty)
    outside = ((last <= 0) | (first >= sides)).any(axis=1) & judged
    slack = np.maximum(_HARMLESS_SHARE * sides, _HARMLESS_PIXELS * pixel)
    overshooting = ((first < -slack) | (last > sides + slack)).any(axis=1) & judged & ~outside
    return Misplaced(impossible, empty, outside, overshooting)


def judge(objects: Annotations, sizes: Array, target: Objects, *, is_stored: bool) -> None:
    """Refuse a user's box that cannot be right. Those that overshoot are clipped, and empty ones are left out."""
    corners, rows = as_corners(objects.boxes, target.box_format), objects.owners
    sides = np.ones((1, 2)) if target.normalized else sizes[rows, ::-1]
    found = misplaced(corners, sides, pixel=not target.normalized)
    read_as = f"box_format={target.box_format!r} and normalized={target.normalized}"
    advice = f"Check that {read_as} are right" if is_stored else f"The function must give {read_as}"
    in_pixels = target.normalized & (corners > _MOST_SHARE).any(axis=1)
    for number in np.flatnonzero(found.impossible | in_pixels)[:1].tolist():
        problem = (
            "its size is negative or no number"
            if found.impossible[number]
            else "they are no shares of the image"
        )
        raise RowError(
            rows[number],
            f"object {objects.numbers[number]} has the corners {corners[number].tolist()}, so {problem}. {advice}",
        )


def count_misplaced(objects: Annotations, sizes: Array, target: Objects) -> Array:
    """How many boxes there are, how many reach far outside their image, and how many lie within its first pixel."""
    corners = as_corners(objects.boxes, target.box_format)
    sides = np.ones((1, 2)) if target.normalized else sizes[objects.owners, ::-1]
    found = misplaced(corners, sides, pixel=not target.normalized)
    in_shares = (corners <= 1).all(axis=1) & (corners % 1 > 0).any(axis=1) & (not target.normalized)
    return np.array([len(corners), (found.overshooting | found.outside).sum(), in_shares.sum()])


def refuse_other_units(counts: Array, name: str, target: Objects) -> None:
    """Given the sums of `count_misplaced` over some rows."""
    boxes, far_out, in_first_pixel = counts.tolist()
    if 2 * in_first_pixel > boxes:
        raise DataError(
            f"Most boxes in {name!r} lie within their image's first pixel. If they are shares of its size, pass "
            "normalized=True"
        )
    if 2 * far_out > boxes >= _MIN_BOXES_JUDGED:
        raise DataError(
            f"Most boxes in {name!r} reach far outside their image. Check that box_format={target.box_format!r} and "
            f"normalized={target.normalized} are right. If they are, clip the boxes first"
        )
