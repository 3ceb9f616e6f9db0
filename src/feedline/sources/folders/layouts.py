"""Telling folders of images and their masks from folders of classes, for `fl.open`."""

import os
import re
import warnings
from collections import defaultdict
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feedline.core.errors import DataError, listing
from feedline.dataset.dataset import Dataset
from feedline.sources.folders.image_folder import folders_in, has_images, is_evident
from feedline.sources.folders.nesting import splits_among
from feedline.sources.folders.packs import is_folder
from feedline.sources.folders.pairing import paired
from feedline.sources.folders.pairs import mask_folder
from feedline.sources.folders.scan import Scan
from feedline.sources.folders.sides import side_of
from feedline.sources.folders.table import Names
from feedline.sources.format import Format
from feedline.sources.paths import DEEPEST, PathLike, absolute
from feedline.sources.splits import SPLIT_WORDS, SPLITS, split_folders

# A folder's name, less its split. It is plain if it is one of these, and has the role if it holds one.
_IMAGES = re.compile(r"(jpe?g)?(image|img|photo|picture|frame|still|input|original)s?|rgb|leftimg8bit")
_MASKS = re.compile(
    r"(?<!un)(mask|label|annot(ation)?|segmentation|trimap|matte)s?|ground ?truths?|manual"
    r"|\b(gts?|gtfine|gtcoarse|segs?|anns?)\b"
)
# These could well be classes, so they count only where the files pair up.
_INPUTS = re.compile(r"\b(lr|lq|low|noisy|blur(red|ry)?|hazy|rainy?|sources?|degraded)\b")
_TARGETS = re.compile(r"\b(hr|hq|high|clean|clear|sharp|targets?|depths?|outputs?)\b")
_SPLIT = re.compile("|".join(sorted(SPLIT_WORDS, key=len, reverse=True)))

_MOST_OTHER_FOLDERS, _MOST_TRIED = 2, 4
_MOST_CLASSES_IN_A_MASK = 100


class _Layout(NamedTuple):
    """Paths from the folder that is opened."""

    images: str
    partners: tuple[str, ...]
    """Whatever beside them may hold masks or targets."""

    def inside(self, folder: str) -> "_Layout":
        return _Layout(
            os.path.join(folder, self.images), tuple(os.path.join(folder, each) for each in self.partners)
        )


def _layouts(top: Path, depth: int = 0) -> dict[str | None, _Layout]:
    """For each split, or for None where there are none."""
    folders = folders_in(top) if depth < DEEPEST and is_folder(top) else []
    if found := _among(top, folders):
        return _split_within(top, found[None]) if [*found] == [None] else found
    if splits := splits_among(top, folders):
        within = {split: _layouts(top / name, depth + 1).get(None) for split, name in splits.items()}
        return {split: layout.inside(splits[split]) for split, layout in within.items() if layout}
    if len(folders) == 1:  # as unzipping leaves it
        return {
            split: each.inside(folders[0]) for split, each in _layouts(top / folders[0], depth + 1).items()
        }
    if folders and (layout := _among(top / folders[0], folders_in(top / folders[0])).get(None)):
        return (
            {None: layout.inside("*")}
            if all(is_folder(top / each / layout.images) for each in folders[:_MOST_TRIED])
            else {}
        )
    return {}


def _among(top: Path, folders: list[str]) -> dict[str | None, _Layout]:
    """Folders side by side: `images` and `masks`, or `train`, `trainannot`, `val` and `valannot`."""
    images, partners, others = defaultdict(list), defaultdict(list), 0
    for name in folders:
        split, words = _parts(name)
        if _MASKS.search(words) or _TARGETS.search(words):
            # Splits beside a folder of JSON or text are opened as splits of images.
            if has_images(top / name) or not splits_among(top, folders):
                partners[split].append(name)
        elif _IMAGES.search(words) or _INPUTS.search(words):
            images[split].append(name)
        else:
            others += 1
    if [*partners] == [None] and None not in images:  # `masks` are those of `train`, or of the loose images
        images[None] = images["train"] or ([""] if Scan(top).loose else [])
    found = {}
    for split in (each for each in (*SPLITS, None) if images[each] and partners[each]):
        main = min(images[split], key=lambda name: (not _is_plain(name, _IMAGES), len(name)))
        is_plain = _is_plain(main, _IMAGES) and any(_is_plain(each, _MASKS) for each in partners[split])
        if (is_plain and others <= _MOST_OTHER_FOLDERS) or any(
            _pair_up(top / main, top / each) for each in partners[split][:_MOST_TRIED]
        ):
            found[split] = _Layout(main, tuple(partners[split]))
    if len(found) > 1 and None in found:  # `images` beside `val_images`
        found = {"train": found.pop(None)} | found
    return found


def _parts(name: str) -> tuple[str | None, str]:
    """The split that a folder's name gives, and its other words. A split alone stands for its images."""
    if match := _SPLIT.search(name := name.lower()):
        name = name.replace(match[0], " ")
    words = " ".join(re.findall("[a-z]+(?:8bit)?", name))
    return (SPLIT_WORDS[match[0]], words or "images") if match else (None, words)


def _is_plain(name: str, role: re.Pattern[str]) -> bool:
    return bool(role.fullmatch(_parts(name)[1]))


def _pair_up(images: Path, partners: Path) -> bool:
    if not images.is_dir():  # in an archive, where `archives` refuses pairs
        ours, theirs = (Names(Scan(each).everything()) for each in (images, partners))
        return 2 * len({Path(name).stem for name in ours} & {Path(name).stem for name in theirs}) > len(
            theirs
        )
    with suppress(DataError, FileNotFoundError), warnings.catch_warnings(action="ignore"):
        pairs = paired(side_of("images", images), side_of("masks", partners))
        return len(pairs.images.names) > len(pairs.lone_partners.names)
    return False


def _split_within(top: Path, whole: _Layout) -> dict[str | None, _Layout]:
    """As in `images/training`. A split with no folder among the masks' has none."""
    found: dict[str | None, _Layout] = {}
    inner = {each: split_folders(folders_in(top / each)) for each in whole.partners}
    for split, name in split_folders(folders_in(top / whole.images)).items():
        partners = [
            os.path.join(each, its.get(split, "")) for each, its in inner.items() if split in its or not its
        ]
        if partners:
            found[split] = _Layout(os.path.join(whole.images, name), tuple(partners))
    return found or {None: whole}


def has_partners(top: Path) -> bool:
    """Whether folders of masks, boxes or other targets lie beside the images."""
    return bool(_layouts(top))


def has_masks(top: Path) -> bool:
    """Or other images that could be targets."""
    return any(has_images(top / each) for layout in _layouts(top).values() for each in layout.partners)


def open_masks(path: PathLike, split: str | None, **options: Any) -> Dataset:
    """`options` go to `mask_folder`."""
    top = absolute(path)
    layouts = _layouts(top)
    if None in layouts and (split in (None, "train", "all") or split in split_folders([top.name])):
        return _opened(path, layouts[None], options)
    wanted = [*layouts] if split == "all" else [split or "train"]
    if wanted[0] not in layouts:
        found = "It has no splits, so pass none" if None in layouts else f"It has those of {listing(layouts)}"
        raise FileNotFoundError(
            f"Looked for the images and masks of the split {wanted[0]!r} in {top}. {found}. "
            "For images with no masks, use fl.image_folder"
        )
    return reduce(Dataset.concat, [_opened(path, layouts[each], options) for each in wanted])


def _opened(path: PathLike, layout: _Layout, options: dict[str, Any]) -> Dataset:
    images, partners = layout.inside(os.fspath(path))
    in_each_folder = "*" in Path(layout.images).parts
    filled = [each for each in partners if in_each_folder or has_images(absolute(each))]
    if not filled:
        raise DataError(
            f"{partners[0]} is no class, and holds no masks. For boxes, see fl.coco, fl.yolo and fl.voc. "
            f"For the images alone, use fl.image_folder({images!r})"
        )
    words = [_parts(part)[1] for part in Path(layout.partners[partners.index(filled[0])]).parts]
    sides = f"{images!r}, {filled[0]!r}"
    if len(filled) > 1:
        doubt = f"The masks could be those in {listing(filled)}"
    elif in_each_folder or not any(map(_MASKS.search, words)):
        doubt = f"{filled[0]} could hold masks, other images of the same scenes, or classes"
    else:
        try:
            dataset = mask_folder(images, filled[0], **options)
        except DataError as error:
            doubt = str(error).rstrip(".")
        else:
            if any("mask" in each for each in words) or not _has_shades(dataset):
                return dataset
            doubt = f"The first file in {filled[0]} has so many values that it may be no mask"
    raise DataError(
        f"{doubt}. Say what they are: masks with fl.mask_folder({sides}, ...), other images with "
        f"fl.image_pairs({sides}), or classes with fl.image_folder({os.path.dirname(images).partition('*')[0]!r})"
    )


def _has_shades(dataset: Dataset) -> bool:
    """As a grey photo or a depth map has."""
    with suppress(DataError):  # which is reported when the row is read
        return len(np.unique(dataset.keep("mask")[0]["mask"])) > _MOST_CLASSES_IN_A_MASK
    return False


FORMAT = Format(
    "mask folder",
    mask_folder,
    open_masks,
    splits=lambda path: tuple(filter(None, _layouts(absolute(path)))),
    # It claims what `image_folder` would otherwise, and no more.
    recognises=lambda path: path.is_dir() and is_evident(path) and bool(_layouts(path)),
    resembles=lambda path: path.is_dir() and has_images(path) and bool(_layouts(path)),
)
