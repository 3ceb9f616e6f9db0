"""Parsing YOLO's label files. The count of numbers in a row tells whether it is a box, a polygon or a pose."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.lazy import Files
from feedline.batch.objects import Annotations, Polygons, counts_to_starts, starts_to_counts, to_xyxy
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array
from feedline.io.mapping import Bytes
from feedline.io.text import decode_text
from feedline.sources.detection.table import AnnotationWarnings
from feedline.sources.paths import name_file_in_errors

MAX_CLASSES = 100_000
_MAX_FILE_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 20
_BOX, _SCORED_BOX, _TRIANGLE, _QUADRILATERAL = 4, 5, 6, 8  # how many numbers follow the class
_MIN_ROWS_FOR_POSES = 10
"""It takes this many rows, all of one length, to suspect that they are poses."""


class _Rows(NamedTuple):
    """Rows of numbers from several files. Every field but `values` has an element for each row."""

    values: Array
    """The numbers of all rows, one after another."""
    starts: Array
    """Where the row's coordinates start in `values`. Its class is just before."""
    counts: Array
    """How many coordinates the row has."""
    images: Array
    lines: Array

    @property
    def labels(self) -> Array:
        return np.asarray(self.values[self.starts - 1])

    def select(self, mask: Array) -> "_Rows":
        return _Rows(self.values, *(column[mask] for column in self[1:]))

    def get_columns(self, start: int, stop: int) -> Array:
        """Return these coordinates of every row."""
        return np.asarray(self.values[self.starts[:, None] + np.arange(start, stop)])

    def get_points(self) -> tuple[Array, Array]:
        """Return the points of rows that are polygons, and the offsets at which each row's start and end."""
        offsets = counts_to_starts(self.counts)
        indices = np.arange(offsets[-1]) + (self.starts - offsets[:-1]).repeat(self.counts)
        return self.values[indices].reshape(-1, 2), offsets // 2


@dataclass
class LabelReader:
    """Reads and checks the label files of a split, about a megabyte at a time."""

    images: Sequence[str]
    files: Sequence[str | None]
    """Each image's label file, if it has one."""
    classes: Collection[int] | None
    """The class numbers that have a name, if any do."""
    keypoint_shape: tuple[int, int] | None
    masks: bool
    keypoints: bool
    warnings: AnnotationWarnings
    repeats: dict[int, list[tuple[int, str]]] = field(default_factory=dict)
    """The duplicate rows that `read` left out, as `AnnotatedTable.repeats` has them."""
    _row_lengths: Counter[int] = field(default_factory=Counter)

    def read(self) -> Annotations:
        """Return every image's objects. Boxes are corners, and coordinates are still fractions of the image's size."""
        chunks, chunk_lines = [], []
        for images, rows in self._parse_chunks():
            self._check_rows(rows)
            rows = self._drop_repeats(rows)
            chunks.append(self._make_objects(rows, images))
            chunk_lines.append(rows.lines)
        objects, lines = Annotations.concat(chunks), np.concatenate(chunk_lines)
        owners = objects.owners
        if len(lines):
            self._check_dataset(objects, self._describe(owners[0], lines[0]))
        self.warnings.check_boxes(
            objects, lambda index: self._describe(owners[index], lines[index]), normalized=True
        )
        return objects

    def _describe(self, image: int, line: int) -> str:
        return f"{self.files[image]}, line {line} (of {os.path.basename(self.images[image])})"

    def _read_files(self) -> Iterator[bytes]:
        """Yield the text of each image's label file, ended by a newline."""
        paths, buffers = [path for path in self.files if path], Buffers()
        groups = _LabelFiles(paths, lambda: os.path.dirname(paths[0])).read_groups(buffers)
        contents = (content for _, ranges in groups for content in ranges.load(buffers))
        for path in self.files:
            try:
                content = next(contents) if path else b""
            except RowError as error:
                raise DataError(f"Cannot read {path}: {error}") from error.__cause__
            if not content.isascii() or b"\0" in content:
                with name_file_in_errors(str(path)):
                    content = _normalize_text(content)
            yield content + b"\n"

    def _parse_chunks(self) -> Iterator[tuple[range, _Rows]]:
        """Yield a range of images and their rows, for each chunk."""
        texts, size = [], 0
        for stop, content in enumerate(self._read_files(), 1):
            texts.append(content)
            size += len(content)
            if size >= _CHUNK_BYTES or stop == len(self.files):
                images = range(stop - len(texts), stop)
                yield images, _parse_rows(texts, images.start)
                texts, size = [], 0

    def _check_rows(self, rows: _Rows) -> None:
        is_unreadable = np.logical_or.reduceat(~(np.abs(rows.values) < 1e9), rows.starts - 1)
        self._refuse(
            rows, is_unreadable, "it must hold only numbers, with spaces between them and points for decimals"
        )
        is_box = (rows.counts == _BOX) | (rows.counts == _SCORED_BOX)
        if self.keypoint_shape:
            expected = _BOX + self.keypoint_shape[0] * self.keypoint_shape[1]
            problem = f"with kpt_shape {[*self.keypoint_shape]}, a row has {1 + expected} numbers"
            self._refuse(rows, ~is_box & (rows.counts != expected), problem)
        else:
            self._refuse(
                rows,
                ~is_box & ((rows.counts < _TRIANGLE) | (rows.counts % 2 == 1)),
                "a row is a class and then a box of 4 numbers, or 3 or more points. Poses need kpt_shape in the YAML",
            )
        labels = rows.labels
        is_invalid = (labels % 1 != 0) | (labels < 0) | (labels >= MAX_CLASSES)
        self._refuse(
            rows, is_invalid, f"a row starts with its class, a whole number from 0 to {MAX_CLASSES - 1:,}"
        )
        if self.classes is not None:
            known = f"{len(self.classes):,} names, from {min(self.classes)} to {max(self.classes)}"
            self._refuse(
                rows, ~np.isin(labels, [*self.classes]), f"its class is not among the dataset's {known}"
            )
        scored = rows.select(rows.counts == _SCORED_BOX)
        self._refuse(
            scored,
            np.abs(scored.get_columns(_BOX, _SCORED_BOX)[:, 0] - 0.5) > 0.5,
            "its sixth number is no confidence from 0 to 1. If it is an angle, oriented boxes are not supported",
        )

    def _refuse(self, rows: _Rows, is_bad: Array, problem: str) -> None:
        """Raise an error that quotes the first bad row, if there is one."""
        if not is_bad.any():
            return
        row = is_bad.argmax()
        image, line = rows.images[row], rows.lines[row]
        with open(str(self.files[image]), "rb") as file:
            text = b"".join(_normalize_text(file.read()).splitlines()[line - 1 : line]).decode()
        quoted = f"{text[:60]}..." if len(text) > 60 else text
        raise DataError(
            f"{self._describe(image, line)} is {quoted!r}, with {rows.counts[row] + 1} value(s), but {problem}. "
            "Mend the row or remove it"
        )

    def _drop_repeats(self, rows: _Rows) -> _Rows:
        """Drop rows that repeat an earlier one in their file. Only rows with equal sums are compared."""
        sums = np.add.reduceat(rows.values, rows.starts - 1)
        order = np.lexsort((sums, rows.images))
        is_like_next = (np.diff(sums[order]) == 0) & (np.diff(rows.images[order]) == 0)
        is_repeat, first_rows = np.zeros(len(sums), bool), dict[object, int]()
        for row in np.union1d(order[:-1][is_like_next], order[1:][is_like_next]):
            start, image = rows.starts[row], int(rows.images[row])
            key = image, rows.values[start - 1 : start + rows.counts[row]].tobytes()
            if (original := first_rows.setdefault(key, row)) != row:
                is_repeat[row] = True
                index = int((~is_repeat[np.searchsorted(rows.images, image) : original]).sum())
                self.repeats.setdefault(image, []).append(
                    (index, f"{self.files[image]}, line {rows.lines[row]}")
                )
        return rows.select(~is_repeat)

    def _make_objects(self, rows: _Rows, images: range) -> Annotations:
        is_polygon = (rows.counts >= _TRIANGLE) & (self.keypoint_shape is None)
        points, rings = rows.select(is_polygon).get_points()
        boxes = to_xyxy(rows.get_columns(0, _BOX), "cxcywh")
        boxes[is_polygon] = np.hstack(
            [extreme.reduceat(points, rings[:-1]) for extreme in (np.minimum, np.maximum)]
        )
        fields: dict[str, Array] = {"boxes": boxes.astype(np.float32), "labels": rows.labels.astype(np.int64)}
        if self.keypoints:
            fields["keypoints"] = self._make_keypoints(rows)
        self._row_lengths.update(rows.counts.tolist())
        polygons = _make_polygons(is_polygon, points, rings, boxes) if self.masks else None
        starts = counts_to_starts(np.bincount(rows.images - images.start, minlength=len(images)))
        return Annotations(starts, fields, np.zeros((len(images), 2), np.int64), polygons)

    def _make_keypoints(self, rows: _Rows) -> Array:
        """Return x, y and visibility for each keypoint of each row. A row that is only a box has zeros."""
        assert self.keypoint_shape
        count, width = self.keypoint_shape
        is_pose = rows.counts > _SCORED_BOX
        poses = rows.select(is_pose)
        points = poses.get_columns(_BOX, _BOX + count * width).reshape(-1, count, width)
        if width == 2:  # tools write an unlabelled keypoint as (0, 0), or below
            is_labelled = (points > 0).any(axis=2, keepdims=True) & (points >= 0).all(axis=2, keepdims=True)
            points = np.concatenate([points, 2 * is_labelled], axis=2)
        problem = "a keypoint's third number is its visibility, from 0 to 2"
        self._refuse(poses, (np.abs(points[..., 2] - 1) > 1).any(axis=1), problem)
        is_outside = (np.abs(points[..., :2] - 0.5) > 0.55).any(axis=2) & (points[..., 2] > 0)
        outside = poses.select(np.asarray(is_outside.any(axis=1)))
        if len(outside.lines):
            problem = "rows have keypoints far outside their image, which get visibility 0"
            self.warnings.add(
                problem, self._describe(outside.images[0], outside.lines[0]), len(outside.lines)
            )
        keypoints = np.zeros((len(is_pose), count, 3), np.float32)
        keypoints[is_pose] = points
        return keypoints

    def _check_dataset(self, objects: Annotations, first_row: str) -> None:
        """Raise for mistakes that show only in all the rows together."""
        longest = max(self._row_lengths)
        if (objects.boxes.max(axis=1) > 2).mean() > 0.5:
            raise DataError(
                f"From {first_row} on, most boxes seem to be in pixels. YOLO's numbers are shares of the image's "
                "width and height, from 0 to 1. Divide them by those"
            )
        if self.masks and (self.keypoint_shape or longest < _TRIANGLE):
            raise DataError(
                f"From {first_row} on, no row is a polygon, so there are no masks. Leave masks=True out"
            )
        are_alike = len(self._row_lengths) == 1 and len(objects.boxes) >= _MIN_ROWS_FOR_POSES
        if are_alike and longest > _QUADRILATERAL and not (self.masks or self.keypoint_shape):
            raise DataError(
                f"From {first_row} on, every row has {longest + 1} numbers, as poses do. If they are poses, give "
                "kpt_shape in a data.yaml. If they are polygons, pass masks=True"
            )


class _LabelFiles(Files):
    """Files with a limit on their size."""

    def _read(self, row: int) -> Bytes:
        # Only a file that is too large to read together with others comes here.
        if os.path.isfile(path := self.paths[row]) and os.path.getsize(path) > _MAX_FILE_BYTES:
            raise RowError(row, f"it is over {_MAX_FILE_BYTES >> 20} MiB, too large for one image's labels")
        return super()._read(row)


def _normalize_text(content: bytes) -> bytes:
    """Convert text in any encoding, with any kind of space, to UTF-8 with plain spaces and newlines."""
    lines = decode_text(content, errors="replace").replace("\0", "?").splitlines()
    return "\n".join(" ".join(line.split()) for line in lines).encode(errors="replace")


def _parse_rows(texts: Sequence[bytes], first_image: int) -> _Rows:
    text = np.frombuffer(b"".join(texts), np.uint8)
    values, rows = np.empty(len(text) // 2), np.empty((len(text) // 2, 3), np.int64)
    value_count, row_count = kernels.parsing.parse_number_rows(
        text, counts_to_starts([*map(len, texts)])[1:], values, rows
    )
    files, lines, starts = rows[:row_count].T.copy()
    return _Rows(
        values[:value_count], starts + 1, np.diff(starts, append=value_count) - 1, files + first_image, lines
    )


def _make_polygons(is_polygon: Array, points: Array, rings: Array, boxes: Array) -> Polygons:
    """Make one ring for each row: its polygon, or else its box."""
    counts = np.full(len(boxes), 4)
    counts[is_polygon] = starts_to_counts(rings)
    is_from_polygon, all_points = is_polygon.repeat(counts), np.empty((counts.sum(), 2), np.float32)
    all_points[is_from_polygon] = points
    all_points[~is_from_polygon] = boxes[~is_polygon][:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2)
    return Polygons(all_points, counts_to_starts(counts), np.arange(len(boxes) + 1))
