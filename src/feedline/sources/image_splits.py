"""An image folder as `fl.open` sees it: perhaps with a folder for each split."""

import os
from functools import reduce
from itertools import islice
from pathlib import Path

from feedline.core.errors import listing
from feedline.dataset.dataset import Dataset
from feedline.sources.files import MOST_IMAGES, PathLike, absolute
from feedline.sources.image_folder import image_folder
from feedline.sources.image_scan import Scan, split_folders


def recognises(path: Path) -> bool:
    return path.is_dir() and bool((scan := Scan(path)).loose or any(map(scan.has_images, scan.folders)))


def is_evident(path: Path) -> bool:
    """Whether these are more than the illustrations of a dataset that is in another format."""
    if not path.is_dir():
        return False
    scan = Scan(path)
    return len(scan.loose) > MOST_IMAGES or len([*islice(filter(scan.has_images, scan.folders), 2)]) == 2


def splits_in(path: PathLike) -> tuple[str, ...]:
    return tuple(split_folders(_folders(absolute(path))))


def opened(path: PathLike, split: str | None) -> Dataset:
    top = absolute(path)
    folders = split_folders(_folders(top))
    # With no splits, the whole folder is what one trains on. It must never pass for a test set.
    if not folders and (split in (None, "train", "all") or split in split_folders([top.name])):
        return image_folder(path)
    wanted = list(folders) if split == "all" else [split or "train"]
    if wanted[0] not in folders:
        found = f"It has the splits {listing(folders)}" if folders else "It has no splits, so pass none"
        raise FileNotFoundError(f"Looked for a folder for the split {wanted[0]!r} in {top}. {found}.")
    for each, name in folders.items():
        if _folders(top / name) == [name]:  # as unzipping leaves it: train/train/cat
            folders[each] = os.path.join(name, name)
    training = Scan(top / next(iter(folders.values())))
    is_labelled = any(map(training.has_images, training.folders))
    classes = [folder.name for folder in training.folders] if is_labelled else None
    parts = [image_folder(os.path.join(path, folders[each]), classes=classes) for each in wanted]
    return reduce(Dataset.concat, parts)


def _folders(path: Path) -> list[str]:
    return [folder.name for folder in Scan(path).folders]
