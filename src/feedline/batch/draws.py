"""Random numbers for one step, one for each sample of a batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline import kernels
from feedline.core.keys import key_of
from feedline.core.spec import Array


class GlobalBatch(NamedTuple):
    """What every rank knows of the step that it is making a part of."""

    number: int = 0
    """Tells it from the epoch's others."""
    aspect: float | None = None
    """Width over height, if a sampler has chosen its rows for that."""


class Draws:
    """Each call gives one more number for every sample, which depends on that sample alone.

    A Loader makes these for `Transform.draw`. `key` is any 64-bit integer, and `positions` number the samples.
    """

    def __init__(self, key: int, positions: Array) -> None:
        self._key, self._positions = key, np.asarray(positions, np.int64)
        self._streams: Array | None = None
        self._counter = -1
        self._choices: Mapping[int, Any] | None = None
        self._batch = GlobalBatch()

    def __len__(self) -> int:
        return len(self._positions)

    @property
    def streams(self) -> Array:
        """Each sample's own 64-bit key, for seeding a kernel that draws by itself."""
        if self._streams is None:
            self._streams = np.empty(len(self), np.int64)
            kernels.random.fill_streams(self._streams, self._key, self._positions)
        return self._streams

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Array:
        """Floats from `low` up to `high`."""
        out = np.empty(len(self), np.float64)
        kernels.random.fill_uniform(out, self.streams, self._next(), float(low), float(high))
        return out

    def integers(self, low: int, high: int | Array) -> Array:
        """Whole numbers from `low` to `high - 1`. `high` may differ by sample."""
        bounds = np.array(high, np.int64, ndmin=1, copy=None)
        if len(bounds) not in (1, len(self)):
            raise ValueError(f"high has {len(bounds)} values for {len(self)} samples")
        out = np.empty(len(self), np.int64)
        kernels.random.fill_integers(out, self.streams, self._next(), int(low), bounds)
        return out

    def chance(self, prob: float) -> Array:
        """Booleans, true with probability `prob`."""
        out = np.empty(len(self), np.bool_)
        kernels.random.fill_chance(out, self.streams, self._next(), float(prob))
        return out

    def normal(self) -> Array:
        """Floats with mean 0 and deviation 1."""
        out = np.empty(len(self), np.float64)
        kernels.random.fill_normal(out, self.streams, self._next())
        return out

    @property
    def _chosen(self) -> Array | None:
        """What was decided for each sample elsewhere, as by a target. See `Samples.choices`."""
        return np.array([self._choices[each] for each in self._positions.tolist()]) if self._choices else None

    def _one_for_the_batch(self, high: int) -> int:
        """From 0 to `high - 1`. It is the same for any part of a global batch."""
        return key_of("batch", self._key, self._batch.number) % high

    def _next(self) -> int:
        self._counter += 1
        return self._counter


def permuted(positions: Array, length: int, key: int) -> Array:
    """The entries at `positions` of a random permutation of `range(length)`, which is never stored."""
    out = np.empty(len(positions), np.int64)
    kernels.random.fill_permuted(out, positions, length, key)
    return out
