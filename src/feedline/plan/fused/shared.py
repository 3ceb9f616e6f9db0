"""Several views of a picture, from one decoding of the window that holds them all."""

from collections.abc import Sequence
from dataclasses import dataclass

from feedline.batch.column import Column
from feedline.batch.samples import Samples
from feedline.core.errors import RowError
from feedline.plan.fused.stage import DecodingStage, FusedStage
from feedline.steps.branching import Branching
from feedline.steps.step import Specs, Stage, run_chain


@dataclass(frozen=True)
class SharedDecodingStage(Stage):
    """A Decode and then `Views`. Input that the kernels cannot take goes through the two in turn."""

    decoding: DecodingStage
    views: Branching
    firsts: tuple[FusedStage, ...]
    """The stage that each view begins with."""

    @property
    def results(self) -> list[Specs]:
        return self.views.results

    def explain(self) -> list[str]:
        heading, *rest = self.decoding.explain()
        return [f"{heading}, of only what the views show", *rest, *self.views.explain()]

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        try:
            begun = self.decoding.painted(self.firsts, columns[0], samples)
        except RowError:
            begun = None  # the other way names the step
        if begun is None:
            return run_chain([self.decoding, self.views], columns, samples)
        chains = zip(self.views.chains, begun, strict=True)
        outputs = [output for chain, column in chains for output in run_chain(chain[1:], [column], samples)]
        with samples.blaming(self.views.place.title):
            return [output.adopted() for output in outputs]
