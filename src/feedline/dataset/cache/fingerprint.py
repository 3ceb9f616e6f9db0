"""A hash of data and of users' code, which is the same in the next run unless either has changed."""

import copyreg
import dataclasses
import functools
import hashlib
import io
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from feedline.batch.user_values import is_tensor
from feedline.core.interrupts import free_in_forks
from feedline.dataset.cache.code import Outside, file_digest, is_public, release_of
from feedline.dataset.cache.watch import MOST_ITEMS, Glance, Watch, look_at
from feedline.steps.value import Value, is_later_default
from feedline.transforms.plugin import Plugin

_PLAIN = (type(None), type(...), bool, int, float, complex, str, range, slice)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_CODE = (
    "co_code",
    "co_consts",
    "co_names",
    "co_varnames",
    "co_freevars",
    "co_exceptiontable",
    "co_argcount",
    "co_kwonlyargcount",
    "co_posonlyargcount",
)
_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__annotations__"}
_BOOKKEEPING |= {"__slotnames__", "__dataclass_fields__", "__dataclass_params__", "_abc_impl"}
_BOOKKEEPING |= {"__annotate_func__", "__annotations_cache__", "__orig_bases__", "__parameters__"}
_BYTES_AT_ONCE, _MOST_BYTES_HASHED_AGAIN = 16 << 20, 64 << 20


class Fingerprinter:
    """Follows functions into their defaults, closures and globals, and objects into their state and classes.

    Asked again, it notices new code, names that were bound anew, and edits in place that a `Glance` shows. It
    keeps its first view of the steps' own state, so one that counts its calls does not become another by running.
    """

    def __init__(self) -> None:
        self._first_views: dict[int, tuple[object, bytes]] = {}
        self._seen: dict[int, tuple[object, bytes]] = {}
        self._assigned: dict[tuple[object, str], bytes] = {}
        self._glances: dict[int, Glance] = {}
        self._own: dict[int, Glance] = {}
        self._lock = free_in_forks(threading.Lock())

    def __reduce__(self) -> tuple[Any, ...]:
        return Fingerprinter, ()  # another process imports users' modules afresh, and must look for itself

    def __call__(self, value: object) -> tuple[str, Watch]:
        """A `ValueError` if the value holds something whose content cannot be seen."""
        with self._lock:
            if any(each.is_outdated() for key, each in self._glances.items() if key not in self._own):
                self._first_views, self._glances = {}, {}
            self._first_views |= {key: (each.owner, each.digest) for key, each in self._own.copy().items()}
            try:
                return self._digest(value, 0).hex(), Watch(self._glances.values(), self._own)
            except RecursionError:
                raise ValueError("a step refers to objects that are nested too deeply") from None
            finally:
                self._seen.clear()

    def _digest(self, value: Any, depth: int | None) -> bytes:
        """`depth` counts the watched objects that lead here. It is None in a container too long to watch."""
        if type(value) in _PLAIN:
            return _hashed([ascii(value).encode()])
        if known := self._first_views.get(id(value)) or self._seen.get(id(value)):
            return known[1]
        if not isinstance(value, tuple):  # equal tuples are one object or several, by chance
            self._seen[id(value)] = value, b"itself, within itself"
        look = None if depth is None else _look_at(value)
        seen = look and look()
        is_long = isinstance(value, list | tuple | dict | set) and len(value) > MOST_ITEMS
        inner = None if depth is None or is_long else depth + bool(look)
        digest = _hashed([type(value).__name__.encode(), *self._parts(value, inner)])
        (self._seen if _is_followed_again(value) else self._first_views)[id(value)] = value, digest
        if look:
            self._glances[id(value)] = Glance(value, digest, depth or 0, look, seen)
        return digest

    def _parts(self, value: Any, depth: int | None) -> Iterable[bytes]:
        digest = functools.partial(self._digest, depth=depth)
        if isinstance(value, bytes | bytearray):
            return [_hashed([bytes(value)])]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [digest((str(value.dtype), value.shape)), _hashed(_pieces(value))]
        if type(value) in (set, frozenset):
            return sorted(map(digest, value))
        if isinstance(value, types.FunctionType) and not is_public(value):
            return self._function(value, digest)
        return map(digest, _contents(value))

    def _function(self, function: types.FunctionType, digest: Callable[[object], bytes]) -> Iterator[bytes]:
        yield digest((function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).items()))
        yield digest(tuple(sorted(vars(function).items())))
        outside = Outside(function)
        for name, value in outside.variables():
            found = digest((name, value))
            # What it assigns is the function's own count, or something that it loads once.
            yield self._assigned.setdefault((function, name), found) if name in outside.assigned else found


def _look_at(value: object) -> Callable[[], object] | None:
    if isinstance(value, types.FunctionType):
        return None if is_public(value) else Outside(value).only_read
    if isinstance(value, types.ModuleType):
        return None if release_of(value.__name__) else look_at(value)
    is_fixed = _is_our_record(value) or (isinstance(value, type) and release_of(value.__module__))
    return None if is_fixed or isinstance(value, types.MethodType | io.IOBase) else look_at(value)


def _is_followed_again(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.nbytes <= _MOST_BYTES_HASHED_AGAIN and not value.dtype.hasobject
    code = types.FunctionType, types.MethodType, types.ModuleType, functools.partial, type
    return isinstance(value, (*code, tuple)) or _is_our_record(value)


def _is_our_record(value: object) -> bool:
    ours = type(value).__module__.startswith("feedline.") or isinstance(value, Value)
    return ours and dataclasses.is_dataclass(value)


def _contents(value: Any) -> Iterable[object]:
    """What stands for an object."""
    if type(value) in (tuple, list):
        return value  # type: ignore[no-any-return]
    if type(value) in (dict, types.MappingProxyType):
        return list(value.items())
    if isinstance(value, types.CodeType):
        return [getattr(value, name) for name in _CODE]
    if isinstance(value, types.ModuleType):
        return [release_of(value.__name__) or _without_dunders(vars(value))]
    if isinstance(value, type) and not release_of(value.__module__):
        own = (item for item in vars(value).items() if item[0] not in _BOOKKEEPING)
        return [value.__name__, value.__bases__, *sorted(own)]
    if isinstance(value, type | types.FunctionType):
        return [value.__qualname__, release_of(value.__module__)]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property | functools.partialmethod):
        return [value.func, getattr(value, "args", ()), getattr(value, "keywords", ())]
    if _is_our_record(value):
        library = [file_digest(value.library)] if isinstance(value, Plugin) else []
        fields = [each for each in dataclasses.fields(value) if "derived" not in each.metadata]
        arguments = [(each, getattr(value, each.name)) for each in fields]
        counted = [given for each, given in arguments if not is_later_default(each, given)]
        return [type(value), *counted, *library]
    if is_tensor(value) and hasattr(value, "numpy"):
        wide = value.float() if str(value.dtype) == "torch.bfloat16" else value
        return [str(value.dtype), wide.numpy(force=True)]
    if release_of(type(value).__module__) and (inner := getattr(value, "__wrapped__", None)):
        return [type(value), inner]  # lru_cache, Numba, JAX, staticmethod
    is_log = isinstance(value, io.IOBase) and not value.closed and not value.readable()
    if is_log or isinstance(value, _LOCKS):
        return []  # no value comes from these
    return _as_pickled(value)


def _as_pickled(value: Any) -> list[object]:
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception as error:
        raise ValueError(f"a step uses a {type(value).__name__}, whose content cannot be seen") from error
    if isinstance(reduced, str):  # its name in a module
        return [reduced, release_of(getattr(value, "__module__", None) or type(value).__module__)]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced)]


def _without_dunders(namespace: dict[str, Any]) -> tuple[object, ...]:
    return tuple(sorted(item for item in namespace.items() if not item[0].startswith("__")))


def _pieces(array: Any) -> Iterator[Any]:
    """An array's bytes in row order, with no copy of the whole."""
    rows = np.atleast_1d(np.asarray(array))
    step = max(_BYTES_AT_ONCE // max(rows[:1].nbytes, 1), 1)
    for start in range(0, len(rows), step):
        yield np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8)


def _hashed(parts: Iterable[Any]) -> bytes:
    state = hashlib.sha256()
    for part in parts:
        state.update(part)
    return state.digest()
