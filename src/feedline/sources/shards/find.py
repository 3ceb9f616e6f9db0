"""Telling Parquet, tar shards and MindRecord apart, in a folder or by a URL or a pattern, for `fl.open`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from feedline.core.errors import DataError, format_list, redact_urls
from feedline.engine.dataset import Dataset
from feedline.io import mindrecord_header, tar
from feedline.io.archive import ZIP_MAGIC
from feedline.io.sniff import refuse_failed_download
from feedline.sources.candidates import Candidate, ReaderCall
from feedline.sources.paths import Missing, PathLike, make_absolute, name_file_in_errors
from feedline.sources.shards import (
    manifest,
    mindrecord,
    mindrecord_search,
    parquet,
    search,
    splits,
    webdataset,
)
from feedline.sources.shards.shard import LocalShard, map_shards
from feedline.sources.tree import Folder
from feedline.sources.tree import search_files as search_tree

_NON_SHARDS = (
    ".db",
    ".md",
    ".json",
    ".txt",
    ".yaml",
    ".yml",
    ".csv",
    ".py",
    ".html",
    ".jpg",
    ".png",
    ".manifest",
)
_SHARDS_SNIFFED = 16  # of a URL or a pattern
_MINDRECORDS_SNIFFED, _PARQUETS_SNIFFED = 64, 8  # of a folder
_TAR_MEMBERS_SNIFFED = 1024


class _Format(NamedTuple):
    name: str
    reader: Callable[..., Dataset]
    has_magic: Callable[[bytes], bool]
    list_splits: Callable[[str, Missing], tuple[str, ...]]


_MINDRECORD = _Format(
    "MindRecord", mindrecord.mindrecord, mindrecord_header.is_mindrecord, mindrecord_search.list_splits
)
_PARQUET = _Format(
    "Parquet",
    parquet.parquet,
    parquet.has_magic,
    lambda path, missing: splits.list_splits(parquet.list_shards(path, missing)),
)
_WEBDATASET = _Format(
    "WebDataset",
    webdataset.webdataset,
    tar.is_tar,
    lambda path, missing: splits.list_splits(webdataset.list_shards(path, missing)),
)


def find_shards(path: str, split: str | None) -> Iterator[Candidate]:
    """Yield the reading of a local file or folder as shards, if it holds any."""
    absolute = make_absolute(path)
    if _holds_mindrecord(absolute):
        yield _make_candidate(_MINDRECORD, path, split)
    elif _holds_parquet(absolute):
        yield _make_candidate(_PARQUET, path, split)
    elif _holds(absolute, webdataset.is_tar_name, tar.is_tar):
        yield _make_candidate(_WEBDATASET, path, split)


def list_compressed_shards(path: Path) -> list[Path]:
    """Return the tars in a folder. Where no format has claimed them, they are compressed."""
    return [*_search_folder(path, webdataset.is_tar_name)]


def can_only_name_shards(path: PathLike) -> bool:
    """Whether a path can only name shards: it is a URL, a pattern, a manifest or the stem of MindRecord shards."""
    if isinstance(path, str) and path.startswith("pipe:"):
        raise DataError(
            f"{redact_urls(path)!r:.200} is a command, and none is ever run. Give the shards' URL or path itself"
        )
    return (
        manifest.is_manifest(path)
        or search.is_url_or_pattern(path)
        or mindrecord_search.is_stem_of_shards(make_absolute(path))
    )


def identify_shards(path: str, split: str | None) -> Candidate:
    """Return the reading of a path that can only name shards. A URL or a pattern goes by its files' first bytes."""
    if manifest.is_manifest(path):
        return _make_candidate(_WEBDATASET, path, split)
    if not search.is_url_or_pattern(path):
        return _make_candidate(_MINDRECORD, path, split)
    shards = search.list_shards(
        path,
        "Parquet, tar or MindRecord files",
        lambda name: not name.endswith(_NON_SHARDS),
        "skip" if "://" not in path else "error",
    )
    sniffed = shards[:_SHARDS_SNIFFED]
    if any(shard.file_name.endswith(".tar") for shard in shards):
        pairs = zip(sniffed, map_shards(parquet.is_tar_metadata, sniffed), strict=True)
        sniffed = [shard for shard, is_metadata in pairs if not is_metadata]
    for shard in sniffed:
        head = shard.read_head()
        for candidate in _MINDRECORD, _PARQUET, _WEBDATASET:
            if candidate.has_magic(head):
                return _make_candidate(candidate, path, split)
    with name_file_in_errors(shards[0].name):
        refuse_failed_download(shards[0].read_head())
    raise DataError(
        "Only Parquet, uncompressed tar and MindRecord can be opened by a URL or a pattern, and none of "
        f"these is one: {format_list((shard.name for shard in shards), 3)}. Give others as a local folder."
    )


def is_image_archive(path: Path) -> bool:
    """Whether a file is a zip, or a tar of class folders rather than a WebDataset shard."""
    file = LocalShard(path)
    head = file.read_head()
    if head.startswith(ZIP_MAGIC):
        return not path.name.lower().endswith((".npz", ".xlsx", ".ods"))
    try:
        # Most shards show what they are at their start, and have an index that spares them a whole walk.
        first_names = tar.list_entries(file.content(), _TAR_MEMBERS_SNIFFED)[0] if tar.is_tar(head) else []
        if _are_samples(first_names) or not any("/" in name.removeprefix("./") for name in first_names):
            return False
        top = Folder.require(path, "a tar")
    except DataError:  # which the reader of shards reports
        return False
    folders = [*top.walk()]
    # An image in no folder would lose the row that it has in a shard.
    if top.image_count or sum(bool(folder.image_count) for folder in folders) < 2:
        return False
    return not _are_samples(
        f"{number}/{name}"
        for number, folder in enumerate(folders)
        for name in folder.images + folder.listing.files
    )


def _make_candidate(shard_format: _Format, path: str, split: str | None) -> Candidate:
    def list_splits() -> tuple[str, ...]:  # called only if needed, as it may take requests
        try:
            return shard_format.list_splits(path, "error")
        except (FileNotFoundError, DataError):  # to skip what is absent, a store is asked about every shard
            return shard_format.list_splits(path, "skip")

    with suppress(DataError):  # which the reader reports, if it is about the training split
        if not split and len(present := list_splits()) == 1:
            split = present[0]
    call = ReaderCall.from_function(shard_format.reader, path, split=split or "train", decode=True)
    return Candidate(shard_format.name, call, splits=list_splits)


def _search_folder(path: Path, accepts: search.NameFilter) -> Iterator[Path]:
    return (file for level in search_tree(path) for file in level if accepts(file.name))


def _holds(path: Path, accepts: search.NameFilter, has_magic: Callable[[bytes], bool]) -> bool:
    """Whether this is a file of a format, or a folder with one. The first in a folder may be damaged."""
    files = _search_folder(path, accepts) if path.is_dir() else [path]
    return any(file.is_file() and has_magic(LocalShard(file).read_head()) for file in files)


def _holds_parquet(path: Path) -> bool:
    if path.is_dir():
        files = filter(Path.is_file, _search_folder(path, parquet.is_parquet_name))
        if all(parquet.is_tar_metadata(LocalShard(file)) for file in islice(files, _PARQUETS_SNIFFED)):
            return False
    return _holds(path, parquet.is_parquet_name, parquet.has_magic)


def _holds_mindrecord(path: Path) -> bool:
    if not path.is_dir():
        return (
            mindrecord_search.is_shard(path) if path.is_file() else mindrecord_search.is_stem_of_shards(path)
        )
    files = [*_search_folder(path, lambda name: True)]
    likely = (file for file in files if ".mindrecord" in file.name.lower())
    sniffed = chain(islice(likely, _MINDRECORDS_SNIFFED), files[:_MINDRECORDS_SNIFFED])
    return any(map(mindrecord_search.is_shard, sniffed))


def _are_samples(names: Iterable[str]) -> bool:
    """Whether most files come with others of their name, as `7.jpg` does with `7.cls` in a WebDataset."""
    keys, counts = set(), Counter[str]()
    for name in names:
        folder, _, file = name.rpartition("/")
        key, _, extension = file.partition(".")
        if key and extension:
            keys.add((folder, key))
            counts[extension.lower()] += 1
    for extension in webdataset.find_false_extensions(counts, len(keys)):
        del counts[extension]
    return sum(2 * count > len(keys) for count in counts.values()) > 1
