"""`fl.coco`, and `fl.open`'s finder for COCO's JSON files."""

from __future__ import annotations

import hashlib
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feedline import kernels
from feedline.batch.column import Values
from feedline.batch.objects import Annotations, Polygons, counts_to_starts, starts_to_counts
from feedline.core import checks
from feedline.core.errors import DataError, format_list
from feedline.core.spec import Array, Spec
from feedline.engine.arrays import ArraysTable
from feedline.engine.classes import NO_CATEGORY
from feedline.engine.dataset import Dataset, make_dataset
from feedline.io.coco import (
    Annotation,
    Category,
    Document,
    Masks,
    ObjectError,
    fill_boxes,
    has_list,
    looks_like_coco,
    map_json,
    parse_boxes,
    parse_caption,
    parse_keypoints,
    parse_masks,
    read_categories,
    read_document,
)
from feedline.io.text import check_encoding
from feedline.ops.following import find_twins
from feedline.ops.targets import Objects
from feedline.sources.candidates import Candidate, ReaderCall
from feedline.sources.detection.table import (
    BACKGROUND,
    AnnotatedTable,
    AnnotationWarnings,
    enclose_rotated,
    starts_with_background,
)
from feedline.sources.folders.captions import CAPTION
from feedline.sources.folders.pairing import FileList, FilesLike, make_file_list, refuse_archive
from feedline.sources.folders.table import ImageTable, StringArray
from feedline.sources.inventory import Inventory, Request
from feedline.sources.matching import FILE_NAME_KEYS, match_names
from feedline.sources.paths import (
    Missing,
    PathLike,
    check_missing,
    format_contents,
    name_file_in_errors,
    refuse_missing,
    require_path,
)
from feedline.sources.splits import find_training_path, share_classes
from feedline.sources.tree import File

_MAX_CATEGORY_ID = 100_000
_UNUSED_CLASS = "N/A"
_MAX_NORMALIZED = 1.5
"""How far a normalised box reaches if its centre and size are read as a corner and a size."""
_OTHER_TASKS = re.compile(r"captions|image_info|panoptic|stuff")
_CAPTION_KEY = re.compile(rb'"caption"\s*:\s*"')
_KEYPOINTS_TASK = "person_keypoints"


def coco(
    images: FilesLike,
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
    """Open a COCO file's images in its order, with the columns `image`, `objects`, `image_id` and `path`.

    Objects have `boxes`, `labels`, `area` and `iscrowd`. `category_ids` leads from labels back to the file's ids.
    A file of captions gives a row for each caption, with `caption` in place of `objects`.

    Args:
        images: The images, as a folder, a glob or a list of files.
        annotations: The JSON file.
        masks: If True, objects also have `masks`, from polygons or RLE.
        keypoints: If True, objects also have `keypoints`.
        crowds: Keep the objects that are marked `iscrowd`. CVAT marks all brush masks so, and those are always kept.
        classes: The name of each label, which leaves out other categories, or "ids" to have the category ids as
            labels. By default labels count from 0 in the order of the ids, and a held-out split has the classes of the
            training split's file beside it.
        background: Reserve label 0 for the background, as an R-CNN needs.
        flip_pairs: The pairs of keypoint indices that a flip swaps, or () for none. By default they are those named
            left and right. It needs `keypoints`.
        missing: "error" refuses images that the file lists and that are absent. "skip" leaves them out.
        encoding: The encoding of the JSON file, if it is not Unicode.

    Examples:
        >>> import feedline as fl
        >>> train = fl.coco("coco/train2017", "coco/annotations/instances_train2017.json", masks=True)
        >>> sorted(train[0]["objects"])
        ['area', 'boxes', 'iscrowd', 'labels', 'masks']

    Notes:
        It also reads LVIS, and the exports of Roboflow, CVAT, Label Studio and labelme. An object with no `bbox`
        gets the box round its polygon, RLE or keypoints. Boxes are read as corners where the polygons or areas show
        that they are. With `masks`, an object that has only a box fills it.

        A box that overshoots is clipped, and a rotated one becomes the upright box round it. An annotation that
        cannot be right is an error that names the file, image and object. One warning counts the boxes that are
        empty or far outside.
    """
    flags = {"masks": masks, "keypoints": keypoints, "crowds": crowds, "background": background}
    flags = {name: checks.require_bool(name, value) for name, value in flags.items()}
    if isinstance(classes, str):
        if classes != "ids":
            raise ValueError(f'classes must be "ids" or a list of names, not {classes!r:.80}')
    elif classes is not None:
        classes = checks.require_class_names(classes)
    target = Objects("xyxy", flip_pairs=flip_pairs)
    if target.flip_pairs and not keypoints:
        raise ValueError("flip_pairs are pairs of keypoints, so pass keypoints=True too")
    file = require_path(annotations, "a COCO file")
    if file.is_dir():
        raise IsADirectoryError(
            f"annotations must be a JSON file, but {file} is a folder. It holds {format_contents(file)}."
        )
    with name_file_in_errors(file):
        document = read_document(file, check_encoding(encoding))
    refuse_archive(files := make_file_list("images", images))
    check_missing(missing)
    arguments = {"images": files.given, "annotations": os.fspath(annotations), **flags, "classes": classes}
    call = "coco", {**arguments, "flip_pairs": target.flip_pairs, "missing": missing, "encoding": encoding}
    warnings = AnnotationWarnings(str(file))
    with name_file_in_errors(file):
        try:
            if document.is_of_captions:
                if any(flags.values()) or classes:
                    raise DataError("it is a file of captions, which has no objects. Pass an instances file")
                return _read_captions(file, document, files, missing, call)
            numbering = _number_classes(document, file, classes, background, encoding)
            table = _TableBuilder(file, document, numbering, warnings).build(
                files, masks, keypoints, crowds, missing
            )
        except ObjectError as error:
            raise DataError(
                f"{document.describe(error.annotation)}: {error}. Mend it or remove it"
            ) from error.__cause__
    warnings.emit()
    if keypoints and flip_pairs is None:
        target = Objects("xyxy", flip_pairs=_infer_flip_pairs(numbering.select(document.categories)))
    return make_dataset(
        table,
        classes=numbering.names,
        category_ids=numbering.ids,
        call=call,
        decode=["image"],
        targets={"objects": target},
    )


class CocoTable(AnnotatedTable):
    """COCO's images and objects, with `image_id`. RLE masks are traced into polygons only when their rows are read."""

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
        self._ids, self.unpaired = ids, unpaired
        self._rle = masks if masks and len(masks.counts) else None
        id_spec = Spec(str if isinstance(ids, StringArray) else np.int64)
        self.columns = {"image": Spec(bytes), "objects": objects.spec, "image_id": id_spec, "path": Spec(str)}

    def read(self, name: str, indices: Array) -> Values:
        if name == "image_id":
            return self._ids.take(indices, "") if isinstance(self._ids, StringArray) else self._ids[indices]
        if name == "objects" and self._rle:
            return self._read_with_rle(indices, self._rle)
        return super().read(name, indices)

    def identity(self) -> str:
        digest = hashlib.blake2b(super().identity().encode())
        digest.update("\0".join(self._ids).encode() if isinstance(self._ids, StringArray) else self._ids.data)
        if self._rle:
            digest.update(self._rle.counts.data)
            digest.update(self._rle.starts.data)
        return f"COCO {digest.hexdigest()}"

    def _read_with_rle(self, indices: Array, masks: Masks) -> Annotations:
        objects = self.objects.take(indices)
        _, object_indices = kernels.rows.take_groups(self.objects.starts, indices)
        starts, run_indices = kernels.rows.take_groups(masks.starts, object_indices)
        if not len(run_indices):
            return objects
        assert objects.polygons is not None
        traced = Polygons.from_rle(masks.counts[run_indices], starts, objects.sizes[objects.owners, 0])
        # Each object takes its stored polygons, or else the traced ones that follow them all.
        chosen = np.arange(len(traced)) + len(traced) * (starts_to_counts(starts) > 0)
        return replace(objects, polygons=Polygons.concat([objects.polygons, traced]).take(chosen))


class _Numbering(NamedTuple):
    """How COCO's categories map to labels."""

    names: list[str]
    """The class of each label."""
    ids: list[int]
    """The category id of each label."""
    labels: dict[int | None, int]
    """The label of each category id, without those that `classes` omits."""

    def select(self, categories: Sequence[Category]) -> list[Category]:
        """Return the categories that have a label."""
        return [category for category in categories if category.id in self.labels]


def _number_classes(
    document: Document, file: Path, classes: Sequence[str] | None, background: bool, encoding: str | None
) -> _Numbering:
    """Number a file's categories, like those of the training split's file if that lies beside it."""
    categories = document.categories
    used_ids = {annotation.category_id for annotation in document.annotations}
    if used_ids == {None} and not categories:  # VIA writes this where no attribute was set up
        names, _, labels = _number_categories([Category(0, "object")], {0}, classes, background)
        return _Numbering(names, [NO_CATEGORY] * len(names), {None: labels[0]})
    if unknown := used_ids - {category.id for category in categories}:
        first = next(annotation for annotation in document.annotations if annotation.category_id in unknown)
        ids = format_list(category.id for category in categories)
        raise ObjectError(first, f"its category_id is {first.category_id}, but the categories are {ids}")
    if classes is None and (training_file := find_training_path(file)):
        with suppress(DataError):  # a file that cannot be read has no numbering to share
            training = _number_categories(read_categories(training_file, encoding), used_ids).names
            held_out = _number_categories(categories, used_ids).names
            if held_out != training and (shared := share_classes(held_out, training)) != held_out:
                classes = shared
    return _number_categories(categories, used_ids, classes, background)


def _number_categories(
    categories: Sequence[Category],
    used_ids: Collection[int | None],
    classes: Sequence[str] | None = None,
    background: bool = False,
) -> _Numbering:
    name_by_id: dict[int, str] = {}
    for category in _drop_dummy(sorted(categories, key=lambda category: category.id), used_ids):
        if (earlier := name_by_id.setdefault(category.id, str(category.name))) != str(category.name):
            raise DataError(f"the category id {category.id} is both {earlier!r} and {category.name!r}")
    if classes == "ids":
        return _number_by_id(name_by_id, used_ids, background)
    if classes is None:
        names, labels = [*name_by_id.values()], {id_: label for label, id_ in enumerate(name_by_id)}
    else:
        names, labels = [*classes], _number_by_name(name_by_id, classes)
    # labelme's classes begin with one, as do those of a dataset that was opened with background=True.
    has_background = starts_with_background(names) and all(
        labels.get(id_) != 0 for id_ in used_ids if id_ is not None
    )
    if background and not has_background:
        names, labels = [BACKGROUND, *names], {id_: label + 1 for id_, label in labels.items()}
    ids = {label: id_ for id_, label in reversed(labels.items())}
    return _Numbering(
        names, [ids.get(label, NO_CATEGORY) for label in range(len(names))], dict(labels.items())
    )


def _drop_dummy(categories: list[Category], used_ids: Collection[int | None]) -> list[Category]:
    """Drop Roboflow's first category, which is only the others' parent. A real class may have its name."""
    if len(categories) < 2:
        return categories
    first, *rest = categories
    is_parent = first.supercategory == "none" and all(
        category.supercategory == first.name for category in rest
    )
    return rest if is_parent and first.id not in used_ids else categories


def _number_by_id(
    name_by_id: dict[int, str], used_ids: Collection[int | None], background: bool
) -> _Numbering:
    if invalid := [id_ for id_ in name_by_id if not 0 <= id_ <= _MAX_CATEGORY_ID]:
        raise DataError(
            f'classes="ids" needs category ids from 0 to {_MAX_CATEGORY_ID:,}, not {invalid[0]}. Leave it out'
        )
    if background and 0 in name_by_id and (0 in used_ids or not starts_with_background([name_by_id[0]])):
        raise DataError(
            f'background=True reserves label 0, which classes="ids" gives to {name_by_id[0]!r}. Leave one of them out'
        )
    labels = range(max(name_by_id, default=0) + 1)
    names = [
        name_by_id.get(label, BACKGROUND if background and not label else _UNUSED_CLASS) for label in labels
    ]
    ids = [label if label in name_by_id else NO_CATEGORY for label in labels]
    return _Numbering(names, ids, {id_: id_ for id_ in name_by_id})


def _number_by_name(name_by_id: dict[int, str], classes: Sequence[str]) -> dict[int, int]:
    known = set(name_by_id.values())
    if repeated := [name for name, count in Counter(classes).items() if count > 1 and name in known]:
        raise ValueError(f"classes must name each class once, but it repeats {format_list(repeated)}")
    if known and known.isdisjoint(classes):
        raise DataError(
            f"classes has {format_list(classes, 5)}, but its categories are {format_list(name_by_id.values())}"
        )
    labels = {name: label for label, name in enumerate(classes)}
    return {id_: labels[name] for id_, name in name_by_id.items() if name in labels}


def _infer_flip_pairs(categories: Sequence[Category]) -> list[tuple[int, int]] | None:
    """Pair the keypoints named left and right. Return None unless there are some, all pair up, and categories agree."""
    distinct = {_pair_left_and_right(category.keypoints) for category in categories if category.keypoints}
    return [*pairs] if len(distinct) == 1 and (pairs := distinct.pop()) else None


def _pair_left_and_right(names: Sequence[str | int]) -> tuple[tuple[int, int], ...] | None:
    mirrors = find_twins(names)
    if len({*names}) < len(names) or -1 in mirrors:
        return None
    return tuple((index, mirror) for index, mirror in enumerate(mirrors) if index < mirror)


@dataclass
class _TableBuilder:
    """Matches a parsed COCO file to its image files, and gathers its annotations into arrays."""

    file: Path
    document: Document
    numbering: _Numbering
    warnings: AnnotationWarnings

    def build(
        self, files: FileList, masks: bool, keypoints: bool, crowds: bool, missing: Missing
    ) -> CocoTable:
        file_indices, unlisted = _match_images(self.file, self.document, files, missing)
        is_present = file_indices >= 0
        images = [*compress(self.document.images, is_present.tolist())]
        kept, rows = self._select_annotations(is_present, crowds)
        order = np.argsort(rows, kind="stable")
        # Reading the annotations before sorting them, in the order in which they lie in memory, is faster.
        fields = {name: values[order] for name, values in self._read_fields(kept).items()}
        annotations, rows = tuple(map(kept.__getitem__, order.tolist())), rows[order]
        sizes = np.array([(image.height or 0, image.width or 0) for image in images], np.int64)
        sizes[~sizes.all(axis=1)] = 0
        if keypoints:
            fields["keypoints"] = self._read_keypoints(annotations)
        if self.document.is_from_cvat:
            degrees = np.array([annotation.rotation for annotation in annotations])
            fields["boxes"] = enclose_rotated(fields["boxes"], degrees)
            fields["iscrowd"] *= crowds
        stored_masks = _read_masks(annotations, rows, sizes, fields["boxes"]) if masks else None
        starts = counts_to_starts(np.bincount(rows, minlength=len(images)))
        objects = Annotations(starts, fields, sizes, stored_masks.polygons if stored_masks else None)
        if objects.boxes.max(initial=0) <= _MAX_NORMALIZED and (objects.boxes % 1).any():
            first = self.document.describe(annotations[0])
            raise DataError(f"from {first} on, boxes are shares of the image. COCO's are in pixels")
        self.warnings.check_boxes(objects, lambda index: self.document.describe(annotations[index]))
        ids = _pack_image_ids([image.id for image in images])
        files = files.take(file_indices[is_present])
        return CocoTable(f"COCO {self.file.name}", files, objects, ids, stored_masks, unlisted)

    def _select_annotations(self, is_present: Array, crowds: bool) -> tuple[Sequence[Annotation], Array]:
        """Return the annotations that are kept, and the dataset's row for each."""
        annotations, image_indices, labels = (
            self.document.annotations,
            _find_image_indices(self.document),
            self.numbering.labels,
        )
        is_kept = is_present[image_indices] & np.array(
            [annotation.category_id in labels for annotation in annotations], bool
        )
        if not crowds and not self.document.is_from_cvat:
            is_crowd = is_kept & np.array([annotation.iscrowd for annotation in annotations], bool)
            if is_crowd.any() and is_crowd.sum() == is_kept.sum():
                raise DataError(
                    "all its objects are marked iscrowd, as some tools mark every mask, so none would be left. "
                    "Keep them with fl.coco(..., crowds=True)"
                )
            is_kept &= ~is_crowd
        return tuple(compress(annotations, is_kept.tolist())), counts_to_starts(is_present)[
            image_indices[is_kept]
        ]

    def _read_fields(self, annotations: Sequence[Annotation]) -> dict[str, Array]:
        """Gather the fields that every object has. An area that is missing is the box's."""
        boxes, labels = parse_boxes(annotations), self.numbering.labels
        with np.errstate(over="ignore"):
            areas = np.array(
                [np.nan if annotation.area is None else annotation.area for annotation in annotations],
                np.float32,
            )
        return {
            "boxes": boxes,
            "labels": np.array([labels[annotation.category_id] for annotation in annotations], np.int64),
            "area": np.where(np.isfinite(areas), areas, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)),
            "iscrowd": np.array([bool(annotation.iscrowd) for annotation in annotations], np.int64),
        }

    def _read_keypoints(self, annotations: Sequence[Annotation]) -> Array:
        categories = self.numbering.select(self.document.categories)
        points = parse_keypoints(
            annotations, {category.id: len(category.keypoints or ()) for category in categories}
        )
        if not points.shape[1]:
            raise DataError(
                "it has no keypoints. Pass a file that has, such as person_keypoints, or keypoints=False"
            )
        return points


def _match_images(
    file: Path, document: Document, files: FileList, missing: Missing
) -> tuple[Array, dict[str, str]]:
    """Return the index in `files` of each listed image, or -1, and a message for each file that is not listed."""
    listed = [image.file_name for image in document.images]
    if not listed:
        raise DataError("it lists no images")
    indices = match_names(listed, [*files.names], FILE_NAME_KEYS, files.folder, may_be_moved=True)
    if (indices < 0).all():
        raise FileNotFoundError(
            f"Looked in {files.folder} for the images of {file}, such as {format_list(listed[:3])}, "
            f"and found none. It holds {format_contents(Path(files.folder))}."
        )
    absent = (os.path.join(files.folder, listed[row]) for row in np.flatnonzero(indices < 0).tolist())
    problem = f"{file.name} lists it, but it is not there. Add it, or remove its entry."
    refuse_missing(dict.fromkeys(absent, problem), missing)
    unlisted = files.take(np.setdiff1d(np.arange(len(files.names)), indices)).iter_paths()
    return indices, dict.fromkeys(unlisted, "no annotations list it. Add an entry, or remove the file.")


def _find_image_indices(document: Document) -> Array:
    """Return the index of each annotation's image in the file. The id 27 is the same as the id "27"."""
    images, annotations = document.images, document.annotations
    by_id: dict[int | str, int] = {}
    for index, image in enumerate(images):
        if (first := by_id.setdefault(str(image.id), index)) != index:
            names = f"{images[first].file_name!r} and {image.file_name!r}"
            raise DataError(f"the images {names} both have the id {image.id!r}. Give each its own")
    by_id |= {image.id: index for index, image in enumerate(images)}
    ids = [annotation.image_id for annotation in annotations]
    indices = np.array([by_id[id_] if id_ in by_id else by_id.get(str(id_), -1) for id_ in ids], np.int64)
    if (is_orphan := indices < 0).any():
        raise ObjectError(annotations[int(is_orphan.argmax())], "no image has that id")
    return indices


def _read_captions(
    file: Path, document: Document, files: FileList, missing: Missing, call: tuple[str, Mapping[str, Any]]
) -> Dataset:
    """Make a row of each caption, in the order of the images."""
    file_indices, _ = _match_images(file, document, files, missing)
    owners = _find_image_indices(document)
    order = np.argsort(owners, kind="stable")
    order = order[file_indices[owners[order]] >= 0]
    ids, images = _pack_image_ids([image.id for image in document.images]), owners[order]
    columns = {
        CAPTION: [parse_caption(document.annotations[index]) for index in order.tolist()],
        "image_id": ids.take(images, "") if isinstance(ids, StringArray) else ids[images],
    }
    files = files.take(file_indices[images])
    table = ImageTable(f"COCO {file.name}", files.folder, files.prefix, files.names, None)
    return table.to_dataset(call, beside=_CaptionTable(columns))


class _CaptionTable(ArraysTable):
    def identity(self) -> str:
        return hashlib.blake2b(ascii([[*column] for column in self.values.values()]).encode()).hexdigest()


def _read_masks(annotations: Sequence[Annotation], rows: Array, sizes: Array, boxes: Array) -> Masks:
    masks = parse_masks(annotations, rows, sizes)
    if annotations and masks.absent.all():
        raise DataError("none of its objects has a polygon of three points or RLE. Pass masks=False")
    return fill_boxes(masks, boxes)


def _pack_image_ids(ids: list[int | str]) -> Array | StringArray:
    """Keep the ids as the file has them, since evaluation looks them up there. Unless all fit int64, all are text."""
    if all(isinstance(id_, int) and abs(id_) < 1 << 63 for id_ in ids):
        return np.array(ids, np.int64)
    return StringArray(["\0".join(map(str, ids))])


def find_coco(request: Request) -> Iterator[Candidate]:
    """Propose each COCO file that has the split's objects. Files named `instances`, and for the split, come first."""
    if not (view := request.inventory):
        return
    files = usable = _list_coco_files(view)
    if not view.opened_file:
        usable = [file for file in files if not _OTHER_TASKS.match(file.name) and _has_objects(file)]
        usable = usable or [file for file in files if _CAPTION_KEY.search(map_json(Path(file.path)))]
    if not (usable := [file for file in usable if file.name.startswith("instances")] or usable):
        return
    split_files = [file for file in usable if view.get_file_split(file)]
    # COCO's own download has the same images' captions, poses and panoptic masks beside the instances.
    ignored = [
        file for file in files if _OTHER_TASKS.match(file.name) or file.name.startswith(_KEYPOINTS_TASK)
    ]
    if split_files:  # the splits were cut from any file that names none
        ignored += [file for file in files if not view.get_file_split(file)]
    task_folders = [folder for folder in view.folders if _OTHER_TASKS.match(folder.name)]
    mask_folders = [
        pairing.folder
        for pairing in view.pairings
        if any(
            pairing.folder.contains(task.path) or task.contains(pairing.folder.path) for task in task_folders
        )
    ]
    for file in split_files or usable:
        root = view.find_image_root(named_like=file.stem)
        call = ReaderCall.from_function(coco, os.path.normpath(root.given), os.path.normpath(file.given))
        yield Candidate(
            "COCO", call, [view.top], [file, *ignored], mask_folders, is_listed=True, has_targets=True
        )


def is_coco_file(path: Path) -> bool:
    """Whether a file is COCO's JSON, and not a saved dataset or anything else."""
    return path.suffix.lower() == ".json" and path.is_file() and looks_like_coco(map_json(path))


def find_keypoints_file(annotations: str) -> str:
    """Return the `person_keypoints` file beside an `instances` file, if there is one, and otherwise the file itself."""
    folder, name = os.path.split(annotations)
    keypoints = os.path.join(folder, name.replace("instances", _KEYPOINTS_TASK, 1))
    return keypoints if os.path.isfile(os.path.expanduser(keypoints)) else annotations


def list_classification_files(view: Inventory, class_count: int) -> Iterator[File]:
    """Yield the COCO files that have no objects, and a category for each class folder, as iNaturalist's do."""
    for file in _list_coco_files(view):
        with suppress(DataError):
            if not _has_objects(file) and len(read_categories(Path(file.path), view.encoding)) == class_count:
                yield file


def _list_coco_files(view: Inventory) -> list[File]:
    return [file for file in view.lists if file.suffix == ".json" and is_coco_file(Path(file.path))]


def _has_objects(file: File) -> bool:
    """Whether a file is for detection, even with no annotations. Classification sets borrow the format too."""
    content = map_json(Path(file.path))
    pattern = rb'"(bbox|segmentation|keypoints)"\s*:\s*[\[{]|"annotations"\s*:\s*\[\s*\]'
    return has_list(content, "images") and re.search(pattern, content) is not None
