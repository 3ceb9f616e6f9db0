"""A shuffle that keeps to a few parts of a few files at a time."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from feedline import kernels
from feedline.batch.deferred import take
from feedline.batch.draws import permuted
from feedline.core.keys import key_of
from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset
from feedline.loader.order.base import EpochPlans, Order, Sampler, digest
from feedline.plan.source import Source
from feedline.plan.wrappers import Concatenated, Joined, Selected
from feedline.steps.arguments import Count

_ROWS_IN_A_PLAIN_BLOCK = 1024


class Blocks(Sampler):
    """Shuffle blocks of rows, and then the rows within a window of blocks. Each row comes once.

    For data that is costly to read at random: Parquet larger than memory, or shards larger than their cache.

    Args:
        block_size: Rows in a block. By default a block is a row group of Parquet, a shard of tar or
            MindRecord, or 1,024 rows of any other source.
        window: How many blocks are mixed at once, and from how many files at most.
    """

    block_size: Count | None = None
    window: Count = 8

    def _order(self, dataset: Dataset) -> Order:
        layout = _layout(dataset._pipeline, self.block_size)
        filled = layout.sizes > 0
        files = np.unique(layout.files[filled], return_inverse=True)[1].astype(np.int64)
        rows = None if layout.rows is None or (np.diff(layout.rows) == 1).all() else layout.rows
        return _Blocked(len(dataset), _Layout(layout.sizes[filled], files, rows), self.window)


class _Layout(NamedTuple):
    sizes: Array
    files: Array
    """For each block."""
    rows: Array | None = None
    """Those of one block after another. None if that is their order anyway."""

    def listed_rows(self) -> Array:
        return np.arange(self.sizes.sum()) if self.rows is None else self.rows


def _layout(source: Source, block_size: int | None) -> _Layout:
    """Where a source's rows are stored, seen through `select`, `concat` and steps."""
    if isinstance(source, Selected):
        inner = _layout(source.source, block_size)
        places = source.indices if inner.rows is None else np.argsort(inner.rows)[source.indices]
        blocks = np.searchsorted(np.cumsum(inner.sizes), places, side="right")
        return _Layout(
            np.bincount(blocks, minlength=len(inner.sizes)), inner.files, np.argsort(blocks, kind="stable")
        )
    if isinstance(source, Concatenated):
        parts = [_layout(part, block_size) for part in source.parts]
        firsts = np.cumsum([0, *(part.files.max(initial=-1) + 1 for part in parts)])
        return _Layout(
            np.concatenate([part.sizes for part in parts]),
            np.concatenate([part.files + firsts[number] for number, part in enumerate(parts)]),
            np.concatenate([part.listed_rows() + source.starts[number] for number, part in enumerate(parts)]),
        )
    wrapped = source.sides[0] if isinstance(source, Joined) else getattr(source, "source", None)
    if isinstance(wrapped, Source) and len(wrapped) == len(source):
        return _layout(wrapped, block_size)
    files = getattr(source, "blocks", None)
    if block_size or files is None:
        size = min(block_size or _ROWS_IN_A_PLAIN_BLOCK, max(len(source), 1))
        files = [np.diff(np.r_[0:rows:size, rows]) for rows in map(sum, files or [[len(source)]])]
    sizes = np.concatenate([np.asarray(blocks, np.int64) for blocks in files])
    return _Layout(sizes, np.repeat(np.arange(len(files)), [*map(len, files)]))


@dataclass(frozen=True, eq=False)
class _Blocked(Order):
    layout: _Layout
    window: int
    _plans: EpochPlans[tuple[Array, Array, Array]] = field(default_factory=EpochPlans)

    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        out = np.empty(len(positions), np.int64)
        if len(out):
            windows, starts, firsts = self._plans.get(self._plan, seed, epoch)
            kernels.orders.windowed(out, positions, windows, starts, firsts, key_of("windows", seed, epoch))
        return out if self.layout.rows is None else take(self.layout.rows, out)

    def describe(self) -> str:
        name = digest(*(array for array in self.layout if array is not None))
        return f"shuffled in windows of {self.window} of the {len(self.layout.sizes)} blocks {name}"

    def _plan(self, seed: int, epoch: int) -> tuple[Array, Array, Array]:
        """The position at which each window and each block starts, and each block's first row.

        Files are dealt into groups that are read one after another, so that a remote one is fetched once.
        """
        sizes, files, _ = self.layout
        file_count, window = int(files.max()) + 1, min(self.window, len(sizes))
        groups = _evenly(permuted(files, file_count, key_of("files", seed, epoch)), file_count, window)
        blocks = permuted(np.arange(len(sizes)), len(sizes), key_of("blocks", seed, epoch))
        blocks = blocks[np.argsort(groups[blocks], kind="stable")]
        groups, counts = groups[blocks], np.bincount(groups)
        places = np.arange(len(blocks)) - (np.cumsum(counts) - counts)[groups]
        opens_window = (places == 0) | (np.diff(_evenly(places, counts[groups], window), prepend=0) > 0)
        starts = np.r_[0, np.cumsum(sizes[blocks])]
        return starts[np.r_[opens_window, True]], starts, (np.cumsum(sizes) - sizes)[blocks]


def _evenly(places: Array, count: int | Array, most: int) -> Array:
    """The part that each place falls in, when `count` is cut into the fewest even parts of at most `most`."""
    return np.asarray(places * -(-count // most) // count)
