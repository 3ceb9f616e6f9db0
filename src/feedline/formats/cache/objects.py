"""One image's objects as the bytes of a cell.

A cell is five int64 (height, width, and how many objects, rings and points), then a record for each object, the
length of each ring as int64, and the points as float64.
"""

import struct
from collections.abc import Sequence

import numpy as np

from feedline.batch.annotations import VISIBLE, Annotations
from feedline.batch.outlines import Outlines, counts_of, starts_of
from feedline.core.spec import Array, ObjectsSpec, known_shape

_HEADER = struct.Struct("=5q")
_RINGS = "\0rings"


def _record(spec: ObjectsSpec) -> np.dtype[np.void]:
    own = [(name, each.dtype, known_shape(each)) for name, each in spec.fields.items() if name != "masks"]
    return np.dtype([*own, (VISIBLE, np.float32), (_RINGS, np.int64)])


def packed(objects: Annotations) -> list[Array]:
    records = np.zeros(len(objects.boxes), _record(objects.spec))
    for name, values in objects.fields.items():
        records[name] = values
    outlines = objects.outlines or Outlines(np.empty((0, 2)), starts_of([]), starts_of(records[_RINGS]))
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
    outlines = Outlines(points, starts_of(rings), starts_of(fields.pop(_RINGS)))
    return Annotations(
        starts_of(headers[:, 2]),
        fields,
        headers[:, :2].copy(),
        outlines if "masks" in spec.fields else None,
        spec.box_format,
        spec.normalized,
    )
