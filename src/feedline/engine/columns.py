"""Finding, decoding, renaming and inferring a dataset's columns."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.core.errors import DataError, SampleError, format_list, suggest_name
from feedline.core.spec import Spec, is_image
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Plan
from feedline.engine.source import Options, Source
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.step import Step, StepId, infer_chain

_KEY = 0

Label: TypeAlias = int | str

LABEL_NAMES = ("label", "fine_label", "labels")

_ROWS_TRIED = 16


def with_decoding(pipeline: Pipeline, name: str, decode: Decode | None = None) -> Pipeline:
    return pipeline.then(name, decode or Decode(), StepId(_KEY, f"decoding {name!r}"))


def is_sources_decoding(step: Step) -> bool:
    return isinstance(step.op, Decode) and step.id.key == _KEY


def is_plain_decoding(step: Step) -> bool:
    """Whether it is a source's own, or says no more than that."""
    return is_sources_decoding(step) or step.op == Decode()


def ready_for(steps: Sequence[Step], pipeline: Pipeline, names: Sequence[str]) -> Pipeline:
    """If the steps begin with Decode, the columns as bytes again, so that its options have their effect."""
    if not isinstance(steps[0].op, Decode):
        return pipeline
    encoded = {
        node.outputs[0]: node.inputs[0]
        for node in pipeline.nodes
        if len(node.inputs) == 1 and [*map(is_plain_decoding, node.steps)] == [True]
    }
    slots = {
        name: encoded.get(slot, slot) if name in names else slot for name, slot in pipeline.slots.items()
    }
    return Pipeline(pipeline.source, pipeline.nodes, slots)


def may_be_image(spec: Spec) -> bool:
    return is_image(spec) or spec == ENCODED


def image_column(columns: Mapping[str, Spec], name: str | None = None) -> str:
    """The column that is asked for, or `image`, or the only one of pixels, or else the only one of bytes."""
    if name is not None and name not in columns:
        raise ValueError(f"There is no column {name!r}. {suggest_name(str(name), columns)}")
    if name is None and "image" in columns:
        name = "image"
    candidates = columns if name is None else {name: columns[name]}
    found = [each for each, spec in candidates.items() if is_image(spec)]
    found = found or [each for each, spec in candidates.items() if spec == ENCODED]
    if len(found) == 1:
        return found[0]
    seen = ", ".join(f"{each!r} is {candidates[each]}" for each in found or candidates)
    if found:
        raise DataError(f"Several columns may hold images: {seen}. Choose one with column= or --column")
    raise DataError(f"Looked for a column of images, but {seen}")


def as_pixels(pipeline: Pipeline, name: str) -> Pipeline:
    return with_decoding(pipeline, name) if pipeline.columns[name] == ENCODED else pipeline


def label_column(columns: Mapping[str, Spec]) -> str | None:
    """The column that gives each row one class, by number or by name."""
    specs = ((name, columns[name]) for name in LABEL_NAMES if name in columns)
    return next(
        (name for name, spec in specs if spec.dtype.kind in "biuU" and spec.shape in ((), (1,))), None
    )


def label_of(value: Any) -> Label:
    return value if isinstance(value, str) else int(value.item())


def class_name(label: Label, classes: Sequence[str] | None) -> str:
    return classes[label] if classes and isinstance(label, int) and 0 <= label < len(classes) else str(label)


def values_of(column: Column) -> Any:
    """Those of a loaded column."""
    return column.values


def checked_names(given: object, more: Mapping[str, object], columns: Collection[str]) -> dict[str, str]:
    """The new name for each old one."""
    names: dict[Any, Any] = (
        {**given, **more} if isinstance(given, Mapping) else dict(more) if given is None else {}
    )
    if not names or not all(isinstance(each, str) and each for pair in names.items() for each in pair):
        raise TypeError(
            'rename takes a new name for each old one, as in rename(img="image") or rename({"img": "image"})'
        )
    for old, new in names.items():
        if old not in columns:
            hint = f"The old name comes first, as in rename({new}={old!r})" if new in columns else ""
            raise ValueError(f"rename: there is no column {old!r}. {hint or suggest_name(old, columns)}")
    after = [names.get(name, name) for name in columns]
    if taken := {new for new in names.values() if after.count(new) > 1}:
        raise ValueError(
            f"rename: two columns would be named {format_list(sorted(taken))}. Drop one with keep first"
        )
    return names


def inferred_over(source: Source, steps: Sequence[Step], names: Sequence[str]) -> list[Step]:
    """The steps with their specs. A bad first row is not yet an error: a Loader may be told to skip it."""
    specs, failures = tuple(source.columns[name] for name in names), []
    for row in range(max(min(len(source), _ROWS_TRIED), 1)):
        try:
            return infer_chain(steps, specs, functools.cache(functools.partial(_example, source, names, row)))
        except SampleError as error:
            failures.append(error)
    raise failures[0]


def _example(source: Source, names: Sequence[str], row: int) -> tuple[list[Column], BatchContext]:
    if not len(source):
        raise DataError("A function cannot be mapped over a dataset with no rows")
    plan = Plan(source, names, Options(fuse=False))
    context = plan.make_context(np.array([row]), np.array([row]), seed=0)
    with context.error_context():
        read = [
            each if each.user_objects else each.load(context.buffers) for each in plan.read(context).values()
        ]
    return [Column(each.values, each.layout, user_objects=each.user_objects) for each in read], context
