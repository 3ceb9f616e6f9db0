"""What is wrong in a source's annotations: an error at once, or counted for one warning."""

from collections.abc import Callable

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.core.errors import DataError, warn
from feedline.targets.misplaced import misplaced

ROTATED = "boxes were rotated in CVAT, and are read without that, as oriented boxes are not supported"


class Flaws:
    def __init__(self, source: str) -> None:
        self._source = source
        self._found: dict[str, tuple[int, str]] = {}
        self._is_worth_telling = False

    def add(self, what: str, example: str, count: int = 1, *, is_usual: bool = False) -> None:
        """`what` follows a count, as in "crowds are left out (see crowds=True)". The first example is kept.

        What `is_usual` in sound data is told beside other flaws, and is no cause for a warning by itself.
        """
        if count:
            self._is_worth_telling |= not is_usual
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
        for what, chosen in [
            ("boxes have no area, and are left out", found.empty),
            ("boxes are outside their image, and are left out", found.outside),
            ("boxes reach far outside their image, and are clipped", found.overshooting),
        ]:
            if chosen.any():
                self.add(what, place(int(chosen.argmax())), int(chosen.sum()))

    def tell(self) -> None:
        if self._is_worth_telling:
            lines = (
                f"\n  {count:,} {what}: first {example}" for what, (count, example) in self._found.items()
            )
            warn(f"In {self._source}:{''.join(lines)}")
