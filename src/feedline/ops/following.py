"""How masks, aligned images, objects and matrices follow the moves of their image.

A draw depends only on the step's key, the position and the size, so the columns share no state, and each fuses,
is cached and is dropped by itself. The one exception is a crop that looks at a target, which says what it chose.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, image_sizes
from feedline.batch.context import BatchContext, Draws
from feedline.batch.objects import AREA, VISIBLE, Annotations, Polygons, as_corners, has_area, scale_areas
from feedline.core.errors import DataError, RowError, format_list
from feedline.core.spec import Array, ObjectsSpec, Spec
from feedline.ops.apply_moves import displacements, moved
from feedline.ops.arguments import pair
from feedline.ops.branching import RoutedStep
from feedline.ops.containers import SizeKeepingStep
from feedline.ops.conversion import ToDtype, TypeCast
from feedline.ops.crops import CenterCrop, RandomCrop, RandomIoUCrop
from feedline.ops.geometric import Geometric, RandomGeometric
from feedline.ops.image import Lengths
from feedline.ops.mosaic import PartnerStep
from feedline.ops.moves import (
    CropMove,
    DisplaceMove,
    FlipMove,
    Move,
    MoveBuilder,
    PadMove,
    ResizeMove,
    TransposeMove,
    WarpMove,
)
from feedline.ops.objects import ObjectStep
from feedline.ops.policies import AugMix, Policy
from feedline.ops.step import Example, Specs, Step, StepId
from feedline.ops.targets import Aligned, InstanceNumbers, Mask, Matrix, Objects, Target
from feedline.ops.transform import BatchedStep, Transform

MATRIX, WITH_SIZE = Spec(np.float32, (3, 3)), Spec(np.float64, (4, 3))
_UNMOVED = np.eye(3)[None]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_]")
_LETTER = re.compile(r"(?<![A-Za-z])[A-Za-z](?![A-Za-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}

_FITTED_AREA = "\0area"

_NO_FILL = -(2**40)


def with_sizes(matrices: Array, heights: Lengths, widths: Lengths) -> Array:
    rows = np.zeros((len(matrices), 4, 3))
    rows[:, :3], rows[:, 3, 0], rows[:, 3, 1] = matrices, heights, widths
    return rows


class WithoutSize(Transform):
    def spec(self, spec: Spec) -> Spec:
        return MATRIX

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return batch[:, :3].astype(np.float32)


class MatrixFollowing(Transform):
    """Multiplies each matrix by what undoes the moves of the image's step `op`."""

    op: Any
    follower: Any

    def __repr__(self) -> str:
        return f"{self.op!r} on {self.follower.name!r}"

    @property
    def random(self) -> bool:
        return bool(self.op.random)

    def spec(self, spec: Spec) -> Spec:
        self.apply(np.empty((0, 4, 3)), None, spec)
        return spec

    def draw(self, draws: Draws, spec: Spec) -> Draws:
        return draws

    def apply(self, batch: Array, drawn: Draws | None, spec: Spec) -> Array:
        matrices, (height, width, _) = batch[:, :3], batch[:, 3].T.astype(np.int64, order="C")
        self.op._move(builder := MoveBuilder(height, width), drawn or Draws(0, np.arange(len(batch))))
        for move in builder.moves:
            matrices = matrices @ undoing(move, height, width, len(batch))
            height, width = move.height, move.width
        return with_sizes(matrices, height, width)


def undoing(move: Move, height: Lengths, width: Lengths, count: int) -> Array:
    """From a place after the move to that place before it, when the image had this size."""
    back = _UNMOVED.repeat(count, axis=0)
    match move:
        case PadMove():
            back[:, 0, 2], back[:, 1, 2] = -move.left, -move.top
        case CropMove():
            back[:, 0, 2], back[:, 1, 2] = move.left, move.top
        case ResizeMove():
            back[:, 0, 0], back[:, 1, 1] = width / move.width, height / move.height
        case FlipMove():
            axis = int(move.vertical)
            back[:, axis, axis], back[:, axis, 2] = -1, height if move.vertical else width
        case TransposeMove():
            back[:, :2] = back[:, 1::-1].copy()
        case WarpMove():
            back.reshape(count, 9)[:, : move.matrices.shape[1]] = move.matrices
        case _:
            raise DataError("no matrix can undo it. Leave the step or the Matrix out")
    if isinstance(move, FlipMove | TransposeMove | WarpMove):
        return np.where(move.chosen[:, None, None], back, _UNMOVED)
    return back


def find_twins(names: Sequence[str | int]) -> list[int]:
    """For each name, the index of the one with left and right exchanged: its own if it has no side, else -1."""
    words = [tuple(word.lower() for word in _WORD.findall(str(name))) for name in names]
    indices = {each: index for index, each in enumerate(words)}
    others = (tuple(_OTHER_SIDE.get(word, word) for word in each) for each in words)
    return [index if other == words[index] else indices.get(other, -1) for index, other in enumerate(others)]


def find_class_pairs(names: Sequence[str] | None) -> tuple[tuple[int, int], ...]:
    """The labels of classes such as `left_arm` and `right_arm`. Beside an "M", an "L" is a letter and has no twin."""
    twins = find_twins(names or ())
    letters = {
        _LETTER.sub("?", name)
        for name in names or ()
        if any(each not in "lLrR" for each in _LETTER.findall(name))
    }
    return tuple(
        (label, twin)
        for label, (name, twin) in enumerate(zip(names or (), twins, strict=True))
        if label < twin and twins[twin] == label and len(name) > 1 and _LETTER.sub("?", name) not in letters
    )


@dataclass(frozen=True)
class SwappingStep(Step):
    """Exchanges pairs of classes, in a mask or in objects' labels, for the samples that the flip `op` mirrors."""

    op: Geometric
    pairs: Sequence[tuple[int, int]]

    @property
    def random(self) -> bool:
        return self.op.random

    def explain(self) -> list[str]:
        return [f"swapping left and right for {self.op!r}"]

    def infer(self, inputs: Specs, example: Example) -> Self:
        if not isinstance(inputs[0], ObjectsSpec) and inputs[0].dtype.kind not in "iu":
            raise DataError(f"{self.id.title}: it swaps classes, but the mask is {inputs[0]}. Cast it later")
        return replace(self, inputs=inputs, outputs=inputs)

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        (flip,) = self.op._moves(context.draws(self.id.key), 1, 1)
        assert isinstance(flip, FlipMove)
        with context.error_context(self.id.title):
            column = columns[0].load(context.buffers)
        if isinstance(objects := column.values, Annotations):
            if (labels := objects.fields.get("labels")) is None:
                return [column]
            swapped = np.where(flip.chosen[objects.owners], self._swap(labels), labels)
            return [Column(objects.with_fields({"labels": swapped}))]
        assert isinstance(column.values, list | np.ndarray)
        masks = zip(column.values, flip.chosen.tolist(), strict=True)
        return [
            Column([self._swap(mask) if is_mirrored else mask for mask, is_mirrored in masks], column.layout)
        ]

    def _swap(self, classes: Array) -> Array:
        swapped = classes.copy()
        for left, right in self.pairs:
            for old, new in (left, right), (right, left):
                if (where := classes == old).any():
                    swapped[where] = new
        return swapped


def fitted(stored: Annotations, target: Objects, sizes: Array, decoded: Array) -> Annotations:
    """In the pixels of images that have these `sizes`, and are `decoded` at those or reduced."""
    factors = (sizes if target.normalized else 1) / np.rint(sizes / decoded)
    is_new = VISIBLE not in stored.fields  # or else they are only checked again
    fields = {
        "boxes": as_corners(stored.boxes, target.box_format),
        VISIBLE: np.ones(len(stored.boxes), np.float32) if is_new else stored.fields[VISIBLE],
    }
    if has_area(
        stored
    ):  # which is in pixels however the boxes are stored, and takes no part in their overshoot
        shrinking = np.rint(sizes / decoded).prod(axis=1)[stored.owners]
        fields[_FITTED_AREA] = scale_areas(stored.fields[AREA], 1 / shrinking)
    objects = replace(stored, paths=()).with_fields(fields).moved(_scaling(factors), decoded)
    if has_area(stored):
        fields = dict(objects.fields)
        fields[AREA] = fields.pop(_FITTED_AREA)
        objects = replace(objects, fields=fields)
    return objects.with_fields({VISIBLE: np.ones(len(objects.boxes), np.float32)}) if is_new else objects


def _scaling(factors: Array) -> Array:
    matrices = np.zeros((len(factors), 3, 3))
    matrices[:, 1, 1], matrices[:, 0, 0], matrices[:, 2, 2] = *factors.T, 1
    return matrices


def require_movable(spec: ObjectsSpec, name: str) -> None:
    if spec.box_format != "xyxy" or spec.normalized:
        raise DataError(
            f"{name!r} are {spec}, which no longer move. Put T.ConvertBoundingBoxFormat after this step"
        )


@dataclass(frozen=True)
class MovingStep(Step):
    """The moves of the image's step `op`, on the objects in the column `name`."""

    op: Any
    name: str
    flip_pairs: Sequence[tuple[int, int]] | None

    @property
    def random(self) -> bool:
        return bool(self.op.random)

    def explain(self) -> list[str]:
        return [f"objects: following {self.op!r}"]

    def infer(self, inputs: Specs, example: Example) -> Self:
        (spec,) = inputs
        assert isinstance(spec, ObjectsSpec)
        try:
            require_movable(spec, self.name)
            self._require_followable(spec)
        except DataError as error:
            raise DataError(f"{self.id.title}: {error}") from None
        return replace(self, inputs=inputs, outputs=inputs)

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        objects = columns[0].values
        assert isinstance(objects, Annotations)
        with context.error_context(self.id.title):
            self.op._move(builder := MoveBuilder(*objects.sizes.T.copy()), context.draws(self.id.key))
        mirrored, pending = np.zeros(len(objects), bool), None
        height, width = objects.sizes.T
        for move in builder.moves:
            if isinstance(move, DisplaceMove):
                objects = _each_displaced(objects, move, context.buffers)
                continue
            back = undoing(move, height, width, len(objects))
            pending, height, width = back if pending is None else pending @ back, move.height, move.width
            if (
                isinstance(move, CropMove | WarpMove) or move is builder.moves[-1]
            ):  # the others cut nothing off
                sizes = np.empty_like(objects.sizes)
                sizes[:, 0], sizes[:, 1] = height, width
                kernels.objects.invert(pending, mirrored)
                objects, pending = objects.moved(pending, sizes), None
        return [Column(self._swapped(objects, mirrored))]

    def _require_followable(self, spec: ObjectsSpec) -> None:
        none = np.empty(0, np.int64)
        self.op._move(builder := MoveBuilder(none, none), Draws(0, none))
        if any(isinstance(move, PadMove) and move.mode in ("reflect", "symmetric") for move in builder.moves):
            raise DataError(
                'its border would show objects that have no box. Pass padding_mode="constant" or "edge"'
            )
        if self._mirrors and "keypoints" in spec.fields and self.flip_pairs is None:
            raise DataError(
                "a mirror turns left hands into right ones, but the keypoints' pairs are unknown. "
                "Give the source or the Objects flip_pairs, such as [(1, 2), (3, 4)], or () if there are none"
            )

    @property
    def _mirrors(self) -> bool:
        return isinstance(self.op, Geometric) and self.op._mirrors

    def _swapped(self, objects: Annotations, mirrored: Array) -> Annotations:
        if not (self._mirrors and self.flip_pairs and "keypoints" in objects.fields):
            return objects
        points, (left, right) = objects.fields["keypoints"], np.array(self.flip_pairs).T
        order = np.arange(points.shape[1])
        order[left], order[right] = right, left
        swapped = np.where(mirrored[objects.owners, None, None], points[:, order], points)
        return objects.with_fields({"keypoints": swapped})


def _each_displaced(objects: Annotations, move: DisplaceMove, buffers: Buffers) -> Annotations:
    rows = range(len(objects))
    return Annotations.concatenated(
        [_displaced(objects.take(np.array([row])), move.of_sample(row), buffers) for row in rows]
    )


def _displaced(objects: Annotations, move: DisplaceMove, buffers: Buffers) -> Annotations:
    """Of one image. As in torchvision, a point goes against the field at the place where it was."""
    field = displacements(move)[0]

    def shifted(points: Array) -> Array:
        x, y = (points[..., axis].astype(np.int64).clip(0, field.shape[2 - axis] - 1) for axis in (0, 1))
        return np.asarray(points - np.moveaxis(field[:, y, x], 0, -1))

    corners = shifted(objects.boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]])
    fields = {"boxes": np.hstack([corners.min(axis=1), corners.max(axis=1)])}
    if (points := objects.fields.get("keypoints")) is not None:
        fields["keypoints"] = np.concatenate([shifted(points[..., :2]), points[..., 2:]], axis=2)
    if objects.polygons is not None and len(objects.boxes):
        masks = objects.as_dicts(buffers)[0]["masks"].transpose(1, 2, 0)
        masks = moved(masks[None], [replace(move, filter="nearest", fill=0)])[0]
        objects = replace(objects, polygons=Polygons.of_pixels(masks.transpose(2, 0, 1)))
    return objects.with_fields(fields).moved(np.eye(3)[None], objects.sizes)


@dataclass(frozen=True)
class WindowStep(Step):
    """Looks at the boxes, notes each window of a crop, and removes the objects whose centres it misses."""

    op: RandomIoUCrop

    @property
    def random(self) -> bool:
        return True

    def explain(self) -> list[str]:
        return [f"choosing the window of {self.op!r}"]

    def infer(self, inputs: Specs, example: Example) -> Self:
        return replace(self, inputs=inputs, outputs=inputs)

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        objects = columns[0].values
        assert isinstance(objects, Annotations)
        windows, kept = self.op._windows(objects, context.draws(self.id.key))
        context.choices.setdefault(self.id.key, {}).update(
            zip(context.positions.tolist(), windows, strict=True)
        )
        return [Column(objects.keep(kept))]


@dataclass(frozen=True)
class AttachedTarget:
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


AttachedTargets: TypeAlias = Mapping[str, AttachedTarget]


def guide_of(followers: AttachedTargets, kind: str) -> str | None:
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


def followed(steps: Sequence[Step], follower: AttachedTarget, *, chooses: bool = False) -> list[Step]:
    """What a target takes of the image's steps. One that `chooses` decides the crops that look at it."""
    return [each for step in steps for each in _followed(step, follower, chooses)]


def _followed(step: Step, follower: AttachedTarget, chooses: bool) -> list[Step]:
    op, place = step.op, replace(step.id, title=f"{step.id.title}, followed by {follower.name!r}")
    if isinstance(step, RoutedStep):
        branches = tuple(tuple(followed(branch, follower, chooses=chooses)) for branch in step.branches)
        return [replace(step, id=place, branches=branches)] if any(branches) else []
    if isinstance(follower.target, InstanceNumbers):
        if is_move(step) or (isinstance(step, ObjectStep) and step.op._removes):
            raise DataError(
                f"{step.id.title}: it would leave {follower.name!r} behind. Put T.InstanceMap after it"
            )
    elif step.built_in and isinstance(op, ToDtype):
        return _cast(op, place, follower)
    elif isinstance(follower.target, Objects):
        if isinstance(step, ObjectStep):
            return [step]
        if is_move(step):
            if follower.unmoved_fields:
                raise DataError(
                    f"{step.id.title}: it would leave {format_list(follower.unmoved_fields)} of {follower.name!r} "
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
        moving = BatchedStep(place, kind(op, follower))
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
    raise DataError(f"{step.id.title}: the target {follower.name!r} cannot follow it. {remedy}")


def _swapping(step_id: StepId, op: object, follower: AttachedTarget) -> list[Step]:
    """What a mirror does to the classes of a mask or of objects."""
    target = follower.target
    pairs = (
        target.flip_pairs
        if isinstance(target, Mask) and target.flip_pairs is not None
        else follower.class_pairs
    )
    if pairs and isinstance(target, Mask | Objects) and isinstance(op, Geometric) and op._mirrors:
        return [SwappingStep(step_id, op, pairs)]
    return []


def _cast(op: ToDtype, step_id: StepId, follower: AttachedTarget) -> list[Step]:
    others = {op._dtype_for("boxes"), op._dtype_for("keypoints")} - {None, "float32"}
    if others and isinstance(follower.target, Objects):
        raise DataError(f'{step_id.title}: boxes and keypoints are always float32. Give "others": None')
    kind = {Mask: "mask", Aligned: "aligned"}.get(type(follower.target))
    return [BatchedStep(step_id, TypeCast(dtype))] if kind and (dtype := op._dtype_for(kind)) else []


class FixedFollowing(Geometric):
    """The moves of the image's step `op`, with the filter, fill and scale of a `AttachedTarget`."""

    op: Any
    follower: Any

    def __repr__(self) -> str:
        return f"{self.op!r} on {self.follower.name!r}"

    @property
    def _looks_at(self) -> Literal["mask", "objects"] | None:
        return self.op._looks_at if isinstance(self.op, Geometric) else None

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        target, scale = self.follower.target, self.follower.scale
        is_mask = isinstance(target, Mask)
        fill = target.fill if target.fill is not None else 0 if target.values == "binary" else _NO_FILL
        image = MoveBuilder(
            builder.height // scale, builder.width // scale, "mask" if is_mask else "aligned", fill
        )
        self.op._move(image, draws)
        for move in image.moves:
            move = self._filled(move, builder)
            builder.add(_adapted(move, scale, "nearest" if is_mask else target.interpolation))

    def _filled(self, move: Move, builder: MoveBuilder) -> Move:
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
        elif np.any(grows := (move.height > builder.height) | (move.width > builder.width)):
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
                f"{self.id.title}: it counts classes in uint8 or uint16, not {inputs[0]}. Cast the mask later"
            )
        return replace(self, inputs=inputs, outputs=inputs)

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        with context.error_context(self.id.title):
            column = columns[0].load(context.buffers)
        builder, chosen = MoveBuilder(*image_sizes(column).T), context.choices.setdefault(self.id.key, {})
        corners: Array = np.array(self.op._attempts(builder, context.draws(self.id.key)))
        for move in builder.moves:
            assert isinstance(move, PadMove)
            corners[:, 0] -= move.top
            corners[:, 1] -= move.left
        masks: Any = column.values
        for row, position in enumerate(context.positions.tolist()):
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
