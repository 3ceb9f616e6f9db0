"""Making the batches and samples of a user's dataset on our fast path."""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np

from feedline.core.errors import DataError, warn
from feedline.core.interrupts import Restarting, uninterrupted
from feedline.core.spec import Array, ObjectsSpec, is_fixed, is_text
from feedline.dataset.dataset import Dataset
from feedline.interop.delivery import each_array
from feedline.interop.torch.tensors import as_tensor
from feedline.loader import arguments
from feedline.loader.loader import Loader
from feedline.loader.prefetch import run_ahead
from feedline.loader.work import Job, Result
from feedline.plan.program import Batch
from feedline.switch.datasets import Part, holds_rows_out, parts_of
from feedline.switch.forms import Form, NotTranslatedError
from feedline.switch.sources import Ours

RANK_STRIDE = 2**40
"""Ranks often share torch's seed, so each has positions of its own."""


class Turn(NamedTuple):
    """What decides the draws of a batch."""

    seed: int
    epoch: int
    position: int


@dataclass(frozen=True)
class Needs:
    """What a loader asks of the engine."""

    batch_size: int
    threads: int
    stacks: bool
    """Whether torch's default would collate the samples, so that they may be made as a batch."""
    lasts: bool
    """Whether it lives for more than one epoch, so that a seek index pays."""


class Engine:
    def __init__(self, parts: Sequence[Part], needs: Needs) -> None:
        self.parts, self._threads = parts, needs.threads
        self._is_ours = isinstance(parts[0].source, Ours)
        self._starts = np.cumsum([0, *(len(part.source) for part in parts)])
        dataset = functools.reduce(Dataset.concat, map(_opened, parts))
        self._columns = dataset.columns
        self.has_objects = any(isinstance(spec, ObjectsSpec) for spec in self._columns.values())
        self.runs_python = dataset._pipeline.runs_python or any(
            part.rest or part.target_transform for part in parts
        )
        self.stacks = needs.stacks and (self._is_ours or all(map(_gives_numbers, parts)))
        ragged = [name for name, spec in self._columns.items() if not (is_fixed(spec) or is_text(spec))]
        self._loader = Loader(
            dataset,
            needs.batch_size,
            workers=needs.threads,
            collate=None if self.stacks else dict.fromkeys(ragged, "list"),
            seek_index=needs.lasts,
            rank=0,
            world_size=1,
        )

    def explain(self) -> list[str]:
        left = [f"unchanged, with the steps after it: {part.reason}" for part in self.parts if part.reason]
        left += ["unchanged: target_transform"] * any(part.target_transform for part in self.parts)
        return [*self._loader._work.program.explain(), *dict.fromkeys(left)]

    def ahead(
        self, turn: Turn, batches: Iterator[Array], rows: Array, count: int, staged: Callable[[Any], Any]
    ) -> Iterator[tuple[Any, Array]]:
        """From threads, a batch for each array of indices into `rows`, with those indices.

        Batches are `staged` if the engine `stacks`. An error takes its batch's place.
        """
        loader = self._loader
        drawn: dict[int, tuple[int, Array]] = {}
        """By number, the position and indices of each batch that the sampler has given and the loop has not had."""
        numbers, next_position = itertools.count(), turn.position

        def is_drawn(number: int) -> bool:
            nonlocal next_position
            if number not in drawn:
                with uninterrupted():  # Ctrl-C would end a sampler that is a generator
                    for indices in islice(batches, loader._pace.batches):
                        drawn[next(numbers)] = next_position, indices
                        next_position += len(indices)
            return number in drawn

        def jobs(first: int) -> Iterator[Job]:
            while is_drawn(first):
                most = math.ceil(
                    max(min(loader._pace.batches, ((count or math.inf) - first) / self._threads), 1)
                )
                taken = [
                    rows.take(drawn[number][1]) for number in takewhile(is_drawn, range(first, first + most))
                ]
                yield _job(turn._replace(position=drawn[first][0]), taken)
                first += len(taken)

        def run(job: Job) -> Result:
            result = loader._work(job)
            made: list[Any] = [
                staged(self._stacked(each)) if self.stacks else each for each in result.batches
            ]
            if result.error:
                made.append(result.error)
                made += [run(job.only(later)).batches[0] for later in range(len(made), len(job.batches))]
            return replace(result, batches=made, skipped=[[] for _ in made], error=None)

        def start(first: int) -> Generator[tuple[Any, Array], None, None]:
            made = loader._stats.batches(run_ahead(run, jobs(first), self._threads, loader._pace))
            for number, batch in enumerate(made, first):
                drawn.pop(number - 1, None)
                loader._stats.announce()
                yield batch, drawn[number][1]

        return Restarting(start)

    def now(self, turn: Turn, rows: Array) -> Batch | Exception:
        """Made on this thread."""
        if (result := self._loader._work(_job(turn, [rows]))).error:
            return result.error
        (batch,) = self._loader._stats.unpacked(result)
        self._loader._stats.announce()
        return batch

    def after_error(self, error: Exception, dataset: Any, indices: Iterable[int]) -> list[Any]:
        """The dataset's own samples, or its own error, which is the one that a script catches."""
        if self._is_ours:
            raise error
        try:
            samples = [dataset[int(index)] for index in indices]
        except Exception as own:
            own.add_note(f"In feedline's words: {error}")
            raise
        warn(f"A batch ran unchanged, as it failed when fused: {error}")
        return samples

    def warm_up(self, rows: Array) -> None:
        """Load the kernels, so that processes which fork from this one need not. Any error will come again."""
        self._loader._work(_job(Turn(0, 0, 0), [rows]))

    def _stacked(self, batch: Batch) -> Any:
        tensors = {name: each_array(as_tensor, values) for name, values in batch.items()}
        return tensors if self._is_ours else [tensors["image"], tensors["label"]]

    def samples(self, batch: Batch, rows: Array) -> list[Any]:
        if self._is_ours:
            return arguments.samples_in(
                {name: each_array(as_tensor, each) for name, each in batch.items()}, None
            )
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        places = zip(owners.tolist(), (rows - self._starts[owners]).tolist(), strict=True)
        return [
            self._pair(sample, self.parts[owner], row)
            for sample, (owner, row) in zip(arguments.samples_in(batch, None), places, strict=True)
        ]

    def _pair(self, sample: dict[str, Any], part: Part, row: int) -> tuple[Any, Any]:
        if isinstance(objects := self._columns.get("objects"), ObjectsSpec):
            shape, is_planar = sample["image"].shape, self._columns["image"].layout == "CHW"
            sample |= {"size": shape[1:] if is_planar else shape[:2], "box_format": objects.box_format}
        image = part.translation.form.of(sample["image"])
        for step in part.rest:
            image = step(image)
        target = part.source.target(sample, row, part.translation)
        return image, part.target_transform(target) if part.target_transform else target


def _opened(part: Part) -> Dataset:
    dataset = part.source.opened(part.translation)
    return dataset.map(part.translation.steps) if part.translation.steps else dataset


def _gives_numbers(part: Part) -> bool:
    is_whole = not (part.rest or part.target_transform)
    return is_whole and part.source.has_labels and part.translation.form is not Form.PIL


def _job(turn: Turn, batches: Sequence[Array]) -> Job:
    ranges, position = [], turn.position
    for rows in batches:
        ranges.append(range(position, position := position + len(rows)))
    return Job(
        turn.seed,
        turn.epoch,
        tuple(ranges),
        tuple(each.start % RANK_STRIDE for each in ranges),
        tuple(batches),
    )


class Engines:
    """The engine for a dataset as it now is. The last ones are kept, with their buffers and seek indexes."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._made: dict[Needs, Engine | str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Engines, ()

    def rows_of(self, dataset: Any, batch_sampler: Any = None) -> Array:
        """Look at the dataset again, and give the engines' row for each of its indices."""
        parts, rows = parts_of(dataset)
        if len({isinstance(part.source, Ours) for part in parts}) > 1:
            raise NotTranslatedError("it joins feedline's datasets, which give dicts, with others")
        if not len(rows):
            raise NotTranslatedError("it is empty")
        if any(part.source.takes_partners for part in parts) and holds_rows_out(batch_sampler, len(rows)):
            raise ValueError(
                "The sampler leaves some rows out, but a step such as Mosaic takes partners from all rows, so those "
                "would leak in. Choose the rows with select before map"
            )
        if parts != self._parts:
            self._parts, self._made = parts, {}
        return rows

    def serving(self, needs: Needs) -> Engine:
        if needs not in self._made:
            try:
                self._made[needs] = Engine(self._parts, needs)
            except (NotTranslatedError, DataError, TypeError, ValueError) as error:
                if isinstance(self._parts[0].source, Ours):
                    raise
                self._made[needs] = str(error)
        if isinstance(engine := self._made[needs], str):
            raise NotTranslatedError(engine)
        return engine
