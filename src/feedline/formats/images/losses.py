"""Noticing when 8 bits of grey or RGB leave out most of what an image holds."""

import contextlib
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from feedline.core.errors import DataError, NarrowRange
from feedline.core.spec import Array

if TYPE_CHECKING:
    from PIL.Image import Image

KEEP = 'Keep it as stored with mode="raw", given to the source or to T.Decode.'

_BITS_TAG, _SAMPLES_TAG = 258, 277
_PNG_BITS_AT = 24
_FEW_LEVELS = 64
_ALIKE = 2  # levels either side of the ground's
_INK = (
    "its drawing lies only in its alpha channel, so it would be blank. Lay it on a colour with "
    'T.Decode(background=255), or keep alpha with mode="raw".'
)
_BANDS = f"it has further bands or pages, which 8-bit RGB cannot hold. {KEEP} For the first alone, see strict=False."


NARROW_RANGE = NarrowRange(
    "it has 16 bits but uses only a part of their range, as a 12-bit scan or a depth map does, so its highest 8 "
    f"would be dark or flat. {KEEP} To take the highest 8 all the same, begin with T.Decode(strict=False)."
)


def refuse_loss(image: "Image", pixels: Array, *, has_background: bool) -> None:
    """Raise if `pixels`, which were made from the loaded image, lack its drawing or its bands. It spoils `image`."""
    if image.has_transparency_data and not has_background and not is_deep_grey(image):
        alpha = (image if "A" in image.mode else image.convert("RGBA")).getchannel("A")
        counts = alpha.histogram()
        if image.format == "TIFF" and counts[0] + counts[255] < sum(counts) / 2:
            raise DataError(_BANDS)  # writers call any fourth band alpha
        if np.count_nonzero(counts) > 1 and _hides_ink(pixels, alpha, int(np.flatnonzero(counts)[0])):
            raise DataError(_INK)
    if image.format == "TIFF" and _has_more_bands(image):
        raise DataError(_BANDS)


def is_16_bit(image: "Image", content: bytes) -> bool:
    """Whether an image that is not yet loaded stores 16 bits a sample, with no word of how many are in use."""
    if image.format == "PNG":
        return content[_PNG_BITS_AT] == 16 and b"sBIT" not in content[: content.find(b"IDAT")]
    if image.format == "PPM":  # Pillow scales by any other stated maximum
        return is_deep_grey(image) and cast(Any, image).tile[0][0] == "raw"
    return bits_of_tiff(image) == 16 or (image.format == "JPEG2000" and is_deep_grey(image))


def has_narrow_range(image: "Image", pixels: Array) -> bool:
    """Of a loaded 16-bit image and its highest 8 bits. A blank image loses nothing."""
    if is_deep_grey(image):
        return bool((pixels.max() < 128 or np.ptp(pixels) < _FEW_LEVELS - 1) and np.ptp(np.asarray(image)))
    return bool(pixels.max() < 128)  # of colours, Pillow gives only the high byte


def bits_of_tiff(image: "Image") -> int:
    """0 for another format."""
    return int(getattr(image, "tag_v2", {}).get(_BITS_TAG, [0])[0])


def is_deep_grey(image: "Image") -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def _hides_ink(pixels: Array, alpha: "Image", clearest: int) -> bool:
    """Whether nearly all that shows has the colour of what does not."""
    from PIL import Image

    colours = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    shown = np.reshape(
        colours.histogram(alpha.point([255 * (level > clearest) for level in range(256)])), (-1, 256)
    )
    grounds = (np.reshape(colours.histogram(), (-1, 256)) - shown).argmax(axis=1, keepdims=True)
    alike = shown.sum(axis=1, where=abs(np.arange(256) - grounds) <= _ALIKE)
    return bool(alike.min() > 0.9 * shown[0].sum())


def _has_more_bands(tiff: Any) -> bool:
    """A smaller page is a thumbnail."""
    if tiff.tag_v2.get(_SAMPLES_TAG, 1) > len(tiff.getbands()):
        return True
    size = tiff.size
    with contextlib.suppress(Exception):  # there is no second page, or it is damaged
        tiff.seek(1)
        return bool(tiff.size == size)
    return False
