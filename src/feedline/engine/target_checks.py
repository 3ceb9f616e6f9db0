"""Checks that refuse whatever would silently leave a mask, boxes or another target out of line with its image."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from feedline.core.errors import DataError, format_list, suggest_name
from feedline.core.spec import DICTS, Array, ObjectsSpec, Spec, image_axes, is_image, is_text, known_shape
from feedline.engine.columns import is_source_decoding, may_be_image, walk_steps
from feedline.engine.pipeline import Pipeline
from feedline.engine.probe import Probe
from feedline.engine.source import Lineage
from feedline.engine.wrappers import find_mix_group_step
from feedline.ops.branching import Branching, RoutedStep
from feedline.ops.containers import KeepsGeometry, bind_all
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.fitting import ReadTarget, read_sizes
from feedline.ops.following import (
    AttachedTargets,
    can_be_followed,
    find_reference_target,
    list_reference_kinds,
    moves_pixels,
)
from feedline.ops.mosaic import MixGroupStep
from feedline.ops.move_targets import MATRIX
from feedline.ops.objects import InstanceMap, ObjectStep
from feedline.ops.python import Lambda, PythonStep, find_adapter
from feedline.ops.resizing import Resize
from feedline.ops.step import KeyAllocator, Operation, Step
from feedline.ops.targets import Mask, Matrix, Objects, Target

# Column names that suggest coordinates, or pixels that belong to the image.
_POINTS_NAME = re.compile(
    r"segm(entation)?s?($|[._])|poly|key_?point|landmark|kps|kpt|joints|(^|[._])points$", re.IGNORECASE
)
_BOX_EDGE_NAME = re.compile(r"(^|[._])[xy]_?(min|max)$|box_?[xywh]\d?$", re.IGNORECASE)
_X_NAME = re.compile(r"(^|[._])x(?=\d?$)")
_TARGET_NAME = re.compile(r"target|mask|label|seg|annot|depth|clean|truth|(^|[._])(gt|hr|y)$", re.IGNORECASE)

_MOVED_FIELDS = "boxes", "masks", "keypoints"
_ROWS_TRIED = 8


# Checks for `with_targets`


def check_can_attach(pipeline: Pipeline, name: str, target: object) -> None:
    """Raise unless `target` is a kind of target, and the pipeline has the columns that it needs."""
    if not isinstance(target, Target):
        raise TypeError(
            f"with_targets: {name} must be one of fl.targets, as in fl.targets.Mask(), not {target!r:.80}"
        )
    image, spec = pipeline.columns.get("image"), pipeline.columns.get(name)
    if name == "image" or not image or not may_be_image(image):
        raise ValueError(
            "Targets are attached to a column of images named 'image'. "
            f"There are {format_list(pipeline.columns)}. Make one with map(T.Decode(), column, 'image')"
        )
    if isinstance(target, Matrix) and spec not in (None, MATRIX):
        raise ValueError(
            f"Matrix adds a column, but there is already one named {name!r}. Choose another name"
        )
    if not isinstance(target, Matrix | Objects) and spec is None:
        raise ValueError(f"with_targets: there is no column {name!r}. {suggest_name(name, pipeline.columns)}")


def check_flip_pairs(spec: Spec, target: Objects) -> None:
    """Raise if `flip_pairs` names a keypoint that the objects do not have."""
    assert isinstance(spec, ObjectsSpec)
    if target.flip_pairs and (keypoints := spec.fields.get("keypoints")):
        last, count = max(map(max, target.flip_pairs)), known_shape(keypoints)[0]
        if last >= count:
            raise ValueError(
                f"flip_pairs names keypoint {last}, but an object has {count}, which count from 0"
            )


def check_not_moved(pipeline: Pipeline, name: str) -> None:
    """Raise if the image has already been through a step that the new target `name` would have had to follow."""

    def missed(step: Step, hint: str = "") -> ValueError:
        return ValueError(
            f"{name!r} would miss {step.id.title}, which came first. Call with_targets before map{hint}"
        )

    if mix_step := find_mix_group_step(pipeline):
        raise missed(mix_step)
    target_steps = [*walk_steps(pipeline, name)]
    moved_by_hand = any(moves_pixels(step) and not step.random for step in target_steps)
    last_map = pipeline.get_producer("image")
    for step in walk_steps(pipeline, "image"):
        if any(step is target_step for target_step in target_steps):  # one function made both
            continue
        if step.runs_python and is_image(step.inputs[0]) and not can_be_followed(step):
            raise missed(step, ". If it moves no pixel, wrap it in fl.keeps_geometry")
        # A target can still be fitted to a Decode that is alone in the last map.
        if any(map(is_nondefault_decoding, step.iter_steps())) and not (
            last_map and last_map.steps == (step,)
        ):
            raise missed(step)
        if moves_pixels(step) and (step.random or not moved_by_hand):
            raise missed(step)


def is_nondefault_decoding(step: Step) -> bool:
    """Whether this is a `Decode` that may give another size or orientation than the default one."""
    return isinstance(step.op, Decode) and bool(step.op.reduce or not step.op.apply_exif)


def was_decoded_by_source(pipeline: Pipeline, name: str) -> bool:
    """Whether the source decoded a column as an ordinary image, and it has not been made a target since."""
    steps = pipeline.lineage(name, 0).steps if len(pipeline) else ()
    if not steps or not is_source_decoding(steps[0]):
        return False
    return not any(isinstance(step, ReadTarget) for step in steps)


def find_unmoved_fields(objects: Spec) -> tuple[str, ...]:
    """Find the fields of objects that seem to hold coordinates or masks, but that no step would move."""
    assert isinstance(objects, ObjectsSpec)
    return tuple(
        name
        for name, spec in objects.fields.items()
        if name not in _MOVED_FIELDS
        and (_has_coordinates(name, spec) or ("mask" in name.lower() and spec.shape))
    )


# Checks for `map`


def bind_steps(
    operations: Sequence[Operation],
    keys: KeyAllocator,
    inputs: Sequence[str],
    outputs: Sequence[str],
    targets: AttachedTargets,
) -> Sequence[Step]:
    """Make the steps of one `map`, refusing any that would separate a target from its image.

    Users' code that is mapped over a mask or an aligned image alone must keep its size.
    """
    steps = bind_all(operations, replace(keys, counts=keys.counts.copy()))
    changed = [name for name in inputs if name in targets and name in outputs]
    for step in steps:
        problem = (
            _find_missing_reference(step, inputs, targets)
            or _find_misplaced_step(step, inputs, outputs, targets)
            or _find_separation(step, inputs, outputs, targets, changed)
        )
        if problem:
            raise DataError(f"{step.id.title}: {problem}")
    is_alone = changed and tuple(inputs) == tuple(outputs) and "image" not in inputs
    has_objects = any(isinstance(targets[name].target, Objects) for name in changed)
    if is_alone and not has_objects and any(step.runs_python for step in steps):
        return KeepsGeometry(operations)._bind(keys)
    return bind_all(operations, keys)


def check_takes_objects(steps: Sequence[Step], inputs: Mapping[str, Spec]) -> None:
    """Raise if an input holds objects, unless each step is made only of users' functions or of object steps."""
    names = [name for name, spec in inputs.items() if spec == DICTS or isinstance(spec, ObjectsSpec)]
    if not names:
        return
    for step in steps:
        leaves = [inner for inner in step.iter_steps() if not isinstance(inner, Branching)]
        if not any(all(isinstance(leaf, kind) for leaf in leaves) for kind in (PythonStep, ObjectStep)):
            raise DataError(
                f"{step.id.title}: it cannot take the objects in {names[0]!r}, as a function can. Give it a map "
                "of its own, with no columns named, and each function another"
            )


def _find_missing_reference(step: Step, inputs: Sequence[str], targets: AttachedTargets) -> str | None:
    """Say why a crop that looks at a mask or at objects cannot do so, if it cannot."""
    kinds = list_reference_kinds(step)
    for kind in kinds:
        if not ("image" in inputs and find_reference_target(targets, kind)):
            if kind == "mask":
                return "it needs a mask. Declare one with with_targets"
            return "it needs objects. Declare them with with_targets"
    if len(kinds) > 1:
        return "it holds a crop that looks at the mask, and one that looks at objects. Give each a container of its own"
    return None


def _find_misplaced_step(
    step: Step, inputs: Sequence[str], outputs: Sequence[str], targets: AttachedTargets
) -> str | None:
    """Say why an object step or a step like `Mosaic` cannot stand here. Both reach beyond their input column."""
    on_image = tuple(inputs) == tuple(outputs) == ("image",)
    objects = [name for name, attached in targets.items() if isinstance(attached.target, Objects)]
    reaches_objects = objects and (on_image or (len(inputs) == 1 and inputs[0] in objects))
    for outer in step.iter_steps():
        for inner in outer.iter_steps():
            if inner is outer or not isinstance(inner, ObjectStep | MixGroupStep):
                continue
            can_hold = isinstance(outer, RoutedStep) and not (
                outer.repeats and isinstance(inner, MixGroupStep)
            )
            if not can_hold or isinstance(inner.op, InstanceMap):
                return f"it cannot hold {inner.op!r}. Put that before or after it"
        if isinstance(outer, MixGroupStep) and not on_image:
            return "it makes the image and its targets anew, so leave the columns' names out"
        if isinstance(outer, ObjectStep) and not reaches_objects:
            remedy = "Give it a map of its own" if objects else "Declare them with with_targets"
            return f"it needs objects, and 'image' or them as the only column. {remedy}"
    return None


def _find_separation(
    step: Step,
    inputs: Sequence[str],
    outputs: Sequence[str],
    targets: AttachedTargets,
    changed: Sequence[str],
) -> str | None:
    """Say how a step would make a target disagree with its image. `changed` are the targets that it replaces."""
    if changed and (moves_pixels(step) or any(map(is_nondefault_decoding, step.iter_steps()))):
        return (
            f"{changed[0]!r} is a target, which keeps its shape and moves only with its image. Map geometry over "
            "'image' alone, and the target follows. For anything else, name other output_columns"
        )
    is_on_target_alone = changed and "image" not in inputs
    if is_on_target_alone and not can_be_followed(step) and any(map(_is_from_torchvision, step.iter_steps())):
        return f"it might move {changed[0]!r} apart from its image. If it moves no pixel, wrap it in fl.keeps_geometry"
    masks = [name for name in changed if isinstance(targets[name].target, Mask)]
    if masks and "image" in inputs and any(inner.built_in for inner in step.iter_steps()):
        return f"it would treat the classes in {masks[0]!r} as pixels. Map it over 'image' alone"
    if targets and moves_pixels(step) and ("image" in inputs) != ("image" in outputs):
        return (
            f"{format_list(targets)} can follow only steps from 'image' to 'image'. "
            "Leave the columns' names out, or drop the targets with keep first"
        )
    return None


def _is_from_torchvision(step: Step) -> bool:
    return isinstance(step.op, Lambda) and find_adapter(step.op.lambd) is not None


# Checks before delivery, for columns that look like targets but were never declared


def refuse_left_behind(pipeline: Pipeline, targets: AttachedTargets, delivered: Collection[str]) -> None:
    """Raise if a step moves a delivered image, but not a delivered column that seems to belong to it."""
    if first := next(find_left_behind(pipeline, targets, delivered), None):
        move, names = first
        raise DataError(
            f"{move.id.title} moves the image, but {format_list(names)} would stay behind. Declare each in "
            "with_targets before map, as a Mask, Aligned or Objects, or leave it out with keep. If it is meant to "
            f"stay as it is, say so with map(lambda values: values, {names[0]!r})"
        )


def find_left_behind(
    pipeline: Pipeline, targets: AttachedTargets, delivered: Collection[str]
) -> Iterator[tuple[Step, list[str]]]:
    """Yield each step that moves a delivered image, with the columns that should have moved too.

    A column that has been moved by a step of its own, or given to a function, is the user's business.
    """
    if not len(pipeline):
        return
    for row in 0, len(pipeline) - 1:  # the parts of a concat may have had different steps
        lineages = {name: pipeline.lineage(name, row) for name in delivered if name not in targets}
        moves = {name: _find_move(lineage.steps) for name, lineage in lineages.items()}
        for image, lineage in lineages.items():
            copies = [
                name for name, other in lineages.items() if other[:2] == lineage[:2]
            ]  # table and column
            is_main = "image" in (image, lineage.name) or (
                "image" not in lineages and _is_rgb(pipeline.columns[image])
            )
            if is_main and all(moves[name] for name in copies) and (move := moves[image]):
                others = [name for name in lineages if name not in copies]
                if names := [name for name in others if _is_left_behind(pipeline, lineages, name, image)]:
                    yield move, names


def _is_left_behind(pipeline: Pipeline, lineages: Mapping[str, Lineage], name: str, image: str) -> bool:
    column, spec = lineages[name], pipeline.columns[name]
    moves = [step for outer in lineages[image].steps for step in outer.iter_steps() if moves_pixels(step)]
    # A fixed step of its own cannot have matched a random one.
    could_match = any(step.random for step in column.steps) or not any(step.random for step in moves)
    if (_find_move(column.steps) and could_match) or any(step.runs_python for step in column.steps):
        return False
    is_only_resized = all(isinstance(step.op, Resize) for step in moves)
    if _has_coordinates(name, spec) or _is_in_xy_pair(name, spec, lineages):
        return not (is_only_resized and _is_normalized(column))
    if not _covers_image(name, spec, column, lineages[image]):
        return False
    size = image_axes(spec)[:2]
    return not is_only_resized or None in size or size != image_axes(pipeline.columns[image])[:2]


def _find_move(steps: Sequence[Step]) -> Step | None:
    return next(filter(moves_pixels, steps), None)


def _is_rgb(spec: Spec) -> bool:
    return len(spec.shape) == 3 and image_axes(spec)[2] == 3


def _has_coordinates(name: str, spec: Spec) -> bool:
    """Whether a column, or a field of objects, seems by its name and shape to hold coordinates."""
    if is_text(spec) or isinstance(spec, ObjectsSpec):
        return False
    is_boxes = "box" in name.lower() and spec.shape[-1:] in ((4,), (None,))
    return is_boxes or bool(_POINTS_NAME.search(name) and spec.shape) or bool(_BOX_EDGE_NAME.search(name))


def _is_in_xy_pair(name: str, spec: Spec, names: Collection[str]) -> bool:
    """Whether a column is one of a pair such as `x1` and `y1`, or `nose_x` and `nose_y`."""
    pairs = ((x, _X_NAME.sub(r"\1y", x)) for x in names if x != "x" and _X_NAME.search(x))
    return not is_text(spec) and any(name in (x, y) and y in names for x, y in pairs)


def _is_normalized(column: Lineage) -> bool:
    """Whether the first rows' coordinates are fractions of the image's size, which a resize leaves right."""
    try:
        (values,) = Probe(column.table, [column.name]).load(range(min(len(column.table), _ROWS_TRIED)))
    except DataError:  # which is reported when the row is asked for
        return False
    numbers = np.concatenate([np.ravel(row) for row in values])
    return bool(
        numbers.dtype.kind == "f" and np.nanmax(np.abs(numbers), initial=0) <= 1 and (numbers % 1).any()
    )


def _covers_image(name: str, spec: Spec, column: Lineage, image: Lineage) -> bool:
    """Whether a column holds pixels, and was stored at the image's size or a whole multiple of it.

    Arrays that are just like the image's may be a second sample, as in a pair to compare. Their name decides.
    """
    is_like_image = column.table.columns[column.name] == image.table.columns[image.name] != ENCODED
    if not is_image(spec) or (is_like_image and not _TARGET_NAME.search(name)):
        return False
    try:
        size, image_size = _read_stored_size(column), _read_stored_size(image)
    except DataError:  # which is reported when the row is asked for
        return False
    return bool((size == image_size * max(size[0] // image_size[0], 1)).all())


def _read_stored_size(lineage: Lineage) -> Array:
    spec = lineage.table.columns[lineage.name]
    if not may_be_image(spec):
        raise DataError("it is not stored as an image")
    decode = next((step.op for step in lineage.steps if isinstance(step.op, Decode)), Decode())
    (column,), context = Probe(lineage.table, [lineage.name]).read([lineage.row])
    return np.asarray(read_sizes(column, decode if spec == ENCODED else None, context.buffers)[0])
