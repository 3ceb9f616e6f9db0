"""One-hot labels, and MixUp and CutMix, which blend them."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from pydantic import Field

from feedline import kernels
from feedline.batch.column import Column
from feedline.batch.context import BatchContext, Draws
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec, known_shape
from feedline.ops.arguments import Fraction, LabelsGetter, meaning
from feedline.ops.image import height_and_width, require_image
from feedline.ops.step import KeyAllocator, Step
from feedline.ops.transform import BatchedStep, Transform
from feedline.ops.value import TakesP

MAX_CLASSES = 1 << 28

Classes: TypeAlias = Annotated[int, Field(gt=0, le=MAX_CLASSES), meaning(f"an int from 1 to {MAX_CLASSES:,}")]


Alpha: TypeAlias = Annotated[float, Field(ge=1e-9, le=1e9), meaning("a number above 0, from 1e-9 to 1e9")]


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


def dirichlet(draws: Draws, alpha: float, parts: int) -> Array:
    """A row for each part, and a column for each sample. Each of two parts is Beta(alpha, alpha)."""
    shares = np.empty((parts, len(draws)))
    kernels.mixing.fill_dirichlet(shares, draws.integers(0, 1 << 53), float(alpha))
    return shares


class _Mixture(NamedTuple):
    """The draws of a whole batch."""

    ring: Array
    """The rows in a random order. Each one's partner is the next, and the last one's is the first."""
    share: float
    """Lambda: how much of itself each sample keeps."""
    centre: tuple[int, int]


class _Mixing(Transform, TakesP):
    alpha: Alpha = 1.0
    num_classes: Classes | None = None
    label_smoothing: Fraction = 0.0
    prob: Fraction = 1.0
    labels_getter: LabelsGetter = "default"

    _across_batch = True
    several_inputs = True

    def spec(self, spec: Any) -> tuple[Spec, Spec]:
        image, label = spec
        require_image(image)
        if image.dtype != np.uint8 and image.dtype.kind != "f":
            raise DataError(f"it mixes images of uint8 or floats, not {image}. Put T.TypeCast before it")
        return image, Spec(np.float32, (self._classes(label),))

    def _classes(self, label: Spec) -> int | None:
        if label.dtype.kind in "iu" and not label.shape:
            if self.num_classes is None:
                raise DataError(
                    "the labels are class numbers, so it needs num_classes, as in len(dataset.classes)"
                )
            return self.num_classes
        if label.dtype.kind not in "biuf" or len(label.shape) != 1:
            raise DataError(f"a label must be a class number or a row of class weights, not {label}")
        if self.num_classes and label.shape[0] not in (None, self.num_classes):
            raise DataError(f"num_classes is {self.num_classes}, but each label is a row of {label.shape[0]}")
        return self.num_classes or label.shape[0]

    def draw(self, draws: Draws, spec: Any) -> _Mixture:
        """The first sample draws for the batch."""
        ring = np.argsort(draws.uniform(), kind="stable")
        wanted, share = draws.chance(self.prob)[0], float(dirichlet(draws, self.alpha, 2)[0, 0])
        y, x = (int(draws.integers(0, side)[0]) for side in height_and_width(spec[0]))
        return _Mixture(ring, share if wanted and len(ring) > 1 else 1.0, (y, x))

    def apply(self, batch: Any, drawn: _Mixture, spec: Any) -> tuple[Array, Array]:
        images = np.array(batch[0], order="C")
        return images, self._mix(images, batch[1], drawn, spec)

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        return [_MixingStep(step.id, self) for step in super()._bind(keys)]

    def _mix(self, images: Array, labels: Array, drawn: _Mixture, specs: Sequence[Spec]) -> Array:
        """Mix contiguous images in place, and return their labels."""
        if labels.ndim == 1:
            labels = OneHot(self.num_classes or 0).apply(labels.astype(np.int64), None, Spec(np.int64))
        weights = np.array(labels.reshape(len(images), -1), np.float32, order="C")
        if self.label_smoothing:
            weights = weights * (1 - self.label_smoothing) + self.label_smoothing / weights.shape[1]
        if drawn.share < 1:
            _blend(weights, drawn.ring, self._mix_images(images, drawn, specs[0]))
        return weights

    @abstractmethod
    def _mix_images(self, images: Array, drawn: _Mixture, spec: Spec) -> float:
        """In place. Returns the share of itself that each image has kept."""


class MixUp(_Mixing):
    """Blend each image and label with a partner's, keeping a share that is drawn from Beta(alpha, alpha).

    The share, and whether to mix at all (`prob`), are drawn once for a batch. Labels become rows of float32.
    """

    def _mix_images(self, images: Array, drawn: _Mixture, spec: Spec) -> float:
        _blend(images.reshape(len(images), -1), drawn.ring, drawn.share)
        return drawn.share


class CutMix(_Mixing):
    """Paste a box from a partner into each image, and mix their labels by area.

    The box, and whether to mix at all (`prob`), are drawn once for a batch. Labels become rows of float32.
    """

    def _mix_images(self, images: Array, drawn: _Mixture, spec: Spec) -> float:
        (height, width), (y, x), reach = height_and_width(spec), drawn.centre, math.sqrt(1 - drawn.share) / 2
        top, bottom = max(y - int(reach * height), 0), min(y + int(reach * height), height)
        left, right = max(x - int(reach * width), 0), min(x + int(reach * width), width)
        planes = images.reshape(len(images), images.shape[1] if spec.layout == "CHW" else 1, height, -1).view(
            np.uint8
        )
        pixel = planes.shape[3] // width
        kernels.mixing.paste(
            planes, drawn.ring, planes[drawn.ring[0]].copy(), top, bottom, left * pixel, right * pixel
        )
        return 1 - (bottom - top) * (right - left) / (height * width)


def _blend(rows: Array, ring: Array, share: float) -> None:
    wide = rows if rows.dtype in (np.uint8, np.float32, np.float64) else rows.astype(np.float32)
    weights = np.array(
        [share, 1 - share, 0.5 * (rows.dtype == np.uint8)], np.promote_types(wide.dtype, np.float32)
    )
    kernels.mixing.blend(wide, ring, wide[ring[0]].copy(), *weights)
    if wide is not rows:
        rows[...] = wide


@dataclass(frozen=True)
class _MixingStep(BatchedStep):
    """Mixes a batch where it lies, if nobody else can see it. That saves the largest copy of a recipe."""

    op: _Mixing

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        image, label = (column.load(context.buffers) for column in columns)
        images, labels = image.values, label.values
        if not (
            image.owned
            and isinstance(images, np.ndarray)
            and images.flags.carray
            and isinstance(labels, np.ndarray)
        ):
            return super().run([image, label], context)
        specs = image.spec(), label.spec()
        with context.error_context(self.id.title):
            drawn = self.op.draw(context.draws(self.id.key), specs)
            return [image, Column(self.op._mix(images, labels, drawn, specs))]
