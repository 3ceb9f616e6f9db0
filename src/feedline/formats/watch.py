"""Noticing that a mapped file was overwritten, before its map gives other bytes or kills the process."""

import ctypes
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from feedline import kernels
from feedline.batch.deferred import Spans
from feedline.core.errors import FileChanged
from feedline.core.spec import Array

_HAS_STATX = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "statx")
_FEW = 8  # files, which are asked about in less time than it takes to get the GIL back


@dataclass
class Version:
    """A file as it was found. Copies that keep the time are equal, as on the machines of a cluster."""

    path: Path
    size: int
    modified: int
    inode: int = field(compare=False)

    @classmethod
    def of(cls, path: Path) -> "Version":
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns, status.st_ino)

    def now(self) -> "Version | None":
        try:
            return self.of(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def is_overwritten(self) -> bool:
        """Deleting a file, or renaming another over it, does its map no harm."""
        return (now := self.now()) is not None and now != self and now.inode == self.inode


class MapWatch:
    """The mapped files of one table. `starts` has the first row of each, and None stands for no file."""

    def __init__(self, files: Sequence[Version | None], starts: Array) -> None:
        if not 0 < len(files) <= len(starts):
            raise IndexError(f"{len(starts)} starts for {len(files)} files")
        self._files, self._starts = files, starts
        self._paths = Spans.joined([os.fsencode(file.path if file else "") + b"\0" for file in files])
        self._sizes = np.array([file.size if file else 0 for file in files], np.int64)
        self._times = np.array([file.modified if file else 0 for file in files], np.int64)

    def __reduce__(self) -> tuple[object, ...]:
        return MapWatch, (self._files, self._starts)  # addresses mean nothing in another process

    def check(self, indices: Array) -> None:
        """Raise `FileChanged` if a file that holds any of these rows was overwritten."""
        for number in self._suspects(indices):
            if (file := self._files[number]) and file.is_overwritten():
                raise FileChanged(str(file.path))

    def _suspects(self, indices: Array) -> list[int]:
        """`os.stat` would give up the GIL for every file."""
        if not _HAS_STATX:
            return [*set((np.searchsorted(self._starts, indices, side="right") - 1).tolist())]
        files = kernels.storage.files
        out = files.room_for(len(self._files))
        differing = files.of_few if len(self._files) <= _FEW else files.of_many
        indices = np.require(indices, np.int64, ["C", "W"])
        count = differing(self._paths.addresses, self._sizes, self._times, self._starts, indices, out)
        return [*out[:count].tolist()]
