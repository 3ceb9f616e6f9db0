"""What tables of Arrow's columns share, whether they come from Parquet or lie in memory as they are."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline.batch.column import Values
from feedline.batch.deferred import Spans
from feedline.core.errors import RowError
from feedline.core.spec import Array, Spec, is_fixed
from feedline.formats.arrow import Chunk, Leaf
from feedline.sources.shards.arrow_schemas import Schema, agreed_classes, agreed_columns, classes_in
from feedline.sources.shards.shard import Shard
from feedline.sources.shards.table import ShardTable

BYTES = Spec(bytes)
Parts = Iterator[tuple[Chunk, Array, Array]]
"""For each row group: the column, its rows' places in the batch, and their places in the group."""

_IMAGE_STARTS = b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*"


class ArrowTable(ShardTable):
    def __init__(
        self, shards: Sequence[Shard], blocks: Sequence[Sequence[int]], columns: str | Sequence[str] | None
    ) -> None:
        super().__init__(shards, blocks)
        self.columns = agreed_columns(self._schemas, columns)
        self.classes = agreed_classes(self._schemas, self.columns)
        self._stored_as = {name: name for name in self.columns}

    def image_columns(self) -> list[str]:
        """Those that hold image files. A sole one is named `image` from now on."""
        images = [name for name in self.columns if self._holds_images(name)]
        if len(images) != 1 or "image" in self.columns:
            return images
        self.columns = {"image" if name in images else name: spec for name, spec in self.columns.items()}
        self._stored_as["image"] = images[0]
        return ["image"]

    def classes_of(self, name: str) -> Sequence[str] | None:
        return classes_in(self._schemas, self._stored_as[name])

    def feature(self, name: str) -> dict[str, object]:
        return self._schemas[0].feature(self._stored_as[name])

    def origin(self, index: int) -> str:
        owner = self.owner(index)
        return f"{self._schemas[owner].owner}: row {index - self.shard_starts[owner]}"

    @property
    @abstractmethod
    def _schemas(self) -> Sequence[Schema]: ...

    @abstractmethod
    def _first_chunk(self, name: str) -> Chunk:
        """The first that has rows."""

    def _leaf(self, name: str, owner: int = 0) -> Leaf:
        return self._schemas[owner].fields[self._stored_as[name]]

    def _holds_images(self, name: str) -> bool:
        if self.columns[name] != BYTES or not len(self):
            return False
        if self.feature(name).get("_type") == "Image":
            return True
        chunk = self._first_chunk(name)
        return any(_is_image(chunk.values[start : start + 16].tobytes()) for start in chunk.offsets[0][:8])


def null_problem(name: str) -> str:
    return f'{name!r} is null. Leave the column out with keep, or such samples with on_error="skip"'


def places_by_group(groups: Array) -> list[Array]:
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


def is_flat(spec: Spec) -> bool:
    """Whether it is bytes or a single number, which `joined` takes."""
    return spec == BYTES or (is_fixed(spec) and not spec.shape)


def joined(spec: Spec, chunks: Sequence[Chunk]) -> Spans | Array:
    """Every row of a column. Bytes stay where they are."""
    if spec != BYTES:
        return np.concatenate([chunk.values for chunk in chunks])
    addresses = np.concatenate([chunk.values.ctypes.data + chunk.offsets[0][:-1] for chunk in chunks])
    return Spans(addresses, np.concatenate([np.diff(chunk.offsets[0]) for chunk in chunks]), chunks)


def copied(parts: Parts, count: int, spec: Spec) -> Values:
    """A batch's rows of anything but bytes."""
    return _numbers(parts, count, spec) if is_fixed(spec) else _listed(parts, count, spec)


def _is_image(content: bytes) -> bool:
    is_bitmap = content[:2] == b"BM" and content[6:10] == bytes(4)
    return content.startswith(_IMAGE_STARTS) or content[8:12] == b"WEBP" or is_bitmap


def _numbers(parts: Parts, count: int, spec: Spec) -> Array:
    shape: Any = spec.shape
    out = np.empty((count, *shape), spec.dtype)
    for chunk, places, rows in parts:
        if shape and chunk.missing.any():  # a null list takes no room
            out[places] = [chunk.sample(row, spec) for row in rows.tolist()]
        else:
            out[places] = chunk.values.reshape(len(chunk.missing), *shape)[rows]
    return out


def _listed(parts: Parts, count: int, spec: Spec) -> list[Any]:
    out: list[Any] = [None] * count
    for chunk, places, rows in parts:
        for place, row in zip(places.tolist(), rows.tolist(), strict=True):
            try:
                out[place] = chunk.sample(row, spec)
            except ValueError as error:
                raise RowError(place, f"{error}. Leave the column out with keep") from None
    return out
