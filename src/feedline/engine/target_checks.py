"""Refusing whatever would part a target from its image without the user's knowing."""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.core.errors import DataError, format_list, suggest_name
from feedline.core.spec import DICTS, Array, ObjectsSpec, Spec, image_axes, is_image, is_text, known_shape
from feedline.engine.columns import is_sources_decoding
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Plan
from feedline.engine.source import Lineage, Options, Source
from feedline.engine.wrappers import Partnered, step_with_partners
from feedline.ops.branching import Branching, RoutedStep
from feedline.ops.containers import KeepsGeometry, bind_all
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.fitting import FittingStep, sizes_of
from feedline.ops.following import MATRIX, AttachedTargets, can_be_followed, guide_of, looked_at, moves_pixels
from feedline.ops.mosaic import PartnerStep
from feedline.ops.objects import InstanceMap, ObjectStep
from feedline.ops.python import Lambda, PythonStep, adapted
from feedline.ops.resizing import Resize
from feedline.ops.step import KeyAllocator, Operation, Step
from feedline.ops.targets import Mask, Matrix, Objects, Target

_POINTS = re.compile(
    r"segm(entation)?s?($|[._])|poly|key_?point|landmark|kps|kpt|joints|(^|[._])points$", re.IGNORECASE
)
_EDGE = re.compile(r"(^|[._])[xy]_?(min|max)$|box_?[xywh]\d?$", re.IGNORECASE)
_X = re.compile(r"(^|[._])x(?=\d?$)")
_TARGET = re.compile(r"target|mask|label|seg|annot|depth|clean|truth|(^|[._])(gt|hr|y)$", re.IGNORECASE)
_ROWS_TRIED = 8
_MOVED_FIELDS = "boxes", "masks", "keypoints"


def holds_places(name: str, spec: Spec) -> bool:
    """Whether a column, or a field of objects, seems by its name and shape to hold coordinates."""
    if is_text(spec) or isinstance(spec, ObjectsSpec):
        return False
    is_boxes = "box" in name.lower() and spec.shape[-1:] in ((4,), (None,))
    return is_boxes or bool(_POINTS.search(name) and spec.shape) or bool(_EDGE.search(name))


def find_unmoved_fields(objects: Spec) -> tuple[str, ...]:
    """The fields of objects that hold places, but are not among those that follow the image."""
    assert isinstance(objects, ObjectsSpec)
    others = {name: spec for name, spec in objects.fields.items() if name not in _MOVED_FIELDS}
    return tuple(
        name
        for name, spec in others.items()
        if holds_places(name, spec) or ("mask" in name.lower() and spec.shape)
    )


def refuse_left_behind(pipeline: Pipeline, targets: AttachedTargets, delivered: Collection[str]) -> None:
    for move, left in find_left_behind(pipeline, targets, delivered):
        raise DataError(
            f"{move.id.title} moves the image, but {format_list(left)} would stay behind. Declare each in with_targets "
            "before map, as a Mask, Aligned or Objects, or leave it out with keep. If it is meant to stay as it is, "
            f"say so with map(lambda values: values, {left[0]!r})"
        )


def find_left_behind(
    pipeline: Pipeline, targets: AttachedTargets, delivered: Collection[str]
) -> Iterator[tuple[Step, list[str]]]:
    """A step that moves a delivered image, and the columns beside it whose places are still the stored ones.

    A column that has been moved by a step of its own, or given to a function, is the user's business.
    """
    if not len(pipeline):
        return
    for row in 0, len(pipeline) - 1:  # the parts of a concat may have had different steps
        lineages = {name: pipeline.lineage(name, row) for name in delivered if name not in targets}
        moves = {name: _find_move(lineage.steps) for name, lineage in lineages.items()}
        for image, lineage in lineages.items():
            copies = [name for name, other in lineages.items() if other[:2] == lineage[:2]]
            is_main = "image" in (image, lineage.name) or (
                "image" not in lineages and _is_photo(pipeline.columns[image])
            )
            if is_main and all(moves[name] for name in copies) and (move := moves[image]):
                others = [name for name in lineages if name not in copies]
                if left := [name for name in others if _stays_behind(pipeline, lineages, name, image)]:
                    yield move, left


def _stays_behind(pipeline: Pipeline, lineages: Mapping[str, Lineage], name: str, image: str) -> bool:
    column, spec = lineages[name], pipeline.columns[name]
    moves = [step for outer in lineages[image].steps for step in outer.within() if moves_pixels(step)]
    # A fixed step of its own cannot have matched a random one.
    could_match = any(step.random for step in column.steps) or not any(step.random for step in moves)
    if (_find_move(column.steps) and could_match) or any(step.runs_python for step in column.steps):
        return False
    is_only_resized = all(isinstance(step.op, Resize) for step in moves)
    if holds_places(name, spec) or _is_coordinate(name, spec, lineages):
        return not (is_only_resized and _holds_shares(column))
    if not _covers(name, spec, column, lineages[image]):
        return False
    size = image_axes(spec)[:2]
    return not is_only_resized or None in size or size != image_axes(pipeline.columns[image])[:2]


def _is_photo(spec: Spec) -> bool:
    return len(spec.shape) == 3 and image_axes(spec)[2] == 3


def _is_coordinate(name: str, spec: Spec, names: Collection[str]) -> bool:
    """Whether it is one of a pair such as `x1` and `y1`, or `nose_x` and `nose_y`."""
    pairs = ((each, _X.sub(r"\1y", each)) for each in names if each != "x" and _X.search(each))
    return not is_text(spec) and any(name in pair and pair[1] in names for pair in pairs)


def _holds_shares(column: Lineage) -> bool:
    """Whether the first places are shares of the image's size, which a resize leaves right."""
    with contextlib.suppress(DataError):  # which is reported when the row is asked for
        plan = Plan(column.table, [column.name], Options())
        rows = np.arange(min(len(column.table), _ROWS_TRIED))
        context = plan.make_context(rows, rows, seed=0)
        values: Any = plan.read(context)[column.name].load(context.buffers).values
        numbers = np.concatenate([np.ravel(row) for row in values])
        return bool(
            numbers.dtype.kind == "f" and np.nanmax(np.abs(numbers), initial=0) <= 1 and (numbers % 1).any()
        )
    return False


def _find_move(steps: Sequence[Step]) -> Step | None:
    return next(filter(moves_pixels, steps), None)


def _covers(name: str, spec: Spec, column: Lineage, image: Lineage) -> bool:
    """Whether a column holds pixels, and was stored at the image's size or a whole multiple of it.

    Arrays that are just like the image's may be a second sample, as in a pair to compare. Their name decides.
    """
    stored, images = (each.table.columns[each.name] for each in (column, image))
    if not is_image(spec) or (stored == images != ENCODED and not _TARGET.search(name)):
        return False
    with contextlib.suppress(DataError):  # which is reported when the row is asked for
        own, size = map(_read_stored_size, (column, image))
        return bool((own == size * max(own[0] // size[0], 1)).all())
    return False


def _read_stored_size(lineage: Lineage) -> Array:
    plan, rows = Plan(lineage.table, [lineage.name], Options()), np.array([lineage.row])
    context, spec = plan.make_context(rows, rows, seed=0), lineage.table.columns[lineage.name]
    if spec != ENCODED and not is_image(spec):
        raise DataError("it is not stored as an image")
    decode = next((step.op for step in lineage.steps if isinstance(step.op, Decode)), Decode())
    return np.asarray(
        sizes_of(plan.read(context)[lineage.name], decode if spec == ENCODED else None, context.buffers)[0]
    )


def check_can_tie(pipeline: Pipeline, name: str, target: object) -> None:
    if not isinstance(target, Target):
        raise TypeError(
            f"with_targets: {name} must be one of fl.targets, as in fl.targets.Mask(), not {target!r:.80}"
        )
    image, spec = pipeline.columns.get("image"), pipeline.columns.get(name)
    if name == "image" or not image or not (image == ENCODED or is_image(image)):
        raise ValueError(
            f"Targets are tied to a column of images named 'image'. There are {format_list(pipeline.columns)}. "
            "Make one with map(T.Decode(), column, 'image')"
        )
    if isinstance(target, Matrix) and spec not in (None, MATRIX):
        raise ValueError(
            f"Matrix adds a column, but there is already one named {name!r}. Choose another name"
        )
    if not isinstance(target, Matrix | Objects) and spec is None:
        raise ValueError(f"with_targets: there is no column {name!r}. {suggest_name(name, pipeline.columns)}")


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
            f"{name!r} would miss {joining.id.title}, which came first. Call with_targets before map"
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
                f"{name!r} would miss {step.id.title}, which came first. Call with_targets before map{unless}"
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
    keys: KeyAllocator,
    inputs: Sequence[str],
    outputs: Sequence[str],
    followers: AttachedTargets,
) -> Sequence[Step]:
    """The steps of one `map`. Users' code on a target alone is held to its size."""
    steps = bind_all(operations, replace(keys, counts=keys.counts.copy()))
    changed = [name for name in inputs if name in followers and name in outputs]
    for step in steps:
        if problem := _problem(step, inputs, outputs, followers, changed):
            raise DataError(f"{step.id.title}: {problem}")
    is_alone = changed and tuple(inputs) == tuple(outputs) and "image" not in inputs
    has_objects = any(isinstance(followers[name].target, Objects) for name in changed)
    if is_alone and not has_objects and any(step.runs_python for step in steps):
        return KeepsGeometry(operations)._bind(keys)
    return bind_all(operations, keys)


def _problem(
    step: Step,
    inputs: Sequence[str],
    outputs: Sequence[str],
    followers: AttachedTargets,
    changed: Sequence[str],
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
            f"{format_list(followers)} can follow only steps from 'image' to 'image'. "
            "Leave the columns' names out, or drop the targets with keep first"
        )
    return None


def _misplaced(
    step: Step, inputs: Sequence[str], outputs: Sequence[str], followers: AttachedTargets
) -> str | None:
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
                f"{step.id.title}: it cannot take the objects in {names[0]!r}, as a function can. Give it a map "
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
