"""Transforms that make one sample from several rows, such as `Mosaic` and `CopyPaste`."""

import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field

from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, image_sizes
from feedline.batch.context import BatchContext, Draws
from feedline.batch.lazy import RaggedImages, views_of
from feedline.batch.objects import AREA, VISIBLE, Annotations, Polygons, has_area, scale_areas
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, ObjectsSpec, Spec, known_axes, known_shape, resized
from feedline.ops.apply_moves import require_blendable
from feedline.ops.arguments import BorderFill, Fraction, Positive, Side, meaning, range_of
from feedline.ops.geometric import Geometric, RandomGeometric
from feedline.ops.image import as_hwc, require_image
from feedline.ops.mixing import dirichlet
from feedline.ops.moves import MoveBuilder
from feedline.ops.resizing import GREY
from feedline.ops.step import Example, KeyAllocator, Operation, Specs, Step
from feedline.ops.value import TakesP, name_of

# What is drawn for a tile, along each axis. Places are in the result's pixels.
_LONGER_SIDE, _ANCHOR, _SHARE_BEFORE, _CANVAS_START, _CANVAS_STOP, _START, _STOP = range(7)
_IS_AFTER_CENTRE = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], bool)  # by tile and axis


_HIDDEN = 1  # COCO's visibility of a keypoint that is labelled but covered


class Parties(NamedTuple):
    """The rows that a batch is made from. Those of one sample are neighbours, and its own comes first."""

    owners: Array
    """The sample that each is for."""
    firsts: Array
    """Each sample's own."""
    drawn: Array
    """What `Partnering._draw` gave for each."""


class Partnering(Operation):
    """A partner is a row of the same dataset, which has been through the steps before with draws of its own."""

    _looks_at_objects: ClassVar[bool] = False

    @property
    def random(self) -> bool:
        return True

    def __call__(self, *inputs: Any, seed: int | None = None) -> Any:
        raise ValueError(f"{self!r} takes partners from a Dataset. Give it to map")

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        if keys.whole_batch or keys.column is None:
            raise ValueError(f"{self!r} takes partners from a Dataset. Give it to map")
        return [PartnerStep(keys.allocate(self, name_of(self)), self)]

    @property
    def _first(self) -> Geometric | None:
        """A last step for every row, which finds what was drawn for it in `Draws._chosen`."""
        return None

    @abstractmethod
    def _specs(self, specs: Mapping[str, Spec], scales: Mapping[str, int]) -> dict[str, Spec]:
        """Of the image and its targets, which are so many times its size. A `DataError` if it cannot take them."""

    @abstractmethod
    def _draw(self, draws: Draws) -> tuple[Array, Array]:
        """By sample and seat, of which the first is its own: whether that is taken, and the parameters for it."""

    @abstractmethod
    def _joined(
        self, columns: Mapping[str, Column], scales: Mapping[str, int], parties: Parties, buffers: Buffers
    ) -> dict[str, Column]:
        """A row for each sample, from the image and targets of its party. A `RowError` counts samples."""


@dataclass(frozen=True)
class PartnerStep(Step):
    """It marks a place among the steps, where `map` wraps the pipeline in a source. So it never runs."""

    op: Partnering

    @property
    def random(self) -> bool:
        return True

    def explain(self) -> list[str]:
        return [f"with partners: {self.op!r}"]

    def infer(self, inputs: Specs, example: Example) -> Self:
        return replace(self, inputs=inputs, outputs=inputs)

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        raise RuntimeError(f"{self.id.title} was run with no partners. Please report this")


class Mosaic(Partnering, TakesP):
    """The image and three partners, which meet at a random point, zoomed and shifted into `size` x `size`.

    Args:
        size: The side of the result, and the longer side of each image before the zoom.
        scale: The range of the zoom.
        translate: The most that the whole is shifted, as a share of `size`.
        fill: The colour where there is no image.
        prob: Other samples are their image alone, zoomed and shifted in the same way.
    """

    size: Annotated[Side, meaning("an int above 0")]
    scale: Annotated[
        Sequence[Annotated[float, Field(ge=0.01, le=10)]],
        *range_of(2),
        meaning("(least, most), both from 0.01 to 10"),
    ] = (0.5, 1.5)
    translate: Fraction = 0.1
    fill: BorderFill = GREY
    prob: Fraction = 1.0

    @functools.cached_property
    def _first(self) -> "MosaicTile":
        return MosaicTile(self.fill)

    def _specs(self, specs: Mapping[str, Spec], scales: Mapping[str, int]) -> dict[str, Spec]:
        return {
            name: spec if isinstance(spec, ObjectsSpec) else resized(spec, *[self.size * scales[name]] * 2)
            for name, spec in specs.items()
        }

    def _draw(self, draws: Draws) -> tuple[Array, Array]:
        size, is_mosaic = self.size, draws.chance(self.prob)[:, None, None]
        side = size * draws.uniform(*self.scale)[:, None, None]
        # YOLO's canvas is twice that side. Its middle is shifted, and the images meet in its middle half.
        middle, meeting = (
            np.stack([draws.uniform(-most, most) for _ in "yx"], axis=1)[:, None]
            for most in (self.translate, 0.5)
        )
        middle = size * (0.5 + middle)
        anchor = np.rint(middle + side * meeting * is_mosaic)
        cut, is_after = anchor.clip(0, size), _IS_AFTER_CENTRE & is_mosaic
        tiles = np.empty((len(draws), 4, 7, 2))
        tiles[:, :, _LONGER_SIDE], tiles[:, :, _ANCHOR] = side, anchor
        tiles[:, :, _SHARE_BEFORE] = np.where(is_mosaic, ~is_after, 0.5)
        tiles[:, :, _CANVAS_START] = np.minimum(np.rint(middle - side), anchor - 1)
        tiles[:, :, _CANVAS_STOP] = np.maximum(np.rint(middle + side), anchor + 1)
        tiles[:, :, _START], tiles[:, :, _STOP] = cut * is_after, np.where(is_mosaic & ~is_after, cut, size)
        taken = _is_seen(tiles) & is_mosaic[:, 0]
        taken[:, 0] = True
        return taken, tiles

    def _joined(
        self, columns: Mapping[str, Column], scales: Mapping[str, int], parties: Parties, buffers: Buffers
    ) -> dict[str, Column]:
        seen, joined = np.flatnonzero(_is_seen(parties.drawn)), {}
        owners, corners = parties.owners[seen], parties.drawn[seen, _START].astype(np.int64)
        for name, column in columns.items():
            tiles, side = column if len(seen) == len(column) else column.take(seen), self.size * scales[name]
            if isinstance(tiles.values, Annotations):
                joined[name] = Column(_pooled(tiles.values, owners, corners, side))
            elif isinstance(tiles.values, RaggedImages):
                joined[name] = _painted(tiles.values, owners, corners * scales[name], side, buffers)
            else:
                joined[name] = _pasted(tiles.load(buffers), owners, corners * scales[name], side, buffers)
        return joined


class MosaicTile(RandomGeometric):
    """A row's part of a mosaic. As a step of geometry it fuses with decoding, and targets follow it."""

    fill: Any

    def __repr__(self) -> str:
        return "its tile of the Mosaic"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        tiles = (np.empty((0, 7, 2)) if (chosen := draws._chosen) is None else chosen).transpose(1, 2, 0)
        own = np.array(np.broadcast_arrays(builder.height, builder.width, tiles[0, 0])[:2])
        size = np.rint(own * tiles[_LONGER_SIDE] / own.max(axis=0)).clip(1).astype(np.int64, order="C")
        origin = (tiles[_ANCHOR] - np.floor(tiles[_SHARE_BEFORE] * size)).astype(np.int64, order="C")
        low, high, start, stop = tiles[_CANVAS_START:].astype(np.int64, order="C")
        low, high, stop = (
            np.maximum(origin, low),
            np.minimum(origin + size, high),
            np.maximum(stop, start + 1),
        )
        margin = np.maximum(low - start, 0)
        builder.resize(size[0], size[1], "bilinear")
        builder.crop(*(low - origin), *(high - low))
        height, width = margin + np.maximum(high, stop) - low
        builder.pad(margin[0], margin[1], height, width, self.fill)
        builder.crop(*(start - low + margin), *(stop - start))


def _is_seen(tiles: Array) -> Array:
    return np.asarray((tiles[..., _START, :] < tiles[..., _STOP, :]).all(axis=-1))


def _pooled(tiles: Annotations, owners: Array, corners: Array, side: int) -> Annotations:
    shifts, sizes = np.tile(np.eye(3), (len(tiles), 1, 1)), np.full((len(tiles), 2), side)
    shifts[:, :2, 2] = corners[:, ::-1]
    firsts = np.flatnonzero(np.diff(owners, prepend=-1))
    return tiles.moved(shifts, sizes).pooled(firsts, sizes[firsts])


def _painted(tiles: RaggedImages, owners: Array, corners: Array, side: int, buffers: Buffers) -> Column:
    """In planes, as the next kernel likes them."""
    out = buffers.empty((int(owners[-1]) + 1, tiles.views.channels, side, side), np.uint8).transpose(
        0, 2, 3, 1
    )
    targets = views_of(out)[owners]
    targets.table["address"] += corners[:, 0] * side + corners[:, 1]
    targets.table["height"], targets.table["width"] = np.minimum(tiles.sizes, side - corners).T
    tiles.paste(targets)
    return Column(out if tiles.spec.layout else out[..., 0], tiles.spec.layout, owned=True)


def _pasted(tiles: Column, owners: Array, corners: Array, side: int, buffers: Buffers) -> Column:
    spec, values = resized(tiles.spec(), side, side), tiles.values
    assert isinstance(values, list | np.ndarray)
    out = buffers.empty((int(owners[-1]) + 1, *known_shape(spec)), spec.dtype)
    for row, (owner, (top, left)) in enumerate(zip(owners.tolist(), corners.tolist(), strict=True)):
        height, width, _ = known_axes(tiles.spec(row))
        as_hwc(out, spec)[owner, top : top + height, left : left + width] = as_hwc(values[row][None], spec)[0]
    return Column(out, spec.layout, owned=True)


class Blend(Partnering, TakesP):
    """With probability `prob`, the weighted sum with a partner of the same size, and the objects of both.

    The weight is from Beta(alpha, alpha). It is what detectors call MixUp.
    """

    alpha: Annotated[Positive, meaning("a number above 0")] = 32.0
    prob: Fraction = 1.0

    def _specs(self, specs: Mapping[str, Spec], scales: Mapping[str, int]) -> dict[str, Spec]:
        require_image(specs["image"])
        require_blendable(specs["image"], "Cast it")
        for name in (
            name for name, spec in specs.items() if name != "image" and not isinstance(spec, ObjectsSpec)
        ):
            raise DataError(
                f"the target {name!r} cannot follow it, as a pixel would show two things. Drop it with keep"
            )
        return dict(specs)

    def _draw(self, draws: Draws) -> tuple[Array, Array]:
        return _seats(draws, self.prob), dirichlet(draws, self.alpha, 2).T

    def _joined(
        self, columns: Mapping[str, Column], scales: Mapping[str, int], parties: Parties, buffers: Buffers
    ) -> dict[str, Column]:
        sizes = image_sizes(next(iter(columns.values())))
        for row in np.flatnonzero((sizes != sizes[parties.firsts[parties.owners]]).any(axis=1)).tolist():
            own, other = ("x".join(map(str, each)) for each in sizes[row - 1 : row + 1])
            problem = (
                f"it is {own}, but its partner is {other}. Give them one size first, as with T.Letterbox"
            )
            raise RowError(int(parties.owners[row]), problem)
        return {
            name: Column(each.values.pooled(parties.firsts, sizes[parties.firsts]))
            if isinstance(each.values, Annotations)
            else self._blended(each, parties, buffers)
            for name, each in columns.items()
        }

    def _blended(self, column: Column, parties: Parties, buffers: Buffers) -> Column:
        rows: Any = column.load(buffers).values
        images = [rows[first] for first in parties.firsts.tolist()]
        for row in _partners(parties).tolist():
            own, weight = rows[row - 1], np.result_type(rows[row].dtype, np.float32).type(parties.drawn[row])
            mixed = own * (1 - weight) + rows[row] * weight
            images[parties.owners[row]] = (np.rint(mixed) if own.dtype.kind in "iu" else mixed).astype(
                own.dtype
            )
        return Column(images, column.layout)


class CopyPaste(Partnering, TakesP):
    """With probability `prob`, paste in each of a partner's objects by the toss of a coin, and at least one.

    They keep their places. They are cut from the masks that they cover, whose boxes shrink to what is left.
    """

    prob: Fraction = 0.5

    _looks_at_objects = True

    def _specs(self, specs: Mapping[str, Spec], scales: Mapping[str, int]) -> dict[str, Spec]:
        require_image(specs["image"])
        if [("masks" in spec.fields) for spec in specs.values() if isinstance(spec, ObjectsSpec)] != [True]:
            raise DataError("it needs one column of objects, with masks. Give the source masks=True")
        for name in (name for name in specs if scales[name] > 1):
            raise DataError(
                f"the target {name!r} is larger than the image, so it cannot follow. Drop it with keep"
            )
        return dict(specs)

    def _draw(self, draws: Draws) -> tuple[Array, Array]:
        return _seats(draws, self.prob), draws.integers(0, 2**53)[:, None].repeat(2, axis=1)

    def _joined(
        self, columns: Mapping[str, Column], scales: Mapping[str, int], parties: Parties, buffers: Buffers
    ) -> dict[str, Column]:
        name, objects = next(
            (name, each.values) for name, each in columns.items() if isinstance(each.values, Annotations)
        )
        assert isinstance(objects, Annotations)
        sizes = objects.sizes[parties.firsts]
        objects = objects.moved(np.tile(np.eye(3), (len(objects), 1, 1)), sizes[parties.owners])
        rows = [objects.take(np.array([row])) for row in range(len(objects))]
        covers = {}
        for row in _partners(parties).tolist():
            coins = Draws(int(parties.drawn[row]), np.arange(len(rows[row].boxes))).uniform()
            coins[_is_blank(rows[row])] = np.inf
            rows[row] = rows[row].keep(coins <= max(coins.min(initial=1), 0.5))
            covers[row] = rows[row].as_dicts(buffers)[0]["masks"].any(axis=0)
            rows[row - 1] = _uncovered(rows[row - 1], covers[row], buffers)
        pooled = Column(Annotations.concatenated(rows).pooled(parties.firsts, sizes))
        return {
            key: pooled if key == name else _overlaid(each.load(buffers), covers, parties)
            for key, each in columns.items()
        }


def _seats(draws: Draws, prob: float) -> Array:
    return np.column_stack([np.ones(len(draws), bool), draws.chance(prob)])


def _partners(parties: Parties) -> Array:
    return np.flatnonzero(np.diff(parties.owners) == 0) + 1


def _is_blank(objects: Annotations) -> Array:
    """A crop may leave a corner of the box, and no pixel to paste."""
    assert objects.polygons is not None
    return np.asarray(objects.polygons.traced(objects.sizes[objects.owners]).measured()[0] == 0)


def _uncovered(objects: Annotations, cover: Array, buffers: Buffers) -> Annotations:
    """Of one image, without the pixels of `cover`."""
    assert objects.polygons is not None
    masks = objects.as_dicts(buffers)[0]["masks"].view(bool)
    cut = np.flatnonzero([(mask & cover).any() for mask in masks])
    rest = Polygons.of_pixels(masks[number] & ~cover for number in cut)
    fields = {
        name: objects.fields[name].copy()
        for name in ("boxes", VISIBLE, "keypoints")
        if name in objects.fields
    }
    before, after = objects.boxes[cut], rest.traced(objects.sizes.repeat(len(cut), axis=0)).measured()[1]
    fields["boxes"][cut] = after
    fields[VISIBLE][cut] *= np.minimum(_areas(after) / _areas(before), 1)
    if has_area(objects):
        shares = np.ones(len(masks))
        shares[cut] = [
            np.count_nonzero(masks[number] & ~cover) / np.count_nonzero(masks[number]) for number in cut
        ]
        fields[AREA] = scale_areas(objects.fields[AREA], shares)
    if (points := fields.get("keypoints")) is not None:
        x, y = (points[..., axis].astype(np.int64).clip(0, cover.shape[1 - axis] - 1) for axis in (0, 1))
        points[cover[y, x] & (points[..., 2] > _HIDDEN), 2] = _HIDDEN
    order = np.arange(len(masks))
    order[cut] = len(masks) + np.arange(len(cut))
    outlines = Polygons.concatenated([objects.polygons, rest]).take(order)
    return replace(objects.with_fields(fields), polygons=outlines).keep(fields[VISIBLE] > 0)


def _areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))


def _overlaid(column: Column, covers: Mapping[int, Array], parties: Parties) -> Column:
    rows: Any = column.values
    images = [rows[first].copy() for first in parties.firsts.tolist()]
    for row, cover in covers.items():
        own, other = (
            as_hwc(each[None], column.spec())[0] for each in (images[parties.owners[row]], rows[row])
        )
        y, x = np.nonzero(cover[: other.shape[0], : other.shape[1]])
        own[y, x] = other[y, x]
    return Column(images, column.layout, owned=True)
