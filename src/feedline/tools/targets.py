"""A dataset's masks and objects as the tools see them, including objects as they were before any step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.objects import Annotations, starts_to_counts, to_xyxy
from feedline.core.spec import Array, ObjectsSpec, image_axes, is_image
from feedline.engine.dataset import Dataset
from feedline.engine.pipeline import Node, Pipeline
from feedline.engine.source import Source
from feedline.engine.wrappers import Concatenated, Selected
from feedline.ops.decoding import Decode
from feedline.ops.fitting import ReadTarget, find_misplaced, read_sizes
from feedline.ops.step import Example, Specs, Step
from feedline.ops.targets import Mask, Objects

OBJECTS = "objects"
"""The one column of the source that `find_stored_objects` returns."""


def get_mask_targets(dataset: Dataset) -> dict[str, Mask]:
    """Return the masks that no step has turned from class numbers into something else."""
    return {
        name: attached.target
        for name, attached in dataset._image_targets.items()
        if isinstance(attached.target, Mask)
        and is_image(spec := dataset.columns[name])
        and spec.dtype.kind in "biu"
        and image_axes(spec)[2] == 1
    }


def get_object_targets(dataset: Dataset) -> dict[str, Objects]:
    return {
        name: attached.target
        for name, attached in dataset._image_targets.items()
        if isinstance(attached.target, Objects) and isinstance(dataset.columns[name], ObjectsSpec)
    }


def get_annotations(column: Column) -> Annotations:
    assert isinstance(column.values, Annotations)
    return column.values


def clip_to_image(objects: Annotations) -> Annotations:
    """Return objects as a Loader gives them: clipped, and without those of which nothing is left."""
    sides = objects.sizes[objects.owners, ::-1]
    faults = find_misplaced(objects.boxes, sides)
    clipped = objects.with_fields({"boxes": objects.boxes.clip(0, np.tile(sides, 2))})
    return clipped.keep(~(faults.impossible | faults.empty | faults.outside))


def scale_objects(objects: Annotations, factors: Array) -> Annotations:
    """Scale boxes, keypoints and polygons by each row's (y, x) factors. Nothing is clipped."""
    xy = factors[objects.owners, ::-1].astype(np.float32)
    fields = {"boxes": objects.boxes * np.tile(xy, 2)}
    if (keypoints := objects.fields.get("keypoints")) is not None:
        fields["keypoints"] = keypoints * np.c_[xy, np.ones(len(xy), np.float32)][:, None]
    if (polygons := objects.polygons) is not None:
        points = polygons.points * xy.repeat(starts_to_counts(polygons.rings[polygons.starts]), axis=0)
        polygons = replace(polygons, points=points)
    return replace(objects.with_fields(fields), polygons=polygons)


def find_stored_objects(source: Source, name: str) -> Source | None:
    """Return the same rows with the one column `OBJECTS`: the objects of `name` in pixels, and not yet clipped.

    The result is None if those objects were never checked against an image.
    """
    if isinstance(source, Pipeline):
        slot, first_check = source.slots[name], None
        for node in reversed(source.nodes):
            if slot in node.outputs:
                slot = node.get_input(slot)
                if isinstance(node.steps[0], ReadTarget):
                    first_check = node
        earlier = find_stored_objects(source.source, str(slot))
        return _bypass_check(source, first_check) if earlier is None and first_check else earlier
    candidates = [find_stored_objects(child, name) for child in source.children if name in child.columns]
    parts = [part for part in candidates if part is not None]
    if not parts or len(parts) < len(candidates):
        return None
    if isinstance(source, Concatenated):
        return Concatenated(parts, parts[0].columns)
    return Selected(parts[0], source.indices) if isinstance(source, Selected) else parts[0]


def _bypass_check(pipeline: Pipeline, node: Node) -> Pipeline:
    """Return the objects that enter the node which checks and clips them, converted to pixels."""
    check, names = node.steps[0], ["image", OBJECTS]
    assert isinstance(check, ReadTarget)
    assert isinstance(check.op, Objects)
    step = _ToPixelsStep(check.id, check.op, check.decode and replace(check.decode, reduce=False))
    inputs = Pipeline(pipeline.source, pipeline.nodes, dict(zip(names, node.inputs, strict=True)))
    return inputs.map(names, [step.infer(check.inputs)], [OBJECTS]).keep([OBJECTS])


@dataclass(frozen=True)
class _ToPixelsStep(Step):
    """Converts boxes to corners in pixels. It reads the images' headers only if the annotations state no sizes."""

    op: Objects
    decode: Decode | None
    primary_input = -1

    @property
    def random(self) -> bool:
        return False

    def explain(self) -> list[str]:
        return ["objects: as stored"]

    def infer(self, inputs: Specs, example: Example | None = None) -> Self:
        return replace(self, inputs=inputs, outputs=inputs[1:])

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        image, objects = columns[0], get_annotations(columns[1])
        if not objects.sizes.all():
            with context.error_context(self.id.title):
                objects = replace(objects, sizes=read_sizes(image, self.decode, context.buffers))
        objects = objects.with_fields({"boxes": to_xyxy(objects.boxes, self.op.box_format)})
        return [Column(scale_objects(objects, objects.sizes) if self.op.normalized else objects)]
