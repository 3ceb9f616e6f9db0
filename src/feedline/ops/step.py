"""Operations, which users build, and steps, which are operations at their position in a pipeline."""

import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NoReturn, Self, TypeAlias

from feedline.batch.column import Column
from feedline.batch.context import BatchContext, hash_key
from feedline.core.checks import require_int
from feedline.core.errors import DataError
from feedline.core.spec import Spec, loosen_spec
from feedline.ops.serialize import dump_document, encode_step
from feedline.ops.value import Value, get_arguments

Specs: TypeAlias = tuple[Spec, ...]
Example: TypeAlias = Callable[[], tuple[Sequence[Column], BatchContext]]
"""A function that reads the first sample. It is called only when a user's step gives no other way to learn a spec."""


class Operation(Value, ABC):
    """The base of all that can be mapped, called and saved: transforms, containers and users' functions."""

    _call_directly: ClassVar[Callable[..., tuple[Any, ...]]]
    """Runs a direct call on the engine. `ops/__init__.py` supplies it."""
    _from_albumentations: ClassVar[Callable[..., "Operation"]]
    """Translates a step of that library, wherever one of ours may stand. It is supplied likewise."""

    @property
    @abstractmethod
    def random(self) -> bool:
        """Whether the same input can give different outputs."""

    @abstractmethod
    def _bind(self, keys: "KeyAllocator") -> Sequence["Step"]:
        """Return the steps that run this operation at the next position in a pipeline."""

    def __call__(self, *inputs: Any, seed: int | None = None) -> Any:
        """Transform one sample, and return the result, or a tuple if there are several. Tensors give tensors.

        Args:
            inputs: Arrays, PIL images, tensors or `tv_tensors`. As in torchvision, an image and its targets may be
                nested in dicts, lists and tuples.
            seed: An int from 0 that fixes the random draws. By default each call draws afresh.
        """
        if not inputs:
            raise DataError(f"{self!r} was called with no input. Pass it an array or an image")
        results = self._call_directly(inputs, None if seed is None else require_int("seed", seed))
        return results if len(results) > 1 else results[0]

    def to_json(self) -> str:
        """Return the text from which `T.from_json` makes an equal transform."""
        return dump_document(self._to_json_tree())

    def _to_json_tree(self) -> dict[str, Any]:
        return encode_step(self, type(self), get_arguments(self))


@dataclass(frozen=True)
class StepId:
    """What identifies a step in its pipeline."""

    key: int
    """Seeds the step's random draws."""
    title: str
    """Names the step in messages."""


@dataclass
class KeyAllocator:
    """Hands out a `StepId` to each step, depth first.

    A key depends only on the earlier steps of the same name and column, so adding another step changes no draws.
    """

    column: str | None = None
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    whole_batch: bool = False
    """Whether the steps are a Loader's `batch_ops`."""
    given_batch: bool = False
    """Whether the steps are called directly, on a batch of tensors."""

    def allocate(self, operation: object, name: str) -> StepId:
        name_and_column = name, self.column or "image"
        key = hash_key("step", *name_and_column, self.counts[name_and_column])
        self.counts[name_and_column] += 1
        if self.column is None:
            return StepId(key, repr(operation))
        return StepId(key, f"step {self.counts.total()}, {operation!r} on {self.column!r}")


class Stage(ABC):
    """What a plan runs: one step, or several that the planner has fused."""

    holds_gil = False
    """Whether it runs Python for each sample, which more threads cannot speed up."""

    @abstractmethod
    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        """Compute the output columns of one batch from its input columns."""

    @abstractmethod
    def explain(self) -> list[str]:
        """Return the stage's lines for `Loader.explain`."""

    @property
    def runs_python(self) -> bool:
        """Whether it calls users' code, which is given one batch at a time."""
        return False

    def gives_user_objects(self, takes_user_objects: bool, /) -> bool:
        """Whether its outputs have `Column.user_objects` set. That may not depend on which samples share a batch."""
        return False

    @property
    @abstractmethod
    def results(self) -> list[Specs]:
        """The specs of each intermediate result that it holds for a whole batch, and last those of its outputs."""

    @functools.cached_property
    def heading(self) -> str:
        """The stage's name in `Loader.stats`."""
        return self.explain()[0]


@dataclass(frozen=True)
class Step(Stage):
    """An operation at its position in a pipeline, which gives it the key of its draws and its specs."""

    id: StepId
    inputs: Specs = field(default=(), kw_only=True)
    outputs: Specs = field(default=(), kw_only=True)
    """Like `inputs`, this is empty in a direct call, where specs are not inferred."""
    op: Value
    primary_input: ClassVar[int] = 0
    """The index of the input that the outputs are traced back to, where there are several."""

    @property
    def built_in(self) -> bool:
        """Whether `op` is one of feedline's own transforms, and so does just what its base class promises."""
        return False

    @abstractmethod
    def infer(self, inputs: Specs, example: Example) -> Self:
        """Return this step with its specs filled in, or raise `DataError` if it cannot take the inputs."""

    @property
    @abstractmethod
    def random(self) -> bool: ...

    @property
    def results(self) -> list[Specs]:
        return [self.outputs]

    @property
    def uses_index(self) -> bool:
        """Whether a user's function in it asks for the sample's `index`."""
        return False

    def iter_steps(self) -> Iterator["Step"]:
        """Yield this step, and then every step that is nested in it."""
        yield self

    def loosen(self) -> Self:
        """Return this step with every length in its specs free to vary."""
        return replace(
            self, inputs=tuple(map(loosen_spec, self.inputs)), outputs=tuple(map(loosen_spec, self.outputs))
        )


def run_chain(stages: Sequence[Stage], columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
    """Run stages one after another on a batch, and time each."""
    for stage in stages:
        with context.timer(stage.heading, stage.holds_gil):
            columns = stage.run(columns, context)
    return columns


def infer_chain(steps: Sequence[Step], inputs: Specs, example: Example) -> list[Step]:
    """Return the steps with their specs filled in, each from the outputs of the one before."""
    inferred = []
    for step in steps:
        inferred.append(step.infer(inputs, example))
        inputs, example = inferred[-1].outputs, _advance_example(example, inferred[-1])
    return inferred


def _advance_example(example: Example, step: Step) -> Example:
    @functools.cache
    def read() -> tuple[Sequence[Column], BatchContext]:
        columns, context = example()
        return run_chain([step], columns, context), context

    return read


def no_example() -> NoReturn:
    """Stand in as the `Example` of built-in steps, which know their specs without one."""
    raise AssertionError("a built-in step asked for an example")
