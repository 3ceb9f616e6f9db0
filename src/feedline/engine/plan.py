"""`Plan`: computing one batch, from row numbers to finished arrays."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.user_values import refuse_dicts
from feedline.core.spec import Array, ObjectsSpec
from feedline.engine.collate import VALID_PIXELS, Collation
from feedline.engine.source import Options, Source

Batch: TypeAlias = dict[str, Any]
"""For each column a stacked array, a list of rows, or objects as an `ObjectLayout` arranges them."""


class Plan:
    """Computes the named columns of a source. Their steps are planned once, and threads may share the plan."""

    def __init__(
        self, source: Source, names: Sequence[str], options: Options, collation: Collation | None = None
    ) -> None:
        self._source = source
        self._collation = collation or Collation()
        self._reader = source.reader([*dict.fromkeys([*names, *self._collation.inputs])], options)
        self.columns = self._collation.infer_specs(source.columns, names)

    def make_context(
        self, rows: Array, positions: Array, seed: int, epoch: int = 0, **fields: Any
    ) -> BatchContext:
        """Return the context in which to compute these rows. Keywords set its other fields."""
        return BatchContext(rows, rows, positions, seed, epoch, self._source.name_sample, **fields)

    def read(self, context: BatchContext) -> dict[str, Column]:
        """Compute the columns without collating them, so their rows may differ in shape."""
        return self._reader(context)

    def batch(self, context: BatchContext, keeps_objects: bool = False) -> Batch:
        """Compute the columns, and collate them into memory that the caller owns. Objects may stay `Annotations`."""
        refuse_dicts(self.columns)
        collation = self._collation
        if not len(context):
            return {name: collation.make_empty(name, spec, context) for name, spec in self.columns.items()}
        columns = self._reader(context)
        with context.timer("stack"):
            if collation.valid_pixels_source:
                columns[VALID_PIXELS] = collation.find_valid_pixels(columns)
            return {
                name: columns[name].values
                if keeps_objects and isinstance(spec, ObjectsSpec)
                else collation.collate(name, columns[name], self._source.columns.get(name, spec), context)
                for name, spec in self.columns.items()
            }

    def explain(self) -> list[str]:
        listed = [f"as a list: {name}" for name in self._collation.listed]
        padded = [f"padded: {name} ({self.columns[name]})" for name in self._collation.padded]
        return self._reader.explain() + listed + padded
