"""From paths, folders, globs, brace patterns and URLs to shards, each local or fetched as it is needed."""

import contextlib
import functools
import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias, TypeVar

from feedline.core import checks
from feedline.core.errors import listing
from feedline.core.extras import need
from feedline.core.urls import is_url
from feedline.sources.missing import Missing, check_missing
from feedline.sources.paths import PathLike, existing, is_hidden
from feedline.sources.shards import names
from feedline.sources.shards.cache import ShardCache
from feedline.sources.shards.listings import Listings, UnlistedShard, shared_listings
from feedline.sources.shards.shard import LocalShard, RemoteShard, Shard
from feedline.sources.shards.urls import Status, Url
from feedline.sources.tree import Folder
from feedline.sources.tree import search as search_folder

Paths: TypeAlias = PathLike | Sequence[PathLike]
Item = TypeVar("Item")
Result = TypeVar("Result")

DEEPEST = 8  # folders
REQUESTS_AT_ONCE, DOWNLOADS_AT_ONCE = 32, 8

_FEW = 8  # named files, which are asked about sooner than a large folder is listed
_MAGIC = re.compile(r"[*?[]")


def given(paths: Paths) -> str | list[str]:
    """The argument as JSON can hold it."""
    if isinstance(paths, str | os.PathLike):
        return os.fspath(paths)
    if not isinstance(paths, list | tuple) or not all(isinstance(each, str | os.PathLike) for each in paths):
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
        "path_or_paths": given(paths),
        "columns": None if columns is None else checks.names("columns", columns),
        "split": split,
        "decode": checks.flag("decode", decode),
        "missing": check_missing(missing),
    }


def is_url_or_pattern(path: object) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    text = os.fspath(path)
    return is_url(text) or (bool(re.search(r"[*?[{]", text)) and not _exists(text))


def find(
    paths: Paths, looked_for: str, belongs: Callable[[str], bool], missing: Missing = "error"
) -> list[Shard]:
    """The files in the order given. Of those in a folder or glob, the ones whose names belong."""
    texts = [texts] if isinstance(texts := given(paths), str) else texts
    places = [each for text in texts for each in ([text] if _exists(text) else names.expanded(text))]
    cache = functools.cache(ShardCache.from_environment)

    def at(place: str) -> list[Shard]:
        if place.startswith("file://"):
            from urllib.request import url2pathname

            place = url2pathname(place.removeprefix("file://"))
        try:
            if is_url(place):
                return _remote(Url(place), looked_for, belongs, cache(), listings)
            return _local(place, looked_for, belongs)
        except FileNotFoundError as error:
            if len(places) == 1:
                raise
            if missing == "error":
                raise FileNotFoundError(f'{error} To go on without, pass missing="skip".') from None
            return []

    with shared_listings() as listings:
        urls = [Url(place) for place in places if is_url(place) and not place.startswith("file://")]
        found = (
            _of_many(urls, cache(), listings)
            if len(urls) > _FEW and check_missing(missing) == "error"
            else {}
        )
        others = [place for place in places if place not in found]
        found.update(zip(others, side_by_side(at, others, REQUESTS_AT_ONCE if urls else 1), strict=True))
    shards = [shard for place in places for shard in found[place]]
    if not shards:
        raise FileNotFoundError(f"Looked for {looked_for} in {len(places):,} places, and found none.")
    names.check_count(len(shards))
    return shards


def each(function: Callable[[Shard], Result], shards: Sequence[Shard]) -> list[Result]:
    """In order, and several at once where that means waiting for a network."""
    return side_by_side(function, shards, REQUESTS_AT_ONCE if any(shard.is_remote for shard in shards) else 1)


def side_by_side(
    function: Callable[[Item], Result], items: Sequence[Item], at_once: int = REQUESTS_AT_ONCE
) -> list[Result]:
    if min(at_once, len(items)) < 2:
        return [*map(function, items)]
    with ThreadPoolExecutor(at_once, "feedline-remote") as pool:
        return [*pool.map(function, items)]


def holds(path: Path, belongs: Callable[[str], bool], starts_like: Callable[[bytes], bool]) -> bool:
    """Whether this is a file of a format, or a folder with one. The first in a folder may be damaged."""
    files = (file for level in search_folder(path) for file in level if belongs(file.name))
    return any(
        starts_like(LocalShard(file).head())
        for file in (files if path.is_dir() else [path])
        if file.is_file()
    )


def call_of_open(
    path: PathLike, split: str | None, missing: Missing = "error"
) -> tuple[str, dict[str, object]]:
    return "open", {"path": given(path), "split": split, "missing": missing}


def _exists(text: str) -> bool:
    return not is_url(text) and os.path.exists(os.path.expanduser(text))


def _local(text: str, looked_for: str, belongs: Callable[[str], bool]) -> list[Shard]:
    if is_glob := bool(_MAGIC.search(text)) and not _exists(text):
        matches = [Path(match).absolute() for match in glob.glob(os.path.expanduser(text), recursive=True)]
        files = {str(path): path.name for path in matches if not path.is_dir()}
    elif (path := existing(text, looked_for)).is_dir():
        folders = Folder.require(path, looked_for).walk(
            lambda each: (f for f in each.folders if not _is_scratch(f.name))
        )
        files = {
            os.path.join(each.path, name): name
            for each in folders
            for name in each.listing.files + each.listing.broken
        }
    else:
        return [LocalShard(path, named=True)]
    shards = [
        LocalShard(existing(name, looked_for)) for name in _chosen(files, belongs, f"{looked_for} at {text}")
    ]
    return _mark_folder(shards, None if is_glob else str(path))


def _is_scratch(folder: str) -> bool:
    """Spark and Hadoop leave the output of failed tasks in `_temporary`."""
    return is_hidden(folder) or (folder.startswith("_") and "=" not in folder)


def _mark_folder(shards: Sequence[Shard], folder: str | None) -> list[Shard]:
    for shard in shards:
        shard.found_in = folder
    return [*shards]


def _of_many(urls: Sequence[Url], cache: ShardCache, listings: Listings) -> dict[str, list[Shard]]:
    """Those of these named files that take no request each, by their URLs."""
    for folder, count in Counter(url.parent() for url in urls if not url.is_http).items():
        if count > _FEW and not _MAGIC.search(folder.path):
            with contextlib.suppress(
                FileNotFoundError, PermissionError
            ):  # reading may be all that is allowed
                listings.of(folder)
    found: dict[str, list[Shard]] = {}
    for url in (url for url in urls if not _magic_in(url)):
        if url.is_http and url.path.endswith(".tar"):
            found[url.text] = [listings.named.setdefault(url, UnlistedShard(url, cache, named=True))]
        elif (status := (listings.known(url.parent()) or {}).get(url.file_name)) and not status.is_folder:
            found[url.text] = [_listed(url, status, cache, named=True)]
    return found


def _listed(url: Url, status: Status, cache: ShardCache, named: bool = False) -> Shard:
    if status.size is None or status.version is None:
        return UnlistedShard(url, cache, named)
    return RemoteShard(url, status, cache, named)


def _magic_in(url: Url) -> re.Match[str] | None:
    start = url.path.index("://") + 3
    return _MAGIC.search(url.path, max(url.path.find("/", start), start))


def _remote(
    url: Url, looked_for: str, belongs: Callable[[str], bool], cache: ShardCache, listings: Listings
) -> list[Shard]:
    if magic := _magic_in(url):
        top, pattern = url.path[: magic.start()].rpartition("/")[0], url.path
        depth = DEEPEST if "**" in pattern else pattern.count("/", len(top) + 1)
        matches = re.compile(need("fsspec.utils", extra="remote").glob_translate(pattern)).match
        found = []
        with contextlib.suppress(FileNotFoundError):
            found = [
                each for each in _walk(url.with_path(top + "/"), depth, listings) if matches(each[0].path)
            ]
    elif listings.known(url) or (status := _status(url, looked_for)).is_folder:
        found = [*_walk(url, DEEPEST, listings)]
    else:
        return [RemoteShard(url, status, cache, named=True)]
    by_name = {str(each[0]): each for each in found}
    files = {name: each[0].file_name for name, each in by_name.items()}
    chosen = _chosen(files, belongs, f"{looked_for} at {url}")
    return _mark_folder([_listed(*by_name[name], cache) for name in chosen], None if magic else str(url))


def _status(url: Url, looked_for: str) -> Status:
    try:
        return url.status()
    except FileNotFoundError:
        raise FileNotFoundError(f"Looked for {looked_for} at {url}, which does not exist.") from None


def _walk(folder: Url, depth: int, listings: Listings) -> Iterator[tuple[Url, Status]]:
    for name, status in listings.of(folder).items():
        if not name.startswith(".") and not status.is_folder:
            yield folder.child(name), status
        elif status.is_folder and not _is_scratch(name) and depth:
            yield from _walk(folder.child(name), depth - 1, listings)


def _chosen(files: dict[str, str], belongs: Callable[[str], bool], sought: str) -> list[str]:
    """`files` has the file name for each full name."""
    chosen = sorted((name for name in files if belongs(files[name])), key=names.natural)
    if not chosen:
        found = f"only {listing(sorted(files.values()))}" if files else "no files"
        raise FileNotFoundError(f"Looked for {sought}, and found {found}.")
    names.check_count(len(chosen))
    return chosen
