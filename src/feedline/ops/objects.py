"""Transforms of boxes and keypoints. They stand among the image's steps, and leave the image as it is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, Values
from feedline.batch.context import BatchContext
from feedline.batch.objects import VISIBLE, Annotations, starts_of
from feedline.core.errors import DataError
from feedline.core.spec import Array, ObjectsSpec, Spec
from feedline.ops.arguments import BoxFormatName, Fraction, FromZero, LabelsGetter, Side, meaning
from feedline.ops.step import Example, KeyAllocator, Operation, Specs, Step
from feedline.ops.value import name_of

_Clamping = Annotated[
    Literal["soft", "hard", "auto"], meaning('"soft" or "hard": boxes are always clipped to the image')
]


class ObjectOp(Operation):
    _needs: ClassVar[str] = "boxes"
    """The field that it works on."""
    _removes: ClassVar[bool] = False
    """Whether objects may go, so that the others are numbered anew."""

    @property
    def random(self) -> bool:
        return False

    def __call__(self, *inputs: Any, seed: int | None = None) -> Any:
        if all(isinstance(each, np.ndarray) for each in inputs):
            raise ValueError(f"{self!r} acts on a Dataset's objects, or on tv_tensors. Give it to map")
        return super().__call__(*inputs, seed=seed)

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        if keys.whole_batch:
            raise TypeError(f"batch_ops takes MixUp, CutMix and functions, not {self!r}. Give it to map")
        return [ObjectStep(keys.allocate(self, name_of(self)), self)]

    def _spec(self, spec: ObjectsSpec) -> Spec:
        return spec

    def _apply(self, objects: Annotations, buffers: Buffers) -> Values:
        return objects


@dataclass(frozen=True)
class ObjectStep(Step):
    """It passes anything else on unchanged."""

    op: ObjectOp

    @property
    def random(self) -> bool:
        return False

    def explain(self) -> list[str]:
        return [f"objects: {self.op!r}"]

    def infer(self, inputs: Specs, example: Example) -> Self:
        spec = inputs[0]
        if not isinstance(spec, ObjectsSpec):
            return replace(self, inputs=inputs, outputs=inputs)
        if (needed := self.op._needs) not in spec.fields:
            raise DataError(
                f"{self.id.title}: it needs {needed}, but these are {spec}. Give the source {needed}=True"
            )
        return replace(self, inputs=inputs, outputs=(self.op._spec(spec),))

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        if not isinstance(objects := columns[0].values, Annotations):
            return columns
        return [Column(self.op._apply(objects, context.buffers), owned=True)]


class SanitizeBoundingBoxes(ObjectOp):
    """Remove objects whose box is too small, too narrow, or mostly cut off. Every field loses the same rows.

    Args:
        min_size: The least width and height, in pixels.
        min_area: The least area.
        labels_getter: Finds the labels in a direct call. In a Dataset every field follows its box.
        min_visibility: The least share of the box that crops and warps must have left.
        max_aspect: The most that one side may be, in times the other.
    """

    min_size: FromZero = 1.0
    min_area: Annotated[float, Field(ge=0, le=1e12), meaning("a number from 0")] = 1.0
    labels_getter: LabelsGetter = "default"
    min_visibility: Fraction = 0.0
    max_aspect: Annotated[FromZero, Field(ge=1), meaning("a number from 1")] | None = None

    _removes = True

    def _apply(self, objects: Annotations, buffers: Buffers) -> Annotations:
        width, height = (objects.boxes[:, 2:] - objects.boxes[:, :2]).T
        short = np.minimum(width, height)
        kept = (short >= self.min_size) & (width * height >= self.min_area)
        kept &= objects.fields[VISIBLE] >= self.min_visibility
        if self.max_aspect:
            kept &= np.maximum(width, height) <= self.max_aspect * short
        return objects.keep(kept)


class SanitizeKeyPoints(ObjectOp):
    """Remove objects that have a keypoint of visibility 0, as one that has left the image has."""

    labels_getter: LabelsGetter = None

    _needs, _removes = "keypoints", True

    def _apply(self, objects: Annotations, buffers: Buffers) -> Annotations:
        return objects.keep(objects.fields["keypoints"][..., 2].min(axis=1, initial=1) > 0)


class ClampBoundingBoxes(ObjectOp):
    """For pipelines from torchvision. It changes nothing, since boxes are clipped at every move."""

    clamping_mode: _Clamping = "auto"


class SetClampingMode(ObjectOp):
    """For pipelines from torchvision. "soft" and "hard" are the same for upright boxes, and None is refused."""

    clamping_mode: _Clamping


class ConvertBoundingBoxFormat(ObjectOp):
    """Give boxes in another format. `normalize` divides them, and keypoints, by the image's size at this step."""

    format: BoxFormatName
    normalize: bool = False

    def _spec(self, spec: ObjectsSpec) -> Spec:
        return ObjectsSpec(spec.fields, self.format, self.normalize or spec.normalized)

    def _apply(self, objects: Annotations, buffers: Buffers) -> Annotations:
        return replace(objects, box_format=self.format, normalized=self.normalize or objects.normalized)


class BoxesFromMasks(ObjectOp):
    """Make each box the smallest round its mask's pixels, as after a rotation. An object that has none is removed."""

    _needs, _removes = "masks", True

    def _apply(self, objects: Annotations, buffers: Buffers) -> Annotations:
        assert objects.polygons is not None
        areas, boxes = objects.polygons.traced(objects.sizes[objects.owners]).measured()
        return objects.with_fields({"boxes": boxes}).keep(areas > 0)


class InstanceMap(ObjectOp):
    """One int32 image in which a pixel is its object's number + 1, or 0. Smaller objects are on top.

    Among the image's steps it adds the column `instance_map`, in place of the objects' `masks`. With
    `map(step, "objects", name)` they keep those. The map is `stride` times smaller than the image, rounded up.
    """

    stride: Annotated[Side, meaning("an int above 0")] = 1

    _needs = "masks"

    def _spec(self, spec: ObjectsSpec) -> Spec:
        return Spec(np.int32, (None, None))

    def _apply(self, objects: Annotations, buffers: Buffers) -> Array | list[Array]:
        assert objects.polygons is not None
        sizes, owners = -(-objects.sizes // self.stride), objects.owners
        runs, origins = objects.polygons.traced(sizes[owners], self.stride), starts_of(sizes.prod(axis=1))
        order = np.argsort(-runs.measured()[0], kind="stable")
        out = buffers.empty((int(origins[-1]),), np.int32)
        runs.paint(out, order, origins[owners[order]], sizes[owners[order], 1], objects.numbers[order] + 1)
        if (sizes == sizes[0]).all():
            return out.reshape(len(sizes), *sizes[0])
        return [each.reshape(size) for each, size in zip(np.split(out, origins[1:-1]), sizes, strict=True)]


class WithoutMasks(ObjectOp):
    def _spec(self, spec: ObjectsSpec) -> Spec:
        fields = {name: each for name, each in spec.fields.items() if name != "masks"}
        return ObjectsSpec(fields, spec.box_format, spec.normalized)

    def _apply(self, objects: Annotations, buffers: Buffers) -> Annotations:
        return replace(objects, polygons=None)


class ClampKeyPoints(ObjectOp):
    """Keep x from 0 to the width less 1, and y likewise. A keypoint that has left the image stays (0, 0, 0)."""

    _needs = "keypoints"

    def _apply(self, objects: Annotations, buffers: Buffers) -> Annotations:
        points = objects.fields["keypoints"].copy()
        points[..., :2] = np.clip(points[..., :2], 0, objects.sizes[objects.owners, None, ::-1] - 1)
        return objects.with_fields({"keypoints": points})
