"""Decoding any ordinary image with simplejpeg or Pillow, and noticing damage or lost information."""

import contextlib
import io
import re
import struct
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import numpy as np

from feedline.batch.lazy import TIFF_STARTS
from feedline.core.errors import DataError, NarrowRange, warn
from feedline.core.spec import Array
from feedline.io import plugins
from feedline.io.sniff import USE_HEIF_PLUGIN, describe_unsupported

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

MAX_PIXELS = 2**28
_CODEC_BYTES_PER_PIXEL = 24
_MIN_PROBED, _MAX_PROBED = 2**28, 2**30  # bytes that `_check_memory` tries to allocate
_MIN_LEVELS = 64  # that the highest 8 of 16 bits must span
_COLOR_TOLERANCE = 2  # levels either side of the background's

# Pillow knows more, and some of those run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
NPY = b"\x93NUMPY"
_HEIF = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)", re.DOTALL)
_PARTLY_READ = re.compile("truncated|when reading image file", re.IGNORECASE)  # in Pillow's words

# TIFF
ORIENTATION_TAG, _PHOTOMETRIC_TAG, _PLANAR_TAG = 274, 262, 284
_SUBFILE_TAG, _BITS_TAG, _SAMPLES_TAG = 254, 258, 277
_WHITE_IS_ZERO, _IS_MASK = 0, 4

# PNG
_PNG_DEPTH_OFFSET = 24
_ZIPPED_CHUNKS = b"iCCP", b"zTXt", b"iTXt"
_MAX_METADATA_BYTES = 2**20

# JPEG
_START, _END = b"\xff\xd8", b"\xff\xd9"
_SOS, _EOI = 0xDA, 0xD9
_SEQUENTIAL, _PROGRESSIVE = {0xC0, 0xC1, 0xC9}, {0xC2, 0xCA}
_METADATA = {*range(0xE0, 0xF0), 0xFE}
_EXIF = 0xE1
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")  # not an escape, a restart or filling
_LOST_DATA = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST|progression", re.I)
_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes")
_MAX_STRAY_BYTES = 64  # that an encoder may plausibly leave after a scan

REMEDY = "Replace the file, or leave it out."
_DAMAGE_REMEDY = "Replace the file, leave it out, or take it as it is with T.Decode(strict=False)."
_USE_RAW = 'Keep it as stored with mode="raw", given to the source or to T.Decode.'
_DRAWN_IN_ALPHA = (
    "its drawing lies only in its alpha channel, so it would be blank. Lay it on a colour with "
    'T.Decode(background=255), or keep alpha with mode="raw".'
)
_MORE_BANDS = (
    f"it has further bands or pages, which 8-bit RGB cannot hold. {_USE_RAW} "
    "For the first alone, see strict=False."
)
_NARROW_RANGE = NarrowRange(
    "it has 16 bits but uses only a part of their range, as a 12-bit scan or a depth map does, so its highest 8 "
    f"would be dark or flat. {_USE_RAW} To take the highest 8 all the same, begin with T.Decode(strict=False)."
)


@dataclass(frozen=True)
class DecodeOptions:
    """How to decode an image to 8 bits."""

    mode: Literal["RGB", "L"] = "RGB"
    apply_exif: bool = True
    at_least: tuple[int, int] | None = None
    """A JPEG is decoded at 1/2, 1/4 or 1/8 scale, the smallest that keeps this upright height and width."""
    strict: bool = True
    background: tuple[int, ...] | None = None
    """The red, green and blue that show through what is transparent."""
    as_pillow: bool = False
    """Whether files that our kernels leave are opened and converted as torchvision does, with no check."""

    @property
    def channels(self) -> int:
        return 3 if self.mode == "RGB" else 1


def report_warning(warning: str) -> None:
    """Handle a decoder's warning about a file that is in no dataset. A narrow range raises instead."""
    if isinstance(warning, NarrowRange):
        raise DataError(warning)
    warn(warning)


def decode(
    content: bytes, decoding: DecodeOptions, on_warning: Callable[[str], object] = report_warning
) -> Array:
    """Decode the first frame to a new uint8 HWC array. `on_warning` is told of what may or may not be damage."""
    return np.require(decode_view(content, decoding, on_warning), requirements=["C", "W"])


def decode_view(
    content: bytes, decoding: DecodeOptions, on_warning: Callable[[str], object] = report_warning
) -> Array:
    """Decode as `decode` does, but to a read-only array with any strides."""
    if decoding.as_pillow:
        with _open_as_pillow(content) as pillow_image:
            return np.asarray(pillow_image.convert("RGB"))
    with open_image(content, decoding) as image:
        orientation = find_pending_orientation(image, decoding)
        height, width, scale = _choose_scale(image, orientation, decoding)
        pixels, warning = _decode_with_simplejpeg(content, image, height, width, decoding)
        if pixels is None:
            has_16_bits = is_16_bit(image, content)
            pixels = _decode_with_pillow(image, scale, decoding)
            if decoding.strict:
                if has_16_bits and _has_narrow_range(image, pixels):
                    warning = _NARROW_RANGE
                _refuse_loss(image, pixels, has_background=bool(decoding.background))
        if pixels.shape[:2] != (height, width):
            raise ValueError(f"its header says {height}x{width}, but it is {len(pixels)}x{pixels.shape[1]}")
    if warning:
        on_warning(warning)
    return apply_orientation(np.broadcast_to(pixels, (height, width, decoding.channels)), orientation)


def read_size(content: bytes, decoding: DecodeOptions) -> tuple[int, int]:
    """Return the height and width that `decode` would give, from the header alone."""
    if decoding.as_pillow:
        with _open_as_pillow(content) as pillow_image:
            return pillow_image.height, pillow_image.width
    with open_image(content, decoding) as image:
        orientation = find_pending_orientation(image, decoding)
        height, width, _ = _choose_scale(image, orientation, decoding)
        return (width, height) if orientation > 4 else (height, width)


def read_orientation(content: bytes, decoding: DecodeOptions) -> int:
    """Return the EXIF orientation that `decode` would apply."""
    if decoding.as_pillow or not decoding.apply_exif:
        return 1
    with open_image(content, decoding) as image:
        return _read_exif_orientation(image)


@contextlib.contextmanager
def open_image(content: bytes, decoding: DecodeOptions) -> Iterator["ImageFile"]:
    """Open an image and read its header. Whatever goes wrong with it, but for memory, raises `DataError`."""
    image = None
    try:
        image = _open_despite_metadata(content, decoding)
        check_size(image.height, image.width)
        yield image
    except (DataError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers fail in many ways
        _check_memory(image)
        if content.startswith(TIFF_STARTS):
            raise DataError(
                f"{make_decode_error(error) if image else f'Pillow cannot open the TIFF: {error}. {REMEDY}'} "
                f"If it is sound: {_USE_RAW}"
            ) from error
        raise make_decode_error(error) from error


@contextlib.contextmanager
def _open_as_pillow(content: bytes) -> Iterator["ImageFile"]:
    from PIL import Image

    try:
        yield Image.open(io.BytesIO(content))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise make_decode_error(error) from error


def _open_despite_metadata(content: bytes, decoding: DecodeOptions) -> "ImageFile":
    """Open an image, again without its metadata if that fails.

    A JPEG is given an end marker, since `_diagnose_jpeg` and not Pillow decides whether it is whole.
    """
    starts_as_jpeg = content.startswith(_JPEG)
    if content.startswith(_PNG):
        content = _strip_large_metadata(content)
    try:
        return _open(content + _END if starts_as_jpeg and not content.endswith(_END) else content)
    except (SyntaxError, ValueError, OSError):
        if starts_as_jpeg:  # our kernels pass over such metadata too
            return _open(_strip_jpeg_metadata(content) + _END)
        if content.startswith(_PNG) and not decoding.strict:
            return _open(b"".join(_iter_critical_chunks(content)))
        raise


def _open(content: bytes) -> "ImageFile":
    """Open an image in a known format. `Image.open` would also apply Pillow's pixel limit, a global setting."""
    from PIL import Image

    if not content:
        raise DataError(f"the image is empty (0 bytes). {REMEDY}")
    if content.startswith(NPY):
        raise DataError(f"it is a NumPy array. {_USE_RAW}")
    Image.init()
    is_heic = _HEIF.match(content) and b"avi" not in content[8 : min(int.from_bytes(content[:4]), 256)]
    for name in () if is_heic else _FORMATS:
        factory, accepts = Image.OPEN.get(name, (None, None))
        if factory and accepts and accepts(content[:16]) is True:
            return _open_jpeg(factory, content) if name == "JPEG" else factory(io.BytesIO(content), "")
    for factory, accepts in plugins.list_openers().values():
        # A verdict that is text is a warning.
        if not accepts or ((verdict := accepts(content[:16])) and not isinstance(verdict, str)):
            # These errors mean that it is not of this kind after all.
            with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):
                return factory(io.BytesIO(content), "")
    if is_heic:
        raise DataError(f"it is a HEIC (HEIF) image, whatever its name. {USE_HEIF_PLUGIN}.")
    if kind := describe_unsupported(content[:512]):
        raise DataError(f"it is {kind}.")
    known = ", ".join(_FORMATS)
    raise DataError(f"it is not an image in a known format ({known}): it starts {content[:16]!r}. {REMEDY}")


def _open_jpeg(factory: Callable[..., "ImageFile"], content: bytes) -> "ImageFile":
    """Open a JPEG. From 13.1 on, Pillow applies its limit to the header, so a larger size is hidden from it."""
    from PIL import Image

    frames = (
        segment.head for segment in _iter_segments(content) if segment.marker in _SEQUENTIAL | _PROGRESSIVE
    )
    frame = next(frames, b"")
    height, width = int.from_bytes(frame[5:7]), int.from_bytes(frame[7:9])
    if height * width <= (Image.MAX_IMAGE_PIXELS or MAX_PIXELS):
        return factory(io.BytesIO(content), "")
    check_size(height, width)
    image: Any = factory(io.BytesIO(content.replace(frame, frame[:5] + b"\0\1\0\1" + frame[9:], 1)), "")
    image.fp, image._size = io.BytesIO(content), (width, height)
    image.tile = [tile._replace(extents=(0, 0, width, height)) for tile in image.tile]
    return cast("ImageFile", image)


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        size = f"{height:,}x{width:,}"
        raise DataError(f"the image is {size}, over the limit of {MAX_PIXELS:,} pixels. Shrink it first.")


def make_decode_error(error: Exception) -> DataError:
    return DataError(f"the image cannot be decoded: {str(error).rstrip('.')}. {REMEDY}")


def _check_memory(image: "ImageFile | None") -> None:
    """Raise if memory is short. Codecs report a failed allocation as damage, so one like theirs is tried here."""
    needed = _CODEC_BYTES_PER_PIXEL * image.height * image.width if image else 0
    try:
        np.empty(min(max(needed, _MIN_PROBED), _MAX_PROBED), np.uint8)  # untouched, so it costs nothing
    except MemoryError:
        raise MemoryError(
            "Memory ran out while decoding an image. Allow more, or use fewer workers."
        ) from None


def is_jpeg(image: "ImageFile") -> bool:
    return image.format in ("JPEG", "MPO")


def apply_orientation(pixels: Array, orientation: int) -> Array:
    """Return a view of the pixels turned upright, by an EXIF orientation from 1 to 8."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def find_pending_orientation(image: "ImageFile", decoding: DecodeOptions) -> int:
    """Return the EXIF orientation that is still to be applied to what the decoder gives."""
    if image.format != "TIFF":
        return _read_exif_orientation(image) if decoding.apply_exif else 1
    # Pillow turns a TIFF upright by itself.
    orientation = 1 if decoding.apply_exif else _read_exif_orientation(image)
    return {6: 8, 8: 6}.get(orientation, orientation)


def _read_exif_orientation(image: "ImageFile") -> int:
    from PIL import Image

    try:  # PNG's own method would decode the whole image, to look for metadata behind it
        orientation: Any = Image.Image.getexif(image).get(ORIENTATION_TAG)
    except (SyntaxError, ValueError, struct.error):  # broken metadata does not spoil the picture
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _choose_scale(image: "ImageFile", orientation: int, decoding: DecodeOptions) -> tuple[int, int, int]:
    """Return the decoded height and width before turning, and what they were divided by."""
    if decoding.at_least and is_jpeg(image):
        min_height, min_width = decoding.at_least[:: -1 if orientation > 4 else 1]
        for scale in (8, 4, 2):
            height, width = -(-image.height // scale), -(-image.width // scale)
            if height >= min_height and width >= min_width and scale <= min(image.size):
                return height, width, scale
    return image.height, image.width, 1


def _decode_with_simplejpeg(
    content: bytes, image: "ImageFile", height: int, width: int, decoding: DecodeOptions
) -> tuple[Array | None, str | None]:
    """Return the pixels, unless they are left to Pillow, and any warning."""
    import simplejpeg

    if not is_jpeg(image):
        return None, None
    colorspace = {"L": "GRAY", "CMYK": "CMYK"}.get(image.mode, "RGB")
    min_height, min_width = (1, 1) if colorspace == "CMYK" else (height, width)
    try:
        pixels: Array = simplejpeg.decode_jpeg(
            content, colorspace, min_height=min_height, min_width=min_width, strict=True
        )
    except ValueError:
        return None, _diagnose_jpeg(content, colorspace) if decoding.strict else None
    # These were only checked. For a tiny image, simplejpeg may choose another scale than ours.
    if colorspace == "CMYK" or min(image.size) < 8:
        return None, None
    if pixels.shape[2] > decoding.channels:
        from PIL import Image

        return np.asarray(Image.fromarray(pixels).convert("L"))[..., None], None
    return pixels, None


def _decode_with_pillow(image: "ImageFile", scale: int, decoding: DecodeOptions) -> Array:
    if scale > 1:
        image.draft(None, (image.width // scale, image.height // scale))
    if get_tiff_bits(image) > 8 and _has_planes(image):
        raise DataError(f"the image has 16-bit colours in separate planes, which Pillow garbles. {_USE_RAW}")
    load(image, decoding)
    if _is_16_bit_grey(image):
        bits = get_tiff_bits(image) or 16  # a TIFF may use only 12
        levels = np.asarray(np.right_shift(np.asarray(image), bits - 8), np.uint8)[..., None]
        return ~levels if _get_tag(image, _PHOTOMETRIC_TAG) == _WHITE_IS_ZERO else levels
    if image.mode in ("I", "F"):
        raise DataError(f"the image has signed, 32-bit or float pixels, of no set range. {_USE_RAW}")
    if decoding.background and image.has_transparency_data:
        return _convert_mode(_composite(image, decoding.background), decoding)
    transparency = image.info.pop("transparency", None)  # Pillow would warn about some kinds
    pixels = _convert_mode(image, decoding)
    if transparency is not None:
        image.info["transparency"] = transparency
    return pixels


def _composite(image: "Image", background: tuple[int, ...]) -> "Image":
    from PIL import Image

    return Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))


def _convert_mode(image: "Image", decoding: DecodeOptions) -> Array:
    plain = image if image.mode in ("L", "RGB") else image.convert("RGB")
    if decoding.mode == "L" and plain.mode != "L":
        plain = plain.convert("L")
    return np.atleast_3d(plain)  # type: ignore[call-overload, no-any-return, unused-ignore]


def load(image: "ImageFile", decoding: DecodeOptions) -> None:
    """Load an opened image's pixels. A strict decoding raises if any data is missing or fails its checksum."""
    file = image.fp
    content = file.getvalue() if image.format == "PNG" and isinstance(file, io.BytesIO) else b""
    if not decoding.strict:
        _load_truncated(image)
        return
    _load_strictly(image)
    # Pillow passes over these CRCs, and stops inflating once it has enough bytes, right or wrong.
    for chunk in _iter_critical_chunks(content):
        is_whole_data = chunk[4:8] == b"IDAT" and len(chunk) == 12 + int.from_bytes(chunk[:4])
        if is_whole_data and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            raise ValueError("the checksum of its data is wrong")


def _load_strictly(image: Any) -> None:
    """Raise for a truncated image, even where the program has set Pillow's `LOAD_TRUNCATED_IMAGES`."""
    plugin_read = getattr(image, "load_read", None)

    def read(size: int) -> bytes:
        with contextlib.suppress(IndexError, struct.error):
            if part := (plugin_read or image.fp.read)(size):
                return bytes(part)
        raise OSError("image file is truncated")

    image.load_read = read
    try:
        image.load()
    finally:
        del image.load_read  # a cycle, which would keep the pixels until the next collection


def _load_truncated(image: "ImageFile") -> None:
    """Load as with `LOAD_TRUNCATED_IMAGES`. That is global, so setting it would reach other threads."""
    from PIL.ImageFile import ImageFile

    # Pillow drops a half-filled image that it has allocated by itself. GIF's own method cannot run twice.
    (ImageFile if image.format == "GIF" else type(image)).load_prepare(image)
    try:
        image.load()
    except OSError as error:
        if not _PARTLY_READ.search(str(error)):
            raise
        _check_memory(image)
        unfinished, image.tile = bool(image.tile), []
        if unfinished and image.format == "TIFF":
            image.load_end()  # which turns it upright


def _refuse_loss(image: "Image", pixels: Array, *, has_background: bool) -> None:
    """Raise if `pixels`, made from the loaded image, lack its drawing or its bands. It spoils `image`."""
    if image.has_transparency_data and not has_background and not _is_16_bit_grey(image):
        alpha = (image if "A" in image.mode else image.convert("RGBA")).getchannel("A")
        counts = alpha.histogram()
        if image.format == "TIFF" and counts[0] + counts[255] < sum(counts) / 2:
            raise DataError(_MORE_BANDS)  # writers call any fourth band alpha
        if np.count_nonzero(counts) > 1 and _is_drawn_in_alpha(pixels, alpha, int(np.flatnonzero(counts)[0])):
            raise DataError(_DRAWN_IN_ALPHA)
    if image.format == "TIFF" and _has_more_bands(image):
        raise DataError(_MORE_BANDS)


def _is_drawn_in_alpha(pixels: Array, alpha: "Image", min_alpha: int) -> bool:
    """Whether nearly all that is visible has the colour of what is transparent."""
    from PIL import Image

    colors = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    shown = np.reshape(
        colors.histogram(alpha.point([255 * (level > min_alpha) for level in range(256)])), (-1, 256)
    )
    backgrounds = (np.reshape(colors.histogram(), (-1, 256)) - shown).argmax(axis=1, keepdims=True)
    alike = shown.sum(axis=1, where=abs(np.arange(256) - backgrounds) <= _COLOR_TOLERANCE)
    return bool(alike.min() > 0.9 * shown[0].sum())


def _has_more_bands(tiff: Any) -> bool:
    """Whether a TIFF has bands or pages that Pillow left out. Thumbnails and masks do not count."""
    if tiff.tag_v2.get(_SAMPLES_TAG, 1) > len(tiff.getbands()):
        return True
    size = tiff.size
    with contextlib.suppress(Exception):  # there is no second page, or it is damaged
        tiff.seek(1)
        return bool(tiff.size == size and not tiff.tag_v2.get(_SUBFILE_TAG, 0) & _IS_MASK)
    return False


def is_16_bit(image: "Image", content: bytes) -> bool:
    """Whether an image that is not yet loaded stores 16 bits a sample, with no word of how many are in use."""
    if image.format == "PNG":
        return content[_PNG_DEPTH_OFFSET] == 16 and b"sBIT" not in content[: content.find(b"IDAT")]
    if image.format == "PPM":  # Pillow scales by any other stated maximum
        return _is_16_bit_grey(image) and cast(Any, image).tile[0][0] == "raw"
    return get_tiff_bits(image) == 16 or (image.format == "JPEG2000" and _is_16_bit_grey(image))


def _is_16_bit_grey(image: "Image") -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def _has_narrow_range(image: "Image", pixels: Array) -> bool:
    """Whether a loaded 16-bit image's highest 8 bits, `pixels`, are dark or flat. A blank image loses nothing."""
    if _is_16_bit_grey(image):
        return bool((pixels.max() < 128 or np.ptp(pixels) < _MIN_LEVELS - 1) and np.ptp(np.asarray(image)))
    return bool(pixels.max() < 128)  # of colours, Pillow gives only the high byte


def get_tiff_bits(image: "Image") -> int:
    """Return a TIFF's bits a sample, or 0 for another format."""
    return int((_get_tag(image, _BITS_TAG) or [0])[0])


def _get_tag(image: "Image", tag: int) -> Any:
    return getattr(image, "tag_v2", {}).get(tag)


def _has_planes(image: "ImageFile") -> bool:
    """Whether Pillow would read a TIFF's planes by itself, and not through libtiff."""
    return _get_tag(image, _PLANAR_TAG) == 2 and len(image.getbands()) > 1 and image.tile[0][0] == "raw"


def _split_chunks(png: bytes) -> Iterator[memoryview]:
    start = len(_PNG)
    while start < len(png):
        stop = start + 12 + int.from_bytes(png[start : start + 4], "big")
        yield memoryview(png)[start:stop]
        start = stop


def _iter_critical_chunks(png: bytes) -> Iterator[bytes | memoryview]:
    yield _PNG
    yield from (chunk for chunk in _split_chunks(png) if bytes(chunk[4:5]).isupper())


def _strip_large_metadata(png: bytes) -> bytes:
    """Remove a colour profile or a text that unpacks to over 1 MiB, which Pillow refuses. No pixel depends on it."""
    chunks = list(_split_chunks(png))
    kept = [chunk for chunk in chunks if chunk[4:8] not in _ZIPPED_CHUNKS or not _is_too_large(bytes(chunk))]
    return png if len(kept) == len(chunks) else b"".join([_PNG, *kept])


def _is_too_large(chunk: bytes) -> bool:
    _, _, rest = chunk[8:-4].partition(b"\0")
    zipped = rest[2:].split(b"\0", 2)[-1] if chunk[4:8] == b"iTXt" else rest[1:]
    with contextlib.suppress(zlib.error):
        return len(zlib.decompressobj().decompress(zipped, _MAX_METADATA_BYTES)) == _MAX_METADATA_BYTES
    return False


class _Segment(NamedTuple):
    marker: int
    head: bytes
    """The bytes from the marker, as far as its length says."""
    rest: bytes
    """The bytes up to the next marker: a scan's data, or else stray bytes."""


def _diagnose_jpeg(content: bytes, colorspace: str) -> str | None:
    """Return a warning for a JPEG that libjpeg complains of, if it needs one. Real damage raises `DataError`.

    libjpeg reports just its first complaint. So it is shown the file again without the faults that cost no pixel.
    """
    segments = [*_iter_segments(content)]
    body = _join_scans(segments)
    ended = bool(segments) and segments[-1].marker == _EOI
    if not ended and not (content.endswith(b"\0") and _has_every_scan(segments)):
        raise _make_damage_error("it has no end marker")
    # Zeros are padding if the scan is whole without them. Else they may stand where data was lost.
    bare = body.rstrip(b"\0")
    if bare.endswith(b"\xff"):
        bare += b"\0"  # which escapes it
    complaint = _ask_libjpeg(bare, colorspace)
    if complaint and _LOST_DATA.search(complaint) and bare != body:
        complaint = _ask_libjpeg(body if ended else body[: -len(_END)], colorspace)
    if complaint:
        stray = _STRAY_BYTES.search(complaint)
        if not stray or int(stray[1]) > _MAX_STRAY_BYTES:
            raise _make_damage_error(complaint)
    elif count := sum(len(segment.rest.rstrip(b"\xff")) for segment in segments if segment.marker != _SOS):
        complaint = f"{count:,} stray bytes between its headers"
    return complaint and (
        f"the image may be damaged ({complaint}). If it looks right, this is only padding, and "
        "T.Decode(strict=False) takes it with no warning."
    )


def _strip_jpeg_metadata(content: bytes) -> bytes:
    """Remove a JPEG's metadata but for its EXIF, which has the orientation."""
    kept = (segment for segment in _iter_segments(content) if segment.marker not in _METADATA - {_EXIF})
    return _START + b"".join(segment.head + segment.rest for segment in kept)


def _make_damage_error(cause: str) -> DataError:
    return DataError(f"the image is truncated or damaged ({cause}). {_DAMAGE_REMEDY}")


def _iter_segments(content: bytes) -> Iterator[_Segment]:
    match = _MARKER.search(content, len(_START))
    while match:
        start, marker = match.start(), match[0][1]
        if marker == _EOI:
            yield _Segment(marker, _END, b"")
            return
        stop = start + 2 + max(int.from_bytes(content[start + 2 : start + 4], "big"), 2)
        match = _MARKER.search(content, stop)
        yield _Segment(marker, content[start:stop], content[stop : match.start() if match else None])


def _has_marker(segments: list[_Segment], markers: Collection[int]) -> bool:
    return any(segment.marker in markers for segment in segments)


def _join_scans(segments: list[_Segment]) -> bytes:
    """Rebuild a JPEG from its tables and scans alone, with no end marker."""
    parts, sequential = [_START], _has_marker(segments, _SEQUENTIAL)
    for marker, head, rest in segments:
        if marker == _SOS:  # a sequential scan has every coefficient, whatever it says
            parts += head[:-3] + b"\0\x3f\0" if sequential else head, rest
        elif marker != _EOI and marker not in _METADATA:
            parts.append(head)
    return b"".join(parts)


def _has_every_scan(segments: list[_Segment]) -> bool:
    """Whether the scans cover every coefficient. libjpeg does not miss the last scans of a file that has several."""
    frame = next((segment.head for segment in segments if segment.marker in _SEQUENTIAL | _PROGRESSIVE), b"")
    scans = [segment.head for segment in segments if segment.marker == _SOS and len(segment.head) >= 10]
    if _has_marker(segments, _PROGRESSIVE):
        finished = sum(scan[4] * (scan[-2] + 1 - scan[-3]) for scan in scans if not scan[-1] & 15)
    else:
        finished = sum(scan[4] * 64 for scan in scans)
    return len(frame) > 9 and finished == 64 * frame[9]


def _ask_libjpeg(body: bytes, colorspace: str) -> str | None:
    """Return libjpeg's complaint of lost data or stray bytes, if it has one."""
    import simplejpeg

    try:
        simplejpeg.decode_jpeg(body + _END, colorspace, strict=True)
    except ValueError as error:
        if _LOST_DATA.search(str(error)) or _STRAY_BYTES.search(str(error)):
            return str(error)
        # simplejpeg does not take every sampling, and Pillow passes on no complaint. But a scan that is
        # whole gives the same pixels whatever follows it.
        if _decode_jpeg_bytes(body + _END) != _decode_jpeg_bytes(body + b"\x5a" * 256 + _END):
            return "premature end of data segment"
    return None


def _decode_jpeg_bytes(content: bytes) -> bytes:
    from PIL.JpegImagePlugin import JpegImageFile

    return JpegImageFile(io.BytesIO(content)).tobytes()
