"""The base classes of geometric transforms."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal, TypeAlias

from feedline.batch.context import Draws
from feedline.core.spec import Array, Spec, image_axes, resize_spec
from feedline.ops.apply_moves import apply_moves, require_blendable
from feedline.ops.arguments import NEAREST_FILTERS
from feedline.ops.image import as_hwc, check_color, from_hwc, get_image_size, require_image
from feedline.ops.moves import (
    FillingMove,
    Move,
    MoveBuilder,
    ResizeMove,
    SamplingMove,
    WarpMove,
    draw_moves,
    is_edit,
    trace_moves,
)
from feedline.ops.pixel_ops import require_editable_size
from feedline.ops.step import Step
from feedline.ops.transform import Transform

ReferenceKind: TypeAlias = Literal["mask", "objects", "window"]


class Geometric(Transform):
    """A transform that only describes its moves. Its output spec, its fusion and its targets follow from those."""

    _column_by_column = True
    _can_mirror: ClassVar[bool] = False
    """Whether it may turn left hands into right ones."""

    @abstractmethod
    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        """Add the moves. Which kinds there are may depend on the builder's ints, but not on what its arrays hold."""

    @property
    def _reference_kind(self) -> ReferenceKind | None:
        """The kind of column that decides where it crops, by way of `BatchContext.choices`."""
        return None

    @property
    def _has_params(self) -> bool:
        return self.random or self._reference_kind is not None

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        for move in self._trace(spec):
            _check_move(spec, move)
            height, width = (side if isinstance(side, int) else None for side in (move.height, move.width))
            spec = resize_spec(spec, height, width)
        return spec

    def apply(self, batch: Array, drawn: Any, spec: Spec) -> Any:
        has_drawn = isinstance(self, RandomGeometric) and self._has_params
        moves = drawn if has_drawn else self._trace(spec)
        images = apply_moves(as_hwc(batch, spec), moves)
        if isinstance(images, list):
            return [from_hwc(image[None], spec)[0] for image in images]
        return from_hwc(images, spec)

    def _trace(self, spec: Spec) -> list[Move]:
        """Return the moves that it would make on images with this spec. See `trace_moves`."""
        return trace_moves(self, *image_axes(spec)[:2])


class RandomGeometric(Geometric):
    """A geometric transform whose moves depend on the draws."""

    def draw(self, draws: Draws, spec: Spec) -> list[Move]:
        return draw_moves(self, draws, *get_image_size(spec))

    def _take_params(self, drawn: list[Move], row: int) -> list[Move]:
        return [move.take_one(row) for move in drawn]


def trace_step(step: Step) -> list[Move]:
    """Return what the planner can know of a step's moves. A step that is not geometric has none."""
    return step.op._trace(step.inputs[0]) if isinstance(step.op, Geometric) else []


def _check_move(spec: Spec, move: Move) -> None:
    if isinstance(move, WarpMove) or is_edit(move):
        require_editable_size(spec)
    if isinstance(move, FillingMove):
        check_color("fill", move.fill, spec)
    if isinstance(move, ResizeMove | SamplingMove) and move.filter not in NEAREST_FILTERS:
        require_blendable(spec, 'Cast it, or pass interpolation="nearest"')
