"""Pascal VOC, and what labelling tools export in its layout."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from feedline.core import checks
from feedline.core.errors import DataError, listing
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.formats.sheet import text_of
from feedline.sources.folders.pairing import Pairs, paired
from feedline.sources.folders.pairs import PairTable
from feedline.sources.folders.sides import Side, side_of
from feedline.sources.folders.table import Names
from feedline.sources.format import Format
from feedline.sources.paths import PathLike, absolute, contents, existing, naming
from feedline.sources.splits import SPLITS
from feedline.targets.kinds import Mask

CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *(
        "diningtable",
        "dog",
        "horse",
        "motorbike",
        "person",
        "pottedplant",
        "sheep",
        "sofa",
        "train",
        "tvmonitor",
    ),
)

_IMAGES, _MASKS, _LISTS = "JPEGImages", "SegmentationClass", "ImageSets/Segmentation"
_VOID, _VOID_COLOUR = 255, (224, 224, 192)
_LABEL_MAP_LINE = re.compile(r"(?m)^([^#:\n][^:\n]*):(\d{1,3}),(\d{1,3}),(\d{1,3})")


def voc(
    path: PathLike, split: str | None = None, *, task: str = "detection", classes: Sequence[str] | None = None
) -> Dataset:
    """Pascal VOC. For segmentation the columns are `image`, `mask` and `path`, and 255 is void and the fill.

    Args:
        path: The folder that holds JPEGImages, or the one above it or above VOCdevkit.
        split: A list in ImageSets/Segmentation, such as "val" or "trainval", or "all" for every mask. By default
            "train", or every mask if there are no splits.
        task: Pass "segmentation". Detection is not supported yet.
        classes: The name of each class number. By default those that the folder lists, or else VOC's 21.
    """
    if checks.one_of("task", task, ["detection", "segmentation"]) == "detection":
        raise ValueError(
            'fl.voc cannot read boxes yet, for task="detection". For masks, pass task="segmentation"'
        )
    given = None if classes is None else checks.class_names(classes)
    top = existing(path, "Pascal VOC")
    if len(roots := _roots(top)) > 1:
        raise DataError(f"{top} holds several sets: {listing(roots)}. Pass one of them")
    if not roots:
        raise FileNotFoundError(f"Looked for {_IMAGES} beside {_MASKS} in {top}. It holds {contents(top)}.")
    root, ids = top / roots[0], _ids(top / roots[0], split)
    sides = [
        side_of(argument, os.path.join(path, roots[0], folder))
        for argument, folder in (("images", _IMAGES), ("masks", _MASKS))
    ]
    pairs = paired(*sides)
    pairs = pairs._replace(lone_images=_among(pairs.lone_images, ids or ()))  # most are only for detection
    names, mask = _classes(root)
    return dataset_of(
        PairTable("VOC", "mask", pairs if ids is None else _listed(pairs, ids)),
        classes=given or names,
        call=("voc", {"path": os.fspath(path), "split": split, "task": task, "classes": given}),
        decode=["image"],
        targets={"mask": mask},
    )


def _roots(top: Path) -> list[str]:
    for above in "", "*/", "VOCdevkit/*/", "*/VOCdevkit/*/":
        found = (masks.removesuffix(_MASKS) for masks in glob.iglob(above + _MASKS, root_dir=top))
        if roots := [root for root in found if (top / root / _IMAGES).is_dir()]:
            return sorted(roots)
    return []


def _lists(root: Path) -> list[str]:
    return sorted(file.stem for file in (root / _LISTS).glob("*.txt"))


def _ids(root: Path, split: str | None) -> list[str] | None:
    """Of the images in a split, unless it is all of them."""
    lists = _lists(root)
    if split == "all" or (split in (None, "train") and {*SPLITS}.isdisjoint(lists)):
        return None
    if (split := split or "train") not in lists:
        found = f"It has {listing(lists)}" if lists else "There are no splits, so pass none"
        raise FileNotFoundError(f"Looked for the split {split!r} in {root / _LISTS}. {found}.")
    with naming(file := root / _LISTS / f"{split}.txt"):
        return [os.path.normpath(line.strip()) for line in text_of(file).splitlines() if line.strip()]


def _rows_by_id(side: Side) -> dict[str, int]:
    return {os.path.splitext(name)[0]: row for row, name in enumerate(side.names)}


def _among(side: Side, ids: Sequence[str]) -> Side:
    rows = _rows_by_id(side)
    return side.only(np.array([rows[each] for each in ids if each in rows], np.int64))


def _listed(pairs: Pairs, ids: Sequence[str]) -> Pairs:
    """In the list's order. One that it names and that has no image is reported as its mask, there or not."""
    rows, lone = _rows_by_id(pairs.images), _rows_by_id(pairs.lone_images)
    if not (chosen := np.array([rows[each] for each in ids if each in rows], np.int64)).size:
        raise DataError(
            f"The split lists {listing(ids, 3)}, and none has a mask in {pairs.partners.folder}. "
            "Choose another split"
        )
    absent = Names(f"{each}.png" for each in ids if each not in rows and each not in lone)
    return Pairs(
        pairs.images.only(chosen),
        pairs.partners.only(chosen),
        pairs.lone_images,
        replace(pairs.partners, names=absent),
    )


def _classes(root: Path) -> tuple[Sequence[str], Mask]:
    """CVAT lists its classes with their colours, and labelme in the order of their numbers."""
    if (file := root / "labelmap.txt").is_file():
        with naming(file):
            lines = _LABEL_MAP_LINE.findall(text_of(file))
        classes = {
            tuple(map(int, colour)): name
            for name, *colour in lines
            if tuple(map(int, colour)) != _VOID_COLOUR
        }
        if classes:
            values = {colour: number for number, colour in enumerate(classes)} | {_VOID_COLOUR: _VOID}
            return [*classes.values()], Mask(_VOID, values)
    if (file := root / "class_names.txt").is_file():
        with naming(file):
            return text_of(file).strip().splitlines(), Mask(_VOID)
    return CLASSES, Mask(_VOID)


def _splits(path: PathLike) -> tuple[str, ...]:
    top = absolute(path)
    return tuple(split for split in SPLITS if split in _lists(top / _roots(top)[0]))


def _open(path: PathLike, split: str | None) -> Dataset:
    return voc(path, split, task="segmentation")


FORMAT = Format("VOC", voc, _open, _splits, recognises=lambda path: path.is_dir() and bool(_roots(path)))
