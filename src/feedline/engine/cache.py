"""`Dataset.cache`: a source that keeps what another has computed."""

import contextlib
import functools
import hashlib
import importlib.metadata
import itertools
import os
import shutil
import time
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from feedline.batch.column import Column, merge_columns
from feedline.batch.context import BatchContext, hash_key
from feedline.batch.user_values import refuse_dicts
from feedline.core import checks
from feedline.core.errors import refuse_url
from feedline.core.files import FileReads, is_recording, make_private_folder, note_stamps, record_reads
from feedline.core.machine import count_local_ranks, free_memory
from feedline.core.spec import Array
from feedline.core.threads import Lock, drain
from feedline.engine.identity import KEYS, Call, Fingerprint, OpaqueError, ValuePath, VolatileState
from feedline.engine.probe import Probe
from feedline.engine.source import Options, Reader, RemoteFile, Source, load_columns
from feedline.engine.wrappers import Wrapper
from feedline.io.append_log import ScratchFiles, get_cache_paths
from feedline.io.cache import CellStore, find_changed_file, read_stamps

_TRIAL_ROWS = 3
_MAX_COST_ALWAYS_CHECKED = 4000
"""In the units of `Fingerprint.cost`, which are a few microseconds each."""
_CHECK_INTERVAL_RATIO = 10
_FILES_IN_A_STORE = 3
_MAX_UNCHECKED_BYTES = 256 << 20
_SHORT_JOURNAL_BYTES = 16 << 10
_LruCache = type(functools.cache(print))


def make_cache(
    source: Source, calls: Sequence[Call], folder: str | os.PathLike[str] | None, max_bytes: int | None
) -> Source:
    """Wrap a source in a cache, in `folder` or else in memory. `calls` are those that made the source."""
    refuse_dicts(source.columns)
    if max_bytes is not None:
        max_bytes = checks.require_int("max_bytes", max_bytes)
    if random := source.find_random():
        raise ValueError(
            f"Put cache() before the random steps, or every epoch would get the same draws. It follows {random}"
        )
    if folder is None:
        memory = _MemoryBackend(source, calls, max_bytes)
        memory.inputs.find_volatile_state()
        return Cached(source, memory)
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a str or a Path, not {folder!r}")
    refuse_url(folder)
    if not os.fspath(folder):
        raise ValueError(f"folder must be a path on this machine, or None for memory, not {folder!r}")
    backend = _FolderBackend(source, calls, Path(folder).expanduser().absolute(), max_bytes)
    open_store = backend.choose_store()
    open_store()  # so that steps which cannot be hashed, or a folder that cannot be used, raise now
    return Cached(source, backend)


class Cached(Wrapper):
    """A source whose rows are stored when they are first read, and then read from the store."""

    def __init__(self, source: Source, backend: "_Backend") -> None:
        super().__init__(source)
        self.backend = backend

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        # Whoever reads a row later must get the same bits, whatever was fused when it was stored.
        return _CachedReader(self, names, replace(options, exact=True))

    def remote_files(self, names: Sequence[str], indices: Array) -> list[RemoteFile]:
        return []  # the rows may be here already


class _CachedReader:
    """Reads what the store has, and computes and stores the rest. It stops doing so if the steps' inputs change."""

    def __init__(self, cache: Cached, names: Sequence[str], options: Options) -> None:
        self._cache, self._names = cache, tuple(names)
        self._detector = _MutationDetector(cache.backend.inputs) if cache.source.runs_python else None
        self._get_store = cache.backend.choose_store()
        self._get_reader = functools.cache(functools.partial(cache.source.reader, options=options))
        self._is_bypassed = False
        self._seed, self._epoch = -1, -1
        self._unchecked: deque[tuple[Array, dict[str, Column]]] = deque()
        """Computed rows, which are stored once the detector has found no edit."""
        self._file_checks = _Throttle()
        self._journal_offset = 0

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        store = self._get_store()
        with context.timer("cache"):
            if (self._seed, self._epoch) != (context.seed, context.epoch):
                self._begin_pass(store, context)
            columns = self._read(store, context)
        if is_recording():  # by a later cache, whose rows depend on the files behind this one too
            stamps, end = read_stamps(store.journal, self._journal_offset)
            note_stamps(stamps)
            self._journal_offset = end
        return columns

    def _begin_pass(self, store: CellStore, context: BatchContext) -> None:
        """Check for edits when the seed or epoch changes.

        `ds[i]` keeps one reader and has a new seed for each call, so it checks as often as is cheap.
        """
        if self._detector and (context.epoch != self._epoch or self._detector.is_due):
            self._store_unless_edited(store)
        if len(context) == 1 and self._seed not in (-1, context.seed) and self._file_checks.is_due:
            with self._file_checks.timing_check(is_cheap=store.journal.stat().st_size < _SHORT_JOURNAL_BYTES):
                self._bypass_if_edited(find_changed_file(store.journal))
        self._seed, self._epoch = context.seed, context.epoch

    def _read(self, store: CellStore, context: BatchContext) -> dict[str, Column]:
        if self._is_bypassed:
            context.counts["rows not in the cache"] += len(context)
            return self._get_reader(self._names)(context)
        columns = {name: column for name in self._names if (column := store.get(name, context.indices))}
        if len(columns) == len(self._names):
            context.counts["rows from the cache"] += len(context)
            return columns
        columns |= self._fill_in(store, [name for name in self._names if name not in columns], context)
        return {name: columns[name] for name in self._names}

    def _fill_in(self, store: CellStore, names: Sequence[str], context: BatchContext) -> dict[str, Column]:
        """Read columns of which some rows are not stored.

        The absent ones are computed in one go, since a step or a source may give several columns at once.
        """
        is_stored = {name: store.has_rows(name, context.indices) for name in names}
        lacking = tuple(name for name in names if not is_stored[name].all())
        is_complete = np.logical_and.reduce([*is_stored.values()])
        present, absent = np.flatnonzero(is_complete), np.flatnonzero(~is_complete)
        computed = self._compute(store, lacking, context.take(absent)) if lacking else {}
        columns = {}
        for name in names:
            parts = [(absent, computed[name])] if name in lacking else []
            if len(rows := present if name in lacking else np.arange(len(context))):
                if (stored := store.get(name, context.indices[rows])) is None:  # another machine overwrote it
                    context.counts["rows not in the cache"] += len(context)
                    return self._compute(store, tuple(names), context)
                parts.append((rows, stored))
            with context.error_context():
                columns[name] = merge_columns(parts, context.buffers)
        context.counts.update({"rows from the cache": len(present), "rows not in the cache": len(absent)})
        return columns

    def _compute(self, store: CellStore, names: tuple[str, ...], context: BatchContext) -> dict[str, Column]:
        """Read rows from the source, and queue them to be stored if there is space."""
        if not store.growing:
            return load_columns(self._get_reader(names), context)
        with record_reads(store.reads):
            columns = load_columns(self._get_reader(names), context)
        self._unchecked.append((context.indices, columns))
        if not self._detector or self._detector.is_due or self._must_check_now(store, names):
            self._store_unless_edited(store)
        # Another thread may still be storing them, so no later step may edit them in place.
        return {name: replace(column, owned=False) for name, column in columns.items()}

    def _must_check_now(self, store: CellStore, names: tuple[str, ...]) -> bool:
        """Whether the unchecked rows take too much memory, or are the last that the cache lacks."""
        unchecked = self._unchecked.copy()
        size = sum(_count_bytes(column) for _, columns in unchecked for column in columns.values())
        rows = store.count(names) + sum(len(indices) for indices, _ in unchecked)
        return size > _MAX_UNCHECKED_BYTES or rows >= len(self._cache)

    def _store_unless_edited(self, store: CellStore) -> None:
        computed = drain(self._unchecked)  # before the check, which vouches for no later rows
        if self._detector and not self._is_bypassed:
            self._bypass_if_edited(self._detector.find_mutation())
        if not self._is_bypassed:
            for indices, columns in computed:
                store.add(indices, columns)

    def _bypass_if_edited(self, edited: str | None) -> None:
        """Stop using the store, with a warning, if `edited` names a value or a file.

        Moving to other files instead would start a set for each value of something like a step count.
        """
        if edited and not self._is_bypassed:
            self._is_bypassed = True
            warnings.warn(
                f"The cache {self._cache.backend} is set aside, and its rows are computed each time: they may depend "
                f"on {edited}, which was edited while it was in use. Make a new Loader after such an edit, or give "
                "the step only the values that it needs",
                stacklevel=1,
            )

    def explain(self) -> list[str]:
        if not self._names:
            return []
        store = self._get_store()
        rows = f"{store.count(self._names):,} of {len(self._cache):,} rows"
        size = f"{store.size() / 2**20:,.1f} of at most {store.max_bytes / 2**20:,.1f} MiB"
        return [
            *self._get_reader(self._names).explain(),
            f"cached {self._cache.backend}: {', '.join(self._names)}; {rows}, {size}",
        ]


def _count_bytes(column: Column) -> int:
    rows = column.values if isinstance(column.values, list) else [column.values]
    return sum(len(row) if isinstance(row, str | bytes) else getattr(row, "nbytes", 0) for row in rows)


class _Backend(ABC):
    """Where a cache's rows are kept."""

    def __init__(self, source: Source, inputs: "_Inputs") -> None:
        self._source, self.inputs = source, inputs
        self._stores: dict[tuple[int, str], CellStore] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stores": {}}

    @abstractmethod
    def choose_store(self) -> Callable[[], CellStore]:
        """Hash all that the rows depend on, and return a function that opens the store for those inputs."""

    def _open_per_process(self, key: str, open_store: Callable[[], CellStore]) -> Callable[[], CellStore]:
        """Wrap `open_store` so that it runs once in each process. Forks would share file positions and locks."""
        stores = self._stores

        def get_store() -> CellStore:
            process_key = os.getpid(), key
            return stores.get(process_key) or stores.setdefault(process_key, open_store())

        return get_store


class _MemoryBackend(_Backend):
    """Keeps the rows of one fingerprint in memory. After an edit, the old ones go with their last reader."""

    def __init__(self, source: Source, calls: Sequence[Call], max_bytes: int | None) -> None:
        super().__init__(source, _Inputs(source, calls, allows_opaque=True))
        self._max_bytes = free_memory() // 2 // count_local_ranks() if max_bytes is None else max_bytes
        self._files, self._digest = ScratchFiles(_FILES_IN_A_STORE), ""
        self._is_copy = False

    def __str__(self) -> str:
        return "in memory"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_is_copy": True}

    def choose_store(self) -> Callable[[], CellStore]:
        digest, files = self.inputs.fingerprint().digest, self._files
        if not files.is_reachable() or self._digest not in ("", digest) or find_changed_file(files.paths[-1]):
            self._files, self._stores = ScratchFiles(_FILES_IN_A_STORE), {}
            if self._is_copy:  # there may be a worker for each CPU, and each now has a cache to itself
                self._max_bytes = min(self._max_bytes, free_memory() // 2 // (os.cpu_count() or 1))
        self._digest = digest
        return self._open_per_process(digest, functools.partial(self._open, self._files))

    def _open(self, files: ScratchFiles) -> CellStore:
        if not files.is_reachable():  # this is a fork that has outlived their owner
            self._files = files = ScratchFiles(_FILES_IN_A_STORE)
        return CellStore(files.paths, self._source.columns, len(self._source), self._max_bytes, None)


class _FolderBackend(_Backend):
    """Keeps rows in a folder, for other ranks and later runs.

    The files are named by a fingerprint of the calls, the tables and the libraries, and by a serial number.
    The number goes up when a file that the rows were computed from has changed. Other processes may still be
    reading the old rows, so those are left as they are.
    """

    def __init__(self, source: Source, calls: Sequence[Call], folder: Path, max_bytes: int | None) -> None:
        super().__init__(source, _Inputs(source, calls, allows_opaque=False))
        self._folder, self._max_bytes = folder, max_bytes

    def __str__(self) -> str:
        return f"in {self._folder}"

    def choose_store(self) -> Callable[[], CellStore]:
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
        return self._open_per_process(key, functools.partial(self._open, key))

    def _is_usable(self, key: str) -> bool:
        """Whether the store with this key is new, or none of the files behind its rows has changed."""
        _, index, journal = get_cache_paths(self._folder, key)
        has_rows = index.exists()  # asked first, since another process creates the journal before it
        return not find_changed_file(journal) if journal.exists() else not has_rows

    def _open(self, key: str) -> CellStore:
        paths, max_bytes = get_cache_paths(self._folder, key), self._max_bytes
        try:
            make_private_folder(self._folder)
            if max_bytes is None:  # ranks and runs fill the same files, and so share this
                stored_bytes = sum(path.stat().st_size for path in paths if path.exists())
                max_bytes = (shutil.disk_usage(self._folder).free + stored_bytes) // 2
            return CellStore(paths, self._source.columns, len(self._source), max_bytes, hash_key(key))
        except OSError as error:
            raise OSError(
                f"The cache cannot be kept in {self._folder} ({error}). Choose a folder that can be written to"
            ) from error


@functools.cache
def _describe_libraries() -> list[str]:
    """Identify the code that pixels depend on. Ours is hashed, since a checkout changes under one version number."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return [digest.hexdigest(), *map(importlib.metadata.version, ("pillow", "simplejpeg"))]


class _Inputs:
    """The calls that made the rows of a cache, with all that their functions refer to."""

    def __init__(self, source: Source, calls: Sequence[Call], *, allows_opaque: bool) -> None:
        self._source, self._calls, self._allows_opaque = source, calls, allows_opaque
        self._volatile: VolatileState | None = None
        self._lock = Lock()
        self.reads_natively = False
        """Whether the steps read files that Python does not open, as `cv2.imread` does."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process imports users' modules afresh, and must look for itself.
        return functools.partial(_Inputs, allows_opaque=self._allows_opaque), (self._source, self._calls)

    def fingerprint(self, *, skips_rows: bool = False) -> Fingerprint:
        return self._hash(self.find_volatile_state(), skips_rows)

    def find_volatile_state(self) -> VolatileState:
        """Find what users' steps change by running. The first call computes a few rows."""
        with self._lock:
            if self._volatile is None:
                self._volatile = self._run_trial() if self._source.runs_python else VolatileState()
            return self._volatile

    def _hash(self, volatile: VolatileState, skips_rows: bool = True) -> Fingerprint:
        return Fingerprint(self._calls, volatile, allows_opaque=self._allows_opaque, skips_rows=skips_rows)

    def _run_trial(self) -> VolatileState:
        """Compute a few rows, to tell what the steps change by running from what the user edits later."""
        probe, volatile = Probe(self._source, list(self._source.columns)), VolatileState()
        native_reads = []
        before = None
        for row in range(_TRIAL_ROWS if len(self._source) else 0):
            reads = FileReads(counts_native_reads=True)
            # A bad row is reported when it is asked for.
            with contextlib.suppress(Exception), record_reads(reads):
                probe.load([row % len(self._source)])
            native_reads.append(reads.has_native_reads)
            if before:  # the first row may load a model or a table, which then counts
                _mark_changes_volatile(before, self._hash(volatile), volatile)
            before = self._hash(volatile)
        self.reads_natively = bool(native_reads) and all(native_reads)
        for value, _, _ in before.parts.values() if before else ():
            if isinstance(value, _LruCache):
                value.cache_clear()  # so that a file which it has read is read again, and is seen
        return volatile


def _mark_changes_volatile(before: Fingerprint, after: Fingerprint, volatile: VolatileState) -> None:
    """Add to `volatile` the innermost values that differ between two fingerprints."""
    changed = _list_changes(before, after)
    parents = {path[:-1] for path in changed}
    for path in changed:
        value, _, length = before.parts[path]
        is_resized = length != after.parts[path][2]
        if isinstance(value, dict):
            if is_resized and type(value) is dict:
                volatile.growing_dicts.setdefault(path, list(value)[:length])
        elif (is_resized or path not in parents) and KEYS not in path:
            volatile.values.add(path)


def _list_changes(before: Fingerprint, after: Fingerprint) -> list[ValuePath]:
    shared = (path for path in before.parts if path in after.parts)
    return [path for path in shared if before.parts[path][1] != after.parts[path][1]]


class _Throttle:
    """Spaces out a check that is slow, so that it takes about a tenth of the time at most."""

    def __init__(self) -> None:
        self._next_check = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_check

    @contextlib.contextmanager
    def timing_check(self, *, is_cheap: bool) -> Iterator[None]:
        began = time.monotonic()
        yield
        seconds = time.monotonic() - began
        self._next_check = 0.0 if is_cheap else began + seconds * _CHECK_INTERVAL_RATIO


class _MutationDetector(_Throttle):
    """Tells one reader whether the values that its steps refer to are still those that it began with."""

    def __init__(self, inputs: _Inputs) -> None:
        super().__init__()
        self._inputs, self._first = inputs, inputs.fingerprint(skips_rows=True)

    def find_mutation(self) -> str | None:
        """Hash the values again, and return the name of one that has changed, if any has."""
        with self.timing_check(is_cheap=self._first.cost <= _MAX_COST_ALWAYS_CHECKED):
            now = self._inputs.fingerprint(skips_rows=True)
        if now.digest == self._first.digest:
            return None
        path = max(_list_changes(self._first, now), key=len)
        names = [label for label in path if isinstance(label, str) and label not in ("operations", "lambd")]
        return ".".join(names) or "a value"
