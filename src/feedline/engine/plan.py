"""`Plan`: computing one batch, from row numbers to finished arrays."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline.batch.buffers import cut_aligned
from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.user_values import refuse_dicts
from feedline.core.spec import Array, ObjectsSpec, is_fixed, is_text
from feedline.engine.collate import VALID_PIXELS, Collation
from feedline.engine.source import Options, Source

Batch: TypeAlias = dict[str, Any]
"""For each column a stacked array, a list of rows, or objects as an `ObjectLayout` arranges them."""


class Plan:
    """Computes the named columns of a source. Their steps are planned once, and threads may share the plan."""

    def __init__(
        self, source: Source, names: Sequence[str], options: Options, collation: Collation | None = None
    ) -> None:
        self._source, self.options = source, options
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

    def batch(self, context: BatchContext) -> Batch:
        """Compute the columns, and collate them into memory that the caller owns."""
        refuse_dicts(self.columns)
        if not len(context):
            return {
                name: self._collation.make_empty(name, spec, context) for name, spec in self.columns.items()
            }
        columns = self._read_for_collation(context)
        with context.timer("stack"):
            return {name: self._collate(name, columns[name], context) for name in self.columns}

    def batches(self, context: BatchContext, sizes: Sequence[int]) -> dict[str, list[Any]]:
        """Compute several batches of these sizes as one, and return each column's values for each of them."""
        refuse_dicts(self.columns)
        columns, cut = self._read_for_collation(context), {}
        spans = [*itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        with context.timer("stack"):
            for name in self.columns:
                if self._is_stacked(name):
                    whole = self._collate(name, columns[name], context)
                    cut[name] = (
                        [whole[slice(*span)] for span in spans]
                        if isinstance(whole, list)
                        else cut_aligned(whole, sizes)
                    )
                else:
                    cut[name] = [
                        self._collate(name, columns[name].take(np.arange(*span)), context.part(*span))
                        for span in spans
                    ]
        return cut

    @functools.cached_property
    def has_known_sizes(self) -> bool:
        """Whether specs foretell the memory of a row. Objects take little, unless they have masks."""
        return all(
            "masks" not in spec.fields if isinstance(spec, ObjectsSpec) else self._is_stacked(name)
            for name, spec in self.columns.items()
        )

    def _is_stacked(self, name: str) -> bool:
        spec, collation = self.columns[name], self._collation
        return (
            (is_fixed(spec) or is_text(spec))
            and name not in collation.listed
            and name not in collation.padded
        )

    def _read_for_collation(self, context: BatchContext) -> dict[str, Column]:
        columns = self._reader(context)
        if self._collation.valid_pixels_source:
            columns[VALID_PIXELS] = self._collation.find_valid_pixels(columns)
        return columns

    def _collate(self, name: str, column: Column, context: BatchContext) -> Any:
        return self._collation.collate(
            name, column, self._source.columns.get(name, self.columns[name]), context
        )

    def explain(self) -> list[str]:
        listed = [f"as a list: {name}" for name in self._collation.listed]
        padded = [f"padded: {name} ({self.columns[name]})" for name in self._collation.padded]
        return self._reader.explain() + listed + padded
