"""Noticing when 8 bits of grey or RGB leave out most of what an image holds."""

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.core.errors import CommonFlaw
from feedline.core.spec import Array

if TYPE_CHECKING:
    from PIL.Image import Image

KEEP = 'Keep it as stored with mode="raw", given to the source or to T.Decode.'

_BITS_TAG, _SAMPLES_TAG = 258, 277
_PNG_BITS_AT = 24
_FEW_LEVELS = 64
_ALIKE = 2  # levels either side of the ground's

_ONCE = "Other such files give no warning."
_CRUSHED = CommonFlaw(
    f"its 16 bits are cut to the highest 8, which leaves under {_FEW_LEVELS} levels, as with a 12-bit scan or a "
    f"depth map. {KEEP} {_ONCE}"
)
_INK = CommonFlaw(
    "its drawing lies only in its alpha channel, which is dropped. Lay it on a colour with "
    f'T.Decode(background=255), or keep alpha with mode="raw". {_ONCE}'
)
_BANDS = CommonFlaw(f"it has further bands or pages, which are dropped. {KEEP} {_ONCE}")


def loss_in(image: "Image", pixels: Array, content: bytes, *, has_background: bool) -> CommonFlaw | None:
    """`pixels` were made from the loaded image, which is of no use afterwards."""
    if _is_crushed(image, pixels, content):
        return _CRUSHED
    if image.has_transparency_data and not has_background and not is_deep_grey(image):
        alpha = (image if "A" in image.mode else image.convert("RGBA")).getchannel("A")
        counts = alpha.histogram()
        if image.format == "TIFF" and counts[0] + counts[255] < sum(counts) / 2:
            return _BANDS  # writers call any fourth band alpha
        if np.count_nonzero(counts) > 1 and _hides_ink(pixels, alpha, int(np.flatnonzero(counts)[0])):
            return _INK
    return _BANDS if image.format == "TIFF" and _has_more_bands(image) else None


def bits_of_tiff(image: "Image") -> int:
    """0 for another format."""
    return int(getattr(image, "tag_v2", {}).get(_BITS_TAG, [0])[0])


def is_deep_grey(image: "Image") -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def _is_crushed(image: "Image", pixels: Array, content: bytes) -> bool:
    if is_deep_grey(image):
        return bool(np.ptp(pixels) < _FEW_LEVELS - 1 and np.ptp(np.asarray(image)))
    # Of colours, Pillow gives only the high byte.
    bits = content[_PNG_BITS_AT] if image.format == "PNG" else bits_of_tiff(image)
    return bits == 16 and pixels.max() < _FEW_LEVELS - 1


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
