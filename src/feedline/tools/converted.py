"""A source whose columns are those of another in the forms that a converter stores."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from feedline.batch.column import Column, dense_groups, merge
from feedline.batch.samples import Samples
from feedline.core.errors import RowError
from feedline.core.spec import Spec
from feedline.formats.images import encoders
from feedline.plan.source import Options, Reader, Source
from feedline.steps.step import Step

Form: TypeAlias = Literal["as it is", "png", "jpeg", "int32", "file name", "row number"]

_SPECS = {"png": Spec(bytes), "jpeg": Spec(bytes), "int32": Spec(np.int32), "row number": Spec(np.int64)}


class Converted(Source):
    """`fields` gives for each new column an old one, and its form."""

    def __init__(self, source: Source, fields: Mapping[str, tuple[str, Form]]) -> None:
        self._source, self._fields = source, fields
        self.columns = {name: _SPECS.get(form, source.columns[old]) for name, (old, form) in fields.items()}

    def __len__(self) -> int:
        return len(self._source)

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        fields = {name: self._fields[name] for name in names}
        return _Reader(
            self._source.reader([*dict.fromkeys(old for old, _ in fields.values())], options), fields
        )

    def origin(self, index: int) -> str | None:
        return self._source.origin(index)

    @property
    def runs_python(self) -> bool:
        return self._source.runs_python

    def recipe(self) -> object:
        return "converted", self._source.recipe(), tuple(self._fields.items())

    def random_step(self) -> Step | None:
        return self._source.random_step()


@dataclass(frozen=True)
class _Reader:
    inner: Reader
    fields: Mapping[str, tuple[str, Form]]

    def __call__(self, samples: Samples) -> dict[str, Column]:
        with samples.blaming():
            read = {name: column.loaded(samples.buffers) for name, column in self.inner(samples).items()}
            return {name: _in_form(read[old], form, samples) for name, (old, form) in self.fields.items()}

    def explain(self) -> list[str]:
        return self.inner.explain()


def _in_form(column: Column, form: Form, samples: Samples) -> Column:
    values: Any = column.values
    match form:
        case "as it is":
            return column
        case "row number":
            return Column(samples.indices)
        case "int32":
            return Column(values.astype(np.int32))
        case "file name":  # which need not be UTF-8, as the field must
            return Column([os.fsencode(name).decode(errors="backslashreplace") for name in values])
    pieces = []
    for rows, (spec,), (images,) in dense_groups([column]):
        rows = np.arange(len(column)) if rows is None else rows
        try:
            encoder = encoders.pngs if form == "png" else encoders.jpegs
            pieces.append(
                (rows, Column(encoder(np.moveaxis(images, 1, 3) if spec.layout == "CHW" else images)))
            )
        except RowError as error:
            raise RowError(rows[error.row], error.problem) from None
    return merge(pieces, samples.buffers)
