"""Edits of colour on images of floats, in plain NumPy. They follow torchvision's tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.core.errors import RowError
from feedline.core.spec import Array
from feedline.kernels.pixels.edits import ORDERS, Kind

_SLACK = 0.25  # beyond 0 and 1: a bicubic step overshoots by less, and normalised pixels by far more


def edited(image: Array, edits: Array, row: int) -> Array:
    """One HWC image. `row` is whom to blame."""
    image = image.astype(np.promote_types(image.dtype, np.float32))
    for edit in edits:
        if edit["kind"] == Kind.PERMUTE:
            image = image[..., ORDERS[int(edit["amount"])]] if image.shape[2] == 3 else image
        elif edit["kind"] == Kind.SATURATION and edit["amount"] == 0:
            image = np.broadcast_to(grey(image), image.shape)
        elif edit["kind"] != Kind.NOTHING:
            require_unit_range(image, row)
            image = _RECOLOURINGS[edit["kind"]](image, float(edit["amount"])).clip(0, 1)
    return image


def require_unit_range(image: Array, row: int) -> None:
    if not (image.min() >= -_SLACK and image.max() <= 1 + _SLACK):
        raise RowError(
            row,
            f"floats must be from 0 to 1 here, but they run from {image.min():.3g} to "
            f"{image.max():.3g}. Put this step before T.Normalize or T.Rescale",
        )


def grey(images: Array) -> Array:
    """Channels are last, and one is left."""
    if images.shape[-1] == 1:
        return images
    return 0.2989 * images[..., :1] + 0.587 * images[..., 1:2] + 0.114 * images[..., 2:]


def _blend(base: Any, image: Array, factor: float) -> Array:
    return np.asarray(base + factor * (image - base))


def _smoothed(image: Array) -> Array:
    smooth, rows = image.copy(), image[:-2] + image[1:-1] + image[2:]
    smooth[1:-1, 1:-1] = (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] + 4 * image[1:-1, 1:-1]) / 13
    return smooth


def _stretched(image: Array, _: float) -> Array:
    least, span = image.min(axis=(0, 1)), np.ptp(image, axis=(0, 1))
    return np.asarray(np.divide(image - least, span, out=image.copy(), where=span > 0))


def _turned(image: Array, turns: float) -> Array:
    if image.shape[2] == 1:
        return image
    red, green, blue = np.split(image, 3, axis=2)
    most, span = image.max(axis=2, keepdims=True), np.ptp(image, axis=2, keepdims=True)
    sides = [green - blue, blue - red + 2 * span, red - green + 4 * span]
    sixths = np.select([red == most, green == most, blue == most], sides) / np.where(span > 0, span, 1)
    distance = np.abs((sixths + 6 * turns + np.array([3, 1, 5], image.dtype)) % 6 - 3)
    return np.asarray(most - span * (distance - 1).clip(0, 1))


_RECOLOURINGS: dict[int, Callable[[Array, float], Array]] = {
    Kind.BRIGHTNESS: lambda image, factor: image * factor,
    Kind.CONTRAST: lambda image, factor: _blend(grey(image).mean(), image, factor),
    Kind.SATURATION: lambda image, factor: _blend(grey(image), image, factor),
    Kind.SHARPNESS: lambda image, factor: _blend(_smoothed(image), image, factor),
    Kind.HUE: _turned,
    Kind.INVERT: lambda image, _: 1 - image,
    Kind.SOLARIZE: lambda image, threshold: np.where(image >= threshold, 1 - image, image),
    Kind.AUTOCONTRAST: _stretched,
}
