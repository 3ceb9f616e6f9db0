"""Translating the operations in MindSpore's JSON to transforms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from feedline.core.errors import format_list, suggest_name, warn
from feedline.core.spec import Array
from feedline.interop.json import array_of, at, expect, fault, member
from feedline.ops.containers import Compose
from feedline.ops.step import Operation

_BOOKKEEPING = {"random", "implementation", "device_target", "transforms", "output_type"}
# Native entries number their enums differently from Python ones. Area interpolation has no counterpart.
_NATIVE_FILTERS = {0: "bilinear", 1: "nearest", 2: "bicubic", 4: "bicubic"}
_PYTHON_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 5: "bicubic"}
_BORDERS = ("constant", "edge", "reflect", "symmetric")


Calls: TypeAlias = list[tuple[str, dict[str, Any]]]
"""The names and arguments of the transforms that do an operation's work."""

_POLICIES = ("imagenet", "cifar10", "svhn")
_RELATIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
_INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
_DTYPES = ("bool", *_INTEGERS, "float16", "float32", "float64")

Node: TypeAlias = dict[str, Any]
ReadStep: TypeAlias = Callable[[object, str], Operation]
"""Makes a step of an entry at a place, be it MindSpore's or ours."""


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


def _same(*keys: str, named: str | None = None, **fixed: Any) -> Callable[[Entry], Calls]:
    return lambda entry: [(named or entry.name, entry.some(*keys) | fixed)]


def _container(*keys: str) -> Callable[[Entry], Calls]:
    return lambda entry: [(entry.name, {"transforms": entry.members, **entry.some(*keys)})]


def _slice(entry: Entry) -> Calls:
    raise ValueError(
        "MindSpore's Slice cannot carry over, because its arguments were not saved. "
        'Write {"op": "Slice", "slices": [...]} in its place'
    )


def _fill(entry: Entry) -> Calls:
    return [("Fill", {"fill_value": constant({key: entry.exactly(key) for key in entry.settings}).item()})]


def _mask(entry: Entry) -> Calls:
    operator, dtype = (
        entry.choice("op", dict(enumerate(_RELATIONS))),
        entry.choice("dtype", dict(enumerate(_DTYPES, 1))),
    )
    return [("Mask", {"operator": operator, "constant": entry.scalar("constant"), "dtype": dtype})]


def _pad_end(entry: Entry) -> Calls:
    shape = entry["pad_shape"]
    shape = [None if length == -1 else length for length in shape] if isinstance(shape, list) else shape
    return [("PadEnd", {"pad_shape": shape, "pad_value": entry.scalar("pad_value")})]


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
    arguments = {"size": one(entry["size"]), **entry.some("scale", "ratio"), "interpolation": entry.filter()}
    return [("RandomResizedCrop", arguments)]


def _random_crop(entry: Entry) -> Calls:
    return [("RandomCrop", {"size": one(entry["size"]), **entry.some("pad_if_needed"), **entry.border()})]


def _normalize(entry: Entry) -> Calls:
    entry.only("is_hwc", True, False)  # the layout is tracked
    return [("Normalize", entry.some("mean", "std"))]


def _to_tensor(entry: Entry) -> Calls:
    dtype = entry["output_type"]
    return [("ToTensor", {}), *[("TypeCast", {"data_type": dtype})] * (dtype != "float32")]


def _rotation(entry: Entry) -> Calls:
    center = entry.either("center", "c_center", "py_center") or None
    return [
        ("RandomRotation", {**entry.some("degrees", "expand"), **entry.warp("resample"), "center": center})
    ]


def _affine(entry: Entry) -> Calls:
    """MindSpore's `translate` is a range across and a range down. Ours is how far each goes either way."""
    left, right, up, down, *_ = [*(entry.numbers("translate") if entry["translate"] else []), 0, 0, 0, 0]
    if (left, up) != (-right, -down):
        raise entry.refusal("translate")
    arguments = {
        "translate": (right, down),
        "scale": entry.either("scale", "scale_"),
        **entry.warp("resample"),
    }
    return [("RandomAffine", entry.some("degrees", "shear") | arguments)]


def _perspective(entry: Entry) -> Calls:
    return [("RandomPerspective", entry.some("distortion_scale", "prob") | {"interpolation": entry.filter()})]


def _erasing(entry: Entry) -> Calls:
    entry.only("max_attempts", 10)
    return [
        ("RandomErasing", entry.some("prob", "scale", "ratio", "inplace") | {"value": one(entry["value"])})
    ]


def _cut_out(entry: Entry) -> Calls:
    entry.only("is_hwc", True, False)
    patches = entry.choice("num_patches", {count: count for count in range(1, 101)})
    return [("Cutout", {"size": entry["length"]}) for _ in range(patches)]


def _blur(entry: Entry) -> Calls:
    """A sigma of 0 is worked out from the kernel's size."""
    sizes, sigmas = entry.numbers("kernel_size"), entry.numbers("sigma")
    across, down = (sigmas[axis] or ((sizes[axis] - 1) * 0.5 - 1) * 0.3 + 0.8 for axis in (0, -1))
    if across != down:
        raise ValueError("MindSpore's GaussianBlur with another sigma on each axis cannot carry over")
    return [("GaussianBlur", {"kernel_size": one(sizes), "sigma": across})]


def _solarize(entry: Entry) -> Calls:
    least, *_, most = entry.numbers("threshold") * 2
    if most not in (least, 255):
        raise entry.refusal("threshold")
    return [("RandomSolarize", {"threshold": least, "prob": 1.0})]


def _auto_contrast(entry: Entry) -> Calls:
    entry.only("cutoff", 0)
    entry.only("ignore", [], None)
    return [("RandomAutocontrast", {"prob": entry["prob"] if entry.name.startswith("Random") else 1.0})]


def _sharpness(entry: Entry) -> Calls:
    return [("RandomAdjustSharpness", {"sharpness_factor": entry["degree"], "prob": entry["prob"]})]


def _policy(*keys: str) -> Callable[[Entry], Calls]:
    return lambda entry: [(entry.name, entry.some(*keys) | entry.warp())]


def _auto_augment(entry: Entry) -> Calls:
    return [("AutoAugment", {"policy": entry.choice("policy", dict(enumerate(_POLICIES))), **entry.warp()})]


OPERATIONS: dict[str, Callable[[Entry], Calls]] = {
    "AutoAugment": _auto_augment,
    "AutoContrast": _auto_contrast,
    "CenterCrop": lambda entry: [("CenterCrop", {"size": one(entry["size"])})],
    "Compose": _container(),
    "Concatenate": _concatenate,
    "CutOut": _cut_out,
    "Decode": _decode,
    "Duplicate": _same(),
    "Equalize": _same(named="RandomEqualize", prob=1.0),
    "Fill": _fill,
    "GaussianBlur": _blur,
    "Grayscale": _same("num_output_channels"),
    "HWC2CHW": _same(),
    "HorizontalFlip": _same(named="RandomHorizontalFlip", prob=1.0),
    "HwcToChw": _same(named="HWC2CHW"),
    "Invert": _same(named="RandomInvert", prob=1.0),
    "Mask": _mask,
    "Normalize": _normalize,
    "OneHot": _same("num_classes", "smoothing_rate"),
    "Pad": lambda entry: [("Pad", entry.border())],
    "PadEnd": _pad_end,
    "Plugin": _plugin,
    "Posterize": _same("bits", named="RandomPosterize", prob=1.0),
    "RandAugment": _policy("num_ops", "magnitude", "num_magnitude_bins"),
    "RandomAdjustSharpness": _sharpness,
    "RandomAffine": _affine,
    "RandomApply": _container("prob"),
    "RandomAutoContrast": _auto_contrast,
    "RandomChoice": _container(),
    "RandomColorAdjust": _same("brightness", "contrast", "saturation", "hue", named="ColorJitter"),
    "RandomCrop": _random_crop,
    "RandomCropDecodeResize": lambda entry: [("Decode", {}), *_random_resized_crop(entry)],
    "RandomEqualize": _same("prob"),
    "RandomErasing": _erasing,
    "RandomGrayscale": _same("prob"),
    "RandomHorizontalFlip": _same("prob"),
    "RandomInvert": _same("prob"),
    "RandomOrder": _container(),
    "RandomPerspective": _perspective,
    "RandomResizedCrop": _random_resized_crop,
    "RandomRotation": _rotation,
    "RandomVerticalFlip": _same("prob"),
    "Rescale": _same("rescale", "shift"),
    "Resize": _resize,
    "Slice": _slice,
    "Solarize": _solarize,
    "ToNumpy": _same(named="Slice", slices=[None]),  # any built-in step gives an array
    "ToPIL": _same(),
    "ToTensor": _to_tensor,
    "TrivialAugmentWide": _policy("num_magnitude_bins"),
    "TypeCast": _same("data_type"),
    "Unique": _same(),
    "VerticalFlip": _same(named="RandomVerticalFlip", prob=1.0),
}


def is_operation(node: object) -> bool:
    return isinstance(node, dict) and "tensor_op_name" in node


def is_pipeline(node: object) -> bool:
    return isinstance(node, dict) and "op_type" in node


def calls_for(node: Any, place: str, read: ReadStep) -> Calls:
    name = member(str, node, "tensor_op_name", place)
    if name not in OPERATIONS:
        has_no_settings = "tensor_op_params" not in node
        cause = "A function leaves only its name." if has_no_settings else suggest_name(name[:80], OPERATIONS)
        raise fault(
            place,
            f"MindSpore's {name!r:.80} cannot carry over. {cause} To use a step of your own, name it with "
            '@T.register and write {"op": name} in its place',
        )
    settings, inside = node.get("tensor_op_params"), f"{place}.tensor_op_params"
    entry = Entry(name, {} if settings is None else expect(dict, settings, inside), "python_module" in node)
    members = expect(list, entry.settings.get("transforms", []), f"{inside}.transforms")
    entry.members = [read(each, f"{inside}.transforms[{n}]") for n, each in enumerate(members)]
    with at(place):
        calls = OPERATIONS[name](entry)
        entry.refuse_the_rest()
    return calls


def nodes(root: Node) -> list[tuple[str, Node, str]]:
    """The kind, content and place of each node, from the source on. The root is the last."""
    found: list[tuple[str, Node, str]] = []
    node, place = root, ""
    while True:
        kind = member(str, node, "op_type", place)
        found.append((kind, node, place))
        children = member(list, node, "children", place)
        if not children:
            return _with_single_samples(found[::-1])
        if len(children) > 1:
            raise fault(
                place, f"MindSpore's {kind} of several datasets cannot carry over. See Dataset.concat"
            )
        node, place = children[0], f"{place}.children[0]"


def mapped(node: Node, place: str, read: ReadStep) -> list[Operation]:
    """The steps of a `Map` node."""
    if node.get("callback"):
        raise fault(place, "the callback of MindSpore's Map cannot carry over")
    entries = member(list, node, "operations", place)
    return [read(entry, f"{place}.operations[{index}]") for index, entry in enumerate(entries)]


def _with_single_samples(found: list[tuple[str, Node, str]]) -> list[tuple[str, Node, str]]:
    batched = False
    for kind, _, place in found:
        if batched and kind not in ("Repeat", "Shuffle", "Project"):
            raise fault(place, f"MindSpore's {kind} after Batch cannot carry over: steps see single samples")
        batched |= kind == "Batch"
    return found


def image_steps(root: Node, read: ReadStep) -> Operation:
    """What a pipeline maps over `image`, or over the only column that it maps."""
    by_columns: dict[str, list[tuple[Node, str]]] = {}
    for kind, node, place in nodes(root):
        if kind == "Map":
            columns = member(list, node, "input_columns", place)
            by_columns.setdefault(",".join(map(str, columns)) or "image", []).append((node, place))
    chosen = next(iter(by_columns)) if len(by_columns) == 1 else "image"
    if chosen not in by_columns:
        raise fault(
            "", f"one transform cannot hold steps for {format_list(by_columns)} columns. Use fl.from_json"
        )
    with at(""):
        steps = Compose([step for each in by_columns.pop(chosen) for step in mapped(*each, read)])
    if by_columns:
        warn(
            f"Only the steps for {chosen!r} were read, not those for {format_list(by_columns)}. "
            "fl.from_json reads the whole pipeline"
        )
    return steps
