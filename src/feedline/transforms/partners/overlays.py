"""Laying a partner over the image: all of it faintly, or some of its objects."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from feedline import kernels
from feedline.batch.annotations import AREA, VISIBLE, Annotations, has_area, scale_areas
from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, image_sizes
from feedline.batch.draws import Draws
from feedline.batch.outlines import Outlines
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array, ObjectsSpec, Spec
from feedline.steps.arguments import Fraction, Positive, meaning
from feedline.steps.value import TakesP
from feedline.transforms.deep import require_blendable
from feedline.transforms.image import as_hwc, require_image
from feedline.transforms.partners.base import Parties, Partnering

_HIDDEN = 1  # COCO's visibility of a keypoint that is labelled but covered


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
        taken, weights = _seats(draws, self.prob), np.empty((2, len(draws)))
        kernels.mixing.fill_dirichlet(weights, draws.integers(0, 2**53), self.alpha)
        return taken, weights.T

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
        rows: Any = column.loaded(buffers).values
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
            rows[row] = rows[row].kept(coins <= max(coins.min(initial=1), 0.5))
            covers[row] = rows[row].as_dicts(buffers)[0]["masks"].any(axis=0)
            rows[row - 1] = _uncovered(rows[row - 1], covers[row], buffers)
        pooled = Column(Annotations.concatenated(rows).pooled(parties.firsts, sizes))
        return {
            key: pooled if key == name else _overlaid(each.loaded(buffers), covers, parties)
            for key, each in columns.items()
        }


def _seats(draws: Draws, prob: float) -> Array:
    return np.column_stack([np.ones(len(draws), bool), draws.chance(prob)])


def _partners(parties: Parties) -> Array:
    return np.flatnonzero(np.diff(parties.owners) == 0) + 1


def _is_blank(objects: Annotations) -> Array:
    """A crop may leave a corner of the box, and no pixel to paste."""
    assert objects.outlines is not None
    return np.asarray(objects.outlines.traced(objects.sizes[objects.owners]).measured()[0] == 0)


def _uncovered(objects: Annotations, cover: Array, buffers: Buffers) -> Annotations:
    """Of one image, without the pixels of `cover`."""
    assert objects.outlines is not None
    masks = objects.as_dicts(buffers)[0]["masks"].view(bool)
    cut = np.flatnonzero([(mask & cover).any() for mask in masks])
    rest = Outlines.of_pixels(masks[number] & ~cover for number in cut)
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
    outlines = Outlines.concatenated([objects.outlines, rest]).take(order)
    return replace(objects.with_fields(fields), outlines=outlines).kept(fields[VISIBLE] > 0)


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
