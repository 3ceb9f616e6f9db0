"""Several image steps as one pass over the pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from feedline import kernels
from feedline.batch.column import Column
from feedline.batch.gather import Gather, Stack
from feedline.batch.samples import Samples
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec, image_axes, resized
from feedline.plan.palette import Palette
from feedline.plan.views import ViewFrame
from feedline.transforms.image import Erasing, Geometric, RandomGeometric, as_hwc
from feedline.transforms.stage import Stage, run_chain
from feedline.transforms.vectorised import VectorisedStep


@dataclass(frozen=True)
class FusedStage(Stage):
    """Geometric steps edit views, the others become a `Palette`, and `kernels.window.paint` does the rest.

    Input that the kernel cannot take goes through the steps one by one, which also words any error.
    """

    steps: tuple[VectorisedStep, ...]
    exact: bool
    _palettes: dict[Spec, Palette | None] = field(default_factory=dict, compare=False)

    def explain(self) -> list[str]:
        return [f"fused: {' > '.join(repr(step.op) for step in self.steps)}"]

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        (column,) = columns
        with samples.blaming(self.steps[0].place.title):
            if not isinstance(column.values, Gather):
                column = column.loaded(samples.buffers)
        frame, spec = _frame_of(column)
        if not (frame and (palette := self._palette(spec))):
            return run_chain(self.steps, [column], samples)
        try:
            self._move(frame, samples)
        except RowError as error:
            culprit = np.array([error.row])
            run_chain(self.steps, [column.take(culprit)], samples.take(culprit))
            raise
        return [self._paint(frame, palette, samples)]

    def _palette(self, spec: Spec) -> Palette | None:
        key = resized(spec, None, None)
        if key not in self._palettes:
            try:
                self._palettes[key] = Palette.of(self.steps, key, self.exact)
            except DataError:
                self._palettes[key] = None
        return self._palettes[key]

    def _move(self, frame: ViewFrame, samples: Samples) -> None:
        for step in self.steps:
            if isinstance(op := step.op, RandomGeometric):
                op._move(frame, op._draw(samples.draws(step.place.key), frame.height, frame.width))
            elif isinstance(op, Geometric):
                op._move(frame, None)

    def _paint(self, frame: ViewFrame, palette: Palette, samples: Samples) -> Column:
        canvas = palette.canvas(frame.padding)

        def paint(views: Array, height: int, width: int, samples: Samples) -> Array:
            spec = resized(palette.spec, height, width)
            out = samples.buffers.empty((len(views), *map(int, spec.shape)), spec.dtype)
            erasing = [step for step in self.steps if isinstance(step.op, Erasing)]
            boxes = np.empty((len(erasing), len(views)), kernels.boxes.BOX)
            for row, step in zip(boxes, erasing, strict=True):
                row.data.cast("B")[:] = step.op.draw(samples.draws(step.place.key), spec).data.cast("B")
            tile = np.empty((len(canvas.scale), height, width), np.uint8)
            kernels.window.paint(
                out.reshape(len(out), -1).view(canvas.table.dtype), views, boxes, canvas, tile
            )
            return out

        if isinstance(frame.height, int) and isinstance(frame.width, int):
            return Column(
                paint(frame.views, frame.height, frame.width, samples), palette.spec.layout, owned=True
            )
        images: list[Array | None] = [None] * len(samples)
        sizes = np.stack(np.broadcast_arrays(frame.height, frame.width), axis=1)
        for size in np.unique(sizes, axis=0):
            rows = np.flatnonzero((sizes == size).all(axis=1))
            for row, image in zip(
                rows, paint(frame.views[rows], *size.tolist(), samples.take(rows)), strict=True
            ):
                images[row] = image
        return Column(images, palette.spec.layout, owned=True)


def _frame_of(column: Column) -> tuple[ViewFrame | None, Spec]:
    values = column.values
    if isinstance(values, np.ndarray):
        values = Gather(Stack([values]), np.arange(len(values)))
    if isinstance(values, Gather):
        spec = Spec(values.stack.dtype, values.stack.row_shape, column.layout)
        return (ViewFrame.of_gather(values, spec) if _is_pixels(spec) else None), spec
    assert isinstance(values, list)
    specs = {column.spec(row) for row in range(len(values))}
    spec = next(iter(specs))
    if not all(map(_is_pixels, specs)) or len({resized(each, None, None) for each in specs}) > 1:
        return None, spec
    return ViewFrame.of_images([as_hwc(image[None], spec)[0] for image in values]), spec


def _is_pixels(spec: Spec) -> bool:
    return spec.dtype == np.uint8 and len(spec.shape) in (2, 3) and all(image_axes(spec))
