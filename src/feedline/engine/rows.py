"""Choosing rows: by index, by a random split or by a user's function."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.context import hash_key, permuted
from feedline.batch.objects import Annotations
from feedline.core.errors import SampleError, format_list, suggest_name
from feedline.core.spec import Array, ObjectsSpec
from feedline.engine.columns import may_be_image
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import Plan
from feedline.engine.source import Options, Source
from feedline.engine.target_checks import steps_before
from feedline.ops import following
from feedline.ops.fitting import FittingStep
from feedline.ops.targets import Objects

_ROWS_AT_ONCE = 1024
_TAKES_A_ROW = (
    'Without input_columns the function is given the whole row, as in filter(lambda row: row["label"] < 5). '
    'To be given values, name their columns, as in filter(lambda label: label < 5, "label")'
)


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
    order = permuted(np.arange(length), length, hash_key("split", seed))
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

    order = permuted(np.arange(len(lengths)), len(lengths), hash_key("split", seed))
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


def passing_rows(pipeline: Pipeline, function: Callable[..., Any], names: Sequence[str] | None) -> Array:
    cells, passes = _Cells(pipeline), np.zeros(len(pipeline), bool)
    for row in range(len(pipeline)):
        read = functools.partial(cells.at, row)
        try:
            answer = (
                function(_Entries(pipeline.columns, read)) if names is None else function(*map(read, names))
            )
        except Exception as error:
            error.add_note(
                f"In filter, on sample {row}" + f". {_TAKES_A_ROW}" * (not cells.programs and not names)
            )
            raise
        if not isinstance(answer, bool):
            if answer is None or isinstance(answer, Mapping) or np.ndim(answer):
                raise TypeError(
                    f"filter: the function must give one bool, but gave {answer!r:.80} for sample {row}"
                )
            answer = bool(answer)
        passes[row] = answer
    if len(pipeline) and not cells.programs:
        raise TypeError(f"filter: the function looked at no column. {_TAKES_A_ROW}")
    return np.flatnonzero(passes).astype(np.int64)


class _Entries(Mapping[str, Any]):
    """A row or its objects, as a dict that reads an entry when asked. `a.b` is also `["a"]["b"]`, as in a struct."""

    def __init__(self, names: Collection[str], read: Callable[[str], Any]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, name: str) -> Any:
        if name in self._names:
            return self._read(name)
        if parts := [each.removeprefix(f"{name}.") for each in self._names if each.startswith(f"{name}.")]:
            return _Entries(parts, lambda part: self._read(f"{name}.{part}"))
        raise KeyError(f"There is no {name!r}. {suggest_name(str(name), self._names)}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        """`len(objects) > 0` would count the fields, and so be true of every image."""
        raise TypeError(
            f"This is a dict of {format_list(self._names)}. To count objects, take the length of one entry"
        )

    def __repr__(self) -> str:
        return f"a dict of {format_list(self._names)}"


class _Cells:
    """Values of rows that are asked for in order. Cheap columns are read many rows ahead."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.programs: dict[str, Plan] = {}
        self._held: dict[str, tuple[range, Callable[[int], Any]]] = {}
        self._singly = {name for name, spec in pipeline.columns.items() if may_be_image(spec)}

    def at(self, row: int, name: str) -> Any:
        if name not in self._held or row not in self._held[name][0]:
            count = 1 if name in self._singly else _ROWS_AT_ONCE
            rows = range(row, min(row + count, len(self._pipeline)))
            try:
                self._held[name] = rows, self._values(name, np.array(rows))
            except SampleError:
                if count == 1:
                    raise
                self._singly.add(name)  # the function may never ask for the bad row
                return self.at(row, name)
        rows, value_at = self._held[name]
        return value_at(row - rows.start)

    def _values(self, name: str, rows: Array) -> Callable[[int], Any]:
        if name not in self.programs:
            _check_not_random(self._pipeline, name)
            self.programs[name] = Plan(self._pipeline, [name], Options(fuse=False))
        values = _by_stated_sizes(self._pipeline, name, rows) or _read(self.programs[name], name, rows)
        if isinstance(values, Annotations):
            return _objects_at(values)
        if isinstance(values, np.ndarray) and values.ndim == 1:
            values = values.tolist()
        return lambda place: value.copy() if isinstance(value := values[place], np.ndarray) else value


def _read(plan: Plan, name: str, rows: Array) -> Any:
    context = plan.make_context(rows, rows, seed=0, on_warning=lambda row, flaw: None)
    with context.error_context():
        return plan.read(context)[name].load(context.buffers).values


def _by_stated_sizes(pipeline: Pipeline, name: str, rows: Array) -> Annotations | None:
    """Objects are cut to their image. Where their own file gives its size, as COCO's does, that need not be opened."""
    node = pipeline.maker_of(name)
    step = node.steps[-1] if node else None
    if not (node and isinstance(step, FittingStep) and isinstance(step.op, Objects)):
        return None
    if step.judges or not step.decode or step.decode.reduce:
        return None
    stored = _read(Plan(pipeline.with_slots({name: node.inputs[-1]}), [name], Options()), name, rows)
    return following.fitted(stored, step.op, stored.sizes, stored.sizes) if stored.sizes.all() else None


def _objects_at(values: Annotations) -> Callable[[int], _Entries]:
    """Masks are painted only if they are asked for."""
    spec: ObjectsSpec = values.spec
    names, fields, starts = [*spec.fields], values.given_out(), values.starts.tolist()

    def field(place: int, name: str) -> Array:
        if name in fields:
            return fields[name][starts[place] : starts[place + 1]]
        return values.take(np.array([place])).as_dicts(Buffers())[0][name]

    return lambda place: _Entries(names, functools.partial(field, place))


def _check_not_random(pipeline: Pipeline, name: str) -> None:
    """Users' functions are given the benefit of the doubt, since most of those on labels draw nothing."""
    for step in steps_before(pipeline, name):
        if any(each.random and not each.runs_python for each in step.within()):
            raise ValueError(
                f"filter: {name!r} comes from {step.id.title}, which is random, so it differs in each epoch. "
                "Call filter before map"
            )
