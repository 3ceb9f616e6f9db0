"""Pascal VOC, and what labelling tools export in its layout."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np

from feedline.core import checks
from feedline.core.errors import DataError, listing
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.formats.sheet import text_of
from feedline.sources.detection.flaws import Flaws
from feedline.sources.detection.table import AnnotatedTable
from feedline.sources.detection.voc_boxes import Boxes, Layout
from feedline.sources.folders.image_folder import folders_in
from feedline.sources.folders.layouts import has_masks
from feedline.sources.folders.pairing import Pairs, paired
from feedline.sources.folders.pairs import PairTable
from feedline.sources.folders.sides import Side, side_of
from feedline.sources.folders.table import Names
from feedline.sources.format import Format
from feedline.sources.paths import DEEPEST, PathLike, absolute, contents, existing, naming
from feedline.sources.splits import SPLIT_WORDS, SPLITS, split_folders
from feedline.targets.kinds import Mask, Objects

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
_BOX_LISTS = "ImageSets/Main"
_VOID, _VOID_COLOUR = 255, (224, 224, 192)
_LABEL_MAP_LINE = re.compile(r"(?m)^([^#:\n][^:\n]*):(\d{1,3}),(\d{1,3}),(\d{1,3})")


def voc(
    path: PathLike,
    split: str | None = None,
    *,
    task: str = "detection",
    classes: Sequence[str] | None = None,
    background: bool = False,
) -> Dataset:
    """Pascal VOC, with the columns `image`, `objects` or `mask`, and `path`.

    Objects have `boxes`, `labels` and `difficult`. In a mask, 255 is void and the fill.

    Args:
        path: The folder that holds JPEGImages, or one above it. For detection, also one with XML files beside
            the images, with `images` and `annotations`, or with such a folder for each split.
        split: A list in ImageSets, such as "val" or "trainval", a split's folder, or "all". By default "train",
            or everything if there are no splits.
        task: "detection" or "segmentation".
        classes: The name of each class number. By default those that the folder lists, or else VOC's. Where
            objects have other names than VOC's, it is the names in all splits, sorted.
        background: Reserve label 0, as an R-CNN needs. Masks always do.
    """
    task, background = (
        checks.one_of("task", task, ["detection", "segmentation"]),
        checks.flag("background", background),
    )
    given = None if classes is None else checks.class_names(classes)
    top = existing(path, "Pascal VOC")
    arguments = {"path": os.fspath(path), "split": split, "task": task, "classes": given}
    if task == "detection":
        table, labels = _detection(path, split, given, background)
        call = "voc", {**arguments, "background": background}
        return dataset_of(
            table, classes=labels, call=call, decode=["image"], targets={"objects": Objects("xyxy")}
        )
    if len(roots := _roots(top)) > 1:
        raise DataError(f"{top} holds several sets: {listing(roots)}. Pass one of them")
    if not roots:
        raise FileNotFoundError(f"Looked for {_IMAGES} beside {_MASKS} in {top}. It holds {contents(top)}.")
    root, ids = top / roots[0], _ids(top / roots[0] / _LISTS, split)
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
        call=("voc", arguments),
        decode=["image"],
        targets={"mask": mask},
    )


def _detection(
    path: PathLike, split: str | None, given: Sequence[str] | None, background: bool
) -> tuple[AnnotatedTable, Sequence[str]]:
    top = absolute(path)
    if len(roots := _box_roots(top)) > 1:
        raise DataError(f"{top} holds several sets: {listing(root.name for root in roots)}. Pass one of them")
    if not roots:
        raise FileNotFoundError(
            f"Looked for XML files beside their images, or in Annotations beside {_IMAGES}, in {top}. It holds "
            f"{contents(top) if top.is_dir() else 'no folder'}."
            + ' For masks, pass task="segmentation".'
            * bool(_roots(top))
        )
    layouts = _layouts(root := roots[0])
    if whole := layouts.get(None):
        layout, ids = (
            whole,
            None if SPLIT_WORDS.get(root.name) == (split or "") else _ids(root / _BOX_LISTS, split),
        )
    elif chosen := layouts.get(SPLIT_WORDS.get(split or "train", "")):
        layout, ids = chosen, None
    else:
        raise FileNotFoundError(
            f"Looked for the split {split or 'train'!r} in {root}. It has {listing(layouts)}."
        )
    boxes = Boxes(layout, ids, flaws := Flaws(str(layout.annotations)))
    if (names := given or _listed_for_boxes(root)) is None:
        # Every split is looked at, so that all have the same labels.
        others = (
            each.class_names(but=set(boxes.notes if each is layout else ())) for each in layouts.values()
        )
        found = boxes.class_names.union(*others)
        names = (
            CLASSES[1:]
            if layout.images.name == _IMAGES and found <= {*CLASSES} - {CLASSES[0]}
            else sorted(found)
        )
    if background and not _starts_with_background(names):
        names = [CLASSES[0], *names]
    prefix = os.path.normpath(os.path.join(os.path.expanduser(path), layout.images.relative_to(top)))
    table = boxes.table(os.path.join(prefix, ""), names)
    flaws.tell()
    return table, names


def _layouts(root: Path) -> dict[str | None, Layout]:
    """For each split's folder, or for None."""
    if whole := Layout.of(root):
        return {None: whole}
    found = {split: Layout.of(root / name) for split, name in split_folders(folders_in(root)).items()}
    return {split: layout for split, layout in found.items() if layout}


def _box_roots(top: Path, depth: int = 0) -> list[Path]:
    """Only folders that are alone, or are named for VOC, are entered. Others could be classes."""
    if not top.is_dir() or depth > DEEPEST:
        return []
    if _layouts(top):
        return [top]
    folders = folders_in(top)
    entered = [name for name in folders if len(folders) == 1 or name.upper().startswith("VOC")]
    return [root for name in entered for root in _box_roots(top / name, depth + 1)]


def _listed_for_boxes(root: Path) -> Sequence[str] | None:
    if (file := root / "labelmap.txt").is_file():
        with naming(file):
            names = [line.partition(":")[0].strip() for line in text_of(file).splitlines()]
        names = [name for name in names if name and not name.startswith("#")]
    elif (file := root / "class_names.txt").is_file():
        names = [*_classes(root)[0]]
    else:
        return None
    return names[_starts_with_background(names) :]


def _starts_with_background(names: Sequence[str]) -> bool:
    return bool(names) and names[0].strip("_").lower() == CLASSES[0]


def _roots(top: Path) -> list[str]:
    for above in "", "*/", "VOCdevkit/*/", "*/VOCdevkit/*/":
        found = (masks.removesuffix(_MASKS) for masks in glob.iglob(above + _MASKS, root_dir=top))
        if roots := [root for root in found if (top / root / _IMAGES).is_dir()]:
            return sorted(roots)
    return []


def _lists(folder: Path) -> list[str]:
    return sorted(file.stem for file in folder.glob("*.txt"))


def _ids(folder: Path, split: str | None) -> list[str] | None:
    """Of the images in a split, unless it is all of them."""
    lists = _lists(folder)
    if split == "all" or (split in (None, "train") and {*SPLITS}.isdisjoint(lists)):
        return None
    if (split := split or "train") not in lists:
        found = f"It has {listing(lists)}" if lists else "There are no splits, so pass none"
        raise FileNotFoundError(f"Looked for the split {split!r} in {folder}. {found}.")
    with naming(file := folder / f"{split}.txt"):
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
    if not (roots := _roots(top)):
        return box_splits(path)
    found = _lists(top / roots[0] / _LISTS)
    return tuple(split for split in SPLITS if split in found)


def _open(path: PathLike, split: str | None) -> Dataset:
    if _roots(absolute(path)):
        return voc(path, split, task="segmentation")
    return open_boxes(path, split)


def box_splits(path: PathLike) -> tuple[str, ...]:
    if not (roots := _box_roots(absolute(path))):
        return ()
    layouts = _layouts(roots[0])
    found = _lists(roots[0] / _BOX_LISTS) if None in layouts else layouts
    return tuple(split for split in SPLITS if split in found)


def open_boxes(path: PathLike, split: str | None) -> Dataset:
    if (
        split == "all"
        and (roots := _box_roots(absolute(path)))
        and None not in (layouts := _layouts(roots[0]))
    ):
        return reduce(Dataset.concat, [voc(path, each) for each in layouts])
    return voc(path, split)


def _recognises(path: Path) -> bool:
    """Masks come first, in any layout."""
    if not path.is_dir() or _roots(path):
        return path.is_dir()
    layouts = (layout for root in _box_roots(path) for layout in _layouts(root).values())
    return any(layout.is_voc() for layout in layouts) and not has_masks(path)


FORMAT = Format("VOC", voc, _open, _splits, recognises=_recognises)
