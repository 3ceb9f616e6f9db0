"""A source that converts columns into what is stored, such as pixels into PNG files."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from feedline.batch.column import Column, group_by_spec, merge_columns
from feedline.batch.context import BatchContext
from feedline.core.errors import renumber_errors
from feedline.core.spec import Spec
from feedline.engine.source import Options, Reader, Source, load_columns
from feedline.engine.wrappers import Wrapper
from feedline.io import encoders
from feedline.ops.decoding import Decode
from feedline.ops.fitting import read_sizes
from feedline.ops.image import as_hwc

Conversion: TypeAlias = (
    Literal["unchanged", "png", "jpeg", "mask png", "int32", "file name", "row number"] | Decode | Path
)
"""A `Decode` copies files, but makes a PNG of one that EXIF turns. Readers differ on that, which misplaces targets.

A `Path` is as "file name", but takes that folder off the names.
"""
Fields: TypeAlias = dict[str, tuple[str, Conversion]]
"""For each field to write, the column that it comes from and how that is converted."""

_CONVERTED_SPECS: dict[object, Spec] = {
    **dict.fromkeys(("png", "jpeg", "mask png"), Spec(bytes)),
    "int32": Spec(np.int32),
    "row number": Spec(np.int64),
}


class Converted(Wrapper):
    """A source whose columns are the fields to write."""

    def __init__(self, source: Source, fields: Fields) -> None:
        super().__init__(source)
        self._fields = fields
        self.columns = {
            name: _CONVERTED_SPECS.get(conversion, source.columns[column])
            for name, (column, conversion) in fields.items()
        }

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        fields = {name: self._fields[name] for name in names}
        columns = [*dict.fromkeys(column for column, _ in fields.values())]
        return _ConvertedReader(self.source.reader(columns, options), fields)


@dataclass(frozen=True)
class _ConvertedReader:
    inner: Reader
    fields: Mapping[str, tuple[str, Conversion]]

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        columns = load_columns(self.inner, context)
        with context.error_context():
            return {
                name: _convert(columns[column], conversion, context)
                for name, (column, conversion) in self.fields.items()
            }

    def explain(self) -> list[str]:
        return self.inner.explain()


def _convert(column: Column, conversion: Conversion, context: BatchContext) -> Column:
    values: Any = column.values
    match conversion:
        case "unchanged":
            return column
        case Decode():
            turned: dict[int, int] = {}
            read_sizes(column, replace(conversion, apply_exif=True), context.buffers, turned)
            files = [*values]
            for row in turned:
                pixels = conversion._decode_row(row, files[row], functools.partial(context.warn, row))
                (files[row],) = encoders.encode_pngs(pixels[None])
            return Column(files)
        case "row number":
            return Column(context.indices)
        case "mask png":
            return Column([*map(encoders.encode_mask, values)])
        case "int32":
            return Column(values.astype(np.int32))
        case Path():
            inside = [name.removeprefix(os.path.join(conversion, "")) for name in values]
            return _convert(Column(inside), "file name", context)
        case "file name":  # which need not be UTF-8, as the field must
            return Column([os.fsencode(name).decode(errors="backslashreplace") for name in values])
    encode = encoders.encode_pngs if conversion == "png" else encoders.encode_jpegs
    parts = []
    for rows, (spec,), (images,) in group_by_spec([column]):
        rows = np.arange(len(column)) if rows is None else rows
        with renumber_errors(rows):
            parts.append((rows, Column(encode(as_hwc(images, spec)))))
    return merge_columns(parts, context.buffers)
