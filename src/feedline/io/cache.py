"""The files behind `Dataset.cache`. A cell is the value of one column in one row.

A cell is five int64 (height, width, and how many objects, rings and points), then a record for each object, the
length of each ring as int64, and the points as float64.

Each line is a JSON list of `[path, stamp]` pairs. It is written before the rows that it covers, so a line that a
kill cut short covers none, and is passed over.
"""

import contextlib
import json
import math
import os
import struct
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, Values
from feedline.batch.lazy import ByteRanges, Gather, ImageViews, RaggedImages, Stack
from feedline.batch.objects import VISIBLE, Annotations, Polygons, counts_of, starts_of
from feedline.core.files import FileReads, stamp_of
from feedline.core.progress import explaining
from feedline.core.spec import Array, ObjectsSpec, Spec, either, is_text, known_shape
from feedline.core.threads import Lock, chunks, drain, uninterrupted
from feedline.io.append_log import AppendOnlyFile, is_networked, lock_for_writing

_HEADER = struct.Struct("=5q")
_RINGS = "\0rings"


CELL, OFFSET, SIZE, SHAPE, CHECKSUM = 0, 1, 2, 3, -1
"""The int64 fields of a record. The shape has a field for each axis of the column that has most."""

Stamps = list[tuple[str, str]]
_FILES_AT_ONCE = 4096


_ALIGNMENT = 16  # enough for any dtype


def _record(spec: ObjectsSpec) -> np.dtype[np.void]:
    own = [(name, each.dtype, known_shape(each)) for name, each in spec.fields.items() if name != "masks"]
    return np.dtype([*own, (VISIBLE, np.float32), (_RINGS, np.int64)])


def packed(objects: Annotations) -> list[Array]:
    records = np.zeros(len(objects.boxes), _record(objects.spec))
    for name, values in objects.fields.items():
        records[name] = values
    outlines = objects.polygons or Polygons(np.empty((0, 2)), starts_of([]), starts_of(records[_RINGS]))
    records[_RINGS] = counts_of(outlines.starts)
    sections = records, counts_of(outlines.rings), outlines.points.astype(np.float64, copy=False)
    bounds = np.column_stack(
        [objects.starts, rings := outlines.starts[objects.starts], outlines.rings[rings]]
    ).tolist()
    cells = []
    for size, starts, stops in zip(objects.sizes.tolist(), bounds, bounds[1:], strict=False):
        parts = [section[start:stop] for section, start, stop in zip(sections, starts, stops, strict=True)]
        content = b"".join([_HEADER.pack(*size, *map(len, parts)), *(part.tobytes() for part in parts)])
        cells.append(np.frombuffer(content, np.uint8))
    return cells


def unpacked(cells: Sequence[bytes], spec: ObjectsSpec) -> Annotations:
    record, headers = _record(spec), np.array([*map(_HEADER.unpack_from, cells)], np.int64)
    kinds = record, np.dtype(np.int64), np.dtype((np.float64, 2))
    lengths = headers[:, 2:] * [kind.itemsize for kind in kinds]
    stops = _HEADER.size + lengths.cumsum(axis=1)
    records, rings, points = (
        np.frombuffer(
            bytearray().join(cell[a:z] for cell, a, z in zip(cells, starts, ends, strict=True)), kind
        )
        for kind, starts, ends in zip(kinds, (stops - lengths).T.tolist(), stops.T.tolist(), strict=True)
    )
    fields = {name: records[name].copy() for name in record.names or ()}
    outlines = Polygons(points, starts_of(rings), starts_of(fields.pop(_RINGS)))
    return Annotations(
        starts_of(headers[:, 2]),
        fields,
        headers[:, :2].copy(),
        outlines if "masks" in spec.fields else None,
        spec.box_format,
        spec.normalized,
    )


class Cells(NamedTuple):
    """Some cells of one column, to be stored."""

    contents: Sequence[Array]
    """The bytes of each."""
    sizes: Array
    shapes: Array


def fits(column: Column, spec: Spec) -> bool:
    """Whether a loaded column is as promised. A user's step may not keep to what it gave for the first row."""
    rows = range(len(column) if isinstance(column.values, list) else 1)
    return all(either(found, spec) == spec for found in {column.spec(row) for row in rows})


def cells_of(values: Array | list[Any] | Annotations, spec: Spec) -> Cells:
    if isinstance(values, Annotations):
        return cells_of(packed(values), Spec(np.uint8, (None,)))
    if isinstance(values, np.ndarray) and not is_text(spec):
        stacked: Any = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
        shapes = np.full((len(values), values.ndim - 1), values.shape[1:], np.int64)
        return Cells(stacked, np.full(len(values), stacked.shape[1]), shapes)
    if is_text(spec) and not spec.shape:
        encoded = (each.encode(errors="surrogatepass") if isinstance(each, str) else each for each in values)
        contents = [np.frombuffer(each, np.uint8) for each in encoded]
    else:
        contents = [np.ascontiguousarray(each).reshape(-1).view(np.uint8) for each in values]
    shapes = np.array([each.shape if spec.shape else () for each in values], np.int64)
    return Cells(contents, np.array([*map(len, contents)]), shapes)


def values_of(records: Array, content: Array, spec: Spec) -> Values:
    """Checked records as read-only views of `content`."""
    if isinstance(spec, ObjectsSpec):
        return unpacked(_spans(records, content).load(Buffers()), spec)
    if is_text(spec):
        return _texts(records, content, spec)
    indices, itemsize = np.empty(len(records), np.int64), spec.dtype.itemsize
    shapes = records[:, SHAPE : SHAPE + len(spec.shape)]
    if not kernels.hashing.locate_cells(indices, records, itemsize):
        if spec.dtype == np.uint8 and spec.layout == "HWC" and spec.shape[2] and shapes.all():
            return _framed(records[:, OFFSET] + content.ctypes.data, shapes, content)
        places = zip(shapes.tolist(), records[:, OFFSET].tolist(), strict=True)
        return [np.ndarray(shape, spec.dtype, content, offset) for shape, offset in places]
    # A row may start at any item, so these rows overlap.
    first: Array = np.ndarray(shapes[0].tolist(), spec.dtype, content)
    count = (len(content) - first.nbytes) // itemsize + 1
    rows: Array = np.ndarray((count, *first.shape), spec.dtype, content, strides=(itemsize, *first.strides))
    return _OverlappingRows(Stack([rows]), indices, content)


def _framed(addresses: Array, shapes: Array, content: Array) -> RaggedImages:
    """Photos, with no Python object for each."""
    table, channels = np.zeros(len(shapes), kernels.views.VIEW), int(shapes[0, 2])
    table["address"], table["height"], table["width"] = addresses, shapes[:, 0], shapes[:, 1]
    table["row_step"], table["pixel_step"], table["channel_step"] = shapes[:, 1] * channels, channels, 1
    spec = Spec(np.uint8, (None, None, channels), "HWC")
    return RaggedImages(ImageViews(table, channels, content), shapes[:, :2].copy(), None, spec)


def _spans(records: Array, content: Array) -> ByteRanges:
    return ByteRanges(records[:, OFFSET] + content.ctypes.data, records[:, SIZE].copy(), content)


def _texts(records: Array, content: Array, spec: Spec) -> Values:
    spans = _spans(records, content)
    if spec.dtype.kind == "S" and not spec.shape:
        return spans
    strings = spans.load(Buffers())
    if not spec.shape:
        return [string.decode(errors="surrogatepass") for string in strings]
    arrays: list[Array] = []
    for string, shape in zip(strings, records[:, SHAPE : SHAPE + len(spec.shape)].tolist(), strict=True):
        letters = len(string) // max(math.prod(shape), 1) // (4 if spec.dtype.kind == "U" else 1)
        arrays.append(np.ndarray(shape, f"{spec.dtype.kind}{max(letters, 1)}", string))
    return arrays


@dataclass(frozen=True)
class _OverlappingRows(Gather):
    """NumPy would copy overlapping rows twice."""

    content: Array

    def load(self, buffers: Buffers) -> Array:
        out = buffers.empty((len(self), *self.stack.row_shape), self.stack.dtype)
        if not self.stack.row_shape or not out.size:
            return super().load(buffers)
        kernels.hashing.copy_cells(
            out.reshape(len(out), -1).view(np.uint8), self.content, self.indices, out.itemsize
        )
        return out


def append_stamps(journal: Path, stamps: Stamps) -> None:
    """The caller holds the cache's lock for writing."""
    with journal.open("a", encoding="ascii") as file:
        file.write(f"\n{json.dumps([*dict.fromkeys(stamps)])}\n")


def read_stamps(journal: Path, start: int = 0) -> tuple[Stamps, int]:
    """The stamps from the byte `start` on, and the byte from which to go on next time."""
    stamps: Stamps = []
    with journal.open("rb") as file:
        file.seek(start)
        for line in file:
            if line.endswith(b"\n"):  # else it is still being written
                start += len(line)
                with contextlib.suppress(ValueError, TypeError):
                    stamps += [(str(path), stamp) for path, stamp in json.loads(line)]
    return stamps, start


def find_changed_file(journal: Path) -> str | None:
    """A file that has changed since rows were computed from it, if any has."""
    stamps, _ = read_stamps(journal)

    def find_in(group: Stamps) -> str | None:
        return next((path for path, stamp in group if stamp_of(path) != stamp), None)

    groups = chunks(range(len(stamps)), _FILES_AT_ONCE)
    if len(groups) < 2:
        return find_in(stamps)
    reason = f"Checking {len(stamps):,} files behind the cache for changes"
    with explaining(reason, "Checking", len(groups)) as advance:
        for rows in groups:
            advance()
            if path := find_in(stamps[rows.start : rows.stop]):
                return path
    return None


class Store:
    """With a `salt`, which stands for what the rows were made from, no cell is trusted before its checksum is.

    Memory needs none: only a disk loses writes, or is edited between runs. On a network's disk, another
    machine may overwrite a cell at any time, so it is checked whenever it is read.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        columns: Mapping[str, Spec],
        length: int,
        max_bytes: int,
        salt: int | None,
    ) -> None:
        self.max_bytes, self._salt = max_bytes, salt
        self.growing = all(os.access(path if path.exists() else path.parent, os.W_OK) for path in paths)
        self.journal, self.reads = paths[2], FileReads()
        """Rows are computed under a recording to `reads`, which goes into the journal before they are stored."""
        if self.growing and not self.journal.exists():
            self.journal.touch()
        self._cells, self._index = (AppendOnlyFile(path, "r+" if self.growing else "r") for path in paths[:2])
        self._checks_each_read = salt is not None and is_networked(paths[0])
        self._columns, self._length = columns, length
        self._first_cells = {name: number * length for number, name in enumerate(columns)}
        self._fields = SHAPE + max(len(spec.shape) for spec in columns.values()) + 1
        self._records = np.frombuffer(b"", np.int64).reshape(0, self._fields)
        self._places = np.zeros(len(columns) * length, np.int64)
        """For each cell, the number of its record from 1: negated until checked, and 0 for none."""
        self._lock, self._write_lock = Lock(), Lock()

    def size(self) -> int:
        return self._cells.size() + self._index.size()

    def count(self, names: Sequence[str]) -> int:
        """How many rows have these columns stored."""
        self._catch_up()
        places = (self._places[self._first_cells[name] :][: self._length] for name in names)
        return int(np.logical_and.reduce([each != 0 for each in places]).sum())

    def get(self, name: str, rows: Array) -> Column | None:
        """None unless every row is known to be there. It makes no system call, so it keeps the GIL."""
        records = np.empty((len(rows), self._fields), np.int64)
        with self._lock:
            if not kernels.hashing.find_cells(
                records, self._records, self._places, self._first_cells[name], rows
            ):
                return None
            content = self._cells.content
        if self._checks_each_read and not (sound := self._are_sound(records, content)).all():
            self._places[records[~sound, CELL]] = 0
            return None
        return Column(values_of(records, content, self._columns[name]), self._columns[name].layout)

    def holds(self, name: str, rows: Array) -> Array:
        """A bool for each row, after taking in what other processes have added."""
        self._catch_up()
        cells = self._first_cells[name] + rows
        with self._lock:
            places, records, content = self._places[cells], self._records, self._cells.content
        doubted = places < 0
        known = np.flatnonzero(places > 0)
        doubted[known] = records[places[known] - 1, CELL] != cells[known]
        if len(unchecked := np.flatnonzero(doubted)):
            numbers = np.abs(places[unchecked])
            found = records[numbers - 1]
            sound = (found[:, CELL] == cells[unchecked]) & self._are_sound(found, content)
            with self._lock:
                same = self._places[cells[unchecked]] == places[unchecked]
                self._places[cells[unchecked[same]]] = np.where(sound, numbers, 0)[same]
        return np.asarray(self._places[cells] > 0)

    def add(self, rows: Array, columns: Mapping[str, Column]) -> None:
        """Store the loaded columns of as many rows as there is room for. Failing to is never an error."""
        if not (self.growing and all(fits(column, self._columns[name]) for name, column in columns.items())):
            return
        cells = {name: cells_of(column.values, self._columns[name]) for name, column in columns.items()}  # type: ignore[arg-type]
        try:
            with (
                uninterrupted(),
                self._write_lock,
                contextlib.suppress(TimeoutError),
                lock_for_writing(self._cells, self._index),
            ):
                if stamps := drain(self.reads.stamps):
                    append_stamps(self.journal, stamps)
                self._append(rows, cells)
        except OSError as error:
            self.growing = False
            warnings.warn(
                f"The cache cannot grow ({error}), so further rows are computed each time. Make room for "
                f"{self._cells.path}, or pass max_bytes",
                stacklevel=1,
            )

    def _append(self, rows: Array, columns: Mapping[str, Cells]) -> None:
        self._catch_up()  # another process may have stored the same rows meanwhile
        first_of_its_row = np.zeros(len(rows), bool)
        first_of_its_row[np.unique(rows, return_index=True)[1]] = True
        new = {
            name: first_of_its_row & (self._places[self._first_cells[name] + rows] == 0) for name in columns
        }
        costs = np.sum([new[name] * (columns[name].sizes + 8 * self._fields) for name in columns], axis=0)
        has_room = np.cumsum(costs) <= self.max_bytes - self.size() - _ALIGNMENT * len(columns)
        made = [
            self._write_cells(self._first_cells[name] + rows, cells, chosen)
            for name, cells in columns.items()
            if len(chosen := np.flatnonzero(new[name] & has_room))
        ]
        if made:
            records = np.concatenate(made)
            self._index.write(self._records.nbytes, [records.reshape(-1).view(np.uint8)])
            self._catch_up(trusted=True)
        if costs[~has_room].any() and not made:
            self.growing = False

    def _write_cells(self, numbers: Array, cells: Cells, chosen: Array) -> Array:
        end = self._cells.size()
        start, sizes = end + -end % _ALIGNMENT, cells.sizes[chosen]
        records = np.zeros((len(chosen), self._fields), np.int64)
        records[:, CELL], records[:, SIZE] = numbers[chosen], sizes
        records[:, OFFSET] = start + np.cumsum(sizes) - sizes
        records[:, SHAPE : SHAPE + cells.shapes.shape[1]] = cells.shapes[chosen]
        if isinstance(cells.contents, np.ndarray):
            content = (cells.contents if len(chosen) == len(numbers) else cells.contents[chosen]).reshape(-1)
        else:
            content = np.concatenate([cells.contents[row] for row in chosen.tolist()])
        if self._salt is not None:
            records[:, CHECKSUM] = self._checksums(records, content, start)
        self._cells.write(end, [np.zeros(start - end, np.uint8), content])
        return records

    def _catch_up(self, trusted: bool = False) -> None:
        """Take in new records. One for a cell that has a sound record already is passed over."""
        with self._lock:
            known, record_bytes = len(self._records), 8 * self._fields
            if self._index.size() // record_bytes <= known:
                return
            self._index.remap()
            self._cells.remap()  # after the index, so that it holds all that the records point to
            whole = len(self._index.content) // record_bytes * record_bytes
            self._records = self._index.content[:whole].view(np.int64).reshape(-1, self._fields)
            cells = self._records[known:, CELL]
            new = np.flatnonzero((cells >= 0) & (cells < len(self._places)))
            new = new[self._places[cells[new]] <= 0]
            self._places[cells[new]] = (known + 1 + new) * (1 if trusted or self._salt is None else -1)

    def _are_sound(self, records: Array, content: Array) -> Array:
        offsets, sizes = records[:, OFFSET], records[:, SIZE]
        sound: Array = (offsets >= 0) & (sizes >= 0) & (sizes <= len(content) - offsets)
        sound[sound] = self._checksums(records[sound], content, 0) == records[sound, CHECKSUM]
        return sound

    def _checksums(self, records: Array, content: Array, origin: int) -> Array:
        out, content = np.empty(len(records), np.int64), content.view()
        content.flags.writeable = False  # so that one compiled kernel serves writers and readers
        kernels.hashing.hash_cells(out, records.view(np.uint8), records, content, origin, self._salt or 0)
        return out
