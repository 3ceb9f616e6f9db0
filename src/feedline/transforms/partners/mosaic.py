"""YOLO's mosaic with its zoom and shift, as four resized crops that tile the result."""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from feedline.batch.annotations import Annotations
from feedline.batch.buffers import Buffers
from feedline.batch.column import Column
from feedline.batch.deferred import views_of
from feedline.batch.draws import Draws
from feedline.batch.framed import Framed
from feedline.core.spec import Array, ObjectsSpec, Spec, known_axes, known_shape, resized
from feedline.steps.arguments import BorderFill, Fraction, Side, meaning, range_of
from feedline.steps.value import TakesP
from feedline.transforms.geometry.base import RandomGeometric
from feedline.transforms.geometry.frame import Frame
from feedline.transforms.geometry.resizing import GREY
from feedline.transforms.image import as_hwc
from feedline.transforms.partners.base import Parties, Partnering

# What is drawn for a tile, along each axis. Places are in the result's pixels.
_LONGER_SIDE, _ANCHOR, _SHARE_BEFORE, _CANVAS_START, _CANVAS_STOP, _START, _STOP = range(7)
_IS_AFTER_CENTRE = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], bool)  # by tile and axis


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
            elif isinstance(tiles.values, Framed):
                joined[name] = _painted(tiles.values, owners, corners * scales[name], side, buffers)
            else:
                joined[name] = _pasted(tiles.loaded(buffers), owners, corners * scales[name], side, buffers)
        return joined


class MosaicTile(RandomGeometric):
    """A row's part of a mosaic. As a step of geometry it fuses with decoding, and targets follow it."""

    fill: Any

    def __repr__(self) -> str:
        return "its tile of the Mosaic"

    def _move(self, frame: Frame, draws: Draws) -> None:
        tiles = (np.empty((0, 7, 2)) if (chosen := draws._chosen) is None else chosen).transpose(1, 2, 0)
        own = np.array(np.broadcast_arrays(frame.height, frame.width, tiles[0, 0])[:2])
        size = np.rint(own * tiles[_LONGER_SIDE] / own.max(axis=0)).clip(1).astype(np.int64, order="C")
        origin = (tiles[_ANCHOR] - np.floor(tiles[_SHARE_BEFORE] * size)).astype(np.int64, order="C")
        low, high, start, stop = tiles[_CANVAS_START:].astype(np.int64, order="C")
        low, high, stop = (
            np.maximum(origin, low),
            np.minimum(origin + size, high),
            np.maximum(stop, start + 1),
        )
        margin = np.maximum(low - start, 0)
        frame.resize(size[0], size[1], "bilinear")
        frame.crop(*(low - origin), *(high - low))
        height, width = margin + np.maximum(high, stop) - low
        frame.pad(margin[0], margin[1], height, width, self.fill)
        frame.crop(*(start - low + margin), *(stop - start))


def _is_seen(tiles: Array) -> Array:
    return np.asarray((tiles[..., _START, :] < tiles[..., _STOP, :]).all(axis=-1))


def _pooled(tiles: Annotations, owners: Array, corners: Array, side: int) -> Annotations:
    shifts, sizes = np.tile(np.eye(3), (len(tiles), 1, 1)), np.full((len(tiles), 2), side)
    shifts[:, :2, 2] = corners[:, ::-1]
    firsts = np.flatnonzero(np.diff(owners, prepend=-1))
    return tiles.moved(shifts, sizes).pooled(firsts, sizes[firsts])


def _painted(tiles: Framed, owners: Array, corners: Array, side: int, buffers: Buffers) -> Column:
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
