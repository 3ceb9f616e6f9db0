"""Frames: what geometric transforms act on."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

import numpy as np

from feedline.core.spec import Array
from feedline.steps.arguments import PaddingMode

Lengths: TypeAlias = int | Array
"""One number for all samples, or an int64 for each."""
Margins: TypeAlias = tuple[Lengths, Lengths, Lengths, Lengths]
"""Left, top, right and bottom."""


class Frame(Protocol):
    @property
    def height(self) -> Lengths: ...

    @property
    def width(self) -> Lengths: ...

    def pad(self, margins: Margins, fill: float | Sequence[float], mode: PaddingMode) -> None: ...

    def crop(self, top: Lengths, left: Lengths, height: int, width: int) -> None:
        """Keep a window, which is inside every image."""

    def flip(self, chosen: Array, *, vertical: bool) -> None: ...


class ArrayFrame:
    """Moves the pixels of an NHWC batch of any dtype, in plain NumPy."""

    def __init__(self, images: Array) -> None:
        self.images = images

    @property
    def height(self) -> int:
        return int(self.images.shape[1])

    @property
    def width(self) -> int:
        return int(self.images.shape[2])

    def pad(self, margins: Margins, fill: float | Sequence[float], mode: PaddingMode) -> None:
        left, top, right, bottom = map(int, margins)
        if mode != "constant":
            self.images = np.pad(self.images, ((0, 0), (top, bottom), (left, right), (0, 0)), mode)
            return
        count, height, width, channels = self.images.shape
        padded = np.empty((count, top + height + bottom, left + width + right, channels), self.images.dtype)
        padded[...] = fill
        padded[:, top : top + height, left : left + width] = self.images
        self.images = padded

    def crop(self, top: Lengths, left: Lengths, height: int, width: int) -> None:
        windows = np.lib.stride_tricks.sliding_window_view(self.images, (height, width), axis=(1, 2))
        self.images = windows[np.arange(len(windows)), top, left].transpose(0, 2, 3, 1)

    def flip(self, chosen: Array, *, vertical: bool) -> None:
        self.images = np.where(chosen[:, None, None, None], np.flip(self.images, 2 - vertical), self.images)


def at_least_zero(lengths: Lengths) -> Lengths:
    return max(lengths, 0) if isinstance(lengths, int) else np.maximum(lengths, 0)


def each(lengths: Lengths) -> Array:
    """As kernels take numbers: an array of one for all samples, or of one for each."""
    return np.array(lengths, np.int64, ndmin=1, copy=None, order="C")
