"""A table of arrays and lists that the user holds in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline.batch.column import Column, Values
from feedline.batch.lazy import Gather, Stack
from feedline.batch.user_values import as_sample, is_dicts, is_empty_list, is_pil
from feedline.core.errors import DataError
from feedline.core.spec import DICTS, Array, Layout, Spec, either, guess_layout
from feedline.engine.source import Table

_ROWS_DESCRIBED = 16


class ArraysTable(Table):
    title = "arrays"
    values: Mapping[str, Any]

    def __init__(self, columns: Mapping[str, Any], layout: Layout | None = None) -> None:
        self.values = {name: _rows(name, given) for name, given in columns.items()}
        self.columns = {name: _spec(name, values, layout) for name, values in self.values.items()}
        self._stacks = {
            name: Stack([rows]) for name, rows in self.values.items() if isinstance(rows, np.ndarray)
        }
        lengths = {name: len(values) for name, values in self.values.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"Every column needs the same number of rows, but they have {lengths}")

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    def __getstate__(self) -> dict[str, Any]:
        """An open file cannot be sent to a worker process, so its array is."""
        return vars(self) | {"values": {name: in_memory(values) for name, values in self.values.items()}}

    def describe_rows(self) -> object:
        """Arrays have no names to go by, so this is a few rows of the widest column."""
        rows = np.linspace(0, len(self) - 1, min(len(self), _ROWS_DESCRIBED), dtype=int).tolist()
        columns = [
            [values[row] for row in rows]
            for name, values in self.values.items()
            if self.columns[name] != DICTS
        ]
        return len(self), max(
            columns, key=lambda cells: sum(np.asarray(cell).nbytes for cell in cells), default=None
        )

    def identity(self) -> str:
        return "arrays"

    def read(self, name: str, indices: Array) -> Values:
        if name in self._stacks:
            return Gather(self._stacks[name], indices)
        if not isinstance(self.values[name], list) and not getattr(
            self.values[name], "id", True
        ):  # h5py's, when closed
            raise DataError(f"The file of the column {name!r} is closed. Keep it open, or pass its array[:]")
        rows = [self.values[name][index] for index in indices.tolist()]
        return rows if isinstance(self.values[name], list) else np.array(rows, self.columns[name].dtype)


def _is_lazy(given: Any) -> bool:
    """Whether it is an array of arrays that would be read whole to convert it, as one of h5py, Zarr or Dask is."""
    is_in_memory = any(hasattr(given, name) for name in ("__array_interface__", "__dlpack__", "columns"))
    is_numbers = isinstance(dtype := getattr(given, "dtype", None), np.dtype) and dtype.kind in "biuf"
    return is_numbers and not is_in_memory and len(getattr(given, "shape", ())) > 1


def in_memory(given: Any) -> Any:
    return np.asarray(given) if _is_lazy(given) else given


def _rows(name: str, given: Any) -> Any:
    """An array of numbers, or a list of text, bytes, dicts or arrays of several shapes."""
    if _is_lazy(given):
        return given
    if isinstance(given, str | bytes | Mapping) or is_pil(given) or not hasattr(given, "__len__"):
        raise TypeError(f"The column {name!r} must be an array or a list with a value for each row")
    try:
        if hasattr(given, "shape"):
            values = given.numpy(force=True) if hasattr(given, "detach") else np.asarray(given)
            if not values.ndim:
                raise TypeError("it is one value, not one for each row")
            if values.dtype.kind not in "OSUT":
                return np.asarray(as_sample(values))
            given = values
        elif {*map(type, given)} <= {int, float, bool}:
            return np.asarray(as_sample(list(given)))
        if _holds_dicts(given):
            return list(given)
        rows = [as_sample(row) for row in given]
    except TypeError as error:
        raise TypeError(f"The column {name!r} cannot be used: {error}") from None
    kinds = {(row.dtype, row.shape) if isinstance(row, np.ndarray) else None for row in rows}
    first = next(iter(kinds), None)
    return np.stack(rows) if len(kinds) == 1 and first and first[0].kind not in "SU" else rows


def _holds_dicts(rows: Any) -> bool:
    return is_dicts(next((row for row in rows if not is_empty_list(row)), None))


def _spec(name: str, values: Any, layout: Layout | None) -> Spec:
    if not isinstance(values, list):
        shape = tuple(values.shape[1:])
        if (
            name == "image"
            and not layout
            and guess_layout(shape) == "CHW"
            and shape[0] > 4
            and shape[1] != shape[2]
        ):
            raise DataError(
                f'Images of the shape {shape} could have their channels first or last. Pass layout="CHW" or "HWC"'
            )
        return Spec(
            values.dtype.newbyteorder("="), shape, guess_layout(shape) and (layout or guess_layout(shape))
        )
    if _holds_dicts(values):
        return DICTS
    column = Column(values)
    spec = column.spec() if values else Spec(str)
    for row in range(len(values)):
        if not (covering := either(spec, column.spec(row))):
            raise DataError(f"The column {name!r} has {spec} in row 0, but {column.spec(row)} in row {row}")
        spec = covering
    return Spec(
        spec.dtype, spec.shape, (layout or guess_layout(values[0].shape)) if len(spec.shape) == 3 else None
    )
