"""A shuffle in which each rank keeps to shards of its own."""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from feedline.core.keys import key_of
from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset
from feedline.loader.order.base import EpochPlans, Order, Sampler
from feedline.loader.order.blocks import layout_name, layout_of
from feedline.loader.order.lane_windows import LaneWindows
from feedline.loader.schedule import Last, Schedule
from feedline.plan.source import BlockLayout
from feedline.steps.arguments import Count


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
        return LaneWindows.of(self.layout, edges, self.window, key_of("lanes", seed, epoch))
