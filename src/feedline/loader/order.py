"""Which row comes at each position of an epoch, and how the positions are divided among steps and ranks."""

import functools
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar

import numpy as np

from feedline.batch.context import GlobalBatch, hash_key, permute_positions
from feedline.core.spec import Array
from feedline.core.threads import Lock
from feedline.engine.dataset import Dataset
from feedline.ops.value import Value

Last: TypeAlias = Literal["keep", "drop", "pad"]
Cached = TypeVar("Cached")

RankStep: TypeAlias = tuple[range, int, int]
"""One rank's part of one step: its positions, the position at which the next step begins, and the step's id.

Under `last="pad"` the positions may run past the epoch's end. The id is a position that is the same on every rank.
A short last step has the id of the one before.
"""


@dataclass(frozen=True)
class Schedule:
    """One rank's steps, from the position `start` to the end of an epoch of `length` positions.

    A schedule that starts where any step begins has the same remaining steps.
    """

    length: int
    start: int
    batch_size: int
    last: Last
    rank: int
    world_size: int

    def __len__(self) -> int:
        return self._full_steps + self._short_steps

    def __iter__(self) -> Iterator[RankStep]:
        size, stride, offset, last_id = (
            self.batch_size,
            self.global_batch,
            self.rank * self.batch_size,
            self._max_step_id,
        )
        end = self.start + self._full_steps * stride
        for begin in range(self.start, end, stride):
            yield range(begin + offset, begin + offset + size), begin + stride, min(begin, last_id)
        # What is left is spread over every rank's remaining batches, the larger ones first.
        count = self._short_steps * self.world_size
        size, larger = divmod(self.length - end, count or 1)
        starts = [end + batch * size + min(batch, larger) for batch in range(count + 1)]
        for first in range(0, count, self.world_size):
            positions = range(starts[first + self.rank], starts[first + self.rank + 1])
            yield positions, starts[first + self.world_size], min(starts[first], last_id)

    def skip(self, steps: int) -> "Schedule":
        """Return the schedule without its first steps."""
        return replace(self, start=next(itertools.islice(self, steps - 1, None))[1]) if steps else self

    @functools.cached_property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @functools.cached_property
    def _full_steps(self) -> int:
        full, remainder = divmod(self.length - self.start, self.global_batch)
        return full + (remainder > 0 and self.last != "drop") - self._short_steps

    @functools.cached_property
    def _short_steps(self) -> int:
        full, remainder = divmod(self.length - self.start, self.global_batch)
        if self.last != "keep" or not remainder:
            return 0
        # Batch normalisation fails on one sample, so a step that thin borrows from the one before it.
        return 2 if self.world_size > 1 and remainder < 2 * self.world_size and full else 1

    @functools.cached_property
    def _max_step_id(self) -> int:
        """The id that the last two steps share, since how many samples they trade depends on the world size."""
        return max(self.length // self.global_batch - 1, 0) * self.global_batch


@dataclass(frozen=True, eq=False)
class Order(ABC):
    """A pure function from positions to rows, so any part of any epoch can be computed directly."""

    length: int
    """The number of positions in an epoch."""

    @abstractmethod
    def rows_at(self, positions: Array, seed: int, epoch: int) -> Array:
        """Return the dataset's row at each position, as int64."""

    @abstractmethod
    def describe(self) -> str:
        """Return text that identifies the order. Saved states hold it, so it must not change between releases."""

    def global_batch_at(self, step_id: int, seed: int, epoch: int) -> GlobalBatch:
        """Return what all ranks know of the step with this id."""
        return GlobalBatch(step_id)

    def check_schedule(self, schedule: Schedule) -> None:  # noqa: B027
        """Raise if the order cannot be cut into the schedule's steps."""

    def with_last(self, last: Last) -> "Order":
        """Return the order with gaps that fill a short last step, if its rows must go to particular ranks."""
        return self

    def find_gaps(self, positions: range) -> Sequence[int]:
        """Return the positions that have no sample. They are padding under `last="pad"`, or else left out."""
        return ()

    def neighbors_at(self, positions: Array, seed: int, epoch: int) -> Array | None:
        """Return the rows from which steps such as `Mosaic` draw each position's extra samples. None allows any."""
        return None

    def find_eligible_rows(self) -> Array | None:
        """Return the rows that the order can ever give, or None if that is all of them."""
        return None


class Sequential(Order):
    def rows_at(self, positions: Array, seed: int, epoch: int) -> Array:
        return positions

    def describe(self) -> str:
        return "in order"


class Shuffled(Order):
    def rows_at(self, positions: Array, seed: int, epoch: int) -> Array:
        return permute_positions(positions, self.length, hash_key("order", seed, epoch))

    def describe(self) -> str:
        return "shuffled"


class Sampler(Value, ABC):
    """The base of `fl.samplers`. A sampler holds the user's arguments, and makes an `Order` for a dataset."""

    @abstractmethod
    def _make_order(self, dataset: Dataset) -> Order: ...

    def _with_global_batch(self, global_batch: int) -> Self:
        """Return the sampler with the Loader's global batch size, if it needs one and was given none."""
        return self


class EpochCache(Generic[Cached]):
    """Keeps what an order computes once an epoch. It holds two epochs, as workers run on into the next."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._values: dict[tuple[int, int], Cached] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return EpochCache, ()

    def get(self, compute: Callable[[int, int], Cached], seed: int, epoch: int) -> Cached:
        with self._lock:
            if (seed, epoch) not in self._values:
                newest = dict([*self._values.items()][-1:])
                self._values = newest | {(seed, epoch): compute(seed, epoch)}
            return self._values[seed, epoch]


def make_permutation(length: int, *key: int | str) -> Array:
    """Return `range(length)` in the random order that the parts of the key decide."""
    return permute_positions(np.arange(length), int(length), hash_key(*key))


def hash_arrays(*arrays: Array) -> str:
    """Return a short digest of arrays of 64-bit numbers, for `Order.describe`."""
    hasher = hashlib.blake2b(digest_size=8)
    for array in arrays:
        hasher.update(array.tobytes() + b"|")
    return hasher.hexdigest()
