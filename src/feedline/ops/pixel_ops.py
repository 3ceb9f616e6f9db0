"""The base of colour transforms and policies, which draw a list of edits for each image.

On uint8 one kernel runs the edits. On floats they run here, in NumPy, with torchvision's arithmetic.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, TypeAlias

import numpy as np

from feedline import kernels
from feedline.batch.context import Draws
from feedline.batch.lazy import ImageViews, require, view_batch
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec, image_axes
from feedline.kernels.edits import CHANNEL_ORDERS, EDIT, Kind
from feedline.ops.arguments import MAX_SIDE_PIXELS, FillByKind, PerChannel, must_be
from feedline.ops.image import Lengths, NonGeometric, as_hwc, get_image_size, require_image

# How far floats may lie outside 0 to 1. Bicubic filters overshoot by less, and normalised pixels by far more.
_RANGE_TOLERANCE = 0.25
_MAX_EDITED_PIXELS = 1 << 29  # a warp indexes them with 32 bits

WarpFill: TypeAlias = Annotated[
    PerChannel | FillByKind | None, must_be("a number, one for each channel, or None for 0")
]


class PixelOp(NonGeometric):
    """A transform that draws a list of edits for each image. The planner fuses neighbours into one pass."""

    _takes_floats: ClassVar[bool] = True
    """Whether it takes floats from 0 to 1, as well as uint8."""

    def spec(self, spec: Spec) -> Spec:
        require_grey_or_rgb(spec, floats=self._takes_floats)
        self._check_input(spec)
        return spec

    def draw(self, draws: Draws, spec: Spec) -> Array:
        edits = np.zeros((self._edit_count, len(draws)), EDIT)
        self._write(edits, draws, *get_image_size(spec))
        return edits

    def apply(self, batch: Array, drawn: Array, spec: Spec) -> Any:
        out = np.empty(batch.shape, batch.dtype)
        edit_batch(as_hwc(out, spec), as_hwc(batch, spec), drawn)
        return out

    @property
    def _edit_count(self) -> int:
        """The number of edits that `_write` fills in for each image."""
        return 1

    def _check_input(self, spec: Spec) -> None:
        """Raise `DataError` if the arguments do not suit these grey or RGB images."""

    @abstractmethod
    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        """Draw the edits into `edits`, a zeroed array of `EDIT` with the shape (`_edit_count`, samples)."""


def require_grey_or_rgb(spec: Spec, *, floats: bool) -> None:
    """Raise `DataError` unless the image has 1 or 3 channels of uint8, or of floats if `floats` allows them."""
    require_image(spec)
    channels = image_axes(spec)[2]
    if channels not in (None, 1, 3):
        raise DataError(f"it takes grey or RGB images, not {spec}, which has {channels} channels")
    if spec.dtype.kind == "f" and not floats:
        raise DataError(f"it takes uint8 pixels, not {spec}. Put it before T.ToTensor and T.Normalize")
    if spec.dtype.kind != "f" and spec.dtype != np.uint8:
        remedy = 'Put T.ConvertImageDtype("uint8") before it, or T.TypeCast("uint8") for values from 0 to 255'
        if floats:
            remedy += '. T.ConvertImageDtype("float32") keeps the depth'
        raise DataError(f"it takes uint8 pixels{' or floats' if floats else ''}, not {spec}. {remedy}")
    require_editable_size(spec)


def require_editable_size(spec: Spec) -> None:
    """Raise `DataError` if the image is too large for the kernel that runs edits."""
    height, width, _ = image_axes(spec)
    if max(height or 0, width or 0) > MAX_SIDE_PIXELS or (height or 0) * (width or 0) > _MAX_EDITED_PIXELS:
        raise DataError(
            f"{spec} is over {MAX_SIDE_PIXELS:,} pixels a side or {_MAX_EDITED_PIXELS:,} in all. Resize it first"
        )


def to_edit_fill(fill: float | Sequence[float] | None) -> Array:
    """Return a fill as the three float64 values that an edit stores."""
    return np.full(3, fill or 0, np.float64)


def edit_batch(out: Array, images: Array, edits: Array) -> None:
    """Write the edited `images` into `out`. Both are NHWC views, and `out` is contiguous in either layout."""
    if images.dtype == np.uint8:
        run_edits(view_batch(out), view_batch(images), edits)
    else:
        for row, image in enumerate(images):
            out[row] = _edit_floats(image, edits[:, row], row)


def edit_planes(images: Array, size: tuple[int, int], edits: Sequence[Array]) -> Array:
    """Edit uint8 images of any number of channels, each channel as a grey image with its own edits.

    `size` is the height and width of the results.
    """
    planes = np.empty((images.shape[3], len(images), *size, 1), np.uint8)
    for channel, plane in enumerate(planes):
        run_edits(view_batch(plane), view_batch(images[..., channel : channel + 1]), edits[channel])
    return planes[..., 0].transpose(1, 2, 3, 0)


def run_edits(targets: ImageViews, sources: ImageViews, edits: Array) -> None:
    """Run the kernel on uint8 images, from `sources` into `targets`. `edits` has a column for each image."""
    channels = sources.channels
    tables = targets.get_checked_table(channels), sources.get_checked_table(channels)
    require(kernels.pixels.can_run(*tables, channels, edits))
    scratch = kernels.pixels.allocate_scratch(*kernels.pixels.measure_largest(*tables), channels)
    kernels.pixels.run(*tables, channels, edits, scratch)


def _edit_floats(image: Array, edits: Array, row: int) -> Array:
    """Run one float HWC image through its edits. `row` names the sample in errors."""
    image = image.astype(np.promote_types(image.dtype, np.float32))
    for edit in edits:
        if edit["kind"] == Kind.PERMUTE:
            image = image[..., CHANNEL_ORDERS[int(edit["amount"])]] if image.shape[2] == 3 else image
        elif edit["kind"] == Kind.SATURATION and edit["amount"] == 0:
            image = np.broadcast_to(compute_luma(image), image.shape)
        elif edit["kind"] != Kind.NOTHING:
            require_unit_range(image, row)
            image = _FLOAT_EDITS[edit["kind"]](image, float(edit["amount"])).clip(0, 1)
    return image


def require_unit_range(image: Array, row: int) -> None:
    """Raise a `RowError` for `row` if a float image lies well outside 0 to 1, as a normalised one does."""
    if not (image.min() >= -_RANGE_TOLERANCE and image.max() <= 1 + _RANGE_TOLERANCE):
        raise RowError(
            row,
            f"floats must be from 0 to 1 here, but they run from {image.min():.3g} to "
            f"{image.max():.3g}. Put this step before T.Normalize or T.Rescale",
        )


def compute_luma(images: Array) -> Array:
    """Return the luma of float images whose channels are last, in one channel."""
    if images.shape[-1] == 1:
        return images
    return 0.2989 * images[..., :1] + 0.587 * images[..., 1:2] + 0.114 * images[..., 2:]


def _blend(base: Any, image: Array, factor: float) -> Array:
    return np.asarray(base + factor * (image - base))


def _smooth(image: Array) -> Array:
    """Apply Pillow's 3 x 3 smoothing filter, which leaves the outermost pixels as they are."""
    smooth = image.copy()
    rows = image[:-2] + image[1:-1] + image[2:]
    smooth[1:-1, 1:-1] = (rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:] + 4 * image[1:-1, 1:-1]) / 13
    return smooth


def _autocontrast(image: Array, _: float) -> Array:
    darkest, span = image.min(axis=(0, 1)), np.ptp(image, axis=(0, 1))
    return np.asarray(np.divide(image - darkest, span, out=image.copy(), where=span > 0))


def _shift_hue(image: Array, turns: float) -> Array:
    """Turn the hue by a fraction of the colour wheel, keeping saturation and value."""
    if image.shape[2] == 1:
        return image
    red, green, blue = np.split(image, 3, axis=2)
    brightest, span = image.max(axis=2, keepdims=True), np.ptp(image, axis=2, keepdims=True)
    sectors = [green - blue, blue - red + 2 * span, red - green + 4 * span]
    sixths = np.select([red == brightest, green == brightest, blue == brightest], sectors) / np.where(
        span > 0, span, 1
    )
    distance = np.abs((sixths + 6 * turns + np.array([3, 1, 5], image.dtype)) % 6 - 3)
    return np.asarray(brightest - span * (distance - 1).clip(0, 1))


_FLOAT_EDITS: dict[int, Callable[[Array, float], Array]] = {
    Kind.BRIGHTNESS: lambda image, factor: image * factor,
    Kind.CONTRAST: lambda image, factor: _blend(compute_luma(image).mean(), image, factor),
    Kind.SATURATION: lambda image, factor: _blend(compute_luma(image), image, factor),
    Kind.SHARPNESS: lambda image, factor: _blend(_smooth(image), image, factor),
    Kind.HUE: _shift_hue,
    Kind.INVERT: lambda image, _: 1 - image,
    Kind.SOLARIZE: lambda image, threshold: np.where(image >= threshold, 1 - image, image),
    Kind.AUTOCONTRAST: _autocontrast,
}
