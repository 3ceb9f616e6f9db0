"""Choosing rows: by index, by a random split or by a user's function."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.context import hash_key, permute_positions
from feedline.batch.objects import Annotations
from feedline.core.errors import SampleError, format_list, suggest_name
from feedline.core.spec import Array, ObjectsSpec, is_text
from feedline.engine.columns import may_be_image, walk_steps
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Plan
from feedline.engine.probe import Probe
from feedline.engine.source import Options, Source
from feedline.ops.fitting import ReadTarget, fit_objects
from feedline.ops.targets import Objects

_READ_AHEAD_ROWS = 1024
_FILTER_HINT = (
    'Without input_columns the function is given the whole row, as in filter(lambda row: row["label"] < 5). '
    'To be given values, name their columns, as in filter(lambda label: label < 5, "label")'
)


def normalize_indices(selection: Any, length: int) -> Array:
    """Convert indices, a slice or a mask to a new int64 array of row numbers from 0 to `length - 1`."""
    if isinstance(selection, slice):
        return np.arange(*selection.indices(length), dtype=np.int64)
    indices = np.asarray(selection)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "biu"):
        raise TypeError(
            f"indices must be a list of ints, a slice or a bool for each row, not {selection!r:.80}"
        )
    if indices.dtype.kind == "b":
        if len(indices) != length:
            raise ValueError(f"The mask has {len(indices):,} values, but the dataset has {length:,} rows")
        return np.flatnonzero(indices).astype(np.int64)
    if (outside := (indices < -length) | (indices >= length)).any():
        raise IndexError(f"There is no row {indices[outside][0]} in a dataset of {length:,}")
    indices = indices.astype(np.int64)
    return np.where(indices < 0, indices + length, indices)


def to_part_sizes(fractions: Sequence[float], length: int) -> list[int]:
    """Round fractions that add up to 1 to counts that add up to `length`. Counts are returned as they are."""
    shares = np.asarray(fractions)
    if shares.ndim != 1 or shares.dtype.kind not in "iuf" or not len(shares):
        raise TypeError(f"fractions must be a list of numbers, such as [0.9, 0.1], not {fractions!r}")
    if (shares >= 0).all() and shares.dtype.kind != "f" and shares.sum() == length:
        return list(shares.tolist())
    if not (shares >= 0).all() or not math.isclose(shares.sum(), 1, abs_tol=1e-6):
        raise ValueError(f"fractions must add up to 1, or be counts that add up to {length}: got {fractions}")
    cumulative = np.cumsum(shares, dtype=np.float64) / shares.sum(dtype=np.float64)
    ends = np.rint(cumulative * length).astype(np.int64)
    ends[-1] = length
    return list(np.diff(ends, prepend=0).tolist())


class Tags(NamedTuple):
    """Strata of which a row may have any number, as two arrays with an entry for each that a row has."""

    rows: Array
    strata: Array


def read_scalars(pipeline: Pipeline, name: str) -> Array:
    """Read a whole column of one value a row, with seed 0."""
    plan = Plan(pipeline, [name], Options())
    return np.concatenate(
        [plan.batch(plan.make_context(rows, rows, seed=0))[name] for rows in _batch(pipeline)]
    )


def read_strata(pipeline: Pipeline, name: str) -> Array | Tags:
    """Read a column to stratify by: a value a row, objects' labels, lists of labels, or what is set in vectors."""
    spec = pipeline.columns[name]
    if "labels" not in spec.fields if isinstance(spec, ObjectsSpec) else len(spec.shape) > 1:
        raise ValueError(f"stratify needs a label or a vector of labels for each row, but {name!r} is {spec}")
    if not len(pipeline) or not (spec.shape or isinstance(spec, ObjectsSpec)):
        return read_scalars(pipeline, name) if len(pipeline) else np.empty(0)
    probe, tags = Probe(pipeline, [name]), []
    for rows in _batch(pipeline):
        values = read_objects_without_images(pipeline, name, rows) or probe.load(rows)[0]
        if isinstance(values, Annotations):
            tags.append((rows[values.owners], values.fields["labels"]))
        elif None in spec.shape or is_text(spec):
            tags.append((rows.repeat([*map(len, values)]), np.concatenate(values)))
        else:  # the value counts as well as its place, since -1 may stand for "unsure"
            owners, places = (vectors := np.nan_to_num(np.asarray(values, np.float64))).nonzero()
            tags.append((rows[owners], places + 1j * vectors[owners, places]))
    return Tags(*map(np.concatenate, zip(*tags, strict=True)))


def _batch(pipeline: Pipeline) -> list[Array]:
    return np.split(np.arange(len(pipeline)), range(_READ_AHEAD_ROWS, len(pipeline), _READ_AHEAD_ROWS))


def split_rows(
    sizes: Sequence[int], seed: int, strata: Array | Tags | None, groups: Array | None
) -> list[Array]:
    """Return the rows of each part of a random split, ascending. `groups` has a value for each row."""
    if groups is None and not isinstance(strata, Tags):
        return _split_singly(sizes, seed, strata)
    return _split_groups(sizes, seed, np.arange(sum(sizes)) if groups is None else groups, strata)


def _split_singly(sizes: Sequence[int], seed: int, strata: Array | None) -> list[Array]:
    """Split rows that need not stay together.

    The rows are shuffled, grouped by stratum, and dealt out in a pattern that spaces each part evenly.
    Every part then has its exact size, and its share of each stratum to about one row.
    """
    length = sum(sizes)
    order = permute_positions(np.arange(length), length, hash_key("split", seed))
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
    spacing = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
    pattern = np.repeat(np.arange(len(sizes)), sizes)[np.argsort(spacing, kind="stable")]
    return [np.sort(order[pattern == part]) for part in range(len(sizes))]


def _split_groups(sizes: Sequence[int], seed: int, groups: Array, strata: Array | Tags | None) -> list[Array]:
    """Split rows, keeping every group whole.

    The groups are shuffled, and each goes to the part that is furthest behind its share of the rows dealt so far,
    and of the group's own strata. Large groups go first, so that the others can make up for them. Of tags, the
    rarest go first, as in iterative stratification.
    """
    _, group_of, lengths = np.unique(groups, return_inverse=True, return_counts=True)
    if isinstance(strata, Tags):
        untagged = np.setdiff1d(np.arange(len(groups)), strata.rows)
        owners = group_of[np.r_[strata.rows, untagged]]
        distinct, stratum_of = np.unique(strata.strata, return_inverse=True)
        stratum_of = np.r_[stratum_of, np.full(len(untagged), len(distinct))]
    else:
        owners = group_of
        stratum_of = np.zeros_like(group_of) if strata is None else np.unique(strata, return_inverse=True)[1]
    totals = np.bincount(stratum_of).tolist()
    pairs, counts = np.unique(owners * len(totals) + stratum_of, return_counts=True)
    rows_per_stratum: list[dict[int, int]] = [{} for _ in lengths]
    for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
        rows_per_stratum[pair // len(totals)][pair % len(totals)] = count

    order = permute_positions(np.arange(len(lengths)), len(lengths), hash_key("split", seed))
    if isinstance(strata, Tags):
        rarest = np.array([min(map(totals.__getitem__, group)) for group in rows_per_stratum], np.int64)
        order = order[np.argsort(rarest[order], kind="stable")]
    is_large = 2 * lengths[order] > min(filter(None, sizes), default=0)
    order = order[np.argsort(-lengths[order] * is_large, kind="stable")]
    assigner, part_of = _GroupAssigner(sizes, totals), np.empty(len(lengths), np.int64)
    in_order = zip(order.tolist(), lengths[order].tolist(), strict=True)
    part_of[order] = [assigner.assign(length, rows_per_stratum[group]) for group, length in in_order]

    parts = [np.flatnonzero(part_of[group_of] == part) for part in range(len(sizes))]
    for part, (size, rows) in enumerate(zip(sizes, parts, strict=True)):
        if size and not len(rows):
            raise ValueError(
                f"groups: part {part} would be empty, as {len(lengths):,} group(s) of up to {lengths.max():,} rows "
                f"cannot make up its {size:,}. Give it a larger share, or use finer groups. By default the rows of one "
                "image, such as its tiles, are a group. To part those, add a column with with_columns and name it"
            )
    return parts


class _GroupAssigner:
    """Assigns groups to parts, one by one. It uses Python's own numbers, which round alike on every machine."""

    def __init__(self, sizes: Sequence[int], stratum_sizes: Sequence[int]) -> None:
        self._sizes, self._stratum_sizes, self._length = sizes, stratum_sizes, sum(sizes)
        self._rows = [0] * len(sizes)  # assigned so far, by part
        self._stratum_rows = [[0] * len(sizes) for _ in stratum_sizes]

    def assign(self, length: int, group: Mapping[int, int]) -> int:
        """Choose the part for a group, given its number of rows, and how many it has in each stratum."""
        parts = [part for part, size in enumerate(self._sizes) if size]
        unfilled = [part for part in parts if self._rows[part] + length / 2 <= self._sizes[part]]
        # Rare strata weigh most.
        weights = {stratum: count / self._stratum_sizes[stratum] for stratum, count in group.items()}
        unit = math.fsum(weights[stratum] * count for stratum, count in group.items())

        def priority(part: int) -> tuple[float, int]:
            in_strata = math.fsum(
                weight * self._deficit(part, self._stratum_rows[stratum])
                for stratum, weight in weights.items()
            )
            return self._deficit(part, self._rows) / length + in_strata / unit, self._sizes[part]

        part = max(unfilled or parts, key=priority)
        self._rows[part] += length
        for stratum, count in group.items():
            self._stratum_rows[stratum][part] += count
        return part

    def _deficit(self, part: int, assigned: Sequence[int]) -> float:
        """Return how many rows a part is behind its share of those assigned."""
        return sum(assigned) * self._sizes[part] / self._length - assigned[part]


def find_shared_images(source: Source) -> Array | None:
    """Return a group number for each row, equal for rows of one file or one stored row. None if all differ."""
    tables, indices = source.locate_rows()
    numbers: dict[object, int] = {}
    keys, next_number = [], 0
    for table in tables:
        if (files := table.identify_images()) is not None:
            keys.append(np.array([*map(numbers.setdefault, files, itertools.count(next_number))], np.int64))
        else:
            is_known_by_files = table.values is None and len(tables) > 1
            identity = (table.identity(), len(table)) if is_known_by_files else table
            keys.append(numbers.setdefault(identity, next_number) + np.arange(len(table)))
        next_number += len(table)
    images = np.concatenate(keys) if indices is None else np.concatenate(keys)[indices]
    return images if np.bincount(images).max(initial=0) > 1 else None


def filter_rows(pipeline: Pipeline, function: Callable[..., Any], names: Sequence[str] | None) -> Array:
    """Return the rows for which a function is true. It gets the values of `names`, or else each row as a dict."""
    reader, passes = _RowReader(pipeline), np.zeros(len(pipeline), bool)
    for row in range(len(pipeline)):
        read = functools.partial(reader.get, row)
        try:
            answer = function(*map(read, names)) if names else function(_LazyDict(pipeline.columns, read))
        except Exception as error:
            hint = "" if reader.probes or names else f". {_FILTER_HINT}"
            error.add_note(f"In filter, on sample {row}{hint}")
            raise
        if not isinstance(answer, bool) and (
            answer is None or isinstance(answer, Mapping) or np.ndim(answer)
        ):
            raise TypeError(
                f"filter: the function must give one bool, but gave {answer!r:.80} for sample {row}"
            )
        passes[row] = bool(answer)
    if len(pipeline) and not reader.probes:
        raise TypeError(f"filter: the function looked at no column. {_FILTER_HINT}")
    return np.flatnonzero(passes).astype(np.int64)


class _LazyDict(Mapping[str, Any]):
    """A row or its objects, as a dict that reads an entry when asked. The column `a.b` is also `["a"]["b"]`."""

    def __init__(self, names: Collection[str], read: Callable[[str], Any]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, name: str) -> Any:
        if name in self._names:
            return self._read(name)
        if parts := [key.removeprefix(f"{name}.") for key in self._names if key.startswith(f"{name}.")]:
            return _LazyDict(parts, lambda part: self._read(f"{name}.{part}"))
        raise KeyError(f"There is no {name!r}. {suggest_name(str(name), self._names)}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        """Always raise: `len(objects) > 0` would count the fields, and so be true of every image."""
        raise TypeError(
            f"This is a dict of {format_list(self._names)}. To count objects, take the length of one entry"
        )

    def __repr__(self) -> str:
        return f"a dict of {format_list(self._names)}"


class _RowReader:
    """Gives single values of rows that are asked for in order. Columns other than images are read ahead."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.probes: dict[str, Probe] = {}
        """One for each column that has been asked for."""
        self._batches: dict[str, tuple[range, Callable[[int], Any]]] = {}
        self._read_singly = {name for name, spec in pipeline.columns.items() if may_be_image(spec)}

    def get(self, row: int, name: str) -> Any:
        if name not in self._batches or row not in self._batches[name][0]:
            count = 1 if name in self._read_singly else _READ_AHEAD_ROWS
            rows = range(row, min(row + count, len(self._pipeline)))
            try:
                self._batches[name] = rows, self._read_batch(name, np.array(rows))
            except SampleError:
                if count == 1:
                    raise
                self._read_singly.add(name)  # the function may never ask for the bad row
                return self.get(row, name)
        rows, get_value = self._batches[name]
        return get_value(row - rows.start)

    def _read_batch(self, name: str, rows: Array) -> Callable[[int], Any]:
        """Read some rows, and return a function from an index among them to its value."""
        if name not in self.probes:
            _check_not_random(self._pipeline, name)
            self.probes[name] = Probe(self._pipeline, [name])
        values = read_objects_without_images(self._pipeline, name, rows) or self.probes[name].load(rows)[0]
        if isinstance(values, Annotations):
            return _make_objects_getter(values)
        if isinstance(values, np.ndarray) and values.ndim == 1:
            values = values.tolist()
        return lambda index: value.copy() if isinstance(value := values[index], np.ndarray) else value


def read_objects_without_images(pipeline: Pipeline, name: str, rows: Array) -> Annotations | None:
    """Read objects and clip them to the image sizes that their own file states, as COCO's does.

    Returns None if the images have to be opened after all, or if the column holds anything else.
    """
    node = pipeline.get_producer(name)
    step = node.steps[-1] if node else None
    if not (node and isinstance(step, ReadTarget) and isinstance(step.op, Objects)):
        return None
    if step.validates or step.is_settled or not step.decode or step.decode.reduce:
        return None
    (stored,) = Probe(pipeline.with_slots({name: node.inputs[-1]}), [name]).load(rows)
    return fit_objects(stored, step.op, stored.sizes, stored.sizes) if stored.sizes.all() else None


def _make_objects_getter(objects: Annotations) -> Callable[[int], _LazyDict]:
    """Return a function from a row to its objects. Masks are painted only if they are asked for."""
    names, fields, starts = [*objects.spec.fields], objects.export_fields(), objects.starts.tolist()

    def get_field(row: int, name: str) -> Array:
        if name in fields:
            return fields[name][starts[row] : starts[row + 1]]
        return objects.take(np.array([row])).to_dicts(Buffers())[0][name]

    return lambda row: _LazyDict(names, functools.partial(get_field, row))


def _check_not_random(pipeline: Pipeline, name: str) -> None:
    """Refuse a column that a random step made. Users' functions pass, as most of those on labels draw nothing."""
    for step in walk_steps(pipeline, name):
        if any(inner.random and not inner.runs_python for inner in step.iter_steps()):
            raise ValueError(
                f"filter: {name!r} comes from {step.id.title}, which is random, so it differs in each epoch. "
                "Call filter before map"
            )
