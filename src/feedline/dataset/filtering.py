"""Asking a user's function about every row, and reading only the columns that it looks at."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.batch.buffers import Buffers
from feedline.core.errors import SampleError, listing, suggestion
from feedline.core.spec import Array, ObjectsSpec
from feedline.dataset.find_columns import may_be_image
from feedline.dataset.target_checks import steps_before
from feedline.plan.pipeline import Pipeline
from feedline.plan.program import Program
from feedline.plan.source import Options
from feedline.targets import objects
from feedline.targets.fitting import FittingStep
from feedline.targets.kinds import Objects

_ROWS_AT_ONCE = 1024
_TAKES_A_ROW = (
    'Without input_columns the function is given the whole row, as in filter(lambda row: row["label"] < 5). '
    'To be given values, name their columns, as in filter(lambda label: label < 5, "label")'
)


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
        raise KeyError(f"There is no {name!r}. {suggestion(str(name), self._names)}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        """`len(objects) > 0` would count the fields, and so be true of every image."""
        raise TypeError(
            f"This is a dict of {listing(self._names)}. To count objects, take the length of one entry"
        )

    def __repr__(self) -> str:
        return f"a dict of {listing(self._names)}"


class _Cells:
    """Values of rows that are asked for in order. Cheap columns are read many rows ahead."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.programs: dict[str, Program] = {}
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
            self.programs[name] = Program(self._pipeline, [name], Options(fuse=False))
        values = _by_stated_sizes(self._pipeline, name, rows) or _read(self.programs[name], name, rows)
        if isinstance(values, Annotations):
            return _objects_at(values)
        if isinstance(values, np.ndarray) and values.ndim == 1:
            values = values.tolist()
        return lambda place: value.copy() if isinstance(value := values[place], np.ndarray) else value


def _read(program: Program, name: str, rows: Array) -> Any:
    samples = program.samples(rows, rows, seed=0, on_flaw=lambda row, flaw: None)
    with samples.blaming():
        return program.read(samples)[name].loaded(samples.buffers).values


def _by_stated_sizes(pipeline: Pipeline, name: str, rows: Array) -> Annotations | None:
    """Objects are cut to their image. Where their own file gives its size, as COCO's does, that need not be opened."""
    node = pipeline.maker_of(name)
    step = node.steps[-1] if node else None
    if not (node and isinstance(step, FittingStep) and isinstance(step.op, Objects)):
        return None
    if step.judges or not step.decode or step.decode.reduce:
        return None
    stored = _read(Program(pipeline.with_slots({name: node.inputs[-1]}), [name], Options()), name, rows)
    return objects.fitted(stored, step.op, stored.sizes, stored.sizes) if stored.sizes.all() else None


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
                f"filter: {name!r} comes from {step.place.title}, which is random, so it differs in each epoch. "
                "Call filter before map"
            )
