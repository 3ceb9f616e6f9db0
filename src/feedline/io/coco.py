"""COCO's JSON as typed records, and its boxes, masks and keypoints as flat arrays."""

import codecs
import json
import re
from array import array
from bisect import bisect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from feedline import kernels
from feedline.batch.objects import Polygons, counts_to_starts, starts_to_counts
from feedline.core.errors import DataError
from feedline.core.spec import Array
from feedline.io.archive import is_archive
from feedline.io.mapping import Bytes, map_file
from feedline.io.sniff import refuse_failed_download
from feedline.io.text import MAX_BYTES as MAX_TEXT_BYTES
from feedline.io.text import decode_text

_MAX_BYTES = 4 << 30
_MAX_SIDE = 1 << 20
_MAX_PIXELS = 1 << 30
_MAX_COORDINATE = 1e9
_ANNOTATIONS_AT_ONCE = 1024
_SAMPLED_BOXES = 32  # that are looked at to tell corners from sizes
_SEARCHED_BYTES = 4 << 20  # at each end of a file, for its categories

Parsed = TypeVar("Parsed")
Name: TypeAlias = Annotated[str, Meta(pattern=r"^[^\x00]+\Z")]
Side: TypeAlias = Annotated[int, Meta(ge=0, le=_MAX_SIDE)]

_ABSENT = Raw(b"null")
_ROTATION = re.compile(rb'"rotation"\s*:\s*"?(-?\d{1,9}(?:\.\d+)?(?:[eE]-\d+)?)')
_CATEGORIES = re.compile(rb'"categories"\s*:\s*(?=\[)')
_RESULTS = re.compile(rb'\s*\[\s*\{[^{}]*"(image_id|category_id)"')
_CAPTION = msgspec.json.Decoder(str)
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
    """One object. Its shapes stay unparsed until they are wanted."""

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
        """The rotation that CVAT adds, in degrees clockwise about the centre of the box."""
        return float(match[1]) if (match := _ROTATION.search(self.attributes)) else 0.0


class Document(Struct):
    """The content of an instances or keypoints file."""

    images: list[Image]
    annotations: tuple[Annotation, ...] = ()  # the garbage collector walks a tuple once, and a list each time
    categories: list[Category] = []

    @property
    def is_from_cvat(self) -> bool:
        return bool(self.annotations) and self.annotations[0].attributes != _ABSENT

    @property
    def is_of_captions(self) -> bool:
        return (
            bool(self.annotations)
            and self.annotations[0].caption != _ABSENT
            and self.annotations[0].bbox is None
        )

    def describe(self, annotation: Annotation) -> str:
        """Name an annotation and its image, for a message."""
        return _describe_annotation(self.images, annotation.id, annotation.image_id)


class _RawDocument(Struct):
    images: list[Image]
    annotations: list[Raw]


class ObjectError(DataError):
    """An annotation that cannot be right, for the caller to name."""

    def __init__(self, annotation: Annotation, problem: str) -> None:
        super().__init__(problem)
        self.annotation = annotation


def read_document(path: Path, encoding: str | None = None) -> Document:
    """Parse an annotation file. Errors give the cause; the caller names the file."""
    if path.stat().st_size > _MAX_BYTES:
        raise DataError(
            f"it is over {_MAX_BYTES >> 30} GiB. Split it into several files, and concat their datasets"
        )
    content = map_file(path)
    refuse_failed_download(content)
    try:
        try:
            return _parse_document(decode_text(content[:], encoding).encode() if encoding else content)
        except (msgspec.DecodeError, UnicodeError) as error:
            if is_archive(path):
                raise DataError("it is an archive. Extract it") from error
            if len(content) > MAX_TEXT_BYTES:
                raise
            if "truncated" in str(error):
                raise DataError("it ends too soon. Download or export it again") from error
            # Python's own parser is slower, but allows NaN, and says on which line it stops.
            return _parse_document(msgspec.json.encode(json.loads(decode_text(content[:], encoding))))
    except DataError:
        raise
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DataError(f"it is not JSON ({error})") from error


def read_categories(path: Path, encoding: str | None = None) -> list[Category]:
    """Read only the categories. They lie at one end of nearly every file, so the hundreds of MB between are skipped."""
    content = map_file(path)
    for end in content[-_SEARCHED_BYTES:], content[:_SEARCHED_BYTES]:
        for match in _CATEGORIES.finditer(end):
            with suppress(ValueError, RecursionError, msgspec.ValidationError):
                entries, _ = json.JSONDecoder().raw_decode(decode_text(end[match.end() :], encoding))
                if categories := msgspec.convert(entries, list[Category], strict=False):
                    return categories
    return read_document(path, encoding).categories


def parse_caption(annotation: Annotation) -> str:
    """Return an annotation's caption, without the space round it."""
    try:
        return _CAPTION.decode(annotation.caption).strip()
    except (msgspec.DecodeError, UnicodeError):
        raise ObjectError(annotation, "its caption is absent, or is no text") from None


def map_json(path: Path) -> Bytes:
    """Return the file's bytes, in which ASCII can be searched for. UTF-16, which PowerShell writes, is converted."""
    content = map_file(path)
    is_wide = content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return decode_text(content[:], errors="replace").encode() if is_wide else content


def looks_like_coco(content: Bytes) -> bool:
    """Whether the JSON seems to be COCO's, including the kinds that `read_document` refuses by name."""
    return bool(_RESULTS.match(content)) or (has_list(content, "images") and has_list(content, "annotations"))


def has_list(content: Bytes, key: str) -> bool:
    """Whether the JSON has a list under this key, without parsing it."""
    return re.search(rb'"%b"\s*:\s*\[' % key.encode(), content) is not None


def _decode_json(text: Bytes | Raw, kind: type[Parsed]) -> Parsed:
    """Decode leniently, since tools also write numbers as "12" and 12.0."""
    return msgspec.json.decode(text, type=kind, strict=False)


def _parse_document(content: Bytes) -> Document:
    if _RESULTS.match(content):
        raise DataError(
            "it is a list of results, which has no images or categories. Pass the annotations that it was scored on"
        )
    try:
        document = _decode_json(content, Document)
    except msgspec.ValidationError as error:
        raise DataError(_explain_invalid(content, str(error))) from error
    if document.annotations:
        first = document.annotations[0]
        if first.segments_info != _ABSENT:
            raise DataError("it is a panoptic file, and those are not supported. Pass an instances file")
    return document


def _explain_invalid(content: Bytes, problem: str) -> str:
    if match := re.search(r"`\$\.annotations\[(\d+)\]", problem):
        try:
            document = _decode_json(content, _RawDocument)
            entry = _decode_json(document.annotations[int(match[1])], dict)
        except msgspec.ValidationError:
            pass
        else:
            name = _describe_annotation(document.images, entry.get("id"), entry.get("image_id"))
            return f"{name}: {problem}. Mend it or remove it"
    if "`$." in problem:
        return f"{problem}. Mend that entry"
    return (
        f"it is not a COCO file, with images, annotations and categories ({problem}). "
        "If it is a labelling tool's own JSON, export it as COCO"
    )


def _describe_annotation(images: list[Image], annotation_id: object, image_id: object) -> str:
    name = next((f" ({image.file_name:.200})" for image in images if str(image.id) == str(image_id)), "")
    which = "an annotation" if annotation_id is None else f"annotation {annotation_id!r:.80}"
    return f"{which} of image {image_id!r:.80}{name}"


class _Rle(Struct):
    size: tuple[Side, Side]
    counts: list[Annotated[int, Meta(ge=0, le=_MAX_PIXELS)]] | str


_RLE = msgspec.json.Decoder(_Rle | None, strict=False)


class _Polygons(NamedTuple):
    numbers: Array
    owners: Array
    lengths: Array
    """For each polygon, the index of its annotation, and how many numbers it has."""
    others: Array
    """The annotations that have something else."""


@dataclass(frozen=True)
class Masks:
    """Each object's polygons or run lengths, or neither. As polygons, runs would take ten times the memory."""

    polygons: Polygons
    counts: Array
    starts: Array
    """Where each object's counts start."""

    @property
    def absent(self) -> Array:
        """Whether each object has no mask."""
        return np.asarray(starts_to_counts(self.polygons.starts) + starts_to_counts(self.starts) == 0)


def parse_boxes(annotations: Sequence[Annotation]) -> Array:
    """Return the boxes as float32 corners."""
    xywh = (
        box if (box := annotation.bbox) and len(box) == 4 else _derive_box(annotation)
        for annotation in annotations
    )
    boxes = np.fromiter(chain.from_iterable(xywh), np.float64, 4 * len(annotations)).reshape(-1, 4)
    if (index := _find_invalid(boxes)) is not None:
        raise ObjectError(annotations[index // 4], f"its bbox is {boxes[index // 4].tolist()}")
    if not _has_corner_boxes(annotations):
        boxes[:, 2:] += boxes[:, :2]
    return boxes.astype(np.float32)


def parse_masks(annotations: Sequence[Annotation], owners: Array, sizes: Array) -> Masks:
    """Parse the polygons and RLE. `owners` has each annotation's row in `sizes`.

    A size that is not stated is filled in from RLE, for the image to match.
    """
    parsed = _parse_polygons(annotations)
    counts, lengths = bytearray(), np.zeros(len(annotations), np.int64)
    for number in parsed.others.tolist():
        if rle := _parse_rle(annotations[number]):
            runs = _decode_runs(annotations[number], rle, sizes[owners[number]])
            counts += runs.data
            lengths[number] = len(runs)
    has_area = parsed.lengths >= 6
    numbers = parsed.numbers if has_area.all() else parsed.numbers[has_area.repeat(parsed.lengths)]
    ring_counts = np.bincount(parsed.owners[has_area], minlength=len(annotations))
    polygons = Polygons(
        numbers.reshape(-1, 2), counts_to_starts(parsed.lengths[has_area] // 2), counts_to_starts(ring_counts)
    )
    return Masks(polygons, np.frombuffer(counts, np.int32), counts_to_starts(lengths))


def fill_boxes(masks: Masks, boxes: Array) -> Masks:
    """Give each object that has no mask its box as a polygon."""
    if not (absent := masks.absent).any():
        return masks
    count = int(absent.sum())
    corners = boxes[absent][:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2)
    combined = Polygons.concat(
        [masks.polygons, Polygons(corners, 4 * np.arange(count + 1), np.arange(count + 1))]
    )
    chosen = np.where(absent, len(absent) + absent.cumsum() - 1, np.arange(len(absent)))
    return replace(masks, polygons=combined.take(chosen))


def parse_keypoints(annotations: Sequence[Annotation], counts: dict[int | None, int]) -> Array:
    """Return the keypoints as (n, K, 3). `counts` says how many each category names.

    Objects that have fewer than the most, or none, are padded with invisible ones.
    """
    numbers, lengths = array("d"), []
    for annotation in annotations:
        try:
            values = _KEYPOINTS.decode(annotation.keypoints) or ()
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ObjectError(
                annotation, f"its keypoints are not a flat list of numbers ({error})"
            ) from error
        count = counts.get(annotation.category_id) or -(-len(values) // 3)
        if len(values) not in (0, 3 * count):
            raise ObjectError(
                annotation,
                f"its keypoints have {len(values)} numbers, not x, y and visibility for each of {count}",
            )
        numbers.extend(values)
        lengths.append(len(values) // 3)
    triples = np.asarray(numbers).reshape(-1, 3)
    if (index := _find_invalid(triples)) is not None:
        number = bisect(counts_to_starts(lengths), index // 3) - 1
        raise ObjectError(annotations[number], f"it has the keypoint {triples[index // 3].tolist()}")
    max_count = max([0, *counts.values(), *lengths])
    points = np.zeros((len(annotations), max_count, 3), np.float32)
    points[np.arange(max_count) < np.array(lengths, np.int64)[:, None]] = triples
    return points


def _parse_polygons(annotations: Sequence[Annotation]) -> _Polygons:
    numbers = bytearray()
    rings = [np.empty((0, 2), np.int64)]
    others = np.empty(len(annotations), bool)
    for first in range(0, len(annotations), _ANNOTATIONS_AT_ONCE):
        texts = [annotation.segmentation for annotation in annotations[first : first + _ANNOTATIONS_AT_ONCE]]
        text = np.frombuffer(b"".join(texts), np.uint8)
        floats, lists = np.empty(len(text) // 2, np.float32), np.empty((len(text) // 3, 2), np.int64)
        starts = counts_to_starts([*map(len, texts)])
        count, ring_count = kernels.parsing.parse_polygons(
            floats, lists, others[first : first + _ANNOTATIONS_AT_ONCE], text, starts
        )
        numbers += floats[:count].data
        rings.append(lists[:ring_count] + np.array([first, 0]))
    owners, lengths = np.concatenate(rings).T
    if len(unpaired := owners[lengths % 2 == 1]):
        raise ObjectError(annotations[unpaired[0]], "one of its polygons is not a list of x and y in pairs")
    flat = np.frombuffer(numbers, np.float32)
    if (index := _find_invalid(flat)) is not None:
        number = owners[bisect(counts_to_starts(lengths), index) - 1]
        raise ObjectError(annotations[number], f"a polygon has the number {flat[index]}")
    return _Polygons(flat, owners, lengths, np.flatnonzero(others))


def _parse_rle(annotation: Annotation) -> _Rle | None:
    try:
        return _RLE.decode(annotation.segmentation)
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = f" ({error})" if bytes(annotation.segmentation).startswith(b"{") else ""
        raise ObjectError(annotation, f"its segmentation is neither polygons nor RLE{cause}") from error


def _find_invalid(numbers: Array) -> int | None:
    """Return the flat index of the first number that is NaN, or too large to compute with."""
    if -_MAX_COORDINATE < numbers.min(initial=0) <= numbers.max(initial=0) < _MAX_COORDINATE:
        return None
    return int(np.argmin(np.abs(numbers) < _MAX_COORDINATE))


def _has_corner_boxes(annotations: Sequence[Annotation]) -> bool:
    """Whether a converter wrote x1, y1, x2, y2 into every bbox, as the polygons or the areas then show."""
    votes = []
    for annotation in annotations[:: len(annotations) // _SAMPLED_BOXES + 1]:
        if not annotation.bbox or len(annotation.bbox) != 4:
            return False
        x, y, right, bottom = annotation.bbox
        if right < x or bottom < y:
            return False
        if len(points := _decode_points(annotation)):
            far = points.max(axis=0)
            as_corners, as_sizes = (
                abs(far - corner).max() <= 1 for corner in ((right, bottom), (x + right, y + bottom))
            )
        else:
            areas = (right - x) * (bottom - y), right * bottom
            as_corners, as_sizes = (abs(area - (annotation.area or np.inf)) <= 1e-3 * area for area in areas)
        votes.append(int(as_corners) - int(as_sizes))
    return 2 * sum(votes) > len(votes) and min(votes) >= 0


def _decode_points(annotation: Annotation) -> Array:
    """Return the points of its polygons, if it has valid ones. No kernel is needed, as only a few are looked at."""
    with suppress(msgspec.DecodeError, ValueError):
        return np.array([*chain.from_iterable(_POLYGONS.decode(annotation.segmentation))]).reshape(-1, 2)
    return np.empty((0, 2))


def _derive_box(annotation: Annotation) -> tuple[float, ...]:
    """Return the xywh box round the polygons, RLE or keypoints of an annotation that has no bbox."""
    if annotation.bbox:
        raise ObjectError(
            annotation,
            f"its bbox has {len(annotation.bbox)} numbers, not 4 (oriented boxes are not supported)",
        )
    polygons = _parse_polygons([annotation])
    points = polygons.numbers.reshape(-1, 2)
    if len(polygons.others) and (rle := _parse_rle(annotation)):
        counts = _decode_runs(annotation, rle, np.zeros(2, np.int64))
        outlines = Polygons.from_rle(counts, np.array([0, len(counts)]), np.array(rle.size[:1]))
        points = outlines.points if len(outlines.points) else np.zeros((1, 2))
    elif not len(points) and len(keypoints := parse_keypoints([annotation], {})[0]):
        points = keypoints[keypoints[:, 2] > 0, :2] if keypoints[:, 2].any() else np.zeros((1, 2))
        if np.ptp(points, axis=0).min() == 0 and keypoints[:, 2].any():  # a box with no area would be removed
            points = np.vstack([points - 0.5, points + 0.5])
    if not len(points):
        raise ObjectError(annotation, "it has no bbox, and no polygon, RLE or keypoints to take one from")
    xs, ys = points.T.tolist()
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def _decode_runs(annotation: Annotation, rle: _Rle, size: Array) -> Array:
    """Return the run lengths, checked against the image's `size`, which is filled in if it is not stated."""
    height, width = rle.size
    if not 0 < height * width <= _MAX_PIXELS:
        raise ObjectError(
            annotation, f"its RLE is {height}x{width}, but may have 1 to {_MAX_PIXELS:,} pixels"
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
        counts, total = kernels.parsing.decode_rle(text, _MAX_PIXELS)
        if total < 0:
            raise ObjectError(annotation, "the text of its RLE is damaged, or is not in COCO's code")
    else:
        counts, total = np.array(rle.counts, np.int32), sum(rle.counts)
    if total != height * width:
        raise ObjectError(annotation, f"its RLE covers {total:,} pixels, but has the size {height}x{width}")
    return counts
