"""MindRecord files, read without MindSpore."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, Values, merge
from feedline.batch.deferred import Spans
from feedline.core import checks
from feedline.core.errors import DataError, renumbering, suggestion
from feedline.core.spec import Array, Spec
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.dataset.decoding import with_decoding
from feedline.formats.images.codecs import Decoding, size_of
from feedline.formats.mindrecord.header import is_encrypted, starts_like
from feedline.formats.mindrecord.index import guess_blob_offsets, index_path
from feedline.formats.mindrecord.reading import Maps, Records
from feedline.plan.pipeline import Pipeline
from feedline.sources.missing import Missing
from feedline.sources.names import check_split
from feedline.sources.paths import naming
from feedline.sources.shards import search
from feedline.sources.shards.mindrecord_search import FIRST_NUMBERS, USUAL_NAME, Part, find
from feedline.sources.shards.mindrecord_targets import declared, stored_names
from feedline.sources.shards.search import Paths
from feedline.sources.shards.shard import LocalShard
from feedline.sources.shards.table import ShardTable
from feedline.sources.tree import search as search_folder

_CONVERTERS = {"img_train", "img_test", "mnist_schema"}  # how MindSpore's describe their schemas
_FILES_SNIFFED, _ROWS_SNIFFED = 64, 8


def mindrecord(
    path_or_paths: Paths,
    *,
    columns: str | Sequence[str] | None = None,
    split: str | None = None,
    decode: bool = False,
    missing: Missing = "error",
) -> Dataset:
    """MindRecord files, with their columns as stored. An image is its file's bytes, unless `decode` is set.

    Args:
        path_or_paths: A file, which brings the shards that it lists; a folder or glob; or a list of exactly
            the files to read. Any may be an fsspec URL.
        columns: The stored columns to read. By default all.
        split: "train", "val", "test" or "all", by the files' names. Without one, a folder must hold only one.
        decode: Decode the columns of images as RGB, and name a sole one `image`, as `fl.open` does.
        missing: "skip" goes on without the shards that a numbering or a list shows to be absent.
    """
    call = "mindrecord", search.record_arguments(path_or_paths, columns, split, decode, missing)
    parts = find(path_or_paths, check_split(split), missing)
    shard, header = parts[0]
    with naming(shard.name):
        stored = None if columns is None else stored_names(checks.names("columns", columns), header.targets)
    table = MindRecordTable(parts, stored)
    pipeline = (
        _decode_images(table, {target.name for target in header.targets}) if decode else Pipeline(table)
    )
    with naming(shard.name):
        pipeline, followers = declared(pipeline, header.targets)
    return dataset_of(
        pipeline, classes=header.classes, category_ids=header.category_ids, call=call, tied=followers
    )


def is_stem_of_shards(path: Path) -> bool:
    """The path that was given to a writer of several shards names no file."""
    firsts = (Path(f"{path}{zeros}") for zeros in FIRST_NUMBERS)
    return not path.exists() and any(first.is_file() and _is_shard(first) for first in firsts)


def recognises(path: Path) -> bool:
    if not path.is_dir():
        return is_stem_of_shards(path) or (path.is_file() and _is_shard(path))
    files = [file for level in search_folder(path) for file in level]
    named = (file for file in files if ".mindrecord" in file.name.lower())
    return any(map(_is_shard, chain(islice(named, _FILES_SNIFFED), files[:_FILES_SNIFFED])))


def _decode_images(table: "MindRecordTable", targets: set[str]) -> Pipeline:
    """Decode the columns of encoded images that are no targets, and name a sole one `image`."""
    pipeline = Pipeline(table)
    images = [name for name in table.columns if name not in targets and table.holds_images(name)]
    for name in images:
        pipeline = with_decoding(pipeline, name)
    if table.description in _CONVERTERS and "data" in table.columns and table.columns["data"].layout:
        images.append("data")  # converted to raw pixels
    if len(images) == 1 and "image" not in table.columns:
        slots = {"image" if name in images else name: slot for name, slot in pipeline.slots.items()}
        if table.description in _CONVERTERS:  # scripts for these know the column as `data`
            slots[images[0]] = slots["image"]
        pipeline = Pipeline(table, pipeline.nodes, slots)
    return pipeline


def _is_shard(path: Path) -> bool:
    """Or one that is too damaged to tell, so that it is this reader that says what is wrong."""
    shard = LocalShard(path)
    with contextlib.suppress(PermissionError):
        if starts_like(shard.head()) or (is_encrypted(shard.read, shard.size) and path.suffix != ".db"):
            return True
    return bool(USUAL_NAME.search(path.name)) and index_path(path).is_file()


class MindRecordTable(ShardTable):
    def __init__(self, parts: Sequence[Part], names: Sequence[str] | None) -> None:
        super().__init__([part.shard for part in parts], [[part.header.rows] for part in parts])
        schema = parts[0].header.schema
        self._stored = {column.name: column for column in schema.columns}
        for name in names or ():
            if name not in self._stored:
                problem = f"{parts[0].shard.name} has no column {name!r}"
                raise ValueError(f"columns: {problem}. {suggestion(name, self._stored)}")
        self.columns = {name: self._stored[name].spec for name in names or self._stored}
        others = f" and {len(parts) - 1} more" if parts[1:] else ""
        self.title = f"MindRecord {parts[0].shard.file_name}{others}"
        self.description = parts[0].header.description
        self._headers = [replace(part.header, schema=schema, classes=None) for part in parts]

    def read(self, name: str, indices: Array) -> Values:
        if not self.is_remote:
            maps = self._maps
            self._watch.check(indices)
            return self._records.read(self._stored[name], indices, maps)
        owners = self.owners(indices)
        groups = [(owner, np.flatnonzero(owners == owner)) for owner in np.unique(owners).tolist()]
        pieces = [(rows, self._copied(name, owner, indices, rows)) for owner, rows in groups]
        return merge(pieces, Buffers()).values

    def origin(self, index: int) -> str:
        return self.shards[self.owner(index)].name

    def identity(self) -> str:
        return "\n".join(["mindrecord", *(shard.stamp for shard in self.shards)])

    def holds_images(self, name: str) -> bool:
        """Whether any of the first rows is an image file."""
        if self.columns[name] != Spec(bytes):
            return False
        for index in range(min(len(self), _ROWS_SNIFFED)):
            with contextlib.suppress(DataError):
                contents = self.read(name, np.array([index]))
                assert isinstance(contents, Spans | list)
                return bool(size_of(contents[0], Decoding()))
        return False

    @cached_property
    def _records(self) -> Records:
        records = Records(self._headers)
        offsets = np.split(records.blob_offsets, self.shard_starts[1:-1])
        for shard, header, its_offsets in zip(self.shards, self._headers, offsets, strict=True):
            if isinstance(shard, LocalShard):
                guess_blob_offsets(shard.path, header, its_offsets)
        return records

    @cached_property
    def _maps(self) -> Maps:
        return self._records.maps({number: shard.content() for number, shard in enumerate(self.shards)})

    def _copied(self, name: str, owner: int, indices: Array, rows: Array) -> Column:
        """Rows of one shard, holding on to nothing that the cache of remote shards may want to free."""
        maps = self._records.maps({owner: self.shards[owner].content()})
        self._watch.check(indices[rows])
        with renumbering(rows):
            return Column(self._records.read(self._stored[name], indices[rows], maps)).loaded(Buffers())
