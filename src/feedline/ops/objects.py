"""Transforms of boxes, masks and keypoints. They are mapped among the image's steps, and leave the image as it is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
from pydantic import Field

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, Values
from feedline.batch.context import BatchContext
from feedline.batch.objects import VISIBLE, Annotations, counts_to_starts
from feedline.core.errors import DataError
from feedline.core.spec import Array, ObjectsSpec, Spec
from feedline.ops.arguments import BoxFormatName, Fraction, LabelsGetter, NonNegative, Side, must_be
from feedline.ops.step import Example, KeyAllocator, Operation, Specs, Step
from feedline.ops.value import get_op_name

_Clamping: TypeAlias = Annotated[
    Literal["soft", "hard", "auto"], must_be('"soft" or "hard": boxes are always clipped to the image')
]


class ObjectOp(Operation):
    """A transform of the objects that are attached to an image."""

    _required_field: ClassVar[str] = "boxes"
    """The field that the objects must have."""
    _removes_objects: ClassVar[bool] = False
    """Whether it may remove objects, which renumbers the rest."""

    @property
    def random(self) -> bool:
        return False

    def __call__(self, *inputs: Any, seed: int | None = None) -> Any:
        if all(isinstance(value, np.ndarray) for value in inputs):
            raise ValueError(f"{self!r} acts on a Dataset's objects, or on tv_tensors. Give it to map")
        return super().__call__(*inputs, seed=seed)

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        if keys.whole_batch:
            raise TypeError(f"batch_ops takes MixUp, CutMix and functions, not {self!r}. Give it to map")
        return [ObjectStep(keys.allocate(self, get_op_name(self)), self)]

    def _infer_spec(self, spec: ObjectsSpec) -> Spec:
        """Return the spec of what `_apply` gives for these objects."""
        return spec

    def _apply(self, objects: Annotations, buffers: Buffers) -> Values:
        """Transform the objects of a whole batch."""
        return objects


@dataclass(frozen=True)
class ObjectStep(Step):
    """The step that runs an `ObjectOp` on a column of objects, and passes any other column on unchanged."""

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
        if (field := self.op._required_field) not in spec.fields:
            raise DataError(
                f"{self.id.title}: it needs {field}, but these are {spec}. Give the source {field}=True"
            )
        return replace(self, inputs=inputs, outputs=(self.op._infer_spec(spec),))

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        if not isinstance(objects := columns[0].values, Annotations):
            return columns
        return [Column(self.op._apply(objects, context.buffers), owned=True)]


class SanitizeBoundingBoxes(ObjectOp):
    """Remove objects whose box is too small, too narrow or mostly cut off. Every field loses the same rows.

    Args:
        min_size: The smallest width and height to keep, in pixels from 0: one number, or (height, width).
        min_area: The smallest area of a box to keep, in square pixels. From 0.
        labels_getter: Finds the labels to filter in a direct call: "default" for the second input or a dict's
            "labels", a function of the inputs, or None for no labels. In a Dataset it has no effect.
        min_visibility: The smallest fraction of a box that crops and warps must have left, from 0 to 1.
        max_aspect: The largest ratio of a box's longer side to its shorter, from 1. None sets no limit.
        reset_visibility: Whether what is left of each box counts as all of it for later steps.
    """

    min_size: Annotated[
        NonNegative | tuple[NonNegative, NonNegative], must_be("a number from 0, or (height, width)")
    ] = 1.0
    min_area: Annotated[float, Field(ge=0, le=1e12), must_be("a number from 0")] = 1.0
    labels_getter: LabelsGetter = "default"
    min_visibility: Fraction = 0.0
    max_aspect: Annotated[NonNegative, Field(ge=1), must_be("a number from 1")] | None = None
    reset_visibility: bool = False

    _removes_objects = True

    def _apply(self, objects: Annotations, buffers: Buffers) -> Annotations:
        width, height = (objects.boxes[:, 2:] - objects.boxes[:, :2]).T
        shorter_side = np.minimum(width, height)
        min_height, min_width = self.min_size if isinstance(self.min_size, tuple) else (self.min_size,) * 2
        kept = (height >= min_height) & (width >= min_width) & (width * height >= self.min_area)
        kept &= objects.fields[VISIBLE] >= self.min_visibility
        if self.max_aspect:
            kept &= np.maximum(width, height) <= self.max_aspect * shorter_side
        if self.reset_visibility:
            objects = objects.with_fields({VISIBLE: np.ones_like(objects.fields[VISIBLE])})
        return objects.keep(kept)


class SanitizeKeyPoints(ObjectOp):
    """Remove objects that have a keypoint of visibility 0, such as one that has left the image.

    Args:
        labels_getter: Finds the labels to filter in a direct call, as for `SanitizeBoundingBoxes`. In a Dataset
            it has no effect.
    """

    labels_getter: LabelsGetter = None

    _required_field = "keypoints"
    _removes_objects = True

    def _apply(self, objects: Annotations, buffers: Buffers) -> Annotations:
        return objects.keep(objects.fields["keypoints"][..., 2].min(axis=1, initial=1) > 0)


class ClampBoundingBoxes(ObjectOp):
    """Clip boxes to the image in a direct call. A Dataset's boxes are always clipped, so there it changes nothing.

    Args:
        clamping_mode: "soft", "hard" or "auto", which are all the same for upright boxes. None is refused.
    """

    clamping_mode: _Clamping = "auto"


class ClampKeyPoints(ObjectOp):
    """Clamp keypoints to the image: x from 0 to `width - 1`, and y from 0 to `height - 1`.

    In a Dataset, a keypoint that has left the image stays (0, 0, 0).
    """

    _required_field = "keypoints"

    def _apply(self, objects: Annotations, buffers: Buffers) -> Annotations:
        points = objects.fields["keypoints"].copy()
        points[..., :2] = np.clip(points[..., :2], 0, objects.sizes[objects.owners, None, ::-1] - 1)
        return objects.with_fields({"keypoints": points})


class SetClampingMode(ObjectOp):
    """Set the `clamping_mode` of `tv_tensors.BoundingBoxes` in a direct call. In a Dataset it changes nothing.

    Args:
        clamping_mode: "soft" or "hard", which are the same for upright boxes. None is refused, since boxes are
            always clipped.
    """

    clamping_mode: _Clamping


class ConvertBoundingBoxFormat(ObjectOp):
    """Convert boxes to another format. In a Dataset, put it after the steps that move the image.

    Args:
        format: "xyxy" for two corners, "xywh" for the top left corner and the size, or "cxcywh" for the centre
            and the size. torchvision's `BoundingBoxFormat` is accepted too.
        normalize: Whether to divide boxes and keypoints by the image's width and height at this step. Only for
            a Dataset.
    """

    format: BoxFormatName
    normalize: bool = False

    def _infer_spec(self, spec: ObjectsSpec) -> Spec:
        return ObjectsSpec(spec.fields, self.format, self.normalize or spec.normalized)

    def _apply(self, objects: Annotations, buffers: Buffers) -> Annotations:
        return replace(objects, box_format=self.format, normalized=self.normalize or objects.normalized)


class BoxesFromMasks(ObjectOp):
    """Replace each box with the smallest one that holds its mask, as is useful after a rotation.

    An object whose mask is empty is removed.
    """

    _required_field = "masks"
    _removes_objects = True

    def _apply(self, objects: Annotations, buffers: Buffers) -> Annotations:
        assert objects.polygons is not None
        areas, boxes = objects.polygons.rasterize(objects.sizes[objects.owners]).measure()
        return objects.with_fields({"boxes": boxes}).keep(areas > 0)


class InstanceMap(ObjectOp):
    """Draw all instance masks into one int32 image, where a pixel is its object's index + 1, or 0 for none.

    Smaller objects are drawn on top. Among the image's steps it adds the column `instance_map`, and drops the
    objects' `masks`. With `map(step, "objects", name)` they keep those.

    Args:
        stride: How many times smaller the map is than the image, along each side. Its size is rounded up.
    """

    stride: Annotated[Side, must_be("an int above 0")] = 1

    _required_field = "masks"

    def _infer_spec(self, spec: ObjectsSpec) -> Spec:
        return Spec(np.int32, (None, None))

    def _apply(self, objects: Annotations, buffers: Buffers) -> Array | list[Array]:
        assert objects.polygons is not None
        sizes, owners = -(-objects.sizes // self.stride), objects.owners
        runs = objects.polygons.rasterize(sizes[owners], self.stride)
        origins = counts_to_starts(sizes.prod(axis=1))
        order = np.argsort(-runs.measure()[0], kind="stable")  # largest first, so smaller ones cover them
        out = buffers.empty((int(origins[-1]),), np.int32)
        runs.paint(out, order, origins[owners[order]], sizes[owners[order], 1], objects.numbers[order] + 1)
        if (sizes == sizes[0]).all():
            return out.reshape(len(sizes), *sizes[0])
        return [
            pixels.reshape(size) for pixels, size in zip(np.split(out, origins[1:-1]), sizes, strict=True)
        ]


class WithoutMasks(ObjectOp):
    """Drop the objects' masks, once `InstanceMap` has replaced them."""

    def _infer_spec(self, spec: ObjectsSpec) -> Spec:
        fields = {name: field for name, field in spec.fields.items() if name != "masks"}
        return ObjectsSpec(fields, spec.box_format, spec.normalized)

    def _apply(self, objects: Annotations, buffers: Buffers) -> Annotations:
        return replace(objects, polygons=None)
