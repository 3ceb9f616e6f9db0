"""Transforms that hold others."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field, WithJsonSchema

from feedline.batch.column import Column, image_sizes
from feedline.batch.context import BatchContext, Draws
from feedline.batch.lazy import Gather
from feedline.core.checks import whole_number
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, image_axes, is_image, resized
from feedline.ops.arguments import Finite, Fraction, meaning
from feedline.ops.branching import Branching, RoutedStep, Router
from feedline.ops.python import Lambda
from feedline.ops.step import Example, KeyAllocator, Operation, Specs, Step, StepId, infer_chain, run_chain
from feedline.ops.value import TakesP, name_of

MAX_NESTING = 32
STEP_SCHEMA = {"title": "a step"}

Steps: TypeAlias = Annotated[
    Sequence[Annotated[Any, WithJsonSchema(STEP_SCHEMA)]], meaning("a list of transforms or functions")
]


def as_operations(steps: Sequence[Any], owner: str) -> tuple[Operation, ...]:
    if not steps:
        raise ValueError(f"{owner}: the list of steps is empty. Give at least one")
    for index, step in enumerate(steps):
        if isinstance(step, type):
            raise ValueError(
                f"{owner}: item {index} is the class {step.__name__}. Write {step.__name__}(...)"
            )
        if not callable(step):
            hint = ". Wrap a list in T.Compose" * isinstance(step, list | tuple)
            raise TypeError(f"{owner}: item {index} must be a transform or a function, not {step!r}{hint}")
    return tuple(step if isinstance(step, Operation) else Lambda(step) for step in steps)


def bind_all(operations: Sequence[Operation], keys: KeyAllocator) -> tuple[Step, ...]:
    return tuple(step for operation in operations for step in operation._bind(keys))


class Container(Operation):
    transforms: Steps

    def _check(self) -> None:
        object.__setattr__(self, "transforms", as_operations(self.transforms, type(self).__name__))
        if self._depth() > MAX_NESTING:
            raise ValueError(
                f"{type(self).__name__}: containers nest over {MAX_NESTING} deep. Use a flat list"
            )

    def _depth(self) -> int:
        return 1 + max(step._depth() if isinstance(step, Container) else 0 for step in self.transforms)


class Compose(Container):
    """Apply steps in order. Several outputs of one are the inputs of the next."""

    @property
    def random(self) -> bool:
        return any(step.random for step in self.transforms)

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        return bind_all(self.transforms, keys)


class _Router(Container, Router):
    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        step_id = keys.allocate(self, name_of(self))
        branches = tuple(bind_all(branch, keys) for branch in self._branches())
        return [RoutedStep(step_id, self, branches, whole_batch=keys.whole_batch)]

    def _branches(self) -> Sequence[Sequence[Operation]]:
        return [[step] for step in self.transforms]


class RandomApply(_Router, TakesP):
    """With probability `prob` apply all the steps, and otherwise none."""

    prob: Fraction = 0.5

    def _branches(self) -> Sequence[Sequence[Operation]]:
        return [[], self.transforms]

    def _route(self, draws: Draws, epoch: int) -> list[Array]:
        return [draws.chance(self.prob)]


class RandomChoice(_Router, TakesP):
    """Apply one of the steps. They are equally likely, unless `weights` says otherwise."""

    weights: (
        Annotated[Sequence[Annotated[Finite, Field(ge=0)]], meaning("a list of numbers from 0")] | None
    ) = None

    _aliases: ClassVar[Mapping[str, str]] = {"p": "weights"}

    def _check(self) -> None:
        super()._check()
        if self.weights is not None and (len(self.weights) != len(self.transforms) or not any(self.weights)):
            raise ValueError(
                f"RandomChoice: weights must have a number for each of the {len(self.transforms)} steps, "
                f"not all 0: got {self.weights}"
            )

    def _route(self, draws: Draws, epoch: int) -> list[Array]:
        weights = np.array(self.weights or [1.0] * len(self.transforms))
        ends = np.cumsum(weights / weights.max())
        return [np.searchsorted(ends / ends[-1], draws.uniform(), side="right")]


class RandomOrder(_Router):
    """Apply every step once, in a random order."""

    _in_any_order = True

    def _route(self, draws: Draws, epoch: int) -> list[Array]:
        return list(np.argsort([draws.uniform() for _ in self.transforms], axis=0, kind="stable"))


def _in_order(given: Any) -> Any:
    """A dict or its items, as pairs of an epoch and one operation."""
    pairs = []
    for epoch, steps in dict(given).items():
        listed = steps if isinstance(steps, list | tuple) else [steps]
        pairs.append((whole_number("an epoch", epoch), as_operations(listed, "ByEpoch") if listed else ()))
    if not any(steps for _, steps in pairs):
        raise ValueError("it has no steps")
    return tuple(sorted(pairs, key=lambda pair: pair[0]))


class ByEpoch(Router):
    """Apply the steps of the latest key that is not past the Loader's epoch, as in `{0: strong, 90: weak}`."""

    schedule: Annotated[
        Any,
        BeforeValidator(_in_order),
        WithJsonSchema({"type": "array"}),
        meaning("a dict from the first epoch to a step or a list of them"),
    ]

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        step_id = keys.allocate(self, name_of(self))
        branches = [bind_all(steps, keys) for _, steps in self.schedule]
        before = [()] if self.schedule[0][0] else []
        return [RoutedStep(step_id, self, (*before, *branches), whole_batch=keys.whole_batch)]

    def _route(self, draws: Draws, epoch: int) -> list[Array]:
        return [np.full(len(draws), sum(0 < first <= epoch for first, _ in self.schedule))]


class KeepsGeometry(Compose):
    """Steps of your own that move no pixel, so that targets may stay as they are. The size is checked."""

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        steps = bind_all(self.transforms, keys)
        return [SizeKeepingStep(StepId(0, steps[-1].id.title), self, (steps,))]


def keeps_geometry(step: Callable[..., Any] | Sequence[Callable[..., Any]]) -> Operation:
    """Declare that a step of your own leaves every pixel where it is, as changes of colour and blurs do."""
    return KeepsGeometry(listed(step, "keeps_geometry"))


@dataclass(frozen=True)
class SizeKeepingStep(Branching):
    @property
    def random(self) -> bool:
        return any(step.random for step in self.branches[0])

    def gives_user_objects(self, given_foreign: bool) -> bool:
        return functools.reduce(
            lambda foreign, step: step.gives_user_objects(foreign), self.branches[0], given_foreign
        )

    def infer(self, inputs: Specs, example: Example) -> Self:
        steps = tuple(infer_chain(self.branches[0], inputs, example))
        if len(inputs) != len(steps[-1].outputs) or not all(map(is_image, inputs + steps[-1].outputs)):
            raise DataError(
                f"{self.id.title}: a step that keeps geometry gives one image for each that it takes"
            )
        pairs = zip(inputs, steps[-1].outputs, strict=True)
        outputs = tuple(resized(made, *image_axes(given)[:2]) for given, made in pairs)
        return replace(self, branches=(steps,), inputs=inputs, outputs=outputs)

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        with context.error_context(self.id.title):
            before = [image_sizes(column) for column in columns]
            results = run_chain(self.chains[0], columns, context)
            for old, new in zip(before, map(image_sizes, results), strict=True):
                for row in np.flatnonzero((old != new).any(axis=1)).tolist():
                    sizes = ("x".join(map(str, each[row])) for each in (old, new))
                    raise RowError(
                        row, "it must keep the size, as there are targets, but made {} into {}".format(*sizes)
                    )
        return results


Mappable: TypeAlias = Callable[..., Any] | Sequence[Callable[..., Any]]


def listed(operations: Mappable, owner: str) -> tuple[Operation, ...]:
    """One step or a list of them, as `map` and `batch_ops` take."""
    return as_operations(operations if isinstance(operations, list | tuple) else [operations], owner)


class Views(Container):
    """Run each list of steps on the same input, with its own draws. `output_columns` names the results."""

    def _check(self) -> None:
        views = [
            Compose(as_operations(view, "Views")) if isinstance(view, tuple) else view
            for view in self.transforms
        ]
        object.__setattr__(self, "transforms", views)
        super()._check()

    @property
    def random(self) -> bool:
        return any(view.random for view in self.transforms)

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        step_id = keys.allocate(self, name_of(self))
        return [_ViewsStep(step_id, self, tuple(bind_all([view], keys) for view in self.transforms))]


@dataclass(frozen=True)
class _ViewsStep(Branching):
    @property
    def random(self) -> bool:
        return any(step.random for branch in self.branches for step in branch)

    def infer(self, inputs: Specs, example: Example) -> Self:
        branches = tuple(tuple(infer_chain(branch, inputs, example)) for branch in self.branches)
        outputs = tuple(spec for branch in branches for spec in branch[-1].outputs)
        return replace(self, branches=branches, inputs=inputs, outputs=outputs)

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        with context.error_context(self.id.title):
            shared = [replace(_read_once(column, context), owned=False) for column in columns]
        outputs = [output for chain in self.chains for output in run_chain(chain, shared, context)]
        with context.error_context(self.id.title):
            return [output.to_numpy() for output in outputs]


def _read_once(column: Column, context: BatchContext) -> Column:
    """Files are read here, for all the views. Rows in memory can stay where they are."""
    return (
        column if isinstance(column.values, Gather) or column.user_objects else column.load(context.buffers)
    )
