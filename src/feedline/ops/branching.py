"""Random containers at work: split the batch by branch, run each part as a batch, and join the parts."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from feedline.batch.column import Column, merge
from feedline.batch.context import BatchContext, Draws
from feedline.core.errors import DataError
from feedline.core.spec import Array, either
from feedline.ops.step import Example, Operation, Specs, Stage, Step, infer_chain, run_chain


class Router(Operation):
    """Sends each sample through branches of its own choosing."""

    _in_any_order: ClassVar[bool] = False

    @property
    def random(self) -> bool:
        return True

    @abstractmethod
    def _route(self, draws: Draws, epoch: int) -> list[Array]:
        """For each round, the branch that every sample takes."""


@dataclass(frozen=True)
class Branching(Step):
    """A step with chains of steps inside it, which the planner rewrites like any other."""

    branches: tuple[tuple[Step, ...], ...]
    planned: tuple[Sequence[Stage], ...] = field(default=(), kw_only=True)

    @property
    def runs_python(self) -> bool:
        return any(step.runs_python for branch in self.branches for step in branch)

    @property
    def uses_index(self) -> bool:
        return any(step.uses_index for branch in self.branches for step in branch)

    @property
    def repeats(self) -> bool:
        """Whether one branch may be given what another gave."""
        return False

    @property
    def chains(self) -> Sequence[Sequence[Stage]]:
        return self.planned or self.branches

    @property
    def results(self) -> list[Specs]:
        return [*(each for chain in self.chains for stage in chain for each in stage.results), self.outputs]

    def within(self) -> Iterator[Step]:
        yield self
        yield from (inner for branch in self.branches for step in branch for inner in step.within())

    def loosened(self) -> Self:
        branches = tuple(tuple(step.loosened() for step in branch) for branch in self.branches)
        return replace(super().loosened(), branches=branches)

    def rewritten(self, rewrite: Callable[[Sequence[Step]], Sequence[Stage]]) -> Self:
        return replace(self, planned=tuple(map(rewrite, self.branches)))

    def explain(self) -> list[str]:
        lines = [f"{type(self.op).__name__}:"]
        for chain in filter(None, self.chains):
            first, *rest = [line for stage in chain for line in stage.explain()]
            lines += [f"  - {first}", *(f"    {line}" for line in rest)]
        return lines


@dataclass(frozen=True)
class RoutedStep(Branching):
    op: Router
    whole_batch: bool = field(kw_only=True)

    @property
    def random(self) -> bool:
        return True

    @property
    def repeats(self) -> bool:
        return self.op._in_any_order

    def gives_user_objects(self, given_foreign: bool) -> bool:
        return all(
            functools.reduce(lambda foreign, step: step.gives_user_objects(foreign), branch, given_foreign)
            for branch in self.branches
        )

    def infer(self, inputs: Specs, example: Example) -> Self:
        if self.repeats:
            return self._infer_any_order(inputs, example)
        branches = tuple(tuple(infer_chain(branch, inputs, example)) for branch in self.branches)
        outputs = functools.reduce(self._either, (each[-1].outputs if each else inputs for each in branches))
        return replace(self, branches=branches, inputs=inputs, outputs=outputs)

    def _infer_any_order(self, inputs: Specs, example: Example) -> Self:
        """Two orders stand for all. Unless every step keeps the shape, none may count on a length."""
        forward, backward = (
            infer_chain([step for branch in order for step in branch], inputs, example)
            for order in (self.branches, self.branches[::-1])
        )
        outputs = self._either(forward[-1].outputs, backward[-1].outputs)
        if len(self.branches) > 1 and any(step.outputs != inputs for step in forward + backward):
            forward = [step.loosened() for step in forward]
            outputs = forward[-1].outputs
        steps = iter(forward)
        branches = tuple(tuple(next(steps) for _ in branch) for branch in self.branches)
        return replace(self, branches=branches, inputs=inputs, outputs=outputs)

    def _either(self, first: Specs, second: Specs) -> Specs:
        covering = tuple(spec for pair in zip(first, second, strict=False) if (spec := either(*pair)))
        if len(covering) < max(len(first), len(second)):
            one, other = (" and ".join(map(str, specs)) for specs in (first, second))
            raise DataError(
                f"{self.id.title}: some samples would become {one} and others {other}, which cannot share "
                "a batch. Move the step that changes the dtype or layout out of the container"
            )
        return covering

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        stays_foreign = self.gives_user_objects(all(column.user_objects for column in columns))
        rounds = self.op._route(context.draws(self.id.key), context.epoch)
        if self.whole_batch:
            rounds = [np.full_like(choices, choices[0]) for choices in rounds]
        for some_rounds in [[each] for each in rounds] if self._joins_between_rounds else [rounds]:
            columns = self._run_rounds(some_rounds, columns, context)
        with context.error_context(self.id.title):
            return columns if stays_foreign else [column.to_numpy() for column in columns]

    @functools.cached_property
    def _joins_between_rounds(self) -> bool:
        """Whether samples that have had different steps can share a batch, which keeps batches large."""
        return bool(self.inputs) and not any(
            step.gives_user_objects(True) or step.loosened().inputs != step.loosened().outputs
            for branch in self.branches
            for step in branch
        )

    def _run_rounds(
        self, rounds: list[Array], columns: Sequence[Column], context: BatchContext
    ) -> Sequence[Column]:
        choices, *later = rounds
        pieces = []
        for number, chain in enumerate(self.chains):
            if len(rows := np.flatnonzero(choices == number)):
                chosen = context.take(rows)
                outputs = run_chain(chain, [column.take(rows) for column in columns], chosen)
                if later:
                    outputs = self._run_rounds([each[rows] for each in later], outputs, chosen)
                pieces.append([(rows, output) for output in outputs])
        with context.error_context(self.id.title):
            return [merge(parts, context.buffers) for parts in zip(*pieces, strict=True)]
