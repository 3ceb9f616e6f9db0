"""Finding out which of several processes this is."""

import os
import sys


def resolve(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The arguments, else an initialised process group, else the environment, else one process."""
    if world_size == 1 and rank is None:
        return 0, 1
    if rank is None or world_size is None:
        found = _from_process_group() or _from_environment()
        if not found and (rank, world_size) not in ((None, None), (0, None)):
            raise ValueError(
                "Give both rank and world_size: there is no process group to take the other from"
            )
        found_rank, found_size = found or (0, 1)
        rank, world_size = found_rank if rank is None else rank, world_size or found_size
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, but they are {rank} and {world_size}")
    return rank, world_size


def _from_process_group() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _from_environment() -> tuple[int, int] | None:
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank or not world_size:
        return None
    if not rank.isdecimal() or not world_size.isdecimal():
        raise ValueError(
            f"RANK and WORLD_SIZE must be whole numbers, but they are {rank!r} and {world_size!r}"
        )
    return int(rank), int(world_size)
