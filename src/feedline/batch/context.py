"""Which samples a batch holds, and the random numbers that follow from that."""

import functools
import hashlib
import os
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.lazy import take
from feedline.core.errors import NarrowRange, RowError, SampleError, warn
from feedline.core.spec import Array


@functools.lru_cache(maxsize=4096)
def hash_key(*parts: int | str) -> int:
    """Hash the parts together, into the range of int64. Seeds keep their meaning only while this stays."""
    text = "\x1f".join(map(str, parts))
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def fresh_seed() -> int:
    """A seed from the operating system, so forks differ and no global generator is touched.

    It fits a double, so it survives any JSON reader.
    """
    return secrets.randbits(53)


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
        """What was decided for each sample elsewhere, as by a target. See `BatchContext.choices`."""
        return np.array([self._choices[each] for each in self._positions.tolist()]) if self._choices else None

    def _one_for_the_batch(self, high: int) -> int:
        """From 0 to `high - 1`. It is the same for any part of a global batch."""
        return hash_key("batch", self._key, self._batch.number) % high

    def _next(self) -> int:
        self._counter += 1
        return self._counter


def permuted(positions: Array, length: int, key: int) -> Array:
    """The entries at `positions` of a random permutation of `range(length)`, which is never stored."""
    out = np.empty(len(positions), np.int64)
    kernels.random.fill_permuted(out, positions, length, key)
    return out


@dataclass(frozen=True)
class BatchContext:
    rows: Array
    """Row numbers in the dataset that the user holds. Messages quote these."""
    indices: Array
    """Row numbers in the source that is being read, which differ under `select` and `concat`."""
    positions: Array
    """Places in the epoch's order."""
    seed: int
    epoch: int = 0
    label: Callable[[int], str] = "sample {}".format
    buffers: Buffers = field(default_factory=Buffers)
    seconds: dict[tuple[str, bool], float] = field(default_factory=dict)
    """Time spent on these samples so far, by stage and whether that holds the GIL throughout."""
    counts: Counter[str] = field(default_factory=Counter)
    """Events that `Loader.stats` reports, such as how each JPEG was decoded."""
    on_warning: Callable[[int, str], object] | None = None
    """Takes a row number of the dataset and what is doubtful about it, in place of a warning."""
    choices: dict[int, dict[int, Any]] = field(default_factory=dict)
    """What a step chose by looking at a target, by its key and the position, for the other columns to follow."""
    skips: bool = False
    """A bad sample will be left out, so a bad partner may be drawn again."""
    fills_range: Callable[[], bool] = bool
    """Says whether the files being decoded use all of their 16 bits, as a rule. By default they do not."""
    batch: GlobalBatch = GlobalBatch()  # noqa: RUF009
    neighbours: Array | None = None
    """For each sample, the indices that its partners are drawn from, its own first. By default any will do."""
    eligible: Array | None = None
    """The dataset's rows that may be partners, ascending, if the sampler holds others out."""

    @classmethod
    def alone(cls, seed: int) -> "BatchContext":
        """The one sample of a direct call."""
        zero = np.zeros(1, np.int64)
        return cls(zero, zero, zero, seed, label=lambda _: "the input")

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: Array) -> "BatchContext":
        return replace(
            self,
            rows=take(self.rows, chosen),
            indices=take(self.indices, chosen),
            positions=take(self.positions, chosen),
            neighbours=None if self.neighbours is None else self.neighbours[chosen],
        )

    def part(self, start: int, stop: int) -> "BatchContext":
        if stop - start == len(self):
            return self
        cut = slice(start, stop)
        return replace(
            self,
            rows=self.rows[cut],
            indices=self.indices[cut],
            positions=self.positions[cut],
            neighbours=None if self.neighbours is None else self.neighbours[cut],
        )

    def at(self, indices: Array, neighbours: Array | None = None) -> "BatchContext":
        """The same samples, as an inner source numbers them."""
        return replace(self, indices=indices, neighbours=neighbours)

    def draws(self, step_key: int) -> Draws:
        draws = Draws(hash_key("draws", self.seed, self.epoch, step_key), self.positions)
        draws._choices, draws._batch = self.choices.get(step_key), self.batch
        return draws

    def reading(self, paths: Sequence[str | bytes]) -> "BatchContext":
        """The same samples, whose names also give these files where they are other than their own."""

        def label(row: int) -> str:
            path, own = os.fsdecode(paths[self.rows.tolist().index(row)]), self.label(row)
            return own if path in own else f"{own} with {path}"

        return replace(self, label=label) if paths else self

    def name(self, row: int) -> str:
        return self.label(int(self.rows[row]))

    def warn(self, row: int, flaw: str) -> None:
        """Report what is doubtful about a sample. A `NarrowRange` is an error, or nothing in a column of photos."""
        if isinstance(flaw, NarrowRange):
            if not self.fills_range():
                raise RowError(row, flaw)
        elif self.on_warning:
            self.on_warning(int(self.rows[row]), flaw)
        else:
            warn(f"{self.name(row)}: {flaw}")

    def error(self, row: int, problem: object, step: object = None) -> SampleError:
        place = f"{step}: " if step else ""
        return SampleError(f"{place}{self.name(row)}: {problem}", int(self.positions[row]), str(problem))

    @contextmanager
    def timing(self, stage: str, holds_gil: bool = False) -> Iterator[None]:
        """Add the time spent inside to `seconds`, less what inner stages count for themselves."""
        began = time.perf_counter() - sum(self.seconds.values())
        yield
        spent = time.perf_counter() - sum(self.seconds.values()) - began
        self.seconds[stage, holds_gil] = self.seconds.get((stage, holds_gil), 0.0) + spent

    @contextmanager
    def error_context(self, step: object = None) -> Iterator[None]:
        """Name the sample, and the step if there is one, in a `RowError` raised inside."""
        try:
            yield
        except RowError as error:
            raise self.error(error.row, error, step) from error.__cause__
