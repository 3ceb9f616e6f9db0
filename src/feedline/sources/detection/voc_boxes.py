"""Pascal VOC's boxes: which XML file belongs to which image, and the objects in them."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.batch.outlines import starts_of
from feedline.core.errors import DataError, listing, suggestion
from feedline.formats.voc import LARGEST, Annotation, annotation_of
from feedline.sources.detection.flaws import Flaws, enclose_rotated
from feedline.sources.detection.table import AnnotatedTable
from feedline.sources.folders.table import Names
from feedline.sources.matching import drop_extension, fold_case, match_names
from feedline.sources.missing import Missing, refuse_missing
from feedline.sources.paths import IMAGE_EXTENSIONS, naming
from feedline.sources.splits import SplitView
from feedline.sources.tree import Folder, read_file

_XML = (".xml",)
_STEMS = str, lambda name: fold_case(drop_extension(name))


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
        with naming(path := os.path.join(self.annotations.path, name)):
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
                        f"{path} could be for {listing(found)}. Give one as its <filename>, or remove the others"
                    )
                if not found:
                    problems[path] = "it has no image. Add that, or remove the file."
                    continue
                self._images.append(said if said in found else found[0])
                self._annotations.append(annotation)
                self.notes.append(name)
        if not self.notes:
            raise DataError(
                f"None of {listing(ids or stems, 3)} is both an XML file in {layout.annotations.path} and an image in "
                f"{layout.images.path}, which has {listing(images, 3)}. Check the split and the files' names"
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
                f"{suggestion(name, classes)} Mend its name, or list it in classes"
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
        table = AnnotatedTable(f"VOC {folder.name}", folder.path, prefix, Names(self._images), stored)
        table.files = Names(os.path.join(self._layout.annotations.path, name) for name in self.notes)
        return table
