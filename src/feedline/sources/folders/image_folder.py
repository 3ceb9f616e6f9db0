"""`fl.image_folder`: images in class folders, with a table of labels, or with no labels."""

import os
from collections.abc import Sequence
from itertools import filterfalse

import numpy as np

from feedline.core import checks
from feedline.core.errors import DataError, format_list, suggest_name
from feedline.core.spec import Array
from feedline.engine.dataset import Dataset
from feedline.io.text import check_encoding
from feedline.ops.decoding import Mode
from feedline.sources.folders.table import StringArray, check_distinct, checked_mode, extensions_for, table_of
from feedline.sources.names import PARTS, check_split, parse_name
from feedline.sources.paths import Missing, PathLike, check_missing, refuse_missing
from feedline.sources.shards.shard import shared_listings
from feedline.sources.splits import (
    MAX_STRAY_IMAGES,
    SplitView,
    find_only_split,
    list_classes,
    list_training_folders,
    share_classes,
)
from feedline.sources.tree import Folder, sort_folders


def image_folder(
    path: PathLike,
    *,
    classes: Sequence[str] | None = None,
    labels: PathLike | None = None,
    decode: bool = True,
    mode: Mode = "RGB",
    split: str | None = None,
    missing: Missing = "error",
    encoding: str | None = None,
) -> Dataset:
    """The images below a folder, with the columns `image`, `label` (if there are classes) and `path`.

    Args:
        path: A folder with a folder for each class, or a folder of images. It may be or lie in a zip or a tar.
        classes: The name of each label. By default they are sorted, and a held-out split has the training split's.
        labels: A table of file and label. The rows are then its rows, and folders' names mean nothing.
        decode: If False, `image` holds each file's bytes.
        mode: "L" is grey. "raw" keeps the stored values, with the dtype and channels of the first file, and
            lists `.npy` files too.
        split: "train", "val" or "test", where `path` holds folders for several, at any level, or a column of
            `labels` names them. "all" ignores them.
        missing: "skip" leaves out what is absent, in no class folder, or an image of a kind that cannot be read.
        encoding: Of `labels`, if it is not Unicode.
    """
    decode, mode, split = checks.flag("decode", decode), checked_mode(mode), check_split(split)
    missing, encoding, given = check_missing(missing), check_encoding(encoding), check_distinct(classes)
    if not isinstance(labels, str | os.PathLike | None):
        raise TypeError(f"labels must be the path of a CSV file, not {labels!r:.80}. See with_columns")
    with shared_listings():
        root = Folder.require(path, "a folder of images")
        if labels is None:
            view = _choose_view(root, split, given or ())
            root = view.find_class_root(given or (), enters_last=view.split is not None)
            names, numbers, found = _read_class_folders(view, root, given, extensions_for(mode), missing)
        else:
            from feedline.sources.tables.source import read_labels

            names, numbers, found = read_labels(
                labels, root, given, extensions_for(mode), split, missing, encoding
            )
    arguments = {
        "path": os.fspath(path),
        "classes": given,
        "labels": labels and os.fspath(labels),
        "decode": decode,
    }
    arguments |= {"mode": mode, "split": split, "missing": missing, "encoding": encoding}
    table = table_of(f"image folder {root.name}", root, names, numbers)
    return table.dataset(("image_folder", arguments), decode, mode, found)


def _choose_view(top: Folder, split: str | None, classes: Sequence[str]) -> SplitView:
    whole = SplitView(top, None)
    named = {folder.name for folder in whole.subfolders(top) if whole.split_of(folder)}
    if split == "all" or (not split and named and named <= {*classes}):
        return whole
    if not split:
        remedy = (
            'Choose one with split="train" or fl.open(path, "train"). If they are classes, pass split="all"'
        )
        return SplitView(top, find_only_split(top, remedy))
    if split != "train" and split not in whole.splits:
        raise FileNotFoundError(
            f"Looked for the split {split!r} in {top.path}, which has {format_list(whole.splits)}."
        )
    return SplitView(top, split)


def _names_no_class(folder: str) -> bool:
    return parse_name(folder).is_generic or folder.lower().startswith(("unknown", "unlabel"))


def _find_training_classes(view: SplitView) -> list[str]:
    if view.split in ("val", "test") and (training := SplitView(view.top, "train")).has_rows:
        return list_classes(training, training.find_class_root())
    return list_training_folders(view.top)


def _read_class_folders(
    view: SplitView, root: Folder, given: Sequence[str] | None, extensions: tuple[str, ...], missing: Missing
) -> tuple[StringArray, Array | None, Sequence[str] | None]:
    names, counts, problems = StringArray(), {}, root.find_unreadable()
    for child in filterfalse(view.is_aside, view.subfolders(root)):
        folders, before = sort_folders(filter(view.is_counted, view.walk(child))), len(names)
        names.extend(filter(None, (root.name_images(folder, extensions) for folder in folders)))
        problems |= {
            path: problem for folder in folders for path, problem in folder.find_unreadable().items()
        }
        counts[child.name] = len(names) - before
    loose = (
        StringArray(filter(None, [root.name_images(root, extensions)]))
        if view.is_counted(root)
        else StringArray()
    )
    if names and len(loose) > min(MAX_STRAY_IMAGES, len(names) - 1):
        problem = "it is in no class folder. Move it into one, or list the files with fl.image_files."
        problems |= {os.path.join(root.path, name): problem for name in loose}
    refuse_missing(problems, missing)
    if not names and not loose:
        has_arrays = any(file.suffix == ".npy" for folder in view.walk(root) for file in folder.files)
        raise FileNotFoundError(
            f"Looked for images ({' '.join(extensions)}) in and below {root.path}. {root.describe()}."
            + ' To read .npy files, pass mode="raw".' * has_arrays
        )
    if (classes := given) is None:
        training = _find_training_classes(view)
        own = [name for name, count in counts.items() if count or not (training or PARTS.fullmatch(name))]
        # `test/unknown` is how Keras and torchvision are given images with no labels.
        if training and len(own) == 1 and own[0] not in training and _names_no_class(own[0]):
            return names, None, training
        classes = share_classes(own if names else [], training)
    if not names:
        return loose, None, classes or None
    label_of = {name: label for label, name in enumerate(classes)}
    for name in (name for name, count in counts.items() if count and name not in label_of):
        raise DataError(
            f"{root.path} has the class {name!r}, which is not in classes. "
            f"{suggest_name(name, classes)} Add it to classes, or move its folder away"
        )
    return (
        names,
        np.repeat(np.array([label_of.get(name, -1) for name in counts], np.int64), [*counts.values()]),
        classes,
    )
