"""Masks as colours over their images, and the legend that names them."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from feedline.core.spec import Array
from feedline.dataset.find_columns import class_name

Colour = tuple[int, int, int]

_OPACITY, _WHITE = 0.5, (255, 255, 255)
GOLDEN = (5**0.5 - 1) / 2  # as a step in hue, it keeps every run of classes far apart


@dataclass
class Overlay:
    """Remembers the classes that it has drawn."""

    classes: Sequence[str] | None
    _drawn: set[tuple[int, bool]] = field(default_factory=set)

    def over(self, image: Image.Image, mask: Array, fill: int | None) -> Image.Image:
        """Class 0, mostly the background, is left clear. The others are tinted and outlined, and the fill is white."""
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int)
            for old, new in zip(mask.shape, (image.height, image.width), strict=True)
        )
        mask = mask[rows[:, None], columns].astype(np.int64)
        values = np.unique(mask)
        keys = [(value, bool(fill) and value == fill) for value in values.tolist()]
        self._drawn.update(keys)
        colours = np.array([_colour(*key) for key in keys])[np.searchsorted(values, mask)]
        opacity = (np.where(edges_of(mask), 0.85, _OPACITY) * (mask != 0))[..., None]
        return Image.fromarray(
            np.rint(np.asarray(image) * (1 - opacity) + colours * opacity).astype(np.uint8)
        )

    def legend(self) -> list[tuple[Colour, str]]:
        return [(_colour(*key), self._name(*key)) for key in sorted(self._drawn)]

    def _name(self, value: int, is_fill: bool) -> str:
        name = "fill" if is_fill else class_name(value, self.classes)
        return (name if name == str(value) else f"{value}: {name}") + " (clear)" * (value == 0)


def edges_of(mask: Array, width: int = 1) -> Array:
    """True where a pixel differs from one of the four that are `width` away."""
    around = np.pad(mask, width, "edge")
    before, level, after = slice(-2 * width), slice(width, -width), slice(2 * width, None)
    beside = around[before, level], around[after, level], around[level, before], around[level, after]
    return np.asarray((mask != beside).any(axis=0))


def _colour(value: int, is_fill: bool) -> Colour:
    if is_fill or not value:
        return _WHITE
    saturation, brightness = ((1, 1), (1, 0.7), (0.55, 1))[(value - 1) // 6 % 3]
    red, green, blue = colorsys.hsv_to_rgb((value - 1) * GOLDEN % 1, saturation, brightness)
    return round(red * 255), round(green * 255), round(blue * 255)
