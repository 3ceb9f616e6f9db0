"""The stages that decode, move, convert and erase in one pass."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline import kernels
from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.lazy import ByteRanges, Files, Gather, ImageViews, RaggedImages, require
from feedline.core.errors import DataError, RowError, renumber_errors
from feedline.core.spec import Array, Spec, known_axes, known_shape, resized
from feedline.engine.windows import RoiPlan, areas_of, border_params
from feedline.io.decoder import BatchDecoder, runs
from feedline.io.seek_index import SeekIndex
from feedline.kernels.compiling import background
from feedline.ops.branching import Branching
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.geometric import Geometric, moves_of
from feedline.ops.image import Erasing, Pointwise, as_hwc, from_hwc
from feedline.ops.moves import PadMove, ResizeMove
from feedline.ops.step import Specs, Stage, Step, run_chain
from feedline.ops.transform import BatchedStep

_LEVELS = 256
_TOLERANCE = 2e-6  # well inside the 1e-5 that is promised
# Values that are only looked up need no arithmetic, so one compiled kernel serves every dtype of a size.
KERNEL_DTYPES = {1: np.uint8, 2: np.uint16, 4: np.float32, 8: np.uint64}

_ALL = slice(None)


@dataclass(frozen=True)
class Lut:
    spec: Spec
    """Of the output, apart from its height and width."""
    values: Array
    """What each level becomes, by channel."""
    scale: Array
    shift: Array
    table: Array
    box_fills: Array

    @classmethod
    def of(cls, steps: Sequence[BatchedStep], spec: Spec, exact: bool) -> "Lut":
        """A `DataError` if the steps refuse this spec, or any value that a pixel could have."""
        boxes = sum(isinstance(step.op, Erasing) for step in steps)
        channels = known_axes(resized(spec, 1, 1))[2]
        # One row of pixels: every level, then a place for each erasing step to put its colour.
        levels = (np.arange(_LEVELS + boxes) % _LEVELS).astype(np.uint8)
        row, place = from_hwc(np.tile(levels[:, None], (1, 1, 1, channels)), spec), _LEVELS
        for step in steps:
            op, (after,) = step.op, step.outputs_for((resized(spec, None, None),))
            if isinstance(op, Pointwise):
                row = op.apply(row, None, spec)
            elif isinstance(op, Erasing):
                if (paint := op._fill_color(spec)) is not None:
                    as_hwc(row, spec)[0, 0, place] = paint
                place += 1
            spec = after
        values = as_hwc(row, spec)[0, 0]
        scale, shift, is_linear = _line(values[:_LEVELS], exact)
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

    def params(self, border: PadMove | None, planar: bool) -> Any:
        return kernels.paint.PaintParams(
            planar,
            *border_params(border, len(self.scale)),
            self.scale,
            self.shift,
            self.table,
            self.box_fills,
        )


def _line(values: Array, exact: bool) -> tuple[Array, Array, bool]:
    """The scale and shift through each channel's ends, and whether they can stand for the table."""
    with np.errstate(all="ignore"):
        ends = values[[0, -1]].astype(np.float64)
        scale, shift = ((ends[1] - ends[0]) / (_LEVELS - 1)).astype(np.float32), ends[0].astype(np.float32)
        line = np.arange(_LEVELS, dtype=np.float32)[:, None] * scale + shift
        tolerance = 0 if exact or values.dtype == np.uint8 else _TOLERANCE
        fits = values.dtype in (np.uint8, np.float32) and np.allclose(line, values, tolerance, tolerance)
    return scale, shift, bool(fits)


class OutputWriter:
    """Takes the rows of one batch in order, in one piece or several."""

    def __init__(
        self,
        lut: Lut,
        erasing: Sequence[BatchedStep],
        context: BatchContext,
        only_moves: bool,
        as_planes: bool,
    ) -> None:
        """With `as_planes`, a stack of HWC images is a view of planes."""
        self._lut, self._erasing, self._context = lut, erasing, context
        self._may_defer = only_moves and lut.spec.layout != "CHW"
        self._is_transposed = as_planes and only_moves and lut.spec.layout == "HWC"
        self._stacked: Array | None = None
        self._ragged: list[Array] = []
        self._deferred: list[RaggedImages] = []
        self._done = 0

    def column(self) -> Column:
        if self._deferred and (framed := RaggedImages.concatenated(self._deferred)) is not None:
            return Column(framed, self._lut.spec.layout)
        values = self._ragged if self._stacked is None else self._stacked
        return Column(values, self._lut.spec.layout, owned=True)

    def add(self, roi: RoiPlan, rows: slice, views: ImageViews) -> None:
        """Some rows. The size is an int in every piece of a batch, and the same one, or in none."""
        start, self._done = self._done, self._done + len(views)
        context = self._context.part(start, self._done)
        if isinstance(roi.height, int) and isinstance(roi.width, int):
            if self._stacked is None:
                self._stacked = self._empty(len(self._context), roi.height, roi.width)
            self._paint(self._stacked[start : self._done], views, roi, (roi.height, roi.width), context)
            return
        sizes, border = (
            np.stack(np.broadcast_arrays(roi.height, roi.width), axis=1)[rows],
            roi.border,
        )
        if self._may_defer and not (border and border.mode != "constant"):
            fill = tuple(border_params(border, views.channels)[1].tolist()) if border else None
            self._deferred.append(RaggedImages(views, sizes, fill, resized(self._lut.spec, None, None)))
            return
        images: dict[int, Array] = {}
        for size in np.unique(sizes, axis=0).tolist():
            chosen = np.flatnonzero((sizes == size).all(axis=1))
            self._paint(
                out := self._empty(len(chosen), *size), views[chosen], roi, size, context.take(chosen)
            )
            images.update(zip(chosen.tolist(), out, strict=True))
        self._ragged += [images[row] for row in range(len(views))]

    def _empty(self, count: int, height: int, width: int) -> Array:
        spec = resized(self._lut.spec, height, width)
        if self._is_transposed:
            return self._context.buffers.empty_planes((count, *known_shape(spec)))
        return self._context.buffers.empty((count, *known_shape(spec)), spec.dtype)

    def _paint(
        self, out: Array, views: ImageViews, roi: RoiPlan, size: Sequence[int], context: BatchContext
    ) -> None:
        spec = resized(self._lut.spec, *size)
        params = self._lut.params(roi.border, self._is_transposed or spec.layout == "CHW")
        out = out.transpose(0, 3, 1, 2) if self._is_transposed else out
        rects = np.empty((len(self._erasing), len(views)), kernels.rects.RECT)
        for row, step in zip(rects, self._erasing, strict=True):  # copied as bytes, to keep the GIL
            row.data.cast("B")[:] = step.op.draw(context.draws(step.id.key), spec).data.cast("B")
        tile = np.empty((len(params.scale), *size), np.uint8)
        rows = out.reshape(len(out), -1).view(params.table.dtype)
        require(out.flags.carray and rows.shape == (len(views), tile.size))
        kernels.paint.paint(rows, views.real(len(tile)), rects, params, tile)


@dataclass(frozen=True)
class OnePass(Stage):
    """Steps on one column that a kernel runs together."""

    steps: tuple[Step, ...]

    def explain(self) -> list[str]:
        return [f"fused: {' > '.join(repr(step.op) for step in self.steps)}"]

    @property
    def results(self) -> list[Specs]:
        return [self.steps[-1].outputs]


@dataclass(frozen=True)
class FusedStage(OnePass):
    """Geometric steps edit views, the others become a `Lut`, and `kernels.paint.paint` does the rest.

    Input that the kernels cannot take goes through the steps one by one, which also words any error.
    """

    steps: tuple[BatchedStep, ...]
    exact: bool
    is_edited: bool
    """A pixel program comes next, which is quickest on planes."""
    _luts: dict[Spec, Lut | None] = field(default_factory=dict, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        if any(isinstance(move, ResizeMove) for step in self.steps for move in moves_of(step)):
            background.foresee("resize.resample")
        if dtype := KERNEL_DTYPES.get(self.steps[-1].outputs[0].dtype.itemsize):
            background.foresee(f"paint.paint({dtype.__name__}")

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        (column,) = columns
        with context.error_context(self.steps[0].id.title):
            if not isinstance(column.values, Gather | Files | ByteRanges | RaggedImages):
                column = column.load(context.buffers)
            try:
                fused = self._fused(column, context)
            except RowError as error:
                culprit = np.array([error.row])
                run_chain(self.steps, [column.take(culprit)], context.take(culprit))
                raise
        return [fused] if fused else run_chain(self.steps, [column], context)

    def _fused(self, column: Column, context: BatchContext) -> Column | None:
        roi, spec = RoiPlan.of_column(column)
        if not (roi and (painter := self._painter(spec, context))):
            return None
        needed = self._moved(roi, context)
        for rows in _runs(roi.windows) if len(roi.windows) > 1 else [_ALL]:
            painter.add(roi, rows, roi.made(rows, needed[rows], context.buffers))
        return painter.column()

    def _painter(self, spec: Spec, context: BatchContext) -> OutputWriter | None:
        key = resized(spec, None, None)
        if key not in self._luts:
            try:
                self._luts[key] = Lut.of(self.steps, key, self.exact)
            except DataError:
                self._luts[key] = None
        lut = self._luts[key]
        return OutputWriter(lut, self._erasing, context, self._only_moves, self.is_edited) if lut else None

    @functools.cached_property
    def _only_moves(self) -> bool:
        return all(isinstance(step.op, Geometric | Decode) for step in self.steps)

    @functools.cached_property
    def _erasing(self) -> list[BatchedStep]:
        return [step for step in self.steps if isinstance(step.op, Erasing)]

    def _moved(self, roi: RoiPlan, context: BatchContext) -> ImageViews:
        """Make every step's moves, and say what they need of the source."""
        for step in self.steps:
            if isinstance(step.op, Geometric):
                for move in step.op._moves(context.draws(step.id.key), roi.height, roi.width):
                    roi.move(move)
        return roi.traced_back()


@dataclass(frozen=True)
class DecodingStage(FusedStage):
    """The same after a Decode, which is asked for just the window that the other steps keep."""

    decode: Decode
    index: SeekIndex | None
    hands_on: bool
    """One of our own steps comes next, which may take the pixels as they were decoded."""

    def explain(self) -> list[str]:
        return super().explain() + ([f"  {self.index.describe()}"] if self.index else [])

    def _fused(self, column: Column, context: BatchContext) -> Column | None:
        if len(self.steps) == 1 and not self.hands_on:
            return self._whole(column, context) if _is_encoded(column) else None
        made = self.painted([self], column, context)
        return made[0] if made else None

    def painted(
        self, stages: Sequence[FusedStage], column: Column, context: BatchContext
    ) -> list[Column] | None:
        """What each stage makes of the pictures, which are decoded once. None unless the kernels take them."""
        spec = self.decode.spec(ENCODED)
        painters = [painter for stage in stages if (painter := stage._painter(spec, context))]
        if len(painters) < len(stages) or not _is_encoded(column):
            return None
        for rows, spans in column.spans(context.buffers):
            with renumber_errors(rows):
                self._paint(self._pictures(spans), stages, painters, context.part(rows.start, rows.stop))
        return [painter.column() for painter in painters]

    def _pictures(self, spans: ByteRanges) -> BatchDecoder:
        return BatchDecoder(spans, self.decode._decoding, self.index)

    def _whole(self, column: Column, context: BatchContext) -> Column:
        images = []
        for rows, spans in column.spans(context.buffers):
            with renumber_errors(rows):
                images += (pictures := self._pictures(spans)).whole(context.buffers)
            _report(pictures, context.part(rows.start, rows.stop))
        return Column(images, "HWC", owned=True)

    def _paint(
        self,
        pictures: BatchDecoder,
        stages: Sequence[FusedStage],
        painters: Sequence[OutputWriter],
        context: BatchContext,
    ) -> None:
        size, channels = (pictures.heights, pictures.widths), self.decode._decoding.channels
        moved = [RoiPlan(ImageViews.virtual(len(context), *size, channels), *size) for _ in stages]
        needs = [stage._moved(layers, context) for stage, layers in zip(stages, moved, strict=True)]
        windows = functools.reduce(_around, (needed.windows() for needed in needs))
        for rows in _runs([windows, *(each for layers in moved for each in layers.windows)]):
            decoded = pictures.decode(range(rows.start, rows.stop), windows[rows], context.buffers)
            for painter, layers, needed in zip(painters, moved, needs, strict=True):
                sources = needed[rows].rebased(decoded, windows[rows])
                painter.add(layers, rows, layers.made(rows, sources, context.buffers))
        _report(pictures, context)


def _around(first: Array, second: Array) -> Array:
    """The least windows that hold both."""
    start = np.minimum(first[:, :2], second[:, :2])
    stop = np.maximum(first[:, :2] + first[:, 2:], second[:, :2] + second[:, 2:])
    return np.hstack([start, stop - start])


def _runs(windows: Sequence[Array]) -> Iterator[slice]:
    return runs([*map(max, *map(areas_of, windows))] if len(windows) > 1 else areas_of(windows[0]))


def _report(pictures: BatchDecoder, context: BatchContext) -> None:
    context.counts.update(pictures.counts)
    for row, flaw in pictures.flaws.items():
        context.warn(row, flaw)


def _is_encoded(column: Column) -> bool:
    if isinstance(column.values, list):
        return all(column.spec(row) == ENCODED for row in range(len(column)))
    return isinstance(column.values, Files | ByteRanges)


@dataclass(frozen=True)
class SharedDecodingStage(Stage):
    """A Decode and then `Views`. Input that the kernels cannot take goes through the two in turn."""

    decoding: DecodingStage
    views: Branching
    firsts: tuple[FusedStage, ...]
    """The stage that each view begins with."""

    @property
    def results(self) -> list[Specs]:
        return self.views.results

    def explain(self) -> list[str]:
        heading, *rest = self.decoding.explain()
        return [f"{heading}, of only what the views show", *rest, *self.views.explain()]

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        try:
            begun = self.decoding.painted(self.firsts, columns[0], context)
        except RowError:
            begun = None  # the other way names the step
        if begun is None:
            return run_chain([self.decoding, self.views], columns, context)
        chains = zip(self.views.chains, begun, strict=True)
        outputs = [output for chain, column in chains for output in run_chain(chain[1:], [column], context)]
        with context.error_context(self.views.id.title):
            return [output.to_numpy() for output in outputs]
