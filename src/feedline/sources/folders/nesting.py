"""Which folders are no classes, because they wrap a dataset or hold one of its splits."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from feedline.sources.folders.packs import pack_at, scandir
from feedline.sources.folders.scan import Scan
from feedline.sources.paths import DEEPEST, IMAGE_EXTENSIONS, is_hidden
from feedline.sources.splits import SPLIT_WORDS, split_folders


def has_loose_images(folder: Path, extensions: tuple[str, ...] = IMAGE_EXTENSIONS) -> bool:
    """It stops at the first, so that a folder of a million is not listed twice."""
    with suppress(OSError), scandir(folder, pack_at(folder), "") as entries:
        return any(each.name.lower().endswith(extensions) and not is_hidden(each.name) for each in entries)
    return False


def _folders_alone(folder: Path, extensions: tuple[str, ...] = IMAGE_EXTENSIONS) -> list[str]:
    """Those in a folder that has no image of its own."""
    # An error is reported if its images are wanted.
    with suppress(OSError), scandir(folder, pack_at(folder), "") as entries:
        if not has_loose_images(folder, extensions) and any(each.is_dir() for each in entries):
            return [each.name for each in Scan(folder).folders]
    return []


def lone_folders(top: Path, extensions: tuple[str, ...] = IMAGE_EXTENSIONS) -> Iterator[Path]:
    """The only folder in `top`, the only one in that, and so on, as paths from `top`."""
    inner = Path()
    while len(inner.parts) < DEEPEST and len(names := _folders_alone(top / inner, extensions)) == 1:
        yield (inner := inner / names[0])


def wrappers(
    top: Path, classes: Collection[str] = (), extensions: tuple[str, ...] = IMAGE_EXTENSIONS
) -> tuple[str, ...]:
    """The lone folders that lead to classes or splits, as unzipping leaves them. None is one of `classes`."""
    for inner in lone_folders(top, extensions):
        if inner.name in classes:
            break
        if inner.name.lower() in SPLIT_WORDS:
            return inner.parts[:-1]
        if len(_folders_alone(top / inner, extensions)) > 1:
            return inner.parts
    return ()


def splits_among(top: Path, folders: list[str]) -> dict[str, str]:
    """The folder for each split. A `train` that holds classes is one, whatever the others are named."""
    if splits := split_folders(folders):
        return splits
    train = next((name for name in folders if SPLIT_WORDS.get(name.lower()) == "train"), None)
    if train is None or len(classes := _class_folders(top / train)) < 2:
        return {}
    # Where every class has folders of its own, as with a folder for each video, `train` is the vehicle.
    others = (_class_folders(top / name) for name in folders if name != train)
    if len(folders) > 2 and all(len(each) > 1 and each.isdisjoint(classes) for each in others):
        return {}
    return {"train": train}


def _class_folders(folder: Path) -> set[str]:
    if not _folders_alone(folder):
        return set()
    scan = Scan(folder)
    return {
        each.name for each in scan.folders if has_loose_images(folder / each.name) or scan.has_images(each)
    }
