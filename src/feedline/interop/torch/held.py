"""The images and `tv_tensors` of a direct call, held as arrays while steps run, and given back as they came."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from feedline.batch.annotations import VISIBLE, Annotations
from feedline.batch.boxes import as_corners, in_format
from feedline.batch.outlines import starts_of
from feedline.batch.user_values import as_sample, is_pil
from feedline.core.errors import DataError
from feedline.core.spec import Array, Layout, Spec, guess_layout, known_axes
from feedline.interop.torch.tensors import as_tensor
from feedline.steps.arguments import dtype_named

ROW = "row"
_MOST_COLOURS = 4


def tv_tensors() -> Any:
    """None until the user has imported torchvision."""
    return sys.modules.get("torchvision.tv_tensors")


def tv_kind(value: object) -> str | None:
    """The name of its class in `tv_tensors`."""
    if not (tv_tensors() and isinstance(value, tv_tensors().TVTensor)):
        return None
    return next(cls.__name__ for cls in type(value).__mro__ if cls.__module__.startswith("torchvision."))


def _is_branch(value: Any) -> bool:
    """A list of numbers is one value."""
    return isinstance(value, list | tuple) and not all(isinstance(each, int | float) for each in value)


def leaves(tree: Any, key: object = None) -> Iterator[tuple[object, Any]]:
    """Each value in nested dicts, lists and tuples, with the key that it is under."""
    if isinstance(tree, Mapping):
        yield from (leaf for name, each in tree.items() for leaf in leaves(each, name))
    elif _is_branch(tree):
        yield from (leaf for each in tree for leaf in leaves(each, key))
    else:
        yield key, tree


def with_each(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {name: with_each(function, each) for name, each in tree.items()}
    if _is_branch(tree):
        return getattr(tree, "_make", type(tree))(with_each(function, each) for each in tree)
    return function(tree)


def array_of(value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.asarray(as_sample(value))
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "The tensor requires a gradient, but none flows through feedline's transforms. Use torchvision's here, "
            "or detach the tensor"
        )
    plain = value.detach().as_subclass(torch.Tensor)
    if plain.dtype == torch.bfloat16:
        return plain.view(torch.int16).numpy(force=True).view(dtype_named("bfloat16"))
    return plain.numpy(force=True)


def layout_of_image(value: Any) -> Layout | None:
    """Of its last three axes. A tensor is CHW, unless only its last axis is short enough to be the channels."""
    if is_pil(value):
        return "HWC"
    if len(shape := tuple(value.shape[-3:])) < 3 or not isinstance(value, torch.Tensor):
        return guess_layout(shape)
    return "HWC" if not tv_kind(value) and shape[0] > _MOST_COLOURS >= shape[2] else "CHW"


@dataclass
class Pixels:
    """An image or a mask. Any leading axes are flattened into `rows`."""

    rows: Array
    leading: tuple[int, ...]
    layout: Layout | None
    form: Literal["array", "PIL", "tensor", "Image", "Mask"]
    device: Any
    source: Array

    @classmethod
    def of(cls, value: Any, stated: Layout | None) -> "Pixels":
        plain = "PIL" if is_pil(value) else "tensor" if isinstance(value, torch.Tensor) else "array"
        form: Any = tv_kind(value) or plain
        array, layout = array_of(value), None if form == "Mask" else layout_of_image(value)
        leading = array.shape[: -3 if layout else -2]
        rows = array.reshape(int(np.prod(leading)), *array.shape[len(leading) :])
        return cls(rows, leading, layout and (stated or layout), form, getattr(value, "device", "cpu"), array)

    @property
    def size(self) -> tuple[int, ...]:
        return known_axes(Spec(self.rows.dtype, self.rows.shape[1:], self.layout))[:2]

    def given_back(self) -> Any:
        array = self.rows.reshape(*self.leading, *self.rows.shape[1:])
        is_shared = np.may_share_memory(array, self.source) or not array.flags.writeable
        array = np.array(array, order="C", copy=is_shared or None)
        if self.form == "array":
            return array
        if self.form == "PIL":
            from PIL import Image

            if self.leading:
                raise DataError(
                    f"a PIL image is one image, but these are {self.leading}. Convert each in turn"
                )
            return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
        tensor = as_tensor(array).to(self.device)
        return tensor if self.form == "tensor" else getattr(tv_tensors(), self.form)(tensor)


@dataclass
class Boxes:
    """torchvision keeps a row for each box until it is sanitised, so one that has left the image becomes zeros."""

    objects: Annotations
    """Those that are left, each with its `ROW`."""
    count: int
    clamping_mode: str
    dtype: torch.dtype
    device: Any

    @classmethod
    def of(cls, value: Any) -> "Boxes":
        box_format, clamping_mode = value.format.name.lower(), getattr(value, "clamping_mode", "soft")
        if box_format not in ("xyxy", "xywh", "cxcywh") or not clamping_mode or value.ndim != 2:
            raise DataError(
                "BoundingBoxes must be upright, of shape (n, 4), and have a clamping_mode, not "
                f"{value.format.name} of shape {tuple(value.shape)} with {clamping_mode}. Use torchvision's steps"
            )
        corners, count = as_corners(array_of(value).astype(np.float32), box_format), len(value)
        fields = {"boxes": corners, VISIBLE: np.ones(count, np.float32), ROW: np.arange(count)}
        objects = Annotations(starts_of([count]), fields, np.array([value.canvas_size], np.int64))
        return cls(replace(objects, box_format=box_format), count, clamping_mode, value.dtype, value.device)

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.objects.sizes[0].tolist())

    def given_back(self) -> Any:
        boxes, box_format = np.zeros((self.count, 4), np.float32), self.objects.box_format
        boxes[self.objects.fields[ROW]] = in_format(self.objects.boxes, box_format)
        made = tv_tensors().BoundingBoxes(_places(boxes, self), format=box_format, canvas_size=self.size)
        made.clamping_mode = self.clamping_mode
        return made


@dataclass
class KeyPoints:
    """torchvision's have no visibility, and keep their places outside the image."""

    points: Array
    size: tuple[int, ...]
    dtype: torch.dtype
    device: Any

    def given_back(self) -> Any:
        return tv_tensors().KeyPoints(_places(self.points, self), canvas_size=self.size)


def _places(values: Array, like: Boxes | KeyPoints) -> torch.Tensor:
    rounded = values if like.dtype.is_floating_point else np.rint(values)
    return torch.tensor(rounded).to(like.device, like.dtype)


Held = Pixels | Boxes | KeyPoints


def is_picture(value: object) -> bool:
    return is_pil(value) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim >= 2)


def hold(tree: Any, layout: Layout | None = None) -> Any:
    """As in torchvision, a plain tensor is the image only where there is no other, and only the first."""
    values = [value for _, value in leaves(tree)]
    plain = [value for value in values if is_picture(value) and not is_pil(value) and not tv_kind(value)]
    has_image = any(is_pil(value) or tv_kind(value) == "Image" for value in values)
    first = [] if has_image else sorted(plain, key=lambda value: value.ndim < 3)[:1]

    def held(value: Any) -> Any:
        kind = tv_kind(value)
        if kind == "BoundingBoxes":
            return Boxes.of(value)
        if kind == "KeyPoints":
            points = array_of(value).astype(np.float64)
            return KeyPoints(points, tuple(value.canvas_size), value.dtype, value.device)
        if kind in ("Image", "Mask") or is_pil(value) or any(value is each for each in first):
            return Pixels.of(value, layout)
        if kind:
            raise DataError(f"feedline's transforms do not take a {type(value).__name__}. Use torchvision's")
        return value

    return with_each(held, tree)


def give_back(tree: Any) -> Any:
    return with_each(lambda value: value.given_back() if isinstance(value, Held) else value, tree)
