"""Where releases of Pillow give other pixels than each other, and what the installed one does."""

import functools
from typing import Any

import numpy as np
from PIL import Image

from feedline.batch.context import Draws
from feedline.ops.moves import MoveBuilder, TransposeMove
from feedline.ops.resizing import Resize


class PillowResize(Resize):
    """`Resize`, but the images that Pillow would resize downwards first are transposed meanwhile."""

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        super()._move(plain := MoveBuilder(builder.height, builder.width), draws)
        height, width = plain.height, plain.width
        chosen = np.full(len(draws), resizes_down_first(builder.height - height, builder.width - width))
        if self.interpolation in ("nearest", "nearest-exact") or not chosen.any():
            builder.resize(height, width, self.interpolation)
            return
        builder.transpose(chosen)
        builder.resize(np.where(chosen, width, height), np.where(chosen, height, width), self.interpolation)
        builder.add(TransposeMove(height, width, chosen))


def resizes_down_first(rows_lost: Any, columns_lost: Any) -> Any:
    """Return whether the vertical pass comes first, given by how much each side shrinks. It takes arrays too.

    Each pass rounds, so their order shows.
    """
    return (rows_lost > 0) & (rows_lost > 2 * columns_lost) & _chooses_order()


@functools.cache
def _chooses_order() -> bool:
    """Return whether Pillow chooses, as 13 does. Earlier releases go across first."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 8), np.uint8))
    return image.resize((13, 5)) != image.resize((13, 24)).resize((13, 5))


@functools.cache
def rounds_blends() -> bool:
    """Return whether Pillow rounds a blend to the nearest level, as from 13.1 on. Earlier releases round down."""
    return Image.blend(Image.new("L", (1, 1), 0), Image.new("L", (1, 1), 1), 0.9).getpixel((0, 0)) == 1
