"""Checking the new names of columns."""

from collections.abc import Collection, Mapping
from typing import Any

from feedline.core.errors import listing, suggestion


def checked_names(given: object, more: Mapping[str, object], columns: Collection[str]) -> dict[str, str]:
    """The new name for each old one."""
    names: dict[Any, Any] = (
        {**given, **more} if isinstance(given, Mapping) else dict(more) if given is None else {}
    )
    if not names or not all(isinstance(each, str) and each for pair in names.items() for each in pair):
        raise TypeError(
            'rename takes a new name for each old one, as in rename(img="image") or rename({"img": "image"})'
        )
    for old, new in names.items():
        if old not in columns:
            hint = f"The old name comes first, as in rename({new}={old!r})" if new in columns else ""
            raise ValueError(f"rename: there is no column {old!r}. {hint or suggestion(old, columns)}")
    after = [names.get(name, name) for name in columns]
    if taken := {new for new in names.values() if after.count(new) > 1}:
        raise ValueError(
            f"rename: two columns would be named {listing(sorted(taken))}. Drop one with keep first"
        )
    return names
