"""Running untranslated transforms of torchvision and timm, which take PIL images and tensors, on our arrays.

The image must be converted first: version 2 passes an array through untouched, and so would silently do nothing.
"""

import enum
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.batch.user_values import MAX_COLOR_CHANNELS, as_array, infer_layout, is_pil, is_tensor, to_pil
from feedline.core.errors import DataError
from feedline.core.spec import Array, Layout

_PACKAGES = ("torchvision.transforms", "timm.data")
_INPUT_HANDLERS = {"__call__", "forward", "_transformed_types"}
"""A subclass that overrides one of these decides for itself what input it takes."""
_TAKE_ARRAYS = {"ToTensor", "MaybeToTensor", "ToImage", "ToPILImage", "to_tensor", "to_image", "to_pil_image"}
_CONVERT_PIL = {"ToTensor", "MaybeToTensor", "ToImage", "PILToTensor", "MaybePILToTensor", "ToNumpy"}
_NEED_TENSORS = {
    *("ConvertImageDtype", "GaussianNoise", "LinearTransformation", "Normalize", "RandomErasing"),
    *("ToDtype", "ToPILImage", "convert_image_dtype", "erase", "gaussian_noise", "normalize", "to_dtype"),
}


class Form(enum.Enum):
    """The type in which torchvision holds an image."""

    PIL = "a PIL image"
    TENSOR = "a plain tensor"
    IMAGE = "a tv_tensors.Image"
    ARRAY = "an array"

    def wrap(self, pixels: Array) -> Any:
        """Return pixels in this form. They must be HWC for a PIL image, and are not copied for the others."""
        if self is Form.PIL:
            return to_pil(pixels)
        if self is Form.ARRAY:
            return pixels
        from feedline.batch.tensors import as_tensor  # imports torch

        if self is Form.TENSOR:
            return as_tensor(pixels)
        from torchvision import tv_tensors

        return as_tensor(pixels).as_subclass(tv_tensors.Image)


@dataclass(frozen=True)
class UntranslatedSteps:
    """Steps from the middle of a torchvision pipeline, where the form of the image is known."""

    steps: tuple[Callable[[Any], Any], ...] = field(hash=False)
    form: Form

    def __call__(self, pixels: Array) -> Any:
        image = self.form.wrap(np.array(pixels))
        for step in self.steps:
            image = step(image)
        return image

    @property
    def __name__(self) -> str:
        return " > ".join(getattr(step, "__name__", type(step).__name__) for step in self.steps)


class TorchvisionAdapter:
    """Calls a transform that was given straight to `map`, choosing the image's form for each part of it.

    Users' own functions among its parts still get arrays.
    """

    def __init__(self, transform: Callable[..., Any]) -> None:
        self._transform = transform
        self._parts = [
            (part, find_library_step(part), _needs_tensor(part)) for part in _flatten_compose(transform)
        ]

    def __call__(self, values: Sequence[Any], layouts: Sequence[Layout | None]) -> Any:
        """Transform the values of one sample, of which the first is the image."""
        _refuse_plain_targets(values)
        image, *targets = values
        layout = layouts[0]
        if targets:
            return self._transform(_convert(image, layout, None, _needs_tensor(self._transform)), *targets)
        for part, name, needs_tensor in self._parts:
            argument = _convert(image, layout, name, needs_tensor) if name else image
            image = part(argument)
            if name and is_tensor(image):
                layout = "CHW"
            elif not hasattr(image, "shape") or image.shape != getattr(argument, "shape", None):
                layout = infer_layout(image)
        return image


def find_library_step(transform: object) -> str | None:
    """Return the name of the first step of torchvision or timm in a transform, or None if it has none."""
    return next(filter(None, map(_find_library_name, _iter_leaves(transform))), None)


def _convert(image: Any, layout: Layout | None, name: str | None, needs_tensor: bool) -> Any:
    """Return an image in the form that the step `name` expects, which is a PIL image wherever that can be."""
    if isinstance(image, str | bytes):
        raise DataError("it takes pixels, not bytes or text. Put T.Decode() before it")
    if is_pil(image) and needs_tensor:
        image, layout = as_array(image).copy(), "HWC"
    if not isinstance(image, np.ndarray) or image.ndim < 2 or (name in _TAKE_ARRAYS and layout != "CHW"):
        return image
    if layout == "CHW" or image.ndim > 3:
        return Form.TENSOR.wrap(image.copy())
    image = np.atleast_3d(image)
    if needs_tensor or image.dtype != np.uint8 or image.shape[2] > MAX_COLOR_CHANNELS:
        return Form.TENSOR.wrap(image.transpose(2, 0, 1).copy())
    return Form.PIL.wrap(image)


def _refuse_plain_targets(values: Sequence[Any]) -> None:
    if any(isinstance(value, np.ndarray) and value.ndim >= 2 for value in values[1:]):
        raise TypeError(
            "torchvision cannot tell which of several images is a mask. Call it in a function that wraps "
            "each in one of torchvision.tv_tensors"
        )
    if any(isinstance(value, Mapping) and isinstance(value.get("boxes"), np.ndarray) for value in values):
        raise TypeError(
            "torchvision would leave the objects' arrays as they are. Use the step of that name in "
            "feedline.transforms, or call it in a function that wraps them in torchvision.tv_tensors"
        )


def _needs_tensor(transform: object) -> bool:
    """Whether a step that ignores or refuses PIL images comes before any that converts them."""
    for name in map(_find_library_name, _iter_leaves(transform)):
        if name in _CONVERT_PIL or name in _NEED_TENSORS:
            return name in _NEED_TENSORS
    return False


def _find_library_name(step: object) -> str | None:
    """Return torchvision's or timm's name for a step or its nearest base. None if users' code sees the input first."""
    while isinstance(step, functools.partial):
        step = step.func
    step = getattr(step, "__self__", step)
    for candidate in (step,) if hasattr(step, "__name__") else type(step).__mro__:
        if (getattr(candidate, "__module__", None) or "").startswith(_PACKAGES):
            name: str = candidate.__name__
            return None if name == "Lambda" else name
        if isinstance(candidate, type) and not _INPUT_HANDLERS.isdisjoint(vars(candidate)):
            break
    return None


def _list_children(step: Any) -> list[Any]:
    torch = sys.modules.get("torch")
    if torch and type(step) is torch.nn.Sequential:
        return list(step)
    children = getattr(step, "transforms", ()) if _find_library_name(step) else ()
    is_list = isinstance(children, list | tuple) or (torch and isinstance(children, torch.nn.ModuleList))
    return list(children) if is_list else []


def _iter_leaves(step: object) -> Iterator[Any]:
    if not (children := _list_children(step)):
        yield step
    for child in children:
        yield from _iter_leaves(child)


def _flatten_compose(step: Any) -> list[Any]:
    """Take a plain `Compose` apart, since users' functions in it may give arrays that must be converted again."""
    is_library_class = type(step).__module__.startswith((*_PACKAGES, "torch.nn"))
    if is_library_class and type(step).__name__ in ("Compose", "Sequential"):
        return [part for child in _list_children(step) for part in _flatten_compose(child)]
    return [step]
