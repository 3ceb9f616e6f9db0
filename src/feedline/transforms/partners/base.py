"""What a step with partners says, so that `plan.partners` can read the rows for it."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column
from feedline.batch.draws import Draws
from feedline.batch.samples import Samples
from feedline.core.spec import Array, Spec
from feedline.steps.names import name_of
from feedline.steps.step import Binder, Example, Operation, Specs, Step
from feedline.transforms.geometry.base import Geometric


class Parties(NamedTuple):
    """The rows that a batch is made from. Those of one sample are neighbours, and its own comes first."""

    owners: Array
    """The sample that each is for."""
    firsts: Array
    """Each sample's own."""
    drawn: Array
    """What `Partnering._draw` gave for each."""


class Partnering(Operation):
    """A partner is a row of the same dataset, which has been through the steps before with draws of its own."""

    _looks_at_objects: ClassVar[bool] = False

    @property
    def random(self) -> bool:
        return True

    def __call__(self, *inputs: Any, seed: int | None = None) -> Any:
        raise ValueError(f"{self!r} takes partners from a Dataset. Give it to map")

    def _bind(self, binder: Binder) -> Sequence[Step]:
        if binder.whole_batch or binder.column is None:
            raise ValueError(f"{self!r} takes partners from a Dataset. Give it to map")
        return [PartnerStep(binder.place(self, name_of(self)), self)]

    @property
    def _first(self) -> Geometric | None:
        """A last step for every row, which finds what was drawn for it in `Draws._chosen`."""
        return None

    @abstractmethod
    def _specs(self, specs: Mapping[str, Spec], scales: Mapping[str, int]) -> dict[str, Spec]:
        """Of the image and its targets, which are so many times its size. A `DataError` if it cannot take them."""

    @abstractmethod
    def _draw(self, draws: Draws) -> tuple[Array, Array]:
        """By sample and seat, of which the first is its own: whether that is taken, and the parameters for it."""

    @abstractmethod
    def _joined(
        self, columns: Mapping[str, Column], scales: Mapping[str, int], parties: Parties, buffers: Buffers
    ) -> dict[str, Column]:
        """A row for each sample, from the image and targets of its party. A `RowError` counts samples."""


@dataclass(frozen=True)
class PartnerStep(Step):
    """It marks a place among the steps, where `map` wraps the pipeline in a source. So it never runs."""

    op: Partnering

    @property
    def random(self) -> bool:
        return True

    def explain(self) -> list[str]:
        return [f"with partners: {self.op!r}"]

    def infer(self, inputs: Specs, example: Example) -> Self:
        return replace(self, inputs=inputs, outputs=inputs)

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        raise RuntimeError(f"{self.place.title} was run with no partners. Please report this")
