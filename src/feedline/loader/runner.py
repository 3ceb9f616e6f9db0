"""`BatchRunner`: running a worker's jobs ahead of the consumer, for both `Loader` and torch's `DataLoader`."""

import contextlib
import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline.batch.lazy import GROUP_BYTES
from feedline.core.machine import count_local_ranks, total_memory
from feedline.core.spec import ObjectsSpec
from feedline.engine.plan import Batch
from feedline.io.disk_cache import read_size_setting
from feedline.loader.executors import Executor, make_executor
from feedline.loader.order import RankStep, Schedule
from feedline.loader.prefetch import count_jobs_ahead, prefetch
from feedline.loader.stats import LoaderStats
from feedline.loader.work import BatchWorker, Job, Result

Epochs: TypeAlias = Iterable[tuple[int, Schedule]]
"""Each epoch's number, and the steps to take in it."""

_JOB_SECONDS, _SECONDS_BETWEEN_JOBS = 0.1, 0.125
_TIMED_JOBS = 9  # a median over them ignores hiccups, since each change of size costs fresh memory
_MAX_JOB_BYTES, _EARNED_BYTES_PER_SECOND = 160 << 20, 24 << 20
_MEMORY_SHARE, _MIN_JOBS_AHEAD = 1 / 32, 4
_MAX_OUTPUT_SHARE = 2 / 3  # of the memory of a job
_ARRAYS_PER_BATCH = 4  # that the first job holds at once, at a guess
_MAX_PROBED_ROWS = 1 << 16
_MAX_ROWS_OF_ANY_SIZE = 4  # in a job of several batches, since the next rows may be far larger than the last


class BatchRunner:
    """Runs jobs on `workers` threads, which hand them to the executor, and yields their batches in order.

    `stage`, if given, is applied to each batch on the thread that ran its job.
    """

    def __init__(
        self,
        worker: BatchWorker,
        batch_size: int,
        workers: int,
        executor: Executor = "threads",
        stage: Callable[[Batch], Batch] | None = None,
    ) -> None:
        self.worker, self.workers = worker, workers
        self._executor_name, self._stage = executor, stage
        self.executor = make_executor(executor, worker, workers)
        self.sizer = JobSizer(worker, batch_size, workers)
        self.stats = LoaderStats()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"executor": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy, as in a spawned rank, gets workers of its own.
        vars(self).update(state)
        self.executor = make_executor(self._executor_name, self.worker, self.workers)

    def run(
        self, jobs: Iterable[Job | None], run_job: Callable[[Job], Result] | None = None
    ) -> Generator[Batch, None, None]:
        """Yield the jobs' batches. Closing the generator stops the work. `run_job` replaces the method of that name."""
        self.stats.start_iterator()
        self.worker.buffers.resume()
        asked = time.perf_counter()
        results = prefetch(run_job or self.run_job, jobs, self.workers, self.sizer.count_affordable_jobs)
        with contextlib.closing(results):
            for result, blocked in results:
                self.worker.buffers.resume()
                self.sizer.record_memory(result.peak_bytes, result.batch_bytes)
                received, count = time.perf_counter(), max(len(result.batches), 1)
                self.stats.record_job(result, waited=received - asked)
                yield from self.stats.unpack(result)
                asked = time.perf_counter()
                if self.workers:
                    making, stalled = result.cpu_seconds / count, result.stalled_seconds / count
                    self.sizer.record(Timing(making, stalled, (asked - received) / count, blocked))

    def run_job(self, job: Job, machine: int | None = None) -> Result:
        return self._stage_batches(
            self.executor(job) if machine is None else self.executor.call_on(machine, job)
        )

    def choose_machine(self, schedule: Schedule, position: int) -> int:
        """Return the machine that makes the batch at a position, if its files are remote.

        The cluster's CPUs take turns of one longest job. That is known ahead, so only that machine fetches ahead.
        """
        machines, turn = self.executor.machines, position // schedule.global_batch // self.sizer.max_batches
        return machines[(turn * schedule.world_size + schedule.rank) % len(machines)]

    def run_inline(self, job: Job) -> Batch:
        """Make a job's one batch on this thread, whatever the executor, and leave it out of the totals."""
        (batch,) = self.stats.unpack(self._stage_batches(self.worker(job)))
        return batch

    def split_into_jobs(self, epochs: Epochs, seed: int) -> Iterator[Job]:
        """Yield jobs for the epochs' steps. Each is sized only when it is asked for, by the latest timings."""
        is_remote = self.worker.source.is_remote
        for epoch, schedule in epochs:
            upcoming, remaining = iter(schedule), len(schedule)
            while steps := [*itertools.islice(upcoming, self.choose_job_size(remaining))]:
                remaining -= len(steps)
                for run in self._split_by_machine(schedule, steps) if is_remote else [steps]:
                    positions, _, step_ids = zip(*run, strict=True)
                    yield Job(seed, epoch, positions, step_ids)

    def choose_job_size(self, remaining: float) -> int:
        """Return how many batches the next job should have. Jobs shrink as an epoch ends, to keep all workers busy."""
        usual = self.sizer.batches_per_job
        return max(math.ceil(min(usual, remaining / max(self.workers, 1))), usual // 4, 1)

    def _split_by_machine(self, schedule: Schedule, steps: list[RankStep]) -> list[list[RankStep]]:
        runs = itertools.groupby(steps, lambda step: self.choose_machine(schedule, step[0].start))
        return [[*run] for _, run in runs]

    def _stage_batches(self, result: Result) -> Result:
        if self._stage:
            result.batches = [*map(self._stage, result.batches)]
        return result


class Timing(NamedTuple):
    """The costs of one job. All but `blocked` are for each of its batches, and times are in seconds."""

    making: float
    stalled: float
    """How long its worker waited, as for the GIL."""
    using: float
    """How long the consumer took."""
    blocked: float
    """How long the consumer waited for the job."""


class JobSizer:
    """Learns from timings how many batches to make in one job, and from their memory how many jobs to run at once.

    A job is long enough to dwarf its Python, which takes a millisecond or two. Every job also interrupts a training
    loop, so jobs grow further, at a cost in memory, while the workers are ahead of the consumer. Beside a pure-Python
    thread, each of a job's few waits for the GIL takes 5 ms. Only jobs that stall, as then, may pass half the limit.
    """

    def __init__(self, worker: BatchWorker, batch_size: int, workers: int) -> None:
        specs = worker.plan.columns.values()
        row_bytes = sum(
            math.prod(length or 1 for length in spec.shape) * spec.dtype.itemsize for spec in specs
        )
        self._batch_bytes = max(row_bytes * batch_size, 1)
        self._max_bytes = _choose_max_bytes()
        self._bytes_per_job = self._max_bytes * _MAX_OUTPUT_SHARE / count_jobs_ahead(workers)
        self.max_batches = _find_max_batches(worker, batch_size, _MAX_JOB_BYTES // self._batch_bytes)
        self._timings: deque[Timing] = deque(maxlen=_TIMED_JOBS)
        self.batches_per_job = 1
        self._earned_bytes = float(_EARNED_BYTES_PER_SECOND)
        """How large a job may become so far. A short run would spend more on fresh pages than larger jobs save."""
        self._peaks = deque([_ARRAYS_PER_BATCH * self._batch_bytes + GROUP_BYTES], maxlen=_TIMED_JOBS)
        """The memory that the latest jobs took, in bytes. The first is a guess."""

    def count_affordable_jobs(self) -> int:
        """Return how many jobs fit in the memory that a Loader may take."""
        return max(self._max_bytes // max(*self._peaks, 1), _MIN_JOBS_AHEAD)

    def record_memory(self, peak_bytes: int, batch_bytes: int) -> None:
        """Record what a job's `Result` says of its memory, and shrink jobs at once if batches have grown."""
        self._peaks.append(peak_bytes)
        if batch_bytes > self._batch_bytes:
            self._batch_bytes = batch_bytes
            self.batches_per_job = max(min(self.batches_per_job, _MAX_JOB_BYTES // batch_bytes), 1)

    def record(self, timing: Timing) -> None:
        self._timings.append(timing)
        self._earned_bytes += timing.making * self.batches_per_job * _EARNED_BYTES_PER_SECOND
        if len(self._timings) < _TIMED_JOBS:
            return
        usual = Timing(*map(statistics.median, zip(*self._timings, strict=True)))
        wanted, max_bytes = (
            _JOB_SECONDS / max(usual.making, 1e-6),
            min(_MAX_JOB_BYTES / 2, self._earned_bytes),
        )
        if usual.blocked < usual.using / 20:
            wanted = max(wanted, _SECONDS_BETWEEN_JOBS / usual.using)
        if usual.stalled > usual.making / 8:
            wanted, max_bytes = 2 * wanted, _MAX_JOB_BYTES
        # Few sizes, changed reluctantly, let buffers be reused.
        size, fitting = self.batches_per_job, int(min(max_bytes, self._bytes_per_job) // self._batch_bytes)
        if wanted >= 2 * size and (fitting >= 2 * size or max_bytes >= _MAX_JOB_BYTES / 2):
            self.batches_per_job = max(min(2 * size, fitting, self.max_batches), size)
        elif wanted < size / 2:
            self.batches_per_job = max(size // 2, 1)


def _find_max_batches(worker: BatchWorker, batch_size: int, fitting: int) -> int:
    """Return the most batches that a job may ever have, given how many fit in its memory."""
    if not worker.can_join_batches:
        return 1
    if not worker.plan.has_known_sizes:
        fitting = min(fitting, _MAX_ROWS_OF_ANY_SIZE // batch_size)
    if any(isinstance(spec, ObjectsSpec) for spec in worker.plan.columns.values()):
        fitting //= 4  # a mosaic's job also holds its files, tiles and canvases
    if worker.source.is_remote:  # jobs that span many shards would evict each other's from the cache
        rows = np.arange(min(len(worker.source), fitting * batch_size, _MAX_PROBED_ROWS))
        if shards := len({*worker.source.remote_files(worker.names, rows)}):
            fitting = len(rows) // shards // batch_size
    return max(fitting, 1)


def _choose_max_bytes() -> int:
    setting = read_size_setting("FEEDLINE_PREFETCH_BYTES")
    return int(total_memory() * _MEMORY_SHARE) // count_local_ranks() if setting is None else setting
