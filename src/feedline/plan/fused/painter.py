"""The last pass of a fused stage, which writes the batch."""

from collections.abc import Sequence

import numpy as np

from feedline import kernels
from feedline.batch.column import Column
from feedline.batch.framed import Framed
from feedline.batch.samples import Samples
from feedline.batch.views import ImageViews, require
from feedline.core.spec import Array, known_shape, resized
from feedline.plan.fused.layers import Layers, border_params
from feedline.plan.fused.lut import Lut
from feedline.steps.transform import VectorisedStep


class Painter:
    """Takes the rows of one batch in order, in one piece or several."""

    def __init__(
        self, lut: Lut, erasing: Sequence[VectorisedStep], samples: Samples, only_moves: bool, as_planes: bool
    ) -> None:
        """With `as_planes`, a stack of HWC images is a view of planes."""
        self._lut, self._erasing, self._samples = lut, erasing, samples
        self._may_defer = only_moves and lut.spec.layout != "CHW"
        self._is_transposed = as_planes and only_moves and lut.spec.layout == "HWC"
        self._stacked: Array | None = None
        self._ragged: list[Array] = []
        self._deferred: list[Framed] = []
        self._done = 0

    def column(self) -> Column:
        if self._deferred and (framed := Framed.concatenated(self._deferred)) is not None:
            return Column(framed, self._lut.spec.layout)
        values = self._ragged if self._stacked is None else self._stacked
        return Column(values, self._lut.spec.layout, owned=True)

    def add(self, layers: Layers, rows: slice, views: ImageViews) -> None:
        """Some rows. The size is an int in every piece of a batch, and the same one, or in none."""
        start, self._done = self._done, self._done + len(views)
        samples = self._samples.part(start, self._done)
        if isinstance(layers.height, int) and isinstance(layers.width, int):
            if self._stacked is None:
                self._stacked = self._empty(len(self._samples), layers.height, layers.width)
            self._paint(
                self._stacked[start : self._done], views, layers, (layers.height, layers.width), samples
            )
            return
        sizes, border = (
            np.stack(np.broadcast_arrays(layers.height, layers.width), axis=1)[rows],
            layers.border,
        )
        if self._may_defer and not (border and border.mode != "constant"):
            fill = tuple(border_params(border, views.channels)[1].tolist()) if border else None
            self._deferred.append(Framed(views, sizes, fill, resized(self._lut.spec, None, None)))
            return
        images: dict[int, Array] = {}
        for size in np.unique(sizes, axis=0).tolist():
            chosen = np.flatnonzero((sizes == size).all(axis=1))
            self._paint(
                out := self._empty(len(chosen), *size), views[chosen], layers, size, samples.take(chosen)
            )
            images.update(zip(chosen.tolist(), out, strict=True))
        self._ragged += [images[row] for row in range(len(views))]

    def _empty(self, count: int, height: int, width: int) -> Array:
        spec = resized(self._lut.spec, height, width)
        if self._is_transposed:
            return self._samples.buffers.empty_planes((count, *known_shape(spec)))
        return self._samples.buffers.empty((count, *known_shape(spec)), spec.dtype)

    def _paint(
        self, out: Array, views: ImageViews, layers: Layers, size: Sequence[int], samples: Samples
    ) -> None:
        spec = resized(self._lut.spec, *size)
        params = self._lut.params(layers.border, self._is_transposed or spec.layout == "CHW")
        out = out.transpose(0, 3, 1, 2) if self._is_transposed else out
        rects = np.empty((len(self._erasing), len(views)), kernels.rects.RECT)
        for row, step in zip(rects, self._erasing, strict=True):  # copied as bytes, to keep the GIL
            row.data.cast("B")[:] = step.op.draw(samples.draws(step.place.key), spec).data.cast("B")
        tile = np.empty((len(params.scale), *size), np.uint8)
        rows = out.reshape(len(out), -1).view(params.table.dtype)
        require(out.flags.carray and rows.shape == (len(views), tile.size))
        kernels.geometry.paint.paint(rows, views.real(len(tile)), rects, params, tile)
