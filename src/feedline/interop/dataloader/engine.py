"""Making the batches of a recognised torch dataset with feedline's fused stages."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from feedline.batch.buffers import Buffers
from feedline.batch.tensors import as_tensor
from feedline.core.errors import DataError
from feedline.core.spec import Array, ObjectsSpec, is_fixed, is_text
from feedline.engine.dataset import Dataset
from feedline.engine.plan import Batch
from feedline.engine.source import Options
from feedline.interop.dataloader.datasets import FeedlineSource, Part
from feedline.interop.dataloader.snapshot import Snapshot
from feedline.interop.dataloader.state import RANK_STRIDE, RngKey
from feedline.interop.torchvision_ops import NotTranslatedError
from feedline.io.seek_index import SeekIndex, get_shared_index
from feedline.loader import arguments
from feedline.loader.collate import parse_collate, plan_collation
from feedline.loader.order import Sequential
from feedline.loader.output import map_arrays
from feedline.loader.prefetch import count_jobs_ahead, prefetch
from feedline.loader.runner import BatchRunner
from feedline.loader.work import BatchWorker, Job, Result, Sampled

_MIN_PIECE_SECONDS = 0.002  # of a batch's work, for another thread to be worth starting
# Each batch that waits is four objects. With 700 more than were freed, the garbage collector would run for every job.
_MAX_BATCHES_PER_JOB = 128


class Engine:
    """Makes the batches of one or more recognised datasets, as torch's loader would give them.

    `stacks` says that torch's default would collate them, and `threads` how many may run ahead of the loop.
    """

    def __init__(
        self, parts: Sequence[Part], index: SeekIndex, stacks: bool, batch_size: int, threads: int
    ) -> None:
        self.parts = parts
        self.is_feedline = isinstance(parts[0].source, FeedlineSource)
        self._starts = np.cumsum([0, *(len(part.source) for part in parts)])
        dataset = functools.reduce(Dataset.concat, map(_open_part, parts))
        self._columns, self.runs_python = dataset.columns, dataset._pipeline.runs_python
        self.stacks = stacks and (self.is_feedline or all(part.source.has_labels for part in parts))
        self._runner = _make_runner(dataset, index, self.stacks, batch_size, threads)
        self._unfusable = np.concatenate(
            [start + part.source.list_unfusable() for start, part in zip(self._starts, parts, strict=False)]
        )
        self._buffers, self._seconds_per_row = Buffers(4), 0.0

    def explain(self) -> list[str]:
        lines = self._runner.worker.plan.explain()
        if count := len(self._unfusable):
            lines.append(
                f"unfused: batches with any of {count:,} images whose boxes are empty or reach outside"
            )
        return lines

    def can_fuse(self, rows: Array) -> bool:
        return not (len(self._unfusable) and np.isin(rows, self._unfusable).any())

    def choose_job_size(self, remaining: int) -> int:
        return min(self._runner.choose_job_size(remaining), _MAX_BATCHES_PER_JOB)

    def run_ahead(
        self, jobs: Iterable[Job | None], stage: Callable[[Any], Any] | None
    ) -> Generator[Any, None, None]:
        """Yield the jobs' stacked batches, or the error in a batch's place. `stage` is applied on the threads."""
        runner = self._runner

        def run_job(job: Job) -> Result:
            result = runner.run_job(job)
            outputs: list[Any] = [
                stage(self._to_tensors(batch)) if stage else batch for batch in result.batches
            ]
            if result.error:
                outputs.append(result.error)
                outputs += [
                    run_job(job.select(later)).batches[0] for later in range(len(outputs), len(job.batches))
                ]
            return replace(result, batches=outputs, skipped=[()] * len(outputs), error=None)

        for batch in runner.run(jobs, run_job):
            runner.stats.flush_warnings()
            # Thousands of tensors that wait would keep the garbage collector busy. It ignores arrays.
            yield batch if stage or isinstance(batch, Exception) else self._to_tensors(batch)

    def make_batch(self, key: RngKey, rows: Array, threads: int) -> Any:
        """Return a stacked batch, or else a list of samples. A slow batch is cut up among the threads."""
        worker = self._runner.worker
        is_regular = worker.can_join_batches and worker.plan.has_known_sizes
        can_split = is_regular or not (self.stacks or self.runs_python)
        count = min(threads, len(rows), int(len(rows) * self._seconds_per_row / _MIN_PIECE_SECONDS))
        jobs = _split_job(make_job([(key, rows)]), max(count * can_split, 1))
        results = [result for result, _ in prefetch(worker, jobs, len(jobs) if len(jobs) > 1 else 0)]
        self._seconds_per_row = sum(result.cpu_seconds for result in results) / len(rows)
        pieces = [batch for result in results for batch in self._runner.stats.unpack(result)]
        self._runner.stats.flush_warnings()
        if self.stacks:
            return self._to_tensors(
                {name: self._join([piece[name] for piece in pieces]) for name in pieces[0]}
            )
        if self.is_feedline:
            return [sample for piece in pieces for sample in arguments.split_samples(self._to_tensors(piece))]
        samples = (sample for piece in pieces for sample in arguments.split_samples(piece))
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        return [*map(self._make_pair, samples, owners.tolist(), (rows - self._starts[owners]).tolist())]

    def warm_up(self) -> None:
        """Load the kernels, so that processes which fork from this one need not. Any error will come again."""
        if not self.runs_python:
            self._runner.worker(make_job([(RngKey(0, 0, 0, 0), np.zeros(1, np.int64))]))

    def _join(self, pieces: list[Any]) -> Any:
        if len(pieces) == 1:
            return pieces[0]
        if isinstance(pieces[0], list):
            return [*itertools.chain(*pieces)]
        shape = sum(map(len, pieces)), *pieces[0].shape[1:]
        return np.concatenate(pieces, out=self._buffers.empty(shape, pieces[0].dtype))

    def _to_tensors(self, batch: Batch) -> Any:
        tensors = {name: map_arrays(as_tensor, values) for name, values in batch.items()}
        return tensors if self.is_feedline else [tensors["image"], tensors["label"]]

    def _make_pair(self, sample: dict[str, Any], owner: int, row: int) -> tuple[Any, Any]:
        part = self.parts[owner]
        if isinstance(objects := self._columns.get("objects"), ObjectsSpec):
            shape, is_planar = sample["image"].shape, self._columns["image"].layout == "CHW"
            sample |= {"size": shape[1:] if is_planar else shape[:2], "box_format": objects.box_format}
        return part.translation.form.wrap(sample["image"]), part.source.make_target(
            sample, row, part.translation
        )


def _make_runner(
    dataset: Dataset, index: SeekIndex, stacks: bool, batch_size: int, threads: int
) -> BatchRunner:
    names = list(dataset.columns)
    ragged = [name for name, spec in dataset.columns.items() if not (is_fixed(spec) or is_text(spec))]
    modes = parse_collate(dataset, None if stacks else dict.fromkeys(ragged, "list"))
    pipeline, collation = plan_collation(dataset, modes, names)
    arguments.check_deliverable(dataset, names)
    order = Sequential(len(dataset))  # unused, as each job names its rows
    worker = BatchWorker(
        pipeline, names, Options(seek_index=index), collation, order, count_jobs_ahead(threads)
    )
    return BatchRunner(worker, batch_size, threads)


def _open_part(part: Part) -> Dataset:
    dataset = part.source.open(part.translation)
    return dataset.map(part.translation.steps) if part.translation.steps else dataset


def make_job(batches: Sequence[tuple[RngKey, Array]]) -> Job:
    """Return the job for some batches of one epoch, each given as its key and its rows."""
    keys, rows = zip(*batches, strict=True)
    positions = tuple(range(key.position, key.position + len(rows)) for key, rows in batches)
    step_ids = tuple(key.position % RANK_STRIDE for key in keys)
    return Job(keys[0].seed, keys[0].epoch, positions, step_ids, Sampled(rows, keys[0].passes))


def _split_job(job: Job, count: int) -> list[Job]:
    """Cut a job of one batch into so many."""
    assert job.sampled
    (positions,), ((rows,), passes) = job.batches, job.sampled
    edges = [len(rows) * number // count for number in range(count + 1)]
    spans = itertools.starmap(slice, itertools.pairwise(edges))
    return [
        job._replace(batches=(positions[span],), sampled=Sampled((rows[span],), passes)) for span in spans
    ]


def collate_columns(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Collate a feedline Dataset's samples as torch's default does, but keep each image's objects in a dict."""
    columns = {name: [sample[name] for sample in samples] for name in samples[0]}
    return {
        name: values if isinstance(values[0], Mapping) else default_collate(values)
        for name, values in columns.items()
    }


class EngineCache:
    """Keeps a dataset's engine, with its buffers, until the dataset changes. A pickle keeps only the settings."""

    def __init__(self) -> None:
        self.batch_size, self.threads = 1, 0
        self.snapshot: Snapshot | None = None
        self.is_stale = False
        """Whether a change was seen that two snapshots may not show, such as in annotations."""
        self._engines: dict[tuple[bool, int], Engine | str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"snapshot": None, "_engines": {}}

    @functools.cached_property
    def index(self) -> SeekIndex:
        """The seek index, which all living loaders share. It is made here, so that it outlives workers."""
        return get_shared_index()

    def refresh(self, dataset: Any) -> Snapshot:
        """Look at the dataset again, or raise `NotTranslatedError`."""
        before, self.snapshot = self.snapshot, None
        self.snapshot = Snapshot(dataset)
        if self.is_stale or not before or before.parts != self.snapshot.parts:
            self._engines, self.is_stale = {}, False
        else:
            self.snapshot.parts[:] = before.parts  # which have been opened
        return self.snapshot

    def get(self, stacks: bool) -> Engine:
        """Return the engine for the last snapshot, or raise `NotTranslatedError`."""
        assert self.snapshot
        parts, key = self.snapshot.parts, (stacks, self.threads)
        if key not in self._engines:
            try:
                self._engines[key] = Engine(parts, self.index, stacks, self.batch_size, self.threads)
            except (NotTranslatedError, DataError, TypeError, ValueError) as error:
                if isinstance(parts[0].source, FeedlineSource):
                    raise
                self._engines[key] = str(error)
        if isinstance(engine := self._engines[key], str):
            raise NotTranslatedError(engine)
        return engine
