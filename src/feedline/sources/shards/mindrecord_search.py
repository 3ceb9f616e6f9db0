"""From what a user names to the shards of a MindRecord dataset, complete and in order."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from feedline.core.errors import DataError, format_list, warn
from feedline.io import mindrecord_header as headers
from feedline.io.mindrecord_header import Header
from feedline.sources.paths import Missing, check_missing, name_file_in_errors, refuse_missing
from feedline.sources.shards import search
from feedline.sources.shards import search as shard_names
from feedline.sources.shards.search import Paths
from feedline.sources.shards.shard import Shard

USUAL_NAME = re.compile(r"\.mindrecord(_test)?\d*$", re.IGNORECASE)
FIRST_NUMBERS = "0", "00", "000"
"""What a writer of several shards may have added to the name of the first."""

_LOOKED_FOR = "MindRecord files"


class Part(NamedTuple):
    shard: Shard
    header: Header

    @classmethod
    def of(cls, shard: Shard) -> "Part":
        with name_file_in_errors(shard.name):
            return cls(shard, headers.parse(shard.read, shard.size))

    @property
    def folder(self) -> str:
        return self.shard.name.removesuffix(self.shard.file_name)


def find(paths: Paths, split: str | None = None, missing: Missing = "error") -> list[Part]:
    """One file stands for the shards that it lists. A list, folder or glob gives the files in it."""
    given = search.given(paths)
    shards = _listed(given, check_missing(missing))
    shard_names.check_count(len(shards), shard_names.MAX_MAPPED)
    if isinstance(given, str) and len(shards) == 1 and shards[0].named:
        parts = _with_listed_shards(Part.of(shards[0]), missing)
        if split:
            parts += _test_half(parts, missing)
    else:
        parts = _complete(search.each(Part.of, _data_files(shards, given, missing)), missing)
    found = [part.shard for part in parts]
    chosen = _find_halves(found).get(split or "") or shard_names.choose_shards(found, split, missing)
    parts = [*map({part.shard: part for part in parts}.__getitem__, chosen)]
    _check_agreement(parts)
    return parts


def _listed(given: str | list[str], missing: Missing) -> list[Shard]:
    try:
        return search.find(given, _LOOKED_FOR, lambda name: True, missing)
    except FileNotFoundError:
        # The path that was given to a writer of several shards names no file.
        for zeros in FIRST_NUMBERS if isinstance(given, str) else ():
            with contextlib.suppress(FileNotFoundError, DataError):
                first, *_ = search.find(f"{given}{zeros}", _LOOKED_FOR, lambda name: False)
                names = Part.of(first).header.shard_names
                if [*names] == headers.shard_names(first.file_name.removesuffix(zeros), len(names)):
                    return [first]
        raise


def _data_files(shards: list[Shard], given: str | list[str], missing: Missing) -> list[Shard]:
    """Without the indexes and strays of a folder or glob. What looks like a damaged shard stays, to fail."""
    indexed = {shard.name.removesuffix(".db") for shard in shards if shard.name.endswith(".db")}

    def belongs(shard: Shard) -> bool:
        if shard.name.endswith(".db"):
            return shard.named and shard.name.removesuffix(".db") not in names
        expected = shard.named or shard.name in indexed or USUAL_NAME.search(shard.file_name)
        return bool(expected) or headers.starts_like(shard.head())

    names = {shard.name for shard in shards}
    data = [shard for shard, kept in zip(shards, search.each(belongs, shards), strict=True) if kept]
    if not data:
        found = format_list(shard.file_name for shard in shards)
        raise FileNotFoundError(f"Looked for {_LOOKED_FOR} at {given}, and found only {found}.")
    numbered = {_stem(shard.name) for shard in data if shard.name[-1].isdigit()}
    absent = (name for name in sorted(indexed - names) if name[-1].isdigit() and _stem(name) in numbered)
    refuse_missing(
        dict.fromkeys(absent, "the shard is missing: only its .db is there. Put it back, or remove that."),
        missing,
    )
    return data


def _stem(name: str) -> str:
    return name.rstrip("0123456789")


def _with_listed_shards(part: Part, missing: Missing) -> list[Part]:
    shard, header = part
    if len(header.shard_names) == 1:
        _warn_of_siblings(part)
        return [part]
    if shard.file_name == header.shard_names[header.shard_id]:
        others = [shard.sibling(name) for name in header.shard_names]
        found = search.each(Part.of, [other for other in others if other])
    else:
        found = _renamed_like(part)
    by_id = {other.header.shard_id: other for other in found if _of_one_dataset(part, other)}
    _require_all(part, by_id.keys(), missing)
    parts = [by_id[number] for number in sorted(by_id)]
    _check_rows(parts)
    return parts


def _renamed_like(part: Part) -> list[Part]:
    """Its neighbours, with those whose names begin as its own does last, since copies may lie there too."""
    own = part.shard.file_name
    names = sorted(part.shard.neighbours(), key=lambda name: len(os.path.commonprefix([name, own])))  # noqa: RUF071
    return [*filter(None, (_neighbour(part, name) for name in names if name != own)), part]


def _neighbour(part: Part, name: str) -> Part | None:
    with contextlib.suppress(DataError, PermissionError):
        if not name.endswith(".db") and (shard := part.shard.sibling(name)):
            return Part.of(shard)
    return None


def _of_one_dataset(part: Part, other: Part) -> bool:
    return part.header.shard_names == other.header.shard_names


def _warn_of_siblings(part: Part) -> None:
    """MindSpore's parallel writer, and so ImageNetToMR, numbers shards that do not list each other."""
    own, stem = part.shard.file_name, _stem(part.shard.file_name)
    if own == stem:
        return
    names = [name for name in part.shard.neighbours() if name != own and _stem(name) == stem != name]
    others = filter(None, (_neighbour(part, name) for name in names))
    if any(other.header.schema == part.header.schema for other in others):
        warn(
            f"{part.shard.name} is one of {len(names) + 1} independent shards, and only its own rows are read. "
            f"For all of them pass the folder, or the glob {part.folder + stem + '*'!r}. For this one alone, "
            "pass it in a list."
        )


def _complete(parts: list[Part], missing: Missing) -> list[Part]:
    """Check that no dataset in a folder or glob lacks a shard, and put those of each in their order."""
    datasets = defaultdict(list)
    for place, part in enumerate(parts):
        alone = part.shard.named or len(part.header.shard_names) == 1
        datasets[place if alone else (part.folder, part.header.shard_names)].append(part)
    for found in datasets.values():
        first, numbers = found[0], {part.header.shard_id for part in found}
        if first.shard.named:
            continue
        names = first.header.shard_names
        left_out = {n for n, name in enumerate(names) if n not in numbers and first.shard.sibling(name)}
        _require_all(first, numbers | left_out, missing)
        if len(numbers) == len(found):  # else renamed copies lie side by side, in the order of their names
            found.sort(key=lambda part: part.header.shard_id)
            _check_rows(found)
    return [part for found in datasets.values() for part in found]


def _require_all(part: Part, numbers: Collection[int], missing: Missing) -> None:
    names = part.header.shard_names
    absent = (part.folder + name for number, name in enumerate(names) if number not in numbers)
    problem = f"it is missing, of the {len(names)} shards that {part.shard.file_name} lists. Put it back."
    refuse_missing(dict.fromkeys(absent, problem), missing)


def _check_rows(parts: Sequence[Part]) -> None:
    rows = sum(part.header.rows for part in parts)
    for shard, header in parts:
        if len(parts) == len(header.shard_names) and header.rows_in_all not in (None, rows):
            raise DataError(
                f"{shard.name} is part of a dataset of {header.rows_in_all:,} rows, but its shards hold {rows:,}. "
                "They are damaged, or were not written together. Copy or write them again."
            )


def _check_agreement(parts: Sequence[Part]) -> None:
    first, model = parts[0]
    for shard, header in parts:
        if header.schema != model.schema:
            difference = f"columns ({header.schema} against {model.schema})"
        elif header.classes != model.classes:
            difference = (
                f"classes ({format_list(header.classes or ())} against {format_list(model.classes or ())})"
            )
        elif header.category_ids != model.category_ids:
            difference = "category ids"
        elif header.targets != model.targets:
            difference = "targets"
        elif header.packs_integers != model.packs_integers:
            difference = "versions"
        else:
            continue
        raise DataError(f"{shard.name} and {first.name} have different {difference}. Open them one by one.")


def _test_half(parts: list[Part], missing: Missing) -> list[Part]:
    """The test split that a converter wrote beside these shards."""
    first = parts[0]
    name = first.shard.file_name
    name = name if len(parts) == 1 else name[: -len(str(len(parts) - 1))]
    stem = (
        name.replace("_train.mindrecord", "_test.mindrecord")
        if "_train.mindrecord" in name
        else f"{name}_test"
    )
    shard = next(filter(None, (first.shard.sibling(stem + zeros) for zeros in ("", *FIRST_NUMBERS))), None)
    return _with_listed_shards(Part.of(shard), missing) if shard else []


def list_splits(paths: Paths, missing: Missing) -> tuple[str, ...]:
    shards = [part.shard for part in find(paths, "all", missing)]
    return ("train", "test") if _find_halves(shards) else shard_names.splits_among(shards)


def _find_halves(shards: list[Shard]) -> dict[str, list[Shard]]:
    """The CIFAR converters write NAME and NAME_test, whatever words NAME has in it."""
    test = [shard for shard in shards if _stem(shard.name).endswith("_test")]
    stems = {_stem(_stem(shard.name).removesuffix("_test")) for shard in test}
    train = [shard for shard in shards if _stem(shard.name) in stems]
    is_pair = train and len(train) + len(test) == len(shards)
    return {"train": train, "test": test, "all": train + test} if is_pair else {}
