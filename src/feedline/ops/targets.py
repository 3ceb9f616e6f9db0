"""The kinds of target, as users declare them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, TypeAlias

import numpy as np
import numpy.typing as npt
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt

from feedline.core.checks import whole_number
from feedline.core.spec import Array
from feedline.ops.arguments import BoxFormatName, ByChannel, Interpolation, meaning
from feedline.ops.value import Value

MAX_CLASS = 2**16 - 1


def _value_pairs(given: Any) -> Any:
    """A dict or its items, as sorted pairs of a stored value or colour and its class."""
    if given is None or (isinstance(given, str) and given.lower() == "binary"):
        return given and "binary"
    pairs = {}
    for key, number in dict(given).items():
        is_colour = isinstance(key, tuple)
        parts = tuple(whole_number("a stored value", part) for part in (key if is_colour else [key]))
        if len(parts) != (3 if is_colour else 1) or max(parts) > (255 if is_colour else MAX_CLASS):
            raise ValueError(f"{key} is neither a stored value nor an RGB colour")
        pairs[parts if is_colour else parts[0]] = whole_number("a class", number)
    if len({type(key) for key in pairs}) != 1 or max(pairs.values()) > MAX_CLASS:
        raise ValueError("the keys are all numbers or all colours")
    return tuple(sorted(pairs.items()))


def _distinct(pairs: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
    if len({number for pair in pairs for number in pair}) < 2 * len(pairs):
        raise ValueError("a number is named twice")
    return pairs


FlipPairs: TypeAlias = Annotated[
    Annotated[Sequence[tuple[NonNegativeInt, NonNegativeInt]], AfterValidator(_distinct)] | None,
    meaning("pairs of numbers, such as [(1, 2), (3, 4)], with no number twice"),
]


class Mask(Value):
    """A class for each pixel. It moves by Pillow's nearest, so no class is blended with another.

    Args:
        fill: The class of new area, such as 255 for "ignore". Without one, a step that adds area is refused.
        values: A dict from stored values or RGB colours to classes, or "binary" for masks of 0 and 255.
        flip_pairs: The classes that a mirror swaps, or () for none. By default those whose names in the dataset's
            `classes` differ only by left and right.
    """

    fill: Annotated[int, Field(ge=-(2**31), le=MAX_CLASS), meaning("a class number")] | None = None
    values: Annotated[
        Any,
        BeforeValidator(_value_pairs),
        meaning(f'"binary", or a dict from stored values or (r, g, b) to classes from 0 to {MAX_CLASS}'),
    ] = None
    flip_pairs: FlipPairs = None


class Aligned(Value):
    """Another image that covers the same scene: depth, say, or a copy that is a whole multiple of the size.

    Args:
        interpolation: By default each step's own. Use "nearest" where values must not be blended.
        fill: The value of new area.
    """

    interpolation: Interpolation | None = None
    fill: ByChannel = 0


class Matrix(Value):
    """Adds a column: the 3 x 3 map from places in the delivered image back to the upright, unreduced one."""


class Objects(Value):
    """A dict of arrays with a row for each object: `boxes`, and any of `labels`, `masks`, `keypoints` and your own.

    Args:
        box_format: That of the boxes as they are stored: "xyxy", "xywh" or "cxcywh". They are given as "xyxy".
        normalized: The stored boxes and keypoints are shares of the image's size.
        fields: From these names to the source's own: its columns, or the keys of its dicts.
        flip_pairs: The keypoints that a mirror swaps, or () for none. A flip is refused while they are unknown.
    """

    box_format: BoxFormatName
    _: KW_ONLY
    normalized: bool = False
    fields: Annotated[
        Sequence[tuple[str, str]] | None,
        BeforeValidator(lambda given: given and tuple(sorted(dict(given).items()))),
        meaning('a dict such as {"boxes": "objects.bbox", "labels": "objects.category"}'),
    ] = None
    flip_pairs: FlipPairs = None


class InstanceNumbers(Value):
    """What `T.InstanceMap` makes. It follows nothing, so it bars whatever would make it wrong."""

    stride: int


Target: TypeAlias = Mask | Aligned | Matrix | Objects


def to_original(boxes: npt.ArrayLike, matrix: npt.ArrayLike) -> Array:
    """Boxes (x1, y1, x2, y2) in one delivered image, as the smallest upright boxes round them in the original."""
    boxes, matrix = np.asarray(boxes, np.float64), np.asarray(matrix, np.float64)
    if (boxes.size and boxes.shape[-1:] != (4,)) or matrix.shape != (3, 3):
        raise ValueError(
            f"to_original takes rows of 4 numbers and one 3 x 3 matrix, not {boxes.shape} and {matrix.shape}"
        )
    x, y = boxes.reshape(-1, 4)[:, [0, 2, 2, 0]], boxes.reshape(-1, 4)[:, [1, 1, 3, 3]]
    corners = np.stack([x, y, np.ones_like(x)], axis=2) @ matrix.T
    places = corners[..., :2] / corners[..., 2:]
    hulls = np.hstack([places.min(axis=1), places.max(axis=1)]).astype(np.float32)
    return hulls.reshape(boxes.shape) if boxes.size else hulls
