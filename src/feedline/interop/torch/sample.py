"""Running steps on one of torchvision's samples: any nest of images, `tv_tensors` and other values.

Masks, boxes and keypoints take the steps that a Dataset's targets would, under the image's keys.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from feedline.batch.annotations import Annotations
from feedline.batch.column import Column
from feedline.batch.samples import Samples
from feedline.batch.user_values import layout_of
from feedline.core.errors import DataError
from feedline.core.spec import Array, Layout
from feedline.interop.torch import held
from feedline.interop.torch.held import ROW, Boxes, Held, KeyPoints, Pixels
from feedline.interop.torch.tensors import as_tensor
from feedline.steps.branching import RoutedStep
from feedline.steps.python import PythonStep
from feedline.steps.step import Step, no_example, run_chain
from feedline.targets.following import Follower, followed, moves_pixels
from feedline.targets.kinds import Mask, Matrix, Objects
from feedline.targets.matrices import with_sizes
from feedline.transforms import objects
from feedline.transforms.colour.degrade import GaussianNoise
from feedline.transforms.conversion import PILToTensor, ToPIL, ToTensor
from feedline.transforms.geometry.resizing import Letterbox
from feedline.transforms.keypoints import ClampKeyPoints
from feedline.transforms.mixing import CutMix, MixUp
from feedline.transforms.tensors import ToDtype, ToImage, ToPureTensor

Kind = TypeVar("Kind", Pixels, Boxes, KeyPoints)

_TARGET_KEYS = ("boxes", "masks", "mask", "keypoints")


class Sample:
    def __init__(self, inputs: tuple[Any, ...], samples: Samples) -> None:
        self._inputs, self._samples = held.hold(inputs), samples

    @property
    def inputs(self) -> tuple[Any, ...]:
        """As the steps so far have left them."""
        return tuple(held.give_back(self._inputs))

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, RoutedStep):
                for choices in step.op._route(self._samples.draws(step.place.key), 0):
                    self.run(step.branches[int(choices[0])])
            elif isinstance(step, PythonStep):
                self._call(step)
            elif isinstance(step.op, ToPureTensor):
                self._inputs = held.hold(held.with_each(_pure, self.inputs))
            elif isinstance(step.op, MixUp | CutMix):
                self._mix(step, step.op)
            elif isinstance(step, objects.ObjectStep):
                self._edit_objects(step.op)
            else:
                self._transform(step)

    def _all(self, kind: type[Kind]) -> list[Kind]:
        return [value for _, value in held.leaves(self._inputs) if isinstance(value, kind)]

    def _call(self, step: PythonStep) -> None:
        given = self.inputs
        layouts = [layout_of(value) if held.is_picture(value) else None for value in given]
        if (result := step.caller(self._samples, layouts)(0, given)) is None:
            raise DataError(f"{step.place.title}: it returned None. Return the new sample")
        self._inputs = held.hold(result if isinstance(result, tuple) else (result,), step.op.layout)

    def _transform(self, step: Step) -> None:
        """Boxes and masks go first, as a crop may look at them."""
        if not any(isinstance(value, Held) for _, value in held.leaves(self._inputs)):
            raise DataError(f"{step.place.title}: there is no image among its inputs")
        if moves_pixels(step):
            self._require_all_can_follow(step)
        for number, boxes in enumerate(self._all(Boxes)):
            self._move_boxes(step, boxes, chooses=not number)
        for number, mask in enumerate(each for each in self._all(Pixels) if each.form == "Mask"):
            follower = Follower("masks", Mask(fill=_fill_of_masks(step.op)))
            self._repaint(followed([step], follower, chooses=not number), mask)
        for points in self._all(KeyPoints):
            self._move_points(step, points)
        for image in (each for each in self._all(Pixels) if each.form != "Mask"):
            self._edit_image(step, image)

    def _require_all_can_follow(self, step: Step) -> None:
        values = [*held.leaves(self._inputs)]
        sizes = {value.size for _, value in values if isinstance(value, Held)}
        if len(sizes) > 1:
            raise DataError(
                f"{step.place.title}: the image, its masks and each canvas_size must be one size, not {sorted(sizes)}"
            )
        for key, value in values:
            shape = tuple(value.shape) if isinstance(value, torch.Tensor | np.ndarray) else ()
            seems_boxes = not self._all(Boxes) and (key == "bbox" or shape[1:] == (4,))
            if seems_boxes or shape[-2:] in sizes or (shape and key in _TARGET_KEYS):
                raise DataError(
                    f"{step.place.title}: it would move the image, but not {repr(key) if key else 'another input'}, "
                    f"which is a plain {type(value).__name__}. Wrap that in one of torchvision.tv_tensors"
                )

    def _rows(self, positions: Array) -> Samples:
        """Rows at one position get the same draws."""
        return replace(self._samples, rows=positions, indices=positions, positions=positions)

    def _repaint(self, steps: Sequence[Step], pixels: Pixels) -> None:
        if not steps:
            return
        count = len(pixels.rows)
        rows = pixels.rows if count else np.zeros((1, *pixels.rows.shape[1:]), pixels.rows.dtype)
        samples = self._rows(np.arange(len(rows)) * isinstance(steps[0].op, GaussianNoise))
        column, *others = run_chain(steps, [Column(rows, pixels.layout)], samples)
        if others:
            raise DataError(f"{steps[0].place.title}: it gives several images, so call it on one image alone")
        pixels.rows, pixels.layout = self._dense(column)[:count], column.layout

    def _dense(self, column: Column) -> Array:
        return np.asarray(column.loaded(self._samples.buffers).values)

    def _edit_image(self, step: Step, image: Pixels) -> None:
        before: tuple[Any, Layout | None] = image.rows.dtype, image.layout
        self._repaint([step], image)
        converts = isinstance(step.op, ToTensor | PILToTensor | ToDtype)
        if isinstance(step.op, ToPIL):
            image.form = "PIL"
        elif isinstance(step.op, ToImage) and held.tv_tensors():
            image.form = "Image"
        elif image.form == "PIL" and (converts or before != (image.rows.dtype, image.layout)):
            image.rows = image.rows.transpose(0, 3, 1, 2) if image.layout == "HWC" else image.rows
            image.form, image.layout = "tensor", "CHW"
        elif image.form == "array" and converts:
            image.form = "tensor"

    def _move_boxes(self, step: Step, boxes: Boxes, *, chooses: bool) -> None:
        if isinstance(step.op, ToDtype):
            boxes.dtype = getattr(torch, step.op._dtype_for("boxes") or "", boxes.dtype)
            return
        for own in followed([step], Follower("boxes", Objects("xyxy")), chooses=chooses):
            own.infer((replace(boxes.objects, box_format="xyxy").spec,), no_example)  # which may refuse it
            moved = own.run([Column(boxes.objects)], self._samples)[0].values
            assert isinstance(moved, Annotations)
            boxes.objects = moved

    def _move_points(self, step: Step, points: KeyPoints) -> None:
        if isinstance(step.op, ToDtype):
            points.dtype = getattr(torch, step.op._dtype_for("keypoints") or "", points.dtype)
        elif steps := followed([step], Follower("keypoints", Matrix())):
            unmoved = Column(with_sizes(np.eye(3)[None], *points.size))
            (back,) = self._dense(run_chain(steps, [unmoved], self._samples)[0])
            # torchvision's count from the middle of the first pixel, and matrices from its corner.
            places = np.insert(points.points + 0.5, 2, 1, axis=-1) @ np.linalg.inv(back[:3]).T
            points.points = places[..., :2] / places[..., 2:] - 0.5
            points.size = int(back[3, 0]), int(back[3, 1])

    def _edit_objects(self, op: objects.ObjectOp) -> None:
        match op:
            case objects.SanitizeBoundingBoxes():
                self._sanitize_boxes(op)
            case objects.SanitizeKeyPoints():
                points = self._only(KeyPoints, op)
                inside = (points.points >= 0) & (points.points < points.size[::-1])
                kept = np.asarray(inside.all(axis=tuple(range(1, inside.ndim))))
                points.points = points.points[kept]
                self._keep_labels(op, kept)
            case ClampKeyPoints():
                for points in self._all(KeyPoints):
                    points.points = points.points.clip(0, np.subtract(points.size[::-1], 1))
            case objects.ClampBoundingBoxes():
                for boxes in self._all(Boxes):
                    boxes.objects = boxes.objects.moved(np.eye(3)[None], boxes.objects.sizes)
            case objects.SetClampingMode():
                for boxes in self._all(Boxes) if op.clamping_mode != "auto" else ():
                    boxes.clamping_mode = op.clamping_mode
            case objects.ConvertBoundingBoxFormat(normalize=False):
                for boxes in self._all(Boxes):
                    boxes.objects = op._apply(boxes.objects, self._samples.buffers)
            case _:
                raise ValueError(f"{op!r} acts on a Dataset's objects. Give it to map")

    def _only(self, kind: type[Kind], op: object) -> Kind:
        if len(found := self._all(kind)) != 1:
            name = "BoundingBoxes" if kind is Boxes else kind.__name__
            raise DataError(f"{op!r} needs one tv_tensors.{name} among its inputs, not {len(found)}")
        return found[0]

    def _sanitize_boxes(self, op: objects.SanitizeBoundingBoxes) -> None:
        boxes = self._only(Boxes, op)
        left = op._apply(boxes.objects, self._samples.buffers)
        kept = np.isin(np.arange(boxes.count), left.fields[ROW])
        self._keep_labels(op, kept)
        for mask in self._all(Pixels):
            if mask.form == "Mask" and mask.leading == (boxes.count,):
                mask.rows, mask.leading = mask.rows[kept], (len(left.boxes),)
        boxes.objects, boxes.count = left.with_fields({ROW: np.arange(len(left.boxes))}), len(left.boxes)

    def _keep_labels(self, op: Any, kept: Array) -> None:
        for labels in self._labels(op):
            if labels.shape[:1] != kept.shape:
                raise DataError(
                    f"{op!r}: there are {len(kept)} objects, but labels of shape {tuple(labels.shape)}"
                )
            self._swap(labels, labels[torch.from_numpy(kept)])

    def _swap(self, old: object, new: object) -> None:
        self._inputs = held.with_each(lambda value: new if value is old else value, self._inputs)

    def _labels(self, op: Any) -> list[torch.Tensor]:
        """What the step's `labels_getter` finds."""
        if op.labels_getter is None:
            return []
        getter = op.labels_getter if callable(op.labels_getter) else _default_labels
        found = getter(self._inputs if len(self._inputs) > 1 else self._inputs[0])
        labels = [value for _, value in held.leaves(found) if not isinstance(value, Held)]
        if found is None and callable(op.labels_getter):
            return []
        if not all(isinstance(each, torch.Tensor) for each in labels):
            raise DataError(
                f"{op!r} found no tensor of labels. Pass it second, or in a dict under 'labels', or see labels_getter"
            )
        return labels

    def _mix(self, step: Step, op: MixUp | CutMix) -> None:
        found, batches = self._labels(op), self._all(Pixels)
        if any([self._all(Boxes), self._all(KeyPoints), *(each.form == "Mask" for each in batches)]):
            raise DataError(f"{op!r} mixes images and labels. Masks, boxes and keypoints cannot follow it")
        if len(found) != 1 or not batches or any(each.leading != found[0].shape[:1] for each in batches):
            raise DataError(f"{op!r} takes a batch of images, and one tensor with a label for each")
        (labels,) = found
        for images in batches:
            given = [Column(images.rows, images.layout), Column(held.array_of(labels))]
            images.rows, mixed = map(self._dense, step.run(given, self._rows(np.arange(len(labels)))))
        self._swap(labels, as_tensor(mixed).to(labels.device))


def _default_labels(inputs: Any) -> Any:
    """The second input, or the entry of a dict there that is named as labels are."""
    found = inputs[1] if isinstance(inputs, list | tuple) and len(inputs) > 1 else inputs
    if not isinstance(found, Mapping):
        return (
            inputs[2]
            if isinstance(found, Held) and isinstance(inputs, list | tuple) and inputs[2:]
            else found
        )
    names = sorted(
        (key for key in found if "label" in str(key).lower()), key=lambda key: key.lower() != "labels"
    )
    return found[names[0]] if names else None


def _fill_of_masks(op: object) -> int:
    """In torchvision one plain number is also the masks' fill."""
    fill = getattr(op, "fill", 0)
    return int(fill) if isinstance(fill, int | float) and not isinstance(op, Letterbox) else 0


def _pure(value: Any) -> Any:
    return value.as_subclass(torch.Tensor) if held.tv_kind(value) else value
