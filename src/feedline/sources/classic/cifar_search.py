"""Finding a CIFAR dataset's files in a folder, below it, or in an archive."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

from feedline.core.errors import DataError, is_about_the_file, listing
from feedline.formats import archive
from feedline.formats.cifar import Variant, variant_of
from feedline.formats.mapping import mapped
from feedline.formats.sniff import refuse_failed_download
from feedline.sources.paths import File, OtherDataset, contents, naming, stamp
from feedline.sources.tree import DEEPEST, Folder, search

_FIRST_ENTRIES = 50
_ARCHIVE_NAME = re.compile(r"\.(tar|tgz|gz|bz2|xz|zip)$|_archive$", re.IGNORECASE)  # the last is Keras's


@dataclass(frozen=True)
class Naming:
    """How a dataset names its files, as patterns for lower case. A group in a split's is a batch number."""

    variant: Variant
    splits: Mapping[str, str]
    meta: str
    archive: str
    examples: Mapping[str, str]
    rival: tuple[str, str]
    """The dataset that is mistaken for this one, and a pattern for the names of its files."""

    @property
    def title(self) -> str:
        return self.variant.title

    def split_of(self, path: PurePath) -> str | None:
        name = path.name.lower()
        return next((split for split, pattern in self.splits.items() if re.fullmatch(pattern, name)), None)

    def is_meta(self, path: PurePath) -> bool:
        return bool(re.fullmatch(self.meta, path.name.lower()))


@dataclass(frozen=True)
class Found:
    batches: dict[str, list[File]]
    """For each split asked for, in order."""
    meta: File | None
    is_whole: bool = True
    """False for one batch that was named alone."""


def find(path: Path, names: Naming, splits: Sequence[str]) -> Found:
    """The nearest copy that has all of `splits`. Extracted files come before archives."""
    if not path.is_dir():
        return _in_archive(path, names, splits) if archive.is_archive(path) else _alone(path, names, splits)
    seen: list[Path] = []
    for files in search(path):
        if chosen := _choose(files, names, splits):
            return _found(
                chosen, [File.on_disk(file) for file in chosen + _metas(files, names)], names, splits
            )
        seen += files
    archives = [file for file in seen if _is_archive_of(file, names)]
    # The two official archives hold the same records, and the binary one sorts first.
    if len(archives) == 1 or (archives and all(re.fullmatch(names.archive, each.name) for each in archives)):
        return _in_archive(archives[0], names, splits)
    if archives:
        raise _ambiguous(archives, names)
    if not any(map(names.split_of, seen)):
        _refuse_rival(path, seen, names)
    raise FileNotFoundError(
        f"{_looked_for(names, splits)} or an archive of them in {path} and {DEEPEST} levels below. "
        f"{_batches_among(seen, names) or f'It holds {contents(path)}.'}"
    )


def splits_in(path: Path, names: Naming) -> tuple[str, ...]:
    """The splits that a folder or an archive has batches of."""
    if path.is_dir():
        seen = [file for files in search(path) for file in files]
        found = {names.split_of(file) for file in seen if _is_batch(file, names)}
        archives = [file for file in seen if _is_archive_of(file, names)]
    else:
        found, archives = set(), [path] if _starts_with_batch(path, names) else []
    for each in archives[:1]:
        found |= set(names.splits) if re.fullmatch(names.archive, each.name) else _splits_within(each, names)
    return tuple(split for split in names.splits if split in found)


def is_in(path: Path, names: Naming) -> bool:
    """Whether a folder or an archive has any of the dataset's batches."""
    if not path.is_dir():
        return not _is_other_zip(path, names) and _starts_with_batch(path, names)
    return any(
        _is_batch(file, names) or _is_archive_of(file, names) for files in search(path) for file in files
    )


def _is_other_zip(path: Path, names: Naming) -> bool:
    """By the listing that a zip of images is opened with next, which is kept and so is made once."""
    with suppress(DataError):
        if mapped(path)[: len(archive.ZIP)] == archive.ZIP and (top := Folder.at(path)) and top.archive:
            files = (file for folder in top.archive.top.walk() for file in folder.files.items())
            return not any(place < _FIRST_ENTRIES and names.split_of(PurePath(name)) for name, place in files)
    return False


def _splits_within(path: Path, names: Naming) -> set[str | None]:
    with naming(path):
        return set(map(names.split_of, archive.read(path, lambda _: False)))


def _is_batch(path: Path, names: Naming) -> bool:
    """Anything may be called `train` or `test`, so only the content of those can tell."""
    if not names.split_of(path) or not path.is_file():
        return False
    if "batch" in path.name.lower() or _metas(next(search(path.parent)), names):
        return True  # even if damaged, so that the damage is reported
    return variant_of(mapped(path)) == names.variant


def _is_archive_of(path: Path, names: Naming) -> bool:
    if re.fullmatch(names.archive, path.name):
        return True  # even if damaged, so that the damage is reported
    try:
        return bool(_ARCHIVE_NAME.search(path.name)) and _starts_with_batch(path, names)
    except (DataError, OSError) as error:
        if isinstance(error, OSError) and not is_about_the_file(error):
            raise
        return False  # some other file that happens to lie here


def _starts_with_batch(path: Path, names: Naming) -> bool:
    with naming(path):
        return archive.is_archive(path) and any(
            map(names.split_of, archive.first_names(path, _FIRST_ENTRIES))
        )


def _alone(path: Path, names: Naming, splits: Sequence[str]) -> Found:
    """One batch file. Any serves for the default split, but a training batch never for the test split."""
    if splits == ("test",) and names.split_of(path) == "train":
        raise ValueError(f'{path} is a training batch, but split is "test". Pass its folder.')
    metas = _metas(next(search(path.parent)), names)
    meta = _meta_for(path, [File.on_disk(each) for each in metas])
    return Found({splits[0]: [File.on_disk(path)]}, meta, is_whole=False)


def _in_archive(path: Path, names: Naming, splits: Sequence[str]) -> Found:
    version = stamp(path)
    with naming(path):
        refuse_failed_download(mapped(path))
        members = archive.read(path, lambda name: names.split_of(name) in splits or names.is_meta(name))
    inside = {Path(f"{path}/{name}"): content for name, content in members.items()}
    for depth in sorted({len(file.parts) for file in inside}):
        if chosen := _choose([file for file in inside if len(file.parts) == depth], names, splits):
            files = [File(file, f"{version}:{file}", inside[file]) for file in chosen + _metas(inside, names)]
            return _found(chosen, files, names, splits)
    _refuse_rival(path, members, names)
    error = FileNotFoundError if any(map(names.split_of, members)) else DataError
    raise error(f"{_looked_for(names, splits)} in {path}. It holds {listing(map(str, members))}.")


def _choose(files: Iterable[Path], names: Naming, splits: Sequence[str]) -> list[Path]:
    """The batches of the one copy among `files` that has every split, binary if there is a choice."""
    copies: dict[tuple[Path, bool], list[Path]] = defaultdict(list)
    for file in files:
        if names.split_of(file) in splits:
            # MindSpore's tutorials put each split in a folder of its name.
            home = file.parent.parent if file.parent.name == names.split_of(file) else file.parent
            copies[home, _is_binary(file)].append(file)
    whole = [copy for copy in copies.values() if set(map(names.split_of, copy)) == set(splits)]
    best = [copy for copy in whole if _is_binary(copy[0])] or whole
    if len(best) > 1:
        raise _ambiguous([copy[0].parent for copy in best], names)
    return best[0] if best else []


def _found(chosen: list[Path], files: list[File], names: Naming, splits: Sequence[str]) -> Found:
    batches = {
        split: _in_order([file for file in files if names.split_of(file.path) == split], names.splits[split])
        for split in splits
    }
    return Found(batches, _meta_for(chosen[0], [file for file in files if names.is_meta(file.path)]))


def _in_order(files: list[File], pattern: str) -> list[File]:
    def number(file: File) -> int:
        match = re.fullmatch(pattern, file.path.name.lower())
        return int(match[1]) if match and match.lastindex else 1

    for twice, _ in filter(lambda pair: pair[1] > 1, Counter(map(number, files)).items()):
        raise DataError(
            f"Batch {twice} is there twice in {files[0].path.parent}, which has {listing(f.path.name for f in files)}"
        )
    return sorted(files, key=number)


def _metas(files: Iterable[Path], names: Naming) -> list[Path]:
    return [file for file in files if names.is_meta(file)]


def _meta_for(batch: Path, metas: list[File]) -> File | None:
    """The meta file beside a batch, in the same form if both are there."""
    beside = [meta for meta in metas if meta.path.parent == batch.parent]
    return min(beside, key=lambda meta: _is_binary(meta.path) != _is_binary(batch), default=None)


def _is_binary(path: PurePath) -> bool:
    return path.suffix.lower() in (".bin", ".txt")


def _looked_for(names: Naming, splits: Sequence[str]) -> str:
    return f"Looked for {names.title}'s {' and '.join(names.examples[split] for split in splits)}"


def _batches_among(files: Iterable[Path], names: Naming) -> str:
    batches = [str(file) for file in files if names.split_of(file)]
    return f"Found only {listing(batches, 6)}." if batches else ""


def _ambiguous(copies: Iterable[Path], names: Naming) -> DataError:
    return DataError(f"There are several copies of {names.title}: {listing(map(str, copies))}. Pass one.")


def _refuse_rival(path: Path, files: Iterable[PurePath], names: Naming) -> None:
    title, pattern = names.rival
    if telling := [str(file) for file in files if re.fullmatch(pattern, file.name.lower())]:
        raise OtherDataset(f"{path} seems to hold {title}, not {names.title}: it has {listing(telling, 3)}.")
