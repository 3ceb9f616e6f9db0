"""Which row comes at each position of an epoch."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from feedline.batch.draws import GlobalBatch, permuted
from feedline.core.interrupts import Lock
from feedline.core.keys import key_of
from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset
from feedline.loader.schedule import Last, Schedule
from feedline.steps.value import Value

Plan = TypeVar("Plan")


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
        """`Samples.neighbours`, if partners must not come from anywhere."""
        return None

    def find_eligible_rows(self) -> Array | None:
        """`Samples.eligible`: the rows that can come at all, if some never do."""
        return None


class Sequential(Order):
    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        return positions

    def describe(self) -> str:
        return "in order"


class Shuffled(Order):
    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        return permuted(positions, self.length, key_of("order", seed, epoch))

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
