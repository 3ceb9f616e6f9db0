"""The mean and deviation of each channel over every pixel, and the spread of sizes."""

import math
from collections import Counter
from fractions import Fraction
from functools import partial
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from feedline.batch.column import dense_groups
from feedline.core.errors import DataError, listing
from feedline.core.spec import Array, is_image
from feedline.dataset.dataset import Dataset
from feedline.dataset.find_columns import as_pixels, image_column
from feedline.tools.census import Census, census
from feedline.tools.shares import Shares, masks_in, pixel_shares
from feedline.tools.stored_objects import objects_in
from feedline.tools.sweep import Piece, Progress, silently, sweep
from feedline.transforms.image import as_hwc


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
        raise DataError(f"The images have {listing(sorted(totals))} channels. Give them all one number first")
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
