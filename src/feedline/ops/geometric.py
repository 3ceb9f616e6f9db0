"""The base of geometric transforms."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal

import numpy as np

from feedline.batch.context import Draws
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec, image_axes, resized
from feedline.ops.apply_moves import moved, require_blendable
from feedline.ops.image import Lengths, as_hwc, check_color, from_hwc, height_and_width, require_image
from feedline.ops.moves import DisplaceMove, Move, MoveBuilder, PadMove, ResizeMove, WarpMove
from feedline.ops.pixel_ops import require_editable_size
from feedline.ops.step import Step
from feedline.ops.transform import Transform

_NO_SAMPLES = np.empty(0, np.int64)


class Geometric(Transform):
    """Says its moves once, in `_move`. Its spec, how it fuses and every route follow from those."""

    _column_by_column = True
    _mirrors: ClassVar[bool] = False
    """Whether it may turn left hands into right ones."""

    @property
    def _looks_at(self) -> Literal["mask", "objects"] | None:
        """The target that decides where it crops, and says so in `BatchContext.choices`."""
        return None

    @abstractmethod
    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        """Which moves it makes may depend on the ints of the frame, but not on what arrays hold."""

    def _moves(self, draws: Draws, height: Lengths, width: Lengths) -> list[Move]:
        self._move(builder := MoveBuilder(height, width), draws)
        return builder.moves

    def _traced(self, spec: Spec) -> list[Move]:
        """Its moves on a batch of no samples, in which whatever may vary is an empty array."""
        height, width, _ = image_axes(spec)
        try:
            return self._moves(Draws(0, _NO_SAMPLES), height or _NO_SAMPLES, width or _NO_SAMPLES)
        except RowError as error:
            raise DataError(error.problem) from None

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        for move in self._traced(spec):
            _require_movable(spec, move)
            spec = resized(
                spec, *(side if isinstance(side, int) else None for side in (move.height, move.width))
            )
        return spec

    def apply(self, batch: Array, drawn: Any, spec: Spec) -> Any:
        results = moved(as_hwc(batch, spec), self._drawn_moves(drawn, spec))
        if isinstance(results, list):
            return [from_hwc(image[None], spec)[0] for image in results]
        return from_hwc(results, spec)

    def _drawn_moves(self, drawn: Any, spec: Spec) -> list[Move]:
        return self._traced(spec)


class RandomGeometric(Geometric):
    def draw(self, draws: Draws, spec: Spec) -> list[Move]:
        return self._moves(draws, *height_and_width(spec))

    def _drawn_moves(self, drawn: list[Move], spec: Spec) -> list[Move]:
        return drawn


def moves_of(step: Step) -> list[Move]:
    """What the planner knows of a step's geometry."""
    return step.op._traced(step.inputs[0]) if isinstance(step.op, Geometric) else []


def _require_movable(spec: Spec, move: Move) -> None:
    if isinstance(move, WarpMove):
        require_editable_size(spec)
    if isinstance(move, PadMove | WarpMove | DisplaceMove):
        check_color("fill", move.fill, spec)
    if isinstance(move, ResizeMove | WarpMove | DisplaceMove) and move.filter != "nearest":
        require_blendable(spec, 'Cast it, or pass interpolation="nearest"')
