"""Choosing rows: checked indices, and random splits."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.batch.draws import permuted
from feedline.core.keys import key_of
from feedline.core.spec import Array
from feedline.plan.source import Source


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


def split_groups(sizes: Sequence[int], seed: int, groups: Array, strata: Array | None) -> list[Array]:
    """The rows of each part, ascending, with every group whole.

    The groups are shuffled, and each goes to the part that is furthest behind its share of the rows dealt so far,
    and of the group's own strata. Large groups go first, so that the others can make up for them.
    """
    _, group_of, lengths = np.unique(groups, return_inverse=True, return_counts=True)
    stratum_of = np.zeros_like(group_of) if strata is None else np.unique(strata, return_inverse=True)[1]
    totals = np.bincount(stratum_of).tolist()
    pairs, counts = np.unique(group_of * len(totals) + stratum_of, return_counts=True)
    members: list[dict[int, int]] = [{} for _ in lengths]
    for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
        members[pair // len(totals)][pair % len(totals)] = count

    order = permuted(np.arange(len(lengths)), len(lengths), key_of("split", seed))
    is_large = 2 * lengths[order] > min(filter(None, sizes), default=0)
    order = order[np.argsort(-lengths[order] * is_large, kind="stable")]
    dealer, part_of = _Dealer(sizes, totals), np.empty(len(lengths), np.int64)
    part_of[order] = [dealer.deal(members[group]) for group in order.tolist()]

    parts = [np.flatnonzero(part_of[group_of] == part) for part in range(len(sizes))]
    for part, (size, rows) in enumerate(zip(sizes, parts, strict=True)):
        if size and not len(rows):
            raise ValueError(
                f"groups: part {part} would be empty, as {len(lengths):,} group(s) of up to {lengths.max():,} rows "
                f"cannot make up its {size:,}. Give it a larger share, or use finer groups"
            )
    return parts


class _Dealer:
    """It reckons in Python's own numbers, whose rounding is the same on every machine."""

    def __init__(self, sizes: Sequence[int], totals: Sequence[int]) -> None:
        self._sizes, self._totals, self._length = sizes, totals, sum(sizes)
        self._rows = [0] * len(sizes)
        self._held = [[0] * len(sizes) for _ in totals]

    def deal(self, group: Mapping[int, int]) -> int:
        """The part for a group that has so many rows of each stratum."""
        length, parts = sum(group.values()), [part for part, size in enumerate(self._sizes) if size]
        roomy = [part for part in parts if self._rows[part] + length / 2 <= self._sizes[part]]
        weights = {
            stratum: count / self._totals[stratum] for stratum, count in group.items()
        }  # rare ones weigh most
        unit = math.fsum(weights[stratum] * count for stratum, count in group.items())

        def need(part: int) -> tuple[float, int]:
            of_strata = math.fsum(
                weight * self._lack(part, self._held[each]) for each, weight in weights.items()
            )
            return self._lack(part, self._rows) / length + of_strata / unit, self._sizes[part]

        part = max(roomy or parts, key=need)
        self._rows[part] += length
        for stratum, count in group.items():
            self._held[stratum][part] += count
        return part

    def _lack(self, part: int, held: Sequence[int]) -> float:
        return sum(held) * self._sizes[part] / self._length - held[part]


def find_shared_images(source: Source) -> Array | None:
    """A number for each row, equal for rows of one file or one stored row. None if no two rows share either."""
    tables, indices = source.locate_rows()
    numbers: dict[object, int] = {}
    keys, next_number = [], 0
    for table in tables:
        if (files := table.list_files()) is not None:
            keys.append(np.array([*map(numbers.setdefault, files, itertools.count(next_number))], np.int64))
        else:
            is_known_by_files = table.values is None and len(tables) > 1
            first = numbers.setdefault(
                (table.identity(), len(table)) if is_known_by_files else table, next_number
            )
            keys.append(first + np.arange(len(table)))
        next_number += len(table)
    images = np.concatenate(keys) if indices is None else np.concatenate(keys)[indices]
    return images if np.bincount(images).max(initial=0) > 1 else None
