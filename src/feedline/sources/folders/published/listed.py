"""CUB-200, Food-101, Places365, FGVC-Aircraft and CelebA, whose splits and labels are all in lists."""

import re
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np

from feedline.core.errors import DataError
from feedline.sources.folders.published.lists import (
    Split,
    Splits,
    columns_of,
    first_of,
    folders_in,
    labelled,
    lines_of,
    looked_up,
)
from feedline.sources.names import SPLITS

_CUB_LISTS = "images.txt", "image_class_labels.txt", "train_test_split.txt", "classes.txt"
_FOOD_LINE = re.compile(rb"[a-z_]+/\d+\s*")
# Each list, and its folders as torchvision and as the archives name them. The large images come first.
_PLACES = (
    ("train", "train_standard", ("data_large_standard", "data_large", "data_256_standard", "data_256")),
    ("train", "train_challenge", ("data_large_challenge", "data_large", "data_256_challenge", "data_256")),
    ("val", "val", ("val_large", "val_256")),
    ("test", "test", ("test_large", "test_256")),
)
_FACES = "img_align_celeba"


def _joined(keys: list[str], asking: Path, file: Path) -> list[str]:
    """The second word of each key's line in `file`."""
    return looked_up(keys, dict(zip(*columns_of(file, 2), strict=True)), asking, f"the rows of {file.name}")


def cub200(root: Path) -> Splits:
    images, labels, sides, categories = lists = [root / name for name in _CUB_LISTS]
    if not (all(map(Path.is_file, lists)) and (root / "images").is_dir()):
        return {}

    def read(split: str) -> Split:
        ids, names = columns_of(images, 2)
        splits = looked_up(_joined(ids, images, sides), {"1": "train", "0": "test"}, sides, "0 and 1")
        ids, names = ([*compress(column, (each == split for each in splits))] for column in (ids, names))
        numbers, classes = columns_of(categories, 2)
        return Split("images", classes, names, labelled(_joined(ids, images, labels), numbers, labels))

    return {split: partial(read, split) for split in ("train", "test")}


def food101(root: Path) -> Splits:
    """Classes are sorted, as torchvision's are. `classes.txt` has them in another order."""

    def is_list(file: Path) -> bool:  # other datasets have a meta/train.txt too
        with file.open("rb") as stream:
            return bool(_FOOD_LINE.fullmatch(stream.readline(200)))

    def read(file: Path) -> Split:
        named = root / "meta" / "classes.txt"
        classes = sorted(columns_of(named, 1)[0]) if named.exists() else folders_in(root / "images")
        (stems,) = columns_of(file, 1)
        labels = labelled((stem.partition("/")[0] for stem in stems), classes, file)
        return Split("images", classes, [f"{stem}.jpg" for stem in stems], labels)

    files = {split: root / "meta" / f"{split}.txt" for split in SPLITS if (root / "images").is_dir()}
    return {split: partial(read, file) for split, file in files.items() if file.is_file() and is_list(file)}


def places365(root: Path) -> Splits:
    if not (categories := root / "categories_places365.txt").is_file():
        return {}

    def read(split: str, file: Path, folder: str) -> Split:
        classes, numbers = columns_of(categories, 2)
        names, *labels = columns_of(file, 1 if split == "test" else 2)
        columns = labelled(labels[0], numbers, file) if labels else {}
        return Split(folder, classes, [name.lstrip("/") for name in names], columns)

    splits: Splits = {}
    for split, name, folders in _PLACES:
        if (file := root / f"places365_{name}.txt").is_file() and (folder := first_of(root, *folders)):
            splits.setdefault(split, partial(read, split, file, folder))
    return splits


def aircraft(root: Path) -> Splits:
    """FGVC-Aircraft's variants, in the order of `variants.txt`, as torchvision gives them by default."""

    def read(file: Path) -> Split:
        classes, rows = lines_of(root / "variants.txt"), [line.partition(" ") for line in lines_of(file)]
        labels = labelled((name for _, _, name in rows), classes, file)
        return Split("images", classes, [f"{stem}.jpg" for stem, _, _ in rows], labels)

    files = {
        split: root / f"images_variant_{split}.txt" for split in SPLITS if (root / "variants.txt").is_file()
    }
    return {split: partial(read, file) for split, file in files.items() if file.is_file()}


def celeba(root: Path) -> Splits:
    """As its authors, torchvision and Kaggle each lay it out."""

    def found(folder: str, stem: str) -> Path | None:
        name = first_of(root, f"{stem}.txt", f"{stem}.csv", f"{folder}/{stem}.txt")
        return root / name if name else None

    attributes, sides = found("Anno", "list_attr_celeba"), found("Eval", "list_eval_partition")
    folder = first_of(root, str(Path(_FACES, _FACES)), _FACES, str(Path("Img", _FACES)))
    if not (attributes and sides and folder):
        return {}

    def read(split: str) -> Split:
        names, numbers = columns_of(sides, 2, headings=int(sides.suffix == ".csv"))
        splits = looked_up(numbers, dict(zip("012", SPLITS, strict=True)), sides, "0, 1 and 2")
        names = [*compress(names, (each == split for each in splits))]
        classes, lines = _attributes(attributes)
        chosen = looked_up(names, lines, sides, f"the rows of {attributes.name}")
        identities = found("Anno", "identity_CelebA")
        try:
            signs = np.loadtxt(chosen, np.int8, ndmin=2) if chosen else np.empty((0, len(classes)))
            columns = {"label": (signs > 0).astype(np.float32).reshape(len(names), len(classes))}
        except ValueError as error:
            raise DataError(f"Cannot read {attributes}: {error}. Download it again") from error
        if identities and identities.suffix == ".txt":
            columns["identity"] = np.array(_joined(names, sides, identities), np.int64)
        return Split(folder, classes, names, columns)

    return {split: partial(read, split) for split in SPLITS}


def _attributes(file: Path) -> tuple[list[str], dict[str, str]]:
    """Their names, and each image's values. The text file starts with a count, and does not head its files."""
    lines, is_csv = lines_of(file), file.suffix == ".csv"
    heading, *rows = lines if is_csv else lines[1:] or [""]
    return heading.split()[is_csv:], dict(row.partition(" ")[::2] for row in rows)
