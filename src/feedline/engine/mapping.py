"""What `Dataset.map` adds to a pipeline: its steps on their columns, and on the image's targets."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from feedline.core.errors import DataError, format_list
from feedline.core.spec import DICTS, ObjectsSpec, Spec, image_axes, resize_spec, unify_specs
from feedline.engine import target_checks, targets
from feedline.engine.columns import infer_steps, undo_default_decoding
from feedline.engine.object_columns import objects_to_dicts
from feedline.engine.pipeline import Pipeline
from feedline.engine.wrappers import Mixed, Routed
from feedline.ops.branching import Branching, RoutedStep
from feedline.ops.following import (
    AttachedTarget,
    AttachedTargets,
    find_reference_target,
    follow_steps,
    has_partners,
    list_reference_kinds,
    takes_targets,
)
from feedline.ops.image import Pointwise
from feedline.ops.mosaic import MixGroupStep, MosaicTile
from feedline.ops.move_targets import MoveObjects, require_movable
from feedline.ops.object_dicts import ToDictsStep
from feedline.ops.objects import InstanceMap, ObjectStep, SanitizeBoundingBoxes, WithoutMasks
from feedline.ops.python import JointLambda, Lambda
from feedline.ops.resizing import (
    UNKNOWN_RANGE_MESSAGE,
    YOLO_GREY,
    BatchChoice,
    Letterbox,
    unwrap_batch_choice,
)
from feedline.ops.step import Step
from feedline.ops.targets import InstanceNumbers, Matrix, Objects
from feedline.ops.transform import BatchedStep

INSTANCE_MAP = "instance_map"
_IMAGE = ("image",)


class TargetedPipeline(NamedTuple):
    """A pipeline, and which of its columns are attached to the image as targets."""

    pipeline: Pipeline
    targets: AttachedTargets


def map_steps(
    before: TargetedPipeline, steps: Sequence[Step], inputs: Sequence[str], outputs: Sequence[str]
) -> TargetedPipeline:
    """Add steps on some columns, and on the image's targets whatever makes them follow."""
    specs = {name: before.pipeline.columns[name] for name in inputs}
    target_checks.check_takes_objects(steps, specs)
    on_objects = any(isinstance(spec, ObjectsSpec) for spec in specs.values())
    if on_objects and inputs != outputs and len({step.runs_python for step in steps}) > 1:
        raise DataError(f"{steps[-1].id.title}: with output_columns, give functions a map of their own")
    has_targets = bool(before.targets) and tuple(inputs) == tuple(outputs) == _IMAGE
    for run in _split_runs(steps, on_objects, has_targets):
        if isinstance(run[0], ObjectStep) and isinstance(run[0].op, InstanceMap):
            if inputs != outputs and len(steps) > 1:
                raise DataError(f"{run[0].id.title}: with output_columns, give it a map of its own")
            before = _add_instance_map(before, run[0], inputs, outputs)
        elif _reaches_targets(run[0], has_targets):
            before = before._replace(pipeline=_map_with_targets(before, run[0]))
        else:
            before = before._replace(pipeline=_map_run(before, run, inputs, outputs))
    return before


def _reaches_targets(step: Step, has_targets: bool) -> bool:
    """Whether a step is, or holds, one that makes the image and its targets anew together."""
    return has_partners(step) or (has_targets and takes_targets(step))


def _split_runs(steps: Sequence[Step], on_objects: bool, has_targets: bool) -> Iterator[list[Step]]:
    """Split steps into runs that become one node a column. A run looks at one kind of target at most.

    Functions take objects as dicts, and so share no run with built-in steps on objects.
    """
    run: list[Step] = []
    for step in steps:
        is_alone = _reaches_targets(step, has_targets) or isinstance(step.op, InstanceMap)
        changes_form = on_objects and run and run[-1].runs_python != step.runs_python
        if run and (
            is_alone
            or changes_form
            or len(list_reference_kinds(step).union(*map(list_reference_kinds, run))) > 1
        ):
            yield run
            run = []
        if is_alone:
            yield [step]
        else:
            run.append(step)
    if run:
        yield run


def _map_run(
    before: TargetedPipeline, steps: Sequence[Step], inputs: Sequence[str], outputs: Sequence[str]
) -> Pipeline:
    base = undo_default_decoding(steps, before.pipeline, inputs)
    is_users = any(step.runs_python for step in steps)
    inferred = infer_steps(objects_to_dicts(base, inputs, steps[0].id) if is_users else base, steps, inputs)
    if len(inferred[-1].outputs) != len(outputs):
        raise DataError(
            f"{inferred[-1].id.title}: it gives {len(inferred[-1].outputs)} column(s), but there are "
            f"{len(outputs)} name(s) for them: {format_list(outputs)}. Name each one in output_columns"
        )
    _check_visibility(before.pipeline, inferred, inputs, before.targets)
    inferred = _scale_grey_borders(before.pipeline, inputs[0], inferred)
    for attached in before.targets.values():
        if isinstance(attached.target, InstanceNumbers) and "image" not in inputs:
            follow_steps([step for step in inferred if isinstance(step, ObjectStep)], attached)
    with_targets, after = targets.move_targets(before.pipeline, inferred, inputs, outputs, before.targets)
    if not (input_steps := _drop_object_steps(inferred) if "image" in inputs else inferred):
        return with_targets
    ready = with_targets.with_slots({name: base.slots[name] for name in inputs})
    if is_users:
        ready = objects_to_dicts(ready, inputs, steps[0].id)
    # An input that is not also an output keeps its value from before it was decoded or made into dicts.
    pipeline = Pipeline(ready.source, ready.nodes, with_targets.slots).map_slots(
        [ready.slots[name] for name in inputs], input_steps, outputs, after
    )
    remade = [
        name
        for name in outputs
        if isinstance(base.columns.get(name), ObjectsSpec)
        and not isinstance(pipeline.columns[name], ObjectsSpec)
        if name in before.targets or pipeline.columns[name] == DICTS
    ]
    for name in remade:
        pipeline = targets.reattach_objects(before.pipeline, pipeline, name, steps[-1].id)
        _check_remade(pipeline, name, before.targets, steps[-1])
    if inputs == outputs and len(inputs) == 1:
        return pipeline
    changed = {name: attached for name, attached in before.targets.items() if {name, "image"} & {*outputs}}
    return targets.recheck_targets(
        pipeline, {name: attached for name, attached in changed.items() if name not in remade}
    )


def _check_remade(pipeline: Pipeline, name: str, attached_targets: AttachedTargets, step: Step) -> None:
    for attached in attached_targets.values():
        if isinstance(attached.target, InstanceNumbers):
            raise DataError(
                f"{step.id.title}: it might leave {attached.name!r} behind. Put T.InstanceMap after it"
            )
        if attached.name == name and isinstance(attached.target, Objects):
            target_checks.check_flip_pairs(pipeline.columns[name], attached.target)


def _drop_object_steps(steps: Sequence[Step]) -> list[Step]:
    """Leave out the steps on objects, so that the image's steps fuse across them."""
    image_steps: list[Step] = []
    for step in steps:
        if isinstance(step, RoutedStep):
            branches = tuple(tuple(_drop_object_steps(branch)) for branch in step.branches)
            image_steps += [replace(step, branches=branches)] * any(branches)
        elif not isinstance(step, ObjectStep):
            image_steps.append(step)
    return image_steps


def _map_with_targets(before: TargetedPipeline, step: Step) -> Pipeline:
    """Add a step that `_reaches_targets`. Each branch of a container becomes a pipeline of its own."""
    if isinstance(step, RoutedStep) and not step.repeats:
        branches = [map_steps(before, branch, _IMAGE, _IMAGE).pipeline for branch in step.branches]
        covering = functools.partial(_cover_specs, step)
        columns = {
            name: functools.reduce(covering, (branch_pipeline.columns[name] for branch_pipeline in branches))
            for name in before.pipeline.columns
        }
        return Pipeline(Routed(step, branches, columns))
    if isinstance(step, MixGroupStep):
        return Pipeline(_wrap_in_mix(before, step))
    if not isinstance(step.op, JointLambda):
        raise DataError(
            f"{step.id.title}: it cannot hold a step that moves targets in Python. Put that after it"
        )
    for name in before.targets:
        if isinstance(spec := before.pipeline.columns[name], ObjectsSpec):
            require_movable(spec, name)
    function, names = (
        functools.partial(step.op.lambd, targets=dict(before.targets)),
        ("image", *before.targets),
    )
    vars(function)["random"] = step.op.random
    return _map_run(before, [replace(step, op=Lambda(function))], names, names)


def _wrap_in_mix(before: TargetedPipeline, step: MixGroupStep) -> Mixed:
    """Wrap the pipeline in a source that reads several rows for each sample."""
    pipeline, first, scales = before.pipeline, step.op._row_op, {"image": 1}
    for name, attached in before.targets.items():
        if isinstance(attached.target, InstanceNumbers) or (first and isinstance(attached.target, Matrix)):
            raise DataError(
                f"{step.id.title}: the target {name!r} cannot follow it. Drop that with keep first"
            )
        if not isinstance(attached.target, Matrix):
            scales[name] = attached.scale
    if first:
        pipeline = _map_run(before, [BatchedStep(step.id, first)], _IMAGE, _IMAGE)
    try:
        for name in scales:
            if isinstance(spec := pipeline.columns[name], ObjectsSpec):
                require_movable(spec, name)
        return Mixed(pipeline, step, scales)
    except DataError as error:
        raise DataError(f"{step.id.title}: {error}") from None


def _cover_specs(step: Step, first: Spec, second: Spec) -> Spec:
    if not (covering := unify_specs(first, second)):
        raise DataError(
            f"{step.id.title}: some samples would become {first} and others {second}, which cannot share "
            "a batch. Move the step that changes the dtype or layout out of the container"
        )
    return covering


def _add_instance_map(
    before: TargetedPipeline, step: ObjectStep, inputs: Sequence[str], outputs: Sequence[str]
) -> TargetedPipeline:
    assert isinstance(step.op, InstanceMap)
    pipeline, stride = before.pipeline, step.op.stride
    objects = find_reference_target(before.targets, "objects") if "image" in inputs else inputs[0]
    assert objects
    name = INSTANCE_MAP if inputs == outputs else outputs[0]
    if name in pipeline.columns or len(outputs) > 1:
        raise DataError(
            f"{step.id.title}: it adds one column, and {name!r} must be free. Name another in output_columns"
        )
    (inferred,) = infer_steps(pipeline, [step], [objects])
    image = pipeline.columns["image"]
    size = [side and -(-side // stride) for side in image_axes(image)[:2]] if image.shape else [None, None]
    pipeline = pipeline.map(
        [objects], [replace(inferred, outputs=(Spec(inferred.outputs[0].dtype, size),))], [name]
    )
    if inputs == outputs:
        dropping = infer_steps(pipeline, [replace(step, op=WithoutMasks())], [objects])
        pipeline = pipeline.map([objects], dropping, [objects])
    return TargetedPipeline(pipeline, {**before.targets, name: AttachedTarget(name, InstanceNumbers(stride))})


def _check_visibility(
    before: Pipeline, steps: Sequence[Step], inputs: Sequence[str], attached_targets: AttachedTargets
) -> None:
    """Refuse `min_visibility` after a function that has made the objects anew, and so forgotten what was cut off."""
    for step in (inner for outer in steps for inner in outer.iter_steps()):
        if isinstance(step.op, SanitizeBoundingBoxes) and step.op.min_visibility:
            names = attached_targets if "image" in inputs else inputs
            if any(_forgets_moves(_list_steps(before, name)) for name in names):
                raise DataError(
                    f"{step.id.title}: min_visibility cannot see what was cut off before a function made the "
                    "objects anew. Put it before that function"
                )


def _scale_grey_borders(before: Pipeline, name: str, steps: Sequence[Step]) -> list[Step]:
    """Scale each default grey border on floats as the pixels before it were scaled."""
    has_grey = any(_has_grey_border(inner) for step in steps for inner in step.iter_steps())
    return _scale_greys(_list_steps(before, name), steps) if has_grey else list(steps)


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
                    step, op=BatchChoice([replace(choice, fill=grey) for choice in cast(Any, op.transforms)])
                )
            else:
                step = replace(step, op=replace(op, fill=grey))
        scaled.append(step)
    return scaled


def _has_grey_border(step: Step) -> bool:
    op = unwrap_batch_choice(step.op)
    return (
        isinstance(op, Letterbox | MosaicTile) and op.fill == YOLO_GREY and step.inputs[0].dtype.kind == "f"
    )


def _find_grey(earlier: Sequence[Step], step: Step) -> tuple[float, ...]:
    """Return a pixel of 8-bit grey after the steps that have turned integers into floats and scaled them."""
    scaling: list[Step] = []
    for previous in reversed([inner for outer in earlier for inner in outer.iter_steps()]):
        if previous.runs_python and not isinstance(previous, Branching):
            break
        if isinstance(previous.op, Pointwise):
            scaling.insert(0, previous)
        if previous.inputs[0].dtype.kind != "f" and scaling and not isinstance(previous, Branching):
            if (spec := resize_spec(scaling[0].inputs[0], 1, 1)).dtype != np.uint8:
                break
            pixel = np.full([length or 1 for length in spec.shape], YOLO_GREY, spec.dtype)[None]
            for inner in scaling:
                pixel = cast(Pointwise, inner.op).apply(pixel, None, resize_spec(inner.inputs[0], 1, 1))
            return tuple(pixel.ravel().tolist())
    raise DataError(f"{step.id.title}: {UNKNOWN_RANGE_MESSAGE}")


def _list_steps(pipeline: Pipeline, name: str) -> list[Step]:
    steps = pipeline.lineage(name, 0).steps if len(pipeline) else ()
    return [inner for step in steps for inner in step.iter_steps()]


def _forgets_moves(steps: Sequence[Step]) -> bool:
    """Whether objects were made into dicts after a move whose losses no step had looked at."""
    unseen = False
    for step in steps:
        if unseen and isinstance(step, ToDictsStep):
            return True
        looks = isinstance(step.op, SanitizeBoundingBoxes) and step.op.min_visibility
        unseen = isinstance(step, MoveObjects) or (unseen and not looks)
    return False
