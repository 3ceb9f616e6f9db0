"""Pascal VOC's boxes: which XML file belongs to which image, and what the classes are."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.batch.outlines import starts_of
from feedline.core.errors import DataError, listing, suggestion
from feedline.formats.voc import LARGEST, Annotation, annotation_of
from feedline.sources.detection.flaws import ROTATED, Flaws
from feedline.sources.detection.table import AnnotatedTable
from feedline.sources.folders.scan import Scan
from feedline.sources.folders.table import Names
from feedline.sources.paths import IMAGE_EXTENSIONS, naming

_XML, _MOST_TRIED = (".xml",), 8
_IMAGES = "jpegimages", "images", "imgs", "img"
_ANNOTATIONS = "annotations", "annotation", "annots", "xmls", "xml", "labels"

# What the warning says of several, and `check` of one.
_ABSENT = "listed XML files are not there", "it is listed, but is not there. Add it, or remove its line."
_NO_XML = "images have no XML file", "it has no XML file. Add that, with no objects if it is background."
_NO_IMAGE = "XML files have no image", "it has no image. Add that, or remove the file."


class Layout(NamedTuple):
    """Two folders, which may be one."""

    images: Path
    annotations: Path

    @classmethod
    def of(cls, root: Path) -> "Layout | None":
        scan = Scan(root, extensions=_XML)
        folders = {folder.name.lower(): folder.name for folder in scan.folders}
        images = [root / folders[name] for name in _IMAGES if name in folders]
        for notes in [*(root / folders[name] for name in _ANNOTATIONS if name in folders), *images[:1]]:
            if images and Scan(notes, extensions=_XML).loose:
                return cls(images[0], notes)
        if scan.loose and not {*map(_stem, scan.loose)}.isdisjoint(map(_stem, Scan(root).loose)):
            return cls(root, root)
        return None

    def notes(self) -> list[str]:
        return _files(self.annotations, _XML)

    def read(self, name: str) -> Annotation | None:
        with naming(path := os.path.join(self.annotations, name)), open(path, "rb") as file:
            return annotation_of(file.read(min(os.fstat(file.fileno()).st_size, LARGEST) + 1))

    def is_voc(self) -> bool:
        """Photos have XML files of other kinds beside them too."""
        for name in self.notes()[:_MOST_TRIED]:
            with suppress(DataError):
                if self.read(name):
                    return True
        return self.annotations != self.images

    def class_names(self, but: Collection[str] = ()) -> Iterator[str]:
        """A damaged file is an error only for a split that has it."""
        for name in self.notes():
            with suppress(DataError):
                if name not in but and (annotation := self.read(name)):
                    yield from (each.name for each in annotation.objects)


class Boxes:
    """The files with these `ids`, in their order, or else all."""

    def __init__(self, layout: Layout, ids: Sequence[str] | None, flaws: Flaws) -> None:
        self._layout, self._flaws = layout, flaws
        self._unpaired: dict[str, str] = {}
        self._images, self._annotations = list[str](), list[Annotation]()
        self.notes: list[str] = []
        notes, images = {_stem(name): name for name in layout.notes()}, defaultdict(list)
        for name in _files(layout.images, IMAGE_EXTENSIONS):
            images[_stem(name)].append(name)
        for each in notes if ids is None else ids:
            if note := notes.get(each) or notes.get(_stem(each)) or notes.get(_stem(os.path.basename(each))):
                self._add(note, images, notes)
            else:
                self._leave_out(layout.annotations / f"{each}.xml", _ABSENT)
        if not self.notes:
            raise DataError(
                f"None of {listing(ids or notes, 3)} is both an XML file in {layout.annotations} and an image in "
                f"{layout.images}, which has {listing(images, 3)}. Check the split and the files' names"
            )
        taken = set(self._images)
        for name in (
            name for names in images.values() for name in names if ids is None and name not in taken
        ):
            self._leave_out(layout.images / name, _NO_XML)

    def _add(self, name: str, images: dict[str, list[str]], notes: Collection[str]) -> None:
        """<filename> is often wrong, so it counts only where the file's own name leaves a doubt."""
        path = os.path.join(self._layout.annotations, name)
        if not (annotation := self._layout.read(name)):
            self._flaws.add("XML files are not VOC's, and are left out", path)
            return
        said = os.path.join(os.path.dirname(name), annotation.filename.replace("\\", "/").rpartition("/")[2])
        is_free = _stem(said) not in notes
        found = images.get(_stem(name)) or (images.get(_stem(said), []) if is_free else [])
        if len(found) > 1 and said not in found:
            raise DataError(
                f"{path} could be for {listing(found)}. Give one as its <filename>, or remove the others"
            )
        if not found:
            self._leave_out(path, _NO_IMAGE)
            return
        self._images.append(said if said in found else found[0])
        self._annotations.append(annotation)
        self.notes.append(name)

    def _leave_out(self, path: Path | str, lack: tuple[str, str]) -> None:
        self._flaws.add(f"{lack[0]}, and are left out", str(path))
        self._unpaired[str(path)] = lack[1]

    @property
    def class_names(self) -> set[str]:
        return {each.name for annotation in self._annotations for each in annotation.objects}

    def table(self, prefix: str, classes: Sequence[str]) -> AnnotatedTable:
        labels = {name: label for label, name in reversed([*enumerate(classes)])}
        places, objects = [], []
        for row, annotation in enumerate(self._annotations):
            for number, each in enumerate(annotation.objects, 1):
                if each.box is None:
                    self._flaws.add("objects have no <bndbox>, and are left out", self._place(row, number))
                elif each.name not in labels:
                    raise DataError(
                        f"{self._place(row, number)} is a {each.name!r:.80}, which is not among the classes. "
                        f"{suggestion(each.name, classes)} Mend its name, or list it in classes"
                    )
                else:
                    places.append((row, number))
                    objects.append(each)
                    if each.is_rotated:
                        self._flaws.add(ROTATED, self._place(row, number))
        corners = np.array([each.box for each in objects]).reshape(-1, 4)
        if len(corners) and corners.max() <= 1 and (corners % 1).any():
            raise DataError(
                f"From {self._place(*places[0])} on, boxes are shares of the image. VOC's are in pixels"
            )
        fields = {
            # Pixels count from 1, and the last is inside the box.
            "boxes": (corners - [1, 1, 0, 0]).astype(np.float32),
            "labels": np.array([labels[each.name] for each in objects], np.int64),
            "difficult": np.array([each.difficult for each in objects], np.int64),
        }
        counts = np.bincount(np.array([row for row, _ in places], np.int64), minlength=len(self.notes))
        stored = Annotations(
            starts_of(counts), fields, np.array([each.size for each in self._annotations], np.int64)
        )
        self._flaws.judge_boxes(stored, lambda at: self._place(*places[at]))
        folder = self._layout.images
        table = AnnotatedTable(f"VOC {folder.name}", str(folder), prefix, Names(self._images), stored)
        table.unpaired = self._unpaired
        table.files = Names(os.path.join(self._layout.annotations, name) for name in self.notes)
        return table

    def _place(self, row: int, number: int) -> str:
        return f"{self._layout.annotations / self.notes[row]}, object {number} (of {self._images[row]})"


def _files(folder: Path, extensions: tuple[str, ...]) -> list[str]:
    return [*Names(Scan(folder, extensions=extensions).everything())]


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]
