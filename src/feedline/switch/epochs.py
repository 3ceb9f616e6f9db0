"""Going through a torch sampler in a way that can be resumed. Its order is its own, from torch's generators."""

import contextlib
import itertools
import operator
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import pydantic
import torch
from pydantic import NonNegativeInt

from feedline.switch.engine import RANK_STRIDE, Turn


class State(pydantic.BaseModel, strict=True):
    version: Literal[1] = 1
    epoch: NonNegativeInt = 0
    batches: NonNegativeInt = 0
    """How many of this epoch's have been given. The fields below describe its start, unless there are none."""
    seed: NonNegativeInt = 0
    generators: list[str] = []
    """The states of torch's default generator and of the loader's own, in hexadecimal."""
    sampler_epoch: int | None = None
    length: int | None = None
    rank: int = 0
    checksum: int = 0
    """Of the indices given on that rank."""

    @classmethod
    def read(cls, saved: Mapping[str, Any]) -> "State":
        try:
            return cls.model_validate({**saved, "batches": saved["batches"]})
        except (pydantic.ValidationError, KeyError, TypeError):
            raise ValueError(
                "This is not the state of a feedline.torch.DataLoader, or it is from a later feedline. "
                "Pass the dict that its state_dict gave"
            ) from None


class Epoch:
    """`state` is where the consumer is, while the sampler runs ahead of it."""

    def __init__(self, batches: Any, generator: torch.Generator | None, state: State) -> None:
        self._batches, self._sampler = batches, getattr(batches, "sampler", batches)
        own = generator, getattr(self._sampler, "generator", None)
        self._generators = [
            torch.default_generator,
            *(each for each in own if isinstance(each, torch.Generator)),
        ]
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._rank = int(getattr(self._sampler, "rank", torch.distributed.get_rank() if distributed else 0))
        self._length = _length_of(batches)
        self._checksums: deque[int] = deque()
        if state.sampler_epoch is not None and getattr(self._sampler, "epoch", 0) > state.sampler_epoch:
            # The saved epoch was cut short, as by Lightning's limit_train_batches, and the script has moved on.
            state = State(epoch=state.epoch + bool(state.batches))
        self.state, self.is_resumed, self._skipped = state.model_copy(), state.batches > 0, 0
        if self.is_resumed and (len(state.generators), state.length) != (len(self._generators), self._length):
            raise ValueError(
                f"The state is of a loader of {state.length} batches with {len(state.generators) - 1} generator(s), "
                f"but this has {self._length} and {len(self._generators) - 1}. Build it as before"
            )
        if not self.is_resumed:
            _restore(self._generators[1:], state.generators[1:])
            # torch's own seed for this epoch, read from a copy so that torch can still draw it
            copy = torch.Generator().set_state((generator or torch.default_generator).get_state())
            self.state.seed = int(torch.empty((), dtype=torch.int64).random_(generator=copy))

    @staticmethod
    def rewind(batches: Any, state: State) -> None:
        """Put a sampler that counts epochs where it was."""
        if state.sampler_epoch is not None and hasattr(
            sampler := getattr(batches, "sampler", batches), "set_epoch"
        ):
            sampler.set_epoch(state.sampler_epoch)

    @property
    def turn(self) -> Turn:
        """Of the first batch that `begun` gave."""
        return Turn(self.state.seed, self.state.epoch, self._rank * RANK_STRIDE + self._skipped)

    @property
    def left(self) -> int:
        """How many batches are to come, or 0 if the sampler does not say."""
        return max((self._length or 0) - self.state.batches, 0)

    def begun(self) -> Iterator[Sequence[Any]]:
        """The batches of indices that are still to come."""
        state = self.state
        if not self.is_resumed:
            self._note(state)
            return self._checked(iter(self._batches), 0)
        checksum = 0
        with torch.random.fork_rng(devices=[]):
            _restore(self._generators, state.generators)
            for batch in itertools.islice(coming := iter(self._batches), state.batches):
                checksum, self._skipped = _summed(batch, checksum), self._skipped + len(batch)
        if state.rank == self._rank and checksum != state.checksum:
            raise ValueError(
                "The sampler does not repeat the order in which the state was saved, so samples would be repeated "
                "and missed. Build it as before, and let it draw from a torch.Generator or by set_epoch"
            )
        state.rank, state.checksum = self._rank, checksum
        return self._checked(coming, checksum)

    def advance(self) -> None:
        """The consumer has taken a batch, or the error in its place."""
        if not self._checksums:  # the sampler failed, or persistent workers have begun another epoch
            return
        self.state.batches += 1
        self.state.checksum = self._checksums.popleft()
        if self.state.batches == self._length:
            self.finish()

    def finish(self) -> None:
        if self.state.batches:
            self.state = State(epoch=self.state.epoch + 1)

    def saved(self) -> State:
        """Between epochs, the generators are as they now are."""
        if not self.state.batches:
            self._note(state := self.state.model_copy())
            return state
        return self.state

    def _note(self, state: State) -> None:
        state.generators = [each.get_state().numpy().tobytes().hex() for each in self._generators]
        state.sampler_epoch = (
            getattr(self._sampler, "epoch", None) if hasattr(self._sampler, "set_epoch") else None
        )
        state.length, state.rank = self._length, self._rank

    def _checked(self, batches: Iterator[Sequence[Any]], checksum: int) -> Iterator[Sequence[Any]]:
        for batch in batches:
            self._checksums.append(checksum := _summed(batch, checksum))
            yield batch


def _length_of(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):
        return None


def _summed(batch: Sequence[Any], checksum: int) -> int:
    if isinstance(batch, list) and batch and isinstance(batch[0], torch.Tensor):  # whose repr is slow
        with contextlib.suppress(TypeError):
            batch = [*map(operator.index, batch)]
    return zlib.crc32(repr(batch).encode(), checksum)


def _restore(generators: Sequence[torch.Generator], states: Sequence[str]) -> None:
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
