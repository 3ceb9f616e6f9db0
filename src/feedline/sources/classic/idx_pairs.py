"""Any other pair of idx files, such as KMNIST's and EMNIST's. Their classes have no names."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from feedline.core.errors import DataError, listing
from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.formats import idx
from feedline.sources.classic.table import ClassicTable, Loaded
from feedline.sources.names import SPLIT_WORDS, SPLITS
from feedline.sources.paths import File, PathLike, absolute
from feedline.sources.reading import ReaderCall, Reading
from feedline.sources.shards.search import call_of_open
from feedline.sources.tree import search

_SPLIT_WORDS = SPLIT_WORDS | {"t10k": "test"}
_IDX_NAME = re.compile(
    rf"(.*?)(?:({'|'.join(_SPLIT_WORDS)})[-_.])?(images|labels)(?:[-_.]idx[13])?(?:[-_.]ubyte)?(?:\.gz)?"
)

_Splits = dict[str, dict[str, Path]]
"""For each split, its "images" and its "labels"."""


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
        firsts = listing(str(next(iter(each.values()))["images"]) for each in sets)
        raise DataError(
            f"{path} holds {len(sets)} sets of idx files. Pass a file of the one you want: {firsts}."
        )
    splits = sets[0]
    wanted = [*splits] if split == "all" else [split or _split_of(path, splits) or "train"]
    if wanted[0] not in splits:
        raise FileNotFoundError(f"Looked for the split {wanted[0]!r} at {path}. It has {listing(splits)}.")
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
    load = partial(_load_idx, absolute(path), split)
    return dataset_of(ClassicTable(load(), load), call=call_of_open(path, split))


def find_idx(path: str, split: str | None) -> Iterator[Reading]:
    if sets := list_sets(absolute(path)):
        splits = tuple(sets[0]) if absolute(path).is_dir() else ()
        images = sets[0].get(split or "train", next(iter(sets[0].values())))["images"]
        yield Reading(
            "idx", ReaderCall.of(_open, path, split), splits=splits, offer=f"fl.open({str(images)!r})"
        )
