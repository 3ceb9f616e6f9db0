"""Refusing whatever would part a target from its image, unseen."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from feedline.core.errors import DataError, listing, suggestion
from feedline.core.spec import DICTS, ObjectsSpec, Spec, is_image, known_shape
from feedline.dataset.decoding import is_sources_decoding
from feedline.plan.partners import Partnered, step_with_partners
from feedline.plan.pipeline import Pipeline
from feedline.plan.source import Source
from feedline.steps.branching import Branching, RoutedStep
from feedline.steps.python import Lambda, PythonStep
from feedline.steps.step import Binder, Operation, Step
from feedline.steps.torchvision import adapted
from feedline.targets.fitting import FittingStep
from feedline.targets.following import Followers, can_be_followed, guide_of, looked_at, moves_pixels
from feedline.targets.kinds import Mask, Matrix, Objects, Target
from feedline.targets.matrices import MATRIX
from feedline.transforms.containers import KeepsGeometry, bind_all
from feedline.transforms.decoding import ENCODED, Decode
from feedline.transforms.objects import InstanceMap, ObjectStep
from feedline.transforms.partners.base import PartnerStep


def check_can_tie(pipeline: Pipeline, name: str, target: object) -> None:
    if not isinstance(target, Target):
        raise TypeError(
            f"with_targets: {name} must be one of fl.targets, as in fl.targets.Mask(), not {target!r:.80}"
        )
    image, spec = pipeline.columns.get("image"), pipeline.columns.get(name)
    if name == "image" or not image or not (image == ENCODED or is_image(image)):
        raise ValueError(
            f"Targets are tied to a column of images named 'image'. There are {listing(pipeline.columns)}. "
            "Make one with map(T.Decode(), column, 'image')"
        )
    if isinstance(target, Matrix) and spec not in (None, MATRIX):
        raise ValueError(
            f"Matrix adds a column, but there is already one named {name!r}. Choose another name"
        )
    if not isinstance(target, Matrix | Objects) and spec is None:
        raise ValueError(f"with_targets: there is no column {name!r}. {suggestion(name, pipeline.columns)}")


def check_flip_pairs(spec: Spec, target: Objects) -> None:
    assert isinstance(spec, ObjectsSpec)
    points = spec.fields.get("keypoints")
    if points and (last := max(map(max, target.flip_pairs or [(-1, -1)]))) >= (
        count := known_shape(points)[0]
    ):
        raise ValueError(f"flip_pairs names keypoint {last}, but an object has {count}, which count from 0")


def check_not_moved(pipeline: Pipeline, name: str) -> None:
    """The image has been through nothing that the column `name`, if there is one, would have had to follow."""
    if joining := step_with_partners(pipeline):
        raise ValueError(
            f"{name!r} would miss {joining.place.title}, which came first. Call with_targets before map"
        )
    own = [*steps_before(pipeline, name)]
    moved_by_hand = any(moves_pixels(step) and not step.random for step in own)
    last = (node := pipeline.maker_of("image")) and node.steps  # a target is fitted to a Decode that is alone
    for step in steps_before(pipeline, "image"):
        if any(step is each for each in own):  # one function made both
            continue
        is_unseen = step.runs_python and is_image(step.inputs[0]) and not can_be_followed(step)
        is_reframed = any(map(reframes, step.within())) and (step,) != last
        if is_unseen or is_reframed or (moves_pixels(step) and (step.random or not moved_by_hand)):
            unless = ". If it moves no pixel, wrap it in fl.keeps_geometry" * is_unseen
            raise ValueError(
                f"{name!r} would miss {step.place.title}, which came first. Call with_targets before map{unless}"
            )


def steps_before(source: Source, name: str) -> Iterator[Step]:
    """All that a column has been through, in any of its rows."""
    if name not in source.columns:
        return
    if isinstance(source, Partnered):
        yield from source.steps_on(name)
    if not isinstance(source, Pipeline):
        yield from (step for child in source.children for step in steps_before(child, name))
        return
    slot = source.slots[name]
    for node in reversed(source.nodes):
        if slot in node.outputs:
            yield from node.steps
            if isinstance(node.steps[0], FittingStep) and len(node.inputs) == 1:  # a new matrix
                return
            slot = node.input_for(slot)
    yield from steps_before(source.source, str(slot))


def reframes(step: Step) -> bool:
    """Whether it decodes to another size or another way up than the default does."""
    return isinstance(step.op, Decode) and bool(step.op.reduce or not step.op.apply_exif)


def bound(
    operations: Sequence[Operation],
    binder: Binder,
    inputs: Sequence[str],
    outputs: Sequence[str],
    followers: Followers,
) -> Sequence[Step]:
    """The steps of one `map`. Users' code on a target alone is held to its size."""
    steps = bind_all(operations, replace(binder, counts=binder.counts.copy()))
    changed = [name for name in inputs if name in followers and name in outputs]
    for step in steps:
        if problem := _problem(step, inputs, outputs, followers, changed):
            raise DataError(f"{step.place.title}: {problem}")
    is_alone = changed and tuple(inputs) == tuple(outputs) and "image" not in inputs
    has_objects = any(isinstance(followers[name].target, Objects) for name in changed)
    if is_alone and not has_objects and any(step.runs_python for step in steps):
        return KeepsGeometry(operations)._bind(binder)
    return bind_all(operations, binder)


def _problem(
    step: Step, inputs: Sequence[str], outputs: Sequence[str], followers: Followers, changed: Sequence[str]
) -> str | None:
    for kind in looked_at(step):
        if not ("image" in inputs and guide_of(followers, kind)):
            needs = "max_class_share needs a mask" if kind == "mask" else "it needs objects"
            return f"{needs}. Declare {'one' if kind == 'mask' else 'them'} with with_targets"
    if len(looked_at(step)) > 1:
        return "it holds a crop that looks at the mask, and one that looks at objects. Give each a container of its own"
    if problem := _misplaced(step, inputs, outputs, followers):
        return problem
    if changed and (moves_pixels(step) or any(map(reframes, step.within()))):
        return (
            f"{changed[0]!r} is a target, which keeps its shape and moves only with its image. Map geometry over "
            "'image' alone, and the target follows. For anything else, name other output_columns"
        )
    if (
        changed
        and "image" not in inputs
        and not can_be_followed(step)
        and any(map(_is_torchvisions, step.within()))
    ):
        return f"it might move {changed[0]!r} apart from its image. If it moves no pixel, wrap it in fl.keeps_geometry"
    masks = [name for name in changed if isinstance(followers[name].target, Mask)]
    if masks and "image" in inputs and any(each.built_in for each in step.within()):
        return f"it would treat the classes in {masks[0]!r} as pixels. Map it over 'image' alone"
    if followers and moves_pixels(step) and ("image" in inputs) != ("image" in outputs):
        return (
            f"{listing(followers)} can follow only steps from 'image' to 'image'. "
            "Leave the columns' names out, or drop the targets with keep first"
        )
    return None


def _misplaced(step: Step, inputs: Sequence[str], outputs: Sequence[str], followers: Followers) -> str | None:
    """Steps on objects, and those with partners, reach beyond the column that they are mapped over."""
    on_image = tuple(inputs) == tuple(outputs) == ("image",)
    objects = [name for name, each in followers.items() if isinstance(each.target, Objects)]
    for each in step.within():
        held = [
            inner
            for inner in each.within()
            if inner is not each and isinstance(inner, ObjectStep | PartnerStep)
        ]
        for inner in held:
            in_turn = isinstance(each, RoutedStep) and not (each.repeats and isinstance(inner, PartnerStep))
            if not in_turn or isinstance(inner.op, InstanceMap):
                return f"it cannot hold {inner.op!r}. Put that before or after it"
        if isinstance(each, PartnerStep) and not on_image:
            return "it makes the image and its targets anew, so leave the columns' names out"
        if isinstance(each, ObjectStep) and not (
            objects and (on_image or (len(inputs) == 1 and inputs[0] in objects))
        ):
            remedy = "Give it a map of its own" if objects else "Declare them with with_targets"
            return f"it needs objects, and 'image' or them as the only column. {remedy}"
    return None


def check_takes_objects(steps: Sequence[Step], inputs: Mapping[str, Spec]) -> None:
    """Users' functions do. So do our steps on objects, once those are declared, but not in one container with them."""
    names = [name for name, spec in inputs.items() if spec == DICTS or isinstance(spec, ObjectsSpec)]
    for step in steps if names else ():
        leaves = [each for each in step.within() if not isinstance(each, Branching)]
        if not any(all(isinstance(each, kind) for each in leaves) for kind in (PythonStep, ObjectStep)):
            raise DataError(
                f"{step.place.title}: it cannot take the objects in {names[0]!r}, as a function can. Give it a map "
                "of its own, with no columns named, and each function another"
            )


def _is_torchvisions(step: Step) -> bool:
    return isinstance(step.op, Lambda) and adapted(step.op.lambd) is not None


def _steps_of(pipeline: Pipeline, name: str) -> tuple[Step, ...]:
    return pipeline.lineage(name, 0).steps if len(pipeline) else ()


def was_decoded_by_source(pipeline: Pipeline, name: str) -> bool:
    """And has not been tied since."""
    steps = _steps_of(pipeline, name)
    return (
        bool(steps)
        and is_sources_decoding(steps[0])
        and not any(isinstance(step, FittingStep) for step in steps)
    )
