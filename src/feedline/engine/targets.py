"""Attaching targets to a pipeline's image, and keeping them attached through `map`."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeVar

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.objects import Annotations
from feedline.core.errors import DataError, RowError, SampleError, format_list, suggest_name
from feedline.core.spec import DICTS, Array, ObjectsSpec, Spec, is_image, is_text
from feedline.engine.columns import inferred_over
from feedline.engine.pipeline import Pipeline, Slot
from feedline.engine.plan import Plan
from feedline.engine.source import Options
from feedline.engine.target_checks import (
    check_can_tie,
    check_flip_pairs,
    check_not_moved,
    find_unmoved_fields,
    reframes,
    was_decoded_by_source,
)
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.fitting import (
    PATHS,
    FittingStep,
    MaskReader,
    count_misplaced,
    files_of,
    refuse_other_units,
    sizes_of,
)
from feedline.ops.following import AttachedTarget, AttachedTargets, WithoutSize, followed, guide_of, looked_at
from feedline.ops.object_dicts import EntryStep, GatheringStep, ListingStep, Row, fields_of, single_values
from feedline.ops.step import Step, StepId
from feedline.ops.targets import InstanceNumbers, Mask, Matrix, Objects, Target
from feedline.ops.transform import Transform

_DICTS_TRIED, _DICTS_SEARCHED = 8, 1024

Learned = TypeVar("Learned")

_ROWS_TRIED, _ROWS_SEARCHED = 8, 256
_STORED = "\0image"


def gathered(pipeline: Pipeline, name: str, target: Objects, step_id: StepId) -> Pipeline:
    """With the column `name` in place of those that it is made from."""
    inputs, target = _inputs(pipeline.columns, name, target)
    step = GatheringStep(step_id, target).infer(tuple(pipeline.columns[each] for each in inputs))
    fields, singles = _learned(pipeline, inputs, step, None)
    made = pipeline
    for key, spec in singles.items():
        if key in (*pipeline.columns, name):
            raise DataError(
                f"{key!r} in {inputs[0]!r} is one value for each image, so it would become a column, but that name "
                "is taken. Name the objects' own entries in fields"
            )
        made = made.map(inputs, [EntryStep(step_id, target, key, inputs=(DICTS,), outputs=(spec,))], [key])
    made = made.map(inputs, [replace(step, apart=tuple(singles), outputs=(ObjectsSpec(fields),))], [name])
    gone = {*inputs, *_lists_beside(pipeline.columns, inputs[0])} - {name}
    return made.keep([each for each in made.columns if each not in gone])


def listed(pipeline: Pipeline, names: Sequence[str], step_id: StepId) -> Pipeline:
    """With any objects among these columns as dicts."""
    for name in names:
        if isinstance(spec := pipeline.columns[name], ObjectsSpec):
            step = ListingStep(step_id, Objects(spec.box_format), inputs=(spec,), outputs=(DICTS,))
            pipeline = pipeline.map([name], [step], [name])
    return pipeline


def gathered_again(pipeline: Pipeline, name: str, before: ObjectsSpec, step_id: StepId) -> Pipeline:
    """From the dicts that a function has given, in the format that it was given them."""
    step = GatheringStep(step_id, Objects(before.box_format, normalized=before.normalized)).infer((DICTS,))
    fields, _ = _learned(pipeline, [name], step, before.fields)
    spec = ObjectsSpec(fields, before.box_format, before.normalized)
    return pipeline.map([name], [replace(step, outputs=(spec,))], [name])


def stored_classes(pipeline: Pipeline, name: str, target: Objects) -> Sequence[str] | None:
    """The names that the files give to the column that is about to become `labels`."""
    if isinstance(pipeline.columns.get(name), ObjectsSpec) or not len(pipeline):
        return None
    column = dict(_inputs(pipeline.columns, name, target)[1].fields or ()).get("labels")
    if not column or column not in pipeline.columns or (origin := pipeline.lineage(column, 0)).steps:
        return None
    first = origin.table.classes_of(origin.name)
    if any(
        each.classes_of(origin.name) != first for each in pipeline.tables() if origin.name in each.columns
    ):
        raise DataError(
            f"The classes of {column!r} differ between the joined datasets, so a label would mean two things. "
            "Call with_targets on each before concat"
        )
    return first


def _inputs(columns: Mapping[str, Spec], name: str, target: Objects) -> tuple[list[str], Objects]:
    """The columns to read, and the target with `fields` as `GatheringStep` takes them."""
    parts = {each.removeprefix(f"{name}."): each for each in columns if each.startswith(f"{name}.")}
    fields = dict(target.fields or (parts if name not in columns and "boxes" in parts else ()))
    if fields and "boxes" not in fields:
        raise ValueError(f"fields must say where 'boxes' are, but it has only {format_list(fields)}")
    dicts = [name] if columns.get(name) == DICTS else [each for each in columns if columns[each] == DICTS]
    if fields.get("boxes") in columns and dicts != [name]:
        for column in fields.values():
            if column not in columns:
                raise ValueError(f"fields: there is no column {column!r}. {suggest_name(column, columns)}")
        if name in columns and name not in fields.values():
            raise ValueError(f"with_targets: there is already a column {name!r}. Choose another name")
        return [fields[field] for field in sorted(fields)], replace(target, fields=sorted(fields.items()))
    if len(dicts) == 1 and (name in dicts or name not in columns):
        keys = [(field, key.removeprefix(f"{dicts[0]}.")) for field, key in fields.items()]
        return dicts, replace(target, fields=keys or None)
    if fields and not dicts:
        raise ValueError(
            f"fields: there is no column {fields['boxes']!r}. {suggest_name(fields['boxes'], columns)}"
        )
    found = f"{name!r} is {columns[name]}" if name in columns else f"there is no column {name!r}"
    raise DataError(
        f"with_targets: Objects are a column of dicts, but {found}. Or name a column for each field, as in "
        f"fields={{'boxes': 'objects.bbox', 'labels': 'objects.category'}}. There are {format_list(columns)}"
    )


def _lists_beside(columns: Mapping[str, Spec], column: str) -> list[str]:
    """The other lists of its struct. They would keep the rows of objects that a crop removes."""
    struct = column[: column.rfind(".") + 1]
    return [name for name, spec in columns.items() if struct and name.startswith(struct) and spec.shape]


def _learned(
    pipeline: Pipeline, inputs: Sequence[str], step: GatheringStep, earlier: Mapping[str, Spec] | None
) -> tuple[dict[str, Spec], dict[str, Spec]]:
    """The fields, and the entries that become columns. A bad row is not yet an error, unless most are bad."""
    plan = Plan(pipeline, [*dict.fromkeys(inputs)], Options(fuse=False))
    rows, failures, singles = list[Row](), list[SampleError](), dict[str, Spec]()
    for tried, row in enumerate(_spread(len(pipeline))):
        if tried >= _DICTS_TRIED and (earlier or failures or any(each.length for each in rows)):
            break
        context = plan.make_context(
            np.array([row]), np.array([row]), seed=0, on_warning=lambda row, flaw: None
        )
        try:
            with context.error_context(step.id.title):
                read = plan.read(context)
                (entries,) = step.entries([read[name] for name in inputs], context)
                if earlier is None and not step.op.fields:
                    singles |= single_values(entries)
                try:
                    rows.append(step.row_of({key: entries[key] for key in entries if key not in singles}))
                except DataError as error:
                    raise RowError(0, str(error)) from None
        except SampleError as error:
            failures.append(error)
    if len(failures) > sum(each.length > 0 for each in rows):
        raise failures[0]
    if "boxes" not in (fields := fields_of(rows, earlier or {})) and not earlier:
        raise DataError(
            f"{step.id.title}: none of {len(rows):,} rows of {format_list(inputs)} has 'boxes'. "
            "Say where those are, as in fields={'boxes': 'bbox'}"
        )
    return fields if "boxes" in fields else dict(earlier or {}), singles


def _spread(length: int) -> list[int]:
    """A few rows from all over, and then more."""
    counts = min(length, _DICTS_TRIED), min(length, _DICTS_SEARCHED)
    return [*dict.fromkeys(row for n in counts for row in np.linspace(0, length - 1, n, dtype=int).tolist())]


def tied(
    pipeline: Pipeline, name: str, target: Target, *, is_upright: bool = False
) -> tuple[Pipeline, AttachedTarget]:
    """With a column read as a target. Its first rows show a mask's dtype, or an aligned image's scale.

    `is_upright` says that objects were drawn after EXIF had turned their image, as their format prescribes.
    """
    check_can_tie(pipeline, name, target)
    if isinstance(target, Objects):
        return _tied_objects(pipeline, name, target, is_upright)
    check_not_moved(pipeline, name)
    if isinstance(target, Matrix):
        return _fitted(pipeline, AttachedTarget(name, target)), AttachedTarget(name, target)
    slot, own_decode = _stored(pipeline, name)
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
        follower = AttachedTarget(name, target)
        return _fitted(pipeline, follower, classes=_dtype_of_classes(pipeline, name, target).name), follower
    own_decode = own_decode or (Decode() if is_text(spec) else None)
    follower = AttachedTarget(name, target, _scale_of(pipeline, name, own_decode))
    return _fitted(pipeline, follower, own_decode=own_decode), follower


def _tied_objects(
    pipeline: Pipeline, name: str, target: Objects, is_upright: bool
) -> tuple[Pipeline, AttachedTarget]:
    """Once they are fitted, how they were stored no longer matters."""
    is_users = not isinstance(pipeline.columns.get(name), ObjectsSpec)
    if is_users:
        pipeline = gathered(pipeline, name, target, _place_of(name))
    check_not_moved(pipeline, name)
    check_flip_pairs(pipeline.columns[name], target)
    if is_users:
        _check_units(pipeline, name, target)
    unmoved = find_unmoved_fields(pipeline.columns[name]) if is_users and not target.fields else ()
    pipeline = _fitted(
        pipeline, AttachedTarget(name, target), judges="stored" if is_users else None, is_settled=is_upright
    )
    return pipeline, AttachedTarget(
        name, Objects("xyxy", flip_pairs=target.flip_pairs), unmoved_fields=unmoved
    )


def _check_units(pipeline: Pipeline, name: str, target: Objects) -> None:
    """One stray box is clipped. Where most are far out or tiny, they are in another format than was declared."""
    pipeline, decode = _with_stored_image(pipeline)

    def count(read: list[Column], context: BatchContext) -> Array:
        assert isinstance(read[1].values, Annotations)
        return count_misplaced(read[1].values, sizes_of(read[0], decode, context.buffers), target)

    with contextlib.suppress(SampleError):  # which is reported when the row is asked for
        counts = sum(_first_rows(pipeline, [_STORED, name], count), np.zeros(3, np.int64))
        refuse_other_units(counts, name, target)


def objects_remade(before: Pipeline, pipeline: Pipeline, name: str, step_id: StepId) -> Pipeline:
    """After a function has given new dicts for them. While the image is the same, the old objects know its size."""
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
    kept = list(pipeline.slots)
    pipeline = gathered_again(pipeline, name, spec, step_id)
    pipeline = pipeline.with_slots({_STORED: pipeline.slots["image"] if is_new else before.slots[name]})
    step = FittingStep(step_id, Objects(spec.box_format, normalized=spec.normalized), None, judges="made")
    inputs = pipeline.columns[_STORED], pipeline.columns[name]
    pipeline = pipeline.map([_STORED, name], [step.infer(inputs)], [name])
    return Pipeline(pipeline.source, pipeline.nodes, {each: pipeline.slots[each] for each in kept})


def tied_again(
    pipeline: Pipeline, follower: AttachedTarget, target: Target
) -> tuple[Pipeline, AttachedTarget]:
    """A target that is declared anew, as to give a source's mask a fill. `values` are of the stored mask."""
    check_can_tie(pipeline, name := follower.name, target)
    if isinstance(target, Objects) and isinstance(spec := pipeline.columns[name], ObjectsSpec):
        if replace(target, flip_pairs=None) != Objects("xyxy"):
            raise ValueError(
                f'{name!r} have already been read. Only flip_pairs can be set, with Objects("xyxy", ...)'
            )
        check_flip_pairs(spec, target)
        return pipeline, replace(follower, target=target)
    decoded, own_decode = _stored(pipeline, name)
    node = pipeline.with_slots({name: decoded}).maker_of(name)
    if node and isinstance(node.steps[0], FittingStep) and len(node.inputs) == 2 and node.steps[0].is_first:
        stored = pipeline.with_slots({name: node.inputs[1]})
        is_decoded = own_decode and stored.columns[name] == ENCODED
        return tied(_then(stored, name, own_decode) if own_decode and is_decoded else stored, name, target)
    if type(target) is not type(follower.target) or (isinstance(target, Mask) and target.values):
        raise ValueError(
            f"{name!r} has already been read as {follower.target!r}. Call with_targets before cache and map"
        )
    return pipeline, replace(follower, target=target)


def tied_as_before(pipeline: Pipeline, follower: AttachedTarget, classes: str | None) -> Pipeline:
    """For a target that was stored. `classes` is the dtype of a mask that is an image file."""
    if isinstance(follower.target, InstanceNumbers):
        return pipeline
    if isinstance(follower.target, Objects):
        check_flip_pairs(spec := pipeline.columns[name := follower.name], follower.target)
        if "image" not in pipeline.columns:  # they know its size themselves
            step = FittingStep(_place_of(name), follower.target, None).infer((spec, spec))
            return pipeline.map([name, name], [step], [name])
    check_can_tie(pipeline, follower.name, follower.target)
    return _fitted(pipeline, follower, classes=classes, is_settled=True)


def with_image(pipeline: Pipeline, targets: Mapping[str, Target]) -> Pipeline:
    """The one column of images that is no target is named `image`, as `fl.open` names a sole one."""
    fields = [
        column for each in targets.values() if isinstance(each, Objects) for _, column in each.fields or ()
    ]
    others = {name: spec for name, spec in pipeline.columns.items() if name not in (*targets, *fields)}
    found = [name for name in others if is_image(others[name])] or [
        name for name in others if others[name] == ENCODED
    ]
    if "image" in pipeline.columns or len(found) != 1:
        return pipeline
    return pipeline.renamed({found[0]: "image"})


def _stored(pipeline: Pipeline, name: str) -> tuple[Slot, Decode | None]:
    """A column as its files, if it has only been decoded, and what decodes those."""
    node = pipeline.maker_of(name)
    if (
        node
        and len(node.steps) == 1
        and node.steps[0].inputs == (ENCODED,)
        and isinstance(op := node.steps[0].op, Decode)
    ):
        return node.inputs[0], op
    return pipeline.slots[name], None


def _with_stored_image(pipeline: Pipeline, decode: Decode | None = None) -> tuple[Pipeline, Decode | None]:
    """With the column that tells the image's size most cheaply. `decode` is in place of its own."""
    slot, own = _stored(pipeline, "image")
    pipeline = pipeline.with_slots({_STORED: slot})
    return pipeline, decode or own or Decode() if pipeline.columns[_STORED] == ENCODED else None


def _fitted(
    pipeline: Pipeline,
    follower: AttachedTarget,
    *,
    decode: Decode | None = None,
    own_decode: Decode | None = None,
    classes: str | None = None,
    judges: Literal["stored"] | None = None,
    is_settled: bool = False,
) -> Pipeline:
    name, target, kept = follower.name, follower.target, [*dict.fromkeys([*pipeline.slots, follower.name])]
    assert not isinstance(target, InstanceNumbers)
    inputs = [_STORED, name] if name in pipeline.slots else [_STORED]
    pipeline, decode = _with_stored_image(pipeline, decode)
    step = FittingStep(
        _place_of(name), target, decode, own_decode, classes, follower.scale, is_settled, judges
    )
    pipeline = pipeline.map(inputs, [step.infer(tuple(pipeline.columns[each] for each in inputs))], [name])
    if last := WithoutSize() if isinstance(target, Matrix) else own_decode:
        pipeline = _then(pipeline, name, last)
    return Pipeline(pipeline.source, pipeline.nodes, {each: pipeline.slots[each] for each in kept})


def _place_of(name: str) -> StepId:
    return StepId(0, f"the target {name!r}")


def _then(pipeline: Pipeline, name: str, op: Transform) -> Pipeline:
    return pipeline.then(name, op, StepId(0, f"decoding {name!r}"))


def _first_rows(
    pipeline: Pipeline,
    names: Sequence[str],
    learn: Callable[[list[Column], BatchContext], Learned],
    most: int = _ROWS_TRIED,
) -> Iterator[Learned]:
    """From each of some rows that can be read. A bad one is not yet an error, unless all are bad."""
    plan, failures = Plan(pipeline, names, Options(fuse=False)), []
    rows = np.unique(np.linspace(0, len(pipeline) - 1, min(len(pipeline), most), dtype=np.int64))
    for row in rows[:, None]:
        context = plan.make_context(row, row, seed=0)
        try:
            read = plan.read(context)
            columns = [files_of(read[name], pipeline.columns[name]) for name in names]
            with context.reading(columns[-1].paths).error_context(f"the target {names[-1]!r}"):
                yield learn(columns, context)
        except SampleError as error:
            failures.append(error)
    if failures and len(failures) == len(rows):
        raise failures[0]


def _dtype_of_classes(pipeline: Pipeline, name: str, mask: Mask) -> np.dtype[np.generic]:
    spec = ENCODED if pipeline.columns[name] == PATHS else pipeline.columns[name]

    def read(columns: list[Column], context: BatchContext) -> Array:
        return MaskReader(mask).read(columns[0], spec, context.buffers)[0]

    masks = [*_first_rows(pipeline, [name], read)]
    if not mask.values and not any(map(np.any, masks)):  # as in scans, most of which show nothing
        masks += itertools.islice(filter(np.any, _first_rows(pipeline, [name], read, _ROWS_SEARCHED)), 1)
    if not mask.values and {value for each in masks for value in np.unique(each).tolist()} == {0, 255}:
        raise DataError(
            f'The masks in {name!r} hold only 0 and 255. If 255 is the object, pass values="binary". '
            "If it is meant to be ignored, say so with values={0: 0, 255: 255}"
        )
    return np.result_type(np.uint8, np.min_scalar_type(mask.fill or 0), *(each.dtype for each in masks))


def _scale_of(pipeline: Pipeline, name: str, own_decode: Decode | None) -> int:
    pipeline, decode = _with_stored_image(pipeline)

    def scale(read: list[Column], context: BatchContext) -> int:
        image, own = (
            sizes_of(*pair, context.buffers)[0] for pair in zip(read, (decode, own_decode), strict=True)
        )
        return max(round(own[0] / image[0]), 1)

    return next(_first_rows(pipeline, [_STORED, name], scale), 1)


def following(
    before: Pipeline,
    steps: Sequence[Step],
    inputs: Sequence[str],
    outputs: Sequence[str],
    followers: AttachedTargets,
) -> tuple[Pipeline, list[Slot]]:
    """With the targets through the image's steps, and what those must wait for. They look at one target at most."""
    if "image" not in inputs or "image" not in outputs:
        return before, []
    pipeline, after = before, list[Slot]()
    guide = next((guide_of(followers, kind) for step in steps for kind in looked_at(step)), None)
    for name in sorted(followers.keys() - set(outputs), key=lambda name: (name != guide, name)):
        follower = followers[name]
        for step in (each for outer in steps for each in outer.within()):
            if isinstance(step.op, Decode) and step.inputs == (ENCODED,):
                pipeline = _fitted_again(pipeline, follower, step, is_first=step is steps[0])
        if not (own := followed(steps, follower, chooses=name == guide)):
            continue
        if isinstance(follower.target, Matrix):
            pipeline = _with_size(pipeline, follower)
        pipeline = pipeline.map([name], inferred_over(pipeline, own, [name]), [name], after)
        if isinstance(follower.target, Matrix):
            pipeline = _then(pipeline, name, WithoutSize())
        if name == guide:
            after = [pipeline.slots[name]]
    return pipeline, after


def _with_size(pipeline: Pipeline, follower: AttachedTarget) -> Pipeline:
    """A matrix as it is on the way. Past a cache, say, only the image still knows the size."""
    node = pipeline.maker_of(follower.name)
    if not (node and isinstance(node.steps[-1].op, WithoutSize)):
        return _with_size(_fitted(pipeline, follower), follower)
    return pipeline.with_slots({follower.name: node.inputs[0]})


def _fitted_again(
    pipeline: Pipeline, follower: AttachedTarget, decoding: Step, *, is_first: bool
) -> Pipeline:
    """A user's Decode replaces the source's, and may give another size. An aligned image is turned as it says."""
    decode, image, nodes = decoding.op, _stored(pipeline, "image")[0], list(pipeline.nodes)
    assert isinstance(decode, Decode)
    fitted = None
    for number, node in enumerate(nodes if is_first else ()):
        step = node.steps[0]
        if isinstance(step, FittingStep) and node.inputs[0] == image and step.id == _place_of(follower.name):
            own = step.own_decode and replace(step.own_decode, apply_exif=decode.apply_exif)
            nodes[number] = replace(
                node, steps=(replace(step, decode=decode, own_decode=own, is_settled=True),)
            )
            fitted = node.outputs
        elif node.inputs == fitted and isinstance(step.op, Decode):
            turned = replace(step, op=replace(step.op, apply_exif=decode.apply_exif))
            nodes[number] = replace(node, steps=(turned, *node.steps[1:]))
    if reframes(decoding) and not fitted:
        raise DataError(
            f"{decoding.id.title}: {follower.name!r} has been fitted to the image as it is decoded by default. "
            "Make this Decode the first step, outside any container and before cache and concat"
        )
    return Pipeline(pipeline.source, nodes, pipeline.slots)


def refitted(pipeline: Pipeline, followers: AttachedTargets) -> Pipeline:
    """With the sizes checked again, after users' code has made the image or the targets anew."""
    for name, follower in followers.items():
        if isinstance(follower.target, InstanceNumbers):
            raise DataError(f"{name!r} might no longer fit the image. Put T.InstanceMap after this step")
        if not isinstance(follower.target, Matrix):
            is_whole = isinstance(follower.target, Objects) or is_image(pipeline.columns[name])
            if not is_whole or not is_image(pipeline.columns["image"]):
                raise DataError(
                    f"{name!r} is a target, so it and 'image' must stay images. Name other output_columns"
                )
            pipeline = _fitted(pipeline, follower, is_settled=True)
    return pipeline
