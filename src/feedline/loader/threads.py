"""The threads of one iterator. Unlike the standard pool's, they leave when idle and never delay exit for long."""

import atexit
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future

from feedline.loader.work import Job, Result

_LINGER = 1.0
_WAIT_AT_CLOSE, _WAIT_AT_EXIT = 0.2, 5.0

_pools: "weakref.WeakSet[Threads]" = weakref.WeakSet()


class Threads:
    def __init__(self, run: Callable[[Job], Result], most: int) -> None:
        self._run, self._most = run, most
        self._jobs: queue.SimpleQueue[tuple[Job, Future[Result]] | None] = queue.SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._lock = threading.Lock()
        self._closed = False
        _pools.add(self)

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
        if not (threads := self._threads.copy()):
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
                future.set_result(self._run(job))
        except BaseException as error:
            future.set_exception(error)


@atexit.register
def _finish() -> None:
    """A kernel that is still running must not have its memory freed under it."""
    for pool in list(_pools):
        pool.close(_WAIT_AT_EXIT)
        pool._threads.clear()  # an iterator may yet be closed when this module's globals are gone
