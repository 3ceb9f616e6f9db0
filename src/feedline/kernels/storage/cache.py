"""Finding, checking and copying the cells of a cache. `formats.cache.cells` describes its records."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import kernel, with_gil
from feedline.kernels.storage.digest import digest

_CELL, _OFFSET, _SIZE = 0, 1, 2


@with_gil
def find_cells(out: Array, records: Array, places: Array, first_cell: int, rows: Array) -> bool:
    """Copy the record of each row's cell, unless one is absent, unchecked or another's: say if all were there."""
    for sample in range(len(rows)):
        place = places[first_cell + rows[sample]]
        if place <= 0:
            return False
        for field in range(out.shape[1]):
            out[sample, field] = records[place - 1, field]
        if out[sample, _CELL] != first_cell + rows[sample]:
            return False
    return True


@with_gil
def locate_cells(indices: Array, records: Array, itemsize: int) -> bool:
    """Where each cell starts, counted in items. Says whether all have one shape."""
    alike = True
    for sample in range(len(records)):
        indices[sample] = records[sample, _OFFSET] // itemsize
        for field in range(_SIZE, records.shape[1] - 1):
            alike &= records[sample, field] == records[0, field]
    return alike


@kernel
def copy_cells(out: Array, content: Array, indices: Array, itemsize: int) -> None:
    for sample in range(len(out)):
        target, source = out[sample], content[indices[sample] * itemsize :]
        for place in range(np.uint64(len(target))):
            target[place] = source[place]


@kernel
def hash_cells(
    out: Array, record_bytes: Array, records: Array, content: Array, origin: int, salt: int
) -> None:
    """Of each record and its cell. `content` starts at the offset `origin`, and holds the cells."""
    for sample in range(len(out)):
        start = records[sample, _OFFSET] - origin
        cell = content[start : start + records[sample, _SIZE]]
        out[sample] = digest(cell, int(digest(record_bytes[sample, :-8], salt)))
