"""Several image steps as one pass over the pixels."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from feedline.batch.column import Column
from feedline.batch.deferred import Files, Gather, Spans, Stack
from feedline.batch.samples import Samples
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Spec, image_axes, resized
from feedline.formats.images.pictures import Pictures
from feedline.formats.jpeg.index import SeekIndex
from feedline.plan import encoded
from feedline.plan.fused.layers import Resampling, ViewFrame, windows_of
from feedline.plan.fused.lut import Lut
from feedline.plan.fused.painter import Painter
from feedline.steps.step import Specs, Stage, run_chain
from feedline.steps.transform import VectorisedStep
from feedline.transforms.decoding import ENCODED, Decode
from feedline.transforms.geometry.resizing import Resizing
from feedline.transforms.image import Erasing, Geometric, RandomGeometric, as_hwc

_ALL = slice(None)


@dataclass(frozen=True)
class FusedStage(Stage):
    """Geometric steps edit views, the others become a `Lut`, and `kernels.geometry.paint.paint` does the rest.

    Input that the kernels cannot take goes through the steps one by one, which also words any error.
    """

    steps: tuple[VectorisedStep, ...]
    exact: bool
    _palettes: dict[Spec, Lut | None] = field(default_factory=dict, compare=False, kw_only=True)

    def explain(self) -> list[str]:
        return [f"fused: {' > '.join(repr(step.op) for step in self.steps)}"]

    @property
    def results(self) -> list[Specs]:
        return [self.steps[-1].outputs]

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        (column,) = columns
        with samples.blaming(self.steps[0].place.title):
            if not isinstance(column.values, Gather | Files | Spans):
                column = column.loaded(samples.buffers)
            try:
                fused = self._fused(column, samples)
            except RowError as error:
                culprit = np.array([error.row])
                run_chain(self.steps, [column.take(culprit)], samples.take(culprit))
                raise
        return [fused] if fused else run_chain(self.steps, [column], samples)

    def _fused(self, column: Column, samples: Samples) -> Column | None:
        frame, spec = frame_of(column)
        if not (frame and (painter := self._painter(spec, samples))):
            return None
        frame, resampling = self._moved(frame, samples)
        views = frame.views
        if resampling:
            views = views.rebased(
                resampling.run(_ALL, resampling.reads(), samples.buffers), resampling.windows
            )
        painter.add(frame, _ALL, views)
        return painter.column()

    def _painter(self, spec: Spec, samples: Samples) -> Painter | None:
        key = resized(spec, None, None)
        if key not in self._palettes:
            try:
                self._palettes[key] = Lut.of(self.steps, key, self.exact)
            except DataError:
                self._palettes[key] = None
        palette = self._palettes[key]
        return Painter(palette, self._erasing, samples) if palette else None

    @functools.cached_property
    def _erasing(self) -> list[VectorisedStep]:
        return [step for step in self.steps if isinstance(step.op, Erasing)]

    def _moved(self, frame: ViewFrame, samples: Samples) -> tuple[ViewFrame, Resampling | None]:
        """The frame after every step. If there is a resize, it is virtual until that has run."""
        resize = None
        for step in self.steps:
            if isinstance(op := step.op, RandomGeometric):
                op._move(frame, op._draw(samples.draws(step.place.key), frame.height, frame.width))
            elif isinstance(op, Geometric):
                op._move(frame, None)
            elif isinstance(op, Resizing):
                size = op._output_size(frame.height, frame.width)
                if (boxes := op._boxes(samples.draws(step.place.key), frame.height, frame.width)) is not None:
                    frame.crop(boxes["top"], boxes["left"], boxes["height"], boxes["width"])
                source, frame = frame, ViewFrame.virtual(len(samples), *size, frame.views.channels)
                resize = functools.partial(Resampling.of, source, size, frame, op._filter)
        return frame, resize() if resize else None


@dataclass(frozen=True)
class DecodingStage(FusedStage):
    """The same after a Decode, which is asked for just the window that the other steps keep."""

    decode: Decode
    index: SeekIndex | None

    def explain(self) -> list[str]:
        return super().explain() + ([f"  {self.index.describe()}"] if self.index else [])

    def _fused(self, column: Column, samples: Samples) -> Column | None:
        if not isinstance(column.values, Files | Spans) and not _holds_bytes(column):
            return None
        if len(self.steps) == 1:
            return self._whole(column, samples)
        if not (painter := self._painter(self.decode.spec(ENCODED), samples)):
            return None
        for first, spans in encoded.groups(column, samples.buffers):
            with encoded.counting_from(first):
                self._paint(self._pictures(spans), painter, samples.part(first, first + len(spans)))
        return painter.column()

    def _pictures(self, spans: Spans) -> Pictures:
        return Pictures(spans, self.decode._decoding, self.index)

    def _whole(self, column: Column, samples: Samples) -> Column:
        images = []
        for first, spans in encoded.groups(column, samples.buffers):
            with encoded.counting_from(first):
                images += (pictures := self._pictures(spans)).whole(samples.buffers)
            _report(pictures, samples, first)
        return Column(images, "HWC", owned=True)

    def _paint(self, pictures: Pictures, painter: Painter, samples: Samples) -> None:
        decoded = ViewFrame.virtual(
            len(samples), pictures.heights, pictures.widths, self.decode._decoding.channels
        )
        frame, resampling = self._moved(decoded, samples)
        needed = resampling.reads() if resampling else frame.views
        windows = windows_of(needed)
        for rows in encoded.runs([height * width for _, _, height, width in windows.tolist()]):
            made = pictures.decode(range(rows.start, rows.stop), windows[rows], samples.buffers)
            views = needed[rows].rebased(made, windows[rows])
            if resampling:
                views = frame.views[rows].rebased(
                    resampling.run(rows, views, samples.buffers), resampling.windows[rows]
                )
            painter.add(frame, rows, views)
        _report(pictures, samples)


def _report(pictures: Pictures, samples: Samples, first: int = 0) -> None:
    samples.counts.update(pictures.counts)
    for row, flaw in pictures.flaws.items():
        samples.warn(first + row, flaw)


def _holds_bytes(column: Column) -> bool:
    return isinstance(column.values, list) and all(column.spec(row) == ENCODED for row in range(len(column)))


def frame_of(column: Column) -> tuple[ViewFrame | None, Spec]:
    values = column.values
    if isinstance(values, np.ndarray):
        values = Gather(Stack([values]), np.arange(len(values)))
    if isinstance(values, Gather):
        spec = Spec(values.stack.dtype, values.stack.row_shape, column.layout)
        return (ViewFrame.of_gather(values, spec) if _is_pixels(spec) else None), spec
    assert isinstance(values, list)
    spec = column.spec()
    kinds = {(getattr(image, "dtype", None), np.ndim(image)) for image in values}
    if len(kinds) > 1 or not _is_pixels(spec):
        return None, spec
    images = [as_hwc(image[None], spec)[0] for image in values]
    if len({image.shape[2] for image in images}) > 1 or not all(image.size for image in images):
        return None, spec
    return ViewFrame.of_images(images), spec


def _is_pixels(spec: Spec) -> bool:
    return spec.dtype == np.uint8 and len(spec.shape) in (2, 3) and all(image_axes(spec))
