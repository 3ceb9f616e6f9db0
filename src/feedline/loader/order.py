"""Which row comes at each position of an epoch, and how the positions are dealt out to ranks."""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar

from feedline.batch.context import GlobalBatch, hash_key, permuted
from feedline.core.spec import Array
from feedline.core.threads import Lock
from feedline.engine.dataset import Dataset
from feedline.ops.value import Value

Last: TypeAlias = Literal["keep", "drop", "pad"]

Plan = TypeVar("Plan")


class Share(NamedTuple):
    """One rank's part of one step."""

    positions: range
    """Under `last="pad"` these may run past the epoch's end."""
    reached: int
    """The position at which the next step begins."""
    step: int
    """A position that stands for the step on every rank. A short last step has that of the one before."""


@dataclass(frozen=True)
class Schedule:
    """The steps from position `start` to the end. Starting at any step's `reached` gives the same steps."""

    length: int
    start: int
    batch_size: int
    last: Last
    rank: int
    world_size: int

    def __len__(self) -> int:
        return self._whole_steps + self._shared_steps

    def __getitem__(self, step: int) -> Share:
        if 0 <= step < self._whole_steps:
            begin = self.start + step * self.global_batch
            own = begin + self.rank * self.batch_size
            return Share(
                range(own, own + self.batch_size), begin + self.global_batch, min(begin, self._last_whole)
            )
        if not 0 <= step < len(self):
            raise IndexError(step)
        # What is left is spread over every rank's remaining batches, the larger ones first.
        begin = self.start + self._whole_steps * self.global_batch
        size, larger = divmod(self.length - begin, self._shared_steps * self.world_size)
        first_slot = (step - self._whole_steps) * self.world_size

        def edge(slot: int) -> int:
            return begin + slot * size + min(slot, larger)

        slot = first_slot + self.rank
        positions = range(edge(slot), edge(slot + 1))
        return Share(positions, edge(first_slot + self.world_size), min(edge(first_slot), self._last_whole))

    @functools.cached_property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @functools.cached_property
    def _whole_steps(self) -> int:
        whole, rest = divmod(self.length - self.start, self.global_batch)
        return whole + (rest > 0 and self.last != "drop") - self._shared_steps

    @functools.cached_property
    def _shared_steps(self) -> int:
        whole, rest = divmod(self.length - self.start, self.global_batch)
        if self.last != "keep" or not rest:
            return 0
        # Batch normalisation fails on one sample, so a step that thin borrows from the one before it.
        return 2 if self.world_size > 1 and rest < 2 * self.world_size and whole else 1

    @functools.cached_property
    def _last_whole(self) -> int:
        """The last two steps may trade samples, and how many depends on the world size."""
        return max(self.length // self.global_batch - 1, 0) * self.global_batch


@dataclass(frozen=True, eq=False)
class Order(ABC):
    """A pure function from positions to rows, so any part of any epoch can be had directly."""

    length: int
    """Positions in an epoch."""

    @abstractmethod
    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        """int64 row numbers, in range."""

    @abstractmethod
    def describe(self) -> str:
        """Text that is the same for the same order, in every release: loader states hold it."""

    def batch_at(self, position: int, seed: int, epoch: int) -> GlobalBatch:
        """For a `Share.step`."""
        return GlobalBatch(position)

    def check(self, schedule: Schedule) -> None:  # noqa: B027
        """Raise if it cannot be cut into such steps."""

    def ending(self, last: Last) -> "Order":
        """With gaps that fill up a short last step, if it matters which rank gets which of that step's rows."""
        return self

    def gaps_in(self, positions: range) -> Sequence[int]:
        """Those with no sample of their own. They are padding under `last="pad"`, and are otherwise left out."""
        return ()

    def neighbours(self, positions: Array, seed: int, epoch: int) -> Array | None:
        """`BatchContext.neighbours`, if partners must not come from anywhere."""
        return None

    def find_eligible_rows(self) -> Array | None:
        """`BatchContext.eligible`: the rows that can come at all, if some never do."""
        return None


class Sequential(Order):
    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        return positions

    def describe(self) -> str:
        return "in order"


class Shuffled(Order):
    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        return permuted(positions, self.length, hash_key("order", seed, epoch))

    def describe(self) -> str:
        return "shuffled"


class Sampler(Value, ABC):
    """What `Loader(sampler=...)` takes."""

    @abstractmethod
    def _order(self, dataset: Dataset) -> Order: ...

    def _for_steps_of(self, global_batch: int) -> Self:
        """With what it leaves to the Loader filled in."""
        return self


class EpochPlans(Generic[Plan]):
    """What an order works out once an epoch. The last two are kept, as workers run on into the next."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._plans: dict[tuple[int, int], Plan] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return EpochPlans, ()

    def get(self, make: Callable[[int, int], Plan], seed: int, epoch: int) -> Plan:
        with self._lock:
            if (seed, epoch) not in self._plans:
                self._plans = dict([*self._plans.items()][-1:]) | {(seed, epoch): make(seed, epoch)}
            return self._plans[seed, epoch]


def digest(*arrays: Array) -> str:
    """A short name for arrays of 64-bit numbers, for `describe`."""
    hasher = hashlib.blake2b(digest_size=8)
    for array in arrays:
        hasher.update(array.tobytes() + b"|")
    return hasher.hexdigest()
