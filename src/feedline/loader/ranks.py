"""Finding out which of several processes this is."""

import functools
import os
import sys
from typing import Any

from feedline.core import checks
from feedline.loader.process_group import ProcessGroup, find_process_group


class Ranks:
    """The arguments, else an initialised process group, else the environment, else one process."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._rank = None if rank is None else checks.whole_number("rank", rank)
        self._size = None if world_size is None else checks.whole_number("world_size", world_size, least=1)
        self._group: ProcessGroup | None = None
        if rank is not None and world_size is not None:
            self.resolve()  # nothing is left to find, so a mistake can be raised now

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranks, (self._rank, self._size)  # a spawned process is another rank

    def resolve(self) -> tuple[int, int]:
        """The rank and the world size."""
        rank, size = 0 if self._rank is None and self._size == 1 else self._rank, self._size
        if rank is None or size is None:
            if not (found := self._find()) and (rank or size):
                raise ValueError(
                    "Give both rank and world_size: there is no process group to take the other from"
                )
            found_rank, found_size = found or (0, 1)
            rank, size = found_rank if rank is None else rank, size or found_size
        if rank >= size:
            raise ValueError(f"rank must be from 0 to world_size - 1, but they are {rank} and {size}")
        return rank, size

    def find_peers(self) -> ProcessGroup | None:
        """The process group, if its ranks are just the Loader's, and can compare notes."""
        rank, size = self.resolve()
        group = find_process_group() if size > 1 else None
        return group if group and (group.rank, group.size) == (rank, size) and group.has_store else None

    def refuse_under_accelerate(self) -> None:
        """Its `prepare` returns a Loader as it is, and then knows neither its last batch nor that it is sharded."""
        if self._size is None and accelerate_is_running():
            accumulates = sys.modules["accelerate.state"].GradientState().num_steps > 1
            if accumulates or self.resolve()[1] > 1:
                raise ValueError(
                    "Accelerate cannot prepare a fl.Loader, so gather_for_metrics, gradient accumulation and "
                    "schedulers would be wrong. Give the dataset to feedline.torch.DataLoader. If this Loader is "
                    "kept apart from those, pass world_size"
                )

    def _find(self) -> tuple[int, int] | None:
        """A group counts even if it forms late: scripts ask for `len(loader)` before Lightning starts one."""
        self._group = self._group or find_process_group()
        return (self._group.rank, self._group.size) if self._group else self._environment

    @functools.cached_property
    def _environment(self) -> tuple[int, int] | None:
        rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
        if not rank or not world_size:
            return None
        if not rank.isdecimal() or not world_size.isdecimal():
            raise ValueError(
                f"RANK and WORLD_SIZE must be whole numbers, but they are {rank!r} and {world_size!r}"
            )
        return int(rank), int(world_size)


def accelerate_is_running() -> bool:
    state = sys.modules.get("accelerate.state")
    return bool(state and state.is_initialized())
