"""`fl.stats`: statistics of a dataset's pixels, masks and objects."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from itertools import chain
from typing import NamedTuple, NotRequired, TypeAlias, TypedDict

import numpy as np

from feedline import kernels
from feedline.batch.column import Column, group_by_spec
from feedline.batch.objects import starts_to_counts
from feedline.core.errors import DataError, format_list
from feedline.core.spec import Array, is_image
from feedline.engine.columns import (
    Label,
    choose_image_column,
    ensure_decoded,
    format_label,
    get_values,
    to_label,
)
from feedline.engine.dataset import Dataset
from feedline.engine.source import Source
from feedline.engine.windows import RoiPlan
from feedline.ops.image import as_hwc
from feedline.tools.scan import Progress, ProgressBar, RowBlock, hide_progress, scan, skip_row
from feedline.tools.targets import clip_to_image, get_annotations, get_mask_targets, get_object_targets

PixelShares: TypeAlias = dict[str, dict[str, float]]
"""For each mask column, the share of its pixels that each class has, by name."""

_MIN_AREAS = {"small": 0, "medium": 32**2, "large": 96**2}  # COCO's sizes of objects


class Quantiles(TypedDict):
    min: int
    p5: int
    median: int
    p95: int
    max: int


class ObjectsPerImage(TypedDict):
    mean: float
    median: int
    max: int


class ObjectStats(TypedDict):
    images: int
    """The number that could be read."""
    images_without: int
    count: int
    per_image: ObjectsPerImage
    by_size: dict[str, int]
    by_class: dict[str, int]


class Stats(TypedDict):
    images: int
    mean: list[float]
    std: list[float]
    height: Quantiles
    width: Quantiles
    pixel_shares: NotRequired[PixelShares]
    objects: NotRequired[dict[str, ObjectStats]]


class _PixelSums(NamedTuple):
    """Sums over some images. Fractions add up exactly, so the order of the images does not matter."""

    sizes: Counter[tuple[int, int]]
    """How many of them have each height and width."""
    sums: Array
    """The sum of each channel's values, and below it that of their squares."""
    white: int
    """The value that stands for 1. Bytes are summed as whole numbers, since Fractions are slow."""


def stats(dataset: Dataset, *, column: str | None = None) -> Stats:
    """Measure what `T.Normalize` needs, in one pass over the dataset, after any steps that it has.

    Args:
        dataset: The dataset to measure. Random steps draw as in the first epoch of a Loader with seed 0.
        column: The column of images. By default `image`, or else the only column of images.

    Returns:
        A dict. `mean` and `std` have a number for each channel, over all pixels, on the scale that `T.ToTensor`
        gives: uint8 is divided by 255. `height` and `width` each have `min`, `p5`, `median`, `p95` and `max`, in
        pixels, and `images` is the number of images. With masks, `pixel_shares` has for each of those columns
        the share of its pixels that each class has. With objects, `objects` has for each of those columns their
        numbers by class, by size and for each image.

    Examples:
        >>> import feedline as fl
        >>> from feedline import transforms as T
        >>> found = fl.stats(fl.open("photos").map(T.Resize((32, 32))))
        >>> found["images"], len(found["mean"])
        (24, 3)
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"stats takes a Dataset, not {type(dataset).__name__}. See fl.open and fl.from_arrays"
        )
    return compute_stats(dataset, column, hide_progress)


def compute_stats(dataset: Dataset, column: str | None, progress: Progress) -> Stats:
    """Do the work of `stats`, showing progress."""
    name = choose_image_column(dataset.columns, column)
    sizes: Counter[tuple[int, int]] = Counter()
    totals: dict[tuple[int, int], Array] = {}
    source, bar = ensure_decoded(dataset._pipeline, name), progress("Measuring", len(dataset))
    blocks = scan(source, [name], partial(_sum_pixels, name), bar, takes_views=True)
    for counts, sums, white in chain.from_iterable(blocks):
        sizes.update(counts)
        totals[sums.shape[1], white] = totals.get((sums.shape[1], white), 0) + sums
    if len(channels := {count for count, _ in totals}) > 1:
        raise DataError(
            f"The images have {format_list(sorted(channels))} channels. Give them all one number first"
        )
    if not totals:
        raise DataError("The dataset has no rows, so there is nothing to measure")
    sums = np.sum(
        [total * [[Fraction(1, white)], [Fraction(1, white**2)]] for (_, white), total in totals.items()],
        axis=0,
    )
    means, mean_squares = sums / sum(height * width * count for (height, width), count in sizes.items())
    result: Stats = {
        "images": sizes.total(),
        "mean": [*map(float, means)],
        "std": [*map(math.sqrt, mean_squares - means**2)],
        "height": _compute_quantiles(sizes, axis=0),
        "width": _compute_quantiles(sizes, axis=1),
    }
    if get_mask_targets(dataset):
        result["pixel_shares"], _ = compute_pixel_shares(dataset, progress)
    for name in get_object_targets(dataset):
        bar = progress("Counting objects", len(dataset))
        result.setdefault("objects", {})[name] = count_objects(dataset._pipeline, name, dataset.classes, bar)
    return result


def count_objects(
    source: Source, name: str, classes: Sequence[str] | None, bar: ProgressBar, *, skip_errors: bool = False
) -> ObjectStats:
    """Count the objects of one column by image, size and class, after clipping them."""
    empty = np.empty(0, np.int64)

    def summarize(block: RowBlock) -> tuple[Array, Array, Array]:
        objects = clip_to_image(get_annotations(block.columns[name]))
        areas = (objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(axis=1)
        sizes = np.digitize(areas, [*_MIN_AREAS.values()]) - 1
        return starts_to_counts(objects.starts), sizes, objects.fields.get("labels", empty)

    blocks = scan(source, [name], summarize, bar, skip_row if skip_errors else None)
    per_image, sizes, labels = map(np.concatenate, zip([empty] * 3, *blocks, strict=True))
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
        "by_size": dict(zip(_MIN_AREAS, np.bincount(sizes, minlength=len(_MIN_AREAS)).tolist(), strict=True)),
        "by_class": name_counts(Counter(labels.tolist()), classes),
    }


def compute_pixel_shares(
    dataset: Dataset, progress: Progress, *, skip_errors: bool = False
) -> tuple[PixelShares, int]:
    """Return each class's share of the pixels of each mask column, and the number of rows that were read."""
    totals = {name: Counter[Label]() for name in get_mask_targets(dataset)}

    def summarize(block: RowBlock) -> list[list[dict[Label, int]]]:
        columns = [get_values(block.columns[name]) for name in totals]
        return [[*map(count_pixels, masks)] for masks in zip(*columns, strict=True)]

    rows, bar = 0, progress("Counting pixels", len(dataset))
    blocks = scan(dataset._pipeline, [*totals], summarize, bar, skip_row if skip_errors else None)
    for row in chain.from_iterable(blocks):
        rows += 1
        for total, counts in zip(totals.values(), row, strict=True):
            total.update(counts)
    shares = {}
    for name, total in totals.items():
        pixels = total.total() or 1
        shares[name] = {label: count / pixels for label, count in name_counts(total, dataset.classes).items()}
    return shares, rows


def count_pixels(mask: Array) -> dict[Label, int]:
    """Count the pixels of each value in a mask."""
    if mask.dtype in (np.uint8, np.uint16):  # which need no sorting
        counts = np.bincount(mask.ravel())
        values = np.flatnonzero(counts)
        counts = counts[values]
    else:
        values, counts = np.unique(mask, return_counts=True)
    return dict(zip(map(int, values), counts.tolist(), strict=True))


def get_labels(name: str, block: RowBlock) -> list[Label]:
    return [*map(to_label, get_values(block.columns[name]))]


def name_counts(counts: Counter[Label], classes: Sequence[str] | None) -> dict[str, int]:
    """Return counts by class name, in the order of the labels, and with 0 for each class that has none."""
    labels = {*counts, *range(len(classes or ()))}
    by_name: Counter[str] = Counter()
    for label in sorted(labels, key=lambda label: (isinstance(label, str), label)):
        by_name[format_label(label, classes)] += counts[label]
    return dict(by_name)


def _sum_pixels(name: str, block: RowBlock) -> list[_PixelSums]:
    if sums := _sum_uint8(column := block.columns[name]):
        return [sums]
    results = []
    for rows, (spec,), (batch,) in group_by_spec([column]):
        context = block.context if rows is None else block.context.take(rows)
        if not is_image(spec):
            raise context.error(0, f"{name!r} is {spec}, which is not an image")
        images = as_hwc(batch, spec)
        if spec.dtype.kind not in "biu" and not (finite := np.isfinite(images).all(axis=(1, 2, 3))).all():
            raise context.error(int(finite.argmin()), f"{name!r} holds NaN or infinity, so there is no mean")
        results.append(
            _sum_uint8(Column(batch, spec.layout))
            or _PixelSums(
                Counter({images.shape[1:3]: len(images)}), np.array(_sum_by_moments(images), object), 1
            )
        )
    return results


def _sum_uint8(column: Column) -> _PixelSums | None:
    """Return None unless all rows are uint8 images with the same channels."""
    images, _ = RoiPlan.from_column(column)
    if not images:
        return None
    totals = np.zeros((2, images.views.channels), np.int64)
    kernels.sums.sum_channels(totals, images.views.get_checked_table(images.views.channels))
    sizes = Counter(
        {images.size: len(column)} if images.size else images.views.table[["height", "width"]].tolist()
    )
    return _PixelSums(sizes, totals.astype(object), 255)


def _sum_by_moments(images: Array) -> tuple[list[Fraction], list[Fraction]]:
    """Derive the sums from each channel's mean and variance, since a float's sum of squares loses a small spread."""
    count = images[..., 0].size
    planes = [images[..., channel].astype(np.float64) for channel in range(images.shape[3])]
    moments = [(Fraction(plane.mean()), Fraction(plane.var())) for plane in planes]
    return [count * mean for mean, _ in moments], [count * (var + mean**2) for mean, var in moments]


def _compute_quantiles(sizes: Counter[tuple[int, int]], axis: int) -> Quantiles:
    lengths, levels = [size[axis] for size in sizes], [0, 0.05, 0.5, 0.95, 1]
    quantiles = np.quantile(lengths, levels, weights=list(sizes.values()), method="inverted_cdf")
    smallest, p5, median, p95, largest = map(int, quantiles)
    return {"min": smallest, "p5": p5, "median": median, "p95": p95, "max": largest}
