"""Image datasets to augmented training batches: fast, reproducible and resumable."""

import ast
import importlib
from pathlib import Path

# The stub lists the public names. Each is imported at first use, so that `import feedline` stays quick.
_MODULE_BY_NAME = {
    alias.name: statement.module
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}

__all__ = sorted(_MODULE_BY_NAME.keys() - {"open"})  # a star import must not hide the built-in


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("feedline")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")
    if _MODULE_BY_NAME[name] == "feedline":
        return importlib.import_module(f"feedline.{name}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return sorted(_MODULE_BY_NAME)
