"""Running an epoch's jobs ahead of the consumer, and giving their results in order."""

import math
import statistics
import sys
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future

from feedline.loader.schedule import Schedule
from feedline.loader.threads import Threads
from feedline.loader.work import Job, Result, Work

_SHORT_JOB, _LONG_JOB = 0.002, 0.025
_JOBS_REMEMBERED = 9  # a median over them ignores hiccups, since each change of pace costs fresh memory
_MOST_BYTES_A_JOB, _MOST_BYTES_AHEAD = 80 << 20, 512 << 20


def jobs_ahead(workers: int) -> int:
    return workers + 2


class Pace:
    """How many batches to make in one job.

    A CIFAR batch takes about a millisecond, and beside a busy Python thread each job waits five more for the
    GIL. Jobs then grow, so that waiting is a small part of them. They are otherwise kept short, which keeps
    their output in the processor's cache.
    """

    def __init__(self, work: Work, batch_size: int, workers: int) -> None:
        specs = work.program.columns.values()
        row_bytes = sum(
            math.prod(length or 1 for length in spec.shape) * spec.dtype.itemsize for spec in specs
        )
        budget = min(_MOST_BYTES_A_JOB, _MOST_BYTES_AHEAD // jobs_ahead(workers))
        self._most = max(budget // max(row_bytes * batch_size, 1), 1) if work.can_join_batches else 1
        self._stalls: deque[float] = deque(maxlen=_JOBS_REMEMBERED)
        self._costs: deque[float] = deque(maxlen=_JOBS_REMEMBERED)
        self.batches = 1

    def learn(self, result: Result) -> None:
        self._stalls.append(result.stalled)
        self._costs.append(result.busy / max(len(result.batches), 1))
        if len(self._costs) < _JOBS_REMEMBERED:
            return
        contended = statistics.median(self._stalls) > sys.getswitchinterval() / 2
        wanted = (_LONG_JOB if contended else _SHORT_JOB) / max(statistics.median(self._costs), 1e-6)
        # Few sizes, changed reluctantly, let buffers be reused.
        if wanted >= 2 * self.batches:
            self.batches = min(2 * self.batches, self._most)
        elif wanted < self.batches / 2:
            self.batches = max(self.batches // 2, 1)


def results(
    run: Callable[[Job], Result], schedule: Schedule, seed: int, epoch: int, workers: int, pace: Pace
) -> Generator[Result, None, None]:
    """Closing the generator, or dropping it, stops the work."""

    def jobs() -> Generator[Job, None, None]:
        step, steps = 0, len(schedule)
        while step < steps:
            count = min(pace.batches, math.ceil((steps - step) / max(workers, 1)))
            yield Job(seed, epoch, tuple(schedule[each].positions for each in range(step, step + count)))
            step += count

    if not workers:
        yield from map(run, jobs())
        return
    threads = Threads(run, workers)
    ring: deque[Future[Result]] = deque()

    def oldest() -> Result:
        pace.learn(result := ring.popleft().result())
        return result

    try:
        for job in jobs():
            ring.append(threads.submit(job))
            if len(ring) == jobs_ahead(workers):
                yield oldest()
        while ring:
            yield oldest()
    finally:
        threads.close()
