"""Noticing that something was edited after it was fingerprinted, in far less time than hashing it again."""

import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

MOST_ITEMS = 1024
"""Of a longer container or array, only so many items are looked at."""

_MOST_WATCHED = 200
_COMPARED_BY_VALUE = (bool, int, float, complex, str, bytes)


class Glance(NamedTuple):
    """What an object held, one level deep, when it had a certain digest."""

    owner: object
    digest: bytes
    depth: int
    look: Callable[[], object]
    seen: object

    def is_outdated(self) -> bool:
        try:
            return not _same(self.look(), self.seen)
        except RuntimeError:  # another thread is resizing it
            return True


class Watch:
    """Tells one reader whether its fingerprint still stands.

    What changes while the steps first run is taken for their own state, such as a count of calls or a model
    that is loaded once. It is added to `own`, and is not watched any more.
    """

    def __init__(self, glances: Iterable[Glance], own: dict[int, Glance]) -> None:
        self._all, self._own = sorted(glances, key=lambda glance: glance.depth), own
        self._nearest = self._all[:_MOST_WATCHED]
        self._has_begun = self._has_run = False

    def edited(self) -> Glance | None:
        """Something that has changed, if anything has."""
        for glance in filter(Glance.is_outdated, self._nearest):
            # Asked after the look, since another thread's steps may have begun during it.
            if self._has_begun == self._has_run and id(glance.owner) not in self._own:
                return glance
        return None

    def steps_begin(self) -> None:
        self._has_begun = True

    def steps_end(self) -> None:
        if not self._has_run:
            for glance in filter(Glance.is_outdated, self._all):
                self._own.setdefault(id(glance.owner), glance)
            self._has_run = True


def look_at(value: Any) -> Callable[[], object] | None:
    """What gives the present content of an object, or None if it has none that can be edited."""
    if isinstance(value, np.ndarray):
        array = np.asarray(value)
        return lambda: array.flat[:: array.size // MOST_ITEMS + 1].tobytes()
    if isinstance(value, dict):
        return lambda: (*_some(value), *_some(value.values()))
    if isinstance(value, list | bytearray):
        return lambda: (len(value), *value[:: len(value) // MOST_ITEMS + 1])
    if isinstance(value, set):
        return lambda: _some(value)
    if isinstance(getattr(value, "__dict__", None), dict | types.MappingProxyType):
        return lambda: tuple(item for item in _some(vars(value).items())[1:] if item[0][:2] != "__")
    if slots := getattr(type(value), "__slots__", None):
        return lambda: tuple(getattr(value, name, None) for name in slots)
    return None


def _some(items: Collection[Any]) -> tuple[Any, ...]:
    return len(items), *itertools.islice(items, MOST_ITEMS)


def _same(now: Any, before: Any) -> bool:
    if now is before:
        return True
    if type(now) is not type(before):
        return False
    if type(now) is tuple:
        alike = all(map(operator.is_, now, before)) or all(map(_same, now, before))
        return alike and len(now) == len(before)
    return type(now) in _COMPARED_BY_VALUE and bool(now == before)
