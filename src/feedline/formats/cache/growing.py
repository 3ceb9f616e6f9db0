"""The two files of a cache, as one process holds them: `cells`, and an `index` of their records.

Both only grow, by plain writes under a lock: a write through a map would meet a full disk with SIGBUS. Cells
are written before their records, so a kill leaves at worst cells that nothing points to, and part of a record,
which the next writer covers.
"""

import contextlib
import io
import mmap
import os
import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
import numpy as np
import psutil

from feedline.core.spec import Array

VERSION = 1
_PATIENCE = 10.0
_NETWORKED = re.compile("nfs|cifs|smb|lustre|gpfs|beegfs|ceph|weka|panfs|fuse|9p|virtiofs")


def paths_in(folder: Path, key: str) -> list[Path]:
    return [folder / f"rows-v{VERSION}-{key}.{kind}" for kind in ("cells", "index", "files")]


def is_networked(path: Path) -> bool:
    """Whether other machines may write it. Locks do not always reach those, as on a mount with `nolock`."""
    path = path.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)]
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return mount is None or bool(_NETWORKED.match(mount.fstype)) or "remote" in mount.opts.split(",")


class GrowingFile:
    def __init__(self, path: Path, writable: bool) -> None:
        self.path = path
        if writable and not path.exists():
            path.touch()
        self._file = io.FileIO(path, "r+" if writable else "r")
        weakref.finalize(self, self._file.close).atexit = False
        self.content: Array = np.frombuffer(b"", np.uint8)
        """What there was at the last `remap`."""

    def fileno(self) -> int:
        return self._file.fileno()

    def size(self) -> int:
        return os.fstat(self.fileno()).st_size

    def remap(self) -> None:
        """Batches that are under way keep the old map alive."""
        if self.size() > len(self.content):
            self.content = np.frombuffer(mmap.mmap(self.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def write(self, offset: int, pieces: Iterable[Array]) -> None:
        self._file.seek(offset)
        for piece in pieces:
            rest = piece.data
            while rest:
                rest = rest[self._file.write(rest) :]


@contextlib.contextmanager
def writing(cells: GrowingFile, index: GrowingFile) -> Iterator[None]:
    """Keep other processes from writing. The system lets go for one that is killed."""
    if sys.platform == "linux" and index.path.is_relative_to("/proc"):  # no lock file can lie beside it
        import fcntl

        fcntl.flock(index, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(index, fcntl.LOCK_UN)
    else:
        lock = filelock.FileLock(index.path.with_suffix(".lock"))
        # On NFS a lock refreshes only its own file. Opening another fetches its size, and closing it sends what
        # was written.
        with (
            lock.acquire(_PATIENCE, poll_interval=0.002),
            io.FileIO(index.path, "r+"),
            io.FileIO(cells.path, "r+"),
        ):
            yield
