"""`Dataset.cache`: a source that keeps what another has computed."""

import functools
import inspect
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from feedline.batch.column import Column, merge
from feedline.batch.samples import Samples
from feedline.batch.user_values import refuse_dicts
from feedline.core import checks
from feedline.core.spec import Array
from feedline.dataset.cache.backends import InFolder, InMemory
from feedline.formats.cache.store import Store
from feedline.plan.remote import RemoteFile
from feedline.plan.source import Options, Reader, Source, loaded
from feedline.plan.wrappers import Wrapper
from feedline.steps.python import PythonStep


def cached(source: Source, folder: str | os.PathLike[str] | None, max_bytes: int | None) -> Source:
    refuse_dicts(source.columns)
    if max_bytes is not None:
        max_bytes = checks.whole_number("max_bytes", max_bytes)
    if step := source.random_step():
        remedy = "Put cache() before it"
        if in_doubt := any(isinstance(each, PythonStep) for each in step.within()):
            remedy += ", or if a function always gives the same output, declare that with fl.not_random"
        raise ValueError(
            f"cache() cannot follow {step.place.title}, which {'may be' if in_doubt else 'is'} random: "
            f"every epoch would get the first epoch's draws. {remedy}"
        )
    if folder is None:
        return Cached(source, InMemory(source, max_bytes))
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a str or a Path, not {folder!r}")
    if not os.fspath(folder) or "://" in os.fspath(folder):
        raise ValueError(f"folder must be a path on this machine, or None for memory, not {folder!r}")
    backend = InFolder(source, Path(folder).expanduser().absolute(), max_bytes)
    opened, _ = backend.opener()
    opened()  # what cannot be told apart, or a folder that cannot be used, is an error now
    return Cached(source, backend)


class Cached(Wrapper):
    def __init__(self, source: Source, backend: InMemory | InFolder) -> None:
        super().__init__(source)
        self.backend = backend

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        # Whoever reads a row later must get the same bits, whatever was fused when it was stored.
        return _CachedReader(self, names, replace(options, exact=True))

    def remote_files(self, names: Sequence[str], indices: Array) -> list[RemoteFile]:
        return []  # the rows may be here already

    def recipe(self) -> object:
        return self.source.recipe()


class _CachedReader:
    def __init__(self, cache: Cached, names: Sequence[str], options: Options) -> None:
        self._cache, self._names = cache, tuple(names)
        self._store, self._watch = cache.backend.opener()
        self._is_outdated = False
        self._checked_for: tuple[int, int] | None = None
        self._reader_of = functools.cache(functools.partial(cache.source.reader, options=options))

    def __call__(self, samples: Samples) -> dict[str, Column]:
        store = self._store()
        with samples.timing("cache"):
            if self._checked_for != (samples.seed, samples.epoch):
                self._check()
                self._checked_for = samples.seed, samples.epoch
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
        self._check()
        self._watch.steps_begin()
        try:
            columns = loaded(self._reader_of(names), samples)
        finally:
            self._watch.steps_end()
        self._check()
        if not self._is_outdated:
            store.add(samples.indices, columns)
        return columns

    def _check(self) -> None:
        """Moving to other files instead would start a set for each value of something like a step count."""
        if not self._is_outdated and (glance := self._watch.edited()):
            self._is_outdated = True
            owner = glance.owner
            what = (
                f"a variable of {owner.__name__}" if inspect.isroutine(owner) else f"a {type(owner).__name__}"
            )
            warnings.warn(
                f"The cache {self._cache.backend} is set aside, and its rows are computed each time: they may depend "
                f"on {what}, which was edited while it was in use. Make a new Loader after such an edit, or give "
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
