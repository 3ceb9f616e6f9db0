"""Running jobs on threads ahead of the consumer, and giving their results in order."""

import atexit
import contextlib
import importlib
import math
import os
import queue
import statistics
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import NamedTuple, TypeAlias

import numpy as np

from feedline.core.errors import warn
from feedline.core.threads import Lock
from feedline.loader.order import Schedule
from feedline.loader.worker import BatchWorker, Job, Result

_LINGER = 1.0
_WAIT_AT_CLOSE, _WAIT_AT_EXIT, _WAIT_AT_FORK = 0.2, 5.0, 60.0

_pools: "weakref.WeakSet[Threads]" = weakref.WeakSet()
_working: set[int] = set()
"""The threads that are in a job."""
_no_fork_waits = Lock()

Epochs: TypeAlias = Iterable[tuple[int, Schedule]]
"""Each one's number, and the steps to take in it."""

_JOB, _BETWEEN_INTERRUPTIONS = 0.04, 0.125  # seconds
_JOBS_REMEMBERED = 9  # a median over them ignores hiccups, since each change of pace costs fresh memory
_MAX_BYTES_A_JOB, _MAX_BYTES_AHEAD = 80 << 20, 512 << 20
_MAX_ROWS_LOOKED_AT = 1 << 16


def between_forks(run: Callable[[Job], Result], job: Job) -> Result:
    """Run a job, which a fork waits for.

    A child has only the thread that forked. Whatever another held stays locked there: a module half imported,
    Numba's compiler, a file, or a lock of a user's step.
    """
    if (thread := threading.get_ident()) in _working:
        return run(job)
    try:
        with _no_fork_waits:
            _working.add(thread)
        return run(job)
    finally:
        _working.discard(thread)


class Threads:
    def __init__(self, run: Callable[[Job], Result], most: int) -> None:
        self._run, self._most = run, most
        self._jobs: queue.SimpleQueue[tuple[Job, Future[Result]] | None] = queue.SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._lock = Lock()
        self._closed, self._process = False, os.getpid()
        _pools.add(self)

    @property
    def are_gone(self) -> bool:
        """Whether this is a fork of the process that has them."""
        return os.getpid() != self._process

    def submit(self, job: Job) -> Future[Result]:
        future: Future[Result] = Future()
        self._jobs.put((job, future))
        with self._lock:
            if len(self._threads) < self._most:
                thread = threading.Thread(target=self._serve, name="feedline", daemon=True)
                self._threads.add(thread)
                thread.start()
        return future

    def close(self, patience: float = _WAIT_AT_CLOSE) -> None:
        """Drop the jobs that have not begun. It takes no lock, since the garbage collector may call it."""
        self._closed = True
        if not (threads := self._threads.copy()) or self.are_gone:
            return
        deadline = time.monotonic() + patience
        for _ in threads:
            self._jobs.put(None)
        for thread in threads - {threading.current_thread()}:
            if thread.is_alive():
                thread.join(max(deadline - time.monotonic(), 0))

    def _serve(self) -> None:
        while True:
            try:
                if (work := self._jobs.get(timeout=_LINGER)) is None:
                    return
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._threads.discard(threading.current_thread())
                        return
            else:
                self._do(*work)
                del work  # or this idle thread would keep the batch alive

    def _do(self, job: Job, future: Future[Result]) -> None:
        try:
            if self._closed:
                future.cancel()
            else:
                future.set_result(between_forks(self._run, job))
        except BaseException as error:
            future.set_exception(error)


def _before_fork() -> None:
    if threading.get_ident() in _working:  # steps that fork would wait for each other
        return
    _no_fork_waits.acquire()
    deadline = time.monotonic() + _WAIT_AT_FORK
    while _working and time.monotonic() < deadline:
        time.sleep(0.001)
    if _working:
        warn(
            f"The process forks while a Loader has been at one batch for {_WAIT_AT_FORK:.0f} s, so the child may "
            'hang. Fork before iterating, or start processes with "spawn"'
        )


def _after_fork() -> None:
    with contextlib.suppress(RuntimeError):  # it was not taken
        _no_fork_waits.release()


if hasattr(os, "register_at_fork"):
    # The last to register runs first, and these take locks before a fork that a job may need to finish.
    for _name in ("concurrent.futures.thread", "filelock", "logging"):
        importlib.import_module(_name)
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_working.clear)


@atexit.register
def _finish() -> None:
    """A kernel that is still running must not have its memory freed under it."""
    for pool in list(_pools):
        pool.close(_WAIT_AT_EXIT)
        pool._threads.clear()  # an iterator may yet be closed when this module's globals are gone


def jobs_ahead(workers: int) -> int:
    return workers + 2


class _Timing(NamedTuple):
    """Seconds, for one job."""

    making: float
    using: float
    """Both for each batch: by a worker, and by the consumer."""
    waited: float
    """By the consumer, for the whole job."""


class JobSizer:
    """How many batches to make in one job.

    A job is long enough to dwarf its Python, which takes a millisecond or two, and its few waits for the GIL,
    which take 5 ms each beside a pure-Python thread. Every job also interrupts a training loop, so jobs grow
    further, at a cost in memory, while the workers are ahead of the consumer.
    """

    def __init__(self, work: BatchWorker, batch_size: int, workers: int) -> None:
        specs = work.program.columns.values()
        row_bytes = sum(
            math.prod(length or 1 for length in spec.shape) * spec.dtype.itemsize for spec in specs
        )
        budget = min(_MAX_BYTES_A_JOB, _MAX_BYTES_AHEAD // jobs_ahead(workers))
        self._most = max(budget // max(row_bytes * batch_size, 1), 1) if work.can_join_batches else 1
        if work.source.is_remote:  # jobs that span many shards would evict each other's from the cache
            rows = np.arange(min(len(work.source), self._most * batch_size, _MAX_ROWS_LOOKED_AT))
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
    run: Callable[[Job], Result], epochs: Epochs, seed: int, workers: int, pace: JobSizer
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
    run: Callable[[Job], Result], jobs: Iterable[Job], workers: int, pace: JobSizer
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
