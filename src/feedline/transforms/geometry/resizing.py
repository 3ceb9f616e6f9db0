"""Resizing, with Pillow's pixels. This plain route calls Pillow, and the fused one repeats its arithmetic."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import AfterValidator, Field

from feedline import kernels
from feedline.batch.draws import Draws
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, Spec, image_axes, resized
from feedline.formats.images.pictures import MOST_PIXELS
from feedline.steps.arguments import (
    PILLOW_NUMBERS,
    Filter,
    Finite,
    Interpolation,
    Ratios,
    Side,
    Size,
    meaning,
    pair,
)
from feedline.steps.names import built_in
from feedline.steps.transform import Transform
from feedline.transforms.geometry.frame import Lengths, each
from feedline.transforms.image import as_hwc, from_hwc, require_image, size_of


def _antialiased(value: bool | None) -> bool:
    if value is False:
        raise ValueError("it cannot be turned off")
    return True


def _ascending(bounds: Sequence[float]) -> Sequence[float]:
    if not bounds[0] <= bounds[1] or not bounds[1]:
        raise ValueError("the lower bound comes first")
    return bounds


Antialias: TypeAlias = Annotated[
    bool | None, AfterValidator(_antialiased), meaning("True: like Pillow, feedline always antialiases")
]
Areas: TypeAlias = Annotated[
    Sequence[Annotated[Finite, Field(ge=0, le=1e6)]],
    Field(min_length=2, max_length=2),
    AfterValidator(_ascending),
    meaning("(least, most), as shares of the image's area"),
]


class Resizing(Transform):
    """Resizes each image, or the box of it that was drawn."""

    _column_by_column = True

    @property
    def _filter(self) -> Filter:
        return self.interpolation  # type: ignore[attr-defined, no-any-return]

    @abstractmethod
    def _output_size(self, height: Lengths, width: Lengths) -> tuple[Lengths, Lengths]: ...

    def _boxes(self, draws: Draws, height: Lengths, width: Lengths) -> Array | None:
        """An array of `kernels.rects.RECT`, for images that may differ in size."""
        return None

    def _require_resizable(self, spec: Spec) -> None:
        require_image(spec)
        if spec.dtype != np.uint8 and spec.dtype.kind != "f" and self._filter != "nearest":
            raise DataError(
                f'it blends uint8 or floats, not {spec}. Cast it, or pass interpolation="nearest"'
            )

    def apply(self, batch: Array, drawn: Array | None, spec: Spec) -> Array:
        images = as_hwc(batch, spec)
        height, width = map(int, self._output_size(*size_of(spec)))
        out = np.empty((len(images), height, width, images.shape[3]), images.dtype)
        for row, image in enumerate(images):
            if drawn is not None:
                top, left, tall, wide, _ = drawn[row].tolist()
                image = image[top : top + tall, left : left + wide]
            out[row] = _resized(image, height, width, self._filter)
        return from_hwc(out, spec)


def _resized(image: Array, height: int, width: int, interpolation: Filter) -> Array:
    from PIL import Image

    def resize(plane: Array, height: int, width: int) -> Array:
        # Two calls fix the order of the passes, which Pillow chooses by the shape since version 13.
        number = PILLOW_NUMBERS[interpolation]
        return np.asarray(
            Image.fromarray(plane).resize((width, len(plane)), number).resize((width, height), number)
        )

    if interpolation == "nearest":  # choosing rows and columns serves every dtype
        rows, columns = (
            resize(np.arange(old, dtype=np.int32)[None], 1, new)[0]
            for old, new in zip(image.shape, (height, width), strict=False)
        )
        return np.asarray(image[rows[:, None], columns])
    if image.dtype == np.uint8 and image.shape[2] == 3:
        return resize(image, height, width)
    planes = np.moveaxis(image if image.dtype == np.uint8 else image.astype(np.float32), 2, 0)
    return np.stack([resize(plane, height, width) for plane in planes], axis=2)


@built_in
class Resize(Resizing):
    """To (height, width), or so that the shorter side is `size` and the longer at most `max_size`."""

    size: Size
    interpolation: Interpolation = "bilinear"
    max_size: Annotated[Side, meaning("an int above size")] | None = None
    antialias: Antialias = True

    def _check(self) -> None:
        if self.max_size is not None and (np.size(self.size) > 1 or self.max_size <= pair(self.size)[0]):
            raise ValueError(
                f"Resize: max_size={self.max_size} needs one smaller number as size, not {self.size}"
            )

    def spec(self, spec: Spec) -> Spec:
        self._require_resizable(spec)
        height, width, _ = image_axes(spec)
        if np.size(self.size) == 1 and not (height and width):
            return resized(spec, None, None)
        return resized(spec, *map(int, self._output_size(height or 1, width or 1)))

    def _output_size(self, height: Lengths, width: Lengths) -> tuple[Lengths, Lengths]:
        if np.size(self.size) > 1:
            return pair(self.size)
        short: Any = pair(self.size)[0]
        long = short * np.maximum(height, width) // np.minimum(height, width)
        if self.max_size:
            short = np.where(long > self.max_size, np.maximum(self.max_size * short // long, 1), short)
            long = np.minimum(long, self.max_size)
        if np.any(too_large := short * long > MOST_PIXELS):
            problem = f"it would have over {MOST_PIXELS:,} pixels. Pass max_size, or leave it out"
            raise RowError(int(np.argmax(too_large)), problem)
        tall, wide = np.where(width <= height, long, short), np.where(width <= height, short, long)
        return (tall, wide) if tall.ndim else (int(tall), int(wide))


@built_in
class RandomResizedCrop(Resizing):
    """Resize a box of a random share of the area (`scale`) and a random width over height (`ratio`)."""

    size: Size
    scale: Areas = (0.08, 1.0)
    ratio: Ratios = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    antialias: Antialias = True

    def spec(self, spec: Spec) -> Spec:
        self._require_resizable(spec)
        return resized(spec, *pair(self.size))

    def draw(self, draws: Draws, spec: Spec) -> Array:
        return self._boxes(draws, *size_of(spec))

    def _output_size(self, height: Lengths, width: Lengths) -> tuple[Lengths, Lengths]:
        return pair(self.size)

    def _boxes(self, draws: Draws, height: Lengths, width: Lengths) -> Array:
        boxes = np.empty(len(draws), kernels.rects.RECT)
        scale, ratio = (self.scale[0], self.scale[1]), (self.ratio[0], self.ratio[1])
        log_ratio = math.log(ratio[0]), math.log(ratio[1])
        kernels.rects.draw_crops(boxes, draws.streams, each(height), each(width), scale, ratio, log_ratio)
        return boxes
