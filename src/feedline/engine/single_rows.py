"""Computing one row at a time, for `Dataset.__getitem__`."""

from typing import Any

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.context import make_seed
from feedline.core.spec import is_fixed
from feedline.engine.draw_ahead import DrawnAhead
from feedline.engine.pipeline import Pipeline, join_chains
from feedline.engine.plan import Plan
from feedline.engine.planner import plan_stages
from feedline.engine.source import Options
from feedline.io.seek_index import SeekIndex
from feedline.kernels.compiling import background

_SPARE_BUFFERS = 4


class SingleRows:
    """Runs a batch's stages on one row, with fresh draws. The unfused steps stand in while kernels compile."""

    def __init__(self, pipeline: Pipeline, seek_index: SeekIndex | None) -> None:
        names, options = list(pipeline.columns), Options(exact=True, seek_index=seek_index)
        self._fused, self._unfused = (
            Plan(pipeline, names, options),
            Plan(pipeline, names, Options(fuse=False)),
        )
        self._buffers = Buffers(_SPARE_BUFFERS)
        self._ahead: DrawnAhead | None = None
        pipeline = pipeline.keep(names)
        nodes, uses = join_chains(pipeline.nodes, pipeline.uses), pipeline.uses
        # With one chain of steps, no other column needs its draws.
        if (
            len(nodes) == 1
            and len(nodes[0].inputs) == len(nodes[0].outputs) == 1 == uses[nodes[0].outputs[0]]
        ):
            (stored,), (result,) = nodes[0].inputs, nodes[0].outputs
            if is_fixed(spec := pipeline.specs[stored]) and not pipeline.source.runs_python:
                self._ahead = DrawnAhead(plan_stages(nodes[0].steps, options), spec)
                self._stepped = next(name for name, slot in pipeline.slots.items() if slot == result)
                slots = {**pipeline.slots, self._stepped: stored}
                self._before_steps = Plan(Pipeline(pipeline.source, slots=slots), names, options)

    def __call__(self, row: int) -> dict[str, Any]:
        if not background.are_scheduled_ready():
            return self._compute(self._unfused, row)
        if self._ahead and self._ahead.is_possible:
            sample = self._compute(self._before_steps, row)
            sample[self._stepped] = result = self._ahead(sample[self._stepped])
            if result is not None:
                return sample
        return self._compute(self._fused, row)

    def _compute(self, plan: Plan, row: int) -> dict[str, Any]:
        rows = np.array([row], np.int64)
        batch = plan.batch(plan.make_context(rows, rows, make_seed(), buffers=self._buffers))
        return {name: values[0] for name, values in batch.items()}
