"""`Blocks` and `Lanes`: shuffles that read only a few shards at a time.

Both lay shuffled blocks of rows end to end, and shuffle the rows within each window of a few blocks. An offset counts
rows along that line. `Lanes` also cuts the line into lanes, and gives each lane fixed slots in every global batch.
"""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from feedline import kernels
from feedline.batch.context import Draws, hash_key, permute_positions
from feedline.batch.lazy import take
from feedline.core.spec import Array
from feedline.engine.dataset import Dataset
from feedline.engine.source import BlockLayout, Source
from feedline.loader.order import EpochCache, Last, Order, Sampler, Schedule, hash_arrays, make_permutation
from feedline.ops.arguments import Count

NEIGHBORS = 256
"""How many rows of its window a sample may draw extra samples from, itself included."""


class Blocks(Sampler):
    """Shuffle blocks of rows, and then the rows within a window of blocks. Each row comes once.

    Use it for data that is costly to read at random: Parquet larger than memory, or shards larger than their cache.

    Args:
        block_size: The number of rows in a block, from 1. By default a block is a row group of Parquet, a shard
            of tar or MindRecord, or 1,024 rows of any other source.
        window: How many blocks are shuffled together, and from how many files at most, from 1. The cache should
            hold two windows.

    Notes:
        Data that is stored sorted by class needs a large window, or better, to be written shuffled. Every rank
        reads every block, so on several machines use `Lanes`.
    """

    block_size: Count | None = None
    window: Count = 8

    def _make_order(self, dataset: Dataset) -> Order:
        return self._make_source_order(dataset._pipeline)

    def _make_source_order(self, source: Source) -> Order:
        return _BlockOrder(len(source), find_blocks(source, self.block_size), self.window)


class Lanes(Sampler):
    """Deal the shards into lanes, so that each rank reads only the shards of its own lanes. Each row comes once.

    Every step takes a slice of every lane, so the order is the same at any world size that divides `lanes`.

    Args:
        lanes: The number of lanes, from 1. It must be a multiple of every world size that the run may have.
        window: How many shards a lane shuffles together, from 1. A machine's cache should hold two windows for
            each of its lanes.
        global_batch: The number of samples that all ranks together take in a step. It must equal the batch size
            times the world size, which is the default. Give it if the process group forms after the Loader.

    Notes:
        More lanes mix better. Keep several shards to a lane, since a shard at the border of two machines is fetched
        by both. To resume on half the ranks, double the batch size. `last="pad"` fills a rank's batch from its
        previous one. The extra samples of `Mosaic` come from the sample's own window.
    """

    lanes: Count
    window: Count = 4
    global_batch: Count | None = None

    def _with_global_batch(self, global_batch: int) -> Self:
        return replace(self, global_batch=self.global_batch or global_batch)

    def _make_order(self, dataset: Dataset) -> Order:
        return _LaneOrder(len(dataset), self._lane_slots, find_blocks(dataset._pipeline), self.window)

    @property
    def _lane_slots(self) -> "LaneSlots":
        assert self.global_batch
        return LaneSlots(self.global_batch, self.lanes)


def find_blocks(source: Source, block_size: int | None = None) -> BlockLayout:
    """Return the source's block layout, without the blocks and files that hold no row."""
    layout = source.block_layout(block_size)
    has_rows = layout.sizes > 0
    files = np.unique(layout.files[has_rows], return_inverse=True)[1].astype(np.int64)
    rows = None if layout.rows is None or (np.diff(layout.rows) == 1).all() else layout.rows
    return BlockLayout(layout.sizes[has_rows], files, rows)


def describe_blocks(layout: BlockLayout) -> str:
    return f"the {len(layout.sizes)} blocks {hash_arrays(*(array for array in layout if array is not None))}"


class WindowedShuffle(NamedTuple):
    """One epoch's map from offsets to rows. A segment is a block, or the part of one that lies in one lane."""

    window_starts: Array
    segment_starts: Array
    """The offset at which each window and each segment starts, and then the end."""
    stored_starts: Array
    """Where each segment starts in the stored order."""
    stored_rows: Array | None
    """The `BlockLayout`'s rows."""
    key: int

    @classmethod
    def from_lanes(cls, layout: BlockLayout, lane_starts: Array, window: int, key: int) -> "WindowedShuffle":
        """Shuffle the files, and cut their rows into lanes at the offsets `lane_starts`."""
        sizes, files, stored_rows = layout
        blocks = make_permutation(len(sizes), "blocks", key)
        file_order = make_permutation(files.max() + 1, "files", key)
        blocks = blocks[np.argsort(file_order[files[blocks]], kind="stable")]
        block_starts = np.r_[0, np.cumsum(sizes[blocks])]
        cuts = np.union1d(block_starts, lane_starts)
        owners = np.searchsorted(block_starts, cuts[:-1], side="right") - 1
        lanes = np.searchsorted(lane_starts, cuts[:-1], side="right") - 1
        stored_starts = (np.cumsum(sizes) - sizes)[blocks[owners]] + cuts[:-1] - block_starts[owners]
        segments, opens_window = _group_segments(lanes, files[blocks[owners]], window, key)
        starts = np.r_[0, np.cumsum(np.diff(cuts)[segments])]
        return cls(starts[np.r_[opens_window, True]], starts, stored_starts[segments], stored_rows, key)

    def rows_at(self, offsets: Array) -> Array:
        rows = np.empty(len(offsets), np.int64)
        kernels.random.fill_windowed(
            rows, offsets, self.window_starts, self.segment_starts, self.stored_starts, self.key
        )
        return rows if self.stored_rows is None else take(self.stored_rows, rows)

    def neighbors_at(self, offsets: Array) -> Array:
        """Return for each offset its own row, and then random rows of its window."""
        windows = np.searchsorted(self.window_starts, offsets, side="right").repeat(NEIGHBORS)
        start, stop = self.window_starts[windows - 1], self.window_starts[windows]
        counters = (offsets[:, None] * NEIGHBORS + np.arange(NEIGHBORS)).ravel()
        neighbors = start + Draws(hash_key("neighbours", self.key), counters).integers(0, stop - start)
        neighbors[::NEIGHBORS] = offsets
        return self.rows_at(neighbors).reshape(-1, NEIGHBORS)


def _group_segments(lanes: Array, files: Array, window: int, key: int) -> tuple[Array, Array]:
    """Given each segment's lane and file, return the order of the segments, and which of them open a window."""
    # Odd lanes run backwards, so that two lanes need the file that they share at the same time.
    segments = np.lexsort((np.arange(len(lanes)) * np.where(lanes % 2, -1, 1), lanes))
    opens_lane = _mark_changes(lanes)
    opens_file = opens_lane | _mark_changes(files[segments])
    file_numbers = _count_since_restart(opens_file, opens_lane)
    # Long lanes move on to their next files at different times, which evens out the fetching.
    file_numbers += lanes % window * (np.bincount(lanes, opens_file)[lanes] > window)
    opens_group = opens_lane | _mark_changes(file_numbers // window)
    segments = segments[np.lexsort((make_permutation(len(segments), "pieces", key), np.cumsum(opens_group)))]
    return segments, _count_since_restart(np.ones(len(segments), bool), opens_group) % window == 0


def _mark_changes(values: Array) -> Array:
    return np.asarray(np.diff(values, prepend=-1) != 0)


def _count_since_restart(marks: Array, restarts: Array) -> Array:
    """Return at each index how many marks have come since the last restart, not counting the restart's own."""
    totals = np.cumsum(marks)
    return np.asarray(totals - totals[restarts][np.cumsum(restarts) - 1])


@dataclass(frozen=True, eq=False)
class _BlockOrder(Order):
    layout: BlockLayout
    window: int
    _cache: EpochCache[WindowedShuffle] = field(default_factory=EpochCache)

    def rows_at(self, positions: Array, seed: int, epoch: int) -> Array:
        if not len(positions):
            return positions
        return self._cache.get(self._plan_epoch, seed, epoch).rows_at(positions)

    def describe(self) -> str:
        return f"shuffled in windows of {self.window} of {describe_blocks(self.layout)}"

    def _plan_epoch(self, seed: int, epoch: int) -> WindowedShuffle:
        """Deal the files into groups that are read one after another, so that a remote file is fetched once."""
        sizes, files, stored_rows = self.layout
        file_count, window = int(files.max()) + 1, min(self.window, len(sizes))
        shuffled_files = permute_positions(files, file_count, hash_key("files", seed, epoch))
        groups = _split_evenly(shuffled_files, file_count, window)
        blocks = make_permutation(len(sizes), "blocks", seed, epoch)
        blocks = blocks[np.argsort(groups[blocks], kind="stable")]
        groups, counts = groups[blocks], np.bincount(groups)
        in_group = np.arange(len(blocks)) - (np.cumsum(counts) - counts)[groups]
        windows = _split_evenly(in_group, counts[groups], window)
        opens_window = (in_group == 0) | (np.diff(windows, prepend=0) > 0)
        starts = np.r_[0, np.cumsum(sizes[blocks])]
        stored_starts = (np.cumsum(sizes) - sizes)[blocks]
        key = hash_key("windows", seed, epoch)
        return WindowedShuffle(starts[np.r_[opens_window, True]], starts, stored_starts, stored_rows, key)


def _split_evenly(indices: Array, count: int | Array, max_size: int) -> Array:
    """Cut `count` items into the fewest even parts of at most `max_size`, and return the part of each index."""
    return np.asarray(indices * -(-count // max_size) // count)


@dataclass(frozen=True)
class LaneSlots:
    """The `count` slots of a global batch. Each lane has a run of them, and no run straddles two ranks."""

    count: int
    lanes: int

    @functools.cached_property
    def edges(self) -> Array:
        """The first slot of each lane, and then the end."""
        return -(-np.arange(self.lanes + 1) * self.count // self.lanes)

    def lanes_at(self, slots: Array) -> Array:
        return np.asarray(slots * self.lanes // self.count)

    def describe(self, window: int) -> str:
        return f"{self.lanes} lanes with windows of {window}, {self.count} a step"

    def check_schedule(self, schedule: Schedule) -> None:
        ranks = schedule.world_size
        if self.lanes % ranks:
            raise ValueError(
                f"{ranks} ranks cannot share {self.lanes} lanes equally. Run on a number of ranks that "
                f"divides {self.lanes}, or start afresh with a multiple of {ranks} lanes"
            )
        if schedule.global_batch != self.count:
            alternative = "" if self.count % ranks else f", or load batches of {self.count // ranks}"
            raise ValueError(
                f"Lanes makes global batches of {self.count}, but {ranks} rank(s) take {schedule.global_batch} "
                f"samples a step. Give it global_batch={schedule.global_batch}{alternative}"
            )


@dataclass(frozen=True, eq=False)
class _LaneOrder(Order):
    """The order of `Lanes`. The rows of a short last step are spread over its slots, and so stay in their lanes."""

    slots: LaneSlots
    layout: BlockLayout
    window: int
    gaps: Sequence[int] = ()
    _cache: EpochCache[WindowedShuffle] = field(default_factory=EpochCache)

    def rows_at(self, positions: Array, seed: int, epoch: int) -> Array:
        if not len(positions):
            return positions
        return self._cache.get(self._plan_epoch, seed, epoch).rows_at(self._offsets_at(positions))

    def neighbors_at(self, positions: Array, seed: int, epoch: int) -> Array:
        return self._cache.get(self._plan_epoch, seed, epoch).neighbors_at(self._offsets_at(positions))

    def describe(self) -> str:
        ending = (
            ", with two short steps" if self.find_gaps(range(self._full_steps * self.slots.count)) else ""
        )
        return f"shuffled in {self.slots.describe(self.window)}, from {describe_blocks(self.layout)}{ending}"

    def check_schedule(self, schedule: Schedule) -> None:
        self.slots.check_schedule(schedule)

    def with_last(self, last: Last) -> Order:
        if last == "drop" or not self._remainder:
            return self
        slots = np.arange(self.slots.count)
        empty = slots[~self._is_filled_in_short_step(slots)]
        start = self._full_steps * self.slots.count
        gaps = start + empty
        if last == "keep" and self._full_steps and self._remainder < 2 * self.slots.lanes:
            # Batch normalisation fails on one sample, so every other empty slot takes the row of the step before.
            gaps[empty % 2 == 1] -= self.slots.count
        return replace(self, length=start + self.slots.count, gaps=sorted(gaps.tolist()))

    def find_gaps(self, positions: range) -> Sequence[int]:
        start, stop = (bisect.bisect_left(self.gaps, end) for end in (positions.start, positions.stop))
        return self.gaps[start:stop]

    @functools.cached_property
    def _row_count(self) -> int:
        return int(self.layout.sizes.sum())

    @property
    def _full_steps(self) -> int:
        return self._row_count // self.slots.count

    @property
    def _remainder(self) -> int:
        return self._row_count % self.slots.count

    def _count_remainder_before(self, slots: Array) -> Array:
        """Return how many rows of the short step lie before each slot."""
        return np.asarray(-(-slots * self._remainder // self.slots.count))

    def _is_filled_in_short_step(self, slots: Array) -> Array:
        return self._count_remainder_before(slots + 1) > self._count_remainder_before(slots)

    def _offsets_at(self, positions: Array) -> Array:
        """Return each position's offset. An empty slot of the short step repeats its offset of the step before."""
        steps, slots = np.divmod(positions, self.slots.count)
        lanes = self.slots.lanes_at(slots)
        first, end = self.slots.edges[lanes], self.slots.edges[lanes + 1]
        in_full_step = first * self._full_steps + self._count_remainder_before(first)
        in_full_step += np.minimum(steps, self._full_steps - 1) * (end - first) + slots - first
        in_short_step = end * self._full_steps + self._count_remainder_before(slots)
        has_own_row = self._is_filled_in_short_step(slots) | (self._full_steps == 0)
        is_short = (steps == self._full_steps) & has_own_row
        return np.asarray(np.where(is_short, np.minimum(in_short_step, self._row_count - 1), in_full_step))

    def _plan_epoch(self, seed: int, epoch: int) -> WindowedShuffle:
        starts = self.slots.edges * self._full_steps + self._count_remainder_before(self.slots.edges)
        return WindowedShuffle.from_lanes(self.layout, starts, self.window, hash_key("lanes", seed, epoch))
