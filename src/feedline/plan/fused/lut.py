"""What a fused stage makes of each pixel value, found by running its steps on all 256 of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline import kernels
from feedline.core.spec import Array, Spec, known_axes, resized
from feedline.plan.fused.layers import border_params
from feedline.steps.transform import VectorisedStep
from feedline.transforms.geometry.frame import PadMove
from feedline.transforms.image import Erasing, Pointwise, as_hwc, from_hwc

_LEVELS = 256
_TOLERANCE = 2e-6  # well inside the 1e-5 that is promised
# Values that are only looked up need no arithmetic, so one compiled kernel serves every dtype of a size.
KERNEL_DTYPES = {1: np.uint8, 2: np.uint16, 4: np.float32, 8: np.uint64}


@dataclass(frozen=True)
class Lut:
    spec: Spec
    """Of the output, apart from its height and width."""
    values: Array
    """What each level becomes, by channel."""
    scale: Array
    shift: Array
    table: Array
    box_fills: Array

    @classmethod
    def of(cls, steps: Sequence[VectorisedStep], spec: Spec, exact: bool) -> "Lut":
        """A `DataError` if the steps refuse this spec, or any value that a pixel could have."""
        boxes = sum(isinstance(step.op, Erasing) for step in steps)
        channels = known_axes(resized(spec, 1, 1))[2]
        # One row of pixels: every level, then a place for each erasing step to put its colour.
        levels = (np.arange(_LEVELS + boxes) % _LEVELS).astype(np.uint8)
        row, place = from_hwc(np.tile(levels[:, None], (1, 1, 1, channels)), spec), _LEVELS
        for step in steps:
            op, (after,) = step.op, step.outputs_for((resized(spec, None, None),))
            if isinstance(op, Pointwise):
                row = op.apply(row, None, spec)
            elif isinstance(op, Erasing):
                if (paint := op._colour(spec)) is not None:
                    as_hwc(row, spec)[0, 0, place] = paint
                place += 1
            spec = after
        values = as_hwc(row, spec)[0, 0]
        scale, shift, is_linear = _line(values[:_LEVELS], exact)
        bits = values.astype(values.dtype, order="C").view(KERNEL_DTYPES[values.itemsize])
        table = bits[:_LEVELS].T[: 0 if is_linear else channels]
        return cls(
            spec,
            values[:_LEVELS].T,
            scale,
            shift,
            np.array(table, order="C"),
            np.array(bits[_LEVELS:], order="C"),
        )

    def params(self, border: PadMove | None, planar: bool) -> Any:
        return kernels.geometry.paint.PaintParams(
            planar,
            *border_params(border, len(self.scale)),
            self.scale,
            self.shift,
            self.table,
            self.box_fills,
        )


def _line(values: Array, exact: bool) -> tuple[Array, Array, bool]:
    """The scale and shift through each channel's ends, and whether they can stand for the table."""
    with np.errstate(all="ignore"):
        ends = values[[0, -1]].astype(np.float64)
        scale, shift = ((ends[1] - ends[0]) / (_LEVELS - 1)).astype(np.float32), ends[0].astype(np.float32)
        line = np.arange(_LEVELS, dtype=np.float32)[:, None] * scale + shift
        tolerance = 0 if exact or values.dtype == np.uint8 else _TOLERANCE
        fits = values.dtype in (np.uint8, np.float32) and np.allclose(line, values, tolerance, tolerance)
    return scale, shift, bool(fits)
