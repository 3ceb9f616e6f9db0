"""Class names, which last only as long as the labels keep their numbers."""

import copy
import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from feedline.batch.objects import Annotations
from feedline.core.errors import DataError, SampleError
from feedline.core.spec import DICTS, Array, ObjectsSpec, Spec
from feedline.engine import columns
from feedline.engine.columns import may_be_image
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Plan
from feedline.engine.source import Options
from feedline.engine.target_checks import steps_before
from feedline.ops.following import find_class_pairs

_ROWS_SEARCHED_IN_PYTHON = 256
_OBJECT_ROWS_PER_CLASS, _OBJECT_ROWS_AT_ONCE = 4, 16

NO_CATEGORY = -1
"""The category id of a label that stands for none, such as a reserved background."""

_ROWS_TRIED_A_CLASS, _ROWS_AT_ONCE = 8, 1024
_UNREADABLE = -np.inf


def keeps_labels(before: Pipeline, after: Pipeline, name: str) -> bool:
    """It may remove objects. One whose box is the same keeps its label, and no label may become more frequent."""
    specs = before.columns[name], after.columns[name]
    if not all(isinstance(spec, ObjectsSpec) and "labels" in spec.fields for spec in specs):
        return False
    most = _ROWS_SEARCHED_IN_PYTHON if before.runs_python else len(before)
    searched = np.unique(np.linspace(0, len(before) - 1, min(len(before), most), dtype=np.int64))
    tried, seen = dict[int, Annotations](), Counter[int]()
    tries_all = not reads_images(after, name)
    for row, objects in _read(before, name, searched):
        labels = set(objects.fields["labels"].tolist())
        if tries_all or any(seen[label] < _OBJECT_ROWS_PER_CLASS for label in labels):
            tried[row] = objects
            seen.update(labels)
    return all(_agree(tried[row], made) for row, made in _read(after, name, np.array([*tried], np.int64)))


def reads_images(pipeline: Pipeline, name: str) -> bool:
    """Whether computing a column gives users' code an image, which makes it slow to try on every row."""
    steps = (step for step in pipeline.keep([name]).steps if step.runs_python)
    return any(map(may_be_image, (spec for step in steps for spec in step.inputs)))


def _agree(old: Annotations, new: Annotations) -> bool:
    same_box = (new.boxes[:, None] == old.boxes).all(axis=2)
    same_label = new.fields["labels"][:, None] == old.fields["labels"]
    counts = [Counter(each.fields["labels"].tolist()) for each in (old, new)]
    return counts[1] <= counts[0] and bool(
        ((same_box & same_label).any(axis=1) == same_box.any(axis=1)).all()
    )


def _read(pipeline: Pipeline, name: str, rows: Array) -> Iterator[tuple[int, Annotations]]:
    """Bad rows are passed over, and doubtful ones are not yet warned of."""
    plan = Plan(pipeline, [name], Options(fuse=False))
    for some in np.split(rows, range(_OBJECT_ROWS_AT_ONCE, len(rows), _OBJECT_ROWS_AT_ONCE)):
        while len(some):
            try:
                objects = plan.read(plan.make_context(some, some, 0, on_warning=lambda row, flaw: None))[
                    name
                ].values
            except SampleError as error:
                some = some[some != error.position] if error.position in some else some[:0]
                continue
            assert isinstance(objects, Annotations)
            yield from ((row, objects.take(np.array([place]))) for place, row in enumerate(some.tolist()))
            break


class ClassNames:
    _column: str | None = None
    """The column that they name, once it has been renamed or dropped. Until then its own name tells."""

    def __init__(self, names: Sequence[str] | None, category_ids: Sequence[int] | None = None) -> None:
        self._given = None if names is None else tuple(names)
        self._ids = None if category_ids is None else tuple(category_ids)

    @property
    def names(self) -> tuple[str, ...] | None:
        return self._given

    @property
    def category_ids(self) -> tuple[int, ...] | None:
        return self._ids if self._ids and self.names else None

    def find_pairs(self) -> tuple[tuple[int, int], ...]:
        """The labels that a mirror swaps. `names` may take a while, so it is asked only if there could be any."""
        return find_class_pairs(self._given) and find_class_pairs(self.names)

    def renamed(self, names: Sequence[str]) -> "ClassNames":
        """Another count of names is another numbering."""
        old, new = ({name: label for label, name in enumerate(each)} for each in (self._given or (), names))
        moved = [name for name in new if old.get(name, new[name]) != new[name]]
        if moved and len(new) == len(names) and len(old) == len(self._given or ()) and self.names:
            raise ValueError(
                f"with_classes changes no label, so the rows of {moved[0]!r} would keep the label {old[moved[0]]}, "
                f"which would stand for {names[old[moved[0]]] if old[moved[0]] < len(names) else 'no class'!r}. "
                "Map a function that renumbers the labels first, or give the source these classes"
            )
        ids = self.category_ids
        return ClassNames(names, ids if ids and len(ids) == len(names) else None)

    def joined(self, other: "ClassNames") -> "ClassNames":
        """For the rows of both, which have the same names."""
        return self if self.category_ids == other.category_ids else ClassNames(self.names)

    def after(self, before: Pipeline, after: Pipeline, replaced: Collection[str]) -> "ClassNames":
        """The names once some columns have new values."""
        own = (self._column, *columns.LABEL_NAMES)
        named = [name for name in own if name is not None and name in before.columns][:1]
        if named and named[0] not in after.columns and self._column is None:
            return self._of_column(named[0])
        has_objects = any(map(_holds_objects, before.columns.values()))
        labels = [
            name
            for name in (named if named or has_objects else before.columns)
            if name in replaced and _holds_classes(before.columns[name])
        ]
        runs_python = any(step.runs_python for step in after.steps[len(before.steps) :])
        labels += [
            name
            for name in replaced
            if _holds_objects(before.columns.get(name)) and (runs_python or after.columns[name] == DICTS)
        ]
        return _Relabelled(self, before, after, labels) if labels and self._given is not None else self

    def after_renaming(self, before: Pipeline, names: Mapping[str, str]) -> "ClassNames":
        """They follow their column, unless another becomes the labels, as CIFAR-100's coarse ones may."""
        own = self._column or _labels_in(before) or self._stored_column(before)
        labels = _labels_in(before.renamed(names))
        old = next((name for name in names if names[name] == labels), None)
        if old is None or old == own:
            return self._of_column(own and names.get(own, own))
        stored = _stored_names(before, old)
        return self if own is None and (self._given or not stored) else ClassNames(stored)

    def _stored_column(self, pipeline: Pipeline) -> str | None:
        found = (
            name for name in pipeline.columns if self._given and _stored_names(pipeline, name) == self._given
        )
        return next(found, None)

    def _of_column(self, name: str | None) -> "ClassNames":
        made = copy.copy(self)
        made._column = name
        return made


class _Relabelled(ClassNames):
    """The names hold if every label comes through with its number. That is tried when they are first asked for.

    Where it takes decoding images to tell, some rows of each class stand for all.
    """

    def __init__(self, earlier: ClassNames, before: Pipeline, after: Pipeline, labels: Sequence[str]) -> None:
        super().__init__(earlier._given, earlier._ids)
        self._column = earlier._column
        self._earlier, self._before, self._after, self._labels = earlier, before, after, labels

    @functools.cached_property
    def names(self) -> tuple[str, ...] | None:
        return (
            self._earlier.names
            if self._earlier.names and all(map(self._keeps_numbers, self._labels))
            else None
        )

    def _keeps_numbers(self, name: str) -> bool:
        if _holds_objects(self._before.columns[name]):
            return keeps_labels(self._before, self._after, name)
        before = Plan(self._before, [name], Options(fuse=False))
        after = Plan(self._after, [name], Options(fuse=False))
        old = self._numbers(before, np.arange(len(self._before)))
        rows = np.flatnonzero(old >= 0)
        if reads_images(self._after, name):
            rows = rows[np.argsort(old[rows], kind="stable")]
            classes = np.split(rows, np.flatnonzero(np.diff(old[rows])) + 1)
            rows = np.concatenate([some[:: -(-len(some) // _ROWS_TRIED_A_CLASS) or 1] for some in classes])
        for some in np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)):
            new = self._numbers(after, some)
            if ((new != old[some]) & (new != _UNREADABLE)).any():
                return False
        return True

    def _numbers(self, plan: Plan, rows: Array) -> Array:
        """The class of each row, from its number or its one-hot row. It is -1 where it is neither."""
        try:
            (values,) = plan.batch(plan.make_context(rows, rows, seed=0)).values()
        except DataError:
            if len(rows) == 1:
                return np.full(1, _UNREADABLE)
            return np.concatenate([self._numbers(plan, half) for half in np.array_split(rows, 2)])
        values = np.asarray(values).reshape(len(rows), -1 if len(rows) else 1)
        if values.dtype.kind not in "biuf" or values.shape[1] not in (1, len(self._given or ())):
            return np.full(len(rows), -1)
        return values[:, 0].astype(np.float64) if values.shape[1] == 1 else values.argmax(axis=1)


def _labels_in(pipeline: Pipeline) -> str | None:
    specs = pipeline.columns
    return next((name for name in columns.LABEL_NAMES if name in specs and _holds_classes(specs[name])), None)


def _stored_names(pipeline: Pipeline, name: str) -> tuple[str, ...] | None:
    """Those that the files give to a column of single labels, if no step has touched it."""
    if not len(pipeline) or pipeline.columns[name].shape or any(steps_before(pipeline, name)):
        return None
    ends = [pipeline.lineage(name, row) for row in (0, len(pipeline) - 1)]
    first, last = (end.table.classes_of(end.name) for end in ends)
    return tuple(first) if first and first == last else None


def _holds_classes(spec: Spec) -> bool:
    return spec.dtype.kind in "biuf" and len(spec.shape) < 2


def _holds_objects(spec: Spec | None) -> bool:
    return spec == DICTS or (isinstance(spec, ObjectsSpec) and "labels" in spec.fields)
