"""How columns map to MindRecord's fields, which have six types and at most one varying axis."""

import importlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from feedline.core.errors import DataError
from feedline.core.spec import Layout, Spec, guess_layout, is_text

Count = Annotated[int, pydantic.Field(ge=0, lt=2**48)]
Name = Annotated[str, pydantic.Field(pattern="^[0-9A-Za-z_]+$")]
Type = Literal["int32", "int64", "float32", "float64", "string", "bytes"]

_NUMBERS: tuple[Type, ...] = ("int32", "int64", "float32", "float64")
_MOST_AXES = 32


class Model(pydantic.BaseModel, strict=True, frozen=True, defer_build=True):
    """A part of the header's JSON."""


class Field(Model, frozen=True):
    type: Type
    shape: tuple[Count | Literal[-1], ...] | None = pydantic.Field(None, max_length=_MOST_AXES)

    @property
    def is_blob(self) -> bool:
        return self.type == "bytes" or self.shape is not None

    def __str__(self) -> str:
        return self.type if self.shape is None else f"{self.type} {list(self.shape)}"


class Stored(Model, frozen=True):
    """A column as it went in, and where it lies."""

    name: str
    dtype: Annotated[str, pydantic.Field(pattern="^[a-z]{1,12}[0-9]{0,4}$")]
    shape: tuple[Count | None, ...] = pydantic.Field(max_length=_MOST_AXES)
    layout: Layout | None
    field: Name
    shape_field: Name | None = None
    """Holds each row's shape, where the number of elements does not give it."""

    @cached_property
    def spec(self) -> Spec:
        if self.dtype == "bfloat16":
            importlib.import_module("ml_dtypes")  # which teaches NumPy the name
        return Spec(self.dtype, self.shape, self.layout)


@dataclass(frozen=True)
class Schema:
    fields: Mapping[str, Field]
    columns: tuple[Stored, ...]

    @classmethod
    def of_columns(cls, specs: Mapping[str, Spec]) -> "Schema":
        """For writing."""
        taken, columns = set(specs), []
        fields: dict[str, Any] = {}
        for name, spec in specs.items():
            legal = re.sub("[^0-9A-Za-z_]", "_", name) or "_"
            field = name if legal == name else _unused(legal, taken)
            shape_field = None if _count_gives_shape(spec) else _unused(f"{field}_shape", taken)
            columns.append(_stored(name, spec, field, shape_field))
            fields |= _fields_for(columns[-1])
        return cls(fields, tuple(columns))

    @classmethod
    def of_fields(cls, fields: Mapping[str, Field], columns: tuple[Stored, ...] | None) -> "Schema":
        """For reading. Only our own files describe their columns."""
        if columns is None:
            return cls(
                fields, tuple(_stored(name, _spec_of(name, fields[name]), name) for name in sorted(fields))
            )
        try:
            wanted = {name: field for column in columns for name, field in _fields_for(column).items()}
        except (TypeError, ValueError) as error:
            raise DataError(f"its header is damaged: {error}") from error
        whole = all(column.shape_field or _count_gives_shape(column.spec) for column in columns)
        if wanted != fields or not whole or len({column.name for column in columns}) < len(columns):
            raise DataError("its header is damaged: the columns do not match the fields")
        return cls(fields, columns)

    @cached_property
    def blob_fields(self) -> list[str]:
        return sorted(name for name, field in self.fields.items() if field.is_blob)

    def __str__(self) -> str:
        return ", ".join(f"{column.name}: {column.spec}" for column in self.columns)


def _stored(name: str, spec: Spec, field: str, shape_field: str | None = None) -> Stored:
    shape = tuple(None if length is None else int(length) for length in spec.shape)
    return Stored(
        name=name,
        dtype=spec.dtype.name,
        shape=shape,
        layout=spec.layout,
        field=field,
        shape_field=shape_field,
    )


def _spec_of(name: str, field: Field) -> Spec:
    shape = [None if length == -1 else length for length in field.shape or ()]
    layout = guess_layout([2**31 if length is None else length for length in shape])
    spec = Spec({"string": "str"}.get(field.type, field.type), shape, layout)
    if not _count_gives_shape(spec):
        raise DataError(f"its header is damaged: the field {name!r} cannot be {field}")
    return spec


def _fields_for(column: Stored) -> dict[str, Field]:
    spec, kind = column.spec, _type_for(column.spec)
    shape = tuple(-1 if length is None else length for length in spec.shape)
    if column.shape_field:
        return {
            column.field: Field(type=kind, shape=None if kind == "bytes" else (-1,)),
            column.shape_field: Field(type="int64", shape=(len(shape),)),
        }
    return {column.field: Field(type=kind, shape=shape if shape and kind != "bytes" else None)}


def _type_for(spec: Spec) -> Type:
    dtype: np.dtype[Any] = spec.dtype
    if spec == Spec(str):
        return "string"
    if is_text(spec) or dtype.kind == "c" or (dtype == np.uint8 and spec.shape):
        return "bytes"
    if dtype == np.uint64:
        return "int64"  # the same bits
    for kind in _NUMBERS:
        if np.can_cast(dtype, kind):
            return kind
    raise TypeError(f"MindRecord cannot hold {dtype}. Convert the column with T.TypeCast")


def _count_gives_shape(spec: Spec) -> bool:
    return not spec.shape or (spec.shape.count(None) <= 1 and 0 not in spec.shape and not is_text(spec))


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name
