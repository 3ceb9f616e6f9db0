"""Class names, which last only as long as the labels keep their numbers."""

import copy
import functools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.objects import Annotations
from feedline.core.errors import DataError
from feedline.core.spec import DICTS, Array, ObjectsSpec, Spec
from feedline.engine.columns import LABEL_NAMES, may_be_image, walk_steps
from feedline.engine.pipeline import Pipeline
from feedline.engine.probe import Probe, spread_rows
from feedline.ops.following import find_class_pairs

NO_CATEGORY = -1
"""The category id of a label that stands for none, such as a reserved background."""

_LABEL_ROWS_PER_CLASS, _LABEL_BATCH_SIZE = 8, 1024
_OBJECT_ROWS_PER_CLASS, _OBJECT_BATCH_SIZE = 4, 16
_MAX_OBJECT_ROWS_FROM_PYTHON = 256


class ClassNames:
    """The name of each label of a dataset, and for COCO its category id."""

    _label_column: str | None = None
    """The column that the names belong to, once it has been renamed or dropped. Until then its name tells."""

    def __init__(self, names: Sequence[str] | None, category_ids: Sequence[int] | None = None) -> None:
        self._declared = None if names is None else tuple(names)
        self._ids = None if category_ids is None else tuple(category_ids)

    @property
    def names(self) -> tuple[str, ...] | None:
        """The names, or None if they are unknown or a step has renumbered the labels. This may read rows."""
        return self._declared

    @property
    def category_ids(self) -> tuple[int, ...] | None:
        return self._ids if self._ids and self.names else None

    def find_pairs(self) -> tuple[tuple[int, int], ...]:
        """Find the labels that a flip swaps. `names` may be slow, so it is asked only if there could be any."""
        return find_class_pairs(self._declared) and find_class_pairs(self.names)

    def with_names(self, names: Sequence[str]) -> "ClassNames":
        """Replace the names, unless a known name would move to another label.

        The category ids are kept only if there are as many names as before.
        """
        declared = self._declared or ()
        old = {name: label for label, name in enumerate(declared)}
        new = {name: label for label, name in enumerate(names)}
        moved = [name for name in new if name in old and old[name] != new[name]]
        are_distinct = len(new) == len(names) and len(old) == len(declared)
        if moved and are_distinct and self.names:
            label = old[moved[0]]
            raise ValueError(
                f"with_classes changes no label, so the rows of {moved[0]!r} would keep the label {label}, "
                f"which would stand for {names[label] if label < len(names) else 'no class'!r}. "
                "Map a function that renumbers the labels first, or give the source these classes"
            )
        ids = self.category_ids
        return ClassNames(names, ids if ids and len(ids) == len(names) else None)

    def after_concat(self, other: "ClassNames") -> "ClassNames":
        """Return the names for the rows of two datasets that have the same. Category ids must agree to be kept."""
        return self if self.category_ids == other.category_ids else ClassNames(self.names)

    def after_change(self, before: Pipeline, after: Pipeline, replaced: Collection[str]) -> "ClassNames":
        """Return the names for the pipeline `after`, in which the columns `replaced` have new values."""
        labels = next((name for name in (self._label_column, *LABEL_NAMES) if name in before.columns), None)
        if labels and labels not in after.columns and self._label_column is None:
            return self._with_label_column(labels)
        if labels:
            candidates = [labels]
        else:  # any column may hold the labels, unless objects do
            candidates = [] if any(map(_has_object_labels, before.columns.values())) else list(before.columns)
        changed = [name for name in candidates if name in replaced and _may_be_labels(before.columns[name])]
        runs_python = any(step.runs_python for step in after.steps[len(before.steps) :])
        changed += [
            name
            for name in replaced
            if _has_object_labels(before.columns.get(name)) and (runs_python or after.columns[name] == DICTS)
        ]
        return (
            _UnverifiedNames(self, before, after, changed) if changed and self._declared is not None else self
        )

    def after_rename(self, before: Pipeline, renames: Mapping[str, str]) -> "ClassNames":
        """Return the names once columns are renamed.

        They follow their column, unless another becomes the labels, as CIFAR-100's coarse labels may.
        """
        current = self._label_column or _find_labels(before) or self._find_stored_column(before)
        new_labels = _find_labels(before.rename(renames))
        promoted = next((old for old, new in renames.items() if new == new_labels), None)
        if promoted is None or promoted == current:
            return self._with_label_column(current and renames.get(current, current))
        stored = _read_stored_names(before, promoted)
        return self if current is None and (self._declared or not stored) else ClassNames(stored)

    def _find_stored_column(self, pipeline: Pipeline) -> str | None:
        """Find the column to which the files give these very names."""
        if not self._declared:
            return None
        matches = (name for name in pipeline.columns if _read_stored_names(pipeline, name) == self._declared)
        return next(matches, None)

    def _with_label_column(self, name: str | None) -> "ClassNames":
        class_names = copy.copy(self)
        class_names._label_column = name
        return class_names


class _UnverifiedNames(ClassNames):
    """Names after a step that may have renumbered the labels. That is checked when they are first asked for.

    Where the check needs decoded images, a few rows of each class stand for all.
    """

    def __init__(
        self, earlier: ClassNames, before: Pipeline, after: Pipeline, changed: Sequence[str]
    ) -> None:
        super().__init__(earlier._declared, earlier._ids)
        self._label_column = earlier._label_column
        self._earlier, self._before, self._after, self._changed = earlier, before, after, changed

    @functools.cached_property
    def names(self) -> tuple[str, ...] | None:
        names = self._earlier.names
        return names if names and all(map(self._keeps_labels, self._changed)) else None

    def _keeps_labels(self, name: str) -> bool:
        if _has_object_labels(self._before.columns[name]):
            return _keeps_object_labels(self._before, self._after, name)
        old = np.full(len(self._before), -1.0)
        for rows, labels in self._read_labels(self._before, name, np.arange(len(old))):
            old[rows] = labels
        tried = np.flatnonzero(old >= 0)
        if _gives_images_to_python(self._after, name):
            tried = tried[np.argsort(old[tried], kind="stable")]
            by_class = np.split(tried, np.flatnonzero(np.diff(old[tried])) + 1)
            tried = np.concatenate(
                [rows[:: math.ceil(len(rows) / _LABEL_ROWS_PER_CLASS) or 1] for rows in by_class]
            )
        return all(
            (labels == old[rows]).all() for rows, labels in self._read_labels(self._after, name, tried)
        )

    def _read_labels(self, pipeline: Pipeline, name: str, rows: Array) -> Iterator[tuple[Array, Array]]:
        """Yield batches of the rows that can be read, each with its labels."""

        def load(columns: list[Column], context: BatchContext) -> tuple[Array, Array]:
            return context.rows, _to_labels(
                columns[0].load(context.buffers).values, len(self._declared or ())
            )

        return Probe(pipeline, [name]).scan(rows, load, batch_size=_LABEL_BATCH_SIZE, skips=DataError)


def _to_labels(values: Any, class_count: int) -> Array:
    """Return the class of each row, from its number or its one-hot vector. It is -1 for anything else."""
    if isinstance(values, list) and len({getattr(value, "shape", None) for value in values}) > 1:
        return np.concatenate([_to_labels([value], class_count) for value in values])
    if not isinstance(values[0], np.ndarray | np.generic):  # text or dicts
        return np.full(len(values), -1)
    table = np.asarray(values).reshape(len(values), -1)
    if table.dtype.kind not in "biuf" or table.shape[1] not in (1, class_count):
        return np.full(len(table), -1)
    return table[:, 0].astype(np.float64) if table.shape[1] == 1 else table.argmax(axis=1)


def _keeps_object_labels(before: Pipeline, after: Pipeline, name: str) -> bool:
    """Whether a column of objects has kept the numbers of its labels."""
    specs = before.columns[name], after.columns[name]
    if not all(isinstance(spec, ObjectsSpec) and "labels" in spec.fields for spec in specs):
        return False
    searched = spread_rows(len(before), _MAX_OBJECT_ROWS_FROM_PYTHON if before.runs_python else len(before))
    tried, rows_per_label = dict[int, Annotations](), Counter[int]()
    tries_all = not _gives_images_to_python(after, name)
    for row, objects in _read_objects(before, name, searched):
        labels = set(objects.fields["labels"].tolist())
        if tries_all or any(rows_per_label[label] < _OBJECT_ROWS_PER_CLASS for label in labels):
            tried[row] = objects
            rows_per_label.update(labels)
    return all(_labels_agree(tried[row], objects) for row, objects in _read_objects(after, name, [*tried]))


def _read_objects(
    pipeline: Pipeline, name: str, rows: Sequence[int] | Array
) -> Iterator[tuple[int, Annotations]]:
    """Yield each of these rows that can be read, with its objects."""

    def split(columns: list[Column], context: BatchContext) -> list[tuple[int, Annotations]]:
        objects = columns[0].values
        assert isinstance(objects, Annotations)
        return [(row, objects.take(np.array([index]))) for index, row in enumerate(context.rows.tolist())]

    for batch in Probe(pipeline, [name]).scan(rows, split, batch_size=_OBJECT_BATCH_SIZE):
        yield from batch


def _labels_agree(old: Annotations, new: Annotations) -> bool:
    """Whether each unchanged box has kept its label, and no label is more frequent. Objects may be removed."""
    old_labels, new_labels = old.fields["labels"], new.fields["labels"]
    same_box = (new.boxes[:, None] == old.boxes).all(axis=2)
    same_label = new_labels[:, None] == old_labels
    boxes_keep_labels = ((same_box & same_label).any(axis=1) == same_box.any(axis=1)).all()
    return bool(boxes_keep_labels) and Counter(new_labels.tolist()) <= Counter(old_labels.tolist())


def _gives_images_to_python(pipeline: Pipeline, name: str) -> bool:
    """Whether computing a column gives users' code an image, which makes it slow to try on every row."""
    steps = pipeline.keep([name]).steps
    return any(may_be_image(spec) for step in steps if step.runs_python for spec in step.inputs)


def _find_labels(pipeline: Pipeline) -> str | None:
    specs = pipeline.columns
    return next((name for name in LABEL_NAMES if name in specs and _may_be_labels(specs[name])), None)


def _read_stored_names(pipeline: Pipeline, name: str) -> tuple[str, ...] | None:
    """Return the class names that the files give to a column of single labels, if no step has touched it."""
    if not len(pipeline) or pipeline.columns[name].shape or any(walk_steps(pipeline, name)):
        return None
    ends = [pipeline.lineage(name, row) for row in (0, len(pipeline) - 1)]
    first, last = (end.table.get_class_names(end.name) for end in ends)
    return tuple(first) if first and first == last else None


def _may_be_labels(spec: Spec) -> bool:
    return spec.dtype.kind in "biuf" and len(spec.shape) < 2


def _has_object_labels(spec: Spec | None) -> bool:
    return spec == DICTS or (isinstance(spec, ObjectsSpec) and "labels" in spec.fields)
