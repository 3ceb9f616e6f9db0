"""Immutable values whose annotated fields are their arguments."""

import dataclasses
import functools
import reprlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, dataclass_transform

import numpy as np

from feedline.core.errors import suggestion
from feedline.steps.arguments import checked


@dataclass_transform(frozen_default=True)
class Value:
    """A subclass is a frozen dataclass that checks its arguments, and is equal to any with the same ones."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _aliases: ClassVar[Mapping[str, str]] = {"p": "prob"}

    def __init_subclass__(cls) -> None:
        own_init = "__init__" in vars(cls)
        dataclasses.dataclass(cls, frozen=True, eq=False, repr=False, init=not own_init)
        if not own_init:
            cls.__init__ = _with_aliases(cls, cls.__init__)  # type: ignore[method-assign]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and frozen(arguments_of(self)) == frozen(arguments_of(other))

    def __hash__(self) -> int:
        return hash((type(self), frozen(arguments_of(self))))

    def __repr__(self) -> str:
        shown = [
            f"{field.name}={_brief(value)}"
            for field in dataclasses.fields(self)
            if frozen(value := getattr(self, field.name)) != frozen(field.default)
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


def arguments_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}


def _with_aliases(owner: type[Value], init: Callable[..., None]) -> Callable[..., None]:
    fields = {field.name: field for field in dataclasses.fields(owner) if field.init}
    own_checks = getattr(owner, "_check", None)

    @functools.wraps(init)
    def build(self: Value, *positional: Any, **keywords: Any) -> None:
        for keyword in [keyword for keyword in keywords if keyword not in fields]:
            name = owner._aliases.get(keyword)
            if name not in fields:
                raise TypeError(
                    f"{owner.__name__} has no argument {keyword!r}. {suggestion(keyword, fields)}"
                )
            if name in keywords:
                raise TypeError(f"{owner.__name__}: {keyword} is another name for {name}, so give only one")
            keywords[name] = keywords.pop(keyword)
        init(self, *positional, **keywords)
        for name in fields:
            object.__setattr__(self, name, checked(owner, name, getattr(self, name)))
        if own_checks:
            own_checks(self)

    return build


def frozen(value: Any) -> Hashable:
    """Something hashable that is equal for equal arguments, NaN included."""
    if isinstance(value, dict):
        return frozen(tuple(value.items()))
    if isinstance(value, tuple | list):
        return tuple(map(frozen, value))
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, slice) or (isinstance(value, float) and np.isnan(value)):
        return (repr(value),)
    return value if isinstance(value, Hashable) else id(value)


def _brief(value: Any) -> str:
    if isinstance(value, tuple):
        items = [_brief(item) for item in value]
        if len(items) > 8:
            items[6:-1] = ["..."]
        return f"({', '.join(items)}{',' * (len(items) == 1)})"
    if isinstance(value, float):
        return repr(float(f"{value:.7g}"))
    return reprlib.repr(value) if isinstance(value, bytes | np.ndarray) else repr(value)
