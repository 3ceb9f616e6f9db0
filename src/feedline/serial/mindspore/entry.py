"""The settings of one operation in MindSpore's JSON. One that has no counterpart is an error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.serial.values import array_of

_BOOKKEEPING = {"random", "implementation", "device_target", "transforms", "output_type"}
# Native entries number their enums differently from Python ones. Area interpolation has no counterpart.
_NATIVE_FILTERS = {0: "bilinear", 1: "nearest", 2: "bicubic", 4: "bicubic"}
_PYTHON_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 5: "bicubic"}
_BORDERS = ("constant", "edge", "reflect", "symmetric")


@dataclass
class Entry:
    """One operation's settings, and which of them have been read."""

    name: str
    settings: Mapping[str, Any]
    in_python: bool
    members: Sequence[object] = ()
    read: set[str] = field(default_factory=set)

    def __getitem__(self, key: str) -> Any:
        return _as_typed(self.exactly(key))

    def exactly(self, key: str) -> Any:
        if key not in self.settings:
            raise ValueError(f"MindSpore's {self.name} lacks its {key!r}")
        self.read.add(key)
        return self.settings[key]

    def some(self, *keys: str) -> dict[str, Any]:
        return {key: self[key] for key in keys}

    def either(self, *keys: str) -> Any:
        """A setting that Python and native entries name differently, or that one holds twice."""
        self.read.update(keys)
        return self[next((key for key in keys if key in self.settings), keys[0])]

    def numbers(self, key: str) -> list[float]:
        values = self[key]
        if not isinstance(values, list) or not values or not {int, float}.issuperset(map(type, values)):
            raise self.refusal(key)
        return values

    def choice(self, key: str, meanings: Mapping[Any, Any]) -> Any:
        value = self[key]
        if isinstance(value, list | dict) or value not in meanings:
            raise self.refusal(key)
        return meanings[value]

    def only(self, key: str, *allowed: object) -> None:
        if key in self.settings and self[key] not in allowed:
            raise self.refusal(key)

    def constant(self, key: str) -> Array | None:
        return None if self.settings.get(key) is None else constant(self.exactly(key))

    def scalar(self, key: str) -> Any:
        return None if (array := self.constant(key)) is None else array.item()

    def filter(self, key: str = "interpolation") -> str:
        return str(self.choice(key, _PYTHON_FILTERS if self.in_python else _NATIVE_FILTERS))

    def border(self) -> dict[str, Any]:
        modes = {word: word for word in _BORDERS} if self.in_python else dict(enumerate(_BORDERS))
        return {
            "padding": one(self["padding"]),
            "fill": one(self["fill_value"]),
            "padding_mode": self.choice("padding_mode", modes),
        }

    def warp(self, key: str = "interpolation") -> dict[str, Any]:
        return {"interpolation": self.filter(key), "fill": one(self["fill_value"])}

    def refusal(self, key: str) -> ValueError:
        return ValueError(f"MindSpore's {self.name} with {key}={self.settings[key]!r:.80} cannot carry over")

    def refuse_the_rest(self) -> None:
        for key, value in self.settings.items():
            if key not in self.read | _BOOKKEEPING and value is not None:
                raise self.refusal(key)


def _as_typed(value: Any) -> Any:
    """Floats were rounded to float32. A simple fraction or short decimal that rounds the same was meant."""
    if isinstance(value, list):
        return [_as_typed(item) for item in value]
    if isinstance(value, float) and abs(value) < 1e38 and float(np.float32(value)) == value:
        fraction = float(Fraction(value).limit_denominator(255))
        return fraction if np.float32(fraction) == value else float(str(np.float32(value)))
    return value


def one(values: Any) -> Any:
    """One number for a list that only repeats it."""
    return (
        values[0]
        if isinstance(values, list) and values and values.count(values[0]) == len(values)
        else values
    )


def constant(node: Any) -> Array:
    if not isinstance(node, dict) or node.keys() != {"data", "shape", "type"}:
        raise ValueError(f"expected a constant with data, shape and type, not {node!r:.80}")
    return array_of(node["data"], "str" if node["type"] == "string" else str(node["type"]), node["shape"])
