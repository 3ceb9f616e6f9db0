"""Which pixels of an image are not the padding of `Letterbox` or `PadTo`. It follows the image as a mask does.

Until a sample is padded, it is only a size, so no pixel is read or moved for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, is_image
from feedline.engine.collate import COVERAGE, make_valid_masks
from feedline.engine.pipeline import Node, Pipeline
from feedline.engine.source import Source
from feedline.engine.wrappers import Concatenated, Mixed, Routed, Selected
from feedline.ops.apply_moves import apply_moves
from feedline.ops.branching import RoutedStep
from feedline.ops.crops import PadTo
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.fitting import read_sizes
from feedline.ops.following import can_be_followed, has_moves
from feedline.ops.move_targets import FollowingStep
from feedline.ops.moves import Move, PadMove, ResizeMove
from feedline.ops.resizing import Letterbox, unwrap_batch_choice
from feedline.ops.step import Example, Specs, Step, StepId

_SPEC = Spec(bool, (None, None))


def add_coverage(pipeline: Pipeline, name: str) -> Pipeline | None:
    """Add the column `COVERAGE` for the image in a column. Returns None if no step pads that image."""
    stored, path = pipeline.trace(name)
    steps = [step for node, _ in path for step in node.steps]
    inner = _make_coverage_source(pipeline.source, stored)
    padded = (
        0 if inner is not None else next((number for number, step in enumerate(steps) if _pads(step)), None)
    )
    if padded is None:
        return None
    start = max((number + 1 for number, step in enumerate(steps) if _hides_moves(step)), default=0)
    if start > padded:
        raise DataError(
            f"valid_pixels is false on the padding of Letterbox and PadTo, but {steps[start - 1].id.title} may "
            "move that unseen. Pad after it, wrap it in fl.keeps_geometry if it moves no pixel, or leave "
            "valid_pixels out with as_tuple"
        )
    coverage_steps = _follow_steps(steps[start:])
    if inner is not None:
        pipeline = pipeline.join(inner)
    else:
        last = steps[start - 1] if start else None
        decode = last.op if last and last.built_in and last.inputs == (ENCODED,) else None
        decode = decode if isinstance(decode, Decode) else None  # whose headers tell the sizes
        pipeline = _branch_off(pipeline, path, start - bool(decode))
        first = _AllValid(
            StepId(0, "valid_pixels"), decode, inputs=(pipeline.columns[COVERAGE],), outputs=(_SPEC,)
        )
        coverage_steps.insert(0, first)
    after = [slot for node, _ in path for slot in node.after]
    return pipeline.map([COVERAGE], coverage_steps, [COVERAGE], after) if coverage_steps else pipeline


def _make_coverage_source(source: Source, name: str) -> Source | None:
    """Return a source of the coverage alone, for steps that lie behind a cache, a selection or a concatenation."""
    if isinstance(source, Pipeline):
        covered = add_coverage(source, name)
        return None if covered is None else covered.keep([COVERAGE])
    if isinstance(source, Mixed) and source.step.op._row_op:  # a mosaic is a new image, all of which counts
        return None
    holders = [child for child in source.children if name in child.columns]
    parts = [_make_coverage_source(child, name) for child in holders]
    if all(part is None for part in parts):
        return None
    whole = [
        _make_unpadded_source(child, name) if part is None else part
        for part, child in zip(parts, holders, strict=True)
    ]
    if isinstance(source, Routed):
        return Routed(source.step, whole, {COVERAGE: _SPEC})
    if isinstance(source, Concatenated):
        return Concatenated(whole, {COVERAGE: _SPEC})
    return Selected(whole[0], source.indices) if isinstance(source, Selected) else whole[0]


def _make_unpadded_source(source: Source, name: str) -> Source:
    step = _AllValid(StepId(0, "valid_pixels"), None, inputs=(source.columns[name],), outputs=(_SPEC,))
    return Pipeline(source).map([name], [step], [COVERAGE]).keep([COVERAGE])


def _branch_off(pipeline: Pipeline, path: Sequence[tuple[Node, int]], count: int) -> Pipeline:
    """Let `COVERAGE` stand for the image after `count` steps. A node is split in two if that lies within it."""
    for node, output in path:  # noqa: B007
        if count < len(node.steps):
            break
        count -= len(node.steps)
    if not count:
        return pipeline.with_slots({COVERAGE: node.get_input(node.outputs[output])})
    between = pipeline.allocate_slots(len(node.steps[count].inputs))
    halves = (
        replace(node, steps=node.steps[:count], outputs=between),
        replace(node, steps=node.steps[count:], inputs=between),
    )
    nodes = [half for other in pipeline.nodes for half in (halves if other is node else [other])]
    return Pipeline(pipeline.source, nodes, {**pipeline.slots, COVERAGE: between[output]})


def _pads(step: Step) -> bool:
    return any(isinstance(unwrap_batch_choice(inner.op), Letterbox | PadTo) for inner in step.iter_steps())


def _hides_moves(step: Step) -> bool:
    return not (is_image(step.inputs[0]) and can_be_followed(step))


def _follow_steps(steps: Sequence[Step]) -> list[Step]:
    counterparts: list[Step] = []
    for step in steps:
        if has_moves(step):
            counterparts.append(
                _MoveCoverage(step.id, step.op, "valid_pixels", inputs=(_SPEC,), outputs=(_SPEC,))
            )
        elif isinstance(step, RoutedStep):
            branches = tuple(tuple(_follow_steps(branch)) for branch in step.branches)
            counterparts += [replace(step, branches=branches, inputs=(_SPEC,), outputs=(_SPEC,))] * any(
                branches
            )
    return counterparts


@dataclass(frozen=True)
class _AllValid(Step):
    """Gives a coverage that is true everywhere, from the image, or from its file if `op` is what decodes that."""

    op: Any
    random = False

    def infer(self, inputs: Specs, example: Example) -> Self:
        return self

    def explain(self) -> list[str]:
        return ["valid_pixels: the image's size"]

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        with context.error_context(self.id.title):
            return [make_valid_masks(read_sizes(columns[0], self.op, context.buffers))]


class _MoveCoverage(FollowingStep):
    def apply(self, column: Column, moves: Sequence[Move], buffers: Buffers) -> Column:
        rows: Any = column.values
        for move in moves:
            rows = [self._move_row(valid, move.take_one(row)) for row, valid in enumerate(rows)]
        return Column(rows)

    def _move_row(self, valid: Array, move: Move) -> Array:
        pads = isinstance(move, PadMove) and isinstance(unwrap_batch_choice(self.op), Letterbox | PadTo)
        if not pads and not any(valid.strides) and valid[0, 0]:
            return np.broadcast_to(True, (int(move.height), int(move.width)))
        wanted: dict[str, Any] = {
            "filter": move.mask_filter if isinstance(move, ResizeMove) else "nearest",
            "fill": int(not pads),
        }
        wanted |= {"mode": "constant"} if pads else {}
        changes: dict[str, Any] = {name: value for name, value in wanted.items() if name in vars(move)}
        return apply_moves(valid.view(np.uint8)[None, ..., None], [replace(move, **changes)])[0][..., 0].view(
            bool
        )
