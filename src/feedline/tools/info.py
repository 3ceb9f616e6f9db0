"""What a dataset on disk holds, found without decoding any image."""

from collections import Counter
from functools import partial
from itertools import chain
from typing import NotRequired, TypedDict

import numpy as np

from feedline.engine.columns import find_label_column
from feedline.engine.dataset import Dataset
from feedline.sources.open import run_calls
from feedline.sources.shards.shard import shared_listings
from feedline.tools.data import DataArgument
from feedline.tools.scan import Progress, scan
from feedline.tools.stats import (
    ObjectStats,
    PixelShares,
    compute_pixel_shares,
    count_objects,
    get_labels,
    name_counts,
)
from feedline.tools.targets import OBJECTS, find_stored_objects, get_mask_targets, get_object_targets

_MAX_MASKS = 200  # that are read of each split


class SplitInfo(TypedDict):
    rows: int
    columns: dict[str, str]
    class_counts: dict[str, int]
    call: NotRequired[str]
    """The explicit call that opens the split."""
    pixel_shares: NotRequired[PixelShares]
    masks_read: NotRequired[int]
    objects: NotRequired[dict[str, ObjectStats]]


class Info(TypedDict):
    format: str
    splits: dict[str, SplitInfo]


def describe(data: DataArgument, only_split: str | None, progress: Progress) -> Info:
    """Describe every split of a dataset, or only one."""
    data_format, splits = data.survey(only_split)
    infos = {}
    for name, split in splits.items():
        with shared_listings():
            calls = data.choose_calls(split)
            dataset = run_calls(calls)
        infos[name] = _describe_split(name, dataset, progress)
        infos[name]["call"] = str(calls[0]) + "".join(f".concat({call})" for call in calls[1:])
    return {"format": data_format, "splits": infos}


def _describe_split(name: str, dataset: Dataset, progress: Progress) -> SplitInfo:
    make_bar = partial(progress, f"Counting {name}", len(dataset))
    columns = {column: str(spec) for column, spec in dataset.columns.items()}
    info: SplitInfo = {"rows": len(dataset), "columns": columns, "class_counts": {}}
    if label := find_label_column(dataset.columns):
        blocks = scan(dataset._pipeline, [label], partial(get_labels, label), make_bar())
        info["class_counts"] = name_counts(Counter(chain.from_iterable(blocks)), dataset.classes)
    if get_mask_targets(dataset):
        sample = dataset.select(
            np.linspace(0, len(dataset) - 1, min(len(dataset), _MAX_MASKS), dtype=np.int64)
        )
        info["pixel_shares"], info["masks_read"] = compute_pixel_shares(sample, progress, skip_errors=True)
    for column in get_object_targets(dataset):
        if (stored := find_stored_objects(dataset._pipeline, column)) is not None:
            stats = count_objects(stored, OBJECTS, dataset.classes, make_bar(), skip_errors=True)
            info.setdefault("objects", {})[column] = stats
    return info
