"""How many samples tar shards hold, by our manifest or another tool's, so that opening need not read them."""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeAlias
from urllib.parse import unquote

import msgspec

from feedline.core.errors import DataError, format_list, is_url, warn
from feedline.io.disk_cache import ShardCache
from feedline.io.remote import Url
from feedline.sources.shards import search
from feedline.sources.shards.shard import (
    LazyRemoteShard,
    Listings,
    LocalShard,
    RemoteShard,
    Shard,
    make_size_error,
    map_in_threads,
)
from feedline.sources.shards.splits import count_common_folders

FILE_NAME = "feedline.manifest"

_VERSION = 1
_MAX_MANIFEST_BYTES = 256 * 2**20
_MAX_COUNT = 2**40

_INDEX_NAMES = "_info.json", "info.json", "sizes.json", "shardindex.json", "wids-meta.json"
_MAX_OTHER_INDEXES = 8  # JSON files that are tried in a folder, as a wids index may have any name
_MAX_JSON_BYTES, _JSON_BYTES_PER_SHARD = 2**20, 512

_Count = Annotated[int, msgspec.Meta(ge=0, le=_MAX_COUNT)]
_Folder: TypeAlias = Path | Url
_ShardsByPath: TypeAlias = dict[str, Shard]


class ManifestEntry(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What a manifest says of one shard."""

    name: str
    """The path from the manifest's folder."""
    size: Annotated[int, msgspec.Meta(ge=0, le=2**60)]
    rows: _Count
    files: dict[str, _Count]
    """The number of files with each extension."""
    doubled: tuple[str, ...] = ()
    """The families of extensions, such as "image", of which some sample has two."""
    notes: str = ""
    """A digest of the notes at its start, if feedline wrote it."""


class _Versioned(msgspec.Struct):
    version: int


class _Manifest(_Versioned):
    shards: list[ManifestEntry]


class StatedCount(NamedTuple):
    """The number of samples in a shard, according to another file."""

    rows: int
    stated_by: str
    entry: ManifestEntry | None = None
    """Only our own manifest gives this."""


def is_manifest(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and Url(os.fspath(path)).path.endswith(".manifest")


def list_shards(path: search.Paths) -> tuple[list[Shard], list[StatedCount]]:
    """Return the shards of a manifest and their counts, with no request but for the manifest itself."""
    (file,) = search.list_shards(path, "a manifest", lambda name: True)
    if file.size > _MAX_MANIFEST_BYTES:
        raise DataError(f"{file.name} is over {_MAX_MANIFEST_BYTES:,} bytes, too large for a manifest.")
    folder, entries = _get_folder(file), decode(file.content().tobytes(), file.name)
    if not entries:
        raise DataError(f"{file.name} names no shards. Run `feedline index` again.")
    search.check_shard_count(len(entries))
    shards: list[Shard]
    if isinstance(folder, Url):
        cache = ShardCache.from_environment()
        shards = [LazyRemoteShard(folder.child(entry.name), cache, size=entry.size) for entry in entries]
    else:
        shards = [LocalShard(folder / entry.name) for entry in entries]
        for shard, entry in zip(shards, entries, strict=True):
            if shard.size != entry.size:
                raise make_size_error(shard, entry.size)
    return shards, [StatedCount(entry.rows, file.name, entry) for entry in entries]


def find_counts(shards: Sequence[Shard], listings: Listings) -> list[StatedCount | None]:
    """Return for each shard the count that a file near it states, if any does.

    Our manifest comes first. Other tools' counts say nothing of columns, so they serve only to save downloads.
    """
    counts: dict[Shard, StatedCount] = {}
    are_ignored = os.environ.get("FEEDLINE_IGNORE_COUNTS", "") not in ("", "0")
    if len(shards) > 1 and not are_ignored:  # one alone is about to be read anyway
        for folder, by_path in _list_candidate_folders(shards):
            if uncounted := {path: shard for path, shard in by_path.items() if shard not in counts}:
                counts |= _count_in_folder(folder, uncounted, listings)
        if remote := [shard for shard in shards if shard.is_remote and shard not in counts]:
            counts |= _count_by_stats_files(remote, listings)
    return [*map(counts.get, shards)]


def find_common_folder(shards: Sequence[Shard]) -> tuple[_Folder, _ShardsByPath] | None:
    """Return the lowest folder that holds all the shards, and their paths from it. None if their stores differ."""
    paths = [*map(_get_path, shards)]
    extremes = [path.split("/") for path in (min(paths), max(paths))]  # what those two share, all do
    top = "/".join(extremes[0][: count_common_folders(extremes)])
    if isinstance(first := shards[0], RemoteShard):
        return _relate_to(first.url.with_path(top + "/"), shards) if is_url(top) else None
    return None if any(shard.is_remote for shard in shards) else _relate_to(Path(top + "/"), shards)


def join_path(folder: _Folder, name: str) -> Path | Url:
    return folder.child(name) if isinstance(folder, Url) else folder / name


def encode(entries: Sequence[ManifestEntry]) -> bytes:
    return msgspec.json.encode(_Manifest(_VERSION, [*entries])) + b"\n"


def decode(content: bytes, name: str) -> list[ManifestEntry]:
    try:
        version = msgspec.json.decode(content, type=_Versioned).version
        entries = msgspec.json.decode(content, type=_Manifest).shards if version == _VERSION else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DataError(f"{name} is damaged ({error}). Run `feedline index` again.") from None
    if entries is None:
        raise DataError(f"{name} is of version {version}, and this feedline reads {_VERSION}. Upgrade it.")
    for entry in entries:
        if {"", ".", ".."} & {*entry.name.replace("\\", "/").split("/")} or entry.name[1:3] in (":/", ":\\"):
            raise DataError(f"{name} names {entry.name!r:.200}, which is not a file below its folder.")
    return entries


def _get_folder(shard: Shard) -> _Folder:
    return shard.url.parent() if isinstance(shard, RemoteShard) else Path(shard.name).parent


def _get_path(shard: Shard) -> str:
    return shard.url.path if isinstance(shard, RemoteShard) else shard.name.replace(os.sep, "/")


def _relate_to(folder: _Folder, shards: Sequence[Shard]) -> tuple[_Folder, _ShardsByPath]:
    """Return a folder that holds the shards, with the shards by their paths from it."""
    start = len((folder.path if isinstance(folder, Url) else folder.as_posix()).rstrip("/")) + 1
    unescape = unquote if isinstance(folder, Url) and folder.is_http else str
    return folder, {unescape(_get_path(shard)[start:]): shard for shard in shards}


def _list_candidate_folders(shards: Sequence[Shard]) -> Iterator[tuple[_Folder, _ShardsByPath]]:
    """Yield where counts may lie: the common folder, its parent (as it may be a split), and each shard's own."""
    if common := find_common_folder(shards):
        yield common
        if isinstance(top := common[0], Path):
            yield _relate_to(top.parent, shards)
        elif is_url(top.parent().path.removesuffix("/")):
            yield _relate_to(top.parent(), shards)
    by_folder = defaultdict(list)
    for shard in shards:
        by_folder[_get_path(shard).rpartition("/")[0]].append(shard)
    if len(by_folder) > 1:
        yield from (_relate_to(_get_folder(members[0]), members) for members in by_folder.values())


def _count_in_folder(folder: _Folder, shards: _ShardsByPath, listings: Listings) -> dict[Shard, StatedCount]:
    if isinstance(folder, Path):
        return _count_by_manifest(folder, shards, listings)
    count_by_indexes: Callable[[], dict[Shard, StatedCount]]
    count_by_indexes = functools.partial(_count_by_index_files, folder, shards, listings)
    with ThreadPoolExecutor(1, "feedline-remote") as pool:
        if listings.peek(folder) is None:  # each name must be tried, so all share one round trip
            count_by_indexes = pool.submit(count_by_indexes).result
        counts = _count_by_manifest(folder, shards, listings)
        return counts if len(counts) == len(shards) else count_by_indexes() | counts


def _count_by_manifest(
    folder: _Folder, shards: _ShardsByPath, listings: Listings
) -> dict[Shard, StatedCount]:
    path = join_path(folder, FILE_NAME)
    if isinstance(folder, Url):
        content = _fetch(folder, FILE_NAME, listings, _MAX_MANIFEST_BYTES)
    else:
        is_there = os.path.isfile(folder / FILE_NAME)
        content = LocalShard(folder / FILE_NAME).read(0, _MAX_MANIFEST_BYTES) if is_there else None
    # Some servers answer at any address.
    if not (content and content.lstrip().startswith(b"{") and b'"version"' in content):
        return {}
    counts, stale, name = {}, [], str(path)
    for entry in decode(content, name):
        if (shard := shards.get(entry.name)) is None:
            continue
        if vars(shard).setdefault("size", entry.size) == entry.size:  # a lazy shard checks it later
            counts[shard] = StatedCount(entry.rows, name, entry)
        else:
            stale.append(entry.name)
    if stale:
        warn(
            f"{name} is out of date for {format_list(stale, 3)}, so those are read. Run `feedline index` again."
        )
    return counts


def _count_by_index_files(folder: Url, shards: _ShardsByPath, listings: Listings) -> dict[Shard, StatedCount]:
    listing = listings.peek(folder) or {}
    others = [name for name in listing if name.endswith(".json") and not name.endswith("_stats.json")]
    names = [*dict.fromkeys([*_INDEX_NAMES, *others[:_MAX_OTHER_INDEXES]])]
    max_bytes = _MAX_JSON_BYTES + _JSON_BYTES_PER_SHARD * max(len(shards), len(listing))
    documents = map_in_threads(lambda name: _fetch_json(folder, name, listings, max_bytes), names)
    counts: dict[Shard, StatedCount] = {}
    for name, document in zip(names, documents, strict=True):
        stated_by = str(folder.child(name))
        for path, rows, size in _parse_index_file(document, name):
            shard = shards.get(path.removeprefix("./"))
            if shard and _is_count(rows) and size in (None, vars(shard).get("size", size)):
                counts.setdefault(shard, StatedCount(rows, stated_by))
    return counts


def _parse_index_file(document: Any, name: str) -> list[tuple[str, Any, Any]]:
    """Return each shard's path, rows and size from an index file of wids, timm or OpenCLIP."""
    try:
        if "shardlist" in document:
            entries = document["shardlist"]
            paths = [_make_relative(entry["url"]) for entry in entries]
            uses = Counter(paths)
            pairs = zip(paths, entries, strict=True)
            return [
                (path, entry["nsamples"], entry.get("filesize")) for path, entry in pairs if uses[path] == 1
            ]
        if "splits" in document:
            return [
                (str(path), rows, None)
                for split in document["splits"].values()
                for path, rows in zip(split["filenames"], split["shard_lengths"], strict=True)
            ]
        return [(path, int(rows), None) for path, rows in document.items() if name == "sizes.json"]
    except (AttributeError, KeyError, TypeError, ValueError):  # it is some other file
        return []


def _make_relative(address: str) -> str:
    """Keep only the last part of an absolute address, which is often that of where the shards were made."""
    return address.rpartition("/")[2] if is_url(address) or address.startswith("/") else address


def _count_by_stats_files(shards: Sequence[Shard], listings: Listings) -> dict[Shard, StatedCount]:
    """Read img2dataset's `00000_stats.json`. The `00000.tar` beside it holds the downloads that succeeded."""

    def read_count(shard: Shard) -> StatedCount | None:
        folder, name = _get_folder(shard), f"{shard.file_name.removesuffix('.tar')}_stats.json"
        stats = _fetch_json(folder, name, listings, _MAX_JSON_BYTES) if isinstance(folder, Url) else None
        rows: Any = stats.get("successes") if isinstance(stats, dict) else None
        return StatedCount(rows, str(join_path(folder, name))) if _is_count(rows) else None

    numbered = [shard for shard in shards if shard.file_name.removesuffix(".tar").isdecimal()]
    counts = map_in_threads(read_count, numbered[:2])  # which spares a request for each, where there are none
    if any(counts):
        counts += map_in_threads(read_count, numbered[2:])
    return {shard: count for shard, count in zip(numbered, counts, strict=False) if count}


def _is_count(rows: object) -> bool:
    """Whether a stated count can be believed. Zero cannot: no fetch of that shard would ever prove it wrong."""
    return type(rows) is int and 0 < rows <= _MAX_COUNT


def _fetch_json(folder: Url, name: str, listings: Listings, max_bytes: int) -> Any:
    try:
        return msgspec.json.decode(_fetch(folder, name, listings, max_bytes) or b"null")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _fetch(folder: Url, name: str, listings: Listings, max_bytes: int) -> bytes | None:
    """Return a small file, or None if it is absent or refused: a URL may be signed for the shards alone."""
    listing = listings.peek(folder)
    if listing is not None and (name not in listing or (listing[name].size or 0) > max_bytes):
        return None
    try:
        return folder.child(name).read_bytes(max_bytes)
    except (FileNotFoundError, PermissionError, ValueError):
        return None
    except ConnectionError:
        if listing is None:  # which is how some servers say that they lack a file
            return None
        raise
