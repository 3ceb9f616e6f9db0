"""The augmentation policies of torchvision and timm, which draw a few operations for each image.

A line is one sub-policy of two operations. Each has a probability, and a magnitude bin if it takes one.
"""

import enum
import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field, WithJsonSchema

from feedline import kernels
from feedline.batch.context import Draws
from feedline.batch.lazy import take
from feedline.core.spec import Array, Spec
from feedline.kernels.edits import EDIT, FILTERS, Kind
from feedline.ops.arguments import WarpInterpolation, fill_for, filter_of, meaning, warp_filter_of
from feedline.ops.image import Lengths, check_color, each
from feedline.ops.mixing import Alpha, dirichlet
from feedline.ops.moves import MoveBuilder
from feedline.ops.pixel_ops import FillColour, PixelOp, fill_of

POLICIES = {
    "imagenet": """
        posterize 0.4 8, rotate 0.6 9
        solarize 0.6 5, autocontrast 0.6
        equalize 0.8, equalize 0.6
        posterize 0.6 7, posterize 0.6 6
        equalize 0.4, solarize 0.2 4
        equalize 0.4, rotate 0.8 8
        solarize 0.6 3, equalize 0.6
        posterize 0.8 5, equalize 1.0
        rotate 0.2 3, solarize 0.6 8
        equalize 0.6, posterize 0.4 6
        rotate 0.8 8, saturation 0.4 0
        rotate 0.4 9, equalize 0.6
        equalize 0.0, equalize 0.8
        invert 0.6, equalize 1.0
        saturation 0.6 4, contrast 1.0 8
        rotate 0.8 8, saturation 1.0 2
        saturation 0.8 8, solarize 0.8 7
        sharpness 0.4 7, invert 0.6
        shear_x 0.6 5, equalize 1.0
        saturation 0.4 0, equalize 0.6
        equalize 0.4, solarize 0.2 4
        solarize 0.6 5, autocontrast 0.6
        invert 0.6, equalize 1.0
        saturation 0.6 4, contrast 1.0 8
        equalize 0.8, equalize 0.6
    """,
    "cifar10": """
        invert 0.1, contrast 0.2 6
        rotate 0.7 2, slide_x 0.3 9
        sharpness 0.8 1, sharpness 0.9 3
        shear_y 0.5 8, slide_y 0.7 9
        autocontrast 0.5, equalize 0.9
        shear_y 0.2 7, posterize 0.3 7
        saturation 0.4 3, brightness 0.6 7
        sharpness 0.3 9, brightness 0.7 9
        equalize 0.6, equalize 0.5
        contrast 0.6 7, sharpness 0.6 5
        saturation 0.7 7, slide_x 0.5 8
        equalize 0.3, autocontrast 0.4
        slide_y 0.4 3, sharpness 0.2 6
        brightness 0.9 6, saturation 0.2 8
        solarize 0.5 2, invert 0.0
        equalize 0.2, autocontrast 0.6
        equalize 0.2, equalize 0.6
        saturation 0.9 9, equalize 0.6
        autocontrast 0.8, solarize 0.2 8
        brightness 0.1 3, saturation 0.7 0
        solarize 0.4 5, autocontrast 0.9
        slide_y 0.9 9, slide_y 0.7 9
        autocontrast 0.9, solarize 0.8 3
        equalize 0.8, invert 0.1
        slide_y 0.7 9, autocontrast 0.9
    """,
    "svhn": """
        shear_x 0.9 4, invert 0.2
        shear_y 0.9 8, invert 0.7
        equalize 0.6, solarize 0.6 6
        invert 0.9, equalize 0.6
        equalize 0.6, rotate 0.9 3
        shear_x 0.9 4, autocontrast 0.8
        shear_y 0.9 8, invert 0.4
        shear_y 0.9 5, solarize 0.2 6
        invert 0.9, autocontrast 0.8
        equalize 0.6, rotate 0.9 3
        shear_x 0.9 4, solarize 0.3 3
        shear_y 0.8 8, invert 0.7
        equalize 0.9, slide_y 0.6 6
        invert 0.9, equalize 0.6
        contrast 0.3 3, rotate 0.8 4
        invert 0.8, slide_y 0.0 2
        shear_y 0.7 6, solarize 0.4 8
        invert 0.6, rotate 0.8 4
        shear_y 0.3 7, slide_x 0.9 3
        shear_x 0.1 6, invert 0.6
        solarize 0.7 2, slide_y 0.6 7
        shear_y 0.8 4, invert 0.8
        shear_x 0.7 9, slide_y 0.8 3
        shear_y 0.8 5, autocontrast 0.7
        shear_x 0.7 2, invert 0.1
    """,
}

Space: TypeAlias = dict[Kind, Array]
"""For each operation its amounts, as (bins, 2): one for either sign."""

_BLENDS = (Kind.BRIGHTNESS, Kind.SATURATION, Kind.CONTRAST, Kind.SHARPNESS)


MAX_OPERATIONS = 100

Bins: TypeAlias = Annotated[int, Field(ge=2, le=1000), meaning("an int from 2 to 1000")]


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


class Policy(PixelOp):
    """Each subclass has these two arguments in the place where torchvision has them."""

    _takes_floats = False

    if TYPE_CHECKING:

        @property
        def interpolation(self) -> str: ...
        @property
        def fill(self) -> FillColour: ...

    def _require(self, spec: Spec) -> None:
        check_color("fill", fill_for("image", self.fill) or 0, spec)

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        """Its warps alone, for targets to follow."""
        edits = np.zeros((self._edit_count, len(draws)), EDIT)
        self._write(edits, draws, builder.height, builder.width)
        filter = "bilinear" if self.interpolation == "random" else filter_of(self.interpolation)
        for row in edits:
            builder.warp(list(row["matrix"].T), filter, self.fill, chosen=row["kind"] == Kind.WARP)

    def _put(self, edits: Array, chosen: Menu, draws: Draws, height: Lengths, width: Lengths) -> None:
        """Write one row of edits."""
        if self.interpolation == "random":
            filters: Lengths = draws.integers(FILTERS.index("bilinear"), FILTERS.index("bicubic") + 1)
        else:
            filters = FILTERS.index(self.interpolation)
        kernels.pixels.write(
            edits, *chosen, each(filters), fill_of(fill_for("image", self.fill)), each(height), each(width)
        )


def _any_of(menu: Menu, draws: Draws) -> Menu:
    return menu.pick(draws.integers(0, len(menu.kinds)))


class RandAugment(Policy):
    """Apply `num_ops` of 14 operations, drawn with replacement, at one `magnitude` with random signs."""

    num_ops: Annotated[int, Field(ge=0, le=MAX_OPERATIONS), meaning(f"an int from 0 to {MAX_OPERATIONS}")] = 2
    magnitude: Annotated[int, Field(ge=0), meaning("an int from 0")] = 9
    num_magnitude_bins: Bins = 31
    interpolation: WarpInterpolation = "nearest"
    fill: FillColour = None

    def _check(self) -> None:
        if self.magnitude >= self.num_magnitude_bins:
            raise ValueError(
                f"RandAugment: magnitude must be under num_magnitude_bins ({self.num_magnitude_bins}), "
                f"not {self.magnitude}"
            )

    @property
    def _edit_count(self) -> int:
        return self.num_ops

    @functools.cached_property
    def _menu(self) -> Menu:
        space = standard(self.num_magnitude_bins)
        return menu_of([(kind, amounts[self.magnitude]) for kind, amounts in space.items()])

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        for row in edits:
            self._put(row, _any_of(self._menu, draws), draws, height, width)


class TrivialAugmentWide(Policy):
    """Apply one of 14 operations, at a random magnitude from a wide range."""

    num_magnitude_bins: Bins = 31
    interpolation: WarpInterpolation = "nearest"
    fill: FillColour = None

    @functools.cached_property
    def _menu(self) -> Menu:
        return menu_of(list(wide(self.num_magnitude_bins).items()))

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        self._put(edits[0], _any_of(self._menu, draws), draws, height, width)


def _policy_name(value: Any) -> Any:
    value = value.value if isinstance(value, enum.Enum) else value
    return value.lower().replace("-", "") if isinstance(value, str) else value


class AutoAugment(Policy):
    """Apply one of the 25 pairs of operations that were learned on a dataset."""

    policy: Annotated[
        Literal["imagenet", "cifar10", "svhn"],
        BeforeValidator(_policy_name),
        meaning('"imagenet", "cifar10" or "svhn", or torchvision\'s AutoAugmentPolicy'),
    ] = "imagenet"
    interpolation: WarpInterpolation = "nearest"
    fill: FillColour = None

    _edit_count = 2

    @functools.cached_property
    def _menus(self) -> list[tuple[Menu, Array]]:
        """For the first operation and the second: each sub-policy's with either sign, and its chance."""
        space, menus = standard(10) | {Kind.INVERT: np.zeros((1, 2))}, []
        for operations in zip(
            *(line.split(",") for line in POLICIES[self.policy].strip().splitlines()), strict=True
        ):
            names, probs, bins = zip(
                *([*operation.split(), "0"][:3] for operation in operations), strict=True
            )
            kinds = [Kind[name.upper()] for name in names]
            entries = [(kind, space[kind][int(place)]) for kind, place in zip(kinds, bins, strict=True)]
            menus.append((menu_of(entries), np.array(probs, np.float64)))
        return menus

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        sub_policies = draws.integers(0, 25)
        for row, (menu, probs) in zip(edits, self._menus, strict=True):
            self._put(row, menu.pick(2 * sub_policies + draws.chance(0.5)), draws, height, width)
            row["kind"] *= draws.uniform() < take(probs, sub_policies)


class AugMix(Policy):
    """Mix the image with `mixture_width` chains of operations, of 1 to 3 each if `chain_depth` is -1."""

    severity: Annotated[int, Field(ge=1, le=10), meaning("an int from 1 to 10")] = 3
    mixture_width: Annotated[int, Field(ge=1, le=32), meaning("an int from 1 to 32")] = 3
    chain_depth: Annotated[int, Field(le=32), meaning("an int from 1 to 32, or -1")] = -1
    alpha: Alpha = 1.0
    all_ops: bool = True
    interpolation: WarpInterpolation = "bilinear"
    fill: FillColour = None

    @property
    def _edit_count(self) -> int:
        return 2 + self.mixture_width * (1 + (self.chain_depth if self.chain_depth > 0 else 3))

    @functools.cached_property
    def _menu(self) -> Menu:
        space = for_mixing(self.all_ops)
        return menu_of([(kind, amounts[: self.severity]) for kind, amounts in space.items()])

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        kept, mixed = dirichlet(draws, self.alpha, 2)
        edits[0]["kind"], edits[0]["amount"], edits[-1]["kind"] = Kind.FORK, kept, Kind.JOIN
        chains = np.split(edits[1:-1], self.mixture_width)
        for (*rows, last), share in zip(chains, dirichlet(draws, self.alpha, len(chains)), strict=True):
            depth = self.chain_depth if self.chain_depth > 0 else draws.integers(1, 4)
            for done, row in enumerate(rows):
                self._put(row, _any_of(self._menu, draws), draws, height, width)
                row["kind"] *= done < depth
            last["kind"], last["amount"] = Kind.MIX, share * mixed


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
    most = len(_KINDS) if config.tweights else MAX_OPERATIONS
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
