"""Image files with the objects in them, and what is wrong in their annotations."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from feedline.batch.column import Values
from feedline.batch.objects import Annotations
from feedline.core.errors import DataError, warn
from feedline.core.spec import Array, Spec
from feedline.ops.fitting import misplaced
from feedline.sources.folders.table import ImageTable, StringArray

_FEW = 3


def enclose_rotated(boxes: Array, degrees: Array) -> Array:
    """The upright boxes round corners that CVAT has turned about their centres."""
    centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    cos, sin = (np.abs(ratio(np.radians(degrees)))[:, None] for ratio in (np.cos, np.sin))
    halves = halves * cos + halves[:, ::-1] * sin
    return np.where(degrees[:, None] != 0, np.hstack([centres - halves, centres + halves]), boxes).astype(
        boxes.dtype
    )


class Flaws:
    def __init__(self, source: str) -> None:
        self._source = source
        self._found: dict[str, tuple[int, str]] = {}

    def add(self, what: str, example: str, count: int = 1) -> None:
        """`what` follows a count, as in "boxes have no area". The first example is kept."""
        if count:
            earlier, first = self._found.get(what, (0, example))
            self._found[what] = earlier + count, first

    def judge_boxes(
        self, objects: Annotations, place: Callable[[int], str], *, normalized: bool = False
    ) -> None:
        """`place` names an object, given its number among all: by its file, its image and its own id or line."""
        sides = np.ones((1, 2)) if normalized else objects.sizes[objects.owners, ::-1]
        found = misplaced(objects.boxes, sides, pixel=not normalized)
        for number in np.flatnonzero(found.impossible)[:1].tolist():
            raise DataError(
                f"{place(number)}: its box has the corners {objects.boxes[number].tolist()}, so its size is negative "
                "or no number. Mend it or remove it"
            )
        if (astray := found.outside | found.overshooting).sum() > max(len(astray) / 2, _FEW):
            raise DataError(
                f"From {place(int(astray.argmax()))} on, most boxes reach far outside their image. They may be corners "
                "where the format has sizes, or be for images of another size. Export them again"
            )
        for what, chosen in [
            ("boxes have no area, and are left out", found.empty),
            ("boxes are outside their image, and are left out", found.outside),
            ("boxes reach far outside their image, and are clipped", found.overshooting),
        ]:
            if chosen.any():
                self.add(what, place(int(chosen.argmax())), int(chosen.sum()))

    def tell(self) -> None:
        if self._found:
            lines = (
                f"\n  {count:,} {what}: first {example}" for what, (count, example) in self._found.items()
            )
            warn(f"In {self._source}:{''.join(lines)}")


class AnnotatedTable(ImageTable):
    """`objects` are as the files have them, as corners: fitting clips them, and removes the empty ones.

    `others` are further columns of numbers.
    """

    files: StringArray | None = None
    """Each row's own file of annotations, for messages."""
    repeats: Mapping[int, Sequence[tuple[int, str]]] = {}
    """By row, for each repeat that the source left out: the place of its object in the row, and where it was."""

    def __init__(
        self,
        title: str,
        folder: str,
        prefix: str,
        names: StringArray,
        objects: Annotations,
        others: Mapping[str, Array] | None = None,
    ) -> None:
        super().__init__(title, folder, prefix, names, None)
        self.objects, self._others = objects, dict(others or {})
        specs = {name: Spec(values.dtype, values.shape[1:]) for name, values in self._others.items()}
        self.columns = {"image": Spec(bytes), "objects": objects.spec, **specs, "path": Spec(str)}

    def read(self, name: str, indices: Array) -> Values:
        if name == "objects":
            objects = self.objects.take(indices)
            return replace(objects, paths=self.files.take(indices, "")) if self.files else objects
        return self._others[name][indices] if name in self._others else super().read(name, indices)

    def identity(self) -> str:
        objects, digest = self.objects, hashlib.blake2b(super().identity().encode())
        outlines = vars(objects.polygons).values() if objects.polygons else ()
        for values in (
            objects.starts,
            objects.sizes,
            *objects.fields.values(),
            *outlines,
            *self._others.values(),
        ):
            digest.update(np.ascontiguousarray(values).tobytes())
        return f"annotated files {digest.hexdigest()}"
