"""Where the entry points of JPEG files are kept: in memory or in a folder, and shared either way."""

import os
import threading
from pathlib import Path
from typing import Any

from feedline.formats.jpeg.store import Store
from feedline.formats.shared import ScratchFiles

MOST_IN_MEMORY = 256 * 2**20

# A new layout of either file, or a new rule for where entry points lie, is a new version.
_NAMES = "jpeg-seek-v1.keys", "jpeg-seek-v1.entries"


class SeekIndex:
    """Threads share one index. So do the processes of a machine that unpickle it, and all users of a folder.

    One in memory holds nothing until it is used or pickled.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        self._scratch: ScratchFiles | None = None
        # Both by process, since forks would share file positions and locks.
        self._stores: dict[int, Store] = {}
        self._locks: dict[int, threading.Lock] = {}
        if self.folder:
            self.store()  # a folder that cannot be used is an error now

    def __getstate__(self) -> dict[str, Any]:
        self.store()
        return self.__dict__ | {"_stores": {}, "_locks": {}}

    def store(self) -> Store:
        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()):
            if process not in self._stores:
                self._stores[process] = self._in_folder(self.folder) if self.folder else self._in_memory()
            return self._stores[process]

    def describe(self) -> str:
        store = self.store()
        place = f"in {self.folder}" if self.folder else f"in memory (up to {MOST_IN_MEMORY >> 20} MiB)"
        state = "" if store.growing else "; it cannot grow, so other files are decoded in full"
        return f"seek index {place}: {store.count():,} files, {store.size() / 2**20:,.1f} MiB{state}"

    @staticmethod
    def _in_folder(folder: Path) -> Store:
        keys, entries = (folder / name for name in _NAMES)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return Store(keys, entries, None)
        except OSError as error:
            problem = f"a seek index cannot be kept in {folder} ({error.strerror})"
            raise type(error)(f"{problem}. Give a folder that can be written, or True for memory.") from error

    def _in_memory(self) -> Store:
        if not (self._scratch and self._scratch.reachable()):
            self._scratch = ScratchFiles(2)
        keys, entries = self._scratch.paths
        return Store(keys, entries, MOST_IN_MEMORY)
