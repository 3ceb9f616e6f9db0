"""A table of arrays and lists that the user holds in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.batch.column import Column, Values
from feedline.batch.lazy import Gather, Stack
from feedline.batch.user_values import MAX_COLOR_CHANNELS, as_rows, has_dict_rows, is_pil
from feedline.core.errors import DataError
from feedline.core.spec import DICTS, Array, Layout, Spec, guess_layout, unify_specs
from feedline.engine.source import RowGetter, Table

_ROWS_DESCRIBED = 16


class ArraysTable(Table):
    """Columns that are each a NumPy array, a list, or an array on disk such as h5py's."""

    title = "arrays"
    values: Mapping[str, Any]

    def __init__(self, columns: Mapping[str, Any], layout: Layout | None = None) -> None:
        self.values = {name: _convert_column(name, values) for name, values in columns.items()}
        self.columns = {
            name: (_infer_list_spec if isinstance(values, list) else _infer_array_spec)(name, values, layout)
            for name, values in self.values.items()
        }
        self._stacks = {
            name: Stack([rows]) for name, rows in self.values.items() if isinstance(rows, np.ndarray)
        }
        lengths = {name: len(values) for name, values in self.values.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"Every column needs the same number of rows, but they have {lengths}")

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    def __getstate__(self) -> dict[str, Any]:
        """Load the arrays on disk, since an open file cannot be sent to a worker process."""
        return vars(self) | {"values": {name: load_if_lazy(values) for name, values in self.values.items()}}

    def describe_rows(self) -> object:
        """Return the length and a few rows of the widest column, since arrays have no file names to go by."""
        rows = np.linspace(0, len(self) - 1, min(len(self), _ROWS_DESCRIBED), dtype=int).tolist()
        columns = [
            [values[row] for row in rows]
            for name, values in self.values.items()
            if self.columns[name] != DICTS
        ]
        widest = max(columns, key=lambda cells: sum(np.asarray(cell).nbytes for cell in cells), default=None)
        return len(self), widest

    def identity(self) -> str:
        return "arrays"

    def make_row_getter(self, name: str) -> RowGetter | None:
        stack = self._stacks.get(name)
        return stack.parts[0].__getitem__ if stack and stack.dtype.isnative else None

    def read(self, name: str, indices: Array) -> Values:
        if name in self._stacks:
            return Gather(self._stacks[name], indices)
        values = self.values[name]
        if not getattr(values, "id", True):  # h5py's is false once the file is closed
            raise DataError(f"The file of the column {name!r} is closed. Keep it open, or pass its array[:]")
        rows = [values[index] for index in indices.tolist()]
        return rows if isinstance(values, list) else np.array(rows, self.columns[name].dtype)


def load_if_lazy(values: Any) -> Any:
    """Read the whole of an array that is on disk. Return any other column as it is."""
    return np.asarray(values) if _is_lazy(values) else values


def _is_lazy(values: Any) -> bool:
    """Whether converting this array of arrays would read it whole, as with those of h5py, Zarr and Dask."""
    is_in_memory = any(hasattr(values, name) for name in ("__array_interface__", "__dlpack__", "columns"))
    dtype = getattr(values, "dtype", None)
    is_numeric = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
    return is_numeric and not is_in_memory and len(getattr(values, "shape", ())) > 1


def _convert_column(name: str, values: Any) -> Any:
    if _is_lazy(values):
        return values
    if isinstance(values, str | bytes | Mapping) or is_pil(values) or not hasattr(values, "__len__"):
        raise TypeError(f"The column {name!r} must be an array or a list with a value for each row")
    try:
        return as_rows(values)
    except TypeError as error:
        raise TypeError(f"The column {name!r} cannot be used: {error}") from None


def _infer_array_spec(name: str, array: Any, layout: Layout | None) -> Spec:
    shape = tuple(array.shape[1:])
    guess = guess_layout(shape)
    is_ambiguous = guess == "CHW" and shape[0] > MAX_COLOR_CHANNELS and shape[1] != shape[2]
    if name == "image" and is_ambiguous and not layout:
        raise DataError(
            f'Images of the shape {shape} could have their channels first or last. Pass layout="CHW" or "HWC"'
        )
    return Spec(array.dtype.newbyteorder("="), shape, (layout or guess) if guess else None)


def _infer_list_spec(name: str, rows: list[Any], layout: Layout | None) -> Spec:
    if has_dict_rows(rows):
        return DICTS
    column = Column(rows)
    spec = column.spec() if rows else Spec(str)
    for row in range(len(rows)):
        if not (covering := unify_specs(spec, column.spec(row))):
            raise DataError(f"The column {name!r} has {spec} in row 0, but {column.spec(row)} in row {row}")
        spec = covering
    layout = (layout or guess_layout(rows[0].shape)) if len(spec.shape) == 3 else None
    return Spec(spec.dtype, spec.shape, layout)
