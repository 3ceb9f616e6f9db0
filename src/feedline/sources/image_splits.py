"""An image folder as `fl.open` sees it: perhaps with a folder for each split."""

import os
from functools import reduce
from pathlib import Path

from feedline.core.errors import listing
from feedline.dataset.dataset import Dataset
from feedline.sources.files import PathLike, absolute
from feedline.sources.image_folder import image_folder
from feedline.sources.image_scan import Scan, split_folders


def recognises(path: Path) -> bool:
    return path.is_dir() and Scan(path).has_images()


def splits_in(path: Path) -> tuple[str, ...]:
    return tuple(split_folders(_folders(path)))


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
    classes = _folders(top / next(iter(folders.values()))) or None
    parts = [image_folder(os.path.join(path, folders[each]), classes=classes) for each in wanted]
    return reduce(Dataset.concat, parts)


def _folders(path: Path) -> list[str]:
    return [folder.name for folder in Scan(path).folders]
