"""Reading rows outside any Loader, to learn something about a dataset while it is being built."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.core.errors import DataError, SampleError
from feedline.core.spec import Array
from feedline.engine.source import Options, Source

Result = TypeVar("Result")
Inspect: TypeAlias = Callable[[list[Column], BatchContext], Result]
"""Takes what `Probe.read` returns. It may refuse a row with a `RowError`."""


class Probe:
    """Reads some columns of a source with seed 0, and unfused, so that no kernel is compiled for a few rows.

    It never warns. Whatever is wrong with a row is reported when the user asks for that row.
    """

    def __init__(self, source: Source, names: Sequence[str]) -> None:
        self._source, self._names = source, names
        self._reader = source.reader([*dict.fromkeys(names)], Options(fuse=False))
        self.errors: list[DataError] = []
        """One for each row that the latest `scan` has skipped so far."""

    def read(self, rows: Sequence[int] | Array) -> tuple[list[Column], BatchContext]:
        """Return a column for each name, possibly still lazy, and the context of these rows."""
        rows = np.asarray(rows, np.int64)
        context = BatchContext(
            rows, rows, rows, seed=0, label=self._source.name_sample, on_warning=lambda row, problem: None
        )
        columns = self._reader(context)
        return [columns[name] for name in self._names], context

    def load(self, rows: Sequence[int] | Array) -> list[Any]:
        """Return each column's values, as an array, a list or `Annotations`."""
        columns, context = self.read(rows)
        with context.error_context():
            return [column.load(context.buffers).values for column in columns]

    def scan(
        self,
        rows: Sequence[int] | Array,
        inspect: Inspect[Result],
        *,
        batch_size: int = 1,
        skips: type[DataError] = SampleError,
    ) -> Iterator[Result]:
        """Lazily yield what `inspect` returns for each batch of rows, leaving out the rows that raise `skips`."""

        def scan_batch(batch: Sequence[int] | Array) -> Iterator[Result]:
            try:
                columns, context = self.read(batch)
                with context.error_context():
                    yield inspect(columns, context)
            except skips as error:
                if len(batch) == 1:
                    self.errors.append(error)
                else:
                    yield from scan_batch(batch[: len(batch) // 2])
                    yield from scan_batch(batch[len(batch) // 2 :])

        self.errors = []
        for start in range(0, len(rows), batch_size):
            yield from scan_batch(rows[start : start + batch_size])

    def sample(self, count: int, inspect: Inspect[Result]) -> Iterator[Result]:
        """Scan up to `count` evenly spaced rows, one at a time. If all are bad, raise the first one's error."""
        rows = spread_rows(len(self._source), count)
        yield from self.scan(rows, inspect)
        if self.errors and len(self.errors) == len(rows):
            raise self.errors[0]


def spread_rows(length: int, count: int) -> Array:
    """Return up to `count` distinct row numbers, evenly spaced from the first row to the last."""
    return np.unique(np.linspace(0, length - 1, min(length, count), dtype=np.int64))
