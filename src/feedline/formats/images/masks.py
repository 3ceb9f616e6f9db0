"""The numbers that a mask file stores, which decoding it as a picture would destroy."""

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.deferred import Spans
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array
from feedline.formats.images.codecs import Decoding, load, opened, pixels_of, turn_needed, upright


def stored_masks(spans: Spans, buffers: Buffers, *, colours: bool) -> list[tuple[Array, bool]]:
    """Each upright as HWC, and whether its format is lossy. A palette gives its indices, or else its `colours`."""
    masks = []
    for row in range(len(spans)):
        try:
            masks.append(_by_pillow(spans[row], colours))
        except DataError as error:
            raise RowError(row, str(error)) from error.__cause__
    return masks


def _by_pillow(content: bytes, colours: bool) -> tuple[Array, bool]:
    with opened(content, Decoding()) as image:
        if image.format in ("JPEG", "MPO"):
            return pixels_of(content, Decoding()), True
        orientation = turn_needed(image, Decoding())
        load(image, Decoding())
        if image.mode == "F":
            raise DataError("the mask holds floats, which are no classes. See fl.targets.Aligned")
        image.info.pop("transparency", None)
        pixels = np.atleast_3d(np.asarray(image.convert("RGB") if colours and image.mode == "P" else image))
    if pixels.dtype == bool:
        pixels = pixels.view(np.uint8) != 0  # Pillow's true is 255
    pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    return upright(pixels, orientation), False
