"""Several datasets in fixed shares, each of which is gone through at its own pace."""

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
from feedline.loader.lanes import NEIGHBOURS, Blocks, Lanes, LaneWindows, Seats, layout_name, layout_of
from feedline.loader.order import EpochPlans, Order, Sampler, Schedule, Shuffled
from feedline.loader.samplers import checked_weights

_PERIOD = 2**30  # turns, after which the pattern repeats; its square fits int64


class Mixture(Sampler):
    """Mix the parts of `a.concat(b)` by weight. A part repeats a row only once it has used them all.

    Each epoch goes on in every part from where the last one stopped.

    Args:
        weights: Each part's share of the samples, from 0. They need not add up to 1.
        sampler: A `Blocks` or `Lanes` to go through each part with. By default each is shuffled fully.
        num_samples: The length of an epoch, over all ranks. By default the dataset's. `Lanes` rounds it up to
            whole steps.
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
            num_samples = checks.whole_number("Mixture: num_samples", num_samples, least=1)
        weights = checked_weights(weights, "Mixture", "dataset")
        vars(self).update(weights=weights, sampler=sampler, num_samples=num_samples)

    def _for_steps_of(self, global_batch: int) -> Self:
        return replace(self, sampler=self.sampler and self.sampler._for_steps_of(global_batch))

    def _order(self, dataset: Dataset) -> Order:
        parts = _parts_of(dataset._pipeline)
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
        length, parts = self.num_samples or len(dataset), [parts[each] for each in used.tolist()]
        turns, starts = _Turns.of(self.weights[used]), (np.cumsum(sizes) - sizes)[used].tolist()
        if isinstance(sampler := self.sampler, Lanes):
            seats = sampler._seats
            layouts = [*map(layout_of, parts)]
            return _MixedInLanes(
                length + -length % seats.count, turns, starts, layouts, seats, sampler.window
            )
        orders = [sampler._order_of(part) if sampler else Shuffled(len(part)) for part in parts]
        return _Mixed(length, turns, starts, orders)


def _parts_of(source: Source) -> Sequence[Source]:
    if isinstance(source, Concatenated):
        return [part for child in source.children for part in _parts_of(child)]
    if isinstance(source, Selected) or not source.children:
        return [source]
    return _parts_of(source.children[0])


@dataclass(frozen=True)
class _Turns:
    """An endless pattern in which each part's turns are evenly spaced, as the steps of a Bresenham line are."""

    quotas: Sequence[int]
    """Each part's turns in a period."""

    @classmethod
    def of(cls, weights: Array) -> "_Turns":
        totals = np.cumsum([0, *map(Fraction, weights.tolist())])
        spare = _PERIOD - len(weights)  # every part has a turn at least
        return cls((np.diff(totals * spare // totals[-1]) + 1).tolist())

    def before(self, times: Array) -> Array:
        """For each part, how many turns it has had by each time."""
        counts, period = [], _PERIOD
        for quota in self.quotas:
            counts.append(times // period * quota + times % period * quota // period)
            times, period = times - counts[-1], period - quota
        return np.stack(counts)

    def owners(self, times: Array) -> Array:
        return np.asarray((self.before(times + 1) - self.before(times)).argmax(axis=0))


def _passes(owners: Array, counts: Array, sizes: Sequence[int]) -> Iterator[tuple[int, int, Array]]:
    """Each part and pass through it, with the samples that are in that. `counts` number them in their parts."""
    passes = counts // np.array(sizes)[owners]
    for each in np.unique(keys := passes * len(sizes) + owners).tolist():
        yield each % len(sizes), each // len(sizes), np.flatnonzero(keys == each)


@dataclass(frozen=True, eq=False)
class _Mixing(Order):
    turns: _Turns
    starts: Sequence[int]
    """Each part's first row."""

    def _described(self, parts: Sequence[str]) -> str:
        each = zip(self.turns.quotas, self.starts, parts, strict=True)
        shares = (f"{quota / _PERIOD:.10g} from row {start} on, {part}" for quota, start, part in each)
        return f"{self.length} mixed ({'; '.join(shares)})"


@dataclass(frozen=True, eq=False)
class _Mixed(_Mixing):
    """A part's passes are the epochs of an order of its own."""

    orders: Sequence[Order]

    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        times, out = epoch * self.length + positions, np.empty(len(positions), np.int64)
        owners = self.turns.owners(times)
        counts = self.turns.before(times)[owners, np.arange(len(times))]
        for part, number, chosen in _passes(owners, counts, [order.length for order in self.orders]):
            order, its_seed = self.orders[part], hash_key("part", seed, part)
            out[chosen] = self.starts[part] + order.rows(counts[chosen] % order.length, its_seed, number)
        return out

    def find_eligible_rows(self) -> Array:
        """A part of weight 0 has no order."""
        parts = zip(self.starts, self.orders, strict=True)
        return np.concatenate([start + np.arange(order.length) for start, order in parts])

    def describe(self) -> str:
        return self._described([f"{order.length} {order.describe()}" for order in self.orders])


@dataclass(frozen=True, eq=False)
class _MixedInLanes(_Mixing):
    """A seat has the turn `step + seat`. So each batch has its shares, and so has each lane over time.

    Each pass through a part is cut into lanes as long as the turns that they have during it, so all lanes end
    the pass together.
    """

    layouts: Sequence[BlockLayout]
    seats: Seats
    window: int

    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        out = np.empty(len(positions), np.int64)
        for chosen, start, plan, places in self._located(positions, seed, epoch):
            out[chosen] = start + plan.rows(places)
        return out

    def neighbours(self, positions: Array, seed: int, epoch: int) -> Array:
        out = np.empty((len(positions), NEIGHBOURS), np.int64)
        for chosen, start, plan, places in self._located(positions, seed, epoch):
            out[chosen] = start + plan.neighbours(places)
        return out

    def describe(self) -> str:
        return f"{self._described([*map(layout_name, self.layouts)])} in {self.seats.describe(self.window)}"

    def check(self, schedule: Schedule) -> None:
        self.seats.check(schedule)

    @functools.cached_property
    def _sizes(self) -> list[int]:
        return [int(layout.sizes.sum()) for layout in self.layouts]

    @functools.cached_property
    def _plans(self) -> list[EpochPlans[tuple[LaneWindows, Array]]]:
        return [EpochPlans() for _ in self.layouts]

    @functools.cached_property
    def _origin(self) -> Array:
        return self._sums(self.turns.before(np.arange(self.seats.count + 1)))[:, :-1]

    @staticmethod
    def _sums(counts: Array) -> Array:
        return np.pad(counts.cumsum(axis=1), [(0, 0), (1, 0)])

    def _located(
        self, positions: Array, seed: int, epoch: int
    ) -> Iterator[tuple[Array, int, LaneWindows, Array]]:
        """Some of the samples, their part's first row, their pass, and their places in that."""
        if not len(positions):
            return
        steps, seats = np.divmod(epoch * self.length + positions, self.seats.count)
        before = self.turns.before(np.arange(steps.min(), steps.max() + self.seats.count + 1))
        sums, steps = self._sums(before), steps - steps.min()
        owners = (before[:, steps + seats + 1] - before[:, steps + seats]).argmax(axis=0)

        def earlier(first: Array | int, end: Array | int) -> Array:
            """The turns that each sample's part has had before it, on a run of seats."""
            past = sums[owners, steps + end] - sums[owners, steps + first]
            past -= self._origin[owners, end] - self._origin[owners, first]
            return np.asarray(past + before[owners, steps + seats] - before[owners, steps + first])

        lanes = self.seats.lane_of(seats)
        in_lane = earlier(self.seats.edges[lanes], self.seats.edges[lanes + 1])
        for part, number, chosen in _passes(owners, earlier(0, self.seats.count), self._sizes):
            plan, shifts = self._plans[part].get(functools.partial(self._plan, part), seed, number)
            yield chosen, self.starts[part], plan, in_lane[chosen] + shifts[lanes[chosen]]

    def _plan(self, part: int, seed: int, number: int) -> tuple[LaneWindows, Array]:
        """A pass, and for each lane what makes a place of its count of turns."""
        begun, ended = (self._by_lane(part, each * self._sizes[part]) for each in (number, number + 1))
        edges, key = np.r_[0, np.cumsum(ended - begun)], hash_key("lanes", seed, part, number)
        return LaneWindows.of(self.layouts[part], edges, self.window, key), edges[:-1] - begun

    def _by_lane(self, part: int, total: int) -> Array:
        """How many of a part's first `total` turns each lane has."""
        count, edges, quota = self.seats.count, self.seats.edges, self.turns.quotas[part]

        def at(step: int) -> tuple[Array, Array]:
            """Up to each edge, the turns before the step and those in it."""
            before = self.turns.before(np.arange(step, step + count + 1))[part]
            return self._sums(before[None])[0, edges] - self._origin[part, edges], before[edges] - before[0]

        # A part's count strays from its exact share by less than the number of parts.
        guess, slack = total * _PERIOD // (quota * count), 2 * len(self.layouts) * _PERIOD // quota + 2
        steps = range(max(guess - slack, 0), guess + slack)
        past, present = at(steps[bisect.bisect_right(steps, total, key=lambda step: at(step)[0][-1]) - 1])
        return np.asarray(np.diff(past + np.minimum(present, total - past[-1])))
