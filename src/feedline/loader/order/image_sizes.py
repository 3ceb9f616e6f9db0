"""The size of every stored image, without decoding any."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column
from feedline.core.errors import RowError
from feedline.core.machine import share_of_cpus
from feedline.core.parallel import chunks, ordered_map
from feedline.core.spec import Array, is_image
from feedline.dataset.dataset import Dataset
from feedline.plan.source import Table
from feedline.sources.detection.table import AnnotatedTable
from feedline.targets.fitting import sizes_of
from feedline.transforms.decoding import ENCODED, Decode

_ROWS_AT_ONCE = 256
_REMEDY = "Give it image_sizes: the (height, width) of each row"


class _Stored(NamedTuple):
    table: Table
    name: str
    decode: Decode | None


def stored_sizes(dataset: Dataset) -> Array:
    """Each row's height and width before any step but Decode, which says whether EXIF turns it."""
    if "image" not in dataset.columns:
        raise ValueError(f"AspectBuckets finds no column named 'image'. {_REMEDY}")
    places: dict[_Stored, list[int]] = defaultdict(list)
    indices = np.empty(len(dataset), np.int64)
    for row in range(len(dataset)):
        table, name, indices[row], steps = dataset._pipeline.lineage("image", row)
        first = steps[0].op if steps and table.columns[name] == ENCODED else None
        places[_Stored(table, name, first if isinstance(first, Decode) else None)].append(row)
    sizes = np.empty((len(dataset), 2), np.int64)
    for stored, rows in places.items():
        in_turn = np.array(rows)[np.argsort(indices[rows], kind="stable")]  # which reads each shard once
        sizes[in_turn] = _sizes_in(stored, indices[in_turn])
    return sizes


def _sizes_in(stored: _Stored, indices: Array) -> Array:
    table, name, decode = stored
    if not (decode or (is_image(table.columns[name]) and not table.runs_python)):
        raise ValueError(
            f"AspectBuckets cannot learn the sizes in {table} without making every image. {_REMEDY}"
        )
    is_annotated = isinstance(table, AnnotatedTable) and name == "image"
    sizes: Array = table.objects.sizes[indices] if is_annotated else np.zeros((len(indices), 2), np.int64)  # type: ignore[attr-defined]
    unknown, buffers = np.flatnonzero(~sizes.all(axis=1)), Buffers()
    parts = [unknown[part.start : part.stop] for part in chunks(range(len(unknown)), _ROWS_AT_ONCE)]
    workers = 0 if table.runs_python else share_of_cpus()
    with ordered_map(lambda part: _read(stored, indices[part], buffers), parts, workers) as found:
        for part, some in zip(parts, found, strict=True):
            sizes[part] = some
    return sizes


def _read(stored: _Stored, indices: Array, buffers: Buffers) -> Array:
    """A bad file counts as square. The Loader names or skips it when its turn comes."""
    table, name, decode = stored
    try:
        return sizes_of(Column(table.read(name, indices), table.columns[name].layout), decode, buffers).clip(
            1
        )
    except RowError:
        if len(indices) == 1:
            return np.ones((1, 2), np.int64)
        return np.concatenate([_read(stored, half, buffers) for half in np.array_split(indices, 2)])
