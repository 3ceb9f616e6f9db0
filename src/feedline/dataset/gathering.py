"""Making a column of objects from users' dicts or columns. Some rows are read to learn its fields."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from feedline.core.errors import DataError, RowError, SampleError, listing, suggestion
from feedline.core.spec import DICTS, ObjectsSpec, Spec
from feedline.plan.pipeline import Pipeline
from feedline.plan.program import Program
from feedline.plan.source import Options
from feedline.steps.step import Place
from feedline.targets.dicts import EntryStep, GatheringStep, ListingStep, Row, fields_of, single_values
from feedline.targets.kinds import Objects

_DICTS_TRIED, _DICTS_SEARCHED = 8, 1024


def gathered(pipeline: Pipeline, name: str, target: Objects, place: Place) -> Pipeline:
    """With the column `name` in place of those that it is made from."""
    inputs, target = _inputs(pipeline.columns, name, target)
    step = GatheringStep(place, target).infer(tuple(pipeline.columns[each] for each in inputs))
    fields, singles = _learned(pipeline, inputs, step, None)
    made = pipeline
    for key, spec in singles.items():
        if key in (*pipeline.columns, name):
            raise DataError(
                f"{key!r} in {inputs[0]!r} is one value for each image, so it would become a column, but that name "
                "is taken. Name the objects' own entries in fields"
            )
        made = made.mapped(inputs, [EntryStep(place, target, key, inputs=(DICTS,), outputs=(spec,))], [key])
    made = made.mapped(inputs, [replace(step, apart=tuple(singles), outputs=(ObjectsSpec(fields),))], [name])
    gone = {*inputs, *_lists_beside(pipeline.columns, inputs[0])} - {name}
    return made.kept([each for each in made.columns if each not in gone])


def listed(pipeline: Pipeline, names: Sequence[str], place: Place) -> Pipeline:
    """With any objects among these columns as dicts."""
    for name in names:
        if isinstance(spec := pipeline.columns[name], ObjectsSpec):
            step = ListingStep(place, Objects(spec.box_format), inputs=(spec,), outputs=(DICTS,))
            pipeline = pipeline.mapped([name], [step], [name])
    return pipeline


def gathered_again(pipeline: Pipeline, name: str, before: ObjectsSpec, place: Place) -> Pipeline:
    """From the dicts that a function has given, in the format that it was given them."""
    step = GatheringStep(place, Objects(before.box_format, normalized=before.normalized)).infer((DICTS,))
    fields, _ = _learned(pipeline, [name], step, before.fields)
    spec = ObjectsSpec(fields, before.box_format, before.normalized)
    return pipeline.mapped([name], [replace(step, outputs=(spec,))], [name])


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
        raise ValueError(f"fields must say where 'boxes' are, but it has only {listing(fields)}")
    dicts = [name] if columns.get(name) == DICTS else [each for each in columns if columns[each] == DICTS]
    if fields.get("boxes") in columns and dicts != [name]:
        for column in fields.values():
            if column not in columns:
                raise ValueError(f"fields: there is no column {column!r}. {suggestion(column, columns)}")
        if name in columns and name not in fields.values():
            raise ValueError(f"with_targets: there is already a column {name!r}. Choose another name")
        return [fields[field] for field in sorted(fields)], replace(target, fields=sorted(fields.items()))
    if len(dicts) == 1 and (name in dicts or name not in columns):
        keys = [(field, key.removeprefix(f"{dicts[0]}.")) for field, key in fields.items()]
        return dicts, replace(target, fields=keys or None)
    if fields and not dicts:
        raise ValueError(
            f"fields: there is no column {fields['boxes']!r}. {suggestion(fields['boxes'], columns)}"
        )
    found = f"{name!r} is {columns[name]}" if name in columns else f"there is no column {name!r}"
    raise DataError(
        f"with_targets: Objects are a column of dicts, but {found}. Or name a column for each field, as in "
        f"fields={{'boxes': 'objects.bbox', 'labels': 'objects.category'}}. There are {listing(columns)}"
    )


def _lists_beside(columns: Mapping[str, Spec], column: str) -> list[str]:
    """The other lists of its struct. They would keep the rows of objects that a crop removes."""
    struct = column[: column.rfind(".") + 1]
    return [name for name, spec in columns.items() if struct and name.startswith(struct) and spec.shape]


def _learned(
    pipeline: Pipeline, inputs: Sequence[str], step: GatheringStep, earlier: Mapping[str, Spec] | None
) -> tuple[dict[str, Spec], dict[str, Spec]]:
    """The fields, and the entries that become columns. A bad row is not yet an error, unless most are bad."""
    program = Program(pipeline, [*dict.fromkeys(inputs)], Options(fuse=False))
    rows, failures, singles = list[Row](), list[SampleError](), dict[str, Spec]()
    for tried, row in enumerate(_spread(len(pipeline))):
        if tried >= _DICTS_TRIED and (earlier or failures or any(each.length for each in rows)):
            break
        samples = program.samples(np.array([row]), np.array([row]), seed=0, on_flaw=lambda row, flaw: None)
        try:
            with samples.blaming(step.place.title):
                read = program.read(samples)
                (entries,) = step.entries([read[name] for name in inputs], samples)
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
            f"{step.place.title}: none of {len(rows):,} rows of {listing(inputs)} has 'boxes'. "
            "Say where those are, as in fields={'boxes': 'bbox'}"
        )
    return fields if "boxes" in fields else dict(earlier or {}), singles


def _spread(length: int) -> list[int]:
    """A few rows from all over, and then more."""
    counts = min(length, _DICTS_TRIED), min(length, _DICTS_SEARCHED)
    return [*dict.fromkeys(row for n in counts for row in np.linspace(0, length - 1, n, dtype=int).tolist())]
