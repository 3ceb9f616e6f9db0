"""The augmentation policies of torchvision and timm, which draw a few operations for each image."""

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
from feedline.ops.arguments import WarpInterpolation, get_fill, must_be, parse_filter, parse_warp_filter
from feedline.ops.image import Lengths, as_int64_array, check_color
from feedline.ops.mixing import Alpha, draw_dirichlet
from feedline.ops.moves import MoveBuilder
from feedline.ops.pixel_ops import PixelOp, WarpFill, to_edit_fill

_Space: TypeAlias = dict[Kind, Array]
"""Each operation's amounts, as (magnitude bins, 2), with a column for either sign."""
_Bins: TypeAlias = Annotated[int, Field(ge=2, le=1000), must_be("an int from 2 to 1000")]

_MAX_OPS = 100
_BLENDS = (Kind.BRIGHTNESS, Kind.SATURATION, Kind.CONTRAST, Kind.SHARPNESS)

_TIMM_WEIGHTS = {
    Kind.ROTATE: 3.0,
    **dict.fromkeys((Kind.SHEAR_X, Kind.SHEAR_Y), 2.0),
    **dict.fromkeys((Kind.SHIFT_X, Kind.SHIFT_Y), 1.0),
    **dict.fromkeys((Kind.SATURATION, Kind.SHARPNESS, Kind.AUTOCONTRAST), 0.25),
    **dict.fromkeys((Kind.CONTRAST, Kind.BRIGHTNESS, Kind.EQUALIZE, Kind.INVERT), 0.05),
    **dict.fromkeys((Kind.POSTERIZE, Kind.SOLARIZE, Kind.SOLARIZE_ADD), 0.05),
}
"""timm's 15 operations, with the weights that `tweights` gives them. Otherwise they are equally likely."""
_TIMM_KINDS = np.array(list(_TIMM_WEIGHTS), np.int64)
_TIMM_SECTION = re.compile(r"(m|n|mmax|inc)([0-9]{1,9})|(p|mstd)([0-9]{1,9}(?:\.[0-9]*)?)|(tweights)()")


class _OpTable(NamedTuple):
    """Operations with their amounts, in parallel arrays, so that one random index picks both."""

    kinds: Array
    amounts: Array

    def select(self, indices: Array) -> "_OpTable":
        return _OpTable(take(self.kinds, indices), take(self.amounts, indices))


class _TimmConfig(NamedTuple):
    """The sections of a timm config string, under the names that they have there."""

    m: float = 10
    n: float = 2
    p: float = 0.5
    mstd: float = 0
    mmax: float = 0
    inc: float = 0
    tweights: float = 0


def _normalize_policy(value: Any) -> Any:
    value = value.value if isinstance(value, enum.Enum) else value
    return value.lower().replace("-", "") if isinstance(value, str) else value


def _parse_timm_filter(value: Any) -> str:
    return "random" if isinstance(value, str) and value.lower() == "random" else parse_warp_filter(value)


class Policy(PixelOp):
    """The base of the policies, which draw operations that change colours or warp. They take only uint8."""

    _takes_floats = False

    if TYPE_CHECKING:  # each subclass declares these fields itself, in torchvision's order of arguments

        @property
        def interpolation(self) -> str: ...
        @property
        def fill(self) -> WarpFill: ...

    def _check_input(self, spec: Spec) -> None:
        check_color("fill", get_fill("image", self.fill) or 0, spec)

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        """Add only its warps to `builder`, for targets to follow."""
        edits = np.zeros((self._edit_count, len(draws)), EDIT)
        self._write(edits, draws, builder.height, builder.width)
        filter = "bilinear" if self.interpolation == "random" else parse_filter(self.interpolation)
        for row in edits:
            builder.warp(list(row["matrix"].T), filter, self.fill, chosen=row["kind"] == Kind.WARP)

    def _write_ops(self, edits: Array, ops: _OpTable, draws: Draws, height: Lengths, width: Lengths) -> None:
        """Write one operation for each image into a row of edits."""
        if self.interpolation == "random":
            filters: Lengths = draws.integers(FILTERS.index("bilinear"), FILTERS.index("bicubic") + 1)
        else:
            filters = FILTERS.index(self.interpolation)
        fill = to_edit_fill(get_fill("image", self.fill))
        kernels.pixels.write_policy_edits(
            edits, *ops, as_int64_array(filters), fill, as_int64_array(height), as_int64_array(width)
        )


class RandAugment(Policy):
    """Apply a few random operations at one fixed magnitude, as torchvision's `RandAugment` does.

    There are 14 operations, drawn with replacement and with random signs. It takes grey or RGB uint8.

    Args:
        num_ops: How many operations each image gets, from 0 to 100.
        magnitude: The strength of every operation, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: How many strengths there are from the weakest to the strongest, from 2 to 1000.
        interpolation: The filter of rotations, shears and shifts: "nearest", "bilinear" or "bicubic", or an
            `InterpolationMode` or Pillow constant.
        fill: The value of pixels that those bring in from outside the image: a number, one for each channel, or
            a dict of those by "image" and "mask". None means 0.
    """

    num_ops: Annotated[int, Field(ge=0, le=_MAX_OPS), must_be(f"an int from 0 to {_MAX_OPS}")] = 2
    magnitude: Annotated[int, Field(ge=0), must_be("an int from 0")] = 9
    num_magnitude_bins: _Bins = 31
    interpolation: WarpInterpolation = "nearest"
    fill: WarpFill = None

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
    def _table(self) -> _OpTable:
        space = _make_randaugment_space(self.num_magnitude_bins)
        return _make_table([(kind, amounts[self.magnitude]) for kind, amounts in space.items()])

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        for row in edits:
            self._write_ops(row, _draw_op(self._table, draws), draws, height, width)


class TrivialAugmentWide(Policy):
    """Apply one of 14 operations at a random magnitude, as torchvision's `TrivialAugmentWide` does.

    It takes grey or RGB uint8.

    Args:
        num_magnitude_bins: How many strengths there are to draw from, from 2 to 1000.
        interpolation: The filter of rotations, shears and shifts: "nearest", "bilinear" or "bicubic", or an
            `InterpolationMode` or Pillow constant.
        fill: The value of pixels that those bring in from outside the image: a number, one for each channel, or
            a dict of those by "image" and "mask". None means 0.
    """

    num_magnitude_bins: _Bins = 31
    interpolation: WarpInterpolation = "nearest"
    fill: WarpFill = None

    @functools.cached_property
    def _table(self) -> _OpTable:
        return _make_table(list(_make_trivial_space(self.num_magnitude_bins).items()))

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        self._write_ops(edits[0], _draw_op(self._table, draws), draws, height, width)


class AutoAugment(Policy):
    """Apply one of 25 learned pairs of operations, as torchvision's `AutoAugment` does.

    Each operation of a pair has its own probability and magnitude. It takes grey or RGB uint8.

    Args:
        policy: The dataset that the pairs were learned on: "imagenet", "cifar10", "svhn" or an
            `AutoAugmentPolicy`.
        interpolation: The filter of rotations, shears and shifts: "nearest", "bilinear" or "bicubic", or an
            `InterpolationMode` or Pillow constant.
        fill: The value of pixels that those bring in from outside the image: a number, one for each channel, or
            a dict of those by "image" and "mask". None means 0.
    """

    policy: Annotated[
        Literal["imagenet", "cifar10", "svhn"],
        BeforeValidator(_normalize_policy),
        must_be('"imagenet", "cifar10" or "svhn", or torchvision\'s AutoAugmentPolicy'),
    ] = "imagenet"
    interpolation: WarpInterpolation = "nearest"
    fill: WarpFill = None

    _edit_count = 2

    @functools.cached_property
    def _tables(self) -> list[tuple[_OpTable, Array]]:
        """For the sub-policies' first operations, then their second: a table with both signs, and probabilities."""
        space = _make_randaugment_space(10) | {Kind.INVERT: np.zeros((1, 2))}
        sub_policies = [line.split(",") for line in _AUTOAUGMENT_POLICIES[self.policy].strip().splitlines()]
        tables = []
        for operations in zip(*sub_policies, strict=True):
            entries, probs = [], []
            for name, prob, *magnitude in map(str.split, operations):
                kind = Kind[name.upper()]
                entries.append((kind, space[kind][int(magnitude[0]) if magnitude else 0]))
                probs.append(float(prob))
            tables.append((_make_table(entries), np.array(probs)))
        return tables

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        sub_policies = draws.integers(0, 25)
        for row, (table, probs) in zip(edits, self._tables, strict=True):
            self._write_ops(row, table.select(2 * sub_policies + draws.chance(0.5)), draws, height, width)
            row["kind"] *= draws.uniform() < take(probs, sub_policies)


class AugMix(Policy):
    """Blend the image with several randomly augmented versions of itself, as torchvision's `AugMix` does.

    It takes grey or RGB uint8. Masks and boxes cannot follow it.

    Args:
        severity: The highest magnitude that an operation may draw, from 1 to 10.
        mixture_width: How many versions are blended, each made by its own chain of operations. From 1 to 32.
        chain_depth: How many operations a chain has, from 1 to 32, or -1 to draw 1 to 3 for each chain.
        alpha: The parameter of the Dirichlet distribution of the versions' weights, and of the Beta
            distribution of the image's own weight. Above 0.
        all_ops: Whether the operations include brightness, colour, contrast and sharpness.
        interpolation: The filter of rotations, shears and shifts: "nearest", "bilinear" or "bicubic", or an
            `InterpolationMode` or Pillow constant.
        fill: The value of pixels that those bring in from outside the image: a number, one for each channel, or
            a dict of those by "image" and "mask". None means 0.
    """

    severity: Annotated[int, Field(ge=1, le=10), must_be("an int from 1 to 10")] = 3
    mixture_width: Annotated[int, Field(ge=1, le=32), must_be("an int from 1 to 32")] = 3
    chain_depth: Annotated[int, Field(le=32), must_be("an int from 1 to 32, or -1")] = -1
    alpha: Alpha = 1.0
    all_ops: bool = True
    interpolation: WarpInterpolation = "bilinear"
    fill: WarpFill = None

    @property
    def _edit_count(self) -> int:
        return 2 + self.mixture_width * (1 + (self.chain_depth if self.chain_depth > 0 else 3))

    @functools.cached_property
    def _table(self) -> _OpTable:
        space = _make_augmix_space(self.all_ops)
        return _make_table([(kind, amounts[: self.severity]) for kind, amounts in space.items()])

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        image_weight, chains_weight = draw_dirichlet(draws, self.alpha, 2)
        edits[0]["kind"], edits[0]["amount"] = Kind.FORK, image_weight
        edits[-1]["kind"] = Kind.JOIN
        chains = np.split(edits[1:-1], self.mixture_width)
        weights = draw_dirichlet(draws, self.alpha, len(chains))
        for (*rows, last), weight in zip(chains, weights, strict=True):
            depth = self.chain_depth if self.chain_depth > 0 else draws.integers(1, 4)
            for index, row in enumerate(rows):
                self._write_ops(row, _draw_op(self._table, draws), draws, height, width)
                row["kind"] *= index < depth
            last["kind"], last["amount"] = Kind.MIX, weight * chains_weight


class TimmRandAugment(Policy):
    """Apply timm's variant of RandAugment, as `timm.data.rand_augment_transform(config)` does.

    It takes grey or RGB uint8. To match timm's `create_transform`, pass its interpolation, and its mean times
    255 as the fill.

    Args:
        config: "rand", then any of these sections, joined by hyphens. `m9` is the magnitude, by default 10.
            `n2` is the number of operations, by default 2. `p0.5` is the probability of each, by default 0.5.
            `mstd0.5` is the standard deviation of the magnitude, or above 100 makes that uniform from 0 to `m`.
            `mmax10` caps the magnitude, by default at 10. `inc1` makes every operation stronger as the
            magnitude grows. `tweights` does too, and draws operations by timm's weights, without replacement.
        interpolation: The filter of rotations, shears and shifts: "nearest", "bilinear" or "bicubic", or an
            `InterpolationMode` or Pillow constant. "random" draws bilinear or bicubic for each operation.
        fill: The value of pixels that those bring in from outside the image: a number, one for each channel, or
            a dict of those by "image" and "mask". None means 0.
    """

    config: str = "rand-m9-mstd0.5-inc1"
    interpolation: Annotated[
        Any,
        BeforeValidator(_parse_timm_filter),
        WithJsonSchema({"enum": ["random", "nearest", "bilinear", "bicubic"]}),
        must_be('"nearest", "bilinear", "bicubic", a constant for one of them, or "random" for the last two'),
    ] = "random"
    fill: WarpFill = 128

    def _check(self) -> None:
        try:
            _parse_timm_config(self.config)
        except ValueError as error:
            raise ValueError(f"TimmRandAugment: config {self.config!r} is not valid: {error}") from None

    @functools.cached_property
    def _config(self) -> _TimmConfig:
        return _parse_timm_config(self.config)

    @property
    def _edit_count(self) -> int:
        return int(self._config.n)

    def _write(self, edits: Array, draws: Draws, height: Lengths, width: Lengths) -> None:
        increasing = bool(self._config.inc or self._config.tweights)
        for row, indices in zip(edits, self._draw_op_indices(draws), strict=True):
            level = self._draw_magnitudes(draws) / 10
            sign = np.where(draws.chance(0.5), 1.0, -1.0)
            by_kind = _compute_timm_amounts(level, sign, height, width, increasing)
            amounts = np.choose(indices, [by_kind.get(kind, 0.0) for kind in _TIMM_WEIGHTS])
            kinds = _TIMM_KINDS[indices] * draws.chance(self._config.p)
            self._write_ops(row, _OpTable(kinds, amounts), draws, height, width)

    def _draw_op_indices(self, draws: Draws) -> list[Array]:
        """Draw each image's operations, as one array of indices into `_TIMM_KINDS` for each of the `n` turns."""
        if not self._config.tweights:
            return [draws.integers(0, len(_TIMM_KINDS)) for _ in range(self._edit_count)]
        # Sorting exponential waiting times samples by weight, without replacement.
        waits = [-np.log1p(-draws.uniform()) / weight for weight in _TIMM_WEIGHTS.values()]
        return list(np.argsort(waits, axis=0, kind="stable")[: self._edit_count])

    def _draw_magnitudes(self, draws: Draws) -> Array:
        mean, deviation = self._config.m, self._config.mstd
        magnitudes = draws.uniform(0, mean) if deviation > 100 else mean + deviation * draws.normal()
        return np.asarray(magnitudes.clip(0, self._config.mmax or 10))


def _make_table(entries: Sequence[tuple[Kind, Array]]) -> _OpTable:
    """Return a table with a row for each amount of each operation."""
    kinds = [kind for kind, amounts in entries for _ in range(amounts.size)]
    return _OpTable(np.array(kinds, np.int64), np.concatenate([amounts.ravel() for _, amounts in entries]))


def _draw_op(table: _OpTable, draws: Draws) -> _OpTable:
    """Draw a row of the table for each image."""
    return table.select(draws.integers(0, len(table.kinds)))


@functools.lru_cache(maxsize=64)
def _make_randaugment_space(bins: int) -> _Space:
    """Return the operations and amounts of RandAugment, which AutoAugment uses too."""
    slides = _with_both_signs(np.linspace(0, 150 / 331, bins))
    return _make_space(bins, 0.3, 30, 0.9, (8, 4)) | {Kind.SLIDE_X: slides, Kind.SLIDE_Y: slides}


@functools.lru_cache(maxsize=64)
def _make_trivial_space(bins: int) -> _Space:
    """Return the operations and amounts of TrivialAugmentWide."""
    shifts = _with_both_signs(np.trunc(_linspace(0, 32, bins)))
    return _make_space(bins, 0.99, 135, 0.99, (8, 2)) | {Kind.SHIFT_X: shifts, Kind.SHIFT_Y: shifts}


def _make_augmix_space(with_blends: bool) -> _Space:
    """Return the operations and amounts of AugMix, with or without brightness, colour, contrast and sharpness."""
    slides = _with_both_signs(np.linspace(0, 1 / 3, 10))
    left_out = (Kind.NOTHING,) if with_blends else (Kind.NOTHING, *_BLENDS)
    space = _make_space(10, 0.3, 30, 0.9, (4, 0)) | {Kind.SLIDE_X: slides, Kind.SLIDE_Y: slides}
    return {kind: amounts for kind, amounts in space.items() if kind not in left_out}


def _make_space(bins: int, slope: float, degrees: float, blend: float, bits: tuple[int, int]) -> _Space:
    """Return the operations that all of torchvision's policies share.

    `slope`, `degrees` and `blend` are the strongest shear, rotation and change of a blend's factor from 1. `bits`
    are those that posterizing keeps, at its weakest and its strongest.
    """
    dropped = np.rint(np.arange(bins, dtype=np.float32) / np.float32((bins - 1) / (bits[0] - bits[1])))
    return {
        **dict.fromkeys((Kind.NOTHING, Kind.AUTOCONTRAST, Kind.EQUALIZE), _with_one_sign(np.zeros(bins))),
        **dict.fromkeys((Kind.SHEAR_X, Kind.SHEAR_Y), _with_both_signs(_linspace(0, slope, bins))),
        **dict.fromkeys(_BLENDS, 1 + _with_both_signs(_linspace(0, blend, bins))),
        Kind.ROTATE: _with_both_signs(_linspace(0, degrees, bins)),
        Kind.POSTERIZE: _with_one_sign(bits[0] - dropped.astype(np.float64)),
        Kind.SOLARIZE: _with_one_sign(_linspace(255, 0, bins)),
    }


def _linspace(start: float, end: float, bins: int) -> Array:
    """Space values as `torch.linspace` does: in float32, from both ends.

    Its rounding decides on which side of a whole number, such as 170, a threshold for solarizing falls.
    """
    first, last = np.float32(start), np.float32(end)
    step = float((last - first) / np.float32(bins - 1))
    indices = np.arange(bins)
    values = np.where(indices < bins // 2, first + step * indices, last - step * indices[::-1])
    return values.astype(np.float32).astype(np.float64)


def _with_both_signs(amounts: Array) -> Array:
    return np.stack([amounts, -amounts], axis=1)


def _with_one_sign(amounts: Array) -> Array:
    """Repeat each amount, so that an operation with no sign is drawn as often as one with two."""
    return np.stack([amounts, amounts], axis=1)


def _parse_timm_config(text: str) -> _TimmConfig:
    name, *sections = text.strip().lower().split("-")
    if name != "rand":
        raise ValueError('it must start with "rand", as "rand-m9-mstd0.5-inc1" does')
    values = {}
    for section in sections:
        if not (match := _TIMM_SECTION.fullmatch(section)):
            raise ValueError(
                f"{section!r} is none of the sections: m, n, mmax or inc with a whole number, "
                "p or mstd with a number, and tweights"
            )
        key, number = (group for group in match.groups() if group is not None)
        values[key] = float(number or 1)
    config = _TimmConfig(**values)
    max_count = len(_TIMM_KINDS) if config.tweights else _MAX_OPS
    if config.p > 1 or config.n > max_count:
        raise ValueError(f"p can be at most 1, and n at most {max_count}")
    return config


def _compute_timm_amounts(
    level: Array, sign: Array, height: Lengths, width: Lengths, increasing: bool
) -> dict[Kind, Array]:
    """Return each operation's amounts. `level` is a tenth of the magnitude, and if `increasing` all grow with it."""
    bits, threshold = np.floor(level * 4), np.minimum(np.floor(level * 256), 256)
    factor = np.maximum(1 + sign * (level * 0.9), 0.1) if increasing else level * 1.8 + 0.1
    return {
        **dict.fromkeys(_BLENDS, factor),
        **dict.fromkeys((Kind.SHEAR_X, Kind.SHEAR_Y), sign * (level * 0.3)),
        Kind.ROTATE: sign * (level * 30),
        Kind.SHIFT_X: sign * (level * 0.45) * width,
        Kind.SHIFT_Y: sign * (level * 0.45) * height,
        Kind.POSTERIZE: (4 - bits if increasing else bits).clip(0, 8),
        Kind.SOLARIZE: 256 - threshold if increasing else threshold,
        Kind.SOLARIZE_ADD: np.minimum(np.floor(level * 110), 128),
    }


# A line is one sub-policy of two operations. Each has a probability, and a magnitude bin if it takes one.
_AUTOAUGMENT_POLICIES = {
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
