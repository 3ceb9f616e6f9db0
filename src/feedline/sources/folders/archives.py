"""Telling a zip or a plain tar of class folders from other archives, for `fl.open`."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from feedline.core.errors import DataError
from feedline.dataset.dataset import Dataset
from feedline.formats import archive, tar
from feedline.sources.folders import image_folder, layouts
from feedline.sources.folders.packs import Pack, pack_at
from feedline.sources.format import Format
from feedline.sources.paths import IMAGE_EXTENSIONS, PathLike, absolute, is_hidden
from feedline.sources.shards.shard import LocalShard
from feedline.sources.shards.webdataset import misread_extensions
from feedline.sources.splits import split_of_shard

_ENTRIES_SNIFFED = 1024
_ANNOTATIONS = re.compile(
    r"_annotations\.coco\.json|(instances|person_keypoints)_\w+\.json|data(set)?\.ya?ml|imagesets"
    r"|(val_annotations|image_class_labels|loc_synset_mapping|categories_places365)\.txt"
    r"|list_attr_celeba\.\w+|loc_val_solution\.csv|metadata\.(csv|jsonl|parquet)|\d+_stats\.json"
)
_FOOD_LISTS = {"train.txt", "test.txt"}
_RECORDS = re.compile(r".*(\.(parquet|tar|arrow)|\.mindrecord\d*|ubyte(\.gz)?)")


def _recognises(path: Path) -> bool:
    if not path.is_file():
        return False
    if (head := (file := LocalShard(path)).head()).startswith(archive.ZIP):
        return image_folder.has_images(path)
    if not tar.starts_like(head):
        return False
    try:
        # Most shards show what they are at their start, and have an index that spares them a whole walk.
        first, _ = tar.entries_of(file.content(), _ENTRIES_SNIFFED)
        if _are_samples(first) or not any("/" in name.removeprefix("./") for name in first):
            return False
        pack = pack_at(path)
    except DataError:  # which the reader of shards reports
        return False
    assert pack
    folders = [*pack.directory.walk()]
    names = (f"{number}/{name}" for number, each in enumerate(folders) for name in each.files)
    filled = [each for each in folders[1:] if any(map(_is_image, each.files))]
    # An image in no folder would lose the row that it has in a shard.
    return len(filled) > 1 and not any(map(_is_image, pack.directory.files)) and not _are_samples(names)


def _is_image(name: str) -> bool:
    return not is_hidden(name) and name.lower().endswith(IMAGE_EXTENSIONS)


def _are_samples(names: Iterable[str]) -> bool:
    """Whether most files come with others of their name, as `7.jpg` does with `7.cls` in a WebDataset."""
    keys, counts = set(), Counter[str]()
    for name in names:
        folder, _, file = name.rpartition("/")
        key, _, extension = file.partition(".")
        if key and extension:
            keys.add((folder, key))
            counts[extension.lower()] += 1
    for extension in misread_extensions(counts, len(keys)):
        del counts[extension]
    return sum(2 * count > len(keys) for count in counts.values()) > 1


def _open(path: PathLike, split: str | None) -> Dataset:
    top = absolute(path)
    pack = pack_at(top)
    assert pack
    assert image_folder.FORMAT.open
    if _holds_more(top, pack):
        raise DataError(
            f"{top} seems to hold annotations, masks or records, but only images and their class folders are "
            "read inside an archive. Extract it. Or, for the images alone, give fl.image_folder the path of their "
            f"folder, as in {str(top / 'FOLDER')!r}."
            + " For every file of a tar, use fl.webdataset."
            * (not pack.is_zip)
        )
    is_whole = top == pack.file
    is_named_so = is_whole and split == split_of_shard(top.name) and not image_folder.FORMAT.splits(path)
    return image_folder.FORMAT.open(path, None if is_named_so else split)


def _holds_more(top: Path, pack: Pack) -> bool:
    """Whether `fl.open` would take it for more than class folders, were it extracted."""
    folders = [*pack.directory.walk()]
    names = [name.lower() for each in folders for name in (*each.folders, *each.files)]
    metas = (each.folders["meta"] for each in folders if {"images", "meta"} <= each.folders.keys())
    return (
        any(map(_ANNOTATIONS.fullmatch, names))
        or any(_FOOD_LISTS & each.files.keys() for meta in metas for each in meta.walk())
        or (any(map(_RECORDS.fullmatch, names)) and not image_folder.is_evident(top))
        or layouts.has_partners(top)
    )


FORMAT = Format("image archive", None, _open, image_folder.FORMAT.splits, _recognises)
