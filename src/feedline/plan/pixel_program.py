"""Neighbouring colour operations, warps and policies as one pass over the pixels."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column
from feedline.batch.deferred import Gather, views_of
from feedline.batch.draws import Draws
from feedline.batch.framed import Framed
from feedline.batch.samples import Samples
from feedline.batch.views import ImageViews
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes, known_shape, resized
from feedline.kernels.compiling import background
from feedline.kernels.pixels.edits import EDIT
from feedline.plan.fused.layers import Layers, is_pixels
from feedline.plan.fused.stage import OnePass
from feedline.plan.source import Options
from feedline.steps.step import Stage, Step, run_chain
from feedline.steps.transform import Transform, VectorisedStep
from feedline.transforms.colour.program import PixelOp, require_grey_or_rgb, run_edits
from feedline.transforms.geometry.base import Geometric, moves_of
from feedline.transforms.geometry.frame import WarpMove
from feedline.transforms.geometry.plain import write_warp
from feedline.transforms.image import Lengths, Pointwise, as_hwc


def join_pixel_ops(steps: Sequence[Step], options: Options) -> tuple[Stage, int] | None:
    """A rule of the planner."""
    counts = tuple(
        itertools.takewhile(lambda count: count >= 0, map(_edit_count, steps if options.fuse else ()))
    )
    run = tuple(step for step in steps[: len(counts)] if isinstance(step, VectorisedStep))
    if not run:
        return None
    is_painted = any(
        step.built_in and isinstance(step.op, Geometric | Pointwise) for step in steps[len(run) :][:1]
    )
    return PixelProgramStage(run, counts, is_painted), len(run)


def _edit_count(step: Step) -> int:
    """How many edits a step makes of each image, or -1 if it is not made of edits."""
    if not step.built_in or len(step.inputs) > 1 or not is_pixels(step.inputs[0]):
        return -1
    if image_axes(step.inputs[0])[2] not in (None, 1, 3):
        return -1
    if isinstance(step.op, PixelOp):
        return step.op._edit_count
    moves = moves_of(step)
    return (
        len(moves) if moves and all(isinstance(move, WarpMove) and move.keeps_size for move in moves) else -1
    )


@dataclass(frozen=True)
class PixelProgramStage(OnePass):
    """Reads images where they lie, whatever their sizes, and runs all the steps' edits in one kernel call.

    Input that a step may refuse goes through the steps one by one, which words the error.
    """

    edit_counts: tuple[int, ...]
    is_painted: bool
    """A fused stage comes next, which is quickest from planes."""

    def __post_init__(self) -> None:
        background.foresee("pixels.program.run")

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        (column,) = columns
        with samples.blaming(self.steps[0].place.title):
            is_bare = isinstance(column.values, Framed) and column.values.fill is None
            if not (is_bare or isinstance(column.values, Gather)):
                column = column.loaded(samples.buffers)
        images, spec = Layers.of_column(column)
        if not (images and self._takes(images, spec)):
            return run_chain(self.steps, [column], samples)
        edits, start = np.zeros((sum(self.edit_counts), len(samples)), EDIT), 0
        for step, count in zip(self.steps, self.edit_counts, strict=True):
            _write(
                step.op,
                edits[start : start + count],
                samples.draws(step.place.key),
                images.height,
                images.width,
            )
            start += count
        targets, result = self._room(column, images, spec, samples.buffers)
        run_edits(targets, images.views, edits)
        return [result]

    def _room(
        self, column: Column, images: Layers, spec: Spec, buffers: Buffers
    ) -> tuple[ImageViews, Column]:
        """Where the results go, and the column that they then are."""
        values, channels = column.values, images.views.channels
        if not isinstance(images.height, int):
            sizes = np.column_stack([images.height, images.width])
            if spec.layout != "CHW":
                framed = Framed.empty(sizes, resized(spec, None, None), channels, buffers)
                return framed.views, Column(framed, spec.layout)
            planes = [np.empty((channels, *size), np.uint8) for size in sizes.tolist()]
            return ImageViews.of_images([each.transpose(1, 2, 0) for each in planes]), Column(
                planes, "CHW", owned=True
            )
        if (
            column.owned
            and isinstance(values, np.ndarray)
            and as_hwc(values, spec).transpose(0, 3, 1, 2).flags.carray
        ):
            return images.views, column
        if self.is_painted and spec.layout == "HWC":
            out = buffers.empty((len(column), channels, *known_shape(spec)[:2]), np.uint8).transpose(
                0, 2, 3, 1
            )
        else:
            out = buffers.empty((len(column), *known_shape(spec)), np.uint8)
        return views_of(as_hwc(out, spec)), Column(out, spec.layout, owned=True)

    def _takes(self, images: Layers, spec: Spec) -> bool:
        sides = [np.ravel(side).tolist() for side in (images.height, images.width)]
        extremes = {(pick(sides[0]), pick(sides[1])) for pick in (min, max)}
        try:
            for step, size in itertools.product(self.steps, extremes):
                if isinstance(step.op, PixelOp):
                    step.op.spec(resized(spec, *size))
                elif image_axes(step.inputs[0])[2] is None:
                    step.op.spec(spec)
                require_grey_or_rgb(resized(spec, *size), floats=False)
        except DataError:
            return False
        return True


def _write(op: Transform, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
    if isinstance(op, PixelOp):
        op._write(edits, draws, height, width)
    elif isinstance(op, Geometric):
        for row, move in zip(edits, op._moves(draws, height, width), strict=True):
            assert isinstance(move, WarpMove)
            write_warp(row, move)
