"""Moves: the seven primitives of which all geometry is made, as plain data.

A transform describes its geometry to a `MoveBuilder`, which holds sizes and no pixels. The image, its targets and a
device then each apply the resulting moves in their own way.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import numpy as np

from feedline.batch.context import Draws
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array
from feedline.kernels.edits import Map
from feedline.ops.arguments import BorderFill, Filter, PaddingMode, get_fill
from feedline.ops.image import Lengths

Color: TypeAlias = float | Sequence[float]


@dataclass(frozen=True)
class _Move:
    """A move of a whole batch. Each array in it has a row for each sample."""

    height: Lengths
    width: Lengths
    """The size after the move."""

    def take(self, rows: Array | slice) -> Self:
        """Return the move of some samples."""
        arrays: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)

    def take_one(self, row: int) -> Self:
        """Return the move of one sample, with its lengths as ints."""
        changes: dict[str, Any] = {
            name: int(value[row]) if value.dtype == np.int64 else value[row : row + 1]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, **changes)


@dataclass(frozen=True)
class FillingMove(_Move):
    """A move that may add area to the image."""

    fill: Color = field(kw_only=True)
    """The image's value in the new area."""
    fill_argument: BorderFill | None = field(default=None, kw_only=True)
    """The transform's `fill`, which may also have a value for each kind of target."""
    mode: PaddingMode = field(default="constant", kw_only=True)
    """What the new area shows. Only "constant" uses `fill`."""


@dataclass(frozen=True)
class PadMove(FillingMove):
    top: Lengths
    left: Lengths


@dataclass(frozen=True)
class CropMove(_Move):
    top: Lengths
    left: Lengths


@dataclass(frozen=True)
class FlipMove(_Move):
    chosen: Array
    vertical: bool


@dataclass(frozen=True)
class TransposeMove(_Move):
    chosen: Array


@dataclass(frozen=True)
class ResizeMove(_Move):
    filter: Filter
    mask_filter: Filter = "nearest"


@dataclass(frozen=True)
class SamplingMove(FillingMove):
    """A move that reads each pixel from some point of the image, or beyond it."""

    filter: Filter
    like_opencv: bool = field(default=False, kw_only=True)
    """Whether it blends the image's edge into the fill and rounds to the nearest level. Pillow does neither."""


@dataclass(frozen=True)
class WarpMove(SamplingMove):
    matrices: Array
    """Each maps a point of the output to the input: six entries, or eight for a perspective."""
    chosen: Array
    keeps_size: bool


@dataclass(frozen=True)
class DisplaceMove(SamplingMove):
    """Reads each pixel from a little way off, by the random field of `apply_moves.make_displacements`."""

    seeds: Array
    """A uint64 for each sample's field."""
    map: Map | None
    """The kind of field. None is torchvision's elastic one, which no edit can make."""
    options: tuple[float, ...]
    """What `Map` lists for it. For torchvision's, alpha and then sigma, each for x and y."""
    scale: int = 1
    """The field is drawn for an image that is this many times smaller, and then enlarged."""


Move: TypeAlias = PadMove | CropMove | FlipMove | TransposeMove | ResizeMove | WarpMove | DisplaceMove


class MoveBuilder:
    """Collects a transform's moves, and tracks the size of the images through them.

    A length is an int if it is the same for every image that there could be, and otherwise an array.
    """

    def __init__(self, height: Lengths, width: Lengths) -> None:
        self.height, self.width = height, width
        self.moves: list[Move] = []

    def pad(
        self,
        top: Lengths,
        left: Lengths,
        height: Lengths,
        width: Lengths,
        fill: BorderFill | None,
        mode: PaddingMode = "constant",
    ) -> None:
        """Grow to `height` x `width`, with the image at `top` and `left`."""
        height, width = _to_lengths(height), _to_lengths(width)
        if not (is_same(height, self.height) and is_same(width, self.width)):
            self.add(PadMove(height, width, _to_lengths(top), _to_lengths(left), **_fills(fill, mode)))

    def crop(self, top: Lengths, left: Lengths, height: Lengths, width: Lengths) -> None:
        """Keep a window, which must lie inside the image."""
        too_small = (self.height < height) | (self.width < width)
        if too_small is not False and np.count_nonzero(too_small):  # NumPy is slow to look at a plain bool
            raise RowError(int(np.argmax(too_small)), "it is smaller than the crop")
        self.add(CropMove(_to_lengths(height), _to_lengths(width), _to_lengths(top), _to_lengths(left)))

    def flip(self, chosen: Array, *, vertical: bool) -> None:
        """Mirror the chosen images."""
        self.add(FlipMove(self.height, self.width, chosen, vertical))

    def transpose(self, chosen: Array) -> None:
        """Swap the rows and columns of the chosen images."""
        size = self.height, self.width
        if not is_same(*size):
            size = np.where(chosen, self.width, self.height), np.where(chosen, self.height, self.width)
        self.add(TransposeMove(*size, chosen))

    def resize(
        self, height: Lengths, width: Lengths, filter: Filter, mask_filter: Filter = "nearest"
    ) -> None:
        self.add(ResizeMove(_to_lengths(height), _to_lengths(width), filter, mask_filter))

    def warp(
        self,
        matrix: Sequence[Array],
        filter: Filter,
        fill: BorderFill | None,
        mode: PaddingMode = "constant",
        *,
        size: tuple[Lengths, Lengths] | None = None,
        chosen: Array | None = None,
        like_opencv: bool = False,
    ) -> None:
        """Warp the chosen images, by default all. `matrix` has an array for each entry of `WarpMove.matrices`."""
        matrices = np.stack(matrix, axis=1)
        height, width = size or (self.height, self.width)
        chosen = np.ones(len(matrices), bool) if chosen is None else chosen
        border = _fills(fill, mode)
        self.add(
            WarpMove(height, width, filter, matrices, chosen, size is None, like_opencv=like_opencv, **border)
        )

    def displace(
        self,
        seeds: Array,
        map: Map | None,
        options: tuple[float, ...],
        filter: Filter,
        fill: BorderFill | None,
        mode: PaddingMode,
    ) -> None:
        """Displace the pixels by a random field."""
        seeds, border = seeds.view(np.uint64), _fills(fill, mode)
        self.add(
            DisplaceMove(
                self.height, self.width, filter, seeds, map, options, like_opencv=map is not None, **border
            )
        )

    def add(self, move: Move) -> None:
        self.moves.append(move)
        self.height, self.width = move.height, move.width


def draw_moves(op: Any, draws: Draws, height: Lengths, width: Lengths) -> list[Move]:
    """Return the moves that a geometric transform or a policy makes on images of these sizes.

    They depend on nothing else, so every column of a sample gets the same ones without waiting for another.
    """
    builder = MoveBuilder(height, width)
    op._move(builder, draws)
    return builder.moves


def trace_moves(op: Any, height: int | None = None, width: int | None = None) -> list[Move]:
    """Return a transform's moves on a batch of no samples, in which whatever may vary is an empty array."""
    empty = np.empty(0, np.int64)
    try:
        return draw_moves(op, Draws(0, empty), height or empty, width or empty)
    except RowError as error:
        raise DataError(error.problem) from None


def is_same(first: Lengths, second: Lengths) -> bool:
    """Whether two lengths are equal for every image that there could be."""
    return first is second or (isinstance(first, int) and isinstance(second, int) and first == second)


def is_uniform(move: Move) -> bool:
    """Whether images of one size get one size, and the same borders."""
    borders = (move.top, move.left) if isinstance(move, PadMove) else ()
    return all(isinstance(length, int) for length in (move.height, move.width, *borders))


def clamp_min(lengths: Lengths, minimum: int) -> Lengths:
    """Raise lengths to a minimum, keeping an int an int."""
    return max(lengths, minimum) if isinstance(lengths, int) else np.maximum(lengths, minimum)


def is_edit(move: Move) -> bool:
    """Whether one edit can make a move, among other edits."""
    if isinstance(move, DisplaceMove):
        return move.map is not None and move.scale == 1
    return isinstance(move, WarpMove) and move.keeps_size


def _fills(argument: BorderFill | None, mode: PaddingMode) -> dict[str, Any]:
    fill = get_fill("image", argument)
    return {"fill": 0 if fill is None else fill, "fill_argument": argument, "mode": mode}


def _to_lengths(lengths: Any) -> Lengths:
    return lengths if isinstance(lengths, np.ndarray) and lengths.ndim else int(lengths)
