"""A dataset's objects as its files have them: before any step, and before fitting clips and removes boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.batch.boxes import as_corners
from feedline.batch.column import Column
from feedline.batch.outlines import counts_of
from feedline.batch.samples import Samples
from feedline.core.spec import Array, ObjectsSpec
from feedline.dataset.dataset import Dataset
from feedline.plan.pipeline import Node, Pipeline
from feedline.plan.source import Source
from feedline.plan.wrappers import Concatenated, Selected
from feedline.steps.step import Example, Specs, Step
from feedline.targets.fitting import FittingStep, sizes_of
from feedline.targets.kinds import Objects
from feedline.transforms.decoding import Decode

OBJECTS = "objects"


def objects_in(dataset: Dataset) -> dict[str, Objects]:
    return {
        name: follower.target
        for name, follower in dataset._followers.items()
        if isinstance(follower.target, Objects) and isinstance(dataset.columns[name], ObjectsSpec)
    }


def annotations_in(column: Column) -> Annotations:
    assert isinstance(column.values, Annotations)
    return column.values


def as_stored(source: Source, name: str) -> Source | None:
    """The same rows with the one column `OBJECTS`, in pixels. None if `name` was never fitted to an image."""
    if isinstance(source, Pipeline):
        slot, first = source.slots[name], None
        for node in reversed(source.nodes):
            if slot in node.outputs:
                slot, first = node.input_for(slot), node if isinstance(node.steps[0], FittingStep) else first
        earlier = as_stored(source.source, str(slot))
        return _unfitted(source, first) if earlier is None and first else earlier
    found = [as_stored(child, name) for child in source.children if name in child.columns]
    parts = [part for part in found if part is not None]
    if not parts or len(parts) < len(found):
        return None
    if isinstance(source, Concatenated):
        return Concatenated(parts, parts[0].columns)
    return Selected(parts[0], source.indices) if isinstance(source, Selected) else parts[0]


def _unfitted(pipeline: Pipeline, node: Node) -> Pipeline:
    fitting, names = node.steps[0], ["image", OBJECTS]
    assert isinstance(fitting, FittingStep)
    assert isinstance(fitting.op, Objects)
    step = _InPixels(fitting.place, fitting.op, fitting.decode and replace(fitting.decode, reduce=False))
    inputs = Pipeline(pipeline.source, pipeline.nodes, dict(zip(names, node.inputs, strict=True)))
    return inputs.mapped(names, [step.infer(fitting.inputs)], [OBJECTS]).kept([OBJECTS])


@dataclass(frozen=True)
class _InPixels(Step):
    """It opens the images, for their headers, only if the annotations do not state the sizes."""

    op: Objects
    decode: Decode | None
    chief_input = -1

    @property
    def random(self) -> bool:
        return False

    def explain(self) -> list[str]:
        return ["objects: as stored"]

    def infer(self, inputs: Specs, example: Example | None = None) -> Self:
        return replace(self, inputs=inputs, outputs=inputs[1:])

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        image, objects = columns[0], annotations_in(columns[1])
        if not objects.sizes.all():
            with samples.blaming(self.place.title):
                objects = replace(objects, sizes=sizes_of(image, self.decode, samples.buffers))
        objects = objects.with_fields({"boxes": as_corners(objects.boxes, self.op.box_format)})
        return [Column(scaled(objects, objects.sizes) if self.op.normalized else objects)]


def scaled(objects: Annotations, factors: Array) -> Annotations:
    """By a factor for y and one for x in each row. Nothing is clipped."""
    each = factors[objects.owners, ::-1].astype(np.float32)
    fields = {"boxes": objects.boxes * np.tile(each, 2)}
    if (points := objects.fields.get("keypoints")) is not None:
        fields["keypoints"] = points * np.c_[each, np.ones(len(each), np.float32)][:, None]
    if (outlines := objects.outlines) is not None:
        points = outlines.points * each.repeat(counts_of(outlines.rings[outlines.starts]), axis=0)
        outlines = replace(outlines, points=points)
    return replace(objects.with_fields(fields), outlines=outlines)
