"""Values from users' code (PIL images, tensors, numbers, lists) as arrays."""

import copy
import reprlib
import sys
from typing import Any

import numpy as np

from feedline.core.errors import RowError
from feedline.core.spec import Array, Layout, guess_layout

_PIL_MODES_AS_THEY_ARE = {"L", "LA", "RGB", "RGBA", "F", "I", "I;16"}


def is_pil(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")  # nobody holds a PIL image without having imported it
    return pillow is not None and isinstance(value, pillow.Image)


def is_tensor(value: object) -> bool:
    return hasattr(value, "detach")


def private_copy(value: Any) -> Any:
    """A value that can be edited without harm to whoever else holds this one."""
    if is_tensor(value):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) or is_pil(value) else copy.copy(value)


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
    try:
        array = value.numpy(force=True) if is_tensor(value) else np.asarray(value)
    except ValueError as error:
        raise TypeError(f"{reprlib.repr(value)} is not an array: {error}") from None
    if array.dtype.kind not in "biufcSU":
        raise TypeError(f"{reprlib.repr(value)} is not an array, a number, a PIL image, text or bytes")
    if array.dtype.kind in "SU" and not array.ndim:
        return as_sample(array[()])
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def adopt(values: list[Any]) -> tuple[list[Any], Layout | None]:
    """The values as samples, and the layout that they share."""
    samples, layouts = [], []
    for row, value in enumerate(values):
        try:
            sample = as_sample(value)
        except TypeError as error:
            raise RowError(row, str(error)) from None
        samples.append(sample)
        layouts.append("HWC" if is_pil(value) else guess_layout(getattr(sample, "shape", ())))
        if layouts[row] != layouts[0]:
            shapes = np.shape(sample), np.shape(samples[0])
            raise RowError(row, "its shape {} has other axes than {}, the first in its batch".format(*shapes))
    return samples, layouts[0] if layouts else None
