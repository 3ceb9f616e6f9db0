"""Append-only files that processes share, under both the row cache and the JPEG seek index.

Each of those keeps a file of data and a file of fixed-size records that point into it. They are read through
maps, but grow by plain writes: a write through a map would meet a full disk with SIGBUS. Data is written before
its records, so a kill leaves at worst data that nothing points to, and part of a record.
"""

import contextlib
import io
import mmap
import os
import platform
import re
import secrets
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from feedline.batch.context import hash_key
from feedline.core.spec import Array

IN_MEMORY = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")

_CACHE_VERSION = 1
_LOCK_TIMEOUT = 10.0  # seconds
_EMPTY = np.frombuffer(b"", np.uint8)
_NETWORKED = re.compile("nfs|cifs|smb|lustre|gpfs|beegfs|ceph|weka|panfs|fuse|9p|virtiofs")


class AppendOnlyFile:
    """An open file that only grows, and a map of it.

    Writers that hold `lock_for_writing` open it as "r+" and `write`. Those that take no lock use "a+" and `append`.
    """

    def __init__(self, path: Path, mode: Literal["r", "r+", "a+"]) -> None:
        self.path = path
        if mode == "r+" and not path.exists():
            path.touch()
        self._file = io.FileIO(path, mode)
        weakref.finalize(self, self._file.close).atexit = False
        self.content: Array = _EMPTY
        """The file as it was at the last `remap`."""

    def fileno(self) -> int:
        return self._file.fileno()

    def size(self) -> int:
        return os.fstat(self.fileno()).st_size

    def remap(self) -> None:
        """Map the file again if it has grown. Batches that are under way keep the old map alive."""
        if self.size() > len(self.content):
            self.content = np.frombuffer(mmap.mmap(self.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def unmap_if_truncated(self) -> None:
        """Drop a map that reaches past the end of the file, as touching it there would kill the process."""
        if self.size() < len(self.content):
            self.content = _EMPTY

    def read(self, max_bytes: int) -> bytes:
        """Read on from where the last call stopped, without a map."""
        return self._file.read(max_bytes)

    def write(self, offset: int, pieces: Iterable[Array]) -> None:
        """Write the pieces end to end, over any part of a record that a killed writer left at `offset`."""
        self._file.seek(offset)
        for piece in pieces:
            rest = piece.data
            while rest:
                rest = rest[self._file.write(rest) :]

    def append(self, content: bytes | memoryview) -> int:
        """Add to the end in one write, and return the offset, which depends on the other writers."""
        if self._file.write(content) != len(content):
            raise OSError("the disk is full")
        return self._file.tell() - len(content)


@contextlib.contextmanager
def lock_for_writing(cells: AppendOnlyFile, index: AppendOnlyFile) -> Iterator[None]:
    """Keep other processes from writing. The system releases the lock of one that is killed."""
    if sys.platform == "linux" and index.path.is_relative_to("/proc"):  # no lock file can lie beside it
        import fcntl

        fcntl.flock(index, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(index, fcntl.LOCK_UN)
    else:
        import filelock

        lock = filelock.FileLock(index.path.with_suffix(".lock"))
        # On NFS a lock refreshes only its own file. Opening another fetches its size, and closing it sends what
        # was written.
        with (
            lock.acquire(_LOCK_TIMEOUT, poll_interval=0.002),
            io.FileIO(index.path, "r+"),
            io.FileIO(cells.path, "r+"),
        ):
            yield


def is_networked(path: Path) -> bool:
    """Whether other machines may write to this path. Locks do not always reach those, as on a mount with `nolock`."""
    import psutil

    path = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return (
        innermost is None or bool(_NETWORKED.match(innermost.fstype)) or "remote" in innermost.opts.split(",")
    )


def get_cache_paths(folder: Path, key: str) -> list[Path]:
    """Return the paths of a row cache's cells, index and journal."""
    return [folder / f"rows-v{_CACHE_VERSION}-{key}.{kind}" for kind in ("cells", "index", "files")]


class ScratchFiles:
    """Empty files that last as long as this object. A fork or a pickle of it leads to the same ones.

    On Linux they are memory that goes with its last user, even after a kill. Elsewhere they are temporary
    files. A kill leaves those, and so does Windows if they are open at exit, so the next process removes them.
    """

    def __init__(self, count: int) -> None:
        self._token = f"feedline-{secrets.token_hex(8)}"
        if IN_MEMORY:
            files = [os.memfd_create(self._token) for _ in range(count)]
            for file in files:
                weakref.finalize(self, os.close, file).atexit = False
            self.paths = [Path(os.path.realpath("/proc/self"), "fd", str(file)) for file in files]
        else:
            machine = f"feedline-{hash_key(platform.node()) % 2**32:08x}"  # the folder may be shared
            _remove_abandoned(machine)
            folder = Path(tempfile.mkdtemp(prefix=f"{machine}-{os.getpid()}-{self._token}"))
            weakref.finalize(self, _remove_if_owner, folder, os.getpid())
            self.paths = [folder / str(number) for number in range(count)]
            for path in self.paths:
                path.touch()

    @classmethod
    def share(cls, count: int, note: Path) -> "ScratchFiles":
        """Return the files that another process has noted in the file `note`, or else new ones, and note them.

        Each process holds the memory for itself, so it lasts as long as any of them does.
        """
        import filelock

        files = cls(count)
        if IN_MEMORY:
            with contextlib.suppress(OSError), filelock.FileLock(note.with_name("lock"), _LOCK_TIMEOUT):
                with contextlib.suppress(OSError, ValueError):  # there is no note, or its process has ended
                    files._adopt(*note.read_text().split())
                note.write_text(" ".join([files._token, *map(str, files.paths)]))
                weakref.finalize(files, _remove_note, note, note.read_text())
        return files

    def _adopt(self, token: str = "", *paths: str) -> None:
        """Let these files' descriptors lead to another process's files, if those are still the ones with this token."""
        with contextlib.ExitStack() as opened:
            theirs = [
                opened.enter_context(io.FileIO(path, "r+")).fileno()
                for path in paths
                if _is_memory(path, token)
            ]
            if len(theirs) == len(self.paths) and all(
                _is_memory(f"/proc/self/fd/{file}", token) for file in theirs
            ):
                for file, path in zip(theirs, self.paths, strict=True):
                    os.dup2(file, int(path.name), inheritable=False)
                self._token = token

    def is_reachable(self) -> bool:
        """Whether the files can be used here: not on another machine, nor once their owner has ended."""
        try:  # paths under /proc may by now mean other files
            return all(
                self._token in os.path.realpath(path) and os.access(path, os.W_OK) for path in self.paths
            )
        except OSError:
            return False


def _is_memory(path: str, token: str) -> bool:
    return os.readlink(path).startswith(f"/memfd:{token} ")


def _remove_note(note: Path, text: str) -> None:
    with contextlib.suppress(OSError):
        if note.read_text() == text and f"/proc/{os.getpid()}/" in text:  # not a later rank's, nor in a fork
            note.unlink()


def _remove_abandoned(machine: str) -> None:
    """Remove the temporary folders of this machine's dead processes."""
    import psutil

    for folder in Path(tempfile.gettempdir()).glob(f"{machine}-*-feedline-*"):
        with contextlib.suppress(ValueError):
            if not psutil.pid_exists(int(folder.name.split("-")[2])):
                shutil.rmtree(folder, ignore_errors=True)


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
