"""Padding a batch's images to one size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.batch.column import Column, image_sizes
from feedline.batch.samples import Samples
from feedline.core.errors import DataError
from feedline.core.spec import Spec, image_axes, known_shape, resized


@dataclass(frozen=True)
class Padding:
    """Right and below. `to` and `multiple` count the image's pixels, and the column has `scale` for each of those."""

    to: tuple[int, int] | None
    multiple: int
    scale: int = 1
    fill: float | Sequence[float] = 0

    def spec(self, spec: Spec) -> Spec:
        """Of one row, where `spec` has the largest lengths."""
        own = [side and side // self.scale for side in image_axes(spec)[:2]]
        return resized(
            spec, *(side and (side + -side % self.multiple) * self.scale for side in self.to or own)
        )

    def padded(self, name: str, column: Column, samples: Samples) -> Column:
        """`column` is loaded."""
        sizes, first = image_sizes(column), column.spec()
        spec = self.spec(resized(first, *sizes.max(axis=0).tolist()))
        size = image_axes(spec)[:2]
        for row in np.flatnonzero((sizes > size).any(axis=1)).tolist():
            raise DataError(
                f"{name!r} of {samples.name(row)} is {sizes[row, 0]}x{sizes[row, 1]}, so it cannot be padded to "
                f"{size[0]}x{size[1]}. Resize it first, or give fl.collate.Pad a larger size or none"
            )
        if isinstance(column.values, np.ndarray) and spec == first:
            return column
        values: Any = column.values
        out = samples.buffers.empty((len(values), *known_shape(spec)), spec.dtype)
        for canvas, value, (height, width) in zip(out, values, sizes.tolist(), strict=True):
            if spec.layout == "CHW":
                canvas, value = canvas.transpose(1, 2, 0), value.transpose(1, 2, 0)
            canvas[:height, :width] = value
            canvas[:height, width:] = canvas[height:] = self.fill
        return Column(out, spec.layout, owned=True)
