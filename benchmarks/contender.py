"""One contender in a process of its own. It sleeps until it is asked for a measurement."""

import importlib
import multiprocessing
import os
import sys
import threading
import time
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil

BUSY = " busy"
"""A name that ends so is measured beside a thread that runs pure Python without a pause."""
OTHER = "other."
"""A name with this prefix is run on another checkout of feedline."""
_LEAST_SECONDS, _MOST_SECONDS = 1.0, 180


class Contender:
    def __init__(self, name, root, other=None):
        self._name, self._root = name, str(root)
        self._source = str(other.resolve() / "src") if name.startswith(OTHER) else None
        self._start()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._name, self._root, self._source))
        own = [*sys.path]
        if self._source:  # the process takes over this path before it imports anything of ours
            sys.path.insert(0, self._source)
        self._process.start()
        sys.path[:] = own
        theirs.close()

    def rate(self):
        """Images a second. A contender that failed raises EOFError, after printing its traceback."""
        self._pipe.send(None)
        if self._pipe.poll(_MOST_SECONDS):
            return self._pipe.recv()
        print(f"  {self._name} hung, and is started again", flush=True)  # mlx-data deadlocks now and then
        self._process.kill()
        self._start()
        self.rate()
        return self.rate()

    def megabytes(self):
        """Memory of its own: mapped files and child processes are left out."""
        memory = psutil.Process(self._process.pid).memory_info()
        return (memory.rss - getattr(memory, "shared", 0)) / 1e6

    def stop(self):
        self._pipe.close()
        self._process.join()


def _serve(pipe, name, root, source):
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    os.environ["FEEDLINE_BACKGROUND_COMPILE"] = "0"  # so that the warm-up leaves nothing to compile
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method(None, force=True)  # so that torch starts its workers as it usually does
    module, function = name.removesuffix(BUSY).removeprefix(OTHER).split(".")
    if source:
        found = importlib.import_module("feedline").__file__
        assert Path(found).is_relative_to(source), f"{name} would run {found}"
    epoch = getattr(importlib.import_module(module), function)(root)
    while True:
        try:
            pipe.recv()
        except EOFError:
            return
        if hasattr(epoch, "drain"):
            epoch.drain()
        with _busy_thread() if name.endswith(BUSY) else nullcontext():
            rate = _rate(epoch)
        _wait_until_idle()
        pipe.send(rate)


def _rate(epoch):
    images, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < _LEAST_SECONDS:
        images += epoch()
    return images / seconds


def _wait_until_idle():
    """DALI prefetches past the end of an epoch, which must not slow the next contender."""
    while True:
        before = time.process_time()
        time.sleep(0.2)
        if time.process_time() - before < 0.02:
            return


@contextmanager
def _busy_thread():
    running = True

    def spin():
        while running:
            pass

    (thread := threading.Thread(target=spin)).start()
    try:
        yield
    finally:
        running = False
        thread.join()
