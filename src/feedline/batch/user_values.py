"""Converting the values that users' code gives, such as PIL images, tensors, numbers and lists, to arrays."""

import copy
import reprlib
import sys
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from feedline.core.errors import DataError, RowError, format_list
from feedline.core.spec import DICTS, Array, Layout, Spec, guess_layout, image_axes

MAX_COLOR_CHANNELS = 4
_PLAIN_PIL_MODES = {"L", "LA", "RGB", "RGBA", "F", "I", "I;16"}


def as_sample(value: Any) -> Array | str | bytes:
    """Convert one value to an array, text or bytes, or raise `TypeError`. It may share the value's memory."""
    if isinstance(value, str | bytes):
        return value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if is_pil(value):
        if value.mode not in _PLAIN_PIL_MODES:  # else palette indices or inks would pass for colours
            value = value.convert("L" if value.mode == "1" else "RGB")
        return np.asarray(value).reshape(value.height, value.width, -1)
    _refuse_mappings(value)
    try:
        array = _to_numpy(value)
    except ValueError as error:
        raise TypeError(f"{reprlib.repr(value)} is not an array: {error}") from None
    if array.dtype.kind not in "biufcSU":
        raise TypeError(f"{reprlib.repr(value)} is not an array, a number, a PIL image, text or bytes")
    if array.dtype.kind in "SU" and not array.ndim:
        return as_sample(array[()])
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_array(value: Any) -> Array:
    """Convert one value as `as_sample` does, but always to an array. This also takes bfloat16."""
    if isinstance(value, np.ndarray) and value.dtype.isnative and value.dtype != object:
        return np.asarray(value)
    if (torch := sys.modules.get("torch")) and is_tensor(value) and value.dtype == torch.bfloat16:
        import ml_dtypes

        return np.asarray(_to_numpy(value.detach().view(torch.int16)).view(ml_dtypes.bfloat16))
    return np.asarray(as_sample(value))


def as_samples(values: list[Any], layout: Layout | None) -> list[Any]:
    """Convert each value of a batch's column with `as_sample`. A bad one raises `RowError`."""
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


def as_rows(values: Any) -> Array | list[Any]:
    """Convert a whole column to one array of numbers if its rows allow that, or else to a list of samples or dicts."""
    if hasattr(values, "shape"):
        values = _to_numpy(values)
        if not values.ndim:
            raise TypeError("it is one value, not one for each row")
        if values.dtype.kind not in "OSUT":
            return np.asarray(as_sample(values))
    elif {*map(type, values)} <= {int, float, bool}:
        return as_array(list(values))
    if has_dict_rows(values):
        return list(values)
    rows = [as_sample(value) for value in values]
    forms = {(row.dtype, row.shape) if isinstance(row, np.ndarray) else None for row in rows}
    shared = forms.pop() if len(forms) == 1 else None
    return np.stack(rows) if shared and shared[0].kind not in "SU" else rows


def to_pil(pixels: Array) -> Any:
    """Convert HW or HWC pixels to a PIL image."""
    from PIL import Image

    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def copy_value(value: Any) -> Any:
    """Return a copy that can be edited in place without changing the original."""
    if type(value) in (dict, list) and is_dicts(value):
        return _copy_nested(value)
    if is_tensor(value):
        return value.clone()
    has_copy_method = isinstance(value, np.ndarray | MappingProxyType) or is_pil(value)
    return value.copy() if has_copy_method else copy.copy(value)


def infer_layout(value: Any, source: Spec | None = None) -> Layout | None:
    """Guess a value's layout. One that was made from a `source` image, and has its size, keeps that layout."""
    if is_pil(value):
        return "HWC"
    try:
        shape = tuple(value.shape) if is_tensor(value) else np.shape(value)
    except ValueError:  # it is no array, which `as_sample` will report if one is needed
        return None
    if source and source.layout and len(shape) == 3:
        has_same_size = image_axes(Spec(source.dtype, shape, source.layout))[:2] == image_axes(source)[:2]
        if has_same_size:
            return source.layout
    return guess_layout(shape)


def check_layout(value: Any, first_row: Spec, *, stated: bool) -> None:
    """Raise `DataError` if a sample plainly has another layout than the first row of its column.

    If the user has `stated` the layout, shapes are not taken as evidence against it.
    """
    if not first_row.layout:
        return
    if is_pil(value):
        differs = first_row.layout == "CHW"
    else:
        shape, channels = getattr(value, "shape", ()), image_axes(first_row)[2]
        channel_axis, opposite_axis = (0, 2) if first_row.layout == "CHW" else (2, 0)
        differs = (
            not stated
            and len(shape) == 3
            and shape[opposite_axis] == channels
            and shape[channel_axis] != channels
            and shape[channel_axis] > MAX_COLOR_CHANNELS
        )
    if differs:
        actual = "a PIL image" if is_pil(value) else f"of shape {tuple(value.shape)}"
        raise DataError(
            f"it is {actual}, but its column is {first_row.layout}. Give every sample that layout"
        )


def refuse_dicts(columns: Mapping[str, Spec]) -> None:
    """Raise `DataError` if a column holds dicts that have not been declared as objects."""
    for name, spec in columns.items():
        if spec == DICTS:
            raise DataError(
                f"{name!r} holds dicts, which are not arrays. If they are the image's objects, first declare them: "
                f'with_targets({name}=fl.targets.Objects("xyxy")), with their own box format. Or drop it with keep'
            )


def is_pil(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")  # nobody holds a PIL image without having imported it
    return pillow is not None and isinstance(value, pillow.Image)


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach")


def is_indexable(value: object) -> bool:
    """Whether the value has `len` and indexing."""
    return hasattr(type(value), "__len__") and hasattr(type(value), "__getitem__")


def is_dicts(value: object) -> bool:
    """Whether the value is a mapping, or a list of them."""
    return isinstance(value[0] if isinstance(value, list | tuple) and value else value, Mapping)


def is_empty_list(value: object) -> bool:
    """Whether the value is an empty list or tuple, which does not show whether it is for dicts or for numbers."""
    return isinstance(value, list | tuple) and not value


def has_dict_rows(rows: Iterable[Any]) -> bool:
    """Whether a column holds dicts, going by its first row that is not an empty list."""
    return is_dicts(next((row for row in rows if not is_empty_list(row)), None))


def _to_numpy(value: Any) -> Array:
    array: Array = value.numpy(force=True) if is_tensor(value) else np.asarray(value)
    return array


def _refuse_mappings(value: Any) -> None:
    """Raise `TypeError` for a mapping, which NumPy would take for the list of its keys unless it is a dict."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, Mapping):
        raise TypeError(
            f"a mapping of {format_list(value)} is not an array. Give one of its values, or a tuple of them for "
            "several columns"
        )


def _copy_nested(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy_nested(item) for key, item in value.items()}
    if type(value) is list:
        return [*map(_copy_nested, value)]
    return value if isinstance(value, int | float | str) else copy_value(value)
