"""Finding this process's rank, and checking that all ranks go through the same order.

Neither torch nor JAX has a public name for its key-value store. This file holds the private ones.
"""

import contextlib
import functools
import inspect
import json
import os
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from feedline.batch.context import hash_key
from feedline.core import checks

_MIN_TRAINING_STEPS = 16
"""An iterator that takes fewer steps may be one rank's peek at the data, so where it began is not compared."""
_FINISHED = "finished it"
_SETUP_ADVICE = {
    "seed": "Give every rank the same seed. Each still gets its own samples and draws",
    "order": "Give every rank the same shuffle and sampler",
    "batch_size": "Give every rank the same batch_size",
    "last": "Give every rank the same last",
    "rows": "Open and split the dataset alike on every rank. If each rank has data of its own, pass world_size=1",
}
_PEEK_ADVICE = "Look at a batch with loader.peek(), or call loader.set_epoch(epoch) before each epoch"

_loaders_by_call_site: Counter[int] = Counter()


@dataclass(frozen=True)
class ProcessGroup(ABC):
    """The ranks of torch or JAX, with the key-value store that they share.

    No method waits for another rank. A store that cannot be reached, as after rank 0 has ended, holds nothing.
    """

    rank: int
    size: int

    @abstractmethod
    def set_default(self, key: str, value: str) -> str:
        """Store a value unless a rank already has, and return the stored one."""

    @abstractmethod
    def get(self, key: str) -> str | None:
        """Return the value of a key, or None if no rank has set it yet."""

    @property
    @abstractmethod
    def has_store(self) -> bool: ...


class _TorchGroup(ProcessGroup):
    def set_default(self, key: str, value: str) -> str:
        with contextlib.suppress(RuntimeError, ValueError):
            return str(self._store.compare_set(key, "", value).decode())
        return value

    def get(self, key: str) -> str | None:
        with contextlib.suppress(RuntimeError, ValueError):
            return self._store.get(key).decode() if self._store.check([key]) else None
        return None

    @property
    def has_store(self) -> bool:
        with contextlib.suppress(AttributeError, RuntimeError, ValueError):
            return self._store is not None
        return False

    @property
    def _store(self) -> Any:
        return sys.modules["torch.distributed"].distributed_c10d._get_default_store()


class _JaxGroup(ProcessGroup):
    def set_default(self, key: str, value: str) -> str:
        with contextlib.suppress(RuntimeError):  # it is set already
            _get_jax_client().key_value_set(f"{key}/value", value)
            return value
        return self.get(key) or value

    def get(self, key: str) -> str | None:
        with contextlib.suppress(RuntimeError):
            return next((value for _, value in _get_jax_client().key_value_dir_get(f"{key}/")), None)
        return None

    @property
    def has_store(self) -> bool:
        return _get_jax_client() is not None


def _get_jax_client() -> Any:
    return getattr(getattr(sys.modules.get("jax._src.distributed"), "global_state", None), "client", None)


def _find_process_group() -> ProcessGroup | None:
    """Return torch's group, or else JAX's. It imports neither, and starts no backend of a lone JAX process."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return _TorchGroup(distributed.get_rank(), distributed.get_world_size())
    has_backends = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", lambda: False)
    if (_get_jax_client() is not None or has_backends()) and (jax := sys.modules["jax"]).process_count() > 1:
        return _JaxGroup(jax.process_index(), jax.process_count())
    return None


def is_accelerate_running() -> bool:
    state = sys.modules.get("accelerate.state")
    return bool(state and state.is_initialized())


class Ranks:
    """Finds the rank and world size: from the arguments, else a process group, else the environment."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._rank = None if rank is None else checks.require_int("rank", rank)
        self._size = None if world_size is None else checks.require_int("world_size", world_size, least=1)
        self._group: ProcessGroup | None = None
        if rank is not None and world_size is not None:
            self.resolve()  # nothing is left to find, so a mistake can be raised now

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranks, (self._rank, self._size)  # a spawned process is another rank

    def resolve(self) -> tuple[int, int]:
        """Return the rank and the world size, which are 0 and 1 if nothing says otherwise."""
        rank, size = self._rank, self._size
        if rank is None and size == 1:
            rank = 0
        if rank is None or size is None:
            if not (detected := self._detect()) and (rank or size):
                raise ValueError(
                    "Give both rank and world_size: there is no process group to take the other from"
                )
            detected_rank, detected_size = detected or (0, 1)
            rank = detected_rank if rank is None else rank
            size = size or detected_size
        if rank >= size:
            raise ValueError(f"rank must be from 0 to world_size - 1, but they are {rank} and {size}")
        return rank, size

    def find_group(self) -> ProcessGroup | None:
        """Return the process group, if it has a store and its ranks are exactly the Loader's."""
        rank, size = self.resolve()
        group = _find_process_group() if size > 1 else None
        return group if group and (group.rank, group.size) == (rank, size) and group.has_store else None

    def refuse_under_accelerate(self) -> None:
        """Raise if Accelerate would go wrong: it knows neither a Loader's last batch nor that it is sharded."""
        if self._size is None and is_accelerate_running():
            accumulates = sys.modules["accelerate.state"].GradientState().num_steps > 1
            if accumulates or self.resolve()[1] > 1:
                raise ValueError(
                    "Accelerate cannot prepare a fl.Loader, so gather_for_metrics, gradient accumulation and "
                    "schedulers would be wrong. Give the dataset to feedline.torch.DataLoader. If this Loader is "
                    "kept apart from those, pass world_size"
                )

    def _detect(self) -> tuple[int, int] | None:
        # A group counts even if it forms late: scripts ask for `len(loader)` before Lightning starts one.
        self._group = self._group or _find_process_group()
        return (self._group.rank, self._group.size) if self._group else self._from_environment

    @functools.cached_property
    def _from_environment(self) -> tuple[int, int] | None:
        rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
        if not rank or not world_size:
            return None
        if not rank.isdecimal() or not world_size.isdecimal():
            raise ValueError(
                f"RANK and WORLD_SIZE must be whole numbers, but they are {rank!r} and {world_size!r}"
            )
        return int(rank), int(world_size)


class RankChecker:
    """Raises if a Loader is set up differently from its counterparts on other ranks, or falls out of step with them.

    Each rank posts what it does to the process group's store. The first value for a key stands, and a rank whose own
    differs raises. That takes a few calls an epoch, and nothing happens if the other ranks never come. Loaders are
    matched across ranks by the call stack that built them.
    """

    def __init__(self) -> None:
        lines = []
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            lines.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
        self._call_site = hash_key(*lines)
        self._group: ProcessGroup | None = None
        self._prefix = ""
        self._has_trained = False
        self._epoch_set: int | None = None
        """The last argument of `set_epoch`, which makes whatever a rank did before that call irrelevant."""
        self._endings: Counter[str] = Counter()
        """How often each epoch has ended on this rank."""

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_group": None, "_prefix": "", "_has_trained": False, "_endings": Counter()}

    def check_setup(self, group: ProcessGroup, setup: Mapping[str, object]) -> None:
        """Compare what must be equal on all ranks. `setup` has the keys of `_SETUP_ADVICE`."""
        if not self._prefix:
            _loaders_by_call_site[self._call_site] += 1
            restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store may outlive one
            self._prefix = f"feedline/{restarts}/{self._call_site}/{_loaders_by_call_site[self._call_site]}"
        theirs = json.loads(group.set_default(f"{self._prefix}/setup", json.dumps(setup)))
        for name, advice in _SETUP_ADVICE.items():
            if theirs[name] != setup[name]:
                raise ValueError(
                    f"The ranks differ in their {name}, so samples would be repeated and missed: rank {group.rank} "
                    f"has {setup[name]}, and another has {theirs[name]}. {advice}"
                )
        self._group = group

    def record_set_epoch(self, epoch: int) -> None:
        if self._epoch_set is None:
            self._has_trained = False
        self._epoch_set = epoch

    def record_step(self, epoch: int, start: int, step: int, is_last: bool) -> None:
        """Record that an iterator which began at the position `start` gave its batch number `step`, from 1."""
        if not self._group:
            return
        if not self._has_trained and (step == _MIN_TRAINING_STEPS or (is_last and step > 1)):
            ours = f"position {start:,} of epoch {epoch}"
            theirs = self._group.set_default(f"{self._prefix}/start/{self._epoch_set is None}", ours)
            if theirs != ours:
                raise ValueError(
                    f"Rank {self._group.rank} began at {ours}, and another at {theirs}, so samples would be "
                    f"repeated and missed. Load a saved state on every rank. {_PEEK_ADVICE}"
                )
            self._has_trained = True
        if step.bit_count() == 1:  # at powers of two, to learn before the epoch ends of a rank that left it
            theirs = self._group.get(self._make_ending_key(epoch)) or _FINISHED
            if theirs != _FINISHED and int(theirs.split()[-1]) < step:
                self._post_ending(epoch, "is still in it")

    def record_finished_epoch(self, epoch: int) -> None:
        if self._group:
            self._post_ending(epoch, _FINISHED)

    def record_abandoned_epoch(self, rank: int, epoch: int, steps: int) -> None:
        """Record that this rank goes on to the next epoch after so many steps, with no `set_epoch` between."""
        if not self._group:
            raise ValueError(
                f"Rank {rank} left an epoch unfinished, as next(iter(loader)) does, and would go on to the next. "
                f"Unless every rank did the same, samples would be repeated and missed. {_PEEK_ADVICE}"
            )
        self._post_ending(epoch, f"left it after step {steps}")

    def _make_ending_key(self, epoch: int) -> str:
        name = f"{epoch}/{self._epoch_set}"
        return f"{self._prefix}/end/{name}/{self._endings[name]}"

    def _post_ending(self, epoch: int, ours: str) -> None:
        assert self._group
        if (theirs := self._group.set_default(self._make_ending_key(epoch), ours)) != ours:
            raise ValueError(
                f"The ranks are out of step in epoch {epoch}, so samples would be repeated and missed: rank "
                f"{self._group.rank} {ours}, and another {theirs}. {_PEEK_ADVICE}"
            )
        self._endings[f"{epoch}/{self._epoch_set}"] += 1
