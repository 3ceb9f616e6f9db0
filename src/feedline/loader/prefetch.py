"""An ordered map that runs ahead of its consumer, on threads that survive being abandoned, Ctrl-C and forks."""

import atexit
import contextlib
import importlib
import math
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from feedline.core.errors import warn
from feedline.core.threads import Lock

Job = TypeVar("Job")
Result = TypeVar("Result")

_IDLE_SECONDS = 1.0  # after which a thread with no job ends
_SIGNAL_SECONDS = 0.25
_CLOSE_SECONDS, _EXIT_SECONDS, _FORK_SECONDS = 0.2, 5.0, 60.0  # how long each waits for running jobs

_pools: "weakref.WeakSet[_ThreadPool[Any, Any]]" = weakref.WeakSet()
_busy_threads: set[int] = set()
_fork_lock = Lock()
"""A fork holds this while it waits for `_busy_threads`, so that no new job begins."""


def prefetch(
    run: Callable[[Job], Result],
    jobs: Iterable[Job | None],
    workers: int,
    limit: Callable[[], float] = lambda: math.inf,
) -> Generator[tuple[Result, float], None, None]:
    """Yield each job's result in order, with the seconds spent waiting for a thread to finish it.

    With no workers, a job runs on the calling thread when it is asked for. Closing or dropping the generator stops
    the work. None among the jobs means that there is no other until a result has been taken. `limit` may lower the
    number of jobs in flight.
    """
    if not workers:
        yield from ((_run_between_forks(run, job), 0.0) for job in jobs if job is not None)
        return
    pool = _ThreadPool(run, workers)
    pending: deque[tuple[Job, Future[Result]]] = deque()

    def yield_oldest() -> Generator[tuple[Result, float], None, None]:
        nonlocal pool, pending
        began = time.perf_counter()
        result = _wait_for(pending.popleft()[1])
        yield result, time.perf_counter() - began
        if pool.is_inherited:  # the consumer has forked, and this is the child
            pool = _ThreadPool(run, workers)
            pending = deque((job, pool.submit(job, len(pending))) for job, _ in pending)

    try:
        for job in jobs:
            if job is not None:
                pending.append((job, pool.submit(job, len(pending) + 1)))
            else:
                yield from yield_oldest()
            while len(pending) >= min(count_jobs_ahead(workers), limit()):
                yield from yield_oldest()
        while pending:
            yield from yield_oldest()
    finally:
        pool.close()


def _wait_for(future: Future[Result]) -> Result:
    """Wait in short spells, since Python would not notice a Ctrl-C that came just before a wait began."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(_SIGNAL_SECONDS)
    return future.result()


def count_jobs_ahead(workers: int) -> int:
    """Return the most jobs that `prefetch` keeps in flight."""
    return workers + 2


def join_threads(threads: set[threading.Thread], timeout: float = _CLOSE_SECONDS) -> None:
    """Wait for threads other than this one to end, for at most `timeout` seconds in all."""
    deadline = time.monotonic() + timeout
    for thread in threads - {threading.current_thread()}:
        if thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))


class _ThreadPool(Generic[Job, Result]):
    """Daemon threads that end when idle. Unlike a `ThreadPoolExecutor`, it never waits long for a stuck job."""

    def __init__(self, run: Callable[[Job], Result], max_threads: int) -> None:
        self._run, self._max_threads = run, max_threads
        self._queue: queue.SimpleQueue[tuple[Job, Future[Result]] | None] = queue.SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._lock = Lock()
        self._is_closed = False
        self._pid = os.getpid()
        _pools.add(self)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that has the threads."""
        return os.getpid() != self._pid

    def submit(self, job: Job, in_flight: int) -> Future[Result]:
        """Queue a job, with no more threads than jobs `in_flight`, since malloc keeps memory for each thread."""
        future: Future[Result] = Future()
        self._queue.put((job, future))
        with self._lock:
            if len(self._threads) < min(self._max_threads, in_flight):
                thread = threading.Thread(target=self._serve, name="feedline", daemon=True)
                self._threads.add(thread)
                thread.start()
        return future

    def close(self, timeout: float = _CLOSE_SECONDS) -> None:
        """Drop the jobs that have not begun. It takes no lock, since the garbage collector may call it."""
        self._is_closed = True
        if not (threads := self._threads.copy()) or self.is_inherited:
            return
        for _ in threads:
            self._queue.put(None)
        join_threads(threads, timeout)

    def _serve(self) -> None:
        while True:
            try:
                if (work := self._queue.get(timeout=_IDLE_SECONDS)) is None:
                    return
            except queue.Empty:
                with self._lock:
                    if self._queue.empty():
                        self._threads.discard(threading.current_thread())
                        return
            else:
                self._complete(*work)
                del work  # or this idle thread would keep the batch alive

    def _complete(self, job: Job, future: Future[Result]) -> None:
        try:
            if self._is_closed:
                future.cancel()
            else:
                future.set_result(_run_between_forks(self._run, job))
        except BaseException as error:
            future.set_exception(error)


def _run_between_forks(run: Callable[[Job], Result], job: Job) -> Result:
    """Run a job, and make any fork wait until it is done.

    A child has only the thread that forked. Whatever another held stays locked there: a module half imported,
    Numba's compiler, a file, or a lock of a user's step.
    """
    if (thread := threading.get_ident()) in _busy_threads:
        return run(job)
    try:
        with _fork_lock:
            _busy_threads.add(thread)
        return run(job)
    finally:
        _busy_threads.discard(thread)


def _before_fork() -> None:
    if threading.get_ident() in _busy_threads:  # steps that fork would wait for each other
        return
    _fork_lock.acquire()
    deadline = time.monotonic() + _FORK_SECONDS
    while _busy_threads and time.monotonic() < deadline:
        time.sleep(0.001)
    if _busy_threads:
        warn(
            f"The process forks while a Loader has been at one batch for {_FORK_SECONDS:.0f} s, so the child may "
            'hang. Fork before iterating, or start processes with "spawn"'
        )


def _after_fork() -> None:
    with contextlib.suppress(RuntimeError):  # it was not taken
        _fork_lock.release()


if hasattr(os, "register_at_fork"):
    # The last to register runs first, and these take locks before a fork that a job may need to finish.
    for _name in ("concurrent.futures.thread", "filelock", "logging"):
        importlib.import_module(_name)
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_busy_threads.clear)


@atexit.register
def _close_pools() -> None:
    """Wait for running jobs at exit, since a kernel must not have its memory freed under it."""
    for pool in list(_pools):
        pool.close(_EXIT_SECONDS)
        pool._threads.clear()  # an iterator may yet be closed when this module's globals are gone
