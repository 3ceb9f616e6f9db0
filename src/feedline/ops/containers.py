"""Transforms that hold other transforms, such as `Compose` and `RandomApply`."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field, WithJsonSchema

from feedline.batch.column import Column, image_sizes
from feedline.batch.context import BatchContext, Draws
from feedline.batch.lazy import Gather
from feedline.core.checks import require_int
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, image_axes, is_image, resize_spec
from feedline.ops.arguments import Finite, Fraction, must_be
from feedline.ops.branching import Branching, RoutedStep, Router
from feedline.ops.python import Lambda
from feedline.ops.step import Example, KeyAllocator, Operation, Specs, Step, StepId, infer_chain, run_chain
from feedline.ops.value import TakesP, get_op_name

_MAX_NESTING = 32
STEP_SCHEMA = {"title": "a step"}
"""Marks where the JSON Schema of a container refers to that of any transform."""

Mappable: TypeAlias = Callable[..., Any] | Sequence[Callable[..., Any]]
"""One transform or function, or a list of them, as `map` and `batch_ops` take."""
Steps: TypeAlias = Annotated[
    Sequence[Annotated[Any, WithJsonSchema(STEP_SCHEMA)]], must_be("a list of transforms or functions")
]


def as_operations(steps: Mappable, owner: str) -> tuple[Operation, ...]:
    """Check one step or a list of them, and wrap each plain function in a `Lambda`. Errors name the `owner`."""
    items: Sequence[Any] = steps if isinstance(steps, list | tuple) else [steps]
    if not items:
        raise ValueError(f"{owner}: the list of steps is empty. Give at least one")
    for index, step in enumerate(items):
        if isinstance(step, type):
            raise ValueError(
                f"{owner}: item {index} is the class {step.__name__}. Write {step.__name__}(...)"
            )
        if not callable(step):
            hint = ". Wrap a list in T.Compose" if isinstance(step, list | tuple) else ""
            raise TypeError(f"{owner}: item {index} must be a transform or a function, not {step!r}{hint}")
    return tuple(map(_as_operation, items))


def _as_operation(step: Callable[..., Any]) -> Operation:
    if isinstance(step, Operation):
        return step
    if any(cls.__module__.startswith("albumentations.core.") for cls in type(step).__mro__):
        return Operation._from_albumentations(step)
    return Lambda(step)


def bind_all(operations: Sequence[Operation], keys: KeyAllocator) -> tuple[Step, ...]:
    """Return the steps that run these operations in order."""
    return tuple(step for operation in operations for step in operation._bind(keys))


class _Container(Operation):
    transforms: Steps

    @property
    def random(self) -> bool:
        return any(step.random for step in self.transforms)

    def _check(self) -> None:
        object.__setattr__(self, "transforms", as_operations([*self.transforms], type(self).__name__))
        if self._measure_depth() > _MAX_NESTING:
            raise ValueError(
                f"{type(self).__name__}: containers nest over {_MAX_NESTING} deep. Use a flat list"
            )

    def _measure_depth(self) -> int:
        return 1 + max(
            step._measure_depth() if isinstance(step, _Container) else 0 for step in self.transforms
        )


class Compose(_Container):
    """Apply steps in order. If one has several outputs, they are the inputs of the next.

    Args:
        transforms: A list of one or more transforms or functions.

    Examples:
        >>> import numpy as np
        >>> from feedline import transforms as T
        >>> steps = T.Compose([T.RandomCrop(32, padding=4), T.ToTensor()])
        >>> steps(np.zeros((32, 32, 3), np.uint8), seed=0).shape
        (3, 32, 32)
    """

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        return bind_all(self.transforms, keys)


class _RandomContainer(Router, _Container):
    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        step_id = keys.allocate(self, get_op_name(self))
        branches = tuple(bind_all(branch, keys) for branch in self._list_branches())
        return [RoutedStep(step_id, self, branches, whole_batch=keys.whole_batch)]

    def _list_branches(self) -> Sequence[Sequence[Operation]]:
        return [[step] for step in self.transforms]


class RandomApply(_RandomContainer, TakesP):
    """Apply all the steps to a sample, or none of them, at random.

    Args:
        transforms: A list of one or more transforms or functions.
        prob: The probability of applying them, from 0 to 1. `p` is another name for it.
    """

    prob: Fraction = 0.5

    def _list_branches(self) -> Sequence[Sequence[Operation]]:
        return [[], self.transforms]

    def _route(self, draws: Draws, epoch: int) -> list[Array]:
        return [draws.chance(self.prob)]


class RandomChoice(_RandomContainer, TakesP):
    """Apply one of the steps, chosen at random for each sample.

    Args:
        transforms: A list of one or more transforms or functions.
        weights: The relative chance of each step: numbers from 0, not all 0, which need not add up to 1. By default
            all are equally likely. `p` is another name for it.
    """

    weights: (
        Annotated[Sequence[Annotated[Finite, Field(ge=0)]], must_be("a list of numbers from 0")] | None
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
        cumulative = np.cumsum(weights / weights.max())
        return [np.searchsorted(cumulative / cumulative[-1], draws.uniform(), side="right")]


class RandomOrder(_RandomContainer):
    """Apply every step once, in an order that is drawn for each sample.

    Args:
        transforms: A list of one or more transforms or functions.
    """

    _in_any_order = True

    def _route(self, draws: Draws, epoch: int) -> list[Array]:
        return list(np.argsort([draws.uniform() for _ in self.transforms], axis=0, kind="stable"))


class RandomSubset(_Container):
    """Apply some of the steps, chosen at random for each sample, in the order of the list.

    Args:
        transforms: A list of one or more transforms or functions.
        count: How many to choose, from 1 to 100.
        replace: Whether one step may be chosen, and so applied, several times.
    """

    count: Annotated[int, Field(ge=1, le=100), must_be("an int from 1 to 100")] = 1
    replace: bool = False

    @property
    def random(self) -> bool:
        return True

    def _check(self) -> None:
        super()._check()
        if self.count > len(self.transforms) and not self.replace:
            raise ValueError(
                f"RandomSubset: count is {self.count}, but there are {len(self.transforms)} steps"
            )

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        shared, steps = keys.allocate(self, get_op_name(self)), list[Step]()
        for index, times in itertools.product(
            range(len(self.transforms)), range(self.count if self.replace else 1)
        ):
            step_id = replace(shared, title=f"{shared.title}, part {len(steps) + 1}")
            branches = (), bind_all([self.transforms[index]], keys)
            steps.append(
                RoutedStep(step_id, SubsetMember(self, index, times), branches, whole_batch=keys.whole_batch)
            )
        return steps


class SubsetMember(Router):
    """Routes the samples for which `subset` has chosen its step `index` more than `times` times."""

    subset: Any
    index: int
    times: int

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        raise TypeError("A part of a RandomSubset cannot be mapped by itself")

    def _route(self, draws: Draws, epoch: int) -> list[Array]:
        steps, count = self.subset.transforms, self.subset.count
        if self.subset.replace:
            chosen = np.array([draws.integers(0, len(steps)) for _ in range(count)])
        else:
            chosen = np.argsort([draws.uniform() for _ in steps], axis=0, kind="stable")[:count]
        return [(chosen == self.index).sum(axis=0) > self.times]


def _parse_schedule(schedule: Any) -> Any:
    """Convert a dict, or its items, to pairs of a first epoch and its operations, sorted by epoch."""
    phases = []
    for epoch, steps in dict(schedule).items():
        is_empty = isinstance(steps, list | tuple) and not steps
        phases.append((require_int("an epoch", epoch), () if is_empty else as_operations(steps, "ByEpoch")))
    if not any(steps for _, steps in phases):
        raise ValueError("it has no steps")
    return tuple(sorted(phases, key=lambda phase: phase[0]))


class ByEpoch(Router):
    """Apply different steps as training goes on, according to the Loader's epoch.

    Args:
        schedule: A dict from an epoch, counted from 0, to the step or list of steps that applies from then until
            the next key, as in `{0: strong, 90: weak}`. An empty list does nothing, and nothing is done before the
            first key.
    """

    schedule: Annotated[
        Any,
        BeforeValidator(_parse_schedule),
        WithJsonSchema({"type": "array"}),
        must_be("a dict from the first epoch to a step or a list of them"),
    ]

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        step_id = keys.allocate(self, get_op_name(self))
        branches = [bind_all(steps, keys) for _, steps in self.schedule]
        if self.schedule[0][0] > 0:  # the epochs before the first key take a branch with no steps
            branches.insert(0, ())
        return [RoutedStep(step_id, self, tuple(branches), whole_batch=keys.whole_batch)]

    def _route(self, draws: Draws, epoch: int) -> list[Array]:
        return [np.full(len(draws), sum(0 < first_epoch <= epoch for first_epoch, _ in self.schedule))]


class KeepsGeometry(Compose):
    """Apply steps of your own that move no pixel, so that the image's targets may stay as they are.

    `fl.keeps_geometry` makes one. It is an error if the steps change the size of an image.

    Args:
        transforms: A list of one or more transforms or functions.
    """

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        steps = bind_all(self.transforms, keys)
        return [SizeKeepingStep(StepId(0, steps[-1].id.title), self, (steps,))]


def keeps_geometry(step: Callable[..., Any] | Sequence[Callable[..., Any]]) -> Operation:
    """Declare that a step of your own leaves every pixel where it is, as changes of colour and blurs do.

    It may then be mapped over an image that has targets, which stay as they are.

    Args:
        step: A function or a transform, or a list of them. It must keep the image's height and width.
    """
    return KeepsGeometry(as_operations(step, "keeps_geometry"))


class Views(_Container):
    """Make several views of one input, each with its own draws. `output_columns` in `map` names the results.

    Args:
        transforms: For each view, a transform, a function or a list of them.
    """

    def _check(self) -> None:
        views = [
            Compose(as_operations(view, "Views")) if isinstance(view, tuple) else view
            for view in self.transforms
        ]
        object.__setattr__(self, "transforms", views)
        super()._check()

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        step_id = keys.allocate(self, get_op_name(self))
        return [_ViewsStep(step_id, self, tuple(bind_all([view], keys) for view in self.transforms))]


@dataclass(frozen=True)
class _FixedBranching(Branching):
    """A step in which every sample takes every branch."""

    @property
    def random(self) -> bool:
        return any(step.random for branch in self.branches for step in branch)


@dataclass(frozen=True)
class SizeKeepingStep(_FixedBranching):
    """Runs the steps of a `KeepsGeometry`, and checks that every image keeps its size."""

    def gives_user_objects(self, takes_user_objects: bool, /) -> bool:
        for step in self.branches[0]:
            takes_user_objects = step.gives_user_objects(takes_user_objects)
        return takes_user_objects

    def infer(self, inputs: Specs, example: Example) -> Self:
        steps = tuple(infer_chain(self.branches[0], inputs, example))
        results = steps[-1].outputs
        if len(inputs) != len(results) or not all(map(is_image, inputs + results)):
            raise DataError(
                f"{self.id.title}: a step that keeps geometry gives one image for each that it takes"
            )
        outputs = tuple(
            resize_spec(result, *image_axes(source)[:2])
            for source, result in zip(inputs, results, strict=True)
        )
        return replace(self, branches=(steps,), inputs=inputs, outputs=outputs)

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        with context.error_context(self.id.title):
            input_sizes = [image_sizes(column) for column in columns]
            results = run_chain(self.chains[0], columns, context)
            for before, after in zip(input_sizes, map(image_sizes, results), strict=True):
                if changed := np.flatnonzero((before != after).any(axis=1)).tolist():
                    row = changed[0]
                    old, new = ("x".join(map(str, sizes[row])) for sizes in (before, after))
                    raise RowError(
                        row, f"it must keep the size, as there are targets, but made {old} into {new}"
                    )
        return results


@dataclass(frozen=True)
class _ViewsStep(_FixedBranching):
    def infer(self, inputs: Specs, example: Example) -> Self:
        branches = tuple(tuple(infer_chain(branch, inputs, example)) for branch in self.branches)
        outputs = tuple(spec for branch in branches for spec in branch[-1].outputs)
        return replace(self, branches=branches, inputs=inputs, outputs=outputs)

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        with context.error_context(self.id.title):
            shared = [replace(_read_files(column, context), owned=False) for column in columns]
        outputs = [output for chain in self.chains for output in run_chain(chain, shared, context)]
        with context.error_context(self.id.title):
            return [output.to_numpy() for output in outputs]


def _read_files(column: Column, context: BatchContext) -> Column:
    """Load a column once for all the views, unless its rows are already in memory."""
    is_in_memory = isinstance(column.values, Gather) or column.user_objects
    return column if is_in_memory else column.load(context.buffers)
