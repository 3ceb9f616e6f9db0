"""MindSpore's operations as ours. A setting that has no counterpart is an error, never dropped."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from feedline.core.spec import Array
from feedline.transforms.json_values import array_of

Calls: TypeAlias = list[tuple[str, dict[str, Any]]]
"""The names and arguments of the transforms that do an operation's work."""

_BOOKKEEPING = {"random", "implementation", "device_target", "transforms", "output_type"}
# Native entries number their enums differently from Python ones. Area interpolation has no counterpart.
_NATIVE_FILTERS = {0: "bilinear", 1: "nearest", 2: "bicubic", 4: "bicubic"}
_PYTHON_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 5: "bicubic"}
_BORDERS = ("constant", "edge", "reflect", "symmetric")
_RELATIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
_INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
_DTYPES = ("bool", *_INTEGERS, "float16", "float32", "float64")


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

    def choice(self, key: str, meanings: Mapping[Any, Any]) -> Any:
        value = self[key]
        if isinstance(value, list | dict) or value not in meanings:
            raise self.refusal(key)
        return meanings[value]

    def only(self, key: str, *allowed: object) -> None:
        if key in self.settings and self[key] not in allowed:
            raise self.refusal(key)

    def constant(self, key: str) -> Array | None:
        return None if self.settings.get(key) is None else _constant(self.exactly(key))

    def filter(self, key: str = "interpolation") -> str:
        return str(self.choice(key, _PYTHON_FILTERS if self.in_python else _NATIVE_FILTERS))

    def border(self) -> dict[str, Any]:
        modes = {word: word for word in _BORDERS} if self.in_python else dict(enumerate(_BORDERS))
        return {
            "padding": _one(self["padding"]),
            "fill": self.fill(),
            "padding_mode": self.choice("padding_mode", modes),
        }

    def fill(self) -> Any:
        return _one(self["fill_value"])

    def refusal(self, key: str) -> ValueError:
        return ValueError(f"MindSpore's {self.name} with {key}={self.settings[key]!r:.80} cannot carry over")

    def refuse_the_rest(self) -> None:
        for key, value in self.settings.items():
            if key not in self.read | _BOOKKEEPING and value is not None:
                raise self.refusal(key)


def _as_typed(value: Any) -> Any:
    """Floats were rounded to float32. The shortest number that rounds the same is what the user wrote."""
    if isinstance(value, list):
        return [_as_typed(item) for item in value]
    if isinstance(value, float) and abs(value) < 1e38 and float(np.float32(value)) == value:
        return float(str(np.float32(value)))
    return value


def _one(values: Any) -> Any:
    """One number for a list that only repeats it."""
    return (
        values[0]
        if isinstance(values, list) and values and values.count(values[0]) == len(values)
        else values
    )


def _constant(node: Any) -> Array:
    if not isinstance(node, dict) or node.keys() != {"data", "shape", "type"}:
        raise ValueError(f"expected a constant with data, shape and type, not {node!r:.80}")
    return array_of(node["data"], "str" if node["type"] == "string" else str(node["type"]), node["shape"])


def _scalar(constant: Array | None) -> Any:
    return None if constant is None else constant.item()


def _same(*keys: str, named: str | None = None) -> Callable[[Entry], Calls]:
    return lambda entry: [(named or entry.name, entry.some(*keys))]


def _container(*keys: str) -> Callable[[Entry], Calls]:
    return lambda entry: [(entry.name, {"transforms": entry.members, **entry.some(*keys)})]


def _slice(entry: Entry) -> Calls:
    raise ValueError(
        "MindSpore's Slice cannot carry over, because its arguments were not saved. "
        'Write {"op": "Slice", "slices": [...]} in its place'
    )


def _fill(entry: Entry) -> Calls:
    return [("Fill", {"fill_value": _scalar(_constant({key: entry.exactly(key) for key in entry.settings}))})]


def _mask(entry: Entry) -> Calls:
    operator, dtype = (
        entry.choice("op", dict(enumerate(_RELATIONS))),
        entry.choice("dtype", dict(enumerate(_DTYPES, 1))),
    )
    return [("Mask", {"operator": operator, "constant": _scalar(entry.constant("constant")), "dtype": dtype})]


def _pad_end(entry: Entry) -> Calls:
    shape = entry["pad_shape"]
    shape = [None if length == -1 else length for length in shape] if isinstance(shape, list) else shape
    return [("PadEnd", {"pad_shape": shape, "pad_value": _scalar(entry.constant("pad_value"))})]


def _concatenate(entry: Entry) -> Calls:
    return [("Concatenate", entry.some("axis") | {key: entry.constant(key) for key in ("prepend", "append")})]


def _plugin(entry: Entry) -> Calls:
    raise ValueError(
        "MindSpore's Plugin cannot carry over, because its library has a C++ interface. Build it against "
        'feedline_plugin.h and write {"op": "Plugin", ...} in its place'
    )


def _decode(entry: Entry) -> Calls:
    entry.only("rgb", True)
    entry.only("to_pil", True, False)  # built-in steps take arrays and PIL images alike
    return [("Decode", {})]


def _resize(entry: Entry) -> Calls:
    size = entry.either("size", "c_size", "py_size")
    shorter_side = isinstance(size, list) and len(size) == 1
    return [("Resize", {"size": size[0] if shorter_side else size, "interpolation": entry.filter()})]


def _random_resized_crop(entry: Entry) -> Calls:
    entry.only("max_attempts", 10)
    arguments = {"size": _one(entry["size"]), **entry.some("scale", "ratio"), "interpolation": entry.filter()}
    return [("RandomResizedCrop", arguments)]


def _random_crop(entry: Entry) -> Calls:
    return [("RandomCrop", {"size": _one(entry["size"]), **entry.some("pad_if_needed"), **entry.border()})]


def _normalize(entry: Entry) -> Calls:
    entry.only("is_hwc", True, False)  # the layout is tracked
    return [("Normalize", entry.some("mean", "std"))]


def _to_tensor(entry: Entry) -> Calls:
    dtype = entry["output_type"]
    return [("ToTensor", {}), *[("TypeCast", {"data_type": dtype})] * (dtype != "float32")]


def _rotation(entry: Entry) -> Calls:
    key = "interpolation_mode" if "interpolation_mode" in entry.settings else "resample"
    center = entry["center"] or None
    arguments = {"interpolation": entry.filter(key), "center": center, "fill": entry.fill()}
    return [("RandomRotation", entry.some("degrees", "expand") | arguments)]


def _erasing(entry: Entry) -> Calls:
    entry.only("max_attempts", 10)
    return [
        ("RandomErasing", entry.some("prob", "scale", "ratio", "inplace") | {"value": _one(entry["value"])})
    ]


OPERATIONS: dict[str, Callable[[Entry], Calls]] = {
    "CenterCrop": lambda entry: [("CenterCrop", {"size": _one(entry["size"])})],
    "Compose": _container(),
    "Concatenate": _concatenate,
    "Decode": _decode,
    "Duplicate": _same(),
    "Fill": _fill,
    "Grayscale": _same("num_output_channels"),
    "HWC2CHW": _same(),
    "HorizontalFlip": lambda entry: [("RandomHorizontalFlip", {"prob": 1.0})],
    "HwcToChw": _same(named="HWC2CHW"),
    "Mask": _mask,
    "Normalize": _normalize,
    "OneHot": _same("num_classes", "smoothing_rate"),
    "Pad": lambda entry: [("Pad", entry.border())],
    "PadEnd": _pad_end,
    "Plugin": _plugin,
    "RandomApply": _container("prob"),
    "RandomChoice": _container(),
    "RandomColorAdjust": _same("brightness", "contrast", "saturation", "hue", named="ColorJitter"),
    "RandomCrop": _random_crop,
    "RandomErasing": _erasing,
    "RandomGrayscale": _same("prob"),
    "RandomHorizontalFlip": _same("prob"),
    "RandomOrder": _container(),
    "RandomResizedCrop": _random_resized_crop,
    "RandomRotation": _rotation,
    "RandomVerticalFlip": _same("prob"),
    "Rescale": _same("rescale", "shift"),
    "Resize": _resize,
    "Slice": _slice,
    "ToPIL": _same(),
    "ToTensor": _to_tensor,
    "TypeCast": _same("data_type"),
    "Unique": _same(),
    "VerticalFlip": lambda entry: [("RandomVerticalFlip", {"prob": 1.0})],
}
