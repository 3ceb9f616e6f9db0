"""Choosing rows: checked indices, and random splits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.batch.draws import permuted
from feedline.core.keys import key_of
from feedline.core.spec import Array


def checked_indices(given: Any, length: int) -> Array:
    """int64 row numbers from 0 to `length - 1`, in memory of their own."""
    if isinstance(given, slice):
        return np.arange(*given.indices(length), dtype=np.int64)
    indices = np.asarray(given)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "biu"):
        raise TypeError(f"indices must be a list of ints, a slice or a bool for each row, not {given!r:.80}")
    if indices.dtype.kind == "b":
        if len(indices) != length:
            raise ValueError(f"The mask has {len(indices):,} values, but the dataset has {length:,} rows")
        return np.flatnonzero(indices).astype(np.int64)
    if (outside := (indices < -length) | (indices >= length)).any():
        raise IndexError(f"There is no row {indices[outside][0]} in a dataset of {length:,}")
    indices = indices.astype(np.int64)
    return np.where(indices < 0, indices + length, indices)


def part_sizes(fractions: Sequence[float], length: int) -> list[int]:
    """Fractions that add up to 1 are rounded to counts that add up to `length`. Counts are kept."""
    shares = np.asarray(fractions)
    if shares.ndim != 1 or shares.dtype.kind not in "iuf" or not len(shares):
        raise TypeError(f"fractions must be a list of numbers, such as [0.9, 0.1], not {fractions!r}")
    if (shares >= 0).all() and shares.dtype.kind != "f" and shares.sum() == length:
        return list(shares.tolist())
    if not (shares >= 0).all() or not math.isclose(shares.sum(), 1, abs_tol=1e-6):
        raise ValueError(f"fractions must add up to 1, or be counts that add up to {length}: got {fractions}")
    ends = np.rint(np.cumsum(shares, dtype=np.float64) / shares.sum(dtype=np.float64) * length).astype(
        np.int64
    )
    ends[-1] = length
    return list(np.diff(ends, prepend=0).tolist())


def split_rows(sizes: Sequence[int], seed: int, strata: Array | None) -> list[Array]:
    """The rows of each part, ascending.

    The rows are shuffled, grouped by stratum, and dealt out in a pattern that spaces each part evenly.
    Every part then has its exact size, and its share of each stratum to about one row.
    """
    length = sum(sizes)
    order = permuted(np.arange(length), length, key_of("split", seed))
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
    spacing = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
    pattern = np.repeat(np.arange(len(sizes)), sizes)[np.argsort(spacing, kind="stable")]
    return [np.sort(order[pattern == part]) for part in range(len(sizes))]
