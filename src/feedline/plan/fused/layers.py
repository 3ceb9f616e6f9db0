"""The frame of a fused stage: geometric steps edit a table of views, and no pixel moves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers, aligned_empty
from feedline.batch.deferred import Gather
from feedline.batch.views import ImageViews
from feedline.core.errors import RowError
from feedline.core.spec import Array, Spec
from feedline.steps.arguments import Filter, PaddingMode
from feedline.transforms.geometry.frame import Lengths, Margins, each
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
        """For images that are still to be made: see `kernels.geometry.views`."""
        table = np.empty(count, kernels.geometry.views.VIEW)
        kernels.geometry.views.begin(table, each(height), each(width))
        return cls(ImageViews(table, channels, None), height, width)

    def pad(self, margins: Margins, fill: float | Sequence[float], mode: PaddingMode) -> None:
        assert self.padding is None
        left, top, right, bottom = margins
        kernels.geometry.views.shift(self.views.table, each(-top), each(-left))
        self.height, self.width = top + self.height + bottom, left + self.width + right
        self.padding = mode, fill

    def crop(self, top: Lengths, left: Lengths, height: Lengths, width: Lengths) -> None:
        if np.any(too_small := (self.height < height) | (self.width < width)):
            raise RowError(int(np.argmax(too_small)), "it is smaller than the crop")
        kernels.geometry.views.shift(self.views.table, each(top), each(left))
        self.height, self.width = height, width
        if self.padding is None:
            kernels.geometry.views.trim(self.views.table, each(height), each(width))

    def flip(self, chosen: Array, *, vertical: bool) -> None:
        kernels.geometry.views.flip(
            self.views.table, chosen, vertical, each(self.height if vertical else self.width)
        )


def windows_of(views: ImageViews) -> Array:
    """The (top, left, height, width) that each virtual view shows."""
    windows = np.empty((len(views), 4), np.int64)
    kernels.geometry.views.cover(windows, views.table)
    return windows


@dataclass(frozen=True)
class Resampling:
    sources: ImageViews
    """Views of what is resized."""
    jobs: Array
    windows: Array
    radius: int

    @classmethod
    def of(
        cls, source: ViewFrame, size: tuple[Lengths, Lengths], result: ViewFrame, interpolation: Filter
    ) -> "Resampling":
        """`result` began as a virtual frame of `size`, and has been through the later steps."""
        jobs, windows = np.empty(len(source.views), kernels.geometry.resample.JOB), windows_of(result.views)
        kernels.geometry.resample.describe(jobs, each(size[0]), each(size[1]), windows)
        return cls(source.views, jobs, windows, kernels.geometry.taps.FILTERS.index(interpolation))

    def reads(self) -> ImageViews:
        """Views of the part of each source that is needed."""
        needed = np.empty_like(self.sources.table)
        kernels.geometry.resample.narrow(needed, self.sources.table, self.jobs, self.radius)
        return replace(self.sources, table=needed)

    def run(self, rows: slice, needed: ImageViews, buffers: Buffers) -> ImageViews:
        """The windows of some results. `needed` are real views of what `reads` names for them."""
        channels, sources, jobs = needed.channels, self.sources.table[rows], self.jobs[rows]
        tables = needed.real(channels), sources, jobs, self.radius, channels
        size, scratch, taps = kernels.geometry.resample.measure(*tables[1:])
        out, made = buffers.empty((size,), np.uint8), np.empty_like(sources)
        room = aligned_empty((scratch,), np.uint8), np.empty((2, taps), np.int32), np.empty(taps, np.float64)
        kernels.geometry.resample.resample(made, out, *tables, *room)
        return ImageViews(made, channels, out)
