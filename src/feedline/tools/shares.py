"""How much of a dataset's masks each class covers."""

from collections import Counter
from typing import TypeAlias

import numpy as np

from feedline.core.spec import Array, image_axes, is_image
from feedline.dataset.dataset import Dataset
from feedline.dataset.find_columns import Label, values_of
from feedline.targets.kinds import Mask
from feedline.tools.sweep import Piece, Progress, class_counts, sweep

Shares: TypeAlias = dict[str, dict[str, float]]
"""For each mask column, the share of its pixels that each class has, by name."""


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
