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
from feedline.sources.shards.shard import Listings, LocalShard, RemoteShard, Shard, UnlistedShard, resized

NAME = "feedline.manifest"
VERSION = 1
MAX_BYTES = 256 * 2**20

Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]

Folder: TypeAlias = Path | Url

_USUAL = "_info.json", "info.json", "sizes.json", "shardindex.json", "wids-meta.json"
_MAX_OTHERS = 8  # JSON files that are tried in a folder, as a wids index may have any name
_MAX_NOTE_BYTES, _NOTE_BYTES_A_SHARD = 2**20, 512


class Entry(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    name: str
    """Its path from the manifest's folder."""
    size: Annotated[int, msgspec.Meta(ge=0, le=2**60)]
    rows: Count
    files: dict[str, Count]
    """How many have each extension."""
    doubled: tuple[str, ...] = ()
    """The families of extensions, such as "image", of which some sample has two."""


class _Versioned(msgspec.Struct):
    version: int


class _Manifest(_Versioned):
    shards: list[Entry]


def encoded(entries: Sequence[Entry]) -> bytes:
    return msgspec.json.encode(_Manifest(VERSION, [*entries])) + b"\n"


def decoded(content: bytes, where: str) -> list[Entry]:
    try:
        version = msgspec.json.decode(content, type=_Versioned).version
        entries = msgspec.json.decode(content, type=_Manifest).shards if version == VERSION else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DataError(f"{where} is damaged ({error}). Run `feedline index` again.") from None
    if entries is None:
        raise DataError(f"{where} is of version {version}, and this feedline reads {VERSION}. Upgrade it.")
    for entry in entries:
        if {"", ".", ".."} & {*entry.name.replace("\\", "/").split("/")} or entry.name[1:3] in (":/", ":\\"):
            raise DataError(f"{where} names {entry.name!r:.200}, which is not a file below its folder.")
    return entries


class Stated(NamedTuple):
    rows: int
    by: str
    """The file that says so."""
    entry: Entry | None = None


def listed_in(path: str) -> tuple[list[Shard], list[Stated]]:
    """The shards of a manifest, with no request but for the manifest."""
    (file,) = search.find(path, "a manifest", lambda name: True)
    if file.size > MAX_BYTES:
        raise DataError(f"{file.name} is over {MAX_BYTES:,} bytes, too large for a manifest.")
    folder, entries = folder_of(file), decoded(file.content().tobytes(), file.name)
    if not entries:
        raise DataError(f"{file.name} names no shards. Run `feedline index` again.")
    search.check_count(len(entries))
    shards: list[Shard]
    if isinstance(folder, Url):
        cache = ShardCache.from_environment()
        shards = [UnlistedShard(folder.child(entry.name), cache, size=entry.size) for entry in entries]
    else:
        shards = [LocalShard(folder / entry.name) for entry in entries]
        for shard, entry in zip(shards, entries, strict=True):
            if shard.size != entry.size:
                raise DataError(resized(shard.name, shard.size, entry.size))
    return shards, [Stated(entry.rows, file.name, entry) for entry in entries]


def stated_for(shards: Sequence[Shard], listings: Listings) -> list[Stated | None]:
    """Our manifest comes first. Others' counts say nothing of columns, so they serve only to save downloads."""
    found: dict[Shard, Stated] = {}
    are_ignored = os.environ.get("FEEDLINE_IGNORE_COUNTS", "") not in ("", "0")
    if len(shards) > 1 and not are_ignored:  # one alone is about to be read anyway
        for folder, below in _by_folder(shards):
            if left := {name: shard for name, shard in below.items() if shard not in found}:
                found |= _by_files_in(folder, left, listings)
        if remote := [shard for shard in shards if shard.is_remote and shard not in found]:
            found |= _by_stats(remote, listings)
    return [*map(found.get, shards)]


def folder_of(shard: Shard) -> Folder:
    return shard._url.parent() if isinstance(shard, RemoteShard) else Path(shard.name).parent


def common_folder(shards: Sequence[Shard]) -> tuple[Folder, dict[str, Shard]] | None:
    """The lowest that holds them all, and their paths from it. None if they lie in different stores."""
    texts = [*map(_text, shards)]
    ends = [text.split("/") for text in (min(texts), max(texts))]  # what those two share, all do
    top = "/".join(ends[0][: search.shared_folders(ends)])
    if isinstance(first := shards[0], RemoteShard):
        return _below(first._url.with_path(top + "/"), shards) if is_url(top) else None
    return None if any(shard.is_remote for shard in shards) else _below(Path(top + "/"), shards)


def _text(shard: Shard) -> str:
    return shard._url.path if isinstance(shard, RemoteShard) else shard.name.replace(os.sep, "/")


def _below(folder: Folder, shards: Sequence[Shard]) -> tuple[Folder, dict[str, Shard]]:
    start = len((folder.path if isinstance(folder, Url) else folder.as_posix()).rstrip("/")) + 1
    plain = unquote if isinstance(folder, Url) and folder.is_http else str
    return folder, {plain(_text(shard)[start:]): shard for shard in shards}


def _by_folder(shards: Sequence[Shard]) -> Iterator[tuple[Folder, dict[str, Shard]]]:
    """Where counts may lie: the folder of all, the one above it (this may be a split), and each shard's own."""
    if common := common_folder(shards):
        yield common
        if isinstance(top := common[0], Path):
            yield _below(top.parent, shards)
        elif is_url(top.parent().path.removesuffix("/")):
            yield _below(top.parent(), shards)
    together = defaultdict(list)
    for shard in shards:
        together[_text(shard).rpartition("/")[0]].append(shard)
    if len(together) > 1:
        yield from (_below(folder_of(some[0]), some) for some in together.values())


def _by_files_in(folder: Folder, shards: dict[str, Shard], listings: Listings) -> dict[Shard, Stated]:
    if isinstance(folder, Path):
        return _by_manifest(folder, shards, listings)
    others: Callable[[], dict[Shard, Stated]] = functools.partial(_by_index_files, folder, shards, listings)
    with ThreadPoolExecutor(1, "feedline-remote") as pool:
        if listings.known(folder) is None:  # each name must be tried, so all share one round trip
            others = pool.submit(others).result
        ours = _by_manifest(folder, shards, listings)
        return ours if len(ours) == len(shards) else others() | ours


def _by_manifest(folder: Folder, shards: dict[str, Shard], listings: Listings) -> dict[Shard, Stated]:
    found, stale, by = {}, [], _name_in(folder, NAME)
    for entry in _manifest_in(folder, listings):
        if (shard := shards.get(entry.name)) is None:
            continue
        if vars(shard).setdefault("size", entry.size) == entry.size:  # an unlisted one checks it later
            found[shard] = Stated(entry.rows, by, entry)
        else:
            stale.append(entry.name)
    if stale:
        warn(
            f"{by} is out of date for {format_list(stale, 3)}, so those are read. Run `feedline index` again."
        )
    return found


def _manifest_in(folder: Folder, listings: Listings) -> list[Entry]:
    name = NAME
    if isinstance(folder, Url):
        content = _fetched(folder, name, listings, MAX_BYTES)
    elif os.path.isfile(folder / name):
        content = LocalShard(folder / name).read(0, MAX_BYTES)
    else:
        return []
    # Some servers answer at any address.
    if not (content and content.lstrip().startswith(b"{") and b'"version"' in content):
        return []
    return decoded(content, _name_in(folder, name))


def _by_index_files(folder: Url, shards: dict[str, Shard], listings: Listings) -> dict[Shard, Stated]:
    there = listings.known(folder) or {}
    others = [name for name in there if name.endswith(".json") and not name.endswith("_stats.json")]
    tried = [*dict.fromkeys([*_USUAL, *others[:_MAX_OTHERS]])]
    most = _MAX_NOTE_BYTES + _NOTE_BYTES_A_SHARD * max(len(shards), len(there))
    notes = search.side_by_side(functools.partial(_json, folder, listings=listings, most=most), tried)
    found: dict[Shard, Stated] = {}
    for name, note in zip(tried, notes, strict=True):
        by = _name_in(folder, name)
        for path, rows, size in _counts_in(note, name):
            shard = shards.get(path.removeprefix("./"))
            if shard and _is_count(rows) and size in (None, vars(shard).get("size", size)):
                found.setdefault(shard, Stated(rows, by))
    return found


def _counts_in(note: Any, name: str) -> list[tuple[str, Any, Any]]:
    """Each shard's path, rows and size, in the index files of wids, timm and OpenCLIP."""
    try:
        if "shardlist" in note:
            # A whole address is often of where the shards were made, so only its last part is compared.
            paths = [_relative(each["url"]) for each in note["shardlist"]]
            uses = Counter(paths)
            pairs = zip(paths, note["shardlist"], strict=True)
            return [(path, each["nsamples"], each.get("filesize")) for path, each in pairs if uses[path] == 1]
        if "splits" in note:
            return [
                (str(path), rows, None)
                for split in note["splits"].values()
                for path, rows in zip(split["filenames"], split["shard_lengths"], strict=True)
            ]
        return [(path, int(rows), None) for path, rows in note.items() if name == "sizes.json"]
    except (AttributeError, KeyError, TypeError, ValueError):  # it is some other file
        return []


def _relative(address: str) -> str:
    return address.rpartition("/")[2] if is_url(address) or address.startswith("/") else address


def _by_stats(shards: Sequence[Shard], listings: Listings) -> dict[Shard, Stated]:
    """img2dataset leaves `00000_stats.json` beside `00000.tar`, which holds the downloads that succeeded."""

    def stated(shard: Shard) -> Stated | None:
        folder, name = folder_of(shard), f"{shard.file_name.removesuffix('.tar')}_stats.json"
        note = _json(folder, name, listings, _MAX_NOTE_BYTES) if isinstance(folder, Url) else None
        rows: Any = note.get("successes") if isinstance(note, dict) else None
        return Stated(rows, _name_in(folder, name)) if _is_count(rows) else None

    numbered = [shard for shard in shards if shard.file_name.removesuffix(".tar").isdecimal()]
    first = search.side_by_side(stated, numbered[:2])  # which spares a request for each, where there are none
    found = first + search.side_by_side(stated, numbered[2:] if any(first) else [])
    return {shard: each for shard, each in zip(numbered, found, strict=False) if each}


def _is_count(rows: object) -> bool:
    """Zero is not believed: the shard would never be fetched, so nothing could prove it wrong."""
    return type(rows) is int and 0 < rows <= 2**40


def _json(folder: Url, name: str, listings: Listings, most: int) -> Any:
    try:
        return msgspec.json.decode(_fetched(folder, name, listings, most) or b"null")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _fetched(folder: Url, name: str, listings: Listings, most: int) -> bytes | None:
    """None if it is absent, or if the store will not say: a URL may be signed for the shards alone."""
    there = listings.known(folder)
    if there is not None and (name not in there or (there[name].size or 0) > most):
        return None
    try:
        return folder.child(name).whole(most)
    except (FileNotFoundError, PermissionError, ValueError):
        return None
    except ConnectionError:
        if there is None:  # which is how some servers say that they lack a file
            return None
        raise


def _name_in(folder: Folder, name: str) -> str:
    return str(folder.child(name) if isinstance(folder, Url) else folder / name)
