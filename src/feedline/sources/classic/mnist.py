"""MNIST, Fashion-MNIST and other pairs of idx files."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feedline.core.errors import DataError, format_list
from feedline.engine.dataset import Dataset, make_dataset
from feedline.io import idx
from feedline.sources.candidates import Candidate, ReaderCall
from feedline.sources.classic.table import STORED_SPLITS, ClassicData, ClassicTable, DataFile, open_classic
from feedline.sources.inventory import Request
from feedline.sources.names import SPLIT_WORDS, SPLITS
from feedline.sources.paths import OtherDataset, PathLike, format_contents, make_absolute, require_path
from feedline.sources.shards.search import record_open_call
from feedline.sources.tree import MAX_DEPTH, search_files

_MNIST, _FASHION, _OTHER = "MNIST", "Fashion-MNIST", "another idx set"
_CLASSES = {
    _MNIST: tuple("0123456789"),
    _FASHION: (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
}
_IMAGE_SHAPE = 28, 28
_LABELS_HEADER_BYTES = 8
_LABELS_TRIED = 1 << 20

_SPLIT_WORDS = SPLIT_WORDS | {"t10k": "test"}
_ENDING = r"(images|labels)(?:[-_.]idx[13])?(?:[-_.]ubyte)?(?:\.gz)?"
_IDX_NAME = re.compile(rf"(.*?)(?:({'|'.join(_SPLIT_WORDS)})[-_.])?{_ENDING}")
_MNIST_NAME = re.compile(rf"(train|t10k|test)[-_.]{_ENDING}")

# These datasets name their files alike, so only their first labels, or else their folders, tell them apart.
_TITLE_BY_FIRST_LABELS = {
    bytes([5, 0, 4, 1, 9, 2, 1, 3, 1, 4]): _MNIST,
    bytes([7, 2, 1, 0, 4, 1, 4, 9, 5, 9]): _MNIST,
    bytes([9, 0, 0, 3, 0, 2, 7, 2, 5, 5]): _FASHION,
    bytes([9, 2, 1, 1, 6, 1, 4, 6, 5, 7]): _FASHION,
    bytes([8, 7, 0, 1, 4, 2, 4, 8, 1, 1]): _OTHER,  # KMNIST
}
_TITLE_BY_FOLDER = {
    r"fashion|\bf[-_]?mnist": _FASHION,
    r"\b([keq]|not)[-_]?mnist|kuzushiji|kannada": _OTHER,
    r"mnist": _MNIST,
}


class _Pair(NamedTuple):
    """The two files of one split."""

    split: str
    images: Path
    labels: Path
    title: str | None = None
    """The dataset that they belong to, if that can be told."""


def mnist(path: PathLike, split: str = "train", *, download: bool = False) -> Dataset:
    """Open MNIST, with the columns `image` (uint8, 28 x 28 x 1) and `label` (int64).

    Args:
        path: The folder of idx files, gzipped or not, a folder above it, or one of the files.
        split: "train", "test" or "all" (train, then test).
        download: If the dataset is not there, download it into the folder `path`.

    Notes:
        `fl.open` reads any other pair of idx files, such as KMNIST's. It turns EMNIST's images upright, unlike
        torchvision. Where a folder has several sets, pass a file of one. For Keras's `mnist.npz`, use
        `fl.from_arrays`.
    """
    return open_classic("mnist", partial(_load_mnist, _MNIST), path, split, download)


def fashion_mnist(path: PathLike, split: str = "train", *, download: bool = False) -> Dataset:
    """Open Fashion-MNIST, with the columns `image` (uint8, 28 x 28 x 1) and `label` (int64).

    Args:
        path: The folder of idx files, gzipped or not, a folder above it, or one of the files.
        split: "train", "test" or "all" (train, then test).
        download: If the dataset is not there, download it into the folder `path`.
    """
    return open_classic("fashion_mnist", partial(_load_mnist, _FASHION), path, split, download)


def find_mnist(request: Request) -> Iterator[Candidate]:
    """Recognise MNIST and Fashion-MNIST, which may both be there."""
    if not (path := make_absolute(request.path)).exists():
        return
    pairs = _list_mnist_pairs(path)
    for reader, title in (mnist, _MNIST), (fashion_mnist, _FASHION):
        if _holds_dataset(path, pairs, title):
            present = {pair.split for pair in pairs if pair.title in (title, None) and path.is_dir()}
            splits = tuple(split for split in SPLITS if split in present)
            yield Candidate(
                title,
                ReaderCall.from_function(reader, request.given, request.split or "train"),
                splits=splits,
            )


def find_idx(request: Request) -> Iterator[Candidate]:
    """Recognise any other pairs of idx files, such as KMNIST's and EMNIST's."""
    if datasets := _list_idx_datasets(path := make_absolute(request.path)):
        pairs = datasets[0]
        example = pairs.get(request.split or "train") or next(iter(pairs.values()))
        yield Candidate(
            "idx",
            ReaderCall.from_function(_open_idx, request.given, request.split),
            splits=tuple(pairs) if path.is_dir() else (),
            offer=f"fl.open({str(example.images)!r})",
        )


def _open_idx(path: PathLike, split: str | None) -> Dataset:
    load = partial(_load_idx, make_absolute(path), split)
    return make_dataset(ClassicTable(load(), load), call=record_open_call(path, split))


def _load_idx(path: Path, split: str | None) -> ClassicData:
    if len(datasets := _list_idx_datasets(path)) != 1:
        examples = format_list(str(next(iter(pairs.values())).images) for pairs in datasets)
        raise DataError(
            f"{path} holds {len(datasets)} sets of idx files. Pass a file of the one you want: {examples}."
        )
    pairs = datasets[0]
    splits = [*pairs] if split == "all" else [split or _find_split_of_file(path, pairs) or "train"]
    if splits[0] not in pairs:
        raise FileNotFoundError(f"Looked for the split {splits[0]!r} at {path}. It has {format_list(pairs)}.")
    first = pairs[splits[0]].images
    shape = tuple(max(side, 1) for side in idx.read_image_size(first))
    data = _read_pairs(f"idx {first.name}", [pairs[name] for name in splits], shape)
    if first.name.lower().startswith("emnist"):  # it is stored column by column
        return data._replace(images=[images.swapaxes(1, 2) for images in data.images])
    return data


def _load_mnist(title: str, path: Path, split: str) -> ClassicData:
    splits = STORED_SPLITS[split] if require_path(path, title).is_dir() else STORED_SPLITS[split][:1]
    pairs = [_find_pair(path, title, name) for name in splits]
    return _read_pairs(
        f"{title} {split if len(pairs) > 1 else pairs[0].split}", pairs, _IMAGE_SHAPE, _CLASSES[title]
    )


def _read_pairs(
    title: str, pairs: list[_Pair], shape: tuple[int, ...], classes: Sequence[str] = ()
) -> ClassicData:
    """Parse pairs of files, and check that they agree with each other, with `shape`, and with any `classes`."""
    files = [DataFile.from_disk(file) for pair in pairs for file in (pair.images, pair.labels)]
    image_arrays, label_arrays = [], []
    for image_file, label_file in zip(files[::2], files[1::2], strict=True):
        images = image_file.parse(partial(idx.parse, row_shape=shape))
        labels = label_file.parse(partial(idx.parse, row_shape=()))
        if len(images) != len(labels):
            raise DataError(
                f"{image_file.path} has {len(images):,} images, but {label_file.path} {len(labels):,} labels."
            )
        if classes and len(rows := np.flatnonzero(labels >= len(classes))):
            raise DataError(
                f"Row {rows[0]} of {label_file.path} has label {labels[rows[0]]}, not one of 0 to {len(classes) - 1}."
            )
        image_arrays.append(images[..., None])
        label_arrays.append(labels)
    columns = {"label": np.concatenate(label_arrays, dtype=np.int64)}
    return ClassicData(title, image_arrays, columns, classes, files[::2], files)


def _list_idx_datasets(path: Path) -> list[dict[str, _Pair]]:
    """List the datasets below a folder, or the one that a file belongs to, each as its pairs by split.

    Files are of one dataset if they lie together and their names begin alike.
    """
    if path.is_dir():
        files = [file for level in search_files(path) for file in level]
    else:
        files = [path, *next(search_files(path.parent))] if _IDX_NAME.fullmatch(path.name.lower()) else []
    groups: dict[tuple[Path, str], dict[tuple[str, str], Path]] = defaultdict(dict)
    for file in sorted(files, key=lambda file: (file != path, file.suffix.lower() == ".gz")):
        if (match := _IDX_NAME.fullmatch(file.name.lower())) and ("ubyte" in match[0] or idx.is_idx(file)):
            prefix, split_word, kind = match.groups()
            # Kaggle's copies have each file in a folder of the file's own name.
            folder = file.parent.parent if file.parent.name.endswith(("ubyte", file.name)) else file.parent
            groups[folder, prefix].setdefault((_SPLIT_WORDS.get(split_word, "train"), kind), file)
    datasets = [
        {
            split: _Pair(split, group[split, "images"], group[split, "labels"])
            for split in SPLITS
            if (split, "images") in group and (split, "labels") in group
        }
        for group in groups.values()
    ]
    return [pairs for pairs in datasets if pairs and (path.is_dir() or _find_split_of_file(path, pairs))]


def _find_split_of_file(file: Path, pairs: dict[str, _Pair]) -> str | None:
    return next((pair.split for pair in pairs.values() if file in (pair.images, pair.labels)), None)


def _list_mnist_pairs(path: Path) -> list[_Pair]:
    """List the pairs below a folder that are named as MNIST's are, or the pair that a file is half of."""
    top = path if path.is_dir() else path.parent
    return [
        pair._replace(title=_identify(pair, top))
        for pairs in _list_idx_datasets(path)
        for pair in pairs.values()
        if _MNIST_NAME.fullmatch(pair.images.name.lower()) and path in (top, pair.images, pair.labels)
    ]


def _identify(pair: _Pair, top: Path) -> str | None:
    """Return the title of the dataset that a pair below `top` belongs to, if that can be told."""
    first_labels = idx.read_start(pair.labels, _LABELS_HEADER_BYTES + 10)[_LABELS_HEADER_BYTES:]
    if title := _TITLE_BY_FIRST_LABELS.get(first_labels) or _match_folders(
        pair.labels.relative_to(top).parts[:-1]
    ):
        return title
    # The path itself can only rule a dataset out, as `KMNIST` and `KMNIST/raw` do.
    return _OTHER if (_match_folders(top.parts[-1:]) or _match_folders(top.parts[-2:])) == _OTHER else None


def _match_folders(folders: tuple[str, ...]) -> str | None:
    names = "/".join(folders).lower()
    return next((title for pattern, title in _TITLE_BY_FOLDER.items() if re.search(pattern, names)), None)


def _find_pair(path: Path, title: str, split: str) -> _Pair:
    """Find the nearest copy of a split. Of two as near, take one that is known to be of this dataset."""
    all_pairs = _list_mnist_pairs(path)
    pairs = [pair for pair in all_pairs if pair.title in (title, None)]
    if all_pairs and not pairs:
        raise OtherDataset(
            f"{path} seems to hold {all_pairs[0].title}, not {title}: it has {all_pairs[0].labels}. fl.open reads it."
        )
    prefix = "train" if split == "train" else "t10k"
    looked_for = f"Looked for {title}'s {prefix}-images-idx3-ubyte[.gz] and {prefix}-labels-idx1-ubyte[.gz]"
    if not path.is_dir():
        if not pairs or (split == "test" and pairs[0].split == "train"):
            raise FileNotFoundError(f"{looked_for} at {path} and beside it. Pass their folder.")
        return pairs[0]
    distances = {pair: (len(pair.images.parts), pair.title is None) for pair in pairs if pair.split == split}
    if not distances:
        files = [
            str(file)
            for level in search_files(path)
            for file in level
            if _MNIST_NAME.fullmatch(file.name.lower())
        ]
        hint = f"Found only {format_list(files, 6)}" if files else f"It holds {format_contents(path)}"
        raise FileNotFoundError(f"{looked_for} in {path} and {MAX_DEPTH} levels below. {hint}.")
    nearest = [pair for pair, distance in distances.items() if distance == min(distances.values())]
    if len(nearest) > 1:
        folders = format_list(str(pair.images.parent) for pair in nearest)
        raise DataError(f"There are several copies of {title}: {folders}. Pass one.")
    return nearest[0]


def _holds_dataset(path: Path, pairs: list[_Pair], title: str) -> bool:
    """Whether the pairs at a path include the dataset `title`. Files that cannot be identified count as MNIST."""
    if not pairs:  # MNIST's reader says what a lone idx file is missing
        return title == _MNIST and path.is_file() and idx.is_idx(path) and not _list_idx_datasets(path)
    folder = path if path.is_dir() else path.parent
    titles = {pair.title or _match_folders(folder.parts[-2:]) for pair in pairs}
    if not titles & {_MNIST, _FASHION} and (_OTHER in titles or not all(map(_could_be_digits, pairs))):
        return False
    return title in titles or (title == _MNIST and _FASHION not in titles)


def _could_be_digits(pair: _Pair) -> bool:
    """Whether a pair has MNIST's shape and labels, or is too damaged to tell, so that the damage is reported."""
    shape = idx.read_image_size(pair.images) if idx.is_idx(pair.images) else _IMAGE_SHAPE
    labels = (
        idx.read_start(pair.labels, _LABELS_TRIED)[_LABELS_HEADER_BYTES:] if idx.is_idx(pair.labels) else b""
    )
    return shape == _IMAGE_SHAPE and max(labels, default=0) < 10
