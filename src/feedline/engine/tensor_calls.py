"""Calling a transform on tensors and `tv_tensors`, which come back as torchvision would return them.

The inputs are unwrapped into NumPy, transformed, and wrapped again. Masks, boxes and keypoints take the steps that
a Dataset's targets would, with the image's random draws.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.objects import VISIBLE, Annotations, counts_to_starts, from_xyxy, to_xyxy
from feedline.batch.tensors import as_tensor
from feedline.batch.user_values import MAX_COLOR_CHANNELS, as_array, infer_layout, is_pil, to_pil
from feedline.core.errors import DataError
from feedline.core.spec import Array, Layout, Spec, guess_layout, known_axes
from feedline.engine.direct_calls import call_on_columns, run_steps
from feedline.ops import objects
from feedline.ops.branching import Branching, RoutedStep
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
from feedline.ops.following import AttachedTarget, follow_steps, moves_pixels
from feedline.ops.geometric import Geometric
from feedline.ops.image import Pointwise
from feedline.ops.mixing import CutMix, MixUp
from feedline.ops.move_targets import attach_sizes
from feedline.ops.noise import GaussianNoise
from feedline.ops.pixel_ops import PixelOp
from feedline.ops.python import PythonStep
from feedline.ops.resizing import Letterbox
from feedline.ops.step import KeyAllocator, Operation, Step, no_example, run_chain
from feedline.ops.targets import Mask, Matrix, Objects
from feedline.ops.transform import Transform

_ROW = "row"
"""The field in which each box carries its row in the input tensor."""
_RUN_ALONE = ToImage, ToPureTensor, GaussianNoise
"""These change the type of an image, or draw for each image of a batch."""
_TARGET_KEYS = ("boxes", "masks", "mask", "keypoints")


def call_with_tensors(op: Operation, inputs: tuple[Any, ...], context: BatchContext) -> tuple[Any, ...]:
    """Make a direct call in a program that has imported torch, where the inputs or the results may be tensors."""
    tensors = [value for _, value in _iter_leaves(inputs) if isinstance(value, torch.Tensor)]
    steps = op._bind(KeyAllocator(given_batch=any(tensor.ndim == 4 for tensor in tensors)))
    all_steps = [nested for step in steps for nested in step.iter_steps()]
    gives_tensors = bool(tensors) or any(
        isinstance(step.op, ToImage | ToDtype | ToPureTensor) for step in all_steps
    )
    if _is_one_sample(inputs, all_steps, gives_tensors):
        sample = _Sample(inputs, context)
        sample.run(steps)
        return sample.wrap()
    layouts = [
        guess_image_layout(value) if isinstance(value, torch.Tensor) and value.ndim == 3 else None
        for value in inputs
    ]
    results = call_on_columns(steps, inputs, context, layouts)
    device = tensors[0].device if tensors else "cpu"
    return tuple(
        as_tensor(result).to(device) if gives_tensors and _is_numeric_array(result) else result
        for result in results
    )


def _is_one_sample(inputs: tuple[Any, ...], steps: Sequence[Step], gives_tensors: bool) -> bool:
    """Whether the inputs are an image and its targets, and not one column each, as they are for `Concatenate`."""
    values = [value for _, value in _iter_leaves(inputs)]
    ops = [step.op for step in steps if isinstance(step.op, Transform)]
    tv_types = {_get_tv_type(value) for value in values} - {None}
    if any(op._across_batch for op in ops) or tv_types - {"Image"}:
        return True
    if any(isinstance(step.op, Views | Decode) for step in steps):
        return False
    if not all(op._column_by_column for op in ops):
        return False
    if tv_types:
        return True
    images = [value for value in values if _may_be_image(value)]
    if not images or all(isinstance(op, TypeCast | Rescale) for op in ops):
        return False
    if any(isinstance(value, Mapping) for value in inputs):
        return True
    others_are_boxes = all(
        isinstance(value, torch.Tensor) and value.shape[1:] == (4,) for value in images[1:]
    )
    if not others_are_boxes:
        return False
    first_step = next(step for step in steps if not isinstance(step, Branching))
    return gives_tensors or (is_pil(images[0]) and len(values) > 1 and not isinstance(first_step, PythonStep))


@dataclass
class _Pixels:
    """An unwrapped image or mask, or a batch of them."""

    rows: Array
    """The pixels, with any leading axes flattened into one."""
    leading_shape: tuple[int, ...]
    layout: Layout | None
    form: Literal["array", "PIL", "tensor", "Image", "Mask"]
    device: Any
    original: Array
    """The caller's memory, which the result must not share."""

    @classmethod
    def unwrap(cls, value: Any, stated_layout: Layout | None) -> "_Pixels":
        plain_form = "PIL" if is_pil(value) else "tensor" if isinstance(value, torch.Tensor) else "array"
        form: Any = _get_tv_type(value) or plain_form
        array = _to_array(value)
        layout = None if form == "Mask" else guess_image_layout(value)
        leading_shape = array.shape[: -3 if layout else -2]
        rows = array.reshape(int(np.prod(leading_shape)), *array.shape[len(leading_shape) :])
        layout = (stated_layout or layout) if layout else None
        return cls(rows, leading_shape, layout, form, getattr(value, "device", "cpu"), array)

    @property
    def size(self) -> tuple[int, ...]:
        return known_axes(Spec(self.rows.dtype, self.rows.shape[1:], self.layout))[:2]

    def wrap(self) -> Any:
        array = self.rows.reshape(*self.leading_shape, *self.rows.shape[1:])
        is_shared = np.may_share_memory(array, self.original) or not array.flags.writeable
        array = np.array(array, order="C", copy=is_shared or None)
        if self.form == "array":
            return array
        if self.form == "PIL":
            if self.leading_shape:
                raise DataError(
                    f"a PIL image is one image, but these are {self.leading_shape}. Convert each in turn"
                )
            return to_pil(array)
        tensor = as_tensor(array).to(self.device)
        return tensor if self.form == "tensor" else getattr(_get_tv_tensors(), self.form)(tensor)


@dataclass
class _Boxes:
    """Unwrapped `BoundingBoxes`. As in torchvision, a box that leaves the image keeps its row, as zeros."""

    objects: Annotations
    """The boxes that are still in the image, each with its `_ROW`."""
    count: int
    clamping_mode: str
    dtype: torch.dtype
    device: Any

    @classmethod
    def unwrap(cls, value: Any) -> "_Boxes":
        box_format, clamping_mode = value.format.name.lower(), getattr(value, "clamping_mode", "soft")
        if box_format not in ("xyxy", "xywh", "cxcywh") or not clamping_mode or value.ndim != 2:
            raise DataError(
                "BoundingBoxes must be upright, of shape (n, 4), and have a clamping_mode, not "
                f"{value.format.name} of shape {tuple(value.shape)} with {clamping_mode}. Use torchvision's steps"
            )
        count = len(value)
        corners = to_xyxy(_to_array(value).astype(np.float32), box_format)
        fields = {"boxes": corners, VISIBLE: np.ones(count, np.float32), _ROW: np.arange(count)}
        objects = Annotations(counts_to_starts([count]), fields, np.array([value.canvas_size], np.int64))
        return cls(replace(objects, box_format=box_format), count, clamping_mode, value.dtype, value.device)

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.objects.sizes[0].tolist())

    def wrap(self) -> Any:
        box_format = self.objects.box_format
        coordinates = np.zeros((self.count, 4), np.float32)
        coordinates[self.objects.fields[_ROW]] = from_xyxy(self.objects.boxes, box_format)
        tensor = _round_to_tensor(coordinates, self.dtype, self.device)
        boxes = _get_tv_tensors().BoundingBoxes(tensor, format=box_format, canvas_size=self.size)
        boxes.clamping_mode = self.clamping_mode
        return boxes


@dataclass
class _KeyPoints:
    """Unwrapped `KeyPoints`. torchvision's have no visibility, and keep their coordinates outside the image."""

    points: Array
    size: tuple[int, ...]
    dtype: torch.dtype
    device: Any

    @classmethod
    def unwrap(cls, value: Any) -> "_KeyPoints":
        return cls(_to_array(value).astype(np.float64), tuple(value.canvas_size), value.dtype, value.device)

    def wrap(self) -> Any:
        tensor = _round_to_tensor(self.points, self.dtype, self.device)
        return _get_tv_tensors().KeyPoints(tensor, canvas_size=self.size)


_Unwrapped = _Pixels | _Boxes | _KeyPoints
_UnwrappedT = TypeVar("_UnwrappedT", _Pixels, _Boxes, _KeyPoints)


class _Sample:
    """The inputs of a call, in their nested containers, as the steps so far have left them."""

    def __init__(self, inputs: tuple[Any, ...], context: BatchContext) -> None:
        self._tree, self._context = _unwrap_tree(inputs), context

    def wrap(self) -> tuple[Any, ...]:
        """Return the sample in torchvision's types again."""
        return tuple(
            _map_leaves(lambda value: value.wrap() if isinstance(value, _Unwrapped) else value, self._tree)
        )

    def run(self, steps: Sequence[Step]) -> None:
        for is_run, group in itertools.groupby(steps, self._can_join_run):
            if is_run:
                self._transform_images([*group])
            else:
                self._run_each(group)

    def _can_join_run(self, step: Step) -> bool:
        """Whether a step takes images that have no targets, and leaves their type, so that it can fuse with others."""
        values = [value for _, value in _iter_leaves(self._tree) if isinstance(value, _Unwrapped)]
        forms = {value.form if isinstance(value, _Pixels) else "target" for value in values}
        kinds = Geometric | PixelOp | Pointwise if forms <= {"tensor", "Image"} else Geometric | PixelOp
        return bool(forms and forms.isdisjoint({"target", "Mask"})) and all(
            isinstance(inner, RoutedStep)
            or (inner.built_in and isinstance(inner.op, kinds) and not isinstance(inner.op, _RUN_ALONE))
            for inner in step.iter_steps()
        )

    def _transform_images(self, steps: Sequence[Step]) -> None:
        if first_move := next(filter(moves_pixels, steps), None):
            self._check_targets_can_follow(first_move)
        for image in self._find_all(_Pixels):
            self._run_on_pixels(steps, image)

    def _run_each(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, RoutedStep):
                for choices in step.op._route(self._context.draws(step.id.key), 0):
                    self.run(step.branches[int(choices[0])])
            elif isinstance(step, PythonStep):
                self._call_function(step)
            elif isinstance(step.op, ToPureTensor):
                self._tree = _unwrap_tree(_map_leaves(_to_pure_tensor, self.wrap()))
            elif isinstance(step.op, MixUp | CutMix):
                self._mix(step, step.op)
            elif isinstance(step, objects.ObjectStep):
                self._edit_objects(step.op)
            else:
                self._transform(step)

    def _call_function(self, step: PythonStep) -> None:
        inputs = self.wrap()
        layouts = [infer_layout(value) if _may_be_image(value) else None for value in inputs]
        if (result := step.make_caller(self._context, layouts)(0, inputs)) is None:
            raise DataError(f"{step.id.title}: it returned None. Return the new sample")
        self._tree = _unwrap_tree(result if isinstance(result, tuple) else (result,), step.op.layout)

    def _transform(self, step: Step) -> None:
        """Apply a step to the image and its targets. Boxes and masks go first, as a crop may be chosen by them."""
        if not any(isinstance(value, _Unwrapped) for _, value in _iter_leaves(self._tree)):
            raise DataError(f"{step.id.title}: there is no image among its inputs")
        if moves_pixels(step):
            self._check_targets_can_follow(step)
        for index, boxes in enumerate(self._find_all(_Boxes)):
            self._move_boxes(step, boxes, chooses=index == 0)
        for index, mask in enumerate(self._find_masks()):
            target = AttachedTarget("masks", Mask(fill=_get_mask_fill(step.op)))
            self._run_on_pixels(follow_steps([step], target, chooses=index == 0), mask)
        for keypoints in self._find_all(_KeyPoints):
            self._move_keypoints(step, keypoints)
        for pixels in self._find_all(_Pixels):
            if pixels.form != "Mask":
                self._transform_image(step, pixels)

    def _check_targets_can_follow(self, step: Step) -> None:
        leaves = [*_iter_leaves(self._tree)]
        sizes = {value.size for _, value in leaves if isinstance(value, _Unwrapped)}
        if len(sizes) > 1:
            raise DataError(
                f"{step.id.title}: the image, its masks and each canvas_size must be one size, not {sorted(sizes)}"
            )
        for key, value in leaves:
            shape = tuple(value.shape) if isinstance(value, torch.Tensor | np.ndarray) else ()
            looks_like_boxes = not self._find_all(_Boxes) and (key == "bbox" or shape[1:] == (4,))
            if looks_like_boxes or shape[-2:] in sizes or (shape and key in _TARGET_KEYS):
                raise DataError(
                    f"{step.id.title}: it would move the image, but not {repr(key) if key else 'another input'}, "
                    f"which is a plain {type(value).__name__}. Wrap that in one of torchvision.tv_tensors"
                )

    def _transform_image(self, step: Step, image: _Pixels) -> None:
        before: tuple[Any, Layout | None] = image.rows.dtype, image.layout
        self._run_on_pixels([step], image)
        makes_tensor = isinstance(step.op, ToTensor | PILToTensor | ToDtype)
        if isinstance(step.op, ToPIL):
            image.form = "PIL"
        elif isinstance(step.op, ToImage) and _get_tv_tensors():
            image.form = "Image"
        elif image.form == "PIL" and (makes_tensor or before != (image.rows.dtype, image.layout)):
            image.rows = image.rows.transpose(0, 3, 1, 2) if image.layout == "HWC" else image.rows
            image.form, image.layout = "tensor", "CHW"
        elif image.form == "array" and makes_tensor:
            image.form = "tensor"

    def _run_on_pixels(self, steps: Sequence[Step], pixels: _Pixels) -> None:
        if not steps:
            return
        count = len(pixels.rows)
        rows = pixels.rows if count else np.zeros((1, *pixels.rows.shape[1:]), pixels.rows.dtype)
        # As in torchvision, the images of a batch share their draws, but not their noise.
        is_noise = isinstance(steps[0].op, GaussianNoise)
        context = self._make_context(np.arange(len(rows)) if is_noise else np.zeros(len(rows), np.int64))
        run = run_chain if pixels.form == "Mask" else run_steps  # a mask's steps are made anew for each call
        column, *extra_columns = run(steps, [Column(rows, pixels.layout)], context)
        if extra_columns:
            raise DataError(f"{steps[0].id.title}: it gives several images, so call it on one image alone")
        pixels.rows, pixels.layout = self._load(column)[:count], column.layout

    def _move_boxes(self, step: Step, boxes: _Boxes, *, chooses: bool) -> None:
        if isinstance(step.op, ToDtype):
            boxes.dtype = getattr(torch, step.op._get_dtype("boxes") or "", boxes.dtype)
            return
        for box_step in follow_steps([step], AttachedTarget("boxes", Objects("xyxy")), chooses=chooses):
            box_step.infer((replace(boxes.objects, box_format="xyxy").spec,), no_example)  # which may raise
            moved = box_step.run([Column(boxes.objects)], self._context)[0].values
            assert isinstance(moved, Annotations)
            boxes.objects = moved

    def _move_keypoints(self, step: Step, keypoints: _KeyPoints) -> None:
        if isinstance(step.op, ToDtype):
            keypoints.dtype = getattr(torch, step.op._get_dtype("keypoints") or "", keypoints.dtype)
        elif steps := follow_steps([step], AttachedTarget("keypoints", Matrix())):
            identity = Column(attach_sizes(np.eye(3)[None], *keypoints.size))
            (matrix,) = self._load(run_chain(steps, [identity], self._context)[0])
            # The first three rows map the result back to the input, and the fourth holds the new size.
            # torchvision's keypoints count from the middle of the first pixel, and matrices from its corner.
            homogeneous = np.insert(keypoints.points + 0.5, 2, 1, axis=-1) @ np.linalg.inv(matrix[:3]).T
            keypoints.points = homogeneous[..., :2] / homogeneous[..., 2:] - 0.5
            keypoints.size = int(matrix[3, 0]), int(matrix[3, 1])

    def _edit_objects(self, op: objects.ObjectOp) -> None:
        match op:
            case objects.SanitizeBoundingBoxes():
                self._sanitize_boxes(op)
            case objects.SanitizeKeyPoints():
                keypoints = self._find_one(_KeyPoints, "KeyPoints", op)
                inside = (keypoints.points >= 0) & (keypoints.points < keypoints.size[::-1])
                kept = np.asarray(inside.all(axis=tuple(range(1, inside.ndim))))
                keypoints.points = keypoints.points[kept]
                self._filter_labels(op, kept)
            case objects.ClampKeyPoints():
                for keypoints in self._find_all(_KeyPoints):
                    keypoints.points = keypoints.points.clip(0, np.subtract(keypoints.size[::-1], 1))
            case objects.ClampBoundingBoxes():
                for boxes in self._find_all(_Boxes):
                    boxes.objects = boxes.objects.transform(np.eye(3)[None], boxes.objects.sizes)
            case objects.SetClampingMode():
                if op.clamping_mode != "auto":
                    for boxes in self._find_all(_Boxes):
                        boxes.clamping_mode = op.clamping_mode
            case objects.ConvertBoundingBoxFormat(normalize=False):
                for boxes in self._find_all(_Boxes):
                    boxes.objects = op._apply(boxes.objects, self._context.buffers)
            case _:
                raise ValueError(f"{op!r} acts on a Dataset's objects. Give it to map")

    def _sanitize_boxes(self, op: objects.SanitizeBoundingBoxes) -> None:
        boxes = self._find_one(_Boxes, "BoundingBoxes", op)
        remaining = op._apply(boxes.objects, self._context.buffers)
        count = len(remaining.boxes)
        kept = np.isin(np.arange(boxes.count), remaining.fields[_ROW])
        self._filter_labels(op, kept)
        for mask in self._find_masks():
            if mask.leading_shape == (boxes.count,):
                mask.rows, mask.leading_shape = mask.rows[kept], (count,)
        boxes.objects, boxes.count = remaining.with_fields({_ROW: np.arange(count)}), count

    def _filter_labels(self, op: Any, kept: Array) -> None:
        for labels in self._find_labels(op):
            if labels.shape[:1] != kept.shape:
                raise DataError(
                    f"{op!r}: there are {len(kept)} objects, but labels of shape {tuple(labels.shape)}"
                )
            self._replace_leaf(labels, labels[torch.from_numpy(kept)])

    def _mix(self, step: Step, op: MixUp | CutMix) -> None:
        label_tensors, batches = self._find_labels(op), self._find_all(_Pixels)
        if any([self._find_all(_Boxes), self._find_all(_KeyPoints), self._find_masks()]):
            raise DataError(f"{op!r} mixes images and labels. Masks, boxes and keypoints cannot follow it")
        batch_shapes = {images.leading_shape for images in batches}
        if len(label_tensors) != 1 or batch_shapes != {tuple(label_tensors[0].shape[:1])}:
            raise DataError(f"{op!r} takes a batch of images, and one tensor with a label for each")
        (labels,) = label_tensors
        for images in batches:
            columns = [Column(images.rows, images.layout), Column(_to_array(labels))]
            context = self._make_context(np.arange(len(labels)))
            images.rows, mixed_labels = map(self._load, step.run(columns, context))
        self._replace_leaf(labels, as_tensor(mixed_labels).to(labels.device))

    def _find_all(self, kind: type[_UnwrappedT]) -> list[_UnwrappedT]:
        return [value for _, value in _iter_leaves(self._tree) if isinstance(value, kind)]

    def _find_one(self, kind: type[_UnwrappedT], tv_type: str, op: object) -> _UnwrappedT:
        if len(values := self._find_all(kind)) != 1:
            raise DataError(f"{op!r} needs one tv_tensors.{tv_type} among its inputs, not {len(values)}")
        return values[0]

    def _find_masks(self) -> list[_Pixels]:
        return [pixels for pixels in self._find_all(_Pixels) if pixels.form == "Mask"]

    def _find_labels(self, op: Any) -> list[torch.Tensor]:
        """Return the tensors that the step's `labels_getter` picks out."""
        if op.labels_getter is None:
            return []
        getter = op.labels_getter if callable(op.labels_getter) else _find_default_labels
        picked = getter(self._tree if len(self._tree) > 1 else self._tree[0])
        if picked is None and callable(op.labels_getter):
            return []
        labels = [value for _, value in _iter_leaves(picked) if not isinstance(value, _Unwrapped)]
        if not all(isinstance(value, torch.Tensor) for value in labels):
            raise DataError(
                f"{op!r} found no tensor of labels. Pass it second, or in a dict under 'labels', or see labels_getter"
            )
        return labels

    def _replace_leaf(self, old: object, new: object) -> None:
        self._tree = _map_leaves(lambda value: new if value is old else value, self._tree)

    def _make_context(self, positions: Array) -> BatchContext:
        """Return the context of a batch with these positions. Rows at one position get the same draws."""
        return replace(self._context, rows=positions, indices=positions, positions=positions)

    def _load(self, column: Column) -> Array:
        return np.asarray(column.load(self._context.buffers).values)


def _unwrap_tree(tree: Any, layout: Layout | None = None) -> Any:
    """Unwrap every image, mask, set of boxes and set of keypoints.

    As in torchvision, a plain tensor counts as the image only where there is no other, and then only the first does.
    """
    values = [value for _, value in _iter_leaves(tree)]
    has_image = any(is_pil(value) or _get_tv_type(value) == "Image" for value in values)
    candidates = (
        [] if has_image else [value for value in values if _may_be_image(value) and not _get_tv_type(value)]
    )
    plain_image = min(candidates, key=lambda value: value.ndim < 3, default=None)

    def unwrap(value: Any) -> Any:
        tv_type = _get_tv_type(value)
        if tv_type == "BoundingBoxes":
            return _Boxes.unwrap(value)
        if tv_type == "KeyPoints":
            return _KeyPoints.unwrap(value)
        if tv_type in ("Image", "Mask") or is_pil(value) or (candidates and value is plain_image):
            return _Pixels.unwrap(value, layout)
        if tv_type:
            raise DataError(f"feedline's transforms do not take a {type(value).__name__}. Use torchvision's")
        return value

    return _map_leaves(unwrap, tree)


def _iter_leaves(tree: Any, key: object = None) -> Iterator[tuple[object, Any]]:
    """Yield each value in nested dicts, lists and tuples, after the nearest dict key above it."""
    if isinstance(tree, Mapping):
        yield from (leaf for name, child in tree.items() for leaf in _iter_leaves(child, name))
    elif _is_nested_sequence(tree):
        yield from (leaf for child in tree for leaf in _iter_leaves(child, key))
    else:
        yield key, tree


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {name: _map_leaves(function, child) for name, child in tree.items()}
    if _is_nested_sequence(tree):
        rebuild = getattr(tree, "_make", type(tree))  # a named tuple has `_make`
        return rebuild(_map_leaves(function, child) for child in tree)
    return function(tree)


def _is_nested_sequence(value: Any) -> bool:
    """Whether it is a list or tuple to look inside. A list of numbers is one value."""
    return isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value)


def _find_default_labels(inputs: Any) -> Any:
    """Return the second input, or the third if the second is a target. Of a dict, return the entry for labels."""
    is_sequence = isinstance(inputs, list | tuple)
    target = inputs[1] if is_sequence and len(inputs) > 1 else inputs
    if isinstance(target, Mapping):
        keys = [key for key in target if "label" in str(key).lower()]
        return target[min(keys, key=lambda key: key.lower() != "labels")] if keys else None
    return inputs[2] if isinstance(target, _Unwrapped) and is_sequence and len(inputs) > 2 else target


def _get_mask_fill(op: object) -> int:
    """Return the fill for masks, which in torchvision is the image's if that is one number."""
    fill = getattr(op, "fill", 0)
    return int(fill) if isinstance(fill, int | float) and not isinstance(op, Letterbox) else 0


def _get_tv_tensors() -> Any:
    """Return the module `torchvision.tv_tensors`, or None if the user has not imported it."""
    return sys.modules.get("torchvision.tv_tensors")


def _get_tv_type(value: object) -> str | None:
    """Return the name of the value's class in `tv_tensors`, such as "Mask", or None if it is not one of those."""
    tv_tensors = _get_tv_tensors()
    if not (tv_tensors and isinstance(value, tv_tensors.TVTensor)):
        return None
    return next(cls.__name__ for cls in type(value).__mro__ if cls.__module__.startswith("torchvision."))


def guess_image_layout(value: Any) -> Layout | None:
    """Guess the layout of the last three axes. A tensor is CHW, unless only its last axis could be the channels."""
    if is_pil(value):
        return "HWC"
    shape = tuple(value.shape[-3:])
    if len(shape) < 3 or not isinstance(value, torch.Tensor):
        return guess_layout(shape)
    return "HWC" if not _get_tv_type(value) and shape[0] > MAX_COLOR_CHANNELS >= shape[2] else "CHW"


def _may_be_image(value: object) -> bool:
    return is_pil(value) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim >= 2)


def _is_numeric_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "SUO"


def _to_array(value: Any) -> Array:
    if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "The tensor requires a gradient, but none flows through feedline's transforms. Use torchvision's here, "
            "or detach the tensor"
        )
    return as_array(_to_pure_tensor(value))


def _to_pure_tensor(value: Any) -> Any:
    return value.as_subclass(torch.Tensor) if _get_tv_type(value) else value


def _round_to_tensor(coordinates: Array, dtype: torch.dtype, device: Any) -> torch.Tensor:
    """Convert coordinates to a tensor, rounding them if the dtype is an integer."""
    return torch.tensor(coordinates if dtype.is_floating_point else np.rint(coordinates)).to(device, dtype)
