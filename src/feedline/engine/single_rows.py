"""Computing one row at a time, for `Dataset.__getitem__`."""

import functools
import multiprocessing
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.context import make_seed
from feedline.core.spec import is_fixed
from feedline.engine.draw_ahead import DrawnAhead
from feedline.engine.pipeline import Pipeline, join_chains
from feedline.engine.plan import Plan
from feedline.engine.planner import plan_stages
from feedline.engine.source import Options
from feedline.io.seek_index import SeekIndex, get_shared_index
from feedline.kernels.compiling import background
from feedline.ops.decoding import ENCODED
from feedline.ops.following import list_reference_kinds

_SPARE_BUFFERS = 4

_ReadSample: TypeAlias = Callable[[int], dict[str, Any]]


class SingleRows:
    """Runs a batch's stages on one row, with fresh draws. The unfused steps stand in while kernels compile."""

    def __init__(self, pipeline: Pipeline) -> None:
        pipeline = pipeline.keep(list(pipeline.columns))
        self._options = Options(exact=True, seek_index=_choose_index(pipeline))
        self._buffers = Buffers(_SPARE_BUFFERS)
        self._ahead: DrawnAhead | None = None
        self._stepped: str | None = None
        nodes, uses = join_chains(pipeline.nodes, pipeline.uses), pipeline.uses
        self._fused = self._plan(pipeline, self._options) if nodes else self._plan_stored(pipeline)
        self._unfused = self._plan(pipeline, Options(fuse=False))
        # With one chain of steps, no other column needs its draws.
        if (
            len(nodes) == 1
            and len(nodes[0].inputs) == len(nodes[0].outputs) == uses[nodes[0].outputs[0]] == 1
        ):
            (stored,), (result,) = nodes[0].inputs, nodes[0].outputs
            if is_fixed(spec := pipeline.specs[stored]) and not pipeline.source.runs_python:
                self._ahead = DrawnAhead(plan_stages(nodes[0].steps, self._options), spec)
                self._stepped = next(name for name, slot in pipeline.slots.items() if slot == result)
                slots = {**pipeline.slots, self._stepped: stored}
                self._before_steps = self._plan_stored(Pipeline(pipeline.source, slots=slots))

    def __call__(self, row: int) -> dict[str, Any]:
        if not background.are_scheduled_ready():
            return self._unfused(row)
        if self._stepped and self._ahead and self._ahead.is_possible:
            sample = self._before_steps(row)
            sample[self._stepped] = result = self._ahead(sample[self._stepped])
            if result is not None:
                return sample
        return self._fused(row)

    def _plan(self, pipeline: Pipeline, options: Options) -> _ReadSample:
        return functools.partial(_compute, Plan(pipeline, list(pipeline.columns), options), self._buffers)

    def _plan_stored(self, pipeline: Pipeline) -> _ReadSample:
        """Plan columns that have no steps. Arrays in memory are indexed, and copied unless `_ahead` takes them next."""
        getters = [
            (name, get_row, bool(pipeline.columns[name].shape) and name != self._stepped)
            for name, slot in pipeline.slots.items()
            if is_fixed(pipeline.columns[name]) and (get_row := pipeline.source.make_row_getter(str(slot)))
        ]
        if len(getters) < len(pipeline.slots):
            return self._plan(pipeline, self._options)
        return lambda row: {name: get(row).copy() if copies else get(row) for name, get, copies in getters}


def _compute(plan: Plan, buffers: Buffers, row: int) -> dict[str, Any]:
    rows = np.array([row], np.int64)
    batch = plan.batch(plan.make_context(rows, rows, make_seed(), buffers=buffers))
    return {name: values[0] for name, values in batch.items()}


def _choose_index(pipeline: Pipeline) -> SeekIndex | None:
    """Return a seek index if files will be read again, unless each of a program's workers would fill its own."""
    if ENCODED not in pipeline.specs.values():
        return None
    has_windows = any(map(list_reference_kinds, pipeline.steps))
    is_training = pipeline.find_random() and not multiprocessing.parent_process()
    return get_shared_index() if has_windows or is_training else None
