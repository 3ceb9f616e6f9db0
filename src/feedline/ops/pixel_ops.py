"""The base of colour transforms and policies, which draw a list of edits for each image.

One kernel runs the edits on uint8, with Pillow's arithmetic, and another on floats, with torchvision's.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, TypeAlias

import numpy as np

from feedline import kernels
from feedline.batch.buffers import allocate
from feedline.batch.calls import Calls
from feedline.batch.context import Draws
from feedline.batch.copying import make_read_only, to_contiguous
from feedline.batch.lazy import ImageViews, require, view_batch
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec, image_axes, known_axes
from feedline.kernels.edits import EDIT, Kind
from feedline.ops.arguments import MAX_SIDE_PIXELS, FillByKind, PerChannel, must_be
from feedline.ops.image import Lengths, NonGeometric, as_hwc, from_hwc, get_image_size, require_image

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
        if batch.dtype.kind == "f":
            if self._rounds_floats:
                return to_unit_floats(self.apply(to_bytes(batch), drawn, spec), batch.dtype)
            return _edit_floats(batch, drawn, spec)
        images = as_hwc(batch, spec)
        if images.shape[3] not in (1, 3):
            by_channel = np.repeat(drawn[None], images.shape[3], axis=0)
            by_channel["channel"] = np.arange(images.shape[3])[:, None, None]
            return from_hwc(edit_planes(images, get_image_size(spec), list(by_channel)), spec)
        out = allocate(batch.shape, batch.dtype)
        edit_batch(as_hwc(out, spec), images, drawn)
        return out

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
    """Write the edited uint8 `images` into `out`. Both are NHWC views, and `out` is contiguous in either layout."""
    plan_edits(view_batch(out), view_batch(images), edits, calls := Calls(len(out)))
    calls.run()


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
    out = allocate(batch.shape, np.uint8)
    _refuse_range(batch, kernels.floats.to_bytes(out.reshape(len(out), -1), _flatten_floats(batch)))
    return out


def to_unit_floats(batch: Array, dtype: np.dtype[Any]) -> Array:
    """Undo `to_bytes`."""
    return np.asarray(np.divide(batch, 255, dtype=dtype, out=allocate(batch.shape, dtype)))


def _flatten_floats(batch: Array) -> Array:
    """Return the batch as read-only rows of float32 or float64."""
    dtype = np.float64 if batch.itemsize > 4 else np.float32
    return make_read_only(np.require(to_contiguous(batch), dtype, ["C", "A"]).reshape(len(batch), -1))


def _edit_floats(batch: Array, edits: Array, spec: Spec) -> Array:
    images, (height, width, channels) = _flatten_floats(batch), known_axes(spec)
    require(edits.shape[1] == len(images) and images.shape[1] == height * width * channels)
    out, scratch = allocate(images.shape, images.dtype), np.empty((2, channels, height, width), images.dtype)
    _refuse_range(batch, kernels.floats.edit(out, images, edits, spec.layout == "CHW", scratch))
    for row, edit_kind in enumerate(edits["kind"][-1].tolist() if len(edits) else ()):
        if edit_kind == Kind.GAMMA:  # NumPy's power is vectorised, and LLVM's is not
            np.power(out[row], edits["amount"].item(-1, row), out=out[row])
    return out.reshape(batch.shape).astype(batch.dtype, copy=False)


def _refuse_range(batch: Array, row: int) -> None:
    """Raise a `RowError` for the float image that a kernel found well outside 0 to 1, unless `row` is negative."""
    if row >= 0:
        raise RowError(
            row,
            f"floats must be from 0 to 1 here, but they run from {batch[row].min():.3g} to "
            f"{batch[row].max():.3g}. Put this step before T.Normalize or T.Rescale",
        )


def compute_luma(images: Array) -> Array:
    """Return the luma of float images whose channels are last, in one channel."""
    if images.shape[-1] == 1:
        return images
    return 0.2989 * images[..., :1] + 0.587 * images[..., 1:2] + 0.114 * images[..., 2:]
