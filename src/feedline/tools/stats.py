"""Statistics of a dataset's pixels, masks and objects."""

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple, NotRequired, TypeAlias, TypedDict

import numpy as np

from feedline.batch.column import dense_groups
from feedline.batch.objects import Annotations, counts_of
from feedline.core.errors import DataError, format_list
from feedline.core.spec import Array, image_axes, is_image
from feedline.engine.columns import Label, as_pixels, image_column, values_of
from feedline.engine.dataset import Dataset
from feedline.engine.source import Source
from feedline.ops.fitting import misplaced
from feedline.ops.image import as_hwc
from feedline.ops.targets import Mask
from feedline.tools.scan import (
    Advance,
    Piece,
    Progress,
    annotations_in,
    class_counts,
    objects_in,
    silently,
    sweep,
)

SIZES = {"small": 0, "medium": 32**2, "large": 96**2}
"""COCO's, by the least area of each."""

Shares: TypeAlias = dict[str, dict[str, float]]
"""For each mask column, the share of its pixels that each class has, by name."""


class PerImage(TypedDict):
    mean: float
    median: int
    max: int


class Census(TypedDict):
    images: int
    """Those that could be read."""
    images_without: int
    count: int
    per_image: PerImage
    by_size: dict[str, int]
    by_class: dict[str, int]


class _Counted(NamedTuple):
    per_image: Array
    sizes: Array
    labels: Array


_NOTHING = _Counted(*[np.empty(0, np.int64)] * 3)


def census(
    source: Source, name: str, classes: Sequence[str] | None, advance: Advance, *, skips: bool = False
) -> Census:
    """With `skips`, a row that cannot be read is left out."""
    pieces = sweep(
        source, [name], partial(_counted, name), advance, (lambda fault: _NOTHING) if skips else None
    )
    per_image, sizes, labels = map(np.concatenate, zip(_NOTHING, *pieces, strict=True))
    ranked = np.sort(per_image).tolist() or [0]
    return {
        "images": len(per_image),
        "images_without": int((per_image == 0).sum()),
        "count": len(sizes),
        "per_image": {
            "mean": len(sizes) / len(ranked),
            "median": ranked[(len(ranked) - 1) // 2],
            "max": ranked[-1],
        },
        "by_size": dict(zip(SIZES, np.bincount(sizes, minlength=len(SIZES)).tolist(), strict=True)),
        "by_class": class_counts(Counter(labels.tolist()), classes),
    }


def in_sight(objects: Annotations) -> Annotations:
    """As a Loader gives them: clipped, and without those that nothing is left of."""
    sides = objects.sizes[objects.owners, ::-1]
    found = misplaced(objects.boxes, sides)
    clipped = objects.with_fields({"boxes": objects.boxes.clip(0, np.tile(sides, 2))})
    return clipped.keep(~(found.impossible | found.empty | found.outside))


def _counted(name: str, piece: Piece) -> _Counted:
    objects = in_sight(annotations_in(piece.columns[name]))
    areas = (objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(axis=1)
    sizes = np.digitize(areas, [*SIZES.values()]) - 1
    return _Counted(counts_of(objects.starts), sizes, objects.fields.get("labels", _NOTHING.labels))


def masks_in(dataset: Dataset) -> dict[str, Mask]:
    """Those that no step has turned from class numbers into something else."""
    return {
        name: follower.target
        for name, follower in dataset._followers.items()
        if isinstance(follower.target, Mask)
        and is_image(spec := dataset.columns[name])
        and spec.dtype.kind in "biu"
        and image_axes(spec)[2] == 1
    }


def pixel_counts(mask: Array) -> dict[Label, int]:
    if mask.dtype in (np.uint8, np.uint16):  # which need no sorting
        counts = np.bincount(mask.ravel())
        counts = counts[values := np.flatnonzero(counts)]
    else:
        values, counts = np.unique(mask, return_counts=True)
    return dict(zip(map(int, values), counts.tolist(), strict=True))


def pixel_shares(dataset: Dataset, progress: Progress, *, skips: bool = False) -> tuple[Shares, int]:
    """Also says how many rows were read. With `skips`, one that cannot be is left out."""
    totals, rows = {name: Counter[Label]() for name in masks_in(dataset)}, 0
    with progress("Counting pixels", len(dataset)) as advance:
        for piece in sweep(
            dataset._pipeline, [*totals], _counts_in, advance, (lambda fault: []) if skips else None
        ):
            rows += len(piece)
            for row in piece:
                for name, counts in row.items():
                    totals[name].update(counts)
    shares = {}
    for name, total in totals.items():
        named, pixels = class_counts(total, dataset.classes), total.total() or 1
        shares[name] = {each: count / pixels for each, count in named.items()}
    return shares, rows


def _counts_in(piece: Piece) -> list[dict[str, dict[Label, int]]]:
    return [
        {name: pixel_counts(values_of(column)[row]) for name, column in piece.columns.items()}
        for row in range(len(piece.samples))
    ]


class Spread(TypedDict):
    min: int
    p5: int
    median: int
    p95: int
    max: int


class Stats(TypedDict):
    images: int
    mean: list[float]
    std: list[float]
    height: Spread
    width: Spread
    pixel_shares: NotRequired[Shares]
    objects: NotRequired[dict[str, Census]]


class _Sums(NamedTuple):
    """Of some images of one size. Fractions add up exactly, so the order of the images does not matter."""

    images: int
    size: tuple[int, int]
    powers: Array
    """The sum of each channel's values, and below it that of their squares."""


def stats(dataset: Dataset, *, column: str | None = None) -> Stats:
    """What `T.Normalize` needs, from one pass over the dataset, after any steps that it has.

    Returns a dict. `mean` and `std` have a number for each channel, over all pixels, on the scale that
    `T.ToTensor` gives: uint8 is divided by 255. `height` and `width` each have `min`, `p5`, `median`, `p95`
    and `max`, and `images` is their number. With masks, `pixel_shares` has for each of those columns the share
    of its pixels that each class has. With objects, `objects` has for each of those columns their numbers by
    class, by size and for each image.

    Args:
        dataset: What to measure. Random steps draw as in the first epoch of a Loader with seed 0.
        column: By default `image`, or the only column of images.
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"stats takes a Dataset, not {type(dataset).__name__}. See fl.open and fl.from_arrays"
        )
    return measure(dataset, column, silently)


def measure(dataset: Dataset, column: str | None, progress: Progress) -> Stats:
    name = image_column(dataset.columns, column)
    sizes: Counter[tuple[int, int]] = Counter()
    totals: dict[int, Array] = {}
    with progress("Measuring", len(dataset)) as advance:
        for piece in sweep(as_pixels(dataset._pipeline, name), [name], partial(_sums_in, name), advance):
            for images, size, powers in piece:
                channels = powers.shape[1]
                sizes[size] += images
                totals[channels] = totals.get(channels, 0) + powers
    if len(totals) > 1:
        raise DataError(
            f"The images have {format_list(sorted(totals))} channels. Give them all one number first"
        )
    if not totals:
        raise DataError("The dataset has no rows, so there is nothing to measure")
    (total,) = totals.values()
    means, squares = total / sum(height * width * count for (height, width), count in sizes.items())
    found: Stats = {
        "images": sizes.total(),
        "mean": [*map(float, means)],
        "std": [*map(math.sqrt, squares - means**2)],
        "height": _spread(sizes, axis=0),
        "width": _spread(sizes, axis=1),
    }
    if masks_in(dataset):
        found["pixel_shares"], _ = pixel_shares(dataset, progress)
    for each in objects_in(dataset):
        with progress("Counting objects", len(dataset)) as advance:
            found.setdefault("objects", {})[each] = census(dataset._pipeline, each, dataset.classes, advance)
    return found


def _sums_in(name: str, piece: Piece) -> list[_Sums]:
    found = []
    for rows, (spec,), (batch,) in dense_groups([piece.columns[name]]):
        samples = piece.samples if rows is None else piece.samples.take(rows)
        if not is_image(spec):
            raise samples.error(0, f"{name!r} is {spec}, which is not an image")
        images = as_hwc(batch, spec)
        if spec.dtype.kind not in "biu" and not (finite := np.isfinite(images).all(axis=(1, 2, 3))).all():
            raise samples.error(int(finite.argmin()), f"{name!r} holds NaN or infinity, so there is no mean")
        sums = _of_bytes(images) if spec.dtype == np.uint8 else _of_numbers(images)
        found.append(_Sums(len(images), (images.shape[1], images.shape[2]), np.array(sums, object)))
    return found


def _of_bytes(images: Array) -> tuple[list[Fraction], list[Fraction]]:
    def by_channel(values: Array, scale: int) -> list[Fraction]:
        # Whole lines are added first, which NumPy does many times faster than pixels.
        totals = values.sum(axis=(0, 1), dtype=np.uint64).sum(axis=0)
        return [Fraction(total, scale) for total in totals.tolist()]

    return by_channel(images, 255), by_channel(np.square(images, dtype=np.uint16), 255**2)


def _of_numbers(images: Array) -> tuple[list[Fraction], list[Fraction]]:
    """From each channel's mean and variance, since a float's sum of squares loses a small spread."""
    count = images[..., 0].size
    planes = [images[..., channel].astype(np.float64) for channel in range(images.shape[3])]
    moments = [(Fraction(plane.mean()), Fraction(plane.var())) for plane in planes]
    return [count * mean for mean, _ in moments], [count * (spread + mean**2) for mean, spread in moments]


def _spread(sizes: Counter[tuple[int, int]], axis: int) -> Spread:
    lengths, shares = [size[axis] for size in sizes], [0, 0.05, 0.5, 0.95, 1]
    found = np.quantile(lengths, shares, weights=list(sizes.values()), method="inverted_cdf")
    least, low, median, high, most = map(int, found)
    return {"min": least, "p5": low, "median": median, "p95": high, "max": most}
