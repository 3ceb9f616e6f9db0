"""Which steps at the end of a column a device takes over."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from feedline.core.errors import format_list
from feedline.core.spec import Spec, image_axes, is_fixed, is_image, resized
from feedline.engine.pipeline import Pipeline
from feedline.ops.arguments import MAX_PIXELS_A_SIDE
from feedline.ops.geometric import Geometric, moves_of
from feedline.ops.image import Erasing, Pointwise, Rearranging
from feedline.ops.moves import DisplaceMove, ResizeMove, WarpMove, is_uniform
from feedline.ops.transform import BatchedStep

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_DTYPES = (*_FLOATS, "uint8", "int8", "int16", "int32", "int64", "bool")  # torch computes with no others


class Split(NamedTuple):
    """A pipeline in which one column stops short, and the steps that would finish it."""

    pipeline: Pipeline
    tail: tuple[BatchedStep, ...]


def at_widening(pipeline: Pipeline, name: str) -> Split:
    """Split where uint8 first becomes something larger, so that the fewest bytes travel."""
    if pipeline.columns[name].dtype.itemsize > 1:
        for split in _splits(pipeline, name, stays=lambda step: isinstance(step.op, Geometric)):
            if split.pipeline.columns[name].dtype == np.uint8:
                return split
    return Split(pipeline, ())


def for_residence(
    pipeline: Pipeline, names: Sequence[str]
) -> tuple[Pipeline, dict[str, Sequence[BatchedStep]]]:
    """A pipeline that gives the images as they are to be stored, and the steps that remain for each."""
    remaining: dict[str, Sequence[BatchedStep]] = {}
    for name in (name for name in names if _fits_a_device(pipeline.columns[name])):
        pipeline, remaining[name] = _earliest(pipeline, name)
        if random := pipeline.keep([name]).find_random():
            raise ValueError(
                "resident=True keeps one draw of each image for every epoch. The device can pad, crop, flip, erase, "
                f"convert and normalise, and any other step must come before those. So it cannot follow {random}"
            )
    if not remaining:
        raise ValueError(f"resident=True keeps images on the device, but none of {format_list(names)} is one")
    return pipeline, remaining


def _earliest(pipeline: Pipeline, name: str) -> Split:
    """Split off as many steps as can run on a device, but not one that may give the images one size."""

    def stays(step: BatchedStep) -> bool:
        return isinstance(step.op, Geometric) and not step.random and not is_fixed(step.inputs[0])

    return [Split(pipeline, ()), *_splits(pipeline, name, stays)][-1]


def _splits(pipeline: Pipeline, name: str, stays: Callable[[BatchedStep], bool]) -> Iterator[Split]:
    """With one step split off, then two, for as long as that is possible."""
    tail: tuple[BatchedStep, ...] = ()
    while node := next((each for each in pipeline.nodes if each.outputs == (pipeline.slots[name],)), None):
        step, nodes, slots = node.steps[-1], pipeline.nodes, dict(pipeline.slots)
        if not isinstance(step, BatchedStep) or not _runs_in_torch(step) or stays(step):
            return
        if len(node.steps) == 1:
            slots[name] = node.inputs[0]
        elif pipeline.uses[slots[name]] == 1:
            nodes = tuple(replace(node, steps=node.steps[:-1]) if each is node else each for each in nodes)
        else:
            return  # another column needs the finished values
        pipeline, tail = Pipeline(pipeline.source, nodes, slots).keep(list(slots)), (step, *tail)
        yield Split(pipeline, tail)


def _runs_in_torch(step: BatchedStep) -> bool:
    """What `DeviceSteps` can do. None of it can fail on a sample's values."""
    op, given, made = step.op, step.inputs[0], step.outputs[0]
    if not step.built_in or len(step.inputs) > 1 or not (_fits_a_device(given) and _fits_a_device(made)):
        return False
    if isinstance(op, Geometric):
        if op._looks_at or any(
            isinstance(move, ResizeMove | WarpMove | DisplaceMove) for move in moves_of(step)
        ):
            return False
        height, width, _ = image_axes(given)  # a batch there has one size, even if it is not known yet
        return all(
            map(
                is_uniform,
                op._traced(resized(given, height or MAX_PIXELS_A_SIDE + 1, width or MAX_PIXELS_A_SIDE)),
            )
        )
    if isinstance(op, Pointwise) and not isinstance(op, Rearranging):
        return given.dtype == np.uint8 or (given.dtype == np.float32 and made.dtype.name in _FLOATS)
    return isinstance(op, Erasing | Rearranging)


def _fits_a_device(spec: Spec) -> bool:
    return is_image(spec) and spec.dtype.name in _DTYPES
