"""Listing the shards that paths, folders, globs, brace patterns and URLs name."""

import contextlib
import functools
import glob
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from feedline.core import checks
from feedline.core.errors import format_list, is_url
from feedline.core.imports import import_extra
from feedline.io.disk_cache import ShardCache
from feedline.io.remote import Status, Url
from feedline.sources.paths import Missing, PathLike, check_missing, is_hidden, require_path
from feedline.sources.shards.shard import (
    MAX_REQUESTS,
    LazyRemoteShard,
    Listings,
    LocalShard,
    RemoteShard,
    Shard,
    map_in_threads,
    shared_listings,
)
from feedline.sources.tree import Folder

Paths: TypeAlias = PathLike | Sequence[PathLike]
NameFilter: TypeAlias = Callable[[str], bool]

MAX_SHARDS = 250_000
MAX_MAPPED = 50_000  # Linux lets a process have about 65,000 maps

_MAX_DEPTH = 8  # remote folders
_MAX_SINGLE_REQUESTS = 8  # so few files are asked about sooner than a large folder is listed
_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")
_WILDCARD = re.compile(r"[*?[]")


def list_shards(paths: Paths, kind: str, accepts: NameFilter, missing: Missing = "error") -> list[Shard]:
    """Return the files that `paths` name, in the order given.

    Of the files in a folder or glob, only those whose names pass `accepts` are taken, in natural order.
    `kind` says in messages what was looked for.
    """
    patterns = normalize_paths(paths)
    locations = [
        location
        for pattern in ([patterns] if isinstance(patterns, str) else patterns)
        for location in ([pattern] if _exists(pattern) else _expand_braces(pattern))
    ]
    get_cache = functools.cache(ShardCache.from_environment)

    def list_location(location: str) -> list[Shard]:
        if location.startswith("file://"):
            from urllib.request import url2pathname

            location = url2pathname(location.removeprefix("file://"))
        try:
            if is_url(location):
                return _list_remote(Url(location), kind, accepts, get_cache(), listings)
            return _list_local(location, kind, accepts)
        except FileNotFoundError as error:
            if len(locations) == 1:
                raise
            if missing == "error":
                raise FileNotFoundError(f'{error} To go on without, pass missing="skip".') from None
            return []

    urls = [Url(text) for text in locations if is_url(text) and not text.startswith("file://")]
    by_location: dict[str, list[Shard]] = {}
    with shared_listings() as listings:
        if len(urls) > _MAX_SINGLE_REQUESTS and check_missing(missing) == "error":
            by_location = _resolve_in_bulk(urls, get_cache(), listings)
        remaining = [location for location in locations if location not in by_location]
        listed = map_in_threads(list_location, remaining, MAX_REQUESTS if urls else 1)
    by_location.update(zip(remaining, listed, strict=True))
    shards = [shard for location in locations for shard in by_location[location]]
    if not shards:
        raise FileNotFoundError(f"Looked for {kind} in {len(locations):,} places, and found none.")
    check_shard_count(len(shards))
    return shards


def normalize_paths(paths: Paths) -> str | list[str]:
    """Check a reader's path argument, and return it as a string or a list of strings."""
    if isinstance(paths, str | os.PathLike):
        return os.fspath(paths)
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError(
            f"path must be a path, a pattern, a URL or a list of them, not {type(paths).__name__}"
        )
    if not paths:
        raise ValueError("The list of paths is empty. Give at least one")
    return [os.fspath(path) for path in paths]


def record_arguments(
    paths: Paths, columns: str | Sequence[str] | None, split: str | None, decode: bool, missing: Missing
) -> dict[str, object]:
    """Check the arguments that every reader of shards takes, and return them as JSON can hold them."""
    return {
        "path_or_paths": normalize_paths(paths),
        "columns": None if columns is None else checks.require_names("columns", columns),
        "split": split,
        "decode": checks.require_bool("decode", decode),
        "missing": check_missing(missing),
    }


def record_open_call(
    path: PathLike, split: str | None, missing: Missing = "error"
) -> tuple[str, dict[str, object]]:
    """Return the call to record for a dataset whose only public reader is `fl.open`."""
    return "open", {"path": normalize_paths(path), "split": split, "missing": missing}


def is_url_or_pattern(path: object) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    text = os.fspath(path)
    return is_url(text) or (bool(re.search(r"[*?[{]", text)) and not _exists(text))


def check_shard_count(count: int, limit: int = MAX_SHARDS) -> None:
    if count > limit:
        raise ValueError(f"That is more than {limit:,} shards. Open fewer, or write larger ones.")


def natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key under which shard 2 comes before shard 10."""
    parts = re.split(r"([0-9]{1,30})", name.replace(os.sep, "/"))
    return [*(int(part) if index % 2 else part for index, part in enumerate(parts)), 0, name]


def _expand_braces(pattern: str) -> list[str]:
    """Expand `a-{08..10}` and `{a,b}` as a shell does."""
    if not re.search(r"\{[^}]*\{", pattern):  # with no nested braces, the count is known at once
        counts = (
            words.count(",") + 1 if words else abs(int(last) - int(first)) + 1
            for first, last, words in _BRACES.findall(pattern)
        )
        check_shard_count(math.prod(counts))
    expanded, pending = [], [pattern]
    while pending:
        text = pending.pop()
        if not (match := _BRACES.search(text)):
            expanded.append(text)
            continue
        first, last, words = match.groups()
        if words is None:
            step = 1 if int(first) <= int(last) else -1
            width = max(len(end) if end.startswith("0") else 0 for end in (first, last))
            numbers = range(int(first), int(last) + step, step)[: MAX_SHARDS + 1]
            options = [str(number).zfill(width) for number in numbers]
        else:
            options = words.split(",")
        pending += [text[: match.start()] + option + text[match.end() :] for option in reversed(options)]
        check_shard_count(len(expanded) + len(pending))
    return list(dict.fromkeys(expanded))


def _exists(text: str) -> bool:
    return not is_url(text) and os.path.exists(os.path.expanduser(text))


def _list_local(location: str, kind: str, accepts: NameFilter) -> list[Shard]:
    if _WILDCARD.search(location) and not _exists(location):
        matches = glob.glob(os.path.expanduser(location), recursive=True)
        files = {str(path.absolute()): path.name for path in map(Path, matches) if not path.is_dir()}
        found_in = None
    elif (path := require_path(location, kind)).is_dir():
        folders = Folder.require(path, kind).walk(
            lambda parent: (child for child in parent.folders if not _is_scratch(child.name))
        )
        files = {
            os.path.join(folder.path, name): name
            for folder in folders
            for name in folder.listing.files + folder.listing.broken
        }
        found_in = str(path)
    else:
        return [LocalShard(path, is_explicit=True)]
    return _make_shards(
        files, accepts, lambda name: LocalShard(require_path(name, kind)), f"{kind} at {location}", found_in
    )


def _list_remote(
    url: Url, kind: str, accepts: NameFilter, cache: ShardCache, listings: Listings
) -> list[Shard]:
    statuses: dict[Url, Status] = {}
    if wildcard := _find_wildcard(url):
        top, pattern = url.path[: wildcard.start()].rpartition("/")[0], url.path
        depth = _MAX_DEPTH if "**" in pattern else pattern.count("/", len(top) + 1)
        regex = re.compile(import_extra("fsspec.utils", extra="remote").glob_translate(pattern))
        with contextlib.suppress(FileNotFoundError):
            below = _walk(url.with_path(top + "/"), depth, listings)
            statuses = {file: status for file, status in below if regex.match(file.path)}
    elif listings.peek(url) or (status := _require_status(url, kind)).is_folder:
        statuses = dict(_walk(url, _MAX_DEPTH, listings))
    else:
        return [RemoteShard(url, status, cache, is_explicit=True)]
    urls = {str(file): file for file in statuses}
    return _make_shards(
        {name: file.file_name for name, file in urls.items()},
        accepts,
        lambda name: _make_remote_shard(urls[name], statuses[urls[name]], cache),
        f"{kind} at {url}",
        None if wildcard else str(url),
    )


def _make_shards(
    files: dict[str, str], accepts: NameFilter, make: Callable[[str], Shard], what: str, found_in: str | None
) -> list[Shard]:
    """Make shards of the accepted files of a folder or glob. `files` maps full names to file names."""
    names = sorted((name for name in files if accepts(files[name])), key=natural_sort_key)
    if not names:
        present = f"only {format_list(sorted(files.values()))}" if files else "no files"
        raise FileNotFoundError(f"Looked for {what}, and found {present}.")
    check_shard_count(len(names))
    shards = [*map(make, names)]
    for shard in shards:
        shard.found_in = found_in
    return shards


def _resolve_in_bulk(urls: Sequence[Url], cache: ShardCache, listings: Listings) -> dict[str, list[Shard]]:
    """Return, by URL, the shards that need no request of their own: listed files, and tars served over HTTP."""
    for folder, count in Counter(url.parent() for url in urls if not url.is_http).items():
        if count > _MAX_SINGLE_REQUESTS and not _WILDCARD.search(folder.path):
            # Reading may be all that is allowed.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                listings.list_folder(folder)
    shards: dict[str, list[Shard]] = {}
    for url in urls:
        if _find_wildcard(url):
            continue
        if url.is_http and url.path.endswith(".tar"):
            shard = LazyRemoteShard(url, cache, is_explicit=True)
            shards[url.text] = [listings.lazy_shards.setdefault(url, shard)]
        elif (status := (listings.peek(url.parent()) or {}).get(url.file_name)) and not status.is_folder:
            shards[url.text] = [_make_remote_shard(url, status, cache, is_explicit=True)]
    return shards


def _make_remote_shard(url: Url, status: Status, cache: ShardCache, is_explicit: bool = False) -> Shard:
    """Make a shard from an entry of a listing, which may lack the size or the version."""
    if status.size is None or status.version is None:
        return LazyRemoteShard(url, cache, is_explicit)
    return RemoteShard(url, status, cache, is_explicit)


def _find_wildcard(url: Url) -> re.Match[str] | None:
    """Find the first wildcard after the host, which may itself hold brackets."""
    start = url.path.index("://") + 3
    return _WILDCARD.search(url.path, max(url.path.find("/", start), start))


def _require_status(url: Url, kind: str) -> Status:
    try:
        return url.status()
    except FileNotFoundError:
        raise FileNotFoundError(f"Looked for {kind} at {url}, which does not exist.") from None


def _walk(folder: Url, depth: int, listings: Listings) -> Iterator[tuple[Url, Status]]:
    for name, status in listings.list_folder(folder).items():
        if not name.startswith(".") and not status.is_folder:
            yield folder.child(name), status
        elif status.is_folder and not _is_scratch(name) and depth:
            yield from _walk(folder.child(name), depth - 1, listings)


def _is_scratch(folder: str) -> bool:
    """Whether a folder is hidden, or is like `_temporary`, where Spark and Hadoop leave failed tasks' output."""
    return is_hidden(folder) or (folder.startswith("_") and "=" not in folder)
