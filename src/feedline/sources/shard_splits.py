"""Which splits a dataset of MindRecord, Parquet or tar shards has."""

import warnings
from contextlib import suppress
from types import ModuleType

from feedline.core.errors import DataError
from feedline.sources.paths import PathLike
from feedline.sources.shards import mindrecord, mindrecord_search, search
from feedline.sources.shards.names import of_split
from feedline.sources.shards.shard import Shard
from feedline.sources.shards.table import HEAD


def splits_in(source: ModuleType, path: PathLike) -> tuple[str, ...]:
    """Empty unless some shards are set apart for validation or testing."""
    with warnings.catch_warnings(action="ignore"):  # opening gives them
        if source is mindrecord:
            shards = [part.shard for part in mindrecord_search.find(path, "all")]
        else:
            files = search.find(path, "shards", lambda name: True)
            heads = search.each(lambda shard: shard.read(0, HEAD), files)
            shards = [shard for shard, head in zip(files, heads, strict=True) if source.starts_like(head)]
    val, test = _named(shards, "validation"), _named(shards, "test")
    found = {"train": {shard.name for shard in shards} - val - test, "val": val, "test": test - val}
    return tuple(split for split, names in found.items() if names) if val or test else ()


def _named(shards: list[Shard], split: str) -> set[str]:
    with suppress(DataError):
        return {shard.name for shard in of_split(shards, split)}
    return set()
