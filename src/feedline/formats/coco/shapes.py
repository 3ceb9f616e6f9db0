"""The boxes, masks and keypoints of some annotations, checked and as flat arrays."""

import struct
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np
from msgspec import Meta, Struct

from feedline import kernels
from feedline.batch.outlines import Outlines, counts_of, starts_of
from feedline.core.spec import Array
from feedline.formats.coco.document import Annotation, ObjectError, Side

MOST_PIXELS = 1 << 30
_FARTHEST = 1e9


class _Rle(Struct):
    size: tuple[Side, Side]
    counts: list[Annotated[int, Meta(ge=0, le=MOST_PIXELS)]] | str


_Ring: TypeAlias = list[float]
_SEGMENTATION = msgspec.json.Decoder(list[_Ring | float] | _Rle | None, strict=False)
_KEYPOINTS = msgspec.json.Decoder(list[float] | None, strict=False)


def _segmentation(annotation: Annotation) -> list[_Ring] | _Rle:
    try:
        found: Any = _SEGMENTATION.decode(annotation.segmentation)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ObjectError(annotation, f"its segmentation is neither polygons nor RLE ({error})") from error
    if isinstance(found, _Rle):
        return found
    # VIA leaves out the outer list.
    rings: list[Any] = [found] if found and isinstance(found[0], float) else found or []
    for ring in rings:
        if isinstance(ring, float) or len(ring) % 2:
            raise ObjectError(annotation, "one of its polygons is not a list of x and y in pairs")
    return rings


def _packed(annotation: Annotation, numbers: Sequence[float]) -> bytes:
    """As float32. This is several times faster than NumPy or `array`, and COCO has 45 million."""
    try:
        return struct.pack(f"{len(numbers)}f", *numbers)
    except (struct.error, OverflowError) as error:
        raise ObjectError(annotation, "one of its points is no pair of numbers") from error


def _first_wild(numbers: Array) -> Iterator[int]:
    """Of those that are NaN, or too large to compute with."""
    if not -_FARTHEST < numbers.min(initial=0) <= numbers.max(initial=0) < _FARTHEST:
        yield int(np.argmin(np.abs(numbers) < _FARTHEST))


def boxes_of(annotations: Sequence[Annotation]) -> Array:
    """As float32 corners."""
    given = (box if (box := each.bbox) and len(box) == 4 else _hull(each) for each in annotations)
    boxes = np.fromiter(chain.from_iterable(given), np.float64, 4 * len(annotations)).reshape(-1, 4)
    for at in _first_wild(boxes):
        raise ObjectError(annotations[at // 4], f"its bbox is {boxes[at // 4].tolist()}")
    boxes[:, 2:] += boxes[:, :2]
    return boxes.astype(np.float32)


def _hull(annotation: Annotation) -> tuple[float, ...]:
    """What stands in for a missing bbox."""
    if annotation.bbox:
        raise ObjectError(
            annotation,
            f"its bbox has {len(annotation.bbox)} numbers, not 4 (oriented boxes are not supported)",
        )
    rings = _segmentation(annotation)
    if isinstance(rings, _Rle) or not any(rings):
        raise ObjectError(annotation, "it has no bbox, and no polygon to take one from")
    points = np.frombuffer(_packed(annotation, [*chain(*rings)]), np.float32).reshape(-1, 2).tolist()
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


@dataclass(frozen=True)
class Masks:
    """Each object has polygons or run lengths, or neither. As outlines, runs would take ten times the memory."""

    polygons: Outlines
    counts: Array
    starts: Array
    """Where each object's counts start."""
    slivers: Array
    """The object of each polygon that was left out for having under three points."""

    @property
    def absent(self) -> Array:
        return np.asarray(counts_of(self.polygons.starts) + counts_of(self.starts) == 0)


def masks_of(annotations: Sequence[Annotation], owners: Array, sizes: Array) -> Masks:
    """`owners` are their rows in `sizes`. A size that is not stated is filled in from RLE, for the image to fit."""
    points, counts = bytearray(), bytearray()
    rings, starts, count_starts, slivers = [0], [0], [0], []
    for number, annotation in enumerate(annotations):
        if isinstance(found := _segmentation(annotation), _Rle):
            counts += _counts(annotation, found, sizes[owners[number]]).data
        else:
            for ring in found:
                if len(ring) >= 6:
                    points += _packed(annotation, ring)
                    rings.append(len(points) // 8)
                elif ring:
                    slivers.append(number)
        starts.append(len(rings) - 1)
        count_starts.append(len(counts) // 4)
    polygons = Outlines(
        np.frombuffer(points, np.float32).reshape(-1, 2),
        np.array(rings, np.int64),
        np.array(starts, np.int64),
    )
    for at in _first_wild(polygons.points):
        number = bisect(polygons.rings[polygons.starts], at // 2) - 1
        raise ObjectError(annotations[number], f"a polygon has the point {polygons.points[at // 2].tolist()}")
    return Masks(
        polygons,
        np.frombuffer(counts, np.int32),
        np.array(count_starts, np.int64),
        np.array(slivers, np.int64),
    )


def _counts(annotation: Annotation, rle: _Rle, size: Array) -> Array:
    height, width = rle.size
    if not 0 < height * width <= MOST_PIXELS:
        raise ObjectError(
            annotation, f"its RLE is {height}x{width}, but may have 1 to {MOST_PIXELS:,} pixels"
        )
    if (stated := size.tolist()) == [0, 0]:
        size[:] = rle.size
    elif stated != [height, width]:
        raise ObjectError(
            annotation,
            f"its RLE has the size {[height, width]}, but the image's height and width are {stated}",
        )
    if isinstance(rle.counts, str):
        text = np.frombuffer(rle.counts.encode(), np.uint8)
        counts, total = kernels.objects.rle.unpacked(text, MOST_PIXELS)
        if total < 0:
            raise ObjectError(annotation, "the text of its RLE is damaged, or is not in COCO's code")
    else:
        counts, total = np.array(rle.counts, np.int32), sum(rle.counts)
    if total != height * width:
        raise ObjectError(annotation, f"its RLE covers {total:,} pixels, but has the size {height}x{width}")
    return counts


def keypoints_of(annotations: Sequence[Annotation], named: dict[int | None, int]) -> Array:
    """`named` is how many each category names. Objects that have fewer than the most, or none, get unseen ones."""
    numbers, lengths = bytearray(), []
    for annotation in annotations:
        try:
            found = _KEYPOINTS.decode(annotation.keypoints) or ()
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ObjectError(
                annotation, f"its keypoints are not a flat list of numbers ({error})"
            ) from error
        count = named.get(annotation.category_id) or -(-len(found) // 3)
        if len(found) not in (0, 3 * count):
            raise ObjectError(
                annotation,
                f"its keypoints have {len(found)} numbers, not x, y and visibility for each of {count}",
            )
        numbers += _packed(annotation, found)
        lengths.append(len(found) // 3)
    given = np.frombuffer(numbers, np.float32).reshape(-1, 3)
    for at in _first_wild(given):
        number = bisect(starts_of(lengths), at // 3) - 1
        raise ObjectError(annotations[number], f"it has the keypoint {given[at // 3].tolist()}")
    most = max([0, *named.values(), *lengths])
    points = np.zeros((len(annotations), most, 3), np.float32)
    points[np.arange(most) < np.array(lengths, np.int64)[:, None]] = given
    return points
