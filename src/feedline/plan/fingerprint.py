"""A hash of data and of users' code, which is the same in the next run unless either has changed."""

import copyreg
import dataclasses
import dis
import functools
import hashlib
import io
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from feedline.batch.foreign import is_tensor
from feedline.plan.code import as_used, file_digest, instructions_of, is_public, release_of, variables_of
from feedline.transforms.plugin import Plugin
from feedline.transforms.value import Value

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
_BYTES_AT_ONCE = 16 << 20


class Fingerprinter:
    """Follows functions into their defaults, closures and globals, and objects into their state and classes.

    Asked again, it notices new code and names that were bound anew. It keeps its first view of what can be
    edited in place, so a step that counts its calls in a list does not become another step by running.
    """

    def __init__(self) -> None:
        self._first_views: dict[object, tuple[object, bytes]] = {}
        self._seen: dict[int, tuple[object, bytes]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fingerprinter, ()  # another process imports users' modules afresh, and must look for itself

    def __call__(self, value: object) -> str:
        """A `ValueError` if the value holds something whose content cannot be seen."""
        with self._lock:
            try:
                return self._digest(value).hex()
            except RecursionError:
                raise ValueError("a step refers to objects that are nested too deeply") from None
            finally:
                self._seen.clear()

    def _digest(self, value: Any) -> bytes:
        if type(value) in _PLAIN:
            return _hashed([ascii(value).encode()])
        if known := self._first_views.get(id(value)) or self._seen.get(id(value)):
            return known[1]
        if not isinstance(value, tuple):  # equal tuples are one object or several, by chance
            self._seen[id(value)] = value, b"itself, within itself"
        digest = _hashed([type(value).__name__.encode(), *self._parts(value)])
        (self._seen if _is_followed_again(value) else self._first_views)[id(value)] = value, digest
        return digest

    def _parts(self, value: Any) -> Iterable[bytes]:
        if isinstance(value, bytes | bytearray):
            return [_hashed([bytes(value)])]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [self._digest((str(value.dtype), value.shape)), _hashed(_pieces(value))]
        if type(value) in (set, frozenset):
            return sorted(map(self._digest, value))
        if isinstance(value, types.FunctionType) and not is_public(value):
            return self._function(value)
        return map(self._digest, _contents(value))

    def _function(self, function: types.FunctionType) -> Iterator[bytes]:
        code = function.__code__
        yield self._digest((code, function.__defaults__, *(function.__kwdefaults__ or {}).items()))
        yield self._digest(tuple(sorted(vars(function).items())))
        instructions = list(instructions_of(code))
        names = sorted({each.argval for each in instructions if each.opcode in dis.hasname})
        assigned = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        for name, value in variables_of(function, instructions):
            digest = self._digest((name, as_used(value, names, set())))
            if name in assigned:  # the function's own count, or something that it loads once
                digest = self._first_views.setdefault((id(function), name), (function, digest))[1]
            yield digest


def _is_followed_again(value: object) -> bool:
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
        arguments = [(each, getattr(value, each.name)) for each in dataclasses.fields(value)]
        # An argument that was added after a release does not, at its default, rename the caches made before.
        counted = [
            given for each, given in arguments if "added" not in each.metadata or given != each.default
        ]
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
