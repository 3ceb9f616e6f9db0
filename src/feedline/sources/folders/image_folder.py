"""A folder of images: in class folders, with a CSV of labels or with none, and perhaps a folder for each split."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import islice
from pathlib import Path

import numpy as np

from feedline.core import checks
from feedline.core.errors import DataError, listing, suggestion, warn
from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset
from feedline.sources.folders import packs
from feedline.sources.folders.nesting import splits_among, wrappers
from feedline.sources.folders.scan import Scan
from feedline.sources.folders.table import Names, checked_mode, extensions_for
from feedline.sources.format import Format
from feedline.sources.labels import DoubtfulLabels, judge
from feedline.sources.paths import (
    MOST_IMAGES,
    PathLike,
    absolute,
    existing,
)
from feedline.sources.splits import split_folders
from feedline.transforms.decoding import Mode

_Rows = tuple[Names, Array | None, Sequence[str] | None]
_MOST_SHOWN = 4


def image_folder(
    path: PathLike,
    *,
    classes: Sequence[str] | None = None,
    labels: PathLike | None = None,
    decode: bool = True,
    mode: Mode = "RGB",
) -> Dataset:
    """The images below a folder, with the columns `image`, `label` (if there are classes) and `path`.

    Args:
        path: A folder with a folder for each class, or a folder of images. It may be or lie in a zip or a tar.
        classes: The name of each label. Pass the training set's, so that a validation set's labels agree.
            It also says that the classes are meant, however odd they look.
        labels: A table of file and label. The rows are then its rows, and folders' names mean nothing.
        decode: If False, `image` holds each file's bytes.
        mode: "L" is grey. "raw" keeps the stored values, with the dtype and channels of the first file, and
            lists `.npy` files too.
    """
    decode, mode = checks.flag("decode", decode), checked_mode(mode)
    given = None if classes is None else _distinct(checks.class_names(classes))
    if not isinstance(labels, str | os.PathLike | None):
        raise TypeError(f"labels must be the path of a CSV file, not {labels!r:.80}. See with_columns")
    return _opened(path, given, labels, decode, mode, is_settled=given is not None)


def _opened(
    path: PathLike,
    given: tuple[str, ...] | None,
    labels: PathLike | None = None,
    decode: bool = True,
    mode: Mode = "RGB",
    *,
    is_settled: bool,
) -> Dataset:
    top = packs.existing_folder(path, "a folder of images")
    if not packs.is_folder(top):
        raise NotADirectoryError(
            f"{top} is a file, not a folder of images, a zip or a plain tar. If it is another archive, "
            "extract it. Or see fl.image_files and fl.open"
        )
    sheet = None if labels is None else existing(labels, "a CSV of labels")
    inner = wrappers(top, given or (), extensions_for(mode)) if sheet is None else ()
    top = top.joinpath(*inner)
    scan = Scan(top, sheet, extensions_for(mode))
    names, numbers, found = _by_folder(scan, given) if sheet is None else _by_sheet(scan, sheet, given)
    if inner and given is None:  # torchvision would take it for the one class
        warn(
            f"Took {inner[0]!r}, the only folder in {absolute(path)}, for a wrapper round the class folders. "
            f"If it is, pass {os.path.join(path, *inner)!r}. If it is the one class, pass classes={[inner[0]]!r}"
        )
    if sheet is None and numbers is not None and not is_settled:
        _judge_folders(scan, os.path.join(path, *inner), numbers)
    if scan.skipped:
        warn(f"Skipped {len(scan.skipped):,} file(s) in {top}: {scan.skipped}")
    prefix = os.path.join(os.path.expanduser(path), *inner, "")
    table = packs.table_of(f"image folder {top.name}", top, prefix, names, numbers)
    arguments = {"path": os.fspath(path), "classes": given, "labels": labels and os.fspath(labels)}
    return table.dataset(("image_folder", {**arguments, "decode": decode, "mode": mode}), decode, mode, found)


def _distinct(classes: tuple[str, ...]) -> tuple[str, ...]:
    if twice := [name for name, count in Counter(classes).items() if count > 1]:
        raise ValueError(f"classes must name each class once, but it repeats {listing(twice)}")
    return classes


def _by_folder(scan: Scan, given: Sequence[str] | None) -> _Rows:
    folders = [folder.name for folder in scan.folders]
    if (splits := split_folders(folders)) and not set(splits.values()) <= set(given or ()):
        raise DataError(
            f"{scan.top} holds the splits {listing(splits.values())}, not classes. Pass one of them, or use "
            f'fl.open(path, "{next(iter(splits))}"). If they are classes, list them in classes='
        )
    classes = folders if given is None else given
    label_of = {name: label for label, name in enumerate(classes)}
    names, labels, counts = Names(), [], []
    for folder in scan.folders:
        before = len(names)
        names.extend(scan.below(folder))
        if len(names) == before:
            continue
        if folder.name not in label_of:
            raise DataError(
                f"{scan.top} has the class {folder.name!r}, which is not in classes. "
                f"{suggestion(folder.name, classes)} Add it to classes, or move its folder away"
            )
        labels.append(label_of[folder.name])
        counts.append(len(names) - before)
    if not names:
        return _some(Names(scan.loose), scan), None, given
    for name in scan.loose:
        scan.skipped.add("in no class folder", name)
    return names, np.repeat(np.array(labels, np.int64), counts), classes


def _judge_folders(scan: Scan, path: str, labels: Array) -> None:
    classes = [folder.name for folder in scan.folders]
    shown = f"{classes!r}" if len(classes) <= _MOST_SHOWN else "[...]"
    settled = f"If these classes are meant, say so with fl.image_folder({path!r}, classes={shown})"
    if train := splits_among(scan.top, classes).get("train"):
        doubt = f"The labels of {scan.top} may be wrong: {train!r} holds classes of its own, as a split does"
        warn(DoubtfulLabels(f'{doubt}. Open that with fl.open({path!r}, "train"). {settled}'))
    else:
        remedy = f"Pass the folder that holds the class folders, or a table of labels as labels=. {settled}"
        judge(scan.top, labels, classes, remedy=remedy)


def _by_sheet(scan: Scan, sheet: Path, given: Sequence[str] | None) -> _Rows:
    from feedline.sources.folders.label_sheet import read_labels

    images = _some(Names(scan.everything()), scan)
    scan.loose.clear()
    rows, names, labels, classes = read_labels(sheet, scan.top, images, given)
    for row in np.flatnonzero(np.bincount(rows, minlength=len(images)) == 0).tolist():
        scan.skipped.add(f"not listed in {sheet.name}", images[row])
    return names, labels, classes


def _some(names: Names, scan: Scan) -> Names:
    if not names:
        has_arrays = any(name.endswith(".npy") for each in scan.skipped.examples.values() for name in each)
        raise FileNotFoundError(
            f"Looked for images ({' '.join(scan.extensions)}) in {scan.top} and below. "
            f"It holds {packs.contents_of(scan.top)}." + ' To read .npy files, pass mode="raw".' * has_arrays
        )
    return names


def has_images(path: Path) -> bool:
    return packs.is_folder(path) and bool(
        (scan := Scan(path)).loose or any(map(scan.has_images, scan.folders))
    )


def is_evident(path: Path) -> bool:
    """Whether these are more than the illustrations of a dataset that is in another format."""
    if not packs.is_folder(path):
        return False
    scan = Scan(path)
    return len(scan.loose) > MOST_IMAGES or len([*islice(filter(scan.has_images, scan.folders), 2)]) == 2


def _splits(path: PathLike) -> tuple[str, ...]:
    top = absolute(path).joinpath(*wrappers(absolute(path)))
    return tuple(splits_among(top, folders_in(top)))


def _open(path: PathLike, split: str | None) -> Dataset:
    inner = wrappers(absolute(path))
    top = absolute(path).joinpath(*inner)
    folders = splits_among(top, names := folders_in(top))
    # With no splits, the whole folder is what one trains on. It must never pass for a test set.
    if not folders and (split in (None, "train", "all") or split in split_folders([absolute(path).name])):
        return image_folder(os.path.join(path, *inner))
    wanted = list(folders) if split == "all" else [split or "train"]
    if wanted[0] not in folders:
        found = f"It has the splits {listing(folders)}" if folders else "It has no splits, so pass none"
        raise FileNotFoundError(f"Looked for a folder for the split {wanted[0]!r} in {top}. {found}.")
    if not split_folders(names) and (
        beside := [name for name in names if name != folders["train"] and has_images(top / name)]
    ):
        warn(
            f"Skipped {listing(beside)} in {top}, as {folders['train']!r} holds classes and so is a split. "
            "To read one of them, or to take them all for classes, use fl.image_folder with classes="
        )
    for each, name in folders.items():
        if folders_in(top / name) == [name]:  # as unzipping leaves it: train/train/cat
            folders[each] = os.path.join(name, name)
    first = next(iter(folders))
    training = Scan(top.joinpath(folders[first], *wrappers(top / folders[first])))
    is_labelled = any(map(training.has_images, training.folders))
    classes = tuple(folder.name for folder in training.folders) if is_labelled else None
    if classes and first not in wanted:
        _judge_folders(training, str(training.top), np.empty(0, np.int64))
    parts = [
        _opened(
            os.path.join(path, *inner, folders[each]), classes, is_settled=bool(classes) and each != first
        )
        for each in wanted
    ]
    return reduce(Dataset.concat, parts)


def folders_in(path: Path) -> list[str]:
    return [folder.name for folder in Scan(path).folders]


FORMAT = Format(
    "image folder",
    image_folder,
    _open,
    _splits,
    recognises=lambda path: path.is_dir() and is_evident(path),
    resembles=lambda path: path.is_dir() and has_images(path),
)
