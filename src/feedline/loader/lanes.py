"""Shuffles that keep to a few shards at a time."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from feedline import kernels
from feedline.batch.context import Draws, hash_key, permuted
from feedline.batch.lazy import take
from feedline.core.spec import Array
from feedline.engine.dataset import Dataset
from feedline.engine.source import BlockLayout, Source
from feedline.loader.order import EpochPlans, Last, Order, Sampler, Schedule, digest
from feedline.ops.arguments import Count

NEIGHBOURS = 256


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
            kernels.random.windowed(out, positions, windows, starts, firsts, hash_key("windows", seed, epoch))
        return out if self.layout.rows is None else take(self.layout.rows, out)

    def describe(self) -> str:
        return f"shuffled in windows of {self.window} of {layout_name(self.layout)}"

    def _plan(self, seed: int, epoch: int) -> tuple[Array, Array, Array]:
        """The position at which each window and each block starts, and each block's first row.

        Files are dealt into groups that are read one after another, so that a remote one is fetched once.
        """
        sizes, files, _ = self.layout
        file_count, window = int(files.max()) + 1, min(self.window, len(sizes))
        groups = _evenly(permuted(files, file_count, hash_key("files", seed, epoch)), file_count, window)
        blocks = permuted(np.arange(len(sizes)), len(sizes), hash_key("blocks", seed, epoch))
        blocks = blocks[np.argsort(groups[blocks], kind="stable")]
        groups, counts = groups[blocks], np.bincount(groups)
        places = np.arange(len(blocks)) - (np.cumsum(counts) - counts)[groups]
        opens_window = (places == 0) | (np.diff(_evenly(places, counts[groups], window), prepend=0) > 0)
        starts = np.r_[0, np.cumsum(sizes[blocks])]
        return starts[np.r_[opens_window, True]], starts, (np.cumsum(sizes) - sizes)[blocks]


def _evenly(places: Array, count: int | Array, most: int) -> Array:
    """The part that each place falls in, when `count` is cut into the fewest even parts of at most `most`."""
    return np.asarray(places * -(-count // most) // count)


class LaneWindows(NamedTuple):
    """A place counts through the lanes, laid end to end. A piece is the part of a block that is in one lane."""

    windows: Array
    starts: Array
    """The place at which each window and each piece starts, and then the end."""
    firsts: Array
    """Where each piece is stored."""
    stored_rows: Array | None
    key: int

    @classmethod
    def of(cls, layout: BlockLayout, edges: Array, window: int, key: int) -> "LaneWindows":
        """Shuffle the files, and cut their rows into lanes at `edges`."""
        sizes, files, stored_rows = layout
        blocks = _shuffled(len(sizes), key, "blocks")
        blocks = blocks[np.argsort(_shuffled(files.max() + 1, key, "files")[files[blocks]], kind="stable")]
        block_starts = np.r_[0, np.cumsum(sizes[blocks])]
        cuts = np.union1d(block_starts, edges)
        owners, lanes = (np.searchsorted(each, cuts[:-1], side="right") - 1 for each in (block_starts, edges))
        firsts = (np.cumsum(sizes) - sizes)[blocks[owners]] + cuts[:-1] - block_starts[owners]
        pieces, opens_window = _in_windows(lanes, files[blocks[owners]], window, key)
        starts = np.r_[0, np.cumsum(np.diff(cuts)[pieces])]
        return cls(starts[np.r_[opens_window, True]], starts, firsts[pieces], stored_rows, key)

    def rows(self, places: Array) -> Array:
        out = np.empty(len(places), np.int64)
        kernels.random.windowed(out, places, self.windows, self.starts, self.firsts, self.key)
        return out if self.stored_rows is None else take(self.stored_rows, out)

    def neighbours(self, places: Array) -> Array:
        """For each place, its own row and then random ones of its window."""
        windows = np.searchsorted(self.windows, places, side="right").repeat(NEIGHBOURS)
        start, stop = self.windows[windows - 1], self.windows[windows]
        numbers = (places[:, None] * NEIGHBOURS + np.arange(NEIGHBOURS)).ravel()
        drawn = start + Draws(hash_key("neighbours", self.key), numbers).integers(0, stop - start)
        drawn[::NEIGHBOURS] = places
        return self.rows(drawn).reshape(-1, NEIGHBOURS)


def _in_windows(lanes: Array, files: Array, window: int, key: int) -> tuple[Array, Array]:
    """The order of the pieces, and which of those open a window."""
    # Odd lanes run backwards, so that two lanes need the file that they share at the same time.
    pieces = np.lexsort((np.arange(len(lanes)) * np.where(lanes % 2, -1, 1), lanes))
    opens_lane = _changes(lanes)
    opens_file = opens_lane | _changes(files[pieces])
    turns = _counted(opens_file, opens_lane)
    # Long lanes move on to their next files at different times, which evens out the fetching.
    turns += lanes % window * (np.bincount(lanes, opens_file)[lanes] > window)
    opens_group = opens_lane | _changes(turns // window)
    pieces = pieces[np.lexsort((_shuffled(len(pieces), key, "pieces"), np.cumsum(opens_group)))]
    return pieces, _counted(np.ones(len(pieces), bool), opens_group) % window == 0


def _shuffled(count: int, key: int, purpose: str) -> Array:
    return permuted(np.arange(count), int(count), hash_key(purpose, key))


def _changes(values: Array) -> Array:
    return np.asarray(np.diff(values, prepend=-1) != 0)


def _counted(marks: Array, restarts: Array) -> Array:
    """How many marks have come since the last restart, not counting its own."""
    totals = np.cumsum(marks)
    return np.asarray(totals - totals[restarts][np.cumsum(restarts) - 1])


class Lanes(Sampler):
    """Deal the shards into lanes, and give each rank lanes of its own. Each row comes once.

    Every step takes a slice of every lane, so the order is the same at any world size that divides `lanes`.

    Args:
        lanes: A multiple of every world size that the run may have.
        window: How many shards a lane mixes at once.
        global_batch: The samples of all ranks in a step. By default the batch size times the world size.
    """

    lanes: Count
    window: Count = 4
    global_batch: Count | None = None

    def _for_steps_of(self, global_batch: int) -> Self:
        return replace(self, global_batch=self.global_batch or global_batch)

    def _order(self, dataset: Dataset) -> Order:
        return _Laned(len(dataset), self._seats, layout_of(dataset._pipeline), self.window)

    @property
    def _seats(self) -> "Seats":
        assert self.global_batch
        return Seats(self.global_batch, self.lanes)


@dataclass(frozen=True)
class Seats:
    """The places in a step. Each lane has a run of them, and no run straddles two ranks."""

    count: int
    lanes: int

    @functools.cached_property
    def edges(self) -> Array:
        """The first of each lane, and then the end."""
        return -(-np.arange(self.lanes + 1) * self.count // self.lanes)

    def lane_of(self, seats: Array) -> Array:
        return np.asarray(seats * self.lanes // self.count)

    def describe(self, window: int) -> str:
        return f"{self.lanes} lanes with windows of {window}, {self.count} a step"

    def check(self, schedule: Schedule) -> None:
        ranks = schedule.world_size
        if self.lanes % ranks:
            raise ValueError(
                f"{ranks} ranks cannot share {self.lanes} lanes equally. Run on a number of ranks that "
                f"divides {self.lanes}, or start afresh with a multiple of {ranks} lanes"
            )
        if schedule.global_batch != self.count:
            remedy = f"Give it global_batch={schedule.global_batch}"
            raise ValueError(
                f"Lanes makes global batches of {self.count}, but {ranks} rank(s) take {schedule.global_batch} "
                f"samples a step. {remedy}"
                + f", or load batches of {self.count // ranks}"
                * (self.count % ranks == 0)
            )


@dataclass(frozen=True, eq=False)
class _Laned(Order):
    """The rows that do not fill a step are spread evenly over its seats, so that they too stay in their lanes."""

    seats: Seats
    layout: BlockLayout
    window: int
    gaps: Sequence[int] = ()
    _plans: EpochPlans[LaneWindows] = field(default_factory=EpochPlans)

    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        if not len(positions):
            return positions
        return self._plans.get(self._plan, seed, epoch).rows(self._places(positions))

    def neighbours(self, positions: Array, seed: int, epoch: int) -> Array:
        return self._plans.get(self._plan, seed, epoch).neighbours(self._places(positions))

    def describe(self) -> str:
        text = f"shuffled in {self.seats.describe(self.window)}, from {layout_name(self.layout)}"
        return text + ", with two short steps" * bool(self.gaps_in(range(self._steps * self.seats.count)))

    def check(self, schedule: Schedule) -> None:
        self.seats.check(schedule)

    def ending(self, last: Last) -> Order:
        if last == "drop" or not self._rest:
            return self
        seats, start = np.arange(self.seats.count), self._steps * self.seats.count
        empty = seats[~self._is_taken_last(seats)]
        gaps = start + empty
        if last == "keep" and self._steps and self._rest < 2 * self.seats.lanes:
            # Batch normalisation fails on one sample, so every other empty seat takes the row of the step before.
            gaps[empty % 2 == 1] -= self.seats.count
        return replace(self, length=start + self.seats.count, gaps=sorted(gaps.tolist()))

    def gaps_in(self, positions: range) -> Sequence[int]:
        start, stop = (bisect.bisect_left(self.gaps, end) for end in (positions.start, positions.stop))
        return self.gaps[start:stop]

    @functools.cached_property
    def _size(self) -> int:
        return int(self.layout.sizes.sum())

    @property
    def _steps(self) -> int:
        """Whole ones."""
        return self._size // self.seats.count

    @property
    def _rest(self) -> int:
        return self._size % self.seats.count

    def _rest_before(self, seats: Array) -> Array:
        return np.asarray(-(-seats * self._rest // self.seats.count))

    def _is_taken_last(self, seats: Array) -> Array:
        return self._rest_before(seats + 1) > self._rest_before(seats)

    def _places(self, positions: Array) -> Array:
        """In the lanes, laid end to end. An empty seat of the short step has the row that it had before."""
        steps, seats = np.divmod(positions, self.seats.count)
        lanes = self.seats.lane_of(seats)
        first, end = self.seats.edges[lanes], self.seats.edges[lanes + 1]
        whole = first * self._steps + self._rest_before(first)
        whole += np.minimum(steps, self._steps - 1) * (end - first) + seats - first
        short = np.minimum(end * self._steps + self._rest_before(seats), self._size - 1)
        is_short = (steps == self._steps) & (self._is_taken_last(seats) | (self._steps == 0))
        return np.asarray(np.where(is_short, short, whole))

    def _plan(self, seed: int, epoch: int) -> LaneWindows:
        edges = self.seats.edges * self._steps + self._rest_before(self.seats.edges)
        return LaneWindows.of(self.layout, edges, self.window, hash_key("lanes", seed, epoch))
