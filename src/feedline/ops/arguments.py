"""The types of transforms' arguments, and how they are validated.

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

MAX_SIDE_PIXELS = 1 << 16
MAX_NUMBER = 1e6
"""The limit for angles, factors and coordinates: far beyond any use, and far from overflow."""

_STRICT = pydantic.ConfigDict(strict=True, arbitrary_types_allowed=True)
_TYPE_ERRORS = ("_type", "is_instance_of", "sequence_str", "none_required")


def validate_argument(owner: type, name: str, value: Any) -> Any:
    """Validate an argument of the class `owner`, and return it with Python's own numbers, and tuples for lists."""
    annotation = get_annotations(owner)[name]
    if is_tensor(value) and typing.get_args(annotation)[:1] == (np.ndarray,):
        value = value.numpy(force=True)
    try:
        plain = _to_python(value, keep_arrays=_accepts_arrays(annotation))
        return get_validator(owner, name).validate_python(plain)
    except pydantic.ValidationError as failure:
        errors = failure.errors()
        value_errors = [error for error in errors if not _is_type_error(error)]
        exception: type[Exception] = ValueError if value_errors else TypeError
        reason = (value_errors or errors)[0]["msg"].removeprefix("Value error, ")
    except TypeError as failure:
        exception, reason = TypeError, str(failure)
    expected = _describe_expected(annotation)
    problem = f"must be {expected}, not {reprlib.repr(value)}" if expected else f"is not valid: {reason}"
    raise exception(f"{owner.__name__}: {name} {problem}")


def must_be(expected: str) -> Any:
    """Return an annotation with the words that complete the error "size must be ..."."""
    return Field(description=expected)


@functools.cache
def get_annotations(owner: type) -> dict[str, Any]:
    return typing.get_type_hints(owner, include_extras=True)


@functools.cache
def get_validator(owner: type, name: str) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(get_annotations(owner)[name], config=_STRICT)


def _to_python(value: Any, *, keep_arrays: bool) -> Any:
    """Convert arrays, tensors and lists to tuples of Python's numbers."""
    if isinstance(value, enum.Enum) or (keep_arrays and isinstance(value, np.ndarray)):
        return value
    if hasattr(value, "tolist") and hasattr(value, "shape") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_to_python(item, keep_arrays=keep_arrays) for item in value)
    return value


def _accepts_arrays(annotation: Any) -> bool:
    is_array = np.ndarray in (annotation, typing.get_origin(annotation))
    return is_array or any(map(_accepts_arrays, typing.get_args(annotation)))


def _is_type_error(error: Any) -> bool:
    if error["type"] == "literal_error":
        return isinstance(error["input"], str) != str(error["ctx"]["expected"]).startswith("'")
    return bool(error["type"].endswith(_TYPE_ERRORS))


def _describe_expected(annotation: Any) -> str | None:
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is Literal:
        return f"one of {', '.join(map(repr, parts))}"
    if type(None) in parts and len(parts) == 2:
        return _describe_expected(parts[0])
    descriptions = [part.description for part in parts if isinstance(part, FieldInfo) and part.description]
    return descriptions[-1] if descriptions else {bool: "True or False", str: "a str"}.get(annotation)


# Numbers and ranges


def constrain_ranges(max_length: int) -> tuple[Any, ...]:
    """Return the annotations for a flat sequence of (min, max) pairs, with up to `max_length` numbers."""
    return Field(min_length=2, max_length=max_length), AfterValidator(_check_ranges)


def _check_ranges(ends: Sequence[float]) -> Sequence[float]:
    if any(low > high for low, high in zip(ends[::2], ends[1::2], strict=True)):
        raise ValueError("the lower end comes first")
    return ends


def as_range(value: float | Sequence[float], around: float = 0.0) -> tuple[float, ...]:
    """Return a range as it is, or for one number the range that reaches so far to either side of `around`."""
    return tuple(value) if isinstance(value, Sequence) else (around - value, around + value)


Finite: TypeAlias = Annotated[float, Field(allow_inf_nan=False)]
Positive: TypeAlias = Annotated[Finite, Field(gt=0)]
Number: TypeAlias = Annotated[float, Field(ge=-MAX_NUMBER, le=MAX_NUMBER)]
NonNegative: TypeAlias = Annotated[float, Field(ge=0, le=MAX_NUMBER)]
Fraction: TypeAlias = Annotated[float, Field(ge=0, le=1), must_be("a number from 0 to 1")]
Count: TypeAlias = Annotated[int, Field(gt=0), must_be("an int above 0")]
FractionRange: TypeAlias = Annotated[
    Sequence[Fraction], *constrain_ranges(2), must_be("(least, most), both from 0 to 1")
]
PositiveRange: TypeAlias = Annotated[
    Sequence[Positive], *constrain_ranges(2), must_be("(least, most), both above 0")
]
Scales: TypeAlias = Annotated[
    Sequence[Annotated[float, Field(ge=1 / MAX_NUMBER, le=MAX_NUMBER)]],
    *constrain_ranges(2),
    must_be("(least, most), both from 1e-6 to 1e6"),
]
NumberRange: TypeAlias = Annotated[
    NonNegative | Annotated[Sequence[Number], *constrain_ranges(2)],
    must_be("a number from 0, or (least, most)"),
]
SignedRange: TypeAlias = Annotated[
    Fraction | Annotated[Sequence[Annotated[float, Field(ge=-1, le=1)]], *constrain_ranges(2)],
    must_be("a number from 0 to 1, or (least, most), both from -1 to 1"),
]
PerChannel: TypeAlias = Annotated[
    Finite | Annotated[Sequence[Finite], Field(min_length=1)], must_be("a number, or one for each channel")
]


# Sizes and padding


def as_pair(size: int | Sequence[int]) -> tuple[int, int]:
    """Return a `Size` as (height, width)."""
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def _refuse_three_sides(sides: Sequence[int]) -> Sequence[int]:
    if len(sides) == 3:
        raise ValueError("three sides say nothing of the fourth")
    return sides


Side: TypeAlias = Annotated[int, Field(gt=0, le=MAX_SIDE_PIXELS)]
Size: TypeAlias = Annotated[
    Side | Annotated[Sequence[Side], Field(min_length=1, max_length=2)],
    must_be(f"an int from 1 to {MAX_SIDE_PIXELS}, or two of them: (height, width)"),
]
_Margin: TypeAlias = Annotated[int, Field(ge=0, le=MAX_SIDE_PIXELS)]
Padding: TypeAlias = Annotated[
    _Margin
    | Annotated[Sequence[_Margin], Field(min_length=1, max_length=4), AfterValidator(_refuse_three_sides)],
    must_be("an int from 0, or (horizontal, vertical), or (left, top, right, bottom)"),
]
PaddingMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric"]


# Dtypes


def parse_dtype(name: Any) -> np.dtype[Any]:
    """Return `np.dtype(name)`, also for "bfloat16", which NumPy knows only once ml_dtypes has been imported."""
    if isinstance(name, str) and name == "bfloat16":
        import ml_dtypes

        name = ml_dtypes.bfloat16
    dtype: np.dtype[Any] = np.dtype(name)
    return dtype


def is_numeric_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" or dtype.name == "bfloat16"


def _to_dtype_name(value: Any) -> str:
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    if value is None:
        raise TypeError("None is not a dtype")
    dtype = parse_dtype("str" if isinstance(value, str) and value == "string" else value)
    if not is_numeric_dtype(dtype) and dtype.kind not in "SU":
        raise TypeError(f"{dtype} is not a bool, integer, float, str or bytes dtype")
    return {"S": "bytes", "U": "str"}.get(dtype.kind, dtype.name)


DType: TypeAlias = Annotated[
    Any,
    BeforeValidator(_to_dtype_name),
    WithJsonSchema({"type": "string"}),
    must_be('a dtype, such as "float32" or np.uint8'),
]


# Interpolation

Filter: TypeAlias = Literal[
    "nearest",
    "nearest-floor",
    "bilinear",
    "bicubic",
    "lanczos",
    "plain-bilinear",
    "plain-bicubic",
    "plain-lanczos",
    "area",
]
"""A plain filter does not antialias. Users ask for one with `antialias=False`."""
PILLOW_FILTERS: dict[Filter, int] = {"nearest": 0, "bilinear": 2, "bicubic": 3, "lanczos": 1}
NEAREST_FILTERS: tuple[Filter, ...] = "nearest", "nearest-floor"
OVERSHOOTING_FILTERS: tuple[Filter, ...] = "plain-bicubic", "plain-lanczos"
"""These keep what overshoots between their two passes, which the fused resize cannot."""
_RESIZE_FILTERS: tuple[Filter, ...] = (*PILLOW_FILTERS, "nearest-floor", "area")
_PLAIN_FILTERS: dict[Filter, Filter] = {
    "bilinear": "plain-bilinear",
    "bicubic": "plain-bicubic",
    "lanczos": "plain-lanczos",
}
# Pillow's nearest takes the pixel under the centre, which torchvision calls exact.
_SYNONYMS = {"nearest-exact": "nearest", "nearest_exact": "nearest", "linear": "bilinear", "cubic": "bicubic"}


def parse_filter(value: Any) -> Filter:
    """Return the filter that a word in any case, or a constant of Pillow or torchvision, stands for."""
    value = _normalize_word(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise TypeError("it is not a word or a constant")
    for name in _RESIZE_FILTERS:
        if value == PILLOW_FILTERS.get(name) or _SYNONYMS.get(str(value), value) == name:
            return name
    raise ValueError("there is no such filter")


def parse_warp_filter(value: Any) -> Filter:
    """Parse a filter for rotations and other warps, which have only three."""
    if (name := parse_filter(value)) != to_warp_filter(name):
        raise ValueError("no warp has that filter")
    return name


def to_warp_filter(filter: Filter) -> Filter:
    """Return the filter of warps that is most like a filter for resizing."""
    likeness: dict[Filter, Filter] = {"nearest-floor": "nearest", "area": "bilinear", "lanczos": "bicubic"}
    return likeness.get(filter, filter)


def choose_filter(interpolation: Filter, antialias: bool | None) -> Filter:
    """Return the filter that a resizing transform's two arguments stand for."""
    return _PLAIN_FILTERS.get(interpolation, interpolation) if antialias is False else interpolation


def _normalize_word(value: Any) -> Any:
    """Unwrap another library's enum, and put text in lower case."""
    word = value.value if isinstance(value, enum.Enum) else value
    return word.lower() if isinstance(word, str) else word


Interpolation: TypeAlias = Annotated[
    Any,
    BeforeValidator(parse_filter),
    WithJsonSchema({"enum": list(_RESIZE_FILTERS)}),
    must_be(
        '"nearest", "nearest-floor", "bilinear", "bicubic", "lanczos" or "area", '
        "or the constant of Pillow or torchvision for one"
    ),
]
WarpInterpolation: TypeAlias = Annotated[
    Any,
    BeforeValidator(parse_warp_filter),
    WithJsonSchema({"enum": list(PILLOW_FILTERS)[:3]}),
    must_be("nearest, bilinear or bicubic, or the constant of Pillow or torchvision for one"),
]


# Arguments that concern targets

_KIND_BY_CLASS_NAME = {
    "Tensor": "image",
    "Image": "image",
    "Mask": "mask",
    "Aligned": "aligned",
    "BoundingBoxes": "boxes",
    "KeyPoints": "keypoints",
}


def rekey_by_kind(value: Any) -> Any:
    """Re-key a dict from classes, ours or torchvision's, to words such as "mask". A defaultdict adds "others"."""
    if not isinstance(value, Mapping):
        return value
    make_default = getattr(value, "default_factory", None)
    entries = {"others": make_default()} if make_default else {}
    # A plain tensor is the image only where there is no Image, so the entry for Image goes last and wins.
    for key in sorted(value, key=lambda key: getattr(key, "__name__", None) == "Image"):
        kind = _KIND_BY_CLASS_NAME.get(key.__name__, key.__name__) if isinstance(key, type) else key
        if kind != "Video":
            entries[kind] = value[key]
    return {kind: _to_python(entries[kind], keep_arrays=False) for kind in sorted(entries, key=str)}


def _parse_fills(value: Any) -> Any:
    if not isinstance(fills := rekey_by_kind(value), dict):
        return value
    return {
        kind: 0 if fill is None else fill
        for kind, fill in fills.items()
        if kind not in ("boxes", "keypoints")
    }


FillByKind: TypeAlias = Annotated[
    dict[Literal["image", "mask", "aligned", "others"], PerChannel],
    BeforeValidator(_parse_fills),
    WithJsonSchema({"type": "object", "required": ["$dict"]}),
]
BorderFill: TypeAlias = Annotated[
    PerChannel | FillByKind,
    must_be('a number, one for each channel, or a dict of those by "image" and "mask"'),
]


def get_fill(kind: str, fill: BorderFill | None) -> float | Sequence[float] | None:
    """Return a step's fill for the image or for one kind of target. One that is not a dict is only for the image."""
    if isinstance(fill, dict):
        fills: Mapping[Any, float | Sequence[float]] = fill
        return fills.get(kind, fills.get("others"))
    return fill if kind == "image" else None


BoxFormatName: TypeAlias = Annotated[
    BoxFormat,
    BeforeValidator(_normalize_word),
    must_be('"xyxy", "xywh" or "cxcywh". Oriented boxes are not supported'),
]
LabelsGetter: TypeAlias = Annotated[
    Literal["default"] | Callable[[Any], Any] | None,
    WithJsonSchema({"enum": ["default", None]}),
    must_be('"default", None, or a function that finds the labels among the inputs of a direct call'),
]
