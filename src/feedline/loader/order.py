"""Which row comes at each position of an epoch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from feedline.batch.draws import permuted
from feedline.core.keys import key_of
from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset
from feedline.transforms.value import Value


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
