"""How the positions of an epoch are dealt out to ranks, step by step."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

Last: TypeAlias = Literal["keep", "drop", "pad"]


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
