"""What `map` makes of a pipeline: its steps on their columns, and what the targets take of them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from feedline.core.errors import DataError, listing
from feedline.core.spec import DICTS, ObjectsSpec, Spec, either, image_axes
from feedline.dataset import gathering, target_checks, tying
from feedline.dataset.decoding import ready_for
from feedline.dataset.inference import inferred_over
from feedline.dataset.step_order import check_visibility, scale_greys
from feedline.plan.partners import Partnered, Routed
from feedline.plan.pipeline import Pipeline
from feedline.steps.branching import RoutedStep
from feedline.steps.step import Step
from feedline.steps.transform import VectorisedStep
from feedline.targets.following import Follower, Followers, followed, guide_of, has_partners, looked_at
from feedline.targets.kinds import InstanceNumbers, Matrix, Objects
from feedline.targets.objects import require_movable
from feedline.transforms.objects import InstanceMap, ObjectStep, WithoutMasks
from feedline.transforms.partners.base import PartnerStep

INSTANCE_MAP = "instance_map"
_IMAGE = ("image",)


class Tied(NamedTuple):
    pipeline: Pipeline
    followers: Followers


def mapped(before: Tied, steps: Sequence[Step], inputs: Sequence[str], outputs: Sequence[str]) -> Tied:
    specs = {name: before.pipeline.columns[name] for name in inputs}
    target_checks.check_takes_objects(steps, specs)
    on_objects = any(isinstance(spec, ObjectsSpec) for spec in specs.values())
    if on_objects and inputs != outputs and len({step.runs_python for step in steps}) > 1:
        raise DataError(f"{steps[-1].place.title}: with output_columns, give functions a map of their own")
    for run in _runs(steps, on_objects):
        if isinstance(run[0], ObjectStep) and isinstance(run[0].op, InstanceMap):
            if inputs != outputs and len(steps) > 1:
                raise DataError(f"{run[0].place.title}: with output_columns, give it a map of its own")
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
    inferred = inferred_over(
        gathering.listed(base, inputs, steps[0].place) if is_users else base, steps, inputs
    )
    if len(inferred[-1].outputs) != len(outputs):
        raise DataError(
            f"{inferred[-1].place.title}: it gives {len(inferred[-1].outputs)} column(s), but there are "
            f"{len(outputs)} name(s) for them: {listing(outputs)}. Name each one in output_columns"
        )
    check_visibility(before.pipeline, inferred, inputs, before.followers)
    inferred = scale_greys(before.pipeline, inputs[0], inferred)
    for follower in before.followers.values():
        if isinstance(follower.target, InstanceNumbers) and "image" not in inputs:
            followed([step for step in inferred if isinstance(step, ObjectStep)], follower)
    others, after = tying.following(before.pipeline, inferred, inputs, outputs, before.followers)
    if not (own := _without_object_steps(inferred) if "image" in inputs else inferred):
        return others
    made = others.with_slots({name: base.slots[name] for name in inputs})
    made = (gathering.listed(made, inputs, steps[0].place) if is_users else made).mapped(
        inputs, own, outputs, after
    )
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
        pipeline = tying.objects_remade(before.pipeline, pipeline, name, steps[-1].place)
        _check_remade(pipeline, name, before.followers, steps[-1])
    if inputs == outputs and len(inputs) == 1:
        return pipeline
    changed = {name: each for name, each in before.followers.items() if {name, "image"} & {*outputs}}
    return tying.refitted(pipeline, {name: each for name, each in changed.items() if name not in remade})


def _check_remade(pipeline: Pipeline, name: str, followers: Followers, step: Step) -> None:
    for follower in followers.values():
        if isinstance(follower.target, InstanceNumbers):
            raise DataError(
                f"{step.place.title}: it might leave {follower.name!r} behind. Put T.InstanceMap after it"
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
                f"{step.place.title}: the target {name!r} cannot follow it. Drop that with keep first"
            )
        if not isinstance(follower.target, Matrix):
            scales[name] = follower.scale
    if first:
        pipeline = _chained(before, [VectorisedStep(step.place, first)], _IMAGE, _IMAGE)
    try:
        for name in scales:
            if isinstance(spec := pipeline.columns[name], ObjectsSpec):
                require_movable(spec, name)
        return Partnered(pipeline, step, scales)
    except DataError as error:
        raise DataError(f"{step.place.title}: {error}") from None


def _either(step: Step, one: Spec, other: Spec) -> Spec:
    if not (covering := either(one, other)):
        raise DataError(
            f"{step.place.title}: some samples would become {one} and others {other}, which cannot share "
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
            f"{step.place.title}: it adds one column, and {name!r} must be free. Name another in output_columns"
        )
    (inferred,) = inferred_over(pipeline, [step], [objects])
    image = pipeline.columns["image"]
    size = [side and -(-side // stride) for side in image_axes(image)[:2]] if image.shape else [None, None]
    pipeline = pipeline.mapped(
        [objects], [replace(inferred, outputs=(Spec(inferred.outputs[0].dtype, size),))], [name]
    )
    if inputs == outputs:
        dropping = inferred_over(pipeline, [replace(step, op=WithoutMasks())], [objects])
        pipeline = pipeline.mapped([objects], dropping, [objects])
    return Tied(pipeline, {**before.followers, name: Follower(name, InstanceNumbers(stride))})
