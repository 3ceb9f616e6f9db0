"""Which samples a batch holds: all that a step may depend on, apart from its input."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.deferred import take
from feedline.batch.draws import Draws, GlobalBatch
from feedline.core.errors import NarrowRange, RowError, SampleError, warn
from feedline.core.keys import key_of
from feedline.core.spec import Array


@dataclass(frozen=True)
class Samples:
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
    on_flaw: Callable[[int, str], object] | None = None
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
    def alone(cls, seed: int) -> "Samples":
        """The one sample of a direct call."""
        zero = np.zeros(1, np.int64)
        return cls(zero, zero, zero, seed, label=lambda _: "the input")

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: Array) -> "Samples":
        return replace(
            self,
            rows=take(self.rows, chosen),
            indices=take(self.indices, chosen),
            positions=take(self.positions, chosen),
            neighbours=None if self.neighbours is None else self.neighbours[chosen],
        )

    def part(self, start: int, stop: int) -> "Samples":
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

    def at(self, indices: Array, neighbours: Array | None = None) -> "Samples":
        """The same samples, as an inner source numbers them."""
        return replace(self, indices=indices, neighbours=neighbours)

    def draws(self, step_key: int) -> Draws:
        draws = Draws(key_of("draws", self.seed, self.epoch, step_key), self.positions)
        draws._choices, draws._batch = self.choices.get(step_key), self.batch
        return draws

    def reading(self, paths: Sequence[str | bytes]) -> "Samples":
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
        elif self.on_flaw:
            self.on_flaw(int(self.rows[row]), flaw)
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
    def blaming(self, step: object = None) -> Iterator[None]:
        """Name the sample, and the step if there is one, in a `RowError` raised inside."""
        try:
            yield
        except RowError as error:
            raise self.error(error.row, error, step) from error.__cause__
