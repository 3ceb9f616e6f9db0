"""`fl.from_arrays` and `fl.from_sequence`: data that the program already holds."""

from __future__ import annotations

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
    copy_value,
    infer_layout,
    is_dicts,
    is_empty_list,
    is_indexable,
    is_tensor,
)
from feedline.core import checks
from feedline.core.errors import DataError, FileChanged, RowError, format_list, is_file_error
from feedline.core.files import running_user_code
from feedline.core.spec import DICTS, Array, Layout, Spec, is_text, loosen_spec
from feedline.engine.arrays import ArraysTable
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.source import Options, Reader, Table
from feedline.ops.python import FixedRows

_MAX_ROWS_PROBED = 16
_EMPTY_LIST = Spec(float, (0,))


def from_arrays(
    columns: Mapping[str, Any], *, layout: Layout | None = None, classes: Sequence[str] | None = None
) -> Dataset:
    """Make a dataset of arrays or lists, with a value for each row. Arrays are not copied, so leave them unchanged.

    Args:
        columns: Each column's name and values, as in `{"image": images, "label": labels}`. All must have the same
            length. An array on disk, as h5py and Zarr have, is read row by row.
        layout: "HWC" or "CHW", for the columns whose rows have three axes. By default it is CHW where the first
            axis is plainly the channels, as in (3, 32, 32), and otherwise HWC.
        classes: The name of each label, in order from label 0.

    Examples:
        >>> import feedline as fl
        >>> import numpy as np
        >>> fl.from_arrays({"image": np.zeros((4, 3, 32, 32), np.uint8), "label": [0, 1, 1, 0]})
        Dataset(4 rows; image: uint8 3x32x32 CHW, label: int64)
    """
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
        raise TypeError(f'columns must map names to arrays, as in {{"image": images}}, not {columns!r:.80}')
    if not columns:
        raise ValueError("columns is empty. Give at least one")
    table = ArraysTable(columns, layout and checks.require_choice("layout", layout, ("HWC", "CHW")))
    names = None if classes is None else checks.require_class_names(classes)
    return make_dataset(table, classes=names, call=("from_arrays", {"columns": table, "classes": names}))


def from_sequence(
    rows: Any, columns: str | Sequence[str] = ("image", "label"), *, layout: Layout | None = None
) -> Dataset:
    """Make a dataset of anything that has `len` and indexing, such as a list or a torch Dataset.

    PIL images, tensors and numbers become arrays. The first row decides each column's dtype. If a column holds
    dicts, as a detection Dataset gives, declare it as `fl.targets.Objects` in `with_targets`.

    Args:
        rows: The sequence. Each row is a tuple with a value for every column, or a dict. If there is one column,
            a row may be the value itself.
        columns: Names for the values of a tuple, or the keys to take from a dict.
        layout: "HWC" or "CHW", for the values that have three axes. By default the first row's shape decides.

    Notes:
        Indexing runs in Python, so a Dataset that decodes is faster with `executor="processes"`. An `OSError` from
        it marks its row as unreadable.
    """
    if not is_indexable(rows) or isinstance(rows, str | bytes):
        raise TypeError(f"rows must have len and indexing, as a list has, but it is {reprlib.repr(rows)}")
    if isinstance(rows, Mapping) and 0 not in rows:
        raise TypeError("rows must be indexed by row number. For a dict of columns, use fl.from_arrays")
    if layout is not None:
        checks.require_choice("layout", layout, ("HWC", "CHW"))
    table = _SequenceTable(rows, checks.require_names("columns", columns), layout)
    return make_dataset(table, call=("from_sequence", {"rows": table}))


class _Cell(NamedTuple):
    """The value of one column in one row."""

    value: Any
    layout: Layout | None

    @property
    def spec(self) -> Spec:
        if not isinstance(self.value, np.ndarray | str | bytes):
            return DICTS
        return Column([self.value], self.layout).spec()


class _SequenceTable(Table):
    """A table that indexes the user's sequence for each row."""

    def __init__(self, rows: Any, names: Sequence[str], layout: Layout | None) -> None:
        self._is_declared_fixed = isinstance(rows, FixedRows)
        self.values = rows.rows if self._is_declared_fixed else rows
        self.title = type(self.values).__name__
        self._length = len(self.values)
        self._names, self._stated_layout = names, layout
        self._first_row: dict[str, Spec] = {}  # stays empty while that row is being read
        self._first_row = {
            name: DICTS if cell.spec == _EMPTY_LIST and self._has_dict_rows(name) else cell.spec
            for name, cell in zip(names, self._read_first_row(), strict=True)
        }
        self.columns = {name: loosen_spec(spec) for name, spec in self._first_row.items()}

    def __len__(self) -> int:
        return self._length

    @property
    def runs_python(self) -> bool:
        return True

    def identity(self) -> str:
        return "sequence"

    def describe_rows(self) -> object:
        """Include the indices of any nested torch `Subset`, so that the parts of a `random_split` differ."""
        rows, subsets = self.values, list[Array]()
        while hasattr(rows, "dataset") and hasattr(rows, "indices"):
            subsets.append(np.asarray(rows.indices))
            rows = rows.dataset
        return (self._length, subsets) if subsets else super().describe_rows()

    def find_random(self) -> str | None:
        """Count anything but a list or an array as random, since it may compute its rows, as by augmenting them."""
        stores_rows = type(self.values) in (list, tuple, range, dict) or isinstance(self.values, np.ndarray)
        if stores_rows or is_tensor(self.values) or self._is_declared_fixed:
            return None
        return (
            f"{self.title}[index], which may be random. If it always gives the same row, declare that with "
            "fl.from_sequence(fl.not_random(rows))"
        )

    def read(self, name: str, indices: Array) -> Values:
        return [self.read_cells(index, [name], row)[0].value for row, index in enumerate(indices.tolist())]

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        return _SequenceReader(self, names)

    def read_cells(self, index: int, names: Sequence[str], row: int) -> list[_Cell]:
        """Read the named values of one sample. An error is for `row` of the batch.

        The values are copied at once, since the sequence may keep them or reuse their memory.
        """
        try:
            values = self._name_values(self.values[index])
            return [self._make_cell(name, values[name]) for name in names]
        except OSError as error:
            if not is_file_error(error):
                raise
            raise RowError(row, f"it cannot be read ({type(error).__name__}: {error})") from error
        except FileChanged:
            raise
        except DataError as error:
            raise RowError(row, str(error)) from error.__cause__

    def _make_cell(self, name: str, value: Any) -> _Cell:
        holds_dicts = self._first_row[name] == DICTS if self._first_row else is_dicts(value)
        if holds_dicts:
            return _Cell(copy_value(value), None)
        try:
            sample = as_sample(value)
        except TypeError as error:
            raise DataError(f"{name!r} cannot be used: {error}") from None
        if isinstance(sample, str | bytes):
            return _Cell(sample, None)
        if sample.ndim != 3:
            return _Cell(sample.copy(), None)
        first = self._first_row.get(name) or Spec(
            sample.dtype, sample.shape, self._stated_layout or infer_layout(value)
        )
        check_layout(value, first, stated=bool(self._stated_layout))
        return _Cell(sample.copy(), first.layout)

    def _name_values(self, item: Any) -> Mapping[str, Any]:
        """Return an item of the sequence as a mapping from each column's name to its value."""
        if isinstance(item, Mapping):
            if missing := [name for name in self._names if name not in item]:
                raise DataError(
                    f"it has no {format_list(missing)}. Pass some of {format_list(item)} as columns"
                )
            return item
        has_several = isinstance(item, tuple) or (isinstance(item, list) and len(self._names) > 1)
        values = item if has_several else [item]
        if len(values) != len(self._names):
            raise DataError(
                f"it has {len(values)} value(s), but columns names {len(self._names)}: "
                f"{format_list(self._names)}. Give columns one name for each"
            )
        return dict(zip(self._names, values, strict=True))

    def _has_dict_rows(self, name: str) -> bool:
        """Whether a column that begins with an empty list, as for an image with no objects, goes on to hold dicts."""
        for index in range(min(self._length, _MAX_ROWS_PROBED)):
            with contextlib.suppress(OSError, DataError):
                if not is_empty_list(value := self._name_values(self.values[index])[name]):
                    return is_dicts(value)
        return False

    def _read_first_row(self) -> list[_Cell]:
        """Read the first row, skipping a few whose files cannot be read."""
        indices = range(min(self._length, _MAX_ROWS_PROBED))
        for index in indices:
            try:
                return self.read_cells(index, self._names, index)
            except RowError as error:
                if index == indices[-1] or not isinstance(error.__cause__, OSError):
                    raise DataError(f"{self.title}: sample {index}: {error}") from error.__cause__
            except Exception as error:
                error.add_note(f"In {self.title}[{index}], on sample {index}")
                raise
        raise DataError(f"The {self.title} has no rows, so its columns cannot be learned")


@dataclass(frozen=True)
class _SequenceReader:
    """Reads all the wanted columns together, so that the sequence is indexed only once for each sample."""

    table: _SequenceTable
    names: Sequence[str]

    def explain(self) -> list[str]:
        return [f"python: {self.table.title}[index] gives {', '.join(self.names)}"] if self.names else []

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        if not self.names:
            return {}
        rows = []
        with context.timer(self.explain()[0], holds_gil=True), context.error_context(), running_user_code():
            for row, index in enumerate(context.indices.tolist()):
                try:
                    rows.append(self.table.read_cells(index, self.names, row))
                except RowError:
                    raise
                except Exception as error:
                    error.add_note(f"In {self.table.title}[{index}], on {context.name(row)}")
                    raise
        with context.timer("stack"):
            columns = zip(self.names, zip(*rows, strict=True), strict=True)
            return {name: self._make_column(name, cells, context) for name, cells in columns}

    def _make_column(self, name: str, cells: Sequence[_Cell], context: BatchContext) -> Column:
        """Check the cells, and stack them if their shapes allow, so that later steps run no Python for each row."""
        expected = self.table.columns[name]
        values: list[Any] = [cell.value for cell in cells]
        if expected == DICTS:
            return Column(values, owned=True)
        row_by_form = {
            ((value.dtype, value.shape, layout) if isinstance(value, np.ndarray) else type(value)): row
            for row, (value, layout) in enumerate(cells)
        }
        for row in row_by_form.values():
            if loosen_spec(actual := cells[row].spec) != expected:
                raise DataError(
                    f"{name!r} of {context.name(row)} is {actual}, but that of the first row was {expected}. "
                    f"Make {self.table.title} give one dtype and number of axes for every sample"
                )
        if len(row_by_form) > 1 or is_text(expected):
            return Column(values, expected.layout, owned=True)
        out = context.buffers.empty((len(values), *values[0].shape), expected.dtype)
        return Column(np.stack(values, out=out), expected.layout, owned=True)
