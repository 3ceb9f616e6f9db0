"""Calling a transform on tensors and `tv_tensors`, which come back as torchvision gives them.

Masks, boxes and keypoints take the steps that a Dataset's targets would, under the image's keys.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.objects import VISIBLE, Annotations, as_corners, in_format, starts_of
from feedline.batch.tensors import as_tensor
from feedline.batch.user_values import as_sample, is_pil, layout_of
from feedline.core.errors import DataError
from feedline.core.spec import Array, Layout, Spec, guess_layout, known_axes
from feedline.ops import objects
from feedline.ops.arguments import dtype_named
from feedline.ops.branching import Branching, RoutedStep
from feedline.ops.color import GaussianNoise
from feedline.ops.containers import Views
from feedline.ops.conversion import (
    PILToTensor,
    Rescale,
    ToDtype,
    ToImage,
    ToPIL,
    ToPureTensor,
    ToTensor,
    TypeCast,
)
from feedline.ops.decoding import Decode
from feedline.ops.following import AttachedTarget, followed, moves_pixels, with_sizes
from feedline.ops.mixing import CutMix, MixUp
from feedline.ops.objects import ClampKeyPoints
from feedline.ops.python import PythonStep
from feedline.ops.resizing import Letterbox
from feedline.ops.step import KeyAllocator, Operation, Step, called_on_columns, no_example, run_chain
from feedline.ops.targets import Mask, Matrix, Objects
from feedline.ops.transform import Transform

ROW = "row"
_MAX_COLOURS = 4

_TARGET_KEYS = ("boxes", "masks", "mask", "keypoints")


def tv_tensors() -> Any:
    """None until the user has imported torchvision."""
    return sys.modules.get("torchvision.tv_tensors")


def tv_kind(value: object) -> str | None:
    """The name of its class in `tv_tensors`."""
    if not (tv_tensors() and isinstance(value, tv_tensors().TVTensor)):
        return None
    return next(cls.__name__ for cls in type(value).__mro__ if cls.__module__.startswith("torchvision."))


def _is_branch(value: Any) -> bool:
    """A list of numbers is one value."""
    return isinstance(value, list | tuple) and not all(isinstance(each, int | float) for each in value)


def leaves(tree: Any, key: object = None) -> Iterator[tuple[object, Any]]:
    """Each value in nested dicts, lists and tuples, with the key that it is under."""
    if isinstance(tree, Mapping):
        yield from (leaf for name, each in tree.items() for leaf in leaves(each, name))
    elif _is_branch(tree):
        yield from (leaf for each in tree for leaf in leaves(each, key))
    else:
        yield key, tree


def with_each(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {name: with_each(function, each) for name, each in tree.items()}
    if _is_branch(tree):
        return getattr(tree, "_make", type(tree))(with_each(function, each) for each in tree)
    return function(tree)


def array_of(value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.asarray(as_sample(value))
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "The tensor requires a gradient, but none flows through feedline's transforms. Use torchvision's here, "
            "or detach the tensor"
        )
    plain = value.detach().as_subclass(torch.Tensor)
    if plain.dtype == torch.bfloat16:
        return plain.view(torch.int16).numpy(force=True).view(dtype_named("bfloat16"))
    return plain.numpy(force=True)


def layout_of_image(value: Any) -> Layout | None:
    """Of its last three axes. A tensor is CHW, unless only its last axis is short enough to be the channels."""
    if is_pil(value):
        return "HWC"
    if len(shape := tuple(value.shape[-3:])) < 3 or not isinstance(value, torch.Tensor):
        return guess_layout(shape)
    return "HWC" if not tv_kind(value) and shape[0] > _MAX_COLOURS >= shape[2] else "CHW"


@dataclass
class Pixels:
    """An image or a mask. Any leading axes are flattened into `rows`."""

    rows: Array
    leading: tuple[int, ...]
    layout: Layout | None
    form: Literal["array", "PIL", "tensor", "Image", "Mask"]
    device: Any
    source: Array

    @classmethod
    def of(cls, value: Any, stated: Layout | None) -> "Pixels":
        plain = "PIL" if is_pil(value) else "tensor" if isinstance(value, torch.Tensor) else "array"
        form: Any = tv_kind(value) or plain
        array, layout = array_of(value), None if form == "Mask" else layout_of_image(value)
        leading = array.shape[: -3 if layout else -2]
        rows = array.reshape(int(np.prod(leading)), *array.shape[len(leading) :])
        return cls(rows, leading, layout and (stated or layout), form, getattr(value, "device", "cpu"), array)

    @property
    def size(self) -> tuple[int, ...]:
        return known_axes(Spec(self.rows.dtype, self.rows.shape[1:], self.layout))[:2]

    def given_back(self) -> Any:
        array = self.rows.reshape(*self.leading, *self.rows.shape[1:])
        is_shared = np.may_share_memory(array, self.source) or not array.flags.writeable
        array = np.array(array, order="C", copy=is_shared or None)
        if self.form == "array":
            return array
        if self.form == "PIL":
            from PIL import Image

            if self.leading:
                raise DataError(
                    f"a PIL image is one image, but these are {self.leading}. Convert each in turn"
                )
            return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
        tensor = as_tensor(array).to(self.device)
        return tensor if self.form == "tensor" else getattr(tv_tensors(), self.form)(tensor)


@dataclass
class Boxes:
    """torchvision keeps a row for each box until it is sanitised, so one that has left the image becomes zeros."""

    objects: Annotations
    """Those that are left, each with its `ROW`."""
    count: int
    clamping_mode: str
    dtype: torch.dtype
    device: Any

    @classmethod
    def of(cls, value: Any) -> "Boxes":
        box_format, clamping_mode = value.format.name.lower(), getattr(value, "clamping_mode", "soft")
        if box_format not in ("xyxy", "xywh", "cxcywh") or not clamping_mode or value.ndim != 2:
            raise DataError(
                "BoundingBoxes must be upright, of shape (n, 4), and have a clamping_mode, not "
                f"{value.format.name} of shape {tuple(value.shape)} with {clamping_mode}. Use torchvision's steps"
            )
        corners, count = as_corners(array_of(value).astype(np.float32), box_format), len(value)
        fields = {"boxes": corners, VISIBLE: np.ones(count, np.float32), ROW: np.arange(count)}
        objects = Annotations(starts_of([count]), fields, np.array([value.canvas_size], np.int64))
        return cls(replace(objects, box_format=box_format), count, clamping_mode, value.dtype, value.device)

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.objects.sizes[0].tolist())

    def given_back(self) -> Any:
        boxes, box_format = np.zeros((self.count, 4), np.float32), self.objects.box_format
        boxes[self.objects.fields[ROW]] = in_format(self.objects.boxes, box_format)
        made = tv_tensors().BoundingBoxes(_places(boxes, self), format=box_format, canvas_size=self.size)
        made.clamping_mode = self.clamping_mode
        return made


@dataclass
class KeyPoints:
    """torchvision's have no visibility, and keep their places outside the image."""

    points: Array
    size: tuple[int, ...]
    dtype: torch.dtype
    device: Any

    def given_back(self) -> Any:
        return tv_tensors().KeyPoints(_places(self.points, self), canvas_size=self.size)


def _places(values: Array, like: Boxes | KeyPoints) -> torch.Tensor:
    rounded = values if like.dtype.is_floating_point else np.rint(values)
    return torch.tensor(rounded).to(like.device, like.dtype)


Held = Pixels | Boxes | KeyPoints


def is_picture(value: object) -> bool:
    return is_pil(value) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim >= 2)


def hold(tree: Any, layout: Layout | None = None) -> Any:
    """As in torchvision, a plain tensor is the image only where there is no other, and only the first."""
    values = [value for _, value in leaves(tree)]
    plain = [value for value in values if is_picture(value) and not is_pil(value) and not tv_kind(value)]
    has_image = any(is_pil(value) or tv_kind(value) == "Image" for value in values)
    first = [] if has_image else sorted(plain, key=lambda value: value.ndim < 3)[:1]

    def held(value: Any) -> Any:
        kind = tv_kind(value)
        if kind == "BoundingBoxes":
            return Boxes.of(value)
        if kind == "KeyPoints":
            points = array_of(value).astype(np.float64)
            return KeyPoints(points, tuple(value.canvas_size), value.dtype, value.device)
        if kind in ("Image", "Mask") or is_pil(value) or any(value is each for each in first):
            return Pixels.of(value, layout)
        if kind:
            raise DataError(f"feedline's transforms do not take a {type(value).__name__}. Use torchvision's")
        return value

    return with_each(held, tree)


def give_back(tree: Any) -> Any:
    return with_each(lambda value: value.given_back() if isinstance(value, Held) else value, tree)


Kind = TypeVar("Kind", Pixels, Boxes, KeyPoints)


class Sample:
    def __init__(self, inputs: tuple[Any, ...], context: BatchContext) -> None:
        self._inputs, self._context = hold(inputs), context

    @property
    def inputs(self) -> tuple[Any, ...]:
        """As the steps so far have left them."""
        return tuple(give_back(self._inputs))

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, RoutedStep):
                for choices in step.op._route(self._context.draws(step.id.key), 0):
                    self.run(step.branches[int(choices[0])])
            elif isinstance(step, PythonStep):
                self._call(step)
            elif isinstance(step.op, ToPureTensor):
                self._inputs = hold(with_each(_pure, self.inputs))
            elif isinstance(step.op, MixUp | CutMix):
                self._mix(step, step.op)
            elif isinstance(step, objects.ObjectStep):
                self._edit_objects(step.op)
            else:
                self._transform(step)

    def _all(self, kind: type[Kind]) -> list[Kind]:
        return [value for _, value in leaves(self._inputs) if isinstance(value, kind)]

    def _call(self, step: PythonStep) -> None:
        given = self.inputs
        layouts = [layout_of(value) if is_picture(value) else None for value in given]
        if (result := step.caller(self._context, layouts)(0, given)) is None:
            raise DataError(f"{step.id.title}: it returned None. Return the new sample")
        self._inputs = hold(result if isinstance(result, tuple) else (result,), step.op.layout)

    def _transform(self, step: Step) -> None:
        """Boxes and masks go first, as a crop may look at them."""
        if not any(isinstance(value, Held) for _, value in leaves(self._inputs)):
            raise DataError(f"{step.id.title}: there is no image among its inputs")
        if moves_pixels(step):
            self._require_all_can_follow(step)
        for number, boxes in enumerate(self._all(Boxes)):
            self._move_boxes(step, boxes, chooses=not number)
        for number, mask in enumerate(each for each in self._all(Pixels) if each.form == "Mask"):
            follower = AttachedTarget("masks", Mask(fill=_fill_of_masks(step.op)))
            self._repaint(followed([step], follower, chooses=not number), mask)
        for points in self._all(KeyPoints):
            self._move_points(step, points)
        for image in (each for each in self._all(Pixels) if each.form != "Mask"):
            self._edit_image(step, image)

    def _require_all_can_follow(self, step: Step) -> None:
        values = [*leaves(self._inputs)]
        sizes = {value.size for _, value in values if isinstance(value, Held)}
        if len(sizes) > 1:
            raise DataError(
                f"{step.id.title}: the image, its masks and each canvas_size must be one size, not {sorted(sizes)}"
            )
        for key, value in values:
            shape = tuple(value.shape) if isinstance(value, torch.Tensor | np.ndarray) else ()
            seems_boxes = not self._all(Boxes) and (key == "bbox" or shape[1:] == (4,))
            if seems_boxes or shape[-2:] in sizes or (shape and key in _TARGET_KEYS):
                raise DataError(
                    f"{step.id.title}: it would move the image, but not {repr(key) if key else 'another input'}, "
                    f"which is a plain {type(value).__name__}. Wrap that in one of torchvision.tv_tensors"
                )

    def _rows(self, positions: Array) -> BatchContext:
        """Rows at one position get the same draws."""
        return replace(self._context, rows=positions, indices=positions, positions=positions)

    def _repaint(self, steps: Sequence[Step], pixels: Pixels) -> None:
        if not steps:
            return
        count = len(pixels.rows)
        rows = pixels.rows if count else np.zeros((1, *pixels.rows.shape[1:]), pixels.rows.dtype)
        context = self._rows(np.arange(len(rows)) * isinstance(steps[0].op, GaussianNoise))
        column, *others = run_chain(steps, [Column(rows, pixels.layout)], context)
        if others:
            raise DataError(f"{steps[0].id.title}: it gives several images, so call it on one image alone")
        pixels.rows, pixels.layout = self._dense(column)[:count], column.layout

    def _dense(self, column: Column) -> Array:
        return np.asarray(column.load(self._context.buffers).values)

    def _edit_image(self, step: Step, image: Pixels) -> None:
        before: tuple[Any, Layout | None] = image.rows.dtype, image.layout
        self._repaint([step], image)
        converts = isinstance(step.op, ToTensor | PILToTensor | ToDtype)
        if isinstance(step.op, ToPIL):
            image.form = "PIL"
        elif isinstance(step.op, ToImage) and tv_tensors():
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
        for own in followed([step], AttachedTarget("boxes", Objects("xyxy")), chooses=chooses):
            own.infer((replace(boxes.objects, box_format="xyxy").spec,), no_example)  # which may refuse it
            moved = own.run([Column(boxes.objects)], self._context)[0].values
            assert isinstance(moved, Annotations)
            boxes.objects = moved

    def _move_points(self, step: Step, points: KeyPoints) -> None:
        if isinstance(step.op, ToDtype):
            points.dtype = getattr(torch, step.op._dtype_for("keypoints") or "", points.dtype)
        elif steps := followed([step], AttachedTarget("keypoints", Matrix())):
            unmoved = Column(with_sizes(np.eye(3)[None], *points.size))
            (back,) = self._dense(run_chain(steps, [unmoved], self._context)[0])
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
                    boxes.objects = op._apply(boxes.objects, self._context.buffers)
            case _:
                raise ValueError(f"{op!r} acts on a Dataset's objects. Give it to map")

    def _only(self, kind: type[Kind], op: object) -> Kind:
        if len(found := self._all(kind)) != 1:
            name = "BoundingBoxes" if kind is Boxes else kind.__name__
            raise DataError(f"{op!r} needs one tv_tensors.{name} among its inputs, not {len(found)}")
        return found[0]

    def _sanitize_boxes(self, op: objects.SanitizeBoundingBoxes) -> None:
        boxes = self._only(Boxes, op)
        left = op._apply(boxes.objects, self._context.buffers)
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
        self._inputs = with_each(lambda value: new if value is old else value, self._inputs)

    def _labels(self, op: Any) -> list[torch.Tensor]:
        """What the step's `labels_getter` finds."""
        if op.labels_getter is None:
            return []
        getter = op.labels_getter if callable(op.labels_getter) else _default_labels
        found = getter(self._inputs if len(self._inputs) > 1 else self._inputs[0])
        labels = [value for _, value in leaves(found) if not isinstance(value, Held)]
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
            given = [Column(images.rows, images.layout), Column(array_of(labels))]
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
    return value.as_subclass(torch.Tensor) if tv_kind(value) else value


def called(op: Operation, inputs: tuple[Any, ...], context: BatchContext) -> tuple[Any, ...]:
    tensors = [value for _, value in leaves(inputs) if isinstance(value, torch.Tensor)]
    steps = op._bind(KeyAllocator(given_batch=any(each.ndim == 4 for each in tensors)))
    within = [each for step in steps for each in step.within()]
    gives_tensors = bool(tensors) or any(
        isinstance(each.op, ToImage | ToDtype | ToPureTensor) for each in within
    )
    if _are_one_sample(inputs, within, gives_tensors):
        (sample := Sample(inputs, context)).run(steps)
        return sample.inputs
    layouts = [
        layout_of_image(each) if isinstance(each, torch.Tensor) and each.ndim == 3 else None
        for each in inputs
    ]
    results = called_on_columns(steps, inputs, context, layouts)
    device = tensors[0].device if tensors else "cpu"
    return tuple(
        as_tensor(each).to(device) if gives_tensors and _is_numbers(each) else each for each in results
    )


def _are_one_sample(inputs: tuple[Any, ...], steps: Sequence[Step], gives_tensors: bool) -> bool:
    """Whether they are an image and what goes with it, and not a column each, as for `Concatenate`."""
    values = [value for _, value in leaves(inputs)]
    ops = [step.op for step in steps if isinstance(step.op, Transform)]
    if any(op._across_batch for op in ops) or any(tv_kind(each) not in (None, "Image") for each in values):
        return True
    if any(isinstance(step.op, Views | Decode) for step in steps) or not all(
        op._column_by_column for op in ops
    ):
        return False
    if any(map(tv_kind, values)):
        return True
    if all(isinstance(op, TypeCast | Rescale) for op in ops):
        return False
    first, *others = [each for each in values if is_picture(each)] or [None]
    if first is None:
        return False
    if any(isinstance(each, Mapping) for each in inputs):
        return True
    if not all(
        isinstance(each, torch.Tensor) and each.shape[1:] == (4,) for each in others
    ):  # boxes, unwrapped
        return False
    begins_in_python = isinstance(next(step for step in steps if not isinstance(step, Branching)), PythonStep)
    return gives_tensors or (is_pil(first) and len(values) > 1 and not begins_in_python)


def _is_numbers(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "SUO"
