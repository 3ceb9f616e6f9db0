"""Sources whose samples are made from several rows, or by steps that a container chooses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from feedline.batch.column import Column
from feedline.batch.draws import Draws
from feedline.batch.samples import Samples
from feedline.core.errors import SampleError
from feedline.core.spec import Array, ObjectsSpec, Spec
from feedline.plan.source import Lineage, Options, Reader, Source, describe_random
from feedline.plan.wrappers import Wrapper, listed_plans, read_by_owner
from feedline.steps.branching import RoutedStep
from feedline.steps.step import Step
from feedline.transforms.partners.base import Parties, PartnerStep

_MOST_REDRAWS = 16
_FIRST_POSITION = 2**62  # of partners, and so past any epoch


class Partnered(Wrapper):
    """A partner has a position of its own, hashed from its sample's. That gives it its row and all its draws.

    `scales` names the image and its targets, with how many times the image's size each is.
    """

    def __init__(self, source: Source, step: PartnerStep, scales: Mapping[str, int]) -> None:
        super().__init__(source)
        self.step, self.scales = step, scales
        self.columns = {
            **source.columns,
            **step.op._specs({name: source.columns[name] for name in scales}, scales),
        }

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        if not (joined := [name for name in names if name in self.scales]):
            return self.source.reader(names, options)
        if self.step.op._looks_at_objects:
            joined += [name for name in self.scales if isinstance(self.columns[name], ObjectsSpec)]
        inner = self.source.reader([*dict.fromkeys([*names, *joined])], replace(options, exact=True))
        return _PartneredReader(self, inner, names, joined)

    def steps_on(self, name: str) -> tuple[Step, ...]:
        """Its own, if that makes the column anew."""
        if name not in self.scales:
            return ()
        return (replace(self.step, inputs=(self.source.columns[name],), outputs=(self.columns[name],)),)

    def lineage(self, name: str, row: int) -> Lineage:
        earlier = self.source.lineage(name, row)
        return earlier._replace(steps=earlier.steps + self.steps_on(name))

    def find_random(self) -> str:
        return describe_random(self.step)


@dataclass(frozen=True)
class _PartneredReader:
    source: Partnered
    inner: Reader
    names: Sequence[str]
    joined: Sequence[str]

    def __call__(self, samples: Samples) -> dict[str, Column]:
        step = self.source.step
        with samples.timing(step.heading):
            draws = samples.draws(step.place.key)
            taken, drawn = step.op._draw(draws)
            others = [_FIRST_POSITION + draws.integers(0, 2**53) for _ in range(taken.shape[1] - 1)]
            positions, (owners, seats) = np.column_stack([samples.positions, *others])[taken], taken.nonzero()
            parties = Parties(owners, np.flatnonzero(seats == 0), drawn[taken])
            if step.op._first:
                choices = samples.choices.setdefault(step.place.key, {})
                choices.update(zip(positions.tolist(), parties.drawn, strict=True))
            columns = self._read(samples, parties, positions)
            with samples.blaming(step.place.title):
                joined = {name: columns[name] for name in self.joined}
                made = step.op._joined(joined, self.source.scales, parties, samples.buffers)
            return {
                name: made[name] if name in made else columns[name].take(parties.firsts)
                for name in self.names
            }

    def _read(self, samples: Samples, parties: Parties, positions: Array) -> dict[str, Column]:
        redraws, offsets = np.zeros_like(positions), (samples.rows - samples.indices)[parties.owners]
        near = None if samples.neighbours is None else samples.neighbours[parties.owners]
        while True:
            draws = Draws(0, positions + redraws)
            if near is None and samples.eligible is not None:
                first, stop = np.searchsorted(samples.eligible, [offsets, offsets + len(self.source)])
                indices = samples.eligible[first + draws.integers(0, stop - first)] - offsets
            elif near is None:
                indices = draws.integers(0, len(self.source))
            else:
                indices = near[np.arange(len(near)), draws.integers(1, near.shape[1])]
            indices[parties.firsts] = samples.indices
            party = replace(
                samples, rows=indices + offsets, indices=indices, positions=positions, neighbours=near
            )
            if near is not None:
                near[:, 0] = indices
            try:
                with party.blaming():
                    return {name: each.adopted() for name, each in self.inner(party).items()}
            except SampleError as error:
                bad = positions == error.position
                if not bad.any() or bad[parties.firsts].any():
                    raise
                if not samples.skips or redraws[bad].max() == _MOST_REDRAWS:
                    owner = int(parties.owners[bad][0])
                    raise samples.error(
                        owner, f"its partner is bad: {error}", self.source.step.place.title
                    ) from error.__cause__
                redraws[bad] += 1

    def explain(self) -> list[str]:
        return [*self.inner.explain(), *self.source.step.explain()]


class Routed(Wrapper):
    """A container that holds a step with partners. Each branch is a source of the same rows."""

    def __init__(self, step: RoutedStep, branches: Sequence[Source], columns: Mapping[str, Spec]) -> None:
        super().__init__(*branches)
        self.step, self.columns = step, columns

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        return _RoutedReader(self.step, [branch.reader(names, options) for branch in self.children], names)

    def lineage(self, name: str, row: int) -> Lineage:
        """By way of a branch that takes partners."""
        return next(filter(step_with_partners, self.children), self.source).lineage(name, row)

    def find_random(self) -> str:
        return describe_random(self.step)


@dataclass(frozen=True)
class _RoutedReader:
    step: RoutedStep
    branches: Sequence[Reader]
    names: Sequence[str]

    def __call__(self, samples: Samples) -> dict[str, Column]:
        (owners,) = self.step.op._route(samples.draws(self.step.place.key), samples.epoch)
        return read_by_owner(self.branches, owners.astype(np.int64), samples, self.names)

    def explain(self) -> list[str]:
        return listed_plans(type(self.step.op).__name__, self.branches)


def step_with_partners(source: Source) -> Step | None:
    if isinstance(source, Partnered):
        return source.step
    return next(filter(None, map(step_with_partners, source.children)), None)
