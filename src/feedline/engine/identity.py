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
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline.batch.user_values import is_tensor
from feedline.engine.arrays import ArraysTable, load_if_lazy
from feedline.engine.source import Table
from feedline.ops.plugin import Plugin
from feedline.ops.python import Lambda
from feedline.ops.value import Value, freeze, get_changed_arguments, get_op_name, is_built_in

ValuePath: TypeAlias = tuple[object, ...]
"""The names, keys and indices that lead from the hashed value to one inside it."""
KEYS = ()
"""The part of a path that stands for the keys of a dict."""
HashedPart: TypeAlias = tuple[object, bytes, int]
"""An object, its hash, and its length if it is a list, set or dict."""
_Children: TypeAlias = Iterable[tuple[object, object]]

_PLAIN_TYPES = {type(None), type(...), bool, int, float, complex, str}
_LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))
_CODE_FIELDS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_exceptiontable"),
    *("co_argcount", "co_kwonlyargcount", "co_posonlyargcount"),
)
_IGNORED_CLASS_ATTRIBUTES = {
    *("__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__orig_bases__", "__parameters__"),
    *("__dataclass_fields__", "__dataclass_params__"),
}
_CALLS_WITH_ROWS = ("select", "with_columns", "image_files")  # an argument has a value for each row
_CHUNK_BYTES = 16 << 20
_MIN_ITEMS_MARSHALLED = 1024
_BYTES_PER_OBJECT = 4096  # so many are hashed in about the time that it takes to visit one object


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a source function or a `Dataset` method, with its arguments by name."""

    name: str
    arguments: Mapping[str, Any]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> object:
        return self.name, freeze(dict(self.arguments))


class OpaqueError(ValueError):
    """A value holds something whose content cannot be seen, so it cannot be hashed."""


@dataclass
class VolatileState:
    """What steps change just by running, such as a call counter or a memo. Fingerprints leave it out."""

    values: set[ValuePath] = field(default_factory=set)
    growing_dicts: dict[ValuePath, list[object]] = field(default_factory=dict)
    """For each dict that gains keys, the keys that are still hashed."""


class Fingerprint:
    """The SHA-256 of a value, with everything that it holds or that its code refers to, as `digest`.

    Saved loader states hold these hashes, so the way in which our own values are hashed must not change.

    Args:
        value: Usually a dataset's calls.
        volatile: What to leave out.
        allows_opaque: Hash the address of an object whose content cannot be seen, rather than raise `OpaqueError`.
        skips_rows: Leave out the arrays and lists that hold a table's rows.
    """

    def __init__(
        self,
        value: object,
        volatile: VolatileState | None = None,
        *,
        allows_opaque: bool = False,
        skips_rows: bool = False,
    ) -> None:
        self._volatile = volatile or VolatileState()
        self._allows_opaque, self._skips_rows = allows_opaque, skips_rows
        self._seen: dict[int, tuple[object, bytes]] = {}
        self.parts: dict[ValuePath, HashedPart] = {}
        """Everything inside the value, by its path."""
        self.cost = 0
        """How many objects were visited, with large buffers counted as many."""
        try:
            self.digest = self._hash(value, ()).hex()
        except RecursionError:
            raise OpaqueError("a step refers to objects that are nested too deeply") from None

    def _hash(self, value: Any, path: ValuePath) -> bytes:
        if path in self._volatile.values:
            return b""
        self.cost += 1
        if type(value) in _PLAIN_TYPES:
            digest = _sha256([ascii(value).encode()])
        elif id(value) in self._seen:
            digest = self._seen[id(value)][1]
        else:
            if not isinstance(value, tuple):  # equal tuples are one object or several, by chance
                self._seen[id(value)] = value, b"itself, within itself"
            digest = _sha256([type(value).__name__.encode(), *self._hash_contents(value, path)])
            self._seen[id(value)] = value, digest
        self.parts[path] = value, digest, len(value) if isinstance(value, list | set | dict) else 0
        return digest

    def _hash_contents(self, value: Any, path: ValuePath) -> Iterable[bytes]:
        if path in self._volatile.growing_dicts and isinstance(value, dict):
            value = {key: value.get(key) for key in self._volatile.growing_dicts[path]}
        if isinstance(value, bytes | bytearray):
            return [self._hash_buffers([bytes(value)])]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [f"{value.dtype} {value.shape}".encode(), self._hash_buffers(_split_bytes(value))]
        if _is_long_and_flat(value):
            self.cost += len(value) // 64
            # Later versions of marshal note which equal items are one object.
            return [_sha256([marshal.dumps(value, 2)])]
        if isinstance(value, set | frozenset):
            return sorted(self._hash(item, (*path, None)) for item in value)
        return (self._hash(child, (*path, label)) for label, child in self._list_children(value))

    def _hash_buffers(self, buffers: Iterable[Any]) -> bytes:
        state = hashlib.sha256()
        for buffer in buffers:
            state.update(buffer)
            self.cost += len(buffer) // _BYTES_PER_OBJECT
        return state.digest()

    def _list_children(self, value: Any) -> _Children:
        """List the values that are hashed for an object, each with its label in a `ValuePath`."""
        if type(value) in (tuple, list):
            return enumerate(list(value))
        if type(value) in (dict, types.MappingProxyType):
            return _list_items(value)
        if isinstance(value, Table):
            is_plain_data = not value.runs_python or isinstance(value.values, list | tuple)
            rows = None if self._skips_rows and is_plain_data else value.values
            if isinstance(value, ArraysTable) and rows:
                rows = {name: load_if_lazy(column) for name, column in rows.items()}
            return enumerate([rows, value.columns])
        if isinstance(value, Call):
            is_skipped = self._skips_rows and value.name in _CALLS_WITH_ROWS
            return enumerate([value.name, None if is_skipped else value.arguments])
        if is_built_in(type(value)) and hasattr(value, "_calls"):  # the other Dataset of a concat
            return enumerate(value._calls)
        if isinstance(value, Value):
            library = _hash_file(value.library) if isinstance(value, Plugin) else None
            return enumerate([type(value), get_changed_arguments(value), library])
        if is_built_in(value):
            return [(None, value.__name__)]
        return self._list_user_children(value)

    def _list_user_children(self, value: Any) -> _Children:
        if isinstance(value, types.FunctionType) and not _is_library_function(value):
            signature = value.__code__, value.__defaults__, value.__kwdefaults__, vars(value)
            return [(None, signature), *_list_items(_find_free_variables(value))]
        try:
            return enumerate(_describe(value))
        except OpaqueError:
            if not self._allows_opaque:
                raise
            return [(None, id(value))]


class NameFingerprint(Fingerprint):
    """A fingerprint that takes users' functions and classes by name, so that it survives edits to their script."""

    def _list_children(self, value: Any) -> _Children:
        if isinstance(value, Lambda):
            named, keywords = value.parts()
            return enumerate([named, keywords, value.layout])
        if isinstance(value, Plugin):
            return enumerate([value.func_name, value.user_args])
        return super()._list_children(value)

    def _list_user_children(self, value: Any) -> _Children:
        if isinstance(value, slice | range | np.generic | np.dtype):
            return super()._list_user_children(value)
        return [(None, getattr(value, "__name__", None) or get_op_name(value))]


def _list_items(mapping: Mapping[Any, Any]) -> _Children:
    items = list(mapping.items())
    labelled = (
        (key if type(key) in _PLAIN_TYPES else (index,), value) for index, (key, value) in enumerate(items)
    )
    return [(KEYS, tuple(key for key, _ in items)), *labelled]


def _is_long_and_flat(value: Any) -> bool:
    """Whether a container has so many plain items that it is quicker to hash with `marshal`."""
    if type(value) not in (list, tuple, dict) or len(value) < _MIN_ITEMS_MARSHALLED:
        return False
    return {*map(type, value), *map(type, value.values() if type(value) is dict else ())} <= _PLAIN_TYPES


def _describe(value: Any) -> Iterable[object]:
    """List the values that are hashed for an object of the user's or of a library."""
    if isinstance(value, types.CodeType):
        return [getattr(value, name) for name in _CODE_FIELDS]
    if isinstance(value, types.ModuleType):
        names = sorted(name for name in vars(value) if not name.startswith("__"))
        return [_describe_release(value.__name__) or {name: vars(value)[name] for name in names}]
    if isinstance(value, type) and not _describe_release(value.__module__):
        names = sorted(vars(value).keys() - _IGNORED_CLASS_ATTRIBUTES)
        return [value.__name__, value.__bases__, {name: vars(value)[name] for name in names}]
    if isinstance(value, type | types.FunctionType):
        return [value.__qualname__, _describe_release(value.__module__)]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property | functools.partialmethod):
        return [value.func, getattr(value, "args", ()), getattr(value, "keywords", ())]
    if is_tensor(value) and hasattr(value, "numpy"):
        wide = value.float() if str(value.dtype) == "torch.bfloat16" else value
        return [str(value.dtype), wide.numpy(force=True)]
    if _describe_release(type(value).__module__) and (inner := getattr(value, "__wrapped__", None)):
        return [type(value), inner]  # lru_cache, Numba, JAX, staticmethod
    is_log = isinstance(value, io.IOBase) and not value.closed and not value.readable()
    if is_log or isinstance(value, _LOCK_TYPES):
        return []  # no value comes from these
    return _reduce(value)


def _reduce(value: Any) -> list[object]:
    """List what pickle would save of an object."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception as error:
        raise OpaqueError(f"a step uses a {type(value).__name__}, whose content cannot be seen") from error
    if isinstance(reduced, str):  # its name in a module
        return [reduced, _describe_release(getattr(value, "__module__", None) or type(value).__module__)]
    parts: list[Any] = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    if isinstance(value, dict) and len(parts) > 4 and parts[4] is not None:
        parts[4] = dict(parts[4])  # so that the items of a defaultdict or Counter are known by their keys
    return [type(value), *parts]


def _split_bytes(array: Any) -> Iterator[Any]:
    """Yield an array's bytes in row order, without copying the whole."""
    rows = np.atleast_1d(np.asarray(array))
    step = max(_CHUNK_BYTES // max(rows[:1].nbytes, 1), 1)
    for start in range(0, len(rows), step):
        yield np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8)


def _sha256(parts: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


def _find_free_variables(function: types.FunctionType) -> dict[str, object]:
    """Find the values that a function takes from outside itself. Of a user's module, only what it names counts."""
    names = _find_names(function.__code__)
    return {name: _narrow_module(value, names.all, set()) for name, value in _look_up_names(function, names)}


class _Names(NamedTuple):
    """The names that some bytecode uses, each list sorted."""

    all: list[str]
    globals: list[str]
    imports: list[str]
    environment: list[str]
    """Strings that may name environment variables."""


@functools.lru_cache(1024)  # a cache hashes its steps again for every batch that it stores
def _find_names(code: types.CodeType) -> _Names:
    instructions = _list_instructions(code)

    def find_arguments(*opnames: str) -> list[str]:
        return sorted({op.argval for op in instructions if op.opname in opnames})

    names = find_arguments(*(dis.opname[opcode] for opcode in dis.hasname))
    reads_environment = "environ" in names or "getenv" in names
    strings = {op.argval for op in instructions if reads_environment and isinstance(op.argval, str)}
    environment = sorted(filter(str.isidentifier, strings))
    return _Names(
        names, find_arguments("LOAD_GLOBAL", "LOAD_NAME"), find_arguments("IMPORT_NAME"), environment
    )


def _list_instructions(code: types.CodeType) -> list[dis.Instruction]:
    """List the bytecode of a function and of all that is defined inside it."""
    inner_codes = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*dis.get_instructions(code), *(op for inner in inner_codes for op in _list_instructions(inner))]


def _look_up_names(function: types.FunctionType, names: _Names) -> Iterator[tuple[str, Any]]:
    """Yield a function's closure, environment variables, globals and imports, each with its name."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not bound yet
            yield name, cell.cell_contents
    if release := _describe_release(function.__globals__.get("__name__")):
        yield "", release  # which stands for all that a library's function refers to
        return
    for name in names.environment:
        yield f"${name}", os.environ.get(name)
    for name in names.globals:
        if name in function.__globals__:
            yield name, function.__globals__[name]
    package = function.__globals__.get("__package__")
    for name in names.imports:
        for module in (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")):
            if module in sys.modules:
                yield module, sys.modules[module]


def _narrow_module(value: object, names: list[str], visited: set[str]) -> object:
    """Replace a user's module by those of its attributes that are in `names`. Other values stay as they are."""
    if not isinstance(value, types.ModuleType) or _describe_release(value.__name__):
        return value
    if value.__name__ in visited:
        return value.__name__
    inside, attributes = visited | {value.__name__}, vars(value)
    if not (named := [name for name in names if name in attributes]):
        return value  # it is handed on whole, as to getattr
    return {name: _narrow_module(attributes[name], names, inside) for name in named}


def _is_library_function(function: types.FunctionType) -> bool:
    """Whether a function is an installed library's, and its name identifies it. `functools.wraps` copies names."""
    module = function.__globals__.get("__name__")
    is_importable = "<" not in function.__qualname__ and module == function.__module__
    return is_importable and bool(_describe_release(module)) and not function.__closure__


def _describe_release(name: str | None) -> str | None:
    """Return text that identifies the installed code of a module, or None if the module is the user's own."""
    if not name or name == "__main__" or not (module := sys.modules.get(name)):
        return None
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names and not getattr(module, "__file__", None):
        return f"{name} {sys.version_info[:2]}"
    file = getattr(module, "__file__", None) or getattr(sys.modules.get(package), "__file__", None)
    return _describe_installed(name, file) if file else None


@functools.cache
def _describe_installed(name: str, file: str) -> str | None:
    package, path = name.partition(".")[0], Path(file)
    homes = [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), site.getusersitepackages()]
    in_site_packages = "site-packages" in path.parts or "dist-packages" in path.parts
    is_installed = in_site_packages or any(map(path.is_relative_to, homes))
    if not (is_installed or package == "feedline" or path.suffix in (".so", ".pyd")):
        return None
    version = getattr(sys.modules.get(package), "__version__", "")
    return f"{name} {version} {_hash_file(path).hex() if path.is_file() else ''}"


def _hash_file(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
