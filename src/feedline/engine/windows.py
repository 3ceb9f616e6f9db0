"""The fused route: moves edit a table of views, and only the pixels that are kept are ever made.

A resize, or a border that later moves must see, begins a layer: a virtual image that is made from the one
before. What the last views show is traced back through the layers to the source, and then made forwards.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers, aligned_empty
from feedline.batch.column import Column
from feedline.batch.lazy import Gather, ImageViews, RaggedImages, Stack
from feedline.core.spec import Array, Spec, is_image, resized
from feedline.ops.image import Lengths, as_hwc, each, height_and_width
from feedline.ops.moves import CropMove, FlipMove, Move, PadMove, ResizeMove, TransposeMove


class RoiPlan:
    def __init__(self, views: ImageViews, height: Lengths, width: Lengths) -> None:
        self.views, self.height, self.width = views, height, width
        self.border: PadMove | None = None
        """What the views show outside their images."""
        self._layers: list[_Layer] = []

    @classmethod
    def of_column(cls, column: Column) -> tuple["RoiPlan | None", Spec]:
        """None unless it holds uint8 images with one number of channels."""
        values = column.values
        if isinstance(values, RaggedImages):
            return cls._of_framed(values)
        if isinstance(values, np.ndarray):
            values = Gather(Stack([values]), np.arange(len(values)))
        if isinstance(values, Gather):
            spec = Spec(values.stack.dtype, values.stack.row_shape, column.layout)
            if not is_pixels(spec):
                return None, spec
            return cls(values.views(planar=spec.layout == "CHW"), *height_and_width(spec)), spec
        assert isinstance(values, list)
        spec = column.spec()
        if not is_pixels(spec) or not all(
            isinstance(each, np.ndarray)
            and each.size
            and (each.dtype, each.ndim) == (spec.dtype, len(spec.shape))
            for each in values
        ):
            return None, spec
        images = [as_hwc(image[None], spec)[0] for image in values]
        if len({image.shape[2] for image in images}) > 1:
            return None, spec
        views, sizes = ImageViews.of_images(images), {image.shape[:2] for image in images}
        size = sizes.pop() if len(sizes) == 1 else (views.table["height"].copy(), views.table["width"].copy())
        return cls(views, *size), spec

    @classmethod
    def _of_framed(cls, framed: RaggedImages) -> tuple["RoiPlan", Spec]:
        views, first = replace(framed.views, table=framed.views.table.copy()), framed.sizes[0].tolist()
        layers = cls(views, *(first if (framed.sizes == first).all() else framed.sizes.T.copy()))
        if framed.fill:
            layers.border = PadMove(layers.height, layers.width, 0, 0, framed.fill, "constant")
        return layers, resized(framed.spec, *first)

    def move(self, move: Move) -> None:
        if self.border and isinstance(move, PadMove | ResizeMove):
            self._begin(_Bordered(self.views, self.border), self.height, self.width)
        edit, table = kernels.views, self.views.table
        match move:
            case PadMove():
                edit.pad(table, each(move.top), each(move.left))
                self.border = move
            case CropMove():
                _crop(table, (move.top, move.left, move.height, move.width), self.border)
            case FlipMove():
                edit.flip(
                    table, move.chosen, move.vertical, each(self.height if move.vertical else self.width)
                )
            case TransposeMove():
                edit.transpose(table, move.chosen)
            case ResizeMove():
                self._begin(_Resized(self.views, move), move.height, move.width)
            case _:
                raise NotImplementedError(f"Views cannot make a {type(move).__name__}")
        self.height, self.width = move.height, move.width

    def traced_back(self) -> ImageViews:
        """Once all moves are made: views of the part of each source that is needed."""
        needed = self.views
        for layer in reversed(self._layers):
            layer.shown, layer.windows = needed, needed.windows()
            needed = layer.reads()
        return needed

    @property
    def windows(self) -> list[Array]:
        """What is made of each layer."""
        return [layer.windows for layer in self._layers]

    def made(self, rows: slice, needed: ImageViews, buffers: Buffers) -> ImageViews:
        """Real views of some results, from real views of what `traced_back` named for them."""
        for layer in self._layers:
            needed = layer.shown[rows].rebased(layer.make(rows, needed, buffers), layer.windows[rows])
        return needed

    def _begin(self, layer: "_Layer", height: Lengths, width: Lengths) -> None:
        self._layers.append(layer)
        self.views = ImageViews.virtual(len(self.views), each(height), each(width), self.views.channels)
        self.border = None


def is_pixels(spec: Spec) -> bool:
    """Whether the kernels take it."""
    return spec.dtype == np.uint8 and is_image(spec)


def border_params(border: PadMove | None, channels: int) -> tuple[int, Array]:
    """Its mode and fill, as kernels take them."""
    mode, fill = (border.mode, border.fill) if border else ("constant", 0)
    return kernels.paint.PADDING_MODES.index(mode), np.full(channels, fill, np.uint8)


def _crop(table: Array, window: Sequence[Lengths], border: PadMove | None) -> None:
    top, left, height, width = map(each, window)
    mirrors = border is not None and border.mode in ("reflect", "symmetric")
    kernels.views.crop(table, top, left, height, width, mirrors)


class _Layer(ABC):
    shown: ImageViews
    """Virtual views of all that is read of it."""
    windows: Array
    """The rectangles that those cover."""

    @abstractmethod
    def reads(self) -> ImageViews:
        """Views of the part of each source that its windows are made from."""

    @abstractmethod
    def make(self, rows: slice, needed: ImageViews, buffers: Buffers) -> ImageViews:
        """Some of its windows. `needed` are real views of what `reads` named for them."""


class _Bordered(_Layer):
    def __init__(self, sources: ImageViews, border: PadMove) -> None:
        self._sources, self._border = sources, border

    def reads(self) -> ImageViews:
        _crop(self._sources.table, list(self.windows.T), self._border)
        return self._sources

    def make(self, rows: slice, needed: ImageViews, buffers: Buffers) -> ImageViews:
        windows, channels, made = self.windows[rows], needed.channels, np.empty_like(needed.table)
        out = buffers.empty((channels * sum(areas_of(windows)),), np.uint8)
        params = border_params(self._border, channels)
        kernels.paint.fill_borders(made, out, needed.real(channels), windows, *params)
        return ImageViews(made, channels, out)


class _Resized(_Layer):
    def __init__(self, sources: ImageViews, move: ResizeMove) -> None:
        self._sources, self._move = sources, move
        self._radius = kernels.resize.FILTERS.index(move.filter)
        self._jobs = np.empty(len(sources), kernels.resize.JOB)

    def reads(self) -> ImageViews:
        resample, needed = kernels.resize, np.empty_like(self._sources.table)
        resample.describe(self._jobs, each(self._move.height), each(self._move.width), self.windows)
        resample.narrow(needed, self._sources.table, self._jobs, self._radius)
        return replace(self._sources, table=needed)

    def make(self, rows: slice, needed: ImageViews, buffers: Buffers) -> ImageViews:
        channels, sources = needed.channels, self._sources.table[rows]
        tables = needed.real(channels), sources, self._jobs[rows], self._radius, channels
        size, scratch, taps = kernels.resize.measure(*tables[1:])
        out, made = buffers.empty((size,), np.uint8), np.empty_like(sources)
        room = aligned_empty((scratch,), np.uint8), np.empty((2, taps), np.int32), np.empty(taps, np.float64)
        kernels.resize.resample(made, out, *tables, *room)
        return ImageViews(made, channels, out)


def areas_of(windows: Array) -> list[int]:
    return [*map(operator.mul, windows[:, 2].tolist(), windows[:, 3].tolist())]
