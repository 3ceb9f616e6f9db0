"""Steps whose meaning depends on those before them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from feedline.core.errors import DataError
from feedline.core.spec import resized
from feedline.plan.pipeline import Pipeline
from feedline.steps.branching import Branching
from feedline.steps.step import Step
from feedline.targets.dicts import ListingStep
from feedline.targets.following import Followers
from feedline.targets.objects import MovingStep
from feedline.transforms.geometry.batch_sizes import BatchChoice, kind_of
from feedline.transforms.geometry.resizing import GREY, UNKNOWN_RANGE, Letterbox
from feedline.transforms.image import Pointwise
from feedline.transforms.objects import SanitizeBoundingBoxes
from feedline.transforms.partners.mosaic import MosaicTile


def check_visibility(
    before: Pipeline, steps: Sequence[Step], inputs: Sequence[str], followers: Followers
) -> None:
    """Refuse `min_visibility` after a function that has made the objects anew, and so forgotten what was cut off."""
    for step in (each for outer in steps for each in outer.within()):
        if isinstance(step.op, SanitizeBoundingBoxes) and step.op.min_visibility:
            names = followers if "image" in inputs else inputs
            if any(_forgets_moves(_steps_of(before, name)) for name in names):
                raise DataError(
                    f"{step.place.title}: min_visibility cannot see what was cut off before a function made the "
                    "objects anew. Put it before that function"
                )


def scale_greys(before: Pipeline, name: str, steps: Sequence[Step]) -> list[Step]:
    """The inferred steps of a column, with each default border on floats scaled as the pixels before it were."""
    has_grey = any(_has_grey_border(each) for step in steps for each in step.within())
    return _scale_greys(_steps_of(before, name), steps) if has_grey else list(steps)


def _scale_greys(earlier: Sequence[Step], steps: Sequence[Step]) -> list[Step]:
    scaled: list[Step] = []
    for step in steps:
        if isinstance(step, Branching):
            branches = (_scale_greys([*earlier, *scaled], branch) for branch in step.branches)
            step = replace(step, branches=tuple(map(tuple, branches)))
        elif _has_grey_border(step):
            grey, op = _find_grey([*earlier, *scaled], step), cast(Any, step.op)
            if isinstance(op, BatchChoice):
                step = replace(
                    step, op=BatchChoice([replace(each, fill=grey) for each in cast(Any, op.transforms)])
                )
            else:
                step = replace(step, op=replace(op, fill=grey))
        scaled.append(step)
    return scaled


def _has_grey_border(step: Step) -> bool:
    op = kind_of(step.op)
    return isinstance(op, Letterbox | MosaicTile) and op.fill == GREY and step.inputs[0].dtype.kind == "f"


def _find_grey(earlier: Sequence[Step], step: Step) -> tuple[float, ...]:
    """A pixel of 8-bit grey after the steps that have turned integers into floats and scaled them."""
    scaling: list[Step] = []
    for previous in reversed([each for outer in earlier for each in outer.within()]):
        if previous.runs_python and not isinstance(previous, Branching):
            break
        if isinstance(previous.op, Pointwise):
            scaling.insert(0, previous)
        if previous.inputs[0].dtype.kind != "f" and scaling and not isinstance(previous, Branching):
            if (spec := resized(scaling[0].inputs[0], 1, 1)).dtype != np.uint8:
                break
            pixel = np.full([length or 1 for length in spec.shape], GREY, spec.dtype)[None]
            for each in scaling:
                pixel = cast(Pointwise, each.op).apply(pixel, None, resized(each.inputs[0], 1, 1))
            return tuple(pixel.ravel().tolist())
    raise DataError(f"{step.place.title}: {UNKNOWN_RANGE}")


def _steps_of(pipeline: Pipeline, name: str) -> list[Step]:
    steps = pipeline.lineage(name, 0).steps if len(pipeline) else ()
    return [each for step in steps for each in step.within()]


def _forgets_moves(steps: Sequence[Step]) -> bool:
    """Whether objects were made into dicts after a move whose losses no step had looked at."""
    unseen = False
    for step in steps:
        if unseen and isinstance(step, ListingStep):
            return True
        looks = isinstance(step.op, SanitizeBoundingBoxes) and step.op.min_visibility
        unseen = isinstance(step, MovingStep) or (unseen and not looks)
    return False
