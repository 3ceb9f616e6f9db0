"""Boxes that are empty, repeated or outside their image, as the annotations have them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.core.spec import Array
from feedline.dataset.find_columns import class_name
from feedline.plan.source import Source
from feedline.sources.detection.table import AnnotatedTable
from feedline.targets.misplaced import misplaced
from feedline.tools.check.findings import BoxKind
from feedline.tools.stored_objects import OBJECTS


class BadBox(NamedTuple):
    kind: BoxKind
    row: int
    number: int
    """Its place among the row's objects."""
    label: str | None
    corners: list[float]
    problem: str


def bad_boxes(
    stored: Source, rows: Array, objects: Annotations, classes: Sequence[str] | None
) -> Iterator[BadBox]:
    """`objects` are these rows of what `as_stored` gives."""
    owners, numbers, labels = objects.owners, objects.numbers, objects.fields.get("labels")
    for each, kind, problem in sorted(
        [*_misplaced(objects), *_repeated(objects), *_left_out(stored, rows, objects)]
    ):
        label = None if labels is None else class_name(int(labels[each]), classes)
        corners = [round(value, 2) for value in objects.boxes[each].tolist()]
        which = f"object {numbers[each]}{f' ({label})' if label else ''}"
        place = "from ({:g}, {:g}) to ({:g}, {:g})".format(*corners)
        yield BadBox(
            kind, int(rows[owners[each]]), int(numbers[each]), label, corners, f"{which}, {place}, {problem}"
        )


_Found = Iterator[tuple[int, BoxKind, str]]


def _misplaced(objects: Annotations) -> _Found:
    sides = objects.sizes[objects.owners, ::-1]
    found = misplaced(objects.boxes, sides)
    problems: list[tuple[BoxKind, Array, str]] = [
        ("empty_boxes", found.empty, "has no area, and is left out"),
        ("outside_boxes", found.outside, "is outside the image, which ends at ({}, {}), and is left out"),
        (
            "outside_boxes",
            found.overshooting,
            "reaches far past the image, which ends at ({}, {}), and is clipped",
        ),
    ]
    for kind, chosen, problem in problems:
        yield from ((each, kind, problem.format(*sides[each])) for each in np.flatnonzero(chosen).tolist())


def _repeated(objects: Annotations) -> _Found:
    labels, numbers = objects.fields.get("labels", objects.owners), objects.numbers
    keys = np.column_stack([objects.owners, labels, objects.boxes])
    _, firsts, kinds = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    for each, first in enumerate(firsts[kinds.ravel()].tolist()):
        if each != first:
            yield first, "repeated_boxes", f"is repeated by object {numbers[each]}, and both are kept"


def _left_out(stored: Source, rows: Array, objects: Annotations) -> _Found:
    """The repeats that a source has removed itself."""
    for row, start in zip(rows.tolist(), objects.starts.tolist(), strict=False):
        table, _, index, _ = stored.lineage(OBJECTS, row)
        for number, place in table.repeats.get(index, ()) if isinstance(table, AnnotatedTable) else ():
            yield start + number, "repeated_boxes", f"is repeated in {place}, which is left out"
