"""MindSpore's operations on any array, which select, join, fill, compare or pad its elements."""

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
from feedline.ops.arguments import DType, must_be, validate_argument
from feedline.ops.conversion import cast_like_c
from feedline.ops.transform import Transform

_MAX_PADDED_ELEMENTS = 1 << 31


def _check_slice(part: slice) -> slice:
    bounds = part.start, part.stop, part.step
    if any(isinstance(bound, bool) for bound in bounds):
        raise TypeError("a bool is not an index")
    if part.step == 0:
        raise ValueError("the step is 0")
    return slice(*(None if bound is None else operator.index(bound) for bound in bounds))


def _copy_vector(values: Array) -> Array:
    """Return a read-only copy of a 1-D array, in native byte order."""
    if values.dtype.kind not in "biufSU":
        raise TypeError(f"it holds {values.dtype}")
    if values.ndim != 1:
        raise ValueError(f"it has {values.ndim} axes")
    copy = np.array(values, values.dtype.newbyteorder("="))
    copy.flags.writeable = False
    return copy


_Scalar: TypeAlias = Annotated[
    bool | Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | float | str | bytes,
    must_be("one number, bool, str or bytes"),
]
_Selection: TypeAlias = (
    int
    | Annotated[Sequence[int], Field(min_length=1)]
    | Annotated[slice, AfterValidator(_check_slice)]
    | None
)
_Vector: TypeAlias = Annotated[
    np.ndarray, AfterValidator(_copy_vector), must_be("a NumPy array with one axis")
]


class Slice(Transform):
    """Select along the leading axes of an array. The number of axes never changes.

    Args:
        *slices: One selection for each leading axis. A `slice` works as in Python. An int leaves an axis of
            length 1. Lists of ints combine as in `np.ix_`. None, `...` and True each keep the whole of one
            axis.
    """

    slices: Annotated[
        Sequence[_Selection],
        Field(min_length=1),
        must_be(
            "one or more of: an int, a list of ints that is not empty, a slice with a step other than 0, None"
        ),
    ]

    def __init__(self, *slices: Any) -> None:
        if any(part is False for part in slices):
            raise ValueError("Slice: False would select nothing. Use None for the whole of an axis")
        selections = [None if part is ... or part is True else part for part in slices]
        object.__setattr__(self, "slices", validate_argument(Slice, "slices", selections))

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
                if length is not None and (outside := [i for i in indices if not -length <= i < length]):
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
    """Join one or more 1-D inputs of the same dtype into one array.

    Args:
        axis: 0 or -1, which both mean the only axis.
        prepend: A 1-D NumPy array of the inputs' dtype to put before them.
        append: The same, to put after them.
    """

    axis: Annotated[int, Field(ge=-1, le=0), must_be("0 or -1")] = 0
    prepend: _Vector | None = None
    append: _Vector | None = None

    several_inputs = True

    def spec(self, spec: Any) -> Spec:
        before, after = ([Spec(end.dtype, end.shape) for end in ends] for ends in self._list_ends())
        parts = [*before, *spec, *after]
        if any(len(part.shape) != 1 or part.dtype != parts[0].dtype for part in parts):
            raise DataError(
                f"it joins arrays with one axis and the same dtype, not {' and '.join(map(str, parts))}"
            )
        lengths = [part.shape[0] for part in parts]
        return Spec(parts[0].dtype, [None if None in lengths else sum(filter(None, lengths))])

    def apply(self, batch: Any, drawn: None, spec: Any) -> Array:
        before, after = (
            [np.broadcast_to(end, (len(batch[0]), len(end))) for end in ends] for ends in self._list_ends()
        )
        return np.concatenate([*before, *batch, *after], axis=1)

    def _list_ends(self) -> list[list[Array]]:
        """Return `prepend` and `append` as two lists of at most one array. An empty array is left out."""
        return [[] if end is None or not len(end) else [end] for end in (self.prepend, self.append)]


class Duplicate(Transform):
    """Copy one input to two equal outputs. Name them with `output_columns` in `map`."""

    def spec(self, spec: Spec) -> tuple[Spec, Spec]:
        return spec, spec

    def apply(self, batch: Array, drawn: None, spec: Spec) -> tuple[Array, Array]:
        return batch, batch


class Unique(Transform):
    """Find the distinct values in each sample, which is flattened first.

    There are three outputs: the distinct values in order of first appearance, each element's index among them,
    and how often each occurs. The last two are int32. Every NaN is distinct, and 0.0 equals -0.0.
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
        indices = np.arange(rows.shape[1])
        run_start = np.maximum.accumulate(starts_run * indices, axis=1)
        first = np.empty_like(order)
        np.put_along_axis(first, order, np.take_along_axis(order, run_start, axis=1), axis=1)
        is_first = first == indices
        inverse = np.take_along_axis(is_first.cumsum(axis=1, dtype=np.int32), first, axis=1) - np.int32(1)

        distinct_counts = is_first.sum(axis=1)
        ends = distinct_counts.cumsum()
        counts = np.bincount((inverse + (ends - distinct_counts)[:, None]).ravel()).astype(np.int32)
        return np.split(rows[is_first], ends[:-1]), inverse, np.split(counts, ends[:-1])


class Fill(Transform):
    """Set every element to one value.

    Args:
        fill_value: A number, bool, str or bytes, which is cast to the input's dtype as C does. Numbers, text
            and bytes do not mix.
    """

    fill_value: _Scalar

    def spec(self, spec: Spec) -> Spec:
        _cast_constant("fill_value", self.fill_value, spec)
        return spec

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return np.full(batch.shape, _cast_constant("fill_value", self.fill_value, spec))


class Relational(enum.IntEnum):
    """The comparisons that `Mask` can make: ==, !=, >, >=, < and <=."""

    EQ = 0
    NE = 1
    GT = 2
    GE = 3
    LT = 4
    LE = 5

    def __repr__(self) -> str:
        return f"Relational.{self.name}"


class Mask(Transform):
    """Compare every element with a constant, giving true where the comparison holds.

    Args:
        operator: The comparison, such as `T.Relational.GE` for `element >= constant`.
        constant: A number, bool, str or bytes, which is first cast to the input's dtype as C does.
        dtype: The dtype of the result: bool, or a numeric dtype for 0 and 1.
    """

    operator: Annotated[Relational, must_be("a T.Relational, such as T.Relational.EQ")]
    constant: _Scalar
    dtype: DType = "bool"

    def _check(self) -> None:
        if self.dtype in ("str", "bytes"):
            raise ValueError(f"Mask: dtype must be bool or a number type, not {self.dtype}")

    def spec(self, spec: Spec) -> Spec:
        _cast_constant("constant", self.constant, spec)
        return replace(spec, dtype=np.dtype(self.dtype))

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        compare = getattr(operator, self.operator.name.lower())
        return np.asarray(compare(batch, _cast_constant("constant", self.constant, spec)), self.dtype)


class PadEnd(Transform):
    """Pad each axis at its end, or cut it, to a given length. A scalar is left as it is.

    Args:
        pad_shape: For each axis of the input a length above 0, or None to keep its length.
        pad_value: The value of new elements, which is cast to the input's dtype as C does. None means 0, or an
            empty str or bytes.
    """

    pad_shape: Annotated[
        Sequence[Annotated[int, Field(gt=0)] | None],
        must_be("a list with an int above 0, or None, for each axis"),
    ]
    pad_value: _Scalar | None = None

    def _check(self) -> None:
        if math.prod(filter(None, self.pad_shape[:64])) > _MAX_PADDED_ELEMENTS:
            raise ValueError(f"PadEnd: pad_shape is over the limit of {_MAX_PADDED_ELEMENTS:,} elements")

    def spec(self, spec: Spec) -> Spec:
        if not spec.shape:
            return spec
        if len(self.pad_shape) != len(spec.shape):
            raise DataError(
                f"pad_shape is {list(self.pad_shape)}, but the input is {spec}. Give a length for each axis"
            )
        self._cast_pad_value(spec)
        return replace(
            spec, shape=tuple(new or old for new, old in zip(self.pad_shape, spec.shape, strict=True))
        )

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        if not spec.shape:
            return batch
        shape = (len(batch), *known_shape(self.spec(spec)))
        kept = tuple(slice(min(lengths)) for lengths in zip(shape, batch.shape, strict=True))
        padded = np.full(shape, self._cast_pad_value(spec))
        padded[kept] = batch[kept]
        return padded

    def _cast_pad_value(self, spec: Spec) -> Array:
        empty_values: dict[str, _Scalar] = {"U": "", "S": b""}
        value = empty_values.get(spec.dtype.kind, 0) if self.pad_value is None else self.pad_value
        return _cast_constant("pad_value", value, spec)


def _cast_constant(name: str, value: _Scalar, spec: Spec) -> Array:
    """Return the argument `name` as one element of the input's dtype, cast as C does."""
    kind = "U" if isinstance(value, str) else "S" if isinstance(value, bytes) else None
    if kind != (spec.dtype.kind if is_text(spec) else None):
        raise DataError(
            f"{name} is {value!r:.80}, but the input is {spec}: numbers, text and bytes do not mix"
        )
    return np.array(value, object) if kind else cast_like_c(np.array(value), spec.dtype)
