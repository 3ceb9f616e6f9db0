"""What a dataset on disk holds, without decoding any of it."""

from collections import Counter
from functools import partial
from itertools import chain
from typing import TypedDict

from feedline.dataset.dataset import Dataset
from feedline.dataset.find_columns import label_column
from feedline.sources import open as opening
from feedline.tools.defaults import by_name
from feedline.tools.sweep import Progress, class_counts, labels_in, sweep


class SplitInfo(TypedDict):
    rows: int
    columns: dict[str, str]
    class_counts: dict[str, int]


class Info(TypedDict):
    format: str
    splits: dict[str, SplitInfo]


def describe(path: str, progress: Progress) -> Info:
    kind, splits = opening.survey(path)
    opened = ((name, opening.open(path, split)) for name, split in by_name(splits).items())
    return {"format": kind, "splits": {name: _split(name, dataset, progress) for name, dataset in opened}}


def _split(name: str, dataset: Dataset, progress: Progress) -> SplitInfo:
    counts = {}
    if label := label_column(dataset.columns):
        with progress(f"Counting {name}", len(dataset)) as advance:
            pieces = sweep(dataset._pipeline, [label], partial(labels_in, label), advance)
            counts = class_counts(Counter(chain.from_iterable(pieces)), dataset.classes)
    columns = {column: str(spec) for column, spec in dataset.columns.items()}
    return {"rows": len(dataset), "columns": columns, "class_counts": counts}
