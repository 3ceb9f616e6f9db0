"""The transform that decodes the bytes of an image file."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import Field

from feedline.batch.context import BatchContext
from feedline.batch.lazy import ByteRanges
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec, image_axes
from feedline.io import raw
from feedline.io.codecs import DecodeOptions, decode, report_warning
from feedline.io.windows import decode_windows
from feedline.ops.arguments import MAX_SIDE_PIXELS, Count, DType, must_be, parse_dtype
from feedline.ops.image import NonGeometric, as_hwc, from_hwc, require_image, to_pil

ENCODED = Spec(bytes)
"""The spec of a column that holds the bytes of image files."""
_MIN_REDUCED_SIDE = 512
_MISMATCH_REMEDY = (
    'Leave the file out, or say what suits all of them with T.Decode(mode="raw", dtype=..., channels=...).'
)

DecodeMode: TypeAlias = Literal["RGB", "L", "raw"]
_Reduction: TypeAlias = Annotated[
    bool | Annotated[int, Field(ge=16, le=MAX_SIDE_PIXELS)],  # less is surely meant as a factor
    must_be("True, False or the least side to keep, from 16 pixels"),
]
_Level: TypeAlias = Annotated[int, Field(ge=0, le=255)]
_Background: TypeAlias = Annotated[
    _Level | Annotated[Sequence[_Level], Field(min_length=3, max_length=3)],
    must_be("an int from 0 to 255, or three of them: (red, green, blue)"),
]


class Decode(NonGeometric):
    """Decode the bytes of an image file to HWC pixels, by default upright uint8 RGB.

    Image sources add this step themselves, so map it only to change an argument. Pixels that are decoded
    already pass through, or turn grey for `mode="L"`.

    Args:
        mode: "RGB" for three channels of uint8, "L" for one, or "raw" for the values and bands as they are
            stored.
        apply_exif: Whether to turn the image upright, as its EXIF orientation says.
        reduce: Whether to decode a large JPEG at 1/2, 1/4 or 1/8 scale, which is faster but changes the size
            and the pixels. True keeps both sides at least 512 pixels, and an int from 16 at least that many.
            Not for "raw".
        strict: Whether a damaged file is an error, and also one of which 8-bit RGB would lose most: a 12-bit
            scan, ink that lies only in alpha, or a TIFF with further bands. False takes whatever Pillow can
            make of these.
        dtype: The files' own dtype, or a wider float that holds their values. "raw" needs it, and no other mode
            takes it.
        channels: The number of channels that every file must have. Only for "raw".
        background: The colour that shows through transparent pixels: an int from 0 to 255, or
            (red, green, blue). With None, alpha is dropped. Not for "raw".

    Notes:
        A file that is cut short, has a wrong CRC or a bad code, or has over 64 bytes left after a scan raises
        `fl.DataError`. Nothing is filled with grey. Fewer bytes after a scan, or stray bytes between headers, give
        one warning, since some cameras pad like that. Zeros after a whole scan, bytes after the end and odd
        metadata are accepted.

        The verdict is the same wherever a crop falls, except for a PNG that was written wrongly under right CRCs. A
        JPEG has no checksum, so damage that leaves a valid scan goes unnoticed. With a sampling that only Pillow
        takes, only an early end is looked for. Where a codec fails and memory is short, the error is a
        `MemoryError`, which is never skipped.

        One file cannot tell a dark 16-bit photo from a 12-bit scan. So at the first such file, 32 from all over the
        dataset are read. They pass as RGB if most of those with 16 bits use the upper half of their range, or if a
        file states its depth.

        In raw mode a palette gives its indices, and a complex number two channels. An array's bands are its last
        axis if that is the shortest, or its first if that is at most half of the others. Any other shape needs
        `channels`. AVIF and JPEG 2000 are refused, since Pillow may rescale them.
    """

    mode: DecodeMode = "RGB"
    apply_exif: bool = True
    reduce: _Reduction = False
    strict: bool = True
    dtype: DType | None = None
    channels: Count | None = None
    background: _Background | None = None

    def _check(self) -> None:
        if self.mode != "raw":
            if self.dtype or self.channels:
                raise ValueError('Decode: dtype and channels are for mode="raw"')
        elif self.dtype is None or parse_dtype(self.dtype).kind not in "biuf":
            raise ValueError(
                'Decode: mode="raw" needs the files\' dtype of numbers, such as dtype="uint16". '
                'A source that is given mode="raw" learns it from its first file'
            )
        elif self.reduce or self.background is not None:
            raise ValueError('Decode: mode="raw" changes no pixel, so leave out reduce and background')

    @functools.cached_property
    def _decoding(self) -> DecodeOptions:
        """The arguments, in the form that the codecs take."""
        side = _MIN_REDUCED_SIDE if self.reduce is True else self.reduce
        background = (self.background,) * 3 if isinstance(self.background, int) else self.background
        return DecodeOptions(
            "L" if self.mode == "L" else "RGB",
            self.apply_exif,
            (side, side) if side else None,
            self.strict,
            tuple(background) if background else None,
        )

    def spec(self, spec: Spec) -> Spec:
        if _is_encoded(spec):
            channels = self.channels if self.mode == "raw" else self._decoding.channels
            return Spec(self.dtype or np.uint8, (None, None, channels), "HWC")
        if spec.dtype.kind == "U":
            raise DataError("it takes the bytes of a file, not text. To read paths, use fl.image_files")
        require_image(spec)
        height, width, channels = image_axes(spec)
        if self.mode == "raw" and (spec.dtype != self.dtype or len({channels, self.channels} - {None}) > 1):
            raise DataError(
                f"{spec} is decoded already. Put this step first, or give the source decode=False"
            )
        if self.mode != "L" or channels == 1:
            return spec
        if spec.dtype != np.uint8 or channels not in (3, None):
            raise DataError(f"{spec} is decoded already, and is not uint8 RGB. Leave this step out")
        return Spec(np.uint8, (1, height, width) if spec.layout == "CHW" else (height, width, 1), spec.layout)

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Any:
        if _is_encoded(spec):
            return [self._decode_row(row, content, report_warning) for row, content in enumerate(batch)]
        return batch if self.spec(spec) == spec else from_hwc(_convert_to_grey(as_hwc(batch, spec)), spec)

    def _apply_to(self, context: BatchContext, batch: Array, drawn: None, spec: Spec) -> Any:
        """Decode as `apply` does, but name the sample in warnings. A subclass's own `apply` is respected."""
        if not _is_encoded(spec) or type(self).apply is not Decode.apply:
            return self.apply(batch, drawn, spec)
        return [
            self._decode_row(row, content, partial(context.warn, row)) for row, content in enumerate(batch)
        ]

    def _decode_row(self, row: int, content: bytes | Array, on_warning: Callable[[str], object]) -> Array:
        try:
            if self.mode == "raw":
                return self._cast_raw(raw.decode(bytes(content), self._decoding, self.channels, on_warning))
            return decode(bytes(content), self._decoding, on_warning)
        except DataError as error:
            raise RowError(row, str(error)) from error.__cause__

    def _cast_raw(self, pixels: Array) -> Array:
        """Check raw pixels against `channels` and `dtype`, and cast them to that.

        Integers are never widened, since 8-bit images among 16-bit ones would be nearly black.
        """
        stored, dtype = Spec(pixels.dtype, pixels.shape), np.dtype(self.dtype)
        if self.channels not in (None, pixels.shape[2]):
            raise DataError(
                f"the image is {stored}, but {self.channels} channel(s) are expected. {_MISMATCH_REMEDY}"
            )
        fits_in_float = (
            dtype.kind == "f" and np.can_cast(pixels.dtype, dtype) and pixels.itemsize < dtype.itemsize
        )
        if pixels.dtype != dtype and not fits_in_float:
            raise DataError(f"the image is {stored}, but {dtype} is expected. {_MISMATCH_REMEDY}")
        return pixels.astype(dtype, copy=False)


def infer_raw_decode(file: ByteRanges) -> Decode:
    """Return the raw `Decode` for files of the same dtype and channels as this one, such as a source's first."""

    def decode_file(row: int, content: bytes | Array) -> Array:
        return raw.decode(bytes(content), DecodeOptions(), on_warning=lambda _: None)

    ((pixels, _),) = decode_windows(file, np.array([[0, 0, 1, 1]]), decode_file, lambda tiff: False)
    return Decode("raw", dtype=pixels.dtype, channels=pixels.shape[2])


def _is_encoded(spec: Spec) -> bool:
    """Whether the spec is that of a file's content: bytes, or 1-D uint8 as `np.fromfile` gives."""
    return spec == ENCODED or (spec.dtype == np.uint8 and len(spec.shape) == 1)


def _convert_to_grey(images: Array) -> Array:
    return np.stack([np.asarray(to_pil(image).convert("L")) for image in images])[..., None]
