"""Edits on images of floats, in plain NumPy. Colours follow torchvision's tensors, and warps Pillow."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.core.errors import RowError
from feedline.core.spec import Array
from feedline.kernels.pixels.edits import BILINEAR, NEAREST, Kind

_SLACK = 0.25  # beyond 0 and 1: a bicubic step overshoots by less, and normalised pixels by far more


def edited(image: Array, edits: Array, size: tuple[int, ...], row: int) -> Array:
    """One HWC image. A warp gives it `size`, and `row` is whom to blame."""
    image = image.astype(np.promote_types(image.dtype, np.float32))
    for edit in edits:
        if edit["kind"] == Kind.WARP:
            image = _warped(image, edit, size)
        elif edit["kind"] == Kind.BLUR:
            image = _blurred(image, float(edit["amount"]), edit["radius"])
        elif edit["kind"] == Kind.SATURATION and edit["amount"] == 0:
            image = np.broadcast_to(grey(image), image.shape)
        elif edit["kind"] != Kind.NOTHING:
            if not (image.min() >= -_SLACK and image.max() <= 1 + _SLACK):
                raise RowError(
                    row,
                    f"floats must be from 0 to 1 here, but they run from {image.min():.3g} to "
                    f"{image.max():.3g}. Put this step before T.Normalize or T.Rescale",
                )
            image = _RECOLOURINGS[edit["kind"]](image, float(edit["amount"])).clip(0, 1)
    return image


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


def _blurred(image: Array, sigma: float, radii: Array) -> Array:
    for radius in radii.tolist():  # across, then down: each pass swaps the axes
        weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
        padded = np.pad(image.swapaxes(0, 1), ((radius, radius), (0, 0), (0, 0)), "reflect")
        length, shares = image.shape[1], (weights / weights.sum()).tolist()
        image = np.asarray(sum(share * padded[tap : tap + length] for tap, share in enumerate(shares)))
    return image


def _warped(image: Array, edit: Any, size: tuple[int, ...]) -> Array:
    (height, width, channels), matrix = image.shape, np.append(edit["matrix"], 1).reshape(3, 3, 1, 1)
    down, across = np.arange(size[0])[:, None] + 0.5, np.arange(size[1]) + 0.5
    x, y, divisor = matrix[:, 0] * across + matrix[:, 1] * down + matrix[:, 2]
    with np.errstate(all="ignore"):
        x, y = x / divisor, y / divisor
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    rows, columns = _taps(y[inside], height, edit["filter"]), _taps(x[inside], width, edit["filter"])
    out = np.full((*size, channels), edit["fill"][:channels], image.dtype)
    out[inside] = sum(
        (tall * wide)[:, None] * image[row, column] for row, tall in rows for column, wide in columns
    )
    return out


def _taps(places: Array, length: int, filter: int) -> list[tuple[Array, Array]]:
    """The pixels that each place reads along one axis, and their weights."""
    if filter == NEAREST:
        return [(places.astype(np.intp), np.ones_like(places))]
    start = np.floor(places - 0.5).astype(np.intp)
    past = places - 0.5 - start
    short = 1 - past
    weights = {0: short, 1: past}
    if filter != BILINEAR:
        bend = past * short
        weights = {-1: -bend * short, 0: short + bend * short, 1: past + bend * past, 2: -bend * past}
    return [((start + step).clip(0, length - 1), weight) for step, weight in weights.items()]
