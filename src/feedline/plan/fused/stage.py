"""The stages that decode, move, convert and erase in one pass."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from feedline.batch.column import Column
from feedline.batch.deferred import Files, Gather, Spans
from feedline.batch.framed import Framed
from feedline.batch.samples import Samples
from feedline.batch.views import ImageViews
from feedline.core.errors import DataError, RowError, renumbering
from feedline.core.spec import Array, Spec, resized
from feedline.formats.images.pictures import Pictures, runs
from feedline.formats.jpeg.index import SeekIndex
from feedline.kernels.compiling import background
from feedline.plan.fused.layers import Layers, areas_of
from feedline.plan.fused.lut import KERNEL_DTYPES, Lut
from feedline.plan.fused.painter import Painter
from feedline.steps.step import Specs, Stage, Step, run_chain
from feedline.steps.transform import VectorisedStep
from feedline.transforms.decoding import ENCODED, Decode
from feedline.transforms.geometry.base import Geometric, moves_of
from feedline.transforms.geometry.frame import ResizeMove
from feedline.transforms.image import Erasing

_ALL = slice(None)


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
    """Geometric steps edit views, the others become a `Lut`, and `kernels.geometry.paint.paint` does the rest.

    Input that the kernels cannot take goes through the steps one by one, which also words any error.
    """

    steps: tuple[VectorisedStep, ...]
    exact: bool
    is_edited: bool
    """A pixel program comes next, which is quickest on planes."""
    _luts: dict[Spec, Lut | None] = field(default_factory=dict, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        if any(isinstance(move, ResizeMove) for step in self.steps for move in moves_of(step)):
            background.foresee("geometry.resample.resample")
        if dtype := KERNEL_DTYPES.get(self.steps[-1].outputs[0].dtype.itemsize):
            background.foresee(f"geometry.paint.paint({dtype.__name__}")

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
