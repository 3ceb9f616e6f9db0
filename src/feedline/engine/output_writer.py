"""The last pass of a fused stage, which converts pixels, erases rectangles and writes the batch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from feedline import kernels
from feedline.batch.buffers import aligned_empty
from feedline.batch.calls import Calls
from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.lazy import Footprint, ImageViews, RaggedImages, repeat_row, require
from feedline.core.spec import Array, Spec, known_axes, known_shape, resize_spec
from feedline.engine.windows import RoiPlan, encode_border
from feedline.ops.conversion import Normalize
from feedline.ops.image import Erasing, Pointwise, as_hwc, from_hwc
from feedline.ops.moves import PadMove
from feedline.ops.transform import BatchedStep

_LEVELS = 256
_TOLERANCE = 2e-6  # well inside the 1e-5 that is promised
# Values that are only looked up need no arithmetic, so one compiled kernel serves every dtype of a size.
KERNEL_DTYPES = {1: np.uint8, 2: np.uint16, 4: np.float32, 8: np.uint64}


class OutputWriter:
    """Writes the rows of one batch in order, in one chunk or several."""

    def __init__(
        self,
        conversion: "Lut | Copy",
        erasing: Sequence[BatchedStep],
        context: BatchContext,
        only_moves: bool,
        as_planes: bool,
    ) -> None:
        """With `as_planes`, a stack of HWC images is a view of planes."""
        self._conversion, self._spec = conversion, conversion.spec
        self._erasing, self._context = erasing, context
        self._may_defer = only_moves and self._spec.layout != "CHW"
        self._is_transposed = as_planes and only_moves and self._spec.layout == "HWC"
        self._stacked: Array | None = None
        self._ragged: list[Array] = []
        self._deferred: list[RaggedImages] = []
        self._rows_written = 0

    def finish(self) -> Column:
        """Return the batch, once all rows have been added."""
        if self._deferred and (ragged := RaggedImages.concat(self._deferred)) is not None:
            return Column(ragged, self._spec.layout)
        if self._stacked is not None and len(self._stacked) < len(self._context):
            return Column(repeat_row(self._stacked, len(self._context)), self._spec.layout)
        values = self._ragged if self._stacked is None else self._stacked
        return Column(values, self._spec.layout, owned=True)

    def add(
        self, roi: RoiPlan, rows: slice, sources: ImageViews, calls: Calls, is_transient: bool = False
    ) -> None:
        """Plan the next rows, from real views of what `roi` needs. It has one size in every chunk, or in none.

        Transient rows must be the whole batch. They are all written in one place.
        """
        start, self._rows_written = self._rows_written, self._rows_written + len(sources)
        context, size = self._context.part(start, self._rows_written), roi.size
        views = roi.plan(rows, sources, context.buffers, calls, is_transient=size is not None)
        if size is None:
            calls.then(functools.partial(self._add_ragged, roi, rows, views, context))
            return
        if self._stacked is None:
            self._stacked = self._allocate(1 if is_transient else len(self._context), *size)
        self._write(self._stacked[start : self._rows_written], views, roi, size, context, calls)

    def defers(self, roi: RoiPlan) -> bool:
        """Whether images of different sizes would be handed on as views, and not copied."""
        return self._may_defer and not (roi.border and roi.border.mode != "constant")

    def _add_ragged(self, roi: RoiPlan, rows: slice, views: ImageViews, context: BatchContext) -> None:
        sizes, border = (
            np.stack(np.broadcast_arrays(roi.height, roi.width), axis=1)[rows],
            roi.border,
        )
        if self.defers(roi):
            fill = tuple(encode_border(border, views.channels)[1].tolist()) if border else None
            footprint = Footprint.SHOWN if roi.has_layers else Footprint.UNKNOWN
            self._deferred.append(
                RaggedImages(views, sizes, fill, resize_spec(self._spec, None, None), footprint)
            )
            return
        images: dict[int, Array] = {}
        for size in np.unique(sizes, axis=0).tolist():
            chosen = np.flatnonzero((sizes == size).all(axis=1))
            out, calls = self._allocate(len(chosen), *size), Calls(len(chosen))
            self._write(out, views[chosen], roi, size, context.take(chosen), calls)
            calls.run()
            images.update(zip(chosen.tolist(), out, strict=True))
        self._ragged += [images[row] for row in range(len(views))]

    def _allocate(self, count: int, height: int, width: int) -> Array:
        spec = resize_spec(self._spec, height, width)
        if self._is_transposed:
            return self._context.buffers.empty_planes((count, *known_shape(spec)))
        return self._context.buffers.empty((count, *known_shape(spec)), spec.dtype)

    def _write(
        self,
        out: Array,
        views: ImageViews,
        roi: RoiPlan,
        size: Sequence[int],
        context: BatchContext,
        calls: Calls,
    ) -> None:
        spec, conversion = resize_spec(self._spec, *size), self._conversion
        if isinstance(conversion, Copy) or roi.last_resize:
            planes = out[..., None] if spec.layout == "CHW" else as_hwc(out, spec)[:, None]
            require(planes.flags.carray and len(planes) in (1, len(views)))
            conversion.plan(planes, views.get_checked_table(planes.shape[1] * planes.shape[4]), roi, calls)
            return
        params = conversion.to_kernel_params(roi.border, self._is_transposed or spec.layout == "CHW")
        out = out.transpose(0, 3, 1, 2) if self._is_transposed else out
        drawn = (step.op.draw(context.draws(step.id.key), spec) for step in self._erasing)
        joined = bytearray().join(boxes.tobytes() for boxes in drawn)  # as bytes, to keep the GIL
        rects = np.frombuffer(joined, kernels.rects.RECT).reshape(-1, len(views))
        tile = np.empty((len(params.scale), *size), np.uint8)
        rows = out.reshape(len(out), -1).view(params.table.dtype)
        require(out.flags.carray and len(rows) in (1, len(views)) and rows.shape[1] == tile.size)
        is_staged = len(rects) and rows.strides[0] <= kernels.paint.MAX_STAGED_BYTES
        staged = aligned_empty((tile.size,), rows.dtype) if is_staged else rows[0, :0]
        calls.add(kernels.paint.paint, rows, views.get_checked_table(len(tile)), rects, params, tile, staged)


@dataclass(frozen=True)
class Lut:
    """What some steps make of each pixel value, found by running them on all 256."""

    spec: Spec
    """The spec of the output, apart from its height and width."""
    values: Array
    """What each level becomes, by channel."""
    scale: Array
    shift: Array
    table: Array
    box_fills: Array

    @classmethod
    def from_steps(cls, steps: Sequence[BatchedStep], spec: Spec, exact: bool) -> "Lut":
        """Run the steps on every level. Raises `DataError` if they refuse this spec, or any value of a pixel."""
        rect_count = sum(step.op._rect_count for step in steps if isinstance(step.op, Erasing))
        channels = known_axes(resize_spec(spec, 1, 1))[2]
        # One row of pixels: every level, then a slot for the colour of each rectangle.
        levels = (np.arange(_LEVELS + rect_count) % _LEVELS).astype(np.uint8)
        row, slot = from_hwc(np.tile(levels[:, None], (1, 1, 1, channels)), spec), _LEVELS
        for step in steps:
            op, (after,) = step.op, step.infer_outputs((resize_spec(spec, None, None),))
            if isinstance(op, Pointwise):
                row = op.apply(row, None, spec)
            elif isinstance(op, Erasing):
                if (color := op._get_fill(spec)) is not None:
                    as_hwc(row, spec)[0, 0, slot : slot + op._rect_count] = color
                slot += op._rect_count
            spec = after
        values = as_hwc(row, spec)[0, 0]
        scale, shift, is_linear = _fit_line(values[:_LEVELS], exact)
        bits = values.astype(values.dtype, order="C").view(KERNEL_DTYPES[values.itemsize])
        table = bits[:_LEVELS].T[: 0 if is_linear else channels]
        return cls(
            spec,
            values[:_LEVELS].T,
            scale,
            shift,
            np.array(table, order="C"),
            np.array(bits[_LEVELS:], order="C"),
        )

    def plan(self, out: Array, views: Array, roi: RoiPlan, calls: Calls) -> None:
        """Add the call that makes the `last_resize` of the levels' values. See `kernels.any_dtype` for `out`."""
        _plan_resize(out, views, np.uint8, np.ascontiguousarray(self.values), roi, calls)

    def to_kernel_params(self, border: PadMove | None, planar: bool) -> Any:
        return kernels.paint.PaintParams(
            planar,
            *encode_border(border, len(self.scale)),
            self.scale,
            self.shift,
            self.table,
            self.box_fills,
        )


@dataclass(frozen=True)
class Copy:
    """How pixels that are not uint8 are written: in the layout of `spec`, and then perhaps normalised."""

    spec: Spec
    normalize: Normalize | None

    def plan(self, out: Array, views: Array, roi: RoiPlan, calls: Calls) -> None:
        """Add the calls that write the views. See `kernels.any_dtype` for `out`."""
        _, planes, _, width, channels = out.shape
        if roi.last_resize:
            _plan_resize(out, views, np.float32, np.empty((0, 0), np.float32), roi, calls)
        else:
            words, (mode, fill) = (
                KERNEL_DTYPES[out.itemsize],
                encode_border(roi.border, planes * channels, out.dtype),
            )
            calls.add(kernels.any_dtype.copy, out.view(words), views, mode, fill.view(words))
        if self.normalize:
            by_channel = (
                np.full(planes * channels, value, out.dtype)
                for value in (self.normalize.mean, self.normalize.std)
            )
            rows = (np.tile(values.reshape(planes, channels), width) for values in by_channel)
            calls.add(kernels.any_dtype.normalize, out.reshape(*out.shape[:3], -1), *rows)


def _plan_resize(
    out: Array, views: Array, dtype: DTypeLike, table: Array, roi: RoiPlan, calls: Calls
) -> None:
    assert roi.last_resize
    filter = kernels.resize.FILTERS.index(roi.last_resize.filter)
    calls.add(kernels.any_dtype.resize, out, views, np.empty(0, dtype), table, filter)


def _fit_line(values: Array, exact: bool) -> tuple[Array, Array, bool]:
    """Return the scale and shift through each channel's ends, and whether they can stand for the table."""
    with np.errstate(all="ignore"):
        ends = values[[0, -1]].astype(np.float64)
        scale, shift = ((ends[1] - ends[0]) / (_LEVELS - 1)).astype(np.float32), ends[0].astype(np.float32)
        line = np.arange(_LEVELS, dtype=np.float32)[:, None] * scale + shift
        tolerance = 0 if exact or values.dtype == np.uint8 else _TOLERANCE
        fits = values.dtype in (np.uint8, np.float32) and np.allclose(line, values, tolerance, tolerance)
    return scale, shift, bool(fits)
