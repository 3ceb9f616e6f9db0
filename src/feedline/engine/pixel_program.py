"""Neighbouring colour operations, warps and policies as one pass over the pixels."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.calls import Calls
from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.lazy import Gather, ImageViews, RaggedImages, repeat_row, view_batch
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes, known_shape, resize_spec
from feedline.engine.fused import OnePass
from feedline.engine.source import Options
from feedline.engine.windows import RoiPlan, is_pixels
from feedline.kernels.compiling import background
from feedline.kernels.edits import EDIT
from feedline.ops.apply_moves import write_warp
from feedline.ops.branching import RoutedStep
from feedline.ops.geometric import Geometric, trace_step
from feedline.ops.image import Lengths, Pointwise, as_hwc
from feedline.ops.moves import DisplaceMove, WarpMove, draw_moves, is_edit
from feedline.ops.pixel_ops import PixelOp, plan_edits, require_grey_or_rgb
from feedline.ops.step import Stage, Step, StepId, run_chain


def join_pixel_ops(steps: Sequence[Step], options: Options) -> tuple[Stage, int] | None:
    """Join the longest run of steps that are made of edits. It is a rule of the planner."""
    if not (options.fuse and (run := tuple(itertools.takewhile(is_made_of_edits, steps)))):
        return None
    is_before_fused = any(
        step.built_in and isinstance(step.op, Geometric | Pointwise) for step in steps[len(run) :][:1]
    )
    return PixelProgramStage(run, is_before_fused), len(run)


def is_made_of_edits(step: Step) -> bool:
    """Whether a step, with all that it holds, can be written as edits of grey or RGB uint8 images."""
    if len(step.inputs) != 1 or not is_pixels(step.inputs[0]):
        return False
    if isinstance(step, RoutedStep):
        inner_steps = [inner for branch in step.branches for inner in branch]
        return not (step.repeats or step.whole_batch) and all(map(is_made_of_edits, inner_steps))
    if not step.built_in or image_axes(step.inputs[0])[2] not in (None, 1, 3):
        return False
    if isinstance(step.op, PixelOp):
        return True
    moves = trace_step(step)
    return bool(moves) and all(map(is_edit, moves))


@dataclass(frozen=True)
class PixelProgramStage(OnePass):
    """Reads images where they lie, whatever their sizes, and runs all the steps' edits in one kernel call.

    Input that a step may refuse goes through the steps one by one, which words the error.
    """

    is_before_fused: bool
    """Whether a fused stage comes next, which is quickest from planes."""

    def __post_init__(self) -> None:
        background.schedule_compile("pixels.run(")

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        (column,) = columns
        with context.error_context(self.steps[0].id.title):
            if not (column.is_bare_views or isinstance(column.values, Gather)):
                column = column.load(context.buffers)
        if not (output := self.plan(column, context, calls := Calls(len(context)))):
            return run_chain(self.steps, [column], context)
        calls.run()
        return [output]

    def plan(
        self, column: Column, context: BatchContext, calls: Calls, is_transient: bool = False
    ) -> Column | None:
        images, spec = RoiPlan.from_column(column)
        if not (images and self._can_take(images, spec)):
            return None
        edits = np.zeros((sum(self._edit_counts[step.id] for step in self.steps), len(context)), EDIT)
        self._write(self.steps, edits, context, images.height, images.width)
        targets, result = self._allocate_output(column, images, spec, context.buffers, is_transient)
        plan_edits(targets, images.views, edits, calls)
        return result

    @functools.cached_property
    def _edit_counts(self) -> dict[StepId, int]:
        return {inner.id: _count_edits(inner) for step in self.steps for inner in step.iter_steps()}

    def _write(self, steps: Sequence[Step], edits: Array, context: BatchContext, *size: Lengths) -> None:
        for step in steps:
            count, draws = self._edit_counts[step.id], context.draws(step.id.key)
            step_edits, edits = edits[:count], edits[count:]
            if isinstance(step, RoutedStep):
                (choices,) = step.op._route(draws, context.epoch)
                for number, branch in enumerate(step.branches):
                    if branch and len(rows := np.flatnonzero(choices == number)):
                        branch_edits = np.zeros((count, len(rows)), EDIT)
                        sides = (side if isinstance(side, int) else side[rows] for side in size)
                        self._write(branch, branch_edits, context.take(rows), *sides)
                        step_edits[:, rows] = branch_edits
            elif isinstance(step.op, PixelOp):
                step.op._write(step_edits, draws, *size)
            elif isinstance(step.op, Geometric):
                for row, move in zip(step_edits, draw_moves(step.op, draws, *size), strict=True):
                    assert isinstance(move, WarpMove | DisplaceMove)
                    write_warp(row, move)

    def _allocate_output(
        self, column: Column, images: RoiPlan, spec: Spec, buffers: Buffers, is_transient: bool
    ) -> tuple[ImageViews, Column]:
        """Return views of where the results go, and the column that they then are."""
        values, channels = column.values, images.views.channels
        if not isinstance(images.height, int):
            sizes = np.column_stack([images.height, images.width])
            if spec.layout != "CHW":
                ragged = RaggedImages.empty(sizes, resize_spec(spec, None, None), channels, buffers)
                return ragged.views, Column(ragged, spec.layout)
            planes = [np.empty((channels, *size), np.uint8) for size in sizes.tolist()]
            return ImageViews.from_images([image.transpose(1, 2, 0) for image in planes]), Column(
                planes, "CHW", owned=True
            )
        if (
            column.owned
            and isinstance(values, np.ndarray)
            and as_hwc(values, spec).transpose(0, 3, 1, 2).flags.carray
            and (self.is_before_fused or values.flags.carray)
        ):
            return images.views, column
        shape = 1 if is_transient else len(column), *known_shape(spec)
        is_planar = self.is_before_fused and spec.layout == "HWC"
        out = buffers.empty_planes(shape) if is_planar else buffers.empty(shape, np.uint8)
        if is_transient:
            rows = repeat_row(out, len(column))
            return rows.views(planar=spec.layout == "CHW"), Column(rows, spec.layout)
        return view_batch(as_hwc(out, spec)), Column(out, spec.layout, owned=True)

    def _can_take(self, images: RoiPlan, spec: Spec) -> bool:
        """Whether every step accepts the smallest and the largest of these images."""
        sides = [np.ravel(side).tolist() for side in (images.height, images.width)]
        extremes = {(pick(sides[0]), pick(sides[1])) for pick in (min, max)}
        steps = [
            inner for step in self.steps for inner in step.iter_steps() if not isinstance(inner, RoutedStep)
        ]
        try:
            for step, size in itertools.product(steps, extremes):
                if isinstance(step.op, PixelOp):
                    step.op.spec(resize_spec(spec, *size))
                elif image_axes(step.inputs[0])[2] is None:
                    step.op.spec(spec)
                require_grey_or_rgb(resize_spec(spec, *size), floats=False)
        except DataError:
            return False
        return True


def _count_edits(step: Step) -> int:
    """Return the most edits that a step makes of one image."""
    if isinstance(step, RoutedStep):
        return max(sum(map(_count_edits, branch)) for branch in step.branches)
    return step.op._edit_count if isinstance(step.op, PixelOp) else len(trace_step(step))
