"""How a dataset's steps have scaled a value, so that a picture can undo it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.core.spec import Array
from feedline.steps.branching import Branching
from feedline.steps.step import Step
from feedline.transforms.conversion import ConvertImageDtype, Normalize, Rescale, ToTensor
from feedline.transforms.tensors import ToDtype


class Scaling(NamedTuple):
    """A value is `earlier * scale + shift`, for each channel."""

    scale: Array
    shift: Array
    from_bytes: bool
    """The earlier values are known to run from 0 to 255."""

    def equals(self, other: "Scaling") -> bool:
        same = np.array_equal(self.scale, other.scale) and np.array_equal(self.shift, other.shift)
        return same and self.from_bytes == other.from_bytes

    def then(self, scale: object, shift: object = 0) -> "Scaling":
        scale, shift = np.array(scale, float, ndmin=1), np.array(shift, float, ndmin=1)
        return Scaling(self.scale * scale, self.shift * scale + shift, self.from_bytes)


_BYTES, _UNKNOWN = (Scaling(np.ones(1), np.zeros(1), known) for known in (True, False))


def scaling_of(steps: Sequence[Step], scaling: Scaling = _UNKNOWN) -> Scaling:
    """What the steps did since the values were last uint8, or since the last step that cannot be seen into."""
    for step in steps:
        scaling = _after(step, _BYTES if step.inputs[0].dtype == np.uint8 else scaling)
    return scaling


def _after(step: Step, scaling: Scaling) -> Scaling:
    if isinstance(step, Branching):
        first, *others = (scaling_of(branch, scaling) for branch in step.branches)
        agree = all(map(first.equals, others))
        return first if agree else _UNKNOWN
    match step.built_in and step.op:
        case Normalize() as op:
            return scaling.then(1 / np.array(op.std), -np.divide(op.mean, op.std))
        case Rescale() as op if op.rescale:
            return scaling.then(op.rescale, op.shift)
        case ToTensor() | ConvertImageDtype() | ToDtype(scale=True):
            before, after = (_white(specs[0].dtype) for specs in (step.inputs, step.outputs))
            return scaling.then(after / before)
        case False:
            return _UNKNOWN
    return scaling


def _white(dtype: np.dtype[np.generic]) -> int:
    return np.iinfo(dtype.name).max if dtype.kind in "iu" else 1
