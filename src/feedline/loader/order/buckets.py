"""Batches of images that have about one shape."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from feedline.batch.deferred import take
from feedline.batch.draws import GlobalBatch, permuted
from feedline.core import checks
from feedline.core.keys import key_of
from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset
from feedline.loader.order.base import EpochPlans, Order, Sampler, digest
from feedline.loader.order.image_sizes import stored_sizes
from feedline.loader.schedule import Schedule


class AspectBuckets(Sampler):
    """Make each global batch from images of about one shape, to which `T.BatchChoice` then resizes them.

    Each row comes once. The rows that a bucket has left over share a batch with the next wider bucket's.

    Args:
        buckets: Each as (height, width). An image goes to the nearest in aspect ratio.
        image_sizes: The upright (height, width) of each row. By default annotations or headers tell.
        global_batch: The samples that share a bucket. By default the batch size times the world size.
    """

    buckets: Array
    image_sizes: Array | None = None
    global_batch: int | None = None

    def __init__(
        self,
        buckets: Sequence[Sequence[int]] | Array,
        image_sizes: Any = None,
        global_batch: int | None = None,
    ) -> None:
        if global_batch is not None:
            global_batch = checks.whole_number("AspectBuckets: global_batch", global_batch, least=1)
        vars(self).update(
            buckets=_checked_sizes("buckets", buckets),
            image_sizes=None if image_sizes is None else _checked_sizes("image_sizes", image_sizes),
            global_batch=global_batch,
        )

    def _for_steps_of(self, global_batch: int) -> Self:
        return replace(self, global_batch=self.global_batch or global_batch)

    def _order(self, dataset: Dataset) -> Order:
        assert self.global_batch
        sizes = stored_sizes(dataset) if self.image_sizes is None else self.image_sizes
        if len(sizes) != len(dataset):
            raise ValueError(
                f"AspectBuckets has {len(sizes):,} image_sizes, but the dataset has {len(dataset):,} rows. "
                "Give one for each row"
            )
        aspects = np.unique(self.buckets[:, 1] / self.buckets[:, 0])
        # Geometric means, so that the least is cropped. A root is rounded alike on every CPU, and a log is not.
        nearest = np.searchsorted(np.sqrt(aspects[:-1] * aspects[1:]), sizes[:, 1] / sizes[:, 0])
        return _Bucketed(len(dataset), aspects, nearest.astype(np.int64), self.global_batch)


def _checked_sizes(name: str, given: Any) -> Array:
    try:
        sizes = np.array(given.tolist() if hasattr(given, "detach") else given)
    except ValueError:
        sizes = np.array(None)
    if sizes.shape[1:] != (2,) or not len(sizes) or sizes.dtype.kind not in "iuf":
        raise TypeError(
            f"AspectBuckets: {name} must be a list or array of (height, width), not {given!r:.80}"
        )
    if len(bad := np.flatnonzero(~(np.isfinite(sizes) & (sizes > 0)).all(axis=1))):
        raise ValueError(
            f"AspectBuckets: {name} must be above 0, but number {bad[0]} is {sizes[bad[0]].tolist()}"
        )
    sizes.flags.writeable = False
    return sizes


class _Plan(NamedTuple):
    rows: Array
    buckets: Array
    """That of each group."""


@dataclass(frozen=True, eq=False)
class _Bucketed(Order):
    """Groups of `size` rows. The last also has those that are left over, as a short step may trade with it."""

    aspects: Array
    """Each bucket's, from the tallest to the widest."""
    nearest: Array
    """Each row's bucket."""
    size: int
    _plans: EpochPlans[_Plan] = field(default_factory=EpochPlans)

    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        return take(self._plans.get(self._plan, seed, epoch).rows, positions) if len(positions) else positions

    def describe(self) -> str:
        return (
            f"shuffled in groups of {self.size} from the aspect buckets {digest(self.aspects, self.nearest)}"
        )

    def batch_at(self, position: int, seed: int, epoch: int) -> GlobalBatch:
        group = min(position // self.size, self._groups - 1)
        bucket = self._plans.get(self._plan, seed, epoch).buckets[group]
        return GlobalBatch(group, float(self.aspects[bucket]))

    def check(self, schedule: Schedule) -> None:
        step = schedule.global_batch
        if self.size % step:
            raise ValueError(
                f"AspectBuckets makes global batches of {self.size}, but {schedule.world_size} rank(s) take "
                f"{step} samples a step. Give it global_batch={step}, or a multiple of that"
            )
        if schedule.start % step and schedule.start < (self._groups - 1) * self.size:
            raise ValueError(
                f"From the saved position {schedule.start}, steps of {step} samples would mix AspectBuckets' "
                "buckets. Finish the epoch with as many samples a step as before"
            )

    @property
    def _groups(self) -> int:
        return max(self.length // self.size, 1)

    def _plan(self, seed: int, epoch: int) -> _Plan:
        """Line the rows up by bucket, cut that line into groups, and shuffle those."""
        line = permuted(np.arange(self.length), self.length, key_of("order", seed, epoch))
        line = line[np.argsort(self.nearest[line], kind="stable")]
        turns = permuted(np.arange(self._groups), self._groups, key_of("buckets", seed, epoch))
        counts = np.full(self._groups, self.size)
        counts[turns.argmax()] += self.length - counts.sum()
        buckets = np.empty_like(turns)
        buckets[turns] = self.nearest[line[np.cumsum(counts) - (counts + 1) // 2]]
        # Mixed again, so that neither one rank nor last="drop" gets all the rows of a neighbouring bucket.
        mixed = permuted(np.arange(self.length), self.length, key_of("groups", seed, epoch))
        return _Plan(line[mixed[np.argsort(turns.repeat(counts)[mixed], kind="stable")]], buckets)
