"""`fl.open`'s finders for class folders, bare images, and images beside masks."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from feedline.core.errors import DataError, format_list
from feedline.sources.candidates import Candidate, ReaderCall
from feedline.sources.detection.coco import list_classification_files
from feedline.sources.folders.captions import CAPTION_EXTENSIONS, are_captions
from feedline.sources.folders.image_folder import image_folder
from feedline.sources.folders.pairs import image_pairs, mask_folder
from feedline.sources.folders.target_search import Pairing
from feedline.sources.inventory import Inventory, Request
from feedline.sources.names import LAYOUT_FOLDERS, parse_name
from feedline.sources.splits import find_training_path
from feedline.sources.tables.find import list_redundant_tables
from feedline.sources.tree import File, Folder, read_file, read_lines

CLASS_FOLDERS = "image folder"
"""The name of the format of `fl.image_folder`."""

_UNREAD_TABLES = ".xlsx", ".xls", ".ods", ".mat", ".parquet", ".pkl", ".npz", ".h5"
_FOLDERS_COMPARED = 8
_MIN_SHARED_NAMES = 8
_MAX_CLASSES_IN_A_MASK = 100


def find_class_folders(request: Request) -> Iterator[Candidate]:
    """Propose folders as classes, and mark that as ambiguous if they could be something else."""
    if not (view := request.inventory) or view.opened_file or not view.image_folders:
        return

    def propose(folder: Folder, ambiguity: str | None, **options: str | None) -> Candidate:
        call = ReaderCall.from_function(image_folder, folder.given, **options)
        return Candidate(CLASS_FOLDERS, call, [folder], reads_archives=True, ambiguity=ambiguity)

    root = view.find_class_root()
    nonempty, classes = view.list_nonempty(root), view.list_classes(root)
    if view.mixes_splits(root) or (
        view.split != "train" and view.splits and not find_training_path(root.path)
    ):
        call = ReaderCall.from_function(image_folder, view.top.given, split=view.split)
    else:
        call = ReaderCall.from_function(image_folder, root.given)
    files = [*list_redundant_tables(view), *list_classification_files(view, len(nonempty))]
    if captions := _list_captions(view):
        call, files = call.with_options(captions=captions[0].suffix), files + captions
    candidate = Candidate(CLASS_FOLDERS, call, [root], files, reads_archives=True)
    unread = [] if classes or captions else [file for file in view.files if file not in files]
    label_files = [file.name for file in unread if _may_hold_labels(view, file)]
    if parts := _list_dataset_parts(view, root, nonempty, classes):
        ambiguity = (
            f"takes {format_list(parts)} for classes, though they look like parts or copies of a dataset"
        )
        yield replace(candidate, ambiguity=ambiguity)
        for folder in nonempty[:_FOLDERS_COMPARED]:
            options = {"split": view.split} if view.mixes_splits(folder) else {}
            yield propose(folder, ambiguity, **options)
    elif _are_variants(view, nonempty):
        ambiguity = f"takes {format_list(classes)} for classes, though they hold files of the same names"
        yield replace(candidate, ambiguity=ambiguity)
        yield propose(nonempty[0], "reads only one")
    elif label_files and view.split == "train":
        ambiguity = f"gives no labels, though {format_list(label_files, 3)} may hold some. See fl.from_table"
        yield replace(candidate, ambiguity=ambiguity)
    else:
        yield candidate


def find_masks(request: Request) -> Iterator[Candidate]:
    """Propose each pairing of images and targets as masks, and an ambiguous one as image pairs too."""
    if not (view := request.inventory):
        return
    for pairing in view.pairings:
        ambiguity = pairing.ambiguity or (None if view.top.archive else _check_first_mask(pairing))
        if len(view.pairings) > 1:
            ambiguity = (
                f"The masks could be those in {format_list(option.targets for option in view.pairings)}"
            )
        legend = next((file for folder in view.folders if (file := folder.find_file("_classes.csv"))), None)
        classes = _read_legend(legend, view.encoding) if legend else None
        options = {"classes": classes} if classes else {}
        folders = [view.find_image_root(), *(option.folder for option in view.pairings)]
        call = ReaderCall.from_function(mask_folder, pairing.images, pairing.targets, **options)
        files = [legend] if legend and classes else []
        candidate = Candidate(
            "mask folder", call, folders, files, folders, has_targets=True, ambiguity=ambiguity
        )
        yield candidate
        if ambiguity and len(view.pairings) == 1:
            yield replace(
                candidate, call=ReaderCall.from_function(image_pairs, pairing.images, pairing.targets)
            )


def _list_captions(view: Inventory) -> list[File]:
    """List the text files that have the name and the folder of an image, if they hold words."""
    for suffix in filter(view.sidecars.__contains__, CAPTION_EXTENSIONS):
        stems = {
            (folder.path, stem)
            for folder in view.image_folders
            for name in folder.images
            for stem in (name, name.rpartition(".")[0])
        }
        beside = [file for file in view.sidecars[suffix] if (file.folder, file.stem) in stems]
        if 2 * len(beside) > len(view.sidecars[suffix]) and are_captions(beside, view.encoding):
            lists = {*view.lists}
            return [file for file in view.sidecars[suffix] if file not in lists]
        if beside:
            view.hints.append(
                f'If the {suffix} files are captions, give fl.image_folder captions="{suffix}".'
            )
    return []


def _may_hold_labels(view: Inventory, file: File) -> bool:
    """Whether a file is a table of an unsupported kind, or is named for labels but names no image."""
    name = parse_name(file.stem)
    is_named_for_labels = name.is_generic and name.split in (None, view.split) and name.role != "images"
    is_table = file.suffix in (".csv", ".tsv", ".json")
    return (
        file.suffix in _UNREAD_TABLES
        or (is_named_for_labels and (is_table or bool(name.split)))
        or (is_table and not read_file(file.path, 1))
    )


def _list_dataset_parts(
    view: Inventory, root: Folder, folders: list[Folder], classes: list[str]
) -> list[str]:
    """Name the supposed class folders that look like parts or copies of a dataset."""
    parts = [
        folder
        for folder in folders
        if LAYOUT_FOLDERS.fullmatch(folder.name) or view.get_split(folder) != view.get_split(root)
    ]
    sampled = folders[:_FOLDERS_COMPARED] + folders[-_FOLDERS_COMPARED:]
    parts += [folder for folder in sampled if _holds_dataset(view, folder, classes)]
    return [folder.name for folder in dict.fromkeys(parts)]


def _holds_dataset(view: Inventory, folder: Folder, classes: list[str]) -> bool:
    """Whether a supposed class holds the other classes again, or a split that has classes of its own."""
    children = view.list_nonempty(folder)
    is_copy = len(children) > 1 and {child.name for child in children} == {*classes} - {folder.name}
    return is_copy or any(
        view.get_split(child) != view.get_split(folder) and len(child.folders) > 1 for child in children
    )


def _are_variants(view: Inventory, folders: list[Folder]) -> bool:
    """Whether folders hold the same files, as `color` and `grayscale` do. Classes that each count from 1 do not."""
    stems = [
        {
            os.path.splitext(path)[0]
            for run in folder.join_image_paths(view.walk(folder))
            for path in run.split("\0")
        }
        for folder in folders[:_FOLDERS_COMPARED]
    ]
    for first, second in pairwise(stems):
        if 2 * len(shared := first & second) > max(len(first), len(second)):
            is_nested = len({os.path.dirname(stem) for stem in shared}) > 1
            patterns = {re.sub(r"\d+", "", stem) for stem in shared}
            if is_nested or 2 * len(patterns) > len(shared) >= _MIN_SHARED_NAMES:
                return True
    return False


def _check_first_mask(pairing: Pairing) -> str | None:
    """Say so if the first file has too many values for a mask. `labels` or `gt` may hold depth maps or grey photos."""
    from PIL import Image

    grandparent = os.path.dirname(os.path.dirname(pairing.folder.given))
    if "mask" not in pairing.targets[len(grandparent) :].lower():
        folder = next(folder for folder in pairing.folder.walk() if folder.image_count)
        path = os.path.join(folder.path, folder.images[0])
        # Damage is reported when the row is read.
        with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
            if image.format != "JPEG" and len(np.unique(np.asarray(image))) > _MAX_CLASSES_IN_A_MASK:
                return f"The first file in {pairing.targets} has so many values that it may be no mask"
    return None


def _read_legend(file: File, encoding: str | None) -> list[str] | None:
    """Read the classes from Roboflow's table of pixel values. Return None for any other table."""
    header, *rows = (line.partition(",") for line in read_lines(file.path, encoding))
    if parse_name(header[0]).rest != "pixel value":
        return None
    if not all(value.strip().isdecimal() and int(value) < 1 << 16 for value, _, _ in rows):
        raise DataError(
            f"Cannot read {file.path}: each row must be a pixel value and its class. Export it again"
        )
    names = {int(value): name.strip() for value, _, name in rows}
    return [names.get(value, str(value)) for value in range(max(names, default=-1) + 1)]
