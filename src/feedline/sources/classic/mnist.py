"""MNIST, Fashion-MNIST and other pairs of idx files."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feedline.core.errors import DataError, format_list
from feedline.core.spec import Array
from feedline.engine.dataset import Dataset, make_dataset
from feedline.io import idx
from feedline.sources.classic.table import ClassicTable, Loaded, classic_dataset
from feedline.sources.evidence import ReaderCall, Reading
from feedline.sources.names import SPLIT_WORDS, SPLITS, TRAIN_AND_TEST
from feedline.sources.paths import File, OtherDataset, PathLike, contents, make_absolute, require_path
from feedline.sources.shards.search import call_of_open
from feedline.sources.tree import DEEPEST, search

_SPLIT_WORDS = SPLIT_WORDS | {"t10k": "test"}
_IDX_NAME = re.compile(
    rf"(.*?)(?:({'|'.join(_SPLIT_WORDS)})[-_.])?(images|labels)(?:[-_.]idx[13])?(?:[-_.]ubyte)?(?:\.gz)?"
)

_Splits = dict[str, dict[str, Path]]
"""For each split, its "images" and its "labels"."""

MNIST, FASHION, OTHER = "MNIST", "Fashion-MNIST", "another idx set"
_NAME = re.compile(r"(train|t10k|test)[-_.](images|labels)(?:[-_.]idx[13])?(?:[-_.]ubyte)?(?:\.gz)?")
_FIRST_LABELS = {
    bytes([5, 0, 4, 1, 9, 2, 1, 3, 1, 4]): MNIST,
    bytes([7, 2, 1, 0, 4, 1, 4, 9, 5, 9]): MNIST,
    bytes([9, 0, 0, 3, 0, 2, 7, 2, 5, 5]): FASHION,
    bytes([9, 2, 1, 1, 6, 1, 4, 6, 5, 7]): FASHION,
    bytes([8, 7, 0, 1, 4, 2, 4, 8, 1, 1]): OTHER,  # KMNIST
}
_FOLDER_NAMES = {
    r"fashion|\bf[-_]?mnist": FASHION,
    r"\b([keq]|not)[-_]?mnist|kuzushiji|kannada": OTHER,
    r"mnist": MNIST,
}
_LABELS_SNIFFED = 1 << 20
_CLASSES = {
    MNIST: tuple("0123456789"),
    FASHION: (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
}


def parsed_pair(image_file: File, label_file: File, row_shape: tuple[int, ...]) -> tuple[Array, Array]:
    images = image_file.parse(partial(idx.parse, row_shape=row_shape))
    labels = label_file.parse(partial(idx.parse, row_shape=()))
    if len(images) != len(labels):
        raise DataError(
            f"{image_file.path} has {len(images):,} images, but {label_file.path} {len(labels):,} labels."
        )
    return images[..., None], labels


def list_sets(path: Path) -> list[_Splits]:
    """Files are of one set if they lie together and their names begin alike. A file gives its own set."""
    found: dict[tuple[Path, str], _Splits] = defaultdict(lambda: defaultdict(dict))
    if path.is_dir():
        files = [file for level in search(path) for file in level]
    else:
        files = [path, *next(search(path.parent))] if _IDX_NAME.fullmatch(path.name.lower()) else []
    for file in sorted(files, key=lambda each: (each != path, each.suffix.lower() == ".gz")):
        if (match := _IDX_NAME.fullmatch(file.name.lower())) and ("ubyte" in match[0] or idx.is_idx(file)):
            # Kaggle's copies have each file in a folder of the file's own name.
            home = file.parent.parent if file.parent.name.endswith(("ubyte", file.name)) else file.parent
            found[home, match[1]][_SPLIT_WORDS.get(match[2], "train")].setdefault(match[3], file)
    sets = [{split: each[split] for split in SPLITS if len(each[split]) == 2} for each in found.values()]
    return [each for each in sets if each and (path.is_dir() or _split_of(path, each))]


def _split_of(file: Path, splits: _Splits) -> str | None:
    return next((split for split, pair in splits.items() if file in pair.values()), None)


def _load_idx(path: Path, split: str | None) -> Loaded:
    if len(sets := list_sets(path)) != 1:
        firsts = format_list(str(next(iter(each.values()))["images"]) for each in sets)
        raise DataError(
            f"{path} holds {len(sets)} sets of idx files. Pass a file of the one you want: {firsts}."
        )
    splits = sets[0]
    wanted = [*splits] if split == "all" else [split or _split_of(path, splits) or "train"]
    if wanted[0] not in splits:
        raise FileNotFoundError(
            f"Looked for the split {wanted[0]!r} at {path}. It has {format_list(splits)}."
        )
    files = [File.on_disk(splits[each][kind]) for each in wanted for kind in ("images", "labels")]
    first = files[0].path
    parse = partial(parsed_pair, row_shape=tuple(max(side, 1) for side in idx.row_shape_of(first)))
    images, labels = zip(*map(parse, files[::2], files[1::2]), strict=True)
    is_transposed = first.name.lower().startswith("emnist")  # it is stored column by column
    return Loaded(
        title=f"idx {first.name}",
        images=[each.swapaxes(1, 2) if is_transposed else each for each in images],
        labels={"label": np.concatenate(labels, dtype=np.int64)},
        classes=(),
        image_files=files[::2],
        files=files,
    )


def _open(path: PathLike, split: str | None) -> Dataset:
    load = partial(_load_idx, make_absolute(path), split)
    return make_dataset(ClassicTable(load(), load), call=call_of_open(path, split))


def find_idx(path: str, split: str | None) -> Iterator[Reading]:
    if sets := list_sets(make_absolute(path)):
        splits = tuple(sets[0]) if make_absolute(path).is_dir() else ()
        images = sets[0].get(split or "train", next(iter(sets[0].values())))["images"]
        yield Reading(
            "idx", ReaderCall.of(_open, path, split), splits=splits, offer=f"fl.open({str(images)!r})"
        )


class Pair(NamedTuple):
    split: str
    images: Path
    labels: Path
    title: str | None
    """The dataset that they belong to, if that can be told."""


def mnist(path: PathLike, split: str = "train", *, download: bool = False) -> Dataset:
    """MNIST, with the columns `image` (uint8, 28 x 28 x 1) and `label` (int64).

    Args:
        path: The folder of idx files, gzipped or not, or a folder above it.
        split: "train", "test" or "all" (train, then test).
        download: If it is not there, download it into the folder `path`.
    """
    return classic_dataset("mnist", partial(_load, MNIST), path, split, download)


def fashion_mnist(path: PathLike, split: str = "train", *, download: bool = False) -> Dataset:
    """Fashion-MNIST, with the columns and arguments of `mnist`."""
    return classic_dataset("fashion_mnist", partial(_load, FASHION), path, split, download)


def _load(title: str, path: Path, split: str) -> Loaded:
    splits = TRAIN_AND_TEST[split] if require_path(path, title).is_dir() else TRAIN_AND_TEST[split][:1]
    pairs = [find(path, title, each) for each in splits]
    files = [File.on_disk(file) for pair in pairs for file in (pair.images, pair.labels)]
    images, labels = zip(*map(_arrays, files[::2], files[1::2]), strict=True)
    return Loaded(
        title=f"{title} {split if len(pairs) > 1 else pairs[0].split}",
        images=images,
        labels={"label": np.concatenate(labels, dtype=np.int64)},
        classes=_CLASSES[title],
        image_files=files[::2],
        files=files,
    )


def _arrays(image_file: File, label_file: File) -> tuple[Array, Array]:
    images, labels = parsed_pair(image_file, label_file, (28, 28))
    if len(wrong := np.flatnonzero(labels > 9)):
        raise DataError(
            f"Row {wrong[0]} of {label_file.path} has label {labels[wrong[0]]}, not one of 0 to 9."
        )
    return images, labels


def find(path: Path, title: str, split: str) -> Pair:
    """The nearest copy of a split. Of two as near, one that is known to be of this dataset."""
    everything = pairs(path)
    ours = [pair for pair in everything if pair.title in (title, None)]
    if everything and not ours:
        other = everything[0]
        raise OtherDataset(
            f"{path} seems to hold {other.title}, not {title}: it has {other.labels}. fl.open reads it."
        )
    if not path.is_dir():
        if not ours or (split == "test" and ours[0].split == "train"):
            raise FileNotFoundError(
                f"{_looked_for(title, split)} at {path} and beside it. Pass their folder."
            )
        return ours[0]
    if not (fitting := [pair for pair in ours if pair.split == split]):
        seen = [str(file) for files in search(path) for file in files if _NAME.fullmatch(file.name.lower())]
        found = f"Found only {format_list(seen, 6)}" if seen else f"It holds {contents(path)}"
        raise FileNotFoundError(f"{_looked_for(title, split)} in {path} and {DEEPEST} levels below. {found}.")
    best = [pair for pair in fitting if _distance(pair) == min(map(_distance, fitting))]
    if len(best) > 1:
        folders = format_list(str(pair.images.parent) for pair in best)
        raise DataError(f"There are several copies of {title}: {folders}. Pass one.")
    return best[0]


def pairs(path: Path) -> list[Pair]:
    """List the pairs below a folder that are named as MNIST's are. For a file, the pair that it is half of."""
    top, named = path if path.is_dir() else path.parent, []
    for splits in list_sets(path):
        for split, files in splits.items():
            if _NAME.fullmatch(files["images"].name.lower()) and (path is top or path in files.values()):
                title = _FIRST_LABELS.get(idx.start(files["labels"], 18)[8:])
                title = title or _title_by_name(files["labels"].relative_to(top).parts[:-1])
                title = title or (OTHER if _is_named_as_another(top) else None)
                named.append(Pair(split, files["images"], files["labels"], title))
    return named


def _is_at(path: Path, title: str) -> bool:
    """Files that cannot be told count as MNIST."""
    near = path if path.is_dir() else path.parent
    titles = {pair.title or _title_by_name(near.parts[-2:]) for pair in pairs(path)}
    if path.is_file() and not titles and idx.is_idx(path):
        return title == MNIST and not list_sets(path)  # which says what is missing
    if not titles & {MNIST, FASHION} and (OTHER in titles or not all(map(_could_be_digits, pairs(path)))):
        return False
    return bool(titles) and (title in titles or (title == MNIST and FASHION not in titles))


def _could_be_digits(pair: Pair) -> bool:
    """Or is too damaged to tell, so that the damage is reported."""
    shape = idx.row_shape_of(pair.images) if idx.is_idx(pair.images) else (28, 28)
    labels = idx.start(pair.labels, _LABELS_SNIFFED)[8:] if idx.is_idx(pair.labels) else b""
    return shape == (28, 28) and max(labels, default=0) < 10


def splits_in(path: Path, title: str) -> tuple[str, ...]:
    found = {pair.split for pair in pairs(path) if pair.title in (title, None) and path.is_dir()}
    return tuple(split for split in ("train", "test") if split in found)


def _title_by_name(folders: tuple[str, ...]) -> str | None:
    names = "/".join(folders).lower()
    return next((title for pattern, title in _FOLDER_NAMES.items() if re.search(pattern, names)), None)


def _is_named_as_another(folder: Path) -> bool:
    """As `KMNIST` and `KMNIST/raw` are."""
    return (_title_by_name(folder.parts[-1:]) or _title_by_name(folder.parts[-2:])) == OTHER


def _distance(pair: Pair) -> tuple[int, bool]:
    return len(pair.images.parts), pair.title is None


def _looked_for(title: str, split: str) -> str:
    start = "train" if split == "train" else "t10k"
    return f"Looked for {title}'s {start}-images-idx3-ubyte[.gz] and {start}-labels-idx1-ubyte[.gz]"


def find_mnist(path: str, split: str | None) -> Iterator[Reading]:
    for function, title in (mnist, MNIST), (fashion_mnist, FASHION):
        if _is_at(make_absolute(path), title):
            yield Reading(
                title,
                ReaderCall.of(function, path, split or "train"),
                splits=splits_in(make_absolute(path), title),
            )
