"""A shuffle that keeps to a few parts of a few files at a time."""

from dataclasses import dataclass, field

import numpy as np

from feedline import kernels
from feedline.batch.deferred import take
from feedline.batch.draws import permuted
from feedline.core.keys import key_of
from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset
from feedline.loader.order.base import EpochPlans, Order, Sampler, digest
from feedline.plan.source import BlockLayout, Source
from feedline.steps.arguments import Count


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
        return self._order_of(dataset._pipeline)

    def _order_of(self, source: Source) -> Order:
        return _Blocked(len(source), layout_of(source, self.block_size), self.window)


def layout_of(source: Source, block_size: int | None = None) -> BlockLayout:
    """Without the blocks and files that hold no row."""
    layout = source.block_layout(block_size)
    filled = layout.sizes > 0
    files = np.unique(layout.files[filled], return_inverse=True)[1].astype(np.int64)
    rows = None if layout.rows is None or (np.diff(layout.rows) == 1).all() else layout.rows
    return BlockLayout(layout.sizes[filled], files, rows)


def layout_name(layout: BlockLayout) -> str:
    return f"the {len(layout.sizes)} blocks {digest(*(array for array in layout if array is not None))}"


@dataclass(frozen=True, eq=False)
class _Blocked(Order):
    layout: BlockLayout
    window: int
    _plans: EpochPlans[tuple[Array, Array, Array]] = field(default_factory=EpochPlans)

    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        out = np.empty(len(positions), np.int64)
        if len(out):
            windows, starts, firsts = self._plans.get(self._plan, seed, epoch)
            kernels.orders.windowed(out, positions, windows, starts, firsts, key_of("windows", seed, epoch))
        return out if self.layout.rows is None else take(self.layout.rows, out)

    def describe(self) -> str:
        return f"shuffled in windows of {self.window} of {layout_name(self.layout)}"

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
