"""Checks for the arguments of plain functions. Transforms declare theirs as types.

Each returns the value in plain Python types. `name` is what its errors call the argument.
"""

from collections.abc import Collection, Sequence
from typing import TypeVar

import numpy as np

from feedline.core.errors import format_list

Choice = TypeVar("Choice", bound=str)


def require_int(name: str, value: object, *, least: int = 0) -> int:
    """Check that a value is an integer, not a bool, and no less than `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def require_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def require_choice(name: str, value: Choice, choices: Collection[str]) -> Choice:
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {format_list(choices)}, not {value!r}")
    return value


def require_names(name: str, value: str | Sequence[str]) -> tuple[str, ...]:
    """Check that a value is one name or a list of distinct ones, and return them as a tuple."""
    items = (value,) if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise TypeError(f"{name} must be a name or a list of names, not {value!r}")
    if not items or len(set(items)) < len(items):
        raise ValueError(f"{name} must hold at least one name, and none twice: got {value!r}")
    return tuple(items)


def require_class_names(value: Sequence[str]) -> tuple[str, ...]:
    """Check that `classes` is a list, tuple or array of strings."""
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise TypeError(f"classes must be a list of names, not {value!r:.80}")
    return tuple(items)


def require_pair(name: str, value: object, *, least: int = 0) -> tuple[int, int]:
    """Check that a value is one integer or two, each no less than `least`, and return two."""
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, list | tuple):
        items = items, items
    if len(items) != 2:
        raise ValueError(f"{name} must be one int or two, not {value!r:.80}")
    return require_int(name, items[0], least=least), require_int(name, items[1], least=least)
