"""Rows as Parquet, with the features by which Hugging Face's `datasets` knows images and classes."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.objects import counts_to_starts
from feedline.core.spec import is_text
from feedline.engine.columns import find_label_column, get_values
from feedline.engine.source import Source
from feedline.io.arrow import import_pyarrow
from feedline.ops.decoding import ENCODED
from feedline.sources.shards.notes import NAME, Notes
from feedline.tools.export import ShardFormat


@dataclass
class ParquetFormat(ShardFormat[Any, None]):
    """Each chunk is an Arrow table, and becomes a row group."""

    notes: Notes
    names: Sequence[str] = ()

    @classmethod
    def from_sample(cls, notes: Notes, sample: Source) -> "ParquetFormat":
        return cls(notes)

    def encode(self, columns: dict[str, Column], context: BatchContext) -> Any:
        arrow = import_pyarrow()

        def join_fields(fields: dict[str, Any]) -> Any:
            return arrow.StructArray.from_arrays([*fields.values()], [*fields])

        arrays = {name: self._make_array(name, get_values(column)) for name, column in columns.items()}
        return arrow.table(self._nest_objects(arrays, join_fields))

    def write(self, folder: Path, shard_id: int, chunks: Iterator[Any]) -> None:
        from pyarrow import parquet

        first, columns = next(chunks), self.notes.columns
        features = self._nest_objects({name: self._make_feature(name) for name in columns}, dict)
        metadata = {"huggingface": json.dumps({"info": {"features": features}}), NAME: self.notes.to_json()}
        # Image files are compressed already, and are no use in statistics or dictionaries.
        scalars = [name for name, column in columns.items() if not column.shape and column.spec != ENCODED]
        has_files = any(column.spec == ENCODED for column in columns.values())
        with parquet.ParquetWriter(
            folder / self.names[shard_id],
            first.schema.with_metadata(metadata),
            compression=dict.fromkeys(scalars, "snappy") if has_files else "snappy",
            use_dictionary=scalars,
            write_statistics=scalars,
        ) as writer:
            writer.write_table(first)
            for chunk in chunks:
                writer.write_table(chunk)

    def _is_image(self, name: str) -> bool:
        is_mask = any(target.name == name and target.encoded for target in self.notes.targets)
        decode = self.notes.columns[name].decode
        return is_mask or (decode is not None and decode.get("mode") != "raw")

    def _make_array(self, name: str, rows: Any) -> Any:
        """Convert a column's rows to an Arrow array, with a level of lists for each axis."""
        arrow, spec = import_pyarrow(), self.notes.columns[name].spec
        if is_text(spec) and not spec.shape:
            array = arrow.array(rows, arrow.binary() if spec == ENCODED else arrow.string())
            if not self._is_image(name):
                return array
            return arrow.StructArray.from_arrays(
                [array, arrow.nulls(len(rows), arrow.string())], ["bytes", "path"]
            )
        flat = rows.ravel() if isinstance(rows, np.ndarray) else np.concatenate([*map(np.ravel, rows)])
        array = arrow.array(flat, arrow.string() if is_text(spec) else arrow.from_numpy_dtype(spec.dtype))
        for axis, length in reversed([*enumerate(spec.shape)]):
            if length:
                array = arrow.FixedSizeListArray.from_arrays(array, length)
            else:
                lengths = np.repeat(
                    [row.shape[axis] for row in rows], [math.prod(row.shape[:axis]) for row in rows]
                )
                array = arrow.ListArray.from_arrays(
                    arrow.array(counts_to_starts(lengths), arrow.int32()), array
                )
        return array

    def _make_feature(self, name: str) -> dict[str, Any]:
        """Describe a column as `datasets` does."""
        if self._is_image(name):
            return {"_type": "Image"}
        spec, specs = (
            self.notes.columns[name].spec,
            {name: column.spec for name, column in self.notes.columns.items()},
        )
        labels = find_label_column(specs) or next((f"{name}.labels" for name in self._objects), None)
        feature: dict[str, Any] = {
            "_type": "Value",
            "dtype": {"U": "string", "S": "binary"}.get(spec.dtype.kind, spec.dtype.name),
        }
        classes = self.notes.classes
        if name == labels and spec.dtype == np.int64 and classes and len({*classes}) == len(classes):
            feature = {"_type": "ClassLabel", "names": classes}
        for length in reversed(spec.shape):
            feature = {"_type": "Sequence", "feature": feature, "length": length or -1}
        return feature

    @property
    def _objects(self) -> list[str]:
        return [target.name for target in self.notes.targets if target.kind == "Objects"]

    def _nest_objects(
        self, columns: dict[str, Any], join_fields: Callable[[dict[str, Any]], Any]
    ) -> dict[str, Any]:
        """Replace the columns of each target's objects, such as `objects.boxes`, by one that holds them all."""
        nested: dict[str, Any] = {}
        for name, value in columns.items():
            if owner := next((owner for owner in self._objects if name.startswith(f"{owner}.")), None):
                nested.setdefault(owner, {})[name.removeprefix(f"{owner}.")] = value
            else:
                nested[name] = value
        return nested | {name: join_fields(nested[name]) for name in self._objects}
