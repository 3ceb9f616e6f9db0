"""`Dataset.tiles` and `Dataset.object_crops`: a row for each window of an image."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.objects import Annotations, counts_to_starts
from feedline.core.machine import count_usable_cpus
from feedline.core.spec import Array, ObjectsSpec
from feedline.core.threads import ordered_map, split_range
from feedline.engine.arrays import ArraysTable
from feedline.engine.columns import ensure_decoded, infer_steps, may_be_image, walk_steps
from feedline.engine.mapping import TargetedPipeline
from feedline.engine.pipeline import Pipeline
from feedline.engine.probe import Probe
from feedline.engine.rows import read_objects_without_images
from feedline.engine.source import describe_random
from feedline.engine.targets import find_stored_image, move_targets
from feedline.ops.fitting import read_sizes
from feedline.ops.following import can_be_followed, find_reference_target, moves_pixels
from feedline.ops.move_targets import ChooseCrop, require_movable
from feedline.ops.step import Example, Specs, Step, StepId
from feedline.ops.target_crops import WindowCrop
from feedline.ops.targets import Objects
from feedline.ops.transform import BatchedStep

Result = TypeVar("Result")

WINDOW = "window"
MAX_WINDOWS = 2**27
_OBJECT_NUMBER = "<object number>"
_IMAGE = ("image",)
_ROWS_PER_READ, _IMAGES_PER_READ = 256, 4


def cut_tiles(
    before: TargetedPipeline, size: Sequence[int], overlap: Sequence[int], step_id: StepId
) -> Pipeline:
    """Give each image a row for each tile, from left to right and then down. The last of a line ends at the edge."""
    pipeline = before.pipeline
    _check_is_fixed(pipeline, step_id)
    slot, decode = find_stored_image(pipeline)
    probe = Probe(pipeline.with_slots({"image": slot}), _IMAGE)

    def measure(columns: list[Column], context: BatchContext) -> tuple[Array, Array]:
        return context.rows, read_sizes(
            columns[0] if decode else columns[0].load(context.buffers), decode, context.buffers
        )

    def read(rows: Array) -> list[tuple[Array, Array]]:
        return [*probe.scan(rows, measure, batch_size=len(rows))]

    sizes = np.tile(size, (len(pipeline), 1))  # a bad file has one tile, which a Loader reports or skips
    for parts in _read_all(pipeline, read, _ROWS_PER_READ if decode else _IMAGES_PER_READ):
        for rows, measured in parts:
            sizes[rows] = measured
    sides, strides = np.minimum(sizes, size), np.subtract(size, overlap)
    grids = -(-(sizes - sides) // strides) + 1
    if (count := (counts := grids.prod(axis=1)).sum()) > MAX_WINDOWS:
        raise ValueError(
            f"tiles: there would be {count:,}, over the limit of {MAX_WINDOWS:,}. Raise size, or lower overlap"
        )
    owners = np.arange(len(sizes)).repeat(counts)
    cells = np.column_stack(np.divmod(np.arange(count) - counts_to_starts(counts)[owners], grids[owners, 1]))
    starts = np.minimum(cells * strides, (sizes - sides)[owners])
    windows = np.hstack([starts[:, ::-1], (starts + sides[owners])[:, ::-1]])
    return _crop_rows(before._replace(pipeline=pipeline.select(owners)), windows, step_id)


def cut_objects(before: TargetedPipeline, scale: float, step_id: StepId) -> Pipeline:
    """Give each object a row, with the pixels that its box touches once that is scaled about its centre."""
    pipeline, name = before.pipeline, find_reference_target(before.targets, "objects")
    if not name:
        raise ValueError("object_crops needs objects. Declare them with with_targets, as fl.targets.Objects")
    _check_is_fixed(pipeline, step_id)
    spec = pipeline.columns[name]
    assert isinstance(spec, ObjectsSpec)
    require_movable(spec, name)
    if "labels" in spec.fields and "label" in pipeline.columns:
        raise ValueError(
            "object_crops adds each object's 'label', but the images have one. Rename or drop it first"
        )
    probe = Probe(pipeline, [name])

    def read(rows: Array) -> Annotations:
        objects = read_objects_without_images(pipeline, name, rows) or probe.load(rows)[0]
        fields = {key: objects.fields[key] for key in ("boxes", "labels") if key in objects.fields}
        return replace(objects, fields=fields, polygons=None)

    objects = Annotations.concat([*_read_all(pipeline, read, _ROWS_PER_READ)] or [Annotations.empty(spec)])
    boxes, limits = objects.boxes.astype(np.float64), objects.sizes[objects.owners, ::-1]
    margins = (boxes[:, 2:] - boxes[:, :2]) * ((scale - 1) / 2)
    starts = np.floor(boxes[:, :2] - margins).clip(0, limits - 1)
    windows = np.hstack([starts, np.ceil(boxes[:, 2:] + margins).clip(starts + 1, limits)]).astype(np.int64)
    labels = {"label": objects.fields["labels"]} if "labels" in spec.fields else {}
    rows = pipeline.select(objects.owners).join(ArraysTable({**labels, _OBJECT_NUMBER: objects.numbers}))
    inputs = name, _OBJECT_NUMBER
    rows = rows.map(inputs, infer_steps(rows, [_KeepObject(step_id, Objects("xyxy"))], inputs), [name])
    rows = rows.keep([column for column in rows.columns if column != _OBJECT_NUMBER])
    return _crop_rows(before._replace(pipeline=rows), windows, step_id)


@dataclass(frozen=True)
class _KeepObject(Step):
    """Takes objects and a number for each row, and keeps that one of the row's objects."""

    op: Objects

    @property
    def random(self) -> bool:
        return False

    def explain(self) -> list[str]:
        return ["keeping one object"]

    def infer(self, inputs: Specs, example: Example) -> Self:
        return replace(self, inputs=inputs, outputs=inputs[:1])

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        objects, numbers = columns[0].values, np.asarray(columns[1].load(context.buffers).values)
        assert isinstance(objects, Annotations)
        return [Column(objects.keep(objects.numbers == numbers[objects.owners]))]


def _crop_rows(before: TargetedPipeline, windows: Array, step_id: StepId) -> Pipeline:
    """Add the column of windows, and crop each row's image and targets to its own."""
    pipeline = ensure_decoded(before.pipeline, "image").join(ArraysTable({WINDOW: windows}))
    sides = windows[:, :1:-1] - windows[:, 1::-1]
    crop = WindowCrop(tuple(sides[0].tolist()) if len(sides) and (sides == sides[0]).all() else None)
    pipeline = pipeline.map([WINDOW], infer_steps(pipeline, [ChooseCrop(step_id, crop)], [WINDOW]), [WINDOW])
    steps, after = infer_steps(pipeline, [BatchedStep(step_id, crop)], _IMAGE), [pipeline.slots[WINDOW]]
    pipeline, _ = move_targets(pipeline, steps, _IMAGE, _IMAGE, before.targets, after)
    return pipeline.map(_IMAGE, steps, _IMAGE, after)


def _check_is_fixed(pipeline: Pipeline, step_id: StepId) -> None:
    """Raise unless there are images, whose sizes and objects are the same in every epoch."""
    if "image" not in pipeline.columns or not may_be_image(pipeline.columns["image"]):
        raise ValueError(f"{step_id.title} needs a column of images named 'image'. See rename")
    for step in walk_steps(pipeline, "image"):
        if step.random and (moves_pixels(step) or not can_be_followed(step)):
            raise ValueError(
                f"{step_id.title}: the windows are made once, so they cannot follow {describe_random(step)}. "
                f"Or call {step_id.title} before map"
            )


def _read_all(pipeline: Pipeline, read: Callable[[Array], Result], rows_per_read: int) -> Iterator[Result]:
    parts = (np.array(part) for part in split_range(range(len(pipeline)), rows_per_read))
    with ordered_map(read, parts, 0 if pipeline.runs_python else count_usable_cpus()) as results:
        yield from results
