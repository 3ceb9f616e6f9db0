"""Everything in memory that a cache's rows depend on, and noticing when any of it is edited."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline.batch.samples import Samples
from feedline.core.file_reads import FileReads, recording
from feedline.core.interrupts import Lock
from feedline.dataset.calls import Call
from feedline.dataset.fingerprint import KEYS, Fingerprint, Route, Scratch
from feedline.plan.source import Options, Source, loaded

_TRIAL_ROWS = 3
_MAX_COST_ALWAYS_CHECKED = 4000
"""In the units of `Fingerprint.cost`, which are a few microseconds each."""
_TIMES_CHECK_BETWEEN_CHECKS = 10
_LruCache = type(functools.cache(print))


class Inputs:
    """The calls that made the rows of a cache, with all that their functions refer to."""

    def __init__(self, source: Source, calls: Sequence[Call], *, allows_opaque: bool) -> None:
        self._source, self._calls, self._allows_opaque = source, calls, allows_opaque
        self._scratch: Scratch | None = None
        self._lock = Lock()
        self.reads_natively = False
        """Whether the steps read files that Python does not open, as `cv2.imread` does."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process imports users' modules afresh, and must look for itself.
        return functools.partial(Inputs, allows_opaque=self._allows_opaque), (self._source, self._calls)

    def fingerprint(self, *, skips_rows: bool = False) -> Fingerprint:
        return self._hash(self.find_scratch(), skips_rows)

    def find_scratch(self) -> Scratch:
        with self._lock:
            if self._scratch is None:
                self._scratch = self._try_rows() if self._source.runs_python else Scratch()
            return self._scratch

    def _hash(self, scratch: Scratch, skips_rows: bool = True) -> Fingerprint:
        return Fingerprint(self._calls, scratch, allows_opaque=self._allows_opaque, skips_rows=skips_rows)

    def _try_rows(self) -> Scratch:
        """Compute a few rows, to tell what the steps change by running from what the user edits later."""
        read, scratch = self._source.reader(list(self._source.columns), Options(fuse=False)), Scratch()
        native_reads = []
        before = None
        for row in range(_TRIAL_ROWS if len(self._source) else 0):
            rows = np.array([row % len(self._source)])
            # A bad row is reported when it is asked for.
            with contextlib.suppress(Exception), recording(reads := FileReads(counts_native_reads=True)):
                loaded(read, Samples(rows, rows, rows, seed=0, on_flaw=lambda row, flaw: None))
            native_reads.append(reads.has_native_reads)
            if before:  # the first row may load a model or a table, which then counts
                _add_changes(before, self._hash(scratch), scratch)
            before = self._hash(scratch)
        self.reads_natively = bool(native_reads) and all(native_reads)
        for value, _, _ in before.parts.values() if before else ():
            if isinstance(value, _LruCache):
                value.cache_clear()  # so that a file which it has read is read again, and is seen
        return scratch


def _add_changes(before: Fingerprint, after: Fingerprint, scratch: Scratch) -> None:
    changed = _list_changes(before, after)
    parents = {route[:-1] for route in changed}
    for route in changed:
        value, _, length = before.parts[route]
        is_resized = length != after.parts[route][2]
        if isinstance(value, dict):
            if is_resized and type(value) is dict:
                scratch.growing_dicts.setdefault(route, list(value)[:length])
        elif (is_resized or route not in parents) and KEYS not in route:
            scratch.values.add(route)


def _list_changes(before: Fingerprint, after: Fingerprint) -> list[Route]:
    shared = (route for route in before.parts if route in after.parts)
    return [route for route in shared if before.parts[route][1] != after.parts[route][1]]


class CheckBudget:
    """Spaces out a check that is slow, so that it takes about a tenth of the time at most."""

    def __init__(self) -> None:
        self._next_check = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_check

    @contextlib.contextmanager
    def spending(self, *, is_cheap: bool) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._next_check = (
            0.0 if is_cheap else began + (time.monotonic() - began) * _TIMES_CHECK_BETWEEN_CHECKS
        )


class EditMonitor(CheckBudget):
    """Tells one reader whether the values that its steps refer to are still those that it began with."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self._inputs, self._first = inputs, inputs.fingerprint(skips_rows=True)

    def find_edit(self) -> str | None:
        """Hash the values in full, and name one that has changed."""
        with self.spending(is_cheap=self._first.cost <= _MAX_COST_ALWAYS_CHECKED):
            now = self._inputs.fingerprint(skips_rows=True)
        if now.digest == self._first.digest:
            return None
        route = max(_list_changes(self._first, now), key=len)
        names = [label for label in route if isinstance(label, str) and label not in ("operations", "lambd")]
        return ".".join(names) or "a value"
