"""Adding, shuffling and mixing channels."""

import math
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import AfterValidator

from feedline.batch.draws import Draws
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, image_axes
from feedline.kernels.pixels.edits import ORDERS, Kind
from feedline.steps.arguments import meaning
from feedline.steps.transform import Transform
from feedline.transforms.colour.program import PixelOp
from feedline.transforms.image import Lengths, as_hwc, from_hwc, require_image


class RGB(Transform):
    """Three channels: grey is repeated, and alpha is dropped."""

    _column_by_column = _keeps_geometry = True

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        height, width, channels = image_axes(spec)
        if (channels or 1) > 4:
            raise DataError(f"it takes grey or RGB, with or without alpha, not {spec}")
        if spec.layout == "CHW":
            return Spec(spec.dtype, (3, height, width), "CHW")
        return Spec(spec.dtype, (height, width, 3), "HWC")

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Array:
        images = as_hwc(batch, spec)
        colours = images[..., : 1 if images.shape[3] < 3 else 3]
        return from_hwc(np.broadcast_to(colours, (*images.shape[:3], 3)), self.spec(spec))


class RandomChannelPermutation(PixelOp):
    """Put red, green and blue in a random order."""

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        edits["kind"], edits["amount"] = Kind.PERMUTE, draws.integers(0, len(ORDERS))


def _own_floats(given: Array) -> Array:
    if given.dtype.kind != "f" or not np.isfinite(given).all():
        raise ValueError("it holds something other than finite floats")
    (own := given.copy()).flags.writeable = False
    return own


_Floats: TypeAlias = Annotated[
    np.ndarray, AfterValidator(_own_floats), meaning("an array or tensor of floats")
]


class LinearTransformation(Transform):
    """`(image - mean_vector) @ transformation_matrix`, as for whitening. The image is flattened as CHW."""

    transformation_matrix: _Floats
    mean_vector: _Floats

    _column_by_column = _keeps_geometry = True

    def _check(self) -> None:
        matrix, mean = self.transformation_matrix.shape, self.mean_vector.shape
        if len(mean) != 1 or matrix != mean * 2:
            raise ValueError(
                "LinearTransformation: transformation_matrix must be (n, n) and mean_vector (n,), "
                f"not {matrix} and {mean}"
            )

    def __repr__(self) -> str:
        return f"LinearTransformation({len(self.mean_vector)} values)"

    def spec(self, spec: Spec) -> Spec:
        require_image(spec)
        if spec.dtype.kind != "f":
            raise DataError(f"it takes floats, not {spec}. Put T.ToTensor() before it")
        if math.prod(length or 0 for length in spec.shape) not in (0, len(self.mean_vector)):
            raise DataError(f"the matrix is for {len(self.mean_vector)} values, but the image is {spec}")
        return spec

    def apply(self, batch: Array, drawn: None, spec: Spec) -> Any:
        planes = as_hwc(batch, spec).transpose(0, 3, 1, 2)
        # One at a time, since a product's last bits depend on how many rows share it.
        rows = [(image.ravel() - self.mean_vector) @ self.transformation_matrix for image in planes]
        return from_hwc(np.array(rows, spec.dtype).reshape(planes.shape).transpose(0, 2, 3, 1), spec)
