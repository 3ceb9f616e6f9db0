"""The numbers that a mask file stores, which decoding it as a picture would destroy."""

from typing import TYPE_CHECKING

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.deferred import Spans
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array
from feedline.formats.images import raw
from feedline.formats.images.codecs import Decoding, load, opened, pixels_of, turn_needed, upright
from feedline.formats.images.losses import bits_of_tiff
from feedline.formats.images.png import stored_pixels

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile


def stored_masks(spans: Spans, buffers: Buffers, *, colours: bool) -> list[tuple[Array, bool]]:
    """Each upright as HWC, and whether its format is lossy. A palette gives its indices, or else its `colours`."""
    masks = []
    for row, pixels in enumerate(stored_pixels(spans, buffers)):
        try:
            if pixels is None or (colours and _has_levels_to_expand(spans[row])):
                masks.append(_read_mask_with_pillow(spans[row], colours))
            else:
                masks.append((np.atleast_3d(pixels), False))
        except DataError as error:
            raise RowError(row, str(error)) from error.__cause__
    return masks


def _has_levels_to_expand(png: bytes) -> bool:
    """Whether its samples are a palette's indices, or of under 8 bits."""
    bits, colour_type = png[24:26]
    return bits < 8 or colour_type == 3


def _would_change_samples(image: "ImageFile", content: bytes, colours: bool) -> bool:
    """Whether Pillow may stretch its few levels, or cut its 16-bit colours to 8, where our kernel does neither."""
    if image.format == "PNG":
        return not (colours and _has_levels_to_expand(content))
    if (bits := bits_of_tiff(image)) == 16:
        return len(image.getbands()) > 1
    return not colours and (raw.stated_maximum(image) is not None or (bits in (2, 4) and image.mode == "L"))


def _read_mask_with_pillow(content: bytes, colours: bool) -> tuple[Array, bool]:
    with opened(content, Decoding()) as image:
        if image.format in ("JPEG", "MPO"):
            return pixels_of(content, Decoding()), True
        if _would_change_samples(image, content, colours):
            return raw.decode(content, Decoding()), False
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
