"""Masks in which each number is one object."""

import os
from contextlib import suppress

import numpy as np

from feedline.batch.annotations import MASKS, Annotations
from feedline.batch.buffers import Buffers
from feedline.batch.column import Column
from feedline.batch.deferred import Files
from feedline.batch.outlines import Outlines, starts_of
from feedline.core.errors import RowError
from feedline.core.spec import Array, ObjectsSpec, Spec
from feedline.targets.kinds import Mask
from feedline.targets.masks import MaskReader
from feedline.transforms.decoding import ENCODED

SPEC = ObjectsSpec({"boxes": Spec(np.float32, (4,)), "labels": Spec(np.int64), "masks": MASKS})
_USUAL_VOID = 255


def first_with_void(files: Files) -> str | None:
    """The path of a mask that has 255, without the numbers that would count up to it."""
    for row in range(len(files)):
        with suppress(RowError):  # which is reported when its row is read
            (numbers,) = MaskReader(Mask()).read(Column(files).take(np.array([row])), ENCODED, Buffers())
            if numbers.max() == _USUAL_VOID and _USUAL_VOID - 1 not in numbers:
                return os.fsdecode(files.paths[row])
    return None


def objects_in(files: Files, mask: Mask) -> Annotations:
    paths = [*map(os.fsdecode, files.paths)]
    try:
        images = MaskReader(mask).read(Column(files), ENCODED, Buffers())
    except RowError as error:
        raise RowError(error.row, f"in {paths[error.row]}, {error}") from error.__cause__
    if not images:
        return Annotations.of_no_rows(SPEC)
    if mask.fill:
        images = [numbers * (numbers != mask.fill) for numbers in images]
    parts = [Outlines.of_numbers(numbers)[0] for numbers in images]
    outlines = Outlines.concatenated(parts)
    fields = {"boxes": _boxes(outlines), "labels": np.ones(len(outlines), np.int64)}
    sizes = np.array([numbers.shape for numbers in images], np.int64)
    return Annotations(starts_of([*map(len, parts)]), fields, sizes, outlines, paths=paths)


def _boxes(outlines: Outlines) -> Array:
    firsts = outlines.rings[outlines.starts[:-1]]
    ends = [end.reduceat(outlines.points, firsts) for end in (np.minimum, np.maximum)]
    return np.hstack(ends).astype(np.float32)
