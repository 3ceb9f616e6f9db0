"""Whether a function has kept the numbers of objects' labels."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.core.errors import SampleError
from feedline.core.spec import Array, ObjectsSpec
from feedline.dataset.find_columns import may_be_image
from feedline.plan.pipeline import Pipeline
from feedline.plan.program import Program
from feedline.plan.source import Options

_ROWS_SEARCHED_IN_PYTHON = 256
_OBJECT_ROWS_PER_CLASS, _OBJECT_ROWS_AT_ONCE = 4, 16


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
    steps = (step for step in pipeline.kept([name]).steps if step.runs_python)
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
    program = Program(pipeline, [name], Options(fuse=False))
    for some in np.split(rows, range(_OBJECT_ROWS_AT_ONCE, len(rows), _OBJECT_ROWS_AT_ONCE)):
        while len(some):
            try:
                objects = program.read(program.samples(some, some, 0, on_flaw=lambda row, flaw: None))[
                    name
                ].values
            except SampleError as error:
                some = some[some != error.position] if error.position in some else some[:0]
                continue
            assert isinstance(objects, Annotations)
            yield from ((row, objects.take(np.array([place]))) for place, row in enumerate(some.tolist()))
            break
