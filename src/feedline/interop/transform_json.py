"""Reading transforms from JSON: `{"feedline": 1, "op": name, ...its arguments}`."""

import enum
import functools
import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from feedline.core import checks
from feedline.core.errors import suggest_name
from feedline.interop import mindspore_ops
from feedline.interop.json import (
    decode_arguments,
    error_at,
    locate_errors,
    omit_keys,
    parse_document,
    refuse_unknown_keys,
    require_key,
    strip_header,
)
from feedline.ops import public
from feedline.ops.arguments import get_annotations
from feedline.ops.containers import Compose
from feedline.ops.plugin import Plugin
from feedline.ops.python import Lambda, not_random
from feedline.ops.serialize import RESERVED_KEYS
from feedline.ops.step import Operation
from feedline.ops.value import REGISTRY, Value


def from_json(text: str | bytes, *, allow_plugins: bool = False) -> Operation:
    """Load a transform that `to_json` saved, or that MindSpore did. A list of them gives a `Compose`.

    Args:
        text: The JSON itself, and not the name of a file.
        allow_plugins: Let the text name a `Plugin`, and so run the code of a library of its choosing.
    """
    tree = parse_document(text)
    reader = TransformReader(checks.require_bool("allow_plugins", allow_plugins))
    if mindspore_ops.is_pipeline(tree):
        return mindspore_ops.read_image_steps(tree, reader.read_step)
    if is_dataset(tree):
        raise error_at("", "this is a dataset, not a transform. Load it with fl.from_json")
    return reader.read_document(tree)


def is_dataset(tree: object) -> bool:
    """Whether a parsed document holds a dataset, and not a transform."""
    return isinstance(tree, dict) and "op" not in tree and ("source" in tree or "steps" in tree)


def list_built_ins() -> dict[str, type[Operation]]:
    """Return the built-in transforms that a document may name."""
    return {
        name: cls
        for name, cls in vars(public).items()
        if isinstance(cls, type) and issubclass(cls, Operation)
        if not inspect.isabstract(cls) and cls is not Lambda
    }


@dataclass(frozen=True)
class TransformReader:
    """Builds transforms from parsed JSON. It imports nothing that the document names."""

    allow_plugins: bool

    def read_document(self, tree: object) -> Operation:
        """Read one step, or a bare list of them."""
        if not isinstance(tree, list):
            return self.read_step(tree, "")
        with locate_errors(""):
            return Compose([self.read_step(node, f"[{index}]") for index, node in enumerate(tree)])

    def read_step(self, node: object, location: str) -> Operation:
        """Read one step, in our format or in MindSpore's."""
        if mindspore_ops.is_operation(node):
            calls = mindspore_ops.translate_operation(node, location, self.read_step)
            steps = [self._build(name, arguments, location) for name, arguments in calls]
            return steps[0] if len(steps) == 1 else Compose(steps)
        body = strip_header(node, location)
        name = require_key(str, body, "op", location)
        arguments = decode_arguments(omit_keys(body, *RESERVED_KEYS), location, self.read_step)
        step = self._build(name, arguments, location, is_registered=body.get("registered") is True)
        with locate_errors(location):
            if isinstance(step, Lambda) and "gives_layout" in body:
                step = Lambda(step.lambd, body["gives_layout"])
            if checks.require_bool("not_random", body.get("not_random", False)):
                step = not_random(step)
        return step

    def _build(
        self, name: str, arguments: Mapping[str, Any], location: str, *, is_registered: bool = False
    ) -> Operation:
        factories = REGISTRY if is_registered else REGISTRY | list_built_ins()
        if name not in factories:
            raise error_at(
                location,
                f"there is no step {name!r:.80}. {suggest_name(name[:80], factories)} If it is your own, import "
                "the module that names it with @T.register before loading",
            )
        factory = factories[name]
        if isinstance(factory, type) and issubclass(factory, Plugin) and not self.allow_plugins:
            raise error_at(
                location, "a Plugin runs native code. If you trust this text, pass allow_plugins=True"
            )
        with locate_errors(location):
            if isinstance(factory, type):
                step = _instantiate(factory, name, arguments, location)
            elif arguments:
                check_keywords(factory, arguments, name, location)
                step = functools.partial(factory, **arguments)
            else:
                step = factory
            return step if isinstance(step, Operation) else Lambda(step)


def check_keywords(
    function: Callable[..., Any], keywords: Collection[str], owner: str, location: str
) -> None:
    """Raise if the function has no parameter for one of the keywords."""
    parameters = inspect.signature(function).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        refuse_unknown_keys(keywords, parameters, owner, location)


def _instantiate(cls: type, name: str, saved: Mapping[str, Any], location: str) -> Any:
    aliases = cls._aliases if issubclass(cls, Value) else {}
    check_keywords(cls, [key for key in saved if key not in aliases], name, location)
    annotations = get_annotations(cls) if issubclass(cls, Operation) else {}
    arguments = {key: _restore_enum(annotations.get(key), value) for key, value in saved.items()}
    for key, parameter in inspect.signature(cls).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL and key in arguments:
            return cls(*require_key(list, arguments, key, location), **omit_keys(arguments, key))
    return cls(**arguments)


def _restore_enum(annotation: Any, value: Any) -> Any:
    """Convert a name to a member, if the annotation has an enum in it. Only that tells a saved member from text."""
    if not isinstance(value, str):
        return value
    if not isinstance(annotation, enum.EnumType):
        for part in typing.get_args(annotation):
            value = _restore_enum(part, value)
        return value
    members: Mapping[str, Any] = annotation.__members__
    if value not in members:
        raise ValueError(f"{value!r:.80} is not a {annotation.__name__}. {suggest_name(value[:80], members)}")
    return members[value]
