"""From paths, folders, globs, brace patterns and URLs to shards, each local or fetched as it is needed."""

import contextlib
import functools
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path
from typing import TypeAlias, TypeVar

from feedline.core.errors import listing
from feedline.core.extras import need
from feedline.sources.paths import PathLike, existing, is_hidden, levels
from feedline.sources.shards import names
from feedline.sources.shards.cache import ShardCache
from feedline.sources.shards.shard import LocalShard, RemoteShard, Shard
from feedline.sources.shards.urls import Status, Url, is_url

Paths: TypeAlias = PathLike | Sequence[PathLike]
Item = TypeVar("Item")
Result = TypeVar("Result")

DEEPEST = 8  # folders

_AT_ONCE = 8
_MOST_CARD = 1 << 20  # characters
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


def is_url_or_pattern(path: object) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    text = os.fspath(path)
    return is_url(text) or (bool(re.search(r"[*?[{]", text)) and not _exists(text))


def find(paths: Paths, looked_for: str, belongs: Callable[[str], bool]) -> list[Shard]:
    """The files in the order given. Of those in a folder or glob, the ones whose names belong."""
    texts = [texts] if isinstance(texts := given(paths), str) else texts
    places = [each for text in texts for each in ([text] if _exists(text) else names.expanded(text))]
    cache = functools.cache(ShardCache.from_environment)

    def at(place: str) -> list[Shard]:
        if place.startswith("file://"):
            from urllib.request import url2pathname

            place = url2pathname(place.removeprefix("file://"))
        if is_url(place):
            return _remote(Url(place), looked_for, belongs, cache())
        return _local(place, looked_for, belongs)

    shards = [shard for found in _mapped(at, places, any(map(is_url, places))) for shard in found]
    names.check_count(len(shards))
    return shards


def each(function: Callable[[Shard], Result], shards: Sequence[Shard]) -> list[Result]:
    """In order, and several at once where that means waiting for a network."""
    return _mapped(function, shards, any(shard.is_remote for shard in shards))


def holds(path: Path, belongs: Callable[[str], bool], starts_like: Callable[[bytes], bool]) -> bool:
    """Whether this is a file of a format, or a folder with one. The first in a folder may be damaged."""
    files = (file for level in levels(path) for file in level if belongs(file.name))
    return any(
        starts_like(LocalShard(file).head())
        for file in (files if path.is_dir() else [path])
        if file.is_file()
    )


def splits_at(path: PathLike, starts_like: Callable[[bytes], bool]) -> tuple[str, ...]:
    files = find(path, "shards", lambda name: True)
    return names.splits_among([*compress(files, map(starts_like, each(Shard.head, files)))])


def call_of_open(path: PathLike, split: str | None) -> tuple[str, dict[str, object]]:
    """Saved datasets and loader states know the validation shards by the whole word."""
    return "open", {"path": given(path), "split": "validation" if split == "val" else split}


def _exists(text: str) -> bool:
    return not is_url(text) and os.path.exists(os.path.expanduser(text))


def _mapped(function: Callable[[Item], Result], items: Sequence[Item], waits: bool) -> list[Result]:
    if not waits or len(items) < 2:
        return [*map(function, items)]
    with ThreadPoolExecutor(_AT_ONCE, "feedline-remote") as pool:
        return [*pool.map(function, items)]


def _local(text: str, looked_for: str, belongs: Callable[[str], bool]) -> list[Shard]:
    if is_glob := bool(_MAGIC.search(text)) and not _exists(text):
        matches = [Path(match).absolute() for match in glob.glob(os.path.expanduser(text), recursive=True)]
    elif (path := existing(text, looked_for)).is_dir():
        matches = [*_files_in(path, DEEPEST)]
    else:
        return [LocalShard(path, named=True)]
    files = {str(path): path.name for path in matches if not path.is_dir()}
    chosen = _chosen(files, belongs, f"{looked_for} at {text}", is_glob)
    if not is_glob:
        names.warn_of_configurations(chosen, _card(path))
    return [LocalShard(existing(name, looked_for)) for name in chosen]


def _card(folder: Path) -> str:
    """The YAML at the top of a repository's README."""
    with contextlib.suppress(OSError), (folder / "README.md").open(errors="replace") as file:
        if (text := file.read(_MOST_CARD)).startswith("---"):
            return text.partition("\n---")[0]
    return ""


def _files_in(folder: Path, depth: int) -> Iterator[Path]:
    """A folder that cannot be read is an error, as it may hold rows."""
    for path in folder.iterdir():
        if not is_hidden(path.name):
            yield from _files_in(path, depth - 1) if depth and path.is_dir() else [path]


def _remote(url: Url, looked_for: str, belongs: Callable[[str], bool], cache: ShardCache) -> list[Shard]:
    start = url.path.index("://") + 3
    if magic := _MAGIC.search(url.path, max(url.path.find("/", start), start)):
        top, pattern = url.path[: magic.start()].rpartition("/")[0], url.path
        depth = DEEPEST if "**" in pattern else pattern.count("/", len(top) + 1)
        matches = re.compile(need("fsspec.utils", extra="remote").glob_translate(pattern)).match
        urls = []
        with contextlib.suppress(FileNotFoundError):
            urls = [each for each in _walk(url.with_path(top + "/"), depth) if matches(each.path)]
    elif (status := _status(url, looked_for)).is_folder:
        urls = [*_walk(url, DEEPEST)]
    else:
        return [RemoteShard(url, status, cache, named=True)]
    by_name = {str(each): each for each in urls}
    files = {name: each.file_name for name, each in by_name.items()}
    chosen = [by_name[name] for name in _chosen(files, belongs, f"{looked_for} at {url}", bool(magic))]
    if not magic:
        names.warn_of_configurations([*map(str, chosen)])
    return _mapped(lambda each: RemoteShard(each, each.status(), cache), chosen, waits=True)


def _status(url: Url, looked_for: str) -> Status:
    try:
        return url.status()
    except FileNotFoundError:
        raise FileNotFoundError(f"Looked for {looked_for} at {url}, which does not exist.") from None


def _walk(folder: Url, depth: int) -> Iterator[Url]:
    for name, is_folder in folder.entries().items():
        if not name.startswith(".") and not is_folder:
            yield folder.child(name)
        elif not name.startswith(".") and depth:
            yield from _walk(folder.child(name), depth - 1)


def _chosen(files: dict[str, str], belongs: Callable[[str], bool], sought: str, is_glob: bool) -> list[str]:
    """`files` has the file name for each full name."""
    chosen = sorted((name for name in files if belongs(files[name])), key=names.natural)
    if not chosen:
        found = f"only {listing(sorted(files.values()))}" if files else "no files"
        raise FileNotFoundError(f"Looked for {sought}, and found {found}.")
    names.check_count(len(chosen))
    if not is_glob:
        names.warn_of_gaps(chosen)
    return chosen
