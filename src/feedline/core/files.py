"""Writing files atomically, and recording which files are read.

feedline's own readers call `note_files`. What users' code opens is seen through Python's audit events.
"""

import functools
import os
import secrets
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

# Not inputs: what Python and Numba load on the way, and the system's own files, which change all the time.
_CODE_SUFFIXES = (".py", ".pyc", ".nbi", ".nbc")
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
_recordings: ContextVar[tuple["FileReads", ...]] = ContextVar("recordings", default=())
_opened_by_user: ContextVar[set[str] | None] = ContextVar("opened_by_user", default=None)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path beside `path`, and rename it to `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name[:64]}.{secrets.token_hex(4)}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def make_private_folder(path: Path) -> None:
    """Create a folder, and any missing above it, that only its owner may enter. Existing ones keep their modes."""
    for folder in reversed([path, *path.parents]):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)


class FileReads:
    """The files that were read under `record_reads`, each with its stamp from just before the read."""

    def __init__(self, *, counts_native_reads: bool = False) -> None:
        self.stamps: deque[tuple[str, str]] = deque()
        self.counts_native_reads = counts_native_reads
        self.has_native_reads = False
        """Whether users' code read from the system without opening any file through Python. Linux only."""


def read_file_stamp(path: str) -> str:
    """Return text that changes whenever the file does. It is empty if there is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


@contextmanager
def record_reads(reads: FileReads) -> Iterator[FileReads]:
    """Add to `reads` every file that this thread reads inside the block. Recordings may nest."""
    token = _recordings.set((*_recordings.get(), reads))
    try:
        yield reads
    finally:
        _recordings.reset(token)


def is_recording() -> bool:
    """Whether this thread is inside `record_reads`."""
    return bool(_recordings.get())


def note_files(paths: Iterable[str | bytes]) -> None:
    """Report files that are about to be read. This costs nothing unless a recording is under way."""
    if is_recording():
        absolute = (os.path.abspath(os.fsdecode(path)) for path in paths)
        note_stamps([(path, read_file_stamp(path)) for path in absolute])


def note_stamps(stamps: list[tuple[str, str]]) -> None:
    """Report files that were read earlier, as pairs of a path and its stamp at that time."""
    for reads in _recordings.get():
        reads.stamps.extend(stamps)


def running_user_code() -> AbstractContextManager[None]:
    """Mark a block in which every file that Python opens is an input of the rows being computed."""
    return _auditing() if is_recording() else nullcontext()


@contextmanager
def _auditing() -> Iterator[None]:
    _install_audit_hook()
    counting = [reads for reads in _recordings.get() if reads.counts_native_reads]
    calls_before = _count_read_calls() if counting else 0
    token = _opened_by_user.set(opened := set[str]())
    try:
        yield
    finally:
        _opened_by_user.reset(token)
    if counting and not opened and _count_read_calls() > calls_before + 1:  # one call reads the count
        for reads in counting:
            reads.has_native_reads = True


@functools.cache
def _install_audit_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Note a file or folder that users' code opens to read, unless it is code or the system's."""
    if event not in ("open", "os.listdir", "os.scandir", "sqlite3.connect"):
        return
    if (opened := _opened_by_user.get()) is None or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    if (path := os.path.abspath(os.fsdecode(arguments[0]))) in opened:
        return
    opened.add(path)  # so that a file which the code writes and reads back is no input
    is_written = event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT)
    is_import = sys._getframe(1).f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib"))
    is_system = path.startswith(_SYSTEM_FOLDERS) and not path.startswith("/dev/shm/")
    if not (is_written or is_import or is_system or path.endswith(_CODE_SUFFIXES)):
        note_files([path])


def _count_read_calls() -> int:
    """Count the `read` system calls that this thread has made, or return 0 where the system does not tell."""
    with suppress(OSError, IndexError), open("/proc/thread-self/io", "rb", buffering=0) as file:
        return int(file.read(512).partition(b"syscr:")[2].split()[0])
    return 0
