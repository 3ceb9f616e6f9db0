"""Noise, and the artefacts of compression."""

import io
from collections.abc import Sequence
from typing import Annotated, TypeAlias

import numpy as np
from pydantic import Field

from feedline import kernels
from feedline.batch.draws import Draws
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes, known_axes
from feedline.steps.arguments import FromZero, Number, meaning, pair, range_of
from feedline.steps.transform import Transform
from feedline.transforms.colour.floats import require_unit_range
from feedline.transforms.colour.program import require_grey_or_rgb
from feedline.transforms.image import as_hwc, require_image

_MOST_JPEG_SIDE = 65500
_Quality: TypeAlias = Annotated[int, Field(ge=1, le=100)]


class GaussianNoise(Transform):
    """Add normal noise to each value. `mean` and `sigma` are on a scale of 0 to 1, also for uint8.

    Without `clip`, floats may leave 0 to 1 and uint8 wraps, as in torchvision.
    """

    mean: Annotated[Number, meaning("a number")] = 0.0
    sigma: Annotated[FromZero, meaning("a number from 0")] = 0.1
    clip: bool = True

    _column_by_column = _keeps_geometry = True

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        if spec.dtype != np.uint8 and spec.dtype.kind != "f":
            raise DataError(f'it takes uint8 or floats, not {spec}. Put T.ConvertImageDtype("float32") first')
        return spec

    def draw(self, draws: Draws, spec: Spec) -> Array:
        boxes = np.zeros(len(draws), kernels.rects.RECT)
        boxes["height"], boxes["width"], _ = known_axes(spec)
        boxes["noise"] = draws.streams
        return boxes

    def apply(self, batch: Array, drawn: Array, spec: Spec) -> Array:
        out, (height, width, channels) = np.empty(batch.shape, batch.dtype), known_axes(spec)
        normal = np.empty((channels, height, width), np.float32)
        for row, (image, noisy) in enumerate(zip(as_hwc(batch, spec), as_hwc(out, spec), strict=True)):
            kernels.rects.fill_noise(normal, drawn, row)
            noise = normal.transpose(1, 2, 0) * self.sigma + self.mean
            if spec.dtype == np.uint8:
                values, white = image + (noise * 255).astype(np.int64), 255
            else:
                values, white = image + noise, 1
                if self.clip:
                    require_unit_range(image, row)
            noisy[...] = values.clip(0, white) if self.clip else values
        return out


class JPEG(Transform):
    """Compress with Pillow and decode again, at a `quality` that is fixed or drawn from (least, most)."""

    quality: Annotated[
        _Quality | Annotated[Sequence[_Quality], *range_of(2)],
        meaning("an int from 1 to 100, or two of them: (least, most)"),
    ]

    _column_by_column = _keeps_geometry = True

    def spec(self, spec: Spec) -> Spec:
        require_grey_or_rgb(spec, floats=False)
        if any((side or 0) > _MOST_JPEG_SIDE for side in image_axes(spec)):
            raise DataError(f"{spec} is over the {_MOST_JPEG_SIDE:,} pixels a side that a JPEG can have")
        return spec

    def draw(self, draws: Draws, spec: Spec) -> Array:
        least, most = pair(self.quality)
        return draws.integers(least, most + 1)

    def apply(self, batch: Array, drawn: Array, spec: Spec) -> Array:
        from PIL import Image

        out = np.empty(batch.shape, batch.dtype)
        for image, result, quality in zip(
            as_hwc(batch, spec), as_hwc(out, spec), drawn.tolist(), strict=True
        ):
            picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
            picture.save(file := io.BytesIO(), "JPEG", quality=quality)
            result[...] = np.asarray(Image.open(file)).reshape(image.shape)
        return out
