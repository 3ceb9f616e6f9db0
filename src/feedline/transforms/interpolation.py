"""Interpolation as users name it: a word, a Pillow constant or torchvision's enum."""

import enum
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, WithJsonSchema

from feedline.transforms.arguments import meaning

Filter: TypeAlias = Literal["nearest", "bilinear", "bicubic", "lanczos"]
PILLOW_NUMBERS: dict[Filter, int] = {"nearest": 0, "bilinear": 2, "bicubic": 3, "lanczos": 1}

# Pillow's nearest takes the pixel under the centre, which torchvision calls exact.
_SYNONYMS = {"nearest-exact": "nearest", "nearest_exact": "nearest", "linear": "bilinear", "cubic": "bicubic"}


def filter_of(value: Any) -> Filter:
    value = value.value if isinstance(value, enum.Enum) else value
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise TypeError("it is not a word or a constant")
    word = _SYNONYMS.get(value.lower(), value.lower()) if isinstance(value, str) else None
    for name, number in PILLOW_NUMBERS.items():
        if name == word or number == value:
            return name
    raise ValueError("there is no such filter")


Interpolation: TypeAlias = Annotated[
    Any,
    BeforeValidator(filter_of),
    WithJsonSchema({"enum": list(PILLOW_NUMBERS)}),
    meaning(
        '"nearest", "bilinear", "bicubic" or "lanczos", or the constant of Pillow or torchvision for one'
    ),
]
