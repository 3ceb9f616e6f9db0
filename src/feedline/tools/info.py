"""What a dataset on disk holds, without decoding any image."""

from collections import Counter
from functools import partial
from itertools import chain
from typing import NotRequired, TypedDict

import numpy as np

from feedline.engine.columns import label_column
from feedline.engine.dataset import Dataset
from feedline.sources.open import run_calls
from feedline.sources.shards.shard import shared_listings
from feedline.tools.data import Data
from feedline.tools.scan import OBJECTS, Progress, as_stored, class_counts, labels_in, objects_in, sweep
from feedline.tools.stats import Census, Shares, census, masks_in, pixel_shares

_MAX_MASKS = 200


class SplitInfo(TypedDict):
    rows: int
    columns: dict[str, str]
    class_counts: dict[str, int]
    call: NotRequired[str]
    """The explicit call that opens it."""
    pixel_shares: NotRequired[Shares]
    masks_read: NotRequired[int]
    objects: NotRequired[dict[str, Census]]


class Info(TypedDict):
    format: str
    splits: dict[str, SplitInfo]


def describe(data: Data, only: str | None, progress: Progress) -> Info:
    kind, splits = data.survey(only)
    described = {}
    for name, split in splits.items():
        with shared_listings():
            dataset = run_calls(calls := data.choose_calls(split))
        described[name] = _split(name, dataset, progress)
        described[name]["call"] = "".join([str(calls[0]), *(f".concat({call})" for call in calls[1:])])
    return {"format": kind, "splits": described}


def _split(name: str, dataset: Dataset, progress: Progress) -> SplitInfo:
    counts = {}
    if label := label_column(dataset.columns):
        with progress(f"Counting {name}", len(dataset)) as advance:
            pieces = sweep(dataset._pipeline, [label], partial(labels_in, label), advance)
            counts = class_counts(Counter(chain.from_iterable(pieces)), dataset.classes)
    columns = {column: str(spec) for column, spec in dataset.columns.items()}
    found: SplitInfo = {"rows": len(dataset), "columns": columns, "class_counts": counts}
    if masks_in(dataset):
        rows = np.linspace(0, len(dataset) - 1, min(len(dataset), _MAX_MASKS), dtype=np.int64)
        found["pixel_shares"], found["masks_read"] = pixel_shares(dataset.select(rows), progress, skips=True)
    for column in objects_in(dataset):
        if (stored := as_stored(dataset._pipeline, column)) is not None:
            with progress(f"Counting {name}", len(dataset)) as advance:
                counted = census(stored, OBJECTS, dataset.classes, advance, skips=True)
            found.setdefault("objects", {})[column] = counted
    return found
