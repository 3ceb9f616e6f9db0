"""Working out which pixels a chain of moves needs, so that only those are ever decoded or resized.

Crops, flips and padding only edit a table of views. A resize, or a border that later moves must see, begins a layer:
a virtual image that is computed from the one before. What the last views show is traced back through the layers to a
region of interest in the source, and then computed forwards.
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
from feedline.core.spec import Array, Spec, is_image, resize_spec
from feedline.ops.image import Lengths, as_hwc, as_int64_array, get_image_size
from feedline.ops.moves import CropMove, FlipMove, Move, PadMove, ResizeMove, TransposeMove


class RoiPlan:
    """Views of a batch of uint8 images, to which moves are applied without touching a pixel."""

    def __init__(self, views: ImageViews, height: Lengths, width: Lengths) -> None:
        self.views, self.height, self.width = views, height, width
        self.border: PadMove | None = None
        """What the views show outside their images."""
        self._layers: list[_Layer] = []

    @classmethod
    def from_column(cls, column: Column) -> tuple["RoiPlan | None", Spec]:
        """Return a plan and the first row's spec. There is no plan unless all rows are uint8 with equal channels."""
        values = column.values
        if isinstance(values, RaggedImages):
            return cls._from_ragged(values)
        if isinstance(values, np.ndarray):
            values = Gather(Stack([values]), np.arange(len(values)))
        if isinstance(values, Gather):
            spec = Spec(values.stack.dtype, values.stack.row_shape, column.layout)
            if not is_pixels(spec):
                return None, spec
            return cls(values.views(planar=spec.layout == "CHW"), *get_image_size(spec)), spec
        assert isinstance(values, list)
        spec = column.spec()
        if not is_pixels(spec) or not all(
            isinstance(row, np.ndarray)
            and row.size
            and (row.dtype, row.ndim) == (spec.dtype, len(spec.shape))
            for row in values
        ):
            return None, spec
        images = [as_hwc(image[None], spec)[0] for image in values]
        if len({image.shape[2] for image in images}) > 1:
            return None, spec
        views, sizes = ImageViews.from_images(images), {image.shape[:2] for image in images}
        size = sizes.pop() if len(sizes) == 1 else (views.table["height"].copy(), views.table["width"].copy())
        return cls(views, *size), spec

    @classmethod
    def _from_ragged(cls, images: RaggedImages) -> tuple["RoiPlan", Spec]:
        views, first_size = replace(images.views, table=images.views.table.copy()), images.sizes[0].tolist()
        roi = cls(views, *(first_size if (images.sizes == first_size).all() else images.sizes.T.copy()))
        if images.fill:
            roi.border = PadMove(roi.height, roi.width, 0, 0, fill=images.fill)
        return roi, resize_spec(images.spec, *first_size)

    def apply(self, move: Move) -> None:
        """Apply any move but a warp or a displacement."""
        if self.border and isinstance(move, PadMove | ResizeMove):
            self._add_layer(_BorderLayer(self.views, self.border), self.height, self.width)
        table = self.views.table
        match move:
            case PadMove():
                kernels.views.pad(table, as_int64_array(move.top), as_int64_array(move.left))
                self.border = move
            case CropMove():
                _crop(table, (move.top, move.left, move.height, move.width), self.border)
            case FlipMove():
                length = self.height if move.vertical else self.width
                kernels.views.flip(table, move.chosen, move.vertical, as_int64_array(length))
            case TransposeMove():
                kernels.views.transpose(table, move.chosen)
            case ResizeMove():
                self._add_layer(_ResizeLayer(self.views, move), move.height, move.width)
            case _:
                raise NotImplementedError(f"Views cannot make a {type(move).__name__}")
        self.height, self.width = move.height, move.width

    def trace_back(self) -> ImageViews:
        """Return views of the part of each source image that is needed, once all moves are applied."""
        needed = self.views
        for layer in reversed(self._layers):
            layer.shown, layer.windows = needed, needed.windows()
            needed = layer.find_inputs()
        return needed

    @property
    def windows(self) -> list[Array]:
        """For each layer, the windows of it that are computed."""
        return [layer.windows for layer in self._layers]

    def compute(self, rows: slice, sources: ImageViews, buffers: Buffers) -> ImageViews:
        """Compute the layers for some rows, from real views of what `trace_back` asked for."""
        for layer in self._layers:
            sources = layer.shown[rows].rebase(layer.compute(rows, sources, buffers), layer.windows[rows])
        return sources

    def _add_layer(self, layer: "_Layer", height: Lengths, width: Lengths) -> None:
        self._layers.append(layer)
        self.views = ImageViews.virtual(
            len(self.views), as_int64_array(height), as_int64_array(width), self.views.channels
        )
        self.border = None


class _Layer(ABC):
    shown: ImageViews
    """Virtual views of all that is read of this layer."""
    windows: Array
    """The rectangles that those views cover."""

    @abstractmethod
    def find_inputs(self) -> ImageViews:
        """Return views of the part of each input that the windows are computed from."""

    @abstractmethod
    def compute(self, rows: slice, inputs: ImageViews, buffers: Buffers) -> ImageViews:
        """Compute the windows of some rows, from real views of what `find_inputs` asked for."""


class _BorderLayer(_Layer):
    def __init__(self, sources: ImageViews, border: PadMove) -> None:
        self._sources, self._border = sources, border

    def find_inputs(self) -> ImageViews:
        _crop(self._sources.table, list(self.windows.T), self._border)
        return self._sources

    def compute(self, rows: slice, inputs: ImageViews, buffers: Buffers) -> ImageViews:
        windows, channels, table = self.windows[rows], inputs.channels, np.empty_like(inputs.table)
        out = buffers.empty((channels * sum(list_areas(windows)),), np.uint8)
        border = encode_border(self._border, channels)
        kernels.paint.fill_borders(table, out, inputs.get_checked_table(channels), windows, *border)
        return ImageViews(table, channels, out)


class _ResizeLayer(_Layer):
    def __init__(self, sources: ImageViews, move: ResizeMove) -> None:
        self._sources, self._move = sources, move
        self._filter = kernels.resize.FILTERS.index(move.filter)
        self._jobs = np.empty(len(sources), kernels.resize.JOB)

    def find_inputs(self) -> ImageViews:
        needed = np.empty_like(self._sources.table)
        kernels.resize.fill_jobs(
            self._jobs, as_int64_array(self._move.height), as_int64_array(self._move.width), self.windows
        )
        kernels.resize.narrow_to_inputs(needed, self._sources.table, self._jobs, self._filter)
        return replace(self._sources, table=needed)

    def compute(self, rows: slice, inputs: ImageViews, buffers: Buffers) -> ImageViews:
        channels, sources = inputs.channels, self._sources.table[rows]
        work = sources, self._jobs[rows], self._filter, channels
        out_bytes, scratch_bytes, taps = kernels.resize.measure_buffers(*work)
        out, table = buffers.empty((out_bytes,), np.uint8), np.empty_like(sources)
        scratch = aligned_empty((scratch_bytes,), np.uint8), np.empty((2, taps), np.int32), np.empty(taps)
        kernels.resize.resample(table, out, inputs.get_checked_table(channels), *work, *scratch)
        return ImageViews(table, channels, out)


def is_pixels(spec: Spec) -> bool:
    """Whether a spec is that of a uint8 image, which is what the fused kernels take."""
    return spec.dtype == np.uint8 and is_image(spec)


def encode_border(border: PadMove | None, channels: int) -> tuple[int, Array]:
    """Return a border's mode and fill as kernels take them."""
    mode, fill = (border.mode, border.fill) if border else ("constant", 0)
    return kernels.paint.PADDING_MODES.index(mode), np.full(channels, fill, np.uint8)


def list_areas(windows: Array) -> list[int]:
    """Return each window's pixel count."""
    return [*map(operator.mul, windows[:, 2].tolist(), windows[:, 3].tolist())]


def _crop(table: Array, window: Sequence[Lengths], border: PadMove | None) -> None:
    top, left, height, width = map(as_int64_array, window)
    is_mirrored = border is not None and border.mode in ("reflect", "symmetric")
    kernels.views.crop(table, top, left, height, width, is_mirrored)
