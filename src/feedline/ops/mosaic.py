"""Transforms that make one sample from several rows of a Dataset: `Mosaic`, `Blend` and `CopyPaste`.

A sample and the extra samples that are mixed into it form a mix group. A group has a fixed number of slots. The
first holds the sample itself, and any other may be empty.
"""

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
from feedline.batch.lazy import RaggedImages, view_batch
from feedline.batch.objects import AREA, VISIBLE, Annotations, Polygons, has_area, scale_areas
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, ObjectsSpec, Spec, known_axes, known_shape, resize_spec
from feedline.ops.apply_moves import require_blendable
from feedline.ops.arguments import BorderFill, Fraction, Positive, Side, constrain_ranges, must_be
from feedline.ops.geometric import Geometric, RandomGeometric
from feedline.ops.image import as_hwc, require_image
from feedline.ops.mixing import draw_dirichlet
from feedline.ops.moves import MoveBuilder
from feedline.ops.resizing import YOLO_GREY
from feedline.ops.step import Example, KeyAllocator, Operation, Specs, Step
from feedline.ops.value import TakesP, get_op_name

# A mosaic tile's parameters, each as (y, x). Coordinates are in the pixels of the result.
#   _LONGER_SIDE                    the length to which the image's longer side is resized
#   _ANCHOR, _FRACTION_BEFORE       a point, and the fraction of the image that lies before it
#   _CANVAS_START, _CANVAS_STOP     the extent of YOLO's canvas, which cuts the image off
#   _START, _STOP                   the part of the result that the tile fills
_LONGER_SIDE, _ANCHOR, _FRACTION_BEFORE, _CANVAS_START, _CANVAS_STOP, _START, _STOP = range(7)
_IS_AFTER_CENTER = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], bool)  # by tile and axis

_OCCLUDED = 1  # COCO's visibility of a keypoint that is labelled but covered


class MixGroups(NamedTuple):
    """The mix groups of a batch, as one run of rows. A group's rows are adjacent, with the sample's own first."""

    owners: Array
    """For each row, the index of the sample that it is mixed into."""
    own_rows: Array
    """For each sample, the index of its own row."""
    params: Array
    """For each row, the parameters that `MixGroupOp._draw_params` gave its slot."""


class MixGroupOp(Operation):
    """A transform that mixes extra samples into each sample.

    An extra sample is a row of the same dataset, which has been through the earlier steps with draws of its
    own.
    """

    _needs_objects: ClassVar[bool] = False
    """Whether it needs the objects to make the image, even if they are not delivered."""

    @property
    def random(self) -> bool:
        return True

    def __call__(self, *inputs: Any, seed: int | None = None) -> Any:
        raise ValueError(f"{self!r} takes partners from a Dataset. Give it to map")

    def _bind(self, keys: KeyAllocator) -> Sequence[Step]:
        if keys.whole_batch or keys.column is None:
            raise ValueError(f"{self!r} takes partners from a Dataset. Give it to map")
        return [MixGroupStep(keys.allocate(self, get_op_name(self)), self)]

    @property
    def _row_op(self) -> Geometric | None:
        """A transform to run on every row before they are combined. `Draws._chosen` gives it each row's parameters."""
        return None

    @abstractmethod
    def _infer_specs(self, specs: Mapping[str, Spec], scales: Mapping[str, int]) -> dict[str, Spec]:
        """Return the output specs of the image and its targets, or raise `DataError` if it cannot take them.

        `scales` says how many times the image's size each column is.
        """

    @abstractmethod
    def _draw_params(self, draws: Draws) -> tuple[Array, Array]:
        """Return whether each slot is filled, and its parameters. Both have the leading axes (samples, slots)."""

    @abstractmethod
    def _combine(
        self, columns: Mapping[str, Column], scales: Mapping[str, int], groups: MixGroups, buffers: Buffers
    ) -> dict[str, Column]:
        """Combine the rows of each mix group into one, for the image and its targets.

        A `RowError` gives the index of the sample, not of the row.
        """


@dataclass(frozen=True)
class MixGroupStep(Step):
    """A marker among the steps, at which `map` wraps the pipeline in a source of mix groups. It never runs."""

    op: MixGroupOp

    @property
    def random(self) -> bool:
        return True

    def explain(self) -> list[str]:
        return [f"with partners: {self.op!r}"]

    def infer(self, inputs: Specs, example: Example) -> Self:
        return replace(self, inputs=inputs, outputs=inputs)

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        raise RuntimeError(f"{self.id.title} was run with no partners. Please report this")


class Mosaic(MixGroupOp, TakesP):
    """Combine the image with three extra samples in a 2 x 2 mosaic, with YOLO's random zoom and shift.

    The four images meet at a random point, and their targets follow them. It works only in `Dataset.map`. Extra
    samples are random rows of the same Dataset that have been through the earlier steps, so call `select` and
    `split` first.

    Args:
        size: The side of the square result, in pixels. It is also each image's longer side before the zoom.
        scale: The (min, max) of the zoom factor, from 0.01 to 10.
        translate: The largest shift of the mosaic along each axis, as a fraction of `size`. From 0 to 1.
        fill: The value where there is no image: a number, one for each channel, or a dict of those by "image"
            and "mask". The default is YOLO's grey, which is scaled as for `Letterbox`.
        prob: The probability of a mosaic, from 0 to 1. Other images are zoomed and shifted alone. Also spelled
            `p`.
    """

    size: Annotated[Side, must_be("an int above 0")]
    scale: Annotated[
        Sequence[Annotated[float, Field(ge=0.01, le=10)]],
        *constrain_ranges(2),
        must_be("(least, most), both from 0.01 to 10"),
    ] = (0.5, 1.5)
    translate: Fraction = 0.1
    fill: BorderFill = YOLO_GREY
    prob: Fraction = 1.0

    @functools.cached_property
    def _row_op(self) -> "MosaicTile":
        return MosaicTile(self.fill)

    def _infer_specs(self, specs: Mapping[str, Spec], scales: Mapping[str, int]) -> dict[str, Spec]:
        return {
            name: spec
            if isinstance(spec, ObjectsSpec)
            else resize_spec(spec, *[self.size * scales[name]] * 2)
            for name, spec in specs.items()
        }

    def _draw_params(self, draws: Draws) -> tuple[Array, Array]:
        size = self.size
        is_mosaic = draws.chance(self.prob)[:, None, None]
        side = size * draws.uniform(*self.scale)[:, None, None]
        # YOLO's canvas is twice that side. Its centre is shifted, and the images meet in its middle half.
        shift, meeting = (
            np.stack([draws.uniform(-limit, limit) for _ in "yx"], axis=1)[:, None]
            for limit in (self.translate, 0.5)
        )
        center = size * (0.5 + shift)
        anchor = np.rint(center + side * meeting * is_mosaic)
        seam = anchor.clip(0, size)
        is_after = _IS_AFTER_CENTER & is_mosaic
        tiles = np.empty((len(draws), 4, 7, 2))
        tiles[:, :, _LONGER_SIDE] = side
        tiles[:, :, _ANCHOR] = anchor
        tiles[:, :, _FRACTION_BEFORE] = np.where(is_mosaic, ~is_after, 0.5)
        tiles[:, :, _CANVAS_START] = np.minimum(np.rint(center - side), anchor - 1)
        tiles[:, :, _CANVAS_STOP] = np.maximum(np.rint(center + side), anchor + 1)
        tiles[:, :, _START] = seam * is_after
        tiles[:, :, _STOP] = np.where(is_mosaic & ~is_after, seam, size)
        is_filled = _is_visible(tiles) & is_mosaic[:, 0]
        is_filled[:, 0] = True
        return is_filled, tiles

    def _combine(
        self, columns: Mapping[str, Column], scales: Mapping[str, int], groups: MixGroups, buffers: Buffers
    ) -> dict[str, Column]:
        visible = np.flatnonzero(_is_visible(groups.params))
        owners, corners = groups.owners[visible], groups.params[visible, _START].astype(np.int64)
        mosaics = {}
        for name, column in columns.items():
            tiles = column if len(visible) == len(column) else column.take(visible)
            side, offsets = self.size * scales[name], corners * scales[name]
            if isinstance(tiles.values, Annotations):
                mosaics[name] = Column(_merge_tile_objects(tiles.values, owners, corners, side))
            elif isinstance(tiles.values, RaggedImages):
                mosaics[name] = _render_tiles(tiles.values, owners, offsets, side, buffers)
            else:
                mosaics[name] = _paste_tiles(tiles.load(buffers), owners, offsets, side, buffers)
        return mosaics


class MosaicTile(RandomGeometric):
    """Resize, crop and pad one row into its part of a mosaic.

    Being a geometric transform, it fuses with decoding, and targets follow it.
    """

    fill: Any

    def __repr__(self) -> str:
        return "its tile of the Mosaic"

    def _move(self, builder: MoveBuilder, draws: Draws) -> None:
        params = draws._chosen
        tiles = (np.empty((0, 7, 2)) if params is None else params).transpose(1, 2, 0)
        old_size = np.array(np.broadcast_arrays(builder.height, builder.width, tiles[0, 0])[:2])
        scaled = old_size * tiles[_LONGER_SIDE] / old_size.max(axis=0)
        size = np.rint(scaled).clip(1).astype(np.int64, order="C")
        origin = (tiles[_ANCHOR] - np.floor(tiles[_FRACTION_BEFORE] * size)).astype(np.int64, order="C")
        low, high, start, stop = tiles[_CANVAS_START:].astype(np.int64, order="C")
        # The image shows from `low` to `high` in the result, and is padded or cropped to `start` and `stop`.
        low, high = np.maximum(origin, low), np.minimum(origin + size, high)
        stop = np.maximum(stop, start + 1)
        margin = np.maximum(low - start, 0)
        builder.resize(size[0], size[1], "bilinear")
        builder.crop(*(low - origin), *(high - low))
        height, width = margin + np.maximum(high, stop) - low
        builder.pad(margin[0], margin[1], height, width, self.fill)
        builder.crop(*(start - low + margin), *(stop - start))


class Blend(MixGroupOp, TakesP):
    """Blend the image with an extra sample of the same size, and keep the objects of both: detectors' MixUp.

    Objects are the only targets that can follow it. It works only in `Dataset.map`. Extra samples are random
    rows of the same Dataset that have been through the earlier steps, so call `select` and `split` first.

    Args:
        alpha: The extra sample's weight is drawn from Beta(alpha, alpha). Above 0. Large values keep it near a
            half.
        prob: The probability of blending, from 0 to 1. Also spelled `p`.
    """

    alpha: Annotated[Positive, must_be("a number above 0")] = 32.0
    prob: Fraction = 1.0

    def _infer_specs(self, specs: Mapping[str, Spec], scales: Mapping[str, int]) -> dict[str, Spec]:
        require_image(specs["image"])
        require_blendable(specs["image"], "Cast it")
        for name, spec in specs.items():
            if name != "image" and not isinstance(spec, ObjectsSpec):
                raise DataError(
                    f"the target {name!r} cannot follow it, as a pixel would show two things. Drop it with keep"
                )
        return dict(specs)

    def _draw_params(self, draws: Draws) -> tuple[Array, Array]:
        return _draw_slots(draws, self.prob), draw_dirichlet(draws, self.alpha, 2).T

    def _combine(
        self, columns: Mapping[str, Column], scales: Mapping[str, int], groups: MixGroups, buffers: Buffers
    ) -> dict[str, Column]:
        sizes = image_sizes(next(iter(columns.values())))
        mismatched = (sizes != sizes[groups.own_rows[groups.owners]]).any(axis=1)
        if mismatched.any():
            row = int(mismatched.argmax())
            own, extra = ("x".join(map(str, size)) for size in sizes[row - 1 : row + 1])
            raise RowError(
                int(groups.owners[row]),
                f"it is {own}, but its partner is {extra}. Give them one size first, as with T.Letterbox",
            )
        return {
            name: Column(column.values.merge_rows(groups.own_rows, sizes[groups.own_rows]))
            if isinstance(column.values, Annotations)
            else self._blend_images(column, groups, buffers)
            for name, column in columns.items()
        }

    def _blend_images(self, column: Column, groups: MixGroups, buffers: Buffers) -> Column:
        rows: Any = column.load(buffers).values
        images = [rows[first] for first in groups.own_rows.tolist()]
        for row in _find_extra_rows(groups).tolist():
            image, extra = rows[row - 1], rows[row]
            weight = np.result_type(extra.dtype, np.float32).type(groups.params[row])
            mixed = image * (1 - weight) + extra * weight
            if image.dtype.kind in "iu":
                mixed = np.rint(mixed)
            images[groups.owners[row]] = mixed.astype(image.dtype)
        return Column(images, column.layout)


class CopyPaste(MixGroupOp, TakesP):
    """Paste some objects from an extra sample into the image, at the positions that they had there.

    Each object is pasted with probability 0.5, and at least one is. The masks that they cover lose those
    pixels, and their boxes shrink to what is left. It needs objects with masks, and works only in
    `Dataset.map`. Extra samples are random rows of the same Dataset that have been through the earlier steps,
    so call `select` and `split` first.

    Args:
        prob: The probability that a sample has anything pasted in, from 0 to 1. Also spelled `p`.
    """

    prob: Fraction = 0.5

    _needs_objects = True

    def _infer_specs(self, specs: Mapping[str, Spec], scales: Mapping[str, int]) -> dict[str, Spec]:
        require_image(specs["image"])
        object_specs = [spec for spec in specs.values() if isinstance(spec, ObjectsSpec)]
        if len(object_specs) != 1 or "masks" not in object_specs[0].fields:
            raise DataError("it needs one column of objects, with masks. Give the source masks=True")
        for name in specs:
            if scales[name] > 1:
                raise DataError(
                    f"the target {name!r} is larger than the image, so it cannot follow. Drop it with keep"
                )
        return dict(specs)

    def _draw_params(self, draws: Draws) -> tuple[Array, Array]:
        is_filled = _draw_slots(draws, self.prob)
        seeds = draws.integers(0, 2**53)  # for choosing among the objects, once their number is known
        return is_filled, seeds[:, None].repeat(2, axis=1)

    def _combine(
        self, columns: Mapping[str, Column], scales: Mapping[str, int], groups: MixGroups, buffers: Buffers
    ) -> dict[str, Column]:
        name, objects = next(
            (name, column.values)
            for name, column in columns.items()
            if isinstance(column.values, Annotations)
        )
        assert isinstance(objects, Annotations)
        sizes = objects.sizes[groups.own_rows]
        # Clip each extra sample's objects to the image that they are pasted into.
        objects = objects.transform(np.tile(np.eye(3), (len(objects), 1, 1)), sizes[groups.owners])
        row_objects = [objects.take(np.array([row])) for row in range(len(objects))]
        covers = {}
        for row in _find_extra_rows(groups).tolist():
            coins = Draws(int(groups.params[row]), np.arange(len(row_objects[row].boxes))).uniform()
            coins[_has_empty_mask(row_objects[row])] = np.inf
            # Keep those that win their toss, or else the one that came closest.
            row_objects[row] = row_objects[row].keep(coins <= max(coins.min(initial=1), 0.5))
            covers[row] = row_objects[row].to_dicts(buffers)[0]["masks"].any(axis=0)
            row_objects[row - 1] = _occlude(row_objects[row - 1], covers[row], buffers)
        merged = Column(Annotations.concat(row_objects).merge_rows(groups.own_rows, sizes))
        return {
            key: merged if key == name else _paste_pixels(column.load(buffers), covers, groups)
            for key, column in columns.items()
        }


def _is_visible(tiles: Array) -> Array:
    """Whether each tile fills any pixel of the result."""
    return np.asarray((tiles[..., _START, :] < tiles[..., _STOP, :]).all(axis=-1))


def _merge_tile_objects(tiles: Annotations, owners: Array, corners: Array, side: int) -> Annotations:
    """Shift each tile's objects to its top left corner in the mosaic, and merge those of each sample."""
    sizes = np.full((len(tiles), 2), side)
    shifts = np.tile(np.eye(3), (len(tiles), 1, 1))
    shifts[:, :2, 2] = corners[:, ::-1]
    firsts = np.flatnonzero(np.diff(owners, prepend=-1))
    return tiles.transform(shifts, sizes).merge_rows(firsts, sizes[firsts])


def _render_tiles(tiles: RaggedImages, owners: Array, corners: Array, side: int, buffers: Buffers) -> Column:
    """Write uint8 tiles straight into their mosaics, which are stored as planes to suit the next kernel."""
    planes = buffers.empty((int(owners[-1]) + 1, tiles.views.channels, side, side), np.uint8)
    out = planes.transpose(0, 2, 3, 1)
    targets = view_batch(out)[owners]
    targets.table["address"] += corners[:, 0] * side + corners[:, 1]
    targets.table["height"], targets.table["width"] = np.minimum(tiles.sizes, side - corners).T
    tiles.paste(targets)
    return Column(out if tiles.spec.layout else out[..., 0], tiles.spec.layout, owned=True)


def _paste_tiles(tiles: Column, owners: Array, corners: Array, side: int, buffers: Buffers) -> Column:
    """Copy loaded tiles of any dtype into their mosaics."""
    spec, values = resize_spec(tiles.spec(), side, side), tiles.values
    assert isinstance(values, list | np.ndarray)
    out = buffers.empty((int(owners[-1]) + 1, *known_shape(spec)), spec.dtype)
    for row, (owner, (top, left)) in enumerate(zip(owners.tolist(), corners.tolist(), strict=True)):
        height, width, _ = known_axes(tiles.spec(row))
        as_hwc(out, spec)[owner, top : top + height, left : left + width] = as_hwc(values[row][None], spec)[0]
    return Column(out, spec.layout, owned=True)


def _draw_slots(draws: Draws, prob: float) -> Array:
    """Draw which of two slots are filled: always the sample's own, and the extra one with probability `prob`."""
    return np.column_stack([np.ones(len(draws), bool), draws.chance(prob)])


def _find_extra_rows(groups: MixGroups) -> Array:
    """Return the indices of the rows that are extra samples."""
    return np.flatnonzero(np.diff(groups.owners) == 0) + 1


def _has_empty_mask(objects: Annotations) -> Array:
    """Whether each object has no pixel to paste, as when a crop has left only a corner of its box."""
    assert objects.polygons is not None
    return np.asarray(objects.polygons.rasterize(objects.sizes[objects.owners]).measure()[0] == 0)


def _occlude(objects: Annotations, cover: Array, buffers: Buffers) -> Annotations:
    """Remove the pixels of `cover` from one image's objects, and update their boxes, areas and keypoints."""
    assert objects.polygons is not None
    masks = objects.to_dicts(buffers)[0]["masks"].view(bool)
    covered = np.flatnonzero([(mask & cover).any() for mask in masks])
    remains = Polygons.from_masks(masks[index] & ~cover for index in covered)
    fields = {
        name: objects.fields[name].copy()
        for name in ("boxes", VISIBLE, "keypoints")
        if name in objects.fields
    }
    before = objects.boxes[covered]
    after = remains.rasterize(objects.sizes.repeat(len(covered), axis=0)).measure()[1]
    fields["boxes"][covered] = after
    fields[VISIBLE][covered] *= np.minimum(_compute_box_areas(after) / _compute_box_areas(before), 1)
    if has_area(objects):
        fractions = np.ones(len(masks))
        fractions[covered] = [
            np.count_nonzero(masks[index] & ~cover) / np.count_nonzero(masks[index]) for index in covered
        ]
        fields[AREA] = scale_areas(objects.fields[AREA], fractions)
    if (points := fields.get("keypoints")) is not None:
        x, y = (points[..., axis].astype(np.int64).clip(0, cover.shape[1 - axis] - 1) for axis in (0, 1))
        points[cover[y, x] & (points[..., 2] > _OCCLUDED), 2] = _OCCLUDED
    order = np.arange(len(masks))
    order[covered] = len(masks) + np.arange(len(covered))
    polygons = Polygons.concat([objects.polygons, remains]).take(order)
    return replace(objects.with_fields(fields), polygons=polygons).keep(fields[VISIBLE] > 0)


def _compute_box_areas(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))


def _paste_pixels(column: Column, covers: Mapping[int, Array], groups: MixGroups) -> Column:
    """Return each sample's image or mask, with its extra sample's pixels wherever that row's cover is true."""
    rows: Any = column.values
    images = [rows[first].copy() for first in groups.own_rows.tolist()]
    for row, cover in covers.items():
        image = as_hwc(images[groups.owners[row]][None], column.spec())[0]
        extra = as_hwc(rows[row][None], column.spec())[0]
        y, x = np.nonzero(cover[: extra.shape[0], : extra.shape[1]])
        image[y, x] = extra[y, x]
    return Column(images, column.layout, owned=True)
