"""Several views of one image, as self-supervised training takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from feedline.batch.column import Column
from feedline.batch.gather import Gather
from feedline.batch.samples import Samples
from feedline.transforms.containers import Compose, Container, as_operations, bind_all
from feedline.transforms.names import built_in, name_of
from feedline.transforms.routing import Branching
from feedline.transforms.stage import Binder, Example, Specs, Step, infer_chain, run_chain


@built_in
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

    def _bind(self, binder: Binder) -> Sequence[Step]:
        place = binder.place(self, name_of(self))
        return [_ViewsStep(place, self, tuple(bind_all([view], binder) for view in self.transforms))]


@dataclass(frozen=True)
class _ViewsStep(Branching):
    @property
    def random(self) -> bool:
        return any(step.random for branch in self.branches for step in branch)

    def infer(self, inputs: Specs, example: Example) -> Self:
        branches = tuple(tuple(infer_chain(branch, inputs, example)) for branch in self.branches)
        outputs = tuple(spec for branch in branches for spec in branch[-1].outputs)
        return replace(self, branches=branches, inputs=inputs, outputs=outputs)

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        with samples.blaming(self.place.title):
            shared = [replace(_read_once(column, samples), owned=False) for column in columns]
        outputs = [output for chain in self.chains for output in run_chain(chain, shared, samples)]
        with samples.blaming(self.place.title):
            return [output.adopted() for output in outputs]


def _read_once(column: Column, samples: Samples) -> Column:
    """Files are read here, for all the views. Rows in memory can stay where they are."""
    return column if isinstance(column.values, Gather) or column.foreign else column.loaded(samples.buffers)
