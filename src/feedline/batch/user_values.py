"""Values from users' code (PIL images, tensors, numbers, lists) as arrays."""

import copy
import reprlib
import sys
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from feedline.core.errors import DataError, RowError, format_list
from feedline.core.spec import DICTS, Array, Layout, Spec, guess_layout, image_axes

_PIL_MODES_AS_THEY_ARE = {"L", "LA", "RGB", "RGBA", "F", "I", "I;16"}
_MAX_COLOURS = 4


def is_pil(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")  # nobody holds a PIL image without having imported it
    return pillow is not None and isinstance(value, pillow.Image)


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach")


def is_dicts(value: object) -> bool:
    """Whether it is a mapping, or a list of them."""
    return isinstance(value[0] if isinstance(value, list | tuple) and value else value, Mapping)


def is_empty_list(value: object) -> bool:
    """It may be one of dicts, or of numbers."""
    return isinstance(value, list | tuple) and not value


def refuse_dicts(columns: Mapping[str, Spec]) -> None:
    for name in (name for name, spec in columns.items() if spec == DICTS):
        raise DataError(
            f"{name!r} holds dicts, which are not arrays. If they are the image's objects, first declare them: "
            f'with_targets({name}=fl.targets.Objects("xyxy")), with their own box format. Or drop it with keep'
        )


def _nested_copy(value: Any) -> Any:
    if type(value) is dict:
        return {key: _nested_copy(each) for key, each in value.items()}
    if type(value) is list:
        return [*map(_nested_copy, value)]
    return value if isinstance(value, int | float | str) else private_copy(value)


def private_copy(value: Any) -> Any:
    """A value that can be edited without harm to whoever else holds this one."""
    if type(value) in (dict, list) and is_dicts(value):
        return _nested_copy(value)
    if is_tensor(value):
        return value.clone()
    can_copy = isinstance(value, np.ndarray | MappingProxyType) or is_pil(value)
    return value.copy() if can_copy else copy.copy(value)


def as_sample(value: Any) -> Array | str | bytes:
    """An array, text or bytes. Anything that cannot be one of these is a `TypeError`."""
    if isinstance(value, str | bytes):
        return value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if is_pil(value):
        if value.mode not in _PIL_MODES_AS_THEY_ARE:  # else palette indices or inks would pass for colours
            value = value.convert("L" if value.mode == "1" else "RGB")
        return np.asarray(value).reshape(value.height, value.width, -1)
    _refuse_mappings(value)
    try:
        array = value.numpy(force=True) if is_tensor(value) else np.asarray(value)
    except ValueError as error:
        raise TypeError(f"{reprlib.repr(value)} is not an array: {error}") from None
    if array.dtype.kind not in "biufcSU":
        raise TypeError(f"{reprlib.repr(value)} is not an array, a number, a PIL image, text or bytes")
    if array.dtype.kind in "SU" and not array.ndim:
        return as_sample(array[()])
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _refuse_mappings(value: Any) -> None:
    """NumPy would take one that is not a dict for the list of its keys."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, Mapping):
        raise TypeError(
            f"a mapping of {format_list(value)} is not an array. Give one of its values, or a tuple of them for "
            "several columns"
        )


def layout_of(value: Any, given: Spec | None = None) -> Layout | None:
    """That of a value which nobody has described, and which a function may have made from a `given` image."""
    if is_pil(value):
        return "HWC"
    try:
        shape = tuple(value.shape) if is_tensor(value) else np.shape(value)
    except ValueError:  # no array at all, which whoever needs one will say
        return None
    if given and given.layout and len(shape) == 3:
        kept = image_axes(Spec(given.dtype, shape, given.layout))[:2] == image_axes(given)[:2]
        if kept:
            return given.layout
    return guess_layout(shape)


def check_layout(value: Any, first: Spec, *, stated: bool) -> None:
    """Raise `DataError` if a sample plainly lacks the layout of its column, whose first row was `first`."""
    if not first.layout:
        return
    if is_pil(value):
        turned = first.layout == "CHW"
    else:
        shape, channels = getattr(value, "shape", ()), image_axes(first)[2]
        own, other = (0, 2) if first.layout == "CHW" else (2, 0)
        turned = not stated and len(shape) == 3 and shape[other] == channels != shape[own] > _MAX_COLOURS
    if turned:
        found = "a PIL image" if is_pil(value) else f"of shape {tuple(value.shape)}"
        raise DataError(f"it is {found}, but its column is {first.layout}. Give every sample that layout")


def adopt(values: list[Any], layout: Layout | None) -> list[Any]:
    """The values of a column as samples."""
    samples = []
    for row, value in enumerate(values):
        try:
            samples.append(as_sample(value))
        except TypeError as error:
            raise RowError(row, str(error)) from None
        if layout and np.ndim(samples[row]) != 3:
            shape = np.shape(samples[row])
            raise RowError(
                row, f"its shape is {shape}, but the first row was {layout}. Give every sample three axes"
            )
    return samples
