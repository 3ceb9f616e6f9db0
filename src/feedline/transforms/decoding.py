"""From the bytes of an image file to its pixels."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import Field

from feedline.batch.samples import Samples
from feedline.core.errors import DataError, RowError, warn
from feedline.core.spec import Array, Spec, image_axes
from feedline.formats.images.codecs import Decoding, decode
from feedline.steps.arguments import MOST_PIXELS_A_SIDE, meaning
from feedline.steps.names import built_in
from feedline.steps.transform import Transform
from feedline.transforms.image import as_hwc, from_hwc, require_image

ENCODED = Spec(bytes)
_LEAST_REDUCED_SIDE = 512

Reduction: TypeAlias = Annotated[
    bool | Annotated[int, Field(ge=16, le=MOST_PIXELS_A_SIDE)],  # a smaller number is meant as a factor
    meaning("True, False or the least side to keep, from 16 pixels"),
]


@built_in
class Decode(Transform):
    """Upright uint8 HWC pixels from an image file's content. Pixels pass through, or turn grey for `mode="L"`.

    `reduce=True` decodes a large JPEG at 1/2, 1/4 or 1/8 scale, keeping both sides at least 512, or at least
    the number given. That is quicker, and changes the size and the pixels.

    A damaged file is an error, and one that may be damaged gives a warning. `strict=False` takes whatever
    Pillow can make of either, with no warning.
    """

    mode: Literal["RGB", "L"] = "RGB"
    apply_exif: bool = True
    reduce: Reduction = False
    strict: bool = dataclasses.field(default=True, metadata={"added": True})

    _column_by_column = _keeps_geometry = True

    @property
    def _decoding(self) -> Decoding:
        side = _LEAST_REDUCED_SIDE if self.reduce is True else self.reduce
        return Decoding(self.mode, self.apply_exif, (side, side) if side else None, self.strict)

    def spec(self, spec: Spec) -> Spec:
        if _is_encoded(spec):
            return Spec(np.uint8, (None, None, self._decoding.channels), "HWC")
        if spec.dtype.kind == "U":
            raise DataError("it takes the bytes of a file, not text. To read paths, use fl.image_files")
        require_image(spec)
        height, width, channels = image_axes(spec)
        if self.mode == "RGB" or channels == 1:
            return spec
        if spec.dtype != np.uint8 or channels not in (3, None):
            raise DataError(f"{spec} is decoded already, and is not uint8 RGB. Leave this step out")
        return Spec(np.uint8, (1, height, width) if spec.layout == "CHW" else (height, width, 1), spec.layout)

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Any:
        if _is_encoded(spec):
            return [self._decoded(row, content, warn) for row, content in enumerate(batch)]
        return batch if self.spec(spec) == spec else from_hwc(_grey(as_hwc(batch, spec)), spec)

    def _apply_to(self, samples: Samples, batch: Array, drawn: None, spec: Spec) -> Any:
        if not _is_encoded(spec) or type(self).apply is not Decode.apply:
            return self.apply(batch, drawn, spec)
        return [self._decoded(row, content, partial(samples.warn, row)) for row, content in enumerate(batch)]

    def _decoded(self, row: int, content: bytes | Array, on_flaw: Callable[[str], object]) -> Array:
        try:
            return decode(bytes(content), self._decoding, on_flaw)
        except DataError as error:
            raise RowError(row, str(error)) from error.__cause__


def _is_encoded(spec: Spec) -> bool:
    """Bytes, or a row of uint8 as `np.fromfile` gives."""
    return spec == ENCODED or (spec.dtype == np.uint8 and len(spec.shape) == 1)


def _grey(images: Array) -> Array:
    from PIL import Image

    return np.stack([np.asarray(Image.fromarray(image).convert("L")) for image in images])[..., None]
