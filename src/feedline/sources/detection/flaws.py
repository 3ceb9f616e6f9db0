"""What is wrong in a source's annotations: an error at once, or counted for one warning."""

from collections.abc import Callable

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.core.errors import DataError, warn
from feedline.core.spec import Array
from feedline.targets.misplaced import misplaced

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
