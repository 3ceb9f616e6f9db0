"""Where the entry points of JPEG files are kept: in memory or in a folder, and shared either way."""

import os
import secrets
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from feedline.formats.jpeg.store import Store

MOST_IN_MEMORY = 256 * 2**20

_NAMES = (
    "jpeg-seek-v1.keys",
    "jpeg-seek-v1.entries",
)  # a new layout of either, or of an entry, is a new version
_HAS_MEMORY_FILES = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")


class SeekIndex:
    """Threads share one index. So do the processes of a machine, by fork or pickle, and all users of a folder."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        self._token = f"feedline-{secrets.token_hex(8)}"
        self._stores: dict[int, Store] = {}
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._paths = [str(self.folder / name) for name in _NAMES]
            self.store()  # a folder that cannot be used is an error now
        else:
            self._paths = self._temporary_files()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_stores": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if not self._reachable():  # its owner has ended, or is on another machine
            SeekIndex.__init__(self, self.folder)
        self.store()

    def store(self) -> Store:
        """This process's own, since forks would share file positions and locks."""
        process = os.getpid()
        if process not in self._stores:
            if not (self.folder or self._reachable()):
                self._paths = self._temporary_files()
            keys, entries = self._paths
            self._stores.setdefault(process, Store(keys, entries, None if self.folder else MOST_IN_MEMORY))
        return self._stores[process]

    def describe(self) -> str:
        store = self.store()
        place = f"in {self.folder}" if self.folder else f"in memory (up to {MOST_IN_MEMORY >> 20} MiB)"
        state = "" if store.growing else "; it cannot grow, so other files are decoded in full"
        return f"seek index {place}: {store.count():,} files, {store.size() / 2**20:,.1f} MiB{state}"

    def _temporary_files(self) -> list[str]:
        """On Linux they are memory that goes with its last user, even after a kill."""
        if _HAS_MEMORY_FILES:
            files = [os.memfd_create(self._token) for _ in _NAMES]
            for file in files:
                weakref.finalize(self, os.close, file)
            return [f"{os.path.realpath('/proc/self')}/fd/{file}" for file in files]
        folder = Path(tempfile.mkdtemp(prefix=self._token))
        weakref.finalize(self, _remove, folder, os.getpid(), self._stores)
        for name in _NAMES:
            (folder / name).touch()
        return [str(folder / name) for name in _NAMES]

    def _reachable(self) -> bool:
        """Whether the paths lead to our files. Those under /proc come to mean others when their owner ends."""
        try:
            return all(
                (self.folder or self._token in os.path.realpath(path)) and os.access(path, os.W_OK)
                for path in self._paths
            )
        except OSError:
            return False


def _remove(folder: Path, owner: int, stores: dict[int, Store]) -> None:
    if os.getpid() == owner:
        stores.clear()  # Windows removes no file that is open
        shutil.rmtree(folder, ignore_errors=True)
