"""One process's hold on a cache: which cells are there, which have been checked, and adding more."""

import contextlib
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from feedline import kernels
from feedline.batch.column import Column
from feedline.core.file_reads import FileReads
from feedline.core.interrupts import Lock, uninterrupted
from feedline.core.parallel import drain
from feedline.core.spec import Array, Spec
from feedline.formats.cache.cells import CELL, CHECKSUM, OFFSET, SHAPE, SIZE, Cells, cells_of, fits, values_of
from feedline.formats.cache.growing import GrowingFile, is_networked, writing
from feedline.formats.cache.journal import append_stamps

_ALIGNMENT = 16  # enough for any dtype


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
        self._cells, self._index = (GrowingFile(path, self.growing) for path in paths[:2])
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
            if not kernels.storage.cache.find_cells(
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
                writing(self._cells, self._index),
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
        kernels.storage.cache.hash_cells(
            out, records.view(np.uint8), records, content, origin, self._salt or 0
        )
        return out
