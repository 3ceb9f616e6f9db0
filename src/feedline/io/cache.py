"""The three files behind `Dataset.cache`. A cell is the value of one column in one row.

- The cells file has their bytes. A cell of objects is five int64 (height, width, and how many objects, rings and
  points), then a record for each object, the length of each ring as int64, and the points as float64.
- The index has a record of int64 for each cell: its number, offset, size, shape and checksum.
- The journal names the files that rows were computed from. Each line is a JSON list of `[path, stamp]` pairs,
  written before the rows that it covers. So a line that a kill cut short covers none, and is passed over.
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
from feedline.batch.lazy import ByteRanges, Footprint, Gather, ImageViews, RaggedImages, Stack, take
from feedline.batch.objects import VISIBLE, Annotations, Polygons, counts_to_starts, starts_to_counts
from feedline.core.files import FileReads, read_file_stamp
from feedline.core.progress import show_progress_if_slow
from feedline.core.spec import Array, ObjectsSpec, Spec, is_text, known_shape, unify_specs
from feedline.core.threads import Lock, defer_interrupts, drain, split_range
from feedline.io.append_log import AppendOnlyFile, is_networked, lock_for_writing

Stamps = list[tuple[str, str]]

CELL, OFFSET, SIZE, SHAPE, CHECKSUM = 0, 1, 2, 3, -1
"""The int64 fields of a record. The shape has a field for each axis of the column that has most."""
_ALIGNMENT = 16  # enough for any dtype
_HEADER = struct.Struct("=5q")  # of a cell of objects
_RINGS = "\0rings"  # the field of an object's record that counts its rings
_FILES_AT_ONCE = 4096


class _Cells(NamedTuple):
    """Some cells of one column, to be stored."""

    contents: Sequence[Array]
    """The bytes of each."""
    sizes: Array
    shapes: Array


class CellStore:
    """One process's view of a cache's files.

    With a `salt`, which stands for what the rows were made from, no cell is trusted before its checksum is. Memory
    needs none: only a disk loses writes, or is edited between runs. On a network's disk, another machine may
    overwrite a cell at any time, so it is checked whenever it is read.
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
        self.journal = paths[2]
        self.reads = FileReads()
        """Rows are computed under a recording to `reads`, which goes into the journal before they are stored."""
        if self.growing and not self.journal.exists():
            self.journal.touch()
        self._cells, self._index = (AppendOnlyFile(path, "r+" if self.growing else "r") for path in paths[:2])
        self._checks_each_read = salt is not None and is_networked(paths[0])
        self._columns, self._length = columns, length
        self._first_cells = {name: number * length for number, name in enumerate(columns)}
        self._fields = SHAPE + max(len(spec.shape) for spec in columns.values()) + 1
        self._records = np.frombuffer(b"", np.int64).reshape(0, self._fields)
        self._record_numbers = np.zeros(len(columns) * length, np.int64)
        """For each cell, the number of its record from 1: negated until checked, and 0 for none."""
        self._lock, self._write_lock = Lock(), Lock()

    def size(self) -> int:
        return self._cells.size() + self._index.size()

    def count(self, names: Sequence[str]) -> int:
        """Count the rows that have all these columns stored."""
        self._read_new_records()
        columns = (self._record_numbers[self._first_cells[name] :][: self._length] for name in names)
        return int(np.logical_and.reduce([numbers != 0 for numbers in columns]).sum())

    def get(self, name: str, rows: Array) -> Column | None:
        """Return a column, or None unless every row is known to be there. With no system call, it keeps the GIL."""
        records = np.empty((len(rows), self._fields), np.int64)
        with self._lock:
            if not kernels.hashing.find_cells(
                records, self._records, self._record_numbers, self._first_cells[name], rows
            ):
                return None
            content = self._cells.content
        if self._checks_each_read and not (is_intact := self._verify(records, content)).all():
            self._record_numbers[records[~is_intact, CELL]] = 0
            return None
        return Column(_decode_cells(records, content, self._columns[name]), self._columns[name].layout)

    def has_rows(self, name: str, rows: Array) -> Array:
        """Return whether each row of a column is stored, after taking in what other processes have added."""
        self._read_new_records()
        cells = self._first_cells[name] + rows
        with self._lock:
            signed, records, content = self._record_numbers[cells], self._records, self._cells.content
        is_unverified = signed < 0
        verified = np.flatnonzero(signed > 0)
        is_unverified[verified] = records[signed[verified] - 1, CELL] != cells[verified]
        if len(unchecked := np.flatnonzero(is_unverified)):
            numbers = np.abs(signed[unchecked])
            candidates = records[numbers - 1]
            is_intact = (candidates[:, CELL] == cells[unchecked]) & self._verify(candidates, content)
            with self._lock:
                is_unchanged = self._record_numbers[cells[unchecked]] == signed[unchecked]
                self._record_numbers[cells[unchecked[is_unchanged]]] = np.where(is_intact, numbers, 0)[
                    is_unchanged
                ]
        return np.asarray(self._record_numbers[cells] > 0)

    def add(self, rows: Array, columns: Mapping[str, Column]) -> None:
        """Store the loaded columns of as many rows as there is room for. Failing to is never an error."""
        if not (
            self.growing
            and all(_matches_spec(column, self._columns[name]) for name, column in columns.items())
        ):
            return
        cells = {name: _encode_cells(column.values, self._columns[name]) for name, column in columns.items()}  # type: ignore[arg-type]
        try:
            with (
                defer_interrupts(),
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

    def _append(self, rows: Array, columns: Mapping[str, _Cells]) -> None:
        """Write the cells that are not stored yet, as far as `max_bytes` allows, and then their records."""
        self._read_new_records()  # another process may have stored the same rows meanwhile
        is_first = np.zeros(len(rows), bool)
        is_first[np.unique(rows, return_index=True)[1]] = True
        is_new = {
            name: is_first & (self._record_numbers[self._first_cells[name] + rows] == 0) for name in columns
        }
        costs = np.sum([is_new[name] * (columns[name].sizes + 8 * self._fields) for name in columns], axis=0)
        has_room = np.cumsum(costs) <= self.max_bytes - self.size() - _ALIGNMENT * len(columns)
        written = [
            self._write_cells(self._first_cells[name] + rows, cells, chosen)
            for name, cells in columns.items()
            if len(chosen := np.flatnonzero(is_new[name] & has_room))
        ]
        if written:
            records = np.concatenate(written)
            self._index.write(self._records.nbytes, [records.reshape(-1).view(np.uint8)])
            self._read_new_records(trusted=True)
        if costs[~has_room].any() and not written:
            self.growing = False

    def _write_cells(self, numbers: Array, cells: _Cells, chosen: Array) -> Array:
        """Write the chosen cells of one column, and return their records."""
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
            records[:, CHECKSUM] = self._compute_checksums(records, content, start)
        self._cells.write(end, [np.zeros(start - end, np.uint8), content])
        return records

    def _read_new_records(self, trusted: bool = False) -> None:
        """Take in new records. One for a cell that has a verified record already is passed over."""
        with self._lock:
            known, record_bytes = len(self._records), 8 * self._fields
            if self._index.size() // record_bytes <= known:
                return
            self._index.remap()
            self._cells.remap()  # after the index, so that it holds all that the records point to
            end = len(self._index.content) // record_bytes * record_bytes
            self._records = self._index.content[:end].view(np.int64).reshape(-1, self._fields)
            cells = self._records[known:, CELL]
            new = np.flatnonzero((cells >= 0) & (cells < len(self._record_numbers)))
            new = new[self._record_numbers[cells[new]] <= 0]
            self._record_numbers[cells[new]] = (known + 1 + new) * (
                1 if trusted or self._salt is None else -1
            )

    def _verify(self, records: Array, content: Array) -> Array:
        """Return whether each record points at a cell with the right checksum."""
        offsets, sizes = records[:, OFFSET], records[:, SIZE]
        is_intact: Array = (offsets >= 0) & (sizes >= 0) & (sizes <= len(content) - offsets)
        is_intact[is_intact] = (
            self._compute_checksums(records[is_intact], content, 0) == records[is_intact, CHECKSUM]
        )
        return is_intact

    def _compute_checksums(self, records: Array, content: Array, origin: int) -> Array:
        out, content = np.empty(len(records), np.int64), content.view()
        content.flags.writeable = False  # so that one compiled kernel serves writers and readers
        kernels.hashing.hash_cells(out, records.view(np.uint8), records, content, origin, self._salt or 0)
        return out


def append_stamps(journal: Path, stamps: Stamps) -> None:
    """Add a line to the journal. The caller holds the cache's lock for writing."""
    with journal.open("a", encoding="ascii") as file:
        file.write(f"\n{json.dumps([*dict.fromkeys(stamps)])}\n")


def read_stamps(journal: Path, start: int = 0) -> tuple[Stamps, int]:
    """Return the journal's stamps from the byte `start` on, and the byte from which to go on next time."""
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
    """Return a file that has changed since rows were computed from it, if any has."""
    stamps, _ = read_stamps(journal)

    def find_in(group: Stamps) -> str | None:
        return next((path for path, stamp in group if read_file_stamp(path) != stamp), None)

    groups = split_range(range(len(stamps)), _FILES_AT_ONCE)
    if len(groups) < 2:
        return find_in(stamps)
    reason = f"Checking {len(stamps):,} files behind the cache for changes"
    with show_progress_if_slow(reason, "Checking", len(groups)) as advance:
        for rows in groups:
            advance()
            if path := find_in(stamps[rows.start : rows.stop]):
                return path
    return None


def _matches_spec(column: Column, spec: Spec) -> bool:
    """Whether a loaded column has this spec. A user's step may not keep to what it gave for the first row."""
    rows = range(len(column) if isinstance(column.values, list) else 1)
    return all(unify_specs(row_spec, spec) == spec for row_spec in {column.spec(row) for row in rows})


def _encode_cells(values: Array | list[Any] | Annotations, spec: Spec) -> _Cells:
    if isinstance(values, Annotations):
        return _encode_cells(_pack_objects(values), Spec(np.uint8, (None,)))
    if isinstance(values, np.ndarray) and not is_text(spec):
        stacked: Any = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
        shapes = np.full((len(values), values.ndim - 1), values.shape[1:], np.int64)
        return _Cells(stacked, np.full(len(values), stacked.shape[1]), shapes)
    if is_text(spec) and not spec.shape:
        encoded = (
            value.encode(errors="surrogatepass") if isinstance(value, str) else value for value in values
        )
        contents = [np.frombuffer(value, np.uint8) for value in encoded]
    else:
        contents = [np.ascontiguousarray(value).reshape(-1).view(np.uint8) for value in values]
    shapes = np.array([value.shape if spec.shape else () for value in values], np.int64)
    return _Cells(contents, np.array([*map(len, contents)]), shapes)


def _decode_cells(records: Array, content: Array, spec: Spec) -> Values:
    """Return the cells of verified records, as read-only views of `content`."""
    if isinstance(spec, ObjectsSpec):
        return _unpack_objects(_view_bytes(records, content).load(Buffers()), spec)
    if is_text(spec):
        return _decode_texts(records, content, spec)
    itemsize = spec.dtype.itemsize
    indices = np.empty(len(records), np.int64)
    shapes = records[:, SHAPE : SHAPE + len(spec.shape)]
    if not kernels.hashing.locate_cells(indices, records, itemsize):
        if spec.dtype == np.uint8 and spec.layout == "HWC" and spec.shape[2] and shapes.all():
            return _view_images(records[:, OFFSET] + content.ctypes.data, shapes, content)
        locations = zip(shapes.tolist(), records[:, OFFSET].tolist(), strict=True)
        return [np.ndarray(shape, spec.dtype, content, offset) for shape, offset in locations]
    # A row may start at any item, so these rows overlap.
    first: Array = np.ndarray(shapes[0].tolist(), spec.dtype, content)
    count = (len(content) - first.nbytes) // itemsize + 1
    rows: Array = np.ndarray((count, *first.shape), spec.dtype, content, strides=(itemsize, *first.strides))
    return _OverlappingRows(Stack([rows]), indices, content)


def _view_images(addresses: Array, shapes: Array, content: Array) -> RaggedImages:
    """View uint8 images of different sizes, with no Python object for each."""
    channels = int(shapes[0, 2])
    table = np.zeros(len(shapes), kernels.views.VIEW)
    table["address"], table["height"], table["width"] = addresses, shapes[:, 0], shapes[:, 1]
    table["row_step"], table["pixel_step"], table["channel_step"] = shapes[:, 1] * channels, channels, 1
    spec = Spec(np.uint8, (None, None, channels), "HWC")
    return RaggedImages(
        ImageViews(table, channels, content), shapes[:, :2].copy(), None, spec, Footprint.NONE
    )


def _view_bytes(records: Array, content: Array) -> ByteRanges:
    return ByteRanges(records[:, OFFSET] + content.ctypes.data, records[:, SIZE].copy(), content)


def _decode_texts(records: Array, content: Array, spec: Spec) -> Values:
    spans = _view_bytes(records, content)
    if spec.dtype.kind == "S" and not spec.shape:
        return spans
    strings = spans.load(Buffers())
    if not spec.shape:
        return [string.decode(errors="surrogatepass") for string in strings]
    arrays: list[Array] = []
    for string, shape in zip(strings, records[:, SHAPE : SHAPE + len(spec.shape)].tolist(), strict=True):
        length = len(string) // max(math.prod(shape), 1) // (4 if spec.dtype.kind == "U" else 1)
        arrays.append(np.ndarray(shape, f"{spec.dtype.kind}{max(length, 1)}", string))
    return arrays


@dataclass(frozen=True)
class _OverlappingRows(Gather):
    """Rows that may start at any item of `content`. A kernel gathers them, as NumPy would copy them twice."""

    content: Array
    footprint = Footprint.NONE

    def take(self, rows: Array) -> "_OverlappingRows":
        return _OverlappingRows(self.stack, take(self.indices, rows), self.content)

    def load(self, buffers: Buffers) -> Array:
        out = buffers.empty((len(self), *self.stack.row_shape), self.stack.dtype)
        if not self.stack.row_shape or not out.size:
            return super().load(buffers)
        kernels.hashing.copy_cells(
            out.reshape(len(out), -1).view(np.uint8), self.content, self.indices, out.itemsize
        )
        return out


def _make_object_dtype(spec: ObjectsSpec) -> np.dtype[np.void]:
    fields = [
        (name, field.dtype, known_shape(field)) for name, field in spec.fields.items() if name != "masks"
    ]
    return np.dtype([*fields, (VISIBLE, np.float32), (_RINGS, np.int64)])


def _pack_objects(objects: Annotations) -> list[Array]:
    """Return a cell for each image's objects."""
    records = np.zeros(len(objects.boxes), _make_object_dtype(objects.spec))
    for name, values in objects.fields.items():
        records[name] = values
    polygons = objects.polygons or Polygons(
        np.empty((0, 2)), counts_to_starts([]), counts_to_starts(records[_RINGS])
    )
    records[_RINGS] = starts_to_counts(polygons.starts)
    sections = records, starts_to_counts(polygons.rings), polygons.points.astype(np.float64, copy=False)
    first_rings = polygons.starts[objects.starts]
    bounds = np.column_stack([objects.starts, first_rings, polygons.rings[first_rings]]).tolist()
    cells = []
    for size, starts, stops in zip(objects.sizes.tolist(), bounds, bounds[1:], strict=False):
        parts = [section[start:stop] for section, start, stop in zip(sections, starts, stops, strict=True)]
        content = b"".join([_HEADER.pack(*size, *map(len, parts)), *(part.tobytes() for part in parts)])
        cells.append(np.frombuffer(content, np.uint8))
    return cells


def _unpack_objects(cells: Sequence[bytes], spec: ObjectsSpec) -> Annotations:
    record = _make_object_dtype(spec)
    headers = np.array([*map(_HEADER.unpack_from, cells)], np.int64)
    dtypes = record, np.dtype(np.int64), np.dtype((np.float64, 2))
    lengths = headers[:, 2:] * [dtype.itemsize for dtype in dtypes]
    stops = _HEADER.size + lengths.cumsum(axis=1)
    records, rings, points = (
        np.frombuffer(
            bytearray().join(cell[start:end] for cell, start, end in zip(cells, starts, ends, strict=True)),
            dtype,
        )
        for dtype, starts, ends in zip(dtypes, (stops - lengths).T.tolist(), stops.T.tolist(), strict=True)
    )
    fields = {name: records[name].copy() for name in record.names or ()}
    polygons = Polygons(points, counts_to_starts(rings), counts_to_starts(fields.pop(_RINGS)))
    return Annotations(
        counts_to_starts(headers[:, 2]),
        fields,
        headers[:, :2].copy(),
        polygons if "masks" in spec.fields else None,
        spec.box_format,
        spec.normalized,
    )
