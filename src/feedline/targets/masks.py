"""From masks as people store them to one class number for each pixel."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.column import Column
from feedline.core.errors import DataError, RowError, renumbering
from feedline.core.spec import Array, Spec
from feedline.formats.images.masks import stored_masks
from feedline.targets.kinds import Mask
from feedline.transforms.decoding import ENCODED
from feedline.transforms.image import as_hwc

_BINARY = (0, 0), (255, 1)


@dataclass(frozen=True)
class MaskReader:
    mask: Mask
    dtype: np.dtype[np.generic] | None = None
    """Of the classes. While it is being learned, each mask keeps its own."""

    def read(self, column: Column, spec: Spec, buffers: Buffers) -> list[Array]:
        """`spec` is that of the stored column: files' contents, or arrays."""
        masks = []
        for row, (pixels, lossy) in enumerate(self._stored(column, spec, buffers)):
            try:
                masks.append(self._narrowed(self._classes(pixels, lossy)))
            except DataError as error:
                raise RowError(row, str(error)) from None
        return masks

    def _stored(self, column: Column, spec: Spec, buffers: Buffers) -> Iterator[tuple[Array, bool]]:
        """Each as HWC, and whether its values are only close to what was saved."""
        if spec != ENCODED:
            values = column.loaded(buffers).values
            assert isinstance(values, list | np.ndarray)
            yield from ((as_hwc(pixels[None], spec)[0], False) for pixels in values)
            return
        for rows, spans in column.spans(buffers):
            with renumbering(rows):
                yield from stored_masks(
                    spans, buffers, colours=self._by_colour or self.mask.values == "binary"
                )

    def _classes(self, pixels: Array, lossy: bool) -> Array:
        is_binary = self.mask.values == "binary"
        if lossy and not is_binary:
            raise DataError(
                'the mask is a JPEG, which blurs classes. If it is black and white pass values="binary", '
                "and otherwise save it as PNG"
            )
        if pixels.shape[2] in (2, 4):
            if not self._by_colour and (pixels[..., -1] != pixels[0, 0, -1]).any():
                raise DataError("the mask is partly transparent, which says no class. Save it without alpha")
            pixels = pixels[..., :-1]
        if pixels.shape[2] not in (1, 3):
            raise DataError(
                f"the mask has {pixels.shape[2]} channels. For one for each class, see fl.targets.Aligned"
            )
        if lossy:
            return np.asarray(pixels[..., pixels.shape[2] // 2] > 127).view(np.uint8)
        if pixels.dtype == bool:
            pixels = pixels.view(np.uint8) * np.uint8(255 if is_binary else 1)
        if self._by_colour:
            if pixels.dtype != np.uint8:
                raise DataError(
                    f"values lists colours, but the mask is {pixels.dtype}. List its stored values"
                )
            return self._looked_up(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
        if pixels.shape[2] == 3 and (coloured := (pixels[..., 1:] != pixels[..., :1]).any(axis=2)).any():
            raise DataError(
                f"the mask has colours, such as {tuple(pixels[coloured][0].tolist())}. "
                "Give the class of each, as in values={(0, 0, 0): 0, (128, 0, 0): 1}"
            )
        return self._looked_up(pixels[..., :1]) if self.mask.values else pixels[..., 0]

    def _looked_up(self, pixels: Array) -> Array:
        keys, classes = self._table
        flat = np.array(pixels, order="C").reshape(-1, pixels.shape[2])
        out = np.empty(len(flat), classes.dtype)
        if (place := kernels.masks.look_up(out, flat, keys, classes)) >= 0:
            value = tuple(flat[place].tolist()) if self._by_colour else flat[place, 0]
            lacking = (
                'is neither 0 nor 255, as "binary" says' if self.mask.values == "binary" else "values lacks"
            )
            row, column = divmod(place, pixels.shape[1])
            raise DataError(
                f"the mask has {value} in row {row} and column {column}, which {lacking}. "
                "Give it a class in values, or mend the mask"
            )
        return out.reshape(pixels.shape[:2])

    def _narrowed(self, classes: Array) -> Array:
        narrowed = classes.astype(self.dtype or classes.dtype, order="C", copy=False)
        if narrowed.itemsize < classes.itemsize and (narrowed != classes).any():
            raise DataError(
                f"the mask holds {classes.max()}, but the first ones were {self.dtype}. "
                "Save them all with 16 bits, or give the classes with values"
            )
        return narrowed

    @property
    def _by_colour(self) -> bool:
        return isinstance(self.mask.values, tuple) and isinstance(self.mask.values[0][0], tuple)

    @functools.cached_property
    def _table(self) -> tuple[Array, Array]:
        keys, classes = map(
            np.array, zip(*(_BINARY if self.mask.values == "binary" else self.mask.values), strict=True)
        )
        return keys @ [1 << 16, 1 << 8, 1] if self._by_colour else keys, classes.astype(
            np.min_scalar_type(classes.max())
        )
