"""`Dataset.cache`: a source that keeps what another has computed."""

import functools
import os
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from feedline.batch.column import Column, merge
from feedline.batch.samples import Samples
from feedline.batch.user_values import refuse_dicts
from feedline.core import checks
from feedline.core.file_reads import is_recording, note_stamps, recording
from feedline.core.parallel import drain
from feedline.core.spec import Array
from feedline.core.urls import refuse_url
from feedline.dataset.cache.backends import Backend, InFolder, InMemory
from feedline.dataset.cache.inputs import CheckBudget, EditMonitor
from feedline.dataset.calls import Call
from feedline.formats.cache.journal import find_changed_file, read_stamps
from feedline.formats.cache.store import Store
from feedline.plan.remote import RemoteFile
from feedline.plan.source import Options, Reader, Source, loaded
from feedline.plan.wrappers import Wrapper

_MAX_UNCHECKED_BYTES = 256 << 20
_SHORT_JOURNAL_BYTES = 16 << 10


def cached(
    source: Source, calls: Sequence[Call], folder: str | os.PathLike[str] | None, max_bytes: int | None
) -> Source:
    refuse_dicts(source.columns)
    if max_bytes is not None:
        max_bytes = checks.whole_number("max_bytes", max_bytes)
    if random := source.find_random():
        raise ValueError(
            f"Put cache() before the random steps, or every epoch would get the same draws. It follows {random}"
        )
    if folder is None:
        memory = InMemory(source, calls, max_bytes)
        memory.inputs.find_scratch()
        return Cached(source, memory)
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a str or a Path, not {folder!r}")
    refuse_url(folder)
    if not os.fspath(folder):
        raise ValueError(f"folder must be a path on this machine, or None for memory, not {folder!r}")
    backend = InFolder(source, calls, Path(folder).expanduser().absolute(), max_bytes)
    backend.find_store()()  # what cannot be told apart, or a folder that cannot be used, is an error now
    return Cached(source, backend)


class Cached(Wrapper):
    def __init__(self, source: Source, backend: Backend) -> None:
        super().__init__(source)
        self.backend = backend

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        # Whoever reads a row later must get the same bits, whatever was fused when it was stored.
        return _CachedReader(self, names, replace(options, exact=True))

    def remote_files(self, names: Sequence[str], indices: Array) -> list[RemoteFile]:
        return []  # the rows may be here already


class _CachedReader:
    def __init__(self, cache: Cached, names: Sequence[str], options: Options) -> None:
        self._cache, self._names = cache, tuple(names)
        self._monitor = EditMonitor(cache.backend.inputs) if cache.source.runs_python else None
        self._store = cache.backend.find_store()
        self._reader_of = functools.cache(functools.partial(cache.source.reader, options=options))
        self._is_outdated = False
        self._seed, self._epoch = -1, -1
        self._unchecked: deque[tuple[Array, dict[str, Column]]] = deque()
        """Computed rows, which are stored once the monitor has found no edit."""
        self._files_checks = CheckBudget()
        self._journal_passed_on = 0

    def __call__(self, samples: Samples) -> dict[str, Column]:
        store = self._store()
        with samples.timing("cache"):
            if (self._seed, self._epoch) != (samples.seed, samples.epoch):
                self._begin_pass(store, samples)
            columns = self._read(store, samples)
        if is_recording():  # by a later cache, whose rows depend on the files behind this one too
            stamps, end = read_stamps(store.journal, self._journal_passed_on)
            note_stamps(stamps)
            self._journal_passed_on = end
        return columns

    def _begin_pass(self, store: Store, samples: Samples) -> None:
        """`ds[i]` has one reader for good and a new seed for each call, so it looks again as often as is cheap."""
        if self._monitor and (samples.epoch != self._epoch or self._monitor.is_due):
            self._store_unless_edited(store)
        if len(samples) == 1 and self._seed not in (-1, samples.seed) and self._files_checks.is_due:
            with self._files_checks.spending(is_cheap=store.journal.stat().st_size < _SHORT_JOURNAL_BYTES):
                self._set_aside(find_changed_file(store.journal))
        self._seed, self._epoch = samples.seed, samples.epoch

    def _read(self, store: Store, samples: Samples) -> dict[str, Column]:
        if self._is_outdated:
            samples.counts["rows not in the cache"] += len(samples)
            return self._reader_of(self._names)(samples)
        columns = {name: found for name in self._names if (found := store.get(name, samples.indices))}
        if len(columns) == len(self._names):
            samples.counts["rows from the cache"] += len(samples)
            return columns
        columns |= self._completed(store, [name for name in self._names if name not in columns], samples)
        return {name: columns[name] for name in self._names}

    def _completed(self, store: Store, names: Sequence[str], samples: Samples) -> dict[str, Column]:
        """Compute what is absent in one go, since a step or a source may give several columns at once."""
        held = {name: store.holds(name, samples.indices) for name in names}
        lacking = tuple(name for name in names if not held[name].all())
        whole = np.logical_and.reduce([*held.values()])
        present, absent = np.flatnonzero(whole), np.flatnonzero(~whole)
        computed = self._computed(store, lacking, samples.take(absent)) if lacking else {}
        columns = {}
        for name in names:
            pieces = [(absent, computed[name])] if name in lacking else []
            if len(rows := present if name in lacking else np.arange(len(samples))):
                if (stored := store.get(name, samples.indices[rows])) is None:  # another machine overwrote it
                    samples.counts["rows not in the cache"] += len(samples)
                    return self._computed(store, tuple(names), samples)
                pieces.append((rows, stored))
            with samples.blaming():
                columns[name] = merge(pieces, samples.buffers)
        samples.counts.update({"rows from the cache": len(present), "rows not in the cache": len(absent)})
        return columns

    def _computed(self, store: Store, names: tuple[str, ...], samples: Samples) -> dict[str, Column]:
        if not store.growing:
            return loaded(self._reader_of(names), samples)
        with recording(store.reads):
            columns = loaded(self._reader_of(names), samples)
        self._unchecked.append((samples.indices, columns))
        if not self._monitor or self._monitor.is_due or self._must_check_now(store, names):
            self._store_unless_edited(store)
        # Another thread may still be storing them, so no later step may edit them in place.
        return {name: replace(column, owned=False) for name, column in columns.items()}

    def _must_check_now(self, store: Store, names: tuple[str, ...]) -> bool:
        """Whether the unchecked rows take too much memory, or are the last that the cache lacks."""
        unchecked = self._unchecked.copy()
        size = sum(_count_bytes(column) for _, columns in unchecked for column in columns.values())
        rows = store.count(names) + sum(len(indices) for indices, _ in unchecked)
        return size > _MAX_UNCHECKED_BYTES or rows >= len(self._cache)

    def _store_unless_edited(self, store: Store) -> None:
        computed = drain(self._unchecked)  # before the check, which vouches for no later rows
        if self._monitor and not self._is_outdated:
            self._set_aside(self._monitor.find_edit())
        for indices, columns in () if self._is_outdated else computed:
            store.add(indices, columns)

    def _set_aside(self, edited: str | None) -> None:
        """Moving to other files instead would start a set for each value of something like a step count."""
        if edited and not self._is_outdated:
            self._is_outdated = True
            warnings.warn(
                f"The cache {self._cache.backend} is set aside, and its rows are computed each time: they may depend "
                f"on {edited}, which was edited while it was in use. Make a new Loader after such an edit, or give "
                "the step only the values that it needs",
                stacklevel=1,
            )

    def explain(self) -> list[str]:
        if not self._names:
            return []
        store = self._store()
        rows = f"{store.count(self._names):,} of {len(self._cache):,} rows"
        size = f"{store.size() / 2**20:,.1f} of at most {store.max_bytes / 2**20:,.1f} MiB"
        return [
            *self._reader_of(self._names).explain(),
            f"cached {self._cache.backend}: {', '.join(self._names)}; {rows}, {size}",
        ]


def _count_bytes(column: Column) -> int:
    rows = column.values if isinstance(column.values, list) else [column.values]
    return sum(len(row) if isinstance(row, str | bytes) else getattr(row, "nbytes", 0) for row in rows)
