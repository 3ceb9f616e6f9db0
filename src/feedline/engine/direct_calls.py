"""Calling a transform on one sample, through the same stages as a batch."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.user_values import as_sample, infer_layout, is_pil, is_tensor
from feedline.core.errors import DataError
from feedline.core.spec import Layout, Spec, is_image, resize_spec
from feedline.engine.planner import plan_stages
from feedline.engine.source import Options
from feedline.kernels.compiling import background
from feedline.ops.branching import RoutedStep
from feedline.ops.step import Stage, Step, infer_chain, no_example, run_chain
from feedline.ops.transform import BatchedStep

_MAX_PLANS = 256
_plans: dict[Hashable, tuple[Sequence[Step], Sequence[Stage] | None]] = {}
"""The stages of recent calls. Each is kept with its steps, so that the ids in its key stay theirs."""


def call_on_columns(
    steps: Sequence[Step], inputs: Sequence[Any], context: BatchContext, layouts: Sequence[Layout | None]
) -> tuple[Any, ...]:
    """Make a direct call, with each input as a column of one row. A layout that is None is guessed."""
    values = [value if is_pil(value) or is_tensor(value) else as_sample(value) for value in inputs]
    columns = [
        Column([value], layout or infer_layout(value), user_objects=True)
        for value, layout in zip(values, layouts, strict=True)
    ]
    return tuple(_extract_sample(column, context) for column in run_steps(steps, columns, context))


def run_steps(steps: Sequence[Step], columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
    """Run a direct call's steps: fused if they are built in and take one image, and otherwise one by one."""
    if len(columns) > 1 or not are_built_in(steps):
        return run_chain(steps, columns, context)
    with context.error_context(steps[0].id.title if steps else None):
        column = columns[0].to_numpy()
    if is_image(spec := column.spec()):
        stages = _plan_if_repeated(steps, resize_spec(spec, None, None))
        # Until the kernels are ready, the steps give the same bytes by themselves.
        if stages and background.are_scheduled_ready():
            return run_chain(stages, [column], context)
    return run_chain(steps, [column], context)


def are_built_in(steps: Sequence[Step]) -> bool:
    """Whether the steps, and all that they hold, are our own transforms and containers."""
    return all(
        isinstance(inner, RoutedStep) or (isinstance(inner, BatchedStep) and not inner.runs_python)
        for step in steps
        for inner in step.iter_steps()
    )


def _plan_if_repeated(steps: Sequence[Step], spec: Spec) -> Sequence[Stage] | None:
    """Return the steps' stages from their second call on. Planning costs more than one unfused call."""
    key = spec, *((id(step.op), step.id.key) for outer in steps for step in outer.iter_steps())
    if (known := _plans.get(key)) is None:
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        _plans[key] = steps, None
        return None
    if (stages := known[1]) is None:
        stages = steps
        # The steps raise this again with the sample's size, if the sample reaches that step.
        with contextlib.suppress(DataError):
            stages = plan_stages(infer_chain(steps, (spec,), no_example), Options(exact=True))
        _plans[key] = steps, stages
    return stages


def _extract_sample(column: Column, context: BatchContext) -> Any:
    """Return the only row of a column, in memory that the call's input does not share."""
    values: Any = column.values
    if column.is_pil_output:
        return values[0]
    with context.error_context():
        values = column.load(context.buffers).values
    return values[0] if isinstance(values[0], str | bytes) else np.array(values[0], order="C")
