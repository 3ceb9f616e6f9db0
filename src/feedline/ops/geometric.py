"""The base classes of geometric transforms."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal

from feedline.batch.context import Draws
from feedline.core.spec import Array, Spec, image_axes, resized
from feedline.ops.apply_moves import moved, require_blendable
from feedline.ops.image import as_hwc, check_color, from_hwc, height_and_width, require_image
from feedline.ops.moves import (
    DisplaceMove,
    FillingMove,
    Move,
    MoveBuilder,
    ResizeMove,
    WarpMove,
    draw_moves,
    trace_moves,
)
from feedline.ops.pixel_ops import require_editable_size
from feedline.ops.step import Step
from feedline.ops.transform import Transform


class Geometric(Transform):
    """A transform that only describes its moves. Its output spec, its fusion and its targets follow from those."""

    _column_by_column = True
    _mirrors: ClassVar[bool] = False
    """Whether it may turn left hands into right ones."""

    @abstractmethod
    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        """Add the moves. Which kinds there are may depend on the builder's ints, but not on what its arrays hold."""

    @property
    def _looks_at(self) -> Literal["mask", "objects"] | None:
        """The kind of target that decides where it crops, by way of `BatchContext.choices`."""
        return None

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        for move in self._traced(spec):
            _check_move(spec, move)
            height, width = (side if isinstance(side, int) else None for side in (move.height, move.width))
            spec = resized(spec, height, width)
        return spec

    def apply(self, batch: Array, drawn: Any, spec: Spec) -> Any:
        has_drawn = isinstance(self, RandomGeometric) and self.random
        moves = drawn if has_drawn else self._traced(spec)
        images = moved(as_hwc(batch, spec), moves)
        if isinstance(images, list):
            return [from_hwc(image[None], spec)[0] for image in images]
        return from_hwc(images, spec)

    def _traced(self, spec: Spec) -> list[Move]:
        """Return the moves that it would make on images with this spec. See `trace_moves`."""
        return trace_moves(self, *image_axes(spec)[:2])


class RandomGeometric(Geometric):
    """A geometric transform whose moves depend on the draws."""

    def draw(self, draws: Draws, spec: Spec) -> list[Move]:
        return draw_moves(self, draws, *height_and_width(spec))


def trace_step(step: Step) -> list[Move]:
    """Return what the planner can know of a step's moves. A step that is not geometric has none."""
    return step.op._traced(step.inputs[0]) if isinstance(step.op, Geometric) else []


def _check_move(spec: Spec, move: Move) -> None:
    if isinstance(move, WarpMove):
        require_editable_size(spec)
    if isinstance(move, FillingMove):
        check_color("fill", move.fill, spec)
    if isinstance(move, ResizeMove | WarpMove | DisplaceMove) and move.filter != "nearest":
        require_blendable(spec, 'Cast it, or pass interpolation="nearest"')
