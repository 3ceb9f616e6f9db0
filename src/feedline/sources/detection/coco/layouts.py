"""Where COCO and labelling tools put annotations and their images, for `fl.open`."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from feedline.core.errors import DataError, listing
from feedline.dataset.dataset import Dataset
from feedline.formats.coco.document import LARGEST, has_list, looks_like_coco
from feedline.formats.mapping import mapped
from feedline.sources.detection.coco.source import coco
from feedline.sources.folders.image_folder import folders_in, has_images
from feedline.sources.folders.scan import Scan
from feedline.sources.format import Format
from feedline.sources.paths import DEEPEST, PathLike, absolute, is_hidden
from feedline.sources.splits import SPLIT_WORDS, SPLITS, split_folders

_IMAGES = ("images", "jpegimages", "imgs", "img")
_ANNOTATIONS = ("annotations", "annotation")
_OTHER_TASKS = ("captions", "image_info", "panoptic", "stuff")
_MOST_TRIED = 32
_HEAD = 1 << 20


class _Part(NamedTuple):
    images: Path
    annotations: Path


def is_annotations(path: Path) -> bool:
    """Whether a file is COCO's JSON, and not a saved dataset or anything else."""
    return path.suffix.lower() == ".json" and path.is_file() and looks_like_coco(mapped(path))


def _has_boxes(file: Path) -> bool:
    """Classification sets borrow the format too. A split may be empty, though."""
    with suppress(OSError):
        content = mapped(file) if file.is_file() else b""
        if len(content) > LARGEST:
            return has_list(content[:_HEAD], "images")
        return looks_like_coco(content) and (
            has_list(content, "bbox") or re.search(rb'"annotations"\s*:\s*\[\s*\]', content) is not None
        )
    return False


def _split_of(name: str) -> str | None:
    words = reversed(re.findall("[a-z]+", name.lower()))
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)


def _images_of(file: Path) -> Path | None:
    """A folder named like the file, or like its split, or `images`; else the file's own, if images lie there."""
    base = file.parent.parent if file.parent.name.lower() in _ANNOTATIONS else file.parent
    plain = [base / name for name in folders_in(base) if name.lower() in (*_IMAGES, "data")]
    folders = [each / name for each in (base, *plain) for name in folders_in(each)]
    split = _split_of(file.stem)
    named = [each for each in folders if f"_{file.stem}".lower().endswith(f"_{each.name}".lower())]
    of_split = [each for each in folders if split and _split_of(each.name) == split]
    return next(filter(has_images, named + of_split + plain), base if Scan(base).loose else None)


def _has_classes(folder: Path) -> bool:
    """Such a folder is opened as classes, though boxes lie beside it. Those in `images` are no classes."""
    if folder.name.lower() in _IMAGES or folder.parent.name.lower() in _IMAGES:
        return False
    scan = Scan(folder)
    return len([*islice(filter(scan.has_images, scan.folders), 2)]) == 2


def _parts_in(folder: Path) -> list[_Part]:
    """Of the files in a folder, and in its `annotations`."""
    places = [folder, *(folder / name for name in folders_in(folder) if name.lower() in _ANNOTATIONS)]
    files = [
        file
        for place in places
        for file in sorted(place.glob("*.[jJ][sS][oO][nN]"))
        if not is_hidden(file.name) and not file.name.startswith(_OTHER_TASKS)
    ]
    files = [each for each in files if each.name.startswith("instances")] or files
    found = ((_images_of(file), file) for file in files[:_MOST_TRIED] if _has_boxes(file))
    return [_Part(images, file) for images, file in found if images and not _has_classes(images)]


def _parts(top: Path, depth: int = 0) -> dict[str | None, list[_Part]]:
    """For each split, or for None where there are none."""
    if not top.is_dir():
        return {None: [_Part(_images_of(top) or top.parent, top)]} if is_annotations(top) else {}
    found: dict[str | None, list[_Part]] = defaultdict(list)
    for part in _parts_in(top):
        found[_split_of(part.annotations.stem)].append(part)
    if found:
        return {split: found[split] for split in SPLITS if split in found} or dict(found)
    folders = folders_in(top)
    if splits := split_folders(folders):
        return {split: parts for split, name in splits.items() if (parts := _parts_in(top / name))}
    return _parts(top / folders[0], depth + 1) if len(folders) == 1 and depth < DEEPEST else {}  # as unzipped


def open_coco(path: PathLike, split: str | None, *, masks: bool = False, keypoints: bool = False) -> Dataset:
    top = absolute(path)
    parts = _parts(top)
    if None in parts and split in (None, "train", "all", _split_of(top.stem) or _split_of(top.parent.name)):
        return _opened(path, parts[None], masks, keypoints)
    wanted = [*parts] if split == "all" else [split or "train"]
    if wanted[0] not in parts:
        found = "It has no splits, so pass none" if None in parts else f"It has those of {listing(parts)}"
        raise FileNotFoundError(
            f"Looked for the COCO annotations of the split {wanted[0]!r} in {top}. {found}."
        )
    return reduce(Dataset.concat, [_opened(path, parts[each], masks, keypoints) for each in wanted])


def _opened(path: PathLike, parts: list[_Part], masks: bool, keypoints: bool) -> Dataset:
    top = absolute(path)
    if len(parts) > 1:
        files = listing(str(each.annotations.relative_to(top)) for each in parts)
        raise DataError(f"{top} has several COCO files: {files}. Pass one of them")
    # As relative as the path that was given, so that saved JSON is too.
    images, annotations = (
        os.path.normpath(os.path.join(path, os.path.relpath(each, top))) for each in parts[0]
    )
    folder, name = os.path.split(annotations)
    poses = os.path.join(folder, name.replace("instances", "person_keypoints", 1))  # as COCO itself has them
    if keypoints and top.is_dir() and absolute(poses).is_file():
        annotations = poses
    return coco(images, annotations, masks=masks, keypoints=keypoints)


FORMAT = Format(
    "COCO",
    coco,
    open_coco,
    splits=lambda path: tuple(filter(None, _parts(absolute(path)))),
    recognises=lambda path: bool(_parts(path)),
)
