"""The `Matrix` target. On the way, each sample is its matrix above a row that holds the image's size."""

from typing import Any

import numpy as np

from feedline.batch.draws import Draws
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec
from feedline.steps.transform import Transform
from feedline.transforms.geometry.frame import (
    CropMove,
    FlipMove,
    Frame,
    Move,
    PadMove,
    ResizeMove,
    TransposeMove,
    WarpMove,
)
from feedline.transforms.image import Lengths

MATRIX, WITH_SIZE = Spec(np.float32, (3, 3)), Spec(np.float64, (4, 3))
_UNMOVED = np.eye(3)[None]


def with_sizes(matrices: Array, heights: Lengths, widths: Lengths) -> Array:
    rows = np.zeros((len(matrices), 4, 3))
    rows[:, :3], rows[:, 3, 0], rows[:, 3, 1] = matrices, heights, widths
    return rows


class WithoutSize(Transform):
    def spec(self, spec: Spec) -> Spec:
        return MATRIX

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        return batch[:, :3].astype(np.float32)


class MatrixFollowing(Transform):
    """Multiplies each matrix by what undoes the moves of the image's step `op`."""

    op: Any
    follower: Any

    def __repr__(self) -> str:
        return f"{self.op!r} on {self.follower.name!r}"

    @property
    def random(self) -> bool:
        return bool(self.op.random)

    def spec(self, spec: Spec) -> Spec:
        self.apply(np.empty((0, 4, 3)), None, spec)
        return spec

    def draw(self, draws: Draws, spec: Spec) -> Draws:
        return draws

    def apply(self, batch: Array, drawn: Draws | None, spec: Spec) -> Array:
        matrices, (height, width, _) = batch[:, :3], batch[:, 3].T.astype(np.int64, order="C")
        self.op._move(frame := Frame(height, width), drawn or Draws(0, np.arange(len(batch))))
        for move in frame.moves:
            matrices = matrices @ undoing(move, height, width, len(batch))
            height, width = move.height, move.width
        return with_sizes(matrices, height, width)


def undoing(move: Move, height: Lengths, width: Lengths, count: int) -> Array:
    """From a place after the move to that place before it, when the image had this size."""
    back = _UNMOVED.repeat(count, axis=0)
    match move:
        case PadMove():
            back[:, 0, 2], back[:, 1, 2] = -move.left, -move.top
        case CropMove():
            back[:, 0, 2], back[:, 1, 2] = move.left, move.top
        case ResizeMove():
            back[:, 0, 0], back[:, 1, 1] = width / move.width, height / move.height
        case FlipMove():
            axis = int(move.vertical)
            back[:, axis, axis], back[:, axis, 2] = -1, height if move.vertical else width
        case TransposeMove():
            back[:, :2] = back[:, 1::-1].copy()
        case WarpMove():
            back.reshape(count, 9)[:, : move.matrices.shape[1]] = move.matrices
        case _:
            raise DataError("no matrix can undo it. Leave the step or the Matrix out")
    if isinstance(move, FlipMove | TransposeMove | WarpMove):
        return np.where(move.chosen[:, None, None], back, _UNMOVED)
    return back
