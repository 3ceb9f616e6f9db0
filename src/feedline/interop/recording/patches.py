"""Replacing some functions of other libraries for the length of a fetch, and what a fetch keeps meanwhile.

A patch is seen by every thread, so each passes its call on unless `current.fetch` is set.
"""

import functools
import operator
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from PIL import Image

from feedline.engine.replay import Usage
from feedline.io.seek_index import IndexFiles

Calls: TypeAlias = Counter[tuple[str, str]]
"""How often something happened, by one of the outcomes below and the name of the call."""
RECORDED, FORCED, DECLINED = "recorded", "pixels forced by", "left to its library"


@dataclass
class Fetch:
    """The state of one thread while it makes one batch."""

    index: IndexFiles
    usage: Usage
    calls: Calls
    images: list["weakref.ref[Image.Image]"] = field(default_factory=list)
    """Those that were given a record in place of pixels."""


class _Current(threading.local):
    fetch: Fetch | None = None


current = _Current()


class Patch:
    """A library's attribute, and what takes its place. `owner` is a class, or the dict of a module or registry.

    `function` is called with the fetch and then the call's arguments. It returns `NotImplemented` to leave the call
    to the library. For a property, it is called once with that, and returns the new one. With no function the
    attribute stays, and is only watched for other people's patches.
    """

    def __init__(self, owner: Any, name: str, function: Callable[..., Any] | None = None) -> None:
        self._owner, self._name, self._function = owner, name, function
        is_dict = isinstance(owner, dict)
        self._is_inherited = not is_dict and name not in vars(owner)
        self._get = functools.partial(dict.get if is_dict else getattr, owner, name, None)
        self._set: Callable[[Any], None] = functools.partial(
            operator.setitem if is_dict else setattr, owner, name
        )
        self._original = self._replacement = None

    def is_intact(self) -> bool:
        """Return whether the attribute is the library's own, and not someone else's patch."""
        value = self._get()
        if value is not self._original and _is_from_library(value):
            self._original, self._replacement = value, self._wrap(value) if self._function else value
        return value is self._original and value is not None

    def apply(self) -> None:
        if self._replacement is not self._original:
            self._set(self._replacement)

    def restore(self) -> None:
        if self._replacement is self._original or self._get() is not self._replacement:
            return
        if self._is_inherited:
            delattr(self._owner, self._name)
        else:
            self._set(self._original)

    def _wrap(self, original: Any) -> Any:
        function = self._function
        assert function
        if isinstance(original, property):
            return function(original)

        def call(*arguments: Any, **keywords: Any) -> Any:
            fetch = current.fetch
            if fetch is None or (result := function(fetch, *arguments, **keywords)) is NotImplemented:
                return original(*arguments, **keywords)
            return result

        vars(call)["__prepare_scriptable__"] = lambda: original  # TorchScript would compile this wrapper
        return functools.wraps(original)(call)


@dataclass
class PatchGroup:
    """Patches that are applied together or not at all."""

    name: str
    patches: Sequence[Patch]
    probe: Callable[[], object]
    """Makes some of the patched calls. They are used only if it returns the same with and without them."""
    is_faithful: bool | None = None


def _is_from_library(value: Any) -> bool:
    """Return whether a function was written in a library that we patch. `functools.wraps` does not hide this."""
    value = getattr(value, "fget", value)
    module = getattr(value, "__globals__", {}).get("__name__") or type(value).__module__
    return module.partition(".")[0] in ("PIL", "builtins", "torch", "torchvision")
