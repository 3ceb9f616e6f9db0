"""Changes to a chain of steps that change no value, and let more of it fuse."""

from collections.abc import Sequence

import numpy as np

from feedline.core.spec import image_axes
from feedline.steps.branching import RoutedStep
from feedline.steps.step import Step, no_example
from feedline.transforms.colour.adjust import Grayscale
from feedline.transforms.colour.channels import RGB
from feedline.transforms.colour.program import PixelOp
from feedline.transforms.conversion import PILToTensor
from feedline.transforms.geometry.base import Geometric
from feedline.transforms.tensors import Identity, ToDtype


def reordered(steps: Sequence[Step]) -> list[Step]:
    """Without steps that do nothing, and with `ToImage` after the geometry and colour that follow it."""
    done: list[Step] = []
    for step in steps:
        if done and done[-1].built_in and not done[-1].gives_foreign(False) and _does_nothing(step):
            continue
        if done and _can_wait(done[-1]) and _takes_any_layout(step):
            first = step.infer(done[-1].inputs, no_example)
            done[-1:] = first, done[-1].infer(first.outputs, no_example)
        else:
            done.append(step)
    return done


def _is_on_known_image(step: Step) -> bool:
    """After users' code the channels are unknown, and the dtype is only that of the first row."""
    spec, *others = step.inputs
    return step.built_in and not others and spec.layout is not None and image_axes(spec)[2] is not None


def _does_nothing(step: Step) -> bool:
    idles = isinstance(step.op, Identity | PILToTensor | ToDtype | RGB) and step.inputs == step.outputs
    return idles and _is_on_known_image(step)


def _can_wait(step: Step) -> bool:
    keeps_values = (isinstance(step.op, PILToTensor) and _is_on_known_image(step)) or _does_nothing(step)
    return keeps_values and step.inputs[0].dtype == np.uint8 and not isinstance(step.op, RGB)


def _takes_any_layout(step: Step) -> bool:
    return all(
        isinstance(each, RoutedStep)
        or (each.built_in and isinstance(each.op, Geometric | PixelOp | Grayscale))
        for each in step.within()
    )
