"""The kinds of target that users declare in `Dataset.with_targets`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt

from feedline.core.checks import require_int
from feedline.ops.arguments import BoxFormatName, Interpolation, PerChannel, must_be
from feedline.ops.value import Value

MAX_CLASS = 2**16 - 1


def _parse_value_map(mapping: Any) -> Any:
    """Convert `Mask.values` to "binary", None, or sorted pairs of a stored value or colour and its class."""
    if mapping is None or (isinstance(mapping, str) and mapping.lower() == "binary"):
        return mapping and "binary"
    pairs = {}
    for key, number in dict(mapping).items():
        is_color = isinstance(key, tuple)
        parts = tuple(require_int("a stored value", part) for part in (key if is_color else [key]))
        if len(parts) != (3 if is_color else 1) or max(parts) > (255 if is_color else MAX_CLASS):
            raise ValueError(f"{key} is neither a stored value nor an RGB colour")
        pairs[parts if is_color else parts[0]] = require_int("a class", number)
    if len({type(key) for key in pairs}) != 1 or max(pairs.values()) > MAX_CLASS:
        raise ValueError("the keys are all numbers or all colours")
    return tuple(sorted(pairs.items()))


def _check_distinct(pairs: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
    if len({number for pair in pairs for number in pair}) < 2 * len(pairs):
        raise ValueError("a number is named twice")
    return pairs


FlipPairs: TypeAlias = Annotated[
    Annotated[Sequence[tuple[NonNegativeInt, NonNegativeInt]], AfterValidator(_check_distinct)] | None,
    must_be("pairs of numbers, such as [(1, 2), (3, 4)], with no number twice"),
]


class Mask(Value):
    """A segmentation mask, with a class for each pixel. It is resampled by nearest neighbour, so classes never blend.

    Args:
        fill: The class of any area that a step adds, as padding and rotation do. It is at most 65,535, and is
            often the loss's `ignore_index`, such as 255. Without one, a step that adds area is refused.
        values: How stored pixels become classes: a dict from stored values, or from `(r, g, b)` colours, to classes
            from 0 to 65,535, or "binary" for masks of 0 and 255. By default the stored values are the classes.
        flip_pairs: Pairs of classes that a flip swaps, such as a left and a right arm, or () for none. By default,
            those whose names in the dataset's `classes` differ only by left and right.
    """

    fill: Annotated[int, Field(ge=-(2**31), le=MAX_CLASS), must_be("a class number")] | None = None
    values: Annotated[
        Any,
        BeforeValidator(_parse_value_map),
        must_be(f'"binary", or a dict from stored values or (r, g, b) to classes from 0 to {MAX_CLASS}'),
    ] = None
    flip_pairs: FlipPairs = None


class Aligned(Value):
    """A second image of the same scene, such as a depth map. Its size is the image's, or a whole multiple of that.

    Args:
        interpolation: The filter to resample it with, as `T.Resize` takes. By default each step's own. Use
            "nearest" where values must not be blended.
        fill: The value of any area that a step adds: one number, or one for each channel.
    """

    interpolation: Interpolation | None = None
    fill: PerChannel = 0


class Matrix(Value):
    """A new column that records the image's geometry, so that `to_original` can undo it.

    Each value is the 3 x 3 matrix from coordinates in the delivered image to those in the original, at its full
    size and turned upright.

    Args:
        size_column: The name of a further column to add, with the original's (height, width). `to_original` needs
            those for masks.
    """

    size_column: str | None = None


class Objects(Value):
    """An image's objects, as a dict of arrays with a row for each object.

    The dict has `boxes`, and any of `labels`, `masks`, `keypoints` and fields of your own.

    Args:
        box_format: The format of the stored boxes: "xyxy", "xywh" or "cxcywh". The dataset gives them as "xyxy",
            in pixels.
        normalized: Whether the stored boxes and keypoints are fractions of the image's size, and not pixels.
        fields: A dict from the fields' names to where the source has them: its columns, or the keys of its dicts.
            By default every entry is a field, under its own name.
        flip_pairs: Pairs of keypoints that a flip swaps, counted from 0, or () for none. If there are keypoints, a
            flip is refused until these are known.

    Examples:
        >>> import feedline as fl
        >>> import numpy as np
        >>> rows = {"image": np.zeros((1, 48, 64, 3), np.uint8), "bbox": [[[8.0, 8, 20, 10]]], "category": [[3]]}
        >>> objects = fl.targets.Objects("xywh", fields={"boxes": "bbox", "labels": "category"})
        >>> fl.from_arrays(rows).with_targets(objects=objects)[0]["objects"]["boxes"].tolist()
        [[8.0, 8.0, 28.0, 18.0]]

    Notes:
        The declaration is refused if most boxes then lie far outside their image, or within its first pixel.

        Boxes and keypoints are measured from the image's corner. So the centre of the first pixel is (0.5, 0.5),
        and a flip sends x to width - x. COCO's keypoints are taken as they are, where Detectron2 adds 0.5.

        Masks travel as outlines, and are filled last. Unmoved, they are pycocotools' but for edge pixels. A crop
        takes from `area` the share that it takes of the box. A flip swaps classes such as `left_hand` and
        `right_hand`. A field that seems to hold places, such as `landmarks`, bars geometry until `fields` names it.
    """

    box_format: BoxFormatName
    _: KW_ONLY
    normalized: bool = False
    fields: Annotated[
        Sequence[tuple[str, str]] | None,
        BeforeValidator(lambda mapping: mapping and tuple(sorted(dict(mapping).items()))),
        must_be('a dict such as {"boxes": "objects.bbox", "labels": "objects.category"}'),
    ] = None
    flip_pairs: FlipPairs = None


class InstanceNumbers(Value):
    """The kind of column that `T.InstanceMap` makes. It cannot follow a step, so any that would spoil it is refused."""

    stride: int


Target: TypeAlias = Mask | Aligned | Matrix | Objects
