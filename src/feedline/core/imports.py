"""Importing what only some features need, when they first need it."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from feedline.core.threads import defer_interrupts


def import_extra(module: str, *, extra: str) -> Any:
    """Import a module, or say which of feedline's extras brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which is not installed. Run: pip install 'feedline[{extra}]'",
            name=error.name,
        ) from error


def make_lazy_getattr(package: str) -> Callable[[str], ModuleType]:
    """Make a `__getattr__` for a package, which imports each of its modules on first use."""

    def load(name: str) -> ModuleType:
        if name.startswith("_"):
            raise AttributeError(name)
        with defer_interrupts():  # half of Numba cannot be imported again
            return importlib.import_module(f"{package}.{name}")

    return load
