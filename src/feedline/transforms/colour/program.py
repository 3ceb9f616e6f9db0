"""What colour operations and policies share: they draw a program of edits, and one kernel runs that."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, TypeAlias

import numpy as np

from feedline import kernels
from feedline.batch.deferred import views_of
from feedline.batch.draws import Draws
from feedline.batch.views import ImageViews, require
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes
from feedline.kernels.pixels.edits import EDIT
from feedline.steps.arguments import MOST_PIXELS_A_SIDE, ByChannel, FillByKind, meaning
from feedline.steps.transform import Transform
from feedline.transforms.colour.floats import edited
from feedline.transforms.image import Lengths, as_hwc, height_and_width, require_image

_MOST_WARPED = 1 << 29  # a warp numbers them in 32 bits

FillColour: TypeAlias = Annotated[
    ByChannel | FillByKind | None, meaning("a number, one for each channel, or None for 0")
]


class PixelOp(Transform):
    """Changes each image by its own list of edits. The planner joins neighbours into one pass."""

    _column_by_column = _keeps_geometry = True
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
    if max(height or 0, width or 0) > MOST_PIXELS_A_SIDE or (height or 0) * (width or 0) > _MOST_WARPED:
        raise DataError(
            f"{spec} is over {MOST_PIXELS_A_SIDE:,} pixels a side or {_MOST_WARPED:,} in all. Resize it first"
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
    require(kernels.pixels.program.fits(*tables, channels, edits))
    room = kernels.pixels.program.room_for(*kernels.pixels.program.extent(*tables), channels)
    kernels.pixels.program.run(*tables, channels, edits, room)
