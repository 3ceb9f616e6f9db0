"""The readings of a tree as class folders, bare images, images beside masks, or img2dataset's output."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from feedline.batch.buffers import Buffers
from feedline.batch.column import Values
from feedline.batch.lazy import Files
from feedline.core.errors import DataError, RowError, format_list
from feedline.core.spec import Array, Spec
from feedline.engine.dataset import Dataset
from feedline.sources.detection.coco import list_classification_files
from feedline.sources.evidence import Evidence, Pairing, ReaderCall, Reading
from feedline.sources.folders.image_folder import image_folder
from feedline.sources.folders.pairs import image_pairs, mask_folder
from feedline.sources.folders.table import ImageTable, StringArray
from feedline.sources.names import PARTS, parse_name
from feedline.sources.shards.search import call_of_open
from feedline.sources.splits import find_training_twin, list_classes, list_wrappers
from feedline.sources.tables.find import list_agreeing_tables
from feedline.sources.tree import File, Folder, read_file, read_lines

_NOTES = "txt", "json"

CLASS_FOLDERS = "image folder"
_OPAQUE_TABLES = ".xlsx", ".xls", ".ods", ".mat", ".parquet", ".pkl", ".npz", ".h5"
_FOLDERS_COMPARED, _ENOUGH_NAMES, _MAX_CLASSES_IN_A_MASK = 8, 8, 100


def find_img2dataset(view: Evidence) -> Iterator[Reading]:
    """Each finished shard has its `_stats.json` and its `.parquet` beside it."""
    for top in list_wrappers(view.top):
        folders, files = {*top.listing.folders} - {"_tmp"}, {*top.listing.files}
        if all(map(str.isdecimal, folders)) and any(
            {f"{name}_stats.json", f"{name}.parquet"} & files for name in folders
        ):
            yield Reading("img2dataset", ReaderCall.of(_open, top.given, view.asked), splits=())


def _open(path: str, split: str | None) -> Dataset:
    top = Folder.require(path, "img2dataset's folders")
    if split not in (None, "train", "all"):
        raise FileNotFoundError(
            f"Looked for the split {split!r} in {top.path}. It has no splits, so pass none."
        )
    if not (names := StringArray(filter(None, map(top.name_images, top.sort_below()[1:])))):
        raise FileNotFoundError(f"Looked for images in the numbered folders of {top.path}, and found none.")
    table = _NotedTable(
        f"img2dataset {top.name}", top.path, os.path.join(os.path.expanduser(path), ""), names, None
    )
    table.columns = {
        **table.columns,
        **{note: Spec(str) for note in _NOTES if os.path.isfile(table.note(0, note))},
    }
    return table.dataset(call_of_open(path, split), True, "RGB")


class _NotedTable(ImageTable):
    def note(self, index: int, extension: str) -> str:
        return f"{os.path.splitext(self.origin(index))[0]}.{extension}"

    def read(self, name: str, indices: Array) -> Values:
        if name not in _NOTES:
            return super().read(name, indices)
        files = Files([self.note(index, name) for index in indices.tolist()], lambda: self._folder)
        texts = []
        for row, content in enumerate(files.load(Buffers())):
            try:
                texts.append(content.decode())
            except UnicodeDecodeError:
                raise RowError(row, f"its .{name} file is not UTF-8. Leave {name!r} out with keep") from None
        return texts


def find_class_folders(view: Evidence) -> Iterator[Reading]:
    """Folders are classes only where the tree has no second reading."""
    if view.only or not view.image_folders:
        return
    root = view.find_class_root()
    filled = view.list_filled(root)
    if view.mixes_splits(root) or (
        view.split != "train" and view.splits and not find_training_twin(root.path)
    ):
        call = ReaderCall.of(image_folder, view.top.given, split=view.split)
    else:
        call = ReaderCall.of(image_folder, root.given)
    files = [*list_agreeing_tables(view), *list_classification_files(view, len(filled))]
    reading = Reading(CLASS_FOLDERS, call, [root], files)
    classes = list_classes(view, root)
    parts = [
        each.name
        for each in filled
        if PARTS.fullmatch(each.name) or view.split_of(each) != view.split_of(root)
    ]
    parts += [
        each.name
        for each in filled[:_FOLDERS_COMPARED] + filled[-_FOLDERS_COMPARED:]
        if _holds_a_dataset(view, each, classes)
    ]
    parts = [*dict.fromkeys(parts)]
    opaque = [
        file.name for file in view.files if not classes and file not in files and _may_hold_labels(view, file)
    ]
    if parts:
        doubt = f"takes {format_list(parts)} for classes, though they look like parts or copies of a dataset"
        yield replace(reading, doubt=doubt)
        for folder in filled[:_FOLDERS_COMPARED]:
            options = {"split": view.split} if view.mixes_splits(folder) else {}
            yield Reading(
                CLASS_FOLDERS, ReaderCall.of(image_folder, folder.given, **options), [folder], doubt=doubt
            )
    elif _are_variants(view, filled):
        yield replace(
            reading,
            doubt=f"takes {format_list(classes)} for classes, though they hold files of the same names",
        )
        yield Reading(
            CLASS_FOLDERS, ReaderCall.of(image_folder, filled[0].given), filled[:1], doubt="reads only one"
        )
    elif opaque and view.split == "train":
        yield replace(
            reading,
            doubt=f"gives no labels, though {format_list(opaque, 3)} may hold some. See fl.from_table",
        )
    else:
        yield reading


def _may_hold_labels(view: Evidence, file: File) -> bool:
    """Whether it cannot be looked into, or is named for labels though it names no image, as after a failed export."""
    name = parse_name(file.stem)
    is_named = name.is_generic and name.split in (None, view.split) and name.role != "images"
    is_table = file.suffix in (".csv", ".tsv", ".json")
    return (
        file.suffix in _OPAQUE_TABLES
        or (is_named and (is_table or bool(name.split)))
        or (is_table and not read_file(file.path, 1))
    )


def _holds_a_dataset(view: Evidence, folder: Folder, classes: list[str]) -> bool:
    """Whether a supposed class holds the other classes again, or a split that has classes of its own."""
    inner = view.list_filled(folder)
    is_copy = len(inner) > 1 and {each.name for each in inner} == {*classes} - {folder.name}
    return is_copy or any(
        view.split_of(each) != view.split_of(folder) and len(each.folders) > 1 for each in inner
    )


def _are_variants(view: Evidence, folders: list[Folder]) -> bool:
    """Whether folders hold the same files, as `color` and `grayscale` do. Classes may each count from 1."""
    compared = folders[:_FOLDERS_COMPARED]
    names = [
        {
            os.path.splitext(name)[0]
            for each in view.walk(folder)
            for name in folder.name_images(each).split("\0")
            if name
        }
        for folder in compared
    ]
    for first, second in pairwise(names):
        if 2 * len(shared := first & second) > max(len(first), len(second)):
            is_nested = len({os.path.dirname(name) for name in shared}) > 1
            patterns = {re.sub(r"\d+", "", name) for name in shared}
            if is_nested or 2 * len(patterns) > len(shared) >= _ENOUGH_NAMES:
                return True
    return False


def find_masks(view: Evidence) -> Iterator[Reading]:
    for pairing in view.pairings:
        doubt = pairing.doubt or (None if view.top.archive else _doubt_shades(pairing))
        if len(view.pairings) > 1:
            doubt = f"The masks could be those in {format_list(each.partners for each in view.pairings)}"
        legend = next((file for each in view.folders if (file := each.file("_classes.csv"))), None)
        options = {"classes": names} if legend and (names := _read_legend(legend, view.encoding)) else {}
        folders = [view.find_image_root(), *(each.folder for each in view.pairings)]
        call = ReaderCall.of(mask_folder, pairing.images, pairing.partners, **options)
        reading = Reading(
            "mask folder", call, folders, [legend] if legend and options else [], folders, doubt=doubt
        )
        yield reading
        if doubt and len(view.pairings) == 1:
            yield replace(reading, call=ReaderCall.of(image_pairs, pairing.images, pairing.partners))


def _doubt_shades(pairing: Pairing) -> str | None:
    """A folder of `labels` or `gt` may hold depth maps or grey photos."""
    from PIL import Image

    if "mask" not in pairing.partners[len(os.path.dirname(os.path.dirname(pairing.folder.given))) :].lower():
        folder = next(each for each in pairing.folder.walk() if each.image_count)
        path = os.path.join(folder.path, folder.images[0])
        # Damage is reported when the row is read.
        with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
            if image.format != "JPEG" and len(np.unique(np.asarray(image))) > _MAX_CLASSES_IN_A_MASK:
                return f"The first file in {pairing.partners} has so many values that it may be no mask"
    return None


def _read_legend(file: File, encoding: str | None) -> list[str] | None:
    """Roboflow's table of each pixel value and its class."""
    heading, *rows = (line.partition(",") for line in read_lines(file.path, encoding))
    if parse_name(heading[0]).rest != "pixel value":
        return None
    if not all(value.strip().isdecimal() and int(value) < 1 << 16 for value, _, _ in rows):
        raise DataError(
            f"Cannot read {file.path}: each row must be a pixel value and its class. Export it again"
        )
    names = {int(value): name.strip() for value, _, name in rows}
    return [names.get(value, str(value)) for value in range(max(names, default=-1) + 1)]
