"""Any ordinary image, through the stock decoders: simplejpeg where it has no complaint, else Pillow."""

import contextlib
import io
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from feedline.core.errors import DataError, warn
from feedline.core.spec import Array
from feedline.formats.jpeg import damage

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

MOST_PIXELS = 2**28

# Pillow knows more, and some of those run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_ORIENTATION_TAG, _BITS_TAG = 274, 258
_PARTLY_READ = re.compile("truncated|when reading image file", re.IGNORECASE)  # in Pillow's words
_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_CODEC_BYTES_A_PIXEL, _LEAST_PROBED, _MOST_PROBED = 24, 2**28, 2**30
_REMEDY = "Replace the file, or leave it out."


@dataclass(frozen=True)
class Decoding:
    mode: Literal["RGB", "L"] = "RGB"
    apply_exif: bool = True
    at_least: tuple[int, int] | None = None
    """A JPEG is decoded at 1/2, 1/4 or 1/8 scale, the smallest that keeps this upright height and width."""
    strict: bool = True

    @property
    def channels(self) -> int:
        return 3 if self.mode == "RGB" else 1


def decode(content: bytes, decoding: Decoding, on_flaw: Callable[[str], object] = warn) -> Array:
    """The first frame, as a new uint8 HWC array. `on_flaw` is told of what may or may not be damage."""
    return np.require(pixels_of(content, decoding, on_flaw), requirements=["C", "W"])


def size_of(content: bytes, decoding: Decoding) -> tuple[int, int]:
    """The height and width that `decode` would give, from the header alone."""
    with _opened(content, decoding) as image:
        height, width, _ = _scaled(image, orientation := _turn_needed(image, decoding), decoding)
        return (width, height) if orientation > 4 else (height, width)


def pixels_of(content: bytes, decoding: Decoding, on_flaw: Callable[[str], object] = warn) -> Array:
    """Like `decode`, but read-only and with any strides."""
    with _opened(content, decoding) as image:
        height, width, scale = _scaled(image, orientation := _turn_needed(image, decoding), decoding)
        pixels, flaw = _by_simplejpeg(content, image, height, width, decoding)
        if pixels is None:
            pixels = _by_pillow(image, scale, decoding)
        if pixels.shape[:2] != (height, width):
            raise ValueError(f"its header says {height}x{width}, but it is {len(pixels)}x{pixels.shape[1]}")
    if flaw:
        on_flaw(flaw)
    pixels = np.broadcast_to(pixels, (height, width, decoding.channels))
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


@contextlib.contextmanager
def _opened(content: bytes, decoding: Decoding) -> Iterator["ImageFile"]:
    """The image with its header read. Whatever goes wrong with it, but memory, is a `DataError`."""
    image = None
    try:
        image = _open_despite_metadata(content, decoding)
        if image.height * image.width > MOST_PIXELS:
            size = f"{image.height:,}x{image.width:,}"
            raise DataError(
                f"the image is {size}, over the limit of {MOST_PIXELS:,} pixels. Shrink it first."
            )
        yield image
    except (DataError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers fail in many ways
        _check_memory(image)
        raise DataError(f"the image cannot be decoded: {str(error).rstrip('.')}. {_REMEDY}") from error


def _check_memory(image: "ImageFile | None") -> None:
    """Codecs report a failed allocation in the words that they have for damage, so make one like theirs."""
    needed = _CODEC_BYTES_A_PIXEL * image.height * image.width if image else 0
    try:
        np.empty(min(max(needed, _LEAST_PROBED), _MOST_PROBED), np.uint8)  # untouched, so it costs nothing
    except MemoryError:
        raise MemoryError(
            "Memory ran out while decoding an image. Allow more, or use fewer workers."
        ) from None


def _open_despite_metadata(content: bytes, decoding: Decoding) -> "ImageFile":
    """A JPEG is given an end, since `damage` and not Pillow judges whether it is whole."""
    is_jpeg = content.startswith(_JPEG)
    try:
        return _open(content + damage.END if is_jpeg and not content.endswith(damage.END) else content)
    except (SyntaxError, ValueError, OSError):
        if is_jpeg:  # our kernels pass over such metadata too
            return _open(damage.without_metadata(content) + damage.END)
        if content.startswith(_PNG) and not decoding.strict:
            return _open(b"".join(_critical_chunks(content)))
        raise


def _critical_chunks(png: bytes) -> Iterator[bytes]:
    yield _PNG
    start = len(_PNG)
    while start < len(png):
        stop = start + 12 + int.from_bytes(png[start : start + 4], "big")
        if png[start + 4 : start + 5].isupper():
            yield png[start:stop]
        start = stop


def _open(content: bytes) -> "ImageFile":
    """`Image.open` would also apply Pillow's own pixel limit, which is a global setting."""
    from PIL import Image

    if not content:
        raise DataError(f"the image is empty (0 bytes). {_REMEDY}")
    Image.init()
    for name in _FORMATS:
        factory, accepts = Image.OPEN.get(name, (None, None))
        if factory and accepts and accepts(content[:16]) is True:
            return factory(io.BytesIO(content), "")
    known = ", ".join(_FORMATS)
    raise DataError(f"it is not an image in a known format ({known}): it starts {content[:16]!r}. {_REMEDY}")


def _turn_needed(image: "ImageFile", decoding: Decoding) -> int:
    """The EXIF orientation to apply to what the decoder gives."""
    if image.format != "TIFF":
        return _orientation(image) if decoding.apply_exif else 1
    # Pillow turns a TIFF upright by itself.
    orientation = 1 if decoding.apply_exif else _orientation(image)
    return {6: 8, 8: 6}.get(orientation, orientation)


def _orientation(image: "ImageFile") -> int:
    from PIL import Image

    try:  # PNG's own method would decode the whole image, to look for metadata behind it
        orientation: Any = Image.Image.getexif(image).get(_ORIENTATION_TAG)
    except (SyntaxError, ValueError, struct.error):  # broken metadata does not spoil the picture
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _scaled(image: "ImageFile", orientation: int, decoding: Decoding) -> tuple[int, int, int]:
    """The height and width before turning, and what they were divided by."""
    if decoding.at_least and _is_jpeg(image):
        least_height, least_width = decoding.at_least[:: -1 if orientation > 4 else 1]
        for scale in (8, 4, 2):
            height, width = -(-image.height // scale), -(-image.width // scale)
            if height >= least_height and width >= least_width and scale <= min(image.size):
                return height, width, scale
    return image.height, image.width, 1


def _is_jpeg(image: "ImageFile") -> bool:
    return image.format in ("JPEG", "MPO")


def _by_simplejpeg(
    content: bytes, image: "ImageFile", height: int, width: int, decoding: Decoding
) -> tuple[Array | None, str | None]:
    """The pixels, unless they are left to Pillow, and any flaw."""
    import simplejpeg

    if not _is_jpeg(image):
        return None, None
    space = {"L": "GRAY", "CMYK": "CMYK"}.get(image.mode, "RGB")
    least_height, least_width = (1, 1) if space == "CMYK" else (height, width)
    try:
        pixels: Array = simplejpeg.decode_jpeg(
            content, space, min_height=least_height, min_width=least_width, strict=True
        )
    except ValueError:
        return None, damage.flaw_in(content, space) if decoding.strict else None
    # These were only checked. For a tiny image, simplejpeg may choose another scale than ours.
    if space == "CMYK" or min(image.size) < 8:
        return None, None
    if pixels.shape[2] > decoding.channels:
        from PIL import Image

        return np.asarray(Image.fromarray(pixels).convert("L"))[..., None], None
    return pixels, None


def _by_pillow(image: "ImageFile", scale: int, decoding: Decoding) -> Array:
    if scale > 1:
        image.draft(None, (image.width // scale, image.height // scale))
    (_load_whole if decoding.strict else _load_what_there_is)(image)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        bits = getattr(image, "tag_v2", {}).get(_BITS_TAG, [16])[0]  # a TIFF may use only 12
        return np.asarray(np.right_shift(np.asarray(image), bits - 8), np.uint8)[..., None]
    if image.mode in ("I", "F"):
        raise DataError(
            "the image has signed, 32-bit or float pixels, of no set range. Save it with 8 or 16 bits."
        )
    image.info.pop("transparency", None)  # dropped anyway, and Pillow would warn about some kinds
    plain = image if image.mode in ("L", "RGB") else image.convert("RGB")
    if decoding.mode == "L" and plain.mode != "L":
        plain = plain.convert("L")
    return np.atleast_3d(plain)  # type: ignore[call-overload, no-any-return, unused-ignore]


def _load_whole(image: Any) -> None:
    """Even where the program has set Pillow's `LOAD_TRUNCATED_IMAGES`."""
    own = getattr(image, "load_read", None)

    def read(size: int) -> bytes:
        with contextlib.suppress(IndexError, struct.error):
            if part := (own or image.fp.read)(size):
                return bytes(part)
        raise OSError("image file is truncated")

    image.load_read = read
    try:
        image.load()
    finally:
        del image.load_read  # a cycle, which would keep the pixels until the next collection


def _load_what_there_is(image: "ImageFile") -> None:
    """As with `LOAD_TRUNCATED_IMAGES`, which is global, so that setting it would reach other threads."""
    try:
        image.load()
    except OSError as error:
        if not _PARTLY_READ.search(str(error)):
            raise
        _check_memory(image)
        unfinished, image.tile = bool(image.tile), []
        if unfinished and image.format == "TIFF":
            image.load_end()  # which turns it upright
