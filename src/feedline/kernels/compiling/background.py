"""Compiling in other processes what this one will soon call. Importing this does not load Numba.

They share nothing with it but the disk cache. If one fails or is killed, a kernel is compiled when it is called.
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

from feedline.core.machine import share_of_cpus
from feedline.core.threads import Lock

Process: TypeAlias = "subprocess.Popen[bytes]"

_MAX_PROCESSES = 3  # a recipe has no more large kernels than that, beside those that it compiles itself
_LOOKS_EVERY = 0.25  # seconds; a look at the cache takes milliseconds

_lock = Lock()
_foreseen: list[str] = []
_compilers: dict[str, list[Process]] = {}
"""By prefix, once it has been looked into."""
_running: set[Process] = set()
_looked_at: dict[str, float] = {}
"""The prefixes that something else stands in for, and when the cache last lacked them."""


def foresee(prefix: str) -> None:
    """Say which lines of the catalogue will be needed, in the order of need. Nothing is done until `start`."""
    if prefix not in _foreseen:
        _foreseen.append(prefix)


def start() -> None:
    """Set about what was foreseen, from the end: this process will meet it from the front."""
    _hand_out(_foreseen[::-1], is_urgent=True)


def is_compiling(prefix: str) -> bool:
    """Whether these kernels are still being compiled elsewhere, which begins now if they need it."""
    if _compilers.get(prefix) == []:
        return False
    from feedline.kernels.compiling import catalogue

    with _lock:
        _hand_out([prefix])
        if _running.isdisjoint(_compilers[prefix]):
            _compilers[prefix] = []
        elif time.monotonic() > _looked_at.get(prefix, -math.inf) + _LOOKS_EVERY:
            _looked_at[prefix] = time.monotonic()
            if not catalogue.missing([prefix]):  # another rank's compilers were quicker
                _compilers[prefix] = []
        return bool(_compilers[prefix])


def wait() -> None:
    for process in _running.copy():
        process.wait()


def _hand_out(prefixes: Sequence[str], is_urgent: bool = False) -> None:
    from feedline.kernels.compiling import catalogue, disk_cache

    with _lock:
        fresh = [prefix for prefix in prefixes if prefix not in _compilers]
        is_allowed = os.environ.get("FEEDLINE_BACKGROUND_COMPILE") != "0"
        started = []
        if is_allowed and (folder := disk_cache.folders()[1]) and (lines := catalogue.missing(fresh)):
            disk_cache.announce()
            if is_urgent:
                _make_way()
            count = min(max(share_of_cpus() - 1, 1), len(lines), _MAX_PROCESSES)
            with contextlib.suppress(OSError):
                started = [
                    launch(share, str(folder / f"background-{number}.lock"))
                    for number, share in enumerate(rotations(lines, count))
                ]
        _compilers.update(dict.fromkeys(fresh, started))


def _make_way() -> None:
    """Stop compiling what has a stand-in, since nothing waits for that. It begins again when next asked after."""
    for prefix in _looked_at:
        if _compilers.get(prefix):
            for process in _compilers.pop(prefix):
                process.kill()


def rotations(lines: list[str], count: int) -> list[list[str]]:
    """Each process gets all, from another start, so that none idles while others have work."""
    starts = (number * len(lines) // count for number in range(count))
    return [lines[start:] + lines[:start] for start in starts]


def launch(lines: Sequence[str], seat: str = "", settings: Mapping[str, str] | None = None) -> Process:
    """It waits until it has locked the file `seat`, so that many ranks do not start as many compilers each."""
    from feedline.kernels.compiling import catalogue

    numbers = [str(catalogue.lines().index(line)) for line in lines]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "feedline.kernels.compiling", str(os.getpid()), seat, *numbers],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL if seat else None,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **(settings or {})},
    )
    _running.add(process)
    threading.Thread(target=_reap, args=(process,), name="feedline-compiler", daemon=True).start()
    return process


def _reap(process: Process) -> None:
    process.wait()
    _running.discard(process)


@atexit.register
def _stop() -> None:
    for process in _running.copy():
        process.kill()
        process.wait()


def _disown() -> None:
    """A fork may not stop its parent's compilers."""
    for process in _running:
        process.returncode = 0
    _running.clear()
    _compilers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
