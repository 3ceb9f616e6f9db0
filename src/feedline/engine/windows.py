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
from numpy.typing import DTypeLike

from feedline import kernels
from feedline.batch.buffers import Buffers, aligned_empty
from feedline.batch.calls import Calls
from feedline.batch.column import Column
from feedline.batch.lazy import Gather, ImageViews, RaggedImages, Stack
from feedline.core.spec import Array, Spec, is_image, resize_spec
from feedline.ops.image import Lengths, as_hwc, as_int64_array, get_image_size
from feedline.ops.moves import CropMove, FlipMove, Move, PadMove, ResizeMove, TransposeMove


class RoiPlan:
    """Views of a batch of images, to which moves are applied without touching a pixel. Layers are only of uint8."""

    def __init__(self, views: ImageViews, height: Lengths, width: Lengths) -> None:
        self.views, self.height, self.width = views, height, width
        self.border: PadMove | None = None
        """What the views show outside their images."""
        self.last_resize: ResizeMove | None = None
        """A resize of the views that is left to whatever writes them."""
        self._layers: list[_Layer] = []

    @classmethod
    def from_column(cls, column: Column, dtype: DTypeLike = np.uint8) -> tuple["RoiPlan | None", Spec]:
        """Return a plan and the first row's spec. There is no plan unless all rows have `dtype` and equal channels."""
        values = column.values
        if isinstance(values, RaggedImages):
            roi, spec = cls._from_ragged(values)
            return roi if spec.dtype == dtype else None, spec
        if isinstance(values, np.ndarray):
            values = Gather(Stack([values]), np.arange(len(values)))
        if isinstance(values, Gather):
            spec = Spec(values.stack.dtype, values.stack.row_shape, column.layout)
            if not (spec.dtype == dtype and is_image(spec)):
                return None, spec
            return cls(values.views(planar=spec.layout == "CHW"), *get_image_size(spec)), spec
        assert isinstance(values, list)
        spec = column.spec()
        if not (spec.dtype == dtype and is_image(spec)) or not all(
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

    def apply(self, move: Move, in_floats: bool = False) -> None:
        """Apply any move but a warp or a displacement. A resize `in_floats` must be the last."""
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
            case ResizeMove() if in_floats:
                self.last_resize = move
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

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and width that all the images have, if they must be alike."""
        return (
            (self.height, self.width)
            if isinstance(self.height, int) and isinstance(self.width, int)
            else None
        )

    @property
    def has_layers(self) -> bool:
        return bool(self._layers)

    def plan(
        self, rows: slice, sources: ImageViews, buffers: Buffers, calls: Calls, is_transient: bool
    ) -> ImageViews:
        """Add the calls that compute the layers for some rows, from real views of what `trace_back` asked for.

        A transient result lasts only for its own row's calls.
        """
        for layer in self._layers:
            windows, is_last = layer.windows[rows], layer is self._layers[-1]
            out = ImageViews.empty(
                windows, sources.channels, buffers, layer.row_multiple, is_transient or not is_last
            )
            layer.plan(rows, out.table, sources, calls)
            calls.keep(out)
            sources = layer.shown[rows].rebase(out, windows)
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
    row_multiple = 1
    """The bytes to which its kernel rounds up a row of pixels."""

    @abstractmethod
    def find_inputs(self) -> ImageViews:
        """Return views of the part of each input that the windows are computed from."""

    @abstractmethod
    def plan(self, rows: slice, out: Array, inputs: ImageViews, calls: Calls) -> None:
        """Add the call that computes the windows of some rows, from real views of what `find_inputs` asked for."""


class _BorderLayer(_Layer):
    def __init__(self, sources: ImageViews, border: PadMove) -> None:
        self._sources, self._border = sources, border

    def find_inputs(self) -> ImageViews:
        _crop(self._sources.table, list(self.windows.T), self._border)
        return self._sources

    def plan(self, rows: slice, out: Array, inputs: ImageViews, calls: Calls) -> None:
        border = encode_border(self._border, inputs.channels)
        calls.add(kernels.paint.fill_borders, out, inputs.get_checked_table(inputs.channels), *border)


class _ResizeLayer(_Layer):
    def __init__(self, sources: ImageViews, move: ResizeMove) -> None:
        self._sources, self._move = sources, move
        self._filter = kernels.resize.FILTERS.index(move.filter)
        self._jobs = np.empty(len(sources), kernels.resize.JOB)
        self.row_multiple = kernels.resize.ROW_MULTIPLE

    def find_inputs(self) -> ImageViews:
        needed = np.empty_like(self._sources.table)
        kernels.resize.fill_jobs(
            self._jobs, as_int64_array(self._move.height), as_int64_array(self._move.width), self.windows
        )
        kernels.resize.narrow_to_inputs(needed, self._sources.table, self._jobs, self._filter)
        return ImageViews(needed, self._sources.channels, self._sources.owner)

    def plan(self, rows: slice, out: Array, inputs: ImageViews, calls: Calls) -> None:
        work = self._sources.table[rows], self._jobs[rows], self._filter, inputs.channels
        scratch_bytes, taps = kernels.resize.measure_scratch(*work)
        scratch = aligned_empty((scratch_bytes,), np.uint8), np.empty((2, taps), np.int32), np.empty(taps)
        calls.add(kernels.resize.resample, out, inputs.get_checked_table(inputs.channels), *work, *scratch)


def is_pixels(spec: Spec) -> bool:
    """Whether a spec is that of a uint8 image, which is what the fused kernels take."""
    return spec.dtype == np.uint8 and is_image(spec)


def encode_border(border: PadMove | None, channels: int, dtype: DTypeLike = np.uint8) -> tuple[int, Array]:
    """Return a border's mode and fill as kernels take them."""
    mode, fill = (border.mode, border.fill) if border else ("constant", 0)
    return kernels.paint.PADDING_MODES.index(mode), np.full(channels, fill, dtype)


def list_areas(windows: Array) -> list[int]:
    """Return each window's pixel count."""
    return [*map(operator.mul, windows[:, 2].tolist(), windows[:, 3].tolist())]


def _crop(table: Array, window: Sequence[Lengths], border: PadMove | None) -> None:
    top, left, height, width = map(as_int64_array, window)
    is_mirrored = border is not None and border.mode in ("reflect", "symmetric")
    kernels.views.crop(table, top, left, height, width, is_mirrored)
