"""Fetching remote files before a job needs them. The order is a pure function, so the need is known."""

import atexit
import contextlib
import functools
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from feedline.core.machine import count_local_ranks
from feedline.core.threads import Lock, drain, pause
from feedline.engine.plan import Batch
from feedline.engine.source import Fetch, RemoteFile, counting_fetches
from feedline.loader.prefetch import join_threads
from feedline.loader.runner import BatchRunner, Epochs
from feedline.loader.work import BatchWorker, Job, Result

_MAX_THREADS, _MIN_FILES_AHEAD = 8, 8
_MAX_ROWS_AHEAD, _MAX_STEPS_AHEAD, _MAX_STEPS_PER_SPAN = 1 << 20, 4096, 64
_AGE_FACTOR = (
    0.999  # so finished files are evicted before any in use, after those of earlier runs, and in order
)

_Step: TypeAlias = tuple[int, range]
"""An epoch, and this rank's positions in one step of it."""
_Point: TypeAlias = tuple[int, int]
"""An epoch and a position."""


class Lookahead:
    """Runs one iterator's jobs, while threads of its own fetch the remote files that later jobs will read.

    Until the consumer asks for a second batch, it fetches only for the first step. A fetch that fails is left for
    the job that needs the file to try again, and to report.
    """

    def __init__(self, runner: BatchRunner, epochs: Callable[[], Epochs], seed: int) -> None:
        self._runner = runner
        _, self._schedule = next(iter(epochs()))
        self._windows = [
            _PrefetchWindow(runner.worker, _list_steps(runner, epochs(), machine), seed)
            for machine in range(runner.executor.machines[-1] + 1)
        ]
        self._lock, self._stop = Lock(), threading.Event()
        self._pid, self._began = os.getpid(), time.monotonic()
        self._running: list[_Point] = []
        """Where each running job starts."""
        self._started_to: _Point = (-1, 0)
        """Where the furthest job that has begun ends."""
        self._is_iterating = False
        self._queue: deque[tuple[int, _Point, RemoteFile]] = deque()
        """Each file to fetch, after its machine and the end of its use."""
        self._fetches: deque[Fetch] = deque()
        self._threads: set[threading.Thread] = set()
        self._in_flight: dict[threading.Event, tuple[int, RemoteFile]] = {}
        """The machines and files being fetched, by the event that cancels each."""

    def run(self, jobs: Iterable[Job]) -> Generator[Batch, None, None]:
        """Yield what `BatchRunner.run` does. Closing the generator also cancels the fetches."""
        batches = self._runner.run(jobs, self._run_job)
        atexit.register(self._close)  # now, so that it runs before Ray's own
        try:
            for batch in batches:
                for fetch in drain(self._fetches):
                    self._runner.stats.record_fetch(fetch)
                yield batch
                if not self._is_iterating and self._is_active:
                    with self._lock:
                        self._is_iterating = True
                        self._advance()
        finally:
            self._close()
            batches.close()

    @property
    def _is_active(self) -> bool:
        # A fork has none of the threads, and may find the lock taken.
        return not self._stop.is_set() and os.getpid() == self._pid

    def _run_job(self, job: Job) -> Result:
        if not self._is_active:
            return self._runner.run_job(job)
        start, machine = (
            (job.epoch, job.batches[0].start),
            self._runner.choose_machine(self._schedule, job.batches[0].start),
        )
        with self._lock:
            if self._started_to[0] < 0:
                self._enqueue(machine, self._windows[machine].extend() or [])
            self._running.append(start)
            self._started_to = max(self._started_to, (job.epoch, job.batches[-1].stop))
        result = self._runner.run_job(job, machine)
        with self._lock:
            self._running.remove(start)
            self._advance()
        return result

    def _advance(self) -> None:
        """Slide the window past the jobs that are done, and queue the files that come into it."""
        for machine, window in enumerate(self._windows):
            window.advance_to(min(self._running, default=self._started_to))
            while self._is_iterating and (new := window.extend()) is not None:
                # Jobs that have begun fetch for themselves, and may already be done with the file.
                self._enqueue(machine, [(end, file) for end, file in new if end > self._started_to])
        for cancel, (machine, file) in self._in_flight.copy().items():
            # A job was quicker; a late fetch would evict what is needed.
            if file not in self._windows[machine].files:
                cancel.set()

    def _enqueue(self, machine: int, files: Sequence[tuple[_Point, RemoteFile]]) -> None:
        self._queue += [(machine, *entry) for entry in files]
        for _ in range(min(len(files), _MAX_THREADS * len(self._windows) - len(self._threads))):
            thread = threading.Thread(target=self._serve, name="feedline-fetch", daemon=True)
            self._threads.add(thread)
            thread.start()

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not (self._queue and self._is_active):
                    self._threads.discard(threading.current_thread())
                    return
                machine, (epoch, _), file = self._queue.popleft()
                if file not in (wanted := (window := self._windows[machine]).files):
                    continue
                finished, window.finished = [old for old in window.finished if old not in wanted], []
                age = (time.monotonic() - self._began) * _AGE_FACTOR
                task = functools.partial(_fetch, file, [*wanted], finished, age, epoch)
                cancel = threading.Event()
                self._in_flight[cancel] = machine, file
            with contextlib.suppress(Exception):
                pause(0, self._stop)  # `_close` may have missed this fetch
                file.look_up()
                self._fetches.extend(self._runner.executor.run_beside_workers(machine, task, cancel) or [])
            del self._in_flight[cancel]

    def _close(self) -> None:
        """Cancel the fetches. It takes no lock of ours, since the garbage collector may call it."""
        if self._is_active:
            self._stop.set()
            for cancel in self._in_flight.copy():
                cancel.set()
            atexit.unregister(self._close)
            join_threads(self._threads.copy())


class _Span(NamedTuple):
    """Some consecutive steps, and the files that they read."""

    end: _Point
    length: float
    """As a fraction of the longest window."""
    files: list[RemoteFile]


class _PrefetchWindow:
    """The files that one machine's coming steps read, for as many steps as its cache can hold."""

    def __init__(self, worker: BatchWorker, steps: Iterator[_Step], seed: int) -> None:
        self._worker, self._steps, self._seed = worker, steps, seed
        self._peeked: deque[_Step] = deque()
        self._spans: deque[_Span] = deque()
        self._next_span: _Span | None = None
        self._length = 0.0
        self._steps_per_span = 1
        self._local_ranks = count_local_ranks()
        self.files: dict[RemoteFile, _Point] = {}
        """The files in the window, each with the end of its last use."""
        self.finished: list[RemoteFile] = []
        """The files that have left it since the latest fetch."""

    def advance_to(self, point: _Point) -> None:
        """Forget the steps before a point, and the files that only those needed."""
        finished = []
        while self._spans and self._spans[0].end <= point:
            end, length, files = self._spans.popleft()
            self._length -= length
            finished += [file for file in files if self.files[file] == end]
        for file in finished:
            del self.files[file]
        if self._next_span and self._next_span.end <= point:
            self._next_span = None
        while not self._spans and self._peek(1) and _end_of(self._peeked[0]) <= point:
            self._peeked.popleft()
        self.finished += finished

    def extend(self) -> list[tuple[_Point, RemoteFile]] | None:
        """Add a span, and return its new files, each with the span's end. Return None if it does not fit."""
        if self._length >= 1 or not (span := self._next_span or self._read_span()):
            return None
        self._next_span = span
        files = self.files | dict.fromkeys(span.files, span.end)
        new = [file for file in span.files if file not in self.files]
        in_use = len((self._spans[0] if self._spans else span).files)
        max_files = in_use + max(in_use, _MIN_FILES_AHEAD)
        if new and (
            len(files) > max_files or _estimate_bytes(files) > new[0].cache_bytes // self._local_ranks
        ):
            return None
        self._spans.append(span)
        self._next_span = None
        self._length += span.length
        self.files = files
        return [(span.end, file) for file in new]

    def _read_span(self) -> _Span | None:
        """Take the next step if it needs a new file, or else a growing number of steps that need none."""
        worker = self._worker
        while steps := self._peek(self._steps_per_span):
            epoch = steps[0][0]
            if self._spans and epoch > self._spans[0].end[0] + 1:  # an `EpochCache` holds only two epochs
                break
            steps = [step for step in steps if step[0] == epoch]
            positions = np.concatenate([np.arange(batch.start, batch.stop) for _, batch in steps])
            rows = worker.order.rows_at(positions % worker.order.length, self._seed, epoch)
            files = [*dict.fromkeys(worker.source.remote_files(worker.names, rows))]
            are_known = all(file in self.files for file in files)
            self._steps_per_span = min(2 * self._steps_per_span, _MAX_STEPS_PER_SPAN) if are_known else 1
            if are_known or len(steps) == 1:
                for _ in steps:
                    self._peeked.popleft()
                length = max(len(rows) / _MAX_ROWS_AHEAD, len(steps) / _MAX_STEPS_AHEAD)
                return _Span(_end_of(steps[-1]), length, files)
        return None

    def _peek(self, count: int) -> list[_Step]:
        self._peeked += itertools.islice(self._steps, max(count - len(self._peeked), 0))
        return [*itertools.islice(self._peeked, count)]


def _list_steps(runner: BatchRunner, epochs: Epochs, machine: int) -> Iterator[_Step]:
    for epoch, schedule in epochs:
        has_steps = False
        for positions, _, _ in schedule:
            if runner.choose_machine(schedule, positions.start) == machine:
                has_steps = True
                yield epoch, positions
        if not (has_steps or schedule.start):  # nor will any later epoch
            return


def _end_of(step: _Step) -> _Point:
    epoch, positions = step
    return epoch, positions.stop


def _estimate_bytes(files: Iterable[RemoteFile]) -> int:
    """Add up the files' sizes. An unknown one counts as the largest known, as asking would hold up the workers."""
    sizes = [file.known_size for file in files]
    largest = max(filter(None, sizes), default=0)
    return sum(largest if size is None else size for size in sizes)


def _fetch(
    file: RemoteFile,
    wanted: Sequence[RemoteFile],
    finished: Sequence[RemoteFile],
    age: float,
    epoch: int,
    cancel: threading.Event,
) -> list[Fetch]:
    """Fetch a file into this machine's cache, unless that is smaller than the one the window was planned for."""
    for old in finished:
        old.finish(age)
    for needed in wanted:
        needed.keep()
    fetches: list[Fetch] = []
    if _estimate_bytes(wanted) <= file.cache_bytes:
        with counting_fetches(fetches, epoch):
            file.fetch(cancel)
    return fetches
