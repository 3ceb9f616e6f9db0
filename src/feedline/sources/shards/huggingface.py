"""Hugging Face datasets, in memory or as `save_to_disk` writes them. Only pyarrow is needed."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import pickle
import sys
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from feedline.batch.column import Values
from feedline.core.errors import DataError, FileChanged, format_list, redact_urls, warn
from feedline.core.spec import Array
from feedline.core.threads import Lock
from feedline.engine.columns import add_decoding
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.rows import normalize_indices
from feedline.io.arrow import Chunk, Leaf, import_pyarrow, make_chunk
from feedline.io.mapping import OverwriteDetector
from feedline.io.sniff import refuse_failed_download
from feedline.ops.decoding import Decode
from feedline.sources.candidates import Candidate, ReaderCall
from feedline.sources.names import SPLITS, parse_name
from feedline.sources.paths import (
    Missing,
    PathLike,
    make_absolute,
    name_file_in_errors,
    refuse_missing,
    require_path,
)
from feedline.sources.shards import search
from feedline.sources.shards.arrow import ArrowTable, ResidentColumn, Schema, report_damage
from feedline.sources.shards.shard import LocalShard, Shard
from feedline.sources.shards.splits import find_gaps
from feedline.sources.splits import list_wrappers
from feedline.sources.tree import Folder

_SPLITS_FILE, _STATE_FILE = "dataset_dict.json", "state.json"
_MAX_JSON_BYTES = 16 * 2**20
_FILE_MAGIC = b"ARROW1"
_END_OF_STREAM = b"\xff\xff\xff\xff" + bytes(4)


def from_huggingface(dataset: Any, *, columns: str | Sequence[str] | None = None) -> Dataset:
    """Read the rows of a Hugging Face `datasets.Dataset` from its Arrow data, with no copy, and decode its images.

    Args:
        dataset: One split, in memory or memory-mapped, with no transform set. The rows and order that its
            `select`, `shuffle` and `filter` gave it are kept.
        columns: The name or names of the columns to read. A struct's fields are named `struct.field`. By default
            those that the dataset's format shows are read.
    """
    _check_type(dataset)
    settings = dataset.format
    _check_format(settings["type"], settings["format_kwargs"])
    schema = Schema.from_arrow("the Hugging Face dataset", dataset.features.arrow_schema)
    if columns is None and not settings["output_all_columns"]:
        columns = _list_visible_columns(schema, settings["columns"])
    table = _HuggingFaceTable(dataset, schema, columns)
    images = [name for name in table.prepare_images() if table.get_feature(name).get("decode", True)]
    pipeline, rows = _decode_images(table, images), None
    if dataset._indices is not None:  # what select, shuffle and filter leave, and no public name gives
        rows = normalize_indices(dataset._indices.column(0).to_numpy(), len(table))
        pipeline = pipeline.select(rows)
    call = "from_huggingface", {"table": table, "rows": rows}
    return make_dataset(pipeline, classes=table.classes, call=call)


def find_saved_dataset(path: str, split: str | None) -> Iterator[Candidate]:
    """Yield the reading of a path that `save_to_disk` wrote, or of an Arrow file, for `fl.open`."""
    top = Folder.from_path(path) if make_absolute(path).is_dir() else None
    for candidate in [folder.given for folder in list_wrappers(top)] if top else [path]:
        if _is_saved_dataset(make_absolute(candidate)):
            offer = f"fl.from_huggingface(datasets.load_from_disk({candidate!r}))"
            call = ReaderCall.from_function(_open_saved, candidate, split)
            yield Candidate("Arrow", call, splits=functools.partial(_list_splits, candidate), offer=offer)
            return


class _MappedTable(ArrowTable):
    """An Arrow table whose chunks are record batches, which need no decompressing.

    A column is indexed once, when it is first read, and is never evicted.
    """

    def __init__(self, shards: Sequence[Shard], columns: str | Sequence[str] | None) -> None:
        self.shards = shards
        super().__init__(shards, [[*map(len, batches)] for batches in self._batches], columns)

    @property
    @abstractmethod
    def _batches(self) -> Sequence[Sequence[Any]]:
        """For each schema, its record batches that have rows."""

    def read(self, name: str, indices: Array, epoch: Hashable = None) -> Values:
        self._check_files(indices)
        return super().read(name, indices)

    def origin(self, index: int) -> str:
        row = np.array([index])
        for name in self._file_columns:
            has_bytes = not len(self._get_resident(self._leaves[name]).find_nulls(row))
            if not has_bytes and (path := self._read_paths(name, row)[0]):
                return redact_urls(path)
        return super().origin(index)

    def _check_files(self, indices: Array) -> None:
        """Raise `FileChanged` if the maps that hold these rows cannot be trusted."""
        self._watch.check(indices)

    def _iter_chunks(self, leaf: Leaf) -> Iterator[Chunk]:
        self._check_files(self.shard_starts[:-1][np.diff(self.shard_starts) > 0])
        for schema, batches in zip(self._schemas, self._batches, strict=True):
            for batch in batches:
                with report_damage(schema.file_name, f"the column {leaf.path[0]!r}"):
                    array = batch.column(leaf.path[0])
                    array.validate(full=True)  # kernels trust its offsets
                    chunk = make_chunk(array, leaf)
                yield chunk

    def _get_chunk(self, leaf: Leaf, chunk_id: int, epoch: Hashable = None) -> Chunk:
        # Opening looks at the first chunk, which must not cost a pass over the column.
        return self._get_resident(leaf).chunks[chunk_id] if chunk_id else next(self._iter_chunks(leaf))

    def _get_resident(self, leaf: Leaf) -> ResidentColumn:
        lock, columns = self._resident
        if (column := columns.get(leaf)) is None:
            with lock:
                if (column := columns.get(leaf)) is None:
                    column = columns[leaf] = ResidentColumn.from_chunks([*self._iter_chunks(leaf)], leaf)
        return column

    @functools.cached_property
    def _resident(self) -> tuple[Lock, dict[Leaf, ResidentColumn]]:
        return Lock(), {}

    def _has_nulls(self, leaf: Leaf) -> bool:
        if any(batch.column(leaf.path[0]).null_count for batches in self._batches for batch in batches):
            return True
        return len(leaf.path) > 1 and self._get_resident(leaf).null_mask is not None

    def _find_null_rows(self, leaf: Leaf) -> Array:
        return self._get_resident(leaf).find_nulls(np.arange(len(self)))


class _SavedTable(_MappedTable):
    """The Arrow files that `save_to_disk` wrote."""

    title = "Arrow"

    @functools.cached_property
    def _contents(self) -> list[tuple[Schema, list[Any]]]:
        return [*map(_map_arrow_file, self.shards)]

    @functools.cached_property
    def _schemas(self) -> list[Schema]:
        return [schema for schema, _ in self._contents]

    @functools.cached_property
    def _batches(self) -> list[list[Any]]:
        return [batches for _, batches in self._contents]


class _HuggingFaceTable(_MappedTable):
    """The Arrow data of a `datasets.Dataset`. Its shards are the files that the library has mapped, if any."""

    title = "Hugging Face dataset"
    shards: Sequence[LocalShard]

    def __init__(self, dataset: Any, schema: Schema, columns: str | Sequence[str] | None) -> None:
        files = dict.fromkeys(sys.modules["datasets"].table.list_table_cache_files(dataset.data))
        # The library's table pickles as its files' paths. One in memory would pickle its rows twice.
        self._data = dataset.data if files else dataset.data.table
        self._schema = schema
        shards = [LocalShard(Path(file).absolute()) for file in files if os.path.exists(file)]
        super().__init__(shards, columns)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for shard in self.shards:  # they have just been mapped anew
            if shard.version.read_current() != shard.version:
                raise FileChanged(shard.name)

    def describe_rows(self) -> object:
        return len(self)  # its files are named by hashes, which change with every `map`

    def identity(self) -> str:
        # The library's own fingerprint stays the same when a function that it mapped reads other files.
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
        if self.shards:  # any file may hold any row, so all are checked
            self._watch.check(np.arange(len(self.shards)))

    @functools.cached_property
    def _watch(self) -> OverwriteDetector:
        return OverwriteDetector([shard.version for shard in self.shards], np.arange(len(self.shards) + 1))


def _check_type(dataset: object) -> None:
    library = sys.modules.get("datasets")
    if isinstance(dataset, getattr(library, "Dataset", ())):
        return
    streaming_types = tuple(getattr(library, name, ()) for name in ("IterableDataset", "IterableDatasetDict"))
    if isinstance(dataset, streaming_types):
        remedy = "Rows are read by number, so load it without streaming=True, or give fl.open its shards' URL"
    elif isinstance(dataset, Mapping) and isinstance(dataset, getattr(library, "DatasetDict", ())):
        remedy = f"Choose one of {format_list(dataset)}, as in dataset[{next(iter(dataset), 'train')!r}]"
    else:
        remedy = "Get one from datasets.load_dataset(name, split=...). For files, use fl.open"
    raise TypeError(f"from_huggingface takes a datasets.Dataset, not {type(dataset).__name__}. {remedy}")


def _check_format(format_type: object, format_kwargs: object) -> None:
    """Refuse a dataset that has a transform, and warn that the options of its format are not applied."""
    if format_type == "custom":
        raise ValueError(
            "The dataset has a transform, from set_transform or with_transform, which would be passed over. "
            "Give dataset.with_format(None), and map the steps over the result. To run the transform as it is, "
            "use fl.from_sequence"
        )
    if format_kwargs:
        warn(
            f"The dataset's format, {format_kwargs!r}, is not applied: rows are NumPy arrays of the stored dtypes, "
            'and Loader(output="torch") gives tensors. Clear it with with_format(None)'
        )


def _list_visible_columns(schema: Schema, visible: Sequence[str] | None) -> list[str] | None:
    """Return our names for the columns that a dataset's format shows, or None if it hides none."""
    names = [name for name, leaf in schema.fields.items() if visible is None or leaf.path[0] in visible]
    if not names and schema.fields:
        raise ValueError(
            f"The dataset's format hides {format_list(schema.fields)}. Clear it with with_format(None)"
        )
    return names if len(names) < len(schema.fields) else None


def _decode_images(table: ArrowTable, names: Sequence[str]) -> Pipeline:
    """Decode these columns, each in the mode that its `Image` feature asks for."""
    pipeline = Pipeline(table)
    for name in names:
        if (mode := table.get_feature(name).get("mode")) not in (None, "RGB", "L"):
            raise DataError(
                f"{name!r} asks for the mode {mode!r}, but images are decoded as RGB or L. Cast the column to "
                'datasets.Image(decode=False), and map T.Decode(mode="raw", dtype=...) or T.Decode() over it'
            )
        pipeline = add_decoding(pipeline, name, Decode("L" if mode == "L" else "RGB"))
    return pipeline


def _is_saved_dataset(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix == ".arrow"
    return (path / _SPLITS_FILE).is_file() or ((path / _STATE_FILE).is_file() and any(path.glob("*.arrow")))


def _open_saved(path: PathLike, split: str | None, missing: Missing = "error") -> Dataset:
    folders = _select_folders(_list_split_folders(path), split)
    states = [_read_json(file) if (file := folder / _STATE_FILE).is_file() else {} for folder in folders]
    shards = [
        LocalShard(file)
        for folder, state in zip(folders, states, strict=True)
        for file in _list_data_files(folder, state, missing)
    ]
    search.check_shard_count(len(shards))
    state, columns = states[0], None
    _check_format(state.get("_format_type"), state.get("_format_kwargs"))
    if isinstance(visible := state.get("_format_columns"), list) and not state.get("_output_all_columns"):
        columns = _list_visible_columns(_map_arrow_file(shards[0])[0], visible)
    table = _SavedTable(shards, columns)
    pipeline = _decode_images(table, table.prepare_images())
    return make_dataset(pipeline, classes=table.classes, call=search.record_open_call(path, split, missing))


def _list_split_folders(path: PathLike) -> list[Path]:
    """Return the folder of each split of a saved `DatasetDict`, or else the path itself."""
    top = require_path(path, "a dataset")
    if not (file := top / _SPLITS_FILE).is_file():
        return [top]
    return [top / name for name in _check_names(file, _read_json(file).get("splits"))]


def _parse_split(folder: Path) -> str | None:
    """Return the split that a folder is named for. `my-test-data` and `train_extra` name none."""
    name = parse_name(folder.name)
    return None if name.rest else name.split


def _list_splits(path: PathLike) -> tuple[str, ...]:
    present = {*map(_parse_split, _list_split_folders(path))}
    return () if present <= {"train", None} else tuple(split for split in SPLITS if split in present)


def _select_folders(folders: Sequence[Path], split: str | None) -> Sequence[Path]:
    if split == "all" or (split is None and len(folders) == 1):
        return sorted(folders, key=lambda folder: (*SPLITS, None).index(_parse_split(folder)))
    wanted = split or "train"
    default = "train" if len(folders) == 1 else None
    matches = [folder for folder in folders if (_parse_split(folder) or default) == wanted]
    if len(matches) != 1:
        raise DataError(
            f"{'More than one' if matches else 'None'} of {format_list(folder.name for folder in folders)} in "
            f"{folders[0].parent} is named as the {wanted} split. "
            'Open the one that you want with no split, or pass "all".'
        )
    return matches


def _list_data_files(folder: Path, state: dict[str, Any], missing: Missing) -> list[Path]:
    """Return the files that the state lists. The folder may also hold caches of `map`, and an earlier save."""
    if not require_path(folder, "a saved dataset").is_dir():
        return [folder]
    if state.get("_indices_data_files"):
        raise DataError(
            f"{folder} keeps its order of rows apart, as early versions did. Load it and save it again."
        )
    names = []
    if not state:
        names = sorted((file.name for file in folder.glob("data-*.arrow")), key=search.natural_sort_key)
        refuse_missing(find_gaps([str(folder / name) for name in names]), missing)
    elif isinstance(entries := state.get("_data_files"), list):
        names = [entry.get("filename", "") if isinstance(entry, dict) else "" for entry in entries]
    if not names:
        raise DataError(f"{folder} has no Arrow files: the dataset had no rows, or was not saved to the end.")
    files = [folder / name for name in _check_names(folder / _STATE_FILE, names)]
    present = [file for file in files if file.exists()]
    absent = (str(file) for file in files if file not in present)
    problems = dict.fromkeys(absent, "it is listed, but does not exist. Copy it again.")
    refuse_missing(problems, missing if present else "error")
    return present


def _check_names(file: Path, names: object) -> list[str]:
    """Return what a JSON file lists, after checking that each entry is a plain name in the file's folder."""

    def is_plain(name: object) -> bool:
        return isinstance(name, str) and name not in ("", "..") and Path(name).name == name

    if not (names and isinstance(names, list) and all(map(is_plain, names))):
        raise DataError(
            f"Cannot read {file}: it should list names in its folder, not {names!r:.80}. Save it again."
        )
    return names


def _read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return dict(json.loads(file.read(_MAX_JSON_BYTES)).items())
    except (ValueError, AttributeError, RecursionError):
        raise DataError(
            f"Cannot read {path}: it is damaged, or over 16 MiB. Save the dataset again."
        ) from None


def _map_arrow_file(shard: Shard) -> tuple[Schema, list[Any]]:
    """Return the schema of an Arrow file or stream, and its record batches that have rows."""
    arrow, content = import_pyarrow(), shard.content()
    head, tail = content[:256].tobytes(), content[-len(_END_OF_STREAM) :].tobytes()
    is_stream = not head.startswith(_FILE_MAGIC)
    with name_file_in_errors(shard.name):
        refuse_failed_download(head)
        if is_stream and tail != _END_OF_STREAM:  # Arrow would give the batches before the cut
            raise DataError("it is cut short, or is not an Arrow file. Download or copy it again")
    open_ipc = arrow.ipc.open_stream if is_stream else arrow.ipc.open_file
    with report_damage(shard.name, "its content"):
        table = open_ipc(arrow.py_buffer(content)).read_all()
    return Schema.from_arrow(shard.name, table.schema), [batch for batch in table.to_batches() if len(batch)]
