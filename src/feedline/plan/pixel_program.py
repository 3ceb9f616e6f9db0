"""Neighbouring colour operations, warps and policies as one pass over the pixels."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline.batch.column import Column
from feedline.batch.deferred import Gather, views_of
from feedline.batch.samples import Samples
from feedline.core.errors import DataError
from feedline.core.spec import Spec, known_shape, resized
from feedline.kernels.pixels.edits import EDIT
from feedline.plan.fused.layers import ViewFrame
from feedline.plan.fused.stage import frame_of
from feedline.plan.source import Options
from feedline.steps.step import Specs, Stage, Step, run_chain
from feedline.steps.transform import VectorisedStep
from feedline.transforms.colour.program import PixelOp, run_edits
from feedline.transforms.image import as_hwc


def join_pixel_ops(steps: Sequence[Step], options: Options) -> tuple[Stage, int] | None:
    """A rule of the planner."""
    leading = itertools.takewhile(_can_join, steps if options.fuse else ())
    run = tuple((step, op) for step in leading if isinstance(op := getattr(step, "op", None), PixelOp))
    return (PixelProgramStage(*zip(*run, strict=True)), len(run)) if run else None


def _can_join(step: Step) -> bool:
    if not (isinstance(step, VectorisedStep) and step.built_in and isinstance(step.op, PixelOp)):
        return False
    return step.op._keeps_size and [spec.dtype for spec in step.inputs] == [np.uint8]


@dataclass(frozen=True)
class PixelProgramStage(Stage):
    """Reads images where they lie, whatever their sizes, and runs all the steps' edits in one kernel call.

    Input that a step may refuse goes through the steps one by one, which words the error.
    """

    steps: tuple[Step, ...]
    ops: tuple[PixelOp, ...]

    def explain(self) -> list[str]:
        return [f"fused: {' > '.join(map(repr, self.ops))}"]

    @property
    def results(self) -> list[Specs]:
        return [self.steps[-1].outputs]

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        (column,) = columns
        with samples.blaming(self.steps[0].place.title):
            if not isinstance(column.values, Gather):
                column = column.loaded(samples.buffers)
        frame, spec = frame_of(column)
        if not (frame and self._takes(frame, spec)):
            return run_chain(self.steps, [column], samples)
        ends = list(itertools.accumulate(op._edit_count for op in self.ops))
        edits = np.zeros((ends[-1], len(samples)), EDIT)
        for step, op, end in zip(self.steps, self.ops, ends, strict=True):
            op._write(
                edits[end - op._edit_count : end], samples.draws(step.place.key), frame.height, frame.width
            )
        if isinstance(frame.height, int):
            out = samples.buffers.empty((len(samples), *known_shape(spec)), np.uint8)
            run_edits(views_of(as_hwc(out, spec)), frame.views, edits)
            return [Column(out, spec.layout, owned=True)]
        assert isinstance(column.values, list)
        images = [np.empty(image.shape, np.uint8) for image in column.values]
        targets = ViewFrame.of_images([as_hwc(image[None], spec)[0] for image in images])
        run_edits(targets.views, frame.views, edits)
        return [Column(images, spec.layout, owned=True)]

    def _takes(self, frame: ViewFrame, spec: Spec) -> bool:
        extremes = {(int(pick(frame.height)), int(pick(frame.width))) for pick in (np.min, np.max)}
        try:
            for op, size in itertools.product(self.ops, extremes):
                op.spec(resized(spec, *size))
        except DataError:
            return False
        return True
