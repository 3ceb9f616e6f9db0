"""Immutable values whose fields are their arguments, and the names under which they are saved."""

import dataclasses
import functools
import inspect
import reprlib
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, dataclass_transform, overload

import numpy as np

from feedline.core.errors import suggest_name
from feedline.ops.arguments import checked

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


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Value:
    """A subclass is a frozen dataclass that checks its arguments, and is equal to any with the same ones."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _aliases: ClassVar[Mapping[str, str]] = {"p": "prob"}

    def __init_subclass__(cls) -> None:
        own_init = "__init__" in vars(cls)
        dataclasses.dataclass(cls, frozen=True, eq=False, repr=False, init=not own_init)
        init = (_showing_the_form if own_init else _checking)(cls, cls.__init__)
        cls.__init__ = init  # type: ignore[method-assign]

    def _check(self) -> None:
        """Raise if arguments that are each valid do not go together."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and frozen(arguments_of(self)) == frozen(arguments_of(other))

    def __hash__(self) -> int:
        return hash((type(self), frozen(arguments_of(self))))

    def __repr__(self) -> str:
        shown = [f"{name}={_brief(value)}" for name, value in changed_arguments(self).items()]
        return f"{type(self).__name__}({', '.join(shown)})"


def changed_arguments(value: Value) -> dict[str, Any]:
    """The arguments that differ from their defaults."""
    return {
        field.name: given
        for field in dataclasses.fields(value)
        if frozen(given := getattr(value, field.name)) != frozen(field.default)
    }


def arguments_of(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}


def _showing_the_form(owner: type[Value], init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def build(self: Value, *positional: Any, **keywords: Any) -> None:
        try:
            init(self, *positional, **keywords)
        except dataclasses.FrozenInstanceError as error:
            given = inspect.signature(init).bind(self, *positional, **keywords)
            given.apply_defaults()
            form = f"class {owner.__name__}(T.{owner.__bases__[0].__name__}):"
            for each in list(given.signature.parameters.values())[1:]:
                default = "" if each.default is each.empty else f" = {each.default!r}"
                form += f"\n    {each.name}: {type(given.arguments[each.name]).__name__}{default}"
            raise TypeError(
                f"{owner.__name__} is immutable, so __init__ cannot assign to self. Leave __init__ out, and list "
                f"the arguments as annotated fields:\n\n{form}\n\n"
                "For a value that is computed from them, use functools.cached_property"
            ) from error

    return build


def _checking(owner: type[Value], init: Callable[..., None]) -> Callable[..., None]:
    fields = {field.name: field for field in dataclasses.fields(owner) if field.init}

    @functools.wraps(init)
    def build(self: Value, *positional: Any, **keywords: Any) -> None:
        for keyword in [keyword for keyword in keywords if keyword not in fields]:
            name = owner._aliases.get(keyword)
            if name not in fields:
                raise TypeError(
                    f"{owner.__name__} has no argument {keyword!r}. {suggest_name(keyword, fields)}"
                )
            if name in keywords:
                raise TypeError(f"{owner.__name__}: {keyword} is another name for {name}, so give only one")
            keywords[name] = keywords.pop(keyword)
        init(self, *positional, **keywords)
        for name in fields:
            object.__setattr__(self, name, checked(owner, name, getattr(self, name)))
        self._check()

    # The annotations are validators, which would fill a screen of `help`.
    plain = [each.replace(annotation=each.empty) for each in inspect.signature(init).parameters.values()]
    vars(build)["__signature__"] = inspect.Signature(plain)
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


class TakesP(Value):
    """Tells type checkers of `p=`, which is torchvision's name for a probability."""

    if TYPE_CHECKING:
        p: Any = dataclasses.field(default=None, kw_only=True)
