"""Giving the transforms of torchvision and timm what they expect: a PIL image or a CHW tensor.

Version 2 passes anything else through untouched, and so would silently do nothing.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.batch.user_values import as_sample, is_pil, is_tensor, layout_of
from feedline.core.errors import DataError
from feedline.core.spec import Layout

_PACKAGES = ("torchvision.transforms", "timm.data")
_DECIDE_THE_INPUT = {"__call__", "forward", "_transformed_types"}
_TAKE_ARRAYS = {"ToTensor", "MaybeToTensor", "ToImage", "ToPILImage", "to_tensor", "to_image", "to_pil_image"}
_FROM_PIL = {"ToTensor", "MaybeToTensor", "ToImage", "PILToTensor", "MaybePILToTensor", "ToNumpy"}
_NEED_TENSORS = {
    *("ConvertImageDtype", "GaussianNoise", "LinearTransformation", "Normalize", "RandomErasing"),
    *("ToDtype", "ToPILImage", "convert_image_dtype", "erase", "gaussian_noise", "normalize", "to_dtype"),
}


def library_name(step: object) -> str | None:
    """What torchvision or timm calls a step or its nearest base. None where users' code meets the input first."""
    while isinstance(step, functools.partial):
        step = step.func
    step = getattr(step, "__self__", step)
    for named in (step,) if hasattr(step, "__name__") else type(step).__mro__:
        if (getattr(named, "__module__", None) or "").startswith(_PACKAGES):
            name: str = named.__name__
            return None if name == "Lambda" else name
        if isinstance(named, type) and not _DECIDE_THE_INPUT.isdisjoint(vars(named)):
            break
    return None


def adapted(step: Callable[..., Any]) -> Callable[[Sequence[Any], Sequence[Layout | None]], Any] | None:
    """For a library's step, a function of one sample's values and their layouts."""
    if not any(map(library_name, _leaves(step))):
        return None
    parts = [
        (
            part,
            next(filter(None, map(library_name, _leaves(part))), None),
            _needs_tensor(part),
        )
        for part in _in_sequence(step)
    ]

    def call(values: Sequence[Any], layouts: Sequence[Layout | None]) -> Any:
        image, *others = values
        if any(isinstance(value, np.ndarray) and value.ndim >= 2 for value in others):
            raise TypeError(
                "torchvision cannot tell which of several images is a mask. Call it in a function that wraps "
                "each in one of torchvision.tv_tensors"
            )
        if any(isinstance(value, Mapping) and isinstance(value.get("boxes"), np.ndarray) for value in values):
            raise TypeError(
                "torchvision would leave the objects' arrays as they are. Use the step of that name in "
                "feedline.transforms, or call it in a function that wraps them in torchvision.tv_tensors"
            )
        if others:
            return step(_as_expected(image, layouts[0], None, _needs_tensor(step)), *others)
        layout = layouts[0]
        for part, name, needs_tensor in parts:
            given = _as_expected(image, layout, name, needs_tensor) if name else image
            image = part(given)
            layout = (
                "CHW"
                if name and is_tensor(image)
                else layout
                if _same_shape(image, given)
                else layout_of(image)
            )
        return image

    return call


def _children(step: object) -> Sequence[Any]:
    torch = sys.modules.get("torch")
    if torch and type(step) is torch.nn.Sequential:
        return list(step)  # type: ignore[call-overload, no-any-return]
    held = getattr(step, "transforms", ()) if library_name(step) else ()
    return (
        list(held)
        if isinstance(held, list | tuple) or (torch and isinstance(held, torch.nn.ModuleList))
        else ()
    )


def _leaves(step: object) -> Iterator[Any]:
    children = _children(step)
    yield from (leaf for child in children for leaf in _leaves(child)) if children else (step,)


def _in_sequence(step: Any) -> list[Any]:
    """A plain Compose is taken apart, as users' functions in it may give arrays."""
    is_plain = type(step).__module__.startswith((*_PACKAGES, "torch.nn"))
    if is_plain and type(step).__name__ in ("Compose", "Sequential"):
        return [part for child in _children(step) for part in _in_sequence(child)]
    return [step]


def _needs_tensor(step: object) -> bool:
    """Whether a step that ignores or refuses PIL images comes before any that converts them."""
    deciding = (name for name in map(library_name, _leaves(step)) if name in _FROM_PIL | _NEED_TENSORS)
    return next(deciding, None) in _NEED_TENSORS


def _same_shape(one: object, other: object) -> bool:
    return hasattr(one, "shape") and one.shape == getattr(other, "shape", None)


def _as_expected(image: Any, layout: Layout | None, name: str | None, needs_tensor: bool) -> Any:
    import torch
    from PIL import Image

    if isinstance(image, str | bytes):
        raise DataError("it takes pixels, not bytes or text. Put T.Decode() before it")
    if is_pil(image) and needs_tensor:
        image, layout = as_sample(image).copy(), "HWC"  # type: ignore[union-attr]
    if not isinstance(image, np.ndarray) or image.ndim < 2 or (name in _TAKE_ARRAYS and layout != "CHW"):
        return image
    if layout == "CHW" or image.ndim > 3:
        return torch.from_numpy(image.copy())
    image = np.atleast_3d(image)
    if needs_tensor or image.dtype != np.uint8 or image.shape[2] > 4:
        return torch.from_numpy(image.transpose(2, 0, 1).copy())
    return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
