"""What the Parquet and WebDataset sources have in common."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from feedline.core import checks
from feedline.core.errors import suggestion
from feedline.core.spec import Array
from feedline.plan.source import Table
from feedline.sources.paths import levels
from feedline.sources.shards.shard import Shard

HEAD = 512
"""Bytes by which a format is recognised."""

_IMAGE_STARTS = b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*"


class ShardTable(Table):
    def __init__(self, shards: Sequence[Shard], blocks: Sequence[Sequence[int]]) -> None:
        self.shards = shards
        self.blocks = blocks
        """For each shard, the rows in each part of it that is read as a whole."""
        self.shard_starts = np.cumsum([0, *map(sum, blocks)], dtype=np.int64)

    def __len__(self) -> int:
        return int(self.shard_starts[-1])

    def identity(self) -> str:
        facts = repr([self.title, self.columns, *(shard.stamp for shard in self.shards)])
        return hashlib.blake2b(facts.encode(), digest_size=16).hexdigest()

    def owners(self, indices: Array) -> Array:
        return np.searchsorted(self.shard_starts, indices, side="right") - 1


def chosen_columns(columns: str | Sequence[str], known: Collection[str]) -> tuple[str, ...]:
    names = checks.names("columns", columns)
    for name in names:
        if name not in known:
            raise ValueError(f"columns: there is no column {name!r}. {suggestion(name, known)}")
    return names


def holds(path: Path, belongs: Callable[[str], bool], starts_like: Callable[[bytes], bool]) -> bool:
    """Whether this is a file of a format, or a folder with one. The first in a folder may be damaged."""
    files = (file for level in levels(path) for file in level if belongs(file.name))
    return any(starts_like(_head(file)) for file in (files if path.is_dir() else [path]) if file.is_file())


def is_image(content: bytes) -> bool:
    is_bitmap = content[:2] == b"BM" and content[6:10] == bytes(4)
    return content.startswith(_IMAGE_STARTS) or content[8:12] == b"WEBP" or is_bitmap


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD)
