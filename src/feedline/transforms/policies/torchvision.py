"""torchvision's augmentation policies: each image gets a few operations, drawn from a menu."""

import enum
import functools
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field

from feedline import kernels
from feedline.batch.deferred import take
from feedline.batch.draws import Draws
from feedline.core.spec import Array, Spec
from feedline.kernels.pixels.edits import EDIT, FILTERS, Kind
from feedline.steps.arguments import WarpInterpolation, fill_for, filter_of, meaning
from feedline.transforms.colour.program import FillColour, PixelOp, fill_of
from feedline.transforms.geometry.frame import Frame
from feedline.transforms.image import Lengths, colour, each
from feedline.transforms.mixing import Alpha, dirichlet
from feedline.transforms.policies import magnitudes
from feedline.transforms.policies.autoaugment_tables import POLICIES
from feedline.transforms.policies.magnitudes import Menu, menu_of

MOST_OPERATIONS = 100

Bins: TypeAlias = Annotated[int, Field(ge=2, le=1000), meaning("an int from 2 to 1000")]


class Policy(PixelOp):
    """Each subclass has these two arguments in the place where torchvision has them."""

    _takes_floats = False

    if TYPE_CHECKING:

        @property
        def interpolation(self) -> str: ...
        @property
        def fill(self) -> FillColour: ...

    def _require(self, spec: Spec) -> None:
        colour("fill", fill_for("image", self.fill) or 0, spec)

    def _move(self, frame: Frame, draws: Draws) -> None:
        """Its warps alone, for targets to follow."""
        edits = np.zeros((self._edit_count, len(draws)), EDIT)
        self._write(edits, draws, frame.height, frame.width)
        filter = "bilinear" if self.interpolation == "random" else filter_of(self.interpolation)
        for row in edits:
            frame.warp(list(row["matrix"].T), filter, self.fill, chosen=row["kind"] == Kind.WARP)

    def _put(self, edits: Array, chosen: Menu, draws: Draws, height: Lengths, width: Lengths) -> None:
        """Write one row of edits."""
        if self.interpolation == "random":
            filters: Lengths = draws.integers(FILTERS.index("bilinear"), FILTERS.index("bicubic") + 1)
        else:
            filters = FILTERS.index(self.interpolation)
        kernels.pixels.policies.write(
            edits, *chosen, each(filters), fill_of(fill_for("image", self.fill)), each(height), each(width)
        )


def _any_of(menu: Menu, draws: Draws) -> Menu:
    return menu.pick(draws.integers(0, len(menu.kinds)))


class RandAugment(Policy):
    """Apply `num_ops` of 14 operations, drawn with replacement, at one `magnitude` with random signs."""

    num_ops: Annotated[
        int, Field(ge=0, le=MOST_OPERATIONS), meaning(f"an int from 0 to {MOST_OPERATIONS}")
    ] = 2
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
        space = magnitudes.standard(self.num_magnitude_bins)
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
        return menu_of(list(magnitudes.wide(self.num_magnitude_bins).items()))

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

    @property
    def _edit_count(self) -> int:
        return 2

    @functools.cached_property
    def _menus(self) -> list[tuple[Menu, Array]]:
        """For the first operation and the second: each sub-policy's with either sign, and its chance."""
        space, menus = magnitudes.standard(10) | {Kind.INVERT: np.zeros((1, 2))}, []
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
        space = magnitudes.for_mixing(self.all_ops)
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
