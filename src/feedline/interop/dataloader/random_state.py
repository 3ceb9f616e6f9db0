"""The states of the global random generators of torch, Python and NumPy, as text that a checkpoint can hold."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import torch


class _States(msgspec.Struct, array_like=True):
    torch: list[bytes]
    """Those of torch's default generator, and then of any others."""
    python: tuple[int, tuple[int, ...], float | None] | None = None
    numpy: dict[str, Any] | None = None


_encoder, _decoder = msgspec.json.Encoder(enc_hook=np.ndarray.tolist), msgspec.json.Decoder(_States)


def capture(generators: Sequence[torch.Generator] = ()) -> str:
    """Return the states of the global generators, and of these."""
    states = [generator.get_state().numpy().tobytes() for generator in (torch.default_generator, *generators)]
    numpy: Any = np.random.get_state(legacy=False)
    return _encoder.encode(_States(states, random.getstate(), numpy)).decode()


def from_torch_states(states: list[bytes]) -> str:
    """Return what `capture` would, without Python's and NumPy's."""
    return _encoder.encode(_States(states)).decode()


def count_generators(captured: str) -> int:
    """Return how many generators were captured beside the global ones."""
    return len(_decoder.decode(captured).torch) - 1


def restore(captured: str, generators: Sequence[torch.Generator] = (), *, with_globals: bool = True) -> None:
    states = _decoder.decode(captured)
    pairs = [*zip((torch.default_generator, *generators), states.torch, strict=False)]
    for generator, state in pairs if with_globals else pairs[1:]:
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    if with_globals and states.python and states.numpy:
        random.setstate(states.python)
        np.random.set_state(states.numpy)


@contextlib.contextmanager
def preserve(generators: Sequence[torch.Generator] = ()) -> Iterator[None]:
    """Undo whatever the block draws from the global generators, and from these."""
    captured = capture(generators)
    try:
        yield
    finally:
        restore(captured, generators)


def seed_globals(seed: int) -> None:
    torch.default_generator.manual_seed(seed % 2**63)
    random.seed(seed)
    np.random.seed(seed % 2**32)
