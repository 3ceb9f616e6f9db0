"""Where a cache is kept, and how much room it gets."""

import functools
import hashlib
import importlib.metadata
import itertools
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from feedline.core.atomic import make_private_folder
from feedline.core.keys import key_of
from feedline.core.machine import free_memory, local_ranks
from feedline.dataset.cache.inputs import Inputs
from feedline.dataset.calls import Call
from feedline.dataset.fingerprint import Fingerprint, OpaqueError
from feedline.formats.cache.growing import paths_in
from feedline.formats.cache.journal import find_changed_file
from feedline.formats.cache.store import Store
from feedline.formats.scratch import ScratchFiles
from feedline.plan.source import Source

_FILES_IN_A_STORE = 3


class Backend(ABC):
    def __init__(self, source: Source, inputs: Inputs) -> None:
        self._source, self.inputs = source, inputs
        self._stores: dict[tuple[int, str], Store] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stores": {}}

    @abstractmethod
    def find_store(self) -> Callable[[], Store]:
        """Look at all that the rows depend on, and return what opens the store that is right for it now."""

    def _once_a_process(self, key: str, open_store: Callable[[], Store]) -> Callable[[], Store]:
        """Forks would share file positions and locks."""
        stores = self._stores
        return lambda: stores.get(mine := (os.getpid(), key)) or stores.setdefault(mine, open_store())


class InMemory(Backend):
    """It holds the rows of one fingerprint. After an edit, the old ones go with their last reader."""

    def __init__(self, source: Source, calls: Sequence[Call], max_bytes: int | None) -> None:
        super().__init__(source, Inputs(source, calls, allows_opaque=True))
        self._max_bytes = free_memory() // 2 // local_ranks() if max_bytes is None else max_bytes
        self._files, self._digest = ScratchFiles(_FILES_IN_A_STORE), ""
        self._is_copy = False

    def __str__(self) -> str:
        return "in memory"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_is_copy": True}

    def find_store(self) -> Callable[[], Store]:
        digest, files = self.inputs.fingerprint().digest, self._files
        if not files.reachable() or self._digest not in ("", digest) or find_changed_file(files.paths[-1]):
            self._files, self._stores = ScratchFiles(_FILES_IN_A_STORE), {}
            if self._is_copy:  # there may be a worker for each CPU, and each now has a cache to itself
                self._max_bytes = min(self._max_bytes, free_memory() // 2 // (os.cpu_count() or 1))
        self._digest = digest
        return self._once_a_process(digest, functools.partial(self._open, self._files))

    def _open(self, files: ScratchFiles) -> Store:
        if not files.reachable():  # this is a fork that has outlived their owner
            self._files = files = ScratchFiles(_FILES_IN_A_STORE)
        return Store(files.paths, self._source.columns, len(self._source), self._max_bytes, None)


class InFolder(Backend):
    """The files are named by a fingerprint of the calls, the tables and the libraries, and by a serial number.

    The number goes up when a file that the rows were computed from has changed. Other processes may still be
    reading the old rows, so those are left as they are.
    """

    def __init__(self, source: Source, calls: Sequence[Call], folder: Path, max_bytes: int | None) -> None:
        super().__init__(source, Inputs(source, calls, allows_opaque=False))
        self._folder, self._max_bytes = folder, max_bytes

    def __str__(self) -> str:
        return f"in {self._folder}"

    def find_store(self) -> Callable[[], Store]:
        try:
            calls = self.inputs.fingerprint().digest
            if self.inputs.reads_natively:
                raise OpaqueError(
                    "a step reads files that Python does not open, as cv2.imread does. Open them in Python, as in "
                    "cv2.imdecode(np.fromfile(path, np.uint8), flags)"
                )
        except OpaqueError as error:
            raise ValueError(
                f"A cache in a folder could give stale rows in a later run: {error}. Or cache in memory, or "
                "save the rows with fl.write_mindrecord"
            ) from error
        tables = [(table.identity(), len(table)) for table in self._source.tables()]
        digest = Fingerprint([calls, tables, self._source.columns, _describe_libraries()]).digest
        key = next(filter(self._is_usable, (f"{digest[:32]}-{number}" for number in itertools.count())))
        return self._once_a_process(key, functools.partial(self._open, key))

    def _is_usable(self, key: str) -> bool:
        _, index, journal = paths_in(self._folder, key)
        has_rows = index.exists()  # asked first, since another process creates the journal before it
        return not find_changed_file(journal) if journal.exists() else not has_rows

    def _open(self, key: str) -> Store:
        paths, max_bytes = paths_in(self._folder, key), self._max_bytes
        try:
            make_private_folder(self._folder)
            if max_bytes is None:  # ranks and runs fill the same files, and so share this
                held = sum(path.stat().st_size for path in paths if path.exists())
                max_bytes = (shutil.disk_usage(self._folder).free + held) // 2
            return Store(paths, self._source.columns, len(self._source), max_bytes, key_of(key))
        except OSError as error:
            raise OSError(
                f"The cache cannot be kept in {self._folder} ({error}). Choose a folder that can be written to"
            ) from error


@functools.cache
def _describe_libraries() -> list[str]:
    """The code that pixels depend on. feedline's is hashed, since a checkout changes under one version number."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return [digest.hexdigest(), *map(importlib.metadata.version, ("pillow", "simplejpeg"))]
