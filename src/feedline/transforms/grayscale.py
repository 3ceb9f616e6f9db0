"""From colour to grey."""

from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from feedline import kernels
from feedline.batch.gather import views_of
from feedline.core.spec import Array, Spec, image_axes
from feedline.transforms.arguments import meaning
from feedline.transforms.base import Transform
from feedline.transforms.float_edits import grey
from feedline.transforms.image import as_hwc, from_hwc
from feedline.transforms.names import built_in
from feedline.transforms.retouch import require_grey_or_rgb


def _one_or_three(channels: int) -> int:
    if channels not in (1, 3):
        raise ValueError("an image is grey or RGB")
    return channels


@built_in
class Grayscale(Transform):
    """The luma of each pixel, in one channel or repeated in three. A grey image keeps its values."""

    num_output_channels: Annotated[int, AfterValidator(_one_or_three), meaning("1 or 3")] = 1

    _column_by_column = True

    def spec(self, spec: Spec) -> Spec:
        require_grey_or_rgb(spec, floats=True)
        (height, width, _), channels = image_axes(spec), self.num_output_channels
        if spec.layout == "CHW":
            return replace(spec, shape=(channels, height, width))
        return (
            spec
            if len(spec.shape) == 2 and channels == 1
            else Spec(spec.dtype, (height, width, channels), "HWC")
        )

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        images = as_hwc(batch, spec)
        if images.dtype == np.uint8 and images.shape[3] == 3:
            luma = np.empty((*images.shape[:3], 1), np.uint8)
            views = views_of(images)
            kernels.colour.to_grey(luma.ctypes.data, views.real(3))
        else:
            luma = grey(images)
        return from_hwc(np.broadcast_to(luma, (*luma.shape[:3], self.num_output_channels)), self.spec(spec))
