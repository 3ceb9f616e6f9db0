"""Pascal VOC, and what labelling tools export in its layout."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from feedline.batch.objects import Annotations, starts_of
from feedline.core import checks
from feedline.core.errors import DataError, format_list, suggest_name
from feedline.engine.dataset import Dataset, make_dataset
from feedline.io.text import check_encoding
from feedline.io.voc import LARGEST, Annotation, annotation_of
from feedline.ops.targets import Mask, Objects
from feedline.sources.detection.table import AnnotatedTable, Flaws, enclose_rotated
from feedline.sources.evidence import Evidence, ReaderCall, Reading
from feedline.sources.folders.pairing import Pairs, paired, side_of
from feedline.sources.folders.pairs import PairTable, list_unpaired
from feedline.sources.folders.table import StringArray
from feedline.sources.matching import IDS, drop_extension, fold_case, match_names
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
from feedline.sources.splits import SplitView, find_training_twin, share_classes
from feedline.sources.tree import File, Folder, read_file, read_lines

_XML = (".xml",)
_STEMS = str, lambda name: fold_case(drop_extension(name))

CLASSES = tuple(
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person "  # noqa: SIM905
    "pottedplant sheep sofa train tvmonitor".split()
)
_IMAGES, _MASKS = "jpegimages", "segmentationclass"
_LISTS = {"detection": "main", "segmentation": "segmentation"}
_VOID, _VOID_COLOUR = 255, (224, 224, 192)
_LABEL_MAP_LINE = re.compile(r"([^#:][^:]*):(\d{1,3}),(\d{1,3}),(\d{1,3})")
_FILES_TRIED = 8


class Layout(NamedTuple):
    """The folders of one split's images and XML files, which may be the same."""

    view: SplitView
    images: Folder
    annotations: Folder
    encoding: str | None

    def list_files(self, top: Folder, extensions: tuple[str, ...]) -> list[str]:
        own = {*self.view.walk(top)}
        runs = (top.name_images(folder, extensions) for folder in top.sort_below() if folder in own)
        return [name for run in runs if run for name in run.split("\0")]

    def list_notes(self) -> list[str]:
        return self.list_files(self.annotations, _XML)

    def read(self, name: str) -> Annotation | None:
        with name_file_in_errors(path := os.path.join(self.annotations.path, name)):
            return annotation_of(read_file(path, LARGEST + 1), self.encoding)

    def list_class_names(self, but: Collection[str] = ()) -> Iterator[str]:
        """A damaged file is an error only for a split that has it."""
        for name in self.list_notes():
            with suppress(DataError):
                if name not in but and (annotation := self.read(name)):
                    yield from (each.name for each in annotation.objects)


class Boxes:
    """The files with these `ids`, in their order, or else all."""

    def __init__(self, layout: Layout, ids: Sequence[str] | None, missing: Missing) -> None:
        self._layout = layout
        self._images, self._annotations = list[str](), list[Annotation]()
        self.notes: list[str] = []
        notes, images = layout.list_notes(), defaultdict(list)
        for name in layout.list_files(layout.images, IMAGE_EXTENSIONS):
            images[drop_extension(name)].append(name)
        stems, problems = [name[:-4] for name in notes], {}
        if ids is not None:
            indices = match_names(ids, stems, _STEMS, layout.annotations.path).tolist()
            for absent in (name for name, index in zip(ids, indices, strict=True) if index < 0):
                path = os.path.join(layout.annotations.path, f"{absent}.xml")
                problems[path] = "it is listed, but is not there. Add it, or remove its line."
            notes = [notes[index] for index in indices if index >= 0]
        by_name = [*images.values()]
        indices = match_names([name[:-4] for name in notes], [*images], _STEMS, layout.images.path).tolist()
        free = images.keys() - {*stems}
        for name, index in zip(notes, indices, strict=True):
            if annotation := layout.read(name):
                # <filename> is often wrong, so it counts only where the file's own name leaves a doubt.
                said = os.path.join(
                    os.path.dirname(name), annotation.filename.replace("\\", "/").rpartition("/")[2]
                )
                found = (
                    by_name[index]
                    if index >= 0
                    else images[stem]
                    if (stem := drop_extension(said)) in free
                    else []
                )
                path = os.path.join(layout.annotations.path, name)
                if len(found) > 1 and said not in found:
                    raise DataError(
                        f"{path} could be for {format_list(found)}. Give one as its <filename>, or remove the others"
                    )
                if not found:
                    problems[path] = "it has no image. Add that, or remove the file."
                    continue
                self._images.append(said if said in found else found[0])
                self._annotations.append(annotation)
                self.notes.append(name)
        if not self.notes:
            raise DataError(
                f"None of {format_list(ids or stems, 3)} is both an XML file in "
                f"{layout.annotations.path} and an image in "
                f"{layout.images.path}, which has {format_list(images, 3)}. Check the split and the files' names"
            )
        for name in (
            sorted({name for names in by_name for name in names} - {*self._images}) if ids is None else ()
        ):
            problems[os.path.join(layout.images.path, name)] = (
                "it has no XML file. Add that, with no objects if it is background."
            )
        refuse_missing(problems, missing)

    @property
    def class_names(self) -> set[str]:
        return {each.name for annotation in self._annotations for each in annotation.objects}

    def make_table(self, classes: Sequence[str]) -> AnnotatedTable:
        labels = {name: label for label, name in reversed([*enumerate(classes)])}
        places = [
            (row, number) for row, each in enumerate(self._annotations) for number in range(len(each.objects))
        ]
        objects = [each for annotation in self._annotations for each in annotation.objects]

        def place(index: int) -> str:
            row, number = places[index]
            file = os.path.join(self._layout.annotations.path, self.notes[row])
            return f"{file}, object {number + 1} (of {self._images[row]})"

        for index, name in (
            (index, each.name) for index, each in enumerate(objects) if each.name not in labels
        ):
            raise DataError(
                f"{place(index)} is a {name!r:.80}, which is not among the classes. "
                f"{suggest_name(name, classes)} Mend its name, or list it in classes"
            )
        corners = np.array([each.box for each in objects]).reshape(-1, 4)
        if len(corners) and corners.max() <= 1 and (corners % 1).any():
            raise DataError(f"From {place(0)} on, boxes are shares of the image. VOC's are in pixels")
        # Pixels count from 1, and the last is inside the box.
        boxes = (corners - [1, 1, 0, 0]).astype(np.float32)
        fields = {
            "boxes": enclose_rotated(boxes, np.array([each.rotation for each in objects])),
            "labels": np.array([labels[each.name] for each in objects], np.int64),
            "difficult": np.array([each.difficult for each in objects], np.int64),
        }
        starts = starts_of([len(each.objects) for each in self._annotations])
        stored = Annotations(starts, fields, np.array([each.size for each in self._annotations], np.int64))
        flaws, folder = Flaws(self._layout.annotations.path), self._layout.images
        flaws.judge_boxes(stored, place)
        flaws.tell()
        prefix = os.path.join(os.path.normpath(os.path.expanduser(folder.given)), "")
        table = AnnotatedTable(f"VOC {folder.name}", folder.path, prefix, StringArray(self._images), stored)
        table.files = StringArray(os.path.join(self._layout.annotations.path, name) for name in self.notes)
        return table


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
    """Pascal VOC, with the columns `image`, `objects` or `mask`, and `path`.

    Objects have `boxes`, `labels` and `difficult`. In a mask, 255 is void and the fill.

    Args:
        path: The folder that holds JPEGImages, or one above it. For detection, also one with XML files beside
            the images, with `images` and `annotations`, or with such a folder for each split.
        split: A list in ImageSets, such as "val" or "trainval", a split's folder, or "all". By default "train",
            or everything if there are no splits.
        task: "detection" or "segmentation".
        classes: The name of each class number. By default those that the folder lists, or else VOC's. Where
            objects have other names than VOC's, it is the names in all splits, sorted.
        background: Reserve label 0, as an R-CNN needs. Masks always do.
        missing: "skip" leaves out the images, masks and XML files that lack a partner.
        encoding: Of the lists, and of XML files that do not declare theirs, if they are not Unicode.
    """
    task, background = checks.one_of("task", task, _LISTS), checks.flag("background", background)
    given = None if classes is None else checks.class_names(classes)
    options = {"task": task, "classes": given, "background": background}
    options |= {"missing": check_missing(missing), "encoding": check_encoding(encoding)}
    top = Folder.require(path, "Pascal VOC")
    if top.archive:
        raise NotADirectoryError(f"{top.path} is or lies in an archive. Extract it")
    whole, name = SplitView(top, None), SPLIT_WORDS.get(str(split or "train").lower(), split)
    splits = [each for each in whole.splits if _has_targets(SplitView(top, each), task)]
    if splits and name == "all":
        return reduce(Dataset.concat, [voc(path, each, **options) for each in splits])  # type: ignore[arg-type]
    if splits and name not in splits:
        raise FileNotFoundError(
            f"Looked for the split {split or 'train'!r} in {top.path}. It has {format_list(splits)}."
        )
    view = SplitView(top, name) if splits else whole
    if not _has_targets(view, task):
        wanted = (
            "XML files beside their images, or in Annotations" if task == "detection" else "SegmentationClass"
        )
        hint = ' For masks, pass task="segmentation".' * _has_targets(view, "segmentation")
        raise FileNotFoundError(
            f"Looked for {wanted} beside JPEGImages in {top.path}. {top.describe()}.{hint}"
        )
    root = _find_root(view)
    is_own_folder = splits or parse_name(top.name).split == name
    lists = _find_lists(root, task)
    ids = None if is_own_folder and not lists else _read_ids(lists, split, root or top, encoding)
    call = "voc", {"path": os.fspath(path), "split": split, **options}
    if task == "detection":
        table, names = _read_boxes(view, splits, ids, given, background, missing, encoding)
        return make_dataset(
            table, classes=names, call=call, decode=["image"], targets={"objects": Objects("xyxy")}
        )
    assert root
    pairs = _pair_masks(root, ids, missing)
    names, mask = _read_mask_classes(root, pairs, encoding)
    table_of_pairs = PairTable("VOC", "mask", pairs)
    return make_dataset(
        table_of_pairs, classes=given or names, call=call, decode=["image"], targets={"mask": mask}
    )


def list_splits(path: PathLike, task: str) -> tuple[str, ...]:
    """Those that have folders, or else lists."""
    whole = SplitView(Folder.require(path, "Pascal VOC"), None)
    in_folders = tuple(split for split in whole.splits if _has_targets(SplitView(whole.top, split), task))
    return in_folders or tuple(
        split for split in SPLITS if _choose_list(_find_lists(_find_root(whole), task), split)
    )


def find_voc(view: Evidence) -> Iterator[Reading]:
    """Masks come first where there are both."""
    if view.only or view.top.archive:
        return
    is_whole = not view.splits
    task = "segmentation" if _has_targets(view, "segmentation") else "detection"
    layout = _find_layout(view, view.encoding) if task == "detection" else None
    if not (_is_voc(layout) if layout else task == "segmentation" and _has_targets(view, task)):
        return
    root, options = _find_root(view), {} if task == "detection" else {"task": task}
    # Tools export the same objects in further forms beside VOC's own.
    beside = (file for files in view.sidecars.values() for file in files if root and root.holds(file.path))
    sets = root and root.child("imagesets")
    files = [
        *beside,
        *(file for file in view.files if file.suffix == ".xml" or (sets and sets.holds(file.path))),
    ]
    call = ReaderCall.of(voc, view.path, view.asked if is_whole else view.split, **options)
    folders = [view.top] if root or not layout else [layout.images]
    yield Reading(
        "VOC",
        call,
        folders,
        files,
        folders if root else [],
        list_splits(view.path, task) if is_whole else None,
        is_listed=True,
    )


def _find_root(view: SplitView) -> Folder | None:
    """The folder that holds JPEGImages, if any does."""
    roots = [folder for folder in view.folders if folder.child(_IMAGES)]
    if len(roots) > 1:
        sets = format_list(os.path.relpath(root.path, view.top.path) for root in roots)
        raise DataError(f"{view.top.path} holds several sets: {sets}. Pass one of them")
    return roots[0] if roots else None


def _has_targets(view: SplitView, task: str) -> bool:
    if task == "detection":
        return any(
            name.lower().endswith(".xml") for folder in view.folders for name in folder.listing.files
        ) and bool(view.image_folders)
    return any(folder.child(_IMAGES) and folder.child(_MASKS) for folder in view.folders)


def _find_layout(view: SplitView, encoding: str | None) -> Layout | None:
    if not _has_targets(view, "detection"):
        return None
    root = _find_root(view)
    images = view.find_image_root(root and root.child(_IMAGES))
    holders = [
        folder
        for folder in view.folders
        if any(name.lower().endswith(".xml") for name in folder.listing.files)
    ]
    # A stray file at the top, such as a project's settings, lies above the others.
    above = {parent for each in holders for parent in PurePath(each.path).parents}
    holders = [each for each in holders if PurePath(each.path) not in above]
    if root and (usual := root.child("annotations")) and any(usual.holds(each.path) for each in holders):
        holders = [each for each in holders if usual.holds(each.path)]
    common = [folder for folder in view.folders if all(folder.holds(each.path) for each in holders)]
    return Layout(view, images, images if images.holds(common[-1].path) else common[-1], encoding)


def _is_voc(layout: Layout) -> bool:
    """Photos have XML files of other kinds beside them too. In `Annotations`, a damaged one is to be reported."""
    for name in layout.list_notes()[:_FILES_TRIED]:
        with suppress(DataError):
            if layout.read(name):
                return True
    return not layout.annotations.holds(layout.images.path) and parse_name(layout.annotations.name).is_generic


def _find_lists(root: Folder | None, task: str) -> list[File]:
    folder = root and (sets := root.child("imagesets")) and sets.child(_LISTS[task])
    return [file for file in folder.files if file.suffix == ".txt"] if folder else []


def _choose_list(lists: Sequence[File], split: str) -> File | None:
    """By its very name, or else by its split, as `Validation.txt` and `train2017.txt` are."""
    wanted = SPLIT_WORDS.get(split.lower())
    plain = (
        file
        for file in lists
        if wanted and (name := parse_name(file.stem)).split == wanted and name.is_generic
    )
    return next((file for file in lists if file.stem == split), None) or next(plain, None)


def _read_ids(
    lists: Sequence[File], split: str | None, root: Folder, encoding: str | None
) -> list[str] | None:
    """Of the images in a split, unless it is all of them."""
    if split == "all" or (split in (None, "train") and not any(_choose_list(lists, each) for each in SPLITS)):
        return None
    if not (file := _choose_list(lists, str(split or "train"))):
        there = (
            f"It has {format_list(file.stem for file in lists)}"
            if lists
            else "There are no splits, so pass none"
        )
        raise FileNotFoundError(f"Looked for the split {split or 'train'!r} in {root.path}. {there}.")
    return read_lines(file.path, encoding)


def _read_boxes(
    view: SplitView,
    splits: Sequence[str],
    ids: Sequence[str] | None,
    given: Sequence[str] | None,
    background: bool,
    missing: Missing,
    encoding: str | None,
) -> tuple[AnnotatedTable, Sequence[str]]:
    layout = _find_layout(view, encoding)
    assert layout
    boxes = Boxes(layout, ids, missing)
    if not (names := given or _read_box_classes(view, encoding)):
        # Every split is looked at, so that all have the same labels.
        others = filter(
            None, (_find_layout(SplitView(view.top, each), encoding) for each in splits if each != view.split)
        )
        seen = boxes.class_names.union(
            layout.list_class_names(but={*boxes.notes}), *(each.list_class_names() for each in others)
        )
        is_vocs_own = layout.images.name.lower() == _IMAGES and seen <= {*CLASSES[1:]}
        names = CLASSES[1:] if is_vocs_own else sorted(seen)
        if not splits and (twin := find_training_twin(view.top.path)) and (beside := Folder.at(twin)):
            training = _find_layout(SplitView(beside, None), encoding)
            names = (
                names
                if is_vocs_own or not training
                else share_classes(names, sorted({*training.list_class_names()}))
            )
        spellings: dict[str, str] = {}
        for name in names:
            if (other := spellings.setdefault(name.casefold(), name)) != name and len(name) > 1:
                raise DataError(
                    f"In {layout.annotations.path}, some objects are {other!r} and some {name!r}. "
                    "Spell them alike, or list the classes that there are in classes="
                )
    if background and not _starts_with_background(names):
        names = [CLASSES[0], *names]
    return boxes.make_table(names), names


def _read_box_classes(view: SplitView, encoding: str | None) -> Sequence[str]:
    for file in (
        folder.file(name) for name in ("labelmap.txt", "class_names.txt") for folder in view.folders
    ):
        if file:
            names = [
                line.partition(":")[0].strip() for line in read_lines(file.path, encoding) if line[0] != "#"
            ]
            return names[_starts_with_background(names) :]
    return []


def _starts_with_background(names: Sequence[str]) -> bool:
    return bool(names) and names[0].strip("_").lower() == CLASSES[0]


def _pair_masks(root: Folder, ids: Sequence[str] | None, missing: Missing) -> Pairs:
    """Without a list, the masks say which images are rows, since most are only for detection."""
    images, masks = filter(None, map(root.child, (_IMAGES, _MASKS)))
    pairs = paired(side_of("images", images), side_of("masks", masks))
    if ids is None:
        refuse_missing(list_unpaired(pairs.lone_partners, "image"), missing)
        return pairs
    rows = match_names(ids, [*pairs.images.names], IDS[:3], images.path)
    if (rows < 0).all():
        raise DataError(
            f"The split lists {format_list(ids, 3)}, and none has a mask in {masks.path}. Choose another split"
        )
    absent = (
        os.path.join(masks.path, f"{name}.png")
        for name, row in zip(ids, rows.tolist(), strict=True)
        if row < 0
    )
    refuse_missing(
        dict.fromkeys(
            absent, "it is listed, but it or its image is not there. Add that, or remove its line."
        ),
        missing,
    )
    return Pairs(
        *(side.only(rows[rows >= 0]) for side in pairs[:2]), *(side.only(rows[:0]) for side in pairs[2:])
    )


def _read_mask_classes(root: Folder, pairs: Pairs, encoding: str | None) -> tuple[Sequence[str], Mask]:
    """CVAT lists its classes with their colours, and labelme in the order of their numbers."""
    if file := root.file("labelmap.txt"):
        lines = filter(None, map(_LABEL_MAP_LINE.match, read_lines(file.path, encoding)))
        colours = {tuple(map(int, line.groups()[1:])): line[1] for line in lines}
        if colours := {colour: name for colour, name in colours.items() if colour != _VOID_COLOUR}:
            return [*colours.values()], _mask_by_colour([*colours])
    names = read_lines(file.path, encoding) if (file := root.file("class_names.txt")) else CLASSES
    if not _is_coloured(next(pairs.partners.paths())):
        return names, Mask(_VOID)
    # VOC's palette deals the bits of a class's number to red, green and blue in turn, from the top.
    bits = np.arange(min(len(names), _VOID))[:, None, None] >> np.arange(9).reshape(3, 3) & 1
    return names, _mask_by_colour([*map(tuple, (bits << [[7], [6], [5]]).sum(axis=1).tolist())])


def _mask_by_colour(colours: Sequence[tuple[int, ...]]) -> Mask:
    return Mask(_VOID, {colour: number for number, colour in enumerate(colours)} | {_VOID_COLOUR: _VOID})


def _is_coloured(path: str) -> bool:
    """False for numbers that are saved as grey RGB."""
    from PIL import Image

    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        return image.mode in ("RGB", "RGBA") and bool(np.ptp(np.asarray(image)[..., :3], axis=2).any())
    return False  # and the damage is reported when the row is read
