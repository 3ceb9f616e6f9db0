"""What `Dataset.map` adds to a pipeline: its steps on their columns, and on the image's targets."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from feedline.core.errors import DataError, format_list
from feedline.core.spec import DICTS, ObjectsSpec, Spec, either, image_axes, resized
from feedline.engine import target_checks, targets
from feedline.engine.columns import inferred_over, ready_for
from feedline.engine.pipeline import Pipeline
from feedline.engine.wrappers import Partnered, Routed
from feedline.ops.branching import Branching, RoutedStep
from feedline.ops.following import (
    AttachedTarget,
    AttachedTargets,
    MovingStep,
    followed,
    guide_of,
    has_partners,
    looked_at,
    require_movable,
)
from feedline.ops.image import Pointwise
from feedline.ops.mosaic import MosaicTile, PartnerStep
from feedline.ops.object_dicts import ListingStep
from feedline.ops.objects import InstanceMap, ObjectStep, SanitizeBoundingBoxes, WithoutMasks
from feedline.ops.resizing import GREY, UNKNOWN_RANGE, BatchChoice, Letterbox, kind_of
from feedline.ops.step import Step
from feedline.ops.targets import InstanceNumbers, Matrix, Objects
from feedline.ops.transform import BatchedStep

INSTANCE_MAP = "instance_map"
_IMAGE = ("image",)


def check_visibility(
    before: Pipeline, steps: Sequence[Step], inputs: Sequence[str], followers: AttachedTargets
) -> None:
    """Refuse `min_visibility` after a function that has made the objects anew, and so forgotten what was cut off."""
    for step in (each for outer in steps for each in outer.within()):
        if isinstance(step.op, SanitizeBoundingBoxes) and step.op.min_visibility:
            names = followers if "image" in inputs else inputs
            if any(_forgets_moves(_steps_of(before, name)) for name in names):
                raise DataError(
                    f"{step.id.title}: min_visibility cannot see what was cut off before a function made the "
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
    raise DataError(f"{step.id.title}: {UNKNOWN_RANGE}")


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


class Tied(NamedTuple):
    pipeline: Pipeline
    followers: AttachedTargets


def mapped(before: Tied, steps: Sequence[Step], inputs: Sequence[str], outputs: Sequence[str]) -> Tied:
    specs = {name: before.pipeline.columns[name] for name in inputs}
    target_checks.check_takes_objects(steps, specs)
    on_objects = any(isinstance(spec, ObjectsSpec) for spec in specs.values())
    if on_objects and inputs != outputs and len({step.runs_python for step in steps}) > 1:
        raise DataError(f"{steps[-1].id.title}: with output_columns, give functions a map of their own")
    for run in _runs(steps, on_objects):
        if isinstance(run[0], ObjectStep) and isinstance(run[0].op, InstanceMap):
            if inputs != outputs and len(steps) > 1:
                raise DataError(f"{run[0].id.title}: with output_columns, give it a map of its own")
            before = _with_instance_map(before, run[0], inputs, outputs)
        elif has_partners(run[0]):
            before = before._replace(pipeline=Pipeline(_with_partners(before, run[0])))
        else:
            before = before._replace(pipeline=_chained(before, run, inputs, outputs))
    return before


def _runs(steps: Sequence[Step], on_objects: bool) -> Iterator[list[Step]]:
    """Steps that make one node for each column, which is so if they look at one kind of target at most.

    Functions take objects as dicts, and so share no run with our steps on them.
    """
    run: list[Step] = []
    for step in steps:
        is_alone = has_partners(step) or isinstance(step.op, InstanceMap)
        changes_form = on_objects and run and run[-1].runs_python != step.runs_python
        if run and (is_alone or changes_form or len(looked_at(step).union(*map(looked_at, run))) > 1):
            yield run
            run = []
        if is_alone:
            yield [step]
        else:
            run.append(step)
    if run:
        yield run


def _chained(before: Tied, steps: Sequence[Step], inputs: Sequence[str], outputs: Sequence[str]) -> Pipeline:
    base = ready_for(steps, before.pipeline, inputs)
    is_users = any(step.runs_python for step in steps)
    inferred = inferred_over(targets.listed(base, inputs, steps[0].id) if is_users else base, steps, inputs)
    if len(inferred[-1].outputs) != len(outputs):
        raise DataError(
            f"{inferred[-1].id.title}: it gives {len(inferred[-1].outputs)} column(s), but there are "
            f"{len(outputs)} name(s) for them: {format_list(outputs)}. Name each one in output_columns"
        )
    check_visibility(before.pipeline, inferred, inputs, before.followers)
    inferred = scale_greys(before.pipeline, inputs[0], inferred)
    for follower in before.followers.values():
        if isinstance(follower.target, InstanceNumbers) and "image" not in inputs:
            followed([step for step in inferred if isinstance(step, ObjectStep)], follower)
    others, after = targets.following(before.pipeline, inferred, inputs, outputs, before.followers)
    if not (own := _without_object_steps(inferred) if "image" in inputs else inferred):
        return others
    made = others.with_slots({name: base.slots[name] for name in inputs})
    made = (targets.listed(made, inputs, steps[0].id) if is_users else made).map(inputs, own, outputs, after)
    pipeline = Pipeline(
        made.source, made.nodes, {**others.slots, **{name: made.slots[name] for name in outputs}}
    )
    remade = [
        name
        for name in outputs
        if isinstance(base.columns.get(name), ObjectsSpec)
        and not isinstance(pipeline.columns[name], ObjectsSpec)
        if name in before.followers or pipeline.columns[name] == DICTS
    ]
    for name in remade:
        pipeline = targets.objects_remade(before.pipeline, pipeline, name, steps[-1].id)
        _check_remade(pipeline, name, before.followers, steps[-1])
    if inputs == outputs and len(inputs) == 1:
        return pipeline
    changed = {name: each for name, each in before.followers.items() if {name, "image"} & {*outputs}}
    return targets.refitted(pipeline, {name: each for name, each in changed.items() if name not in remade})


def _check_remade(pipeline: Pipeline, name: str, followers: AttachedTargets, step: Step) -> None:
    for follower in followers.values():
        if isinstance(follower.target, InstanceNumbers):
            raise DataError(
                f"{step.id.title}: it might leave {follower.name!r} behind. Put T.InstanceMap after it"
            )
        if follower.name == name and isinstance(follower.target, Objects):
            target_checks.check_flip_pairs(pipeline.columns[name], follower.target)


def _without_object_steps(steps: Sequence[Step]) -> list[Step]:
    """So that the image's steps fuse across them."""
    own: list[Step] = []
    for step in steps:
        if isinstance(step, RoutedStep):
            branches = tuple(tuple(_without_object_steps(branch)) for branch in step.branches)
            own += [replace(step, branches=branches)] * any(branches)
        elif not isinstance(step, ObjectStep):
            own.append(step)
    return own


def _with_partners(before: Tied, step: Step) -> Partnered | Routed:
    if isinstance(step, RoutedStep):
        branches = [mapped(before, branch, _IMAGE, _IMAGE).pipeline for branch in step.branches]
        covering = functools.partial(_either, step)
        columns = {
            name: functools.reduce(covering, (each.columns[name] for each in branches))
            for name in before.pipeline.columns
        }
        return Routed(step, branches, columns)
    assert isinstance(step, PartnerStep)
    pipeline, first, scales = before.pipeline, step.op._first, {"image": 1}
    for name, follower in before.followers.items():
        if isinstance(follower.target, InstanceNumbers) or (first and isinstance(follower.target, Matrix)):
            raise DataError(
                f"{step.id.title}: the target {name!r} cannot follow it. Drop that with keep first"
            )
        if not isinstance(follower.target, Matrix):
            scales[name] = follower.scale
    if first:
        pipeline = _chained(before, [BatchedStep(step.id, first)], _IMAGE, _IMAGE)
    try:
        for name in scales:
            if isinstance(spec := pipeline.columns[name], ObjectsSpec):
                require_movable(spec, name)
        return Partnered(pipeline, step, scales)
    except DataError as error:
        raise DataError(f"{step.id.title}: {error}") from None


def _either(step: Step, one: Spec, other: Spec) -> Spec:
    if not (covering := either(one, other)):
        raise DataError(
            f"{step.id.title}: some samples would become {one} and others {other}, which cannot share "
            "a batch. Move the step that changes the dtype or layout out of the container"
        )
    return covering


def _with_instance_map(before: Tied, step: ObjectStep, inputs: Sequence[str], outputs: Sequence[str]) -> Tied:
    assert isinstance(step.op, InstanceMap)
    pipeline, stride = before.pipeline, step.op.stride
    objects = guide_of(before.followers, "objects") if "image" in inputs else inputs[0]
    assert objects
    name = INSTANCE_MAP if inputs == outputs else outputs[0]
    if name in pipeline.columns or len(outputs) > 1:
        raise DataError(
            f"{step.id.title}: it adds one column, and {name!r} must be free. Name another in output_columns"
        )
    (inferred,) = inferred_over(pipeline, [step], [objects])
    image = pipeline.columns["image"]
    size = [side and -(-side // stride) for side in image_axes(image)[:2]] if image.shape else [None, None]
    pipeline = pipeline.map(
        [objects], [replace(inferred, outputs=(Spec(inferred.outputs[0].dtype, size),))], [name]
    )
    if inputs == outputs:
        dropping = inferred_over(pipeline, [replace(step, op=WithoutMasks())], [objects])
        pipeline = pipeline.map([objects], dropping, [objects])
    return Tied(pipeline, {**before.followers, name: AttachedTarget(name, InstanceNumbers(stride))})
