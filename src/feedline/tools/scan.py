"""One pass over every row of a source, on all CPUs and in bounded memory."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.objects import Annotations, as_corners, counts_of
from feedline.core.errors import DataError, FileChanged, SampleError
from feedline.core.machine import share_of_cpus
from feedline.core.spec import Array, ObjectsSpec, is_fixed
from feedline.core.threads import chunks, ordered_map
from feedline.engine.columns import Label, class_name, label_of, values_of
from feedline.engine.dataset import Dataset
from feedline.engine.pipeline import Node, Pipeline
from feedline.engine.plan import Plan
from feedline.engine.source import Options, Source, loaded
from feedline.engine.wrappers import Concatenated, Selected
from feedline.ops.decoding import Decode
from feedline.ops.fitting import FittingStep, sizes_of
from feedline.ops.step import Example, Specs, Step
from feedline.ops.targets import Objects

OBJECTS = "objects"

Summary = TypeVar("Summary")
Advance: TypeAlias = Callable[[int], Any]
Progress: TypeAlias = Callable[[str, int], AbstractContextManager[Advance]]
"""Given a title and a number of rows, gives the function to call as rows are done."""

_PIECE_BYTES, _MAX_GROWTH = 4 * 2**20, 32
_ROWS_A_JOB, _UNSIZED_ROWS_A_JOB = 1024, 32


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
    step = _InPixels(fitting.id, fitting.op, fitting.decode and replace(fitting.decode, reduce=False))
    inputs = Pipeline(pipeline.source, pipeline.nodes, dict(zip(names, node.inputs, strict=True)))
    return inputs.map(names, [step.infer(fitting.inputs)], [OBJECTS]).keep([OBJECTS])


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

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        image, objects = columns[0], annotations_in(columns[1])
        if not objects.sizes.all():
            with context.error_context(self.id.title):
                objects = replace(objects, sizes=sizes_of(image, self.decode, context.buffers))
        objects = objects.with_fields({"boxes": as_corners(objects.boxes, self.op.box_format)})
        return [Column(scaled(objects, objects.sizes) if self.op.normalized else objects)]


def scaled(objects: Annotations, factors: Array) -> Annotations:
    """By a factor for y and one for x in each row. Nothing is clipped."""
    each = factors[objects.owners, ::-1].astype(np.float32)
    fields = {"boxes": objects.boxes * np.tile(each, 2)}
    if (points := objects.fields.get("keypoints")) is not None:
        fields["keypoints"] = points * np.c_[each, np.ones(len(each), np.float32)][:, None]
    if (outlines := objects.polygons) is not None:
        points = outlines.points * each.repeat(counts_of(outlines.rings[outlines.starts]), axis=0)
        outlines = replace(outlines, points=points)
    return replace(objects.with_fields(fields), polygons=outlines)


def silently(title: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda count: None)


class Piece(NamedTuple):
    """Consecutive rows, loaded."""

    samples: BatchContext
    columns: dict[str, Column]
    flaws: dict[int, str]
    """What is doubtful about some rows. It is given with `on_fault`, and is otherwise warned of."""


class Fault(NamedTuple):
    """A row that cannot be read."""

    row: int
    problem: str


def sweep(
    source: Source,
    names: Sequence[str],
    summary: Callable[[Piece], Summary],
    advance: Advance,
    on_fault: Callable[[Fault], Summary] | None = None,
) -> Iterator[Summary]:
    """The summary of each piece, in order. Without `on_fault`, a bad row raises. Random steps get seed 0."""
    plan = Plan(source, names, Options())
    # A photo's size is not known until it is read, so few are risked at once.
    unsized = any(
        spec.shape and not (is_fixed(spec) or isinstance(spec, ObjectsSpec)) for spec in plan.columns.values()
    )

    def summarised(rows: range) -> tuple[list[Summary], int]:
        """Also says how many such rows make a piece."""
        numbers, flaws = np.arange(rows.start, rows.stop), dict[int, str]()
        context = plan.make_context(numbers, numbers, seed=0, on_warning=on_fault and flaws.__setitem__)
        try:
            piece = Piece(context, loaded(plan.read, context), flaws)
        except DataError as error:
            if on_fault is None or isinstance(error, FileChanged):
                raise
            if len(rows) == 1:
                problem = error.problem if isinstance(error, SampleError) else str(error)
                return [on_fault(Fault(rows[0], problem))], 1
            return [result for row in rows for result in summarised(range(row, row + 1))[0]], 1
        return [summary(piece)], max(_PIECE_BYTES // _row_bytes(piece), 1)

    def job(rows: range) -> list[Summary]:
        results, count = [], 1
        while rows:
            (found, fitting), rows = summarised(rows[:count]), rows[count:]
            results += found
            count = min(fitting, _MAX_GROWTH * count)
        return results

    jobs = chunks(range(len(source)), _UNSIZED_ROWS_A_JOB if unsized else _ROWS_A_JOB)
    with ordered_map(job, jobs, 1 if source.runs_python else share_of_cpus()) as done:
        for rows, results in zip(jobs, done, strict=True):
            yield from results
            advance(len(rows))


def _row_bytes(piece: Piece) -> int:
    total = 0
    for column in piece.columns.values():
        values: Any = column.values
        parts = values if isinstance(values, list) else [values]
        total += sum(part.nbytes if isinstance(part, np.ndarray) else len(part) for part in parts)
    return total // len(piece.samples) + 1


def labels_in(name: str, piece: Piece) -> list[Label]:
    return [*map(label_of, values_of(piece.columns[name]))]


def class_counts(labels: Counter[Label], classes: Sequence[str] | None) -> dict[str, int]:
    """By name, in the order of the labels, with the classes that have no rows."""
    counts: Counter[str] = Counter()
    for label in sorted(
        {*labels, *range(len(classes or ()))}, key=lambda each: (isinstance(each, str), each)
    ):
        counts[class_name(label, classes)] += labels[label]
    return dict(counts)
