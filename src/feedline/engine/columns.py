"""Finding, decoding and renaming a dataset's columns, and the steps that they go through."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.core.errors import DataError, SampleError, format_list, suggest_name
from feedline.core.spec import Spec, is_image
from feedline.engine.pipeline import Pipeline
from feedline.engine.probe import Probe
from feedline.engine.source import Source
from feedline.engine.wrappers import Mixed
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.fitting import ReadTarget
from feedline.ops.python import PythonStep
from feedline.ops.step import Step, StepId, infer_chain

Label: TypeAlias = int | str

LABEL_NAMES = ("label", "fine_label", "labels")
"""What a column of labels may be called, in order of preference."""

_SOURCE_STEP_KEY = 0  # the key of a step that no user mapped
_MAX_EXAMPLE_ROWS = 16
_EMPTY_LIST = Spec(float, (0,))  # whose dtype is only NumPy's default


def choose_image_column(columns: Mapping[str, Spec], name: str | None = None) -> str:
    """Choose the column of images: `name`, or `image`, or the only one of pixels, or the only one of bytes."""
    if name is not None and name not in columns:
        raise ValueError(f"There is no column {name!r}. {suggest_name(str(name), columns)}")
    if name is None and "image" in columns:
        name = "image"
    candidates = columns if name is None else {name: columns[name]}
    images = [column for column, spec in candidates.items() if is_image(spec)]
    images = images or [column for column, spec in candidates.items() if spec == ENCODED]
    if len(images) == 1:
        return images[0]
    seen = ", ".join(f"{column!r} is {candidates[column]}" for column in images or candidates)
    if images:
        raise DataError(f"Several columns may hold images: {seen}. Choose one with column= or --column")
    raise DataError(f"Looked for a column of images, but {seen}")


def find_label_column(columns: Mapping[str, Spec]) -> str | None:
    """Find the column that gives each row one class, by number or by name."""
    for name in LABEL_NAMES:
        if (spec := columns.get(name)) and spec.dtype.kind in "biuU" and spec.shape in ((), (1,)):
            return name
    return None


def may_be_image(spec: Spec) -> bool:
    """Whether a column holds pixels, or bytes that could be image files."""
    return is_image(spec) or spec == ENCODED


def to_label(value: Any) -> Label:
    """Convert one row of a label column to a Python `int` or `str`."""
    return value if isinstance(value, str) else int(value.item())


def format_label(label: Label, classes: Sequence[str] | None) -> str:
    """Return a label's class name, or the label itself as text if it has none."""
    return classes[label] if classes and isinstance(label, int) and 0 <= label < len(classes) else str(label)


def get_values(column: Column) -> Any:
    """Return a loaded column's values untyped, for callers that know which form they have."""
    return column.values


def add_decoding(pipeline: Pipeline, name: str, decode: Decode | None = None) -> Pipeline:
    """Decode a column of image files, as a step of the source and not of the user."""
    return pipeline.then(name, decode or Decode(), StepId(_SOURCE_STEP_KEY, f"decoding {name!r}"))


def ensure_decoded(pipeline: Pipeline, name: str) -> Pipeline:
    """Decode a column if it still holds image files."""
    return add_decoding(pipeline, name) if pipeline.columns[name] == ENCODED else pipeline


def is_source_decoding(step: Step) -> bool:
    """Whether this is a `Decode` that the source added."""
    return isinstance(step.op, Decode) and step.id.key == _SOURCE_STEP_KEY


def is_plain_decoding(step: Step) -> bool:
    """Whether this is the source's `Decode`, or a user's with default arguments."""
    return is_source_decoding(step) or step.op == Decode()


def undo_default_decoding(steps: Sequence[Step], pipeline: Pipeline, names: Sequence[str]) -> Pipeline:
    """If the steps begin with `Decode`, turn the columns back into bytes, so that its options take effect."""
    if not isinstance(steps[0].op, Decode):
        return pipeline
    encoded = {
        node.outputs[0]: node.inputs[0]
        for node in pipeline.nodes
        if len(node.inputs) == len(node.steps) == 1 and is_plain_decoding(node.steps[0])
    }
    return pipeline.with_slots(
        {name: encoded[slot] for name, slot in pipeline.slots.items() if name in names and slot in encoded}
    )


def parse_renames(names: object, keywords: Mapping[str, object], columns: Collection[str]) -> dict[str, str]:
    """Check the arguments of `Dataset.rename`, and return the new name for each old one."""
    renames: dict[Any, Any] = {}
    if names is None or isinstance(names, Mapping):
        renames = {**(names or {}), **keywords}
    if not renames or not all(isinstance(name, str) and name for name in (*renames, *renames.values())):
        raise TypeError(
            'rename takes a new name for each old one, as in rename(img="image") or rename({"img": "image"})'
        )
    for old, new in renames.items():
        if old not in columns:
            hint = f"The old name comes first, as in rename({new}={old!r})" if new in columns else ""
            raise ValueError(f"rename: there is no column {old!r}. {hint or suggest_name(old, columns)}")
    after = [renames.get(name, name) for name in columns]
    if taken := {new for new in renames.values() if after.count(new) > 1}:
        raise ValueError(
            f"rename: two columns would be named {format_list(sorted(taken))}. Drop one with keep first"
        )
    return renames


def walk_steps(source: Source, name: str) -> Iterator[Step]:
    """Yield every step that a column has been through in any of its rows, starting with the last `map`.

    `Source.lineage` follows one row, and so only one part of a `concat` and one branch of a container.
    """
    if name not in source.columns:
        return
    if isinstance(source, Mixed):
        yield from source.steps_on(name)
    if not isinstance(source, Pipeline):
        for child in source.children:
            yield from walk_steps(child, name)
        return
    slot = source.slots[name]
    for node in reversed(source.nodes):
        if slot in node.outputs:
            yield from node.steps
            if isinstance(node.steps[0], ReadTarget) and len(node.inputs) == 1:  # a new matrix
                return
            slot = node.get_input(slot)
    yield from walk_steps(source.source, str(slot))


def infer_steps(source: Source, steps: Sequence[Step], names: Sequence[str]) -> list[Step]:
    """Fill in the specs of steps that are mapped over these columns.

    Users' functions are tried on the first good row. A bad one is not yet an error, as a Loader may skip it.
    """
    specs, errors = tuple(source.columns[name] for name in names), []
    inferred: list[Step] = []
    for row in range(max(min(len(source), _MAX_EXAMPLE_ROWS), 1)):
        example = functools.cache(functools.partial(_read_example, source, names, row))
        try:
            inferred = infer_chain(steps, specs, example)
        except SampleError as error:
            errors.append(error)
        else:
            if not any(isinstance(step, PythonStep) and _EMPTY_LIST in step.first_row for step in inferred):
                break
    if steps and not inferred:
        raise errors[0]
    return inferred


def _read_example(source: Source, names: Sequence[str], row: int) -> tuple[list[Column], BatchContext]:
    if not len(source):
        raise DataError("A function cannot be mapped over a dataset with no rows")
    columns, context = Probe(source, names).read([row])
    with context.error_context():
        columns = [column if column.user_objects else column.load(context.buffers) for column in columns]
    # They are not owned, so that no step edits the example in place.
    return [Column(c.values, c.layout, user_objects=c.user_objects) for c in columns], context
