"""Reading rows outside a Loader: a few at a time, or all in one pass on every CPU and in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.lazy import RaggedImages
from feedline.core.errors import DataError, FileChanged, SampleError
from feedline.core.machine import count_usable_cpus
from feedline.core.spec import ObjectsSpec, is_fixed
from feedline.core.threads import ordered_map, split_range
from feedline.engine.plan import Plan
from feedline.engine.source import Options, Source, load_columns

Summary = TypeVar("Summary")
ProgressBar: TypeAlias = AbstractContextManager[Callable[[int], Any]]
"""Entering it gives the function to call with each number of rows done."""
Progress: TypeAlias = Callable[[str, int], ProgressBar]
"""Makes a bar from a title and a total."""

_BLOCK_BYTES, _MAX_BLOCK_GROWTH = 4 * 2**20, 32
_ROWS_PER_JOB, _UNSIZED_ROWS_PER_JOB = 1024, 32


class RowBlock(NamedTuple):
    """Consecutive rows, loaded but not stacked."""

    context: BatchContext
    columns: dict[str, Column]
    warnings: dict[int, str]
    """By row, if they were collected rather than issued."""


class BadRow(NamedTuple):
    row: int
    problem: str


def scan(
    source: Source,
    names: Sequence[str],
    summarize: Callable[[RowBlock], Summary],
    bar: ProgressBar,
    on_error: Callable[[BadRow], None] | None = None,
    takes_views: bool = False,
) -> Iterator[Summary]:
    """Read these columns of every row, and yield what `summarize` makes of each block, in order.

    A row that cannot be read raises, unless there is an `on_error`. That is then called for it, in order and on
    the caller's thread, and warnings are collected in the blocks. Random steps get seed 0. If `summarize`
    `takes_views`, a block's images may be `RaggedImages`.
    """
    plan, buffers = Plan(source, names, Options(takes_views=takes_views)), Buffers(4 * count_usable_cpus())

    def read_block(rows: range) -> tuple[list[Summary | BadRow], int]:
        """Return the results for these rows, and how many such rows would fill a block."""
        try:
            block = read_rows(plan, rows, collect_warnings=on_error is not None, buffers=buffers)
        except DataError as error:
            if on_error is None or isinstance(error, FileChanged):
                raise
            if len(rows) == 1:
                return [BadRow(rows[0], error.problem if isinstance(error, SampleError) else str(error))], 1
            return [result for row in rows for result in read_block(range(row, row + 1))[0]], 1
        return [summarize(block)], max(_BLOCK_BYTES // _measure_row_bytes(block), 1)

    def run_job(rows: range) -> list[Summary | BadRow]:
        results, count = [], 1
        while rows:
            block_results, capacity = read_block(rows[:count])
            results += block_results
            rows = rows[count:]
            count = min(capacity, _MAX_BLOCK_GROWTH * count)
        return results

    # A photo's size is not known until it is read, so few are risked at once.
    is_unsized = any(
        spec.shape and not (is_fixed(spec) or isinstance(spec, ObjectsSpec)) for spec in plan.columns.values()
    )
    jobs = split_range(range(len(source)), _UNSIZED_ROWS_PER_JOB if is_unsized else _ROWS_PER_JOB)
    with (
        bar as advance,
        ordered_map(run_job, jobs, 1 if source.runs_python else count_usable_cpus()) as finished,
    ):
        for rows, results in zip(jobs, finished, strict=True):
            for result in results:
                if not isinstance(result, BadRow):
                    yield result
                elif on_error:
                    on_error(result)
            advance(len(rows))


def read_rows(
    plan: Plan,
    rows: range,
    seed: int = 0,
    epoch: int = 0,
    collect_warnings: bool = False,
    buffers: Buffers | None = None,
) -> RowBlock:
    """Read consecutive rows, with the draws that an unshuffled Loader makes for this seed and epoch."""
    indices, warnings = np.arange(rows.start, rows.stop), dict[int, str]()
    on_warning = warnings.__setitem__ if collect_warnings else None
    context = plan.make_context(
        indices, indices, seed, epoch, on_warning=on_warning, buffers=buffers or Buffers()
    )
    return RowBlock(context, load_columns(plan.read, context, plan.options.takes_views), warnings)


def skip_row(bad_row: BadRow) -> None:
    """The `on_error` that leaves bad rows out."""


def hide_progress(title: str, total: int) -> ProgressBar:
    """The `Progress` that shows nothing."""
    return nullcontext(lambda count: None)


def _measure_row_bytes(block: RowBlock) -> int:
    total = 0
    for column in block.columns.values():
        values: Any = column.values
        if isinstance(values, RaggedImages):
            total += int(values.sizes.prod(axis=1).sum()) * values.views.channels
        else:
            parts = values if isinstance(values, list) else [values]
            total += sum(part.nbytes if isinstance(part, np.ndarray) else len(part) for part in parts)
    return total // len(block.context) + 1
