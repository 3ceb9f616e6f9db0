"""`Loader`: orders, shards and batches a Dataset.

The path of a batch is `Loader._deliver_batches`, `BatchRunner.run`, and then on a worker thread `BatchWorker.__call__`
and `Plan.batch`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from feedline.batch.context import make_seed
from feedline.core import checks
from feedline.core.errors import warn
from feedline.core.machine import count_usable_cpus
from feedline.core.threads import RestartingIterator
from feedline.engine.dataset import Dataset
from feedline.engine.source import Options
from feedline.loader import arguments
from feedline.loader.arguments import AsTuple
from feedline.loader.batch_ops import BatchOps
from feedline.loader.collate import Collate, parse_collate, plan_collation
from feedline.loader.executors import Executor
from feedline.loader.lookahead import Lookahead
from feedline.loader.order import Last, Order, Sampler, Schedule, Sequential
from feedline.loader.output import Output, OutputOptions
from feedline.loader.prefetch import count_jobs_ahead
from feedline.loader.ranks import RankChecker, Ranks
from feedline.loader.runner import BatchRunner, Epochs
from feedline.loader.state import Signature, State
from feedline.loader.work import BatchWorker, Job, Skipped
from feedline.ops.containers import Mappable


@dataclass
class _Cursor:
    """A place in an epoch. An iterator moves its own past each batch that the consumer receives."""

    epoch: int
    position: int = 0
    is_iterating: bool = False
    abandoned_steps: int = 0
    """The steps taken in the epoch before, if this one is next only because an iterator broke that off."""


class _Start(NamedTuple):
    """Where an iterator starts. It is worked out once, and kept if the iterator restarts after Ctrl-C."""

    seed: int
    epoch: int
    schedule: Schedule
    cursor: _Cursor
    next_cursor: _Cursor


@dataclass(frozen=True)
class _TorchSampler:
    """What `loader.sampler` is, for loops that call `loader.sampler.set_epoch(epoch)`."""

    set_epoch: Callable[[int], None]


class Loader:
    """Iterates over a dataset in batches, which workers make ahead of your loop. Each iterator runs the next epoch.

    A batch is a dict of columns, unless `as_tuple` or a `collate` function says otherwise.

    Args:
        dataset: The `Dataset` to load.
        batch_size: The number of samples in one rank's batch, from 1.
        shuffle: Whether each epoch has a random order of its own.
        seed: An int from 0 that decides the order and every random draw. By default a fresh one is picked, and
            shown as `loader.seed`. Ranks that shuffle must all be given the same seed.
        last: What to do when the samples do not fill the last step. "keep" gives a short batch, and "drop" leaves
            it out. "pad" fills it with repeated samples, and gives every batch the bool column `valid`.
        sampler: One of `fl.samplers`, which decides the order. `shuffle` is then ignored.
        batch_ops: What workers apply to each whole batch, as one step or a list. `T.MixUp`, `T.CutMix` and a
            `T.RandomChoice` of them mix the columns `image` and `label`. A function takes the batch as a dict of
            NumPy arrays and returns it, and may also take `rng`, `epoch` and `index`.
        collate: How to batch the columns that cannot be stacked, as in `{"image": "pad"}`. Images and rows of tokens
            take "list", "pad" or a `fl.collate.Pad`, and targets follow their image. Objects take "list", their
            default, for a dict for each sample, or "flat", "pad" or a `Pad` for one dict of arrays. "pad" or "list"
            alone stands for every column whose size may vary. Or a function that makes the batch from a list of
            samples, in your loop, as torch's `collate_fn` does.
        workers: The number of threads, processes or Ray tasks that make batches. By default it is this rank's
            share of the CPUs. With 0, each batch is made on the calling thread when it is asked for.
        executor: Where workers run: "threads", "processes" for Python steps that hold the GIL, or "ray".
            "auto" means threads. All give the same batches.
        rank: Which share of each step to load, from 0 to `world_size - 1`. By default it comes from the process
            group of torch or JAX, or else from the variable `RANK`.
        world_size: The number of ranks that share each step. By default it comes from the process group, or else
            from `WORLD_SIZE`. 1 turns sharding off.
        output: The type of arrays: "numpy", "torch" or "jax". Text and bytes are lists in all three.
        device: Where tensors go: a torch device such as "cuda", or a JAX device, sharding or platform. With
            torch, images travel as uint8 where they can, and are converted on the device.
        channels_last: Whether CHW images have torch's `channels_last` memory format.
        resident: Whether to keep all images on the torch `device`, and gather, crop, flip and erase them there.
        as_tuple: The names of columns to yield as a tuple, such as `("image", "label")`. It may nest. Other
            columns are not computed, unless `batch_ops` may need them.
        on_error: What to do with a sample that raises `fl.DataError`. "raise" raises it in your loop. "skip" leaves
            the sample out of its batch, warns once, and lists it in `skipped`.
        fuse: Whether to fuse neighbouring steps. False runs each by itself, which is slower and gives the same
            values.
        seek_index: Where to remember entry points into JPEGs, so that later epochs decode only the crop:
            True for memory, the path of a folder, or False for nowhere. The pixels are the same.

    Examples:
        >>> import feedline as fl
        >>> from feedline import transforms as T
        >>> train = fl.open("photos").map([T.RandomResizedCrop(64), T.ToTensor()])
        >>> for images, labels in fl.Loader(train, 16, shuffle=True, seed=0, as_tuple=("image", "label")):
        ...     print(images.shape, labels.shape)
        (16, 3, 64, 64) (16,)
        (8, 3, 64, 64) (8,)

    Notes:
        An iterator claims its epoch at its first batch, so a loop that breaks has used that epoch up. Ranks that
        shuffle and have no process group must call `set_epoch` after a `break`.

        Arrays are contiguous and aligned to 64 bytes. An error is raised in your loop, after the batches before it.
        One from your own function keeps its type and traceback, and gains a note that names the step and sample.
        "skip" changes no other sample, and ranks keep the same number of steps. A fault of the machine, such as an
        I/O error, is never skipped.

        Ranks that share a process group compare their seed, rows, batch size and epochs, and raise if those differ.
        This needs Loaders that were built by the same lines of a script, and no rank ever waits for it. An extra
        pass by one rank cannot be told from being ahead, so call `set_epoch` after one. With `last="keep"` the last
        step is shared evenly, or the last two if a rank would get under two samples. A rank that still gets none
        yields an empty batch, with a warning.

        Workers run at most `workers + 2` jobs ahead. A job is one batch, or up to 80 MiB of them when they are
        quick to make, and twice that if workers often wait, as for the GIL. A `break` gives their memory back. Your
        functions are called from several threads at once. A fork waits up to a minute for the batches being made,
        and the child can then use the same Loader. It also stays usable after Ctrl-C, which waits for a kernel that
        is compiling. A second Ctrl-C stops at once, but may leave locks held.
    """

    batch_sampler = None  # Lightning reads this of anything that has a `sampler`

    @arguments.refuse_torch_arguments
    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        last: Last = "keep",
        sampler: Sampler | None = None,
        batch_ops: Mappable | None = None,
        collate: Collate | None = None,
        workers: int | None = None,
        executor: Executor = "auto",
        rank: int | None = None,
        world_size: int | None = None,
        output: Output = "numpy",
        device: Any = None,
        channels_last: bool = False,
        resident: bool = False,
        as_tuple: AsTuple | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        fuse: bool = True,
        seek_index: bool | str | os.PathLike[str] = True,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(
                f"dataset must be a feedline Dataset, not {type(dataset).__name__}. "
                "Wrap it with fl.from_sequence or fl.from_arrays"
            )
        self._dataset = dataset
        self._batch_size = batch_size = checks.require_int("batch_size", batch_size, least=1)
        self._explicit_seed = None if seed is None else checks.require_int("seed", seed)
        self._seed = make_seed() if self._explicit_seed is None else self._explicit_seed
        self._is_seed_shared = seed is not None
        self._last = checks.require_choice("last", last, ("keep", "drop", "pad"))
        self._ranks = Ranks(rank, world_size)
        self._rank_checker = RankChecker()
        self._as_tuple = copy.deepcopy(as_tuple)
        self._collate_fn = collate if callable(collate) else None
        self._cursor = self._next_cursor = _Cursor(0)  # the consumer's place, and the next iterator's start
        workers = count_usable_cpus() if workers is None else checks.require_int("workers", workers)
        skips = checks.require_choice("on_error", on_error, ("raise", "skip")) == "skip"
        options = Options(
            fuse=checks.require_bool("fuse", fuse), seek_index=arguments.make_seek_index(seek_index)
        )

        # Which columns to compute, and how to collate them.
        ops = BatchOps.from_argument(batch_ops, dataset)
        modes = parse_collate(dataset, collate)
        required = [] if as_tuple is None else arguments.flatten_names(as_tuple)
        wanted = arguments.choose_columns(dataset, required, last, modes, ops)
        arguments.refuse_conflicts(modes, ops, resident=resident, skips=skips)
        pipeline, collation = plan_collation(dataset, modes, wanted)
        names = [name for name in wanted if name in dataset.columns]
        arguments.check_deliverable(dataset, names)

        # The output format may add a last step, or take some over from the workers.
        output_options = OutputOptions(
            output,
            device,
            channels_last,
            resident,
            batch_size,
            always_full=last != "keep" and not skips,
            workers=workers,
            on_host=arguments.find_host_columns(names, collation, ops, fuse=fuse),
            collation=collation,
        )
        self._converter = converter = arguments.make_converter(pipeline, names, output_options)

        order = arguments.make_order(
            dataset, checks.require_bool("shuffle", shuffle), sampler, batch_size, self._ranks
        )
        worker = BatchWorker(
            converter.pipeline,
            converter.names,
            options,
            collation,
            order.with_last(last),
            max_jobs=count_jobs_ahead(workers),
            batch_ops=ops.prepare(dataset, converter.pipeline, required),
            pads_last=last == "pad",
            skips_errors=skips,
            adds_row_ids=converter.needs_row_ids,
        )
        self._runner = BatchRunner(worker, batch_size, workers, executor, converter.stage)

    def __repr__(self) -> str:
        # Keras and Lightning show this when they refuse a Loader.
        return (
            f"<feedline.Loader of {self._dataset!r}. Where torch's is needed, use feedline.torch.DataLoader>"
        )

    @property
    def dataset(self) -> Dataset:
        return self._dataset

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def seed(self) -> int:
        """The seed in use: the one that was given, picked, or loaded with a state. Log it to repeat a run."""
        return self._seed

    @property
    def epoch(self) -> int:
        """The epoch that the next iterator will run."""
        return self._next_cursor.epoch

    @property
    def sampler(self) -> _TorchSampler:
        """An object with only `set_epoch`, for loops that were written for torch's `DistributedSampler`."""
        return _TorchSampler(self.set_epoch)

    @property
    def skipped(self) -> list[Skipped]:
        """The samples that `on_error="skip"` has left out so far, once each, as `(row, path, error)`."""
        return list(self._runner.stats.skipped.values())

    def __len__(self) -> int:
        """Return the number of batches that this rank gets in a whole epoch."""
        return len(self._make_schedule(0))

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the next epoch. The first batch uses that epoch up, even if the loop then breaks."""
        return RestartingIterator(functools.partial(self._run_epoch, functools.cache(self._claim_epoch)))

    def forever(self) -> Iterator[Any]:
        """Iterate over one epoch after another, with no pause between them.

        Breaking off gives up nothing: the next iterator goes on from the last batch received.
        """
        return RestartingIterator(functools.partial(self._run_forever, functools.cache(self._start_iterator)))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iterator. A position that was restored in that epoch is kept.

        Args:
            epoch: The epoch's number, from 0. With the seed, it decides the order and the draws.
        """
        epoch = checks.require_int("epoch", epoch)
        if epoch != self._next_cursor.epoch:
            self._next_cursor = _Cursor(epoch)
        self._next_cursor.abandoned_steps = 0
        self._cursor = self._next_cursor
        self._rank_checker.record_set_epoch(epoch)

    def peek(self) -> Any:
        """Return the batch that comes next, without moving on. It is made on the calling thread."""
        cursor = self._cursor if self._cursor.is_iterating else self._next_cursor
        if not len(schedule := self._make_schedule(cursor.position)):
            raise ValueError(
                f"There is no batch to peek at: the epoch has {schedule.length} samples left over"
            )
        positions, _, step_id = next(iter(schedule))
        job = Job(self._get_shared_seed(), cursor.epoch, (positions,), (step_id,))
        self._converter.start(schedule.world_size)
        (batch,) = self._converter.deliver(iter([self._runner.run_inline(job)]), job.seed, job.epoch)
        self._runner.stats.flush_warnings()
        return self._arrange(batch)

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch received, as a small dict that JSON can hold.

        It is the same on every rank.
        """
        epoch, position = self._cursor.epoch, self._cursor.position
        return State(epoch=epoch, position=position, seed=self._seed, fingerprint=self._signature).to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iterator go on from a saved state, at any world size, batch size or worker count.

        Args:
            state_dict: What `state_dict()` returned. Other rows, another order or another explicit seed than it
                was saved with are a `ValueError`. Changed steps give a warning.

        Notes:
            Rows are known by their files' names, so files may move or be corrected. Arrays are known by a few of
            their rows. Nothing that came before the saved place is read.
        """
        state = State.from_dict(state_dict)
        state.check(self._signature, self._explicit_seed, self._order.length)
        self._seed = state.seed
        self._is_seed_shared = True
        self._cursor = self._next_cursor = _Cursor(state.epoch, state.position)

    def explain(self) -> str:
        """Describe the plan: the order, and what is read, fused, cached or left in Python."""
        rank, world_size = self._ranks.resolve()
        sharding = f" on rank {rank} of {world_size}" if world_size > 1 else ""
        order, worker = self._order, self._runner.worker
        samples = order.length - len(order.find_gaps(range(order.length)))
        heading = f"{samples:,} samples, {order.describe()}: {len(self):,} batches of {self._batch_size}"
        lines = [*worker.plan.explain(), *worker.batch_ops.explain(), *self._converter.explain()]
        return "\n  ".join([f"{heading}{sharding}, {self._runner.executor.describe()}", *lines])

    def stats(self) -> dict[str, Any]:
        """Return totals since the Loader was built.

        Returns:
            A dict. `batches` and `samples` count what your loop has received, and `waited` is the seconds that it
            waited for them. `stages` has the seconds that workers spent in each stage, and `counts` has events
            such as cache hits. `advice` is a way to go faster, or None.
        """
        return self._runner.stats.report(self._runner.executor.uses_threads)

    def _deliver_batches(
        self, cursor: _Cursor, seed: int, epochs: Callable[[], Epochs]
    ) -> Generator[Any, None, None]:
        """Yield the converted batches of some epochs, and move the cursor past each.

        `epochs` is a function because fetchers, workers and the consumer each go through them at their own pace.
        """
        runner = self._runner
        jobs = runner.split_into_jobs(epochs(), seed)
        is_remote = runner.worker.source.is_remote
        staged = Lookahead(runner, epochs, seed).run(jobs) if is_remote else runner.run(jobs)
        is_last = True

        def release_if_broken_off() -> None:
            if not is_last:
                runner.worker.buffers.release()

        with contextlib.ExitStack() as cleanup, contextlib.closing(staged):
            cleanup.callback(release_if_broken_off)
            for epoch, schedule in epochs():
                remaining = len(schedule)
                batches = self._converter.deliver(itertools.islice(staged, remaining), seed, epoch)
                for batch, (positions, next_position, _) in zip(batches, schedule, strict=False):
                    remaining -= 1
                    is_last = not remaining
                    cursor.epoch, cursor.position = (epoch + 1, 0) if is_last else (epoch, next_position)
                    runner.stats.record_batch(rows := runner.worker.count_rows(positions))
                    if not rows:
                        _warn_of_empty_batch(schedule)
                    yield batch

    def _run_epoch(self, claim: Callable[[], _Start], delivered: int) -> Generator[Any, None, None]:
        """Yield one epoch's batches, except for the first `delivered`, which came before Ctrl-C."""
        seed, epoch, schedule, cursor, next_cursor = claim()
        remaining, steps, shuffles = schedule.skip(delivered), len(schedule), self._shuffles
        cursor.is_iterating = delivered < steps
        next_cursor.abandoned_steps = max(delivered, 1)
        try:
            with contextlib.closing(
                self._deliver_batches(cursor, seed, lambda: [(epoch, remaining)])
            ) as batches:
                for step, batch in enumerate(batches, delivered + 1):
                    is_last = step == steps
                    if shuffles:
                        self._rank_checker.record_step(epoch, schedule.start, step, is_last)
                    cursor.is_iterating = not is_last
                    if next_cursor.abandoned_steps:  # `set_epoch` may have cleared it
                        next_cursor.abandoned_steps = step
                    # `next(iter(loader))` takes all of a one-step epoch, but does not ask for more.
                    if is_last and step > 1:
                        self._finish_epoch(epoch, next_cursor)
                    yield self._arrange(batch)
            cursor.epoch, cursor.position = epoch + 1, 0
            self._finish_epoch(epoch, next_cursor)
        finally:
            cursor.is_iterating = False

    def _run_forever(self, start: Callable[[], _Start], delivered: int) -> Generator[Any, None, None]:
        """Yield the batches of every epoch, except for the first `delivered`, which came before Ctrl-C."""
        seed, first_epoch, first, _, _ = start()
        if not len(whole := self._make_schedule(0)):
            advice = '. Lower batch_size, or pass last="keep"' if whole.length else ""
            raise ValueError(
                f"forever() would never give a batch: an epoch has {whole.length} samples, and a step takes "
                f"{whole.global_batch}{advice}"
            )
        if delivered < len(first):
            epoch, remaining = first_epoch, first.skip(delivered)
        else:
            whole_epochs, steps = divmod(delivered - len(first), len(whole))
            epoch, remaining = first_epoch + 1 + whole_epochs, whole.skip(steps)
        cursor = _Cursor(epoch, remaining.start)

        def epochs() -> Epochs:
            return ((number, remaining if number == epoch else whole) for number in itertools.count(epoch))

        with contextlib.closing(self._deliver_batches(cursor, seed, epochs)) as batches:
            for step, batch in enumerate(batches, delivered + 1):
                if self._shuffles:
                    self._rank_checker.record_step(first_epoch, first.start, step, is_last=False)
                self._cursor = self._next_cursor = replace(cursor)
                yield self._arrange(batch)

    def _start_iterator(self) -> _Start:
        """Check that the next iterator may start, and that the other ranks' would start in the same way."""
        cursor, seed = self._next_cursor, self._get_shared_seed()
        schedule = self._make_schedule(cursor.position)
        self._ranks.refuse_under_accelerate()
        if group := self._ranks.find_group():
            signature = self._signature
            setup = {
                "seed": seed if self._shuffles else None,
                "order": signature.order,
                "batch_size": self._batch_size,
                "last": self._last,
                "rows": f"{signature.length:,} rows with the hash {signature.rows}",
            }
            self._rank_checker.check_setup(group, setup)
        if cursor.abandoned_steps and schedule.world_size > 1 and self._shuffles:
            self._rank_checker.record_abandoned_epoch(schedule.rank, cursor.epoch - 1, cursor.abandoned_steps)
            cursor.abandoned_steps = 0
        self._converter.start(schedule.world_size)
        return _Start(seed, cursor.epoch, schedule, cursor, _Cursor(cursor.epoch + 1))

    def _claim_epoch(self) -> _Start:
        """Start an iterator, and move the next one on to the following epoch."""
        start = self._start_iterator()
        self._cursor, self._next_cursor = start.cursor, start.next_cursor
        return start

    def _finish_epoch(self, epoch: int, next_cursor: _Cursor) -> None:
        if next_cursor.abandoned_steps and self._shuffles:
            self._rank_checker.record_finished_epoch(epoch)
        next_cursor.abandoned_steps = 0

    def _arrange(self, batch: Mapping[str, Any]) -> Any:
        """Apply `as_tuple` and the user's collate function."""
        if self._collate_fn is None:
            return arguments.arrange_columns(batch, self._as_tuple)
        return self._collate_fn(arguments.split_samples(batch, self._as_tuple))

    def _make_schedule(self, start: int) -> Schedule:
        schedule = Schedule(self._order.length, start, self._batch_size, self._last, *self._ranks.resolve())
        self._order.check_schedule(schedule)
        return schedule

    def _get_shared_seed(self) -> int:
        """Return the seed, or raise if several ranks would each shuffle by a fresh one of their own."""
        _, world_size = self._ranks.resolve()
        if world_size > 1 and not self._is_seed_shared and self._shuffles:
            raise ValueError(
                f"{world_size} ranks must agree on the order, or samples are repeated and missed. "
                "Give every rank's Loader the same seed"
            )
        return self._seed

    @property
    def _order(self) -> Order:
        return self._runner.worker.order

    @property
    def _shuffles(self) -> bool:
        return not isinstance(self._runner.worker.order, Sequential)

    @functools.cached_property
    def _signature(self) -> Signature:
        return Signature.from_dataset(self._dataset, self._order, self._runner.worker.batch_ops.operations)


def _warn_of_empty_batch(schedule: Schedule) -> None:
    warn(
        f"Rank {schedule.rank} gets a batch of no rows, as too few are left for {schedule.world_size} ranks. "
        'If your model cannot take that, pass last="pad" or last="drop"'
    )
