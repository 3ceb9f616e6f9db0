"""`fl.from_arrays` and `fl.from_sequence`: data that the program already holds."""

import contextlib
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.column import Column, Values
from feedline.batch.context import BatchContext
from feedline.batch.user_values import (
    as_sample,
    check_layout,
    is_dicts,
    is_empty_list,
    is_tensor,
    layout_of,
    private_copy,
)
from feedline.core import checks
from feedline.core.errors import DataError, FileChanged, RowError, format_list, is_about_the_file
from feedline.core.files import running_user_code
from feedline.core.spec import DICTS, Array, Layout, Spec, is_text, loose
from feedline.engine.arrays import ArraysTable
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.source import Options, Reader, Table
from feedline.ops.python import FixedRows

_ROWS_TRIED_FOR_SPECS = 16


def from_arrays(
    columns: Mapping[str, Any], *, layout: Layout | None = None, classes: Sequence[str] | None = None
) -> Dataset:
    """A dataset of arrays or lists with a value for each row. Arrays are not copied, so leave them unchanged.

    Args:
        columns: Such as `{"image": images, "label": labels}`. An array on disk, as h5py and Zarr have, is read
            row by row.
        layout: Of the columns whose rows have three axes: "HWC" or "CHW". By default it is CHW where the first
            axis is plainly the channels, as in (3, 32, 32).
        classes: The name of each label.
    """
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
        raise TypeError(f'columns must map names to arrays, as in {{"image": images}}, not {columns!r:.80}')
    if not columns:
        raise ValueError("columns is empty. Give at least one")
    table = ArraysTable(columns, layout and checks.one_of("layout", layout, ("HWC", "CHW")))
    names = None if classes is None else checks.class_names(classes)
    return make_dataset(table, classes=names, call=("from_arrays", {"columns": table, "classes": names}))


def from_sequence(
    rows: Any, columns: str | Sequence[str] = ("image", "label"), *, layout: Layout | None = None
) -> Dataset:
    """A dataset of anything that has `len` and indexing, such as a list or a torch Dataset.

    PIL images, tensors and numbers become arrays. The first row decides each column's dtype. A column of dicts,
    as a detection Dataset gives, is for `with_targets` to declare as `fl.targets.Objects`.

    Args:
        rows: Each is a tuple with a value for every column, or a dict. With one column it may be the value.
        columns: Names for the values of a tuple, or the keys to take from a dict.
        layout: Of the values with three axes: "HWC" or "CHW". By default the first row's shape decides.
    """
    indexable = hasattr(type(rows), "__len__") and hasattr(type(rows), "__getitem__")
    if not indexable or isinstance(rows, str | bytes):
        raise TypeError(f"rows must have len and indexing, as a list has, but it is {reprlib.repr(rows)}")
    if isinstance(rows, Mapping) and 0 not in rows:
        raise TypeError("rows must be indexed by row number. For a dict of columns, use fl.from_arrays")
    if layout is not None:
        checks.one_of("layout", layout, ("HWC", "CHW"))
    table = _SequenceTable(rows, checks.names("columns", columns), layout)
    return make_dataset(table, call=("from_sequence", {"rows": table}))


class _Cell(NamedTuple):
    value: Any
    layout: Layout | None

    def spec(self) -> Spec:
        if not isinstance(self.value, np.ndarray | str | bytes):
            return DICTS
        return Column([self.value], self.layout).spec()


class _SequenceTable(Table):
    def __init__(self, rows: Any, names: Sequence[str], layout: Layout | None) -> None:
        self._is_declared_fixed = isinstance(rows, FixedRows)
        rows = rows.rows if self._is_declared_fixed else rows
        self.values, self._names, self._length, self._layout = rows, names, len(rows), layout
        self.title = type(rows).__name__
        self._first_row: dict[str, Spec] = {}
        self._first_row = {name: cell.spec() for name, cell in zip(names, self._example(), strict=True)}
        for name in [name for name, spec in self._first_row.items() if spec == Spec(float, (0,))]:
            if self._lists_dicts(name):
                self._first_row[name] = DICTS
        self.columns = {name: loose(spec) for name, spec in self._first_row.items()}

    def __len__(self) -> int:
        return self._length

    @property
    def runs_python(self) -> bool:
        return True

    def identity(self) -> str:
        return "sequence"

    def describe_rows(self) -> object:
        """With the rows that each of torch's `Subset`s takes, as `random_split` makes them."""
        rows, chosen = self.values, list[Array]()
        while hasattr(rows, "dataset") and hasattr(rows, "indices"):
            rows, chosen = rows.dataset, [*chosen, np.asarray(rows.indices)]
        return (self._length, chosen) if chosen else super().describe_rows()

    def find_random(self) -> str | None:
        """A list or an array holds its rows. Anything else may compute them, as a Dataset that augments does."""
        holds_rows = type(self.values) in (list, tuple, range, dict) or isinstance(self.values, np.ndarray)
        if holds_rows or is_tensor(self.values) or self._is_declared_fixed:
            return None
        return (
            f"{self.title}[index], which may be random. If it always gives the same row, declare that with "
            "fl.from_sequence(fl.not_random(rows))"
        )

    def read(self, name: str, indices: Array) -> Values:
        return [self.fetch(index, [name], row)[0].value for row, index in enumerate(indices.tolist())]

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        return _SequenceReader(self, names)

    def fetch(self, index: int, names: Sequence[str], row: int) -> list[_Cell]:
        """Some values of one row, copied at once: the sequence may keep them, or reuse their memory."""
        try:
            values = self._named(self.values[index])
            return [self._cell(name, values[name]) for name in names]
        except OSError as error:
            if not is_about_the_file(error):
                raise
            raise RowError(row, f"it cannot be read ({type(error).__name__}: {error})") from error
        except FileChanged:
            raise
        except DataError as error:
            raise RowError(row, str(error)) from error.__cause__

    def _cell(self, name: str, given: Any) -> _Cell:
        if self._first_row[name] == DICTS if self._first_row else is_dicts(given):
            return _Cell(private_copy(given), None)
        try:
            value = as_sample(given)
        except TypeError as error:
            raise DataError(f"{name!r} cannot be used: {error}") from None
        if isinstance(value, str | bytes):
            return _Cell(value, None)
        if value.ndim != 3:
            return _Cell(value.copy(), None)
        first = self._first_row.get(name) or Spec(value.dtype, value.shape, self._layout or layout_of(given))
        check_layout(given, first, stated=bool(self._layout))
        return _Cell(value.copy(), first.layout)

    def _named(self, given: Any) -> Mapping[str, Any]:
        if isinstance(given, Mapping):
            if absent := [name for name in self._names if name not in given]:
                raise DataError(
                    f"it has no {format_list(absent)}. Pass some of {format_list(given)} as columns"
                )
            return given
        several = isinstance(given, tuple) or (isinstance(given, list) and len(self._names) > 1)
        values = given if several else [given]
        if len(values) != len(self._names):
            raise DataError(
                f"it has {len(values)} value(s), but columns names {len(self._names)}: "
                f"{format_list(self._names)}. Give columns one name for each"
            )
        return dict(zip(self._names, values, strict=True))

    def _lists_dicts(self, name: str) -> bool:
        """Of a column that begins with an empty list, as an image with no objects has."""
        for index in range(min(self._length, _ROWS_TRIED_FOR_SPECS)):
            with contextlib.suppress(OSError, DataError):
                if not is_empty_list(value := self._named(self.values[index])[name]):
                    return is_dicts(value)
        return False

    def _example(self) -> list[_Cell]:
        """The first row that can be read."""
        tried = range(min(self._length, _ROWS_TRIED_FOR_SPECS))
        for index in tried:
            try:
                return self.fetch(index, self._names, index)
            except RowError as error:
                if index == tried[-1] or not isinstance(error.__cause__, OSError):
                    raise DataError(f"{self.title}: sample {index}: {error}") from error.__cause__
            except Exception as error:
                error.add_note(f"In {self.title}[{index}], on sample {index}")
                raise
        raise DataError(f"The {self.title} has no rows, so its columns cannot be learned")


@dataclass(frozen=True)
class _SequenceReader:
    table: _SequenceTable
    names: Sequence[str]

    def explain(self) -> list[str]:
        return [f"python: {self.table.title}[index] gives {', '.join(self.names)}"] if self.names else []

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        if not self.names:
            return {}
        rows = []
        with context.timing(self.explain()[0], holds_gil=True), context.error_context(), running_user_code():
            for row, index in enumerate(context.indices.tolist()):
                try:
                    rows.append(self.table.fetch(index, self.names, row))
                except RowError:
                    raise
                except Exception as error:
                    error.add_note(f"In {self.table.title}[{index}], on {context.name(row)}")
                    raise
        with context.timing("stack"):
            columns = zip(self.names, zip(*rows, strict=True), strict=True)
            return {name: self._column(name, cells, context) for name, cells in columns}

    def _column(self, name: str, cells: Sequence[_Cell], context: BatchContext) -> Column:
        """Stacked if the shapes allow, so that later steps run no Python for each row."""
        expected = self.table.columns[name]
        values: list[Any] = [cell.value for cell in cells]
        if expected == DICTS:
            return Column(values, owned=True)
        kinds = {
            ((value.dtype, value.shape, layout) if isinstance(value, np.ndarray) else type(value)): row
            for row, (value, layout) in enumerate(cells)
        }
        for row in kinds.values():
            if loose(found := cells[row].spec()) != expected:
                raise DataError(
                    f"{name!r} of {context.name(row)} is {found}, but that of the first row was {expected}. "
                    f"Make {self.table.title} give one dtype and number of axes for every sample"
                )
        if len(kinds) > 1 or is_text(expected):
            return Column(values, expected.layout, owned=True)
        out = context.buffers.empty((len(values), *values[0].shape), expected.dtype)
        return Column(np.stack(values, out=out), expected.layout, owned=True)
