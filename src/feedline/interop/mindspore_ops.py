"""Translating the operations in MindSpore's JSON to feedline's transforms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from feedline.core.errors import format_list, suggest_name, warn
from feedline.core.spec import Array
from feedline.interop.json import decode_array, error_at, expect, locate_errors, require_key
from feedline.ops.containers import Compose
from feedline.ops.step import Operation

Node: TypeAlias = dict[str, Any]
"""One node of a saved pipeline, such as a source, a `Map` or a `Batch`."""
ReadStep: TypeAlias = Callable[[object, str], Operation]
"""Builds a step, saved by MindSpore or by feedline, from its JSON and its location."""
_Calls: TypeAlias = list[tuple[str, dict[str, Any]]]
"""The names and arguments of the transforms that do an operation's work."""

_IGNORED_KEYS = {"random", "implementation", "device_target", "transforms", "output_type"}
# Native operations number their enums differently from Python ones. Area interpolation has no counterpart.
_NATIVE_FILTERS = {0: "bilinear", 1: "nearest", 2: "bicubic", 4: "bicubic"}
_PYTHON_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 5: "bicubic"}
_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
_POLICIES = dict(enumerate(["imagenet", "cifar10", "svhn"]))
_RELATIONS = dict(enumerate(["EQ", "NE", "LT", "LE", "GT", "GE"]))
_INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
_DTYPES = dict(enumerate(["bool", *_INTEGERS, "float16", "float32", "float64"], 1))


def is_pipeline(node: object) -> bool:
    return isinstance(node, dict) and "op_type" in node


def is_operation(node: object) -> bool:
    return isinstance(node, dict) and "tensor_op_name" in node


def list_nodes(root: Node) -> list[tuple[str, Node, str]]:
    """Return the kind, content and location of each node of a pipeline, from its source to the root."""
    nodes: list[tuple[str, Node, str]] = []
    node, location = root, ""
    while True:
        kind = require_key(str, node, "op_type", location)
        nodes.insert(0, (kind, node, location))
        children = require_key(list, node, "children", location)
        if not children:
            break
        if len(children) > 1:
            raise error_at(
                location, f"MindSpore's {kind} of several datasets cannot carry over. See Dataset.concat"
            )
        node, location = children[0], f"{location}.children[0]"
    is_batched = False
    for kind, _, location in nodes:
        if is_batched and kind not in ("Repeat", "Shuffle", "Project"):
            raise error_at(
                location, f"MindSpore's {kind} after Batch cannot carry over: steps see single samples"
            )
        is_batched |= kind == "Batch"
    return nodes


def read_image_steps(root: Node, read_step: ReadStep) -> Operation:
    """Return what a pipeline maps over `image`, or over the only column that it maps."""
    maps_by_column: dict[str, list[tuple[Node, str]]] = {}
    for kind, node, location in list_nodes(root):
        if kind == "Map":
            columns = require_key(list, node, "input_columns", location)
            maps_by_column.setdefault(",".join(map(str, columns)) or "image", []).append((node, location))
    column = next(iter(maps_by_column)) if len(maps_by_column) == 1 else "image"
    if column not in maps_by_column:
        raise error_at(
            "", f"one transform cannot hold steps for {format_list(maps_by_column)} columns. Use fl.from_json"
        )
    maps = maps_by_column.pop(column)
    with locate_errors(""):
        steps = Compose(
            [step for node, location in maps for step in read_map_steps(node, location, read_step)]
        )
    if maps_by_column:
        warn(
            f"Only the steps for {column!r} were read, not those for {format_list(maps_by_column)}. "
            "fl.from_json reads the whole pipeline"
        )
    return steps


def read_map_steps(node: Node, location: str, read_step: ReadStep) -> list[Operation]:
    if node.get("callback"):
        raise error_at(location, "the callback of MindSpore's Map cannot carry over")
    operations = require_key(list, node, "operations", location)
    return [read_step(saved, f"{location}.operations[{index}]") for index, saved in enumerate(operations)]


def translate_operation(node: Any, location: str, read_step: ReadStep) -> _Calls:
    """Return the name and arguments of each transform that is needed to do one operation's work."""
    name = require_key(str, node, "tensor_op_name", location)
    if name not in _TRANSLATORS:
        is_function = "tensor_op_params" not in node
        hint = "A function leaves only its name." if is_function else suggest_name(name[:80], _TRANSLATORS)
        raise error_at(
            location,
            f"MindSpore's {name!r:.80} cannot carry over. {hint} To use a step of your own, name it with "
            '@T.register and write {"op": name} in its place',
        )
    inner = f"{location}.tensor_op_params"
    params = {} if node.get("tensor_op_params") is None else expect(dict, node["tensor_op_params"], inner)
    saved_children = expect(list, params.get("transforms", []), f"{inner}.transforms")
    children = [
        read_step(child, f"{inner}.transforms[{index}]") for index, child in enumerate(saved_children)
    ]
    op = _SavedOp(name, params, "python_module" in node, children)
    with locate_errors(location):
        calls = _TRANSLATORS[name](op)
        op.refuse_unread()
    return calls


@dataclass
class _SavedOp:
    """One operation's saved parameters. It notes which are read, so that none is dropped silently."""

    name: str
    params: Mapping[str, Any]
    is_python: bool
    """Whether MindSpore implements it in Python, and not natively."""
    children: Sequence[Operation]
    read_keys: set[str] = field(default_factory=set)

    def __getitem__(self, key: str) -> Any:
        return _undo_float32(self.get_raw(key))

    def get_raw(self, key: str) -> Any:
        if key not in self.params:
            raise ValueError(f"MindSpore's {self.name} lacks its {key!r}")
        self.read_keys.add(key)
        return self.params[key]

    def pick(self, *keys: str) -> dict[str, Any]:
        return {key: self[key] for key in keys}

    def get_any(self, *keys: str) -> Any:
        """Return a parameter that Python and native operations name differently, or that one holds twice."""
        self.read_keys.update(keys)
        return self[next((key for key in keys if key in self.params), keys[0])]

    def get_numbers(self, key: str) -> list[float]:
        values = self[key]
        if not isinstance(values, list) or not values or not {int, float}.issuperset(map(type, values)):
            raise self.make_error(key)
        return values

    def get_enum(self, key: str, meanings: Mapping[Any, Any]) -> Any:
        value = self[key]
        if isinstance(value, list | dict) or value not in meanings:
            raise self.make_error(key)
        return meanings[value]

    def get_array(self, key: str) -> Array | None:
        return None if self.params.get(key) is None else _decode_constant(self.get_raw(key))

    def get_scalar(self, key: str) -> Any:
        return None if (array := self.get_array(key)) is None else array.item()

    def get_filter(self, key: str = "interpolation") -> str:
        return str(self.get_enum(key, _PYTHON_FILTERS if self.is_python else _NATIVE_FILTERS))

    def get_padding_arguments(self) -> dict[str, Any]:
        modes = {mode: mode for mode in _PADDING_MODES} if self.is_python else dict(enumerate(_PADDING_MODES))
        return {
            "padding": _collapse(self["padding"]),
            "fill": _collapse(self["fill_value"]),
            "padding_mode": self.get_enum("padding_mode", modes),
        }

    def get_warp_arguments(self, filter_key: str = "interpolation") -> dict[str, Any]:
        return {"interpolation": self.get_filter(filter_key), "fill": _collapse(self["fill_value"])}

    def allow(self, key: str, *values: object) -> None:
        """Accept a parameter that our transform lacks, if it has one of these values."""
        if key in self.params and self[key] not in values:
            raise self.make_error(key)

    def refuse_unread(self) -> None:
        for key, value in self.params.items():
            if key not in self.read_keys | _IGNORED_KEYS and value is not None:
                raise self.make_error(key)

    def make_error(self, key: str) -> ValueError:
        return ValueError(f"MindSpore's {self.name} with {key}={self.params[key]!r:.80} cannot carry over")


def _undo_float32(value: Any) -> Any:
    """Return the simple fraction or short decimal that the user wrote, before MindSpore rounded it to float32."""
    if isinstance(value, list):
        return [_undo_float32(item) for item in value]
    if isinstance(value, float) and abs(value) < 1e38 and float(np.float32(value)) == value:
        fraction = float(Fraction(value).limit_denominator(255))
        return fraction if np.float32(fraction) == value else float(str(np.float32(value)))
    return value


def _collapse(values: Any) -> Any:
    """Return one number for a list that only repeats it, and anything else as it is."""
    is_repeated = isinstance(values, list) and values and values.count(values[0]) == len(values)
    return values[0] if is_repeated else values


def _decode_constant(node: Any) -> Array:
    if not isinstance(node, dict) or node.keys() != {"data", "shape", "type"}:
        raise ValueError(f"expected a constant with data, shape and type, not {node!r:.80}")
    return decode_array(node["data"], "str" if node["type"] == "string" else str(node["type"]), node["shape"])


def _copy_params(*keys: str, to: str | None = None, **fixed: Any) -> Callable[[_SavedOp], _Calls]:
    """Return a translator that passes these parameters on unchanged, to our transform of the same name or to `to`."""
    return lambda op: [(to or op.name, op.pick(*keys) | fixed)]


def _translate_container(op: _SavedOp) -> _Calls:
    arguments = op.pick("prob") if op.name == "RandomApply" else {}
    return [(op.name, {"transforms": op.children, **arguments})]


def _refuse_slice(op: _SavedOp) -> _Calls:
    raise ValueError(
        "MindSpore's Slice cannot carry over, because its arguments were not saved. "
        'Write {"op": "Slice", "slices": [...]} in its place'
    )


def _refuse_plugin(op: _SavedOp) -> _Calls:
    raise ValueError(
        "MindSpore's Plugin cannot carry over, because its library has a C++ interface. Build it against "
        'feedline_plugin.h and write {"op": "Plugin", ...} in its place'
    )


def _translate_fill(op: _SavedOp) -> _Calls:
    return [("Fill", {"fill_value": _decode_constant({key: op.get_raw(key) for key in op.params}).item()})]


def _translate_mask(op: _SavedOp) -> _Calls:
    operator, dtype = op.get_enum("op", _RELATIONS), op.get_enum("dtype", _DTYPES)
    return [("Mask", {"operator": operator, "constant": op.get_scalar("constant"), "dtype": dtype})]


def _translate_pad_end(op: _SavedOp) -> _Calls:
    shape = op["pad_shape"]
    shape = [None if length == -1 else length for length in shape] if isinstance(shape, list) else shape
    return [("PadEnd", {"pad_shape": shape, "pad_value": op.get_scalar("pad_value")})]


def _translate_concatenate(op: _SavedOp) -> _Calls:
    return [("Concatenate", op.pick("axis") | {key: op.get_array(key) for key in ("prepend", "append")})]


def _translate_decode(op: _SavedOp) -> _Calls:
    op.allow("rgb", True)
    op.allow("to_pil", True, False)  # built-in steps take arrays and PIL images alike
    return [("Decode", {})]


def _translate_resize(op: _SavedOp) -> _Calls:
    size = op.get_any("size", "c_size", "py_size")
    is_shorter_side = isinstance(size, list) and len(size) == 1
    return [("Resize", {"size": size[0] if is_shorter_side else size, "interpolation": op.get_filter()})]


def _translate_resized_crop(op: _SavedOp) -> _Calls:
    op.allow("max_attempts", 10)
    arguments = {"size": _collapse(op["size"]), **op.pick("scale", "ratio"), "interpolation": op.get_filter()}
    return [("RandomResizedCrop", arguments)]


def _translate_crop(op: _SavedOp) -> _Calls:
    arguments = {"size": _collapse(op["size"]), **op.pick("pad_if_needed"), **op.get_padding_arguments()}
    return [("RandomCrop", arguments)]


def _translate_normalize(op: _SavedOp) -> _Calls:
    op.allow("is_hwc", True, False)  # feedline tracks the layout
    return [("Normalize", op.pick("mean", "std"))]


def _translate_to_tensor(op: _SavedOp) -> _Calls:
    cast = [] if op["output_type"] == "float32" else [("TypeCast", {"data_type": op["output_type"]})]
    return [("ToTensor", {}), *cast]


def _translate_rotation(op: _SavedOp) -> _Calls:
    center = op.get_any("center", "c_center", "py_center") or None
    arguments = op.pick("degrees", "expand") | op.get_warp_arguments("resample")
    return [("RandomRotation", arguments | {"center": center})]


def _translate_affine(op: _SavedOp) -> _Calls:
    # MindSpore's `translate` is a range across and a range down. Ours is how far each goes either way.
    ranges = op.get_numbers("translate") if op["translate"] else []
    left, right, up, down = [*ranges, 0, 0, 0, 0][:4]
    if (left, up) != (-right, -down):
        raise op.make_error("translate")
    arguments = {"translate": (right, down), "scale": op.get_any("scale", "scale_")}
    return [("RandomAffine", arguments | op.get_warp_arguments("resample") | op.pick("degrees", "shear"))]


def _translate_perspective(op: _SavedOp) -> _Calls:
    return [("RandomPerspective", op.pick("distortion_scale", "prob") | {"interpolation": op.get_filter()})]


def _translate_erasing(op: _SavedOp) -> _Calls:
    op.allow("max_attempts", 10)
    arguments = op.pick("prob", "scale", "ratio", "inplace")
    return [("RandomErasing", arguments | {"value": _collapse(op["value"])})]


def _translate_cut_out(op: _SavedOp) -> _Calls:
    op.allow("is_hwc", True, False)
    patches = op.get_enum("num_patches", {count: count for count in range(1, 101)})
    return [("Cutout", {"size": op["length"]}) for _ in range(patches)]


def _translate_blur(op: _SavedOp) -> _Calls:
    sizes, sigmas = op.get_numbers("kernel_size"), op.get_numbers("sigma")
    # A sigma of 0 is worked out from the kernel's size.
    across, down = (sigmas[axis] or ((sizes[axis] - 1) * 0.5 - 1) * 0.3 + 0.8 for axis in (0, -1))
    if across != down:
        raise ValueError("MindSpore's GaussianBlur with another sigma on each axis cannot carry over")
    return [("GaussianBlur", {"kernel_size": _collapse(sizes), "sigma": across})]


def _translate_solarize(op: _SavedOp) -> _Calls:
    thresholds = op.get_numbers("threshold")
    if thresholds[-1] not in (thresholds[0], 255):
        raise op.make_error("threshold")
    return [("RandomSolarize", {"threshold": thresholds[0], "prob": 1.0})]


def _translate_auto_contrast(op: _SavedOp) -> _Calls:
    op.allow("cutoff", 0)
    op.allow("ignore", [], None)
    return [("RandomAutocontrast", {"prob": op["prob"] if op.name.startswith("Random") else 1.0})]


def _translate_sharpness(op: _SavedOp) -> _Calls:
    return [("RandomAdjustSharpness", {"sharpness_factor": op["degree"], "prob": op["prob"]})]


def _translate_policy(op: _SavedOp) -> _Calls:
    if op.name == "AutoAugment":
        arguments = {"policy": op.get_enum("policy", _POLICIES)}
    elif op.name == "RandAugment":
        arguments = op.pick("num_ops", "magnitude", "num_magnitude_bins")
    else:
        arguments = op.pick("num_magnitude_bins")
    return [(op.name, arguments | op.get_warp_arguments())]


_TRANSLATORS: dict[str, Callable[[_SavedOp], _Calls]] = {
    "AutoAugment": _translate_policy,
    "AutoContrast": _translate_auto_contrast,
    "CenterCrop": lambda op: [("CenterCrop", {"size": _collapse(op["size"])})],
    "Compose": _translate_container,
    "Concatenate": _translate_concatenate,
    "CutOut": _translate_cut_out,
    "Decode": _translate_decode,
    "Duplicate": _copy_params(),
    "Equalize": _copy_params(to="RandomEqualize", prob=1.0),
    "Fill": _translate_fill,
    "GaussianBlur": _translate_blur,
    "Grayscale": _copy_params("num_output_channels"),
    "HWC2CHW": _copy_params(),
    "HorizontalFlip": _copy_params(to="RandomHorizontalFlip", prob=1.0),
    "HwcToChw": _copy_params(to="HWC2CHW"),
    "Invert": _copy_params(to="RandomInvert", prob=1.0),
    "Mask": _translate_mask,
    "Normalize": _translate_normalize,
    "OneHot": _copy_params("num_classes", "smoothing_rate"),
    "Pad": lambda op: [("Pad", op.get_padding_arguments())],
    "PadEnd": _translate_pad_end,
    "Plugin": _refuse_plugin,
    "Posterize": _copy_params("bits", to="RandomPosterize", prob=1.0),
    "RandAugment": _translate_policy,
    "RandomAdjustSharpness": _translate_sharpness,
    "RandomAffine": _translate_affine,
    "RandomApply": _translate_container,
    "RandomAutoContrast": _translate_auto_contrast,
    "RandomChoice": _translate_container,
    "RandomColorAdjust": _copy_params("brightness", "contrast", "saturation", "hue", to="ColorJitter"),
    "RandomCrop": _translate_crop,
    "RandomCropDecodeResize": lambda op: [("Decode", {}), *_translate_resized_crop(op)],
    "RandomEqualize": _copy_params("prob"),
    "RandomErasing": _translate_erasing,
    "RandomGrayscale": _copy_params("prob"),
    "RandomHorizontalFlip": _copy_params("prob"),
    "RandomInvert": _copy_params("prob"),
    "RandomOrder": _translate_container,
    "RandomPerspective": _translate_perspective,
    "RandomResizedCrop": _translate_resized_crop,
    "RandomRotation": _translate_rotation,
    "RandomVerticalFlip": _copy_params("prob"),
    "Rescale": _copy_params("rescale", "shift"),
    "Resize": _translate_resize,
    "Slice": _refuse_slice,
    "Solarize": _translate_solarize,
    "ToNumpy": _copy_params(to="Slice", slices=[None]),  # any built-in step gives an array
    "ToPIL": _copy_params(),
    "ToTensor": _translate_to_tensor,
    "TrivialAugmentWide": _translate_policy,
    "TypeCast": _copy_params("data_type"),
    "Unique": _copy_params(),
    "VerticalFlip": _copy_params(to="RandomVerticalFlip", prob=1.0),
}
