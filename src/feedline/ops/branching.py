"""Running random containers: split the batch by branch, run each part as a batch, and join the parts."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from feedline.batch.column import Column, merge_columns
from feedline.batch.context import BatchContext, Draws
from feedline.core.errors import DataError
from feedline.core.spec import Array, unify_specs
from feedline.ops.step import Example, Operation, Specs, Stage, Step, infer_chain, run_chain


class Router(Operation):
    """A container that sends each sample through branches that are drawn for it."""

    _in_any_order: ClassVar[bool] = False

    @property
    def random(self) -> bool:
        return True

    @abstractmethod
    def _route(self, draws: Draws, epoch: int) -> list[Array]:
        """Return, for each round, the branch that every sample takes."""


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
        """The stages of each branch: as planned, or else its steps."""
        return self.planned or self.branches

    @property
    def results(self) -> list[Specs]:
        return [*(specs for chain in self.chains for stage in chain for specs in stage.results), self.outputs]

    def iter_steps(self) -> Iterator[Step]:
        yield self
        yield from (inner for branch in self.branches for step in branch for inner in step.iter_steps())

    def loosen(self) -> Self:
        branches = tuple(tuple(step.loosen() for step in branch) for branch in self.branches)
        return replace(super().loosen(), branches=branches)

    def plan_branches(self, rewrite: Callable[[Sequence[Step]], Sequence[Stage]]) -> Self:
        """Return this step with each branch planned by `rewrite`."""
        return replace(self, planned=tuple(map(rewrite, self.branches)))

    def explain(self) -> list[str]:
        lines = [f"{type(self.op).__name__}:"]
        for chain in filter(None, self.chains):
            first, *rest = [line for stage in chain for line in stage.explain()]
            lines += [f"  - {first}", *(f"    {line}" for line in rest)]
        return lines


@dataclass(frozen=True)
class RoutedStep(Branching):
    """A `Router` at its place in a pipeline. With `whole_batch`, all samples take the first one's branch."""

    op: Router
    whole_batch: bool = field(kw_only=True)

    @property
    def random(self) -> bool:
        return True

    @property
    def repeats(self) -> bool:
        return self.op._in_any_order

    def gives_user_objects(self, given_user_objects: bool) -> bool:
        return all(
            functools.reduce(
                lambda has_objects, step: step.gives_user_objects(has_objects), branch, given_user_objects
            )
            for branch in self.branches
        )

    def infer(self, inputs: Specs, example: Example) -> Self:
        if self.repeats:
            return self._infer_any_order(inputs, example)
        branches = tuple(tuple(infer_chain(branch, inputs, example)) for branch in self.branches)
        outputs = functools.reduce(
            self._cover_specs,
            (branch_steps[-1].outputs if branch_steps else inputs for branch_steps in branches),
        )
        return replace(self, branches=branches, inputs=inputs, outputs=outputs)

    def _infer_any_order(self, inputs: Specs, example: Example) -> Self:
        """Infer specs from two orders, which stand for all. Unless every step keeps the shape, lengths stay open."""
        forward, backward = (
            infer_chain([step for branch in order for step in branch], inputs, example)
            for order in (self.branches, self.branches[::-1])
        )
        outputs = self._cover_specs(forward[-1].outputs, backward[-1].outputs)
        if len(self.branches) > 1 and any(step.outputs != inputs for step in forward + backward):
            forward = [step.loosen() for step in forward]
            outputs = forward[-1].outputs
        steps = iter(forward)
        branches = tuple(tuple(next(steps) for _ in branch) for branch in self.branches)
        return replace(self, branches=branches, inputs=inputs, outputs=outputs)

    def _cover_specs(self, first: Specs, second: Specs) -> Specs:
        """Return specs that cover the outputs of two branches, or raise if those cannot share a batch."""
        covering = tuple(spec for pair in zip(first, second, strict=False) if (spec := unify_specs(*pair)))
        if len(covering) < max(len(first), len(second)):
            first_text, second_text = (" and ".join(map(str, specs)) for specs in (first, second))
            raise DataError(
                f"{self.id.title}: some samples would become {first_text} and others {second_text}, which cannot share "
                "a batch. Move the step that changes the dtype or layout out of the container"
            )
        return covering

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        keeps_user_objects = self.gives_user_objects(all(column.user_objects for column in columns))
        rounds = self.op._route(context.draws(self.id.key), context.epoch)
        if self.whole_batch:
            rounds = [np.full_like(choices, choices[0]) for choices in rounds]
        for joined_rounds in (
            [[one_round] for one_round in rounds] if self._can_join_between_rounds else [rounds]
        ):
            columns = self._run_rounds(joined_rounds, columns, context)
        with context.error_context(self.id.title):
            return columns if keeps_user_objects else [column.to_numpy() for column in columns]

    @functools.cached_property
    def _can_join_between_rounds(self) -> bool:
        """Whether samples that have had different steps can share a batch, which keeps batches large."""
        return bool(self.inputs) and not any(
            step.gives_user_objects(True) or step.loosen().inputs != step.loosen().outputs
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
                branch_context = context.take(rows)
                outputs = run_chain(chain, [column.take(rows) for column in columns], branch_context)
                if later:
                    outputs = self._run_rounds(
                        [round_choices[rows] for round_choices in later], outputs, branch_context
                    )
                pieces.append([(rows, output) for output in outputs])
        with context.error_context(self.id.title):
            return [merge_columns(parts, context.buffers) for parts in zip(*pieces, strict=True)]
