"""What the names of shards say: brace patterns, order, splits, and how many there should be."""

import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence

from feedline.core.errors import DataError, listing, warn
from feedline.sources.shards.shard import Shard
from feedline.sources.splits import SPLITS, split_of_shard

MOST_SHARDS = 250_000
MOST_MAPPED = 50_000  # Linux lets a process have about 65,000 maps

_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")
_CONFIGURATION = re.compile(r"""^[- ]*config_name: *["']?([^\s"']+)""", re.MULTILINE)
_NUMBERED = re.compile(r"(.*-)\d+(-of-(\d{1,9})\b.*)")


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
            numbers = range(int(first), int(last) + step, step)[: MOST_SHARDS + 1]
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


def check_count(shards: int, most: int = MOST_SHARDS) -> None:
    if shards > most:
        raise ValueError(f"That is more than {most:,} shards. Open fewer, or write larger ones.")


def natural(name: str) -> list[str | int]:
    """A sort key under which shard 2 comes before shard 10."""
    parts = re.split(r"([0-9]{1,30})", name.replace(os.sep, "/"))
    return [*(int(part) if place % 2 else part for place, part in enumerate(parts)), 0, name]


def warn_of_gaps(names: Sequence[str]) -> None:
    """Hugging Face's names, such as `train-00001-of-00004.parquet`, count the set."""
    found: dict[tuple[str, str, int], int] = defaultdict(int)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        found[match[1], match[2], int(match[3])] += 1
    for (before, after, total), count in found.items():
        if count < total:
            warn(
                f"Only {count:,} of the {total:,} files {before}*{after} are there, so rows are missing. "
                "Fetch the others, or name the files to open with a glob."
            )


def warn_of_configurations(names: Sequence[str], card: str = "") -> None:
    """A Hugging Face repository may hold several datasets, such as `en/train-0.parquet` and `fr/train-0.parquet`.

    `card` is its README, whose heading lists them.
    """
    paths = [re.split(r"[/\\]", name) for name in names]
    shared = shared_folders(paths)
    by_split = defaultdict(set)
    for path in ("/".join(parts[shared:]) for parts in paths):
        words = [word for word in re.finditer("[A-Za-z]+", path) if split_of_shard(word[0])]
        if words and "=" not in path:  # which is a partition of one table
            folder, slash, start = path[: words[0].start()].rpartition("/")
            by_split[split_of_shard(path)].add(folder + slash + re.sub(r"[-_.]*\d+[-_.]*", "", start))
    listed = set(_CONFIGURATION.findall(card)) if len(names) > 1 else set()
    if len(found := max([listed, *by_split.values()], key=len)) > 1:
        warn(
            f"{'/'.join(paths[0][:shared])} seems to hold several configurations of a dataset "
            f"({listing(sorted(found))}), and their rows are joined. For one of them, pass its folder or a glob "
            "of its files. For all, pass a glob of all."
        )


def shared_folders(paths: Sequence[Sequence[str]]) -> int:
    return len([*itertools.takewhile(_all_equal, zip(*(parts[:-1] for parts in paths), strict=False))])


def _by_split(shards: Sequence[Shard]) -> dict[str | None, list[Shard]]:
    folders = [re.split(r"[/\\]", shard.name) for shard in shards]
    shared = shared_folders(folders)
    found = defaultdict(list)
    for shard, parts in zip(shards, folders, strict=True):
        # Of the folders that all share, only one with a split's very name counts: not `my-test-data`.
        last_shared = [part for part in parts[shared - 1 : shared] if part.isalpha()]
        found[split_of_shard("/".join([*last_shared, *parts[shared:]]))].append(shard)
    return found


def splits_among(shards: Sequence[Shard]) -> tuple[str, ...]:
    """Empty unless some are set apart for validation or testing."""
    found = {split or "train" for split in _by_split(shards)}
    return () if found == {"train"} else tuple(split for split in SPLITS if split in found)


def of_split(shards: Sequence[Shard], split: str | None) -> list[Shard]:
    """By default the only split, or the training one: those so named, or else those whose names give none."""
    found = _by_split(shards)
    if split == "all" or (split is None and len(found) == 1):
        return [shard for name in (*SPLITS, None) for shard in found.get(name, [])]
    wanted = split or "train"
    if wanted == "train" and None in found:
        if "train" not in found:
            return found[None]
        warn(
            f"Left out {listing(shard.file_name for shard in found[None])}, whose names give no split. "
            'Pass split="all", or a glob, to read them.'
        )
    if chosen := found.get(wanted):
        return chosen
    raise DataError(
        f"No file is named as the {wanted} split among {listing(shard.file_name for shard in shards)}. "
        f'The splits there: {listing(filter(None, found))}. Pass one, or "all", or name files with a glob.'
    )


def _all_equal(names: Sequence[str]) -> bool:
    return len(set(names)) == 1
