"""One pass over every row of a source, on all CPUs and in bounded memory."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from feedline.batch.column import Column
from feedline.batch.samples import Samples
from feedline.core.errors import DataError, SampleError
from feedline.core.machine import share_of_cpus
from feedline.core.spec import is_fixed
from feedline.dataset.find_columns import Label, class_name, label_of, loaded, values_of
from feedline.plan.program import Program
from feedline.plan.source import Options, Source

Result = TypeVar("Result")
Advance: TypeAlias = Callable[[int], Any]
Progress: TypeAlias = Callable[[str, int], AbstractContextManager[Advance]]
"""Given a title and a number of rows, gives the function to call as rows are done."""

_PIECE_BYTES, _MOST_GROWTH = 4 * 2**20, 32
_ROWS_A_JOB, _UNSIZED_ROWS_A_JOB = 1024, 32


def silently(title: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda count: None)


class Piece(NamedTuple):
    """Consecutive rows, loaded."""

    samples: Samples
    columns: dict[str, Column]
    flaws: dict[int, str]
    """What is doubtful about some rows. It is given with `on_fault`, and is otherwise warned of."""


class Fault(NamedTuple):
    """A row that cannot be read."""

    row: int
    problem: str


def sweep(
    source: Source,
    names: Sequence[str],
    summary: Callable[[Piece], Result],
    advance: Advance,
    on_fault: Callable[[Fault], Result] | None = None,
) -> Iterator[Result]:
    """The summary of each piece, in order. Without `on_fault`, a bad row raises. Random steps get seed 0."""
    program = Program(source, names, Options())
    # A photo's size is not known until it is read, so few are risked at once.
    unsized = any(spec.shape and not is_fixed(spec) for spec in program.columns.values())
    rows_a_job = _UNSIZED_ROWS_A_JOB if unsized else _ROWS_A_JOB

    def summarised(rows: range) -> tuple[list[Result], int]:
        """Also says how many such rows make a piece."""
        try:
            piece = _read(program, rows, quietly=on_fault is not None)
        except DataError as error:
            if on_fault is None:
                raise
            if len(rows) == 1:
                return [
                    on_fault(Fault(rows[0], error.problem if isinstance(error, SampleError) else str(error)))
                ], 1
            return [result for row in rows for result in summarised(range(row, row + 1))[0]], 1
        return [summary(piece)], max(_PIECE_BYTES // _row_bytes(piece), 1)

    def job(rows: range) -> list[Result]:
        results, count = [], 1
        while rows:
            (found, fitting), rows = summarised(rows[:count]), rows[count:]
            results += found
            count = min(fitting, _MOST_GROWTH * count)
        return results

    workers = 1 if source.runs_python else share_of_cpus()
    pending: deque[tuple[int, Future[list[Result]]]] = deque()
    with ThreadPoolExecutor(workers, "feedline") as pool:
        try:
            for start in range(0, len(source), rows_a_job):
                rows = range(start, min(start + rows_a_job, len(source)))
                pending.append((len(rows), pool.submit(job, rows)))
                while len(pending) > (2 * workers if rows.stop < len(source) else 0):
                    count, future = pending.popleft()
                    yield from future.result()
                    advance(count)
        finally:
            pool.shutdown(cancel_futures=True)


def _read(program: Program, rows: Sequence[int], quietly: bool) -> Piece:
    numbers = np.array(rows, np.int64)
    flaws: dict[int, str] = {}
    samples = program.samples(numbers, numbers, seed=0, on_flaw=flaws.__setitem__ if quietly else None)
    return Piece(samples, loaded(program, samples), flaws)


def _row_bytes(piece: Piece) -> int:
    total = 0
    for column in piece.columns.values():
        values: Any = column.values
        parts = values if isinstance(values, list) else [values]
        total += sum(part.nbytes if isinstance(part, np.ndarray) else len(part) for part in parts)
    return total // len(piece.samples) + 1


def labels_in(name: str, piece: Piece) -> list[Label]:
    return [*map(label_of, values_of(piece.columns[name]))]


def class_counts(labels: Counter[Label], classes: Sequence[str] | None) -> dict[str, int]:
    """By name, in the order of the labels, with the classes that have no rows."""
    counts: Counter[str] = Counter()
    for label in sorted(
        {*labels, *range(len(classes or ()))}, key=lambda each: (isinstance(each, str), each)
    ):
        counts[class_name(label, classes)] += labels[label]
    return dict(counts)
