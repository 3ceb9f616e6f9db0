"""One pass over every row of a source, on all CPUs and in bounded memory."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from feedline.batch.column import Column
from feedline.batch.samples import Samples
from feedline.core.errors import DataError, FileChanged, SampleError
from feedline.core.machine import share_of_cpus
from feedline.core.parallel import chunks, ordered_map
from feedline.core.spec import ObjectsSpec, is_fixed
from feedline.dataset.find_columns import Label, class_name, label_of, values_of
from feedline.plan.program import Program
from feedline.plan.source import Options, Source, loaded

Summary = TypeVar("Summary")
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
    summary: Callable[[Piece], Summary],
    advance: Advance,
    on_fault: Callable[[Fault], Summary] | None = None,
) -> Iterator[Summary]:
    """The summary of each piece, in order. Without `on_fault`, a bad row raises. Random steps get seed 0."""
    program = Program(source, names, Options())
    # A photo's size is not known until it is read, so few are risked at once.
    unsized = any(
        spec.shape and not (is_fixed(spec) or isinstance(spec, ObjectsSpec))
        for spec in program.columns.values()
    )

    def summarised(rows: range) -> tuple[list[Summary], int]:
        """Also says how many such rows make a piece."""
        numbers, flaws = np.arange(rows.start, rows.stop), dict[int, str]()
        samples = program.samples(numbers, numbers, seed=0, on_flaw=on_fault and flaws.__setitem__)
        try:
            piece = Piece(samples, loaded(program.read, samples), flaws)
        except DataError as error:
            if on_fault is None or isinstance(error, FileChanged):
                raise
            if len(rows) == 1:
                problem = error.problem if isinstance(error, SampleError) else str(error)
                return [on_fault(Fault(rows[0], problem))], 1
            return [result for row in rows for result in summarised(range(row, row + 1))[0]], 1
        return [summary(piece)], max(_PIECE_BYTES // _row_bytes(piece), 1)

    def job(rows: range) -> list[Summary]:
        results, count = [], 1
        while rows:
            (found, fitting), rows = summarised(rows[:count]), rows[count:]
            results += found
            count = min(fitting, _MOST_GROWTH * count)
        return results

    jobs = chunks(range(len(source)), _UNSIZED_ROWS_A_JOB if unsized else _ROWS_A_JOB)
    with ordered_map(job, jobs, 1 if source.runs_python else share_of_cpus()) as done:
        for rows, results in zip(jobs, done, strict=True):
            yield from results
            advance(len(rows))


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
