"""Which steps at the end of a column a device takes over."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from feedline.core.spec import Spec, is_fixed
from feedline.interop.torch.tensors import ChannelsLast
from feedline.plan.pipeline import Pipeline
from feedline.steps.transform import VectorisedStep
from feedline.transforms.conversion import (
    HWC2CHW,
    ConvertImageDtype,
    Normalize,
    PILToTensor,
    Rescale,
    ToTensor,
    TypeCast,
)
from feedline.transforms.erasing import Cutout, RandomErasing
from feedline.transforms.geometry.crops import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomVerticalFlip,
)
from feedline.transforms.image import Geometric, Pointwise

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_DTYPES = (*_FLOATS, "uint8", "int8", "int16", "int32", "int64", "bool")  # torch computes with no others
_GEOMETRIC = (Pad, RandomCrop, CenterCrop, RandomHorizontalFlip, RandomVerticalFlip)
_KEEPING_VALUES = (Cutout, RandomErasing, ChannelsLast, HWC2CHW, PILToTensor, ToTensor)


class Split(NamedTuple):
    """A pipeline in which one column stops short, and the steps that would finish it."""

    pipeline: Pipeline
    tail: tuple[VectorisedStep, ...]


def is_image(spec: Spec) -> bool:
    return len(spec.shape) in (2, 3) and spec.dtype.name in _DTYPES


def at_widening(pipeline: Pipeline, name: str) -> Split:
    """Split where uint8 first becomes something larger, so that the fewest bytes travel."""

    if pipeline.columns[name].dtype.itemsize > 1:
        for split in _splits(pipeline, name, stays=lambda step: isinstance(step.op, Geometric)):
            if split.pipeline.columns[name].dtype == np.uint8:
                return split
    return Split(pipeline, ())


def earliest(pipeline: Pipeline, name: str) -> Split:
    """Split off as many steps as can run on a device, but not a crop that gives the images one size."""

    def stays(step: VectorisedStep) -> bool:
        return isinstance(step.op, CenterCrop) and not is_fixed(step.inputs[0])

    return [Split(pipeline, ()), *_splits(pipeline, name, stays)][-1]


def _splits(pipeline: Pipeline, name: str, stays: Callable[[VectorisedStep], bool]) -> Iterator[Split]:
    """With one step split off, then two, for as long as that is possible."""
    tail: tuple[VectorisedStep, ...] = ()
    while node := next((each for each in pipeline.nodes if each.outputs == (pipeline.slots[name],)), None):
        step, nodes, slots = node.steps[-1], pipeline.nodes, dict(pipeline.slots)
        if not isinstance(step, VectorisedStep) or not _runs_in_torch(step) or stays(step):
            return
        if len(node.steps) == 1:
            slots[name] = node.inputs[0]
        elif pipeline._uses[slots[name]] == 1:
            nodes = tuple(replace(node, steps=node.steps[:-1]) if each is node else each for each in nodes)
        else:
            return  # another column needs the finished values
        pipeline, tail = Pipeline(pipeline.source, nodes, slots).kept(list(slots)), (step, *tail)
        yield Split(pipeline, tail)


def _runs_in_torch(step: VectorisedStep) -> bool:
    """What `DeviceSteps` can do. None of it can fail on a sample's values."""
    op, given, made = step.op, step.inputs[0], step.outputs[0]
    if not step.built_in or len(step.inputs) > 1 or not (is_image(given) and is_image(made)):
        return False
    if isinstance(op, _GEOMETRIC + _KEEPING_VALUES) or (
        isinstance(op, Pointwise) and given.dtype == np.uint8
    ):
        return True
    is_arithmetic = isinstance(op, Normalize | Rescale | TypeCast | ConvertImageDtype)
    return is_arithmetic and given.dtype == np.float32 and made.dtype.name in _FLOATS
