"""The stages that decode, move, convert and erase in one pass."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline import kernels
from feedline.batch.column import Column
from feedline.batch.context import Samples
from feedline.batch.lazy import Files, Framed, Gather, ImageViews, Spans, require
from feedline.core.errors import DataError, RowError, renumbering
from feedline.core.spec import Array, Spec, known_axes, known_shape, resized
from feedline.engine.windows import Layers, areas_of, border_params
from feedline.io.decoder import Pictures, runs
from feedline.io.seek_index import SeekIndex
from feedline.kernels.compiling import background
from feedline.ops.branching import Branching
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.geometric import Geometric, moves_of
from feedline.ops.image import Erasing, Pointwise, as_hwc, from_hwc
from feedline.ops.moves import PadMove, ResizeMove
from feedline.ops.step import Specs, Stage, Step, run_chain
from feedline.ops.transform import VectorisedStep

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
    def of(cls, steps: Sequence[VectorisedStep], spec: Spec, exact: bool) -> "Lut":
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
                if (paint := op._colour(spec)) is not None:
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


class Painter:
    """Takes the rows of one batch in order, in one piece or several."""

    def __init__(
        self, lut: Lut, erasing: Sequence[VectorisedStep], samples: Samples, only_moves: bool, as_planes: bool
    ) -> None:
        """With `as_planes`, a stack of HWC images is a view of planes."""
        self._lut, self._erasing, self._samples = lut, erasing, samples
        self._may_defer = only_moves and lut.spec.layout != "CHW"
        self._is_transposed = as_planes and only_moves and lut.spec.layout == "HWC"
        self._stacked: Array | None = None
        self._ragged: list[Array] = []
        self._deferred: list[Framed] = []
        self._done = 0

    def column(self) -> Column:
        if self._deferred and (framed := Framed.concatenated(self._deferred)) is not None:
            return Column(framed, self._lut.spec.layout)
        values = self._ragged if self._stacked is None else self._stacked
        return Column(values, self._lut.spec.layout, owned=True)

    def add(self, layers: Layers, rows: slice, views: ImageViews) -> None:
        """Some rows. The size is an int in every piece of a batch, and the same one, or in none."""
        start, self._done = self._done, self._done + len(views)
        samples = self._samples.part(start, self._done)
        if isinstance(layers.height, int) and isinstance(layers.width, int):
            if self._stacked is None:
                self._stacked = self._empty(len(self._samples), layers.height, layers.width)
            self._paint(
                self._stacked[start : self._done], views, layers, (layers.height, layers.width), samples
            )
            return
        sizes, border = (
            np.stack(np.broadcast_arrays(layers.height, layers.width), axis=1)[rows],
            layers.border,
        )
        if self._may_defer and not (border and border.mode != "constant"):
            fill = tuple(border_params(border, views.channels)[1].tolist()) if border else None
            self._deferred.append(Framed(views, sizes, fill, resized(self._lut.spec, None, None)))
            return
        images: dict[int, Array] = {}
        for size in np.unique(sizes, axis=0).tolist():
            chosen = np.flatnonzero((sizes == size).all(axis=1))
            self._paint(
                out := self._empty(len(chosen), *size), views[chosen], layers, size, samples.take(chosen)
            )
            images.update(zip(chosen.tolist(), out, strict=True))
        self._ragged += [images[row] for row in range(len(views))]

    def _empty(self, count: int, height: int, width: int) -> Array:
        spec = resized(self._lut.spec, height, width)
        if self._is_transposed:
            return self._samples.buffers.empty_planes((count, *known_shape(spec)))
        return self._samples.buffers.empty((count, *known_shape(spec)), spec.dtype)

    def _paint(
        self, out: Array, views: ImageViews, layers: Layers, size: Sequence[int], samples: Samples
    ) -> None:
        spec = resized(self._lut.spec, *size)
        params = self._lut.params(layers.border, self._is_transposed or spec.layout == "CHW")
        out = out.transpose(0, 3, 1, 2) if self._is_transposed else out
        rects = np.empty((len(self._erasing), len(views)), kernels.rects.RECT)
        for row, step in zip(rects, self._erasing, strict=True):  # copied as bytes, to keep the GIL
            row.data.cast("B")[:] = step.op.draw(samples.draws(step.place.key), spec).data.cast("B")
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

    steps: tuple[VectorisedStep, ...]
    exact: bool
    is_edited: bool
    """A pixel program comes next, which is quickest on planes."""
    _luts: dict[Spec, Lut | None] = field(default_factory=dict, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        if any(isinstance(move, ResizeMove) for step in self.steps for move in moves_of(step)):
            background.foresee("resize.resample")
        if dtype := KERNEL_DTYPES.get(self.steps[-1].outputs[0].dtype.itemsize):
            background.foresee(f"paint.paint({dtype.__name__}")

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        (column,) = columns
        with samples.blaming(self.steps[0].place.title):
            if not isinstance(column.values, Gather | Files | Spans | Framed):
                column = column.loaded(samples.buffers)
            try:
                fused = self._fused(column, samples)
            except RowError as error:
                culprit = np.array([error.row])
                run_chain(self.steps, [column.take(culprit)], samples.take(culprit))
                raise
        return [fused] if fused else run_chain(self.steps, [column], samples)

    def _fused(self, column: Column, samples: Samples) -> Column | None:
        layers, spec = Layers.of_column(column)
        if not (layers and (painter := self._painter(spec, samples))):
            return None
        needed = self._moved(layers, samples)
        for rows in _runs(layers.windows) if len(layers.windows) > 1 else [_ALL]:
            painter.add(layers, rows, layers.made(rows, needed[rows], samples.buffers))
        return painter.column()

    def _painter(self, spec: Spec, samples: Samples) -> Painter | None:
        key = resized(spec, None, None)
        if key not in self._luts:
            try:
                self._luts[key] = Lut.of(self.steps, key, self.exact)
            except DataError:
                self._luts[key] = None
        lut = self._luts[key]
        return Painter(lut, self._erasing, samples, self._only_moves, self.is_edited) if lut else None

    @functools.cached_property
    def _only_moves(self) -> bool:
        return all(isinstance(step.op, Geometric | Decode) for step in self.steps)

    @functools.cached_property
    def _erasing(self) -> list[VectorisedStep]:
        return [step for step in self.steps if isinstance(step.op, Erasing)]

    def _moved(self, layers: Layers, samples: Samples) -> ImageViews:
        """Make every step's moves, and say what they need of the source."""
        for step in self.steps:
            if isinstance(step.op, Geometric):
                for move in step.op._moves(samples.draws(step.place.key), layers.height, layers.width):
                    layers.move(move)
        return layers.traced_back()


@dataclass(frozen=True)
class DecodingStage(FusedStage):
    """The same after a Decode, which is asked for just the window that the other steps keep."""

    decode: Decode
    index: SeekIndex | None
    hands_on: bool
    """One of our own steps comes next, which may take the pixels as they were decoded."""

    def explain(self) -> list[str]:
        return super().explain() + ([f"  {self.index.describe()}"] if self.index else [])

    def _fused(self, column: Column, samples: Samples) -> Column | None:
        if len(self.steps) == 1 and not self.hands_on:
            return self._whole(column, samples) if _is_encoded(column) else None
        made = self.painted([self], column, samples)
        return made[0] if made else None

    def painted(self, stages: Sequence[FusedStage], column: Column, samples: Samples) -> list[Column] | None:
        """What each stage makes of the pictures, which are decoded once. None unless the kernels take them."""
        spec = self.decode.spec(ENCODED)
        painters = [painter for stage in stages if (painter := stage._painter(spec, samples))]
        if len(painters) < len(stages) or not _is_encoded(column):
            return None
        for rows, spans in column.spans(samples.buffers):
            with renumbering(rows):
                self._paint(self._pictures(spans), stages, painters, samples.part(rows.start, rows.stop))
        return [painter.column() for painter in painters]

    def _pictures(self, spans: Spans) -> Pictures:
        return Pictures(spans, self.decode._decoding, self.index)

    def _whole(self, column: Column, samples: Samples) -> Column:
        images = []
        for rows, spans in column.spans(samples.buffers):
            with renumbering(rows):
                images += (pictures := self._pictures(spans)).whole(samples.buffers)
            _report(pictures, samples.part(rows.start, rows.stop))
        return Column(images, "HWC", owned=True)

    def _paint(
        self, pictures: Pictures, stages: Sequence[FusedStage], painters: Sequence[Painter], samples: Samples
    ) -> None:
        size, channels = (pictures.heights, pictures.widths), self.decode._decoding.channels
        moved = [Layers(ImageViews.virtual(len(samples), *size, channels), *size) for _ in stages]
        needs = [stage._moved(layers, samples) for stage, layers in zip(stages, moved, strict=True)]
        windows = functools.reduce(_around, (needed.windows() for needed in needs))
        for rows in _runs([windows, *(each for layers in moved for each in layers.windows)]):
            decoded = pictures.decode(range(rows.start, rows.stop), windows[rows], samples.buffers)
            for painter, layers, needed in zip(painters, moved, needs, strict=True):
                sources = needed[rows].rebased(decoded, windows[rows])
                painter.add(layers, rows, layers.made(rows, sources, samples.buffers))
        _report(pictures, samples)


def _around(first: Array, second: Array) -> Array:
    """The least windows that hold both."""
    start = np.minimum(first[:, :2], second[:, :2])
    stop = np.maximum(first[:, :2] + first[:, 2:], second[:, :2] + second[:, 2:])
    return np.hstack([start, stop - start])


def _runs(windows: Sequence[Array]) -> Iterator[slice]:
    return runs([*map(max, *map(areas_of, windows))] if len(windows) > 1 else areas_of(windows[0]))


def _report(pictures: Pictures, samples: Samples) -> None:
    samples.counts.update(pictures.counts)
    for row, flaw in pictures.flaws.items():
        samples.warn(row, flaw)


def _is_encoded(column: Column) -> bool:
    if isinstance(column.values, list):
        return all(column.spec(row) == ENCODED for row in range(len(column)))
    return isinstance(column.values, Files | Spans)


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

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        try:
            begun = self.decoding.painted(self.firsts, columns[0], samples)
        except RowError:
            begun = None  # the other way names the step
        if begun is None:
            return run_chain([self.decoding, self.views], columns, samples)
        chains = zip(self.views.chains, begun, strict=True)
        outputs = [output for chain, column in chains for output in run_chain(chain[1:], [column], samples)]
        with samples.blaming(self.views.place.title):
            return [output.adopted() for output in outputs]
