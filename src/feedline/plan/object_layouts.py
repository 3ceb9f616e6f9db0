"""The three ways in which a batch holds its objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.batch.outlines import counts_of
from feedline.batch.samples import Samples
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, known_shape
from feedline.plan.padding import Padding

SAMPLE, VALID = "sample", "valid"
"""The fields that the flat and the padded layout add."""


@dataclass(frozen=True)
class ObjectLayout:
    kind: Literal["list", "flat", "pad"] = "list"
    to: int | None = None
    multiple: int = 1
    """These two count objects."""
    pixels: Padding | None = None
    """That of the images, which masks share."""

    def arranged(self, name: str, objects: Annotations, samples: Samples) -> Any:
        if self.kind == "list":
            return objects.as_dicts(samples.buffers, self._canvas(name, objects, samples))
        fields, count = objects.given_out(), len(objects.boxes)
        slots, shape = np.arange(count), [count]
        if self.kind == "flat":
            fields[SAMPLE] = objects.owners
        else:
            most = self._most(name, objects, samples)
            slots, shape = objects.owners * most + objects.numbers, [len(objects), most]
            fields[VALID] = np.ones(count, bool)
            fields = {key: _spread(values, slots, shape) for key, values in fields.items()}
        if objects.outlines is not None:
            height, width = self._canvas(name, objects, samples) or (0, 0)
            fields["masks"] = samples.buffers.empty((*shape, height, width), np.uint8)
            objects.fill_masks(fields["masks"], slots * height * width, np.full(count, width))
        return fields

    def _most(self, name: str, objects: Annotations, samples: Samples) -> int:
        counts = counts_of(objects.starts)
        most = self.to or int(counts.max(initial=0))
        for row in np.flatnonzero(counts > most).tolist():
            raise DataError(
                f"{samples.name(row)} has {counts[row]} {name!r}, so they cannot be padded to {most}. "
                "Give fl.collate.Pad a larger number or none"
            )
        return most + -most % self.multiple

    def _canvas(self, name: str, objects: Annotations, samples: Samples) -> Sequence[int] | None:
        """The one size of all masks, if they need one."""
        if objects.outlines is None or not len(objects) or (self.kind == "list" and not self.pixels):
            return None
        size = objects.sizes.max(axis=0).tolist()
        if self.pixels:
            size = known_shape(self.pixels.spec(Spec(np.uint8, size)))
        misfits = objects.sizes > size if self.pixels else objects.sizes != objects.sizes[0]
        for row in np.flatnonzero(misfits.any(axis=1)).tolist():
            raise DataError(
                f"The masks in {name!r} cannot be one array, as {samples.name(row)} is "
                f"{objects.sizes[row, 0]}x{objects.sizes[row, 1]}. Give the images one size, or pad them to the "
                "largest with collate={'image': 'pad'}"
            )
        return [*size]


def _spread(values: Array, slots: Array, shape: Sequence[int]) -> Array:
    out = np.zeros((shape[0] * shape[1], *values.shape[1:]), values.dtype)
    out[slots] = values
    return out.reshape(*shape, *values.shape[1:])
