"""Columns of places, such as boxes or a mask, that were not declared as targets and so stayed while the image moved."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.core.errors import DataError, listing
from feedline.core.spec import Array, ObjectsSpec, Spec, image_axes, is_image, is_text
from feedline.plan.pipeline import Pipeline
from feedline.plan.program import Program
from feedline.plan.source import Lineage, Options
from feedline.steps.step import Step
from feedline.targets.fitting import sizes_of
from feedline.targets.following import Followers, moves_pixels
from feedline.transforms.decoding import ENCODED, Decode
from feedline.transforms.geometry.resizing import Resize

_POINTS = re.compile(
    r"segm(entation)?s?($|[._])|poly|key_?point|landmark|kps|kpt|joints|(^|[._])points$", re.IGNORECASE
)
_EDGE = re.compile(r"(^|[._])[xy]_?(min|max)$|box_?[xywh]\d?$", re.IGNORECASE)
_X = re.compile(r"(^|[._])x(?=\d?$)")
_TARGET = re.compile(r"target|mask|label|seg|annot|depth|clean|truth|(^|[._])(gt|hr|y)$", re.IGNORECASE)
_ROWS_TRIED = 8
_MOVED_FIELDS = "boxes", "masks", "keypoints"


def holds_places(name: str, spec: Spec) -> bool:
    """Whether a column, or a field of objects, seems by its name and shape to hold coordinates."""
    if is_text(spec) or isinstance(spec, ObjectsSpec):
        return False
    is_boxes = "box" in name.lower() and spec.shape[-1:] in ((4,), (None,))
    return is_boxes or bool(_POINTS.search(name) and spec.shape) or bool(_EDGE.search(name))


def find_unmoved_fields(objects: Spec) -> tuple[str, ...]:
    """The fields of objects that hold places, but are not among those that follow the image."""
    assert isinstance(objects, ObjectsSpec)
    others = {name: spec for name, spec in objects.fields.items() if name not in _MOVED_FIELDS}
    return tuple(
        name
        for name, spec in others.items()
        if holds_places(name, spec) or ("mask" in name.lower() and spec.shape)
    )


def refuse_left_behind(pipeline: Pipeline, targets: Followers, delivered: Collection[str]) -> None:
    for move, left in find_left_behind(pipeline, targets, delivered):
        raise DataError(
            f"{move.place.title} moves the image, but {listing(left)} would stay behind. Declare each in with_targets "
            "before map, as a Mask, Aligned or Objects, or leave it out with keep. If it is meant to stay as it is, "
            f"say so with map(lambda values: values, {left[0]!r})"
        )


def find_left_behind(
    pipeline: Pipeline, targets: Followers, delivered: Collection[str]
) -> Iterator[tuple[Step, list[str]]]:
    """A step that moves a delivered image, and the columns beside it whose places are still the stored ones.

    A column that has been moved by a step of its own, or given to a function, is the user's business.
    """
    if not len(pipeline):
        return
    for row in 0, len(pipeline) - 1:  # the parts of a concat may have had different steps
        lineages = {name: pipeline.lineage(name, row) for name in delivered if name not in targets}
        moves = {name: _find_move(lineage.steps) for name, lineage in lineages.items()}
        for image, lineage in lineages.items():
            copies = [name for name, other in lineages.items() if other[:2] == lineage[:2]]
            is_main = "image" in (image, lineage.name) or (
                "image" not in lineages and _is_photo(pipeline.columns[image])
            )
            if is_main and all(moves[name] for name in copies) and (move := moves[image]):
                others = [name for name in lineages if name not in copies]
                if left := [name for name in others if _stays_behind(pipeline, lineages, name, image)]:
                    yield move, left


def _stays_behind(pipeline: Pipeline, lineages: Mapping[str, Lineage], name: str, image: str) -> bool:
    column, spec = lineages[name], pipeline.columns[name]
    moves = [step for outer in lineages[image].steps for step in outer.within() if moves_pixels(step)]
    # A fixed step of its own cannot have matched a random one.
    could_match = any(step.random for step in column.steps) or not any(step.random for step in moves)
    if (_find_move(column.steps) and could_match) or any(step.runs_python for step in column.steps):
        return False
    is_only_resized = all(isinstance(step.op, Resize) for step in moves)
    if holds_places(name, spec) or _is_coordinate(name, spec, lineages):
        return not (is_only_resized and _holds_shares(column))
    if not _covers(name, spec, column, lineages[image]):
        return False
    size = image_axes(spec)[:2]
    return not is_only_resized or None in size or size != image_axes(pipeline.columns[image])[:2]


def _is_photo(spec: Spec) -> bool:
    return len(spec.shape) == 3 and image_axes(spec)[2] == 3


def _is_coordinate(name: str, spec: Spec, names: Collection[str]) -> bool:
    """Whether it is one of a pair such as `x1` and `y1`, or `nose_x` and `nose_y`."""
    pairs = ((each, _X.sub(r"\1y", each)) for each in names if each != "x" and _X.search(each))
    return not is_text(spec) and any(name in pair and pair[1] in names for pair in pairs)


def _holds_shares(column: Lineage) -> bool:
    """Whether the first places are shares of the image's size, which a resize leaves right."""
    with contextlib.suppress(DataError):  # which is reported when the row is asked for
        program = Program(column.table, [column.name], Options())
        rows = np.arange(min(len(column.table), _ROWS_TRIED))
        samples = program.samples(rows, rows, seed=0)
        values: Any = program.read(samples)[column.name].loaded(samples.buffers).values
        numbers = np.concatenate([np.ravel(row) for row in values])
        return bool(
            numbers.dtype.kind == "f" and np.nanmax(np.abs(numbers), initial=0) <= 1 and (numbers % 1).any()
        )
    return False


def _find_move(steps: Sequence[Step]) -> Step | None:
    return next(filter(moves_pixels, steps), None)


def _covers(name: str, spec: Spec, column: Lineage, image: Lineage) -> bool:
    """Whether a column holds pixels, and was stored at the image's size or a whole multiple of it.

    Arrays that are just like the image's may be a second sample, as in a pair to compare. Their name decides.
    """
    stored, images = (each.table.columns[each.name] for each in (column, image))
    if not is_image(spec) or (stored == images != ENCODED and not _TARGET.search(name)):
        return False
    with contextlib.suppress(DataError):  # which is reported when the row is asked for
        own, size = map(_read_stored_size, (column, image))
        return bool((own == size * max(own[0] // size[0], 1)).all())
    return False


def _read_stored_size(lineage: Lineage) -> Array:
    program, rows = Program(lineage.table, [lineage.name], Options()), np.array([lineage.row])
    samples, spec = program.samples(rows, rows, seed=0), lineage.table.columns[lineage.name]
    if spec != ENCODED and not is_image(spec):
        raise DataError("it is not stored as an image")
    decode = next((step.op for step in lineage.steps if isinstance(step.op, Decode)), Decode())
    return np.asarray(
        sizes_of(program.read(samples)[lineage.name], decode if spec == ENCODED else None, samples.buffers)[0]
    )
