"""The types of transforms' arguments, and how they are checked.

An annotation is all that a transform declares: it validates the argument, words the error and makes the
JSON Schema.
"""

import enum
import functools
import reprlib
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema
from pydantic.fields import FieldInfo

from feedline.batch.user_values import is_tensor
from feedline.core.spec import BoxFormat

MAX_PIXELS_A_SIDE = 1 << 16
_STRICT = pydantic.ConfigDict(strict=True, arbitrary_types_allowed=True)
_TYPE_ERRORS = ("_type", "is_instance_of", "sequence_str", "none_required")


def meaning(expected: str) -> Any:
    """Completes the sentence "size must be ..."."""
    return Field(description=expected)


def dtype_named(name: Any) -> np.dtype[Any]:
    """As `np.dtype`, which knows bfloat16 only once ml_dtypes has been imported."""
    if isinstance(name, str) and name == "bfloat16":
        import ml_dtypes

        name = ml_dtypes.bfloat16
    dtype: np.dtype[Any] = np.dtype(name)
    return dtype


def is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" or dtype.name == "bfloat16"


def _dtype_name(value: Any) -> str:
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    if value is None:
        raise TypeError("None is not a dtype")
    dtype = dtype_named("str" if isinstance(value, str) and value == "string" else value)
    if not is_number(dtype) and dtype.kind not in "SU":
        raise TypeError(f"{dtype} is not a bool, integer, float, str or bytes dtype")
    return {"S": "bytes", "U": "str"}.get(dtype.kind, dtype.name)


def range_of(most_ends: int) -> tuple[Any, ...]:
    """Annotates a sequence that holds one range or more, each with its lower end first."""
    return Field(min_length=2, max_length=most_ends), AfterValidator(_in_pairs)


def _in_pairs(ends: Sequence[float]) -> Sequence[float]:
    if any(least > most for least, most in zip(ends[::2], ends[1::2], strict=True)):
        raise ValueError("the lower end comes first")
    return ends


def _not_three(sides: Sequence[int]) -> Sequence[int]:
    if len(sides) == 3:
        raise ValueError("three sides say nothing of the fourth")
    return sides


def _word_of(given: Any) -> Any:
    """In any case, or as another library's constant."""
    word = given.value if isinstance(given, enum.Enum) else given
    return word.lower() if isinstance(word, str) else word


Finite: TypeAlias = Annotated[float, Field(allow_inf_nan=False)]
Positive: TypeAlias = Annotated[Finite, Field(gt=0)]
Fraction: TypeAlias = Annotated[float, Field(ge=0, le=1), meaning("a number from 0 to 1")]
Count: TypeAlias = Annotated[int, Field(gt=0), meaning("an int above 0")]
Side: TypeAlias = Annotated[int, Field(gt=0, le=MAX_PIXELS_A_SIDE)]
Margin: TypeAlias = Annotated[int, Field(ge=0, le=MAX_PIXELS_A_SIDE)]

Size: TypeAlias = Annotated[
    Side | Annotated[Sequence[Side], Field(min_length=1, max_length=2)],
    meaning(f"an int from 1 to {MAX_PIXELS_A_SIDE}, or two of them: (height, width)"),
]
Padding: TypeAlias = Annotated[
    Margin | Annotated[Sequence[Margin], Field(min_length=1, max_length=4), AfterValidator(_not_three)],
    meaning("an int from 0, or (horizontal, vertical), or (left, top, right, bottom)"),
]
BoxFormatName: TypeAlias = Annotated[
    BoxFormat,
    BeforeValidator(_word_of),
    meaning('"xyxy", "xywh" or "cxcywh". Oriented boxes are not supported'),
]
PaddingMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric"]
ByChannel: TypeAlias = Annotated[
    Finite | Annotated[Sequence[Finite], Field(min_length=1)], meaning("a number, or one for each channel")
]
Shares: TypeAlias = Annotated[Sequence[Fraction], *range_of(2), meaning("(least, most), both from 0 to 1")]
Ratios: TypeAlias = Annotated[Sequence[Positive], *range_of(2), meaning("(least, most), both above 0")]
DType: TypeAlias = Annotated[
    Any,
    BeforeValidator(_dtype_name),
    WithJsonSchema({"type": "string"}),
    meaning('a dtype, such as "float32" or np.uint8'),
]


def pair(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


@functools.cache
def annotations(owner: type) -> dict[str, Any]:
    return typing.get_type_hints(owner, include_extras=True)


@functools.cache
def adapter(owner: type, name: str) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(annotations(owner)[name], config=_STRICT)


def checked(owner: type, name: str, given: Any) -> Any:
    """The argument as it is kept: plain Python numbers, with tuples for lists."""
    annotation = annotations(owner)[name]
    if is_tensor(given) and typing.get_args(annotation)[:1] == (np.ndarray,):
        given = given.numpy(force=True)
    try:
        return adapter(owner, name).validate_python(_plain(given, keep_arrays=_takes_arrays(annotation)))
    except pydantic.ValidationError as failure:
        errors = failure.errors()
        of_value = [error for error in errors if not _is_about_type(error)]
        kind: type[Exception] = ValueError if of_value else TypeError
        reason = (of_value or errors)[0]["msg"].removeprefix("Value error, ")
    except TypeError as failure:
        kind, reason = TypeError, str(failure)
    expected = _expected(annotation)
    problem = f"must be {expected}, not {reprlib.repr(given)}" if expected else f"is not valid: {reason}"
    raise kind(f"{owner.__name__}: {name} {problem}")


def _plain(value: Any, *, keep_arrays: bool) -> Any:
    if isinstance(value, enum.Enum) or (keep_arrays and isinstance(value, np.ndarray)):
        return value
    if hasattr(value, "tolist") and hasattr(value, "shape") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_plain(item, keep_arrays=keep_arrays) for item in value)
    return value


def _takes_arrays(annotation: Any) -> bool:
    return np.ndarray in (annotation, typing.get_origin(annotation)) or any(
        _takes_arrays(part) for part in typing.get_args(annotation)
    )


def _is_about_type(error: Any) -> bool:
    if error["type"] == "literal_error":
        return isinstance(error["input"], str) != str(error["ctx"]["expected"]).startswith("'")
    return bool(error["type"].endswith(_TYPE_ERRORS))


def _expected(annotation: Any) -> str | None:
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return f"one of {', '.join(map(repr, parts))}"
    if type(None) in parts and len(parts) == 2:
        return _expected(parts[0])
    described = [part.description for part in parts if isinstance(part, FieldInfo) and part.description]
    return described[-1] if described else {bool: "True or False", str: "a str"}.get(annotation)


MOST = 1e6
"""For angles, factors and places: far beyond any use, and far from overflow."""

Number: TypeAlias = Annotated[float, Field(ge=-MOST, le=MOST)]
FromZero: TypeAlias = Annotated[float, Field(ge=0, le=MOST)]


def bounds(given: float | Sequence[float], around: float = 0.0) -> tuple[float, ...]:
    return tuple(given) if isinstance(given, Sequence) else (around - given, around + given)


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


def warp_filter_of(value: Any) -> Filter:
    if (name := filter_of(value)) == "lanczos":
        raise ValueError("no warp has that filter")
    return name


WarpInterpolation: TypeAlias = Annotated[
    Any,
    BeforeValidator(warp_filter_of),
    WithJsonSchema({"enum": list(PILLOW_NUMBERS)[:3]}),
    meaning("nearest, bilinear or bicubic, or the constant of Pillow or torchvision for one"),
]


_KINDS = {
    **dict.fromkeys(["Tensor", "Image"], "image"),
    "Mask": "mask",
    "Aligned": "aligned",
    "BoundingBoxes": "boxes",
    "KeyPoints": "keypoints",
}


def by_kind(given: Any) -> Any:
    """Keys may be our own target classes or torchvision's. What a defaultdict makes is for "others"."""
    if not isinstance(given, Mapping):
        return given
    named = {"others": default()} if (default := getattr(given, "default_factory", None)) else {}
    # A plain tensor is the image only where there is no Image, so that wins.
    for key in sorted(given, key=lambda key: getattr(key, "__name__", None) == "Image"):
        name = key.__name__ if isinstance(key, type) else key
        if name != "Video":
            named[_KINDS.get(name, name) if isinstance(key, type) else name] = given[key]
    return {kind: _plain(named[kind], keep_arrays=False) for kind in sorted(named, key=str)}


def _fills_by_kind(given: Any) -> Any:
    if not isinstance(fills := by_kind(given), dict):
        return given
    return {
        kind: 0 if fill is None else fill
        for kind, fill in fills.items()
        if kind not in ("boxes", "keypoints")
    }


FillByKind: TypeAlias = Annotated[
    dict[Literal["image", "mask", "aligned", "others"], ByChannel],
    BeforeValidator(_fills_by_kind),
    WithJsonSchema({"type": "object", "required": ["$dict"]}),
]
BorderFill: TypeAlias = Annotated[
    ByChannel | FillByKind,
    meaning('a number, one for each channel, or a dict of those by "image" and "mask"'),
]


def fill_for(kind: str, given: BorderFill | None) -> float | Sequence[float] | None:
    """What a step's `fill` says for the image or for one kind of target. A plain one is only for the image."""
    if isinstance(given, dict):
        fills: Mapping[Any, Any] = given
        return fills.get(kind, fills.get("others"))  # type: ignore[no-any-return]
    return given if kind == "image" else None


LabelsGetter: TypeAlias = Annotated[
    Literal["default"] | Callable[[Any], Any] | None,
    WithJsonSchema({"enum": ["default", None]}),
    meaning('"default", None, or a function that finds the labels among the inputs of a direct call'),
]
