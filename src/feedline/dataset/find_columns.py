"""Which columns hold a dataset's images and labels, for jobs that are told neither."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from feedline.batch.column import Column
from feedline.core.errors import DataError, suggestion
from feedline.core.spec import Spec, is_image
from feedline.dataset.decoding import with_decoding
from feedline.plan.pipeline import Pipeline
from feedline.transforms.decoding import ENCODED

Label: TypeAlias = int | str

LABEL_NAMES = ("label", "fine_label", "labels")


def may_be_image(spec: Spec) -> bool:
    return is_image(spec) or spec == ENCODED


def image_column(columns: Mapping[str, Spec], name: str | None = None) -> str:
    """The column that is asked for, or `image`, or the only one of pixels, or else the only one of bytes."""
    if name is not None and name not in columns:
        raise ValueError(f"There is no column {name!r}. {suggestion(str(name), columns)}")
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
