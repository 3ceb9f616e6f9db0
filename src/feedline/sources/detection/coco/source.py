"""`fl.coco`: choosing the images and objects of a file, and saying what is left out."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress
from pathlib import Path

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.batch.outlines import starts_of
from feedline.core import checks
from feedline.core.errors import DataError, listing
from feedline.core.spec import Array
from feedline.dataset.class_names import NO_CATEGORY
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.formats.coco import shapes
from feedline.formats.coco.document import Annotation, Category, Document, ObjectError, read, read_categories
from feedline.formats.text import check_encoding
from feedline.sources.detection.coco.categories import Numbering, flip_pairs_of, numbering
from feedline.sources.detection.coco.table import CocoTable
from feedline.sources.detection.flaws import Flaws, enclose_rotated
from feedline.sources.folders.sides import Given, Side, refuse_archive, side_of
from feedline.sources.folders.table import Names
from feedline.sources.matching import FILE_NAMES, match_names
from feedline.sources.missing import Missing, check_missing, refuse_missing
from feedline.sources.paths import PathLike, contents, existing, naming
from feedline.sources.splits import find_training_twin, share_classes
from feedline.targets.kinds import Objects

_MOST_SHARE = 1.5  # a centre and a side, read as a corner and a side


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
    file = existing(annotations, "a COCO file")
    if file.is_dir():
        raise IsADirectoryError(
            f"annotations must be a JSON file, but {file} is a folder. It holds {contents(file)}."
        )
    with naming(file):
        document = read(file, check_encoding(encoding))
    present = refuse_archive(side_of("images", images))
    reading = _Reading(file, document, check_missing(missing), encoding)
    with naming(file), _naming_objects(document):
        labels = reading.numbering(classes, background)
        table = reading.table(present, labels, masks, keypoints, crowds)
    reading.flaws.tell()
    arguments = {"images": present.given, "annotations": os.fspath(annotations), **flags, "classes": classes}
    call = "coco", {**arguments, "flip_pairs": target.flip_pairs, "missing": missing, "encoding": encoding}
    if keypoints and flip_pairs is None:
        target = Objects("xyxy", flip_pairs=flip_pairs_of(reading.categories(labels)))
    return dataset_of(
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
            ids = listing(each.id for each in categories)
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
        self, present: Side, labels: Numbering, masks: bool, keypoints: bool, crowds: bool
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
        if objects.boxes.max(initial=0) <= _MOST_SHARE and (objects.boxes % 1).any():
            raise DataError(f"from {place(0)} on, boxes are shares of the image. COCO's are in pixels")
        self.flaws.judge_boxes(objects, place)

    def _places(self, present: Side) -> tuple[Array, dict[str, str]]:
        """Where each image of the file is among those `present`, or -1, and the images that it does not list."""
        listed = [each.file_name for each in self._document.images]
        if not listed:
            raise DataError("it lists no images")
        places = match_names(listed, [*present.names], FILE_NAMES, present.folder, may_be_moved=True)
        if (places < 0).all():
            raise FileNotFoundError(
                f"Looked in {present.folder} for the images of {self._file}, such as {listing(listed[:3])}, "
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
        points = shapes.keypoints_of(
            annotations, {each.id: len(each.keypoints or ()) for each in self.categories(labels)}
        )
        if not points.shape[1]:
            raise DataError(
                "it has no keypoints. Pass a file that has, such as person_keypoints, or keypoints=False"
            )
        return points

    def _masks(
        self, annotations: Sequence[Annotation], owners: Array, sizes: Array, boxes: Array
    ) -> shapes.Masks:
        masks = shapes.masks_of(annotations, owners, sizes)
        if annotations and masks.absent.all():
            raise DataError("none of its objects has a polygon of three points or RLE. Pass masks=False")
        return shapes.fill_boxes(masks, boxes)

    def _placer(self, annotations: Sequence[Annotation]) -> Callable[[int], str]:
        return lambda number: self._document.place(annotations[number])


def _fields(annotations: Sequence[Annotation], labels: Numbering) -> dict[str, Array]:
    """An area that is missing is the box's."""
    boxes = shapes.boxes_of(annotations)
    with np.errstate(over="ignore"):
        areas = np.array([np.nan if each.area is None else each.area for each in annotations], np.float32)
    return {
        "boxes": boxes,
        "labels": np.array([labels.labels[each.category_id] for each in annotations], np.int64),
        "area": np.where(np.isfinite(areas), areas, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)),
        "iscrowd": np.array([bool(each.iscrowd) for each in annotations], np.int64),
    }


def _ids(given: list[int | str]) -> Array | Names:
    """As the file has them, since evaluation looks them up there. If they do not all fit int64, all are text."""
    if all(isinstance(each, int) and abs(each) < 1 << 63 for each in given):
        return np.array(given, np.int64)
    return Names(["\0".join(map(str, given))])
