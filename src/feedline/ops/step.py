"""Operations, and the steps that they become at their place in a pipeline, which gives each its draws."""

import functools
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NoReturn, Self, TypeAlias

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext, fresh_seed, hash_key
from feedline.batch.user_values import as_sample, is_pil, is_tensor, layout_of
from feedline.core.checks import whole_number
from feedline.core.errors import DataError
from feedline.core.spec import Layout, Spec, loose
from feedline.ops.value import Value

Specs: TypeAlias = tuple[Spec, ...]
Example: TypeAlias = Callable[[], tuple[Sequence[Column], BatchContext]]
"""Reads the first sample. It is called only when a user's step leaves no other way to learn a spec."""


@dataclass(frozen=True)
class StepId:
    key: int
    """Keys the step's draws."""
    title: str
    """Names the step in messages."""


@dataclass
class KeyAllocator:
    """Counts steps, depth first. A key depends only on earlier steps of the same name and column."""

    column: str | None = None
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    whole_batch: bool = False
    """The steps are a Loader's `batch_ops`."""
    given_batch: bool = False
    """The steps are called directly, on a batch of tensors."""

    def allocate(self, operation: object, name: str) -> StepId:
        counted = name, self.column or "image"
        key = hash_key("step", *counted, self.counts[counted])
        self.counts[counted] += 1
        if self.column is None:
            return StepId(key, repr(operation))
        return StepId(key, f"step {self.counts.total()}, {operation!r} on {self.column!r}")


class Operation(Value, ABC):
    """What can be mapped, called and saved. Containers and users' functions share this with `Transform`."""

    @property
    @abstractmethod
    def random(self) -> bool:
        """Whether the same input can give different outputs."""

    @abstractmethod
    def _bind(self, keys: KeyAllocator) -> Sequence["Step"]:
        """The steps that run this at one place in a pipeline."""

    def __call__(self, *inputs: Any, seed: int | None = None) -> Any:
        """Transform one sample. Draws are fresh unless `seed` fixes them. Tensors give tensors."""
        if not inputs:
            raise DataError(f"{self!r} was called with no input. Pass it an array or an image")
        context = BatchContext.alone(fresh_seed() if seed is None else whole_number("seed", seed))
        if sys.modules.get("torch"):
            from feedline.ops.tensor_calls import called

            results = called(self, inputs, context)
        else:
            results = called_on_columns(self._bind(KeyAllocator()), inputs, context, [None] * len(inputs))
        return results if len(results) > 1 else results[0]

    def to_json(self) -> str:
        """The text from which `T.from_json` makes an equal transform."""
        from feedline.interop.transform_json import to_json

        return to_json(self)


class Stage(ABC):
    """What a plan runs: one step, or several that the planner has joined."""

    holds_gil = False
    """Whether it runs Python for each sample, which threads cannot share out."""

    @abstractmethod
    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]: ...

    @abstractmethod
    def explain(self) -> list[str]:
        """Lines for `Loader.explain`. The first also names the stage in `Loader.stats`."""

    @property
    def runs_python(self) -> bool:
        """Whether it calls users' code, which is given one batch at a time."""
        return False

    def gives_user_objects(self, given_foreign: bool) -> bool:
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
    id: StepId
    inputs: Specs = field(default=(), kw_only=True)
    outputs: Specs = field(default=(), kw_only=True)
    """Both are empty in a direct call, where specs are not inferred."""
    op: Value
    chief_input: ClassVar[int] = 0
    """Which of several inputs its outputs are traced back to."""

    @property
    def built_in(self) -> bool:
        """Whether `op` is one of our own transforms, and so does just what its kind says."""
        return False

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


def no_example() -> NoReturn:
    """The `Example` for built-in steps, which know their specs."""
    raise AssertionError("a built-in step asked for an example")


def infer_chain(steps: Sequence[Step], inputs: Specs, example: Example) -> list[Step]:
    inferred = []
    for step in steps:
        inferred.append(step.infer(inputs, example))
        inputs, example = inferred[-1].outputs, _after(inferred[-1], example)
    return inferred


def _after(step: Step, example: Example) -> Example:
    @functools.cache
    def advanced() -> tuple[Sequence[Column], BatchContext]:
        columns, context = example()
        return run_chain([step], columns, context), context

    return advanced


def run_chain(stages: Sequence[Stage], columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
    for stage in stages:
        with context.timing(stage.heading, stage.holds_gil):
            columns = stage.run(columns, context)
    return columns


def called_on_columns(
    steps: Sequence[Step], inputs: Sequence[Any], context: BatchContext, layouts: Sequence[Layout | None]
) -> tuple[Any, ...]:
    """A direct call in which each input is a column. A layout that is None is guessed."""
    given = [value if is_pil(value) or is_tensor(value) else as_sample(value) for value in inputs]
    columns = [
        Column([value], layout or layout_of(value), user_objects=True)
        for value, layout in zip(given, layouts, strict=True)
    ]
    return tuple(_only_sample(column, context) for column in run_chain(steps, columns, context))


def _only_sample(column: Column, context: BatchContext) -> Any:
    """The result of a direct call, in memory that the input does not share."""
    values: Any = column.values
    if column.asked_for:
        return values[0]
    with context.error_context():
        values = column.load(context.buffers).values
    return values[0] if isinstance(values[0], str | bytes) else np.array(values[0], order="C")
