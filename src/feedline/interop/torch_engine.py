"""Making the batches of a user's torch dataset with feedline's engine.

`Engine` runs on threads, or behind a `DatasetProxy` in torch's own workers. The proxy lets users' code run where they
expect it, and serves Accelerate, which builds a new loader from a loader's parts. There each index carries its
`RngKey`, through whatever shards or skips the batches.
"""

import contextlib
import copy
import functools
import itertools
import math
import operator
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import torch
from torch.utils.data import BatchSampler

from feedline.batch.tensors import as_tensor
from feedline.core.errors import DataError, warn
from feedline.core.spec import Array, ObjectsSpec, is_fixed, is_text
from feedline.core.threads import RestartingIterator, defer_interrupts
from feedline.engine.dataset import Dataset
from feedline.engine.plan import Batch
from feedline.engine.source import Options
from feedline.interop.torchvision_datasets import FeedlineSource, Part, excludes_rows, find_parts
from feedline.interop.torchvision_ops import NotTranslatedError
from feedline.loader import arguments
from feedline.loader.collate import parse_collate, plan_collation
from feedline.loader.order import Sequential
from feedline.loader.output import map_arrays
from feedline.loader.prefetch import count_jobs_ahead
from feedline.loader.runner import BatchRunner
from feedline.loader.work import BatchWorker, Job, Result
from feedline.ops.torchvision_adapter import Form

_RANK_STRIDE = 2**40
"""Ranks often share torch's seed, so each has positions of its own."""
_Natural = Annotated[int, msgspec.Meta(ge=0)]


class RngKey(NamedTuple):
    """The seed, epoch and first position from which a batch's random numbers are derived."""

    seed: int
    epoch: int
    position: int


@dataclass(frozen=True)
class EngineOptions:
    """What a loader asks of the engine."""

    batch_size: int
    threads: int
    stacks: bool
    """Whether torch's default would collate the samples, so that they may be made as a batch."""
    is_persistent: bool
    """Whether it lives for more than one epoch, so that a seek index pays."""


class Engine:
    """Makes the batches of one or more recognised datasets, as torch's loader would give them."""

    def __init__(self, parts: Sequence[Part], options: EngineOptions) -> None:
        self.parts = parts
        self._is_feedline = isinstance(parts[0].source, FeedlineSource)
        self._starts = np.cumsum([0, *(len(part.source) for part in parts)])
        dataset = functools.reduce(Dataset.concat, map(_open_part, parts))
        self._columns = dataset.columns
        self.has_objects = any(isinstance(spec, ObjectsSpec) for spec in self._columns.values())
        self.runs_python = dataset._pipeline.runs_python or any(
            part.rest or part.target_transform for part in parts
        )
        self.stacks = options.stacks and (self._is_feedline or all(map(_gives_stackable, parts)))
        self._runner = _make_runner(dataset, options, self.stacks)

    def explain(self) -> list[str]:
        unchanged = [
            f"unchanged, with the steps after it: {part.reason}" for part in self.parts if part.reason
        ]
        if any(part.target_transform for part in self.parts):
            unchanged.append("unchanged: target_transform")
        return [*self._runner.worker.plan.explain(), *dict.fromkeys(unchanged)]

    def prefetch(
        self, key: RngKey, batches: Iterator[Array], rows: Array, count: int, stage: Callable[[Any], Any]
    ) -> Iterator[tuple[Any, Array]]:
        """Make a batch on threads for each array of indices into `rows`, and yield it with those indices.

        `count` is the number of batches, or 0 if that is unknown. If the engine stacks, `stage` is applied to each
        batch on its thread. An error is yielded in its batch's place.
        """
        runner = self._runner
        sampled: dict[int, tuple[int, Array]] = {}
        """By number, the position and indices of each batch that the sampler has given and the loop has not had."""
        numbers, next_position = itertools.count(), key.position

        def can_sample(number: int) -> bool:
            nonlocal next_position
            if number not in sampled:
                with defer_interrupts():  # Ctrl-C would end a sampler that is a generator
                    for indices in islice(batches, runner.sizer.batches_per_job):
                        sampled[next(numbers)] = next_position, indices
                        next_position += len(indices)
            return number in sampled

        def make_jobs(first: int) -> Iterator[Job]:
            while can_sample(first):
                wanted = range(first, first + runner.choose_job_size((count or math.inf) - first))
                job_rows = [rows.take(sampled[number][1]) for number in takewhile(can_sample, wanted)]
                yield _make_job(key._replace(position=sampled[first][0]), job_rows)
                first += len(job_rows)

        def run_job(job: Job) -> Result:
            result = runner.run_job(job)
            outputs: list[Any] = [
                stage(self._to_tensors(batch)) if self.stacks else batch for batch in result.batches
            ]
            if result.error:
                outputs.append(result.error)
                outputs += [
                    run_job(job.select(later)).batches[0] for later in range(len(outputs), len(job.batches))
                ]
            return replace(result, batches=outputs, skipped=[[] for _ in outputs], error=None)

        def start(first: int) -> Generator[tuple[Any, Array], None, None]:
            for number, batch in enumerate(runner.run(make_jobs(first), run_job), first):
                sampled.pop(number - 1, None)
                runner.stats.flush_warnings()
                yield batch, sampled[number][1]

        return RestartingIterator(start)

    def make_batch(self, key: RngKey, rows: Array) -> Batch | Exception:
        """Make a batch on this thread, and return it or its error."""
        try:
            batch = self._runner.run_inline(_make_job(key, [rows]))
        except Exception as error:
            return error
        self._runner.stats.flush_warnings()
        return batch

    def fall_back(self, error: Exception, dataset: Any, indices: Iterable[int]) -> list[Any]:
        """Read a failed batch from the user's dataset. If that fails too, its error is the one that scripts catch."""
        if self._is_feedline:
            raise error
        try:
            samples = [dataset[int(index)] for index in indices]
        except Exception as original:
            original.add_note(f"In feedline's words: {error}")
            raise
        warn(f"A batch ran unchanged, as it failed when fused: {error}")
        return samples

    def warm_up(self, rows: Array) -> None:
        """Load the kernels, so that processes which fork from this one need not. Any error will come again."""
        self._runner.worker(_make_job(RngKey(0, 0, 0), [rows]))

    def _to_tensors(self, batch: Batch) -> Any:
        tensors = {name: map_arrays(as_tensor, values) for name, values in batch.items()}
        return tensors if self._is_feedline else [tensors["image"], tensors["label"]]

    def split_samples(self, batch: Batch, rows: Array) -> list[Any]:
        if self._is_feedline:
            return arguments.split_samples(
                {name: map_arrays(as_tensor, values) for name, values in batch.items()}
            )
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        locations = zip(owners.tolist(), (rows - self._starts[owners]).tolist(), strict=True)
        return [
            self._make_pair(sample, self.parts[owner], row)
            for sample, (owner, row) in zip(arguments.split_samples(batch), locations, strict=True)
        ]

    def _make_pair(self, sample: dict[str, Any], part: Part, row: int) -> tuple[Any, Any]:
        if isinstance(objects := self._columns.get("objects"), ObjectsSpec):
            shape, is_planar = sample["image"].shape, self._columns["image"].layout == "CHW"
            sample |= {"size": shape[1:] if is_planar else shape[:2], "box_format": objects.box_format}
        image = part.translation.form.wrap(sample["image"])
        for step in part.rest:
            image = step(image)
        target = part.source.make_target(sample, row, part.translation)
        return image, part.target_transform(target) if part.target_transform else target


def _make_runner(dataset: Dataset, options: EngineOptions, stacks: bool) -> BatchRunner:
    names = list(dataset.columns)
    ragged = [name for name, spec in dataset.columns.items() if not (is_fixed(spec) or is_text(spec))]
    modes = parse_collate(dataset, None if stacks else dict.fromkeys(ragged, "list"))
    pipeline, collation = plan_collation(dataset, modes, names)
    arguments.check_deliverable(dataset, names)
    plan_options = Options(seek_index=arguments.make_seek_index(options.is_persistent))
    order = Sequential(len(dataset))  # unused, as each job names its rows
    worker = BatchWorker(pipeline, names, plan_options, collation, order, count_jobs_ahead(options.threads))
    return BatchRunner(worker, options.batch_size, options.threads)


def _open_part(part: Part) -> Dataset:
    dataset = part.source.open(part.translation)
    return dataset.map(part.translation.steps) if part.translation.steps else dataset


def _gives_stackable(part: Part) -> bool:
    is_whole = not (part.rest or part.target_transform)
    return is_whole and part.source.has_labels and part.translation.form is not Form.PIL


def _make_job(key: RngKey, batches: Sequence[Array]) -> Job:
    edges = itertools.accumulate(map(len, batches), initial=key.position)
    positions = tuple(itertools.starmap(range, itertools.pairwise(edges)))
    step_ids = tuple(batch.start % _RANK_STRIDE for batch in positions)
    return Job(key.seed, key.epoch, positions, step_ids, tuple(batches))


class EngineCache:
    """Keeps the engines for a dataset, with their buffers and seek indexes, until the dataset changes."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._engines_by_options: dict[EngineOptions, Engine | str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return EngineCache, ()

    def refresh(self, dataset: Any, batch_sampler: Any = None) -> Array:
        """Inspect the dataset again, and return the engines' row for each of its indices."""
        parts, rows = find_parts(dataset)
        if len({isinstance(part.source, FeedlineSource) for part in parts}) > 1:
            raise NotTranslatedError("it joins feedline's datasets, which give dicts, with others")
        if not len(rows):
            raise NotTranslatedError("it is empty")
        if any(part.source.mixes_rows for part in parts) and excludes_rows(batch_sampler, len(rows)):
            raise ValueError(
                "The sampler leaves some rows out, but a step such as Mosaic takes partners from all rows, so those "
                "would leak in. Choose the rows with select before map"
            )
        if parts != self._parts:
            self._parts, self._engines_by_options = parts, {}
        return rows

    def get(self, options: EngineOptions) -> Engine:
        if options not in self._engines_by_options:
            try:
                self._engines_by_options[options] = Engine(self._parts, options)
            except (NotTranslatedError, DataError, TypeError, ValueError) as error:
                if isinstance(self._parts[0].source, FeedlineSource):
                    raise
                self._engines_by_options[options] = str(error)
        if isinstance(engine := self._engines_by_options[options], str):
            raise NotTranslatedError(engine)
        return engine


class KeyedIndex(int):
    """An index that carries the key of its sample's draws to whichever worker gets it."""

    key: RngKey


def add_keys(batches: Iterable[Sequence[int]], first: RngKey) -> Iterator[list[KeyedIndex]]:
    seed, epoch, position = first
    for batch in batches:
        indices = [*map(KeyedIndex, batch)]
        for index in indices:
            index.key = RngKey(seed, epoch, position)
            position += 1
        yield indices


class DatasetProxy:
    """Stands in for the user's dataset, and makes batches with an engine. Other attributes are the dataset's."""

    _dataset: Any
    _engines: EngineCache
    _options: EngineOptions
    _keyed_sampler: "KeyedBatchSampler | None"
    _seen: dict[tuple[int, int], tuple[Array, Engine] | None]

    def __init__(
        self,
        dataset: Any,
        engines: EngineCache,
        options: EngineOptions,
        keyed_sampler: "KeyedBatchSampler | None" = None,
    ) -> None:
        vars(self).update(
            _dataset=dataset, _engines=engines, _options=options, _keyed_sampler=keyed_sampler, _seen={}
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetProxy, (self._dataset, self._engines, self._options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __repr__(self) -> str:
        return repr(self._dataset)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        key = getattr(indices[0], "key", None) or RngKey(int(torch.randint(2**62, ())), 0, 0)
        if key[:2] not in self._seen:
            self._seen.clear()
            self._seen[key[:2]] = None
            with contextlib.suppress(NotTranslatedError):
                self._seen[key[:2]] = (
                    self._engines.refresh(self._dataset),
                    self._engines.get(self._options),
                )
        if (cached := self._seen[key[:2]]) is None:
            return [self._dataset[int(index)] for index in indices]
        rows, engine = cached
        rows = rows[np.array(indices, np.int64)]
        if isinstance(batch := engine.make_batch(key, rows), Exception):
            return engine.fall_back(batch, self._dataset, indices)
        return engine.split_samples(batch, rows)

    def set_epoch(self, epoch: int) -> None:
        """Pass on the epoch, which Accelerate gives the dataset if it cannot reach the sampler, as after a resume."""
        for receiver in self._keyed_sampler, self._dataset:
            if hasattr(receiver, "set_epoch"):
                receiver.set_epoch(epoch)  # type: ignore[union-attr]


class KeyedBatchSampler(BatchSampler):
    """Wraps the user's batch sampler to add keys. Its seed is torch's initial one, which a resumed run has again."""

    def __init__(self, batches: Any, generator: torch.Generator | None) -> None:
        self._batches, self._generator, self._epoch = batches, generator, 0
        self.batch_size: Any = getattr(batches, "batch_size", None)
        self.drop_last = getattr(batches, "drop_last", False)
        self._seed = (generator or torch.default_generator).initial_seed()

    @property
    def sampler(self) -> Any:
        return self._batches.sampler

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        self._batches.sampler = sampler

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        epoch = max(self._epoch, getattr(getattr(self._batches, "sampler", None), "epoch", 0))
        self._epoch = epoch + 1
        yield from add_keys(self._batches, RngKey(self._seed, epoch, 0))  # type: ignore[misc]

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for receiver in self._batches, getattr(self._batches, "sampler", None):
            if hasattr(receiver, "set_epoch"):
                receiver.set_epoch(epoch)  # type: ignore[union-attr]


class State(msgspec.Struct):
    """The state that a DataLoader saves."""

    version: Literal[1] = 1
    epoch: _Natural = 0
    batches: _Natural = 0
    """How many batches of this epoch have been given. The fields below describe its start, unless there are none."""
    seed: _Natural = 0
    generators: list[str] = []
    """The states of torch's default generator and of the loader's own, in hexadecimal."""
    sampler_epoch: int | None = None
    length: int | None = None
    rank: int = 0
    checksum: int = 0
    """A CRC of the indices that have been given on that rank."""

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "State":
        try:
            return msgspec.convert({**saved, "batches": saved["batches"]}, cls)
        except (msgspec.ValidationError, KeyError, TypeError, UnicodeError):
            raise ValueError(
                "This is not the state of a feedline.torch.DataLoader, or it is from a later feedline. "
                "Pass the dict that its state_dict gave"
            ) from None


class Epoch:
    """One epoch of a batch sampler. `state` follows the consumer, while the sampler runs ahead of it."""

    def __init__(self, batches: Any, generator: torch.Generator | None, state: State) -> None:
        self._batches, self._sampler = batches, getattr(batches, "sampler", batches)
        candidates = generator, getattr(self._sampler, "generator", None)
        self._generators = [
            torch.default_generator,
            *(candidate for candidate in candidates if isinstance(candidate, torch.Generator)),
        ]
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._rank = int(getattr(self._sampler, "rank", torch.distributed.get_rank() if distributed else 0))
        self._length = _find_length(batches)
        self._checksums: deque[int] = deque()
        if state.sampler_epoch is not None and getattr(self._sampler, "epoch", 0) > state.sampler_epoch:
            # The saved epoch was cut short, as by Lightning's limit_train_batches, and the script has moved on.
            state = State(epoch=state.epoch + bool(state.batches))
        self.state = copy.copy(state)
        self.is_resumed = state.batches > 0
        self._skipped = 0
        if self.is_resumed and (len(state.generators), state.length) != (len(self._generators), self._length):
            raise ValueError(
                f"The state is of a loader of {state.length} batches with {len(state.generators) - 1} generator(s), "
                f"but this has {self._length} and {len(self._generators) - 1}. Build it as before"
            )
        if not self.is_resumed:
            _restore_generators(self._generators[1:], state.generators[1:])
            # torch's own seed for this epoch, read from a copy so that torch can still draw it
            twin = torch.Generator().set_state((generator or torch.default_generator).get_state())
            self.state.seed = int(torch.empty((), dtype=torch.int64).random_(generator=twin))

    @staticmethod
    def rewind(batches: Any, state: State) -> None:
        """Put a sampler that counts epochs where it was."""
        if state.sampler_epoch is not None and hasattr(
            sampler := getattr(batches, "sampler", batches), "set_epoch"
        ):
            sampler.set_epoch(state.sampler_epoch)

    @property
    def key(self) -> RngKey:
        """The key of the first batch that `start` gives."""
        return RngKey(self.state.seed, self.state.epoch, self._rank * _RANK_STRIDE + self._skipped)

    @property
    def remaining(self) -> int:
        """How many batches are to come, or 0 if the sampler does not say."""
        return max((self._length or 0) - self.state.batches, 0)

    def start(self) -> Iterator[Sequence[Any]]:
        """Start the sampler, and return the batches of indices that are still to come."""
        state = self.state
        if not self.is_resumed:
            self._record_start(state)
            return self._track_checksums(iter(self._batches), 0)
        checksum = 0
        with torch.random.fork_rng(devices=[]):
            _restore_generators(self._generators, state.generators)
            for batch in itertools.islice(upcoming := iter(self._batches), state.batches):
                checksum, self._skipped = _update_checksum(batch, checksum), self._skipped + len(batch)
        if state.rank == self._rank and checksum != state.checksum:
            raise ValueError(
                "The sampler does not repeat the order in which the state was saved, so samples would be repeated "
                "and missed. Build it as before, and let it draw from a torch.Generator or by set_epoch"
            )
        state.rank, state.checksum = self._rank, checksum
        return self._track_checksums(upcoming, checksum)

    def advance(self) -> None:
        """Record that the consumer has taken a batch, or the error in its place."""
        if not self._checksums:  # the sampler failed, or persistent workers have begun another epoch
            return
        self.state.batches += 1
        self.state.checksum = self._checksums.popleft()
        if self.state.batches == self._length:
            self.finish()

    def finish(self) -> None:
        if self.state.batches:
            self.state = State(epoch=self.state.epoch + 1)

    def snapshot(self) -> State:
        """Return the state to save. Between epochs, it has the generators as they now are."""
        if not self.state.batches:
            self._record_start(state := copy.copy(self.state))
            return state
        return self.state

    def _record_start(self, state: State) -> None:
        state.generators = [generator.get_state().numpy().tobytes().hex() for generator in self._generators]
        state.sampler_epoch = (
            getattr(self._sampler, "epoch", None) if hasattr(self._sampler, "set_epoch") else None
        )
        state.length, state.rank = self._length, self._rank

    def _track_checksums(self, batches: Iterator[Sequence[Any]], checksum: int) -> Iterator[Sequence[Any]]:
        for batch in batches:
            self._checksums.append(checksum := _update_checksum(batch, checksum))
            yield batch


def _find_length(batches: Any) -> int | None:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):
        return None


def _update_checksum(batch: Sequence[Any], checksum: int) -> int:
    if isinstance(batch, list) and batch and isinstance(batch[0], torch.Tensor):  # whose repr is slow
        with contextlib.suppress(TypeError):
            batch = [*map(operator.index, batch)]
    return zlib.crc32(repr(batch).encode(), checksum)


def _restore_generators(generators: Sequence[torch.Generator], states: Sequence[str]) -> None:
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
