"""One size for a whole batch: multi-scale training, and aspect-ratio buckets."""

import math
from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from feedline.batch.draws import Draws
from feedline.steps.arguments import meaning, pair
from feedline.transforms.containers import Steps
from feedline.transforms.geometry.base import RandomGeometric
from feedline.transforms.geometry.frame import Frame
from feedline.transforms.geometry.resizing import Letterbox, RandomResizedCrop, Resize, ResizeAndCrop

_SAME_SHAPE = 1e-9
_SIZED = Resize, RandomResizedCrop, Letterbox, ResizeAndCrop


class BatchChoice(RandomGeometric):
    """Give a whole batch one of these steps, the same on every rank. They are one kind of resize, at several sizes.

    They are equally likely. With `fl.samplers.AspectBuckets`, only those nearest to the bucket's shape are.
    """

    transforms: Annotated[Steps, meaning("a list of resizing steps")]

    def _check(self) -> None:
        kinds = {type(step) for step in self.transforms}
        if len(kinds) != 1 or not kinds <= {*_SIZED}:
            known = ", ".join(kind.__name__ for kind in _SIZED)
            raise ValueError(
                f"BatchChoice takes steps of one kind, from {known}. "
                f"Write [T.Resize((side, side)) for side in sides], not {self.transforms!r:.80}"
            )

    def _move(self, frame: Frame, draws: Draws) -> None:
        if not len(draws):  # a trace, in which the sizes are not known
            none = np.empty(0, np.int64)
            for move in self.transforms[0]._moves(draws, none, none):
                frame.add(replace(move, height=none, width=none))
            return
        steps = self._nearest(draws._batch.aspect)
        steps[draws._one_for_the_batch(len(steps))]._move(frame, draws)

    def _nearest(self, aspect: float | None) -> list[Any]:
        if aspect is None:
            return list(self.transforms)
        sizes = (pair(step.size or 1) for step in self.transforms)
        gaps = [abs(math.log(width / height / aspect)) for height, width in sizes]
        least = min(gaps) + _SAME_SHAPE
        return [step for step, gap in zip(self.transforms, gaps, strict=True) if gap <= least]


def kind_of(op: object) -> object:
    """For a `BatchChoice`, a step like any that it may choose."""
    return op.transforms[0] if isinstance(op, BatchChoice) else op
