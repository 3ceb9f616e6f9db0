"""Fixed crops for evaluation, each an output of its own."""

import numpy as np

from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes, resized
from feedline.transforms.arguments import Size, pair
from feedline.transforms.base import Transform
from feedline.transforms.geometry import centred
from feedline.transforms.image import as_hwc, from_hwc, require_image, size_of
from feedline.transforms.names import built_in


@built_in
class FiveCrop(Transform):
    """Five outputs: top left, top right, bottom left, bottom right and the centre."""

    size: Size

    def spec(self, spec: Spec) -> tuple[Spec, ...]:
        require_image(spec)
        (height, width, _), (tall, wide) = image_axes(spec), pair(self.size)
        if (height or tall) < tall or (width or wide) < wide:
            raise DataError(f"the image is {spec}, too small for {tall}x{wide}. Resize it first")
        return (resized(spec, tall, wide),) * 5

    def apply(self, batch: Array, drawn: None, spec: Spec) -> tuple[Array, ...]:
        (height, width), (tall, wide) = size_of(spec), pair(self.size)
        corners = [(top, left) for top in (0, height - tall) for left in (0, width - wide)]
        return tuple(
            from_hwc(as_hwc(batch, spec)[:, top : top + tall, left : left + wide], spec)
            for top, left in [*corners, (centred(height, tall), centred(width, wide))]
        )


@built_in
class TenCrop(Transform):
    """Ten outputs: `FiveCrop` of the image, then of its mirror image."""

    size: Size
    vertical_flip: bool = False

    def spec(self, spec: Spec) -> tuple[Spec, ...]:
        return FiveCrop(self.size).spec(spec) * 2

    def apply(self, batch: Array, drawn: None, spec: Spec) -> tuple[Array, ...]:
        mirrored = from_hwc(np.flip(as_hwc(batch, spec), 1 if self.vertical_flip else 2), spec)
        five = FiveCrop(self.size)
        return five.apply(batch, None, spec) + five.apply(mirrored, None, spec)
