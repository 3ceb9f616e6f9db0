"""COCO's JSON as typed records, and its boxes, masks and keypoints as flat arrays."""

import codecs
import json
import re
from array import array
from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from feedline import kernels
from feedline.batch.objects import Polygons, counts_of, starts_of
from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.io import text as sheet
from feedline.io.archive import is_archive
from feedline.io.mapping import Bytes, mapped
from feedline.io.sniff import refuse_failed_download
from feedline.io.text import decode_text

LARGEST = 4 << 30
MAX_SIDE = 1 << 20

Parsed = TypeVar("Parsed")
Name: TypeAlias = Annotated[str, Meta(pattern=r"^[^\x00]+\Z")]
Side: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_SIDE)]

_ABSENT = Raw(b"null")
_ROTATION = re.compile(rb'"rotation"\s*:\s*"?(-?\d{1,9}(?:\.\d+)?(?:[eE]-\d+)?)')
_CATEGORIES, _SEARCHED = re.compile(rb'"categories"\s*:\s*(?=\[)'), 4 << 20
_RESULTS = re.compile(rb'\s*\[\s*\{[^{}]*"(image_id|category_id)"')


MAX_PIXELS = 1 << 30
_FARTHEST = 1e9
_CHUNK, _SAMPLED = 1024, 32
_POLYGONS = msgspec.json.Decoder(list[list[float]])
_KEYPOINTS = msgspec.json.Decoder(list[float] | None, strict=False)


class Image(Struct, gc=False):
    id: int | Name
    file_name: Name = ""
    height: Side | None = None
    width: Side | None = None
    coco_url: Any = None

    def __post_init__(self) -> None:
        if not self.file_name:  # LVIS has only the URL, which ends in the folder and the name
            self.file_name = "/".join(str(self.coco_url or "").replace("\0", "").split("/")[-2:])
        if not self.file_name:
            raise ValueError("Object missing required field `file_name`")


class Category(Struct):
    id: int
    name: str | int
    supercategory: Any = None
    keypoints: list[str | int] | None = None


class Annotation(Struct, gc=False):
    image_id: int | str
    id: Any = None
    category_id: int | None = None
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    segmentation: Raw = _ABSENT
    keypoints: Raw = _ABSENT
    # These three tell other kinds of file apart.
    attributes: Raw = _ABSENT
    caption: Raw = _ABSENT
    segments_info: Raw = _ABSENT

    @property
    def rotation(self) -> float:
        """CVAT's, in degrees clockwise about the centre of the box."""
        return float(match[1]) if (match := _ROTATION.search(self.attributes)) else 0.0


class Document(Struct):
    images: list[Image]
    annotations: tuple[Annotation, ...] = ()  # the garbage collector walks a tuple once, and a list each time
    categories: list[Category] = []

    @property
    def is_from_cvat(self) -> bool:
        return any(each.attributes != _ABSENT for each in self.annotations[:1])

    def place(self, annotation: Annotation) -> str:
        return _place(self.images, annotation.id, annotation.image_id)


class _Unchecked(Struct):
    images: list[Image]
    annotations: list[Raw]


class ObjectError(DataError):
    """An annotation that cannot be right, for the caller to name."""

    def __init__(self, annotation: Annotation, problem: str) -> None:
        super().__init__(problem)
        self.annotation = annotation


def _place(images: list[Image], own_id: object, image_id: object) -> str:
    name = next((f" ({each.file_name:.200})" for each in images if str(each.id) == str(image_id)), "")
    which = "an annotation" if own_id is None else f"annotation {own_id!r:.80}"
    return f"{which} of image {image_id!r:.80}{name}"


def decoded(text: Bytes | Raw, kind: type[Parsed]) -> Parsed:
    """Tools write numbers as "12" and 12.0 too."""
    return msgspec.json.decode(text, type=kind, strict=False)


def read(path: Path, encoding: str | None = None) -> Document:
    if path.stat().st_size > LARGEST:
        raise DataError(
            f"it is over {LARGEST >> 30} GiB. Split it into several files, and concat their datasets"
        )
    refuse_failed_download(content := mapped(path))
    try:
        try:
            return _parsed(decode_text(content[:], encoding).encode() if encoding else content)
        except (msgspec.DecodeError, UnicodeError) as error:
            if is_archive(path):
                raise DataError("it is an archive. Extract it") from error
            if len(content) > sheet.LARGEST:
                raise
            if "truncated" in str(error):
                raise DataError("it ends too soon. Download or export it again") from error
            # Python's own parser is slower, but allows NaN, and says on which line it stops.
            return _parsed(msgspec.json.encode(json.loads(decode_text(content[:], encoding))))
    except DataError:
        raise
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DataError(f"it is not JSON ({error})") from error


def map_json(path: Path) -> Bytes:
    """The file's bytes, in which ASCII can be searched for. PowerShell writes UTF-16."""
    content = mapped(path)
    is_wide = content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return decode_text(content[:], errors="replace").encode() if is_wide else content


def read_categories(path: Path, encoding: str | None = None) -> list[Category]:
    """They lie at one end of nearly every file, so the hundreds of MB between need not be read."""
    content = mapped(path)
    for end in content[-_SEARCHED:], content[:_SEARCHED]:
        for match in _CATEGORIES.finditer(end):
            with suppress(ValueError, RecursionError, msgspec.ValidationError):
                entries, _ = json.JSONDecoder().raw_decode(decode_text(end[match.end() :], encoding))
                if categories := msgspec.convert(entries, list[Category], strict=False):
                    return categories
    return read(path, encoding).categories


def _parsed(content: Bytes) -> Document:
    if _RESULTS.match(content):
        raise DataError(
            "it is a list of results, which has no images or categories. Pass the annotations that it was scored on"
        )
    try:
        document = decoded(content, Document)
    except msgspec.ValidationError as error:
        raise DataError(_explained(content, str(error))) from error
    for first in document.annotations[:1]:
        if first.segments_info != _ABSENT:
            raise DataError("it is a panoptic file, and those are not supported. Pass an instances file")
        if first.caption != _ABSENT and first.bbox is None:
            raise DataError("it is a file of captions, which has no objects. Pass an instances file")
    return document


def _explained(content: Bytes, problem: str) -> str:
    if found := re.search(r"`\$\.annotations\[(\d+)\]", problem):
        try:
            document = decoded(content, _Unchecked)
            entry = decoded(document.annotations[int(found[1])], dict)
        except msgspec.ValidationError:
            pass
        else:
            return f"{_place(document.images, entry.get('id'), entry.get('image_id'))}: {problem}. Mend it or remove it"
    if "`$." in problem:
        return f"{problem}. Mend that entry"
    return (
        f"it is not a COCO file, with images, annotations and categories ({problem}). "
        "If it is a labelling tool's own JSON, export it as COCO"
    )


def has_list(content: Bytes, key: str) -> bool:
    """Without parsing it."""
    return re.search(rb'"%b"\s*:\s*\[' % key.encode(), content) is not None


def looks_like_coco(content: Bytes) -> bool:
    """Also the kinds that `read` refuses by name."""
    return bool(_RESULTS.match(content)) or (has_list(content, "images") and has_list(content, "annotations"))


class _Rle(Struct):
    size: tuple[Side, Side]
    counts: list[Annotated[int, Meta(ge=0, le=MAX_PIXELS)]] | str


_RLE = msgspec.json.Decoder(_Rle | None, strict=False)


class _Polygons(NamedTuple):
    numbers: Array
    owners: Array
    lengths: Array
    """Of each polygon: its annotation, and its count of numbers."""
    others: Array
    """The annotations that have something else."""


def _polygons(annotations: Sequence[Annotation]) -> _Polygons:
    numbers, rings, others = bytearray(), [np.empty((0, 2), np.int64)], np.empty(len(annotations), bool)
    for first in range(0, len(annotations), _CHUNK):
        texts = [each.segmentation for each in annotations[first : first + _CHUNK]]
        text = np.frombuffer(b"".join(texts), np.uint8)
        floats, lists = np.empty(len(text) // 2, np.float32), np.empty((len(text) // 3, 2), np.int64)
        starts = starts_of([*map(len, texts)])
        count, found = kernels.parsing.polygons(floats, lists, others[first : first + _CHUNK], text, starts)
        numbers += floats[:count].data
        rings.append(lists[:found] + np.array([first, 0]))
    owners, lengths = np.concatenate(rings).T
    for number in owners[lengths % 2 == 1][:1]:
        raise ObjectError(annotations[number], "one of its polygons is not a list of x and y in pairs")
    flat = np.frombuffer(numbers, np.float32)
    for at in _first_wild(flat):
        number = owners[bisect(starts_of(lengths), at) - 1]
        raise ObjectError(annotations[number], f"a polygon has the number {flat[at]}")
    return _Polygons(flat, owners, lengths, np.flatnonzero(others))


def _rle(annotation: Annotation) -> _Rle | None:
    try:
        return _RLE.decode(annotation.segmentation)
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = f" ({error})" * bytes(annotation.segmentation).startswith(b"{")
        raise ObjectError(annotation, f"its segmentation is neither polygons nor RLE{cause}") from error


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
    if not _hold_corners(annotations):
        boxes[:, 2:] += boxes[:, :2]
    return boxes.astype(np.float32)


def _hold_corners(annotations: Sequence[Annotation]) -> bool:
    """Whether a converter wrote x1, y1, x2, y2 into every bbox, as the polygons or the areas then show."""
    votes = []
    for annotation in annotations[:: len(annotations) // _SAMPLED + 1]:
        if len(annotation.bbox or ()) != 4 or not annotation.bbox:
            return False
        x, y, right, bottom = annotation.bbox
        if right < x or bottom < y:
            return False
        if len(points := _decode_points(annotation)):
            far = points.max(axis=0)
            as_corners, as_sizes = (
                abs(far - each).max() <= 1 for each in ((right, bottom), (x + right, y + bottom))
            )
        else:
            areas = (right - x) * (bottom - y), right * bottom
            as_corners, as_sizes = (abs(area - (annotation.area or np.inf)) <= 1e-3 * area for area in areas)
        votes.append(int(as_corners) - int(as_sizes))
    return 2 * sum(votes) > len(votes) and min(votes) >= 0


def _decode_points(annotation: Annotation) -> Array:
    """Those of its polygons, if it has sound ones. No kernel is needed, as only a few are looked at."""
    with suppress(msgspec.DecodeError, ValueError):
        return np.array([*chain.from_iterable(_POLYGONS.decode(annotation.segmentation))]).reshape(-1, 2)
    return np.empty((0, 2))


def _hull(annotation: Annotation) -> tuple[float, ...]:
    """What stands in for a missing bbox."""
    if annotation.bbox:
        raise ObjectError(
            annotation,
            f"its bbox has {len(annotation.bbox)} numbers, not 4 (oriented boxes are not supported)",
        )
    polygons = _polygons([annotation])
    points = polygons.numbers.reshape(-1, 2)
    if len(polygons.others) and (rle := _rle(annotation)):
        counts = _counts(annotation, rle, np.zeros(2, np.int64))
        outlines = Polygons.of_counts(counts, np.array([0, len(counts)]), np.array(rle.size[:1]))
        points = outlines.points if len(outlines.points) else np.zeros((1, 2))
    elif not len(points) and len(keypoints := keypoints_of([annotation], {})[0]):
        points = keypoints[keypoints[:, 2] > 0, :2] if keypoints[:, 2].any() else np.zeros((1, 2))
        if np.ptp(points, axis=0).min() == 0 and keypoints[:, 2].any():  # a box with no area would be removed
            points = np.vstack([points - 0.5, points + 0.5])
    if not len(points):
        raise ObjectError(annotation, "it has no bbox, and no polygon, RLE or keypoints to take one from")
    xs, ys = points.T.tolist()
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


@dataclass(frozen=True)
class Masks:
    """Each object has polygons or run lengths, or neither. As outlines, runs would take ten times the memory."""

    polygons: Polygons
    counts: Array
    starts: Array
    """Where each object's counts start."""

    @property
    def absent(self) -> Array:
        return np.asarray(counts_of(self.polygons.starts) + counts_of(self.starts) == 0)


def fill_boxes(masks: Masks, boxes: Array) -> Masks:
    """With its box as the polygon of each object that has no mask."""
    if not (absent := masks.absent).any():
        return masks
    count = int(absent.sum())
    corners = boxes[absent][:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2)
    both = Polygons.concatenated(
        [masks.polygons, Polygons(corners, 4 * np.arange(count + 1), np.arange(count + 1))]
    )
    chosen = np.where(absent, len(absent) + absent.cumsum() - 1, np.arange(len(absent)))
    return replace(masks, polygons=both.take(chosen))


def masks_of(annotations: Sequence[Annotation], owners: Array, sizes: Array) -> Masks:
    """`owners` are their rows in `sizes`. A size that is not stated is filled in from RLE, for the image to fit."""
    found = _polygons(annotations)
    counts, lengths = bytearray(), np.zeros(len(annotations), np.int64)
    for number in found.others.tolist():
        if rle := _rle(annotations[number]):
            own = _counts(annotations[number], rle, sizes[owners[number]])
            counts += own.data
            lengths[number] = len(own)
    whole = found.lengths >= 6
    numbers = found.numbers if whole.all() else found.numbers[whole.repeat(found.lengths)]
    ring_counts = np.bincount(found.owners[whole], minlength=len(annotations))
    polygons = Polygons(numbers.reshape(-1, 2), starts_of(found.lengths[whole] // 2), starts_of(ring_counts))
    return Masks(polygons, np.frombuffer(counts, np.int32), starts_of(lengths))


def _counts(annotation: Annotation, rle: _Rle, size: Array) -> Array:
    height, width = rle.size
    if not 0 < height * width <= MAX_PIXELS:
        raise ObjectError(annotation, f"its RLE is {height}x{width}, but may have 1 to {MAX_PIXELS:,} pixels")
    if (stated := size.tolist()) == [0, 0]:
        size[:] = rle.size
    elif stated != [height, width]:
        raise ObjectError(
            annotation,
            f"its RLE has the size {[height, width]}, but the image's height and width are {stated}",
        )
    if isinstance(rle.counts, str):
        text = np.frombuffer(rle.counts.encode(), np.uint8)
        counts, total = kernels.parsing.run_lengths(text, MAX_PIXELS)
        if total < 0:
            raise ObjectError(annotation, "the text of its RLE is damaged, or is not in COCO's code")
    else:
        counts, total = np.array(rle.counts, np.int32), sum(rle.counts)
    if total != height * width:
        raise ObjectError(annotation, f"its RLE covers {total:,} pixels, but has the size {height}x{width}")
    return counts


def keypoints_of(annotations: Sequence[Annotation], named: dict[int | None, int]) -> Array:
    """`named` is how many each category names. Objects that have fewer than the most, or none, get unseen ones."""
    numbers, lengths = array("d"), []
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
        numbers.extend(found)
        lengths.append(len(found) // 3)
    given = np.asarray(numbers).reshape(-1, 3)
    for at in _first_wild(given):
        number = bisect(starts_of(lengths), at // 3) - 1
        raise ObjectError(annotations[number], f"it has the keypoint {given[at // 3].tolist()}")
    most = max([0, *named.values(), *lengths])
    points = np.zeros((len(annotations), most, 3), np.float32)
    points[np.arange(most) < np.array(lengths, np.int64)[:, None]] = given
    return points
