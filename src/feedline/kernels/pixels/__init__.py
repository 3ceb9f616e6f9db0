"""Colour, blur and warps: each image runs its own short program of edits."""

from typing import TYPE_CHECKING

from feedline.core.extras import loading_at_first_use

if TYPE_CHECKING:
    from feedline.kernels.pixels import colour as colour
    from feedline.kernels.pixels import policies as policies
    from feedline.kernels.pixels import program as program
else:
    __getattr__ = loading_at_first_use(__name__)
