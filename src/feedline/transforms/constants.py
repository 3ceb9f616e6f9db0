"""Array operations that set, compare or pad with one constant."""

import enum
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, TypeAlias

import numpy as np
from pydantic import Field

from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, is_text, known_shape
from feedline.steps.arguments import DType, meaning
from feedline.steps.transform import Transform
from feedline.transforms.conversion import c_cast

MOST_PADDED_ELEMENTS = 1 << 31

Scalar: TypeAlias = Annotated[
    bool | Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | float | str | bytes,
    meaning("one number, bool, str or bytes"),
]


def _element(name: str, value: Scalar, spec: Spec) -> Array:
    """The constant as one element of a batch, cast as C does."""
    kind = "U" if isinstance(value, str) else "S" if isinstance(value, bytes) else None
    if kind != (spec.dtype.kind if is_text(spec) else None):
        raise DataError(
            f"{name} is {value!r:.80}, but the input is {spec}: numbers, text and bytes do not mix"
        )
    return np.array(value, object) if kind else c_cast(np.array(value), spec.dtype)


class Fill(Transform):
    """Set every element to `fill_value`, cast to the input's dtype as C does."""

    fill_value: Scalar

    def spec(self, spec: Spec) -> Spec:
        _element("fill_value", self.fill_value, spec)
        return spec

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return np.full(batch.shape, _element("fill_value", self.fill_value, spec))


class Relational(enum.IntEnum):
    """The comparisons of `Mask`."""

    EQ = 0
    NE = 1
    GT = 2
    GE = 3
    LT = 4
    LE = 5

    def __repr__(self) -> str:
        return f"Relational.{self.name}"


class Mask(Transform):
    """`input <operator> constant`, as `dtype`. The constant is first cast to the input's dtype, as C does."""

    operator: Annotated[Relational, meaning("a T.Relational, such as T.Relational.EQ")]
    constant: Scalar
    dtype: DType = "bool"

    def _check(self) -> None:
        if self.dtype in ("str", "bytes"):
            raise ValueError(f"Mask: dtype must be bool or a number type, not {self.dtype}")

    def spec(self, spec: Spec) -> Spec:
        _element("constant", self.constant, spec)
        return replace(spec, dtype=np.dtype(self.dtype))

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        compare = getattr(operator, self.operator.name.lower())
        return np.asarray(compare(batch, _element("constant", self.constant, spec)), self.dtype)


class PadEnd(Transform):
    """Pad each axis at its end, or cut it, to the length in `pad_shape`. `None` leaves an axis as it is.

    `pad_value` is cast to the input's dtype as C does, and is by default 0 or empty. A scalar passes through.
    """

    pad_shape: Annotated[
        Sequence[Annotated[int, Field(gt=0)] | None],
        meaning("a list with an int above 0, or None, for each axis"),
    ]
    pad_value: Scalar | None = None

    def _check(self) -> None:
        if math.prod(filter(None, self.pad_shape[:64])) > MOST_PADDED_ELEMENTS:
            raise ValueError(f"PadEnd: pad_shape is over the limit of {MOST_PADDED_ELEMENTS:,} elements")

    def spec(self, spec: Spec) -> Spec:
        if not spec.shape:
            return spec
        if len(self.pad_shape) != len(spec.shape):
            raise DataError(
                f"pad_shape is {list(self.pad_shape)}, but the input is {spec}. Give a length for each axis"
            )
        self._padding(spec)
        return replace(
            spec, shape=tuple(new or old for new, old in zip(self.pad_shape, spec.shape, strict=True))
        )

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        if not spec.shape:
            return batch
        shape = (len(batch), *known_shape(self.spec(spec)))
        kept = tuple(slice(min(pair)) for pair in zip(shape, batch.shape, strict=True))
        padded = np.full(shape, self._padding(spec))
        padded[kept] = batch[kept]
        return padded

    def _padding(self, spec: Spec) -> Array:
        nothing: dict[str, Scalar] = {"U": "", "S": b""}
        value = nothing.get(spec.dtype.kind, 0) if self.pad_value is None else self.pad_value
        return _element("pad_value", value, spec)
