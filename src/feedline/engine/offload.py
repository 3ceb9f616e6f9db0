"""Which steps at the end of a column a device takes over."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from feedline.core.errors import format_list
from feedline.core.spec import Spec, image_axes, is_fixed, is_image
from feedline.engine.pipeline import Pipeline
from feedline.ops.arguments import MAX_SIDE_PIXELS
from feedline.ops.geometric import Geometric, trace_step
from feedline.ops.image import Erasing, LayoutTransform, Pointwise
from feedline.ops.moves import ResizeMove, SamplingMove, is_uniform, trace_moves
from feedline.ops.transform import BatchedStep

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_DTYPES = (*_FLOATS, "uint8", "int8", "int16", "int32", "int64", "bool")  # torch computes with no others


class Split(NamedTuple):
    """A pipeline in which one column stops short, and the steps that would finish it."""

    pipeline: Pipeline
    tail: tuple[BatchedStep, ...]


def split_at_widening(pipeline: Pipeline, name: str) -> Split:
    """Split a column's steps where uint8 first becomes something larger, so that the fewest bytes travel."""
    if pipeline.columns[name].dtype.itemsize > 1:
        for split in _list_splits(pipeline, name, stays=lambda step: isinstance(step.op, Geometric)):
            if split.pipeline.columns[name].dtype == np.uint8:
                return split
    return Split(pipeline, ())


def split_for_residence(
    pipeline: Pipeline, names: Sequence[str]
) -> tuple[Pipeline, dict[str, Sequence[BatchedStep]]]:
    """Return a pipeline that gives the images as a device is to keep them, and the steps that remain for each."""
    remaining: dict[str, Sequence[BatchedStep]] = {}
    for name in (name for name in names if _fits_a_device(pipeline.columns[name])):
        pipeline, remaining[name] = _split_earliest(pipeline, name)
        if random := pipeline.keep([name]).find_random():
            raise ValueError(
                "resident=True keeps one draw of each image for every epoch. The device can pad, crop, flip, erase, "
                f"convert and normalise, and any other step must come before those. So it cannot follow {random}"
            )
    if not remaining:
        raise ValueError(f"resident=True keeps images on the device, but none of {format_list(names)} is one")
    return pipeline, remaining


def _split_earliest(pipeline: Pipeline, name: str) -> Split:
    """Split off as many steps as can run on a device, but not one that may give the images one size."""

    def stays(step: BatchedStep) -> bool:
        return isinstance(step.op, Geometric) and not step.random and not is_fixed(step.inputs[0])

    return [Split(pipeline, ()), *_list_splits(pipeline, name, stays)][-1]


def _list_splits(pipeline: Pipeline, name: str, stays: Callable[[BatchedStep], bool]) -> Iterator[Split]:
    """Yield the pipeline with one step split off, then two, until a step `stays` or cannot run in torch."""
    tail: tuple[BatchedStep, ...] = ()
    while node := next((other for other in pipeline.nodes if other.outputs == (pipeline.slots[name],)), None):
        step, nodes, slots = node.steps[-1], pipeline.nodes, dict(pipeline.slots)
        if not isinstance(step, BatchedStep) or not _runs_in_torch(step) or stays(step):
            return
        if len(node.steps) == 1:
            slots[name] = node.inputs[0]
        elif pipeline.uses[slots[name]] == 1:
            nodes = tuple(replace(node, steps=node.steps[:-1]) if other is node else other for other in nodes)
        else:
            return  # another column needs the finished values
        pipeline, tail = Pipeline(pipeline.source, nodes, slots).keep(list(slots)), (step, *tail)
        yield Split(pipeline, tail)


def _runs_in_torch(step: BatchedStep) -> bool:
    """Whether `DeviceSteps` can run a step. None of those can fail on a sample's values."""
    op, input_spec, output_spec = step.op, step.inputs[0], step.outputs[0]
    if (
        not step.built_in
        or len(step.inputs) > 1
        or not (_fits_a_device(input_spec) and _fits_a_device(output_spec))
    ):
        return False
    if isinstance(op, Geometric):
        if op._reference_kind or any(
            isinstance(move, ResizeMove | SamplingMove) for move in trace_step(step)
        ):
            return False
        height, width, _ = image_axes(input_spec)  # a batch there has one size, even if it is not known yet
        moves = trace_moves(op, height or MAX_SIDE_PIXELS + 1, width or MAX_SIDE_PIXELS)
        return all(map(is_uniform, moves))
    if isinstance(op, Pointwise) and not isinstance(op, LayoutTransform):
        return input_spec.dtype == np.uint8 or (
            input_spec.dtype == np.float32 and output_spec.dtype.name in _FLOATS
        )
    return isinstance(op, Erasing | LayoutTransform)


def _fits_a_device(spec: Spec) -> bool:
    return is_image(spec) and spec.dtype.name in _DTYPES
