"""A `datasets.Dataset`, of which only the Arrow table is kept."""

import functools
import hashlib
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from feedline.core.errors import FileChanged, listing
from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.dataset.splitting import checked_indices
from feedline.formats.watch import MapWatch
from feedline.sources.huggingface.formatting import check_format, shown_columns
from feedline.sources.huggingface.table import BatchesTable
from feedline.sources.shards.arrow_schemas import Schema
from feedline.sources.shards.shard import LocalShard


def from_huggingface(dataset: Any, *, columns: str | Sequence[str] | None = None) -> Dataset:
    """The rows of a Hugging Face `datasets.Dataset`, read from its Arrow data with no copy, and with images decoded.

    Args:
        dataset: One split, in memory or memory-mapped, with no transform set.
        columns: Only these. By default those that the dataset's format shows.
    """
    _check_kind(dataset)
    form = dataset.format
    check_format(form["type"], form["format_kwargs"])
    schema = Schema.of("the Hugging Face dataset", dataset.features.arrow_schema)
    if columns is None and not form["output_all_columns"]:
        columns = shown_columns(schema, form["columns"])
    table = _HuggingFaceTable(dataset, schema, columns)
    images = [name for name in table.image_columns() if table.feature(name).get("decode", True)]
    pipeline, rows = table.decoded(images), None
    if dataset._indices is not None:  # what select, shuffle and filter leave, and no public name gives
        rows = checked_indices(dataset._indices.column(0).to_numpy(), len(table))
        pipeline = pipeline.selected(rows)
    call = "from_huggingface", {"table": table, "rows": rows}
    return dataset_of(pipeline, classes=table.classes, call=call)


def _check_kind(dataset: object) -> None:
    library = sys.modules.get("datasets")
    if isinstance(dataset, getattr(library, "Dataset", ())):
        return
    if isinstance(
        dataset, tuple(getattr(library, name, ()) for name in ("IterableDataset", "IterableDatasetDict"))
    ):
        remedy = "Rows are read by number, so load it without streaming=True, or give fl.open its shards' URL"
    elif isinstance(dataset, Mapping) and isinstance(dataset, getattr(library, "DatasetDict", ())):
        remedy = f"Choose one of {listing(dataset)}, as in dataset[{next(iter(dataset), 'train')!r}]"
    else:
        remedy = "Get one from datasets.load_dataset(name, split=...). For files, use fl.open"
    raise TypeError(f"from_huggingface takes a datasets.Dataset, not {type(dataset).__name__}. {remedy}")


class _HuggingFaceTable(BatchesTable):
    title = "Hugging Face dataset"
    shards: Sequence[LocalShard]

    def __init__(self, dataset: Any, schema: Schema, columns: str | Sequence[str] | None) -> None:
        files = dict.fromkeys(sys.modules["datasets"].table.list_table_cache_files(dataset.data))
        # The library's table pickles as its files' paths. One in memory would pickle its rows twice.
        self._data = dataset.data if files else dataset.data.table
        self._schema = schema
        super().__init__(
            [LocalShard(Path(file).absolute()) for file in files if os.path.exists(file)], columns
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for shard in self.shards:  # they have just been mapped anew
            if shard.version.now() != shard.version:
                raise FileChanged(shard.name)

    def describe_rows(self) -> object:
        return len(self)  # its files are named by hashes, which change with every `map`

    def identity(self) -> str:
        """The library's own fingerprint stays the same when a function that it mapped reads other files."""
        digest = hashlib.blake2b(super().identity().encode(), digest_size=16)
        pickle.Pickler(SimpleNamespace(write=digest.update), protocol=5).dump(self._data)
        return digest.hexdigest()

    @property
    def _schemas(self) -> list[Schema]:
        return [self._schema]

    @functools.cached_property
    def _batches(self) -> list[list[Any]]:
        return [[batch for batch in self._data.to_batches() if len(batch)]]

    def _check_files(self, indices: Array) -> None:
        """Any of them may hold any row."""
        if self.shards:
            self._watch.check(np.arange(len(self.shards)))

    @functools.cached_property
    def _watch(self) -> MapWatch:
        return MapWatch([shard.version for shard in self.shards], np.arange(len(self.shards) + 1))
