"""Which samples a batch holds, and the random numbers that follow from that."""

import functools
import hashlib
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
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


def make_seed() -> int:
    """Return a seed from the operating system, so that forks differ and no global generator is touched.

    It fits a double, so it survives any JSON reader.
    """
    return secrets.randbits(53)


class GlobalBatch(NamedTuple):
    """What every rank knows of the global batch that it is making a part of."""

    number: int = 0
    """Differs between the global batches of an epoch."""
    aspect: float | None = None
    """Width over height, if a sampler has chosen its rows for that."""


class Draws:
    """The random numbers of one step. Each call gives one more for every sample, which depends on that sample alone.

    A Loader makes these for `Transform.draw`.

    Args:
        key: Any 64-bit integer. Equal keys and positions give equal numbers.

        positions: A whole number for each sample.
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
        """Draw a float for each sample.

        Args:
            low: The least value.

            high: The bound above, which is never drawn.
        """
        out = np.empty(len(self), np.float64)
        kernels.random.fill_uniform(out, self.streams, self._next(), float(low), float(high))
        return out

    def integers(self, low: int, high: int | Array) -> Array:
        """Draw a whole number for each sample.

        Args:
            low: The least value.

            high: One more than the greatest value. It may be an array with one for each sample.
        """
        bounds = np.array(high, np.int64, ndmin=1, copy=None)
        if len(bounds) not in (1, len(self)):
            raise ValueError(f"high has {len(bounds)} values for {len(self)} samples")
        out = np.empty(len(self), np.int64)
        kernels.random.fill_integers(out, self.streams, self._next(), int(low), bounds)
        return out

    def chance(self, prob: float) -> Array:
        """Draw a bool for each sample.

        Args:
            prob: The probability of True, from 0 to 1.
        """
        out = np.empty(len(self), np.bool_)
        kernels.random.fill_chance(out, self.streams, self._next(), float(prob))
        return out

    def normal(self) -> Array:
        """Draw a float for each sample, from the normal distribution with mean 0 and deviation 1."""
        out = np.empty(len(self), np.float64)
        kernels.random.fill_normal(out, self.streams, self._next())
        return out

    @property
    def _chosen(self) -> Array | None:
        """What was decided elsewhere for each sample, as by a target. See `BatchContext.choices`."""
        return (
            np.array([self._choices[position] for position in self._positions.tolist()])
            if self._choices
            else None
        )

    def _draw_for_batch(self, high: int) -> int:
        """Draw one number from 0 to `high - 1`, which is the same for any part of a global batch."""
        return hash_key("batch", self._key, self._batch.number) % high

    def _next(self) -> int:
        self._counter += 1
        return self._counter


def permute_positions(positions: Array, length: int, key: int) -> Array:
    """Return the entries at `positions` of a random permutation of `range(length)`, which is never stored."""
    out = np.empty(len(positions), np.int64)
    kernels.random.fill_permuted(out, positions, length, key)
    return out


@dataclass
class BatchContext:
    """Which samples a batch holds, and all else that a step may depend on besides its input columns.

    It is never changed. It is not frozen only because that would triple the cost of making one.
    """

    rows: Array
    """Row numbers in the dataset that the user holds. Messages quote these."""
    indices: Array
    """Row numbers in the source that is being read, which differ under `select` and `concat`."""
    positions: Array
    """Positions in the epoch's order, on which the draws depend."""
    seed: int
    epoch: int = 0
    label: Callable[[int], str] = "sample {}".format
    buffers: Buffers = field(default_factory=Buffers)
    seconds: dict[tuple[str, bool], float] = field(default_factory=dict)
    """Time spent on these samples so far, by stage and whether that holds the GIL throughout."""
    counts: Counter[str] = field(default_factory=Counter)
    """Events that `Loader.stats` reports, such as how each JPEG was decoded."""
    on_warning: Callable[[int, str], object] | None = None
    """Called with a row of the dataset and the message, in place of a warning about that sample."""
    choices: dict[int, dict[int, Any]] = field(default_factory=dict)
    """By step key and position, what a crop chose from a target, or a mosaic for a tile. Every column follows it."""
    draws_epoch: int | None = None
    """Stands for `epoch` in the draws. torch's seeds already differ between epochs, and must repeat when they do."""
    skips: bool = False
    """Whether bad samples are left out, so that a mosaic may draw another in place of a bad extra sample."""
    fills_range: Callable[[], bool] = bool
    """Says whether the files being decoded use all of their 16 bits, as a rule. By default they do not."""
    batch: GlobalBatch = GlobalBatch()  # noqa: RUF009
    neighbours: Array | None = None
    """For each sample, the indices that its extra samples are drawn from, its own first. By default any will do."""
    eligible: Array | None = None
    """The dataset's rows that may be extra samples, ascending, if the sampler holds others out."""

    @classmethod
    def for_direct_call(cls, seed: int) -> "BatchContext":
        """Return the context of a direct call, which has one sample."""
        zero = np.zeros(1, np.int64)
        return cls(zero, zero, zero, seed, label=lambda _: "the input")

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: Array) -> "BatchContext":
        """Return the context of some of the samples."""
        return replace(
            self,
            rows=take(self.rows, chosen),
            indices=take(self.indices, chosen),
            positions=take(self.positions, chosen),
            neighbours=None if self.neighbours is None else self.neighbours[chosen],
        )

    def part(self, start: int, stop: int) -> "BatchContext":
        """Return the context of a run of the samples, without copying."""
        if stop - start == len(self):
            return self
        span = slice(start, stop)
        return replace(
            self,
            rows=self.rows[span],
            indices=self.indices[span],
            positions=self.positions[span],
            neighbours=None if self.neighbours is None else self.neighbours[span],
        )

    def with_indices(self, indices: Array, neighbours: Array | None = None) -> "BatchContext":
        """Return the same samples, with the indices that an inner source has for them."""
        return replace(self, indices=indices, neighbours=neighbours)

    def draws(self, step_key: int) -> Draws:
        """Return the random numbers of the step with this key."""
        epoch = self.epoch if self.draws_epoch is None else self.draws_epoch
        draws = Draws(hash_key("draws", self.seed, epoch, step_key), self.positions)
        draws._choices, draws._batch = self.choices.get(step_key), self.batch
        return draws

    def with_paths(self, paths: Sequence[str]) -> "BatchContext":
        """Return the same samples, whose names in messages also give these files."""

        def label(row: int) -> str:
            path, name = paths[self.rows.tolist().index(row)], self.label(row)
            return name if path in name else f"{name} with {path}"

        return replace(self, label=label) if paths else self

    def name(self, row: int) -> str:
        """Return what messages call the sample at this row of the batch."""
        return self.label(int(self.rows[row]))

    def warn(self, row: int, message: str) -> None:
        """Warn about a sample. A `NarrowRange` is an error instead, or nothing in a column of photos."""
        if isinstance(message, NarrowRange):
            if not self.fills_range():
                raise RowError(row, message)
        elif self.on_warning:
            self.on_warning(int(self.rows[row]), message)
        else:
            warn(f"{self.name(row)}: {message}")

    def error(self, row: int, problem: object, step: object = None) -> SampleError:
        """Return an error that names a sample, and the step if there is one."""
        prefix = f"{step}: " if step else ""
        return SampleError(f"{prefix}{self.name(row)}: {problem}", int(self.positions[row]), str(problem))

    def timer(self, stage: str, holds_gil: bool = False) -> "_Timer":
        """Add the time spent inside the block to `seconds`, less what inner stages count for themselves."""
        return _Timer(self.seconds, (stage, holds_gil))

    def error_context(self, step: object = None) -> "_ErrorContext":
        """Name the sample, and the step if there is one, in a `RowError` raised inside the block."""
        return _ErrorContext(self, step)


# These two are entered many times for a single sample, and classes take a third of the time of generators.
@dataclass(slots=True)
class _Timer:
    seconds: dict[tuple[str, bool], float]
    key: tuple[str, bool]
    began: float = 0.0

    def __enter__(self) -> None:
        self.began = time.perf_counter() - sum(self.seconds.values())

    def __exit__(self, *error: object) -> None:
        spent = time.perf_counter() - sum(self.seconds.values()) - self.began
        self.seconds[self.key] = self.seconds.get(self.key, 0.0) + spent


@dataclass(slots=True)
class _ErrorContext:
    context: BatchContext
    step: object

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RowError):
            raise self.context.error(error.row, error, self.step) from error.__cause__
