"""Records into the pages of one shard, as they arrive."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from feedline.formats.mindrecord.encoding import Encoded
from feedline.formats.mindrecord.header import (
    LEAST_HEADER,
    LEAST_PAGE,
    MOST_HEADER,
    MOST_PAGE,
    PREFIX,
    Blueprint,
)
from feedline.formats.mindrecord.index import new_index

_USUAL_PAGE = 2**25
_PAGES_IN_A_SMALL_SHARD = 16
_HEADER_BYTES_A_PAGE = 256


class Outgrown(Exception):
    """The sizes, which had to be chosen before the first row, proved too small. It holds the largest record's."""


def sized(blueprint: Blueprint, mean_row: int, largest_record: int) -> Blueprint:
    """With pages and a header to suit such rows. MindSpore's own sizes make the least file 48 MiB long."""
    rows = -(-blueprint.rows // len(blueprint.shard_names))
    wanted = min(max(rows * mean_row // _PAGES_IN_A_SMALL_SHARD, 8 * largest_record), _USUAL_PAGE)
    page_size = min(max(_power_of_two(max(wanted, largest_record + PREFIX)), LEAST_PAGE), MOST_PAGE)
    pages = min(2 * rows, 32 * (rows * mean_row // page_size + 8))
    header_size = _power_of_two(len(blueprint.header(0, [])) + _HEADER_BYTES_A_PAGE * (pages + 1))
    return replace(
        blueprint, header_size=min(max(header_size, LEAST_HEADER), MOST_HEADER), page_size=page_size
    )


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def write_shard(folder: Path, blueprint: Blueprint, shard_id: int, chunks: Iterable[Encoded]) -> None:
    """The data file and its index."""
    path = folder / blueprint.shard_names[shard_id]
    with path.open("wb") as file, new_index(path, blueprint.schema, blueprint.index_fields) as index:
        pages = _Pages(file, blueprint, shard_id)
        for chunk in chunks:
            index.add(pages.add(chunk))
        file.seek(0)
        file.write(blueprint.header(shard_id, [page.entry(shard_id) for page in pages.all]))
        file.flush()
        os.fsync(file.fileno())


@dataclass(slots=True)
class _Page:
    kind: str
    slot: int
    number: int
    """Among the pages of its kind. A blob page's is its row group's."""
    first_row: int = 0
    rows: int = 0
    groups: list[dict[str, int]] = field(default_factory=list)
    used: int = 0
    unwritten: list[bytes] = field(default_factory=list)

    def add(self, record: bytes) -> int:
        """Returns where it starts."""
        start = self.used
        self.unwritten += len(record).to_bytes(PREFIX, "little"), record
        self.used += PREFIX + len(record)
        return start

    def entry(self, shard_id: int) -> dict[str, Any]:
        return {
            "page_type": self.kind,
            "page_id": self.slot,
            "page_type_id": self.number,
            "shard_id": shard_id,
            "page_size": self.used,
            "start_row_id": self.first_row,
            "end_row_id": self.first_row + self.rows,
            "row_group_ids": self.groups or [{"id": 0, "offset": 0}],
        }


class _Pages:
    """A row group ends when either its blob page or its raw page is full, so no record ever has to move."""

    def __init__(self, file: BinaryIO, blueprint: Blueprint, shard_id: int) -> None:
        self.all: list[_Page] = []
        self._file, self._blueprint = file, blueprint
        self._most = (blueprint.header_size - len(blueprint.header(shard_id, []))) // _HEADER_BYTES_A_PAGE
        self._counts: Counter[str] = Counter()
        self._rows = 0
        self._blobs = self._raws = _Page("none yet", 0, 0, used=blueprint.page_size)

    def add(self, chunk: Encoded) -> list[tuple[Any, ...]]:
        """Write the rows, and return their entries for the index."""
        room, entries = self._blueprint.page_size - PREFIX, []
        blobs, raws, pages_before = self._blobs, self._raws, len(self.all)
        for row, (raw, blob, indexed) in enumerate(zip(*chunk, strict=True), self._rows):
            raws_full = raws.used + len(raw) > room
            if raws_full or blobs.used + len(blob) > room:
                if max(len(raw), len(blob)) > room or len(self.all) + 1 + raws_full > self._most:
                    raise Outgrown(max(len(raw), len(blob)))
                blobs = self._new("BLOB_DATA", row)
                raws = self._new("RAW_DATA", 0) if raws_full else raws
                raws.groups.append({"id": blobs.number, "offset": raws.used})
            blobs.rows += 1
            raw_place = row, raws.slot, raws.add(raw), raws.used
            entries.append((*raw_place, blobs.number, blobs.slot, blobs.add(blob), blobs.used, *indexed))
        for page in (self._blobs, self._raws, *self.all[pages_before:]):
            self._flush(page)
        self._blobs, self._raws, self._rows = blobs, raws, self._rows + len(entries)
        return entries

    def _new(self, kind: str, first_row: int) -> _Page:
        self.all.append(_Page(kind, len(self.all), self._counts[kind], first_row))
        self._counts[kind] += 1
        return self.all[-1]

    def _flush(self, page: _Page) -> None:
        if content := b"".join(page.unwritten):
            start = self._blueprint.header_size + page.slot * self._blueprint.page_size
            self._file.seek(start + page.used - len(content))
            self._file.write(content)
            page.unwritten.clear()
