"""What the names of shards say: the split and dataset of each, and which are missing from a numbered series."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from feedline.core.errors import DataError, format_list
from feedline.sources.names import SPLITS, check_split, parse_name
from feedline.sources.paths import Missing, refuse_missing
from feedline.sources.shards.search import MAX_SHARDS
from feedline.sources.shards.shard import Shard

_MAX_README_CHARACTERS = 1 << 20
_CONFIG_NAME = re.compile(r"""^[- ]*config_name: *["']?([^\s"']+)""", re.MULTILINE)
_COUNTED = re.compile(r"(.*-)(\d{1,9})(-of-(\d{1,9})\b).*")  # train-00001-of-00004.parquet
_NUMBERED = re.compile(r"(?P<series>(?:.*[/\\])?\D*?[-_.]?)(?P<number>\d{1,9})(?P<end>\.[a-z.]+)")
_GENERIC_SUFFIX = re.compile("shards?|parts?|chunks?")
_WORD = re.compile("[A-Za-z]+")


class _Subset(NamedTuple):
    """The part of a repository that a shard belongs to, by its path from the folder that holds all the shards."""

    split: str | None
    dataset: str
    """What comes before the split, as `en/` does in `en/train-0.parquet`. With no split, the name of the series."""
    variant: str = ""
    """What qualifies the split, as `extra` does in `train_extra-0.parquet`."""
    is_separate: bool = False
    """Whether the variant is a split of its own, as a folder or a name in Hugging Face's form shows."""

    @property
    def name(self) -> str:
        return self.dataset + self.variant or self.split or ""


def select_split(shards: Sequence[Shard], split: str | None, missing: Missing) -> list[Shard]:
    """Return the shards of a split. Those whose names give none are for training, if no others are."""
    if split := check_split(split):
        shards = _filter_by_split(shards, split)
    else:
        _require_one_split(shards)
    refuse_missing(find_gaps([shard.name for shard in shards if shard.found_in]), missing)
    return [*shards]


def list_splits(shards: Sequence[Shard]) -> tuple[str, ...]:
    """Return the splits among the shards, or none unless some are set apart for validation or testing."""
    present = {subset.split or "train" for subset in _group_by_subset(shards)}
    return () if present == {"train"} else tuple(split for split in SPLITS if split in present)


def find_gaps(names: Sequence[str]) -> dict[str, str]:
    """Return a message for each shard that a count such as `00001-of-00004`, or a gap, shows to be absent."""
    series: dict[tuple[str, int, str, int], set[int]] = defaultdict(set)
    for name in names:
        if match := _COUNTED.fullmatch(name):
            series[match[1], len(match[2]), match[3], int(match[4])].add(int(match[2]))
        elif (match := _NUMBERED.fullmatch(name)) and match["number"].startswith("0"):
            series[match["series"], len(match["number"]), match["end"], 0].add(int(match["number"]))
    absent: dict[str, str] = {}
    for (prefix, width, suffix, total), numbers in series.items():
        first = int(max(numbers) == total) if total else min(numbers)
        expected = range(first, first + total if total else max(numbers))
        # Numbers that are far apart are offsets or dates.
        if len(numbers) < total or (not total and first < 2 and len(expected) <= 2 * len(numbers)):
            problem = f"it is missing, of the {total or len(expected) + 1:,} numbered files. Fetch it."
            gaps = (number for number in expected[:MAX_SHARDS] if number not in numbers)
            absent |= {f"{prefix}{number:0{width}}{suffix}": problem for number in gaps}
    return absent


def count_common_folders(paths: Sequence[Sequence[str]]) -> int:
    """Count the leading folders that all the paths share. Each path is given as a list of its parts."""
    levels = zip(*(parts[:-1] for parts in paths), strict=False)
    return len([*takewhile(lambda names: len(set(names)) == 1, levels)])


def _filter_by_split(shards: Sequence[Shard], split: str) -> list[Shard]:
    groups = _group_by_subset(shards)
    present = {subset.split for subset in groups}
    if split == "all":
        chosen = [*groups]
    else:
        wanted = None if split == "train" and "train" not in present else split
        chosen = [subset for subset in groups if subset.split == wanted and not subset.is_separate]
    if not chosen:
        raise DataError(
            f"No file is named as the {split} split among {format_list(shard.file_name for shard in shards)}. "
            f"The splits there: {format_list(name for name in SPLITS if name in present)}. "
            'Pass one, or "all", or name files with a glob.'
        )
    selected = []
    for name in (*SPLITS, None):
        subsets = [subset for subset in chosen if subset.split == name]
        # "all" may join variants, and series whose names give no split.
        rivals = [subset for subset in subsets if split != "all" or (name and not subset.variant)]
        _refuse_several_datasets({subset.name: groups[subset] for subset in rivals})
        members = {shard for subset in subsets for shard in groups[subset]}
        selected += [shard for shard in shards if shard in members]
    return selected


def _require_one_split(shards: Sequence[Shard]) -> None:
    """Refuse a folder that holds several splits. A glob or a list may join any."""
    by_folder = defaultdict(list)
    for shard in shards:
        if shard.found_in:
            by_folder[shard.found_in].append(shard)
    for folder, members in by_folder.items():
        groups = _group_by_subset(members)
        if len({(subset.split, subset.variant) for subset in groups}) > 1:
            raise DataError(
                f"{folder} holds several splits, whose rows must not mix: "
                f"{format_list(group[0].file_name for group in groups.values())}. "
                'Choose one with split="train", fl.open(path, "train") or a glob. To join them, pass split="all".'
            )
        _refuse_several_datasets({subset.name: group for subset, group in groups.items()})


def _refuse_several_datasets(datasets: dict[str, list[Shard]]) -> None:
    """Refuse a folder of several datasets, such as `en/train-0.parquet` and `fr/train-0.parquet`."""
    shards = [shard for members in datasets.values() for shard in members]
    if len(shards) < 2 or not (folder := shards[0].found_in):
        return
    names = sorted(filter(None, datasets))
    if len(names) < 2:
        names = _read_config_names(folder)
    if len(names) > 1:
        raise DataError(
            f"{folder} holds several datasets or splits ({format_list(names)}), whose rows must not mix. "
            "For one of them, pass its folder or a glob of its files. For all, pass a glob of all."
        )


def _read_config_names(folder: str) -> list[str]:
    """Return the configurations that the YAML at the top of a Hugging Face repository's README lists."""
    with suppress(OSError), open(os.path.join(folder, "README.md"), errors="replace") as file:
        if (readme := file.read(_MAX_README_CHARACTERS)).startswith("---"):
            return sorted({*_CONFIG_NAME.findall(readme.partition("\n---")[0])})
    return []


def _group_by_subset(shards: Sequence[Shard]) -> dict[_Subset, list[Shard]]:
    paths = [re.split(r"[/\\]", shard.name) for shard in shards]
    common = count_common_folders(paths)
    groups = defaultdict(list)
    for shard, parts in zip(shards, paths, strict=True):
        # Of the folders that all share, only the last counts, and only with a split's very name: not `my-test-data`.
        parent = [part for part in parts[common - 1 : common] if part.isalpha() and _parse_split(part)]
        groups[_parse_subset("/".join([*parent, *parts[common:]]))].append(shard)
    # Variants are only the names of shards, unless the plain split lies beside them.
    merged: dict[_Subset, list[Shard]] = defaultdict(list)
    for subset, members in groups.items():
        plain = _Subset(subset.split, subset.dataset)
        is_hash = re.fullmatch("[a-f]+", subset.variant)
        merged[subset if plain in groups and not is_hash else plain] += members
    return merged


def _parse_subset(path: str) -> _Subset:
    words = [word for word in _WORD.finditer(path) if _parse_split(word[0])]
    if not words:
        numbered = _NUMBERED.fullmatch(_COUNTED.sub(r"\g<1>0.x", path.rpartition("/")[2]))
        series = numbered["series"] if numbered else ""
        return _Subset(None, series.rstrip("-_.") if re.search("[a-z][-_]$", series) else "")
    folder, slash, prefix = path[: words[0].start()].rpartition("/")
    is_partition = "=" in path  # of one table, as in `year=2020/`
    dataset = "" if is_partition else folder + slash + re.sub(r"[-_.]*\d+[-_.]*", "", prefix)
    split = _parse_split(words[-1][0])
    suffix = re.match(r"_([a-z]+)(?![a-z\d])(/|.*-of-)?", path[words[-1].end() :])
    if not suffix or _GENERIC_SUFFIX.fullmatch(suffix[1]) or parse_name(suffix[1]).is_generic:
        return _Subset(split, dataset)
    return _Subset(split, dataset, variant=suffix[1], is_separate=bool(suffix[2]))


def _parse_split(word: str) -> str | None:
    name = parse_name(word)
    return name.split if name.is_generic else None
