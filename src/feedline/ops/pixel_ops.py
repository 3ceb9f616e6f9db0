"""The base of color transforms and policies, which draw a list of edits for one kernel to run."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, TypeAlias

import numpy as np

from feedline import kernels
from feedline.batch.context import Draws
from feedline.batch.lazy import ImageViews, require, views_of
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec, image_axes
from feedline.kernels.edits import EDIT, ORDERS, Kind
from feedline.ops.arguments import MAX_PIXELS_A_SIDE, ByChannel, FillByKind, meaning
from feedline.ops.image import Lengths, NonGeometric, as_hwc, height_and_width, require_image

_SLACK = 0.25  # beyond 0 and 1: a bicubic step overshoots by less, and normalised pixels by far more

_MAX_WARPED = 1 << 29  # a warp numbers them in 32 bits

FillColour: TypeAlias = Annotated[
    ByChannel | FillByKind | None, meaning("a number, one for each channel, or None for 0")
]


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


class PixelOp(NonGeometric):
    """Changes each image by its own list of edits. The planner joins neighbours into one pass."""

    _takes_floats: ClassVar[bool] = True

    def spec(self, spec: Spec) -> Spec:
        require_grey_or_rgb(spec, floats=self._takes_floats)
        self._require(spec)
        return spec

    def draw(self, draws: Draws, spec: Spec) -> Array:
        edits = np.zeros((self._edit_count, len(draws)), EDIT)
        self._write(edits, draws, *height_and_width(spec))
        return edits

    def apply(self, batch: Array, drawn: Array, spec: Spec) -> Any:
        out = np.empty(batch.shape, batch.dtype)
        edit_batch(as_hwc(out, spec), as_hwc(batch, spec), drawn)
        return out

    @property
    def _edit_count(self) -> int:
        return 1

    def _require(self, spec: Spec) -> None:
        """Raise `DataError` if the arguments do not suit these grey or RGB images."""

    @abstractmethod
    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        """Fill in `_edit_count` rows of blank edits, with a column for each image."""


def require_grey_or_rgb(spec: Spec, *, floats: bool) -> None:
    require_image(spec)
    channels = image_axes(spec)[2]
    if channels not in (None, 1, 3):
        raise DataError(f"it takes grey or RGB images, not {spec}, which has {channels} channels")
    if spec.dtype.kind == "f" and not floats:
        raise DataError(f"it takes uint8 pixels, not {spec}. Put it before T.ToTensor and T.Normalize")
    if spec.dtype.kind != "f" and spec.dtype != np.uint8:
        raise DataError(
            f"it takes uint8 pixels{' or floats' * floats}, not {spec}. "
            'Put T.ConvertImageDtype("uint8") before it, or T.TypeCast("uint8") for values from 0 to 255'
            + '. T.ConvertImageDtype("float32") keeps the depth'
            * floats
        )
    require_editable_size(spec)


def require_editable_size(spec: Spec) -> None:
    height, width, _ = image_axes(spec)
    if max(height or 0, width or 0) > MAX_PIXELS_A_SIDE or (height or 0) * (width or 0) > _MAX_WARPED:
        raise DataError(
            f"{spec} is over {MAX_PIXELS_A_SIDE:,} pixels a side or {_MAX_WARPED:,} in all. Resize it first"
        )


def fill_of(fill: float | Sequence[float] | None) -> Array:
    """As an edit holds it."""
    return np.full(3, fill or 0, np.float64)


def edit_batch(out: Array, images: Array, edits: Array) -> None:
    """Both batches are seen as NHWC, and `out` is contiguous in either layout."""
    if images.dtype == np.uint8:
        run_edits(views_of(out), views_of(images), edits)
    else:
        for row, image in enumerate(images):
            out[row] = edited(image, edits[:, row], row)


def edited_planes(images: Array, size: tuple[int, int], edits: Sequence[Array]) -> Array:
    """uint8 of any number of channels, each as a grey image with its own edits."""
    planes = np.empty((images.shape[3], len(images), *size, 1), np.uint8)
    for channel, plane in enumerate(planes):
        run_edits(views_of(plane), views_of(images[..., channel : channel + 1]), edits[channel])
    return planes[..., 0].transpose(1, 2, 3, 0)


def run_edits(targets: ImageViews, views: ImageViews, edits: Array) -> None:
    channels = views.channels
    tables = targets.real(channels), views.real(channels)
    require(kernels.pixels.fits(*tables, channels, edits))
    room = kernels.pixels.room_for(*kernels.pixels.extent(*tables), channels)
    kernels.pixels.run(*tables, channels, edits, room)
