"""Batching columns whose rows differ in shape: as lists, padded, or as objects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from feedline.batch.column import Column, image_sizes
from feedline.batch.context import BatchContext
from feedline.batch.objects import Annotations, counts_of
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes, known_shape, resized

SAMPLE, VALID = "sample", "valid"
"""The fields that the flat and the padded layout add."""


VALID_PIXELS = "valid_pixels"


COVERAGE = "<valid_pixels before collate>"
"""A bool for each pixel of the image, which is false where its own steps padded it."""


@dataclass(frozen=True)
class Padding:
    """Right and below. `to` and `multiple` count the image's pixels, and the column has `scale` for each of those."""

    to: tuple[int, int] | None
    multiple: int
    scale: int = 1
    fill: float | Sequence[float] = 0

    def spec(self, spec: Spec) -> Spec:
        """Of one row, where `spec` has the largest lengths."""
        own = [side and side // self.scale for side in image_axes(spec)[:2]]
        return resized(
            spec, *(side and (side + -side % self.multiple) * self.scale for side in self.to or own)
        )

    def padded(self, name: str, column: Column, context: BatchContext) -> Column:
        """`column` is loaded."""
        sizes, first = image_sizes(column), column.spec()
        spec = self.spec(resized(first, *sizes.max(axis=0).tolist()))
        size = image_axes(spec)[:2]
        for row in np.flatnonzero((sizes > size).any(axis=1)).tolist():
            raise DataError(
                f"{name!r} of {context.name(row)} is {sizes[row, 0]}x{sizes[row, 1]}, so it cannot be padded to "
                f"{size[0]}x{size[1]}. Resize it first, or give fl.collate.Pad a larger size or none"
            )
        if isinstance(column.values, np.ndarray) and spec == first:
            return column
        values: Any = column.values
        out = context.buffers.empty((len(values), *known_shape(spec)), spec.dtype)
        for canvas, value, (height, width) in zip(out, values, sizes.tolist(), strict=True):
            if spec.layout == "CHW":
                canvas, value = canvas.transpose(1, 2, 0), value.transpose(1, 2, 0)
            canvas[:height, :width] = value
            canvas[:height, width:] = canvas[height:] = self.fill
        return Column(out, spec.layout, owned=True)


@dataclass(frozen=True)
class ObjectLayout:
    kind: Literal["list", "flat", "pad"] = "list"
    to: int | None = None
    multiple: int = 1
    """These two count objects."""
    pixels: Padding | None = None
    """That of the images, which masks share."""

    def arranged(self, name: str, objects: Annotations, context: BatchContext) -> Any:
        if self.kind == "list":
            return objects.as_dicts(context.buffers, self._canvas(name, objects, context))
        fields, count = objects.given_out(), len(objects.boxes)
        slots, shape = np.arange(count), [count]
        if self.kind == "flat":
            fields[SAMPLE] = objects.owners
        else:
            most = self._most(name, objects, context)
            slots, shape = objects.owners * most + objects.numbers, [len(objects), most]
            fields[VALID] = np.ones(count, bool)
            fields = {key: _spread(values, slots, shape) for key, values in fields.items()}
        if objects.polygons is not None:
            height, width = self._canvas(name, objects, context) or (0, 0)
            fields["masks"] = context.buffers.empty((*shape, height, width), np.uint8)
            objects.fill_masks(fields["masks"], slots * height * width, np.full(count, width))
        return fields

    def _most(self, name: str, objects: Annotations, context: BatchContext) -> int:
        counts = counts_of(objects.starts)
        most = self.to or int(counts.max(initial=0))
        for row in np.flatnonzero(counts > most).tolist():
            raise DataError(
                f"{context.name(row)} has {counts[row]} {name!r}, so they cannot be padded to {most}. "
                "Give fl.collate.Pad a larger number or none"
            )
        return most + -most % self.multiple

    def _canvas(self, name: str, objects: Annotations, context: BatchContext) -> Sequence[int] | None:
        """The one size of all masks, if they need one."""
        if objects.polygons is None or not len(objects) or (self.kind == "list" and not self.pixels):
            return None
        size = objects.sizes.max(axis=0).tolist()
        if self.pixels:
            size = known_shape(self.pixels.spec(Spec(np.uint8, size)))
        misfits = objects.sizes > size if self.pixels else objects.sizes != objects.sizes[0]
        for row in np.flatnonzero(misfits.any(axis=1)).tolist():
            raise DataError(
                f"The masks in {name!r} cannot be one array, as {context.name(row)} is "
                f"{objects.sizes[row, 0]}x{objects.sizes[row, 1]}. Give the images one size, or pad them to the "
                "largest with collate={'image': 'pad'}"
            )
        return [*size]


def _spread(values: Array, slots: Array, shape: Sequence[int]) -> Array:
    out = np.zeros((shape[0] * shape[1], *values.shape[1:]), values.dtype)
    out[slots] = values
    return out.reshape(*shape, *values.shape[1:])


@dataclass(frozen=True)
class Collation:
    """The columns that are not simply stacked."""

    listed: Sequence[str] = ()
    padded: Mapping[str, Padding] = field(default_factory=dict)
    extent: str | None = None
    """The column from which `VALID_PIXELS` comes, if that is wanted: an image, all of which is valid, or `COVERAGE`."""
    objects: Mapping[str, ObjectLayout] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """Those of the source's columns that it needs whole."""
        return [name for name in (*self.listed, *self.padded, self.extent) if name and name != VALID_PIXELS]

    def valid_pixels(self, columns: Mapping[str, Column]) -> Column:
        assert self.extent
        return (
            columns[self.extent] if self.extent == COVERAGE else all_valid(image_sizes(columns[self.extent]))
        )


def all_valid(sizes: Array) -> Column:
    """These take no memory."""
    return Column([np.broadcast_to(True, size) for size in sizes.tolist()])
