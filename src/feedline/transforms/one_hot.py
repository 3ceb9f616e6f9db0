"""Labels as rows of class weights."""

from typing import Annotated, TypeAlias

import numpy as np
from pydantic import Field

from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec, known_shape
from feedline.steps.arguments import Fraction, meaning
from feedline.steps.transform import Transform

MOST_CLASSES = 1 << 28

Classes: TypeAlias = Annotated[
    int, Field(gt=0, le=MOST_CLASSES), meaning(f"an int from 1 to {MOST_CLASSES:,}")
]


def _require_labels(spec: Spec) -> None:
    if spec.dtype.kind not in "iu":
        raise DataError(f"it takes integer labels, not {spec}. Name their column in map, or cast them first")


def _one_hot(labels: Array, classes: int, smoothing: float, dtype: np.dtype[np.generic], least: int) -> Array:
    outside = (labels < least) | (labels >= classes)
    if outside.any():
        first = tuple(np.argwhere(outside)[0])
        raise RowError(
            first[0], f"the label {labels[first]} is not one of {classes} classes, 0 to {classes - 1}"
        )
    low = smoothing / classes
    rows = np.full((labels.size, classes), low, dtype)
    rows[np.arange(labels.size), labels.ravel()] = 1 - smoothing + low
    return rows.reshape(*labels.shape, classes)


class OneHot(Transform):
    """1 at the label and 0 elsewhere, in the labels' dtype. Axes of length 1 are dropped.

    With a `smoothing_rate` e it is `(1 - e) * one_hot + e / num_classes`, as float64.
    """

    num_classes: Classes
    smoothing_rate: Fraction = 0.0

    def spec(self, spec: Spec) -> Spec:
        _require_labels(spec)
        axes: list[int | None] = [length for length in spec.shape if length not in (1, None)]
        if not axes and None in spec.shape:  # of lengths that are not known, all but one may be 1
            axes = [None]
        if len(axes) > 1:
            raise DataError(
                f"it takes one label or a row of them, not {spec}. Name the labels' column in map"
            )
        classes = [self.num_classes] if self.num_classes > 1 else []
        return Spec(np.float64 if self.smoothing_rate else spec.dtype, axes + classes)

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        output = self.spec(spec)
        rows = _one_hot(batch, self.num_classes, self.smoothing_rate, output.dtype, least=0)
        return rows.reshape(len(batch), *known_shape(output))


class OneHotOp(Transform):
    """MindSpore's older `OneHot`. It gives float64 and keeps every axis. Negative labels count back."""

    num_classes: Classes
    smoothing_rate: Fraction = 0.0

    def spec(self, spec: Spec) -> Spec:
        _require_labels(spec)
        return Spec(np.float64, (*spec.shape, self.num_classes))

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return _one_hot(batch, self.num_classes, self.smoothing_rate, np.dtype(np.float64), -self.num_classes)
