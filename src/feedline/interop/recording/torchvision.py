"""The patches of torchvision's transforms: its hue and grey for Pillow, and the steps that make a tensor."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import _functional_pil, _functional_tensor, functional, v2
from torchvision.transforms.v2.functional._utils import _KERNEL_REGISTRY

from feedline import kernels
from feedline.core.spec import Array
from feedline.engine import replay
from feedline.interop.recording.lazy_core import copy_pixels, get_lazy_core
from feedline.interop.recording.patches import RECORDED, Fetch, Patch, PatchGroup, current
from feedline.interop.recording.pillow import describe_image, make_image, open_probe_image
from feedline.interop.torchvision_ops import find_library
from feedline.io.mapping import view_memory
from feedline.kernels.edits import Kind

_CONVERSIONS = {v1.ToTensor, v1.PILToTensor, v2.ToTensor, v2.PILToTensor, v2.ToImage}
_TIMM_CONVERSIONS = "MaybeToTensor", "MaybePILToTensor"
_POINTWISE = {
    **dict.fromkeys([v1.Normalize, v2.Normalize], ("mean", "std")),
    **dict.fromkeys([v1.ConvertImageDtype, v2.ConvertImageDtype], ("dtype",)),
    v2.ToDtype: ("dtype", "scale"),
    v2.ToPureTensor: (),
}
"""The steps that map each level of a channel to one value, and the attributes on which that depends."""
_MAX_TABLES = 64
_PLAIN_TENSOR = (torch.empty(0, device="cpu"),)
_TO_TENSOR = v1.ToTensor()


class _Table(NamedTuple):
    """What a conversion and the pointwise steps after it make of each level, and the tensor that they give."""

    values: Array
    dtype: torch.dtype
    is_planar: bool
    tensor_type: type[torch.Tensor]


_tables: dict[Hashable, _Table | None] = {}


def make_groups() -> list[PatchGroup]:
    colors = [
        Patch(vars(_functional_pil), "adjust_hue", _adjust_hue),
        Patch(_KERNEL_REGISTRY[v2.functional.adjust_hue], Image.Image, _adjust_hue),  # type: ignore[arg-type]
        Patch(vars(_functional_pil), "to_grayscale", _to_grayscale),
    ]
    tensors = [
        Patch(v1.Compose, "__call__", _compose),
        Patch(v2.Compose, "forward", _compose),
        Patch(vars(functional), "to_tensor", _to_tensor),
        Patch(vars(_functional_tensor), "normalize", _normalize),
        *(Patch(vars(functional), name) for name in ("pil_to_tensor", "normalize", "convert_image_dtype")),
        *(
            Patch(vars(v2.functional), name)
            for name in ("pil_to_tensor", "to_image", "normalize", "to_dtype")
        ),
    ]
    return [
        PatchGroup("torchvision's hue and grey", colors, _probe_colors),
        PatchGroup("torchvision's conversions", tensors, _probe_tensors),
    ]


def _adjust_hue(fetch: Fetch, img: Any, hue_factor: Any) -> Any:
    is_valid = type(hue_factor) in (int, float) and -0.5 <= hue_factor <= 0.5
    if not (is_valid and (core := get_lazy_core(img)) and core.mode == "RGB"):
        return NotImplemented
    fetch.calls[RECORDED, "adjust_hue"] += 1
    return make_image(core.derive(replay.Edited(core.pixels, Kind.HUE, hue_factor)))


def _to_grayscale(fetch: Fetch, img: Any, num_output_channels: Any) -> Any:
    if num_output_channels != 3 or not get_lazy_core(img):
        return NotImplemented
    gray = img.convert("L")
    gray.info = {}
    return gray.convert("RGB")


def _compose(fetch: Fetch, compose: Any, *inputs: Any, **keywords: Any) -> Any:
    """Run a `Compose` on one input, with a conversion and the pointwise steps after it as one pass."""
    steps = compose.transforms
    if len(inputs) != 1 or keywords or type(steps) is not list or not steps:
        return NotImplemented
    value, start = inputs[0], 0
    while start < len(steps):
        cls, stop, tensor = type(steps[start]), start + 1, NotImplemented
        if cls in _CONVERSIONS or cls.__name__ in _TIMM_CONVERSIONS:
            while stop < len(steps) and type(steps[stop]) in _POINTWISE:
                stop += 1
            tensor = _paint(fetch, value, steps[start:stop])
        value, start = (steps[start](value), start + 1) if tensor is NotImplemented else (tensor, stop)
    return value


def _to_tensor(fetch: Fetch, pic: Any) -> Any:
    return _paint(fetch, pic, [_TO_TENSOR])


def _paint(fetch: Fetch, image: Any, steps: Sequence[Any]) -> Any:
    """Return the tensor that these steps make of an image, if that is a table's work."""
    is_usual = isinstance(image, Image.Image) and image.mode in ("L", "RGB") and min(image.size) > 1
    if not is_usual or torch.overrides.has_torch_function(_PLAIN_TENSOR):  # as under a default device
        return NotImplemented
    core = get_lazy_core(image)
    if not (table := _find_table(image.mode, steps)):
        return NotImplemented
    pixels = core.pixels if core else copy_pixels(image)
    channels, height, width = pixels.channels, pixels.height, pixels.width
    strides = (height * width, width, 1) if table.is_planar else (1, width * channels, channels)
    tensor = torch.empty_strided((channels, height, width), strides, dtype=table.dtype)
    pixels.look_up(table.values, _view_flat(tensor, table.values.dtype), table.is_planar)
    fetch.calls[RECORDED, "tensors"] += 1
    return tensor if table.tensor_type is torch.Tensor else tensor.as_subclass(table.tensor_type)


def _find_table(mode: str, steps: Sequence[Any]) -> _Table | None:
    try:
        key = mode, torch.get_default_dtype(), *map(_identify_step, steps)
        if key in _tables:
            return _tables[key]
    except TypeError:  # a setting is a dict, or an array of more axes
        return None
    if len(_tables) >= _MAX_TABLES:
        _tables.clear()
    _tables[key] = table = _make_table(mode, steps)
    return table


def _identify_step(step: Any) -> tuple[object, ...]:
    """Return all that a step's result depends on, since scripts change steps between samples."""
    cls, state = type(step), vars(step)
    hooks = "forward" in state or bool(state.get("_forward_hooks") or state.get("_forward_pre_hooks"))
    settings = (state.get(name) for name in _POINTWISE.get(cls, ()))
    return cls, getattr(cls, "forward", cls.__call__), hooks, *map(_freeze, settings)


def _freeze(setting: Any) -> Any:
    if isinstance(setting, torch.Tensor | np.ndarray):
        setting = setting.tolist()
    return tuple(setting) if isinstance(setting, list) else setting


def _make_table(mode: str, steps: Sequence[Any]) -> _Table | None:
    """Run the real steps on an image of all levels."""
    if not all(map(find_library, steps)):
        return None
    result: Any = Image.frombytes("L", (16, 16), bytes(range(256))).convert(mode)
    fetch, current.fetch = current.fetch, None
    try:
        for step in steps:
            result = step(result)
    except Exception:  # they will raise it again on the user's image
        return None
    finally:
        current.fetch = fetch
    if result.shape != (len(mode), 16, 16) or result.dtype not in (torch.uint8, torch.float32):
        return None
    values = np.ascontiguousarray(result.numpy().reshape(-1, 256))
    return _Table(values, result.dtype, result.stride(0) != 1, type(result))


def _normalize(fetch: Fetch, tensor: Any, mean: Any, std: Any, inplace: bool = False) -> Any:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and not (tensor.requires_grad or inplace)
    if not (is_plain and tensor.dtype == torch.float32 and tensor.ndim == 3 and tensor.is_contiguous()):
        return NotImplemented
    if not (tensor.numel() and _are_numbers(mean, len(tensor)) and _are_numbers(std, len(tensor))):
        return NotImplemented
    means, deviations = np.array([mean, std], np.float32)
    if not deviations.all() or torch.overrides.has_torch_function(_PLAIN_TENSOR):
        return NotImplemented
    out = torch.empty_like(tensor)
    target, source = (_view_flat(each, means.dtype).reshape(len(tensor), -1) for each in (out, tensor))
    kernels.paint.normalize(target, source, means, deviations)
    fetch.calls[RECORDED, "normalize"] += 1
    return out


def _are_numbers(values: Any, count: int) -> bool:
    return type(values) in (list, tuple) and len(values) == count and {*map(type, values)} <= {int, float}


def _view_flat(tensor: torch.Tensor, dtype: np.dtype[Any]) -> Array:
    """View a dense tensor's memory. Its `numpy()` would stop it from ever being resized."""
    return view_memory(tensor.data_ptr(), tensor.nbytes).view(dtype)


def _probe_colors() -> object:
    photo = open_probe_image()
    images = [
        library.adjust_hue(photo, turn) for library in (functional, v2.functional) for turn in (-0.3, 0.1)
    ]
    return [*map(describe_image, [*images, functional.rgb_to_grayscale(photo, 3)])]


def _probe_tensors() -> object:
    photo, statistics = open_probe_image(), ([0.4, 0.5, 0.6], [0.2, 0.3, 0.1])
    tensors = [
        functional.normalize(functional.to_tensor(photo), *statistics),
        v1.Compose([v1.PILToTensor()])(photo),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*statistics)])(photo),
    ]
    return [(type(tensor), tensor.stride(), tensor.numpy().tobytes()) for tensor in tensors]
