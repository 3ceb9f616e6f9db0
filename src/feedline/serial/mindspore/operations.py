"""MindSpore's operations as ours."""

from collections.abc import Callable
from typing import Any, TypeAlias

from feedline.serial.mindspore.entry import Entry, constant, one

Calls: TypeAlias = list[tuple[str, dict[str, Any]]]
"""The names and arguments of the transforms that do an operation's work."""

_POLICIES = ("imagenet", "cifar10", "svhn")
_RELATIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")
_INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
_DTYPES = ("bool", *_INTEGERS, "float16", "float32", "float64")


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
