"""Where a cache is kept, and how much room it gets.

Each backend's `opener` gives what opens its store, and a watch for edits that would put that store out of date.
"""

import importlib.metadata
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from feedline.core.keys import key_of
from feedline.core.machine import free_memory, local_ranks
from feedline.dataset.cache.fingerprint import Fingerprinter
from feedline.dataset.cache.watch import Watch
from feedline.formats.cache.growing import paths_in
from feedline.formats.cache.store import Store
from feedline.formats.scratch import ScratchFiles
from feedline.plan.source import Source

_PIXELS_DEPEND_ON = ("feedline", "pillow", "simplejpeg")


class _Backend:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._stores: dict[tuple[int, str], Store] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stores": {}}

    def _once_a_process(self, key: str, opened: Callable[[], Store]) -> Callable[[], Store]:
        """Forks would share file positions and locks."""
        return lambda: self._stores.get(mine := (os.getpid(), key)) or self._stores.setdefault(mine, opened())


class InMemory(_Backend):
    def __init__(self, source: Source, max_bytes: int | None) -> None:
        super().__init__(source)
        self._files = ScratchFiles(2)
        self._max_bytes = free_memory() // 2 // local_ranks() if max_bytes is None else max_bytes

    def __str__(self) -> str:
        return "in memory"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._leave_unreachable_files()

    def opener(self) -> tuple[Callable[[], Store], Watch]:
        return self._once_a_process("", self._opened), Watch([], {})

    def _opened(self) -> Store:
        self._leave_unreachable_files()
        return Store(self._files.paths, self._source.columns, len(self._source), self._max_bytes, None)

    def _leave_unreachable_files(self) -> None:
        """On another machine there may be a worker for each CPU, and each then has a cache to itself."""
        if not self._files.reachable():
            self._files = ScratchFiles(2)
            self._max_bytes = min(self._max_bytes, free_memory() // 2 // (os.cpu_count() or 1))


class InFolder(_Backend):
    """The files are named by a fingerprint of all that the rows depend on, so none is ever out of date."""

    def __init__(self, source: Source, folder: Path, max_bytes: int | None) -> None:
        super().__init__(source)
        self._folder, self._max_bytes, self._fingerprinter = folder, max_bytes, Fingerprinter()
        self._versions = tuple(map(importlib.metadata.version, _PIXELS_DEPEND_ON))

    def __str__(self) -> str:
        return f"in {self._folder}"

    def opener(self) -> tuple[Callable[[], Store], Watch]:
        """Each reader looks again, or a function edited since would fill the files of the old one."""
        try:
            digest, watch = self._fingerprinter((self._versions, self._source.recipe()))
        except ValueError as error:
            raise ValueError(
                f"A cache in a folder could give stale rows in a later run: {error}. Cache in memory "
                "instead, or save the rows with fl.write_mindrecord"
            ) from error
        key = digest[:32]
        return self._once_a_process(key, lambda: self._opened(key)), watch

    def _opened(self, key: str) -> Store:
        paths, max_bytes = paths_in(self._folder, key), self._max_bytes
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if max_bytes is None:  # ranks and runs fill the same files, and so share this
                held = sum(path.stat().st_size for path in paths if path.exists())
                max_bytes = (shutil.disk_usage(self._folder).free + held) // 2
            return Store(paths, self._source.columns, len(self._source), max_bytes, key_of(key))
        except OSError as error:
            raise OSError(
                f"The cache cannot be kept in {self._folder} ({error}). Choose a folder that can be written to"
            ) from error
