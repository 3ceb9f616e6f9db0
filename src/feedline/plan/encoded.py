"""A column of encoded images, taken in pieces small enough to hold in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column
from feedline.batch.deferred import Files, Spans
from feedline.core.errors import RowError

MOST_PIXELS_A_RUN = 12 * 2**20


def groups(column: Column, buffers: Buffers) -> Iterator[tuple[int, Spans]]:
    """The first row and the bytes of each piece."""
    if isinstance(column.values, Files):
        return column.values.groups(buffers)
    assert isinstance(column.values, Spans | list)
    return iter([(0, column.values if isinstance(column.values, Spans) else Spans.of(column.values))])


@contextmanager
def counting_from(first: int) -> Iterator[None]:
    """Renumber an error in a piece by the rows of the whole column."""
    try:
        yield
    except RowError as error:
        raise RowError(first + error.row, error.problem) from error.__cause__


def runs(pixel_counts: Sequence[int]) -> Iterator[slice]:
    """Rows that may be held at full size together."""
    start = total = 0
    for row, count in enumerate(pixel_counts):
        if total and total + count > MOST_PIXELS_A_RUN:
            yield slice(start, row)
            start, total = row, 0
        total += count
    yield slice(start, len(pixel_counts))
