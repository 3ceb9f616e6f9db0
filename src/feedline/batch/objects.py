"""The boxes, masks and keypoints of a batch, as flat arrays with offsets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.core.spec import Array, BoxFormat, ObjectsSpec, Spec, known_shape

MASKS = Spec(np.uint8, (None, None))
VISIBLE = "\0visible"
"""A field that fitting adds and users never see: the share of each box that crops have left, as float32."""
AREA = "area"
"""If a field of this name has one number for each object, that is its area in pixels, and moves rescale it."""


class Runs(NamedTuple):
    """Masks as horizontal runs of pixels. A run is (y, first x, last x + 1), and `starts` groups the runs by mask."""

    runs: Array
    starts: Array

    def measure(self) -> tuple[Array, Array]:
        """Return each mask's area and bounding box. Where two of its rings overlap, the area counts twice."""
        return kernels.masks.measure_runs(*self)

    def paint(self, out: Array, masks: Array, origins: Array, widths: Array, values: Array) -> None:
        """Clear the contiguous `out`, and paint the `masks` in turn, each with its value.

        Each goes into an image that starts at its origin in `out`, and has its width.
        """
        strokes = np.column_stack([masks, origins, widths, values]).astype(np.int64, copy=False)
        kernels.masks.paint_runs(out.reshape(-1), strokes, *self)


@dataclass(frozen=True)
class Polygons:
    """Masks as polygons. A mask is the union of its rings, and one that came as pixels has a rectangle for each run."""

    points: Array
    """The x and y of every point, in pixels from the image's top left corner."""
    rings: Array
    """Where each ring starts among the points."""
    starts: Array
    """Where each mask starts among the rings. Both are int64, and end with the total."""

    @classmethod
    def _from_runs(cls, runs: Array, starts: Array) -> "Polygons":
        corners = runs[:, [1, 0, 2, 0, 2, 0, 1, 0]] + np.array([0.0, 0, 0, 0, 0, 1, 0, 1])
        return cls(corners.reshape(-1, 2), np.arange(0, 4 * len(runs) + 1, 4), starts)

    @classmethod
    def from_rle(cls, counts: Array, starts: Array, heights: Array) -> "Polygons":
        """Convert COCO's run lengths, grouped by `starts`. They must be 0 or more, and add up to their image."""
        arrays = (np.ascontiguousarray(array, np.int64) for array in (counts, starts, heights))
        return cls._from_runs(*kernels.masks.rle_to_runs(*arrays))

    @classmethod
    def from_instance_map(cls, numbers: Array) -> tuple["Polygons", Array]:
        """Make a mask for each nonzero number in an image of integers. Also returns those numbers, ascending."""
        runs, owners = kernels.masks.find_runs(np.require(numbers, requirements=["C", "W"]))
        distinct, counts = np.unique(owners, return_counts=True)
        return cls._from_runs(runs[np.argsort(owners, kind="stable")], counts_to_starts(counts)), distinct

    @classmethod
    def from_masks(cls, masks: Iterable[Array]) -> "Polygons":
        """Convert images that are 0 outside their object."""
        runs = [kernels.masks.find_runs(np.not_equal(mask, 0, order="C").view(np.uint8))[0] for mask in masks]
        return cls._from_runs(
            np.concatenate([np.empty((0, 3), np.int32), *runs]), counts_to_starts([*map(len, runs)])
        )

    @classmethod
    def concat(cls, parts: Sequence["Polygons"]) -> "Polygons":
        points = np.concatenate([part.points for part in parts])
        return cls(
            points,
            _concat_starts(part.rings for part in parts),
            _concat_starts(part.starts for part in parts),
        )

    def __len__(self) -> int:
        return len(self.starts) - 1

    def take(self, masks: Array) -> "Polygons":
        starts, rings = kernels.rows.take_groups(self.starts, masks)
        firsts, points = kernels.rows.take_groups(self.rings, rings)
        return Polygons(self.points.take(points, axis=0), firsts, starts)

    def transform(self, starts: Array, matrices: Array, sizes: Array) -> "Polygons":
        """Map each image's masks, which `starts` groups, by its matrix, and clip them to its size."""
        points, rings = self.points.astype(np.float64, order="C"), self.rings.copy()
        points = kernels.objects.move_rings(points, rings, self.starts[starts], matrices, sizes)
        return Polygons(points, rings, self.starts)

    def rasterize(self, sizes: Array, stride: int = 1) -> Runs:
        """Find each mask's pixels, on a grid of the size in `sizes`, whose cells are `stride` pixels wide."""
        points = np.divide(self.points, stride, dtype=np.float64, order="C")
        return Runs(*kernels.masks.rings_to_runs(points, self.rings, self.starts, sizes))


@dataclass(frozen=True)
class Annotations:
    """The objects of a batch, where a row is one image's. Its arrays are never edited, so batches may share them."""

    starts: Array
    """Where each row starts among the objects, and where the last ends. It is int64, as `sizes` is."""
    fields: Mapping[str, Array]
    """Arrays with a row for every object. `boxes` are float32 corners, and `keypoints` float32 too."""
    sizes: Array
    """Each image's height and width. Until they are fitted to it, these are what the file says, or 0."""
    polygons: Polygons | None = None
    box_format: BoxFormat = "xyxy"
    normalized: bool = False
    """These two say how `export_fields` converts boxes for the user."""
    paths: Sequence[str] = ()
    """The file of each row, for messages, from its source until it is fitted."""

    @classmethod
    def empty(cls, spec: ObjectsSpec) -> "Annotations":
        specs = spec.fields
        polygons = Polygons.from_masks([]) if specs.pop("masks", None) else None
        fields = {name: np.empty((0, *known_shape(field)), field.dtype) for name, field in specs.items()}
        return cls(
            counts_to_starts([]),
            fields,
            np.empty((0, 2), np.int64),
            polygons,
            spec.box_format,
            spec.normalized,
        )

    @classmethod
    def concat(cls, parts: Sequence["Annotations"]) -> "Annotations":
        """Join the rows of batches that have the same spec."""
        polygons = [part.polygons for part in parts if part.polygons is not None]
        return replace(
            parts[0],
            starts=_concat_starts(part.starts for part in parts),
            fields={name: np.concatenate([part.fields[name] for part in parts]) for name in parts[0].fields},
            sizes=np.concatenate([part.sizes for part in parts]),
            polygons=Polygons.concat(polygons) if polygons else None,
            paths=(),
        )

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def spec(self) -> ObjectsSpec:
        fields = {
            name: Spec(values.dtype, values.shape[1:])
            for name, values in self.fields.items()
            if name != VISIBLE
        }
        return ObjectsSpec(
            fields | ({} if self.polygons is None else {"masks": MASKS}), self.box_format, self.normalized
        )

    @property
    def boxes(self) -> Array:
        return self.fields["boxes"]

    @property
    def owners(self) -> Array:
        """The row of each object."""
        return np.arange(len(self)).repeat(starts_to_counts(self.starts))

    @property
    def numbers(self) -> Array:
        """The index of each object within its row."""
        return np.asarray(np.arange(self.starts[-1]) - self.starts[self.owners])

    def take(self, rows: Array) -> "Annotations":
        starts, objects = kernels.rows.take_groups(self.starts, rows)
        return self._take_objects(objects, starts, self.sizes[rows])

    def keep(self, wanted: Array) -> "Annotations":
        """Remove the objects for which `wanted`, a bool for each, is false."""
        if wanted.all():
            return self
        return self._take_objects(np.flatnonzero(wanted), counts_to_starts(wanted)[self.starts], self.sizes)

    def with_fields(self, fields: Mapping[str, Array]) -> "Annotations":
        """Add or replace fields."""
        return replace(self, fields={**self.fields, **fields})

    def merge_rows(self, firsts: Array, sizes: Array) -> "Annotations":
        """Merge the rows from each of `firsts` up to the next into one row, for an image of a new size."""
        return replace(self, starts=self.starts[np.append(firsts, len(self))], sizes=sizes)

    def transform(self, matrices: Array, sizes: Array) -> "Annotations":
        """Map each row by its 3 x 3 matrix into an image of a new size, clipping or removing what falls outside."""
        matrices, sizes = np.ascontiguousarray(matrices, np.float64), np.ascontiguousarray(sizes, np.int64)
        fields = {
            name: self.fields[name].copy() for name in ("boxes", VISIBLE, "keypoints") if name in self.fields
        }
        kernels.objects.move_boxes(fields["boxes"], fields[VISIBLE], self.starts, matrices, sizes)
        if "keypoints" in fields:
            kernels.objects.move_keypoints(fields["keypoints"], self.starts, matrices, sizes)
        if has_area(self):
            fields[AREA] = self._move_areas(matrices, fields[VISIBLE])
        polygons = None if self.polygons is None else self.polygons.transform(self.starts, matrices, sizes)
        objects = replace(self, fields={**self.fields, **fields}, sizes=sizes, polygons=polygons)
        return objects.keep(fields[VISIBLE] > 0)

    def _move_areas(self, matrices: Array, visible: Array) -> Array:
        """Scale each area as its matrix does at the box's centre, less the share of the box that is cut off."""
        owners = self.owners
        growth = abs(np.linalg.det(matrices))[owners]
        if matrices[:, 2, :2].any() or (matrices[:, 2, 2] != 1).any():
            last_rows, centres = matrices[owners, 2], (self.boxes[:, :2] + self.boxes[:, 2:]) / 2
            growth /= abs((last_rows[:, :2] * centres).sum(axis=1) + last_rows[:, 2]) ** 3
        return scale_areas(self.fields[AREA], growth * visible / self.fields[VISIBLE])

    def export_fields(self) -> dict[str, Array]:
        """Return copies of the fields, with boxes and keypoints in the format and units that the user asked for."""
        fields = {name: self.fields[name].copy() for name in sorted(self.fields) if name != VISIBLE}
        fields["boxes"] = from_xyxy(fields["boxes"], self.box_format)
        if self.normalized:
            sides = self.sizes[self.owners, ::-1].astype(np.float32)
            fields["boxes"] /= np.tile(sides, 2)
            if "keypoints" in fields:
                fields["keypoints"][..., :2] /= sides[:, None]
        return fields

    def fill_masks(self, out: Array, origins: Array, widths: Array) -> None:
        """Paint each mask into its own image, which starts at its origin in `out` and is at least its row's size."""
        assert self.polygons is not None
        masks = np.arange(len(origins))
        self.polygons.rasterize(self.sizes[self.owners]).paint(
            out, masks, origins, widths, np.ones_like(masks)
        )

    def to_dicts(self, buffers: Buffers, canvas: Sequence[int] | None = None) -> list[dict[str, Array]]:
        """Return a dict of arrays for each row. Masks have their image's size, unless they are padded to a `canvas`."""
        fields, bounds = self.export_fields().items(), self.starts.tolist()
        rows = [{name: values[start:stop] for name, values in fields} for start, stop in pairwise(bounds)]
        if self.polygons is not None:
            sizes = self.sizes if canvas is None else np.tile(canvas, (len(self), 1))
            origins = counts_to_starts(sizes.prod(axis=1)[self.owners])
            out = buffers.empty((int(origins[-1]),), np.uint8)
            self.fill_masks(out, origins[:-1], sizes[self.owners, 1])
            by_row = np.split(out, origins[self.starts[1:-1]])
            for row, masks, size in zip(rows, by_row, sizes.tolist(), strict=False):
                row["masks"] = masks.reshape(len(row["boxes"]), *size)
        return rows

    def _take_objects(self, objects: Array, starts: Array, sizes: Array) -> "Annotations":
        fields = {name: values.take(objects, axis=0) for name, values in self.fields.items()}
        polygons = None if self.polygons is None else self.polygons.take(objects)
        return Annotations(starts, fields, sizes, polygons, self.box_format, self.normalized)


def has_area(objects: "Annotations") -> bool:
    """Whether the objects have a field `area` with one number for each."""
    areas = objects.fields.get(AREA)
    return areas is not None and areas.ndim == 1 and areas.dtype.kind in "iuf"


def scale_areas(areas: Array, factors: Array) -> Array:
    """Multiply areas by factors, keeping their dtype."""
    return np.asarray(areas * factors if areas.dtype.kind == "f" else np.rint(areas * factors), areas.dtype)


def to_xyxy(boxes: Array, box_format: BoxFormat) -> Array:
    """Convert (n, 4) boxes from `box_format` to xyxy."""
    if box_format == "xyxy":
        return boxes
    anchors, sides = boxes[:, :2], boxes[:, 2:]
    first = anchors if box_format == "xywh" else anchors - sides / 2
    return np.hstack([first, first + sides])


def from_xyxy(corners: Array, box_format: BoxFormat) -> Array:
    """Convert (n, 4) boxes from xyxy to `box_format`."""
    if box_format == "xyxy":
        return corners
    first, last = corners[:, :2], corners[:, 2:]
    return np.hstack([first if box_format == "xywh" else (first + last) / 2, last - first])


def counts_to_starts(counts: Sequence[int] | Array) -> Array:
    """Return where groups of these sizes start in a flat array, and last where the final one ends."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    return starts


def starts_to_counts(starts: Array) -> Array:
    """Return the size of each group, given where they start and where the last one ends."""
    return np.asarray(starts[1:] - starts[:-1])


def _concat_starts(starts: Iterable[Array]) -> Array:
    """Return the starts of the groups in several flat arrays, once those are concatenated."""
    return counts_to_starts(np.concatenate([*map(starts_to_counts, starts)]))
