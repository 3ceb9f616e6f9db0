"""How objects follow their image. Each move is a matrix, after which they are clipped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from feedline import kernels
from feedline.batch.annotations import AREA, VISIBLE, Annotations, has_area, scale_areas
from feedline.batch.boxes import as_corners
from feedline.batch.buffers import Buffers
from feedline.batch.column import Column
from feedline.batch.draws import Draws
from feedline.batch.outlines import Outlines
from feedline.batch.samples import Samples
from feedline.core.errors import DataError
from feedline.core.spec import Array, ObjectsSpec
from feedline.steps.step import Example, Specs, Step
from feedline.targets.kinds import Objects
from feedline.targets.matrices import undoing
from feedline.transforms.geometry.base import Geometric
from feedline.transforms.geometry.crops import RandomIoUCrop
from feedline.transforms.geometry.frame import CropMove, DisplaceMove, Frame, PadMove, WarpMove
from feedline.transforms.geometry.plain import displacements, moved

_FITTED_AREA = "\0area"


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
            raise DataError(f"{self.place.title}: {error}") from None
        return replace(self, inputs=inputs, outputs=inputs)

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        objects = columns[0].values
        assert isinstance(objects, Annotations)
        with samples.blaming(self.place.title):
            self.op._move(frame := Frame(*objects.sizes.T.copy()), samples.draws(self.place.key))
        mirrored, pending = np.zeros(len(objects), bool), None
        height, width = objects.sizes.T
        for move in frame.moves:
            if isinstance(move, DisplaceMove):
                objects = _each_displaced(objects, move, samples.buffers)
                continue
            back = undoing(move, height, width, len(objects))
            pending, height, width = back if pending is None else pending @ back, move.height, move.width
            if isinstance(move, CropMove | WarpMove) or move is frame.moves[-1]:  # the others cut nothing off
                sizes = np.empty_like(objects.sizes)
                sizes[:, 0], sizes[:, 1] = height, width
                kernels.objects.moves.invert(pending, mirrored)
                objects, pending = objects.moved(pending, sizes), None
        return [Column(self._swapped(objects, mirrored))]

    def _require_followable(self, spec: ObjectsSpec) -> None:
        none = np.empty(0, np.int64)
        self.op._move(frame := Frame(none, none), Draws(0, none))
        if any(isinstance(move, PadMove) and move.mode in ("reflect", "symmetric") for move in frame.moves):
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
    if objects.outlines is not None and len(objects.boxes):
        masks = objects.as_dicts(buffers)[0]["masks"].transpose(1, 2, 0)
        masks = moved(masks[None], [replace(move, filter="nearest", fill=0)])[0]
        objects = replace(objects, outlines=Outlines.of_pixels(masks.transpose(2, 0, 1)))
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

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        objects = columns[0].values
        assert isinstance(objects, Annotations)
        windows, kept = self.op._windows(objects, samples.draws(self.place.key))
        samples.choices.setdefault(self.place.key, {}).update(
            zip(samples.positions.tolist(), windows, strict=True)
        )
        return [Column(objects.kept(kept))]
