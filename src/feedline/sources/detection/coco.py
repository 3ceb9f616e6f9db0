"""`fl.coco`, and the readings of a tree as COCO."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feedline import kernels
from feedline.batch.column import Values
from feedline.batch.objects import Annotations, Polygons, counts_of, starts_of
from feedline.core import checks
from feedline.core.errors import DataError, format_list
from feedline.core.spec import Array, Spec
from feedline.engine.classes import NO_CATEGORY
from feedline.engine.dataset import Dataset, make_dataset
from feedline.io.coco import (
    Annotation,
    Category,
    Document,
    Masks,
    ObjectError,
    boxes_of,
    fill_boxes,
    has_list,
    keypoints_of,
    looks_like_coco,
    map_json,
    masks_of,
    read,
    read_categories,
)
from feedline.io.text import check_encoding
from feedline.ops.following import find_twins
from feedline.ops.targets import Objects
from feedline.sources.detection.table import AnnotatedTable, Flaws, enclose_rotated
from feedline.sources.evidence import Evidence, ReaderCall, Reading
from feedline.sources.folders.pairing import FileList, Given, refuse_archive, side_of
from feedline.sources.folders.table import StringArray
from feedline.sources.matching import FILE_NAMES, match_names
from feedline.sources.paths import (
    Missing,
    PathLike,
    check_missing,
    contents,
    name_file_in_errors,
    refuse_missing,
    require_path,
)
from feedline.sources.splits import find_training_twin, share_classes
from feedline.sources.tree import File

MAX_ID = 100_000
_BACKGROUND, _UNUSED = "background", "N/A"

_MAX_SHARE = 1.5  # a centre and a side, read as a corner and a side

_OTHER_TASKS = re.compile(r"captions|image_info|panoptic|stuff")
_POSES = "person_keypoints"


class Numbering(NamedTuple):
    names: list[str]
    ids: list[int]
    """Both are by label."""
    labels: dict[int | None, int]
    """By category id. One that `classes` omits is not here."""


def numbering(
    categories: Sequence[Category],
    used: Collection[int | None],
    classes: Sequence[str] | None,
    background: bool,
) -> Numbering:
    """`used` are the ids that annotations have."""
    named: dict[int, str] = {}
    for each in sorted(_without_dummy(categories, used), key=lambda each: each.id):
        if named.setdefault(each.id, str(each.name)) != str(each.name):
            raise DataError(f"the category id {each.id} is both {named[each.id]!r} and {each.name!r}")
    if classes == "ids":
        return _by_id(named, used, background)
    names = [*(named.values() if classes is None else classes)]
    labels = dict(zip(named, range(len(named)), strict=True)) if classes is None else _by_name(named, names)
    # labelme's classes begin with one, as do those of a dataset that was opened with background=True.
    has_background = (
        names and _is_background(names[0]) and all(labels.get(each) != 0 for each in used if each is not None)
    )
    if background and not has_background:
        names, labels = [_BACKGROUND, *names], {each: label + 1 for each, label in labels.items()}
    ids = {label: each for each, label in reversed(labels.items())}
    return Numbering(
        names, [ids.get(label, NO_CATEGORY) for label in range(len(names))], dict(labels.items())
    )


def _without_dummy(categories: Sequence[Category], used: Collection[int | None]) -> Sequence[Category]:
    """Roboflow's first category is only the others' parent. A real class may have its name."""
    if len(categories) < 2:
        return categories
    first, *others = sorted(categories, key=lambda each: each.id)
    is_parent = all(each.supercategory == first.name for each in others)
    return others if first.supercategory == "none" and is_parent and first.id not in used else categories


def _is_background(name: str) -> bool:
    return name.strip("_").lower() == _BACKGROUND


def _by_id(named: dict[int, str], used: Collection[int | None], background: bool) -> Numbering:
    if wild := [each for each in named if not 0 <= each <= MAX_ID]:
        raise DataError(f'classes="ids" needs category ids from 0 to {MAX_ID:,}, not {wild[0]}. Leave it out')
    if background and 0 in named and (0 in used or not _is_background(named[0])):
        raise DataError(
            f'background=True reserves label 0, which classes="ids" gives to {named[0]!r}. Leave one of them out'
        )
    labels = range(max(named, default=0) + 1)
    names = [named.get(label, _BACKGROUND if background and not label else _UNUSED) for label in labels]
    ids = [label if label in named else NO_CATEGORY for label in labels]
    return Numbering(names, ids, {each: each for each in named})


def _by_name(named: dict[int, str], names: list[str]) -> dict[int, int]:
    known = set(named.values())
    if twice := [name for name, count in Counter(names).items() if count > 1 and name in known]:
        raise ValueError(f"classes must name each class once, but it repeats {format_list(twice)}")
    if known and known.isdisjoint(names):
        raise DataError(
            f"classes has {format_list(names, 5)}, but its categories are {format_list(named.values())}"
        )
    label_of = {name: label for label, name in enumerate(names)}
    return {each: label_of[name] for each, name in named.items() if name in label_of}


def flip_pairs_of(categories: Sequence[Category]) -> list[tuple[int, int]] | None:
    """None unless the names tell: some have a side, each of those has its twin, and the categories agree."""
    found = {_twins(each.keypoints) for each in categories if each.keypoints}
    return [*pairs] if len(found) == 1 and (pairs := found.pop()) else None


def _twins(names: Sequence[str | int]) -> tuple[tuple[int, int], ...] | None:
    twins = find_twins(names)
    if len({*names}) < len(names) or -1 in twins:
        return None
    return tuple((number, twin) for number, twin in enumerate(twins) if number < twin)


class CocoTable(AnnotatedTable):
    """`objects` have the polygons. Masks that are RLE become outlines only when their rows are read."""

    def __init__(
        self,
        title: str,
        images: FileList,
        objects: Annotations,
        ids: Array | StringArray,
        masks: Masks | None,
        unpaired: dict[str, str],
    ) -> None:
        super().__init__(title, images.folder, images.prefix, images.names, objects)
        self._ids, self._rle = ids, masks if masks and len(masks.counts) else None
        self.unpaired = unpaired
        id_spec = Spec(str if isinstance(ids, StringArray) else np.int64)
        self.columns = {"image": Spec(bytes), "objects": objects.spec, "image_id": id_spec, "path": Spec(str)}

    def read(self, name: str, indices: Array) -> Values:
        if name == "image_id":
            return self._ids.take(indices, "") if isinstance(self._ids, StringArray) else self._ids[indices]
        if name == "objects" and self._rle:
            return self._with_rle(indices, self._rle)
        return super().read(name, indices)

    def _with_rle(self, indices: Array, masks: Masks) -> Annotations:
        objects = self.objects.take(indices)
        starts, places = kernels.rows.spread(
            masks.starts, kernels.rows.spread(self.objects.starts, indices)[1]
        )
        if not len(places):
            return objects
        assert objects.polygons is not None
        traced = Polygons.of_counts(masks.counts[places], starts, objects.sizes[objects.owners, 0])
        chosen = np.arange(len(traced)) + len(traced) * (counts_of(starts) > 0)
        return replace(objects, polygons=Polygons.concatenated([objects.polygons, traced]).take(chosen))

    def identity(self) -> str:
        digest = hashlib.blake2b(super().identity().encode())
        digest.update("\0".join(self._ids).encode() if isinstance(self._ids, StringArray) else self._ids.data)
        for values in (self._rle.counts, self._rle.starts) if self._rle else ():
            digest.update(values.data)
        return f"COCO {digest.hexdigest()}"


def coco(
    images: Given,
    annotations: PathLike,
    *,
    masks: bool = False,
    keypoints: bool = False,
    crowds: bool = False,
    classes: Sequence[str] | str | None = None,
    background: bool = False,
    flip_pairs: Sequence[tuple[int, int]] | None = None,
    missing: Missing = "error",
    encoding: str | None = None,
) -> Dataset:
    """A COCO file's images in its order, with the columns `image`, `objects`, `image_id` and `path`.

    Objects have `boxes`, `labels`, `area` and `iscrowd`. `category_ids` leads from labels back to the file's ids.

    Args:
        images: A folder, a glob or a list of files.
        annotations: The JSON file.
        masks: Objects also have `masks`, from polygons or RLE.
        keypoints: Objects also have `keypoints`.
        crowds: Keep the objects that are marked `iscrowd`. CVAT marks all brush masks so, and those are always kept.
        classes: The name of each label, which leaves out other categories, or "ids" to have the category ids as
            labels. By default labels count from 0 in the order of the ids, and a held-out split has the classes of the
            training split's file beside it.
        background: Reserve label 0, as an R-CNN needs.
        flip_pairs: The keypoints that a mirror swaps, or () for none. By default those named left and right.
        missing: "skip" leaves out the images that the file lists and that are absent.
        encoding: Of the file, if it is not Unicode.
    """
    flags = {"masks": masks, "keypoints": keypoints, "crowds": crowds, "background": background}
    flags = {name: checks.flag(name, value) for name, value in flags.items()}
    if isinstance(classes, str):
        if classes != "ids":
            raise ValueError(f'classes must be "ids" or a list of names, not {classes!r:.80}')
    elif classes is not None:
        classes = checks.class_names(classes)
    target = Objects("xyxy", flip_pairs=flip_pairs)
    if target.flip_pairs and not keypoints:
        raise ValueError("flip_pairs are pairs of keypoints, so pass keypoints=True too")
    file = require_path(annotations, "a COCO file")
    if file.is_dir():
        raise IsADirectoryError(
            f"annotations must be a JSON file, but {file} is a folder. It holds {contents(file)}."
        )
    with name_file_in_errors(file):
        document = read(file, check_encoding(encoding))
    present = refuse_archive(side_of("images", images))
    reading = _Reading(file, document, check_missing(missing), encoding)
    with name_file_in_errors(file), _naming_objects(document):
        labels = reading.numbering(classes, background)
        table = reading.table(present, labels, masks, keypoints, crowds)
    reading.flaws.tell()
    arguments = {"images": present.given, "annotations": os.fspath(annotations), **flags, "classes": classes}
    call = "coco", {**arguments, "flip_pairs": target.flip_pairs, "missing": missing, "encoding": encoding}
    if keypoints and flip_pairs is None:
        target = Objects("xyxy", flip_pairs=flip_pairs_of(reading.categories(labels)))
    return make_dataset(
        table,
        classes=labels.names,
        category_ids=labels.ids,
        call=call,
        decode=["image"],
        targets={"objects": target},
    )


@contextmanager
def _naming_objects(document: Document) -> Iterator[None]:
    try:
        yield
    except ObjectError as error:
        raise DataError(
            f"{document.place(error.annotation)}: {error}. Mend it or remove it"
        ) from error.__cause__


class _Reading:
    def __init__(self, file: Path, document: Document, missing: Missing, encoding: str | None) -> None:
        self._missing, self._encoding = missing, encoding
        self._file, self._document, self.flaws = file, document, Flaws(str(file))

    def numbering(self, classes: Sequence[str] | None, background: bool) -> Numbering:
        annotations, categories = self._document.annotations, self._document.categories
        used = {each.category_id for each in annotations}
        if used == {None} and not categories:  # VIA, where no attribute was set up
            found = numbering([Category(0, "object")], {0}, classes, background)
            return Numbering(found.names, [NO_CATEGORY] * len(found.names), {None: found.labels[0]})
        if unknown := used - {each.id for each in categories}:
            first = next(each for each in annotations if each.category_id in unknown)
            ids = format_list(each.id for each in categories)
            raise ObjectError(first, f"its category_id is {first.category_id}, but the categories are {ids}")
        if classes is None and (twin := find_training_twin(self._file)):
            with suppress(DataError):  # a file that cannot be read has no numbering to share
                own, training = (
                    numbering(each, used, None, False).names
                    for each in (categories, read_categories(twin, self._encoding))
                )
                classes = (
                    None if (shared := share_classes(own, training)) == own or own == training else shared
                )
        return numbering(categories, used, classes, background)

    def categories(self, labels: Numbering) -> list[Category]:
        return [each for each in self._document.categories if each.id in labels.labels]

    def table(
        self, present: FileList, labels: Numbering, masks: bool, keypoints: bool, crowds: bool
    ) -> CocoTable:
        places, lone = self._places(present)
        found = places >= 0
        images = [
            each for each, is_found in zip(self._document.images, found.tolist(), strict=True) if is_found
        ]
        kept, owners = self._chosen(found, labels, crowds)
        order = np.argsort(owners, kind="stable")
        # Reading them in the order in which they lie in memory is faster.
        fields = {name: values[order] for name, values in _fields(kept, labels).items()}
        annotations, owners = tuple(map(kept.__getitem__, order.tolist())), owners[order]
        sizes = np.array([(each.height or 0, each.width or 0) for each in images], np.int64)
        sizes[~sizes.all(axis=1)] = 0
        if keypoints:
            fields["keypoints"] = self._keypoints(annotations, labels)
        if self._document.is_from_cvat:
            fields["boxes"] = enclose_rotated(
                fields["boxes"], np.array([each.rotation for each in annotations])
            )
            fields["iscrowd"] *= crowds
        stored = self._masks(annotations, owners, sizes, fields["boxes"]) if masks else None
        starts = starts_of(np.bincount(owners, minlength=len(images)))
        objects = Annotations(starts, fields, sizes, stored.polygons if stored else None)
        self._judge(objects, annotations)
        ids = _ids([each.id for each in images])
        return CocoTable(f"COCO {self._file.name}", present.only(places[found]), objects, ids, stored, lone)

    def _judge(self, objects: Annotations, annotations: Sequence[Annotation]) -> None:
        place = self._placer(annotations)
        if objects.boxes.max(initial=0) <= _MAX_SHARE and (objects.boxes % 1).any():
            raise DataError(f"from {place(0)} on, boxes are shares of the image. COCO's are in pixels")
        self.flaws.judge_boxes(objects, place)

    def _places(self, present: FileList) -> tuple[Array, dict[str, str]]:
        """Where each image of the file is among those `present`, or -1, and the images that it does not list."""
        listed = [each.file_name for each in self._document.images]
        if not listed:
            raise DataError("it lists no images")
        places = match_names(listed, [*present.names], FILE_NAMES, present.folder, may_be_moved=True)
        if (places < 0).all():
            raise FileNotFoundError(
                f"Looked in {present.folder} for the images of {self._file}, such as {format_list(listed[:3])}, "
                f"and found none. It holds {contents(Path(present.folder))}."
            )
        absent = (os.path.join(present.folder, listed[row]) for row in np.flatnonzero(places < 0).tolist())
        problem = f"{self._file.name} lists it, but it is not there. Add it, or remove its entry."
        refuse_missing(dict.fromkeys(absent, problem), self._missing)
        unlisted = present.only(np.setdiff1d(np.arange(len(present.names)), places))
        return places, dict.fromkeys(
            unlisted.paths(), "no annotations list it. Add an entry, or remove the file."
        )

    def _owners(self) -> Array:
        """The place of each annotation's image in the file. The id 27 is the id "27"."""
        document, rows = self._document, dict[int | str, int]()
        for row, image in enumerate(document.images):
            if (first := rows.setdefault(str(image.id), row)) != row:
                names = f"{document.images[first].file_name!r} and {image.file_name!r}"
                raise DataError(f"the images {names} both have the id {image.id!r}. Give each its own")
        rows |= {image.id: row for row, image in enumerate(document.images)}
        ids = [each.image_id for each in document.annotations]
        owners = np.array([rows[each] if each in rows else rows.get(str(each), -1) for each in ids], np.int64)
        for number in np.flatnonzero(owners < 0)[:1].tolist():
            raise ObjectError(document.annotations[number], "no image has that id")
        return owners

    def _chosen(self, found: Array, labels: Numbering, crowds: bool) -> tuple[Sequence[Annotation], Array]:
        """The annotations that are kept, and the row of each."""
        annotations, owners = self._document.annotations, self._owners()
        wanted = found[owners] & np.array([each.category_id in labels.labels for each in annotations], bool)
        if not crowds and not self._document.is_from_cvat:
            crowded = wanted & np.array([each.iscrowd for each in annotations], bool)
            if crowded.any() and crowded.sum() == wanted.sum():
                raise DataError(
                    "all its objects are marked iscrowd, as some tools mark every mask, so none would be left. "
                    "Keep them with fl.coco(..., crowds=True)"
                )
            wanted &= ~crowded
        return tuple(compress(annotations, wanted.tolist())), starts_of(found)[owners[wanted]]

    def _keypoints(self, annotations: Sequence[Annotation], labels: Numbering) -> Array:
        points = keypoints_of(
            annotations, {each.id: len(each.keypoints or ()) for each in self.categories(labels)}
        )
        if not points.shape[1]:
            raise DataError(
                "it has no keypoints. Pass a file that has, such as person_keypoints, or keypoints=False"
            )
        return points

    def _masks(self, annotations: Sequence[Annotation], owners: Array, sizes: Array, boxes: Array) -> Masks:
        masks = masks_of(annotations, owners, sizes)
        if annotations and masks.absent.all():
            raise DataError("none of its objects has a polygon of three points or RLE. Pass masks=False")
        return fill_boxes(masks, boxes)

    def _placer(self, annotations: Sequence[Annotation]) -> Callable[[int], str]:
        return lambda number: self._document.place(annotations[number])


def _fields(annotations: Sequence[Annotation], labels: Numbering) -> dict[str, Array]:
    """An area that is missing is the box's."""
    boxes = boxes_of(annotations)
    with np.errstate(over="ignore"):
        areas = np.array([np.nan if each.area is None else each.area for each in annotations], np.float32)
    return {
        "boxes": boxes,
        "labels": np.array([labels.labels[each.category_id] for each in annotations], np.int64),
        "area": np.where(np.isfinite(areas), areas, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)),
        "iscrowd": np.array([bool(each.iscrowd) for each in annotations], np.int64),
    }


def _ids(given: list[int | str]) -> Array | StringArray:
    """As the file has them, since evaluation looks them up there. If they do not all fit int64, all are text."""
    if all(isinstance(each, int) and abs(each) < 1 << 63 for each in given):
        return np.array(given, np.int64)
    return StringArray(["\0".join(map(str, given))])


def is_annotations(path: Path) -> bool:
    """Whether a file is COCO's JSON, and not a saved dataset or anything else."""
    return path.suffix.lower() == ".json" and path.is_file() and looks_like_coco(map_json(path))


def find_coco(view: Evidence) -> Iterator[Reading]:
    files = _list_files(view)
    usable = (
        files
        if view.only
        else [file for file in files if not _OTHER_TASKS.match(file.name) and _has_objects(file)]
    )
    usable = [file for file in usable if file.name.startswith("instances")] or usable
    own = [file for file in usable if view.split_of_file(file)]
    for file in own or usable:
        # COCO's own download has the same images' captions, poses and panoptic masks beside the instances.
        tasks = [each for each in files if _OTHER_TASKS.match(each.name) or each.name.startswith(_POSES)]
        masks = [folder for folder in view.folders if _OTHER_TASKS.match(folder.name)]
        targets = [
            each.folder
            for each in view.pairings
            if any(each.folder.holds(f.path) or f.holds(each.folder.path) for f in masks)
        ]
        cut_from = [each for each in files if own and not view.split_of_file(each)]
        root = view.find_image_root(named_like=file.stem)
        call = ReaderCall.of(coco, os.path.normpath(root.given), os.path.normpath(file.given))
        yield Reading("COCO", call, [view.top], [file, *tasks, *cut_from], targets, is_listed=True)


def find_poses(annotations: str) -> str:
    """The file that has the keypoints: COCO's own lie apart from the instances."""
    folder, name = os.path.split(annotations)
    poses = os.path.join(folder, name.replace("instances", _POSES, 1))
    return poses if os.path.isfile(os.path.expanduser(poses)) else annotations


def list_classification_files(view: Evidence, classes: int) -> Iterator[File]:
    """Those in COCO's form that have no objects, and a category for each class folder, as iNaturalist's do."""
    for file in _list_files(view):
        with suppress(DataError):
            if not _has_objects(file) and len(read_categories(Path(file.path), view.encoding)) == classes:
                yield file


def _list_files(view: Evidence) -> list[File]:
    files = view.lists if view.image_folders or view.only else []
    return [file for file in files if file.suffix == ".json" and is_annotations(Path(file.path))]


def _has_objects(file: File) -> bool:
    """Classification sets borrow the format too. A split may be empty, though."""
    content = map_json(Path(file.path))
    pattern = rb'"(bbox|segmentation|keypoints)"\s*:\s*[\[{]|"annotations"\s*:\s*\[\s*\]'
    return has_list(content, "images") and re.search(pattern, content) is not None
