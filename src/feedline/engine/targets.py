"""Attaching targets to a pipeline's image, and keeping them attached through `map`."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeVar

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.objects import Annotations
from feedline.core.errors import DataError, SampleError
from feedline.core.spec import DICTS, Array, ObjectsSpec, is_image, is_text
from feedline.engine.columns import infer_steps
from feedline.engine.object_columns import gather_objects, regather_objects
from feedline.engine.pipeline import Pipeline, Slot
from feedline.engine.probe import Inspect, Probe
from feedline.engine.target_checks import (
    check_can_attach,
    check_flip_pairs,
    check_not_moved,
    find_unmoved_fields,
    is_nondefault_decoding,
    was_decoded_by_source,
)
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.fitting import (
    PATHS,
    MaskReader,
    ReadTarget,
    count_misplaced,
    paths_to_files,
    read_sizes,
    refuse_other_units,
)
from feedline.ops.following import (
    AttachedTarget,
    AttachedTargets,
    find_reference_target,
    follow_steps,
    list_reference_kinds,
)
from feedline.ops.move_targets import DropSize, OriginalSize
from feedline.ops.step import Step, StepId
from feedline.ops.targets import InstanceNumbers, Mask, Matrix, Objects, Target
from feedline.ops.transform import Transform

Learned = TypeVar("Learned")

_ROWS_TRIED, _ROWS_SEARCHED = 8, 256


def attach_target(
    pipeline: Pipeline, name: str, target: Target, *, is_upright: bool = False
) -> tuple[Pipeline, AttachedTarget]:
    """Attach a column to the image as a target. Its first rows show a mask's dtype, or an aligned image's scale.

    `is_upright` says that objects were drawn after EXIF had turned their image, as their format prescribes.
    """
    check_can_attach(pipeline, name, target)
    if isinstance(target, Objects):
        return _attach_objects(pipeline, name, target, is_upright)
    check_not_moved(pipeline, name)
    if isinstance(target, Matrix):
        return _attach_matrix(pipeline, name, target)
    slot, own_decode = find_undecoded(pipeline, name)
    pipeline = pipeline.with_slots({name: slot})
    spec = pipeline.columns[name]
    if not (is_image(spec) or spec in (ENCODED, PATHS)) or (
        isinstance(target, Mask) and spec.dtype.kind == "f"
    ):
        raise DataError(
            f"{name!r} is {spec}, but a target holds images, their files' bytes or paths, and a Mask whole numbers"
        )
    if isinstance(target, Mask):
        if was_decoded_by_source(pipeline, name):
            raise DataError(
                f"{name!r} has been decoded as a picture, which loses palette indices and 16 bits. "
                "Call with_targets before cache, concat and map"
            )
        attached = AttachedTarget(name, target)
        return _add_reading(
            pipeline, attached, classes=_infer_mask_dtype(pipeline, name, target).name
        ), attached
    own_decode = own_decode or (Decode() if is_text(spec) else None)
    attached = AttachedTarget(name, target, _infer_scale(pipeline, name, own_decode))
    return _add_reading(pipeline, attached, own_decode=own_decode), attached


def _attach_matrix(pipeline: Pipeline, name: str, target: Matrix) -> tuple[Pipeline, AttachedTarget]:
    attached = AttachedTarget(name, Matrix())
    pipeline = _add_reading(pipeline, attached)
    if sizes := target.size_column:
        if sizes in pipeline.columns:
            raise ValueError(
                f"size_column adds a column, but there is already one named {sizes!r}. Choose another name"
            )
        sized = _restore_size(pipeline, attached).slots[name]
        pipeline = pipeline.with_slots({sizes: sized}).then(sizes, OriginalSize(), _make_id(name))
    return pipeline, attached


def _attach_objects(
    pipeline: Pipeline, name: str, target: Objects, is_upright: bool
) -> tuple[Pipeline, AttachedTarget]:
    """Attach objects. From then on they are corners in pixels, however they were stored."""
    is_users = not isinstance(pipeline.columns.get(name), ObjectsSpec)
    if is_users:
        pipeline = gather_objects(pipeline, name, target, _make_id(name))
    check_not_moved(pipeline, name)
    check_flip_pairs(pipeline.columns[name], target)
    if is_users:
        _check_units(pipeline, name, target)
    unmoved = find_unmoved_fields(pipeline.columns[name]) if is_users and not target.fields else ()
    pipeline = _add_reading(
        pipeline,
        AttachedTarget(name, target),
        validates="stored" if is_users else None,
        is_settled=is_upright,
    )
    return pipeline, AttachedTarget(
        name, Objects("xyxy", flip_pairs=target.flip_pairs), unmoved_fields=unmoved
    )


def _check_units(pipeline: Pipeline, name: str, target: Objects) -> None:
    """Raise if most boxes are far out or tiny, and so not in the declared format. One stray box is clipped."""
    image, decode = find_stored_image(pipeline)
    pipeline = pipeline.with_slots({"image": image})

    def count(read: list[Column], context: BatchContext) -> Array:
        assert isinstance(read[1].values, Annotations)
        return count_misplaced(read[1].values, read_sizes(read[0], decode, context.buffers), target)

    with contextlib.suppress(SampleError):  # which is reported when the row is asked for
        counts = sum(_probe_rows(pipeline, ["image", name], count), np.zeros(3, np.int64))
        refuse_other_units(counts, name, target)


def reattach_objects(before: Pipeline, pipeline: Pipeline, name: str, step_id: StepId) -> Pipeline:
    """Attach objects again after a function returned new dicts. The old ones know an unchanged image's size."""
    spec = before.columns[name]
    assert isinstance(spec, ObjectsSpec)
    if pipeline.columns[name] != DICTS:
        raise DataError(
            f"{step_id.title}: {name!r} must stay a dict of objects, but it gave {pipeline.columns[name]}. "
            "For anything else, name other output_columns"
        )
    is_new = pipeline.slots.get("image") != before.slots.get("image")
    if is_new and not is_image(pipeline.columns["image"]):
        raise DataError(
            f"{step_id.title}: 'image' has targets, so it must stay an image. Name other output_columns"
        )
    pipeline = regather_objects(pipeline, name, spec, step_id)
    inputs = pipeline.slots["image"] if is_new else before.slots[name], pipeline.slots[name]
    step = ReadTarget(step_id, Objects(spec.box_format, normalized=spec.normalized), None, validates="made")
    return pipeline.map_slots(inputs, [step.infer(tuple(pipeline.specs[slot] for slot in inputs))], [name])


def redeclare_target(
    pipeline: Pipeline, attached: AttachedTarget, target: Target
) -> tuple[Pipeline, AttachedTarget]:
    """Declare an attached target anew, as to give a source's mask a fill. `values` are those of the stored mask."""
    check_can_attach(pipeline, name := attached.name, target)
    if isinstance(target, Objects) and isinstance(spec := pipeline.columns[name], ObjectsSpec):
        if replace(target, flip_pairs=None) != Objects("xyxy"):
            raise ValueError(
                f'{name!r} have already been read. Only flip_pairs can be set, with Objects("xyxy", ...)'
            )
        check_flip_pairs(spec, target)
        return pipeline, replace(attached, target=target)
    decoded, own_decode = find_undecoded(pipeline, name)
    node = pipeline.with_slots({name: decoded}).get_producer(name)
    if node and isinstance(node.steps[0], ReadTarget) and len(node.inputs) == 2 and node.steps[0].is_first:
        stored = pipeline.with_slots({name: node.inputs[1]})
        is_decoded = own_decode and stored.columns[name] == ENCODED
        return attach_target(
            _add_step(stored, name, own_decode) if own_decode and is_decoded else stored, name, target
        )
    if type(target) is not type(attached.target) or (isinstance(target, Mask) and target.values):
        raise ValueError(
            f"{name!r} has already been read as {attached.target!r}. Call with_targets before cache and map"
        )
    return pipeline, replace(attached, target=target)


def attach_stored_target(pipeline: Pipeline, attached: AttachedTarget, classes: str | None) -> Pipeline:
    """Attach a target that feedline itself stored. `classes` is the dtype of a mask that is an image file."""
    if isinstance(attached.target, InstanceNumbers):
        return pipeline
    if isinstance(attached.target, Objects):
        check_flip_pairs(spec := pipeline.columns[name := attached.name], attached.target)
        if "image" not in pipeline.columns:  # they know its size themselves
            step = ReadTarget(_make_id(name), attached.target, None).infer((spec, spec))
            return pipeline.map([name, name], [step], [name])
    check_can_attach(pipeline, attached.name, attached.target)
    return _add_reading(pipeline, attached, classes=classes, is_settled=True)


def name_image_column(pipeline: Pipeline, targets: Mapping[str, Target]) -> Pipeline:
    """Rename the one column of images that is no target to `image`, as `fl.open` names a sole one."""
    fields = [
        column
        for target in targets.values()
        if isinstance(target, Objects)
        for _, column in target.fields or ()
    ]
    others = {name: spec for name, spec in pipeline.columns.items() if name not in (*targets, *fields)}
    images = [name for name in others if is_image(others[name])] or [
        name for name in others if others[name] == ENCODED
    ]
    if "image" in pipeline.columns or len(images) != 1:
        return pipeline
    return pipeline.rename({images[0]: "image"})


def find_undecoded(pipeline: Pipeline, name: str) -> tuple[Slot, Decode | None]:
    """Return a column's files and their `Decode` if it has only been decoded, and otherwise the column itself."""
    node = pipeline.get_producer(name)
    if (
        node
        and len(node.steps) == 1
        and node.steps[0].inputs == (ENCODED,)
        and isinstance(op := node.steps[0].op, Decode)
    ):
        return node.inputs[0], op
    return pipeline.slots[name], None


def find_stored_image(pipeline: Pipeline) -> tuple[Slot, Decode | None]:
    """Return the value that tells the image's size most cheaply, and what decodes it if that is a file."""
    slot, decode = find_undecoded(pipeline, "image")
    return slot, (decode or Decode()) if pipeline.specs[slot] == ENCODED else None


def _add_reading(
    pipeline: Pipeline,
    attached: AttachedTarget,
    *,
    own_decode: Decode | None = None,
    classes: str | None = None,
    validates: Literal["stored"] | None = None,
    is_settled: bool = False,
) -> Pipeline:
    """Add the step that reads a target and checks it against the image. The options are that step's."""
    name, target = attached.name, attached.target
    assert not isinstance(target, InstanceNumbers)
    image, decode = find_stored_image(pipeline)
    inputs = [image, pipeline.slots[name]] if name in pipeline.slots else [image]
    step = ReadTarget(
        _make_id(name), target, decode, own_decode, classes, attached.scale, is_settled, validates
    )
    pipeline = pipeline.map_slots(
        inputs, [step.infer(tuple(pipeline.specs[slot] for slot in inputs))], [name]
    )
    last = DropSize() if isinstance(target, Matrix) else own_decode
    return _add_step(pipeline, name, last) if last else pipeline


def _make_id(name: str) -> StepId:
    return StepId(0, f"the target {name!r}")


def _add_step(pipeline: Pipeline, name: str, op: Transform) -> Pipeline:
    return pipeline.then(name, op, StepId(0, f"decoding {name!r}"))


def _probe_rows(
    pipeline: Pipeline, names: Sequence[str], learn: Inspect[Learned], count: int = _ROWS_TRIED
) -> Iterator[Learned]:
    """Yield what `learn` makes of each of some rows, of which the last column is a target."""

    def inspect(columns: list[Column], context: BatchContext) -> Learned:
        columns = [
            paths_to_files(column, pipeline.columns[name])
            for name, column in zip(names, columns, strict=True)
        ]
        with context.with_paths(columns[-1].paths).error_context(f"the target {names[-1]!r}"):
            return learn(columns, context)

    return Probe(pipeline, names).sample(count, inspect)


def _infer_mask_dtype(pipeline: Pipeline, name: str, mask: Mask) -> np.dtype[np.generic]:
    spec = ENCODED if pipeline.columns[name] == PATHS else pipeline.columns[name]

    def read(columns: list[Column], context: BatchContext) -> Array:
        return MaskReader(mask).read(columns[0], spec, context.buffers)[0]

    masks = [*_probe_rows(pipeline, [name], read)]
    if not mask.values and not any(map(np.any, masks)):  # as in scans, most of which show nothing
        masks += itertools.islice(filter(np.any, _probe_rows(pipeline, [name], read, _ROWS_SEARCHED)), 1)
    if not mask.values and {value for classes in masks for value in np.unique(classes).tolist()} == {0, 255}:
        raise DataError(
            f'The masks in {name!r} hold only 0 and 255. If 255 is the object, pass values="binary". '
            "If it is meant to be ignored, say so with values={0: 0, 255: 255}"
        )
    return np.result_type(np.uint8, np.min_scalar_type(mask.fill or 0), *(classes.dtype for classes in masks))


def _infer_scale(pipeline: Pipeline, name: str, own_decode: Decode | None) -> int:
    image, decode = find_stored_image(pipeline)
    pipeline = pipeline.with_slots({"image": image})

    def scale(read: list[Column], context: BatchContext) -> int:
        image, aligned = (
            read_sizes(*pair, context.buffers)[0] for pair in zip(read, (decode, own_decode), strict=True)
        )
        return max(round(aligned[0] / image[0]), 1)

    return next(_probe_rows(pipeline, ["image", name], scale), 1)


def move_targets(
    before: Pipeline,
    steps: Sequence[Step],
    inputs: Sequence[str],
    outputs: Sequence[str],
    attached_targets: AttachedTargets,
    after: Sequence[Slot] = (),
) -> tuple[Pipeline, Sequence[Slot]]:
    """Add the targets' counterparts of the image's steps, which look at one target at most.

    Also returns the value that the image must wait for, if a target decides a crop. `after` is one that all wait for.
    """
    if "image" not in inputs or "image" not in outputs:
        return before, []
    pipeline = before
    reference = next(
        (
            find_reference_target(attached_targets, kind)
            for step in steps
            for kind in list_reference_kinds(step)
        ),
        None,
    )
    for name in sorted(attached_targets.keys() - set(outputs), key=lambda name: (name != reference, name)):
        attached = attached_targets[name]
        for step in (inner for outer in steps for inner in outer.iter_steps()):
            if isinstance(step.op, Decode) and step.inputs == (ENCODED,):
                pipeline = _change_decoding(pipeline, attached, step, is_first=step is steps[0])
        if not (target_steps := follow_steps(steps, attached, chooses=name == reference)):
            continue
        if isinstance(attached.target, Matrix):
            pipeline = _restore_size(pipeline, attached)
        pipeline = pipeline.map([name], infer_steps(pipeline, target_steps, [name]), [name], after)
        if isinstance(attached.target, Matrix):
            pipeline = _add_step(pipeline, name, DropSize())
        if name == reference:
            after = [pipeline.slots[name]]
    return pipeline, after


def _restore_size(pipeline: Pipeline, attached: AttachedTarget) -> Pipeline:
    """Return the pipeline with a matrix as a `SIZED_MATRIX`. Past a cache, only the image still knows the size."""
    node = pipeline.get_producer(attached.name)
    if not (node and isinstance(node.steps[-1].op, DropSize)):
        return _restore_size(_add_reading(pipeline, attached), attached)
    return pipeline.with_slots({attached.name: node.inputs[0]})


def _change_decoding(
    pipeline: Pipeline, attached: AttachedTarget, decoding: Step, *, is_first: bool
) -> Pipeline:
    """Check a target against a user's `Decode`, which replaces the source's and also turns an aligned image."""
    decode, image, nodes = decoding.op, find_undecoded(pipeline, "image")[0], list(pipeline.nodes)
    assert isinstance(decode, Decode)
    fitted = None
    for number, node in enumerate(nodes if is_first else ()):
        step = node.steps[0]
        if isinstance(step, ReadTarget) and node.inputs[0] == image and step.id == _make_id(attached.name):
            aligned_decode = step.own_decode and replace(step.own_decode, apply_exif=decode.apply_exif)
            nodes[number] = replace(
                node, steps=(replace(step, decode=decode, own_decode=aligned_decode, is_settled=True),)
            )
            fitted = node.outputs
        elif node.inputs == fitted and isinstance(step.op, Decode):
            turned = replace(step, op=replace(step.op, apply_exif=decode.apply_exif))
            nodes[number] = replace(node, steps=(turned, *node.steps[1:]))
    if is_nondefault_decoding(decoding) and not fitted:
        raise DataError(
            f"{decoding.id.title}: {attached.name!r} has been fitted to the image as it is decoded by default. "
            "Make this Decode the first step, outside any container and before cache and concat"
        )
    return Pipeline(pipeline.source, nodes, pipeline.slots)


def recheck_targets(pipeline: Pipeline, attached_targets: AttachedTargets) -> Pipeline:
    """Check the targets' sizes again, after users' code has made the image or the targets anew."""
    for name, attached in attached_targets.items():
        if isinstance(attached.target, InstanceNumbers):
            raise DataError(f"{name!r} might no longer fit the image. Put T.InstanceMap after this step")
        if not isinstance(attached.target, Matrix):
            is_whole = isinstance(attached.target, Objects) or is_image(pipeline.columns[name])
            if not is_whole or not is_image(pipeline.columns["image"]):
                raise DataError(
                    f"{name!r} is a target, so it and 'image' must stay images. Name other output_columns"
                )
            pipeline = _add_reading(pipeline, attached, is_settled=True)
    return pipeline
