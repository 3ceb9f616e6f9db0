"""What a column holds, known before any of it is read."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Layout: TypeAlias = Literal["HWC", "CHW"]
Shape: TypeAlias = tuple[int | None, ...]
BoxFormat: TypeAlias = Literal["xyxy", "xywh", "cxcywh"]


@dataclass(frozen=True, init=False)
class Spec:
    """The dtype, shape and (for images) layout of one sample of a column.

    `None` in `shape` marks an axis whose length varies. Text and bytes have the dtypes `str` and `bytes`,
    with no length.

    Args:
        dtype: Anything that `np.dtype` takes.
        shape: The length of each axis of one sample, without a batch axis. It is `()` for a single value.
        layout: "HWC" or "CHW" for an image of three axes, or else None.
    """

    dtype: np.dtype[Any]
    shape: Shape
    layout: Layout | None

    def __init__(
        self, dtype: npt.DTypeLike, shape: Sequence[int | None] = (), layout: Layout | None = None
    ) -> None:
        dtype = np.dtype(dtype)
        if layout not in (None, "HWC", "CHW"):
            raise ValueError(f'layout must be "HWC", "CHW" or None, not {layout!r}')
        if layout and len(shape) != 3:
            raise ValueError(f"layout {layout} needs three axes, but the shape is {tuple(shape)}")
        object.__setattr__(self, "dtype", np.dtype(dtype.kind) if dtype.kind in "SU" else dtype)
        object.__setattr__(self, "shape", tuple(shape))
        object.__setattr__(self, "layout", layout)

    def __str__(self) -> str:
        name = {"S": "bytes", "U": "str", "O": "dicts"}.get(self.dtype.kind, self.dtype.name)
        axes = "x".join("?" if length is None else str(length) for length in self.shape)
        return " ".join(filter(None, (name, axes, self.layout)))

    def __repr__(self) -> str:
        return f"Spec({self})"


@dataclass(frozen=True, init=False, repr=False)
class ObjectsSpec(Spec):
    """The spec of a column of objects. A sample is a dict of arrays, each with a row for every object."""

    _fields: tuple[tuple[str, Spec], ...]
    box_format: BoxFormat
    normalized: bool

    def __init__(
        self, fields: Mapping[str, Spec], box_format: BoxFormat = "xyxy", normalized: bool = False
    ) -> None:
        super().__init__(object, (None,))
        vars(self).update(_fields=tuple(sorted(fields.items())), box_format=box_format, normalized=normalized)

    @property
    def fields(self) -> dict[str, Spec]:
        """The spec of each field, for one object."""
        return dict(self._fields)

    def __str__(self) -> str:
        boxes = f"{'normalized ' if self.normalized else ''}{self.box_format} boxes"
        return f"objects with {', '.join(boxes if name == 'boxes' else name for name in self.fields)}"


DICTS = Spec(object)
"""The spec of objects as users' code has them: a dict of fields, or a dict for each object. No batch holds these."""


def is_text(spec: Spec) -> bool:
    """Whether the column holds `str` or `bytes`."""
    return spec.dtype.kind in "SU"


def is_fixed(spec: Spec) -> bool:
    """Whether every sample is a numeric array of one shape."""
    return None not in spec.shape and not is_text(spec)


def is_image(spec: Spec) -> bool:
    """Whether the column holds numbers on two or three axes, none of them empty."""
    is_number = spec.dtype.kind in "biuf" or spec.dtype.name == "bfloat16"
    return is_number and len(spec.shape) in (2, 3) and 0 not in spec.shape


def guess_layout(shape: Sequence[int]) -> Layout | None:
    """Guess from its shape whether an array is HWC or CHW. It has no layout unless it has three axes."""
    if len(shape) != 3:
        return None
    has_channels_first = shape[0] in (1, 3) or 2 * shape[0] <= min(shape[1:])
    return "CHW" if has_channels_first and shape[2] > 4 else "HWC"


def image_axes(spec: Spec) -> tuple[int | None, int | None, int | None]:
    """Return an image's height, width and channels, whatever its layout. An array of two axes has one channel."""
    if len(spec.shape) == 2:
        return spec.shape[0], spec.shape[1], 1
    first, second, third = spec.shape
    return (second, third, first) if spec.layout == "CHW" else (first, second, third)


def known_shape(spec: Spec) -> tuple[int, ...]:
    """Return the shape of a spec whose lengths are all known, as those of actual samples are."""
    shape = tuple(length for length in spec.shape if length is not None)
    if len(shape) < len(spec.shape):
        raise RuntimeError(
            f"No memory can be allocated for {spec}, as a length is unknown. Please report this"
        )
    return shape


@functools.lru_cache(256)
def known_axes(spec: Spec) -> tuple[int, int, int]:
    """Return `image_axes` of a spec whose lengths are all known."""
    height, width, channels = known_shape(Spec(spec.dtype, image_axes(spec)))
    return height, width, channels


@functools.lru_cache(256)  # asked several times for every batch
def resize_spec(spec: Spec, height: int | None, width: int | None) -> Spec:
    """Return the spec of the same image at another size."""
    if spec.layout == "CHW":
        return Spec(spec.dtype, (spec.shape[0], height, width), "CHW")
    return Spec(spec.dtype, (height, width, *spec.shape[2:]), spec.layout)


def loosen_spec(spec: Spec) -> Spec:
    """Return the same spec with every length free to vary."""
    return spec if isinstance(spec, ObjectsSpec) else replace(spec, shape=(None,) * len(spec.shape))


def unify_specs(first: Spec, second: Spec) -> Spec | None:
    """Return a spec that covers both, or None if they differ in more than lengths."""
    if isinstance(first, ObjectsSpec) or isinstance(second, ObjectsSpec):
        return first if first == second else None
    if (first.dtype, first.layout, len(first.shape)) != (second.dtype, second.layout, len(second.shape)):
        return None
    return replace(
        first, shape=tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))
    )
