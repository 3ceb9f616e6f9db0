"""Applying an image's moves to its targets: masks and aligned images, objects, and matrices."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, image_sizes
from feedline.batch.context import BatchContext, Draws
from feedline.batch.objects import Annotations, Polygons
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, ObjectsSpec, Spec
from feedline.ops.apply_moves import apply_moves, make_displacements
from feedline.ops.arguments import Filter, as_pair, get_fill, to_warp_filter
from feedline.ops.crops import CenterCrop, RandomCrop
from feedline.ops.geometric import Geometric, RandomGeometric, ReferenceKind
from feedline.ops.image import Lengths
from feedline.ops.moves import (
    Color,
    CropMove,
    DisplaceMove,
    FillingMove,
    FlipMove,
    Move,
    MoveBuilder,
    PadMove,
    ResizeMove,
    SamplingMove,
    TransposeMove,
    WarpMove,
    draw_moves,
    trace_moves,
)
from feedline.ops.step import Example, Specs, Step
from feedline.ops.target_crops import TargetCrop
from feedline.ops.targets import Mask
from feedline.ops.transform import Transform

MATRIX = Spec(np.float32, (3, 3))
SIZED_MATRIX = Spec(np.float64, (5, 3))
"""A `Matrix` target between steps. Row 3 has the image's size, and until a move row 4 has the original's."""

_IDENTITY = np.eye(3)[None]
_INVERSION_ROUNDS, _OUTLINE_POINTS = 8, 16
_OUTLINE = np.linspace(
    [[0, 0], [1, 0], [1, 1], [0, 1]],
    [[1, 0], [1, 1], [0, 1], [0, 0]],
    _OUTLINE_POINTS,
    False,
    dtype=np.float32,
    axis=1,
).reshape(-1, 2)
"""Points along each side of the unit square."""
_NOT_INVERTIBLE = "no matrix can undo it. Leave the step or the Matrix out"


class MovePixels(RandomGeometric):
    """The moves of the image's transform `op`, with the filter, fill and scale of a mask or an aligned image.

    As a geometric transform itself, it fuses and runs on a device as the image's does.
    """

    op: Any
    name: str
    target: Any
    scale: int

    def __repr__(self) -> str:
        return f"{self.op!r} on {self.name!r}"

    @property
    def random(self) -> bool:
        return bool(self.op.random)

    @property
    def _reference_kind(self) -> ReferenceKind | None:
        return self.op._reference_kind if isinstance(self.op, Geometric) else None

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        filter: Filter | None = "nearest" if isinstance(self.target, Mask) else self.target.interpolation
        for move in draw_moves(self.op, draws, builder.height // self.scale, builder.width // self.scale):
            changes = _scale_fields(move, self.scale) if self.scale > 1 else {}
            if filter and isinstance(move, ResizeMove):
                changes["filter"] = move.mask_filter if isinstance(self.target, Mask) else filter
            elif filter and isinstance(move, SamplingMove):
                changes["filter"] = to_warp_filter(filter)
            if isinstance(move, FillingMove):
                changes["fill"] = self._choose_fill(move, builder)
            builder.add(replace(move, **changes) if changes else move)

    def _choose_fill(self, move: FillingMove, builder: MoveBuilder) -> Color:
        """Return the transform's fill for this kind of target, or else the target's own."""
        fill = get_fill("mask" if isinstance(self.target, Mask) else "aligned", move.fill_argument)
        if fill is None:
            fill = self.target.fill
        if fill is not None:
            return fill
        if self.target.values == "binary" or move.mode != "constant":
            return 0
        row = 0
        if isinstance(self.op, CenterCrop):  # which pads only what is too small, and seldom meets that
            grows = (move.height > builder.height) | (move.width > builder.width)
            if not np.any(grows):
                return 0
            row = int(np.argmax(grows))
        raise RowError(
            row,
            "it adds area, and the mask has no fill for that, since 0 is usually a class. "
            "Give the source or the Mask one, such as fill=255",
        )


def _scale_fields(move: Move, scale: int) -> dict[str, Any]:
    """Return the fields that change when a move is applied to an image `scale` times as large."""
    fields: dict[str, Any] = {"height": move.height * scale, "width": move.width * scale}
    if isinstance(move, PadMove | CropMove):
        fields |= {"top": move.top * scale, "left": move.left * scale}
    elif isinstance(move, WarpMove):
        factors = np.array([1, 1, scale, 1, 1, scale, 1 / scale, 1 / scale])
        fields["matrices"] = move.matrices * factors[: move.matrices.shape[1]]
    elif isinstance(move, DisplaceMove):
        fields["scale"] = scale
    return fields


@dataclass(frozen=True)
class FollowingStep(Step):
    """Applies the moves of the image's transform `op` to one column that is not pixels. It shares that step's key."""

    op: Any
    name: str
    """Of the column."""

    @abstractmethod
    def apply(self, column: Column, moves: Sequence[Move], buffers: Buffers) -> Column: ...

    def check(self, spec: Spec, moves: Sequence[Move]) -> None:
        """Raise `DataError` if a column with this spec cannot follow such moves."""

    def get_sizes(self, column: Column) -> Array:
        """Return the height and width of each row's image."""
        return image_sizes(column)

    @property
    def random(self) -> bool:
        return bool(self.op.random)

    def explain(self) -> list[str]:
        return [f"{self.name}: following {self.op!r}"]

    def infer(self, inputs: Specs, example: Example) -> Self:
        try:
            self.check(inputs[0], trace_moves(self.op))
        except DataError as error:
            raise DataError(f"{self.id.title}: {error}") from None
        return replace(self, inputs=inputs, outputs=inputs)

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        with context.error_context(self.id.title):
            column = columns[0].load(context.buffers)
            heights, widths = self.get_sizes(column).T.copy()
            moves = draw_moves(self.op, context.draws(self.id.key), heights, widths)
            return [self.apply(column, moves, context.buffers)]


@dataclass(frozen=True)
class MoveObjects(FollowingStep):
    """Moves boxes, keypoints and polygons by a matrix, and clips them to the image after each move that cuts it."""

    flip_pairs: Sequence[tuple[int, int]] | None
    """The keypoints that a mirror swaps."""

    def check(self, spec: Spec, moves: Sequence[Move]) -> None:
        assert isinstance(spec, ObjectsSpec)
        require_movable(spec, self.name)
        if any(isinstance(move, FillingMove) and move.mode in ("reflect", "symmetric") for move in moves):
            raise DataError(
                'its border would show objects that have no box. Pass padding_mode="constant" or "edge", '
                "or give an Albumentations pipeline its bbox_params"
            )
        if is_mirror(self.op) and "keypoints" in spec.fields and self.flip_pairs is None:
            raise DataError(
                "a mirror turns left hands into right ones, but the keypoints' pairs are unknown. "
                "Give the source or the Objects flip_pairs, such as [(1, 2), (3, 4)], or () if there are none"
            )

    def apply(self, column: Column, moves: Sequence[Move], buffers: Buffers) -> Column:
        objects = column.values
        assert isinstance(objects, Annotations)
        mirrored, pending = np.zeros(len(objects), bool), None
        height, width = objects.sizes.T
        for move in moves:
            if isinstance(move, DisplaceMove):
                rows = range(len(objects))
                objects = Annotations.concat([_displace_row(objects, row, move, buffers) for row in rows])
                continue
            inverse = invert_move(move, height, width, len(objects))
            pending = inverse if pending is None else pending @ inverse
            height, width = move.height, move.width
            if isinstance(move, CropMove | WarpMove) or move is moves[-1]:  # the others cut nothing off
                sizes = np.empty_like(objects.sizes)
                sizes[:, 0], sizes[:, 1] = height, width
                kernels.objects.invert_matrices(pending, mirrored)
                objects, pending = objects.transform(pending, sizes), None
        if is_mirror(self.op) and self.flip_pairs and "keypoints" in objects.fields:
            points, (left, right) = objects.fields["keypoints"], np.array(self.flip_pairs).T
            order = np.arange(points.shape[1])
            order[left], order[right] = right, left
            swapped = np.where(mirrored[objects.owners, None, None], points[:, order], points)
            objects = objects.with_fields({"keypoints": swapped})
        return Column(objects)


def require_movable(spec: ObjectsSpec, name: str) -> None:
    """Raise `DataError` unless the boxes are corners in pixels."""
    if spec.box_format != "xyxy" or spec.normalized:
        raise DataError(
            f"{name!r} are {spec}, which no longer move. Put T.ConvertBoundingBoxFormat after this step"
        )


def is_mirror(op: object) -> bool:
    """Whether a transform may turn left hands into right ones."""
    return isinstance(op, Geometric) and op._can_mirror


def _displace_row(objects: Annotations, row: int, move: DisplaceMove, buffers: Buffers) -> Annotations:
    """Displace one image's objects.

    The field says where each pixel comes from, so where a point goes is found by iteration. torchvision stops after
    the first round, and looks only at a box's corners.
    """
    objects, move = objects.take(np.array([row])), move.take_one(row)
    if not len(objects.boxes):
        return objects
    field = make_displacements(move)[0]
    rounds, outline = (1, _OUTLINE[::_OUTLINE_POINTS]) if move.map is None else (_INVERSION_ROUNDS, _OUTLINE)

    def shift(points: Array) -> Array:
        moved = points
        for _ in range(rounds):
            x, y = (moved[..., axis].astype(np.int64).clip(0, field.shape[2 - axis] - 1) for axis in (0, 1))
            moved = points - np.moveaxis(field[:, y, x], 0, -1)
        return moved

    corners = shift(objects.boxes[:, None, :2] * (1 - outline) + objects.boxes[:, None, 2:] * outline)
    fields = {"boxes": np.hstack([corners.min(axis=1), corners.max(axis=1)])}
    if (points := objects.fields.get("keypoints")) is not None:
        fields["keypoints"] = np.concatenate([shift(points[..., :2]), points[..., 2:]], axis=2)
    if objects.polygons is not None:
        masks = objects.to_dicts(buffers)[0]["masks"].transpose(1, 2, 0)
        masks = apply_moves(masks[None], [replace(move, filter="nearest", fill=0)])[0]
        objects = replace(objects, polygons=Polygons.from_masks(masks.transpose(2, 0, 1)))
    return objects.with_fields(fields).transform(_IDENTITY.copy(), objects.sizes)


@dataclass(frozen=True)
class SwapClasses(FollowingStep):
    """Exchanges pairs of classes, in a mask or in objects' labels, for the samples that a flip mirrors."""

    pairs: Sequence[tuple[int, int]]

    def explain(self) -> list[str]:
        return [f"swapping left and right for {self.op!r}"]

    def check(self, spec: Spec, moves: Sequence[Move]) -> None:
        if not isinstance(spec, ObjectsSpec) and spec.dtype.kind not in "iu":
            raise DataError(f"it swaps classes, but the mask is {spec}. Cast it later")

    def apply(self, column: Column, moves: Sequence[Move], buffers: Buffers) -> Column:
        (flip,) = moves
        assert isinstance(flip, FlipMove | TransposeMove)
        if isinstance(objects := column.values, Annotations):
            if (labels := objects.fields.get("labels")) is None:
                return column
            swapped = np.where(flip.chosen[objects.owners], self._swap(labels), labels)
            return Column(objects.with_fields({"labels": swapped}))
        assert isinstance(column.values, list | np.ndarray)
        masks = zip(column.values, flip.chosen.tolist(), strict=True)
        return Column([self._swap(mask) if is_flipped else mask for mask, is_flipped in masks], column.layout)

    def _swap(self, classes: Array) -> Array:
        swapped = classes.copy()
        for left, right in self.pairs:
            for old, new in (left, right), (right, left):
                if (where := classes == old).any():
                    swapped[where] = new
        return swapped


class MoveMatrices(FollowingStep):
    """Multiplies each `SIZED_MATRIX` by the inverse of the moves, so that it still maps to the original image."""

    def check(self, spec: Spec, moves: Sequence[Move]) -> None:
        if any(isinstance(move, DisplaceMove) for move in moves):
            raise DataError(_NOT_INVERTIBLE)

    def get_sizes(self, column: Column) -> Array:
        return np.asarray(column.values)[:, 3, :2].astype(np.int64)

    def apply(self, column: Column, moves: Sequence[Move], buffers: Buffers) -> Column:
        matrices = np.asarray(column.values)[:, :3]
        height, width = self.get_sizes(column).T
        for move in moves:
            matrices = matrices @ invert_move(move, height, width, len(matrices))
            height, width = move.height, move.width
        return Column(attach_sizes(matrices, height, width), owned=True)


class DropSize(Transform):
    """Turns a `SIZED_MATRIX` into the `MATRIX` that users get."""

    def spec(self, spec: Spec) -> Spec:
        return MATRIX

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return batch[:, :3].astype(np.float32)


class OriginalSize(Transform):
    """Takes the original's height and width from a new `SIZED_MATRIX`."""

    def spec(self, spec: Spec) -> Spec:
        return Spec(np.int64, (2,))

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return batch[:, 4, :2].astype(np.int64)


def attach_sizes(matrices: Array, heights: Lengths, widths: Lengths) -> Array:
    """Return a `SIZED_MATRIX` for each 3 x 3 matrix."""
    rows = np.zeros((len(matrices), 5, 3))
    rows[:, :3], rows[:, 3, 0], rows[:, 3, 1] = matrices, heights, widths
    return rows


def invert_move(move: Move, height: Lengths, width: Lengths, count: int) -> Array:
    """Return the matrices that map a point after a move to the point before it, in images of this size."""
    inverse = _IDENTITY.repeat(count, axis=0)
    match move:
        case PadMove():
            inverse[:, 0, 2], inverse[:, 1, 2] = -move.left, -move.top
        case CropMove():
            inverse[:, 0, 2], inverse[:, 1, 2] = move.left, move.top
        case ResizeMove():
            inverse[:, 0, 0], inverse[:, 1, 1] = width / move.width, height / move.height
        case FlipMove():
            axis = int(move.vertical)
            inverse[:, axis, axis], inverse[:, axis, 2] = -1, height if move.vertical else width
        case TransposeMove():
            inverse[:, :2] = inverse[:, 1::-1].copy()
        case WarpMove():
            inverse.reshape(count, 9)[:, : move.matrices.shape[1]] = move.matrices
        case _:
            raise RowError(0, _NOT_INVERTIBLE)
    if isinstance(move, FlipMove | TransposeMove | WarpMove):
        return np.where(move.chosen[:, None, None], inverse, _IDENTITY)
    return inverse


@dataclass(frozen=True)
class ChooseCrop(Step):
    """Lets a target decide where the crop `op` lies, and notes that in `BatchContext.choices` for every column."""

    op: RandomCrop | TargetCrop
    ignored_class: int = -1

    @property
    def random(self) -> bool:
        return self.op.random

    def explain(self) -> list[str]:
        return [f"choosing the window of {self.op!r}"]

    def infer(self, inputs: Specs, example: Example) -> Self:
        (spec,) = inputs
        if isinstance(self.op, RandomCrop) and (
            spec.dtype not in (np.uint8, np.uint16) or len(spec.shape) != 2
        ):
            raise DataError(
                f"{self.id.title}: it counts classes in uint8 or uint16, not {spec}. Cast the mask later"
            )
        return replace(self, inputs=inputs, outputs=inputs)

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        with context.error_context(self.id.title):
            column = columns[0].load(context.buffers)
        draws = context.draws(self.id.key)
        if isinstance(self.op, RandomCrop):
            choices = self._choose_attempts(self.op, column, draws)
        else:
            with context.error_context(self.id.title):
                choices, column = self.op._choose_windows(column, draws)
        by_position = zip(context.positions.tolist(), choices, strict=True)
        context.choices.setdefault(self.id.key, {}).update(by_position)
        return [column]

    def _choose_attempts(self, crop: RandomCrop, column: Column, draws: Draws) -> Array:
        """Return each mask's first drawn window in which no class has too large a share, or else its last."""
        builder = MoveBuilder(*image_sizes(column).T)
        corners: Array = np.array(crop._draw_candidates(builder, draws))
        for move in builder.moves:
            assert isinstance(move, PadMove)
            corners[:, 0] -= move.top
            corners[:, 1] -= move.left
        masks: Any = column.values
        height, width = as_pair(crop.size)
        counts = np.empty(256 ** masks[0].itemsize, np.int64)
        attempts = np.full(len(masks), len(corners) - 1)
        for row, mask in enumerate(masks):
            for attempt, (top, left) in enumerate(corners[:-1, :, row].tolist()):
                window = mask[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
                if kernels.masks.measure_largest_class(window, self.ignored_class, counts) <= (
                    crop.max_class_share or 0
                ):
                    attempts[row] = attempt
                    break
        return attempts
