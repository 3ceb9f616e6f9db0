"""`Recorder`: running users' code with the patches applied, and with none left behind."""

import contextlib
import functools
import importlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

from feedline.core.threads import Lock
from feedline.engine import replay
from feedline.interop.recording import pillow
from feedline.interop.recording.patches import (
    DECLINED,
    FORCED,
    RECORDED,
    Calls,
    Fetch,
    Patch,
    PatchGroup,
    current,
)
from feedline.io.seek_index import SeekIndex
from feedline.kernels.compiling import background

Result = TypeVar("Result")

_MAKERS = (
    ("PIL", "pillow", "make_groups"),
    ("torchvision", "torchvision", "make_groups"),
    ("torchvision", "readers", "make_torchvision_groups"),
    ("cv2", "readers", "make_opencv_groups"),
)
"""A library, and the module and function that make its patches. That waits until the script has imported it."""
_RETRY_EVERY = 32
"""Patching costs more than a tiny batch. So after this many fetches that gain nothing, one in this many is patched."""

_lock = Lock()
_fetches: list[Fetch] = []
"""Those under way, on any thread. The first applies the patches, and the last takes them off."""
_applied: list[PatchGroup] = []
_has_kernels = False


class Recorder:
    """Runs the fetches of one process, and counts what became of their calls."""

    def __init__(self, index: SeekIndex, calls: Calls | None = None) -> None:
        self._index, self._usage = index, replay.Usage()
        self.calls: Calls = Counter() if calls is None else calls
        self._idle_fetches = 0
        """How many in a row have made no call that a patch took an interest in."""

    def run(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Call a function, with this thread's images recorded. They are plain again by the time that it returns."""
        self._idle_fetches += 1
        if (self._idle_fetches > _RETRY_EVERY and self._idle_fetches % _RETRY_EVERY) or find_obstacle():
            return function(*arguments)
        fetch, outer, count = (
            Fetch(self._index.store(), self._usage, self.calls),
            current.fetch,
            self.calls.total(),
        )
        try:
            with _lock:
                _fetches.append(fetch)
                if len(_fetches) == 1:
                    _apply_patches(fetch)
            current.fetch = fetch
            return function(*arguments)
        finally:
            try:
                pillow.realize_survivors(fetch)
            finally:
                current.fetch = outer
                if self.calls.total() > count:
                    self._idle_fetches = 0
                with _lock:
                    _fetches[:] = [other for other in _fetches if other is not fetch]
                    while _applied and not _fetches:
                        _restore_last()

    def warm_up(self) -> None:
        """Load the kernels and try the patches, so that processes which fork from this one need not."""
        self.run(int)


def find_obstacle() -> str | None:
    """Return why nothing is recorded now, if so."""
    global _has_kernels
    if os.environ.get("FEEDLINE_RECORD") == "0":
        return "FEEDLINE_RECORD is 0"
    _has_kernels = _has_kernels or not background.is_compiling(replay.KERNELS)
    return None if _has_kernels else "the kernels are still being compiled"


def describe_calls(calls: Calls) -> Iterator[str]:
    """Yield the lines of `explain()` that say what became of the calls."""
    for outcome in RECORDED, FORCED, DECLINED:
        if counts := [f"{name} ({count:,})" for (of, name), count in calls.most_common() if of == outcome]:
            yield f"{outcome}: {', '.join(counts)}"
    for group in _list_groups():
        if group.is_faithful is False:
            yield f"not patched, as this version gives other results than ours: {group.name}"
        elif not (_fetches or all(patch.is_intact() for patch in group.patches)):
            yield f"not patched, as something else has patched it: {group.name}"


def _list_groups() -> list[PatchGroup]:
    return [group for library, *maker in _MAKERS if library in sys.modules for group in _make_groups(*maker)]


@functools.cache
def _make_groups(module: str, function: str) -> list[PatchGroup]:
    # A release may lack the names that we patch.
    with contextlib.suppress(ImportError, AttributeError, KeyError):
        return list(getattr(importlib.import_module(f"{__package__}.{module}"), function)())
    return []


def _apply_patches(fetch: Fetch) -> None:
    for group in _list_groups():
        if group.is_faithful is False or not all(map(Patch.is_intact, group.patches)):
            continue
        _applied.append(group)
        for patch in group.patches:
            patch.apply()
        if group.is_faithful is None:
            group.is_faithful = _try_group(group, Fetch(fetch.index, replay.Usage(), Counter()))
            if not group.is_faithful:
                _restore_last()


def _try_group(group: PatchGroup, trial: Fetch) -> bool:
    """Return whether the installed library gives the same results with the patches as without.

    A probe whose calls were left to the library has compared that with itself, and so shows nothing.
    """
    try:
        expected = group.probe()
        current.fetch = trial
        is_same = group.probe() == expected
        return is_same and any(outcome == RECORDED for outcome, _ in trial.calls)
    except Exception:  # a release that we do not know may fail in any way
        return False
    finally:
        current.fetch = None


def _restore_last() -> None:
    for patch in _applied[-1].patches:
        patch.restore()
    _applied.pop()


def _forget_other_threads() -> None:
    """In a forked child, take off the patches of fetches whose threads are not there to do it."""
    _fetches[:] = [fetch for fetch in _fetches if fetch is current.fetch]
    while _applied and not _fetches:
        _restore_last()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
