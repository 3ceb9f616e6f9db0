"""Left and right: which names are each other's mirror image, and swapping such classes under a flip."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.batch.column import Column
from feedline.batch.samples import Samples
from feedline.core.errors import DataError
from feedline.core.spec import Array, ObjectsSpec
from feedline.steps.step import Example, Specs, Step
from feedline.transforms.geometry.base import Geometric
from feedline.transforms.geometry.frame import FlipMove

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_]")
_LETTER = re.compile(r"(?<![A-Za-z])[A-Za-z](?![A-Za-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def find_twins(names: Sequence[str | int]) -> list[int]:
    """For each name, the index of the one with left and right exchanged: its own if it has no side, else -1."""
    words = [tuple(word.lower() for word in _WORD.findall(str(name))) for name in names]
    indices = {each: index for index, each in enumerate(words)}
    others = (tuple(_OTHER_SIDE.get(word, word) for word in each) for each in words)
    return [index if other == words[index] else indices.get(other, -1) for index, other in enumerate(others)]


def find_class_pairs(names: Sequence[str] | None) -> tuple[tuple[int, int], ...]:
    """The labels of classes such as `left_arm` and `right_arm`. Beside an "M", an "L" is a letter and has no twin."""
    twins = find_twins(names or ())
    letters = {
        _LETTER.sub("?", name)
        for name in names or ()
        if any(each not in "lLrR" for each in _LETTER.findall(name))
    }
    return tuple(
        (label, twin)
        for label, (name, twin) in enumerate(zip(names or (), twins, strict=True))
        if label < twin and twins[twin] == label and len(name) > 1 and _LETTER.sub("?", name) not in letters
    )


@dataclass(frozen=True)
class SwappingStep(Step):
    """Exchanges pairs of classes, in a mask or in objects' labels, for the samples that the flip `op` mirrors."""

    op: Geometric
    pairs: Sequence[tuple[int, int]]

    @property
    def random(self) -> bool:
        return self.op.random

    def explain(self) -> list[str]:
        return [f"swapping left and right for {self.op!r}"]

    def infer(self, inputs: Specs, example: Example) -> Self:
        if not isinstance(inputs[0], ObjectsSpec) and inputs[0].dtype.kind not in "iu":
            raise DataError(
                f"{self.place.title}: it swaps classes, but the mask is {inputs[0]}. Cast it later"
            )
        return replace(self, inputs=inputs, outputs=inputs)

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        (flip,) = self.op._moves(samples.draws(self.place.key), 1, 1)
        assert isinstance(flip, FlipMove)
        with samples.blaming(self.place.title):
            column = columns[0].loaded(samples.buffers)
        if isinstance(objects := column.values, Annotations):
            if (labels := objects.fields.get("labels")) is None:
                return [column]
            swapped = np.where(flip.chosen[objects.owners], self._swap(labels), labels)
            return [Column(objects.with_fields({"labels": swapped}))]
        assert isinstance(column.values, list | np.ndarray)
        masks = zip(column.values, flip.chosen.tolist(), strict=True)
        return [
            Column([self._swap(mask) if is_mirrored else mask for mask, is_mirrored in masks], column.layout)
        ]

    def _swap(self, classes: Array) -> Array:
        swapped = classes.copy()
        for left, right in self.pairs:
            for old, new in (left, right), (right, left):
                if (where := classes == old).any():
                    swapped[where] = new
        return swapped
