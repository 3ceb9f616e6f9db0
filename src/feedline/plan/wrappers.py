"""Sources made of other sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from feedline.batch.column import Column, merge
from feedline.batch.deferred import take
from feedline.batch.samples import Samples
from feedline.core.spec import Array, Spec
from feedline.plan.source import Options, Reader, Source
from feedline.steps.step import Step


class Selected(Source):
    """Some rows of a source, in any order."""

    def __init__(self, source: Source, indices: Array) -> None:
        if isinstance(source, Selected):
            indices, source = source.indices[indices], source.source
        self.source: Source = source
        self.indices: Array = indices
        self.columns = source.columns

    def __len__(self) -> int:
        return len(self.indices)

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        return _SelectedReader(self.source.reader(names, options), self.indices)

    def origin(self, index: int) -> str | None:
        return self.source.origin(int(self.indices[index]))

    @property
    def runs_python(self) -> bool:
        return self.source.runs_python

    def recipe(self) -> object:
        return "select", self.source.recipe(), self.indices

    def random_step(self) -> Step | None:
        return self.source.random_step()


@dataclass(frozen=True)
class _SelectedReader:
    inner: Reader
    indices: Array

    def __call__(self, samples: Samples) -> dict[str, Column]:
        return self.inner(samples.at(take(self.indices, samples.indices)))

    def explain(self) -> list[str]:
        return self.inner.explain()


class Concatenated(Source):
    """The rows of one source, then those of the next. `columns` covers them all."""

    def __init__(self, sources: Sequence[Source], columns: Mapping[str, Spec]) -> None:
        self.parts: list[Source] = [
            part for each in sources for part in (each.parts if isinstance(each, Concatenated) else [each])
        ]
        self.starts = np.cumsum([0, *map(len, self.parts)])
        self.columns = columns

    def __len__(self) -> int:
        return int(self.starts[-1])

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        return _ConcatenatedReader([part.reader(names, options) for part in self.parts], self.starts, names)

    def origin(self, index: int) -> str | None:
        owner = np.searchsorted(self.starts, index, side="right") - 1
        return self.parts[owner].origin(index - int(self.starts[owner]))

    @property
    def runs_python(self) -> bool:
        return any(part.runs_python for part in self.parts)

    def recipe(self) -> object:
        return "concat", *(part.recipe() for part in self.parts)

    def random_step(self) -> Step | None:
        return next(filter(None, (part.random_step() for part in self.parts)), None)


@dataclass(frozen=True)
class _ConcatenatedReader:
    parts: Sequence[Reader]
    starts: Array
    names: Sequence[str]

    def __call__(self, samples: Samples) -> dict[str, Column]:
        owners = np.searchsorted(self.starts, samples.indices, side="right") - 1
        pieces = []
        for owner in sorted(set(owners.tolist())):
            rows = np.flatnonzero(owners == owner)
            chosen = samples.take(rows)
            pieces.append((rows, self.parts[owner](chosen.at(chosen.indices - self.starts[owner]))))
        with samples.blaming():
            return {
                name: merge([(rows, columns[name]) for rows, columns in pieces], samples.buffers).adopted()
                for name in self.names
            }

    def explain(self) -> list[str]:
        lines = ["concat:"]
        for first, *rest in filter(None, (part.explain() for part in self.parts)):
            lines += [f"  - {first}", *(f"    {line}" for line in rest)]
        return lines


class Joined(Source):
    """The columns of two sources of one length, which have no name in common."""

    def __init__(self, left: Source, right: Source) -> None:
        self.sides = left, right
        self.columns = {**left.columns, **right.columns}

    def __len__(self) -> int:
        return len(self.sides[0])

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        wanted = [(side, [name for name in names if name in side.columns]) for side in self.sides]
        return _JoinedReader([side.reader(its_names, options) for side, its_names in wanted if its_names])

    def origin(self, index: int) -> str | None:
        return self.sides[0].origin(index)

    @property
    def runs_python(self) -> bool:
        return any(side.runs_python for side in self.sides)

    def recipe(self) -> object:
        return "join", *(side.recipe() for side in self.sides)

    def random_step(self) -> Step | None:
        return next(filter(None, (side.random_step() for side in self.sides)), None)


@dataclass(frozen=True)
class _JoinedReader:
    sides: Sequence[Reader]

    def __call__(self, samples: Samples) -> dict[str, Column]:
        return {name: column for side in self.sides for name, column in side(samples).items()}

    def explain(self) -> list[str]:
        return [line for side in self.sides for line in side.explain()]
