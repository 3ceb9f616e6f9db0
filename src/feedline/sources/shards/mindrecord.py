"""`fl.mindrecord`: MindRecord files, read without MindSpore."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, Values, merge_columns
from feedline.batch.lazy import ByteRanges
from feedline.core import checks
from feedline.core.errors import DataError, renumber_errors, suggest_name
from feedline.core.spec import Array
from feedline.engine.columns import add_decoding
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.pipeline import Pipeline
from feedline.io.codecs import DecodeOptions, read_size
from feedline.io.mindrecord import RecordReader, ShardMaps, guess_blob_offsets
from feedline.ops.decoding import ENCODED
from feedline.sources.names import check_split
from feedline.sources.paths import Missing, name_file_in_errors
from feedline.sources.shards.mindrecord_search import MindRecordFile, find_files
from feedline.sources.shards.notes import list_stored_columns, restore_targets
from feedline.sources.shards.search import Paths, record_arguments
from feedline.sources.shards.shard import LocalShard
from feedline.sources.shards.table import ShardTable

_CONVERTER_DESCRIPTIONS = {"img_train", "img_test", "mnist_schema"}  # of MindSpore's, for CIFAR and MNIST
_ROWS_SNIFFED = 8


def mindrecord(
    path_or_paths: Paths,
    *,
    columns: str | Sequence[str] | None = None,
    split: str | None = None,
    decode: bool = False,
    missing: Missing = "error",
) -> Dataset:
    """Open MindRecord files, with their columns as stored. An image is its file's bytes, unless `decode` is set.

    Args:
        path_or_paths: A file, which brings the shards that it lists; a folder or glob; or a list of exactly
            the files to read. Any may be an fsspec URL.
        columns: The name or names of the stored columns to read. By default all.
        split: "train", "val", "test" or "all", chosen by the files' names. Without it, a folder must hold only
            one split.
        decode: Whether to decode the columns of images as RGB, and name a sole one `image`, as `fl.open` does.
        missing: "error" or "skip", for the shards that a numbering or a list shows to be absent.
    """
    call = "mindrecord", record_arguments(path_or_paths, columns, split, decode, missing)
    files = find_files(path_or_paths, check_split(split), missing)
    shard, header = files[0]
    with name_file_in_errors(shard.name):
        stored = (
            None
            if columns is None
            else list_stored_columns(checks.require_names("columns", columns), header.targets)
        )
    table = MindRecordTable(files, stored)
    pipeline = _decode_images(table, {note.name for note in header.targets}) if decode else Pipeline(table)
    with name_file_in_errors(shard.name):
        pipeline, targets = restore_targets(pipeline, header.targets)
    return make_dataset(
        pipeline, classes=header.classes, category_ids=header.category_ids, call=call, attached=targets
    )


class MindRecordTable(ShardTable):
    """MindRecord shards as a table of the columns `names`, or of all their columns."""

    def __init__(self, files: Sequence[MindRecordFile], names: Sequence[str] | None) -> None:
        super().__init__([file.shard for file in files], [[file.header.rows] for file in files])
        shard, header = files[0]
        self._stored = {column.name: column for column in header.schema.columns}
        for name in names or ():
            if name not in self._stored:
                problem = f"{shard.name} has no column {name!r}"
                raise ValueError(f"columns: {problem}. {suggest_name(name, self._stored)}")
        self.columns = {name: self._stored[name].spec for name in names or self._stored}
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        self.title = f"MindRecord {shard.file_name}{more}"
        self.description = header.description
        self._headers = [replace(file.header, schema=header.schema, classes=None) for file in files]

    def read(self, name: str, indices: Array) -> Values:
        if not self.is_remote:
            maps = self._maps
            self._watch.check(indices)
            return self._records.read(self._stored[name], indices, maps)
        shard_ids, parts = self.find_shard_ids(indices), []
        for shard_id in np.unique(shard_ids).tolist():
            positions = np.flatnonzero(shard_ids == shard_id)
            with renumber_errors(positions):
                parts.append((positions, self._copy_rows(name, shard_id, indices[positions])))
        return merge_columns(parts, Buffers()).values

    def origin(self, index: int) -> str:
        return self.shards[self.find_shard_id(index)].name

    def holds_images(self, name: str) -> bool:
        """Whether any of a column's first rows is an image file."""
        if self.columns[name] != ENCODED:
            return False
        for index in range(min(len(self), _ROWS_SNIFFED)):
            with contextlib.suppress(DataError):
                contents = self.read(name, np.array([index]))
                assert isinstance(contents, ByteRanges | list)
                return bool(read_size(contents[0], DecodeOptions()))
        return False

    @cached_property
    def _records(self) -> RecordReader:
        records = RecordReader(self._headers)
        offsets_by_shard = np.split(records.blob_offsets, self.shard_starts[1:-1])
        for shard, header, offsets in zip(self.shards, self._headers, offsets_by_shard, strict=True):
            if isinstance(shard, LocalShard):
                guess_blob_offsets(shard.path, header, offsets)
        return records

    @cached_property
    def _maps(self) -> ShardMaps:
        return self._records.collect_maps(
            {shard_id: shard.content() for shard_id, shard in enumerate(self.shards)}
        )

    def _copy_rows(self, name: str, shard_id: int, indices: Array) -> Column:
        """Copy rows of one shard, holding on to nothing that the cache of remote shards may want to free."""
        maps = self._records.collect_maps({shard_id: self.shards[shard_id].content()})
        self._watch.check(indices)
        return Column(self._records.read(self._stored[name], indices, maps)).load(Buffers())


def _decode_images(table: MindRecordTable, targets: set[str]) -> Pipeline:
    """Decode the columns of encoded images that are not targets, and name a sole one `image`."""
    pipeline = Pipeline(table)
    images = [name for name in table.columns if name not in targets and table.holds_images(name)]
    for name in images:
        pipeline = add_decoding(pipeline, name)
    is_converted = table.description in _CONVERTER_DESCRIPTIONS
    if is_converted and "data" in table.columns and table.columns["data"].layout:
        images.append("data")  # it is stored as raw pixels
    if len(images) == 1 and "image" not in table.columns:
        slots = {"image" if name in images else name: slot for name, slot in pipeline.slots.items()}
        if is_converted:  # MindSpore's scripts know the column as `data`
            slots[images[0]] = slots["image"]
        pipeline = Pipeline(table, pipeline.nodes, slots)
    return pipeline
