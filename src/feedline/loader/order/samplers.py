"""Samplers that give some rows more often than others."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline import kernels
from feedline.batch.deferred import take
from feedline.batch.draws import Draws, permuted
from feedline.batch.user_values import is_tensor
from feedline.core import checks
from feedline.core.keys import key_of
from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset
from feedline.loader.order.base import EpochPlans, Order, Sampler, digest
from feedline.steps.arguments import Count


class Weighted(Sampler):
    """Draw rows in proportion to their weights, like torch's `WeightedRandomSampler`.

    Args:
        weights: One for each row, from 0. They need not add up to 1.
        num_samples: The length of an epoch, over all ranks. By default, as many as there are rows to draw.
        replacement: False draws no row twice in an epoch.
    """

    weights: Array
    num_samples: int | None = None
    replacement: bool = True

    def __init__(self, weights: Any, num_samples: int | None = None, replacement: bool = True) -> None:
        weights = checked_weights(weights, "Weighted", "row")
        replacement = checks.flag("Weighted: replacement", replacement)
        if num_samples is not None:
            num_samples = checks.whole_number("Weighted: num_samples", num_samples, least=1)
            if not replacement and num_samples > (drawable := np.count_nonzero(weights)):
                raise ValueError(
                    f"Weighted: {num_samples:,} samples cannot be drawn without replacement from the "
                    f"{drawable:,} rows with a weight above 0. Lower num_samples"
                )
        vars(self).update(weights=weights, num_samples=num_samples, replacement=replacement)

    def _order(self, dataset: Dataset) -> Order:
        if len(self.weights) != len(dataset):
            raise ValueError(
                f"Weighted has {len(self.weights):,} weights, but the dataset has {len(dataset):,} rows. "
                "Give one for each row. For weights by class, pass weights[labels] or use ClassBalanced()"
            )
        if self.replacement:
            return _Drawn(self.num_samples or len(dataset), self.weights)
        return _DrawnOnce(self.num_samples or int(np.count_nonzero(self.weights)), self.weights)


class ClassBalanced(Sampler):
    """Give every class the same share of an epoch. A class repeats a row only once it has used them all.

    Args:
        column: Has a label for each row.
        num_samples: The length of an epoch, over all ranks. By default the dataset's.
    """

    column: str = "label"
    num_samples: Count | None = None

    def _order(self, dataset: Dataset) -> Order:
        if not len(dataset):
            raise ValueError("ClassBalanced cannot draw from a dataset with no rows")
        labels = dataset._fixed_values("ClassBalanced: column", self.column)
        if labels.dtype.kind in "fc" and (labels != labels.round()).any():
            raise ValueError(
                f"ClassBalanced needs classes, but {self.column!r} holds fractions or NaN. "
                "Bin them into a new column with with_columns"
            )
        members = np.argsort(labels, kind="stable")
        changes = np.flatnonzero(labels[members[1:]] != labels[members[:-1]]) + 1
        return _Balanced(self.num_samples or len(dataset), np.r_[0, changes, len(labels)], members)


class Repeated(Sampler):
    """Repeated augmentation: an epoch of the usual length, with fewer rows that each come several times.

    The copies of a row are as far apart as they can be, and each is augmented in its own way.

    Args:
        repeats: How many times.
    """

    repeats: Count = 3

    def _order(self, dataset: Dataset) -> Order:
        return _Repeated(len(dataset), self.repeats)


def checked_weights(given: Any, owner: str, unit: str) -> Array:
    try:
        weights = np.asarray(given.detach().cpu().double() if is_tensor(given) else given)
    except ValueError:
        weights = np.asarray(None)
    if weights.ndim != 1 or weights.dtype.kind not in "biuf":
        raise TypeError(
            f"{owner}: weights must be a list or array with a number for each {unit}, not {given!r:.80}"
        )
    weights = weights.astype(np.float64)
    weights += 0.0  # which turns -0.0 into 0.0, so that equal weights have one digest
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ValueError(
            f"{owner}: weights must be finite and at least 0, but weight {bad[0]} is {weights[bad[0]]}"
        )
    if not weights.any():
        raise ValueError(f"{owner}: weights must have at least one above 0")
    weights.flags.writeable = False
    return weights


@dataclass(frozen=True, eq=False)
class _ByWeight(Order):
    weights: Array

    def find_eligible_rows(self) -> Array | None:
        return None if self.weights.all() else np.flatnonzero(self.weights)


@dataclass(frozen=True, eq=False)
class _Drawn(_ByWeight):
    @functools.cached_property
    def _totals(self) -> Array:
        """Up to the last weight above 0, which takes any draw that rounds up to the whole sum."""
        return np.cumsum(self.weights[: np.flatnonzero(self.weights)[-1] + 1] / self.weights.max())

    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        out = np.empty(len(positions), np.int64)
        kernels.orders.weighted(out, positions, self._totals, key_of("weighted", seed, epoch))
        return out

    def describe(self) -> str:
        return f"{self.length} drawn by the weights {digest(self.weights)}"


@dataclass(frozen=True, eq=False)
class _DrawnOnce(_ByWeight):
    _plans: EpochPlans[Array] = field(default_factory=EpochPlans)

    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        return take(self._plans.get(self._drawn, seed, epoch), positions)

    def describe(self) -> str:
        return f"{self.length} drawn without replacement by the weights {digest(self.weights)}"

    def _drawn(self, seed: int, epoch: int) -> Array:
        """Each row waits an exponential time whose rate is its weight. They are drawn as they finish."""
        rows = np.flatnonzero(self.weights)
        chance = Draws(key_of("weighted", seed, epoch), rows).uniform(2.0**-54, 1 - 2.0**-53)
        log_waits = np.log(-np.log(chance)) - np.log(self.weights[rows])
        return rows[np.argsort(log_waits, kind="stable")[: self.length]]


@dataclass(frozen=True, eq=False)
class _Balanced(Order):
    starts: Array
    members: Array
    """Rows, grouped by class, and where each class starts among them."""
    _plans: EpochPlans[Array] = field(default_factory=EpochPlans)

    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        turns = permuted(positions, self.length, key_of("turns", seed, epoch))
        classes, key = self._plans.get(self._classes, seed, epoch), key_of("members", seed, epoch)
        out = np.empty(len(positions), np.int64)
        kernels.orders.balanced(out, turns, classes, self.starts, self.members, key)
        return out

    def describe(self) -> str:
        return f"{self.length} balanced over the classes {digest(self.starts, self.members)}"

    def _classes(self, seed: int, epoch: int) -> Array:
        """The order of their turns, so that the odd samples do not always go to the same ones."""
        count = len(self.starts) - 1
        return permuted(np.arange(count), count, key_of("classes", seed, epoch))


@dataclass(frozen=True, eq=False)
class _Repeated(Order):
    repeats: int

    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        places = np.empty(len(positions), np.int64)
        kernels.orders.wrapped(places, positions, -(-self.length // self.repeats))
        return permuted(places, self.length, key_of("order", seed, epoch))

    def describe(self) -> str:
        return f"shuffled and repeated {self.repeats} times"
