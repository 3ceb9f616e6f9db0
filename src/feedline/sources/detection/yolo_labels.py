"""YOLO's label files. The count of numbers tells, row by row, whether it is a box, a polygon or a pose."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.lazy import Files
from feedline.batch.objects import Annotations, Polygons, as_corners, counts_of, starts_of
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array
from feedline.io.text import decode_text
from feedline.sources.detection.table import Flaws
from feedline.sources.paths import name_file_in_errors

MAX_CLASSES = 100_000
_LARGEST_FILE, _CHUNK_BYTES = 64 << 20, 1 << 20
_BOX, _SCORED_BOX, _TRIANGLE, _QUADRILATERAL = 4, 5, 6, 8  # numbers after the class
_ENOUGH_TO_JUDGE = 10


class _Rows(NamedTuple):
    values: Array
    firsts: Array
    """Where each row's coordinates start among the values. Its class is just before."""
    counts: Array
    """Of its coordinates."""
    images: Array
    lines: Array

    def only(self, chosen: Array) -> "_Rows":
        return _Rows(self.values, *(each[chosen] for each in self[1:]))

    def columns(self, start: int, stop: int) -> Array:
        return np.asarray(self.values[self.firsts[:, None] + np.arange(start, stop)])

    def points(self) -> tuple[Array, Array]:
        """Of polygons, and where each one's start."""
        starts = starts_of(self.counts)
        places = np.arange(starts[-1]) + (self.firsts - starts[:-1]).repeat(self.counts)
        return self.values[places].reshape(-1, 2), starts // 2


class _LabelFiles(Files):
    def _read(self, row: int) -> bytes:
        """Only a file that is too large to read with others comes here."""
        if os.path.isfile(path := self.paths[row]) and os.path.getsize(path) > _LARGEST_FILE:
            raise RowError(row, f"it is over {_LARGEST_FILE >> 20} MiB, too large for one image's labels")
        return super()._read(row)


@dataclass
class LabelReader:
    images: Sequence[str]
    files: Sequence[str | None]
    """The labels of each image, if it has any."""
    classes: Collection[int] | None
    """The numbers that have a name."""
    pose: tuple[int, int] | None
    masks: bool
    keypoints: bool
    flaws: Flaws
    repeats: dict[int, list[tuple[int, str]]] = field(default_factory=dict)
    """As `AnnotatedTable` has them."""
    _lengths: Counter[int] = field(default_factory=Counter)

    def read(self) -> Annotations:
        """Boxes are corners, and all coordinates are still shares of the image's size."""
        parts, lines = [], []
        for span, rows in self._chunks():
            self._check(rows)
            rows = self._without_repeats(rows)
            parts.append(self._objects(rows, span))
            lines.append(rows.lines)
        objects, line = Annotations.concatenated(parts), np.concatenate(lines)
        owners = objects.owners
        if len(line):
            self._judge_whole(objects, self._place(owners[0], line[0]))
        self.flaws.judge_boxes(objects, lambda at: self._place(owners[at], line[at]), normalized=True)
        return objects

    def _place(self, image: int, line: int) -> str:
        return f"{self.files[image]}, line {line} (of {os.path.basename(self.images[image])})"

    def _contents(self) -> Iterator[bytes]:
        """For each image."""
        paths = [path for path in self.files if path]
        groups = _LabelFiles(paths, lambda: os.path.dirname(paths[0])).groups(buffers := Buffers())
        contents = (content for _, spans in groups for content in spans.load(buffers))
        for path in self.files:
            try:
                content = next(contents) if path else b""
            except RowError as error:
                raise DataError(f"Cannot read {path}: {error}") from error.__cause__
            if not content.isascii() or b"\0" in content:
                with name_file_in_errors(str(path)):
                    content = _plain(content)
            yield content + b"\n"

    def _chunks(self) -> Iterator[tuple[range, _Rows]]:
        texts, size = [], 0
        for stop, content in enumerate(self._contents(), 1):
            texts.append(content)
            if (size := size + len(content)) >= _CHUNK_BYTES or stop == len(self.files):
                span = range(stop - len(texts), stop)
                yield span, _parsed(texts, span.start)
                texts, size = [], 0

    def _check(self, rows: _Rows) -> None:
        unreadable = np.logical_or.reduceat(~(np.abs(rows.values) < 1e9), rows.firsts - 1)
        self._refuse(
            rows, unreadable, "it must hold only numbers, with spaces between them and points for decimals"
        )
        is_box = (rows.counts == _BOX) | (rows.counts == _SCORED_BOX)
        if self.pose:
            wanted = _BOX + self.pose[0] * self.pose[1]
            problem = f"with kpt_shape {[*self.pose]}, a row has {1 + wanted} numbers"
            self._refuse(rows, ~is_box & (rows.counts != wanted), problem)
        else:
            self._refuse(
                rows,
                ~is_box & ((rows.counts < _TRIANGLE) | (rows.counts % 2 == 1)),
                "a row is a class and then a box of 4 numbers, or 3 or more points. Poses need kpt_shape in the YAML",
            )
        labels = rows.values[rows.firsts - 1]
        unfit = (labels % 1 != 0) | (labels < 0) | (labels >= MAX_CLASSES)
        self._refuse(
            rows, unfit, f"a row starts with its class, a whole number from 0 to {MAX_CLASSES - 1:,}"
        )
        if self.classes is not None:
            known = f"{len(self.classes):,} names, from {min(self.classes)} to {max(self.classes)}"
            self._refuse(
                rows, ~np.isin(labels, [*self.classes]), f"its class is not among the dataset's {known}"
            )
        scored = rows.only(rows.counts == _SCORED_BOX)
        self._refuse(
            scored,
            np.abs(scored.columns(_BOX, _SCORED_BOX)[:, 0] - 0.5) > 0.5,
            "its sixth number is no confidence from 0 to 1. If it is an angle, oriented boxes are not supported",
        )

    def _refuse(self, rows: _Rows, bad: Array, problem: str) -> None:
        for row in np.flatnonzero(bad)[:1]:
            image, line = rows.images[row], rows.lines[row]
            with open(str(self.files[image]), "rb") as file:
                text = b"".join(_plain(file.read()).splitlines()[line - 1 : line]).decode()
            raise DataError(
                f"{self._place(image, line)} is {text[:60] + '...' * (len(text) > 60)!r}, with "
                f"{rows.counts[row] + 1} value(s), but {problem}. Mend the row or remove it"
            )

    def _count(self, rows: _Rows, what: str) -> None:
        if len(rows.lines):
            self.flaws.add(what, self._place(rows.images[0], rows.lines[0]), len(rows.lines))

    def _without_repeats(self, rows: _Rows) -> _Rows:
        """Only rows of one file with one sum are compared."""
        sums = np.add.reduceat(rows.values, rows.firsts - 1)
        order = np.lexsort((sums, rows.images))
        alike = (np.diff(sums[order]) == 0) & (np.diff(rows.images[order]) == 0)
        repeated, seen = np.zeros(len(sums), bool), dict[object, int]()
        for row in np.union1d(order[:-1][alike], order[1:][alike]):
            first = rows.firsts[row]
            key = rows.images[row], rows.values[first - 1 : first + rows.counts[row]].tobytes()
            if (earlier := seen.setdefault(key, row)) != row:
                repeated[row], image = True, int(rows.images[row])
                number = int((~repeated[np.searchsorted(rows.images, image) : earlier]).sum())
                place = f"{self.files[image]}, line {rows.lines[row]}"
                self.repeats.setdefault(image, []).append((number, place))
        return rows.only(~repeated)

    def _objects(self, rows: _Rows, span: range) -> Annotations:
        is_polygon = (rows.counts >= _TRIANGLE) & (self.pose is None)
        points, rings = rows.only(is_polygon).points()
        boxes = as_corners(rows.columns(0, _BOX), "cxcywh")
        boxes[is_polygon] = np.hstack([end.reduceat(points, rings[:-1]) for end in (np.minimum, np.maximum)])
        fields = {"boxes": boxes.astype(np.float32), "labels": rows.values[rows.firsts - 1].astype(np.int64)}
        if self.keypoints:
            fields["keypoints"] = self._keypoints(rows)
        self._lengths.update(rows.counts.tolist())
        outlines = None
        if self.masks:
            outlines = _outlines(is_polygon, points, rings, boxes)
        starts = starts_of(np.bincount(rows.images - span.start, minlength=len(span)))
        return Annotations(starts, fields, np.zeros((len(span), 2), np.int64), outlines)

    def _keypoints(self, rows: _Rows) -> Array:
        assert self.pose
        (count, width), posed = self.pose, rows.only(is_pose := rows.counts > _SCORED_BOX)
        given = posed.columns(_BOX, _BOX + count * width).reshape(-1, count, width)
        if width == 2:  # tools write one that is unlabelled as (0, 0), or below
            is_labelled = (given > 0).any(axis=2, keepdims=True) & (given >= 0).all(axis=2, keepdims=True)
            given = np.concatenate([given, 2 * is_labelled], axis=2)
        problem = "a keypoint's third number is its visibility, from 0 to 2"
        self._refuse(posed, (np.abs(given[..., 2] - 1) > 1).any(axis=1), problem)
        outside = ((np.abs(given[..., :2] - 0.5) > 0.55).any(axis=2) & (given[..., 2] > 0)).any(axis=1)
        self._count(
            posed.only(np.asarray(outside)),
            "rows have keypoints far outside their image, which get visibility 0",
        )
        keypoints = np.zeros((len(is_pose), count, 3), np.float32)
        keypoints[is_pose] = given
        return keypoints

    def _judge_whole(self, objects: Annotations, first: str) -> None:
        """What no one row shows."""
        total, longest = len(objects.boxes), max(self._lengths)
        if (objects.boxes.max(axis=1) > 2).mean() > 0.5:
            raise DataError(
                f"From {first} on, most boxes seem to be in pixels. YOLO's numbers are shares of the image's "
                "width and height, from 0 to 1. Divide them by those"
            )
        if self.masks and (self.pose or longest < _TRIANGLE):
            raise DataError(
                f"From {first} on, no row is a polygon, so there are no masks. Leave masks=True out"
            )
        are_alike = len(self._lengths) == 1 and longest > _QUADRILATERAL and total >= _ENOUGH_TO_JUDGE
        if are_alike and not (self.masks or self.pose):
            raise DataError(
                f"From {first} on, every row has {longest + 1} numbers, as poses do. If they are poses, give "
                "kpt_shape in a data.yaml. If they are polygons, pass masks=True"
            )


def _plain(content: bytes) -> bytes:
    """From any encoding, with any kind of space."""
    lines = decode_text(content, errors="replace").replace("\0", "?").splitlines()
    return "\n".join(" ".join(line.split()) for line in lines).encode(errors="replace")


def _parsed(texts: Sequence[bytes], first_image: int) -> _Rows:
    text = np.frombuffer(b"".join(texts), np.uint8)
    values, rows = np.empty(len(text) // 2), np.empty((len(text) // 2, 3), np.int64)
    count, made = kernels.parsing.rows_of_numbers(text, starts_of([*map(len, texts)])[1:], values, rows)
    files, lines, starts = rows[:made].T.copy()
    return _Rows(values[:count], starts + 1, np.diff(starts, append=count) - 1, files + first_image, lines)


def _outlines(is_polygon: Array, points: Array, rings: Array, boxes: Array) -> Polygons:
    """One ring for each row: its polygon, or else its box."""
    counts = np.full(len(boxes), 4)
    counts[is_polygon] = counts_of(rings)
    of_polygon, joined = is_polygon.repeat(counts), np.empty((counts.sum(), 2), np.float32)
    joined[of_polygon] = points
    joined[~of_polygon] = boxes[~is_polygon][:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2)
    return Polygons(joined, starts_of(counts), np.arange(len(boxes) + 1))
