"""Immutable values whose fields are their arguments, and the names under which they are saved."""

import dataclasses
import functools
import inspect
import reprlib
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, dataclass_transform, overload

import numpy as np

from feedline.core.errors import suggest_name
from feedline.ops.arguments import validate_argument

StepT = TypeVar("StepT", bound=Callable[..., Any])

REGISTRY: dict[str, Any] = {}
"""Users' functions and classes, by the names that `register` gave them."""
_NAME_ATTRIBUTE = "_feedline_name"  # set on the step itself, so that a worker process knows the name too


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Value:
    """A base whose subclasses are frozen dataclasses that validate their arguments and compare equal by them."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _aliases: ClassVar[Mapping[str, str]] = {"p": "prob"}
    """Other keywords that the constructor accepts, and the field that each stands for."""

    def __init_subclass__(cls) -> None:
        defines_init = "__init__" in vars(cls)
        dataclasses.dataclass(cls, frozen=True, eq=False, repr=False, init=not defines_init)
        wrap = _explain_immutability if defines_init else _add_validation
        cls.__init__ = wrap(cls, cls.__init__)  # type: ignore[method-assign]

    def _check(self) -> None:
        """Raise if arguments that are each valid do not go together."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and freeze(get_arguments(self)) == freeze(get_arguments(other))

    def __hash__(self) -> int:
        return hash((type(self), freeze(get_arguments(self))))

    def __repr__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        """Its `repr`, which every direct call needs for the title of a step."""
        arguments = [f"{name}={_abbreviate(value)}" for name, value in get_changed_arguments(self).items()]
        return f"{type(self).__name__}({', '.join(arguments)})"


def get_arguments(value: Any) -> dict[str, Any]:
    """Return the keyword arguments that would build this dataclass again."""
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}


def get_changed_arguments(value: Value) -> dict[str, Any]:
    """Return the arguments that differ from their defaults."""
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if freeze(getattr(value, field.name)) != freeze(field.default)
    }


def freeze(value: Any) -> Hashable:
    """Return a hashable key that is equal for equal arguments, NaN included."""
    if isinstance(value, dict):
        return freeze(tuple(value.items()))
    if isinstance(value, tuple | list):
        return tuple(map(freeze, value))
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, slice) or (isinstance(value, float) and np.isnan(value)):
        return (repr(value),)
    return value if isinstance(value, Hashable) else id(value)


def _add_validation(cls: type[Value], init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a generated `__init__`, to accept aliases and to validate each argument by its annotation."""
    names = [field.name for field in dataclasses.fields(cls) if field.init]

    @functools.wraps(init)
    def validating_init(self: Value, *positional: Any, **keywords: Any) -> None:
        for keyword in [keyword for keyword in keywords if keyword not in names]:
            name = cls._aliases.get(keyword)
            if name not in names:
                raise TypeError(f"{cls.__name__} has no argument {keyword!r}. {suggest_name(keyword, names)}")
            if name in keywords:
                raise TypeError(f"{cls.__name__}: {keyword} is another name for {name}, so give only one")
            keywords[name] = keywords.pop(keyword)
        init(self, *positional, **keywords)
        for name in names:
            object.__setattr__(self, name, validate_argument(cls, name, getattr(self, name)))
        self._check()

    # The annotations are validators, which would fill a screen of `help`.
    parameters = inspect.signature(init).parameters.values()
    vars(validating_init)["__signature__"] = inspect.Signature(
        [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    )
    return validating_init


def _explain_immutability(cls: type[Value], init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a hand-written `__init__`, so that assigning to `self` shows how to write the class with fields."""

    @functools.wraps(init)
    def explaining_init(self: Value, *positional: Any, **keywords: Any) -> None:
        try:
            init(self, *positional, **keywords)
        except dataclasses.FrozenInstanceError as error:
            call = inspect.signature(init).bind(self, *positional, **keywords)
            call.apply_defaults()
            example = f"class {cls.__name__}(T.{cls.__bases__[0].__name__}):"
            for name, parameter in list(call.signature.parameters.items())[1:]:
                default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
                example += f"\n    {name}: {type(call.arguments[name]).__name__}{default}"
            raise TypeError(
                f"{cls.__name__} is immutable, so __init__ cannot assign to self. Leave __init__ out, and list "
                f"the arguments as annotated fields:\n\n{example}\n\n"
                "For a value that is computed from them, use functools.cached_property"
            ) from error

    return explaining_init


def _abbreviate(value: Any) -> str:
    """Return a `repr` in which long tuples, arrays and floats are shortened."""
    if isinstance(value, tuple):
        items = [_abbreviate(item) for item in value]
        if len(items) > 8:
            items[6:-1] = ["..."]
        return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
    if isinstance(value, float):
        return repr(float(f"{value:.7g}"))
    return reprlib.repr(value) if isinstance(value, bytes | np.ndarray) else repr(value)


class TakesP(Value):
    """A mixin that tells type checkers of `p=`, which is torchvision's name for a probability."""

    if TYPE_CHECKING:
        p: Any = dataclasses.field(default=None, kw_only=True)


@overload
def register(name: str) -> Callable[[StepT], StepT]: ...


@overload
def register(name: StepT) -> StepT: ...


def register(name: str | StepT) -> Callable[[StepT], StepT] | StepT:
    """Name a function or a `Transform` class of your own, so that pipelines with it can be saved and loaded.

    A later use of a name replaces an earlier one, as when a notebook cell runs again. Random draws are keyed by the
    name, so renaming a step changes them.

    Args:
        name: The name, as in `@T.register("name")`. Or the function or class itself, as in `@T.register`, to use
            its own name.
    """
    if isinstance(name, str):
        return functools.partial(_register, name)
    if not hasattr(name, "__name__") or name.__name__ == "<lambda>":
        raise TypeError(f'{name!r} has no name of its own. Give one: T.register("name")(step)')
    return _register(name.__name__, name)


def _register(name: str, step: StepT) -> StepT:
    if not callable(step):
        raise TypeError(f"T.register names a function or a Transform class, not {step!r}")
    if not name:
        raise ValueError("T.register needs a name that is not empty")
    try:
        setattr(step, _NAME_ATTRIBUTE, name)
    except AttributeError:
        raise TypeError(f"{step!r} cannot carry a name. Wrap it in a function, and register that") from None
    REGISTRY[name] = step
    return step


def is_built_in(cls: object) -> bool:
    """Whether this is one of feedline's own classes. A user's subclass of one is not."""
    return isinstance(cls, type) and cls.__module__.startswith("feedline.")


def find_registered_name(step: object) -> str | None:
    """Return the name of a built-in transform class, or of a registered step. No subclass or wrapper inherits it."""
    if isinstance(step, type) and is_built_in(step) and hasattr(step, "_bind"):
        return step.__name__
    name = getattr(step, "__dict__", {}).get(_NAME_ATTRIBUTE)
    inherited = getattr(getattr(step, "__wrapped__", None), _NAME_ATTRIBUTE, None)
    return None if name == inherited else name


def get_op_name(op: object) -> str:
    """Return the name that keys a transform's draws: the registered name of its class, or else the class's own."""
    return find_registered_name(type(op)) or type(op).__name__
