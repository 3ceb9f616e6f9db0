"""Compiled kernels on disk, each in one file that is named by all that its machine code depends on.

Numba's own cache writes an index and then numbered files, with no lock. A full disk, a kill or a race can
leave that index pointing at the code of another release, dtype or CPU, and it never notices an edited helper.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numba
import numpy as np
from llvmlite import binding

from feedline.core.files import atomic_write
from feedline.kernels.compiling.numba_internals import KernelCache, describe_target, dumps
from feedline.kernels.compiling.sources import PACKAGE, ROOT, hash_sources

CPU_LEVELS = {
    "generic": "",
    "x86-64-v2": "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
}
"""LLVM's generic CPUs, the oldest first, each with the features that it adds to the one before."""

_PACKAGE_FOLDER = ROOT / "__pycache__"
_COMPILER_VERSIONS = numba.__version__, llvmlite.__version__, np.__version__
_NUMBA_SETTINGS = "BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_KEEP_SHARED_SECONDS = 30 * 24 * 3600
_LOCK_TIMEOUT_SECONDS = 120.0  # after which the other process is taken to be stuck
_NOTICE_SECONDS = 60.0  # in which other ranks and workers do not repeat the notice

_is_notice_done = False


class DiskCache(KernelCache):
    """The cache of one kernel, with an entry for each signature and CPU. No key depends on a path or a time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = function.__qualname__
        module = function.__module__.removeprefix(f"{PACKAGE}.")
        self._module = f"{module}-{sys.implementation.cache_tag}"
        self._release = f"{self._module}-{_hash(_COMPILER_VERSIONS, hash_sources(function))}"

    def has(self, signature: object) -> bool:
        return any(os.path.exists(path) for _, path in self._list_entries(signature))

    def get_path(self, signature: object) -> Path | None:
        """Return the file that this process would write for a signature, or None if no folder is writable."""
        folder = find_folders().writable
        return folder and folder / self._format_name(next(self._list_keys(signature)))

    def load(self, signature: object) -> Iterator[Any]:
        for key, path in self._list_entries(signature):
            with contextlib.suppress(Exception):  # whatever is wrong with an entry, compiling again mends it
                if pickled := _read_entry(path):
                    stored_key, code = pickle.loads(pickled)
                    if stored_key == key:
                        yield code

    def save(self, signature: object, code: object) -> None:
        if not (path := self.get_path(signature)):
            return
        pickled = dumps((next(self._list_keys(signature)), code))
        with contextlib.suppress(OSError):  # the next process compiles it again
            path.parent.mkdir(parents=True, exist_ok=True)
            self._remove_stale(path.parent)
            with atomic_write(path) as temporary:
                temporary.write_bytes(hashlib.sha256(pickled).digest() + pickled)

    def _list_keys(self, signature: object) -> Iterator[tuple[object, ...]]:
        """Yield the key for this CPU, and then for each generic one whose code it can run."""
        settings = [repr(getattr(numba.config, name, None)) for name in _NUMBA_SETTINGS]
        system, *this_cpu = describe_target()
        for cpu in this_cpu, *([level, ""] for level in _list_supported_levels()):
            yield self._release, self._name, signature, system, cpu, settings

    def _list_entries(self, signature: object) -> Iterator[tuple[object, Path]]:
        for key in self._list_keys(signature):
            for folder in find_folders().readable:
                yield key, folder / self._format_name(key)

    def _format_name(self, key: object) -> str:
        return f"{self._release}-{_hash(key)}.kernel"

    def _remove_stale(self, folder: Path) -> None:
        """Delete the entries of this module's other versions, but not recent ones that another install may use."""
        is_shared = folder != _PACKAGE_FOLDER
        for path in folder.glob(f"{self._module}-*.kernel"):
            with contextlib.suppress(OSError):
                may_be_used = is_shared and time.time() - path.stat().st_mtime < _KEEP_SHARED_SECONDS
                if not (may_be_used or path.name.startswith(self._release)):
                    path.unlink()


class CacheFolders(NamedTuple):
    """Where kernels are loaded from and saved to. A container image may hold some where its user cannot write."""

    readable: list[Path]
    writable: Path | None


@functools.cache
def find_folders() -> CacheFolders:
    """Return the cache's folders, in order of preference, up to the first that can be written to."""
    readable = []
    for folder in _list_candidate_folders():
        readable.append(folder)
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return CacheFolders(readable, folder)
    return CacheFolders(readable, None)


def remove_damaged(folder: Path) -> None:
    """Delete the entries whose checksum is wrong."""
    for path in folder.glob("*.kernel"):
        with contextlib.suppress(OSError):
            if not _read_entry(path):
                path.unlink()


@contextlib.contextmanager
def lock_entry(path: Path | None, timeout: float = _LOCK_TIMEOUT_SECONDS) -> Iterator[bool]:
    """Lock an entry against other processes, and yield whether that timed out. Where locks fail, nobody waits."""
    import filelock

    timed_out = False
    with contextlib.ExitStack() as stack:
        try:
            if path:
                lock = filelock.FileLock(path.with_suffix(".lock"))
                stack.enter_context(lock.acquire(timeout, poll_interval=0.01))
        except (OSError, NotImplementedError) as error:
            timed_out = isinstance(error, filelock.Timeout)
        yield timed_out
    with contextlib.suppress(OSError):
        if path and path.exists():
            path.with_suffix(".lock").unlink()


def is_locked(path: Path | None) -> bool:
    """Return whether another process is compiling this entry."""
    with lock_entry(path, timeout=0) as timed_out:
        return timed_out


def print_notice() -> None:
    """Tell the user that kernels are being compiled, once for all the processes of a job."""
    if _is_notice_done or not sys.stderr:
        return
    suppress_notice()
    if (folder := find_folders().writable) is None:
        sys.stderr.write(
            "feedline: compiling kernels, as every run will, since no folder can keep them. "
            "Set NUMBA_CACHE_DIR to one that is writable.\n"
        )
    elif _claim_notice(folder):
        sys.stderr.write(
            f"feedline: compiling kernels. They are kept in {folder}, so later runs start at once.\n"
        )


def suppress_notice() -> None:
    global _is_notice_done
    _is_notice_done = True


def _claim_notice(folder: Path) -> bool:
    """Leave a marker that the notice was printed. Return False if another process has just done so."""
    marker = folder / "announced"
    try:
        if marker.exists() and abs(time.time() - marker.stat().st_mtime) > _NOTICE_SECONDS:
            marker.unlink(missing_ok=True)
        marker.touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def _list_candidate_folders() -> Iterator[Path]:
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR, "feedline").absolute()
    yield _PACKAGE_FOLDER
    import platformdirs

    yield platformdirs.user_cache_path("feedline-kernels")


@functools.cache
def _list_supported_levels() -> list[str]:
    """Return the `CPU_LEVELS` that this CPU can run, the best first, or none if the user chose Numba's target."""
    if numba.config.CPU_NAME or numba.config.CPU_FEATURES is not None or not numba.config.ENABLE_AVX:
        return []
    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on some systems
        features = {}
    levels: list[str] = []
    for level, required in CPU_LEVELS.items():
        if not all(map(features.get, required.split())):
            break
        levels.insert(0, level)
    return levels


def _read_entry(path: Path) -> bytes | None:
    """Return an entry's pickle, or None if its checksum is wrong."""
    content = path.read_bytes()
    checksum, pickled = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return pickled if checksum == hashlib.sha256(pickled).digest() else None


def _hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:20]
