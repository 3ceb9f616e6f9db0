"""The processes that share a cache take turns at a kernel, so that one compiles it and the others load it."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from feedline.kernels.compiling.disk_cache import folders

_PATIENCE = 120.0  # seconds, after which the other process is taken to be stuck
_NEWS_LASTS = 60.0  # seconds, in which other ranks and workers do not repeat it

_has_told = False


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
