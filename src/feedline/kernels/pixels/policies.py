"""Turning a policy's choices into edits."""

import math

from feedline.core.spec import Array
from feedline.kernels.geometry.views import of_sample
from feedline.kernels.jit import helper, with_gil
from feedline.kernels.pixels.edits import Kind


@with_gil
def write(
    edits: Array, kinds: Array, amounts: Array, filters: Array, fill: Array, heights: Array, widths: Array
) -> None:
    """Fill in a blank edit for each sample. Filters and sides are one for all, or one for each."""
    for sample in range(len(edits)):
        edit, kind, amount = edits[sample], kinds[sample], amounts[sample]
        edit["kind"], edit["amount"] = kind if kind < Kind.ROTATE else Kind.WARP.value, amount
        if kind < Kind.ROTATE:
            continue
        height, width = of_sample(heights, sample), of_sample(widths, sample)
        edit["filter"] = of_sample(filters, sample)
        for channel in range(3):
            edit["fill"][channel] = fill[channel]
        matrix = edit["matrix"]
        matrix[0] = matrix[4] = 1.0
        if kind == Kind.ROTATE:
            cos, sin = _tidy(math.cos(math.radians(amount))), _tidy(math.sin(math.radians(amount)))
            matrix[0], matrix[1], matrix[2] = cos, -sin, (sin * height - cos * width + width) / 2
            matrix[3], matrix[4], matrix[5] = sin, cos, (-sin * width - cos * height + height) / 2
        elif kind <= Kind.SHEAR_Y:
            matrix[1 if kind == Kind.SHEAR_X else 3] = amount
        elif kind <= Kind.SHIFT_Y:
            matrix[2 if kind == Kind.SHIFT_X else 5] = amount
        elif kind == Kind.SLIDE_X:
            matrix[2] = math.trunc(_tidy(amount * width))
        else:
            matrix[5] = math.trunc(_tidy(amount * height))


@helper
def _tidy(value: float) -> float:
    """Without the rounding error that would leave a whole number just short."""
    return round(value) if abs(value - round(value)) < 1e-9 else value
