"""Running moves and colour edits that were decided elsewhere on encoded files, with no Dataset behind them."""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext, Draws
from feedline.batch.lazy import Files
from feedline.core.errors import RowError
from feedline.core.spec import Array
from feedline.engine.planner import plan_stages
from feedline.engine.source import Options
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.geometric import RandomGeometric
from feedline.ops.image import Lengths
from feedline.ops.moves import CropMove, Move, MoveBuilder, PadMove, ResizeMove, TransposeMove, WarpMove
from feedline.ops.pixel_ops import PixelOp
from feedline.ops.step import StepId, infer_chain, no_example, run_chain
from feedline.ops.transform import BatchedStep, Transform

Part: TypeAlias = Move | Array | Transform
"""A move, or edits as an `EDIT` array with a column for each file, or a transform that draws nothing."""


class Replay:
    """The fused stages for one sequence of parts. Each call may give the parts other arrays.

    Args:
        example: Parts for any batch. All but what their arrays hold is fixed by these, such as a size that is an int.
        decode: How the files are decoded. By default as RGB.
    """

    def __init__(self, example: Sequence[Part], decode: Decode | None = None) -> None:
        self._structure = [*map(_describe_structure, example)]
        ops = [*map(_to_transform, example), decode or Decode()]
        steps = [BatchedStep(StepId(key, repr(op)), op) for key, op in enumerate(ops)]
        self._stages = plan_stages(infer_chain([steps[-1], *steps[:-1]], (ENCODED,), no_example), Options())

    def __call__(self, files: Sequence[str] | Sequence[bytes], parts: Sequence[Part]) -> Any:
        """Return the images of some paths or files' contents: stacked, or as a list if their sizes may differ."""
        if [*map(_describe_structure, parts)] != self._structure:
            raise ValueError("The parts differ from the example in more than what their arrays hold")
        rows = np.arange(len(files))
        context = BatchContext(rows, rows, rows, seed=0, recorded=dict(enumerate(parts)))
        column = Column([*files] if isinstance(files[0], bytes) else Files([*map(os.fspath, files)]))
        (column,) = run_chain(self._stages, [column], context)
        return column.load(context.buffers).values

    def explain(self) -> list[str]:
        return [line for stage in self._stages for line in stage.explain()]


class _GivenMove(RandomGeometric):
    """Takes its move from `BatchContext.recorded`. The planner, which has no samples, gets `example`."""

    example: Any

    def __repr__(self) -> str:
        return f"given {type(self.example).__name__}"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        move = (draws._recorded if len(draws) else self.example).take(draws._positions)
        if len(draws) and not np.all(fits := _fits_image(move, builder.height, builder.width)):
            raise RowError(int(np.argmin(fits)), "the move was made for an image of another size")
        builder.add(move)


class _GivenEdits(PixelOp):
    """Takes its edits from `BatchContext.recorded`."""

    count: int

    def __repr__(self) -> str:
        return "given edits"

    @property
    def _edit_count(self) -> int:
        return self.count

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        edits[:] = draws._recorded[:, draws._positions]


def _to_transform(part: Part) -> Transform:
    if isinstance(part, Transform):
        if part.random:
            raise ValueError(f"{part!r} is random. Give the moves or edits that it drew")
        return part
    return _GivenEdits(len(part)) if isinstance(part, np.ndarray) else _GivenMove(part)


def _describe_structure(part: Part) -> object:
    """Return all that is fixed about a part once it has been planned."""
    if isinstance(part, Transform):
        return part
    if isinstance(part, np.ndarray):
        return part.dtype, len(part)
    fields = vars(part).values()
    return type(part), [
        (value.dtype, value.shape[1:]) if isinstance(value, np.ndarray) else value for value in fields
    ]


def _fits_image(move: Move, height: Lengths, width: Lengths) -> Any:
    """Return, for each image, whether a move stays within it. The kernels check no bounds."""
    match move:
        case CropMove():
            fits = (move.top >= 0) & (move.top + move.height <= height)
            fits = fits & (move.left >= 0) & (move.left + move.width <= width)
        case PadMove():
            fits = (move.top >= 0) & (move.top + height <= move.height)
            fits = fits & (move.left >= 0) & (move.left + width <= move.width)
        case TransposeMove():
            fits = move.height == np.where(move.chosen, width, height)
            fits = fits & (move.width == np.where(move.chosen, height, width))
        case ResizeMove() | WarpMove(keeps_size=False):
            fits = True
        case _:
            fits = (move.height == height) & (move.width == width)
    return fits & (move.height > 0) & (move.width > 0)
