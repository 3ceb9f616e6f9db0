"""What a function finds outside itself, and which code is the user's own and which is installed."""

import contextlib
import dis
import functools
import hashlib
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any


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
