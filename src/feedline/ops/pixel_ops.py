"""The base of colour transforms and policies, which draw a list of edits for each image.

On uint8 one kernel runs the edits. On floats they run one by one, with torchvision's arithmetic.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, TypeAlias

import numpy as np

from feedline import kernels
from feedline.batch.buffers import allocate
from feedline.batch.calls import Calls
from feedline.batch.context import Draws
from feedline.batch.lazy import ImageViews, require, view_batch
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec, image_axes
from feedline.kernels.edits import CHANNEL_ORDERS, EDIT, Kind
from feedline.ops.arguments import MAX_SIDE_PIXELS, FillByKind, PerChannel, must_be
from feedline.ops.image import Lengths, NonGeometric, as_hwc, from_hwc, get_image_size, require_image

# How far floats may lie outside 0 to 1. Lanczos overshoots an edge by a third, and normalised pixels by far more.
_RANGE_TOLERANCE = 0.5
_MAX_EDITED_PIXELS = 1 << 29  # a warp indexes them with 32 bits

WarpFill: TypeAlias = Annotated[
    PerChannel | FillByKind | None, must_be("a number, one for each channel, or None for 0")
]


class PixelOp(NonGeometric):
    """A transform that draws a list of edits for each image. The planner fuses neighbours into one pass."""

    _takes_floats: ClassVar[bool] = True
    """Whether it takes floats from 0 to 1, as well as uint8."""
    _rounds_floats: ClassVar[bool] = False
    """Whether floats go through 8 bits, on which it is defined."""

    def spec(self, spec: Spec) -> Spec:
        require_grey_or_rgb(spec, floats=self._takes_floats, any_channels=self._takes_any_channels)
        self._check_input(spec)
        return spec

    def draw(self, draws: Draws, spec: Spec) -> Array:
        edits = np.zeros((self._edit_count, len(draws)), EDIT)
        self._write(edits, draws, *get_image_size(spec))
        return edits

    def apply(self, batch: Array, drawn: Array, spec: Spec) -> Any:
        if self._rounds_floats and batch.dtype.kind == "f":
            return to_unit_floats(self.apply(to_bytes(batch), drawn, spec), batch.dtype)
        images = as_hwc(batch, spec)
        if batch.dtype == np.uint8 and images.shape[3] not in (1, 3):
            by_channel = np.repeat(drawn[None], images.shape[3], axis=0)
            by_channel["channel"] = np.arange(images.shape[3])[:, None, None]
            return from_hwc(edit_planes(images, get_image_size(spec), list(by_channel)), spec)
        out = allocate(batch.shape, batch.dtype)
        edit_batch(as_hwc(out, spec), images, drawn)
        return out

    def _take_params(self, drawn: Array, row: int) -> Array:
        return drawn[:, row : row + 1].copy()

    @property
    def _takes_any_channels(self) -> bool:
        """Whether it treats each channel as a grey image, and so takes any number of them."""
        return False

    @property
    def _edit_count(self) -> int:
        """The number of edits that `_write` fills in for each image."""
        return 1

    def _check_input(self, spec: Spec) -> None:
        """Raise `DataError` if the arguments do not suit these grey or RGB images."""

    @abstractmethod
    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        """Draw the edits into `edits`, a zeroed array of `EDIT` with the shape (`_edit_count`, samples)."""


def require_grey_or_rgb(spec: Spec, *, floats: bool, any_channels: bool = False) -> None:
    """Raise `DataError` unless the image has 1 or 3 channels of uint8, or what else the options allow."""
    require_image(spec)
    channels = image_axes(spec)[2]
    if channels not in (None, 1, 3) and not any_channels:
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
        plan_edits(view_batch(out), view_batch(images), edits, calls := Calls(len(out)))
        calls.run()
        return
    for row, kinds in enumerate(edits["kind"].T.tolist()):
        if any(kinds):
            _edit_floats(out[row], images[row], np.ascontiguousarray(edits[:, row]), row)
        else:
            out[row] = images[row]


def edit_planes(images: Array, size: tuple[int, int], edits: Sequence[Array]) -> Array:
    """Edit uint8 images of any number of channels, each channel as a grey image with its own edits.

    `size` is the height and width of the results.
    """
    planes = np.empty((images.shape[3], len(images), *size, 1), np.uint8)
    for channel, plane in enumerate(planes):
        edit_batch(plane, images[..., channel : channel + 1], edits[channel])
    return planes[..., 0].transpose(1, 2, 3, 0)


def plan_edits(targets: ImageViews, sources: ImageViews, edits: Array, calls: Calls) -> None:
    """Add the call that edits uint8 images from `sources` into `targets`. `edits` has a column for each image."""
    channels = sources.channels
    tables = targets.get_checked_table(channels), sources.get_checked_table(channels)
    require(kernels.pixels.can_run(*tables, channels, edits))
    scratch = kernels.pixels.allocate_scratch(*kernels.pixels.measure_largest(*tables), channels)
    run = kernels.pixels.extended_run if kernels.pixels.needs_extras(edits) else kernels.pixels.run
    calls.add(run, *tables, channels, edits, scratch)


def to_bytes(batch: Array) -> Array:
    """Round a batch of floats from 0 to 1 to uint8."""
    floats, out = np.require(batch, _get_working_dtype(batch), ["C", "A"]), allocate(batch.shape, np.uint8)
    for row, image in enumerate(floats):
        require_unit_range(image, row)
        kernels.floats.to_bytes(out[row].reshape(-1), _flatten(image))
    return out


def to_unit_floats(batch: Array, dtype: np.dtype[Any]) -> Array:
    """Undo `to_bytes`."""
    return np.asarray(np.divide(batch, 255, dtype=dtype, out=allocate(batch.shape, dtype)))


def _get_working_dtype(floats: Array) -> type[np.floating]:
    return np.float64 if floats.itemsize > 4 else np.float32


def _flatten(image: Array) -> Array:
    """Return a flat view that is read-only, since Numba would otherwise compile each kernel for both kinds."""
    values = image.reshape(-1)
    values.flags.writeable = False
    return values


def _edit_floats(out: Array, source: Array, edits: Array, row: int) -> None:
    """Run one float HWC image through its edits, into `out`. `row` names the sample in errors."""
    dtype, is_checked, steps = _get_working_dtype(out), False, edits[["kind", "amount"]].tolist()
    as_planes = all(kind in _PLANAR_EDITS or not kind for kind, _ in steps)
    axes = (2, 0, 1) if as_planes else (0, 1, 2)
    out, source = out.transpose(axes), source.transpose(axes)
    image = out if out.dtype == dtype and out.flags.c_contiguous else np.empty(out.shape, dtype)
    image[...] = source
    for step, (kind, amount) in enumerate(steps):
        if kind == Kind.NOTHING:
            continue
        clips = edits[step]["matrix"][2] if kind == Kind.NOISE else kind != Kind.SATURATION or amount
        if clips and kind != Kind.PERMUTE and not is_checked:
            require_unit_range(image, row)
            is_checked = True
        if kind in _PLANAR_EDITS:
            _PLANAR_EDITS[kind](image if as_planes else image.transpose(2, 0, 1), amount)
            if kind != Kind.PERMUTE:
                image.clip(0, 1, out=image)
        elif kind == Kind.GAMMA:
            np.power(image.clip(0, 1, out=image), amount, out=image)
        elif kind in (Kind.MOTION, Kind.LAPLACIAN):
            kernels.floats.convolve(image, image.copy(), edits, step)
        else:
            kernels.floats.recolor(image, edits, step)
    if image is not out:
        out[...] = image


def require_unit_range(image: Array, row: int) -> None:
    """Raise a `RowError` for `row` if a contiguous float image lies well outside 0 to 1, as a normalised one does."""
    if not kernels.floats.is_within(_flatten(image), -_RANGE_TOLERANCE, 1 + _RANGE_TOLERANCE):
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


def _sharpen(planes: Array, factor: float) -> None:
    """Blend with Pillow's 3 x 3 smoothing filter, which leaves the outermost pixels as they are."""
    rows, inner = planes[:, :-2] + planes[:, 1:-1] + planes[:, 2:], planes[:, 1:-1, 1:-1]
    smooth = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * inner) / 13
    inner[...] = smooth + factor * (inner - smooth)


def _autocontrast(planes: Array, _: float) -> None:
    for plane in planes:
        if (span := plane.max() - (darkest := plane.min())) > 0:
            plane -= darkest
            plane /= span


def _permute(planes: Array, order: float) -> None:
    if len(planes) == 3:
        planes[...] = planes[[*CHANNEL_ORDERS[int(order)]]]


_PLANAR_EDITS: dict[int, Callable[[Array, float], object]] = {
    Kind.SHARPNESS: _sharpen,
    Kind.INVERT: lambda planes, _: np.subtract(1, planes, out=planes),
    Kind.SOLARIZE: lambda planes, threshold: np.subtract(1, planes, out=planes, where=planes >= threshold),
    Kind.AUTOCONTRAST: _autocontrast,
    Kind.PERMUTE: _permute,
}
"""The edits that NumPy makes in place, on a CHW image."""
