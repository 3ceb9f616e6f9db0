"""The frame of a fused stage: geometric steps edit a table of views, and no pixel moves."""

from collections.abc import Sequence

import numpy as np

from feedline import kernels
from feedline.batch.gather import Gather
from feedline.batch.views import ImageViews
from feedline.core.errors import RowError
from feedline.core.spec import Array, Spec
from feedline.transforms.arguments import PaddingMode
from feedline.transforms.frame import Lengths, Margins, each
from feedline.transforms.image import size_of


class ViewFrame:
    def __init__(self, views: ImageViews, height: Lengths, width: Lengths) -> None:
        self.views, self.height, self.width = views, height, width
        self.padding: tuple[PaddingMode, float | Sequence[float]] | None = None

    @classmethod
    def of_gather(cls, gather: Gather, spec: Spec) -> "ViewFrame":
        return cls(gather.views(planar=spec.layout == "CHW"), *size_of(spec))

    @classmethod
    def of_images(cls, images: Sequence[Array]) -> "ViewFrame":
        """For uint8 HWC arrays of any sizes."""
        views, sizes = ImageViews.of_images(images), {image.shape[:2] for image in images}
        if len(sizes) == 1:
            return cls(views, *sizes.pop())
        return cls(views, views.table["height"].copy(), views.table["width"].copy())

    @classmethod
    def virtual(cls, count: int, height: Lengths, width: Lengths, channels: int) -> "ViewFrame":
        """For images that are still to be made: see `kernels.virtual`."""
        table = np.empty(count, kernels.views.VIEW)
        kernels.virtual.begin(table, each(height), each(width))
        return cls(ImageViews(table, channels, None), height, width)

    def pad(self, margins: Margins, fill: float | Sequence[float], mode: PaddingMode) -> None:
        assert self.padding is None
        left, top, right, bottom = margins
        kernels.views.shift(self.views.table, each(-top), each(-left))
        self.height, self.width = top + self.height + bottom, left + self.width + right
        self.padding = mode, fill

    def crop(self, top: Lengths, left: Lengths, height: Lengths, width: Lengths) -> None:
        if np.any(too_small := (self.height < height) | (self.width < width)):
            raise RowError(int(np.argmax(too_small)), "it is smaller than the crop")
        kernels.views.shift(self.views.table, each(top), each(left))
        self.height, self.width = height, width
        if self.padding is None:
            kernels.views.trim(self.views.table, each(height), each(width))

    def flip(self, chosen: Array, *, vertical: bool) -> None:
        kernels.views.flip(self.views.table, chosen, vertical, each(self.height if vertical else self.width))


def windows_of(views: ImageViews) -> Array:
    """The (top, left, height, width) that each virtual view shows."""
    windows = np.empty((len(views), 4), np.int64)
    kernels.virtual.cover(windows, views.table)
    return windows
