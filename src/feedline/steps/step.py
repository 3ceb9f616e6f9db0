"""Steps: transforms bound to their place in a pipeline, which gives each its name and its draws."""

import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

from feedline.batch.column import Column
from feedline.batch.samples import Samples
from feedline.core.keys import key_of
from feedline.core.spec import Spec, loose

Specs: TypeAlias = tuple[Spec, ...]
Example: TypeAlias = Callable[[], tuple[Sequence[Column], Samples]]
"""Reads the first sample. It is called only when a user's step leaves no other way to learn a spec."""


@dataclass(frozen=True)
class Place:
    key: int
    """Keys the step's draws."""
    title: str
    """Names the step in messages."""


@dataclass
class Binder:
    """Counts steps, depth first. A key depends only on earlier steps of the same name and column."""

    column: str | None = None
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    whole_batch: bool = False
    """The steps are a Loader's `batch_ops`."""

    def place(self, operation: object, name: str) -> Place:
        counted = name, self.column or "image"
        key = key_of("step", *counted, self.counts[counted])
        self.counts[counted] += 1
        if self.column is None:
            return Place(key, repr(operation))
        return Place(key, f"step {self.counts.total()}, {operation!r} on {self.column!r}")


class Stage(ABC):
    """What a plan runs: one step, or several that the planner has joined."""

    @abstractmethod
    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]: ...

    @abstractmethod
    def explain(self) -> list[str]:
        """Lines for `Loader.explain`. The first also names the stage in `Loader.stats`."""

    @property
    def runs_python(self) -> bool:
        """Whether it calls users' code, which is given one batch at a time."""
        return False

    def gives_foreign(self, given_foreign: bool) -> bool:
        """Whether it gives `Column.foreign` values. That may not depend on which samples share a batch."""
        return False

    @property
    @abstractmethod
    def results(self) -> list[Specs]:
        """What it holds for a whole batch on the way, and last what it gives."""

    @functools.cached_property
    def heading(self) -> str:
        return self.explain()[0]


@dataclass(frozen=True)
class Step(Stage):
    place: Place
    inputs: Specs = field(default=(), kw_only=True)
    outputs: Specs = field(default=(), kw_only=True)
    """Both are empty in a direct call, where specs are not inferred."""

    @abstractmethod
    def infer(self, inputs: Specs, example: Example) -> Self:
        """This step with its specs filled in, or a `DataError` if it cannot take the inputs."""

    @property
    @abstractmethod
    def random(self) -> bool: ...

    @property
    def results(self) -> list[Specs]:
        return [self.outputs]

    @property
    def uses_index(self) -> bool:
        return False

    def within(self) -> Iterator["Step"]:
        """This step, and every one that it holds."""
        yield self

    def loosened(self) -> Self:
        """This step, counting on no length."""
        return replace(self, inputs=tuple(map(loose, self.inputs)), outputs=tuple(map(loose, self.outputs)))


def infer_chain(steps: Sequence[Step], inputs: Specs, example: Example) -> list[Step]:
    inferred = []
    for step in steps:
        inferred.append(step.infer(inputs, example))
        inputs, example = inferred[-1].outputs, _after(step, example)
    return inferred


def _after(step: Step, example: Example) -> Example:
    @functools.cache
    def advanced() -> tuple[Sequence[Column], Samples]:
        columns, samples = example()
        return run_chain([step], columns, samples), samples

    return advanced


def run_chain(stages: Sequence[Stage], columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
    for stage in stages:
        with samples.timing(stage.heading):
            columns = stage.run(columns, samples)
    return columns
