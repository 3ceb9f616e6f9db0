"""Images of differing sizes as views, such as a fused stage has moved but not yet written, for the next to take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.deferred import Deferred
from feedline.batch.views import ImageViews, require
from feedline.core.spec import Array, Spec


@dataclass(frozen=True)
class Framed(Deferred):
    views: ImageViews
    sizes: Array
    """The height and width of each view's window."""
    fill: tuple[int, ...] | None
    """By channel, for where a window reaches outside its image. None if none can."""
    spec: Spec
    """Of any of them: uint8, and HWC or of two axes."""

    @classmethod
    def empty(cls, sizes: Array, spec: Spec, channels: int, buffers: Buffers) -> "Framed":
        """Room for each as dense planes."""
        table, areas = np.zeros(len(sizes), kernels.geometry.views.VIEW), sizes.prod(axis=1)
        memory = buffers.empty((channels * int(areas.sum()),), np.uint8)
        table["address"] = memory.ctypes.data + channels * (areas.cumsum() - areas)
        table["height"], table["width"] = sizes.T
        table["row_step"], table["pixel_step"], table["channel_step"] = sizes[:, 1], 1, areas
        return cls(ImageViews(table, channels, memory), sizes, None, spec)

    @classmethod
    def concatenated(cls, parts: Sequence["Framed"]) -> "Framed | None":
        """None if they differ in more than size."""
        fills = {part.fill for part in parts} - {None}
        if len(fills) > 1 or len({part.spec for part in parts}) > 1:
            return None
        views = [part.views for part in parts]
        joined = ImageViews(np.concatenate([each.table for each in views]), views[0].channels, views)
        return cls(
            joined, np.concatenate([part.sizes for part in parts]), next(iter(fills), None), parts[0].spec
        )

    def __len__(self) -> int:
        return len(self.sizes)

    def take(self, rows: Array) -> "Framed":
        return replace(self, views=self.views[rows], sizes=self.sizes[rows])

    def load(self, buffers: Buffers) -> list[Array]:
        channels, planar = self.views.channels, self
        if self.fill is not None or not {*self.views.table["pixel_step"].tolist()} <= {1, channels}:
            self.paste((planar := Framed.empty(self.sizes, self.spec, channels, buffers)).views)
        images = [np.empty((*size, channels), np.uint8) for size in self.sizes.tolist()]
        planar.views.copy_into(ImageViews.of_images(images))
        return images if self.spec.layout else [image[..., 0] for image in images]

    def paste(self, targets: ImageViews) -> None:
        """Write them into planes of their sizes."""
        channels, table = self.views.channels, targets.table
        require(len(table) == len(self) and (table["pixel_step"] == 1).all())
        require((table["height"] == self.sizes[:, 0]).all() and (table["width"] == self.sizes[:, 1]).all())
        fill = np.full(channels, self.fill or 0, np.uint8)
        kernels.geometry.paint.paste(targets.real(channels), self.views.real(channels), fill)
