"""Making a column of objects from users' dicts or columns. Some rows are read to learn its fields."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.core.errors import DataError, RowError, format_list, suggest_name
from feedline.core.spec import DICTS, ObjectsSpec, Spec
from feedline.engine.pipeline import Pipeline
from feedline.engine.probe import Probe, spread_rows
from feedline.ops.object_dicts import (
    ExtractKeyStep,
    ImageObjects,
    ToDictsStep,
    ToObjectsStep,
    find_scalars,
    infer_fields,
)
from feedline.ops.step import StepId
from feedline.ops.targets import Objects

_DICTS_TRIED, _DICTS_SEARCHED = 8, 1024


def gather_objects(pipeline: Pipeline, name: str, target: Objects, step_id: StepId) -> Pipeline:
    """Make the column of objects `name`, in place of the columns that it is made from."""
    inputs, target = _find_inputs(pipeline.columns, name, target)
    step = ToObjectsStep(step_id, target).infer(tuple(pipeline.columns[column] for column in inputs))
    fields, per_image = _learn_fields(pipeline, inputs, step, None)
    gathered = pipeline
    for key, spec in per_image.items():
        if key in (*pipeline.columns, name):
            raise DataError(
                f"{key!r} in {inputs[0]!r} is one value for each image, so it would become a column, but that name "
                "is taken. Name the objects' own entries in fields"
            )
        gathered = gathered.map(
            inputs, [ExtractKeyStep(step_id, target, key, inputs=(DICTS,), outputs=(spec,))], [key]
        )
    gathered = gathered.map(
        inputs, [replace(step, extracted_keys=tuple(per_image), outputs=(ObjectsSpec(fields),))], [name]
    )
    gone = {*inputs, *_list_sibling_lists(pipeline.columns, inputs[0])} - {name}
    return gathered.keep([column for column in gathered.columns if column not in gone])


def objects_to_dicts(pipeline: Pipeline, names: Sequence[str], step_id: StepId) -> Pipeline:
    """Turn any objects among these columns into dicts, as users' functions take them."""
    for name in names:
        if isinstance(spec := pipeline.columns[name], ObjectsSpec):
            step = ToDictsStep(step_id, Objects(spec.box_format), inputs=(spec,), outputs=(DICTS,))
            pipeline = pipeline.map([name], [step], [name])
    return pipeline


def regather_objects(pipeline: Pipeline, name: str, before: ObjectsSpec, step_id: StepId) -> Pipeline:
    """Make objects again from the dicts that a function returned, in the format in which it got them."""
    step = ToObjectsStep(step_id, Objects(before.box_format, normalized=before.normalized)).infer((DICTS,))
    fields, _ = _learn_fields(pipeline, [name], step, before.fields)
    spec = ObjectsSpec(fields, before.box_format, before.normalized)
    return pipeline.map([name], [replace(step, outputs=(spec,))], [name])


def find_stored_classes(pipeline: Pipeline, name: str, target: Objects) -> Sequence[str] | None:
    """Return the class names that the files give to the column that is about to become the objects' `labels`."""
    if isinstance(pipeline.columns.get(name), ObjectsSpec) or not len(pipeline):
        return None
    column = dict(_find_inputs(pipeline.columns, name, target)[1].fields or ()).get("labels")
    if not column or column not in pipeline.columns or (origin := pipeline.lineage(column, 0)).steps:
        return None
    classes = origin.table.get_class_names(origin.name)
    if any(
        table.get_class_names(origin.name) != classes
        for table in pipeline.tables()
        if origin.name in table.columns
    ):
        raise DataError(
            f"The classes of {column!r} differ between the joined datasets, so a label would mean two things. "
            "Call with_targets on each before concat"
        )
    return classes


def _find_inputs(columns: Mapping[str, Spec], name: str, target: Objects) -> tuple[list[str], Objects]:
    """Return the columns to read, and the target with `fields` as `ToObjectsStep` takes them."""
    parts = {other.removeprefix(f"{name}."): other for other in columns if other.startswith(f"{name}.")}
    fields = dict(target.fields or (parts if name not in columns and "boxes" in parts else ()))
    if fields and "boxes" not in fields:
        raise ValueError(f"fields must say where 'boxes' are, but it has only {format_list(fields)}")
    dicts = [name] if columns.get(name) == DICTS else [other for other in columns if columns[other] == DICTS]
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
    problem = f"{name!r} is {columns[name]}" if name in columns else f"there is no column {name!r}"
    raise DataError(
        f"with_targets: Objects are a column of dicts, but {problem}. Or name a column for each field, as in "
        f"fields={{'boxes': 'objects.bbox', 'labels': 'objects.category'}}. There are {format_list(columns)}"
    )


def _list_sibling_lists(columns: Mapping[str, Spec], column: str) -> list[str]:
    """Return the other lists of a column's struct. They would keep the rows of objects that a crop removes."""
    struct = column[: column.rfind(".") + 1]
    return [name for name, spec in columns.items() if struct and name.startswith(struct) and spec.shape]


def _learn_fields(
    pipeline: Pipeline, inputs: Sequence[str], step: ToObjectsStep, earlier: Mapping[str, Spec] | None
) -> tuple[dict[str, Spec], dict[str, Spec]]:
    """Return the specs of the objects' fields, and of the entries that become columns.

    A bad row is not yet an error, unless most are bad.
    """
    probe, rows, per_image = Probe(pipeline, inputs), list[ImageObjects](), dict[str, Spec]()

    def parse(columns: list[Column], context: BatchContext) -> ImageObjects:
        with context.error_context(step.id.title):
            (entries,) = step.read_entries(columns, context)
            if earlier is None and not step.op.fields:
                per_image.update(find_scalars(entries))
            try:
                return step.parse_row({key: entries[key] for key in entries if key not in per_image})
            except DataError as error:
                raise RowError(0, str(error)) from None

    first_rows = spread_rows(len(pipeline), _DICTS_TRIED)
    rows += probe.scan(first_rows, parse)
    errors = probe.errors
    if not (earlier or errors or any(row.length for row in rows)):  # an image with no objects shows no fields
        for row in probe.scan(np.setdiff1d(spread_rows(len(pipeline), _DICTS_SEARCHED), first_rows), parse):
            rows.append(row)
            if row.length or probe.errors:
                break
        errors = probe.errors
    if len(errors) > sum(row.length > 0 for row in rows):
        raise errors[0]
    if "boxes" not in (fields := infer_fields(rows, earlier or {})) and not earlier:
        raise DataError(
            f"{step.id.title}: none of {len(rows):,} rows of {format_list(inputs)} has 'boxes'. "
            "Say where those are, as in fields={'boxes': 'bbox'}"
        )
    return fields if "boxes" in fields else dict(earlier or {}), per_image
