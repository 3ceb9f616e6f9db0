"""timm's RandAugment, which has its own operations, probabilities and noisy magnitudes."""

import functools
import re
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BeforeValidator, WithJsonSchema

from feedline.batch.draws import Draws
from feedline.core.spec import Array
from feedline.kernels.pixels.edits import Kind
from feedline.steps.arguments import meaning, warp_filter_of
from feedline.transforms.colour.program import FillColour
from feedline.transforms.image import Lengths
from feedline.transforms.policies.magnitudes import Menu
from feedline.transforms.policies.torchvision import MOST_OPERATIONS, Policy

_TIMM_BLENDS = (Kind.SATURATION, Kind.CONTRAST, Kind.BRIGHTNESS, Kind.SHARPNESS)
_WEIGHTS = {
    Kind.ROTATE: 3.0,
    **dict.fromkeys((Kind.SHEAR_X, Kind.SHEAR_Y), 2.0),
    **dict.fromkeys((Kind.SHIFT_X, Kind.SHIFT_Y), 1.0),
    **dict.fromkeys((Kind.SATURATION, Kind.SHARPNESS, Kind.AUTOCONTRAST), 0.25),
    **dict.fromkeys((Kind.CONTRAST, Kind.BRIGHTNESS, Kind.EQUALIZE, Kind.INVERT), 0.05),
    **dict.fromkeys((Kind.POSTERIZE, Kind.SOLARIZE, Kind.SOLARIZE_ADD), 0.05),
}
"""The 15 operations. They are equally likely unless the config has `tweights`."""
_KINDS = np.array(list(_WEIGHTS), np.int64)
_SECTION = re.compile(r"(m|n|mmax|inc)([0-9]{1,9})|(p|mstd)([0-9]{1,9}(?:\.[0-9]*)?)|(tweights)()")


class _Config(NamedTuple):
    """Named as in the text."""

    m: float = 10
    n: float = 2
    p: float = 0.5
    mstd: float = 0
    mmax: float = 0
    inc: float = 0
    tweights: float = 0


def _parsed(text: str) -> _Config:
    name, *sections = text.strip().lower().split("-")
    if name != "rand":
        raise ValueError('it must start with "rand", as "rand-m9-mstd0.5-inc1" does')
    given = {}
    for section in sections:
        if not (match := _SECTION.fullmatch(section)):
            raise ValueError(
                f"{section!r} is none of the sections: m, n, mmax or inc with a whole number, "
                "p or mstd with a number, and tweights"
            )
        key, number = (group for group in match.groups() if group is not None)
        given[key] = float(number or 1)
    config = _Config(**given)
    most = len(_KINDS) if config.tweights else MOST_OPERATIONS
    if config.p > 1 or config.n > most:
        raise ValueError(f"p can be at most 1, and n at most {most}")
    return config


def _filter_or_random(value: Any) -> str:
    return "random" if isinstance(value, str) and value.lower() == "random" else warp_filter_of(value)


class TimmRandAugment(Policy):
    """What `timm.data.rand_augment_transform(config)` does.

    timm's `create_transform` also passes on its interpolation, and its mean times 255 as the fill.
    """

    config: str = "rand-m9-mstd0.5-inc1"
    interpolation: Annotated[
        Any,
        BeforeValidator(_filter_or_random),
        WithJsonSchema({"enum": ["random", "nearest", "bilinear", "bicubic"]}),
        meaning('"nearest", "bilinear", "bicubic", a constant for one of them, or "random" for the last two'),
    ] = "random"
    fill: FillColour = 128

    def _check(self) -> None:
        try:
            _parsed(self.config)
        except ValueError as error:
            raise ValueError(f"TimmRandAugment: config {self.config!r} is not valid: {error}") from None

    @functools.cached_property
    def _config(self) -> _Config:
        return _parsed(self.config)

    @property
    def _edit_count(self) -> int:
        return int(self._config.n)

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        for row, numbers in zip(edits, self._operations(draws), strict=True):
            level, sign = self._magnitudes(draws) / 10, np.where(draws.chance(0.5), 1.0, -1.0)
            amounts = _amounts(level, sign, height, width, bool(self._config.inc or self._config.tweights))
            chosen = np.choose(numbers, [amounts.get(kind, 0.0) for kind in _WEIGHTS])
            self._put(row, Menu(_KINDS[numbers] * draws.chance(self._config.p), chosen), draws, height, width)

    def _operations(self, draws: Draws) -> list[Array]:
        """With replacement; or by weight and without, which is the order in which exponential clocks ring."""
        if not self._config.tweights:
            return [draws.integers(0, len(_KINDS)) for _ in range(self._edit_count)]
        waits = [-np.log1p(-draws.uniform()) / weight for weight in _WEIGHTS.values()]
        return list(np.argsort(waits, axis=0, kind="stable")[: self._edit_count])

    def _magnitudes(self, draws: Draws) -> Array:
        mean, deviation = self._config.m, self._config.mstd
        drawn = draws.uniform(0, mean) if deviation > 100 else mean + deviation * draws.normal()
        return np.asarray(drawn.clip(0, self._config.mmax or 10))


def _amounts(
    level: Array, sign: Array, height: Lengths, width: Lengths, increasing: bool
) -> dict[Kind, Array]:
    """For each operation. `level` is a tenth of the magnitude, and if `increasing` all grow with it."""
    bits, threshold = np.floor(level * 4), np.minimum(np.floor(level * 256), 256)
    factor = np.maximum(1 + sign * (level * 0.9), 0.1) if increasing else level * 1.8 + 0.1
    return {
        **dict.fromkeys(_TIMM_BLENDS, factor),
        **dict.fromkeys((Kind.SHEAR_X, Kind.SHEAR_Y), sign * (level * 0.3)),
        Kind.ROTATE: sign * (level * 30),
        Kind.SHIFT_X: sign * (level * 0.45) * width,
        Kind.SHIFT_Y: sign * (level * 0.45) * height,
        Kind.POSTERIZE: (4 - bits if increasing else bits).clip(0, 8),
        Kind.SOLARIZE: 256 - threshold if increasing else threshold,
        Kind.SOLARIZE_ADD: np.minimum(np.floor(level * 110), 128),
    }
