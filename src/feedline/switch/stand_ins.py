"""What a loader of torch's own is given, so that its workers make their samples on our fast path.

That is how users' code runs where they expect it, and how Accelerate is served, which builds a new loader from a
loader's parts. Each index carries what decides its draws, through whatever shards or skips the batches.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler

from feedline.core.spec import Array
from feedline.switch.engine import Engine, Engines, Needs, Turn
from feedline.switch.forms import NotTranslatedError


class Ticket(int):
    turn: Turn


def ticketed(batches: Iterable[Sequence[int]], first: Turn) -> Iterator[list[Ticket]]:
    seed, epoch, position = first
    for batch in batches:
        tickets = [*map(Ticket, batch)]
        for ticket in tickets:
            ticket.turn, position = Turn(seed, epoch, position), position + 1
        yield tickets


class StandIn:
    """It passes for the user's dataset, whose attributes it reads and writes."""

    _dataset: Any
    _engines: Engines
    _needs: Needs
    _tickets: "Tickets | None"
    _seen: dict[tuple[int, int], tuple[Array, Engine] | None]

    def __init__(
        self, dataset: Any, engines: Engines, needs: Needs, tickets: "Tickets | None" = None
    ) -> None:
        vars(self).update(_dataset=dataset, _engines=engines, _needs=needs, _tickets=tickets, _seen={})

    def __reduce__(self) -> tuple[Any, ...]:
        return StandIn, (self._dataset, self._engines, self._needs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __repr__(self) -> str:
        return repr(self._dataset)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        turn = getattr(indices[0], "turn", None) or Turn(int(torch.randint(2**62, ())), 0, 0)
        if turn[:2] not in self._seen:
            self._seen.clear()
            self._seen[turn[:2]] = None
            with contextlib.suppress(NotTranslatedError):
                self._seen[turn[:2]] = (
                    self._engines.rows_of(self._dataset),
                    self._engines.serving(self._needs),
                )
        if (found := self._seen[turn[:2]]) is None:
            return [self._dataset[int(index)] for index in indices]
        rows, engine = found
        if isinstance(made := engine.now(turn, chosen := rows[np.array(indices, np.int64)]), Exception):
            return engine.after_error(made, self._dataset, indices)
        return engine.samples(made, chosen)

    def set_epoch(self, epoch: int) -> None:
        """Accelerate tells the dataset where it cannot reach the sampler, as after a resume on several ranks."""
        for told in self._tickets, self._dataset:
            if hasattr(told, "set_epoch"):
                told.set_epoch(epoch)  # type: ignore[union-attr]


class Tickets(BatchSampler):
    """It passes for the user's batch sampler. Its seed is torch's initial one, which a resumed run has again."""

    def __init__(self, batches: Any, generator: torch.Generator | None) -> None:
        self._batches, self._generator, self._epoch = batches, generator, 0
        self.batch_size: Any = getattr(batches, "batch_size", None)
        self.drop_last = getattr(batches, "drop_last", False)
        self._seed = (generator or torch.default_generator).initial_seed()

    @property
    def sampler(self) -> Any:
        return self._batches.sampler

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        self._batches.sampler = sampler

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        epoch = max(self._epoch, getattr(getattr(self._batches, "sampler", None), "epoch", 0))
        self._epoch = epoch + 1
        yield from ticketed(self._batches, Turn(self._seed, epoch, 0))  # type: ignore[misc]

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for told in self._batches, getattr(self._batches, "sampler", None):
            if hasattr(told, "set_epoch"):
                told.set_epoch(epoch)  # type: ignore[union-attr]
