"""What the detection formats share: a table of images with their objects, and the checks of their boxes."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from feedline.batch.column import Values
from feedline.batch.objects import Annotations
from feedline.core.errors import DataError, warn
from feedline.core.spec import Array, Spec
from feedline.ops.fitting import find_misplaced
from feedline.sources.folders.table import ImageTable, StringArray

BACKGROUND = "background"
_MAX_STRAY_BOXES = 3
"""This many boxes outside their images are never taken for a sign that all are wrong."""


class AnnotatedTable(ImageTable):
    """Image files with their objects. Boxes are corners as the files have them, neither clipped nor filtered."""

    annotation_files: StringArray | None = None
    """Each row's own file of annotations, for messages."""
    repeats: Mapping[int, Sequence[tuple[int, str]]] = {}
    """By row, the duplicates that were left out: the index of the object that each repeats, and where it was."""

    def __init__(
        self, title: str, folder: str, prefix: str, names: StringArray, objects: Annotations
    ) -> None:
        super().__init__(title, folder, prefix, names, None)
        self.objects = objects
        self.columns = {"image": Spec(bytes), "objects": objects.spec, "path": Spec(str)}

    def read(self, name: str, indices: Array) -> Values:
        if name != "objects":
            return super().read(name, indices)
        objects, files = self.objects.take(indices), self.annotation_files
        return replace(objects, paths=files.take(indices, "")) if files else objects

    def identity(self) -> str:
        objects, digest = self.objects, hashlib.blake2b(super().identity().encode())
        polygons = vars(objects.polygons).values() if objects.polygons else ()
        for values in (objects.starts, objects.sizes, *objects.fields.values(), *polygons):
            digest.update(np.ascontiguousarray(values).tobytes())
        return f"annotated files {digest.hexdigest()}"


class AnnotationWarnings:
    """Counts the problems in a source's annotations, and reports them in one warning."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._problems: dict[str, tuple[int, str]] = {}

    def add(self, problem: str, example: str, count: int) -> None:
        """Count a problem, worded to follow a number, as in "boxes have no area". Its first example is kept."""
        earlier_count, first_example = self._problems.get(problem, (0, example))
        self._problems[problem] = earlier_count + count, first_example

    def check_boxes(
        self, objects: Annotations, describe: Callable[[int], str], *, normalized: bool = False
    ) -> None:
        """Raise for impossible boxes, or if most are outside their images, and count the lesser problems.

        Args:
            objects: Those of every row.
            describe: Says where an object is, given its index among all: its file, its image, and its id or line.
            normalized: Whether coordinates are fractions of the image's size, and not pixels.
        """
        sizes = np.ones((1, 2)) if normalized else objects.sizes[objects.owners, ::-1]
        faults = find_misplaced(objects.boxes, sizes, pixel=not normalized)
        if faults.impossible.any():
            index = int(faults.impossible.argmax())
            raise DataError(
                f"{describe(index)}: its box has the corners {objects.boxes[index].tolist()}, so its size is negative "
                "or no number. Mend it or remove it"
            )
        is_stray = faults.outside | faults.overshooting
        if is_stray.sum() > max(len(is_stray) / 2, _MAX_STRAY_BOXES):
            raise DataError(
                f"From {describe(int(is_stray.argmax()))} on, most boxes reach far outside their image. They may be "
                "corners where the format has sizes, or be for images of another size. Export them again"
            )
        for problem, has_problem in [
            ("boxes have no area, and are left out", faults.empty),
            ("boxes are outside their image, and are left out", faults.outside),
            ("boxes reach far outside their image, and are clipped", faults.overshooting),
        ]:
            if has_problem.any():
                self.add(problem, describe(int(has_problem.argmax())), int(has_problem.sum()))

    def emit(self) -> None:
        if self._problems:
            lines = (
                f"\n  {count:,} {problem}: first {example}"
                for problem, (count, example) in self._problems.items()
            )
            warn(f"In {self._source}:{''.join(lines)}")


def starts_with_background(classes: Sequence[str]) -> bool:
    """Whether the first class is named like `background` or `_background_`."""
    return bool(classes) and classes[0].strip("_").lower() == BACKGROUND


def enclose_rotated(boxes: Array, degrees: Array) -> Array:
    """Return the upright box round each of these, which CVAT has rotated about its centre."""
    centers, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    cos, sin = (np.abs(ratio(np.radians(degrees)))[:, None] for ratio in (np.cos, np.sin))
    halves = halves * cos + halves[:, ::-1] * sin
    enclosing = np.hstack([centers - halves, centers + halves])
    return np.where(degrees[:, None] != 0, enclosing, boxes).astype(boxes.dtype)
