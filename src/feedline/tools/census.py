"""How many objects a dataset has: by class, by size and for each image."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, TypedDict

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.batch.outlines import counts_of
from feedline.core.spec import Array
from feedline.plan.source import Source
from feedline.targets.misplaced import misplaced
from feedline.tools.stored_objects import annotations_in
from feedline.tools.sweep import Advance, Piece, class_counts, sweep

SIZES = {"small": 0, "medium": 32**2, "large": 96**2}
"""COCO's, by the least area of each."""


class PerImage(TypedDict):
    mean: float
    median: int
    max: int


class Census(TypedDict):
    images: int
    """Those that could be read."""
    images_without: int
    count: int
    per_image: PerImage
    by_size: dict[str, int]
    by_class: dict[str, int]


class _Counted(NamedTuple):
    per_image: Array
    sizes: Array
    labels: Array


_NOTHING = _Counted(*[np.empty(0, np.int64)] * 3)


def census(
    source: Source, name: str, classes: Sequence[str] | None, advance: Advance, *, skips: bool = False
) -> Census:
    """With `skips`, a row that cannot be read is left out."""
    pieces = sweep(
        source, [name], partial(_counted, name), advance, (lambda fault: _NOTHING) if skips else None
    )
    per_image, sizes, labels = map(np.concatenate, zip(_NOTHING, *pieces, strict=True))
    ranked = np.sort(per_image).tolist() or [0]
    return {
        "images": len(per_image),
        "images_without": int((per_image == 0).sum()),
        "count": len(sizes),
        "per_image": {
            "mean": len(sizes) / len(ranked),
            "median": ranked[(len(ranked) - 1) // 2],
            "max": ranked[-1],
        },
        "by_size": dict(zip(SIZES, np.bincount(sizes, minlength=len(SIZES)).tolist(), strict=True)),
        "by_class": class_counts(Counter(labels.tolist()), classes),
    }


def in_sight(objects: Annotations) -> Annotations:
    """As a Loader gives them: clipped, and without those that nothing is left of."""
    sides = objects.sizes[objects.owners, ::-1]
    found = misplaced(objects.boxes, sides)
    clipped = objects.with_fields({"boxes": objects.boxes.clip(0, np.tile(sides, 2))})
    return clipped.kept(~(found.impossible | found.empty | found.outside))


def _counted(name: str, piece: Piece) -> _Counted:
    objects = in_sight(annotations_in(piece.columns[name]))
    areas = (objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(axis=1)
    sizes = np.digitize(areas, [*SIZES.values()]) - 1
    return _Counted(counts_of(objects.starts), sizes, objects.fields.get("labels", _NOTHING.labels))
