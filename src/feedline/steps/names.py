"""The names under which steps are saved, and from which their draws are keyed."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

Named = TypeVar("Named", bound=Callable[..., Any])

_registered: dict[str, Any] = {}
_NAME = "_feedline_name"  # on the step itself, so that a worker process knows it too


@overload
def register(name: str) -> Callable[[Named], Named]: ...
@overload
def register(name: Named) -> Named: ...
def register(name: str | Named) -> Callable[[Named], Named] | Named:
    """Name a function or a `Transform` class of your own, so that pipelines with it can be saved and loaded.

    Use it as `@T.register("name")`, or as `@T.register` for the function's own name. A later use of a name
    replaces an earlier one, as when a notebook cell runs again.
    """
    if isinstance(name, str):
        return functools.partial(_register, name)
    if not hasattr(name, "__name__") or name.__name__ == "<lambda>":
        raise TypeError(f'{name!r} has no name of its own. Give one: T.register("name")(step)')
    return _register(name.__name__, name)


def _register(name: str, step: Named) -> Named:
    if not callable(step):
        raise TypeError(f"T.register names a function or a Transform class, not {step!r}")
    if not name:
        raise ValueError("T.register needs a name that is not empty")
    try:
        setattr(step, _NAME, name)
    except AttributeError:
        raise TypeError(f"{step!r} cannot carry a name. Wrap it in a function, and register that") from None
    _registered[name] = step
    return step


def is_built_in(cls: object) -> bool:
    """Whether this is one of feedline's own classes. A user's subclass of one is not."""
    return isinstance(cls, type) and cls.__module__.startswith("feedline.")


def registered() -> dict[str, Any]:
    return dict(_registered)


def given_name(step: object) -> str | None:
    """The name of this very class or function. A subclass or a wrapper does not inherit it."""
    if isinstance(step, type) and is_built_in(step) and hasattr(step, "_bind"):
        return step.__name__
    name = getattr(step, "__dict__", {}).get(_NAME)
    inherited = getattr(getattr(step, "__wrapped__", None), _NAME, None)
    return None if name == inherited else name


def name_of(op: object) -> str:
    return given_name(type(op)) or type(op).__name__
