"""Boxes that do not lie in their image as they should. Sources warn of them, and `check` lists them."""

from typing import Any, NamedTuple

import numpy as np

from feedline.core.spec import Array

_HARMLESS_SHARE, _HARMLESS_PIXELS = 0.05, 2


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
