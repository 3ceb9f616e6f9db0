"""Compiling in other processes the kernels that this one will soon call. Importing this does not load Numba.

A group of kernels is named by a prefix of their lines in the catalogue, such as "jpeg.". There are two ways to ask:
`schedule_compile`, for kernels that the caller will wait for, and `is_compiling`, for those that have a fallback.

The processes share only the disk cache with this one. If one fails or is killed, its kernels are compiled when called.
"""

import atexit
import contextlib
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from feedline.core.machine import count_usable_cpus
from feedline.core.threads import Lock

Process: TypeAlias = "subprocess.Popen[bytes]"
Prefix: TypeAlias = str | tuple[str, ...]

_MAX_COMPILERS = 3  # a pipeline has no more large kernels than that, beside those that it compiles itself
_POLL_SECONDS = 0.25  # checking the cache takes milliseconds

_lock = Lock()
_scheduled: list[str] = []
_running: set[Process] = set()
_compilers: dict[Prefix, list[Process]] = {}
"""The processes that were started for each prefix. An empty list means that it needs none."""
_last_polled: dict[Prefix, float] = {}
"""For each prefix that has a fallback, when `is_compiling` last checked the cache."""
_ready: set[str] = set()
_next_check: dict[str, float] = {}


def schedule_compile(prefix: str) -> None:
    """Note that these kernels will be needed, after those noted so far. Nothing runs until `start_scheduled`."""
    if prefix not in _scheduled:
        _scheduled.append(prefix)


def start_scheduled() -> None:
    """Start compiling the scheduled kernels, the last first: this process will reach them from the front."""
    _start_compilers(_scheduled[::-1], is_urgent=True)


def is_compiling(prefix: Prefix) -> bool:
    """Return whether other processes are still compiling these kernels. The first call starts them, if need be."""
    if _compilers.get(prefix) == []:
        return False
    from feedline.kernels.compiling import catalogue

    with _lock:
        _start_compilers([prefix])
        if _running.isdisjoint(_compilers[prefix]):
            _compilers[prefix] = []
        elif time.monotonic() > _last_polled.get(prefix, -math.inf) + _POLL_SECONDS:
            _last_polled[prefix] = time.monotonic()
            if not catalogue.find_uncompiled([prefix]):  # another rank's compilers were quicker
                _compilers[prefix] = []
        return bool(_compilers[prefix])


def are_scheduled_ready() -> bool:
    """Return whether every scheduled kernel can be loaded without compiling, and start compilers for the others."""
    if _ready.issuperset(_scheduled):
        return True
    for prefix in (prefix for prefix in _scheduled if prefix not in _ready):
        if is_compiling(prefix) or time.monotonic() < _next_check.get(prefix, 0):
            return False
        from feedline.kernels.compiling import catalogue  # imports Numba

        if catalogue.find_uncompiled([prefix]):  # no compiler could be started
            _next_check[prefix] = time.monotonic() + 4 * _POLL_SECONDS
            return False
        _ready.add(prefix)
    return True


def wait() -> None:
    """Wait until every compiler process has ended."""
    for process in _running.copy():
        process.wait()


def distribute_lines(lines: list[str], count: int) -> list[list[str]]:
    """Return the work of `count` processes. Each gets all the lines from another start, so that none idles early."""
    starts = (number * len(lines) // count for number in range(count))
    return [lines[start:] + lines[:start] for start in starts]


def launch(lines: Sequence[str], slot_lock: str = "", settings: Mapping[str, str] | None = None) -> Process:
    """Start a process that compiles these lines of the catalogue, with `settings` added to its environment.

    It first waits to lock the file `slot_lock`, so that the ranks of a job share a few compilers between them.
    """
    from feedline.kernels.compiling import catalogue

    numbers = [str(catalogue.read_lines().index(line)) for line in lines]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "feedline.kernels.compiling", str(os.getpid()), slot_lock, *numbers],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL if slot_lock else None,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **(settings or {})},
    )
    _running.add(process)
    threading.Thread(target=_reap, args=(process,), name="feedline-compiler", daemon=True).start()
    return process


def _start_compilers(prefixes: Sequence[Prefix], is_urgent: bool = False) -> None:
    """Start processes for those prefixes that are new, unless the cache has their kernels already."""
    from feedline.kernels.compiling import catalogue, disk_cache

    with _lock:
        new_prefixes = [prefix for prefix in prefixes if prefix not in _compilers]
        is_allowed = os.environ.get("FEEDLINE_BACKGROUND_COMPILE") != "0"
        folder = disk_cache.find_folders().writable if is_allowed else None
        processes = []
        if folder and (lines := catalogue.find_uncompiled(new_prefixes)):
            disk_cache.print_notice()
            if is_urgent:
                _stop_optional_compilers()
            count = min(max(count_usable_cpus() - 1, 1), len(lines), _MAX_COMPILERS)
            with contextlib.suppress(OSError):
                processes = [
                    launch(work, str(folder / f"background-{slot}.lock"))
                    for slot, work in enumerate(distribute_lines(lines, count))
                ]
        _compilers.update(dict.fromkeys(new_prefixes, processes))


def _stop_optional_compilers() -> None:
    """Stop compiling kernels that have a fallback, since nothing waits for them. `is_compiling` starts them again."""
    for prefix in _last_polled:
        if _compilers.get(prefix):
            for process in _compilers.pop(prefix):
                process.kill()


def _reap(process: Process) -> None:
    process.wait()
    _running.discard(process)


@atexit.register
def _kill_all() -> None:
    for process in _running.copy():
        process.kill()
        process.wait()


def _forget_after_fork() -> None:
    """Forget the parent's compilers, so that a forked child does not kill them when it exits."""
    for process in _running:
        process.returncode = 0
    _running.clear()
    _compilers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
