"""CIFAR-10 and CIFAR-100, in a folder, below it, or in an archive."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from feedline.core import checks
from feedline.core.errors import DataError, format_list, is_about_the_file
from feedline.core.spec import Array
from feedline.engine.dataset import Dataset
from feedline.io import archive, idx, pickle
from feedline.io.cifar import CIFAR10, CIFAR100, Batch, Variant, parse_batch, parse_classes, variant_of
from feedline.io.mapping import mapped
from feedline.io.sniff import refuse_failed_download
from feedline.sources.classic.table import Loaded, classic_dataset
from feedline.sources.evidence import ReaderCall, Reading
from feedline.sources.names import TRAIN_AND_TEST
from feedline.sources.paths import (
    File,
    Missing,
    OtherDataset,
    PathLike,
    check_missing,
    contents,
    make_absolute,
    name_file_in_errors,
    refuse_missing,
    require_path,
    stamp,
)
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
    with name_file_in_errors(path):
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
    with name_file_in_errors(path):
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
    with name_file_in_errors(path):
        refuse_failed_download(mapped(path))
        members = archive.read(path, lambda name: names.split_of(name) in splits or names.is_meta(name))
    inside = {Path(f"{path}/{name}"): content for name, content in members.items()}
    for depth in sorted({len(file.parts) for file in inside}):
        if chosen := _choose([file for file in inside if len(file.parts) == depth], names, splits):
            files = [File(file, f"{version}:{file}", inside[file]) for file in chosen + _metas(inside, names)]
            return _found(chosen, files, names, splits)
    _refuse_rival(path, members, names)
    error = FileNotFoundError if any(map(names.split_of, members)) else DataError
    raise error(f"{_looked_for(names, splits)} in {path}. It holds {format_list(map(str, members))}.")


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
            f"Batch {twice} is there twice in {files[0].path.parent}, which has "
            f"{format_list(f.path.name for f in files)}"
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
    return f"Found only {format_list(batches, 6)}." if batches else ""


def _ambiguous(copies: Iterable[Path], names: Naming) -> DataError:
    return DataError(f"There are several copies of {names.title}: {format_list(map(str, copies))}. Pass one.")


def _refuse_rival(path: Path, files: Iterable[PurePath], names: Naming) -> None:
    title, pattern = names.rival
    if telling := [str(file) for file in files if re.fullmatch(pattern, file.name.lower())]:
        raise OtherDataset(
            f"{path} seems to hold {title}, not {names.title}: it has {format_list(telling, 3)}."
        )


NAMES_10 = Naming(
    variant=CIFAR10,
    splits={"train": r"data_batch_(\d{1,9})(?:\.bin)?", "test": r"test_batch(?:\.bin)?"},
    meta=r"batches\.meta(\.txt)?",
    archive=r"cifar-10-(binary|python|batches-py)\.tar\.gz",
    examples={"train": "data_batch_1[.bin]", "test": "test_batch[.bin]"},
    rival=("CIFAR-100", r"meta|fine_label_names\.txt|train\.bin|cifar-100-\w+\.tar\.gz"),
)


NAMES_100 = Naming(
    variant=CIFAR100,
    splits={"train": r"train(?:\.bin)?", "test": r"test(?:\.bin)?"},
    meta=r"meta|fine_label_names\.txt",
    archive=r"cifar-100-(binary|python)\.tar\.gz",
    examples={"train": "train[.bin]", "test": "test[.bin]"},
    rival=("CIFAR-10", r"(data_batch_\d+|test_batch)(\.bin)?|cifar-10-[\w-]+\.tar\.gz"),
)


class Cifar10Arrays(NamedTuple):
    train_images: Array
    train_labels: Array
    test_images: Array
    test_labels: Array


def cifar10(
    path: PathLike, split: str = "train", *, download: bool = False, missing: Missing = "error"
) -> Dataset:
    """CIFAR-10, with the columns `image` (uint8, 32 x 32 x 3) and `label` (int64).

    Args:
        path: The folder of binary or pickled batches, a folder above it, one batch file, or the archive.
        split: "train", "test" or "all" (train, then test).
        download: If it is not there, download it into the folder `path`.
        missing: "skip" goes on without the numbered batches that are absent.
    """
    loads = partial(load, NAMES_10, missing=check_missing(missing))
    return classic_dataset("cifar10", loads, path, split, download, missing=missing)


def cifar100(path: PathLike, split: str = "train", *, download: bool = False) -> Dataset:
    """CIFAR-100, with the columns `image` (uint8, 32 x 32 x 3), `label` (fine) and `coarse_label`.

    Args:
        path: The folder of binary or pickled files, a folder above it, one of the files, or the archive.
        split: "train", "test" or "all" (train, then test).
        download: If it is not there, download it into the folder `path`.
    """
    return classic_dataset("cifar100", partial(load, NAMES_100), path, split, download)


def load_cifar10(
    path: PathLike,
    *,
    one_hot: bool = False,
    layout: str = "NHWC",
    dtype: npt.DTypeLike = "uint8",
    scale: bool = False,
) -> Cifar10Arrays:
    """All of CIFAR-10 in memory: `(train_images, train_labels, test_images, test_labels)`.

    Args:
        path: A folder or archive with both splits, as for `cifar10`.
        one_hot: Give labels as float32 rows with a column for each class, instead of as int64.
        layout: "NHWC" or "NCHW".
        dtype: Of the images. It must hold 0 to 255.
        scale: Divide pixels by 255. It needs a float dtype.
    """
    one_hot, scale = checks.flag("one_hot", one_hot), checks.flag("scale", scale)
    checks.one_of("layout", layout, ("NHWC", "NCHW"))
    dtype = np.dtype(dtype)
    if dtype.kind not in "iuf" or not np.can_cast(np.uint8, dtype):
        raise ValueError(f"dtype must be a number type that holds 0 to 255, not {dtype}")
    if scale and dtype.kind != "f":
        raise ValueError(f'scale=True needs a float dtype, not {dtype}. Pass dtype="float32".')

    splits, classes = read(find(require_path(path, "CIFAR-10"), NAMES_10, TRAIN_AND_TEST["all"]), CIFAR10)
    if "test" not in splits:
        raise ValueError(f"{path} is one batch, but load_cifar10 needs both splits. Pass its folder.")
    arrays = []
    for batches in splits.values():
        labels = np.concatenate([batch.labels["label"] for batch in batches])
        arrays.append(_drain(batches, layout, dtype, scale))
        arrays.append(np.eye(len(classes), dtype=np.float32)[labels] if one_hot else labels)
    return Cifar10Arrays(*arrays)


def _drain(batches: list[Batch], layout: str, dtype: np.dtype[Any], scale: bool) -> Array:
    """The images as one array. Each batch is let go once copied, so the data is never in memory twice."""
    count = sum(len(batch.planes) for batch in batches)
    images = np.empty((count, 32, 32, 3) if layout == "NHWC" else (count, 3, 32, 32), dtype)
    rest = images.transpose(0, 3, 1, 2) if layout == "NHWC" else images
    while batches:
        planes = batches.pop(0).planes
        out, rest = rest[: len(planes)], rest[len(planes) :]
        for channel in range(3):  # all at once, NumPy's inner loop would be three elements long
            out[:, channel] = planes[:, channel]
    if scale:
        images /= 255
    return images


def load(names: Naming, path: Path, split: str, missing: Missing = "error") -> Loaded:
    found = find(require_path(path, names.title), names, TRAIN_AND_TEST[split])
    splits, classes = read(found, names.variant, missing)
    files = [file for each in found.batches.values() for file in each]
    batches = [batch for each in splits.values() for batch in each]
    return Loaded(
        title=f"{names.title} {files[0].path.name if files[0].path == path else split}",
        images=[batch.planes.transpose(0, 2, 3, 1) for batch in batches],
        labels={
            label.column: np.concatenate([batch.labels[label.column] for batch in batches])
            for label in reversed(names.variant.labels)
        },
        classes=classes,
        image_files=files,
        files=files,
    )


def read(
    found: Found, variant: Variant, missing: Missing = "error"
) -> tuple[dict[str, list[Batch]], list[str]]:
    """Each split's batches, and the classes."""
    meta, parse = found.meta, partial(parse_batch, variant=variant)
    splits = {split: [file.parse(parse) for file in files] for split, files in found.batches.items()}
    if found.is_whole and variant == CIFAR10 and "train" in splits:
        refuse_missing(_list_absent(found.batches["train"], splits["train"][0].batches), missing)
    if not meta:
        return splits, list(variant.classes)
    classes = meta.parse(partial(parse_classes, variant=variant))
    for split, files in found.batches.items():
        for file, batch in zip(files, splits[split], strict=True):
            if (label := batch.labels["label"].max(initial=0)) >= len(classes):
                raise DataError(
                    f"{file.path} has label {label}, but {meta.path} names only {len(classes)} classes."
                )
    return splits, classes


def _list_absent(files: list[File], count: int) -> dict[str, str]:
    numbers = {int(re.sub(r"\D", "", file.path.name)) for file in files}
    last = min(max(count, *numbers), len(numbers) + 100)
    paths = {
        number: files[0].path.with_name(f"data_batch_{number}{files[0].path.suffix}")
        for number in range(1, last + 1)
    }
    problem = "batch {} of {} is missing. Download it again, or to read one batch alone pass its file.".format
    return {str(path): problem(number, last) for number, path in paths.items() if number not in numbers}


def _recognises(names: Naming, path: Path) -> bool:
    if path.is_file():
        if idx.is_idx(path):  # gzipped, it would pass for a damaged archive
            return False
        content = mapped(path)
        if variant := variant_of(content):
            return variant == names.variant
        # A damaged batch is claimed, so that the damage is reported.
        if names.variant == CIFAR10 and (pickle.is_pickle(content) or names.split_of(path)):
            return True
    return is_in(path, names)


def find_cifar(path: str, split: str | None) -> Iterator[Reading]:
    for function, names in (cifar10, NAMES_10), (cifar100, NAMES_100):
        if _recognises(names, make_absolute(path)):
            call = ReaderCall.of(function, path, split or "train")
            yield Reading(names.title, call, splits=splits_in(make_absolute(path), names))
