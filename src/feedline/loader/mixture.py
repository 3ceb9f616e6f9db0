"""`Mixture`: the parts of a concatenated dataset take turns, in fixed shares.

A pass goes once through all the rows of one part. Passes run on across epochs, each part at its own pace.
"""

import bisect
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self

import numpy as np

from feedline.batch.context import hash_key
from feedline.core import checks
from feedline.core.errors import format_list
from feedline.core.spec import Array
from feedline.engine.dataset import Dataset
from feedline.engine.source import BlockLayout, Source
from feedline.engine.wrappers import Concatenated, Selected
from feedline.loader.lanes import (
    NEIGHBORS,
    Blocks,
    Lanes,
    LaneSlots,
    WindowedShuffle,
    describe_blocks,
    find_blocks,
)
from feedline.loader.order import EpochCache, Order, Sampler, Schedule, Shuffled
from feedline.loader.samplers import parse_weights

_PERIOD = 2**30  # turns, after which the pattern repeats; its square fits int64


class Mixture(Sampler):
    """Mix the datasets that `concat` has joined, by weight. Each repeats a row only once it has used them all.

    Every batch has close to the given shares. Each epoch goes on in every dataset from where the last one stopped.

    Args:
        weights: Each dataset's share of the samples, as a finite number of at least 0. They need not add up to 1.
        sampler: A `Blocks` or `Lanes` with which to shuffle each dataset. By default each is shuffled fully.
        num_samples: The length of an epoch, over all ranks, from 1. By default it is the total number of rows.
            With `Lanes` it is rounded up to whole steps.

    Notes:
        Select or split the datasets before `concat`. Rows that `last="drop"` leaves out lose their turn. With
        remote shards, the cache needs room for two windows of each dataset. Under `Lanes`, a dataset whose share is
        under one row a step comes in runs of steps, and not evenly.
    """

    weights: Array
    sampler: Blocks | Lanes | None = None
    num_samples: int | None = None

    def __init__(
        self, weights: Any, sampler: Blocks | Lanes | None = None, num_samples: int | None = None
    ) -> None:
        if not isinstance(sampler, Blocks | Lanes | None):
            raise TypeError(f"Mixture: sampler must be a Blocks, a Lanes or None, not {sampler!r:.80}")
        if num_samples is not None:
            num_samples = checks.require_int("Mixture: num_samples", num_samples, least=1)
        weights = parse_weights(weights, "Mixture", "dataset")
        vars(self).update(weights=weights, sampler=sampler, num_samples=num_samples)

    def _with_global_batch(self, global_batch: int) -> Self:
        return replace(self, sampler=self.sampler and self.sampler._with_global_batch(global_batch))

    def _make_order(self, dataset: Dataset) -> Order:
        parts = _list_parts(dataset._pipeline)
        sizes = np.array([*map(len, parts)])
        if len(parts) != len(self.weights):
            raise ValueError(
                f"Mixture has {len(self.weights)} weights, but the dataset has {len(parts)} part(s), of "
                f"{format_list([f'{size:,}' for size in sizes])} rows. Give one for each dataset that concat "
                "has joined, and select, filter or split them before that"
            )
        used = np.flatnonzero(self.weights)
        if not sizes[used].all():
            raise ValueError(f"Mixture: part {used[sizes[used].argmin()]} has no rows. Give it the weight 0")
        parts = [parts[index] for index in used.tolist()]
        first_rows = (np.cumsum(sizes) - sizes)[used].tolist()
        turns = _TurnPattern.from_weights(self.weights[used])
        length = self.num_samples or len(dataset)
        if isinstance(sampler := self.sampler, Lanes):
            slots = sampler._lane_slots
            length += -length % slots.count
            return _LaneMixture(length, turns, first_rows, [*map(find_blocks, parts)], slots, sampler.window)
        orders = [sampler._make_source_order(part) if sampler else Shuffled(len(part)) for part in parts]
        return _PlainMixture(length, turns, first_rows, orders)


def _list_parts(source: Source) -> Sequence[Source]:
    """Return the sources that `concat` has joined. A selection of rows counts as one, whatever it holds."""
    if isinstance(source, Concatenated):
        return [part for child in source.children for part in _list_parts(child)]
    if isinstance(source, Selected) or not source.children:
        return [source]
    return _list_parts(source.children[0])


@dataclass(frozen=True)
class _TurnPattern:
    """An endless pattern in which each part's turns are evenly spaced, as the steps of a Bresenham line are."""

    quotas: Sequence[int]
    """How many turns each part has in a period."""

    @classmethod
    def from_weights(cls, weights: Array) -> "_TurnPattern":
        totals = np.cumsum([0, *map(Fraction, weights.tolist())])
        spare = _PERIOD - len(weights)  # every part has a turn at least
        return cls((np.diff(totals * spare // totals[-1]) + 1).tolist())

    def count_before(self, turns: Array) -> Array:
        """Return how many turns each part has had before each of these, with a row for each part."""
        counts = []
        period = _PERIOD
        for quota in self.quotas:
            counts.append(turns // period * quota + turns % period * quota // period)
            turns = turns - counts[-1]
            period -= quota
        return np.stack(counts)

    def parts_at(self, turns: Array) -> Array:
        return np.asarray((self.count_before(turns + 1) - self.count_before(turns)).argmax(axis=0))


def _group_by_pass(parts: Array, counts: Array, sizes: Sequence[int]) -> Iterator[tuple[int, int, Array]]:
    """Yield each part, the number of a pass through it, and the indices of the samples in that pass.

    `parts` has each sample's part, and `counts` how many turns that part has had before the sample.
    """
    keys = counts // np.array(sizes)[parts] * len(sizes) + parts
    for key in np.unique(keys).tolist():
        yield key % len(sizes), key // len(sizes), np.flatnonzero(keys == key)


@dataclass(frozen=True, eq=False)
class _MixtureOrder(Order):
    turns: _TurnPattern
    first_rows: Sequence[int]
    """The dataset's row at which each part starts. Parts of weight 0 are left out."""

    def _describe_parts(self, descriptions: Sequence[str]) -> str:
        parts = zip(self.turns.quotas, self.first_rows, descriptions, strict=True)
        shares = (f"{quota / _PERIOD:.10g} from row {first} on, {text}" for quota, first, text in parts)
        return f"{self.length} mixed ({'; '.join(shares)})"


@dataclass(frozen=True, eq=False)
class _PlainMixture(_MixtureOrder):
    """A mixture in which each part has an order of its own, whose epochs are the passes through that part."""

    orders: Sequence[Order]

    def rows_at(self, positions: Array, seed: int, epoch: int) -> Array:
        turns = epoch * self.length + positions
        parts = self.turns.parts_at(turns)
        counts = self.turns.count_before(turns)[parts, np.arange(len(turns))]
        rows = np.empty(len(positions), np.int64)
        for part, number, samples in _group_by_pass(parts, counts, [order.length for order in self.orders]):
            order = self.orders[part]
            in_part = order.rows_at(counts[samples] % order.length, hash_key("part", seed, part), number)
            rows[samples] = self.first_rows[part] + in_part
        return rows

    def find_eligible_rows(self) -> Array:
        parts = zip(self.first_rows, self.orders, strict=True)
        return np.concatenate([first + np.arange(order.length) for first, order in parts])

    def describe(self) -> str:
        return self._describe_parts([f"{order.length} {order.describe()}" for order in self.orders])


@dataclass(frozen=True, eq=False)
class _LaneMixture(_MixtureOrder):
    """A mixture in lanes. A slot has the turn `step + slot`, so each batch has its shares, and so has each lane.

    Each pass through a part is cut into lanes as long as the turns that they have during it, so all lanes end
    the pass together.
    """

    layouts: Sequence[BlockLayout]
    slots: LaneSlots
    window: int

    def rows_at(self, positions: Array, seed: int, epoch: int) -> Array:
        rows = np.empty(len(positions), np.int64)
        for samples, first_row, shuffle, offsets in self._locate(positions, seed, epoch):
            rows[samples] = first_row + shuffle.rows_at(offsets)
        return rows

    def neighbors_at(self, positions: Array, seed: int, epoch: int) -> Array:
        rows = np.empty((len(positions), NEIGHBORS), np.int64)
        for samples, first_row, shuffle, offsets in self._locate(positions, seed, epoch):
            rows[samples] = first_row + shuffle.neighbors_at(offsets)
        return rows

    def describe(self) -> str:
        parts = self._describe_parts([*map(describe_blocks, self.layouts)])
        return f"{parts} in {self.slots.describe(self.window)}"

    def check_schedule(self, schedule: Schedule) -> None:
        self.slots.check_schedule(schedule)

    @functools.cached_property
    def _part_sizes(self) -> list[int]:
        return [int(layout.sizes.sum()) for layout in self.layouts]

    @functools.cached_property
    def _caches(self) -> list[EpochCache[tuple[WindowedShuffle, Array]]]:
        return [EpochCache() for _ in self.layouts]

    @functools.cached_property
    def _initial_sums(self) -> Array:
        """The prefix sums of the turn counts at step 0, from which those of later steps are measured."""
        return _sum_prefixes(self.turns.count_before(np.arange(self.slots.count + 1)))[:, :-1]

    def _locate(
        self, positions: Array, seed: int, epoch: int
    ) -> Iterator[tuple[Array, int, WindowedShuffle, Array]]:
        """Yield for each pass its samples' indices, its part's first row, its shuffle, and the samples' offsets."""
        if not len(positions):
            return
        steps, slots = np.divmod(epoch * self.length + positions, self.slots.count)
        counts = self.turns.count_before(np.arange(steps.min(), steps.max() + self.slots.count + 1))
        sums = _sum_prefixes(counts)
        steps = steps - steps.min()
        parts = (counts[:, steps + slots + 1] - counts[:, steps + slots]).argmax(axis=0)

        def count_earlier_turns(first: Array | int, end: Array | int) -> Array:
            """Count the turns that each sample's part has had before it, in the slots from `first` to `end`."""
            past = sums[parts, steps + end] - sums[parts, steps + first]
            past -= self._initial_sums[parts, end] - self._initial_sums[parts, first]
            return np.asarray(past + counts[parts, steps + slots] - counts[parts, steps + first])

        lanes = self.slots.lanes_at(slots)
        in_lane = count_earlier_turns(self.slots.edges[lanes], self.slots.edges[lanes + 1])
        in_all_lanes = count_earlier_turns(0, self.slots.count)
        for part, number, samples in _group_by_pass(parts, in_all_lanes, self._part_sizes):
            shuffle, shifts = self._caches[part].get(functools.partial(self._plan_pass, part), seed, number)
            yield samples, self.first_rows[part], shuffle, in_lane[samples] + shifts[lanes[samples]]

    def _plan_pass(self, part: int, seed: int, number: int) -> tuple[WindowedShuffle, Array]:
        """Return the shuffle of one pass, and for each lane what to add to its count of turns to get an offset."""
        begun = self._count_by_lane(part, number * self._part_sizes[part])
        ended = self._count_by_lane(part, (number + 1) * self._part_sizes[part])
        starts = np.r_[0, np.cumsum(ended - begun)]
        key = hash_key("lanes", seed, part, number)
        return WindowedShuffle.from_lanes(self.layouts[part], starts, self.window, key), starts[:-1] - begun

    def _count_by_lane(self, part: int, total: int) -> Array:
        """Return how many of a part's first `total` turns each lane has."""
        slot_count, edges, quota = self.slots.count, self.slots.edges, self.turns.quotas[part]

        def count_at(step: int) -> tuple[Array, Array]:
            """Count the part's turns before the step, and those in it, in the slots up to each edge."""
            counts = self.turns.count_before(np.arange(step, step + slot_count + 1))[part]
            past = _sum_prefixes(counts[None])[0, edges] - self._initial_sums[part, edges]
            return past, counts[edges] - counts[0]

        # A part's count strays from its exact share by less than the number of parts.
        guess = total * _PERIOD // (quota * slot_count)
        slack = 2 * len(self.layouts) * _PERIOD // quota + 2
        steps = range(max(guess - slack, 0), guess + slack)
        last_step = steps[bisect.bisect_right(steps, total, key=lambda step: count_at(step)[0][-1]) - 1]
        past, present = count_at(last_step)
        return np.asarray(np.diff(past + np.minimum(present, total - past[-1])))


def _sum_prefixes(counts: Array) -> Array:
    """Return the cumulative sums along each row, starting with 0."""
    return np.pad(counts.cumsum(axis=1), [(0, 0), (1, 0)])
