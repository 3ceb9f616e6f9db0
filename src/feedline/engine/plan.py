"""Running one batch, from row numbers to finished arrays."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline.batch.buffers import Buffers, aligned_empty, is_aligned
from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.objects import Annotations
from feedline.batch.user_values import refuse_dicts
from feedline.core.errors import DataError
from feedline.core.spec import Array, ObjectsSpec, Spec, either, image_axes, is_image, is_text, loose
from feedline.engine.collate import VALID_PIXELS, Collation, ObjectLayout
from feedline.engine.pipeline import Pipeline
from feedline.engine.source import Options, Source
from feedline.ops.resizing import BatchChoice
from feedline.ops.step import Step, run_chain

Batch: TypeAlias = dict[str, Any]
"""For each column a stacked array, a list of text or bytes, or objects as an `ObjectLayout` has them."""

MIXED_COLUMNS = ("image", "label")


class Plan:
    """Some columns of a source, planned. `mixing` are inferred steps that act on the image and label last."""

    def __init__(
        self,
        source: Source,
        names: Sequence[str],
        options: Options,
        mixing: Sequence[Step] = (),
        collation: Collation | None = None,
    ) -> None:
        self._source, self._mixing = source, mixing
        self._collation = collation = collation or Collation()
        read = [*names, *(MIXED_COLUMNS if mixing else ()), *collation.names]
        self._reader = source.reader([*dict.fromkeys(read)], options)
        mixed = dict(zip(MIXED_COLUMNS, mixing[-1].outputs, strict=True)) if mixing else {}
        self.columns = {name: mixed.get(name, source.columns[name]) for name in names}
        if collation.extent:
            self.columns[VALID_PIXELS] = Spec(bool, image_axes(source.columns[collation.extent])[:2])
        self.columns |= {name: padding.spec(self.columns[name]) for name, padding in collation.padded.items()}

    def make_context(
        self, rows: Array, positions: Array, seed: int, epoch: int = 0, **more: Any
    ) -> BatchContext:
        return BatchContext(rows, rows, positions, seed, epoch, self.label, **more)

    def label(self, row: int) -> str:
        origin = self._source.origin(row)
        return f"sample {row} ({origin})" if origin else f"sample {row}"

    def read(self, context: BatchContext) -> dict[str, Column]:
        """The columns before they are stacked, so their rows may differ in shape."""
        return self._reader(context)

    def batch(self, context: BatchContext) -> Batch:
        refuse_dicts(self.columns)
        if not len(context):
            return {name: self._of_no_rows(name, spec, context) for name, spec in self.columns.items()}
        columns = self._reader(context)
        if self._mixing:
            stacked = [self._stacked(name, columns[name], context) for name in MIXED_COLUMNS]
            columns.update(zip(MIXED_COLUMNS, run_chain(self._mixing, stacked, context), strict=True))
        with context.timing("stack"):
            if self._collation.extent:
                columns[VALID_PIXELS] = self._collation.valid_pixels(columns)
            return {name: self._collated(name, columns[name], context) for name in self.columns}

    def explain(self) -> list[str]:
        mixing = [f"across the batch: {line}" for step in self._mixing for line in step.explain()]
        listed = [f"as a list: {name}" for name in self._collation.listed]
        padded = [f"padded: {name} ({self.columns[name]})" for name in self._collation.padded]
        return self._reader.explain() + mixing + listed + padded

    def _of_no_rows(self, name: str, spec: Spec, context: BatchContext) -> Any:
        if isinstance(spec, ObjectsSpec):
            return self._collated(name, Column(Annotations.of_no_rows(spec)), context)
        if is_text(spec) or name in self._collation.listed:
            return []
        return aligned_empty((0, *(length or 0 for length in spec.shape)), spec.dtype)

    def _collated(self, name: str, column: Column, context: BatchContext) -> Any:
        if isinstance(column.values, Annotations):
            return self._collation.objects.get(name, ObjectLayout()).arranged(name, column.values, context)
        padding = self._collation.padded.get(name)
        if not padding and name not in self._collation.listed:
            return own(self._stacked(name, column, context), context.buffers)
        with context.error_context():
            column = column.load(context.buffers)
        specs = [column.spec(row) for row in range(len(column))]
        for row, spec in enumerate(specs):
            self._check_kind(name, spec, row, context)
            if padding and image_axes(spec)[2] != image_axes(specs[0])[2]:
                raise _unbatchable(name, column, row, context)
        if padding:
            return own(padding.padded(name, column, context), context.buffers)
        values: Any = column.values
        return [own(Column(np.asarray(value)), context.buffers) for value in values]

    def _stacked(self, name: str, column: Column, context: BatchContext) -> Column:
        with context.error_context():
            column = column.load(context.buffers)
        if not isinstance(values := column.values, list):
            return column
        first = column.spec()
        kinds = [
            type(value) if isinstance(value, str | bytes) else (value.dtype, value.shape) for value in values
        ]
        odd = next((row for row, kind in enumerate(kinds) if kind != kinds[0]), 0)
        for row in (0, odd):
            self._check_kind(name, column.spec(row), row, context)
        if odd and not is_text(first):
            raise _unbatchable(name, column, odd, context)
        if is_text(first):
            return column
        out = context.buffers.empty((len(values), *values[0].shape), first.dtype)
        return Column(np.stack(values, out=out), column.layout, owned=True)

    def _check_kind(self, name: str, found: Spec, row: int, context: BatchContext) -> None:
        if not either(found, expected := self._source.columns.get(name) or self.columns[name]):
            raise DataError(
                f"{name!r} of {context.name(row)} is {found}, but that of the first row was {loose(expected)}. "
                "Make the step or source give one dtype and number of axes for every sample"
            )


def has_size_by_batch(source: Source) -> bool:
    """Whether it holds a `BatchChoice`, or a target's step that follows one."""
    ops = [
        each.op for step in (source.steps if isinstance(source, Pipeline) else ()) for each in step.within()
    ]
    return any(isinstance(getattr(op, "op", op), BatchChoice) for op in ops) or any(
        map(has_size_by_batch, source.children)
    )


def _unbatchable(name: str, column: Column, odd: int, context: BatchContext) -> DataError:
    one, other = column.spec(), column.spec(odd)
    can_pad = is_image(one) and image_axes(one)[2] == image_axes(other)[2]
    return DataError(
        f"{name!r} cannot be batched: {context.name(0)} is {one}, but {context.name(odd)} is {other}. "
        f"{_remedy(one, other)}, or leave the column out with keep. To keep each shape, "
        f"give a Loader collate={{{name!r}: 'list'}}" + " or 'pad'" * can_pad
    )


def _remedy(one: Spec, other: Spec) -> str:
    """For two samples of a column that differ in shape."""
    if not one.layout:
        resize = "If they are images, give them one size with T.Resize((height, width)). Else pad" * (
            len(one.shape) == 2
        )
        return f"{resize or 'Pad'} them with T.PadEnd to a shape that no sample exceeds, since it cuts longer ones"
    channels = {image_axes(one)[2], image_axes(other)[2]}
    if len(channels) == 1:
        return "Give them one size with T.Resize((height, width)) or a crop"
    return "Give them the same channels with " + (
        "T.Grayscale() or a function that repeats the grey one" if channels == {1, 3} else "a function"
    )


def own(column: Column, buffers: Buffers) -> Array | list[Any]:
    """The values in aligned memory that only the caller can reach."""
    values: Any = column.values
    if isinstance(values, list):
        return [value.copy() if isinstance(value, np.ndarray) else value for value in values]
    if column.owned and is_aligned(values):
        return np.asarray(values)
    out = buffers.empty(values.shape, values.dtype)
    np.copyto(out, values)
    return out
