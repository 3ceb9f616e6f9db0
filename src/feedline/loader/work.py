"""`BatchWorker`: making the batches of one job. A job's result depends on the job alone, so it can run anywhere."""

import functools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers, aligned_empty, cut_aligned, measuring_usage
from feedline.batch.context import BatchContext
from feedline.core.errors import SampleError
from feedline.core.spec import Array
from feedline.engine.collate import Collation
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Batch, Plan
from feedline.engine.source import Fetch, Options, Source, counting_fetches
from feedline.engine.wrappers import find_mix_group_step
from feedline.loader.batch_ops import BatchOps
from feedline.loader.order import Order
from feedline.loader.output import POSITIONS, ROWS, list_arrays
from feedline.ops.resizing import BatchChoice

_MAX_BATCH_RETRIES = 4


class Sampled(NamedTuple):
    """What a sampler of torch's has chosen in place of the order. No row is skipped."""

    rows: tuple[Array, ...]
    """Those of each batch."""
    draws_epoch: int


class Job(NamedTuple):
    """Some consecutive batches of one epoch, which one worker makes.

    Its pickle seeds the global generators of a worker process, so moving it or adding a field changes users' draws.
    """

    seed: int
    epoch: int
    batches: tuple[range, ...]
    """Each batch's positions."""
    step_ids: tuple[int, ...]
    """The id of each batch's `RankStep`."""
    sampled: Sampled | tuple[()] = ()

    def select(self, index: int) -> "Job":
        """Return the job of only one of the batches."""
        part = slice(index, index + 1)
        sampled = self.sampled and self.sampled._replace(rows=self.sampled.rows[part])
        return Job(self.seed, self.epoch, self.batches[part], self.step_ids[part], sampled)


class Skipped(NamedTuple):
    """A sample that `on_error="skip"` left out."""

    row: int
    path: str | None
    error: str


@dataclass
class Result:
    """The batches of a job, up to the first that failed, and what happened while they were made."""

    batches: list[Batch] = field(default_factory=list)
    skipped: list[Sequence[Skipped]] = field(default_factory=list)
    """The samples left out of each batch."""
    error: Exception | None = None
    """What the batch after these raised."""
    warnings: list[str] = field(default_factory=list)
    """Warnings about samples. The consumer gives them, since the user's filters apply there."""
    seconds: dict[tuple[str, bool], float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    fetches: list[Fetch] = field(default_factory=list)
    cpu_seconds: float = 0.0
    stalled_seconds: float = 0.0
    """The rest of its time, for which its thread was not running."""
    peak_bytes: int = 0
    """The most memory that its large arrays took at once."""
    batch_bytes: int = 0
    """The size of its largest batch, if specs do not foretell that."""


@dataclass(frozen=True)
class BatchWorker:
    """Turns a `Job` into a `Result`. Threads share one, and each worker process gets a copy."""

    source: Source
    names: Sequence[str]
    options: Options
    collation: Collation
    order: Order
    max_jobs: int
    """How many jobs may be in flight, which decides how many buffers are kept for reuse."""
    batch_ops: BatchOps = field(default_factory=BatchOps)
    pads_last: bool = False
    skips_errors: bool = False
    adds_row_ids: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        # The cached properties are left out, so each process plans for itself.
        return BatchWorker, tuple(getattr(self, argument.name) for argument in fields(self))

    def __call__(self, job: Job) -> Result:
        result = Result()
        began, clock = time.thread_time(), time.perf_counter()
        with counting_fetches(result.fetches, job.epoch), measuring_usage() as usage:
            if len(job.batches) == 1 or not self._try_all_at_once(job, result):
                try:
                    for index in range(len(job.batches)):
                        self._add_batch(job.select(index), result)
                except Exception as error:
                    result.error = error
        result.cpu_seconds, result.peak_bytes = time.thread_time() - began, usage.peak
        result.stalled_seconds = time.perf_counter() - clock - result.cpu_seconds
        if result.batches and not self.plan.has_known_sizes and self.can_join_batches:
            result.batch_bytes = max(
                sum(array.nbytes for array in list_arrays(batch)) for batch in result.batches
            )
        return result

    @functools.cached_property
    def plan(self) -> Plan:
        return Plan(self.source, self.names, self.options, self.collation)

    @functools.cached_property
    def can_join_batches(self) -> bool:
        """Whether several batches may be computed as one and then cut apart."""
        return not (self.batch_ops.steps or _has_batch_choice(self.source) or self.source.runs_python)

    def count_rows(self, positions: range) -> int:
        """Return how many rows a batch at these positions has, unless some are skipped."""
        return len(positions) - (0 if self.pads_last else len(self.order.find_gaps(positions)))

    def _try_all_at_once(self, job: Job, result: Result) -> bool:
        """Compute a job's batches as one, cut them apart, and return whether that worked."""
        sizes, positions = [*map(self.count_rows, job.batches)], self._list_positions(job)
        if not all(sizes):  # an empty batch takes its shapes from the specs
            return False
        try:
            columns = self.plan.batches(context := self._make_context(job, positions, result), sizes)
        except Exception:
            return False  # one at a time, the batches before the bad one still arrive
        added = self._mark_padding(job, positions) | self._identify_rows(context)
        columns |= {name: cut_aligned(values, sizes) for name, values in added.items()}
        result.batches = [dict(zip(columns, parts)) for parts in zip(*columns.values())]  # noqa: B905
        result.skipped = [()] * len(sizes)
        return True

    def _add_batch(self, job: Job, result: Result) -> None:
        """Compute a job's one batch, without its bad samples if those are to be skipped."""
        positions = self._list_positions(job)
        errors: dict[int, SampleError] = {}

        def attempt(chosen: Array) -> Batch | None:
            try:
                return self._compute(job, chosen, result)
            except SampleError as error:
                if not self.skips_errors or error.position not in chosen % self.order.length:
                    raise
                errors[error.position] = error
                return None

        while (batch := attempt(positions)) is None:
            if len(errors) == _MAX_BATCH_RETRIES:  # try each of the rest alone, so that the cost stays linear
                for position in positions[:, None]:
                    attempt(position)
            positions = positions[~np.isin(positions % self.order.length, list(errors))]
        skipped = []
        for position in sorted(errors):
            row = int(self.order.rows_at(np.array([position]), job.seed, job.epoch)[0])
            skipped.append(Skipped(row, self.source.origin(row), str(errors[position])))
        result.batches.append(batch)
        result.skipped.append(skipped)

    def _compute(self, job: Job, positions: Array, result: Result) -> Batch:
        context = self._make_context(job, positions, result)
        batch = self.plan.batch(context) | self._mark_padding(job, positions)
        return (self.batch_ops(batch, context) if self.batch_ops.steps else batch) | self._identify_rows(
            context
        )

    def _make_context(self, job: Job, positions: Array, result: Result) -> BatchContext:
        """Return the context of some of a job's positions. Those past the epoch's end wrap round."""
        order, seed, epoch = self.order, job.seed, job.sampled.draws_epoch if job.sampled else job.epoch
        wraps = not job.sampled and len(positions) and positions[-1] >= order.length
        wrapped = positions % order.length if wraps else positions
        rows = np.concatenate(job.sampled.rows) if job.sampled else order.rows_at(wrapped, seed, epoch)
        mixes_rows = self._mixes_rows and len(rows)
        return self.plan.make_context(
            rows,
            wrapped,
            seed,
            job.epoch,
            draws_epoch=epoch,
            buffers=self.buffers,
            seconds=result.seconds,
            counts=result.counts,
            on_warning=lambda row, text: result.warnings.append(f"{self.source.name_sample(row)}: {text}"),
            skips=self.skips_errors,
            batch=order.global_batch_at(job.step_ids[0], seed, epoch),
            neighbours=order.neighbors_at(wrapped, seed, epoch) if mixes_rows else None,
            eligible=self._eligible_rows if mixes_rows else None,
        )

    def _mark_padding(self, job: Job, positions: Array) -> Batch:
        if not self.pads_last:
            return {}
        valid = np.less(positions, self.order.length, out=aligned_empty(positions.shape, bool))
        if gaps := self._find_gaps(job):
            valid[np.isin(positions, gaps)] = False
        return {"valid": valid}

    def _identify_rows(self, context: BatchContext) -> Batch:
        return {ROWS: context.rows, POSITIONS: context.positions} if self.adds_row_ids else {}

    def _list_positions(self, job: Job) -> Array:
        positions = np.empty(sum(map(len, job.batches)), np.int64)
        bounds = np.array([(batch.start, batch.stop) for batch in job.batches], np.int64)
        kernels.rows.fill_ranges(positions, bounds)
        gaps = [] if self.pads_last else self._find_gaps(job)
        return np.setdiff1d(positions, gaps) if gaps else positions

    def _find_gaps(self, job: Job) -> list[int]:
        return [gap for batch in job.batches for gap in self.order.find_gaps(batch)]

    @functools.cached_property
    def buffers(self) -> Buffers:
        return Buffers(4 * self.max_jobs + 4)

    @functools.cached_property
    def _mixes_rows(self) -> bool:
        """Whether a step such as `Mosaic` makes each sample from several rows."""
        return find_mix_group_step(self.source) is not None

    @functools.cached_property
    def _eligible_rows(self) -> Array | None:
        return self.order.find_eligible_rows()


def _has_batch_choice(source: Source) -> bool:
    """Return whether a source holds a `BatchChoice`, or a target's step that follows one."""
    steps = source.steps if isinstance(source, Pipeline) else ()
    ops = [getattr(inner.op, "op", inner.op) for step in steps for inner in step.iter_steps()]
    return any(isinstance(op, BatchChoice) for op in ops) or any(map(_has_batch_choice, source.children))
