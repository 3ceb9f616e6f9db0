"""Turning a column's rows into what a batch holds: a stacked array, a list, a padded array, or objects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from feedline.batch.buffers import Buffers, aligned_empty, is_aligned
from feedline.batch.column import Column, image_sizes
from feedline.batch.context import BatchContext
from feedline.batch.copying import copy_batch
from feedline.batch.objects import Annotations, starts_to_counts
from feedline.core.errors import DataError
from feedline.core.spec import (
    Array,
    ObjectsSpec,
    Spec,
    image_axes,
    is_image,
    is_text,
    known_shape,
    loosen_spec,
    resize_spec,
    unify_specs,
)

SAMPLE, VALID = "sample", "valid"
"""The fields that the flat and the padded layout add to objects."""
VALID_PIXELS = "valid_pixels"
"""The bool column that padding images adds to a batch."""
COVERAGE = "<valid_pixels before collate>"
"""A hidden column with a bool for each pixel of the image, which is false where the image's own steps padded it."""


@dataclass(frozen=True)
class Collation:
    """How to collate each column of a batch. Those that it does not name are stacked, and objects are listed."""

    listed: Sequence[str] = ()
    padded: Mapping[str, "Padding | SequencePadding"] = field(default_factory=dict)
    objects: Mapping[str, "ObjectLayout"] = field(default_factory=dict)
    valid_pixels_source: str | None = None
    """The column that gives `VALID_PIXELS`, if that is wanted: `COVERAGE`, or an image, all of which is valid."""

    @property
    def inputs(self) -> list[str]:
        """The source's columns that it lists, pads or measures."""
        names = *self.listed, *self.padded, self.valid_pixels_source
        return [name for name in names if name and name != VALID_PIXELS]

    def infer_specs(self, columns: Mapping[str, Spec], names: Sequence[str]) -> dict[str, Spec]:
        """Return the specs of the named columns once they are collated, and of `VALID_PIXELS` if it is added."""
        specs = {name: columns[name] for name in names}
        if self.valid_pixels_source:
            specs[VALID_PIXELS] = Spec(bool, image_axes(columns[self.valid_pixels_source])[:2])
        return specs | {name: padding.pad_spec(specs[name]) for name, padding in self.padded.items()}

    def find_valid_pixels(self, columns: Mapping[str, Column]) -> Column:
        """Return the column `VALID_PIXELS`, before it is padded."""
        assert self.valid_pixels_source
        column = columns[self.valid_pixels_source]
        return column if self.valid_pixels_source == COVERAGE else make_valid_masks(image_sizes(column))

    def collate(self, name: str, column: Column, expected: Spec, context: BatchContext) -> Any:
        """Collate one column into memory that the caller owns. `expected` is the spec of its rows."""
        if isinstance(column.values, Annotations):
            return self.objects.get(name, ObjectLayout()).collate(name, column.values, context)
        with context.error_context():
            column = column.load(context.buffers)
        padding = self.padded.get(name)
        if not padding and name not in self.listed:
            return to_owned(stack_rows(name, column, expected, context), context.buffers)
        specs = [column.spec(row) for row in range(len(column))]
        for row, spec in enumerate(specs):
            _check_row(name, spec, expected, row, context)
            if isinstance(padding, Padding) and image_axes(spec)[2] != image_axes(specs[0])[2]:
                raise _make_shape_error(name, column, row, context)
        if padding:
            return to_owned(padding.pad(name, column, context), context.buffers)
        values: Any = column.values
        return [to_owned(Column(np.asarray(value)), context.buffers) for value in values]

    def make_empty(self, name: str, spec: Spec, context: BatchContext) -> Any:
        """Return what `collate` would give for a batch of no rows."""
        if isinstance(spec, ObjectsSpec):
            return self.collate(name, Column(Annotations.empty(spec)), spec, context)
        if is_text(spec) or name in self.listed:
            return []
        return aligned_empty((0, *(length or 0 for length in spec.shape)), spec.dtype)


@dataclass(frozen=True)
class Padding:
    """Pads images on the right and below. `to` and `multiple` count the image's pixels."""

    to: tuple[int, int] | None
    multiple: int
    scale: int = 1
    """How many pixels this column has along a side for each of the image's."""
    fill: float | Sequence[float] = 0

    def pad_spec(self, spec: Spec) -> Spec:
        """Return the spec of a padded row, given one with the batch's largest height and width."""
        sides = self.to or [side and side // self.scale for side in image_axes(spec)[:2]]
        return resize_spec(spec, *(side and _round_up(side, self.multiple) * self.scale for side in sides))

    def pad(self, name: str, column: Column, context: BatchContext) -> Column:
        """Pad the rows of a loaded column into one array."""
        sizes, first = image_sizes(column), column.spec()
        spec = self.pad_spec(resize_spec(first, *sizes.max(axis=0).tolist()))
        size = image_axes(spec)[:2]
        if (is_too_large := (sizes > size).any(axis=1)).any():
            row = int(is_too_large.argmax())
            raise DataError(
                f"{name!r} of {context.name(row)} is {sizes[row, 0]}x{sizes[row, 1]}, so it cannot be padded to "
                f"{size[0]}x{size[1]}. Resize it first, or give fl.collate.Pad a larger size or none"
            )
        if isinstance(column.values, np.ndarray) and spec == first:
            return column
        images: Any = column.values
        out = context.buffers.empty((len(images), *known_shape(spec)), spec.dtype)
        for canvas, image, (height, width) in zip(out, images, sizes.tolist(), strict=True):
            if spec.layout == "CHW":
                canvas, image = canvas.transpose(1, 2, 0), image.transpose(1, 2, 0)
            canvas[:height, :width] = image
            canvas[:height, width:] = canvas[height:] = self.fill
        return Column(out, spec.layout, owned=True)


@dataclass(frozen=True)
class SequencePadding:
    """Pads rows of one axis, such as tokens, at their end."""

    to: int | None
    multiple: int
    fill: float

    def pad_spec(self, spec: Spec) -> Spec:
        length = self.to or spec.shape[0]
        return Spec(spec.dtype, (length and _round_up(length, self.multiple),))

    def pad(self, name: str, column: Column, context: BatchContext) -> Column:
        rows: Any = column.values
        lengths = np.array([*map(len, rows)])
        (length,) = known_shape(self.pad_spec(Spec(rows[0].dtype, (int(lengths.max()),))))
        if lengths.max() > length:
            raise DataError(
                f"{name!r} of {context.name(int(lengths.argmax()))} has {lengths.max()} values, so it cannot be padded "
                f"to {length}. Truncate it first, or give fl.collate.Pad a larger size or none"
            )
        out = context.buffers.empty((len(rows), length), rows[0].dtype)
        out[...] = self.fill
        out[np.arange(length) < lengths[:, None]] = np.concatenate(rows)
        return Column(out, owned=True)


@dataclass(frozen=True)
class ObjectLayout:
    """Arranges objects as a list of dicts, or as one dict of flat or padded arrays. `to` and `multiple` count them."""

    kind: Literal["list", "flat", "pad"] = "list"
    to: int | None = None
    multiple: int = 1
    image_padding: Padding | None = None
    """The padding of the images, which the objects' masks share."""

    def collate(self, name: str, objects: Annotations, context: BatchContext) -> Any:
        if self.kind == "list":
            return objects.to_dicts(context.buffers, self._find_mask_size(name, objects, context))
        fields, count = objects.export_fields(), len(objects.boxes)
        if self.kind == "flat":
            slots, shape = np.arange(count), [count]
            fields[SAMPLE] = objects.owners
        else:
            per_sample = self._count_slots(name, objects, context)
            slots, shape = objects.owners * per_sample + objects.numbers, [len(objects), per_sample]
            fields[VALID] = np.ones(count, bool)
            fields = {key: _scatter(values, slots, shape) for key, values in fields.items()}
        if objects.polygons is not None:
            height, width = self._find_mask_size(name, objects, context) or (0, 0)
            fields["masks"] = context.buffers.empty((*shape, height, width), np.uint8)
            objects.fill_masks(fields["masks"], slots * height * width, np.full(count, width))
        return fields

    def _count_slots(self, name: str, objects: Annotations, context: BatchContext) -> int:
        """Return the number of objects to which each sample is padded."""
        counts = starts_to_counts(objects.starts)
        slots = self.to or int(counts.max(initial=0))
        if (has_too_many := counts > slots).any():
            row = int(has_too_many.argmax())
            raise DataError(
                f"{context.name(row)} has {counts[row]} {name!r}, so they cannot be padded to {slots}. "
                "Give fl.collate.Pad a larger number or none"
            )
        return _round_up(slots, self.multiple)

    def _find_mask_size(self, name: str, objects: Annotations, context: BatchContext) -> Sequence[int] | None:
        """Return the height and width that all masks share, or None if they need not share one."""
        padding = self.image_padding
        if objects.polygons is None or not len(objects) or (self.kind == "list" and not padding):
            return None
        size = objects.sizes.max(axis=0).tolist()
        if padding:
            size = known_shape(padding.pad_spec(Spec(np.uint8, size)))
        is_misfit = (objects.sizes > size if padding else objects.sizes != objects.sizes[0]).any(axis=1)
        if is_misfit.any():
            row = int(is_misfit.argmax())
            raise DataError(
                f"The masks in {name!r} cannot be one array, as {context.name(row)} is "
                f"{objects.sizes[row, 0]}x{objects.sizes[row, 1]}. Give the images one size, or pad them to the "
                "largest with collate={'image': 'pad'}"
            )
        return [*size]


def stack_rows(name: str, column: Column, expected: Spec, context: BatchContext) -> Column:
    """Stack the rows of a loaded column into one array. Text and bytes stay a list."""
    if not isinstance(values := column.values, list):
        return column
    first = column.spec()
    kinds = [
        type(value) if isinstance(value, str | bytes) else (value.dtype, value.shape) for value in values
    ]
    odd_row = next((row for row, kind in enumerate(kinds) if kind != kinds[0]), 0)
    for row in (0, odd_row):
        _check_row(name, column.spec(row), expected, row, context)
    if is_text(first):
        return column
    if odd_row:
        raise _make_shape_error(name, column, odd_row, context)
    out = context.buffers.empty((len(values), *values[0].shape), first.dtype)
    return Column(np.stack(values, out=out), column.layout, owned=True)


def to_owned(column: Column, buffers: Buffers) -> Array | list[Any]:
    """Return a column's values in aligned memory that only the caller can reach, copying them if need be."""
    values: Any = column.values
    if isinstance(values, list):
        return [value.copy() if isinstance(value, np.ndarray) else value for value in values]
    if column.owned and is_aligned(values):
        return np.asarray(values)
    return copy_batch(buffers.empty(values.shape, values.dtype), values)


def make_valid_masks(sizes: Array) -> Column:
    """Return a mask of each size that is true everywhere, and takes no memory."""
    return Column([np.broadcast_to(True, size) for size in sizes.tolist()])


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _scatter(values: Array, slots: Array, shape: Sequence[int]) -> Array:
    out = np.zeros((shape[0] * shape[1], *values.shape[1:]), values.dtype)
    out[slots] = values
    return out.reshape(*shape, *values.shape[1:])


def _check_row(name: str, spec: Spec, expected: Spec, row: int, context: BatchContext) -> None:
    if not unify_specs(spec, expected):
        raise DataError(
            f"{name!r} of {context.name(row)} is {spec}, but that of the first row was {loosen_spec(expected)}. "
            "Make the step or source give one dtype and number of axes for every sample"
        )


def _make_shape_error(name: str, column: Column, odd_row: int, context: BatchContext) -> DataError:
    first, odd = column.spec(), column.spec(odd_row)
    can_pad = len(first.shape) == 1 or (is_image(first) and image_axes(first)[2] == image_axes(odd)[2])
    or_pad = " or 'pad'" if can_pad else ""
    return DataError(
        f"{name!r} cannot be batched: {context.name(0)} is {first}, but {context.name(odd_row)} is {odd}. "
        f"{_suggest_fix(first, odd)}, or leave the column out with keep. To keep each shape, "
        f"give a Loader collate={{{name!r}: 'list'}}{or_pad}"
    )


def _suggest_fix(first: Spec, odd: Spec) -> str:
    """Return advice on how to give two rows one shape."""
    if not first.layout:
        pad = "them with T.PadEnd to a shape that no sample exceeds, since it cuts longer ones"
        if len(first.shape) == 2:
            return f"If they are images, give them one size with T.Resize((height, width)). Else pad {pad}"
        return f"Pad {pad}"
    channels = {image_axes(first)[2], image_axes(odd)[2]}
    if len(channels) == 1:
        return "Give them one size with T.Resize((height, width)) or a crop"
    if channels == {1, 3}:
        return "Give them the same channels with T.Grayscale() or a function that repeats the grey one"
    return "Give them the same channels with a function"
