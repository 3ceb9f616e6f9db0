"""Transforming single samples of one shape, with the draws and the planning of many done at once.

For a small image those cost ten times as much as its pixels, and no more for a batch than for one sample. A sample
that is given no seed may take any fresh draws, so they can be made before it arrives.
"""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.calls import Calls
from feedline.batch.column import Column
from feedline.batch.context import BatchContext, make_seed
from feedline.batch.copying import copy_batch
from feedline.batch.lazy import Gather, repeat_row
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, is_fixed, known_shape
from feedline.engine.fused import OnePass
from feedline.ops.decoding import Decode
from feedline.ops.resizing import BatchChoice
from feedline.ops.step import Stage
from feedline.ops.transform import BatchedStep, is_new_array

_MAX_ROWS, _MIN_ROWS = 256, 4
_MAX_BYTES = 3 << 20  # of one sample's results, which a plan holds

_Part: TypeAlias = Callable[[Array, int], Array]
"""Takes a sample and the number of its draws, and returns a sample."""


class DrawnAhead:
    """Runs planned stages on one sample at a time. Threads may share it, and a fork draws afresh."""

    def __init__(self, stages: Sequence[Stage], spec: Spec) -> None:
        self._stages = stages
        specs = [spec, *(result for stage in stages for results in stage.results for result in results)]
        self.is_possible = bool(stages) and all(map(_can_plan, stages)) and all(map(is_fixed, specs))
        """Whether the stages can be planned ahead, as far as is known yet."""
        if self.is_possible:
            sizes = (math.prod(known_shape(result)) * result.dtype.itemsize for result in specs[1:])
            self.is_possible = sum(sizes) <= _MAX_BYTES
        self._buffers = Buffers(2 * len(specs))
        self._idle: list[tuple[Sequence[_Part], int, int, int]] = []
        """Plans that no thread is using: the parts, the next row, the number of rows, and the process."""

    def __call__(self, sample: Array) -> Array | None:
        """Return the result in new memory, or None if the stages must run in the usual way, as to word an error."""
        try:
            parts, row, rows, process = self._idle.pop()
        except IndexError:
            parts, row, rows, process = (), 0, 0, 0
        if row == rows or process != os.getpid():
            row, rows, process = 0, min(max(2 * rows, _MIN_ROWS), _MAX_ROWS), os.getpid()
            if not (self.is_possible and (parts := self._plan(rows))):
                self.is_possible = False
                return None
        try:
            for part in parts:
                given, sample = sample, part(sample, row)
        except DataError:
            self.is_possible = False
            return None
        if not sample.flags.c_contiguous:
            sample = _copy_transposed(sample)
        elif isinstance(self._stages[-1], OnePass) or not is_new_array(sample, given):
            sample = sample.copy()
        self._idle.append((parts, row + 1, rows, process))
        return sample

    def _plan(self, rows: int) -> list[_Part]:
        """Return the parts for so many samples, or none if a stage refuses."""
        positions = np.arange(rows)
        context = BatchContext(positions, positions, positions, make_seed(), buffers=self._buffers)
        stages: Sequence[Any] = self._stages
        try:
            return [
                (_plan_kernels if isinstance(stage, OnePass) else _plan_step)(stage, context)
                for stage in stages
            ]
        except DataError:
            return []


def _copy_transposed(sample: Array) -> Array:
    copy_batch((out := np.empty(sample.shape, sample.dtype))[None], sample[None])
    return out


def _can_plan(stage: Stage) -> bool:
    steps = stage.steps if isinstance(stage, OnePass) else [stage] if isinstance(stage, BatchedStep) else []
    if not steps or any(
        isinstance(inner.op, BatchChoice | Decode) for step in steps for inner in step.iter_steps()
    ):
        return False
    if not isinstance(stage, BatchedStep):
        return True
    is_plain = stage.op._column_by_column and not (stage.runs_python or stage.op._gives_user_objects)
    return is_plain and len(stage.inputs) == len(stage.outputs) == 1


def _plan_kernels(stage: OnePass, context: BatchContext) -> _Part:
    """Plan a stage whose rows all come from one buffer and go to another. Each sample is copied in, in its turn."""
    (spec,), calls = stage.steps[0].inputs, Calls(len(context))
    buffer = np.empty((1, *known_shape(spec)), spec.dtype)
    column = stage.plan(
        Column(repeat_row(buffer, len(context)), spec.layout), context, calls, is_transient=True
    )
    if not (column and isinstance(column.values, Gather)):
        raise DataError("the kernels cannot take it")
    out: Array = column.values.stack.get_row(0)

    def run(sample: Array, row: int) -> Array:
        buffer[...] = sample
        calls.run_row(row)
        return out

    return run


def _plan_step(step: BatchedStep, context: BatchContext) -> _Part:
    op, (spec,) = step.op, step.inputs
    drawn = op.draw(context.draws(step.id.key), spec) if op._has_params else None

    def run(sample: Array, row: int) -> Any:
        return np.asarray(
            op.apply(sample[None], None if drawn is None else op._take_params(drawn, row), spec)
        )[0]

    return run
