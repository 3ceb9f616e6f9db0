"""Samplers that weight or repeat rows, or batch them by shape."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.column import Column
from feedline.batch.context import Draws, GlobalBatch, hash_key, permuted
from feedline.batch.lazy import take
from feedline.batch.user_values import is_tensor
from feedline.core import checks
from feedline.core.errors import RowError
from feedline.core.machine import share_of_cpus
from feedline.core.spec import Array, is_image
from feedline.core.threads import chunks, ordered_map
from feedline.engine.dataset import Dataset
from feedline.engine.source import Table
from feedline.loader.order import EpochPlans, Order, Sampler, Schedule, digest
from feedline.ops.arguments import Count
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.fitting import sizes_of
from feedline.sources.detection.table import AnnotatedTable

_ROWS_AT_ONCE = 256
_REMEDY = "Give it image_sizes: the (height, width) of each row"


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
        kernels.random.weighted(out, positions, self._totals, hash_key("weighted", seed, epoch))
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
        chance = Draws(hash_key("weighted", seed, epoch), rows).uniform(2.0**-54, 1 - 2.0**-53)
        log_waits = np.log(-np.log(chance)) - np.log(self.weights[rows])
        return rows[np.argsort(log_waits, kind="stable")[: self.length]]


@dataclass(frozen=True, eq=False)
class _Balanced(Order):
    starts: Array
    members: Array
    """Rows, grouped by class, and where each class starts among them."""
    _plans: EpochPlans[Array] = field(default_factory=EpochPlans)

    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        turns = permuted(positions, self.length, hash_key("turns", seed, epoch))
        classes, key = self._plans.get(self._classes, seed, epoch), hash_key("members", seed, epoch)
        out = np.empty(len(positions), np.int64)
        kernels.random.balanced(out, turns, classes, self.starts, self.members, key)
        return out

    def describe(self) -> str:
        return f"{self.length} balanced over the classes {digest(self.starts, self.members)}"

    def _classes(self, seed: int, epoch: int) -> Array:
        """The order of their turns, so that the odd samples do not always go to the same ones."""
        count = len(self.starts) - 1
        return permuted(np.arange(count), count, hash_key("classes", seed, epoch))


@dataclass(frozen=True, eq=False)
class _Repeated(Order):
    repeats: int

    def rows(self, positions: Array, seed: int, epoch: int) -> Array:
        places = np.empty(len(positions), np.int64)
        kernels.random.wrapped(places, positions, -(-self.length // self.repeats))
        return permuted(places, self.length, hash_key("order", seed, epoch))

    def describe(self) -> str:
        return f"shuffled and repeated {self.repeats} times"


class _Stored(NamedTuple):
    table: Table
    name: str
    decode: Decode | None


def stored_sizes(dataset: Dataset) -> Array:
    """Each row's height and width before any step but Decode, which says whether EXIF turns it."""
    if "image" not in dataset.columns:
        raise ValueError(f"AspectBuckets finds no column named 'image'. {_REMEDY}")
    places: dict[_Stored, list[int]] = defaultdict(list)
    indices = np.empty(len(dataset), np.int64)
    for row in range(len(dataset)):
        table, name, indices[row], steps = dataset._pipeline.lineage("image", row)
        first = steps[0].op if steps and table.columns[name] == ENCODED else None
        places[_Stored(table, name, first if isinstance(first, Decode) else None)].append(row)
    sizes = np.empty((len(dataset), 2), np.int64)
    for stored, rows in places.items():
        in_turn = np.array(rows)[np.argsort(indices[rows], kind="stable")]  # which reads each shard once
        sizes[in_turn] = _sizes_in(stored, indices[in_turn])
    return sizes


def _sizes_in(stored: _Stored, indices: Array) -> Array:
    table, name, decode = stored
    if not (decode or (is_image(table.columns[name]) and not table.runs_python)):
        raise ValueError(
            f"AspectBuckets cannot learn the sizes in {table} without making every image. {_REMEDY}"
        )
    is_annotated = isinstance(table, AnnotatedTable) and name == "image"
    sizes: Array = table.objects.sizes[indices] if is_annotated else np.zeros((len(indices), 2), np.int64)  # type: ignore[attr-defined]
    unknown, buffers = np.flatnonzero(~sizes.all(axis=1)), Buffers()
    parts = [unknown[part.start : part.stop] for part in chunks(range(len(unknown)), _ROWS_AT_ONCE)]
    workers = 0 if table.runs_python else share_of_cpus()
    with ordered_map(lambda part: _read(stored, indices[part], buffers), parts, workers) as found:
        for part, some in zip(parts, found, strict=True):
            sizes[part] = some
    return sizes


def _read(stored: _Stored, indices: Array, buffers: Buffers) -> Array:
    """A bad file counts as square. The Loader names or skips it when its turn comes."""
    table, name, decode = stored
    try:
        return sizes_of(Column(table.read(name, indices), table.columns[name].layout), decode, buffers).clip(
            1
        )
    except RowError:
        if len(indices) == 1:
            return np.ones((1, 2), np.int64)
        return np.concatenate([_read(stored, half, buffers) for half in np.array_split(indices, 2)])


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
        line = permuted(np.arange(self.length), self.length, hash_key("order", seed, epoch))
        line = line[np.argsort(self.nearest[line], kind="stable")]
        turns = permuted(np.arange(self._groups), self._groups, hash_key("buckets", seed, epoch))
        counts = np.full(self._groups, self.size)
        counts[turns.argmax()] += self.length - counts.sum()
        buckets = np.empty_like(turns)
        buckets[turns] = self.nearest[line[np.cumsum(counts) - (counts + 1) // 2]]
        # Mixed again, so that neither one rank nor last="drop" gets all the rows of a neighbouring bucket.
        mixed = permuted(np.arange(self.length), self.length, hash_key("groups", seed, epoch))
        return _Plan(line[mixed[np.argsort(turns.repeat(counts)[mixed], kind="stable")]], buckets)
