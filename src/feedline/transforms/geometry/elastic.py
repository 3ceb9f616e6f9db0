"""Smooth random displacements."""

from collections.abc import Sequence
from typing import Annotated, TypeAlias

from pydantic import Field

from feedline.batch.draws import Draws
from feedline.steps.arguments import Number, WarpInterpolation, meaning
from feedline.transforms.colour.program import FillColour
from feedline.transforms.geometry.base import RandomGeometric
from feedline.transforms.geometry.frame import Frame

_ONE_OR_TWO = Field(min_length=1, max_length=2)
_Sigma: TypeAlias = Annotated[float, Field(ge=0, le=1000)]


class ElasticTransform(RandomGeometric):
    """Move each pixel by uniform noise of up to `alpha / 2` pixels, which is first blurred by `sigma`."""

    alpha: Annotated[
        Number | Annotated[Sequence[Number], _ONE_OR_TWO], meaning("a number, or two of them: (across, down)")
    ] = 50.0
    sigma: Annotated[
        _Sigma | Annotated[Sequence[_Sigma], _ONE_OR_TWO],
        meaning("a number from 0 to 1000, or two of them: (across, down)"),
    ] = 5.0
    interpolation: WarpInterpolation = "bilinear"
    fill: FillColour = 0

    def _move(self, frame: Frame, draws: Draws) -> None:
        frame.displace(draws.streams, _both(self.alpha), _both(self.sigma), self.interpolation, self.fill)


def _both(given: float | Sequence[float]) -> tuple[float, float]:
    return (given[0], given[-1]) if isinstance(given, Sequence) else (given, given)
