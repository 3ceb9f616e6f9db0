"""Pascal VOC, and what labelling tools export in its layout."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.objects import Annotations, counts_to_starts
from feedline.core import checks
from feedline.core.errors import DataError, format_list, suggest_name
from feedline.engine.dataset import Dataset, make_dataset
from feedline.io.text import check_encoding
from feedline.io.voc import MAX_BYTES, Annotation, parse_annotation
from feedline.ops.targets import Mask, Objects
from feedline.sources.candidates import Candidate, ReaderCall
from feedline.sources.detection.table import (
    BACKGROUND,
    AnnotatedTable,
    AnnotationWarnings,
    enclose_rotated,
    starts_with_background,
)
from feedline.sources.folders.pairing import Pairs, make_file_list, pair_files
from feedline.sources.folders.pairs import PairTable, describe_unpaired
from feedline.sources.folders.table import StringArray
from feedline.sources.inventory import Request
from feedline.sources.matching import drop_extension, fold_case, match_names
from feedline.sources.names import SPLIT_WORDS, SPLITS, parse_name
from feedline.sources.paths import (
    IMAGE_EXTENSIONS,
    Missing,
    PathLike,
    check_missing,
    name_file_in_errors,
    refuse_missing,
)
from feedline.sources.shards.shard import shared_listings
from feedline.sources.splits import SplitView, find_training_folder, share_classes
from feedline.sources.tree import File, Folder, read_file, read_lines

_OBJECT_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable"),
    *("dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_IMAGES_FOLDER, _MASKS_FOLDER = "jpegimages", "segmentationclass"
_LIST_FOLDERS = {"detection": "main", "segmentation": "segmentation"}
"""For each task, the folder in `ImageSets` that lists its splits."""
_VOID, _VOID_COLOR = 255, (224, 224, 192)
_LABEL_MAP_LINE = re.compile(r"([^#:][^:]*):(\d{1,3}),(\d{1,3}),(\d{1,3})")
_STEM_KEYS = str, lambda name: fold_case(drop_extension(name))
_FILES_TRIED = 8


@shared_listings()
def voc(
    path: PathLike,
    split: str | None = None,
    *,
    task: str = "detection",
    classes: Sequence[str] | None = None,
    background: bool = False,
    missing: Missing = "error",
    encoding: str | None = None,
) -> Dataset:
    """Open Pascal VOC, with the columns `image`, `objects` or `mask`, and `path`.

    Objects have `boxes`, `labels` and `difficult`. In a mask, 255 marks void pixels and fills new area.

    Args:
        path: The folder that holds JPEGImages, or one above it. For detection, also one with XML files beside
            the images, with `images` and `annotations`, or with such a folder for each split.
        split: A list in ImageSets, such as "val" or "trainval", a split's folder, or "all". By default "train",
            or everything if there are no splits.
        task: "detection" for `objects`, or "segmentation" for `mask`.
        classes: The name of each class number. By default those that the folder lists, or else VOC's. Where
            objects have other names than VOC's, it is the names in all splits, sorted.
        background: Reserve label 0 for the background, as an R-CNN needs. Masks always do.
        missing: "error" refuses images, masks and XML files that lack their counterpart. "skip" leaves them out.
        encoding: The encoding of the lists, and of XML files that declare none, if they are not Unicode.

    Notes:
        `xmin` and `ymin` lose 1, since VOC counts from 1. Parts of objects are not objects. Masks may be in VOC's
        colours.
    """
    task, background = (
        checks.require_choice("task", task, _LIST_FOLDERS),
        checks.require_bool("background", background),
    )
    classes = None if classes is None else checks.require_class_names(classes)
    options: dict[str, Any] = {"task": task, "classes": classes, "background": background}
    options |= {"missing": check_missing(missing), "encoding": check_encoding(encoding)}
    top = Folder.require(path, "Pascal VOC")
    if top.archive:
        raise NotADirectoryError(f"{top.path} is or lies in an archive. Extract it")
    usual_name = SPLIT_WORDS.get(str(split or "train").lower(), split)
    folder_splits = _list_folder_splits(top, task)
    if folder_splits and usual_name == "all":
        return reduce(Dataset.concat, [voc(path, name, **options) for name in folder_splits])
    if folder_splits and usual_name not in folder_splits:
        raise FileNotFoundError(
            f"Looked for the split {split or 'train'!r} in {top.path}. It has {format_list(folder_splits)}."
        )
    view = SplitView(top, usual_name if folder_splits else None)
    if not _has_targets(view, task):
        wanted = (
            "XML files beside their images, or in Annotations" if task == "detection" else "SegmentationClass"
        )
        advice = ' For masks, pass task="segmentation".' if _has_targets(view, "segmentation") else ""
        raise FileNotFoundError(
            f"Looked for {wanted} beside JPEGImages in {top.path}. {top.describe()}.{advice}"
        )
    root = _find_root(view)
    lists = _find_split_lists(root, task)
    is_split_folder = folder_splits or parse_name(top.name).split == usual_name
    ids = None if is_split_folder and not lists else _read_ids(lists, split, root or top, encoding)
    call = "voc", {"path": os.fspath(path), "split": split, **options}
    if task == "segmentation":
        assert root
        pairs = _pair_masks(root, ids, missing)
        names, mask = _read_mask_classes(root, pairs, encoding)
        table = PairTable("VOC", "mask", pairs)
        return make_dataset(
            table, classes=classes or names, call=call, decode=["image"], targets={"mask": mask}
        )
    layout = _find_layout(view, encoding)
    assert layout
    rows = _read_rows(layout, ids, missing)
    names = classes or _read_class_list(view, encoding) or _infer_classes(layout, rows, folder_splits)
    if background and not starts_with_background(names):
        names = [BACKGROUND, *names]
    targets = {"objects": Objects("xyxy")}
    return make_dataset(
        _make_table(layout, rows, names), classes=names, call=call, decode=["image"], targets=targets
    )


def find_voc(request: Request) -> Iterator[Candidate]:
    """Recognise VOC's layout. Where there are both masks and boxes, propose the masks."""
    if not (view := request.inventory) or not view.is_folder_on_disk:
        return
    task, layout = "segmentation", None
    if not _has_targets(view, task):
        task, layout = "detection", _find_layout(view, view.encoding)
        if not layout or not layout.is_voc():
            return
    root = _find_root(view)
    image_sets = root and root.find_folder("imagesets")
    files = [file for file in view.files if file.suffix == ".xml"]
    files += [file for file in view.files if image_sets and image_sets.contains(file.path)]
    # Tools export the same objects in further forms beside VOC's own.
    files += [
        file for sidecars in view.sidecars.values() for file in sidecars if root and root.contains(file.path)
    ]
    options = {} if task == "detection" else {"task": task}
    yield Candidate(
        "VOC",
        ReaderCall.from_function(voc, view.path, view.split if view.splits else view.requested, **options),
        [layout.images if layout and not root else view.top],
        files,
        target_folders=[view.top] if root else [],
        splits=None if view.splits else list_splits(view.path, task),
        is_listed=True,
        has_targets=True,
    )


def list_splits(path: PathLike, task: str) -> tuple[str, ...]:
    """List the splits that have a folder with the task's targets, or else those that have a list."""
    top = Folder.require(path, "Pascal VOC")
    if folder_splits := _list_folder_splits(top, task):
        return folder_splits
    lists = _find_split_lists(_find_root(SplitView(top, None)), task)
    return tuple(split for split in SPLITS if _choose_list(lists, split))


def _list_folder_splits(top: Folder, task: str) -> tuple[str, ...]:
    return tuple(split for split in SplitView(top, None).splits if _has_targets(SplitView(top, split), task))


def _has_targets(view: SplitView, task: str) -> bool:
    if task == "detection":
        return any(map(_has_xml, view.folders)) and bool(view.image_folders)
    return any(
        folder.find_folder(_IMAGES_FOLDER) and folder.find_folder(_MASKS_FOLDER) for folder in view.folders
    )


def _has_xml(folder: Folder) -> bool:
    return any(name.lower().endswith(".xml") for name in folder.listing.files)


def _find_root(view: SplitView) -> Folder | None:
    """Find the folder that holds JPEGImages, if any does."""
    roots = [folder for folder in view.folders if folder.find_folder(_IMAGES_FOLDER)]
    if len(roots) > 1:
        paths = format_list(os.path.relpath(root.path, view.top.path) for root in roots)
        raise DataError(f"{view.top.path} holds several sets: {paths}. Pass one of them")
    return roots[0] if roots else None


def _find_split_lists(root: Folder | None, task: str) -> list[File]:
    image_sets = root and root.find_folder("imagesets")
    folder = image_sets and image_sets.find_folder(_LIST_FOLDERS[task])
    return [file for file in folder.files if file.suffix == ".txt"] if folder else []


def _choose_list(lists: Sequence[File], split: str) -> File | None:
    """Return the list of exactly this name, or else one for the same split, such as `Validation.txt`."""
    names, wanted = {file: parse_name(file.stem) for file in lists}, SPLIT_WORDS.get(split.lower())
    similar = (file for file, name in names.items() if wanted and name.split == wanted and name.is_generic)
    return next((file for file in lists if file.stem == split), None) or next(similar, None)


def _read_ids(
    lists: Sequence[File], split: str | None, root: Folder, encoding: str | None
) -> list[str] | None:
    """Read the ids of a split's images. Return None if the split is all of them."""
    if split == "all" or (split in (None, "train") and not any(_choose_list(lists, name) for name in SPLITS)):
        return None
    if not (file := _choose_list(lists, str(split or "train"))):
        stems = [file.stem for file in lists]
        advice = f"It has {format_list(stems)}" if stems else "There are no splits, so pass none"
        raise FileNotFoundError(f"Looked for the split {split or 'train'!r} in {root.path}. {advice}.")
    return read_lines(file.path, encoding)


class _Layout(NamedTuple):
    """The folders of one split's images and XML files, which may be the same."""

    view: SplitView
    images: Folder
    annotations: Folder
    encoding: str | None

    def list_files(self, top: Folder, extensions: tuple[str, ...]) -> list[str]:
        """List the paths from `top` of the split's files that have these extensions."""
        in_split = {*self.view.walk(top)}
        folders = (folder for folder in top.walk_sorted() if folder in in_split)
        return [name for run in top.join_image_paths(folders, extensions) for name in run.split("\0")]

    def list_xml_files(self) -> list[str]:
        return self.list_files(self.annotations, (".xml",))

    def get_xml_path(self, name: str) -> str:
        return os.path.join(self.annotations.path, name)

    def read_xml(self, name: str) -> Annotation | None:
        """Parse an XML file. Return None if it is of another kind than VOC's."""
        with name_file_in_errors(path := self.get_xml_path(name)):
            return parse_annotation(read_file(path, MAX_BYTES + 1), self.encoding)

    def read_class_names(self, skipped: Collection[str] = ()) -> set[str]:
        """Collect the objects' names. A damaged file is ignored, as it is an error only for a split that has it."""
        names: set[str] = set()
        for file in self.list_xml_files():
            with suppress(DataError):
                if file not in skipped and (annotation := self.read_xml(file)):
                    names.update(obj.name for obj in annotation.objects)
        return names

    def is_voc(self) -> bool:
        """Whether the XML files are VOC's, as photos have other kinds too. Damaged ones in `Annotations` count."""
        for name in self.list_xml_files()[:_FILES_TRIED]:
            with suppress(DataError):
                if self.read_xml(name):
                    return True
        return (
            not self.annotations.contains(self.images.path) and parse_name(self.annotations.name).is_generic
        )


class _Row(NamedTuple):
    image: str
    xml_file: str
    annotation: Annotation


def _find_layout(view: SplitView, encoding: str | None) -> _Layout | None:
    if not _has_targets(view, "detection"):
        return None
    root = _find_root(view)
    images = view.find_image_root(root and root.find_folder(_IMAGES_FOLDER))
    xml_folders = [*filter(_has_xml, view.folders)]
    # A stray file at the top, such as a project's settings, lies above the others.
    ancestors = {parent for folder in xml_folders for parent in PurePath(folder.path).parents}
    xml_folders = [folder for folder in xml_folders if PurePath(folder.path) not in ancestors]
    if usual := root and root.find_folder("annotations"):
        xml_folders = [folder for folder in xml_folders if usual.contains(folder.path)] or xml_folders
    common = [folder for folder in view.folders if all(folder.contains(inner.path) for inner in xml_folders)][
        -1
    ]
    return _Layout(view, images, images if images.contains(common.path) else common, encoding)


def _read_rows(layout: _Layout, ids: Sequence[str] | None, missing: Missing) -> list[_Row]:
    """Read the XML files with these ids, in their order, or else all of them, and find the image of each."""
    xml_files, images_by_stem = layout.list_xml_files(), defaultdict(list)
    for image in layout.list_files(layout.images, IMAGE_EXTENSIONS):
        images_by_stem[drop_extension(image)].append(image)
    xml_stems, problems = [file[:-4] for file in xml_files], {}
    if ids is not None:
        indices = match_names(ids, xml_stems, _STEM_KEYS, layout.annotations.path).tolist()
        absent = (
            layout.get_xml_path(f"{id_}.xml") for id_, index in zip(ids, indices, strict=True) if index < 0
        )
        problems = dict.fromkeys(absent, "it is listed, but is not there. Add it, or remove its line.")
        xml_files = [xml_files[index] for index in indices if index >= 0]
    image_stems, unclaimed = [*images_by_stem], images_by_stem.keys() - {*xml_stems}
    indices = match_names(
        [file[:-4] for file in xml_files], image_stems, _STEM_KEYS, layout.images.path
    ).tolist()
    rows = []
    for file, index in zip(xml_files, indices, strict=True):
        if not (annotation := layout.read_xml(file)):
            continue
        # <filename> is often wrong, so it counts only where the file's own name finds no image or several.
        declared = os.path.join(
            os.path.dirname(file), annotation.filename.replace("\\", "/").rpartition("/")[2]
        )
        stem = image_stems[index] if index >= 0 else drop_extension(declared)
        if index < 0 and stem not in unclaimed:
            problems[layout.get_xml_path(file)] = "it has no image. Add that, or remove the file."
            continue
        images = images_by_stem[stem]
        if len(images) > 1 and declared not in images:
            raise DataError(
                f"{layout.get_xml_path(file)} could be for {format_list(images)}. "
                "Give one as its <filename>, or remove the others"
            )
        rows.append(_Row(declared if declared in images else images[0], file, annotation))
    if not rows:
        raise DataError(
            f"None of {format_list(ids or xml_stems, 3)} is both an XML file in {layout.annotations.path} and an image "
            f"in {layout.images.path}, which has {format_list(image_stems, 3)}. Check the split and the files' names"
        )
    if ids is None:
        unused = {image for images in images_by_stem.values() for image in images} - {
            row.image for row in rows
        }
        paths = (os.path.join(layout.images.path, image) for image in sorted(unused))
        problems |= dict.fromkeys(paths, "it has no XML file. Add that, with no objects if it is background.")
    refuse_missing(problems, missing)
    return rows


def _read_class_list(view: SplitView, encoding: str | None) -> Sequence[str]:
    """Read the object classes from CVAT's or labelme's list, if there is one."""
    for file in (
        folder.find_file(name) for name in ("labelmap.txt", "class_names.txt") for folder in view.folders
    ):
        if file:
            names = [
                line.partition(":")[0].strip() for line in read_lines(file.path, encoding) if line[0] != "#"
            ]
            return names[1:] if starts_with_background(names) else names
    return []


def _infer_classes(layout: _Layout, rows: list[_Row], folder_splits: Sequence[str]) -> Sequence[str]:
    """Return VOC's own classes, or else the objects' names in every split, so that all have the same labels."""
    view, encoding = layout.view, layout.encoding
    names = {obj.name for row in rows for obj in row.annotation.objects}
    names |= layout.read_class_names(skipped={row.xml_file for row in rows})
    for split in folder_splits:
        if split != view.split and (other_layout := _find_layout(SplitView(view.top, split), encoding)):
            names |= other_layout.read_class_names()
    if layout.images.name.lower() == _IMAGES_FOLDER and names <= {*_OBJECT_CLASSES}:
        return _OBJECT_CLASSES
    classes: Sequence[str] = sorted(names)
    training_top = None if folder_splits else find_training_folder(view.top)
    if training_top and (training := _find_layout(SplitView(training_top, None), encoding)):
        classes = share_classes(classes, sorted(training.read_class_names()))
    spellings: dict[str, str] = {}
    for name in classes:
        if (earlier := spellings.setdefault(name.casefold(), name)) != name and len(name) > 1:
            raise DataError(
                f"In {layout.annotations.path}, some objects are {earlier!r} and some {name!r}. "
                "Spell them alike, or list the classes that there are in classes="
            )
    return classes


def _make_table(layout: _Layout, rows: list[_Row], classes: Sequence[str]) -> AnnotatedTable:
    labels = {name: label for label, name in reversed([*enumerate(classes)])}
    objects = [obj for row in rows for obj in row.annotation.objects]
    starts = counts_to_starts([len(row.annotation.objects) for row in rows])

    def describe(index: int) -> str:
        row = int(np.searchsorted(starts, index, side="right")) - 1
        return f"{layout.get_xml_path(rows[row].xml_file)}, object {index - starts[row] + 1} (of {rows[row].image})"

    for index, obj in enumerate(objects):
        if obj.name not in labels:
            raise DataError(
                f"{describe(index)} is a {obj.name!r:.80}, which is not among the classes. "
                f"{suggest_name(obj.name, classes)} Mend its name, or list it in classes"
            )
    corners = np.array([obj.box for obj in objects]).reshape(-1, 4)
    if len(corners) and corners.max() <= 1 and (corners % 1).any():
        raise DataError(f"From {describe(0)} on, boxes are shares of the image. VOC's are in pixels")
    # Pixels count from 1, and the last is inside the box.
    boxes = (corners - [1, 1, 0, 0]).astype(np.float32)
    fields = {
        "boxes": enclose_rotated(boxes, np.array([obj.rotation for obj in objects])),
        "labels": np.array([labels[obj.name] for obj in objects], np.int64),
        "difficult": np.array([obj.difficult for obj in objects], np.int64),
    }
    annotations = Annotations(starts, fields, np.array([row.annotation.size for row in rows], np.int64))
    warnings = AnnotationWarnings(layout.annotations.path)
    warnings.check_boxes(annotations, describe)
    warnings.emit()
    folder, names = layout.images, StringArray(row.image for row in rows)
    prefix = os.path.join(os.path.normpath(folder.path_prefix), "")
    table = AnnotatedTable(f"VOC {folder.name}", folder.path, prefix, names, annotations)
    table.annotation_files = StringArray(layout.get_xml_path(row.xml_file) for row in rows)
    return table


def _pair_masks(root: Folder, ids: Sequence[str] | None, missing: Missing) -> Pairs:
    """Pair the listed images with their masks. With no list the masks give the rows, as most images have none."""
    images, masks = filter(None, map(root.find_folder, (_IMAGES_FOLDER, _MASKS_FOLDER)))
    pairs = pair_files(make_file_list("images", images.given), make_file_list("masks", masks.given))
    if ids is None:
        refuse_missing(describe_unpaired(pairs.unpaired_targets, "image"), missing)
        return pairs
    rows = match_names(ids, [*pairs.images.names], (str, fold_case, drop_extension), images.path)
    if (rows < 0).all():
        raise DataError(
            f"The split lists {format_list(ids, 3)}, and none has a mask in {masks.path}. Choose another split"
        )
    absent = (os.path.join(masks.path, f"{ids[row]}.png") for row in np.flatnonzero(rows < 0).tolist())
    problem = "it is listed, but it or its image is not there. Add that, or remove its line."
    refuse_missing(dict.fromkeys(absent, problem), missing)
    kept, no_files = rows[rows >= 0], pairs.images.take(rows[:0])
    return Pairs(pairs.images.take(kept), pairs.targets.take(kept), no_files, no_files)


def _read_mask_classes(root: Folder, pairs: Pairs, encoding: str | None) -> tuple[Sequence[str], Mask]:
    """Return the classes, and how the masks store them. CVAT lists them with colours, and labelme by number."""
    if file := root.find_file("labelmap.txt"):
        lines = filter(None, map(_LABEL_MAP_LINE.match, read_lines(file.path, encoding)))
        name_by_color = {tuple(map(int, line.groups()[1:])): line[1] for line in lines}
        name_by_color.pop(_VOID_COLOR, None)
        if name_by_color:
            return [*name_by_color.values()], _make_color_mask([*name_by_color])
    file = root.find_file("class_names.txt")
    names = read_lines(file.path, encoding) if file else (BACKGROUND, *_OBJECT_CLASSES)
    if not _is_colored(next(pairs.targets.iter_paths())):
        return names, Mask(_VOID)
    # VOC's palette deals the bits of a class's number to red, green and blue in turn, from the top.
    bits = np.arange(min(len(names), _VOID))[:, None, None] >> np.arange(9).reshape(3, 3) & 1
    return names, _make_color_mask([*map(tuple, (bits << [[7], [6], [5]]).sum(axis=1).tolist())])


def _make_color_mask(colors: Sequence[tuple[int, ...]]) -> Mask:
    return Mask(_VOID, {color: number for number, color in enumerate(colors)} | {_VOID_COLOR: _VOID})


def _is_colored(path: str) -> bool:
    """Whether a mask holds RGB colours, and not class numbers, which may be saved as grey RGB."""
    from PIL import Image

    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        return image.mode in ("RGB", "RGBA") and bool(np.ptp(np.asarray(image)[..., :3], axis=2).any())
    return False  # and the damage is reported when the row is read
