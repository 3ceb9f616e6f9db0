"""Which pixels of an image are not the padding of `Letterbox` or `PadTo`. It follows the image as a mask does.

Until a sample is padded, it is only a size, so no pixel is read or moved for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from feedline.batch.column import Column, image_sizes
from feedline.batch.context import BatchContext
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, is_image
from feedline.engine.collate import COVERAGE, all_valid
from feedline.engine.pipeline import Node, Pipeline, Slot
from feedline.engine.source import Source
from feedline.engine.wrappers import Concatenated, Partnered, Routed, Selected
from feedline.ops.apply_moves import moved
from feedline.ops.branching import RoutedStep
from feedline.ops.crops import PadTo
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.fitting import sizes_of
from feedline.ops.following import can_be_followed, is_move
from feedline.ops.moves import Move, MoveBuilder, PadMove
from feedline.ops.resizing import Letterbox, kind_of
from feedline.ops.step import Example, Specs, Step, StepId

_SPEC = Spec(bool, (None, None))


def with_coverage(pipeline: Pipeline, name: str) -> Pipeline | None:
    """With `COVERAGE` for the image in a column, or None if no step pads that."""
    slot, way = _way_to(pipeline, pipeline.slots[name])
    steps = [step for node, _ in way for step in node.steps]
    inner = _coverage_of(pipeline.source, str(slot))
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
    own = _followed(steps[start:])
    if inner is not None:
        pipeline = pipeline.joined(inner)
    else:
        last = steps[start - 1] if start else None
        decode = last.op if last and last.built_in and last.inputs == (ENCODED,) else None
        decode = decode if isinstance(decode, Decode) else None  # whose headers tell the sizes
        pipeline = _tapped(pipeline, way, start - bool(decode))
        first = _Whole(
            StepId(0, "valid_pixels"), decode, inputs=(pipeline.columns[COVERAGE],), outputs=(_SPEC,)
        )
        own.insert(0, first)
    after = [slot for node, _ in way for slot in node.after]
    return pipeline.map([COVERAGE], own, [COVERAGE], after) if own else pipeline


def _coverage_of(source: Source, name: str) -> Source | None:
    """A source of that column alone, for steps that lie behind a cache, a selection or a concatenation."""
    if isinstance(source, Pipeline):
        covered = with_coverage(source, name)
        return None if covered is None else covered.keep([COVERAGE])
    if (
        isinstance(source, Partnered) and source.step.op._first
    ):  # a mosaic is a new image, all of which counts
        return None
    holders = [child for child in source.children if name in child.columns]
    parts = [_coverage_of(child, name) for child in holders]
    if all(part is None for part in parts):
        return None
    whole = [
        _unpadded(child, name) if part is None else part for part, child in zip(parts, holders, strict=True)
    ]
    if isinstance(source, Routed):
        return Routed(source.step, whole, {COVERAGE: _SPEC})
    if isinstance(source, Concatenated):
        return Concatenated(whole, {COVERAGE: _SPEC})
    return Selected(whole[0], source.indices) if isinstance(source, Selected) else whole[0]


def _unpadded(source: Source, name: str) -> Source:
    step = _Whole(StepId(0, "valid_pixels"), None, inputs=(source.columns[name],), outputs=(_SPEC,))
    return Pipeline(source).map([name], [step], [COVERAGE]).keep([COVERAGE])


def _way_to(pipeline: Pipeline, slot: Slot) -> tuple[Slot, list[tuple[Node, int]]]:
    """The source's column that a value comes from, and each node since, with the output that is on the way."""
    way: list[tuple[Node, int]] = []
    for node in reversed(pipeline.nodes):
        if slot in node.outputs:
            way.insert(0, (node, node.outputs.index(slot)))
            slot = node.input_for(slot)
    return slot, way


def _tapped(pipeline: Pipeline, way: Sequence[tuple[Node, int]], count: int) -> Pipeline:
    """With the image after so many steps as `COVERAGE`. A node is cut in two if that lies within it."""
    for node, output in way:  # noqa: B007
        if count < len(node.steps):
            break
        count -= len(node.steps)
    if not count:
        return pipeline.with_slots({COVERAGE: node.input_for(node.outputs[output])})
    between = pipeline.fresh_slots(len(node.steps[count].inputs))
    halves = (
        replace(node, steps=node.steps[:count], outputs=between),
        replace(node, steps=node.steps[count:], inputs=between),
    )
    nodes = [half for each in pipeline.nodes for half in (halves if each is node else [each])]
    return Pipeline(pipeline.source, nodes, {**pipeline.slots, COVERAGE: between[output]})


def _pads(step: Step) -> bool:
    return any(isinstance(kind_of(each.op), Letterbox | PadTo) for each in step.within())


def _hides_moves(step: Step) -> bool:
    return not (is_image(step.inputs[0]) and can_be_followed(step))


def _followed(steps: Sequence[Step]) -> list[Step]:
    own: list[Step] = []
    for step in steps:
        if is_move(step):
            own.append(_Moving(step.id, step.op, inputs=(_SPEC,), outputs=(_SPEC,)))
        elif isinstance(step, RoutedStep):
            branches = tuple(tuple(_followed(branch)) for branch in step.branches)
            own += [replace(step, branches=branches, inputs=(_SPEC,), outputs=(_SPEC,))] * any(branches)
    return own


@dataclass(frozen=True)
class _CoverageStep(Step):
    op: Any

    @property
    def random(self) -> bool:
        return bool(self.op and self.op.random)

    def infer(self, inputs: Specs, example: Example) -> Self:
        return self


class _Whole(_CoverageStep):
    """From the image, or from its file if `op` is what decodes that."""

    def explain(self) -> list[str]:
        return ["valid_pixels: the image's size"]

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        with context.error_context(self.id.title):
            return [all_valid(sizes_of(columns[0], self.op, context.buffers))]


class _Moving(_CoverageStep):
    def explain(self) -> list[str]:
        return [f"valid_pixels: following {self.op!r}"]

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        with context.error_context(self.id.title):
            builder = MoveBuilder(*image_sizes(columns[0]).T.copy())
            self.op._move(builder, context.draws(self.id.key))
        rows: Any = columns[0].values
        for move in builder.moves:
            rows = [self._moved(valid, move.of_sample(row)) for row, valid in enumerate(rows)]
        return [Column(rows)]

    def _moved(self, valid: Array, move: Move) -> Array:
        pads = isinstance(move, PadMove) and isinstance(kind_of(self.op), Letterbox | PadTo)
        if not pads and not any(valid.strides) and valid[0, 0]:
            return np.broadcast_to(True, (int(move.height), int(move.width)))
        wanted = {"filter": "nearest", "fill": int(not pads)}
        changes: dict[str, Any] = {name: value for name, value in wanted.items() if name in vars(move)}
        result = moved(valid.view(np.uint8)[None, ..., None], [replace(move, **changes)])
        return np.asarray(result[0][..., 0]).view(bool)
