"""Finding a Hugging Face image folder: images beside a `metadata.csv`, `.jsonl` or `.parquet`."""

import os
from contextlib import suppress
from functools import reduce
from pathlib import Path

from feedline.core.errors import listing
from feedline.dataset.dataset import Dataset
from feedline.sources.folders.image_folder import folders_in, has_images, image_folder
from feedline.sources.folders.nesting import lone_folders, wrappers
from feedline.sources.format import Format
from feedline.sources.paths import PathLike, absolute
from feedline.sources.splits import SPLIT_WORDS, split_folders

_NAMES = "metadata.csv", "metadata.jsonl", "metadata.parquet"
_BYTES_SEARCHED = 1 << 16


def _metadata_in(folder: Path) -> Path | None:
    """Other datasets have a `metadata.csv` too, but not with Hugging Face's column."""
    for name in _NAMES:
        with suppress(OSError), (folder / name).open("rb") as file:
            if name.endswith(".parquet"):
                file.seek(max(file.seek(0, os.SEEK_END) - _BYTES_SEARCHED, 0))
            if b"file_name" in file.read(_BYTES_SEARCHED).replace(b"\0", b"").lower():
                return folder / name
    return None


def _parts(top: Path) -> dict[str | None, tuple[str, Path | None]]:
    """For each split, or for None: the way to its folder, and its metadata, which may lie above it."""
    folders = folders_in(top) if top.is_dir() else []
    shared = _metadata_in(top)
    if splits := split_folders(folders):
        return {split: (name, _metadata_in(top / name) or shared) for split, name in splits.items()}
    if not shared and len(folders) == 1 and (wrapper := "data" if folders == ["data"] else _wrapper(top)):
        inner = _parts(top / wrapper).items()
        return {split: (os.path.join(wrapper, way), file) for split, (way, file) in inner}
    return {None: ("", shared)}


def _wrapper(top: Path) -> str:
    """The way through lone folders to the splits or the metadata, if any."""
    for inner in lone_folders(top):
        if inner.name.lower() not in SPLIT_WORDS and _metadata_in(top / inner):
            return str(inner)
    return os.sep.join(wrappers(top))


def _recognises(top: Path) -> bool:
    return any(file and has_images(top / way) for way, file in _parts(top).values())


def _open(path: PathLike, split: str | None) -> Dataset:
    from feedline.sources.tables.described import described

    top = absolute(path)
    parts = _parts(top)
    wanted: list[str | None] = [*parts] if split == "all" else [split or "train"]
    if None in parts and (split in (None, "train") or split in split_folders([top.name])):
        wanted = [None]
    if wanted[0] not in parts:
        found = "It has no splits, so pass none" if None in parts else f"It has the splits {listing(parts)}"
        raise FileNotFoundError(f"Looked for a folder for the split {wanted[0]!r} in {top}. {found}.")

    def opened(each: str | None, classes: list[str] | None) -> Dataset:
        way, file = parts[each]
        if file is None:
            return image_folder(os.path.join(path, way), classes=classes)
        table, found = described(file, os.path.join(path, way), classes)
        return table.dataset(("open", {"path": os.fspath(path), "split": each}), True, "RGB", found)

    # The first split names the classes, so that one which is absent from another shifts no label.
    first = opened(leading := next(iter(parts)), None)
    return reduce(
        Dataset.concat, [first if each == leading else opened(each, first.classes) for each in wanted]
    )


FORMAT = Format(
    "image folder with metadata",
    None,
    _open,
    splits=lambda path: tuple(filter(None, _parts(absolute(path)))),
    recognises=_recognises,
)
