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
from feedline.steps.step import Specs, Stage, run_chain
from feedline.steps.transform import VectorisedStep
from feedline.transforms.decoding import ENCODED, Decode
from feedline.transforms.geometry.base import Geometric, moves_of
from feedline.transforms.geometry.frame import ResizeMove
from feedline.transforms.image import Erasing

_ALL = slice(None)


@dataclass(frozen=True)
class OnePass(Stage):
    """Steps on one column that a kernel runs together."""

    steps: tuple[VectorisedStep, ...]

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

    exact: bool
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
        return Painter(lut, self._erasing, samples, self._only_moves) if lut else None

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
        if not isinstance(column.values, Files | Spans) and not _holds_bytes(column):
            return None
        if len(self.steps) == 1 and not self.hands_on:
            return self._whole(column, samples)
        if not (painter := self._painter(self.decode.spec(ENCODED), samples)):
            return None
        for rows, spans in column.spans(samples.buffers):
            with renumbering(rows):
                self._paint(self._pictures(spans), painter, samples.part(rows.start, rows.stop))
        return painter.column()

    def _pictures(self, spans: Spans) -> Pictures:
        return Pictures(spans, self.decode._decoding, self.index)

    def _whole(self, column: Column, samples: Samples) -> Column:
        images = []
        for rows, spans in column.spans(samples.buffers):
            with renumbering(rows):
                images += (pictures := self._pictures(spans)).whole(samples.buffers)
            _report(pictures, samples.part(rows.start, rows.stop))
        return Column(images, "HWC", owned=True)

    def _paint(self, pictures: Pictures, painter: Painter, samples: Samples) -> None:
        size = pictures.heights, pictures.widths
        layers = Layers(ImageViews.virtual(len(samples), *size, self.decode._decoding.channels), *size)
        windows = (needed := self._moved(layers, samples)).windows()
        for rows in _runs([windows, *layers.windows]):
            decoded = pictures.decode(range(rows.start, rows.stop), windows[rows], samples.buffers)
            painter.add(
                layers, rows, layers.made(rows, needed[rows].rebased(decoded, windows[rows]), samples.buffers)
            )
        _report(pictures, samples)


def _runs(windows: Sequence[Array]) -> Iterator[slice]:
    return runs([*map(max, *map(areas_of, windows))] if len(windows) > 1 else areas_of(windows[0]))


def _report(pictures: Pictures, samples: Samples) -> None:
    samples.counts.update(pictures.counts)
    for row, flaw in pictures.flaws.items():
        samples.warn(row, flaw)


def _holds_bytes(column: Column) -> bool:
    return isinstance(column.values, list) and all(column.spec(row) == ENCODED for row in range(len(column)))
