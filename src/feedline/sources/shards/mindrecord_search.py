"""From what a user names to the shards of a MindRecord dataset, complete and in order."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from feedline.core.errors import DataError, format_list, warn
from feedline.io import mindrecord_header
from feedline.io.mindrecord import get_index_path
from feedline.io.mindrecord_header import Header
from feedline.sources.paths import Missing, check_missing, name_file_in_errors, refuse_missing
from feedline.sources.shards import search, splits
from feedline.sources.shards.search import Paths
from feedline.sources.shards.shard import LocalShard, Shard, map_shards

FIRST_NUMBERS = "0", "00", "000"
"""What a writer of several shards may have added to the name of the first."""

_USUAL_NAME = re.compile(r"\.mindrecord(_test)?\d*$", re.IGNORECASE)
_KIND = "MindRecord files"


class MindRecordFile(NamedTuple):
    """A shard with its parsed header."""

    shard: Shard
    header: Header

    @classmethod
    def from_shard(cls, shard: Shard) -> "MindRecordFile":
        with name_file_in_errors(shard.name):
            return cls(shard, mindrecord_header.read_header(shard.read, shard.size))

    @property
    def folder(self) -> str:
        return self.shard.name.removesuffix(self.shard.file_name)


def find_files(paths: Paths, split: str | None = None, missing: Missing = "error") -> list[MindRecordFile]:
    """Return the files of a split. One file stands for all the shards that its header lists."""
    paths = search.normalize_paths(paths)
    shards = _list_shards(paths, check_missing(missing))
    search.check_shard_count(len(shards), search.MAX_MAPPED)
    if isinstance(paths, str) and len(shards) == 1 and shards[0].is_explicit:
        files = _add_listed_shards(MindRecordFile.from_shard(shards[0]), missing)
        if split:
            files += _find_test_files(files, missing)
    else:
        files = map_shards(MindRecordFile.from_shard, _filter_data_files(shards, paths, missing))
        files = _order_by_dataset(files, missing)
    by_shard = {file.shard: file for file in files}
    shards = [file.shard for file in files]
    chosen = _match_train_test_pair(shards).get(split or "") or splits.select_split(shards, split, missing)
    files = [by_shard[shard] for shard in chosen]
    _check_agreement(files)
    return files


def list_splits(paths: Paths, missing: Missing) -> tuple[str, ...]:
    shards = [file.shard for file in find_files(paths, "all", missing)]
    return ("train", "test") if _match_train_test_pair(shards) else splits.list_splits(shards)


def is_shard(path: Path) -> bool:
    """Whether a file is a shard, or may be a damaged one, whose fault the MindRecord reader should then name."""
    shard = LocalShard(path)
    with contextlib.suppress(PermissionError):
        if mindrecord_header.is_mindrecord(shard.read_head()):
            return True
        if mindrecord_header.is_encrypted(shard.read, shard.size) and path.suffix != ".db":
            return True
    return bool(_USUAL_NAME.search(path.name)) and get_index_path(path).is_file()


def is_stem_of_shards(path: Path) -> bool:
    """Whether this is the path that was given to a writer of several shards, which names no file itself."""
    firsts = (Path(f"{path}{zeros}") for zeros in FIRST_NUMBERS)
    return not path.exists() and any(first.is_file() and is_shard(first) for first in firsts)


def _list_shards(paths: str | list[str], missing: Missing) -> list[Shard]:
    """Return every file that the paths name. The stem of several shards gives the first of them."""
    try:
        return search.list_shards(paths, _KIND, lambda name: True, missing)
    except FileNotFoundError:
        for zeros in FIRST_NUMBERS if isinstance(paths, str) else ():
            with contextlib.suppress(FileNotFoundError, DataError):
                first, *_ = search.list_shards(f"{paths}{zeros}", _KIND, lambda name: False)
                names = MindRecordFile.from_shard(first).header.shard_names
                if [*names] == mindrecord_header.name_shards(first.file_name.removesuffix(zeros), len(names)):
                    return [first]
        raise


def _filter_data_files(shards: list[Shard], paths: str | list[str], missing: Missing) -> list[Shard]:
    """Drop the indexes and stray files of a folder or glob. What looks like a damaged shard stays, to fail."""
    names = {shard.name for shard in shards}
    indexed = {name.removesuffix(".db") for name in names if name.endswith(".db")}

    def is_data(shard: Shard) -> bool:
        if shard.name.endswith(".db"):
            return shard.is_explicit and shard.name.removesuffix(".db") not in names
        is_expected = shard.is_explicit or shard.name in indexed or _USUAL_NAME.search(shard.file_name)
        return bool(is_expected) or mindrecord_header.is_mindrecord(shard.read_head())

    data = [shard for shard, is_kept in zip(shards, map_shards(is_data, shards), strict=True) if is_kept]
    if not data:
        present = format_list(shard.file_name for shard in shards)
        raise FileNotFoundError(f"Looked for {_KIND} at {paths}, and found only {present}.")
    stems = {_strip_number(shard.name) for shard in data if shard.name[-1].isdigit()}
    absent = (name for name in sorted(indexed - names) if name[-1].isdigit() and _strip_number(name) in stems)
    problem = "the shard is missing: only its .db is there. Put it back, or remove that."
    refuse_missing(dict.fromkeys(absent, problem), missing)
    return data


def _strip_number(name: str) -> str:
    return name.rstrip("0123456789")


def _add_listed_shards(file: MindRecordFile, missing: Missing) -> list[MindRecordFile]:
    """Return all the shards that a file's header lists, in order, even if they have been renamed."""
    shard, header = file
    if len(header.shard_names) == 1:
        _warn_of_independent_shards(file)
        return [file]
    if shard.file_name == header.shard_names[header.shard_id]:
        siblings = [*filter(None, map(shard.find_sibling, header.shard_names))]
        candidates = map_shards(MindRecordFile.from_shard, siblings)
    else:
        # Copies may lie there too, so the names that are most like its own come last, and win.
        names = [name for name in shard.list_siblings() if name != shard.file_name]
        names.sort(key=lambda name: len(os.path.commonprefix([name, shard.file_name])))  # noqa: RUF071
        candidates = [*_open_siblings(shard, names), file]
    by_id = {
        candidate.header.shard_id: candidate
        for candidate in candidates
        if candidate.header.shard_names == header.shard_names
    }
    _require_all_shards(file, by_id.keys(), missing)
    files = [by_id[shard_id] for shard_id in sorted(by_id)]
    _check_row_count(files)
    return files


def _open_siblings(shard: Shard, names: Iterable[str]) -> Iterator[MindRecordFile]:
    """Yield those of the named files in a shard's folder that are readable MindRecord shards."""
    for name in names:
        with contextlib.suppress(DataError, PermissionError):
            if not name.endswith(".db") and (sibling := shard.find_sibling(name)):
                yield MindRecordFile.from_shard(sibling)


def _warn_of_independent_shards(file: MindRecordFile) -> None:
    """Warn of numbered shards that do not list each other, as MindSpore's parallel writer and ImageNetToMR leave."""
    shard, header = file
    stem = _strip_number(shard.file_name)
    if stem == shard.file_name:
        return
    names = [
        name
        for name in shard.list_siblings()
        if name != shard.file_name and _strip_number(name) == stem != name
    ]
    if any(sibling.header.schema == header.schema for sibling in _open_siblings(shard, names)):
        warn(
            f"{shard.name} is one of {len(names) + 1} independent shards, and only its own rows are read. "
            f"For all of them pass the folder, or the glob {file.folder + stem + '*'!r}. For this one alone, "
            "pass it in a list."
        )


def _order_by_dataset(files: list[MindRecordFile], missing: Missing) -> list[MindRecordFile]:
    """Check that no dataset in a folder or glob lacks a shard, and put the shards of each in their order."""
    datasets = defaultdict(list)
    for index, file in enumerate(files):
        is_alone = file.shard.is_explicit or len(file.header.shard_names) == 1
        datasets[index if is_alone else (file.folder, file.header.shard_names)].append(file)
    for members in datasets.values():
        first = members[0]
        if first.shard.is_explicit:
            continue
        shard_ids = {file.header.shard_id for file in members}
        unmatched = {  # they exist, but the glob leaves them out
            shard_id
            for shard_id, name in enumerate(first.header.shard_names)
            if shard_id not in shard_ids and first.shard.find_sibling(name)
        }
        _require_all_shards(first, shard_ids | unmatched, missing)
        # Where ids repeat, renamed copies lie side by side, and keep the order of their names.
        if len(shard_ids) == len(members):
            members.sort(key=lambda file: file.header.shard_id)
            _check_row_count(members)
    return [file for members in datasets.values() for file in members]


def _require_all_shards(file: MindRecordFile, shard_ids: Collection[int], missing: Missing) -> None:
    names = file.header.shard_names
    absent = (file.folder + name for shard_id, name in enumerate(names) if shard_id not in shard_ids)
    problem = f"it is missing, of the {len(names)} shards that {file.shard.file_name} lists. Put it back."
    refuse_missing(dict.fromkeys(absent, problem), missing)


def _check_row_count(files: Sequence[MindRecordFile]) -> None:
    rows = sum(file.header.rows for file in files)
    for shard, header in files:
        if len(files) == len(header.shard_names) and header.total_rows not in (None, rows):
            raise DataError(
                f"{shard.name} is part of a dataset of {header.total_rows:,} rows, but its shards hold {rows:,}. "
                "They are damaged, or were not written together. Copy or write them again."
            )


def _check_agreement(files: Sequence[MindRecordFile]) -> None:
    first_shard, first = files[0]
    for shard, header in files:
        if header.schema != first.schema:
            difference = f"columns ({header.schema} against {first.schema})"
        elif header.classes != first.classes:
            difference = (
                f"classes ({format_list(header.classes or ())} against {format_list(first.classes or ())})"
            )
        elif header.category_ids != first.category_ids:
            difference = "category ids"
        elif header.targets != first.targets:
            difference = "targets"
        elif header.packs_integers != first.packs_integers:
            difference = "versions"
        else:
            continue
        raise DataError(
            f"{shard.name} and {first_shard.name} have different {difference}. Open them one by one."
        )


def _find_test_files(files: list[MindRecordFile], missing: Missing) -> list[MindRecordFile]:
    """Return the test split that one of MindSpore's converters wrote beside these shards, if there is one."""
    first = files[0].shard
    name = first.file_name if len(files) == 1 else first.file_name[: -len(str(len(files) - 1))]
    stem = (
        name.replace("_train.mindrecord", "_test.mindrecord")
        if "_train.mindrecord" in name
        else f"{name}_test"
    )
    for zeros in ("", *FIRST_NUMBERS):
        if shard := first.find_sibling(stem + zeros):
            return _add_listed_shards(MindRecordFile.from_shard(shard), missing)
    return []


def _match_train_test_pair(shards: list[Shard]) -> dict[str, list[Shard]]:
    """Return the shards by split if they are NAME and NAME_test, as the CIFAR converters write for any NAME."""
    test = [shard for shard in shards if _strip_number(shard.name).endswith("_test")]
    stems = {_strip_number(_strip_number(shard.name).removesuffix("_test")) for shard in test}
    train = [shard for shard in shards if _strip_number(shard.name) in stems]
    is_pair = train and len(train) + len(test) == len(shards)
    return {"train": train, "test": test, "all": train + test} if is_pair else {}
