"""Views of uint8 images, as kernels take them: raw addresses, with the memory that those point into."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline import kernels
from feedline.core.spec import Array


@dataclass(frozen=True)
class ImageViews:
    table: Array
    """A `kernels.geometry.views.VIEW` for each image."""
    channels: int
    owner: object
    """Keeps the pixels alive. It is None while the views are virtual."""

    @classmethod
    def of_images(cls, images: Sequence[Array]) -> "ImageViews":
        """Of HWC arrays of any sizes and strides."""
        require(all(image.dtype == np.uint8 and image.shape[2:] == images[0].shape[2:] for image in images))
        described = [(image.ctypes.data, *image.shape[:2], *image.strides, 0, 0) for image in images]
        return cls(np.array(described, kernels.geometry.views.VIEW), images[0].shape[2], images)

    @classmethod
    def virtual(cls, count: int, heights: Array, widths: Array, channels: int) -> "ImageViews":
        """Of images that are still to be made. Sides are one for all, or one for each."""
        table = np.empty(count, kernels.geometry.views.VIEW)
        kernels.geometry.views.make_virtual(table, heights, widths)
        return cls(table, channels, None)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: slice | Array) -> "ImageViews":
        return ImageViews(self.table[rows], self.channels, self.owner)

    def real(self, channels: int) -> Array:
        """The table, for a kernel that will read or write so many channels of each image."""
        require(self.owner is not None and channels == self.channels)
        return self.table

    def windows(self) -> Array:
        """The (top, left, height, width) that each virtual view shows."""
        windows = np.empty((len(self), 4), np.int64)
        kernels.geometry.views.cover(windows, self.table)
        return windows

    def rebased(self, made: "ImageViews", windows: Array) -> "ImageViews":
        """Virtual views as real ones, now that `windows` of their images have been `made`."""
        table = np.empty_like(self.table)
        require(self.owner is None and len(self) == len(made) == len(windows))
        require(kernels.geometry.views.rebase(table, self.table, made.real(self.channels), windows))
        return ImageViews(table, self.channels, made.owner)

    def copy_into(self, targets: "ImageViews") -> None:
        """The targets are contiguous HWC images of the same sizes."""
        require(len(targets) == len(self))
        require(
            kernels.geometry.interleave.copy(
                self.real(self.channels), targets.real(self.channels), self.channels
            )
        )


def require(fits: object) -> None:
    """Kernels check no bounds. Unlike `assert`, this stays under `python -O`."""
    if not fits:
        raise RuntimeError("A kernel was about to be given memory of the wrong size. Please report this")
