"""Where a DataLoader is in its epoch, and going on from there.

A sampler can be any code, so its place is not saved. The generators are put back as they were when it began, it is
run again as far as it had got, and a checksum shows whether it gave the same indices.
"""

import contextlib
import itertools
import operator
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import torch
from msgspec.structs import replace

from feedline.interop.dataloader import random_state, samplers

RANK_STRIDE = 2**40
"""Ranks often share torch's seed, so each that its sampler names has positions of its own."""
_Natural = Annotated[int, msgspec.Meta(ge=0)]


class RngKey(NamedTuple):
    """What a fused batch's random numbers are derived from."""

    seed: int
    passes: int
    """How many epochs have had this seed before. Persistent workers keep theirs."""
    position: int
    epoch: int
    """For `T.ByEpoch`. It does not enter the draws."""


class Task(NamedTuple):
    """What is sent to a worker in place of the sampler's bare indices."""

    indices: Any
    key: RngKey


class State(msgspec.Struct, frozen=True):
    """The state that a DataLoader saves."""

    version: Literal[2] = 2
    epoch: _Natural = 0
    has_begun: bool = False
    """Whether this epoch's iterator had been made. If not, the state is of the time between two epochs."""
    batches: _Natural = 0
    """How many batches of this epoch the loop has had."""
    ahead: _Natural = 0
    """How many more the sampler had given."""
    checksum: int | None = 0
    """A CRC of the indices that the loop has had, on this rank."""
    seed: _Natural | None = None
    """torch's base seed, unless it is still to be drawn."""
    passes: _Natural = 0
    starts: list[str] = []
    """The generators before the sampler's `iter`, and before its first batch. Between epochs, as they are now."""
    workers: list[str | None] = []
    """Each worker's generators, after its last batch that the loop has had."""
    sampler_epoch: int | None = None
    length: int | None = None
    rank: int = 0

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "State":
        try:
            fields = {**saved, "batches": saved["batches"]}
            state = msgspec.convert(_migrate(fields) if fields.get("version") == 1 else fields, cls)
            for captured in filter(None, [*state.starts, *state.workers]):
                random_state.count_generators(captured)
        except (KeyError, TypeError, ValueError, msgspec.MsgspecError):
            raise ValueError(
                "This is not the state of a feedline.torch.DataLoader, or it is from a later feedline. "
                "Pass the dict that its state_dict gave"
            ) from None
        return state


def _migrate(saved: dict[str, Any]) -> dict[str, Any]:
    """Convert a state of version 1, whose draws depended on the epoch and whose checksum was of a `repr`."""
    generators = [*map(bytes.fromhex, saved["generators"])]
    begun = {"has_begun": True, "seed": saved["seed"], "passes": saved["epoch"], "checksum": None}
    starts = [random_state.from_torch_states(generators)] if generators else []
    return saved | {"version": 2, "seed": None, "starts": starts} | (begun if saved["batches"] else {})


class _Rewound(int):
    """An epoch that a loaded state gave the sampler. If it is still there, the script has not called `set_epoch`."""


class Progress:
    """A loader's place among its epochs."""

    def __init__(self, state: State | None = None) -> None:
        self._next = state or State()
        self._epoch: Epoch | None = None
        self._is_epoch_named = False
        self.length: int | None = None
        """What `len(loader)` last gave. torch never asks a sampler's length, as that may draw from it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Progress, (self._epoch.state_after(is_persistent=False) if self._epoch else self._next,)

    def set_epoch(self, epoch: int) -> None:
        if self._epoch:
            self._next, self._epoch = self._epoch.state_after(), None
        if epoch != self._next.epoch:
            self._next = _skip_rest(self._next, epoch)
        self._is_epoch_named = True

    def save(self, loader: Any) -> State:
        state = self._epoch.snapshot() if self._epoch else self._next
        if state.has_begun or (state.starts and not self._epoch):
            return state
        sampler = loader._index_sampler
        starts = [random_state.capture(_list_generators(loader))]
        return replace(
            state, starts=starts, sampler_epoch=samplers.get_epoch(sampler), rank=_find_rank(sampler)
        )

    def load(self, loader: Any, state: State) -> None:
        self._next, self._epoch, self._is_epoch_named = state, None, False
        if state.sampler_epoch is not None:
            samplers.set_epoch(loader._index_sampler, _Rewound(state.sampler_epoch))

    def begin(self, loader: Any) -> "Epoch":
        """Return the next epoch, which is the rest of one if a state was loaded."""
        state = self._epoch.state_after() if self._epoch else self._next
        told = samplers.get_epoch(loader._index_sampler)
        is_named = self._is_epoch_named or (told is not None and type(told) is not _Rewound)
        if state.has_begun and state.sampler_epoch is not None and (told or 0) > state.sampler_epoch:
            # The saved epoch was cut short, as by Lightning's limit_train_batches, and the script has moved on.
            state = _skip_rest(state, state.epoch + 1)
        epoch = Epoch(loader, state, self.length)
        if epoch.is_exhausted and not is_named:
            epoch = Epoch(loader, epoch.state_after(), self.length)
        self._epoch, self._is_epoch_named = epoch, False
        return epoch


def _skip_rest(state: State, epoch: int) -> State:
    if not state.has_begun:
        return replace(state, epoch=epoch)
    return State(
        epoch=epoch, seed=state.seed, passes=state.passes + 1, workers=state.workers, rank=state.rank
    )


class Epoch:
    """One pass over a loader's sampler. torch's iterator reads it in the sampler's place, and gets `Task`s."""

    def __init__(self, loader: Any, state: State, length: int | None) -> None:
        self.sampler, self.generators = loader._index_sampler, _list_generators(loader)
        self._is_persistent = loader.persistent_workers
        self.is_predetermined = samplers.is_predetermined(self.sampler)
        self.length = len(self.sampler) if self.is_predetermined else length
        rank, self.skipped = _find_rank(self.sampler), state.batches
        if not (state.has_begun or self._is_persistent):
            state = replace(state, seed=None, passes=0, workers=[])
        is_alike = state.rank == rank and len(state.workers) == loader.num_workers
        self.workers: list[str | None] = [*state.workers] if is_alike else [None] * loader.num_workers
        self._state, self._batches, self._checksum = state, state.batches, state.checksum or 0
        self._pending: deque[int] = deque()
        """The checksum after each batch that the sampler has given and the loop has not had."""
        self._position = samplers.count_skipped_samples(self.sampler)
        self._key: RngKey | None = None
        self._upcoming: Iterator[Any] = iter(())
        self._is_finished = self.is_exhausted = False
        self._is_resumed = state.has_begun
        if state.has_begun:
            self._replay(is_same_rank=state.rank == rank)
        elif state.starts:
            random_state.restore(state.starts[0], self.generators, with_globals=False)
        self._state = replace(state, has_begun=True, length=self.length, rank=rank)

    @property
    def seed(self) -> int | None:
        return self._state.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._state = replace(self._state, seed=seed)

    def __iter__(self) -> Iterator[Task]:
        if not self._is_resumed:
            self._state = replace(self._state, starts=[random_state.capture(self.generators)])
            self._upcoming = iter(self.sampler)
        return itertools.starmap(self._read_task, itertools.repeat(()))  # a generator would end at any error

    def _read_task(self) -> Task:
        seed, passes, first, epoch = self._key or self._start()
        indices, position = next(self._upcoming), first + self._position
        self._position += _count_samples(indices)
        self._pending.append(
            _update_checksum(indices, self._pending[-1] if self._pending else self._checksum)
        )
        return Task(indices, RngKey(seed, passes, position, epoch))

    def advance(self) -> None:
        """Note that the loop has had a batch, or the error in its place."""
        self._batches += 1
        self._checksum = self._pending.popleft()

    def finish(self) -> None:
        self._is_finished = True

    def snapshot(self) -> State:
        if self._is_finished:
            return self.state_after()
        # How far threads have read depends on timing, and of such a sampler only the first batch draws.
        ahead = len(self._pending)
        ahead = min(ahead, 0 if self._batches else 1) if self.is_predetermined else ahead
        state = replace(self._state, batches=self._batches, ahead=ahead, checksum=self._checksum)
        if not (self._batches or ahead):  # the iterator has drawn its seed, and the sampler nothing yet
            state = replace(state, starts=[state.starts[0], random_state.capture(self.generators)])
        return replace(state, workers=[*self.workers])

    def state_after(self, is_persistent: bool = True) -> State:
        """Return the state at the start of the next epoch."""
        state = self._state
        after = State(epoch=state.epoch + 1, sampler_epoch=state.sampler_epoch, rank=state.rank)
        if is_persistent and self._is_persistent:
            return replace(after, seed=state.seed, passes=state.passes + 1, workers=[*self.workers])
        return after

    def _start(self) -> RngKey:
        """Note what the sampler's first batch will depend on, and return the key of the epoch's first sample."""
        state, sampler = self._state, self.sampler
        if not (state.batches or state.ahead):
            told = samplers.get_epoch(sampler)
            # A sampler stays at epoch 0 unless the script tells it, so that alone says nothing.
            epoch = int(told) if told is not None and (told or state.sampler_epoch) else state.epoch
            starts = [state.starts[0], random_state.capture(self.generators)]
            state = replace(state, epoch=epoch, starts=starts, sampler_epoch=told and int(told))
        seed, passes = state.seed or 0, state.passes
        # Trainer resumes by skipping batches in a new iterator. Only its sampler's seed is then as it was.
        if (lent := samplers.find_attribute(sampler, int, "initial_seed")) is not None:
            seed, passes = lent, state.epoch
        first = RANK_STRIDE * (samplers.find_attribute(sampler, int, "rank", "process_index") or 0)
        self._state, self._key = state, RngKey(seed, passes, first, state.epoch)
        return self._key

    def _replay(self, is_same_rank: bool) -> None:
        """Run the sampler as far as it had got."""
        state = self._state
        generators = random_state.count_generators(state.starts[0]) if state.starts else -1
        if generators != len(self.generators) or len({state.length, self.length} - {None}) > 1:
            if state.batches == state.length:
                self.is_exhausted = True
                return
            raise ValueError(
                f"The state is of a loader of {state.length or 'some'} batches with {generators} generator(s), but "
                f"this has {self.length or 'some'} and {len(self.generators)}. Build it as before"
            )
        checksum = count = 0
        with random_state.preserve():
            random_state.restore(state.starts[0], self.generators)
            upcoming = iter(self.sampler)
            for captured in state.starts[1:]:
                random_state.restore(captured, self.generators)
            for indices in itertools.islice(upcoming, state.batches):
                checksum, count = _update_checksum(indices, checksum), count + 1
                self._position += _count_samples(indices)
            ahead = [*itertools.islice(upcoming, state.ahead)]
        if count < state.batches or (is_same_rank and state.checksum not in (None, checksum)):
            raise ValueError(
                "The sampler does not repeat the order in which the state was saved, so samples would be repeated "
                "and missed. Build it as before, and let it draw from a torch.Generator or by set_epoch"
            )
        ahead = ahead or [*itertools.islice(upcoming, min(state.batches, 1))]
        self._upcoming, self._checksum = itertools.chain(ahead, upcoming), checksum
        self.is_exhausted = bool(state.batches) and not ahead


def _list_generators(loader: Any) -> list[torch.Generator]:
    candidates = (
        loader.generator,
        samplers.find_attribute(loader._index_sampler, torch.Generator, "generator"),
    )
    return [candidate for candidate in candidates if candidate is not None]


def _find_rank(sampler: Any) -> int:
    if (rank := samplers.find_attribute(sampler, int, "rank", "process_index")) is not None:
        return int(rank)
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if has_group else 0


def _count_samples(indices: Any) -> int:
    return len(indices) if isinstance(indices, Sized) and getattr(indices, "ndim", 1) != 0 else 1


_encoder = msgspec.msgpack.Encoder(enc_hook=operator.methodcaller("tolist"), order="deterministic")


def _update_checksum(indices: Any, checksum: int) -> int:
    with contextlib.suppress(Exception):  # an index may be any object, and then it goes unchecked
        return zlib.crc32(_encoder.encode(indices), checksum)
    return checksum
