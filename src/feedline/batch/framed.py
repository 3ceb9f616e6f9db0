"""Images of differing sizes that a fused stage has moved but not yet written, so that the next can go on."""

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
        channels = self.views.channels
        images = [np.empty((*size, channels), np.uint8) for size in self.sizes.tolist()]
        planes = buffers.empty((channels * int(self.sizes.prod(axis=1).max(initial=0)),), np.uint8)
        for row, image in enumerate(images):  # by way of planes that stay in the cache
            planar = ImageViews.of_images(
                [planes[: image.size].reshape(channels, *image.shape[:2]).transpose(1, 2, 0)]
            )
            self.take(np.array([row])).paste(planar)
            planar.copy_into(ImageViews.of_images([image]))
        return images if self.spec.layout else [image[..., 0] for image in images]

    def paste(self, targets: ImageViews) -> None:
        """Write them into planes of their sizes."""
        channels, table = self.views.channels, targets.table
        require(len(table) == len(self) and (table["pixel_step"] == 1).all())
        require((table["height"] == self.sizes[:, 0]).all() and (table["width"] == self.sizes[:, 1]).all())
        fill = np.full(channels, self.fill or 0, np.uint8)
        kernels.geometry.paint.paste(targets.real(channels), self.views.real(channels), fill)
