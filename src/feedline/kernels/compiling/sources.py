"""Hashing the source that a kernel depends on, so that editing a helper or a constant recompiles it."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

PACKAGE = "feedline.kernels"
ROOT = Path(sys.modules[PACKAGE].__path__[0])

# A whole import statement, which may go on in brackets or after a backslash.
_IMPORT = re.compile(
    rb"^[ \t]*((?:from [\w. ]+ )?import (?:\((?:#.*\n|[^)#])*\)|(?:.*\\\r?\n)*.*))", re.MULTILINE
)


def hash_sources(function: Callable[..., Any]) -> list[bytes]:
    """Return the hashes of a function's module, and of the kernel modules that it imports, directly or not.

    Each file is read only once, so call this on import: after an upgrade, the file is no longer the code that runs.
    """
    digests, pending = {}, [Path(function.__code__.co_filename)]
    while pending:
        if (path := pending.pop()) not in digests:
            digests[path], imported = _read_module(path)
            pending += imported
    return sorted(digests.values())


@functools.cache
def _read_module(path: Path) -> tuple[bytes, list[Path]]:
    """Return a module's hash, and the files of the kernel modules that it imports."""
    source = path.read_bytes()
    subpackages = path.parent.relative_to(ROOT).parts if path.is_relative_to(ROOT) else ()
    names = _find_imports(source, ".".join([PACKAGE, *subpackages]))
    return hashlib.sha256(source).digest(), [file for name in names for file in _find_files(name)]


def _find_imports(source: bytes, package: str) -> Iterator[str]:
    """Yield the full name of each thing that is imported. Parsing whole modules would slow every start."""
    for statement in _IMPORT.findall(source):
        if b"kernels" in statement or statement.startswith(b"from ."):
            with contextlib.suppress(SyntaxError, ImportError):  # it was a line of a docstring
                match ast.parse(statement).body[0]:
                    case ast.Import(aliases):
                        yield from (alias.name for alias in aliases)
                    case ast.ImportFrom(module, aliases, level):
                        parent = importlib.util.resolve_name("." * level + (module or ""), package)
                        yield from (f"{parent}.{alias.name}" for alias in aliases)


@functools.cache
def _find_files(name: str) -> list[Path]:
    """Return the files of the kernel module or package that has this name, or that holds the thing that has."""
    if not f"{name}.".startswith(f"{PACKAGE}."):
        return []
    path = ROOT.joinpath(*name.split(".")[2:])
    if f"{path.name}.py" in _list_folder(path.parent):
        return [path.with_suffix(".py")]
    if path.name in _list_folder(path.parent):
        return [*path.rglob("*.py")]
    return _find_files(name.rpartition(".")[0])


@functools.cache
def _list_folder(folder: Path) -> set[str]:
    """Return the exact names in a folder. On some systems, `exists` would ignore their case."""
    return set(os.listdir(folder)) if folder.is_dir() else set()
