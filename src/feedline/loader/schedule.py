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
        whole, rest = divmod(self.length - self.start, self.batch_size * self.world_size)
        return whole + (rest > 0 and self.last != "drop")

    def __getitem__(self, step: int) -> Share:
        if not 0 <= step < len(self):
            raise IndexError(step)
        whole_steps = len(self) - self._shared_steps()
        begin = self.start + min(step, whole_steps) * self.batch_size * self.world_size
        if step < whole_steps:
            size, larger, first_slot = self.batch_size, 0, 0
        else:  # what is left is spread over every rank's remaining batches, the larger ones first
            size, larger = divmod(self.length - begin, self._shared_steps() * self.world_size)
            first_slot = (step - whole_steps) * self.world_size

        def edge(slot: int) -> int:
            return begin + slot * size + min(slot, larger)

        slot = first_slot + self.rank
        return Share(range(edge(slot), edge(slot + 1)), edge(first_slot + self.world_size))

    def _shared_steps(self) -> int:
        rest = (self.length - self.start) % (self.batch_size * self.world_size)
        if self.last != "keep" or not rest:
            return 0
        # Batch normalisation fails on one sample, so a step that thin borrows from the one before it.
        return 2 if self.world_size > 1 and rest < 2 * self.world_size and len(self) > 1 else 1
