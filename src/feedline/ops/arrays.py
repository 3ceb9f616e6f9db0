"""Transforms of any array, which pick, join, fill, compare or pad its elements."""

import enum
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import AfterValidator, Field

from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, is_text, known_shape
from feedline.ops.arguments import DType, checked, meaning
from feedline.ops.conversion import c_cast
from feedline.ops.transform import Transform

MAX_PADDED_ELEMENTS = 1 << 31

Scalar: TypeAlias = Annotated[
    bool | Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | float | str | bytes,
    meaning("one number, bool, str or bytes"),
]


def _int_slice(part: slice) -> slice:
    bounds = part.start, part.stop, part.step
    if any(isinstance(bound, bool) for bound in bounds):
        raise TypeError("a bool is not an index")
    if part.step == 0:
        raise ValueError("the step is 0")
    return slice(*(None if bound is None else operator.index(bound) for bound in bounds))


def _row(values: Array) -> Array:
    """A copy that nobody can change."""
    if values.dtype.kind not in "biufSU":
        raise TypeError(f"it holds {values.dtype}")
    if values.ndim != 1:
        raise ValueError(f"it has {values.ndim} axes")
    own = np.array(values, values.dtype.newbyteorder("="))
    own.flags.writeable = False
    return own


Selection: TypeAlias = (
    int | Annotated[Sequence[int], Field(min_length=1)] | Annotated[slice, AfterValidator(_int_slice)] | None
)
Row: TypeAlias = Annotated[np.ndarray, AfterValidator(_row), meaning("a NumPy array with one axis")]


class Slice(Transform):
    """Select along the leading axes, one argument for each. The number of axes never changes.

    An int leaves an axis of length 1, and lists of ints combine as in `np.ix_`. A `slice` is as in Python.
    `None`, `...` and `True` each keep the whole of one axis.
    """

    slices: Annotated[
        Sequence[Selection],
        Field(min_length=1),
        meaning(
            "one or more of: an int, a list of ints that is not empty, a slice with a step other than 0, None"
        ),
    ]

    def __init__(self, *slices: Any) -> None:
        if any(part is False for part in slices):
            raise ValueError("Slice: False would select nothing. Use None for the whole of an axis")
        given = [None if part is ... or part is True else part for part in slices]
        object.__setattr__(self, "slices", checked(Slice, "slices", given))

    def __repr__(self) -> str:
        return f"Slice({', '.join(f'{part!r:.80}' for part in self.slices)})"

    def spec(self, spec: Spec) -> Spec:
        if len(self.slices) > len(spec.shape):
            raise DataError(f"it selects along {len(self.slices)} axes, but the input, {spec}, has fewer")
        shape = list(spec.shape)
        for axis, (part, length) in enumerate(zip(self.slices, spec.shape, strict=False)):
            if isinstance(part, slice):
                shape[axis] = length and len(range(length)[part])
            elif part is not None:
                indices = [part] if isinstance(part, int) else part
                if length is not None and (outside := [n for n in indices if not -length <= n < length]):
                    raise DataError(f"the index {outside[0]} is out of range for axis {axis} of {spec}")
                shape[axis] = len(indices)
        return replace(spec, shape=tuple(shape))

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        batch = batch[:, *(part if isinstance(part, slice) else slice(None) for part in self.slices)]
        for axis, part in enumerate(self.slices, 1):
            if part is not None and not isinstance(part, slice):
                batch = batch.take(np.atleast_1d(part), axis)
        return batch


class Concatenate(Transform):
    """Join `prepend`, the inputs and `append`. All have one axis, and the same dtype."""

    axis: Annotated[int, Field(ge=-1, le=0), meaning("0 or -1")] = 0
    prepend: Row | None = None
    append: Row | None = None

    several_inputs = True

    def spec(self, spec: Any) -> Spec:
        before, after = ([Spec(end.dtype, end.shape) for end in ends] for ends in self._ends())
        parts = [*before, *spec, *after]
        if any(len(part.shape) != 1 or part.dtype != parts[0].dtype for part in parts):
            raise DataError(
                f"it joins arrays with one axis and the same dtype, not {' and '.join(map(str, parts))}"
            )
        lengths = [part.shape[0] for part in parts]
        return Spec(parts[0].dtype, [None if None in lengths else sum(filter(None, lengths))])

    def apply(self, batch: Any, drawn: None, spec: Any) -> Array:
        before, after = (
            [np.broadcast_to(end, (len(batch[0]), len(end))) for end in ends] for ends in self._ends()
        )
        return np.concatenate([*before, *batch, *after], axis=1)

    def _ends(self) -> list[list[Array]]:
        """An empty one is left out, whatever its dtype."""
        return [[] if end is None or not len(end) else [end] for end in (self.prepend, self.append)]


class Duplicate(Transform):
    """One input as two equal outputs."""

    def spec(self, spec: Spec) -> tuple[Spec, Spec]:
        return spec, spec

    def apply(self, batch: Array, drawn: None, spec: Spec) -> tuple[Array, Array]:
        return batch, batch


class Unique(Transform):
    """Three outputs: a sample's distinct values as they first appear, each element's place there, and counts.

    The sample is flattened. Every NaN is distinct, and 0.0 is not distinct from -0.0.
    """

    def spec(self, spec: Spec) -> tuple[Spec, Spec, Spec]:
        if is_text(spec) or spec.dtype.kind in "bc":
            raise DataError(f"it takes integers or floats, not {spec}")
        size = None if None in spec.shape else math.prod(known_shape(spec))
        return Spec(spec.dtype, [None]), Spec(np.int32, [size]), Spec(np.int32, [None])

    def apply(self, batch: Array, drawn: None, spec: Spec) -> tuple[list[Array], Array, list[Array]]:
        rows = batch.reshape(len(batch), batch[0].size)
        order = np.argsort(rows, axis=1, kind="stable")
        ascending = np.take_along_axis(rows, order, axis=1)
        starts_run = np.ones(rows.shape, bool)
        starts_run[:, 1:] = ascending[:, 1:] != ascending[:, :-1]

        # The sort is stable, so each run of equal values starts with their first appearance.
        places = np.arange(rows.shape[1])
        run_start = np.maximum.accumulate(starts_run * places, axis=1)
        first = np.empty_like(order)
        np.put_along_axis(first, order, np.take_along_axis(order, run_start, axis=1), axis=1)
        is_first = first == places
        inverse = np.take_along_axis(is_first.cumsum(axis=1, dtype=np.int32), first, axis=1) - np.int32(1)

        distinct = is_first.sum(axis=1)
        ends = distinct.cumsum()
        counts = np.bincount((inverse + (ends - distinct)[:, None]).ravel()).astype(np.int32)
        return np.split(rows[is_first], ends[:-1]), inverse, np.split(counts, ends[:-1])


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
        if math.prod(filter(None, self.pad_shape[:64])) > MAX_PADDED_ELEMENTS:
            raise ValueError(f"PadEnd: pad_shape is over the limit of {MAX_PADDED_ELEMENTS:,} elements")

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
