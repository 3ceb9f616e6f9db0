"""Compiled kernels on disk, each in one file that is named by all that its machine code depends on.

Numba's own cache writes an index and then numbered files, with no lock. A full disk, a kill or a race can
leave that index pointing at the code of another release, dtype or CPU, and it never notices an edited helper.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import pickle
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from llvmlite import binding

from feedline.core.files import replacing
from feedline.kernels.compiling.numba_internals import (
    NullCache,
    describe_target,
    pickle_compiled,
    rebuild_compiled,
)

# LLVM's names, from the least, each with the features that it adds to the one before.
LEVELS = {
    "generic": "",
    "x86-64-v2": "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
}

_PACKAGE = "feedline.kernels"
_ROOT = Path(sys.modules[_PACKAGE].__path__[0])
_OWN_FOLDER = _ROOT / "__pycache__"
_COMPILER = numba.__version__, llvmlite.__version__, np.__version__
_SETTINGS = "BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT"
_KEPT_FOR_OTHERS = 30 * 24 * 3600  # seconds
_CHECKSUM = hashlib.sha256().digest_size
_IMPORT = re.compile(
    rb"^[ \t]*((?:from [\w. ]+ )?import (?:\((?:#.*\n|[^)#])*\)|(?:.*\\\r?\n)*.*))", re.MULTILINE
)


_PATIENCE = 120.0  # seconds, after which the other process is taken to be stuck
_NEWS_LASTS = 60.0  # seconds, in which other ranks and workers do not repeat it

_has_told = False


@functools.cache
def within_reach() -> list[str]:
    """The levels that this processor has, from the best. None if the user has told Numba what to compile for."""
    if numba.config.CPU_NAME or numba.config.CPU_FEATURES is not None or not numba.config.ENABLE_AVX:
        return []
    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on some systems
        features = {}
    levels: list[str] = []
    for level, needed in LEVELS.items():
        if not all(map(features.get, needed.split())):
            break
        levels.insert(0, level)
    return levels


@functools.cache
def folders() -> tuple[list[Path], Path | None]:
    """Those to look in, and the one to write to. An image may have kernels where its user cannot write."""
    looked_in = []
    for folder in _places():
        looked_in.append(folder)
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return looked_in, folder
    return looked_in, None


def _places() -> Iterator[Path]:
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR, "feedline").absolute()
    yield _OWN_FOLDER
    import platformdirs

    yield platformdirs.user_cache_path("feedline-kernels")


class DiskCache(NullCache):  # type: ignore[misc]
    """Of one kernel. No name depends on a path or a time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = function.__qualname__
        module = function.__module__.removeprefix(f"{_PACKAGE}.")
        self._module = f"{module}-{sys.implementation.cache_tag}"
        self._release = f"{self._module}-{_hashed(_COMPILER, sources_of(function))}"

    def has(self, signature: object) -> bool:
        return any(os.path.exists(path) for _, path in self._entries(signature))

    def path_of(self, signature: object) -> Path | None:
        """Where this process would write it."""
        _, folder = folders()
        return folder and folder / self._file_name(next(self._keys(signature)))

    def load_overload(self, signature: object, context: Any) -> object:
        context.refresh()
        for key, path in self._entries(signature):
            with contextlib.suppress(Exception):  # whatever is wrong with an entry, compiling again mends it
                if pickled := _intact(path):
                    stored_key, reduced = pickle.loads(pickled)
                    if stored_key == key:
                        return rebuild_compiled(context, reduced)
        return None

    def save_overload(self, signature: object, compiled: Any) -> None:
        if not (path := self.path_of(signature)) or compiled.library.has_dynamic_globals:
            return
        pickled = pickle_compiled(next(self._keys(signature)), compiled)
        with contextlib.suppress(OSError):  # the next process compiles it again
            path.parent.mkdir(parents=True, exist_ok=True)
            self._remove_stale(path.parent)
            with replacing(path) as temporary:
                temporary.write_bytes(hashlib.sha256(pickled).digest() + pickled)

    def _keys(self, signature: object) -> Iterator[tuple[object, ...]]:
        """For this processor, and then for each generic one that it can stand for."""
        settings = [repr(getattr(numba.config, name, None)) for name in _SETTINGS]
        system, *own = describe_target()
        for processor in own, *([level, ""] for level in within_reach()):
            yield self._release, self._name, signature, system, processor, settings

    def _entries(self, signature: object) -> Iterator[tuple[object, Path]]:
        return (
            (key, folder / self._file_name(key)) for key in self._keys(signature) for folder in folders()[0]
        )

    def _file_name(self, key: object) -> str:
        return f"{self._release}-{_hashed(key)}.kernel"

    def _remove_stale(self, folder: Path) -> None:
        """What other source of this module compiled to. In a shared folder, another install may be using it."""
        for path in folder.glob(f"{self._module}-*.kernel"):
            with contextlib.suppress(OSError):
                spared = folder != _OWN_FOLDER and time.time() - path.stat().st_mtime < _KEPT_FOR_OTHERS
                if not (spared or path.name.startswith(self._release)):
                    path.unlink()


def _intact(path: Path) -> bytes | None:
    """An entry's content, unless its checksum is wrong."""
    content = path.read_bytes()
    return pickled if content[:_CHECKSUM] == hashlib.sha256(pickled := content[_CHECKSUM:]).digest() else None


def remove_damaged(folder: Path) -> None:
    for path in folder.glob("*.kernel"):
        with contextlib.suppress(OSError):
            if not _intact(path):
                path.unlink()


def sources_of(function: Callable[..., Any]) -> list[bytes]:
    """Hashes of a function's module, and of the kernel modules that it imports, directly or not.

    Each file is read once, so ask on import: after an upgrade, the file is no longer the code that runs.
    """
    digests, waiting = {}, [Path(function.__code__.co_filename)]
    while waiting:
        if (path := waiting.pop()) not in digests:
            digests[path], imported = _read(path)
            waiting += imported
    return sorted(digests.values())


@functools.cache
def _read(path: Path) -> tuple[bytes, list[Path]]:
    source = path.read_bytes()
    inside = path.parent.relative_to(_ROOT).parts if path.is_relative_to(_ROOT) else ()
    names = _imported(source, ".".join([_PACKAGE, *inside]))
    return hashlib.sha256(source).digest(), [file for name in names for file in _files(name)]


def _imported(source: bytes, package: str) -> Iterator[str]:
    """The full name of each thing that is imported. Parsing whole modules would slow every start."""
    for text in _IMPORT.findall(source):
        if b"kernels" in text or text.startswith(b"from ."):
            with contextlib.suppress(SyntaxError, ImportError):  # a line of a docstring
                match ast.parse(text).body[0]:
                    case ast.Import(names):
                        yield from (each.name for each in names)
                    case ast.ImportFrom(module, names, level):
                        home = importlib.util.resolve_name("." * level + (module or ""), package)
                        yield from (f"{home}.{each.name}" for each in names)


@functools.cache
def _files(name: str) -> list[Path]:
    """Of a kernel module, of a package of them, or of whichever holds the thing of that name."""
    if not f"{name}.".startswith(f"{_PACKAGE}."):
        return []
    path = _ROOT.joinpath(*name.split(".")[2:])
    if f"{path.name}.py" in _listing(path.parent):
        return [path.with_suffix(".py")]
    if path.name in _listing(path.parent):
        return [*path.rglob("*.py")]
    return _files(name.rpartition(".")[0])


@functools.cache
def _listing(folder: Path) -> set[str]:
    """Asking for a name would ignore its case on some systems."""
    return set(os.listdir(folder)) if folder.is_dir() else set()


def _hashed(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:20]


@contextlib.contextmanager
def turn(kernel: Path | None, patience: float = _PATIENCE) -> Iterator[bool]:
    """At the file of a kernel. Says whether the wait was in vain. Where nothing can be locked, nobody waits."""
    import filelock

    timed_out = False
    with contextlib.ExitStack() as held:
        try:
            if kernel:
                lock = filelock.FileLock(kernel.with_suffix(".lock"))
                held.enter_context(lock.acquire(patience, poll_interval=0.01))
        except (OSError, NotImplementedError) as error:
            timed_out = isinstance(error, filelock.Timeout)
        yield timed_out
    with contextlib.suppress(OSError):
        if kernel and kernel.exists():
            kernel.with_suffix(".lock").unlink()


def is_taken(kernel: Path | None) -> bool:
    with turn(kernel, patience=0) as timed_out:
        return timed_out


def keep_quiet() -> None:
    global _has_told
    _has_told = True


def announce() -> None:
    """Say once why nothing is happening."""
    if _has_told or not sys.stderr:
        return
    keep_quiet()
    if (folder := folders()[1]) is None:
        sys.stderr.write(
            "feedline: compiling kernels, as every run will, since no folder can keep them. "
            "Set NUMBA_CACHE_DIR to one that is writable.\n"
        )
    elif _is_first_to_tell(folder):
        sys.stderr.write(
            f"feedline: compiling kernels. They are kept in {folder}, so later runs start at once.\n"
        )


def _is_first_to_tell(folder: Path) -> bool:
    note = folder / "announced"
    try:
        if note.exists() and abs(time.time() - note.stat().st_mtime) > _NEWS_LASTS:
            note.unlink(missing_ok=True)
        note.touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
