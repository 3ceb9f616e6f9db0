"""From the bytes of an image file to its pixels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import Field

from feedline.batch.context import BatchContext
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec, image_axes
from feedline.io import raw
from feedline.io.codecs import Decoding, decode, report_flaw
from feedline.ops.arguments import MAX_PIXELS_A_SIDE, Count, DType, dtype_named, meaning
from feedline.ops.image import NonGeometric, as_hwc, from_hwc, require_image, to_pil

ENCODED = Spec(bytes)
_MIN_REDUCED_SIDE = 512
_UNLIKE = (
    'Leave the file out, or say what suits all of them with T.Decode(mode="raw", dtype=..., channels=...).'
)

Mode: TypeAlias = Literal["RGB", "L", "raw"]
Reduction: TypeAlias = Annotated[
    bool | Annotated[int, Field(ge=16, le=MAX_PIXELS_A_SIDE)],  # a smaller number is meant as a factor
    meaning("True, False or the least side to keep, from 16 pixels"),
]
_Level: TypeAlias = Annotated[int, Field(ge=0, le=255)]
Background: TypeAlias = Annotated[
    _Level | Annotated[Sequence[_Level], Field(min_length=3, max_length=3)],
    meaning("an int from 0 to 255, or three of them: (red, green, blue)"),
]


class Decode(NonGeometric):
    """Upright uint8 HWC pixels from an image file's content. Pixels pass through, or turn grey for `mode="L"`.

    `reduce=True` decodes a large JPEG at 1/2, 1/4 or 1/8 scale, keeping both sides at least 512, or at least
    the number given. That is quicker, and changes the size and the pixels.

    A damaged file is an error. So is one of which 8-bit RGB would lose most: a 12-bit scan, ink that lies only in
    alpha, or a TIFF with further bands. `strict=False` takes whatever Pillow can make of any of these. Alpha is
    dropped, unless the image is laid on a `background`.

    `mode="raw"` keeps the values and bands as they are stored. It needs the files' `dtype`, or a float that
    holds their values. With `channels`, every file must have so many.
    """

    mode: Mode = "RGB"
    apply_exif: bool = True
    reduce: Reduction = False
    strict: bool = True
    dtype: DType | None = None
    channels: Count | None = None
    background: Background | None = None

    def _check(self) -> None:
        if self.mode != "raw":
            if self.dtype or self.channels:
                raise ValueError('Decode: dtype and channels are for mode="raw"')
        elif self.dtype is None or dtype_named(self.dtype).kind not in "biuf":
            raise ValueError(
                'Decode: mode="raw" needs the files\' dtype of numbers, such as dtype="uint16". '
                'A source that is given mode="raw" learns it from its first file'
            )
        elif self.reduce or self.background is not None:
            raise ValueError('Decode: mode="raw" changes no pixel, so leave out reduce and background')

    @property
    def _decoding(self) -> Decoding:
        side = _MIN_REDUCED_SIDE if self.reduce is True else self.reduce
        background = (self.background,) * 3 if isinstance(self.background, int) else self.background
        return Decoding(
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
            return [self._decoded(row, content, report_flaw) for row, content in enumerate(batch)]
        return batch if self.spec(spec) == spec else from_hwc(_grey(as_hwc(batch, spec)), spec)

    def _apply_to(self, context: BatchContext, batch: Array, drawn: None, spec: Spec) -> Any:
        if not _is_encoded(spec) or type(self).apply is not Decode.apply:
            return self.apply(batch, drawn, spec)
        return [self._decoded(row, content, partial(context.warn, row)) for row, content in enumerate(batch)]

    def _decoded(self, row: int, content: bytes | Array, on_warning: Callable[[str], object]) -> Array:
        try:
            if self.mode == "raw":
                return self._as_declared(
                    raw.decode(bytes(content), self._decoding, self.channels, on_warning)
                )
            return decode(bytes(content), self._decoding, on_warning)
        except DataError as error:
            raise RowError(row, str(error)) from error.__cause__

    def _as_declared(self, pixels: Array) -> Array:
        """Integers are not widened, since 8-bit images among 16-bit ones would be nearly black."""
        found, dtype = Spec(pixels.dtype, pixels.shape), np.dtype(self.dtype)
        if self.channels not in (None, pixels.shape[2]):
            raise DataError(f"the image is {found}, but {self.channels} channel(s) are expected. {_UNLIKE}")
        is_held = dtype.kind == "f" and np.can_cast(pixels.dtype, dtype) and pixels.itemsize < dtype.itemsize
        if pixels.dtype != dtype and not is_held:
            raise DataError(f"the image is {found}, but {dtype} is expected. {_UNLIKE}")
        return pixels.astype(dtype, copy=False)


def raw_like(content: bytes) -> Decode:
    """The step that keeps files like this one as they are stored. A source learns it from its first file."""
    pixels = raw.decode(content, Decoding(), on_warning=lambda _: None)
    return Decode("raw", dtype=pixels.dtype, channels=pixels.shape[2])


def _is_encoded(spec: Spec) -> bool:
    """Bytes, or a row of uint8 as `np.fromfile` gives."""
    return spec == ENCODED or (spec.dtype == np.uint8 and len(spec.shape) == 1)


def _grey(images: Array) -> Array:
    return np.stack([np.asarray(to_pil(image).convert("L")) for image in images])[..., None]
