"""Fetching remote files before a job needs them. The order is a pure function, so the need is known."""

import atexit
import contextlib
import functools
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from feedline.core.machine import local_ranks
from feedline.core.threads import Lock, pause
from feedline.engine.source import Fetch, RemoteFile, counting_fetches
from feedline.loader.executors.base import BaseExecutor
from feedline.loader.worker import BatchWorker, Job, Result

_AT_ONCE, _MIN_FILES_AHEAD = 4, 8
_MAX_ROWS_AHEAD, _MAX_STEPS_AHEAD, _MAX_STEPS_A_LOOK = 1 << 20, 4096, 64
_WAIT_AT_CLOSE = 0.2
_AGEING = 0.999  # so finished files go before any in use, but after those of earlier runs, and in order

Step = tuple[int, range]
"""An epoch, and this rank's positions in one step of it."""
Moment = tuple[int, int]
"""An epoch and a position."""


class _Stretch(NamedTuple):
    """Some steps in a row."""

    end: Moment
    length: float
    """As a share of the furthest that we look."""
    files: list[RemoteFile]


class Horizon:
    """The files that the coming steps need, for as many steps as the cache has room."""

    def __init__(self, work: BatchWorker, seed: int, steps: Iterable[Step]) -> None:
        self._work, self._seed = work, seed
        self._steps, self._unseen = iter(steps), deque[Step]()
        self._stretches: deque[_Stretch] = deque()
        self._next: _Stretch | None = None
        self._stride, self._length, self._ranks = 1, 0.0, local_ranks()
        self.files: dict[RemoteFile, Moment] = {}
        """With the end of each one's last use."""

    def pass_to(self, moment: Moment) -> list[RemoteFile]:
        """Forget the steps before it. Gives the files that only those needed."""
        finished = []
        while self._stretches and self._stretches[0].end <= moment:
            end, length, files = self._stretches.popleft()
            self._length -= length
            finished += [file for file in files if self.files[file] == end]
        for file in finished:
            del self.files[file]
        if self._next and self._next.end <= moment:
            self._next = None
        while not self._stretches and self._peek(1) and _end(self._unseen[0]) <= moment:
            self._unseen.popleft()
        return finished

    def extend(self) -> list[tuple[Moment, RemoteFile]] | None:
        """Take in some more steps, if there is room. Gives their new files, each with the end of its first use."""
        if self._length >= 1 or not (stretch := self._next or self._look()):
            return None
        self._next, files = stretch, self.files | dict.fromkeys(stretch.files, stretch.end)
        new = [file for file in stretch.files if file not in self.files]
        in_use = len((self._stretches[0] if self._stretches else stretch).files)
        most = in_use + max(in_use, _MIN_FILES_AHEAD)
        if new and (len(files) > most or _size_of(files) > new[0].room // self._ranks):
            return None
        self._stretches.append(stretch)
        self._next, self._length, self.files = None, self._length + stretch.length, files
        return [(stretch.end, file) for file in new]

    def _look(self) -> _Stretch | None:
        """One step that needs a new file, or else a growing number that need none."""
        work = self._work
        while steps := self._peek(self._stride):
            epoch = steps[0][0]
            if self._stretches and epoch > self._stretches[0].end[0] + 1:  # an order keeps two epochs' plans
                break
            steps = [step for step in steps if step[0] == epoch]
            positions = np.concatenate([np.arange(each.start, each.stop) for _, each in steps])
            rows = work.order.rows_at(positions % work.order.length, self._seed, epoch)
            files = [*dict.fromkeys(work.source.remote_files(work.names, rows))]
            is_known = all(file in self.files for file in files)
            self._stride = min(2 * self._stride, _MAX_STEPS_A_LOOK) if is_known else 1
            if is_known or len(steps) == 1:
                for _ in steps:
                    self._unseen.popleft()
                length = max(len(rows) / _MAX_ROWS_AHEAD, len(steps) / _MAX_STEPS_AHEAD)
                return _Stretch(_end(steps[-1]), length, files)
        return None

    def _peek(self, count: int) -> list[Step]:
        self._unseen += itertools.islice(self._steps, max(count - len(self._unseen), 0))
        return [*itertools.islice(self._unseen, count)]


class Lookahead:
    """Runs an iterator's jobs, and beside them fetches what later ones will read.

    Until the consumer has had a result, it fetches only for the first step. A fetch that fails is left for
    the job that needs the file to try again, and to report.
    """

    def __init__(
        self, work: BatchWorker, runner: BaseExecutor[Job, Result], seed: int, steps: Iterable[Step]
    ) -> None:
        self._runner = runner
        self._horizon = Horizon(work, seed, steps) if work.source.is_remote else None
        self._lock, self._stop = Lock(), threading.Event()
        self._process, self._began = os.getpid(), time.monotonic()
        self._running: list[Moment] = []
        self._started_to: Moment = (-1, 0)
        self._is_under_way = False
        self._queue: deque[tuple[Moment, RemoteFile]] = deque()
        self._finished: list[RemoteFile] = []
        self._fetches: list[Fetch] = []
        self._threads: set[threading.Thread] = set()
        self._errands: dict[threading.Event, RemoteFile] = {}
        """By the event that calls each off."""

    def __call__(self, job: Job) -> Result:
        if not (horizon := self._active_horizon):
            return self._runner(job)
        start = job.epoch, job.batches[0].start
        with self._lock:
            if self._started_to[0] < 0:
                self._enqueue(horizon.extend() or [])
            self._running.append(start)
            self._started_to = max(self._started_to, _end((job.epoch, job.batches[-1])))
        result = self._runner(job)
        with self._lock:
            self._running.remove(start)
            self._advance(horizon)
        return result

    def beside(self, results: Generator[Result, None, None]) -> Generator[Result, None, None]:
        """The same results. Closing the generator calls off the fetches."""
        if self._horizon:
            atexit.register(self._close)  # now, so that it runs before Ray's own
        try:
            for result in results:
                while self._fetches:
                    result.fetches.append(self._fetches.pop())
                yield result
                if not self._is_under_way and (horizon := self._active_horizon):
                    with self._lock:
                        self._is_under_way = True
                        self._advance(horizon)
        finally:
            self._close()
            results.close()

    @property
    def _active_horizon(self) -> Horizon | None:
        """A fork has none of the threads, and may find the lock taken."""
        is_active = self._horizon and not self._stop.is_set() and os.getpid() == self._process
        return self._horizon if is_active else None

    def _advance(self, horizon: Horizon) -> None:
        self._finished += horizon.pass_to(min(self._running, default=self._started_to))
        while self._is_under_way and (new := horizon.extend()) is not None:
            # Jobs that have begun fetch for themselves, and may already be done with the file.
            self._enqueue([(end, file) for end, file in new if end > self._started_to])
        for stop, file in self._errands.copy().items():
            if file not in horizon.files:  # a job was quicker; a late fetch would evict what is still needed
                stop.set()

    def _enqueue(self, files: Sequence[tuple[Moment, RemoteFile]]) -> None:
        self._queue += files
        for _ in range(min(len(files), _AT_ONCE - len(self._threads))):
            self._threads.add(
                thread := threading.Thread(target=self._serve, name="feedline-fetch", daemon=True)
            )
            thread.start()

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not (self._queue and (horizon := self._active_horizon)):
                    self._threads.discard(threading.current_thread())
                    return
                (epoch, _), file = self._queue.popleft()
                if file not in horizon.files:
                    continue
                finished, self._finished = [each for each in self._finished if each not in horizon.files], []
                age = (time.monotonic() - self._began) * _AGEING
                errand = functools.partial(_fetch, file, [*horizon.files], finished, age, epoch)
                self._errands[stop := threading.Event()] = file
            with contextlib.suppress(Exception):
                pause(0, self._stop)  # `_close` may have missed this errand
                file.look_up()
                for fetches in self._runner.run_on_each_machine(errand, stop):
                    self._fetches.extend(fetches)
            del self._errands[stop]

    def _close(self) -> None:
        """It takes no lock of ours, since the garbage collector may call it."""
        if self._active_horizon:
            self._stop.set()
            for stop in self._errands.copy():
                stop.set()
            atexit.unregister(self._close)
            deadline = time.monotonic() + _WAIT_AT_CLOSE
            for thread in self._threads.copy() - {threading.current_thread()}:
                if thread.is_alive():
                    thread.join(max(deadline - time.monotonic(), 0))


def _end(step: Step) -> Moment:
    return step[0], step[1].stop


def _size_of(files: Iterable[RemoteFile]) -> int:
    """Asking the store would hold up the workers, so an unknown size is taken to be the largest known."""
    sizes = [file.known_size for file in files]
    largest = max(filter(None, sizes), default=0)
    return sum(largest if size is None else size for size in sizes)


def _fetch(
    file: RemoteFile,
    wanted: Sequence[RemoteFile],
    finished: Sequence[RemoteFile],
    age: float,
    epoch: int,
    stop: threading.Event,
) -> list[Fetch]:
    """Runs on a machine that reads. Its cache may be smaller than the one that was planned for."""
    for each in finished:
        each.finish(age)
    for each in wanted:
        each.keep()
    fetches: list[Fetch] = []
    if _size_of(wanted) <= file.room:
        with counting_fetches(fetches, epoch):
            file.fetch(stop)
    return fetches
