"""From paths, globs, brace patterns and URLs to the shards of one split."""

import contextlib
import functools
import glob
import itertools
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

from feedline.core import checks
from feedline.core.errors import DataError, format_list, is_url
from feedline.core.imports import import_extra
from feedline.io.disk_cache import ShardCache
from feedline.io.remote import Status, Url
from feedline.sources.names import SPLITS, check_split, parse_name
from feedline.sources.paths import Missing, PathLike, check_missing, is_hidden, refuse_missing, require_path
from feedline.sources.shards.shard import (
    Listings,
    LocalShard,
    RemoteShard,
    Shard,
    UnlistedShard,
    shared_listings,
)
from feedline.sources.tree import Folder
from feedline.sources.tree import search as search_folder

MAX_SHARDS = 250_000
MAX_MAPPED = 50_000  # Linux lets a process have about 65,000 maps

_MAX_CARD = 1 << 20  # characters
_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")
_CONFIGURATION = re.compile(r"""^[- ]*config_name: *["']?([^\s"']+)""", re.MULTILINE)
_COUNTED = re.compile(r"(.*-)(\d{1,9})(-of-(\d{1,9})\b).*")
_NUMBERED = re.compile(r"(?P<series>(?:.*[/\\])?\D*?[-_.]?)(?P<number>\d{1,9})(?P<end>\.[a-z.]+)")
_GENERIC_SUFFIX = re.compile("shards?|parts?|chunks?")
_SPLIT_WORD = re.compile("[A-Za-z]+")

Paths: TypeAlias = PathLike | Sequence[PathLike]
Item = TypeVar("Item")
Result = TypeVar("Result")

DEEPEST = 8  # folders
REQUESTS_AT_ONCE, DOWNLOADS_AT_ONCE = 32, 8

_FEW = 8  # named files, which are asked about sooner than a large folder is listed
_MAGIC = re.compile(r"[*?[]")


def expanded(pattern: str) -> list[str]:
    """`a-{08..10}` and `{a,b}` as a shell expands them."""
    check_count(_most_expansions(pattern))
    done, waiting = [], [pattern]
    while waiting:
        text = waiting.pop()
        if not (match := _BRACES.search(text)):
            done.append(text)
            continue
        first, last, words = match.groups()
        if words is None:
            step = 1 if int(first) <= int(last) else -1
            width = max(len(end) if end.startswith("0") else 0 for end in (first, last))
            numbers = range(int(first), int(last) + step, step)[: MAX_SHARDS + 1]
            options = [str(number).zfill(width) for number in numbers]
        else:
            options = words.split(",")
        waiting += [text[: match.start()] + option + text[match.end() :] for option in reversed(options)]
        check_count(len(done) + len(waiting))
    return list(dict.fromkeys(done))


def _most_expansions(pattern: str) -> int:
    """Known at once, unless braces are nested."""
    if re.search(r"\{[^}]*\{", pattern):
        return 1
    return math.prod(
        words.count(",") + 1 if words else abs(int(last) - int(first)) + 1
        for first, last, words in _BRACES.findall(pattern)
    )


def check_count(shards: int, most: int = MAX_SHARDS) -> None:
    if shards > most:
        raise ValueError(f"That is more than {most:,} shards. Open fewer, or write larger ones.")


def natural(name: str) -> list[str | int]:
    """A sort key under which shard 2 comes before shard 10."""
    parts = re.split(r"([0-9]{1,30})", name.replace(os.sep, "/"))
    return [*(int(part) if place % 2 else part for place, part in enumerate(parts)), 0, name]


def list_absent(names: Sequence[str]) -> dict[str, str]:
    """The shards that a count such as `00001-of-00004` or a gap in the numbers shows to be absent."""
    series: dict[tuple[str, int, str, int], set[int]] = defaultdict(set)
    for name in names:
        if match := _COUNTED.fullmatch(name):
            series[match[1], len(match[2]), match[3], int(match[4])].add(int(match[2]))
        elif (match := _NUMBERED.fullmatch(name)) and match["number"].startswith("0"):
            series[match["series"], len(match["number"]), match["end"], 0].add(int(match["number"]))
    absent: dict[str, str] = {}
    for (start, width, end, total), numbers in series.items():
        first = int(max(numbers) == total) if total else min(numbers)
        expected = range(first, first + total if total else max(numbers))
        # Numbers that are far apart are offsets or dates.
        if len(numbers) < total or (not total and first < 2 and len(expected) <= 2 * len(numbers)):
            problem = f"it is missing, of the {total or len(expected) + 1:,} numbered files. Fetch it."
            gaps = (number for number in expected[:MAX_SHARDS] if number not in numbers)
            absent |= {f"{start}{number:0{width}}{end}": problem for number in gaps}
    return absent


def shared_folders(paths: Sequence[Sequence[str]]) -> int:
    return len([*itertools.takewhile(_all_equal, zip(*(parts[:-1] for parts in paths), strict=False))])


class _Place(NamedTuple):
    """What the path of a shard says, from the folder that holds them all."""

    split: str | None
    dataset: str
    """What comes before the split, as `en/` does in `en/train-0.parquet`. With no split, the name of its series."""
    variant: str = ""
    """What qualifies the split, as `extra` does in `train_extra-0.parquet`."""
    is_apart: bool = False
    """The variant is a split of its own, as a folder or a name in Hugging Face's form shows."""

    @property
    def name(self) -> str:
        return self.dataset + self.variant or self.split or ""


def _place(path: str) -> _Place:
    if not (words := [word for word in _SPLIT_WORD.finditer(path) if _split_of_word(word[0])]):
        numbered = _NUMBERED.fullmatch(_COUNTED.sub(r"\g<1>0.x", path.rpartition("/")[2]))
        return _Place(
            None,
            numbered["series"].rstrip("-_.")
            if numbered and re.search("[a-z][-_]$", numbered["series"])
            else "",
        )
    folder, slash, start = path[: words[0].start()].rpartition("/")
    is_partition = "=" in path  # of one table, as in `year=2020/`
    dataset = "" if is_partition else folder + slash + re.sub(r"[-_.]*\d+[-_.]*", "", start)
    after = re.match(r"_([a-z]+)(?![a-z\d])(/|.*-of-)?", path[words[-1].end() :])
    variant = (
        after[1]
        if after and not _GENERIC_SUFFIX.fullmatch(after[1]) and not parse_name(after[1]).is_generic
        else ""
    )
    return _Place(_split_of_word(words[-1][0]), dataset, variant, bool(variant and after and after[2]))


def _split_of_word(word: str) -> str | None:
    name = parse_name(word)
    return name.split if name.is_generic else None


def _group(shards: Sequence[Shard]) -> dict[_Place, list[Shard]]:
    folders = [re.split(r"[/\\]", shard.name) for shard in shards]
    shared = shared_folders(folders)
    groups = defaultdict(list)
    for shard, parts in zip(shards, folders, strict=True):
        # Of the folders that all share, only one with a split's very name counts: not `my-test-data`.
        last_shared = [part for part in parts[shared - 1 : shared] if part.isalpha() and _split_of_word(part)]
        groups[_place("/".join([*last_shared, *parts[shared:]]))].append(shard)
    # Variants are only the names of shards, unless the plain split lies beside them.
    merged: dict[_Place, list[Shard]] = defaultdict(list)
    for place, members in groups.items():
        plain = _Place(place.split, place.dataset)
        is_named = plain in groups and not re.fullmatch("[a-f]+", place.variant)  # or it is a hash
        merged[place if is_named else plain] += members
    return merged


def splits_among(shards: Sequence[Shard]) -> tuple[str, ...]:
    """Empty unless some are set apart for validation or testing."""
    found = {place.split or "train" for place in _group(shards)}
    return () if found == {"train"} else tuple(split for split in SPLITS if split in found)


def choose_shards(shards: Sequence[Shard], split: str | None, missing: Missing) -> list[Shard]:
    """Return the shards of a split. Those whose names give none are for training, if no others are."""
    if not (split := check_split(split)):
        return _require_one_split(shards, missing)
    groups = _group(shards)
    there = {place.split for place in groups}
    if split == "all":
        chosen = [place for name in (*SPLITS, None) for place in groups if place.split == name]
    else:
        wanted = None if split == "train" and "train" not in there else split
        chosen = [place for place in groups if place.split == wanted and not place.is_apart]
    if not chosen:
        raise DataError(
            f"No file is named as the {split} split among {format_list(shard.file_name for shard in shards)}. "
            f"The splits there: {format_list(name for name in SPLITS if name in there)}. "
            'Pass one, or "all", or name files with a glob.'
        )
    by_split = [[place for place in chosen if place.split == name] for name in (*SPLITS, None)]
    for places in by_split[: -1 if split == "all" else None]:
        _refuse_several_datasets(
            {place.name: groups[place] for place in places if split != "all" or not place.variant}
        )
    members = [{shard for place in places for shard in groups[place]} for places in by_split]
    return _refuse_gaps([shard for own in members for shard in shards if shard in own], missing)


def _require_one_split(shards: Sequence[Shard], missing: Missing) -> list[Shard]:
    """Where no split is asked for, a folder must hold only one. A glob or a list may join any."""
    by_folder = defaultdict(list)
    for shard in shards:
        by_folder[shard.found_in].append(shard)
    for folder, members in by_folder.items():
        groups = _group(members) if folder else {}
        if len({(place.split, place.variant) for place in groups}) > 1:
            raise DataError(
                f"{folder} holds several splits, whose rows must not mix: "
                f"{format_list(each[0].file_name for each in groups.values())}. "
                'Choose one with split="train", fl.open(path, "train") or a glob. To join them, pass split="all".'
            )
        _refuse_several_datasets({place.name: each for place, each in groups.items()})
    return _refuse_gaps([*shards], missing)


def _refuse_several_datasets(datasets: dict[str, list[Shard]]) -> None:
    """A Hugging Face repository may hold several, such as `en/train-0.parquet` and `fr/train-0.parquet`."""
    shards = [shard for members in datasets.values() for shard in members]
    if shards and (folder := shards[0].found_in):
        names = sorted(filter(None, datasets))
        if len(names := names if len(names) > 1 else _list_configurations(folder, shards)) > 1:
            raise DataError(
                f"{folder} holds several datasets or splits ({format_list(names)}), whose rows must not mix. "
                "For one of them, pass its folder or a glob of its files. For all, pass a glob of all."
            )


def _list_configurations(folder: str, shards: Sequence[Shard]) -> list[str]:
    """Those that the YAML at the top of a repository's README lists."""
    with suppress(OSError), open(os.path.join(folder, "README.md"), errors="replace") as file:
        if len(shards) > 1 and (card := file.read(_MAX_CARD)).startswith("---"):
            return sorted({*_CONFIGURATION.findall(card.partition("\n---")[0])})
    return []


def _refuse_gaps(shards: list[Shard], missing: Missing) -> list[Shard]:
    refuse_missing(list_absent([shard.name for shard in shards if shard.found_in]), missing)
    return shards


def _all_equal(names: Sequence[str]) -> bool:
    return len(set(names)) == 1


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
    places = [each for text in texts for each in ([text] if _exists(text) else expanded(text))]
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
    check_count(len(shards))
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
    elif (path := require_path(text, looked_for)).is_dir():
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
        LocalShard(require_path(name, looked_for))
        for name in _chosen(files, belongs, f"{looked_for} at {text}")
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
        matches = re.compile(import_extra("fsspec.utils", extra="remote").glob_translate(pattern)).match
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
    chosen = sorted((name for name in files if belongs(files[name])), key=natural)
    if not chosen:
        found = f"only {format_list(sorted(files.values()))}" if files else "no files"
        raise FileNotFoundError(f"Looked for {sought}, and found {found}.")
    check_count(len(chosen))
    return chosen
