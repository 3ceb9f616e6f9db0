"""Libraries that only some features need."""

import importlib
from typing import Any


def need(module: str, *, extra: str) -> Any:
    """Import a module, or say which of feedline's extras brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which is not installed. Run: pip install 'feedline[{extra}]'",
            name=error.name,
        ) from error
