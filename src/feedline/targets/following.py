"""How a target follows its image: it takes the image's geometric steps under the image's keys.

A draw depends only on the step's key, the position and the size, so the columns share no state, and each fuses,
is cached and is dropped by itself. The one exception is a crop that looks at a target, which says what it chose.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from feedline import kernels
from feedline.batch.column import Column, image_sizes
from feedline.batch.draws import Draws
from feedline.batch.samples import Samples
from feedline.core.errors import DataError, RowError, listing
from feedline.core.spec import Array, ObjectsSpec, Spec
from feedline.steps.arguments import pair
from feedline.steps.branching import RoutedStep
from feedline.steps.step import Example, Place, Specs, Step
from feedline.steps.transform import Transform, VectorisedStep
from feedline.targets.kinds import Aligned, InstanceNumbers, Mask, Matrix, Objects, Target
from feedline.targets.matrices import MatrixFollowing
from feedline.targets.mirroring import SwappingStep
from feedline.targets.objects import MovingStep, WindowStep
from feedline.transforms.containers import SizeKeepingStep
from feedline.transforms.conversion import TypeCast
from feedline.transforms.geometry.base import Geometric, RandomGeometric
from feedline.transforms.geometry.crops import CenterCrop, RandomCrop, RandomIoUCrop
from feedline.transforms.geometry.frame import DisplaceMove, Frame, Move, PadMove, WarpMove
from feedline.transforms.objects import ObjectStep
from feedline.transforms.partners.base import PartnerStep
from feedline.transforms.policies.torchvision import AugMix, Policy
from feedline.transforms.tensors import ToDtype

_NO_FILL = -(2**40)


@dataclass(frozen=True)
class Follower:
    """A column that is a target."""

    name: str
    target: Target | InstanceNumbers
    scale: int = 1
    """How many times the image's size it is."""
    unmoved_fields: tuple[str, ...] = field(default=(), compare=False)
    """Fields of objects that seem to hold places, which no step would move."""
    class_pairs: Sequence[tuple[int, int]] = field(default=(), compare=False)
    """Labels that a mirror swaps, by the dataset's names for them."""

    def describing(self, spec: Spec) -> Target | InstanceNumbers:
        """What would declare the column as it now is."""
        if isinstance(self.target, Objects) and isinstance(spec, ObjectsSpec):
            return replace(self.target, box_format=spec.box_format, normalized=spec.normalized)
        return self.target


Followers: TypeAlias = Mapping[str, Follower]


def guide_of(followers: Followers, kind: str) -> str | None:
    """The mask or the objects that crops look at."""
    wanted = Mask if kind == "mask" else Objects
    return next((name for name, each in followers.items() if isinstance(each.target, wanted)), None)


def moves_pixels(step: Step) -> bool:
    """Whether it is, or holds, a built-in step that does."""
    return has_partners(step) or any(
        each.built_in and (isinstance(each.op, Policy) or not _keeps_geometry(each)) for each in step.within()
    )


def mirrors(step: Step) -> bool:
    """Whether it is, or holds, a flip."""
    return any(isinstance(each.op, Geometric) and each.op._mirrors for each in step.within())


def looked_at(step: Step) -> set[str]:
    """The kinds of target that decide where it, or a step that it holds, crops."""
    return {kind for each in step.within() if isinstance(each.op, Geometric) and (kind := each.op._looks_at)}


def has_partners(step: Step) -> bool:
    return any(isinstance(each, PartnerStep) for each in step.within())


def _keeps_geometry(step: Step) -> bool:
    return step.built_in and isinstance(step.op, Transform) and step.op._keeps_geometry


def is_move(step: Step) -> bool:
    """Whether it says its moves to a frame."""
    return step.built_in and isinstance(step.op, Geometric | Policy) and not isinstance(step.op, AugMix)


def _stays(step: Step) -> bool:
    return not moves_pixels(step) and (
        _keeps_geometry(step) or isinstance(step, SizeKeepingStep | ObjectStep)
    )


def can_be_followed(step: Step) -> bool:
    if isinstance(step, RoutedStep):
        return all(can_be_followed(each) for branch in step.branches for each in branch)
    return is_move(step) or _stays(step)


def followed(steps: Sequence[Step], follower: Follower, *, chooses: bool = False) -> list[Step]:
    """What a target takes of the image's steps. One that `chooses` decides the crops that look at it."""
    return [each for step in steps for each in _followed(step, follower, chooses)]


def _followed(step: Step, follower: Follower, chooses: bool) -> list[Step]:
    op, place = step.op, replace(step.place, title=f"{step.place.title}, followed by {follower.name!r}")
    if isinstance(step, RoutedStep):
        branches = tuple(tuple(followed(branch, follower, chooses=chooses)) for branch in step.branches)
        return [replace(step, place=place, branches=branches)] if any(branches) else []
    if isinstance(follower.target, InstanceNumbers):
        if is_move(step) or (isinstance(step, ObjectStep) and step.op._removes):
            raise DataError(
                f"{step.place.title}: it would leave {follower.name!r} behind. Put T.InstanceMap after it"
            )
    elif step.built_in and isinstance(op, ToDtype):
        return _cast(op, place, follower)
    elif isinstance(follower.target, Objects):
        if isinstance(step, ObjectStep):
            return [step]
        if is_move(step):
            if follower.unmoved_fields:
                raise DataError(
                    f"{step.place.title}: it would leave {listing(follower.unmoved_fields)} of {follower.name!r} "
                    "behind, as only 'boxes', 'masks' and 'keypoints' follow the image. Name each entry that you "
                    "want in the fields of Objects, as in fields={'boxes': 'boxes', 'keypoints': 'landmarks'}"
                )
            looking = [WindowStep(place, op)] if chooses and isinstance(op, RandomIoUCrop) else []
            return [
                *looking,
                *_swapping(place, op, follower),
                MovingStep(place, op, follower.name, follower.target.flip_pairs),
            ]
    elif is_move(step):
        assert isinstance(op, Transform)
        kind = (
            MatrixFollowing
            if isinstance(follower.target, Matrix)
            else Following
            if op.random
            else FixedFollowing
        )
        moving = VectorisedStep(place, kind(op, follower))
        if chooses and isinstance(op, RandomCrop) and op._looks_at and isinstance(follower.target, Mask):
            return [_ChoosingStep(place, op, follower.target), moving]
        return [*_swapping(place, op, follower), moving]
    if _stays(step):
        return []
    remedy = f"Drop {follower.name!r} with keep first, or use another step"
    if isinstance(step, SizeKeepingStep):
        remedy = "It moves pixels, so leave keeps_geometry out"
    elif step.runs_python and len(list(step.within())) == 1:
        together = f"give it the targets too, as in map(function, ['image', {follower.name!r}])"
        otherwise = f"drop {follower.name!r} with keep" if isinstance(follower.target, Matrix) else together
        remedy = f"If it moves no pixel, wrap it in fl.keeps_geometry. Otherwise {otherwise}"
    raise DataError(f"{step.place.title}: the target {follower.name!r} cannot follow it. {remedy}")


def _swapping(place: Place, op: object, follower: Follower) -> list[Step]:
    """What a mirror does to the classes of a mask or of objects."""
    target = follower.target
    pairs = (
        target.flip_pairs
        if isinstance(target, Mask) and target.flip_pairs is not None
        else follower.class_pairs
    )
    if pairs and isinstance(target, Mask | Objects) and isinstance(op, Geometric) and op._mirrors:
        return [SwappingStep(place, op, pairs)]
    return []


def _cast(op: ToDtype, place: Place, follower: Follower) -> list[Step]:
    others = {op._dtype_for("boxes"), op._dtype_for("keypoints")} - {None, "float32"}
    if others and isinstance(follower.target, Objects):
        raise DataError(f'{place.title}: boxes and keypoints are always float32. Give "others": None')
    kind = {Mask: "mask", Aligned: "aligned"}.get(type(follower.target))
    return [VectorisedStep(place, TypeCast(dtype))] if kind and (dtype := op._dtype_for(kind)) else []


class FixedFollowing(Geometric):
    """The moves of the image's step `op`, with the filter, fill and scale of a `Follower`."""

    op: Any
    follower: Any

    def __repr__(self) -> str:
        return f"{self.op!r} on {self.follower.name!r}"

    @property
    def _looks_at(self) -> Literal["mask", "objects"] | None:
        return self.op._looks_at if isinstance(self.op, Geometric) else None

    def _move(self, frame: Frame, draws: Draws) -> None:
        target, scale = self.follower.target, self.follower.scale
        is_mask = isinstance(target, Mask)
        fill = target.fill if target.fill is not None else 0 if target.values == "binary" else _NO_FILL
        image = Frame(frame.height // scale, frame.width // scale, "mask" if is_mask else "aligned", fill)
        self.op._move(image, draws)
        for move in image.moves:
            move = self._filled(move, frame)
            frame.add(_adapted(move, scale, "nearest" if is_mask else target.interpolation))

    def _filled(self, move: Move, frame: Frame) -> Move:
        if vars(move).get("fill") != _NO_FILL:
            return move
        problem = (
            "it adds area, and the mask has no fill for that, since 0 is usually a class. "
            "Give the source or the Mask one, such as fill=255"
        )
        if isinstance(move, PadMove) and move.mode != "constant":
            pass
        elif not isinstance(self.op, CenterCrop):  # which pads only what is too small, and seldom meets that
            raise RowError(0, problem)
        elif np.any(grows := (move.height > frame.height) | (move.width > frame.width)):
            raise RowError(int(np.argmax(grows)), problem)
        changes: dict[str, Any] = {"fill": 0}
        return replace(move, **changes)


class Following(FixedFollowing, RandomGeometric):
    """The same for a step that draws."""


def _adapted(move: Move, scale: int, filter: str | None) -> Move:
    given = vars(move)
    changes: dict[str, Any] = {"filter": filter} if filter and "filter" in given else {}
    if isinstance(move, WarpMove | DisplaceMove) and filter == "lanczos":
        changes["filter"] = "bicubic"  # the sharpest that a warp has
    if scale > 1:
        changes |= {name: given[name] * scale for name in ("height", "width", "top", "left") if name in given}
        if isinstance(move, WarpMove):
            factors = np.array([1, 1, scale, 1, 1, scale, 1 / scale, 1 / scale])
            changes["matrices"] = move.matrices * factors[: move.matrices.shape[1]]
        if isinstance(move, DisplaceMove):
            changes["scale"] = scale
    return replace(move, **changes) if changes else move


@dataclass(frozen=True)
class _ChoosingStep(Step):
    """Looks at the masks, and notes the first of a crop's windows in which no class has too large a share."""

    op: RandomCrop
    mask: Mask

    @property
    def random(self) -> bool:
        return True

    def explain(self) -> list[str]:
        return [f"choosing the window of {self.op!r}"]

    def infer(self, inputs: Specs, example: Example) -> Self:
        if inputs[0].dtype not in (np.uint8, np.uint16) or len(inputs[0].shape) != 2:
            raise DataError(
                f"{self.place.title}: it counts classes in uint8 or uint16, not {inputs[0]}. Cast the mask later"
            )
        return replace(self, inputs=inputs, outputs=inputs)

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        with samples.blaming(self.place.title):
            column = columns[0].loaded(samples.buffers)
        frame, chosen = Frame(*image_sizes(column).T), samples.choices.setdefault(self.place.key, {})
        corners: Array = np.array(self.op._attempts(frame, samples.draws(self.place.key)))
        for move in frame.moves:
            assert isinstance(move, PadMove)
            corners[:, 0] -= move.top
            corners[:, 1] -= move.left
        masks: Any = column.values
        for row, position in enumerate(samples.positions.tolist()):
            chosen[position] = self._first_mixed(masks[row], corners[..., row].tolist())
        return [column]

    def _first_mixed(self, mask: Array, corners: Sequence[Sequence[int]]) -> int:
        (tall, wide), counts = pair(self.op.size), np.empty(256**mask.itemsize, np.int64)
        ignored = self.mask.fill or -1  # 0 is a class
        for attempt, (top, left) in enumerate(corners[:-1]):
            window = mask[max(top, 0) : max(top + tall, 0), max(left, 0) : max(left + wide, 0)]
            if kernels.masks.largest_share(window, ignored, counts) <= (self.op.max_class_share or 0):
                return attempt
        return len(corners) - 1
