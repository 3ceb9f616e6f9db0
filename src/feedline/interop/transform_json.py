"""Transforms as JSON: `{"feedline": 1, "op": name, ...every argument}`."""

import enum
import functools
import inspect
import reprlib
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from feedline import transforms
from feedline.core import checks
from feedline.core.errors import suggest_name
from feedline.interop import mindspore_ops
from feedline.interop.json import (
    at,
    decoded,
    encoded,
    fault,
    member,
    parsed,
    refuse_unknown,
    unversioned,
    written,
)
from feedline.ops import value as names
from feedline.ops.arguments import annotations
from feedline.ops.containers import Compose
from feedline.ops.plugin import Plugin
from feedline.ops.python import Lambda, not_random
from feedline.ops.step import Operation
from feedline.ops.value import Value, arguments_of

_RESERVED = ("feedline", "op", "registered", "not_random", "gives_layout")


def to_json(operation: Operation) -> str:
    return written(tree_of(operation))


def from_json(text: str | bytes, *, allow_plugins: bool) -> Operation:
    tree, parser = parsed(text), Parser(checks.flag("allow_plugins", allow_plugins))
    if mindspore_ops.is_pipeline(tree):
        return mindspore_ops.image_steps(tree, parser.step)
    if is_dataset(tree):
        raise fault("", "this is a dataset, not a transform. Load it with fl.from_json")
    return parser.whole(tree)


def is_dataset(tree: object) -> bool:
    return isinstance(tree, dict) and "op" not in tree and not {"source", "steps"}.isdisjoint(tree)


def tree_of(step: object) -> dict[str, Any]:
    if not isinstance(step, Operation):
        raise ValueError(f"{reprlib.repr(step)} cannot be saved as JSON. Use numbers, text, lists or arrays")
    named, arguments = step.parts() if isinstance(step, Lambda) else (type(step), arguments_of(step))
    name = names.given_name(named)
    if name is None:
        raise ValueError(
            f"{step!r} cannot be saved, because it has no registered name. Put @T.register above its "
            'function, Transform class or dataclass. Any other callable takes T.register("name")(step)'
        )
    if clash := [key for key in arguments if key in _RESERVED]:
        raise ValueError(f"{name} cannot be saved, because the format uses the key {clash[0]!r}. Rename it")
    tree: dict[str, Any] = {"op": name}
    if not names.is_built_in(named):
        tree["registered"] = True
    if isinstance(step, Lambda) and not step.random and getattr(named, "random", True) is not False:
        tree["not_random"] = True
    if isinstance(step, Lambda) and step.layout:
        tree["gives_layout"] = step.layout
    return tree | {key: encoded(value, tree_of) for key, value in arguments.items()}


def built_ins() -> dict[str, type[Operation]]:
    public = {name: vars(transforms)[name] for name in transforms.__all__}
    return {name: cls for name, cls in public.items() if _is_operation(cls) and cls is not Lambda}


def _is_operation(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, Operation) and not inspect.isabstract(cls)


@dataclass(frozen=True)
class Parser:
    allow_plugins: bool

    def whole(self, tree: object) -> Operation:
        """One step, or a bare list of them."""
        if not isinstance(tree, list):
            return self.step(tree, "")
        with at(""):
            return Compose([self.step(node, f"[{index}]") for index, node in enumerate(tree)])

    def step(self, node: object, place: str) -> Operation:
        if mindspore_ops.is_operation(node):
            steps = [self.build(*call, place) for call in mindspore_ops.calls_for(node, place, self.step)]
            return steps[0] if len(steps) == 1 else Compose(steps)
        given = unversioned(node, place)
        name = member(str, given, "op", place)
        arguments = {
            key: decoded(value, f"{place}.{key}", self.step)
            for key, value in given.items()
            if key not in _RESERVED
        }
        step = self.build(name, arguments, place, registered=given.get("registered") is True)
        with at(place):
            if isinstance(step, Lambda) and "gives_layout" in given:
                step = Lambda(step.lambd, given["gives_layout"])
            declared = checks.flag("not_random", given.get("not_random", False))
            return typing.cast(Operation, not_random(step)) if declared else step

    def build(
        self, name: str, arguments: Mapping[str, Any], place: str, *, registered: bool = False
    ) -> Operation:
        known = names.registered() if registered else names.registered() | built_ins()
        if name not in known:
            raise fault(
                place,
                f"there is no step {name!r:.80}. {suggest_name(name[:80], known)} If it is your own, import "
                "the module that names it with @T.register before loading",
            )
        named = known[name]
        if isinstance(named, type) and issubclass(named, Plugin) and not self.allow_plugins:
            raise fault(place, "a Plugin runs native code. If you trust this text, pass allow_plugins=True")
        with at(place):
            if isinstance(named, type):
                step = _instance(named, name, arguments, place)
            elif arguments:
                check_keys(named, arguments, name, place)
                step = functools.partial(named, **arguments)
            else:
                step = named
            return step if isinstance(step, Operation) else Lambda(step)


def check_keys(function: Callable[..., Any], keys: Collection[str], owner: str, place: str) -> None:
    parameters = inspect.signature(function).parameters
    if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
        refuse_unknown(keys, parameters, owner, place)


def _instance(cls: type, name: str, given: Mapping[str, Any], place: str) -> Any:
    aliases = cls._aliases if issubclass(cls, Value) else {}
    check_keys(cls, [key for key in given if key not in aliases], name, place)
    hints = annotations(cls) if issubclass(cls, Operation) else {}
    arguments = {key: _enum_member(hints.get(key), value) for key, value in given.items()}
    for parameter in inspect.signature(cls).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL and parameter.name in arguments:
            listed = member(list, arguments, parameter.name, place)
            del arguments[parameter.name]
            return cls(*listed, **arguments)
    return cls(**arguments)


def _enum_member(annotation: Any, value: Any) -> Any:
    """A member is saved by its name, so only the annotation tells it from text."""
    if not isinstance(value, str):
        return value
    if not isinstance(annotation, enum.EnumType):
        return functools.reduce(
            lambda found, part: _enum_member(part, found), typing.get_args(annotation), value
        )
    members: Mapping[str, Any] = annotation.__members__
    if value not in members:
        raise ValueError(f"{value!r:.80} is not a {annotation.__name__}. {suggest_name(value[:80], members)}")
    return members[value]
