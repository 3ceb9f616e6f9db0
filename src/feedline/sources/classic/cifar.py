"""CIFAR-10 and CIFAR-100, in a folder, below it, or in an archive."""

from __future__ import annotations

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
from feedline.core.errors import DataError, format_list, is_file_error
from feedline.core.spec import Array
from feedline.engine.dataset import Dataset
from feedline.io import archive, idx, pickle
from feedline.io.cifar import CIFAR10, CIFAR100, Batch, Variant, detect_variant, parse_batch, parse_classes
from feedline.io.mapping import map_file
from feedline.io.sniff import refuse_failed_download
from feedline.sources.candidates import Candidate, ReaderCall
from feedline.sources.classic.table import STORED_SPLITS, ClassicData, DataFile, open_classic
from feedline.sources.inventory import Request
from feedline.sources.paths import (
    Missing,
    OtherDataset,
    PathLike,
    check_missing,
    format_contents,
    make_absolute,
    name_file_in_errors,
    read_stamp,
    refuse_missing,
    require_path,
)
from feedline.sources.tree import MAX_DEPTH, Folder, search_files

_ENTRIES_TRIED = 50
_ARCHIVE_NAME = re.compile(r"\.(tar|tgz|gz|bz2|xz|zip)$|_archive$", re.IGNORECASE)  # the last is Keras's


def cifar10(
    path: PathLike, split: str = "train", *, download: bool = False, missing: Missing = "error"
) -> Dataset:
    """Open CIFAR-10, with the columns `image` (uint8, 32 x 32 x 3) and `label` (int64).

    Args:
        path: The folder of binary or pickled batches, a folder above it, one batch file, or the archive.
        split: "train", "test" or "all" (train, then test).
        download: If the dataset is not there, download it into the folder `path`.
        missing: "error" refuses a training split that lacks one of its numbered batches. "skip" goes on without.

    Examples:
        >>> import feedline as fl
        >>> fl.cifar10("data")[0]["image"].shape
        (32, 32, 3)

    Notes:
        The folders of Keras, Kaggle, MindSpore and torchvision work as they lie. feedline interprets the pickles
        itself, and imports nothing that they name.

        A download must match a pinned SHA-256. It resumes after an interruption, and a slow or failing site gives
        way to the next. Processes that start together download once. A file of the same name with other content is
        never replaced. HTTP proxies and `SSL_CERT_FILE` apply.
    """
    load = partial(_load, _CIFAR10_FILES, missing=check_missing(missing))
    return open_classic("cifar10", load, path, split, download, missing=missing)


def cifar100(path: PathLike, split: str = "train", *, download: bool = False) -> Dataset:
    """Open CIFAR-100, with the columns `image` (uint8, 32 x 32 x 3), `label` (fine) and `coarse_label`.

    Args:
        path: The folder of binary or pickled files, a folder above it, one of the files, or the archive.
        split: "train", "test" or "all" (train, then test).
        download: If the dataset is not there, download it into the folder `path`.
    """
    return open_classic("cifar100", partial(_load, _CIFAR100_FILES), path, split, download)


class Cifar10Arrays(NamedTuple):
    train_images: Array
    train_labels: Array
    test_images: Array
    test_labels: Array


def load_cifar10(
    path: PathLike,
    *,
    one_hot: bool = False,
    layout: str = "NHWC",
    dtype: npt.DTypeLike = "uint8",
    scale: bool = False,
) -> Cifar10Arrays:
    """Read all of CIFAR-10 into memory, as `(train_images, train_labels, test_images, test_labels)`.

    Args:
        path: A folder or an archive with both splits, as for `cifar10`.
        one_hot: Give labels as float32 rows with a column for each class, instead of as int64.
        layout: The order of the images' axes, "NHWC" or "NCHW".
        dtype: The images' dtype, which must hold 0 to 255.
        scale: Divide pixels by 255. It needs a float dtype.
    """
    one_hot, scale = checks.require_bool("one_hot", one_hot), checks.require_bool("scale", scale)
    checks.require_choice("layout", layout, ("NHWC", "NCHW"))
    dtype = np.dtype(dtype)
    if dtype.kind not in "iuf" or not np.can_cast(np.uint8, dtype):
        raise ValueError(f"dtype must be a number type that holds 0 to 255, not {dtype}")
    if scale and dtype.kind != "f":
        raise ValueError(f'scale=True needs a float dtype, not {dtype}. Pass dtype="float32".')

    # No name may keep the files, or an archive's bytes would outlive their batches.
    splits, classes = _parse(
        _find_copy(require_path(path, "CIFAR-10"), _CIFAR10_FILES, STORED_SPLITS["all"]), CIFAR10
    )
    if "test" not in splits:
        raise ValueError(f"{path} is one batch, but load_cifar10 needs both splits. Pass its folder.")
    arrays = []
    for batches in splits.values():
        labels = np.concatenate([batch.labels["label"] for batch in batches])
        arrays.append(_drain_images(batches, layout, dtype, scale))
        arrays.append(np.eye(len(classes), dtype=np.float32)[labels] if one_hot else labels)
    return Cifar10Arrays(*arrays)


def find_cifar(request: Request) -> Iterator[Candidate]:
    """Recognise either dataset in a folder, an archive or a single batch."""
    if not (path := make_absolute(request.path)).exists():
        return
    for reader, names in (cifar10, _CIFAR10_FILES), (cifar100, _CIFAR100_FILES):
        if (splits := _recognize(path, names)) is not None:
            yield Candidate(
                names.title,
                ReaderCall.from_function(reader, request.given, request.split or "train"),
                splits=splits,
            )


@dataclass(frozen=True)
class _FileNames:
    """How a dataset names its files, as patterns for lower-case names."""

    variant: Variant
    splits: Mapping[str, str]
    """The pattern for each split's batches. A group in it is the batch's number."""
    meta: str
    archive: str
    examples: Mapping[str, str]
    """A file of each split, for messages."""
    lookalike: tuple[str, str]
    """The dataset that is mistaken for this one, and a pattern for its files."""

    @property
    def title(self) -> str:
        return self.variant.title

    def match_split(self, path: PurePath) -> str | None:
        name = path.name.lower()
        return next((split for split, pattern in self.splits.items() if re.fullmatch(pattern, name)), None)

    def is_meta(self, path: PurePath) -> bool:
        return bool(re.fullmatch(self.meta, path.name.lower()))

    def is_official_archive(self, path: PurePath) -> bool:
        return bool(re.fullmatch(self.archive, path.name))


_CIFAR10_FILES = _FileNames(
    variant=CIFAR10,
    splits={"train": r"data_batch_(\d{1,9})(?:\.bin)?", "test": r"test_batch(?:\.bin)?"},
    meta=r"batches\.meta(\.txt)?",
    archive=r"cifar-10-(binary|python|batches-py)\.tar\.gz",
    examples={"train": "data_batch_1[.bin]", "test": "test_batch[.bin]"},
    lookalike=("CIFAR-100", r"meta|fine_label_names\.txt|train\.bin|cifar-100-\w+\.tar\.gz"),
)
_CIFAR100_FILES = _FileNames(
    variant=CIFAR100,
    splits={"train": r"train(?:\.bin)?", "test": r"test(?:\.bin)?"},
    meta=r"meta|fine_label_names\.txt",
    archive=r"cifar-100-(binary|python)\.tar\.gz",
    examples={"train": "train[.bin]", "test": "test[.bin]"},
    lookalike=("CIFAR-10", r"(data_batch_\d+|test_batch)(\.bin)?|cifar-10-[\w-]+\.tar\.gz"),
)


class _Copy(NamedTuple):
    """The files of one copy of a dataset."""

    batches: dict[str, list[DataFile]]
    """The batches of each split that was asked for, in order."""
    meta: DataFile | None
    is_single_batch: bool = False


def _load(names: _FileNames, path: Path, split: str, missing: Missing = "error") -> ClassicData:
    copy = _find_copy(require_path(path, names.title), names, STORED_SPLITS[split])
    by_split, classes = _parse(copy, names.variant, missing)
    files = [file for split_files in copy.batches.values() for file in split_files]
    batches = [batch for split_batches in by_split.values() for batch in split_batches]
    return ClassicData(
        title=f"{names.title} {path.name if copy.is_single_batch else split}",
        images=[batch.planes.transpose(0, 2, 3, 1) for batch in batches],
        labels={
            label.column: np.concatenate([batch.labels[label.column] for batch in batches])
            for label in reversed(names.variant.labels)
        },
        classes=classes,
        image_files=files,
        files=files,
    )


def _parse(
    copy: _Copy, variant: Variant, missing: Missing = "error"
) -> tuple[dict[str, list[Batch]], list[str]]:
    """Parse each split's batches, and the classes."""
    parse = partial(parse_batch, variant=variant)
    by_split = {split: [file.parse(parse) for file in files] for split, files in copy.batches.items()}
    if variant == CIFAR10 and "train" in by_split and not copy.is_single_batch:
        refuse_missing(_find_absent_batches(copy.batches["train"], by_split["train"][0].batches), missing)
    if not copy.meta:
        return by_split, list(variant.classes)
    classes = copy.meta.parse(partial(parse_classes, variant=variant))
    for split, files in copy.batches.items():
        for file, batch in zip(files, by_split[split], strict=True):
            if (label := batch.labels["label"].max(initial=0)) >= len(classes):
                raise DataError(
                    f"{file.path} has label {label}, but {copy.meta.path} names only {len(classes)} classes."
                )
    return by_split, classes


def _find_absent_batches(files: list[DataFile], expected_count: int) -> dict[str, str]:
    """Find the gaps among CIFAR-10's numbered batches, for `refuse_missing`."""
    numbers = {int(re.sub(r"\D", "", file.path.name)) for file in files}
    last = min(max(expected_count, *numbers), len(numbers) + 100)
    first = files[0].path
    return {
        str(first.with_name(f"data_batch_{number}{first.suffix}")): (
            f"batch {number} of {last} is missing. Download it again, or to read one batch alone pass its file."
        )
        for number in range(1, last + 1)
        if number not in numbers
    }


def _drain_images(batches: list[Batch], layout: str, dtype: np.dtype[Any], scale: bool) -> Array:
    """Copy the images into one array. Each batch is dropped once copied, so the data is never in memory twice."""
    count = sum(len(batch.planes) for batch in batches)
    images = np.empty((count, 32, 32, 3) if layout == "NHWC" else (count, 3, 32, 32), dtype)
    unfilled = images.transpose(0, 3, 1, 2) if layout == "NHWC" else images
    while batches:
        planes = batches.pop(0).planes
        out, unfilled = unfilled[: len(planes)], unfilled[len(planes) :]
        for channel in range(3):  # all at once, NumPy's inner loop would be three elements long
            out[:, channel] = planes[:, channel]
    if scale:
        images /= 255
    return images


def _find_copy(path: Path, names: _FileNames, splits: Sequence[str]) -> _Copy:
    """Find the nearest copy that has all of `splits`. Extracted files come before archives."""
    if not path.is_dir():
        return (_find_in_archive if archive.is_archive(path) else _take_single_batch)(path, names, splits)
    searched: list[Path] = []
    for level in search_files(path):
        if batches := _choose_batches(level, names, splits):
            files = map(DataFile.from_disk, [*batches, *filter(names.is_meta, level)])
            return _assemble_copy([*files], names, splits)
        searched += level
    archives = [file for file in searched if _is_cifar_archive(file, names)]
    # The two official archives hold the same records, and the binary one sorts first.
    if len(archives) == 1 or (archives and all(map(names.is_official_archive, archives))):
        return _find_in_archive(archives[0], names, splits)
    if archives:
        raise _explain_several_copies(archives, names)
    if other_batches := [str(file) for file in searched if names.match_split(file)]:
        hint = f"Found only {format_list(other_batches, 6)}."
    else:
        _refuse_lookalike(path, searched, names)
        hint = f"It holds {format_contents(path)}."
    raise FileNotFoundError(
        f"{_describe_search(names, splits)} or an archive of them in {path} and {MAX_DEPTH} levels below. {hint}"
    )


def _take_single_batch(path: Path, names: _FileNames, splits: Sequence[str]) -> _Copy:
    """Take a batch file for the split. Any serves for the default split, but a training batch never for "test"."""
    if splits == ("test",) and names.match_split(path) == "train":
        raise ValueError(f'{path} is a training batch, but split is "test". Pass its folder.')
    meta = _choose_meta(path, map(DataFile.from_disk, _list_metas_beside(path, names)))
    return _Copy({splits[0]: [DataFile.from_disk(path)]}, meta, is_single_batch=True)


def _find_in_archive(path: Path, names: _FileNames, splits: Sequence[str]) -> _Copy:
    version = read_stamp(path)
    with name_file_in_errors(path):
        refuse_failed_download(map_file(path))
        members = archive.read_members(
            path, lambda name: names.match_split(name) in splits or names.is_meta(name)
        )
    contents = {Path(f"{path}/{name}"): content for name, content in members.items()}
    for depth in sorted({len(file.parts) for file in contents}):
        if batches := _choose_batches([file for file in contents if len(file.parts) == depth], names, splits):
            paths = [*batches, *filter(names.is_meta, contents)]
            return _assemble_copy(
                [DataFile(file, f"{version}:{file}", contents[file]) for file in paths], names, splits
            )
    _refuse_lookalike(path, members, names)
    error = FileNotFoundError if any(map(names.match_split, members)) else DataError
    raise error(f"{_describe_search(names, splits)} in {path}. It holds {format_list(map(str, members))}.")


def _choose_batches(files: Iterable[Path], names: _FileNames, splits: Sequence[str]) -> list[Path]:
    """Return the batches of the one copy among `files` that has every split, the binary one if there is a choice."""
    copies: dict[tuple[Path, bool], list[Path]] = defaultdict(list)
    for file in files:
        if (split := names.match_split(file)) in splits:
            # MindSpore's tutorials put each split in a folder of its name.
            folder = file.parent.parent if file.parent.name == split else file.parent
            copies[folder, _is_binary(file)].append(file)
    complete = [copy for copy in copies.values() if set(map(names.match_split, copy)) == set(splits)]
    best = [copy for copy in complete if _is_binary(copy[0])] or complete
    if len(best) > 1:
        raise _explain_several_copies([copy[0].parent for copy in best], names)
    return best[0] if best else []


def _assemble_copy(files: list[DataFile], names: _FileNames, splits: Sequence[str]) -> _Copy:
    """Sort files, of which the first is a batch, into each split's batches and their meta file."""
    batches = {
        split: _sort_batches(
            [file for file in files if names.match_split(file.path) == split], names.splits[split]
        )
        for split in splits
    }
    return _Copy(batches, _choose_meta(files[0].path, (file for file in files if names.is_meta(file.path))))


def _sort_batches(files: list[DataFile], pattern: str) -> list[DataFile]:
    def parse_number(file: DataFile) -> int:
        match = re.fullmatch(pattern, file.path.name.lower())
        return int(match[1]) if match and match.lastindex else 1

    for number, count in Counter(map(parse_number, files)).items():
        if count > 1:
            raise DataError(
                f"Batch {number} is there twice in {files[0].path.parent}, which has "
                f"{format_list(file.path.name for file in files)}"
            )
    return sorted(files, key=parse_number)


def _list_metas_beside(batch: Path, names: _FileNames) -> list[Path]:
    return [*filter(names.is_meta, next(search_files(batch.parent)))]


def _choose_meta(batch: Path, metas: Iterable[DataFile]) -> DataFile | None:
    """Return the meta file beside a batch, in the batch's own form if both forms are there."""
    beside = [meta for meta in metas if meta.path.parent == batch.parent]
    return min(beside, key=lambda meta: _is_binary(meta.path) != _is_binary(batch), default=None)


def _is_binary(path: PurePath) -> bool:
    """Whether a file belongs to the binary version of the dataset, and not to the pickled one."""
    return path.suffix.lower() in (".bin", ".txt")


def _describe_search(names: _FileNames, splits: Sequence[str]) -> str:
    return f"Looked for {names.title}'s {' and '.join(names.examples[split] for split in splits)}"


def _explain_several_copies(copies: Iterable[Path], names: _FileNames) -> DataError:
    return DataError(f"There are several copies of {names.title}: {format_list(map(str, copies))}. Pass one.")


def _refuse_lookalike(path: Path, files: Iterable[PurePath], names: _FileNames) -> None:
    title, pattern = names.lookalike
    if matches := [str(file) for file in files if re.fullmatch(pattern, file.name.lower())]:
        raise OtherDataset(
            f"{path} seems to hold {title}, not {names.title}: it has {format_list(matches, 3)}."
        )


def _recognize(path: Path, names: _FileNames) -> tuple[str, ...] | None:
    """Return the dataset's splits at a path, which are empty for a single batch, or None if it is not there."""
    if path.is_file():
        if idx.is_idx(path):  # gzipped, it would pass for a damaged archive
            return None
        content = map_file(path)
        if variant := detect_variant(content):
            return _list_splits(path, names) if variant == names.variant else None
        # A damaged batch is claimed, so that the damage is reported.
        if names.variant == CIFAR10 and (pickle.is_pickle(content) or names.match_split(path)):
            return _list_splits(path, names)
        if _is_other_zip(path, names):
            return None
    return _list_splits(path, names) or None


def _list_splits(path: Path, names: _FileNames) -> tuple[str, ...]:
    """List the splits that a folder or an archive has batches of."""
    if path.is_dir():
        files = [file for level in search_files(path) for file in level]
        present = {names.match_split(file) for file in files if _is_batch(file, names)}
        first_archive = next((file for file in files if _is_cifar_archive(file, names)), None)
    else:
        present, first_archive = set(), path if _starts_with_batch(path, names) else None
    if first_archive and names.is_official_archive(first_archive):
        present.update(names.splits)
    elif first_archive:
        with name_file_in_errors(first_archive):
            present.update(map(names.match_split, archive.read_members(first_archive, lambda _: False)))
    return tuple(split for split in names.splits if split in present)


def _is_other_zip(path: Path, names: _FileNames) -> bool:
    """Whether a file is a zip of something else. It uses the cached listing that a zip of images needs next."""
    with suppress(DataError):
        if (
            map_file(path)[: len(archive.ZIP_MAGIC)] == archive.ZIP_MAGIC
            and (top := Folder.from_path(path))
            and top.archive
        ):
            entries = (entry for folder in top.archive.top.walk() for entry in folder.files.items())
            return not any(
                index < _ENTRIES_TRIED and names.match_split(PurePath(name)) for name, index in entries
            )
    return False


def _is_batch(path: Path, names: _FileNames) -> bool:
    """Whether a file is a batch. Anything may be called `train` or `test`, so only their content can tell."""
    if not names.match_split(path) or not path.is_file():
        return False
    if "batch" in path.name.lower() or _list_metas_beside(path, names):
        return True  # even if damaged, so that the damage is reported
    return detect_variant(map_file(path)) == names.variant


def _is_cifar_archive(path: Path, names: _FileNames) -> bool:
    if names.is_official_archive(path):
        return True  # even if damaged, so that the damage is reported
    try:
        return bool(_ARCHIVE_NAME.search(path.name)) and _starts_with_batch(path, names)
    except (DataError, OSError) as error:
        if isinstance(error, OSError) and not is_file_error(error):
            raise
        return False  # some other file that happens to lie here


def _starts_with_batch(path: Path, names: _FileNames) -> bool:
    with name_file_in_errors(path):
        return archive.is_archive(path) and any(
            map(names.match_split, archive.iter_first_names(path, _ENTRIES_TRIED))
        )
