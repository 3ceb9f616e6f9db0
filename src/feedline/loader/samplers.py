"""Samplers that weight or repeat rows, batch them by class or aspect ratio, or ask a function."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.column import Column
from feedline.batch.context import Draws, GlobalBatch, hash_key, permute_positions
from feedline.batch.lazy import take
from feedline.batch.user_values import is_tensor
from feedline.core import checks
from feedline.core.errors import RowError
from feedline.core.machine import count_usable_cpus
from feedline.core.spec import Array, is_image
from feedline.core.threads import ordered_map, split_range
from feedline.engine.dataset import Dataset
from feedline.engine.source import Table
from feedline.loader.order import EpochCache, Order, Sampler, Schedule, hash_arrays, make_permutation
from feedline.ops.arguments import Count
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.fitting import read_sizes
from feedline.sources.detection.table import AnnotatedTable

_HEADERS_PER_READ = 256
_GIVE_SIZES = "Give it image_sizes: the (height, width) of each row"


class Weighted(Sampler):
    """Draw rows in proportion to their weights, like torch's `WeightedRandomSampler`.

    Args:
        weights: A list, array or tensor with a finite number of at least 0 for each row. They need not add up
            to 1. A row of weight 0 is never drawn.
        num_samples: The length of an epoch, over all ranks, from 1. By default it is the dataset's length, or
            without replacement the number of weights above 0.
        replacement: Whether a row may be drawn more than once in an epoch.

    Notes:
        To change the weights between epochs, build a new Loader and call `set_epoch`.
    """

    weights: Array
    num_samples: int | None = None
    replacement: bool = True

    def __init__(self, weights: Any, num_samples: int | None = None, replacement: bool = True) -> None:
        weights = parse_weights(weights, "Weighted", "row")
        replacement = checks.require_bool("Weighted: replacement", replacement)
        if num_samples is not None:
            num_samples = checks.require_int("Weighted: num_samples", num_samples, least=1)
            if not replacement and num_samples > (drawable := np.count_nonzero(weights)):
                raise ValueError(
                    f"Weighted: {num_samples:,} samples cannot be drawn without replacement from the "
                    f"{drawable:,} rows with a weight above 0. Lower num_samples"
                )
        vars(self).update(weights=weights, num_samples=num_samples, replacement=replacement)

    def _make_order(self, dataset: Dataset) -> Order:
        if len(self.weights) != len(dataset):
            raise ValueError(
                f"Weighted has {len(self.weights):,} weights, but the dataset has {len(dataset):,} rows. "
                "Give one for each row. For weights by class, pass weights[labels] or use ClassBalanced()"
            )
        if self.replacement:
            return _WithReplacement(self.num_samples or len(dataset), self.weights)
        return _WithoutReplacement(self.num_samples or int(np.count_nonzero(self.weights)), self.weights)


def parse_weights(value: Any, sampler: str, unit: str) -> Array:
    """Check a sampler's `weights`, one for each `unit`, and return them as a read-only float64 array."""
    try:
        weights = np.asarray(value.detach().cpu().double() if is_tensor(value) else value)
    except ValueError:
        weights = np.asarray(None)
    if weights.ndim != 1 or weights.dtype.kind not in "biuf":
        raise TypeError(
            f"{sampler}: weights must be a list or array with a number for each {unit}, not {value!r:.80}"
        )
    weights = weights.astype(np.float64)
    weights += 0.0  # turns -0.0 into 0.0, so that equal weights have one digest
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ValueError(
            f"{sampler}: weights must be finite and at least 0, but weight {bad[0]} is {weights[bad[0]]}"
        )
    if not weights.any():
        raise ValueError(f"{sampler}: weights must have at least one above 0")
    weights.flags.writeable = False
    return weights


@dataclass(frozen=True, eq=False)
class _WeightedOrder(Order):
    weights: Array

    def find_eligible_rows(self) -> Array | None:
        return None if self.weights.all() else np.flatnonzero(self.weights)


@dataclass(frozen=True, eq=False)
class _WithReplacement(_WeightedOrder):
    def rows_at(self, positions: Array, seed: int, epoch: int) -> Array:
        rows = np.empty(len(positions), np.int64)
        kernels.random.fill_weighted(
            rows, positions, self._cumulative_weights, hash_key("weighted", seed, epoch)
        )
        return rows

    def describe(self) -> str:
        return f"{self.length} drawn by the weights {hash_arrays(self.weights)}"

    @functools.cached_property
    def _cumulative_weights(self) -> Array:
        # They end at the last weight above 0, whose row takes any draw that rounds up to the whole sum.
        return np.cumsum(self.weights[: np.flatnonzero(self.weights)[-1] + 1] / self.weights.max())


@dataclass(frozen=True, eq=False)
class _WithoutReplacement(_WeightedOrder):
    _cache: EpochCache[Array] = field(default_factory=EpochCache)

    def rows_at(self, positions: Array, seed: int, epoch: int) -> Array:
        return take(self._cache.get(self._draw_epoch, seed, epoch), positions)

    def describe(self) -> str:
        return f"{self.length} drawn without replacement by the weights {hash_arrays(self.weights)}"

    def _draw_epoch(self, seed: int, epoch: int) -> Array:
        """Sort the rows by exponential waiting times, whose rates are the rows' weights."""
        rows = np.flatnonzero(self.weights)
        uniform = Draws(hash_key("weighted", seed, epoch), rows).uniform(2.0**-54, 1 - 2.0**-53)
        log_waits = np.log(-np.log(uniform)) - np.log(self.weights[rows])
        return rows[np.argsort(log_waits, kind="stable")[: self.length]]


class ClassBalanced(Sampler):
    """Give every class the same share of an epoch. A class repeats a row only once it has used them all.

    Args:
        column: The name of the column that holds each row's class.
        num_samples: The length of an epoch, over all ranks, from 1. By default it is the dataset's length.

    Examples:
        >>> import feedline as fl
        >>> import numpy as np
        >>> sampler = fl.samplers.ClassBalanced(num_samples=12)
        >>> np.bincount(fl.Loader(fl.open("photos").keep("label"), 12, sampler=sampler).peek()["label"])
        array([4, 4, 4])
    """

    column: str = "label"
    num_samples: Count | None = None

    def _make_order(self, dataset: Dataset) -> Order:
        return _BalancedOrder(self.num_samples or len(dataset), *_sort_by_class(self, dataset, self.column))


def _sort_by_class(sampler: Sampler, dataset: Dataset, column: str) -> tuple[Array, Array]:
    """Return the rows sorted by their class, and where each class starts among them, followed by the end."""
    name = type(sampler).__name__
    if not len(dataset):
        raise ValueError(f"{name} cannot draw from a dataset with no rows")
    labels = dataset._read_scalars(f"{name}: column", column)
    if labels.dtype.kind in "fc" and (labels != labels.round()).any():
        raise ValueError(
            f"{name} needs classes, but {column!r} holds fractions or NaN. Bin them into a new column with with_columns"
        )
    rows = np.argsort(labels, kind="stable")
    boundaries = np.flatnonzero(labels[rows[1:]] != labels[rows[:-1]]) + 1
    return rows, np.r_[0, boundaries, len(labels)]


@dataclass(frozen=True, eq=False)
class _BalancedOrder(Order):
    rows_by_class: Array
    class_starts: Array
    """Where each class starts in `rows_by_class`, and then the end."""
    _cache: EpochCache[Array] = field(default_factory=EpochCache)

    def rows_at(self, positions: Array, seed: int, epoch: int) -> Array:
        turns = permute_positions(positions, self.length, hash_key("turns", seed, epoch))
        classes = self._cache.get(self._shuffle_classes, seed, epoch)
        rows = np.empty(len(positions), np.int64)
        key = hash_key("members", seed, epoch)
        kernels.random.fill_balanced(rows, turns, classes, self.class_starts, self.rows_by_class, key)
        return rows

    def describe(self) -> str:
        return f"{self.length} balanced over the classes {hash_arrays(self.class_starts, self.rows_by_class)}"

    def _shuffle_classes(self, seed: int, epoch: int) -> Array:
        """Shuffle the order in which classes take turns, so that the remainder does not favour the same ones."""
        return make_permutation(len(self.class_starts) - 1, "classes", seed, epoch)


class MPerClass(Sampler):
    """Make each global batch of `m` rows from each of several classes, for metric learning and re-identification.

    The classes of a batch are distinct, and all come about equally often. A class's `m` rows are consecutive, and are
    distinct unless it has fewer.

    Args:
        m: The number of rows of each class in a batch, from 1. The batch size must be a multiple of it.
        column: The name of the column that holds each row's class.
        num_samples: The length of an epoch, over all ranks, from 1. By default it is the dataset's length. It is
            rounded down to whole global batches, but to no less than one.
        global_batch: How many consecutive samples have distinct classes. It must be a multiple of the batch size
            times the world size, which is the default.

    Examples:
        >>> import feedline as fl
        >>> labels = fl.Loader(fl.open("photos").keep("label"), 8, sampler=fl.samplers.MPerClass(4)).peek()["label"]
        >>> len(set(labels[:4])), len(set(labels))
        (1, 2)
    """

    m: Count
    column: str = "label"
    num_samples: Count | None = None
    global_batch: Count | None = None

    def _with_global_batch(self, global_batch: int) -> Self:
        return replace(self, global_batch=self.global_batch or global_batch)

    def _make_order(self, dataset: Dataset) -> Order:
        assert self.global_batch
        rows, starts = _sort_by_class(self, dataset, self.column)
        if self.global_batch % self.m:
            raise ValueError(
                f"MPerClass: a batch of {self.global_batch} is no multiple of m={self.m}. Change either"
            )
        if self.global_batch // self.m > len(starts) - 1:
            raise ValueError(
                f"MPerClass: a batch of {self.global_batch} takes {self.global_batch // self.m} classes, but "
                f"{self.column!r} has {len(starts) - 1}. Raise m, or lower the batch size"
            )
        batches = max((self.num_samples or len(dataset)) // self.global_batch, 1)
        return _MPerClassOrder(batches * self.global_batch, rows, starts, self.m, self.global_batch)


@dataclass(frozen=True, eq=False)
class _MPerClassOrder(Order):
    rows_by_class: Array
    class_starts: Array
    m: int
    global_batch: int
    _cache: EpochCache[Array] = field(default_factory=EpochCache)

    def rows_at(self, positions: Array, seed: int, epoch: int) -> Array:
        return take(self._cache.get(self._draw_epoch, seed, epoch), positions)

    def describe(self) -> str:
        digest = hash_arrays(self.class_starts, self.rows_by_class)
        return f"{self.length} drawn in batches of {self.global_batch}, {self.m} for each of the classes {digest}"

    def check_schedule(self, schedule: Schedule) -> None:
        step = schedule.global_batch
        if schedule.batch_size % self.m or self.global_batch % step or schedule.start % step:
            raise ValueError(
                f"MPerClass makes global batches of {self.global_batch} with m={self.m}, which {schedule.world_size} "
                f"rank(s) cannot take in batches of {schedule.batch_size} from position {schedule.start}. Give a batch "
                "size that is a multiple of m, and that times the world size divides both numbers"
            )

    def _draw_epoch(self, seed: int, epoch: int) -> Array:
        """Go through the classes in one random order after another, and likewise through each class's rows."""
        sizes, per_batch = np.diff(self.class_starts), self.global_batch // self.m
        per_round = len(sizes) - len(sizes) % per_batch  # so that no batch spans two rounds
        rounds, places = np.divmod(np.arange(self.length // self.m), per_round)
        classes = np.empty_like(places)
        bounds, everyone = np.array([0, len(sizes)]), np.arange(len(sizes))
        key = hash_key("classes", seed, epoch)
        kernels.random.fill_balanced(
            classes, rounds * len(sizes) + places, np.zeros(1, np.int64), bounds, everyone, key
        )

        by_class = np.argsort(classes, kind="stable")
        visits = np.empty_like(classes)
        visits[by_class] = np.arange(len(classes)) - np.searchsorted(classes[by_class], classes[by_class])
        rounds, places = np.divmod(visits, (sizes // self.m).clip(1)[classes])
        size = sizes[classes, None]
        members = rounds[:, None] * size + (places[:, None] * self.m + np.arange(self.m)) % size
        rows, turns = np.empty(self.length, np.int64), (members * len(sizes) + classes[:, None]).ravel()
        key = hash_key("members", seed, epoch)
        kernels.random.fill_balanced(rows, turns, everyone, self.class_starts, self.rows_by_class, key)
        return rows


class FromFunction(Sampler):
    """Take each epoch's rows from a function of your own, as for a curriculum.

    The function is called on every rank, perhaps in a worker and before its epoch begins. So it must give the same
    rows for the same arguments. To follow the model's losses, build a new Loader whenever they change.

    Args:
        function: Takes the epoch's number and a `numpy.random.Generator` that is seeded by the Loader's seed and the
            epoch. Returns `num_samples` row numbers, for all ranks together. They may repeat.
        num_samples: The length of an epoch, over all ranks, from 1.
    """

    function: Callable[[int, np.random.Generator], Any]
    num_samples: Count

    def _make_order(self, dataset: Dataset) -> Order:
        return _FunctionOrder(self.num_samples, self.function, len(dataset))


@dataclass(frozen=True, eq=False)
class _FunctionOrder(Order):
    function: Callable[[int, np.random.Generator], Any]
    row_count: int
    _cache: EpochCache[Array] = field(default_factory=EpochCache)

    def rows_at(self, positions: Array, seed: int, epoch: int) -> Array:
        return take(self._cache.get(self._call_function, seed, epoch), positions)

    def describe(self) -> str:
        return f"{self.length} chosen by a function"

    def _call_function(self, seed: int, epoch: int) -> Array:
        returned = self.function(epoch, np.random.default_rng([seed, epoch]))
        rows = np.asarray(list(returned) if isinstance(returned, Iterator) else returned)
        if rows.shape != (self.length,) or rows.dtype.kind not in "iu":
            raise ValueError(
                f"FromFunction: the function must give {self.length:,} ints, as num_samples says, but for epoch "
                f"{epoch} it gave {rows.dtype} of shape {rows.shape}"
            )
        if (outside := (rows < 0) | (rows >= self.row_count)).any():
            raise ValueError(
                f"FromFunction: the function gave row {rows[outside][0]} for epoch {epoch}, but the dataset's rows "
                f"are 0 to {self.row_count - 1}"
            )
        return rows.astype(np.int64)


class Repeated(Sampler):
    """Repeated augmentation, as in DeiT: an epoch of the usual length, in which fewer rows come several times.

    The copies of a row are as far apart as they can be, and each is augmented in its own way.

    Args:
        repeats: How many times each chosen row comes, from 1.
    """

    repeats: Count = 3

    def _make_order(self, dataset: Dataset) -> Order:
        return _RepeatedOrder(len(dataset), self.repeats)


@dataclass(frozen=True, eq=False)
class _RepeatedOrder(Order):
    repeats: int

    def rows_at(self, positions: Array, seed: int, epoch: int) -> Array:
        wrapped = np.empty(len(positions), np.int64)
        kernels.random.fill_wrapped(wrapped, positions, -(-self.length // self.repeats))
        return permute_positions(wrapped, self.length, hash_key("order", seed, epoch))

    def describe(self) -> str:
        return f"shuffled and repeated {self.repeats} times"


class AspectBuckets(Sampler):
    """Make each global batch from images of about one aspect ratio, to which `T.BatchChoice` then resizes them.

    Each row comes once. The rows that a bucket has left over share a batch with the next wider bucket's.

    Args:
        buckets: The (height, width) of each bucket, above 0. An image goes to the nearest in aspect ratio.
        image_sizes: The upright (height, width) of each row, in pixels, before any step. By default they are
            read from annotations or from the files' headers when the Loader is built.
        global_batch: How many consecutive samples share a bucket. It must be a multiple of the batch size times
            the world size, which is the default.

    Examples:
        >>> import feedline as fl
        >>> from feedline import transforms as T
        >>> buckets = [(96, 160), (128, 128), (160, 96)]
        >>> fitted = fl.open("photos").map(T.BatchChoice([T.ResizeAndCrop(size) for size in buckets]))
        >>> fl.Loader(fitted, 2, sampler=fl.samplers.AspectBuckets(buckets)).peek()["image"].shape[1:3] in buckets
        True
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
            global_batch = checks.require_int("AspectBuckets: global_batch", global_batch, least=1)
        vars(self).update(
            buckets=_parse_sizes("buckets", buckets),
            image_sizes=None if image_sizes is None else _parse_sizes("image_sizes", image_sizes),
            global_batch=global_batch,
        )

    def _with_global_batch(self, global_batch: int) -> Self:
        return replace(self, global_batch=self.global_batch or global_batch)

    def _make_order(self, dataset: Dataset) -> Order:
        assert self.global_batch
        sizes = _find_image_sizes(dataset) if self.image_sizes is None else self.image_sizes
        if len(sizes) != len(dataset):
            raise ValueError(
                f"AspectBuckets has {len(sizes):,} image_sizes, but the dataset has {len(dataset):,} rows. "
                "Give one for each row"
            )
        aspects = np.unique(self.buckets[:, 1] / self.buckets[:, 0])
        # Geometric means, so that the least is cropped. A root is rounded alike on every CPU, and a log is not.
        nearest = np.searchsorted(np.sqrt(aspects[:-1] * aspects[1:]), sizes[:, 1] / sizes[:, 0])
        return _BucketedOrder(len(dataset), aspects, nearest.astype(np.int64), self.global_batch)


def _parse_sizes(name: str, value: Any) -> Array:
    try:
        sizes = np.array(value.tolist() if hasattr(value, "detach") else value)
    except ValueError:
        sizes = np.array(None)
    if sizes.shape[1:] != (2,) or not len(sizes) or sizes.dtype.kind not in "iuf":
        raise TypeError(
            f"AspectBuckets: {name} must be a list or array of (height, width), not {value!r:.80}"
        )
    if len(bad := np.flatnonzero(~(np.isfinite(sizes) & (sizes > 0)).all(axis=1))):
        raise ValueError(
            f"AspectBuckets: {name} must be above 0, but number {bad[0]} is {sizes[bad[0]].tolist()}"
        )
    sizes.flags.writeable = False
    return sizes


class _BucketedEpoch(NamedTuple):
    rows: Array
    group_buckets: Array


@dataclass(frozen=True, eq=False)
class _BucketedOrder(Order):
    """Groups of rows that share a bucket. The last also has the remainder, as a short step may trade with it."""

    aspects: Array
    """Each bucket's width over height, ascending."""
    row_buckets: Array
    group_size: int
    _cache: EpochCache[_BucketedEpoch] = field(default_factory=EpochCache)

    def rows_at(self, positions: Array, seed: int, epoch: int) -> Array:
        if not len(positions):
            return positions
        return take(self._cache.get(self._plan_epoch, seed, epoch).rows, positions)

    def describe(self) -> str:
        digest = hash_arrays(self.aspects, self.row_buckets)
        return f"shuffled in groups of {self.group_size} from the aspect buckets {digest}"

    def global_batch_at(self, step_id: int, seed: int, epoch: int) -> GlobalBatch:
        group = min(step_id // self.group_size, self._group_count - 1)
        bucket = self._cache.get(self._plan_epoch, seed, epoch).group_buckets[group]
        return GlobalBatch(group, float(self.aspects[bucket]))

    def check_schedule(self, schedule: Schedule) -> None:
        step = schedule.global_batch
        if self.group_size % step:
            raise ValueError(
                f"AspectBuckets makes global batches of {self.group_size}, but {schedule.world_size} rank(s) take "
                f"{step} samples a step. Give it global_batch={step}, or a multiple of that"
            )
        if schedule.start % step and schedule.start < (self._group_count - 1) * self.group_size:
            raise ValueError(
                f"From the saved position {schedule.start}, steps of {step} samples would mix AspectBuckets' "
                "buckets. Finish the epoch with as many samples a step as before"
            )

    @property
    def _group_count(self) -> int:
        return max(self.length // self.group_size, 1)

    def _plan_epoch(self, seed: int, epoch: int) -> _BucketedEpoch:
        """Sort shuffled rows by bucket, cut them into groups, and shuffle the groups."""
        rows = make_permutation(self.length, "order", seed, epoch)
        rows = rows[np.argsort(self.row_buckets[rows], kind="stable")]
        group_order = make_permutation(self._group_count, "buckets", seed, epoch)
        counts = np.full(self._group_count, self.group_size)
        counts[group_order.argmax()] += self.length - counts.sum()
        buckets = np.empty_like(group_order)
        middle_rows = rows[np.cumsum(counts) - (counts + 1) // 2]
        buckets[group_order] = self.row_buckets[middle_rows]
        # Shuffled within groups, so that neither one rank nor last="drop" gets all the rows of a neighbouring bucket.
        shuffled = make_permutation(self.length, "groups", seed, epoch)
        by_group = shuffled[np.argsort(group_order.repeat(counts)[shuffled], kind="stable")]
        return _BucketedEpoch(rows[by_group], buckets)


class _StoredImages(NamedTuple):
    """A table's column of images, with the step that decodes them if they are encoded."""

    table: Table
    name: str
    decode: Decode | None


def _find_image_sizes(dataset: Dataset) -> Array:
    """Return each row's height and width before any step but `Decode`, which says whether EXIF turns it."""
    if "image" not in dataset.columns:
        raise ValueError(f"AspectBuckets finds no column named 'image'. {_GIVE_SIZES}")
    rows_by_column: dict[_StoredImages, list[int]] = defaultdict(list)
    indices = np.empty(len(dataset), np.int64)
    for row in range(len(dataset)):
        table, name, indices[row], steps = dataset._pipeline.lineage("image", row)
        first = steps[0].op if steps and table.columns[name] == ENCODED else None
        rows_by_column[_StoredImages(table, name, first if isinstance(first, Decode) else None)].append(row)
    sizes = np.empty((len(dataset), 2), np.int64)
    for images, rows in rows_by_column.items():
        in_stored_order = np.array(rows)[np.argsort(indices[rows], kind="stable")]  # reads each shard once
        sizes[in_stored_order] = _find_stored_sizes(images, indices[in_stored_order])
    return sizes


def _find_stored_sizes(images: _StoredImages, indices: Array) -> Array:
    """Take the sizes that annotations give, and read the others from headers."""
    table, name, decode = images
    if not (decode or (is_image(table.columns[name]) and not table.runs_python)):
        raise ValueError(
            f"AspectBuckets cannot learn the sizes in {table} without making every image. {_GIVE_SIZES}"
        )
    sizes: Array = np.zeros((len(indices), 2), np.int64)
    if isinstance(table, AnnotatedTable) and name == "image":
        sizes = table.objects.sizes[indices]
    unknown = np.flatnonzero(~sizes.all(axis=1))
    parts = [unknown[part.start : part.stop] for part in split_range(range(len(unknown)), _HEADERS_PER_READ)]
    buffers = Buffers()
    workers = 0 if table.runs_python else count_usable_cpus()
    with ordered_map(lambda part: _read_sizes(images, indices[part], buffers), parts, workers) as results:
        for part, part_sizes in zip(parts, results, strict=True):
            sizes[part] = part_sizes
    return sizes


def _read_sizes(images: _StoredImages, indices: Array, buffers: Buffers) -> Array:
    """Read sizes from headers. A bad file counts as square: the Loader names or skips it when its turn comes."""
    table, name, decode = images
    try:
        column = Column(table.read(name, indices), table.columns[name].layout)
        return read_sizes(column, decode, buffers).clip(1)
    except RowError:
        if len(indices) == 1:
            return np.ones((1, 2), np.int64)
        return np.concatenate([_read_sizes(images, half, buffers) for half in np.array_split(indices, 2)])
