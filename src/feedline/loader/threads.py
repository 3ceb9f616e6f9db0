"""The threads of one iterator. Unlike the standard pool's, they leave when idle and never delay exit for long."""

import atexit
import contextlib
import importlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future

from feedline.core.errors import warn
from feedline.core.interrupts import Lock
from feedline.loader.work import Job, Result

_LINGER = 1.0
_WAIT_AT_CLOSE, _WAIT_AT_EXIT, _WAIT_AT_FORK = 0.2, 5.0, 60.0

_pools: "weakref.WeakSet[Threads]" = weakref.WeakSet()
_working: set[int] = set()
"""The threads that are in a job."""
_no_fork_waits = Lock()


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
