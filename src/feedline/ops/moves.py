"""The seven moves that all geometry is made of, and the frame that a transform says them to.

A frame holds no pixels. It keeps the size, and a list of moves that each route then makes in its own way:
on arrays, on views of them, or on a device.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np

from feedline.core.errors import RowError
from feedline.core.spec import Array
from feedline.ops.arguments import BorderFill, Filter, PaddingMode, fill_for
from feedline.ops.image import Lengths

Color: TypeAlias = float | Sequence[float]


@dataclass(frozen=True)
class _Move:
    """Any array in a move has a row for each sample."""

    height: Lengths
    width: Lengths
    """The size afterwards."""

    def of_sample(self, row: int) -> Self:
        """For a batch of that sample alone."""
        arrays = {
            name: value[row : row + 1] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        ints = {name: int(value[0]) for name, value in arrays.items() if value.dtype == np.int64}
        changes: dict[str, Any] = arrays | ints
        return replace(self, **changes)


@dataclass(frozen=True)
class PadMove(_Move):
    top: Lengths
    left: Lengths
    fill: Color
    mode: PaddingMode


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


@dataclass(frozen=True)
class WarpMove(_Move):
    matrices: Array
    filter: Filter
    fill: Color
    chosen: Array
    keeps_size: bool


@dataclass(frozen=True)
class DisplaceMove(_Move):
    """Each pixel is read from a little way off, by a smooth random field: see `plain.displacements`."""

    seeds: Array
    """uint64."""
    alpha: tuple[float, float]
    sigma: tuple[float, float]
    filter: Filter
    fill: Color
    scale: int = 1
    """The field is that of an image which is so many times smaller."""


Move: TypeAlias = PadMove | CropMove | FlipMove | TransposeMove | ResizeMove | WarpMove | DisplaceMove


class MoveBuilder:
    """A length is an int if it is the same for every image that there could be, and otherwise an array."""

    def __init__(self, height: Lengths, width: Lengths, kind: str = "image", fill: Color = 0) -> None:
        """`fill` is for new area, unless a step has one for this `kind` of column."""
        self.height, self.width, self._kind, self._fill = height, width, kind, fill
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
        """Grow to a size, in which the image lies at `top` and `left`."""
        height, width = _plain(height), _plain(width)
        if not (is_same(height, self.height) and is_same(width, self.width)):
            self.add(PadMove(height, width, _plain(top), _plain(left), self._filling(fill), mode))

    def crop(self, top: Lengths, left: Lengths, height: Lengths, width: Lengths) -> None:
        """Keep a window, which is inside the image."""
        too_small = (self.height < height) | (self.width < width)
        if too_small is not False and np.any(too_small):  # NumPy is slow to look at a plain bool
            raise RowError(int(np.argmax(too_small)), "it is smaller than the crop")
        self.add(CropMove(_plain(height), _plain(width), _plain(top), _plain(left)))

    def flip(self, chosen: Array, *, vertical: bool) -> None:
        self.add(FlipMove(self.height, self.width, chosen, vertical))

    def transpose(self, chosen: Array) -> None:
        """Swap the rows and columns of the chosen images."""
        size = self.height, self.width
        if not is_same(*size):
            size = np.where(chosen, self.width, self.height), np.where(chosen, self.height, self.width)
        self.add(TransposeMove(*size, chosen))

    def resize(self, height: Lengths, width: Lengths, filter: Filter) -> None:
        self.add(ResizeMove(_plain(height), _plain(width), filter))

    def warp(
        self,
        matrix: Sequence[Array],
        filter: Filter,
        fill: BorderFill | None,
        *,
        size: tuple[Lengths, Lengths] | None = None,
        chosen: Array | None = None,
    ) -> None:
        """`matrix` takes a place in the result to its source: six entries, or eight for a perspective."""
        matrices, (height, width) = np.stack(matrix, axis=1), size or (self.height, self.width)
        chosen = np.ones(len(matrices), bool) if chosen is None else chosen
        self.add(
            WarpMove(height, width, matrices, filter, self._filling(fill), chosen, keeps_size=size is None)
        )

    def displace(
        self,
        seeds: Array,
        alpha: tuple[float, float],
        sigma: tuple[float, float],
        filter: Filter,
        fill: BorderFill | None,
    ) -> None:
        self.add(
            DisplaceMove(
                self.height, self.width, seeds.view(np.uint64), alpha, sigma, filter, self._filling(fill)
            )
        )

    def _filling(self, given: BorderFill | None) -> Color:
        return self._fill if (own := fill_for(self._kind, given)) is None else own

    def add(self, move: Move) -> None:
        self.moves.append(move)
        self.height, self.width = move.height, move.width


def is_same(one: Lengths, other: Lengths) -> bool:
    """Whether two lengths are equal for every image that there could be."""
    return one is other or (isinstance(one, int) and isinstance(other, int) and one == other)


def is_uniform(move: Move) -> bool:
    """Whether images of one size get one size, and the same borders."""
    borders = (move.top, move.left) if isinstance(move, PadMove) else ()
    return all(isinstance(length, int) for length in (move.height, move.width, *borders))


def at_least(lengths: Lengths, least: int) -> Lengths:
    return max(lengths, least) if isinstance(lengths, int) else np.maximum(lengths, least)


def _plain(lengths: Any) -> Lengths:
    """NumPy's scalars as ints."""
    return lengths if isinstance(lengths, np.ndarray) and lengths.ndim else int(lengths)
