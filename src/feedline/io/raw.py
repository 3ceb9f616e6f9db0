"""Images and masks with their stored values, of any depth and number of bands."""

import contextlib
import io
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.lazy import TIFF_STARTS, ByteRanges
from feedline.core.errors import DataError, RowError, warn
from feedline.core.imports import import_extra
from feedline.core.spec import Array
from feedline.io import codecs
from feedline.io.codecs import REMEDY, DecodeOptions
from feedline.io.decoder import decode_png_samples

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_MAX_BYTES = 2**31

# Pillow keeps the high byte of each 16-bit colour. Told that the order is the other, it keeps the low one.
_LOW_BYTES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L"}
_STRETCHES = {"L;2": 85, "L;4": 17}  # by which Pillow fills 0 to 255
_SINGLE_FILE_ONLY = {"is_ome": False, "is_mmstack": False, "is_ndtiff": False}  # these span several files


def decode(
    content: bytes,
    decoding: DecodeOptions,
    channels: int | None = None,
    on_warning: Callable[[str], object] = warn,
) -> Array:
    """Decode to a new HWC array. `channels` serves only to tell the bands' axis, where the file does not name it."""
    if content.startswith(codecs.NPY):
        pixels = _view_npy(content, channels)
    elif content.startswith(TIFF_STARTS):
        pixels = _decode_tiff(content, decoding, channels)
    else:
        pixels = _decode_with_pillow(content, decoding, on_warning)
    pixels = np.require(pixels, pixels.dtype.newbyteorder("="), ["C", "W"])
    return pixels.view(pixels.real.dtype) if pixels.dtype.kind == "c" else pixels


def read_size(content: bytes, decoding: DecodeOptions, channels: int | None = None) -> tuple[int, ...]:
    """Return the height and width that `decode` would give, from the header alone."""
    if content.startswith(codecs.NPY):
        return _view_npy(content, channels).shape[:2]
    if content.startswith(TIFF_STARTS):
        return _decode_tiff(content, decoding, channels, header_only=True).shape[:2]
    return codecs.read_size(content, decoding)


def read_orientation(content: bytes, decoding: DecodeOptions) -> int:
    """Return the EXIF orientation that `decode` would apply to a photo. Arrays and TIFFs count as upright."""
    return 1 if content.startswith((codecs.NPY, *TIFF_STARTS)) else codecs.read_orientation(content, decoding)


def decode_masks(spans: ByteRanges, buffers: Buffers, *, colors: bool) -> list[tuple[Array, bool]]:
    """Return each mask, upright and HWC, and whether its format is lossy.

    A palette gives its indices, unless its colours are asked for.
    """
    masks = []
    for row, pixels in enumerate(decode_png_samples(spans, buffers)):
        try:
            if pixels is None or (colors and _has_levels_to_expand(spans[row])):
                masks.append(_read_mask_with_pillow(spans[row], colors))
            else:
                masks.append((np.atleast_3d(pixels), False))
        except DataError as error:
            raise RowError(row, str(error)) from error.__cause__
    return masks


def _view_npy(content: bytes, channels: int | None) -> Array:
    return _move_channels_last(view_npy(content, _check_image), channels)


def view_npy(content: bytes, check: Callable[[tuple[int, ...], np.dtype[Any]], None] | None = None) -> Array:
    """View the array in a .npy file. `np.load` would allocate whatever the header claims."""
    file, npy = io.BytesIO(content), np.lib.format
    with _report_parse_errors():
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, is_fortran, dtype = read_header(file)
        if check:
            check(shape, dtype)
        if len(content) - file.tell() < math.prod(shape) * dtype.itemsize:
            raise DataError(f"the array is truncated. {REMEDY}")
        values = np.frombuffer(content, dtype, math.prod(shape), file.tell())
    return values.reshape(shape, order="F" if is_fortran else "C")


def _decode_tiff(
    content: bytes, decoding: DecodeOptions, channels: int | None, *, header_only: bool = False
) -> Array:
    """Decode the first series: a page, or pages of one shape, which are then its bands.

    With `header_only` the array has the right shape, but is not filled.
    """
    tifffile = import_extra("tifffile", extra="tiff")
    with _report_parse_errors(), tifffile.TiffFile(io.BytesIO(content), **_SINGLE_FILE_ONLY) as file:
        series = file.series[0]
        page = series.keyframe
        axes, shape = _squeeze(series.axes, series.shape)
        _check_image(shape, series.dtype)
        _check_image(page.chunks[-3:], series.dtype)
        for frame in series.pages:  # tifffile would fill what is missing with zeros
            ends = [
                start + length for start, length in zip(frame.dataoffsets, frame.databytecounts, strict=True)
            ]
            if len(ends) < math.prod(page.chunked) or max(ends) > len(content):
                raise DataError(f"the image is truncated. {REMEDY}")
        pixels = np.empty(shape, series.dtype) if header_only else series.asarray(maxworkers=1).reshape(shape)
        orientation = page.tags.valueof(codecs.ORIENTATION_TAG, 1) if decoding.apply_exif else 1
    if axes in ("SYX", "CYX"):
        pixels = np.moveaxis(pixels, 0, 2)
    elif axes not in ("YXS", "YXC"):
        pixels = _move_channels_last(pixels, channels)
    pixels = codecs.apply_orientation(pixels, orientation if orientation in range(1, 9) else 1)
    return pixels.view(np.uint8) if pixels.dtype == bool else pixels


def _squeeze(axes: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """Drop the axes of length 1, but for the height and width."""
    kept = [(axis, length) for axis, length in zip(axes, shape, strict=True) if length > 1 or axis in "YX"]
    return "".join(axis for axis, _ in kept), tuple(length for _, length in kept)


def _decode_with_pillow(
    content: bytes, decoding: DecodeOptions, on_warning: Callable[[str], object]
) -> Array:
    """Decode with Pillow, and undo its stretching or cutting of the samples."""
    with codecs.open_image(content, decoding) as image:
        if codecs.is_jpeg(image):  # which has its own checks for damage
            grey_or_rgb = replace(decoding, mode="L" if image.mode == "L" else "RGB")
            return codecs.decode_view(content, grey_or_rgb, on_warning)
        maximum = _get_pnm_maximum(image)
        if image.format in ("AVIF", "JPEG2000") or (maximum and maximum > 255 and image.mode == "RGB"):
            raise DataError(
                f"Pillow may rescale the values of this {image.format}. Convert it to PNG or TIFF."
            )
        orientation = codecs.find_pending_orientation(image, decoding)
        raw_mode = get_raw_mode(image) if image.format == "PNG" else ""
        if raw_mode == "LA;16B":
            pixels = _load_array(image, "RGBA", decoding).view(">u2")
        else:
            pixels = _load_array(image, None, decoding)
        if raw_mode in _LOW_BYTES:
            with codecs.open_image(content, decoding) as again:
                pixels = pixels.astype(np.uint16) << 8 | _load_array(again, _LOW_BYTES[raw_mode], decoding)
        elif raw_mode in _STRETCHES:
            pixels = pixels // _STRETCHES[raw_mode]
        elif maximum:
            dtype = np.min_scalar_type(maximum)
            stretched_to = np.iinfo(dtype).max
            pixels = np.rint(pixels * (maximum / stretched_to)).astype(dtype)
        elif image.mode in ("1", "I"):
            pixels = pixels.astype(np.uint8 if image.mode == "1" else np.uint16)
    return codecs.apply_orientation(pixels, orientation)


def get_raw_mode(png: Any) -> str:
    """Return Pillow's name for how a PNG that is not yet loaded stores its samples."""
    arguments = png.tile[0].args  # from Pillow 13.1 on, those of an interlaced file also say so
    return str(arguments if isinstance(arguments, str) else arguments[0])


def _load_array(image: Any, raw_mode: str | None, decoding: DecodeOptions) -> Array:
    if raw_mode:
        (tile,) = image.tile
        image.tile = [
            tile._replace(args=raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:]))
        ]
    codecs.load(image, decoding)
    return np.atleast_3d(np.asarray(image))


def _get_pnm_maximum(image: Any) -> int | None:
    """Return the stated maximum of a PNM file that is not yet loaded, if Pillow will stretch that to 8 or 16 bits."""
    is_stretched = image.format == "PPM" and image.mode != "1" and image.tile[0][0] != "raw"
    return int(image.tile[0][3][-1]) if is_stretched else None


def _read_mask_with_pillow(content: bytes, colors: bool) -> tuple[Array, bool]:
    with codecs.open_image(content, DecodeOptions()) as image:
        if codecs.is_jpeg(image):
            return codecs.decode_view(content, DecodeOptions()), True
        if _would_change_samples(image, content, colors):
            return decode(content, DecodeOptions()), False
        orientation = codecs.find_pending_orientation(image, DecodeOptions())
        codecs.load(image, DecodeOptions())
        if image.mode == "F":
            raise DataError("the mask holds floats, which are no classes. See fl.targets.Aligned")
        image.info.pop("transparency", None)
        pixels = np.atleast_3d(np.asarray(image.convert("RGB") if colors and image.mode == "P" else image))
    if pixels.dtype == bool:
        pixels = pixels.view(np.uint8) != 0  # Pillow's true is 255
    pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    return codecs.apply_orientation(pixels, orientation), False


def _has_levels_to_expand(png: bytes) -> bool:
    """Whether its samples are a palette's indices, or of under 8 bits."""
    bits, color_type = png[24:26]
    return bits < 8 or color_type == 3


def _would_change_samples(image: "ImageFile", content: bytes, colors: bool) -> bool:
    """Whether Pillow may stretch its few levels, or cut its 16-bit colours to 8, where our kernel does neither."""
    if image.format == "PNG":
        return not (colors and _has_levels_to_expand(content))
    if (bits := codecs.get_tiff_bits(image)) == 16:
        return len(image.getbands()) > 1
    return not colors and (_get_pnm_maximum(image) is not None or (bits in (2, 4) and image.mode == "L"))


@contextlib.contextmanager
def _report_parse_errors() -> Iterator[None]:
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # parsers fail in many ways
        if "requires the 'imagecodecs'" in str(error):
            import_extra("imagecodecs", extra="tiff")
        raise codecs.make_decode_error(error) from error


def _check_image(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "biufc":
        raise DataError(f"it holds {dtype}, not numbers. Pickles are never read. Save an array of numbers.")
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise DataError(f"it has the shape {shape}, but an image has two or three axes. Save each by itself.")
    codecs.check_size(*sorted(shape)[-2:])
    if math.prod(shape) * dtype.itemsize > _MAX_BYTES:
        raise DataError(
            f"it is {dtype} {shape}, over the limit of {_MAX_BYTES:,} bytes. Cut it into tiles first."
        )


def _move_channels_last(array: Array, channels: int | None) -> Array:
    if array.ndim == 2:
        return array[..., None]
    first, middle, last = (length * (1 + (array.dtype.kind == "c")) for length in array.shape)
    if channels == last or (channels != first and last < min(first, middle)):
        return array
    if channels == first or 2 * first <= min(middle, last):
        return np.moveaxis(array, 0, 2)
    raise DataError(
        f"it has the shape {array.shape}, whose bands may come first or last. "
        'Give their number in T.Decode(mode="raw", dtype=..., channels=...).'
    )
