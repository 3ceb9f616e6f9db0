"""The folders that Hugging Face's `save_to_disk` writes, and single Arrow files. Only pyarrow is needed."""

import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from feedline.core.errors import DataError, listing
from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.formats.arrow import pyarrow
from feedline.formats.sniff import refuse_failed_download
from feedline.sources.huggingface.formatting import check_format, shown_columns
from feedline.sources.huggingface.table import BatchesTable
from feedline.sources.missing import Missing, refuse_missing
from feedline.sources.names import SPLITS, parse_name
from feedline.sources.paths import PathLike, absolute, existing, naming
from feedline.sources.reading import ReaderCall, Reading
from feedline.sources.shards import names, search
from feedline.sources.shards.arrow_schemas import Schema, parsing
from feedline.sources.shards.shard import LocalShard, Shard
from feedline.sources.splits import list_wrappers
from feedline.sources.tree import Folder

_SPLITS_FILE, _STATE_FILE = "dataset_dict.json", "state.json"
_FILE_MAGIC, _MESSAGE = b"ARROW1", b"\xff\xff\xff\xff"
_END_OF_STREAM = _MESSAGE + bytes(4)
_MOST_NOTE_BYTES = 16 * 2**20


def _open(path: PathLike, split: str | None, missing: Missing = "error") -> Dataset:
    places = _chosen(_places(existing(path, "a dataset")), split)
    states = [_note(place / _STATE_FILE) if (place / _STATE_FILE).is_file() else {} for place in places]
    shards = [
        LocalShard(file) for pair in zip(places, states, strict=True) for file in _files(*pair, missing)
    ]
    names.check_count(len(shards))
    state, columns = states[0], None
    check_format(state.get("_format_type"), state.get("_format_kwargs"))
    if isinstance(shown := state.get("_format_columns"), list) and not state.get("_output_all_columns"):
        columns = shown_columns(_read(shards[0])[0], shown)
    table = _SavedTable(shards, columns)
    pipeline = table.decoded(table.image_columns())
    return dataset_of(pipeline, classes=table.classes, call=search.call_of_open(path, split, missing))


def _places(path: Path) -> list[Path]:
    """The folder of each split, or the path itself."""
    if not (file := path / _SPLITS_FILE).is_file():
        return [path]
    return [path / name for name in _plain_names(file, _note(file).get("splits"))]


def _split_of(place: Path) -> str | None:
    """A folder such as `my-test-data` or `train_extra` is not taken for a split."""
    return None if (name := parse_name(place.name)).rest else name.split


def _splits(path: PathLike) -> tuple[str, ...]:
    found = {*map(_split_of, _places(existing(path, "a dataset")))}
    return () if found <= {"train", None} else tuple(split for split in SPLITS if split in found)


def _chosen(places: Sequence[Path], split: str | None) -> Sequence[Path]:
    if split == "all" or (split is None and len(places) == 1):
        return sorted(places, key=lambda place: (*SPLITS, None).index(_split_of(place)))
    wanted = split or "train"
    unnamed = "train" if len(places) == 1 else None
    if len(found := [place for place in places if (_split_of(place) or unnamed) == wanted]) == 1:
        return found
    raise DataError(
        f"{'More than one' if found else 'None'} of {listing(place.name for place in places)} in "
        f'{places[0].parent} is named as the {wanted} split. Open the one that you want with no split, or pass "all".'
    )


def _files(place: Path, state: dict[str, Any], missing: Missing) -> list[Path]:
    """The state lists them. The folder may also hold what `map` has cached, and shards of an earlier save."""
    if not existing(place, "a saved dataset").is_dir():
        return [place]
    if state.get("_indices_data_files"):
        raise DataError(
            f"{place} keeps its order of rows apart, as early versions did. Load it and save it again."
        )
    if not state:
        found = sorted((file.name for file in place.glob("data-*.arrow")), key=names.natural)
        refuse_missing(names.list_absent([str(place / name) for name in found]), missing)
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
            return dict(json.loads(opened.read(_MOST_NOTE_BYTES)).items())
    except (ValueError, AttributeError, RecursionError):
        raise DataError(
            f"Cannot read {file}: it is damaged, or over 16 MiB. Save the dataset again."
        ) from None


def _read(shard: Shard) -> tuple[Schema, list[Any]]:
    arrow, content = pyarrow(), shard.content()
    head, tail = content[:256].tobytes(), content[-len(_END_OF_STREAM) :].tobytes()
    is_stream = not head.startswith(_FILE_MAGIC)
    with naming(shard.name):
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
    top = Folder.at(path) if absolute(path).is_dir() else None
    for given in [folder.given for folder in list_wrappers(top)] if top else [path]:
        if _recognises(absolute(given)):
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
