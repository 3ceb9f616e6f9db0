"""The forms in which torchvision holds an image between steps, which decide what the next step does."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline.core.spec import Array
from feedline.interop.torch.tensors import as_tensor


class NotTranslatedError(Exception):
    """Says why something cannot be shown to equal what feedline would do."""


class Form(enum.Enum):
    PIL = "a PIL image"
    TENSOR = "a plain tensor"
    IMAGE = "a tv_tensors.Image"
    ARRAY = "an array"

    def of(self, pixels: Array) -> Any:
        """`pixels` are HWC for a PIL image, and are not copied for the others."""
        if self is Form.PIL:
            return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
        if self is Form.IMAGE:
            from torchvision import tv_tensors

            return as_tensor(pixels).as_subclass(tv_tensors.Image)
        return as_tensor(pixels) if self is Form.TENSOR else pixels


@dataclass(frozen=True)
class Unchanged:
    """A step of Python, which is given its image as torchvision would give it."""

    step: Callable[[Any], Any]
    form: Form

    def __call__(self, image: Array) -> Any:
        return self.step(self.form.of(np.array(image)))

    @property
    def __name__(self) -> str:
        return name_of(self.step)


def form_of(image: object) -> Form | None:
    """If it is an image that translation can go on from."""
    if isinstance(image, Image.Image):
        return Form.PIL if image.mode in ("L", "RGB") else None
    if isinstance(image, torch.Tensor) and image.ndim == 3 and image.dtype in (torch.uint8, torch.float32):
        return Form.TENSOR if type(image) is torch.Tensor else Form.IMAGE
    return None


def is_patched(function: object) -> bool:
    """Whether it was written outside the libraries that are translated. `functools.wraps` does not hide this."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return module.partition(".")[0] not in ("torch", "torchvision", "timm")


def name_of(step: object) -> str:
    return getattr(step, "__name__", type(step).__name__)
