"""Where one value of a dataset comes from, and how its steps scaled it on the way."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.core.spec import Array
from feedline.dataset.cache.source import Cached
from feedline.plan.pipeline import Pipeline
from feedline.plan.source import Source
from feedline.plan.wrappers import Concatenated, Joined, Selected
from feedline.steps.branching import Branching
from feedline.steps.step import Step
from feedline.transforms.conversion import ConvertImageDtype, Normalize, Rescale, ToTensor


class Lineage(NamedTuple):
    table: Source
    name: str
    row: int
    steps: tuple[Step, ...]


def lineage(source: Source, name: str, row: int, later: tuple[Step, ...] = ()) -> Lineage:
    """The stored value, and every step since. Of a step's several inputs, the first is followed."""
    match source:
        case Pipeline():
            slot = source.slots[name]
            for node in reversed(source.nodes):
                if slot in node.outputs:
                    paired = len(node.inputs) == len(node.outputs)
                    slot, later = node.inputs[node.outputs.index(slot) if paired else 0], node.steps + later
            return lineage(source.source, str(slot), row, later)
        case Selected():
            return lineage(source.source, name, int(source.indices[row]), later)
        case Concatenated():
            part = int(np.searchsorted(source.starts, row, side="right")) - 1
            return lineage(source.parts[part], name, row - int(source.starts[part]), later)
        case Joined():
            return lineage(next(side for side in source.sides if name in side.columns), name, row, later)
        case Cached():
            return lineage(source.source, name, row, later)
    return Lineage(source, name, row, later)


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
        case ToTensor() | ConvertImageDtype():
            before, after = (_white(specs[0].dtype) for specs in (step.inputs, step.outputs))
            return scaling.then(after / before)
        case False:
            return _UNKNOWN
    return scaling


def _white(dtype: np.dtype[np.generic]) -> int:
    return np.iinfo(dtype.name).max if dtype.kind in "iu" else 1
