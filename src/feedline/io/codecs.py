"""Decoding any ordinary image with simplejpeg or Pillow, and noticing damage or lost information.

libjpeg reports just its first complaint. So it is shown the file again without the flaws that cost no pixel.
"""

import contextlib
import io
import re
import struct
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import numpy as np

from feedline.core.errors import DataError, NarrowRange, warn
from feedline.core.spec import Array
from feedline.io.sniff import identify_unread

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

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

END = b"\xff\xd9"
DAMAGE_REMEDY = "Replace the file, leave it out, or take it as it is with T.Decode(strict=False)."

_MAX_STRAY_BYTES = 64  # that an encoder may plausibly leave after a scan
_START = b"\xff\xd8"
_SOS, _EOI = 0xDA, 0xD9
_SEQUENTIAL, _PROGRESSIVE = {0xC0, 0xC1, 0xC9}, {0xC2, 0xCA}
_METADATA = {*range(0xE0, 0xF0), 0xFE}
_EXIF = 0xE1

_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")  # not an escape, a restart or filling
_LOST_DATA = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST|progression", re.I)
_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes")

MAX_PIXELS = 2**28

# Pillow knows more, and some of those run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
ORIENTATION_TAG, _PHOTOMETRIC_TAG, _PLANAR_TAG = 274, 262, 284
_WHITE_IS_ZERO = 0
_PARTLY_READ = re.compile("truncated|when reading image file", re.IGNORECASE)  # in Pillow's words
_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
NPY, TIFF = b"\x93NUMPY", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)", re.DOTALL)
_CODEC_BYTES_A_PIXEL, _MIN_PROBED, _MAX_PROBED = 24, 2**28, 2**30
_ZIPPED_CHUNKS, _MAX_METADATA_BYTES = (b"iCCP", b"zTXt", b"iTXt"), 2**20
REMEDY = "Replace the file, or leave it out."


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
    return int((_tag(image, _BITS_TAG) or [0])[0])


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


class _Segment(NamedTuple):
    marker: int
    head: bytes
    """From the marker, as far as its length says."""
    rest: bytes
    """Up to the next marker: a scan's data, or else stray bytes."""


def flaw_in(content: bytes, space: str) -> str | None:
    """What may be harmless in a JPEG that libjpeg complains of. What cannot be is a `DataError`."""
    segments = [*_segments(content)]
    body, ended = _tidied(segments), bool(segments) and segments[-1].marker == _EOI
    if not ended and not (content.endswith(b"\0") and _has_every_scan(segments)):
        raise _damaged("it has no end marker")
    # Zeros are padding if the scan is whole without them. Else they may stand where data was lost.
    bare = body.rstrip(b"\0")
    bare += b"\0" * bare.endswith(b"\xff")
    complaint = _complaint(bare, space)
    if complaint and _LOST_DATA.search(complaint) and bare != body:
        complaint = _complaint(body if ended else body[: -len(END)], space)
    if complaint:
        stray = _STRAY_BYTES.search(complaint)
        if not stray or int(stray[1]) > _MAX_STRAY_BYTES:
            raise _damaged(complaint)
    elif count := sum(len(each.rest.rstrip(b"\xff")) for each in segments if each.marker != _SOS):
        complaint = f"{count:,} stray bytes between its headers"
    return complaint and (
        f"the image may be damaged ({complaint}). If it looks right, this is only padding, and "
        "T.Decode(strict=False) takes it with no warning."
    )


def without_metadata(content: bytes) -> bytes:
    """Its EXIF stays, for the orientation."""
    kept = (each for each in _segments(content) if each.marker not in _METADATA - {_EXIF})
    return _START + b"".join(each.head + each.rest for each in kept)


def _damaged(cause: str) -> DataError:
    return DataError(f"the image is truncated or damaged ({cause}). {DAMAGE_REMEDY}")


def _segments(content: bytes) -> Iterator[_Segment]:
    found = _MARKER.search(content, len(_START))
    while found:
        start, marker = found.start(), found[0][1]
        if marker == _EOI:
            yield _Segment(marker, END, b"")
            return
        stop = start + 2 + max(int.from_bytes(content[start + 2 : start + 4], "big"), 2)
        found = _MARKER.search(content, stop)
        yield _Segment(marker, content[start:stop], content[stop : found.start() if found else None])


def _has(segments: list[_Segment], markers: Collection[int]) -> bool:
    return any(each.marker in markers for each in segments)


def _tidied(segments: list[_Segment]) -> bytes:
    """Tables and scans alone, with no end marker."""
    parts, sequential = [_START], _has(segments, _SEQUENTIAL)
    for marker, head, rest in segments:
        if marker == _SOS:  # a sequential scan has every coefficient, whatever it says
            parts += head[:-3] + b"\0\x3f\0" if sequential else head, rest
        elif marker != _EOI and marker not in _METADATA:
            parts.append(head)
    return b"".join(parts)


def _has_every_scan(segments: list[_Segment]) -> bool:
    """libjpeg does not miss the last scans of a file that has several."""
    frame = next((each.head for each in segments if each.marker in _SEQUENTIAL | _PROGRESSIVE), b"")
    scans = [each.head for each in segments if each.marker == _SOS and len(each.head) >= 10]
    if _has(segments, _PROGRESSIVE):
        finished = sum(scan[4] * (scan[-2] + 1 - scan[-3]) for scan in scans if not scan[-1] & 15)
    else:
        finished = sum(scan[4] * 64 for scan in scans)
    return len(frame) > 9 and finished == 64 * frame[9]


def _complaint(body: bytes, space: str) -> str | None:
    import simplejpeg

    try:
        simplejpeg.decode_jpeg(body + END, space, strict=True)
    except ValueError as error:
        if _LOST_DATA.search(str(error)) or _STRAY_BYTES.search(str(error)):
            return str(error)
        # simplejpeg does not take every sampling, and Pillow passes on no complaint. But a scan that is
        # whole gives the same pixels whatever follows it.
        if _check_with_pillow(body + END) != _check_with_pillow(body + b"\x5a" * 256 + END):
            return "premature end of data segment"
    return None


def _check_with_pillow(content: bytes) -> bytes:
    from PIL.JpegImagePlugin import JpegImageFile

    return JpegImageFile(io.BytesIO(content)).tobytes()


@dataclass(frozen=True)
class Decoding:
    mode: Literal["RGB", "L"] = "RGB"
    apply_exif: bool = True
    at_least: tuple[int, int] | None = None
    """A JPEG is decoded at 1/2, 1/4 or 1/8 scale, the smallest that keeps this upright height and width."""
    strict: bool = True
    background: tuple[int, ...] | None = None
    """The red, green and blue that show through what is transparent."""
    as_pillow: bool = False
    """What our kernels leave is opened and converted as torchvision does it, with no check or mending."""

    @property
    def channels(self) -> int:
        return 3 if self.mode == "RGB" else 1


def report_flaw(flaw: str) -> None:
    """What becomes of a flaw in a file that has no dataset around it."""
    if isinstance(flaw, NarrowRange):
        raise DataError(flaw)
    warn(flaw)


def decode(content: bytes, decoding: Decoding, on_warning: Callable[[str], object] = report_flaw) -> Array:
    """The first frame, as a new uint8 HWC array. `on_warning` is told of what may or may not be damage."""
    return np.require(pixels_of(content, decoding, on_warning), requirements=["C", "W"])


def size_of(content: bytes, decoding: Decoding) -> tuple[int, int]:
    """The height and width that `decode` would give, from the header alone."""
    if decoding.as_pillow:
        with _opened_by_pillow(content) as plain:
            return plain.height, plain.width
    with opened(content, decoding) as image:
        height, width, _ = _scaled(image, orientation := turn_needed(image, decoding), decoding)
        return (width, height) if orientation > 4 else (height, width)


def orientation_of(content: bytes, decoding: Decoding) -> int:
    """The EXIF orientation that `decode` would apply."""
    if decoding.as_pillow or not decoding.apply_exif:
        return 1
    with opened(content, decoding) as image:
        return _orientation(image)


def pixels_of(content: bytes, decoding: Decoding, on_warning: Callable[[str], object] = report_flaw) -> Array:
    """Like `decode`, but read-only and with any strides."""
    if decoding.as_pillow:
        with _opened_by_pillow(content) as plain:
            return np.asarray(plain.convert("RGB"))
    with opened(content, decoding) as image:
        height, width, scale = _scaled(image, orientation := turn_needed(image, decoding), decoding)
        pixels, flaw = _by_simplejpeg(content, image, height, width, decoding)
        if pixels is None:
            has_16_bits = is_16_bit(image, content)
            pixels = _by_pillow(image, scale, decoding)
            if decoding.strict:
                if has_16_bits and has_narrow_range(image, pixels):
                    flaw = NARROW_RANGE
                refuse_loss(image, pixels, has_background=bool(decoding.background))
        if pixels.shape[:2] != (height, width):
            raise ValueError(f"its header says {height}x{width}, but it is {len(pixels)}x{pixels.shape[1]}")
    if flaw:
        on_warning(flaw)
    return upright(np.broadcast_to(pixels, (height, width, decoding.channels)), orientation)


def upright(pixels: Array, orientation: int) -> Array:
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


@contextlib.contextmanager
def opened(content: bytes, decoding: Decoding) -> Iterator["ImageFile"]:
    """The image with its header read. Whatever goes wrong with it, but memory, is a `DataError`."""
    image = None
    try:
        image = _open_despite_metadata(content, decoding)
        require_size(image.height, image.width)
        yield image
    except (DataError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers fail in many ways
        _check_memory(image)
        if image is None and content.startswith(TIFF):
            raise DataError(
                f"Pillow cannot open the TIFF: {error}. {REMEDY} If it is sound: {KEEP}"
            ) from error
        raise undecodable(error) from error


@contextlib.contextmanager
def _opened_by_pillow(content: bytes) -> Iterator["ImageFile"]:
    from PIL import Image

    try:
        yield Image.open(io.BytesIO(content))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise undecodable(error) from error


def undecodable(error: Exception) -> DataError:
    return DataError(f"the image cannot be decoded: {str(error).rstrip('.')}. {REMEDY}")


def require_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        size = f"{height:,}x{width:,}"
        raise DataError(f"the image is {size}, over the limit of {MAX_PIXELS:,} pixels. Shrink it first.")


def _check_memory(image: "ImageFile | None") -> None:
    """Codecs report a failed allocation in the words that they have for damage, so make one like theirs."""
    needed = _CODEC_BYTES_A_PIXEL * image.height * image.width if image else 0
    try:
        np.empty(min(max(needed, _MIN_PROBED), _MAX_PROBED), np.uint8)  # untouched, so it costs nothing
    except MemoryError:
        raise MemoryError(
            "Memory ran out while decoding an image. Allow more, or use fewer workers."
        ) from None


def _open_despite_metadata(content: bytes, decoding: Decoding) -> "ImageFile":
    """A JPEG is given an end, since `damage` and not Pillow judges whether it is whole."""
    starts_as_jpeg = content.startswith(_JPEG)
    if content.startswith(_PNG):
        content = _without_large_metadata(content)
    try:
        return _open(content + END if starts_as_jpeg and not content.endswith(END) else content)
    except (SyntaxError, ValueError, OSError):
        if starts_as_jpeg:  # our kernels pass over such metadata too
            return _open(without_metadata(content) + END)
        if content.startswith(_PNG) and not decoding.strict:
            return _open(b"".join(_critical_chunks(content)))
        raise


def _split_chunks(png: bytes) -> Iterator[memoryview]:
    start = len(_PNG)
    while start < len(png):
        stop = start + 12 + int.from_bytes(png[start : start + 4], "big")
        yield memoryview(png)[start:stop]
        start = stop


def _critical_chunks(png: bytes) -> Iterator[bytes | memoryview]:
    yield _PNG
    yield from (chunk for chunk in _split_chunks(png) if bytes(chunk[4:5]).isupper())


def _without_large_metadata(png: bytes) -> bytes:
    """Pillow refuses a colour profile or a text that unpacks to over 1 MiB, though no pixel depends on it."""
    chunks = list(_split_chunks(png))
    kept = [chunk for chunk in chunks if chunk[4:8] not in _ZIPPED_CHUNKS or not _is_too_large(bytes(chunk))]
    return png if len(kept) == len(chunks) else b"".join([_PNG, *kept])


def _is_too_large(chunk: bytes) -> bool:
    _, _, rest = chunk[8:-4].partition(b"\0")
    zipped = rest[2:].split(b"\0", 2)[-1] if chunk[4:8] == b"iTXt" else rest[1:]
    with contextlib.suppress(zlib.error):
        return len(zlib.decompressobj().decompress(zipped, _MAX_METADATA_BYTES)) == _MAX_METADATA_BYTES
    return False


def _open(content: bytes) -> "ImageFile":
    """`Image.open` would also apply Pillow's own pixel limit, which is a global setting."""
    from PIL import Image

    if not content:
        raise DataError(f"the image is empty (0 bytes). {REMEDY}")
    if content.startswith(NPY):
        raise DataError(f"it is a NumPy array. {KEEP}")
    if _HEIF.match(content) and b"avi" not in content[8 : min(int.from_bytes(content[:4]), 256)]:
        raise DataError(
            "it is a HEIC (HEIF) image, whatever its name. Convert it to JPEG or PNG, or leave it out."
        )
    Image.init()
    for name in _FORMATS:
        factory, accepts = Image.OPEN.get(name, (None, None))
        if factory and accepts and accepts(content[:16]) is True:
            return factory(io.BytesIO(content), "")
    if kind := identify_unread(content[:512]):
        raise DataError(f"it is {kind}.")
    known = ", ".join(_FORMATS)
    raise DataError(f"it is not an image in a known format ({known}): it starts {content[:16]!r}. {REMEDY}")


def turn_needed(image: "ImageFile", decoding: Decoding) -> int:
    """The EXIF orientation to apply to what the decoder gives."""
    if image.format != "TIFF":
        return _orientation(image) if decoding.apply_exif else 1
    # Pillow turns a TIFF upright by itself.
    orientation = 1 if decoding.apply_exif else _orientation(image)
    return {6: 8, 8: 6}.get(orientation, orientation)


def _orientation(image: "ImageFile") -> int:
    from PIL import Image

    try:  # PNG's own method would decode the whole image, to look for metadata behind it
        orientation: Any = Image.Image.getexif(image).get(ORIENTATION_TAG)
    except (SyntaxError, ValueError, struct.error):  # broken metadata does not spoil the picture
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _scaled(image: "ImageFile", orientation: int, decoding: Decoding) -> tuple[int, int, int]:
    """The height and width before turning, and what they were divided by."""
    if decoding.at_least and is_jpeg(image):
        least_height, least_width = decoding.at_least[:: -1 if orientation > 4 else 1]
        for scale in (8, 4, 2):
            height, width = -(-image.height // scale), -(-image.width // scale)
            if height >= least_height and width >= least_width and scale <= min(image.size):
                return height, width, scale
    return image.height, image.width, 1


def is_jpeg(image: "ImageFile") -> bool:
    return image.format in ("JPEG", "MPO")


def _by_simplejpeg(
    content: bytes, image: "ImageFile", height: int, width: int, decoding: Decoding
) -> tuple[Array | None, str | None]:
    """The pixels, unless they are left to Pillow, and any flaw."""
    import simplejpeg

    if not is_jpeg(image):
        return None, None
    space = {"L": "GRAY", "CMYK": "CMYK"}.get(image.mode, "RGB")
    least_height, least_width = (1, 1) if space == "CMYK" else (height, width)
    try:
        pixels: Array = simplejpeg.decode_jpeg(
            content, space, min_height=least_height, min_width=least_width, strict=True
        )
    except ValueError:
        return None, flaw_in(content, space) if decoding.strict else None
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
    if bits_of_tiff(image) > 8 and _has_planes(image):
        raise DataError(f"the image has 16-bit colours in separate planes, which Pillow garbles. {KEEP}")
    load(image, decoding)
    if is_deep_grey(image):
        bits = bits_of_tiff(image) or 16  # a TIFF may use only 12
        levels = np.asarray(np.right_shift(np.asarray(image), bits - 8), np.uint8)[..., None]
        return ~levels if _tag(image, _PHOTOMETRIC_TAG) == _WHITE_IS_ZERO else levels
    if image.mode in ("I", "F"):
        raise DataError(f"the image has signed, 32-bit or float pixels, of no set range. {KEEP}")
    if decoding.background and image.has_transparency_data:
        return _in_mode(_laid_on(image, decoding.background), decoding)
    transparency = image.info.pop("transparency", None)  # Pillow would warn about some kinds
    pixels = _in_mode(image, decoding)
    if transparency is not None:
        image.info["transparency"] = transparency
    return pixels


def _tag(image: "Image", tag: int) -> Any:
    return getattr(image, "tag_v2", {}).get(tag)


def _has_planes(image: "ImageFile") -> bool:
    """Whether Pillow would read a TIFF's planes by itself, and not through libtiff."""
    return _tag(image, _PLANAR_TAG) == 2 and len(image.getbands()) > 1 and image.tile[0][0] == "raw"


def _laid_on(image: "Image", background: tuple[int, ...]) -> "Image":
    from PIL import Image

    return Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))


def _in_mode(image: "Image", decoding: Decoding) -> Array:
    plain = image if image.mode in ("L", "RGB") else image.convert("RGB")
    if decoding.mode == "L" and plain.mode != "L":
        plain = plain.convert("L")
    return np.atleast_3d(plain)  # type: ignore[call-overload, no-any-return, unused-ignore]


def load(image: "ImageFile", decoding: Decoding) -> None:
    file = image.fp
    content = file.getvalue() if image.format == "PNG" and isinstance(file, io.BytesIO) else b""
    (_load_whole if decoding.strict else _load_what_there_is)(image)
    # Pillow passes over these CRCs, and stops inflating once it has enough bytes, right or wrong.
    for chunk in _critical_chunks(content) if decoding.strict else ():
        is_whole_data = chunk[4:8] == b"IDAT" and len(chunk) == 12 + int.from_bytes(chunk[:4])
        if is_whole_data and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            raise ValueError("the checksum of its data is wrong")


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
