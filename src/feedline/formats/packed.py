"""A zip or a plain tar as a tree of folders, whose files can be read at random. Nothing is extracted."""

import contextlib
import os
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.deferred import GROUP_BYTES, Files, Spans, take
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Array
from feedline.formats import archive, tar
from feedline.formats.mapping import mapped_array

LARGEST_FILE = 1 << 30
LONGEST_NAME, DEEPEST = 4096, 64

_FOLDER, _SPECIAL = -1, -2  # in place of a size, as the tar kernel gives them
_UTF8_FLAG = 0x800
_LOCAL_HEADER = struct.Struct("<26xHH")
_LEADS_OUTSIDE = re.compile(r"(^|[/\\])\.\.([/\\]|$)|^[A-Za-z]:[/\\]|\0")


@dataclass
class Directory:
    folders: dict[str, "Directory"] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    """Each one's place among the entries. Of two with one name the later counts, as when extracting."""
    special: list[str] = field(default_factory=list)
    """Links and devices, which are never followed."""

    def at(self, parts: list[str] | tuple[str, ...]) -> "Directory | None":
        found: Directory | None = self
        for part in parts:
            found = found and found.folders.get(part)
        return found

    def place_of(self, path: str) -> int:
        *folders, name = path.split(os.sep)
        found = self
        for folder in folders:
            found = found.folders[folder]
        return found.files[name]

    def made(self, parts: list[str]) -> "Directory":
        found = self
        for part in parts:
            found = found.folders.get(part) or found.folders.setdefault(part, Directory())
        return found

    def walk(self) -> Iterator["Directory"]:
        yield self
        for folder in self.folders.values():
            yield from folder.walk()


def tree_of(path: Path, is_zip: bool) -> tuple[Directory, Array]:
    """The top folder, and an `unzip.ENTRY` for each place."""
    names, entries = _zip_entries(path) if is_zip else _tar_entries(path)
    top = Directory()
    for place, (name, size) in enumerate(zip(names, entries["size"].tolist(), strict=True)):
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if _LEADS_OUTSIDE.search(name):
            raise DataError(f"the name {name!r:.200} leads out of it. Pack it again from the folder above")
        if len(name) > LONGEST_NAME or len(parts) > DEEPEST:
            raise DataError(f"the name {name!r:.80} has over {LONGEST_NAME:,} characters or {DEEPEST} parts")
        if size == _FOLDER or name.endswith("/") or not parts:
            top.made(parts)
        elif size == _SPECIAL:
            top.made(parts[:-1]).special.append(parts[-1])
        else:
            top.made(parts[:-1]).files[parts[-1]] = place
    return top, entries


def refuse_bomb(path: Path, entries: Array) -> None:
    """By the sizes that a zip declares, beyond which nothing is ever inflated."""
    if entries["size"].max(initial=0) > LARGEST_FILE:
        raise DataError(f"a file in it is over {LARGEST_FILE >> 30} GiB. If you trust it, extract it")
    archive.Allowance(path).spend(int(entries["size"].sum()))
    ordered = np.unique(entries)  # by start. A sheet of labels may list a file twice
    if (np.diff(ordered["start"]) < ordered["packed"][:-1]).any():
        raise DataError("its files overlap, so it is damaged or made to expand without end. Pack it again")


def _tar_entries(path: Path) -> tuple[list[str], Array]:
    names, members = tar.entries_of(mapped_array(path))
    entries = np.zeros(len(names), kernels.storage.unzip.ENTRY)
    entries["start"], entries["size"] = members["start"], members["size"]
    return names, entries


def _zip_entries(path: Path) -> tuple[list[str], Array]:
    with archive.reporting_damage(), zipfile.ZipFile(path) as opened:
        members = opened.infolist()
    try:
        entries = np.fromiter(map(_zip_entry, members), kernels.storage.unzip.ENTRY, len(members))
        return [*map(_zip_name, members)], entries
    except OverflowError:
        raise DataError("its list of files is damaged. Download it again") from None


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without saying so, and PowerShell writes backslashes."""
    name = member.filename
    if not (name.isascii() or member.flag_bits & _UTF8_FLAG):
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _zip_entry(member: zipfile.ZipInfo) -> tuple[int, ...]:
    archive.check_method(member)
    size = _SPECIAL if stat.S_ISLNK(member.external_attr >> 16 & 0xFFFF) else member.file_size
    is_deflated = member.compress_type == zipfile.ZIP_DEFLATED
    return member.header_offset, size, member.compress_size, member.CRC, is_deflated


@dataclass(frozen=True, kw_only=True)
class Zipped(Files):
    """`entries[rows]` of a mapped zip. The paths only name them."""

    content: Array
    entries: Array
    rows: Array

    def take(self, rows: Array) -> "Zipped":
        return replace(self, paths=[self.paths[row] for row in rows.tolist()], rows=take(self.rows, rows))

    def groups(self, buffers: Buffers) -> Iterator[tuple[int, Spans]]:
        first = 0
        while first < len(self):
            # Python reads what the kernel would not, and so finds out what is wrong with it.
            group = self._read_together(first, buffers) or Spans.of([self._read(first)])
            yield first, replace(group, paths=self.paths[first : first + len(group)])
            first += len(group)

    def _read_together(self, first: int, buffers: Buffers) -> Spans | None:
        if not kernels.storage.unzip.IS_LINKED:
            return None
        memory = buffers.empty((GROUP_BYTES,), np.uint8)  # pages that stay untouched cost nothing
        addresses, lengths = np.empty((2, len(self) - first), np.int64)
        rows = np.require(self.rows[first:], np.int64, ["C", "W"])
        count = kernels.storage.unzip.read(self.content, self.entries, rows, memory, addresses, lengths)
        return Spans(addresses[:count], lengths[:count], (memory, self.content))

    def _read(self, row: int) -> bytes:
        header, size, packed, crc, is_deflated = self.entries[self.rows[row]].item()
        with contextlib.suppress(struct.error, zlib.error, OverflowError):
            start = header + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(self.content.data, header))
            stored = self.content[start : start + packed].data
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, size + 1) if is_deflated else stored
            if len(data) == size and zlib.crc32(data) == crc:
                return bytes(data)
        raise RowError(row, "it is damaged, as its checksum shows. Download or copy the archive again.")
