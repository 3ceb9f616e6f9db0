"""What a worker does. A job's result depends on the job alone, so it can run anywhere."""

import functools
import itertools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers, aligned_empty, is_aligned
from feedline.core.errors import SampleError
from feedline.core.spec import Array, is_fixed, is_text
from feedline.engine.collate import Collation
from feedline.engine.plan import Batch, Plan, has_size_by_batch
from feedline.engine.source import Fetch, Options, Source, counting_fetches
from feedline.engine.wrappers import step_with_partners
from feedline.loader.batch_ops import BatchOps
from feedline.loader.order import Order
from feedline.loader.output import POSITIONS, ROWS
from feedline.ops.step import Step

_RETRIES_OF_A_BATCH = 4


class Job(NamedTuple):
    seed: int
    epoch: int
    batches: tuple[range, ...]
    """The positions in each."""
    steps: tuple[int, ...] = ()
    """The `Share.step` of each. By default its own first position."""
    rows: tuple[Array, ...] = ()
    """Those of each, if a sampler of torch's has chosen them in place of the order. Then none is skipped."""

    def only(self, number: int) -> "Job":
        one = slice(number, number + 1)
        return Job(self.seed, self.epoch, self.batches[one], self.steps[one], self.rows[one])


class Skipped(NamedTuple):
    """A sample that `on_error="skip"` left out."""

    row: int
    path: str | None
    error: str


@dataclass
class Result:
    batches: list[Batch] = field(default_factory=list)
    skipped: list[list[Skipped]] = field(default_factory=list)
    """For each batch."""
    flaws: list[tuple[str, str]] = field(default_factory=list)
    """Each doubtful sample's name, and a warning for the consumer to give, where the user's filters apply."""
    error: Exception | None = None
    """What the batch after these raised."""
    seconds: dict[tuple[str, bool], float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    fetches: list[Fetch] = field(default_factory=list)
    busy: float = 0.0
    """Seconds that the thread ran."""


@dataclass(frozen=True)
class BatchWorker:
    source: Source
    names: Sequence[str]
    options: Options
    mixing: Sequence[Step]
    collation: Collation
    order: Order
    pads: bool
    skips: bool
    marks: bool
    """Say in each batch which samples it holds, for steps that are left to a device."""
    spare_buffers: int
    batch_ops: BatchOps | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchWorker, tuple(
            getattr(self, each.name) for each in fields(self)
        )  # each process plans for itself

    @functools.cached_property
    def program(self) -> Plan:
        return Plan(self.source, self.names, self.options, self.mixing, self.collation)

    @functools.cached_property
    def buffers(self) -> Buffers:
        return Buffers(self.spare_buffers)

    @functools.cached_property
    def can_join_batches(self) -> bool:
        """Whether several batches may be computed as one and then cut apart."""
        specs = self.program.columns.values()
        stackable = all(is_fixed(spec) or is_text(spec) for spec in specs)
        by_batch = self.mixing or self.batch_ops or self.collation.names or has_size_by_batch(self.source)
        return stackable and not (by_batch or self.source.runs_python)

    @functools.cached_property
    def _takes_partners(self) -> bool:
        return step_with_partners(self.source) is not None

    @functools.cached_property
    def _eligible_rows(self) -> Array | None:
        return self.order.find_eligible_rows()

    def size_of(self, batch: range) -> int:
        """The rows that are asked for at these positions."""
        return len(batch) - (0 if self.pads else len(self.order.find_gaps(batch)))

    def _gaps(self, job: Job) -> list[int]:
        return [gap for batch in job.batches for gap in self.order.find_gaps(batch)]

    def _positions(self, job: Job) -> Array:
        positions = _numbers(job.batches)
        return positions if self.pads or not (gaps := self._gaps(job)) else np.setdiff1d(positions, gaps)

    def __call__(self, job: Job) -> Result:
        result = Result()
        began = time.thread_time()
        with counting_fetches(result.fetches, job.epoch):
            if len(job.batches) == 1 or not self._joined(job, result):
                try:
                    for number in range(len(job.batches)):
                        self._alone(job.only(number), result)
                except Exception as error:
                    result.error = error
        result.busy = time.thread_time() - began
        return result

    def _joined(self, job: Job, result: Result) -> bool:
        try:
            joined = self._batch(job, self._positions(job), result)
        except Exception:
            return False  # one at a time, the batches before the bad one still arrive
        for start, stop in itertools.pairwise([0, *itertools.accumulate(map(self.size_of, job.batches))]):
            result.batches.append({name: _cut(values, start, stop) for name, values in joined.items()})
            result.skipped.append([])
        return True

    def _alone(self, job: Job, result: Result) -> None:
        """Make one batch. Past a few bad samples each of the rest is tried once, so the cost stays linear."""
        positions = self._positions(job)
        bad: dict[int, SampleError] = {}

        def attempt(chosen: Array) -> Batch | None:
            try:
                return self._batch(job, chosen, result)
            except SampleError as error:
                if not self.skips or error.position not in chosen % self.order.length:
                    raise
                bad[error.position] = error
                return None

        while (made := attempt(positions)) is None:
            if len(bad) == _RETRIES_OF_A_BATCH:
                for position in positions[:, None]:
                    attempt(position)
            positions = positions[~np.isin(positions % self.order.length, list(bad))]
        skipped = []
        for position in sorted(bad):
            row = int(self.order.rows_at(np.array([position]), job.seed, job.epoch)[0])
            skipped.append(Skipped(row, self.source.origin(row), str(bad[position])))
        result.batches.append(made)
        result.skipped.append(skipped)

    def _batch(self, job: Job, positions: Array, result: Result) -> Batch:
        length = self.order.length
        wraps = not job.rows and len(positions) and positions[-1] >= length
        inside = positions % length if wraps else positions
        rows = np.concatenate(job.rows) if job.rows else self.order.rows_at(inside, job.seed, job.epoch)
        shared: dict[str, Any] = {"buffers": self.buffers, "seconds": result.seconds, "counts": result.counts}
        shared["on_warning"] = lambda row, flaw: result.flaws.append((self.program.label(row), flaw))
        shared["batch"] = self.order.global_batch_at(
            (*job.steps, job.batches[0].start)[0], job.seed, job.epoch
        )
        if self._takes_partners and len(inside):
            shared["neighbours"] = self.order.neighbors_at(inside, job.seed, job.epoch)
            shared["eligible"] = self._eligible_rows
        context = self.program.make_context(rows, inside, job.seed, job.epoch, skips=self.skips, **shared)
        batch = self.program.batch(context)
        if self.pads:
            batch["valid"] = np.less(positions, length, out=aligned_empty(positions.shape, bool))
            if gaps := self._gaps(job):
                batch["valid"][np.isin(positions, gaps)] = False
        if self.batch_ops:
            batch = self.batch_ops(batch, context)
        return batch | {ROWS: rows, POSITIONS: inside} if self.marks else batch


def _numbers(ranges: Sequence[range]) -> Array:
    out = np.empty(sum(map(len, ranges)), np.int64)
    kernels.rows.count_through(out, np.array([(each.start, each.stop) for each in ranges], np.int64))
    return out


def _cut(values: Array | list[Any], start: int, stop: int) -> Array | list[Any]:
    part = values[start:stop]
    if isinstance(part, list) or (len(part) and is_aligned(part)):
        return part
    aligned = aligned_empty(part.shape, part.dtype)
    aligned[...] = part
    return aligned
