"""Running jobs ahead of the consumer, and giving their results in order."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import NamedTuple, TypeAlias

import numpy as np

from feedline.loader.schedule import Schedule
from feedline.loader.threads import Threads, between_forks
from feedline.loader.work import Job, Result, Work

Epochs: TypeAlias = Iterable[tuple[int, Schedule]]
"""Each one's number, and the steps to take in it."""

_JOB, _BETWEEN_INTERRUPTIONS = 0.04, 0.125  # seconds
_JOBS_REMEMBERED = 9  # a median over them ignores hiccups, since each change of pace costs fresh memory
_MOST_BYTES_A_JOB, _MOST_BYTES_AHEAD = 80 << 20, 512 << 20
_MOST_ROWS_LOOKED_AT = 1 << 16


def jobs_ahead(workers: int) -> int:
    return workers + 2


class _Timing(NamedTuple):
    """Seconds, for one job."""

    making: float
    using: float
    """Both for each batch: by a worker, and by the consumer."""
    waited: float
    """By the consumer, for the whole job."""


class Pace:
    """How many batches to make in one job.

    A job is long enough to dwarf its Python, which takes a millisecond or two, and its few waits for the GIL,
    which take 5 ms each beside a pure-Python thread. Every job also interrupts a training loop, so jobs grow
    further, at a cost in memory, while the workers are ahead of the consumer.
    """

    def __init__(self, work: Work, batch_size: int, workers: int) -> None:
        specs = work.program.columns.values()
        row_bytes = sum(
            math.prod(length or 1 for length in spec.shape) * spec.dtype.itemsize for spec in specs
        )
        budget = min(_MOST_BYTES_A_JOB, _MOST_BYTES_AHEAD // jobs_ahead(workers))
        self._most = max(budget // max(row_bytes * batch_size, 1), 1) if work.can_join_batches else 1
        if work.source.is_remote:  # jobs that span many shards would evict each other's from the cache
            rows = np.arange(min(len(work.source), self._most * batch_size, _MOST_ROWS_LOOKED_AT))
            if shards := len({*work.source.remote_files(work.names, rows)}):
                self._most = max(len(rows) // shards // batch_size, 1)
        self._timings: deque[_Timing] = deque(maxlen=_JOBS_REMEMBERED)
        self.batches = 1

    def learn(self, timing: _Timing) -> None:
        self._timings.append(timing)
        if len(self._timings) < _JOBS_REMEMBERED:
            return
        making, using, waited = map(statistics.median, zip(*self._timings, strict=True))
        wanted = _JOB / max(making, 1e-6)
        if waited < using / 20:
            wanted = max(wanted, _BETWEEN_INTERRUPTIONS / using)
        # Few sizes, changed reluctantly, let buffers be reused.
        if wanted >= 2 * self.batches:
            self.batches = min(2 * self.batches, self._most)
        elif wanted < self.batches / 2:
            self.batches = max(self.batches // 2, 1)


def results(
    run: Callable[[Job], Result], epochs: Epochs, seed: int, workers: int, pace: Pace
) -> Generator[Result, None, None]:
    """Closing the generator, or dropping it, stops the work."""

    def jobs(epoch: int, schedule: Schedule) -> Generator[Job, None, None]:
        step, steps = 0, len(schedule)
        while step < steps:
            count = min(pace.batches, math.ceil((steps - step) / max(workers, 1)))
            positions, _, numbers = zip(*(schedule[each] for each in range(step, step + count)), strict=True)
            yield Job(seed, epoch, positions, numbers)
            step += count

    return run_ahead(run, (job for each in epochs for job in jobs(*each)), workers, pace)


def run_ahead(
    run: Callable[[Job], Result], jobs: Iterable[Job], workers: int, pace: Pace
) -> Generator[Result, None, None]:
    if not workers:
        yield from (between_forks(run, job) for job in jobs)
        return
    threads = Threads(run, workers)
    ring: deque[tuple[Job, Future[Result]]] = deque()

    def oldest() -> Generator[Result, None, None]:
        nonlocal threads, ring
        asked = time.perf_counter()
        result = ring.popleft()[1].result()
        given, count = time.perf_counter(), max(len(result.batches), 1)
        yield result
        if threads.are_gone:  # the consumer has forked, and this is the child
            threads = Threads(run, workers)
            ring = deque((job, threads.submit(job)) for job, _ in ring)
        pace.learn(_Timing(result.busy / count, (time.perf_counter() - given) / count, given - asked))

    try:
        for job in jobs:
            ring.append((job, threads.submit(job)))
            if len(ring) == jobs_ahead(workers):
                yield from oldest()
        while ring:
            yield from oldest()
    finally:
        threads.close()
