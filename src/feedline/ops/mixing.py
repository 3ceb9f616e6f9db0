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
from feedline.ops.arguments import Fraction, LabelsGetter, must_be
from feedline.ops.image import get_image_size, require_image
from feedline.ops.step import KeyAllocator, Step
from feedline.ops.transform import BatchedStep, Transform
from feedline.ops.value import TakesP

_MAX_CLASSES = 1 << 28

_ClassCount: TypeAlias = Annotated[
    int, Field(gt=0, le=_MAX_CLASSES), must_be(f"an int from 1 to {_MAX_CLASSES:,}")
]
Alpha: TypeAlias = Annotated[float, Field(ge=1e-9, le=1e9), must_be("a number above 0, from 1e-9 to 1e9")]


class OneHot(Transform):
    """Turn an integer label, or a row of them, into one-hot vectors. Axes of length 1 are dropped.

    Args:
        num_classes: The length of each vector. A label outside 0 to `num_classes - 1` is an error.
        smoothing_rate: The fraction of the weight that is spread evenly over all classes, from 0 to 1. With 0
            the result has the labels' dtype, and otherwise it is float64.
    """

    num_classes: _ClassCount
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
        rows = _encode_one_hot(batch, self.num_classes, self.smoothing_rate, output.dtype, min_label=0)
        return rows.reshape(len(batch), *known_shape(output))


class OneHotOp(Transform):
    """Turn integer labels into one-hot vectors of float64, as MindSpore's older `OneHotOp` does.

    Unlike `OneHot`, it keeps every axis, and counts negative labels back from the last class.

    Args:
        num_classes: The length of each vector.
        smoothing_rate: The fraction of the weight that is spread evenly over all classes, from 0 to 1.
    """

    num_classes: _ClassCount
    smoothing_rate: Fraction = 0.0

    def spec(self, spec: Spec) -> Spec:
        _require_labels(spec)
        return Spec(np.float64, (*spec.shape, self.num_classes))

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return _encode_one_hot(
            batch, self.num_classes, self.smoothing_rate, np.dtype(np.float64), -self.num_classes
        )


class _MixParams(NamedTuple):
    """What is drawn once for a whole batch."""

    ring: Array
    """The rows in a random order. Each is mixed with the next, and the last with the first."""
    lam: float
    """Lambda: the fraction of itself that each sample keeps. It is 1 if the batch is not mixed."""
    center: tuple[int, int]
    """The (y, x) of the middle of CutMix's rectangle."""


class _BatchMix(Transform, TakesP):
    """The base of `MixUp` and `CutMix`, which differ only in how they mix the images."""

    alpha: Alpha = 1.0
    num_classes: _ClassCount | None = None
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
        return image, Spec(np.float32, (self._count_classes(label),))

    def _count_classes(self, label: Spec) -> int | None:
        """Return the length of a mixed label, if it is known. Raise `DataError` for labels that cannot be mixed."""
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

    def draw(self, draws: Draws, spec: Any) -> _MixParams:
        # The ring takes a draw from every sample. The rest are the first sample's.
        ring = np.argsort(draws.uniform(), kind="stable")
        is_mixed = draws.chance(self.prob)[0] and len(ring) > 1
        lam = float(draw_dirichlet(draws, self.alpha, 2)[0, 0])
        y, x = (int(draws.integers(0, side)[0]) for side in get_image_size(spec[0]))
        return _MixParams(ring, lam if is_mixed else 1.0, (y, x))

    def apply(self, batch: Any, drawn: _MixParams, spec: Any) -> tuple[Array, Array]:
        images = np.array(batch[0], order="C")
        return images, self._mix(images, batch[1], drawn, spec)

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        return [_InPlaceMixStep(step.id, self) for step in super()._bind(keys)]

    def _mix(self, images: Array, labels: Array, drawn: _MixParams, specs: Sequence[Spec]) -> Array:
        """Mix contiguous images in place, and return their mixed labels."""
        if labels.ndim == 1:
            labels = OneHot(self.num_classes or 0).apply(labels.astype(np.int64), None, Spec(np.int64))
        weights = np.array(labels.reshape(len(images), -1), np.float32, order="C")
        if self.label_smoothing:
            weights = weights * (1 - self.label_smoothing) + self.label_smoothing / weights.shape[1]
        if drawn.lam < 1:
            _blend(weights, drawn.ring, self._mix_images(images, drawn, specs[0]))
        return weights

    @abstractmethod
    def _mix_images(self, images: Array, drawn: _MixParams, spec: Spec) -> float:
        """Mix the images in place, and return the fraction of itself that each has kept."""


class MixUp(_BatchMix):
    """Blend each image of a batch with another, and their labels in the same proportion.

    Give it to a Loader as `batch_ops`, or call it on a tensor of images and one of labels. Labels are class
    numbers or rows of class weights, and become rows of float32. Each sample is paired with a random other one
    of its batch.

    Args:
        alpha: The weight that each sample keeps is drawn from Beta(alpha, alpha), once a batch. Above 0. Small
            values leave most batches nearly unmixed.
        num_classes: The number of classes, which is needed if the labels are class numbers.
        label_smoothing: The fraction of each label that is spread evenly over all classes, from 0 to 1. It also
            applies to batches that are not mixed.
        prob: The probability that a batch is mixed, from 0 to 1. Also spelled `p`.
        labels_getter: Finds the labels in a direct call: "default" for the second input or a dict's "labels",
            or a function of the inputs. A Loader mixes the column `label`.

    Notes:
        The weight, the box of `CutMix` and `prob` are drawn once a batch. timm's and torchvision's own mixers are
        refused as `batch_ops`, since they draw from global state.
    """

    def _mix_images(self, images: Array, drawn: _MixParams, spec: Spec) -> float:
        _blend(images.reshape(len(images), -1), drawn.ring, drawn.lam)
        return drawn.lam


class CutMix(_BatchMix):
    """Paste a rectangle from another image of the batch into each, and mix their labels by area.

    Give it to a Loader as `batch_ops`, or call it on a tensor of images and one of labels. Labels are class
    numbers or rows of class weights, and become rows of float32. Each sample is paired with a random other one
    of its batch.

    Args:
        alpha: The fraction of the area that the rectangle covers is drawn from Beta(alpha, alpha). Above 0. One
            rectangle is drawn for a batch, and what falls outside the images is cut off.
        num_classes: The number of classes, which is needed if the labels are class numbers.
        label_smoothing: The fraction of each label that is spread evenly over all classes, from 0 to 1. It also
            applies to batches that are not mixed.
        prob: The probability that a batch is mixed, from 0 to 1. Also spelled `p`.
        labels_getter: Finds the labels in a direct call: "default" for the second input or a dict's "labels",
            or a function of the inputs. A Loader mixes the column `label`.
    """

    def _mix_images(self, images: Array, drawn: _MixParams, spec: Spec) -> float:
        height, width = get_image_size(spec)
        y, x = drawn.center
        reach = math.sqrt(1 - drawn.lam) / 2
        top, bottom = max(y - int(reach * height), 0), min(y + int(reach * height), height)
        left, right = max(x - int(reach * width), 0), min(x + int(reach * width), width)
        # Seen as rows of bytes, every dtype and layout takes the same kernel.
        plane_count = images.shape[1] if spec.layout == "CHW" else 1
        planes = images.reshape(len(images), plane_count, height, -1).view(np.uint8)
        pixel_bytes = planes.shape[3] // width
        first = planes[drawn.ring[0]].copy()
        kernels.mixing.paste(planes, drawn.ring, first, top, bottom, left * pixel_bytes, right * pixel_bytes)
        return 1 - (bottom - top) * (right - left) / (height * width)


@dataclass(frozen=True)
class _InPlaceMixStep(BatchedStep):
    """A step that mixes a batch in place if nothing else shares its memory, to save a large copy."""

    op: _BatchMix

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


def draw_dirichlet(draws: Draws, alpha: float, parts: int) -> Array:
    """Draw weights that sum to 1, as (parts, samples). With two parts, each is Beta(alpha, alpha)."""
    shares = np.empty((parts, len(draws)))
    kernels.mixing.fill_dirichlet(shares, draws.integers(0, 1 << 53), float(alpha))
    return shares


def _require_labels(spec: Spec) -> None:
    if spec.dtype.kind not in "iu":
        raise DataError(f"it takes integer labels, not {spec}. Name their column in map, or cast them first")


def _encode_one_hot(
    labels: Array, classes: int, smoothing: float, dtype: np.dtype[np.generic], min_label: int
) -> Array:
    outside = (labels < min_label) | (labels >= classes)
    if outside.any():
        first = tuple(np.argwhere(outside)[0])
        raise RowError(
            first[0], f"the label {labels[first]} is not one of {classes} classes, 0 to {classes - 1}"
        )
    off_value = smoothing / classes
    rows = np.full((labels.size, classes), off_value, dtype)
    rows[np.arange(labels.size), labels.ravel()] = 1 - smoothing + off_value
    return rows.reshape(*labels.shape, classes)


def _blend(rows: Array, ring: Array, lam: float) -> None:
    """Blend each row in place with the next one in `ring`, keeping the fraction `lam` of itself."""
    wide = rows if rows.dtype in (np.uint8, np.float32, np.float64) else rows.astype(np.float32)
    rounding = 0.5 if rows.dtype == np.uint8 else 0.0
    weights = np.array([lam, 1 - lam, rounding], np.promote_types(wide.dtype, np.float32))
    kernels.mixing.blend(wide, ring, wide[ring[0]].copy(), *weights)
    if wide is not rows:
        rows[...] = wide
