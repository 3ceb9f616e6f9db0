"""Loader: orders, shards and batches a Dataset."""

import contextlib
import copy
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from feedline.batch.context import fresh_seed
from feedline.batch.user_values import refuse_dicts
from feedline.core import checks
from feedline.core.errors import warn
from feedline.core.machine import share_of_cpus
from feedline.core.threads import Restarting
from feedline.engine.dataset import Dataset
from feedline.engine.plan import Batch
from feedline.engine.source import Options
from feedline.loader import arguments
from feedline.loader.arguments import AsTuple, explaining_torchs_arguments
from feedline.loader.batch_ops import mixes_labels
from feedline.loader.collate import Collate, pads, planned, ways_of
from feedline.loader.executors import Executor, runner
from feedline.loader.lookahead import Lookahead
from feedline.loader.order import Last, Sampler, Schedule, Sequential
from feedline.loader.output import Output, OutputConverter, OutputOptions
from feedline.loader.prefetch import Epochs, JobSizer, jobs_ahead, results
from feedline.loader.ranks import RankChecker, Ranks
from feedline.loader.state import Signature, State
from feedline.loader.stats import LoaderStats
from feedline.loader.worker import BatchWorker, Job, Result, Skipped
from feedline.ops.containers import Mappable


@dataclass
class _Cursor:
    """How far the consumer has got."""

    epoch: int
    position: int = 0
    iterating: bool = False
    unfinished_steps: int = 0
    """The steps taken in the epoch before, if this one is next only because an iterator broke that off."""


class _Pass(NamedTuple):
    """What an iterator has claimed."""

    seed: int
    epoch: int
    schedule: Schedule
    """The steps of its first epoch."""
    cursor: _Cursor
    following: _Cursor


@dataclass(frozen=True)
class _TorchSampler:
    """What `loader.sampler` is, for loops that call `loader.sampler.set_epoch(epoch)`."""

    set_epoch: Callable[[int], None]


class Loader:
    """Batches of a dataset. Each iterator runs the next epoch.

    Args:
        dataset: What to load.
        batch_size: Samples in one rank's batch.
        shuffle: Give each epoch an order of its own.
        seed: Decides the order and every draw. Without one, a fresh one is picked and shown as `seed`.
        last: What to do with a short last step: "keep" it, "drop" it, or "pad" it and add a `valid` column.
        sampler: One of `fl.samplers`, in place of `shuffle`.
        batch_ops: `T.MixUp`, `T.CutMix` or a `T.RandomChoice` of them, applied to `image` and `label`. Or a
            function that workers give the batch to, as a dict of NumPy arrays. Or a list of such steps.
        collate: For images of differing sizes, `{"image": "list"}`, or `"pad"` or a `fl.collate.Pad`. Targets go
            as their image does. Objects are a "list" of dicts, or one dict that is "flat" or "pad".
            Or a function that makes the batch from the list of samples.
        workers: By default this rank's share of the CPUs. With 0, batches are made when asked for.
        executor: Where workers run: "threads", "processes" for Python steps that hold the GIL, or "ray".
        rank: With `world_size`, which share of each step to load. By default they come from the process
            group of torch or JAX, or else from `RANK` and `WORLD_SIZE`.
        world_size: 1 turns sharding off.
        output: "numpy", "torch" or "jax". Text and bytes are lists in all three.
        device: Where tensors go, such as "cuda". Images travel as uint8 and are converted there.
        channels_last: Give CHW images in torch's `channels_last` memory format.
        resident: Keep the images on `device`, and gather, crop, flip and erase them there.
        as_tuple: Yield these columns as a tuple, which may nest, instead of a dict of all.
        on_error: "raise", or "skip" an unreadable sample, with a warning, and list it in `skipped`.
        fuse: False runs each step by itself, which is slower and gives the same values.
        seek_index: Where to remember entry points into JPEGs, so that later epochs decode only the crop:
            True for memory, a folder, or False. The pixels are the same.
    """

    batch_sampler = None  # Lightning reads this of anything that has a `sampler`

    @explaining_torchs_arguments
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
        self._batch_size = checks.whole_number("batch_size", batch_size, least=1)
        self._given_seed = None if seed is None else checks.whole_number("seed", seed)
        self._seed = fresh_seed() if self._given_seed is None else self._given_seed
        self._seed_is_shared = seed is not None
        self._last = checks.one_of("last", last, ("keep", "drop", "pad"))
        self._workers = share_of_cpus() if workers is None else checks.whole_number("workers", workers)
        self._ranks, self._agreement = Ranks(rank, world_size), RankChecker()
        self._as_tuple = copy.deepcopy(as_tuple)
        self._mixing = arguments.batch_operations(batch_ops)
        batch_steps = arguments.batch_steps(dataset, self._mixing)
        skips = checks.one_of("on_error", on_error, ("raise", "skip")) == "skip"
        options = Options(fuse=checks.flag("fuse", fuse), seek_index=arguments.index_for(seek_index))
        self._collate = collate if callable(collate) else None
        ways, mixes = ways_of(dataset, collate), mixes_labels(batch_steps)
        pads_pixels = bool(pads(dataset, ways))
        wanted = arguments.columns_for(dataset, as_tuple, last == "pad", pads_pixels, batch_steps)
        pipeline, collation = planned(dataset, ways, wanted, mixes=mixes, resident=resident)
        names = [name for name in wanted if name in dataset.columns]
        refuse_dicts({name: dataset.columns[name] for name in names})
        dataset._check_can_deliver(names)
        on_host = (
            arguments.kept_on_host(names, batch_steps, fuse=fuse, resident=resident, skips=skips)
            + collation.names
        )
        full = last != "keep" and not skips
        destination = OutputOptions(
            output, device, channels_last, resident, self._batch_size, full, self._workers, on_host, collation
        )
        self._delivery = delivery = arguments.delivery_to(destination, pipeline, names)
        self._work = BatchWorker(
            delivery.pipeline,
            delivery.names,
            options,
            arguments.mixing_steps(delivery.pipeline, batch_steps),
            collation,
            arguments.order_of(
                dataset, checks.flag("shuffle", shuffle), sampler, self._batch_size, self._ranks
            ).with_last(last),
            pads=last == "pad",
            skips=skips,
            marks=delivery.needs_row_ids,
            spare_buffers=4 * jobs_ahead(self._workers) + 4,
            batch_ops=arguments.with_functions(dataset, delivery.pipeline, batch_steps, as_tuple),
        )
        self._executor = executor
        self._runner = runner(executor, self._work, self._workers)
        self._pace = JobSizer(self._work, self._batch_size, self._workers)
        self._stats = LoaderStats()
        self._reached = self._next = _Cursor(0)

    def __repr__(self) -> str:
        """Keras and Lightning show this when they refuse a Loader."""
        return (
            f"<feedline.Loader of {self._dataset!r}. Where torch's is needed, use feedline.torch.DataLoader>"
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runner": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy, as in a spawned rank, gets workers of its own."""
        vars(self).update(state)
        self._runner = runner(self._executor, self._work, self._workers)

    @property
    def dataset(self) -> Dataset:
        return self._dataset

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def epoch(self) -> int:
        """The epoch that the next iterator will run."""
        return self._next.epoch

    @property
    def sampler(self) -> _TorchSampler:
        return _TorchSampler(self.set_epoch)

    @property
    def skipped(self) -> list[Skipped]:
        """The samples left out so far, once each: `(row, path, error)`."""
        return list(self._stats.skipped.values())

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        return len(self._schedule(0))

    def __iter__(self) -> Iterator[Any]:
        return Restarting(functools.partial(self._run_epoch, functools.cache(self._claim_epoch)))

    def forever(self) -> Iterator[Any]:
        """The batches of one epoch after another, with no pause between them.

        Breaking off gives up nothing: the next iterator goes on from the last batch received.
        """
        return Restarting(functools.partial(self._run_forever, functools.cache(self._begin)))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iterator. A position restored in that epoch is kept."""
        if checks.whole_number("epoch", epoch) != self._next.epoch:
            self._next = _Cursor(int(epoch))
        self._next.unfinished_steps = 0
        self._reached = self._next
        self._agreement.record_set_epoch(int(epoch))

    def peek(self) -> Any:
        """The batch that comes next, without moving on."""
        cursor = self._reached if self._reached.iterating else self._next
        if not len(schedule := self._schedule(cursor.position)):
            raise ValueError(
                f"There is no batch to peek at: the epoch has {schedule.length} samples left over"
            )
        job = Job(self._checked_seed(), cursor.epoch, (schedule[0].positions,), (schedule[0].step_id,))
        self._delivery.start(schedule.world_size)
        result = _staged(self._work, self._delivery, job)
        (batch,) = self._delivery.deliver(self._stats.unpacked(result), job.seed, job.epoch)
        self._stats.announce()
        return self._arranged(batch)

    def state_dict(self) -> dict[str, Any]:
        """Where the consumer has got to, as a small dict that JSON can hold. It is the same on every rank."""
        epoch, position = self._reached.epoch, self._reached.position
        return State(
            epoch=epoch, position=position, seed=self._seed, fingerprint=self._signature
        ).model_dump()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iterator go on from a saved state, at any world size, batch size or worker count."""
        state = State.read(state_dict)
        state.check(self._signature, self._given_seed, self._work.order.length)
        self._seed, self._seed_is_shared = state.seed, True
        self._reached = self._next = _Cursor(state.epoch, state.position)

    def explain(self) -> str:
        """The plan: what is read, fused, cached or left in Python."""
        rank, world_size = self._ranks.resolve()
        sharding = f" on rank {rank} of {world_size}" if world_size > 1 else ""
        where = self._runner.describe()
        order = self._work.order
        samples = order.length - len(order.find_gaps(range(order.length)))
        heading = f"{samples:,} samples, {order.describe()}: {len(self):,} batches of {self._batch_size}"
        parts = self._work.program, self._work.batch_ops, self._delivery
        lines = [line for part in parts if part for line in part.explain()]
        return "\n  ".join([f"{heading}{sharding}, {where}", *lines])

    def stats(self) -> dict[str, Any]:
        """Totals so far.

        `waited` is the seconds that the consumer waited for batches, and `stages` the seconds that workers
        spent in each stage. There are also `batches`, `samples`, `counts` of events, and `advice` or None.
        """
        return self._stats.report(on_threads=self._runner.uses_threads)

    @functools.cached_property
    def _signature(self) -> Signature:
        return Signature.of(self._dataset, self._work.order, self._mixing)

    def _begin(self) -> _Pass:
        """Check that the next iterator may start, and that the other ranks' would start in the same way."""
        cursor, seed = self._next, self._checked_seed()
        schedule = self._schedule(cursor.position)
        self._ranks.refuse_under_accelerate()
        if peers := self._ranks.find_group():
            signature = self._signature
            setup = {
                "seed": seed if self._shuffles else None,
                "order": signature.order,
                "batch_size": self._batch_size,
                "last": self._last,
                "rows": f"{signature.length:,} rows with the hash {signature.rows}",
            }
            self._agreement.check_setup(peers, setup)
        if cursor.unfinished_steps and schedule.world_size > 1 and self._shuffles:
            self._agreement.record_abandoned_epoch(schedule.rank, cursor.epoch - 1, cursor.unfinished_steps)
            cursor.unfinished_steps = 0
        self._delivery.start(schedule.world_size)
        return _Pass(seed, cursor.epoch, schedule, cursor, _Cursor(cursor.epoch + 1))

    def _claim_epoch(self) -> _Pass:
        claimed = self._begin()
        self._reached, self._next = claimed.cursor, claimed.following
        return claimed

    def _run_epoch(self, claim: Callable[[], _Pass], given: int) -> Generator[Any, None, None]:
        """The batches of one epoch but for the first `given`, which an iterator gave before Ctrl-C."""
        seed, epoch, schedule, cursor, following = claim()
        rest = replace(schedule, start=schedule[given - 1].next_position) if given else schedule
        cursor.iterating, following.unfinished_steps = given < len(schedule), max(given, 1)
        try:
            with contextlib.closing(self._batches(cursor, seed, lambda: [(epoch, rest)])) as batches:
                for step, batch in enumerate(batches, given + 1):
                    is_last = step == len(schedule)
                    if self._shuffles:
                        self._agreement.record_step(epoch, schedule.start, step, is_last)
                    following.unfinished_steps, cursor.iterating = (
                        following.unfinished_steps and step,
                        not is_last,
                    )
                    if is_last and step > 1:  # a look takes all of a one-step epoch, but asks for no more
                        self._finish_epoch(epoch, following)
                    yield self._arranged(batch)
            cursor.epoch, cursor.position = epoch + 1, 0
            self._finish_epoch(epoch, following)
        finally:
            cursor.iterating = False

    def _finish_epoch(self, epoch: int, following: _Cursor) -> None:
        if following.unfinished_steps and self._shuffles:
            self._agreement.record_finished_epoch(epoch)
        following.unfinished_steps = 0

    def _run_forever(self, begin: Callable[[], _Pass], given: int) -> Generator[Any, None, None]:
        seed, first_epoch, first, _, _ = begin()
        if not len(whole := self._schedule(0)):
            raise ValueError(
                f"forever() would never give a batch: an epoch has {whole.length} samples, and a step takes "
                f"{whole.global_batch}" + '. Lower batch_size, or pass last="keep"' * bool(whole.length)
            )
        later, taken = divmod(given - len(first), len(whole)) if given >= len(first) else (-1, given)
        epoch, rest = first_epoch + 1 + later, first if later < 0 else whole
        rest = replace(rest, start=rest[taken - 1].next_position) if taken else rest
        cursor = _Cursor(epoch, rest.start)

        def epochs() -> Epochs:
            return ((each, rest if each == epoch else whole) for each in itertools.count(epoch))

        with contextlib.closing(self._batches(cursor, seed, epochs)) as batches:
            for step, batch in enumerate(batches, given + 1):
                if self._shuffles:
                    self._agreement.record_step(first_epoch, first.start, step, is_last=False)
                self._reached = self._next = replace(cursor)
                yield self._arranged(batch)

    @property
    def _shuffles(self) -> bool:
        return not isinstance(self._work.order, Sequential)

    def _batches(
        self, cursor: _Cursor, seed: int, epochs: Callable[[], Epochs]
    ) -> Generator[Batch, None, None]:
        """Moves the cursor past each. Fetchers, workers and the consumer each go through `epochs()`."""
        steps = ((epoch, each[step].positions) for epoch, each in epochs() for step in range(len(each)))
        ahead = Lookahead(self._work, self._runner, seed, steps)
        run = functools.partial(_staged, ahead, self._delivery)
        with contextlib.closing(
            ahead.beside(results(run, epochs(), seed, self._workers, self._pace))
        ) as ready:
            made = self._stats.batches(ready)
            for epoch, schedule in epochs():
                delivered = self._delivery.deliver(itertools.islice(made, len(schedule)), seed, epoch)
                for step, batch in enumerate(delivered):
                    share = schedule[step]
                    is_last = step + 1 == len(schedule)
                    cursor.epoch, cursor.position = (
                        (epoch + 1, 0) if is_last else (epoch, share.next_position)
                    )
                    asked = self._work.size_of(share.positions)
                    self._stats.count(asked)
                    self._stats.announce()
                    self._warn_if_empty(asked)
                    yield batch

    def _arranged(self, batch: Batch) -> Any:
        if self._collate is None:
            return arguments.arranged(batch, self._as_tuple)
        return self._collate(arguments.samples_in(batch, self._as_tuple))

    def _schedule(self, start: int) -> Schedule:
        order = self._work.order
        order.check_schedule(
            schedule := Schedule(order.length, start, self._batch_size, self._last, *self._ranks.resolve())
        )
        return schedule

    def _checked_seed(self) -> int:
        _, world_size = self._ranks.resolve()
        if world_size > 1 and not self._seed_is_shared and self._shuffles:
            raise ValueError(
                f"{world_size} ranks must agree on the order, or samples are repeated and missed. "
                "Give every rank's Loader the same seed"
            )
        return self._seed

    def _warn_if_empty(self, asked: int) -> None:
        if not asked:
            rank, world_size = self._ranks.resolve()
            warn(
                f"Rank {rank} gets a batch of no rows, as too few are left for {world_size} ranks. "
                'If your model cannot take that, pass last="pad" or last="drop"'
            )


def _staged(run: Callable[[Job], Result], delivery: OutputConverter, job: Job) -> Result:
    result = run(job)
    result.batches = [*map(delivery.stage, result.batches)]
    return result
