"""How the positions of an epoch are dealt out to ranks, step by step."""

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
        whole, rest = divmod(self.length - self.start, self.global_batch)
        return whole + (rest > 0 and self.last != "drop")

    def __getitem__(self, step: int) -> Share:
        if not 0 <= step < len(self):
            raise IndexError(step)
        whole_steps = len(self) - self._shared_steps()
        begin = self.start + min(step, whole_steps) * self.global_batch
        if step < whole_steps:
            size, larger, first_slot = self.batch_size, 0, 0
        else:  # what is left is spread over every rank's remaining batches, the larger ones first
            size, larger = divmod(self.length - begin, self._shared_steps() * self.world_size)
            first_slot = (step - whole_steps) * self.world_size

        def edge(slot: int) -> int:
            return begin + slot * size + min(slot, larger)

        slot = first_slot + self.rank
        # The last two steps may trade samples, and how many depends on the world size.
        last_whole = max(self.length // self.global_batch - 1, 0) * self.global_batch
        positions = range(edge(slot), edge(slot + 1))
        return Share(positions, edge(first_slot + self.world_size), min(edge(first_slot), last_whole))

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    def _shared_steps(self) -> int:
        rest = (self.length - self.start) % self.global_batch
        if self.last != "keep" or not rest:
            return 0
        # Batch normalisation fails on one sample, so a step that thin borrows from the one before it.
        return 2 if self.world_size > 1 and rest < 2 * self.world_size and len(self) > 1 else 1
