"""The operations of torchvision's policies, and the amount that each magnitude bin stands for."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from feedline.batch.deferred import take
from feedline.core.spec import Array
from feedline.kernels.pixels.edits import Kind

Space: TypeAlias = dict[Kind, Array]
"""For each operation its amounts, as (bins, 2): one for either sign."""

_BLENDS = (Kind.BRIGHTNESS, Kind.SATURATION, Kind.CONTRAST, Kind.SHARPNESS)


class Menu(NamedTuple):
    """Operations with their amounts, numbered so that one draw picks both."""

    kinds: Array
    amounts: Array

    def pick(self, numbers: Array) -> "Menu":
        return Menu(take(self.kinds, numbers), take(self.amounts, numbers))


def menu_of(entries: Sequence[tuple[Kind, Array]]) -> Menu:
    kinds = [kind for kind, amounts in entries for _ in range(amounts.size)]
    return Menu(np.array(kinds, np.int64), np.concatenate([amounts.ravel() for _, amounts in entries]))


@functools.lru_cache(maxsize=64)
def standard(bins: int) -> Space:
    """RandAugment's."""
    slides = _signed(np.linspace(0, 150 / 331, bins))
    return _space(bins, 0.3, 30, 0.9, (8, 4)) | {Kind.SLIDE_X: slides, Kind.SLIDE_Y: slides}


@functools.lru_cache(maxsize=64)
def wide(bins: int) -> Space:
    """TrivialAugmentWide's."""
    shifts = _signed(np.trunc(_ramp(0, 32, bins)))
    return _space(bins, 0.99, 135, 0.99, (8, 2)) | {Kind.SHIFT_X: shifts, Kind.SHIFT_Y: shifts}


def for_mixing(with_blends: bool) -> Space:
    """AugMix's."""
    slides, left_out = _signed(np.linspace(0, 1 / 3, 10)), (Kind.NOTHING, *(() if with_blends else _BLENDS))
    space = _space(10, 0.3, 30, 0.9, (4, 0)) | {Kind.SLIDE_X: slides, Kind.SLIDE_Y: slides}
    return {kind: amounts for kind, amounts in space.items() if kind not in left_out}


def _space(bins: int, slope: float, degrees: float, blend: float, bits: tuple[int, int]) -> Space:
    dropped = np.rint(np.arange(bins, dtype=np.float32) / np.float32((bins - 1) / (bits[0] - bits[1])))
    return {
        **dict.fromkeys((Kind.NOTHING, Kind.AUTOCONTRAST, Kind.EQUALIZE), _unsigned(np.zeros(bins))),
        **dict.fromkeys((Kind.SHEAR_X, Kind.SHEAR_Y), _signed(_ramp(0, slope, bins))),
        **dict.fromkeys(_BLENDS, 1 + _signed(_ramp(0, blend, bins))),
        Kind.ROTATE: _signed(_ramp(0, degrees, bins)),
        Kind.POSTERIZE: _unsigned(bits[0] - dropped.astype(np.float64)),
        Kind.SOLARIZE: _unsigned(_ramp(255, 0, bins)),
    }


def _ramp(start: float, end: float, bins: int) -> Array:
    """As `torch.linspace` rounds: in float32, from both ends. It decides a threshold such as 170."""
    first, last = np.float32(start), np.float32(end)
    step, places = float((last - first) / np.float32(bins - 1)), np.arange(bins)
    values = np.where(places < bins // 2, first + step * places, last - step * places[::-1])
    return values.astype(np.float32).astype(np.float64)


def _signed(amounts: Array) -> Array:
    return np.stack([amounts, -amounts], axis=1)


def _unsigned(amounts: Array) -> Array:
    return np.stack([amounts, amounts], axis=1)
