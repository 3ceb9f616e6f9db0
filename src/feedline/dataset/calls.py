"""How a dataset was made: what equality, JSON and a loader's saved state go by."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from feedline.steps.value import frozen


@dataclass(frozen=True, eq=False)
class Call:
    """A source function or a `Dataset` method, with its arguments by name."""

    name: str
    arguments: Mapping[str, Any]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and self._value() == other._value()

    def __hash__(self) -> int:
        return hash(self._value())

    def _value(self) -> object:
        return self.name, frozen(dict(self.arguments))
