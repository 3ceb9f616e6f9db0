"""Hugging Face datasets, in memory or as `save_to_disk` writes them. Only pyarrow is needed."""

import functools
import hashlib
import json
import os
import pickle
import sys
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Values
from feedline.batch.lazy import ByteRanges, take
from feedline.core.errors import DataError, FileChanged, format_list, redacted, warn
from feedline.core.spec import Array, Spec
from feedline.core.threads import Lock
from feedline.engine.columns import with_decoding
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.rows import checked_indices
from feedline.io.arrow import Chunk, Leaf, chunk_of, pyarrow
from feedline.io.mapping import MapWatch
from feedline.io.sniff import refuse_failed_download
from feedline.ops.decoding import Decode
from feedline.sources.evidence import ReaderCall, Reading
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
from feedline.sources.shards.arrow import (
    ArrowTable,
    Parts,
    Schema,
    copied,
    is_flat,
    joined,
    parsing,
    places_by_group,
)
from feedline.sources.shards.shard import LocalShard, Shard
from feedline.sources.splits import list_wrappers
from feedline.sources.tree import Folder

_SPLITS_FILE, _STATE_FILE = "dataset_dict.json", "state.json"
_FILE_MAGIC, _MESSAGE = b"ARROW1", b"\xff\xff\xff\xff"
_END_OF_STREAM = _MESSAGE + bytes(4)
_MAX_NOTE_BYTES = 16 * 2**20


def check_format(kind: object, options: object) -> None:
    if kind == "custom":
        raise ValueError(
            "The dataset has a transform, from set_transform or with_transform, which would be passed over. "
            "Give dataset.with_format(None), and map the steps over the result. To run the transform as it is, "
            "use fl.from_sequence"
        )
    if options:
        warn(
            f"The dataset's format, {options!r}, is not applied: rows are NumPy arrays of the stored dtypes, "
            'and Loader(output="torch") gives tensors. Clear it with with_format(None)'
        )


def shown_columns(schema: Schema, shown: Sequence[str] | None) -> list[str] | None:
    """Ours for the columns that the format shows, or None if it hides none."""
    names = [name for name, leaf in schema.fields.items() if shown is None or leaf.path[0] in shown]
    if not names and schema.fields:
        raise ValueError(
            f"The dataset's format hides {format_list(schema.fields)}. Clear it with with_format(None)"
        )
    return names if len(names) < len(schema.fields) else None


@dataclass(frozen=True)
class _Stored:
    """One column of the whole table."""

    chunks: Sequence[Chunk]
    missing: Array
    whole: ByteRanges | Array | None


class BatchesTable(ArrowTable):
    """Nothing needs decompressing, so a column is indexed once, when it is first read, and never evicted."""

    def __init__(self, shards: Sequence[Shard], columns: str | Sequence[str] | None) -> None:
        self.shards = shards
        super().__init__(shards, [[*map(len, batches)] for batches in self._batches], columns)

    def decoded(self, names: Sequence[str]) -> Pipeline:
        """With these columns as pixels, in the mode that their `Image` feature asks for."""
        pipeline = Pipeline(self)
        for name in names:
            if (mode := self.feature(name).get("mode")) not in (None, "RGB", "L"):
                raise DataError(
                    f"{name!r} asks for the mode {mode!r}, but images are decoded as RGB or L. Cast the column to "
                    'datasets.Image(decode=False), and map T.Decode(mode="raw", dtype=...) or T.Decode() over it'
                )
            pipeline = with_decoding(pipeline, name, Decode("L" if mode == "L" else "RGB"))
        return pipeline

    def read(self, name: str, indices: Array) -> Values:
        self._check_files(indices)
        stored = self._stored(leaf := self._leaf(name))
        missing = take(stored.missing, indices)
        if missing.any():
            if leaf.is_file:
                return self._with_files(name, indices, missing)
            self._check_nulls(name, missing, np.arange(len(indices)))
        if stored.whole is None:
            return copied(self._parts(stored, indices), len(indices), self.columns[name])
        return (
            stored.whole.take(indices)
            if isinstance(stored.whole, ByteRanges)
            else take(stored.whole, indices)
        )

    def origin(self, index: int) -> str:
        paths = [path for name in self._file_columns for path in self._paths_among(name, np.array([index]))]
        return redacted(paths[0]) if paths else super().origin(index)

    @property
    @abstractmethod
    def _batches(self) -> Sequence[Sequence[Any]]:
        """For each schema, its record batches that have rows."""

    @abstractmethod
    def _check_files(self, indices: Array) -> None:
        """Raise `FileChanged` if the maps that hold these rows cannot be trusted."""

    def _may_have_nulls(self, name: str) -> bool:
        leaf = self._leaf(name)
        columns = (batch.column(leaf.path[0]) for batches in self._batches for batch in batches)
        return any(column.null_count for column in columns) or (
            len(leaf.path) > 1 and bool(self._stored(leaf).missing.any())
        )

    def _first_chunk(self, name: str) -> Chunk:
        return next(self._chunks(self._leaf(name)))

    def _chunks(self, leaf: Leaf) -> Iterator[Chunk]:
        self._check_files(self.shard_starts[:-1][np.diff(self.shard_starts) > 0])
        for schema, batches in zip(self._schemas, self._batches, strict=True):
            for batch in batches:
                with parsing(schema.owner, f"the column {leaf.path[0]!r}"):
                    array = batch.column(leaf.path[0])
                    array.validate(full=True)  # kernels trust its offsets
                    chunk = chunk_of(array, leaf)
                yield chunk

    def _stored(self, leaf: Leaf) -> _Stored:
        assert leaf.spec
        lock, known = self._indexed
        if leaf not in known:
            with lock:
                if leaf not in known:
                    chunks = [*self._chunks(leaf)]
                    whole = joined(leaf.spec, chunks) if is_flat(leaf.spec) else None
                    known[leaf] = _Stored(chunks, np.concatenate([each.missing for each in chunks]), whole)
        return known[leaf]

    @functools.cached_property
    def _indexed(self) -> tuple[Lock, dict[Leaf, _Stored]]:
        return Lock(), {}

    @functools.cached_property
    def _starts(self) -> Array:
        return np.cumsum([0, *(len(batch) for batches in self._batches for batch in batches)])

    def _parts(self, stored: _Stored, indices: Array) -> Parts:
        groups = np.searchsorted(self._starts, indices, side="right") - 1
        for places in places_by_group(groups):
            group = groups[places[0]]
            yield stored.chunks[group], places, indices[places] - self._starts[group]

    def _paths(self, name: str, indices: Array) -> list[str]:
        stored = self._stored(Leaf((*self._leaf(name).path[:-1], "path"), Spec(bytes)))
        assert isinstance(stored.whole, ByteRanges)
        paths = zip(stored.whole.take(indices).load(Buffers()), stored.missing[indices].tolist(), strict=True)
        return ["" if is_null else os.fsdecode(path) for path, is_null in paths]

    def _paths_among(self, name: str, indices: Array) -> list[str]:
        """Of those rows that have a path in place of bytes."""
        absent = indices[self._stored(self._leaf(name)).missing[indices]]
        return [*filter(None, self._paths(name, absent))] if len(absent) else []

    def _all_paths(self) -> list[str]:
        rows = np.arange(len(self))
        return [path for name in self._file_columns for path in self._paths_among(name, rows)]


def _open(path: PathLike, split: str | None, missing: Missing = "error") -> Dataset:
    places = _chosen(_places(require_path(path, "a dataset")), split)
    states = [_note(place / _STATE_FILE) if (place / _STATE_FILE).is_file() else {} for place in places]
    shards = [
        LocalShard(file) for pair in zip(places, states, strict=True) for file in _files(*pair, missing)
    ]
    search.check_count(len(shards))
    state, columns = states[0], None
    check_format(state.get("_format_type"), state.get("_format_kwargs"))
    if isinstance(shown := state.get("_format_columns"), list) and not state.get("_output_all_columns"):
        columns = shown_columns(_read(shards[0])[0], shown)
    table = _SavedTable(shards, columns)
    pipeline = table.decoded(table.image_columns())
    return make_dataset(pipeline, classes=table.classes, call=search.call_of_open(path, split, missing))


def _places(path: Path) -> list[Path]:
    """The folder of each split, or the path itself."""
    if not (file := path / _SPLITS_FILE).is_file():
        return [path]
    return [path / name for name in _plain_names(file, _note(file).get("splits"))]


def _split_of(place: Path) -> str | None:
    """A folder such as `my-test-data` or `train_extra` is not taken for a split."""
    return None if (name := parse_name(place.name)).rest else name.split


def _splits(path: PathLike) -> tuple[str, ...]:
    found = {*map(_split_of, _places(require_path(path, "a dataset")))}
    return () if found <= {"train", None} else tuple(split for split in SPLITS if split in found)


def _chosen(places: Sequence[Path], split: str | None) -> Sequence[Path]:
    if split == "all" or (split is None and len(places) == 1):
        return sorted(places, key=lambda place: (*SPLITS, None).index(_split_of(place)))
    wanted = split or "train"
    unnamed = "train" if len(places) == 1 else None
    if len(found := [place for place in places if (_split_of(place) or unnamed) == wanted]) == 1:
        return found
    raise DataError(
        f"{'More than one' if found else 'None'} of {format_list(place.name for place in places)} in "
        f'{places[0].parent} is named as the {wanted} split. Open the one that you want with no split, or pass "all".'
    )


def _files(place: Path, state: dict[str, Any], missing: Missing) -> list[Path]:
    """The state lists them. The folder may also hold what `map` has cached, and shards of an earlier save."""
    if not require_path(place, "a saved dataset").is_dir():
        return [place]
    if state.get("_indices_data_files"):
        raise DataError(
            f"{place} keeps its order of rows apart, as early versions did. Load it and save it again."
        )
    if not state:
        found = sorted((file.name for file in place.glob("data-*.arrow")), key=search.natural)
        refuse_missing(search.list_absent([str(place / name) for name in found]), missing)
    elif isinstance(entries := state.get("_data_files"), list):
        found = [each.get("filename", "") if isinstance(each, dict) else "" for each in entries]
    else:
        found = []
    if not found:
        raise DataError(f"{place} has no Arrow files: the dataset had no rows, or was not saved to the end.")
    files = [place / name for name in _plain_names(place / _STATE_FILE, found)]
    there = [file for file in files if file.exists()]
    absent = (str(file) for file in files if file not in there)
    refuse_missing(
        dict.fromkeys(absent, "it is listed, but does not exist. Copy it again."),
        missing if there else "error",
    )
    return there


def _plain_names(file: Path, given: object) -> list[str]:
    if not (given and isinstance(given, list) and all(_is_plain_name(each) for each in given)):
        raise DataError(
            f"Cannot read {file}: it should list names in its folder, not {given!r:.80}. Save it again."
        )
    return given


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("", "..") and Path(name).name == name


def _note(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as opened:
            return dict(json.loads(opened.read(_MAX_NOTE_BYTES)).items())
    except (ValueError, AttributeError, RecursionError):
        raise DataError(
            f"Cannot read {file}: it is damaged, or over 16 MiB. Save the dataset again."
        ) from None


def _read(shard: Shard) -> tuple[Schema, list[Any]]:
    arrow, content = pyarrow(), shard.content()
    head, tail = content[:256].tobytes(), content[-len(_END_OF_STREAM) :].tobytes()
    is_stream = not head.startswith(_FILE_MAGIC)
    with name_file_in_errors(shard.name):
        refuse_failed_download(head)
        if is_stream and tail != _END_OF_STREAM:  # Arrow would give the batches before the cut
            raise DataError("it is cut short, or is not an Arrow file. Download or copy it again")
    with parsing(shard.name, "its content"):
        table = (arrow.ipc.open_stream if is_stream else arrow.ipc.open_file)(
            arrow.py_buffer(content)
        ).read_all()
    return Schema.of(shard.name, table.schema), [batch for batch in table.to_batches() if len(batch)]


def _recognises(path: Path) -> bool:
    if path.is_dir():
        return (path / _SPLITS_FILE).is_file() or (
            (path / _STATE_FILE).is_file() and any(path.glob("*.arrow"))
        )
    return path.suffix == ".arrow"


def find_saved(path: str, split: str | None) -> Iterator[Reading]:
    top = Folder.at(path) if make_absolute(path).is_dir() else None
    for given in [folder.given for folder in list_wrappers(top)] if top else [path]:
        if _recognises(make_absolute(given)):
            offer = f"fl.from_huggingface(datasets.load_from_disk({given!r}))"
            call = ReaderCall.of(_open, given, split)
            yield Reading("Arrow", call, splits=functools.partial(_splits, given), offer=offer)
            return


class _SavedTable(BatchesTable):
    title = "Arrow"

    @functools.cached_property
    def _contents(self) -> list[tuple[Schema, list[Any]]]:
        return [*map(_read, self.shards)]

    @functools.cached_property
    def _schemas(self) -> list[Schema]:
        return [schema for schema, _ in self._contents]

    @functools.cached_property
    def _batches(self) -> list[list[Any]]:
        return [batches for _, batches in self._contents]

    def _check_files(self, indices: Array) -> None:
        self._watch.check(indices)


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
    return make_dataset(pipeline, classes=table.classes, call=call)


def _check_kind(dataset: object) -> None:
    library = sys.modules.get("datasets")
    if isinstance(dataset, getattr(library, "Dataset", ())):
        return
    if isinstance(
        dataset, tuple(getattr(library, name, ()) for name in ("IterableDataset", "IterableDatasetDict"))
    ):
        remedy = "Rows are read by number, so load it without streaming=True, or give fl.open its shards' URL"
    elif isinstance(dataset, Mapping) and isinstance(dataset, getattr(library, "DatasetDict", ())):
        remedy = f"Choose one of {format_list(dataset)}, as in dataset[{next(iter(dataset), 'train')!r}]"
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
