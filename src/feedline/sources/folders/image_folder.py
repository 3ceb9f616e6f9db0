"""`fl.image_folder`: images in class folders, with a table of labels, or with no labels."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import filterfalse

import numpy as np

from feedline.core import checks
from feedline.core.errors import DataError, format_list, suggest_name
from feedline.core.spec import Array
from feedline.engine.dataset import Dataset
from feedline.io.text import check_encoding
from feedline.ops.decoding import DecodeMode
from feedline.sources.folders.captions import find_captions, read_captions
from feedline.sources.folders.table import (
    ArchiveTable,
    ImageTable,
    StringArray,
    check_classes,
    check_extensions,
    check_mode,
    get_extensions,
)
from feedline.sources.names import LAYOUT_FOLDERS, check_split, parse_name
from feedline.sources.paths import Missing, PathLike, check_missing, refuse_missing
from feedline.sources.shards.shard import shared_listings
from feedline.sources.splits import (
    MAX_STRAY_IMAGES,
    SplitView,
    find_only_split,
    list_training_classes,
    share_classes,
)
from feedline.sources.tree import Folder, find_unreadable, sort_folders


def image_folder(
    path: PathLike,
    *,
    classes: Sequence[str] | None = None,
    labels: PathLike | None = None,
    decode: bool = True,
    mode: DecodeMode = "RGB",
    split: str | None = None,
    missing: Missing = "error",
    encoding: str | None = None,
    extensions: str | Sequence[str] | None = None,
    captions: str | None = None,
) -> Dataset:
    """Open the images below a folder, with the columns `image`, `label` (if there are classes) and `path`.

    Args:
        path: A folder with a folder for each class, or a folder of images. It may be, or lie in, a zip or a tar.
        classes: The name of each label. By default they are sorted, and a held-out split has the training split's.
        labels: The path of a table of file and label. The rows are then its rows, and folders' names mean nothing.
        decode: If False, `image` holds each file's bytes.
        mode: "RGB", "L" for grey, or "raw". "raw" keeps the stored values, with the dtype and channels of the first
            file, and lists `.npy` files too.
        split: "train", "val" or "test", where `path` holds folders for several, at any level, or a column of
            `labels` names them. "all" ignores splits.
        missing: "error" refuses files that are absent, in no class folder, or of a kind that cannot be read.
            "skip" leaves them out.
        encoding: The encoding of `labels` or of the captions, if it is not Unicode.
        extensions: The extension or extensions of the files to list, such as ".dcm", or "*" for every file. Those that
            feedline cannot decode need `decode=False`. By default all that it can, with Pillow's registered plugins.
        captions: The extension of the text file beside each image, such as ".txt". It adds the column `caption`.

    Examples:
        >>> import feedline as fl
        >>> sample = fl.image_folder("photos")[0]
        >>> sample["image"].shape, int(sample["label"])
        ((277, 301, 3), 0)

    Notes:
        Each class folder may hold its images at any depth. Rows have the order of torchvision's `ImageFolder`.
        Opening reads no image, so a bad file is reported when its row is read.

        These extensions are listed, in any case: jpg, jpeg, jpe, jfif, mpo, png, webp, bmp, gif, tif, tiff, ppm,
        pgm, pbm, pnm, avif and jp2. Hidden names, clutter such as `__MACOSX`, other files, and up to five images
        beside the class folders are ignored. A lone wrapper folder is entered, unless `classes` names it. Links are
        followed, unless they lead back up. Broken links, more loose images, and HEIC, DICOM or camera files with no
        converted copy count as missing.

        A local zip or plain tar is read in place, and a path may go on into it, as in `pets.zip/train`. Links in it
        count as missing, and a name with `..` is refused. Extract one that is encrypted, is a `.tar.gz`, or has
        masks or annotations.

        In the table of `labels`, the file column is the one that names images. The label column is headed `label`;
        else `label_id`, `label_name`, `class`, `category`, `target`, `breed`, `species`, `diagnosis`, `level`, `dx`
        or `y`; else it is the only other one. In a list with no headings, a label is the rest of its line. Each
        error ends with the `fl.from_table` call that would settle it.
    """
    decode, mode, split = checks.require_bool("decode", decode), check_mode(mode), check_split(split)
    missing, encoding, classes = check_missing(missing), check_encoding(encoding), check_classes(classes)
    if not isinstance(labels, str | os.PathLike | None):
        raise TypeError(f"labels must be the path of a CSV file, not {labels!r:.80}. See with_columns")
    chosen, caption_suffixes = (
        check_extensions("extensions", extensions),
        check_extensions("captions", captions),
    )
    extensions = get_extensions(mode, chosen)
    with shared_listings():
        root = Folder.require(path, "a folder of images")
        if labels is None:
            view = _choose_view(root, split, classes or ())
            root = view.find_class_root(classes or (), enters_last=view.split is not None)
            names, numbers, class_names = _read_class_folders(view, root, classes, extensions, missing)
        else:
            from feedline.sources.tables.read import read_label_file  # which imports Arrow

            names, numbers, class_names = read_label_file(
                labels, root, classes, extensions, split, missing, encoding
            )
    arguments: dict[str, object] = {"path": os.fspath(path), "classes": classes}
    arguments |= {"labels": labels and os.fspath(labels), "decode": decode, "mode": mode}
    arguments |= {"split": split, "missing": missing, "encoding": encoding}
    arguments |= {"extensions": chosen, "captions": captions}

    def make_table(names: StringArray, numbers: Array | None) -> ImageTable:
        place = f"image folder {root.name}", root.path, root.path_prefix
        return (
            ArchiveTable(root.archive, *place, names, numbers)
            if root.archive
            else ImageTable(*place, names, numbers)
        )

    texts = None
    if caption_suffixes:
        rows, caption_names = find_captions(root, names, caption_suffixes[0], missing)
        if len(rows) < len(names):
            names, numbers = (
                StringArray(map(names.__getitem__, rows)),
                None if numbers is None else numbers[rows],
            )
        texts = read_captions(make_table(caption_names, None), encoding)
    return make_table(names, numbers).to_dataset(
        ("image_folder", arguments), class_names, decode, mode, texts
    )


def _choose_view(top: Folder, split: str | None, classes: Sequence[str]) -> SplitView:
    """Return the view of the split to read. Folders that `classes` names are never splits."""
    whole = SplitView(top, None)
    split_folders = {folder.name for folder in whole.list_subfolders(top) if whole.get_split(folder)}
    if split == "all" or (not split and split_folders and split_folders <= {*classes}):
        return whole
    if not split:
        advice = (
            'Choose one with split="train" or fl.open(path, "train"). If they are classes, pass split="all"'
        )
        return SplitView(top, find_only_split(top, advice))
    if split != "train" and split not in whole.splits:
        raise FileNotFoundError(
            f"Looked for the split {split!r} in {top.path}, which has {format_list(whole.splits)}."
        )
    return SplitView(top, split)


def _read_class_folders(
    view: SplitView,
    root: Folder,
    classes: Sequence[str] | None,
    extensions: tuple[str, ...],
    missing: Missing,
) -> tuple[StringArray, Array | None, Sequence[str] | None]:
    """Return the images' paths from `root`, their labels if they have any, and the classes."""
    names, counts, problems = StringArray(), {}, find_unreadable([root], extensions)
    for class_folder in filterfalse(view.is_beside_split, view.list_subfolders(root)):
        folders = sort_folders(filter(view.is_counted, view.walk(class_folder)))
        count_before = len(names)
        names.extend(root.join_image_paths(folders, extensions))
        counts[class_folder.name] = len(names) - count_before
        problems |= find_unreadable(folders, extensions)
    loose = StringArray(root.join_image_paths([root] if view.is_counted(root) else [], extensions))
    if names and len(loose) > min(MAX_STRAY_IMAGES, len(names) - 1):
        problem = "it is in no class folder. Move it into one, or list the files with fl.image_files."
        problems |= {os.path.join(root.path, name): problem for name in loose}
    refuse_missing(problems, missing)
    if not names and not loose:
        has_arrays = any(file.suffix == ".npy" for folder in view.walk(root) for file in folder.files)
        advice = ' To read .npy files, pass mode="raw".' if has_arrays else ""
        raise FileNotFoundError(
            f"Looked for images ({' '.join(extensions)}) in and below {root.path}. {root.describe()}.{advice}"
        )
    if classes is None:
        training = _find_training_classes(view)
        present = [
            name for name in counts if counts[name] or not (training or LAYOUT_FOLDERS.fullmatch(name))
        ]
        # `test/unknown` is how Keras and torchvision are given images with no labels.
        if training and len(present) == 1 and present[0] not in training and _is_placeholder(present[0]):
            return names, None, training
        classes = share_classes(present if names else [], training)
    if not names:
        return loose, None, classes or None
    label_by_name = {name: label for label, name in enumerate(classes)}
    for name, count in counts.items():
        if count and name not in label_by_name:
            raise DataError(
                f"{root.path} has the class {name!r}, which is not in classes. "
                f"{suggest_name(name, classes)} Add it to classes, or move its folder away"
            )
    folder_labels = np.array([label_by_name.get(name, -1) for name in counts], np.int64)
    return names, np.repeat(folder_labels, [*counts.values()]), classes


def _find_training_classes(view: SplitView) -> list[str]:
    """List the training split's class folders, whether that lies in the same tree or beside it."""
    if view.split in ("val", "test") and (training := SplitView(view.top, "train")).has_rows:
        return training.list_classes(training.find_class_root())
    return list_training_classes(view.top)


def _is_placeholder(name: str) -> bool:
    return parse_name(name).is_generic or name.lower().startswith(("unknown", "unlabel"))
