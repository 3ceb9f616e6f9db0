"""Boxes that do not lie in their image as they should. Sources warn of them, and `check` lists them."""

from typing import Any, NamedTuple

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.batch.boxes import as_corners
from feedline.batch.samples import Samples
from feedline.core.errors import CommonFlaw, RowError
from feedline.core.spec import Array
from feedline.targets.kinds import Objects

_HARMLESS_SHARE, _HARMLESS_PIXELS = 0.05, 2
_MOST_SHARE = 2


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


def judge(objects: Annotations, sizes: Array, target: Objects, samples: Samples, *, is_stored: bool) -> None:
    """Of users' boxes, which are seen a batch at a time. Their functions may leave empty ones, as crops do."""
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
    in_shares = (corners <= 1).all(axis=1) & (corners % 1 > 0).any(axis=1) & ~found.outside
    for flaw, chosen in [
        (
            "a box reaches far outside the image, and is clipped or left out",
            found.overshooting | found.outside,
        ),
        ("a box lies within the image's first pixel", in_shares & (is_stored and not target.normalized)),
        ("a box has no area, and is left out", found.empty & is_stored),
    ]:
        for row in np.unique(rows[chosen]).tolist():
            samples.warn(row, CommonFlaw(f"{flaw}. Later ones are not told of. {advice}"))
