"""Which steps a target takes so that it follows its image, and which steps it cannot follow.

A target takes the image's geometric steps under the image's keys, and so gets the same moves. The columns share no
state, so each is fused, cached or dropped by itself. Only a crop that looks at a target passes on what it chose.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from feedline.core.errors import DataError, format_list
from feedline.core.spec import ObjectsSpec, Spec
from feedline.ops.arguments import get_fill
from feedline.ops.branching import RoutedStep
from feedline.ops.containers import SizeKeepingStep
from feedline.ops.conversion import ToDtype, TypeCast
from feedline.ops.crops import RandomCrop
from feedline.ops.erasing import CoarseDropout
from feedline.ops.geometric import Geometric
from feedline.ops.mosaic import MixGroupStep
from feedline.ops.move_targets import (
    ChooseCrop,
    MoveMatrices,
    MoveObjects,
    MovePixels,
    SwapClasses,
    is_mirror,
)
from feedline.ops.objects import ObjectStep
from feedline.ops.policies import AugMix, Policy
from feedline.ops.python import JointLambda
from feedline.ops.step import Step, StepId
from feedline.ops.target_crops import TargetCrop
from feedline.ops.targets import Aligned, InstanceNumbers, Mask, Matrix, Objects, Target
from feedline.ops.transform import BatchedStep, Transform
from feedline.ops.value import Value

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_]")
_LETTER = re.compile(r"(?<![A-Za-z])[A-Za-z](?![A-Za-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


@dataclass(frozen=True)
class AttachedTarget:
    """A column that is attached to the image as a target."""

    name: str
    target: Target | InstanceNumbers
    scale: int = 1
    """How many times the image's size it is."""
    unmoved_fields: tuple[str, ...] = field(default=(), compare=False)
    """Fields of objects that seem to hold coordinates, which no step would move."""
    class_pairs: Sequence[tuple[int, int]] = field(default=(), compare=False)
    """Labels that a mirror swaps, going by the dataset's class names."""

    def describe(self, spec: Spec) -> Target | InstanceNumbers:
        """Return the target that would declare the column, now that it has this spec."""
        if isinstance(self.target, Objects) and isinstance(spec, ObjectsSpec):
            return replace(self.target, box_format=spec.box_format, normalized=spec.normalized)
        return self.target


AttachedTargets: TypeAlias = Mapping[str, AttachedTarget]


def follow_steps(steps: Sequence[Step], attached: AttachedTarget, *, chooses: bool = False) -> list[Step]:
    """Return a target's counterparts of the image's steps, or raise `DataError` if it cannot follow one.

    With `chooses`, this target decides the crops that look at its kind.
    """
    return [counterpart for step in steps for counterpart in _follow_step(step, attached, chooses)]


def _follow_step(step: Step, attached: AttachedTarget, chooses: bool) -> list[Step]:
    name, target = attached.name, attached.target
    step_id = replace(step.id, title=f"{step.id.title}, followed by {name!r}")
    if isinstance(step, RoutedStep):
        branches = tuple(tuple(follow_steps(branch, attached, chooses=chooses)) for branch in step.branches)
        return [replace(step, id=step_id, branches=branches)] if any(branches) else []
    if isinstance(target, InstanceNumbers):
        if has_moves(step) or (isinstance(step, ObjectStep) and step.op._removes_objects):
            raise DataError(f"{step.id.title}: it would leave {name!r} behind. Put T.InstanceMap after it")
    elif step.built_in and isinstance(step.op, ToDtype):
        return _follow_cast(step.op, step_id, target)
    elif step.built_in and isinstance(step.op, CoarseDropout) and isinstance(target, Mask):
        fill = get_fill("mask", step.op.fill)
        return [] if fill is None else [BatchedStep(step_id, replace(step.op, fill=fill))]
    elif isinstance(target, Objects) and isinstance(step, ObjectStep):
        return [step]
    elif has_moves(step):
        if attached.unmoved_fields:
            raise DataError(
                f"{step.id.title}: it would leave {format_list(attached.unmoved_fields)} of {name!r} "
                "behind, as only 'boxes', 'masks' and 'keypoints' follow the image. Name each entry that you "
                "want in the fields of Objects, as in fields={'boxes': 'boxes', 'keypoints': 'landmarks'}"
            )
        return [*_follow_moves(step.op, step_id, attached, chooses)]
    if _leaves_pixels(step):
        return []
    raise DataError(
        f"{step.id.title}: the target {name!r} cannot follow it. {_suggest_remedy(step, attached)}"
    )


def _follow_moves(op: Value, step_id: StepId, attached: AttachedTarget, chooses: bool) -> Iterator[Step]:
    name, target = attached.name, attached.target
    kind = {Mask: "mask", Objects: "objects"}.get(type(target))
    if chooses and kind and isinstance(op, RandomCrop | TargetCrop) and op._reference_kind == kind:
        fill = target.fill if isinstance(target, Mask) else None
        yield ChooseCrop(step_id, op, ignored_class=fill or -1)  # 0 is a class
    pairs = attached.class_pairs
    if isinstance(target, Mask) and target.flip_pairs is not None:
        pairs = target.flip_pairs
    if pairs and isinstance(target, Mask | Objects) and is_mirror(op):
        yield SwapClasses(step_id, op, name, pairs)
    if isinstance(target, Objects):
        yield MoveObjects(step_id, op, name, target.flip_pairs)
    elif isinstance(target, Matrix):
        yield MoveMatrices(step_id, op, name)
    else:
        yield BatchedStep(step_id, MovePixels(op, name, target, attached.scale))


def _follow_cast(op: ToDtype, step_id: StepId, target: Target) -> list[Step]:
    coordinate_dtypes = {op._get_dtype("boxes"), op._get_dtype("keypoints")}
    if isinstance(target, Objects) and coordinate_dtypes - {None, "float32"}:
        raise DataError(f'{step_id.title}: boxes and keypoints are always float32. Give "others": None')
    kind = {Mask: "mask", Aligned: "aligned"}.get(type(target))
    dtype = kind and op._get_dtype(kind)
    return [BatchedStep(step_id, TypeCast(dtype))] if dtype else []


def _suggest_remedy(step: Step, attached: AttachedTarget) -> str:
    name = attached.name
    if isinstance(step, SizeKeepingStep):
        return "It moves pixels, so leave keeps_geometry out"
    if not step.runs_python or len(list(step.iter_steps())) > 1:
        return f"Drop {name!r} with keep first, or use another step"
    otherwise = f"give it the targets too, as in map(function, ['image', {name!r}])"
    if isinstance(attached.target, Matrix):
        otherwise = f"drop {name!r} with keep"
    return f"If it moves no pixel, wrap it in fl.keeps_geometry. Otherwise {otherwise}"


def can_be_followed(step: Step) -> bool:
    """Whether it is known what a step does to the geometry."""
    if isinstance(step, RoutedStep):
        return all(can_be_followed(inner) for branch in step.branches for inner in branch)
    return has_moves(step) or _leaves_pixels(step)


def has_moves(step: Step) -> bool:
    """Whether a step describes its geometry as moves."""
    return step.built_in and isinstance(step.op, Geometric | Policy) and not isinstance(step.op, AugMix)


def moves_pixels(step: Step) -> bool:
    """Whether a step is, or holds, a built-in step that moves pixels."""
    return has_partners(step) or any(
        inner.built_in and (isinstance(inner.op, Policy) or not _keeps_geometry(inner))
        for inner in step.iter_steps()
    )


def has_mirror(step: Step) -> bool:
    """Whether a step is, or holds, a flip."""
    return any(is_mirror(inner.op) for inner in step.iter_steps())


def has_partners(step: Step) -> bool:
    """Whether a step is, or holds, one that makes a sample from several rows."""
    return any(isinstance(inner, MixGroupStep) for inner in step.iter_steps())


def takes_targets(step: Step) -> bool:
    """Whether a step is, or holds, a function that moves the targets itself."""
    return any(isinstance(inner.op, JointLambda) for inner in step.iter_steps())


def list_reference_kinds(step: Step) -> set[str]:
    """Return the kinds of target that decide where a step, or one that it holds, crops."""
    return {
        inner.op._reference_kind
        for inner in step.iter_steps()
        if isinstance(inner.op, Geometric) and inner.op._reference_kind
    }


def find_reference_target(targets: AttachedTargets, kind: str) -> str | None:
    """Return the name of the target that crops look at: the first "mask", or the first "objects"."""
    wanted = {"mask": Mask, "objects": Objects}.get(kind, ())
    return next((name for name, attached in targets.items() if isinstance(attached.target, wanted)), None)


def _keeps_geometry(step: Step) -> bool:
    return step.built_in and isinstance(step.op, Transform) and step.op._keeps_geometry


def _leaves_pixels(step: Step) -> bool:
    """Whether a step is known to leave every pixel where it is."""
    return not moves_pixels(step) and (
        _keeps_geometry(step) or isinstance(step, SizeKeepingStep | ObjectStep)
    )


def find_twins(names: Sequence[str | int]) -> list[int]:
    """Return, for each name, the index of the one with left and right exchanged: its own if it has no side, else -1."""
    phrases = [tuple(word.lower() for word in _WORD.findall(str(name))) for name in names]
    indices = {phrase: index for index, phrase in enumerate(phrases)}
    mirrored = (tuple(_OTHER_SIDE.get(word, word) for word in phrase) for phrase in phrases)
    return [index if twin == phrases[index] else indices.get(twin, -1) for index, twin in enumerate(mirrored)]


def find_class_pairs(names: Sequence[str] | None) -> tuple[tuple[int, int], ...]:
    """Return the labels of classes such as `left_arm` and `right_arm`. Beside an "M", an "L" is only a letter."""
    names = names or ()
    twins = find_twins(names)
    lettered = {_LETTER.sub("?", name) for name in names if not set(_LETTER.findall(name)) <= set("lLrR")}
    return tuple(
        (label, twin)
        for label, (name, twin) in enumerate(zip(names, twins, strict=True))
        if label < twin and twins[twin] == label and len(name) > 1 and _LETTER.sub("?", name) not in lettered
    )
