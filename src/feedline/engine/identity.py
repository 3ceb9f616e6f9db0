"""How a dataset was made, as data and as a hash that is the same in the next run.

A dataset is identified by its calls and its tables' `identity`. Caches and saved states both hash the calls here.
"""

import contextlib
import copyreg
import dis
import functools
import hashlib
import io
import marshal
import os
import site
import sys
import sysconfig
import threading
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from feedline.batch.user_values import is_tensor
from feedline.engine.arrays import ArraysTable, in_memory
from feedline.engine.source import Table
from feedline.ops.plugin import Plugin
from feedline.ops.python import Lambda
from feedline.ops.value import Value, changed_arguments, frozen, is_built_in, name_of

Route: TypeAlias = tuple[object, ...]
"""The names, keys and indices that lead from the hashed value to one inside it."""
KEYS = ()
"""In a route, the keys of a dict."""
Children: TypeAlias = Iterable[tuple[object, object]]

_PLAIN = {type(None), type(...), bool, int, float, complex, str}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_CODE_FIELDS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_exceptiontable"),
    *("co_argcount", "co_kwonlyargcount", "co_posonlyargcount"),
)
_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__annotations__"}
_BYTES_AT_ONCE = 16 << 20
_MIN_ITEMS_MARSHALLED = 1024
_BYTES_PER_OBJECT = 4096  # are hashed in about the time that it takes to visit one object


@dataclass(frozen=True, eq=False)
class Call:
    """A source function or a `Dataset` method, with its arguments by name."""

    name: str
    arguments: Mapping[str, Any]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._value() == other._value()

    def __hash__(self) -> int:
        return hash(self._value())

    def _value(self) -> object:
        return self.name, frozen(dict(self.arguments))


@functools.lru_cache(1024)  # a cache looks at its steps again for every batch that it stores
def _list_instructions(code: types.CodeType) -> list[dis.Instruction]:
    inner_codes = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [
        *dis.get_instructions(code),
        *(each for inner in inner_codes for each in _list_instructions(inner)),
    ]


class FreeVariables:
    """What a function finds outside itself: its closure, globals, imports and environment variables."""

    def __init__(self, function: types.FunctionType) -> None:
        instructions = _list_instructions(function.__code__)

        def named_by(*operations: str) -> list[str]:
            return sorted({each.argval for each in instructions if each.opname in operations})

        self._function, self._release = function, release_of(function.__globals__.get("__name__"))
        self._names = named_by(*(dis.opname[code] for code in dis.hasname))
        self._globals, self._imports = named_by("LOAD_GLOBAL", "LOAD_NAME"), named_by("IMPORT_NAME")
        reads_environment = not {"environ", "getenv"}.isdisjoint(self._names)
        texts = {each.argval for each in instructions if isinstance(each.argval, str) and reads_environment}
        self._environment = sorted(text for text in texts if text.isidentifier())

    def variables(self) -> Iterator[tuple[str, object]]:
        return ((name, as_used(value, self._names, set())) for name, value in self._bound())

    def _bound(self) -> Iterator[tuple[str, Any]]:
        function = self._function
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is not bound yet
                yield name, cell.cell_contents
        if self._release:
            yield "", self._release
            return
        for name in self._environment:
            yield f"${name}", os.environ.get(name)
        for name in self._globals:
            if name in function.__globals__:
                yield name, function.__globals__[name]
        for name in self._imports:
            package = function.__globals__.get("__package__")
            for full in (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")):
                if full in sys.modules:
                    yield full, sys.modules[full]


def as_used(value: object, names: list[str], visited: set[str]) -> object:
    """Of a user's module, only the attributes that a function names."""
    if not isinstance(value, types.ModuleType) or release_of(value.__name__):
        return value
    if value.__name__ in visited:
        return value.__name__
    inside, found = visited | {value.__name__}, vars(value)
    if not (named := [name for name in names if name in found]):
        return value  # it is handed on whole, as to getattr
    return {name: as_used(found[name], names, inside) for name in named}


def is_public(function: types.FunctionType) -> bool:
    """Whether it is an installed library's, and its name says all. `functools.wraps` copies names."""
    home = function.__globals__.get("__name__")
    named = "<" not in function.__qualname__ and home == function.__module__
    return named and bool(release_of(home)) and not function.__closure__


def release_of(name: str | None) -> str | None:
    """Text for the installed code of a module, or None if the module is the user's own."""
    if not name or name == "__main__" or not (module := sys.modules.get(name)):
        return None
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names and not getattr(module, "__file__", None):
        return f"{name} {sys.version_info[:2]}"
    file = getattr(module, "__file__", None) or getattr(sys.modules.get(package), "__file__", None)
    return _installed(name, file) if file else None


@functools.cache
def _installed(name: str, file: str) -> str | None:
    package, path = name.partition(".")[0], Path(file)
    homes = [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), site.getusersitepackages()]
    inside = {"site-packages", "dist-packages"}.intersection(path.parts) or any(
        map(path.is_relative_to, homes)
    )
    if not (inside or package == "feedline" or path.suffix in (".so", ".pyd")):
        return None
    version = getattr(sys.modules.get(package), "__version__", "")
    return f"{name} {version} {file_digest(path).hex() if path.is_file() else ''}"


def file_digest(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


_BOOKKEEPING |= {"__slotnames__", "__dataclass_fields__", "__dataclass_params__", "_abc_impl"}


_BOOKKEEPING |= {"__annotate_func__", "__annotations_cache__", "__orig_bases__", "__parameters__"}


class OpaqueError(ValueError):
    """A value holds something whose content cannot be seen."""


@dataclass
class Scratch:
    """What steps change by running, such as a count of calls or a memo. It is left out of their fingerprint."""

    values: set[Route] = field(default_factory=set)
    growing_dicts: dict[Route, list[object]] = field(default_factory=dict)
    """For each dict that gains keys, the keys that still count."""


class Fingerprint:
    """The hash of a value, with everything that it holds or its code refers to.

    Args:
        value: Usually a dataset's calls.
        scratch: What to leave out.
        allows_opaque: Know an object whose content cannot be seen by its address, in place of an `OpaqueError`.
        skips_rows: Leave out the arrays and lists that hold a table's rows.
    """

    def __init__(
        self,
        value: object,
        scratch: Scratch | None = None,
        *,
        allows_opaque: bool = False,
        skips_rows: bool = False,
    ) -> None:
        self._scratch, self._allows_opaque, self._skips_rows = scratch or Scratch(), allows_opaque, skips_rows
        self._seen: dict[int, tuple[object, bytes]] = {}
        self.parts: dict[Route, tuple[object, bytes, int]] = {}
        """For everything inside: the object, its hash, and its length if it is a list, set or dict."""
        self.cost = 0
        """How many objects were visited, with large buffers counted as many."""
        try:
            self.digest = self._hash(value, ()).hex()
        except RecursionError:
            raise OpaqueError("a step refers to objects that are nested too deeply") from None

    def _hash(self, value: Any, route: Route) -> bytes:
        if route in self._scratch.values:
            return b""
        self.cost += 1
        if type(value) in _PLAIN:
            digest = _sha256([ascii(value).encode()])
        elif id(value) in self._seen:
            digest = self._seen[id(value)][1]
        else:
            if not isinstance(value, tuple):  # equal tuples are one object or several, by chance
                self._seen[id(value)] = value, b"itself, within itself"
            digest = _sha256([type(value).__name__.encode(), *self._hash_contents(value, route)])
            self._seen[id(value)] = value, digest
        self.parts[route] = value, digest, len(value) if isinstance(value, list | set | dict) else 0
        return digest

    def _hash_contents(self, value: Any, route: Route) -> Iterable[bytes]:
        if route in self._scratch.growing_dicts and isinstance(value, dict):
            value = {key: value.get(key) for key in self._scratch.growing_dicts[route]}
        if isinstance(value, bytes | bytearray):
            return [self._hash_buffers([bytes(value)])]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [f"{value.dtype} {value.shape}".encode(), self._hash_buffers(_split_bytes(value))]
        if _is_long_and_flat(value):
            self.cost += len(value) // 64
            return [
                _sha256([marshal.dumps(value, 2)])
            ]  # later versions note which equal items are one object
        if isinstance(value, set | frozenset):
            return sorted(self._hash(item, (*route, None)) for item in value)
        return (self._hash(child, (*route, label)) for label, child in self._list_children(value))

    def _hash_buffers(self, buffers: Iterable[Any]) -> bytes:
        state = hashlib.sha256()
        for buffer in buffers:
            state.update(buffer)
            self.cost += len(buffer) // _BYTES_PER_OBJECT
        return state.digest()

    def _list_children(self, value: Any) -> Children:
        """What stands for an object, each part with a label for its `Route`."""
        if type(value) in (tuple, list):
            return enumerate(list(value))
        if type(value) in (dict, types.MappingProxyType):
            return _list_items(value)
        if isinstance(value, Table):
            is_skipped = self._skips_rows and (
                not value.runs_python or isinstance(value.values, list | tuple)
            )
            rows = None if is_skipped else value.values
            if isinstance(value, ArraysTable) and rows:
                rows = {name: in_memory(column) for name, column in rows.items()}
            return enumerate([rows, value.columns])
        if isinstance(value, Call):
            is_skipped = self._skips_rows and value.name in ("select", "with_columns", "image_files")
            return enumerate([value.name, None if is_skipped else value.arguments])
        if is_built_in(type(value)) and hasattr(value, "_calls"):  # the other Dataset of a concat
            return enumerate(value._calls)
        if isinstance(value, Value):
            library = file_digest(value.library) if isinstance(value, Plugin) else None
            return enumerate([type(value), changed_arguments(value), library])
        if is_built_in(value):
            return [(None, value.__name__)]
        return self._list_user_children(value)

    def _list_user_children(self, value: Any) -> Children:
        if isinstance(value, types.FunctionType) and not is_public(value):
            signature = value.__code__, value.__defaults__, value.__kwdefaults__, vars(value)
            return [(None, signature), *_list_items(dict(FreeVariables(value).variables()))]
        try:
            return enumerate(_describe(value))
        except OpaqueError:
            if not self._allows_opaque:
                raise
            return [(None, id(value))]


class NameFingerprint(Fingerprint):
    """Knows users' functions and classes by name alone, so that it outlasts edits to the script around them."""

    def _list_children(self, value: Any) -> Children:
        if isinstance(value, Lambda):
            named, keywords = value.parts()
            return enumerate([named, keywords, value.layout])
        if isinstance(value, Plugin):
            return enumerate([value.func_name, value.user_args])
        return super()._list_children(value)

    def _list_user_children(self, value: Any) -> Children:
        if isinstance(value, slice | range | np.generic | np.dtype):
            return super()._list_user_children(value)
        return [(None, getattr(value, "__name__", None) or name_of(value))]


def _list_items(mapping: Mapping[Any, Any]) -> Children:
    items = list(mapping.items())
    labelled = ((key if type(key) in _PLAIN else (index,), value) for index, (key, value) in enumerate(items))
    return [(KEYS, tuple(key for key, _ in items)), *labelled]


def _is_long_and_flat(value: Any) -> bool:
    if type(value) not in (list, tuple, dict) or len(value) < _MIN_ITEMS_MARSHALLED:
        return False
    return {*map(type, value), *map(type, value.values() if type(value) is dict else ())} <= _PLAIN


def _describe(value: Any) -> Iterable[object]:
    """What stands for an object of the user's or of a library."""
    if isinstance(value, types.CodeType):
        return [getattr(value, name) for name in _CODE_FIELDS]
    if isinstance(value, types.ModuleType):
        names = sorted(name for name in vars(value) if not name.startswith("__"))
        return [release_of(value.__name__) or {name: vars(value)[name] for name in names}]
    if isinstance(value, type) and not release_of(value.__module__):
        names = sorted(vars(value).keys() - _BOOKKEEPING)
        return [value.__name__, value.__bases__, {name: vars(value)[name] for name in names}]
    if isinstance(value, type | types.FunctionType):
        return [value.__qualname__, release_of(value.__module__)]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property | functools.partialmethod):
        return [value.func, getattr(value, "args", ()), getattr(value, "keywords", ())]
    if is_tensor(value) and hasattr(value, "numpy"):
        wide = value.float() if str(value.dtype) == "torch.bfloat16" else value
        return [str(value.dtype), wide.numpy(force=True)]
    if release_of(type(value).__module__) and (inner := getattr(value, "__wrapped__", None)):
        return [type(value), inner]  # lru_cache, Numba, JAX, staticmethod
    is_log = isinstance(value, io.IOBase) and not value.closed and not value.readable()
    if is_log or isinstance(value, _LOCKS):
        return []  # no value comes from these
    return _reduce(value)


def _reduce(value: Any) -> list[object]:
    """What pickle would save of an object."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception as error:
        raise OpaqueError(f"a step uses a {type(value).__name__}, whose content cannot be seen") from error
    if isinstance(reduced, str):  # its name in a module
        return [reduced, release_of(getattr(value, "__module__", None) or type(value).__module__)]
    parts: list[Any] = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    if isinstance(value, dict) and len(parts) > 4 and parts[4] is not None:
        parts[4] = dict(parts[4])  # so that the items of a defaultdict or Counter are known by their keys
    return [type(value), *parts]


def _split_bytes(array: Any) -> Iterator[Any]:
    """An array's bytes in row order, with no copy of the whole."""
    rows = np.atleast_1d(np.asarray(array))
    step = max(_BYTES_AT_ONCE // max(rows[:1].nbytes, 1), 1)
    for start in range(0, len(rows), step):
        yield np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8)


def _sha256(parts: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()
