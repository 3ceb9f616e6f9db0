"""Telling Parquet, tar shards and MindRecord apart, in a folder or by a URL or a pattern, for `fl.open`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from feedline.core.errors import DataError, format_list, redacted
from feedline.engine.dataset import Dataset
from feedline.io import mindrecord_header, tar
from feedline.io.archive import ZIP
from feedline.io.sniff import refuse_failed_download
from feedline.sources.evidence import ReaderCall, Reading
from feedline.sources.paths import Missing, PathLike, make_absolute, name_file_in_errors
from feedline.sources.shards import mindrecord, mindrecord_search, parquet, search, webdataset
from feedline.sources.shards.search import splits_among
from feedline.sources.shards.shard import LocalShard
from feedline.sources.tree import Folder
from feedline.sources.tree import search as search_folder

_NOTES = (".db", ".md", ".json", ".txt", ".yaml", ".yml", ".csv", ".py", ".html", ".jpg", ".png", ".manifest")
_SHARDS_TRIED, _ENTRIES_TRIED = 16, 1024
_FORMATS: dict[str, tuple[Callable[..., Dataset], Callable[[str, Missing], tuple[str, ...]]]] = {
    "MindRecord": (mindrecord.mindrecord, mindrecord_search.list_splits),
    "Parquet": (parquet.parquet, lambda path, missing: splits_among(parquet.find(path, missing))),
    "WebDataset": (webdataset.webdataset, lambda path, missing: splits_among(webdataset.find(path, missing))),
}
"""Each one's reader, and what lists its splits."""


def find_shards(path: str, split: str | None) -> Iterator[Reading]:
    full = make_absolute(path)
    if mindrecord.recognises(full):
        yield _read_as("MindRecord", path, split)
    elif parquet.recognises(full):
        yield _read_as("Parquet", path, split)
    elif search.holds(full, webdataset.belongs, tar.starts_like):
        yield _read_as("WebDataset", path, split)


def list_compressed_shards(path: Path) -> list[Path]:
    return [file for level in search_folder(path) for file in level if webdataset.belongs(file.name)]


def is_named_remotely_or_by_pattern(path: PathLike) -> bool:
    if isinstance(path, str) and path.startswith("pipe:"):
        raise DataError(
            f"{redacted(path)!r:.200} is a command, and none is ever run. Give the shards' URL or path itself"
        )
    return (
        webdataset.is_manifest(path)
        or search.is_url_or_pattern(path)
        or mindrecord.is_stem_of_shards(make_absolute(path))
    )


def read_named(path: str, split: str | None) -> Reading:
    """By the first bytes of what a URL or a pattern names."""
    if webdataset.is_manifest(path):
        return _read_as("WebDataset", path, split)
    if not search.is_url_or_pattern(path):
        return _read_as("MindRecord", path, split)
    shards = search.find(
        path,
        "Parquet, tar or MindRecord files",
        lambda name: not name.endswith(_NOTES),
        "skip" if "://" not in path else "error",
    )
    tried = shards[:_SHARDS_TRIED]
    if any(shard.file_name.endswith(".tar") for shard in shards):
        pairs = zip(tried, search.each(parquet.describes_a_tar, tried), strict=True)
        tried = [shard for shard, describes in pairs if not describes]
    formats = {
        "MindRecord": mindrecord_header.starts_like,
        "Parquet": parquet.starts_like,
        "WebDataset": tar.starts_like,
    }
    for head in (shard.head() for shard in tried):
        for name in (name for name, starts_like in formats.items() if starts_like(head)):
            return _read_as(name, path, split)
    with name_file_in_errors(shards[0].name):
        refuse_failed_download(shards[0].head())
    raise DataError(
        "Only Parquet, uncompressed tar and MindRecord can be opened by a URL or a pattern, and none of "
        f"these is one: {format_list((shard.name for shard in shards), 3)}. Give others as a local folder."
    )


def _read_as(name: str, path: str, split: str | None) -> Reading:
    """The splits are listed only if they are needed, as that may take requests."""
    reader, list_with = _FORMATS[name]

    def list_splits() -> tuple[str, ...]:
        try:
            return list_with(path, "error")
        except (FileNotFoundError, DataError):  # to skip what is absent, a store is asked about every shard
            return list_with(path, "skip")

    with suppress(DataError):  # which the reader reports, if it is about the training split
        if not split and len(splits := list_splits()) == 1:
            split = splits[0]
    return Reading(name, ReaderCall.of(reader, path, split=split or "train", decode=True), splits=list_splits)


def is_folder_of_images(path: Path) -> bool:
    """Whether a file is a zip, or a tar of class folders and not a shard."""
    if (head := (file := LocalShard(path)).head()).startswith(ZIP):
        return not path.name.lower().endswith((".npz", ".xlsx", ".ods"))
    try:
        # Most shards show what they are at their start, and have an index that spares them a whole walk.
        first = tar.entries_of(file.content(), _ENTRIES_TRIED)[0] if tar.starts_like(head) else []
        if _are_samples(first) or not any("/" in name.removeprefix("./") for name in first):
            return False
        top = Folder.require(path, "a tar")
    except DataError:  # which the reader of shards reports
        return False
    folders = [*top.walk()]
    names = (
        f"{number}/{name}" for number, each in enumerate(folders) for name in each.images + each.listing.files
    )
    # An image in no folder would lose the row that it has in a shard.
    return (
        sum(bool(each.image_count) for each in folders) > 1
        and not top.image_count
        and not _are_samples(names)
    )


def _are_samples(names: Iterable[str]) -> bool:
    """Whether most files come with others of their name, as `7.jpg` does with `7.cls` in a WebDataset."""
    keys, counts = set(), Counter[str]()
    for name in names:
        folder, _, file = name.rpartition("/")
        key, _, extension = file.partition(".")
        if key and extension:
            keys.add((folder, key))
            counts[extension.lower()] += 1
    for extension in webdataset.misread_extensions(counts, len(keys)):
        del counts[extension]
    return sum(2 * count > len(keys) for count in counts.values()) > 1
