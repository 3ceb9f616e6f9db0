"""The resize of a fused stage, which computes only the pixels that later crops keep."""

from dataclasses import dataclass, replace

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers, aligned_empty
from feedline.batch.views import ImageViews
from feedline.core.spec import Array
from feedline.plan.views import ViewFrame, windows_of
from feedline.transforms.frame import Lengths, each
from feedline.transforms.interpolation import Filter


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
        jobs, windows = np.empty(len(source.views), kernels.resample.JOB), windows_of(result.views)
        kernels.resample.describe(jobs, each(size[0]), each(size[1]), windows)
        return cls(source.views, jobs, windows, kernels.taps.FILTERS.index(interpolation))

    def reads(self) -> ImageViews:
        """Views of the part of each source that is needed."""
        needed = np.empty_like(self.sources.table)
        kernels.resample.narrow(needed, self.sources.table, self.jobs, self.radius)
        return replace(self.sources, table=needed)

    def run(self, rows: slice, needed: ImageViews, buffers: Buffers) -> ImageViews:
        """The windows of some results. `needed` are real views of what `reads` names for them."""
        channels, sources, jobs = needed.channels, self.sources.table[rows], self.jobs[rows]
        tables = needed.real(channels), sources, jobs, self.radius, channels
        size, scratch, taps = kernels.resample.measure(*tables[1:])
        out, made = buffers.empty((size,), np.uint8), np.empty_like(sources)
        room = aligned_empty((scratch,), np.uint8), np.empty((2, taps), np.int32), np.empty(taps, np.float64)
        kernels.resample.resample(made, out, *tables, *room)
        return ImageViews(made, channels, out)
