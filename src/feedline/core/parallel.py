"""A map over threads, for one pass over a dataset. A Loader's epochs have `loader/prefetch.py`."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Argument = TypeVar("Item")
Mapped = TypeVar("Mapped")


@contextlib.contextmanager
def ordered_map(
    function: Callable[[Argument], Mapped], items: Iterable[Argument], workers: int
) -> Iterator[Iterator[Mapped]]:
    """Results in order, with two items a worker in hand at most. With no workers, the caller's thread does it all."""

    def results() -> Iterator[Mapped]:
        futures = (pool.submit(function, item) for item in items)
        ahead = deque(itertools.islice(futures, 2 * workers))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(itertools.islice(futures, 1))

    pool = ThreadPoolExecutor(max(workers, 1), "feedline")
    try:
        yield results() if workers else map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


def chunks(rows: range, size: int) -> list[range]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def drain(queue: deque[Argument]) -> list[Argument]:
    """Take every item out of a queue that other threads may add to, or drain too."""
    items = []
    with contextlib.suppress(IndexError):
        while True:
            items.append(queue.popleft())
    return items
