"""Zips and tars, read in place. Nothing is extracted, so no name can do harm.

A zip or a plain tar is indexed, and any file of it can be read. A compressed tar can only be read in one pass.
"""

import bz2
import gzip
import lzma
import os
import re
import shutil
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.lazy import GROUP_BYTES, ByteRanges, Files, take
from feedline.core.errors import DataError, RowError, is_about_the_file
from feedline.core.spec import Array
from feedline.io import tar
from feedline.io.mapping import Bytes, blank, mapped_array

MAX_ENTRIES = 1_000
# Photographs hardly compress. Any archive may expand to the floor, which all of CIFAR fits.
_EXPANSION, _EXPANSION_FLOOR = 20, 300 << 20
_CHUNK = 1 << 16
ZIP = b"PK\x03\x04"
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


LARGEST_FILE = 1 << 30
LONGEST_NAME, DEEPEST = 4096, 64

_FOLDER, _SPECIAL = -1, -2  # in place of a size, as the tar kernel gives them
_DAMAGED = "it is damaged, as its checksum shows. Download or copy the archive again"
_UTF8_FLAG = 0x800
_LOCAL_HEADER = struct.Struct("<26xHH")
_LEADS_OUTSIDE = re.compile(r"(^|[/\\])\.\.([/\\]|$)|^[A-Za-z]:[/\\]|\0")


class _Entry(NamedTuple):
    name: PurePosixPath
    size: int
    open: Callable[[], Any] | None  # None for folders and links


def is_archive(path: Path) -> bool:
    start = _start(path)
    return start.startswith((ZIP, *_DECOMPRESSORS)) or tar.starts_like(start)


def first_names(path: Path, count: int) -> Iterator[PurePosixPath]:
    """The files at the start of an archive. It is read only as far as they are asked for."""
    with _entries(path) as entries:
        yield from (entry.name for entry in islice(entries, count) if entry.open)


def read(path: Path, wanted: Callable[[PurePosixPath], bool]) -> dict[PurePosixPath, Bytes | None]:
    """Every file's name, with the content of the wanted ones, in one pass."""
    files: dict[PurePosixPath, Bytes | None] = {}
    allowance = Allowance(path)
    with _entries(path) as entries:
        for count, entry in enumerate(entries, 1):
            if count > MAX_ENTRIES:
                raise DataError(f"it has more than {MAX_ENTRIES:,} entries. Extract it, and pass the folder")
            if entry.open and wanted(entry.name):
                allowance.spend(entry.size)
                files[entry.name] = _content(entry.open, entry.size)
            elif entry.open:
                files[entry.name] = None
    return files


class Allowance:
    """The bytes that an archive may expand to."""

    def __init__(self, path: Path) -> None:
        self.limit = max(_EXPANSION_FLOOR, _EXPANSION * path.stat().st_size)
        self.spent = 0

    def spend(self, size: int) -> None:
        self.spent += size
        if self.spent > self.limit:
            raise DataError(
                f"it expands to more than {self.limit >> 20:,} MiB, too much for its size. "
                f"If you trust it, extract it and pass the folder"
            )


class _Metered:
    """A stream that pays for every byte, since tarfile reads headers of any size that they claim."""

    def __init__(self, stream: Any, allowance: Allowance) -> None:
        self.stream, self.allowance = stream, allowance

    def read(self, size: int) -> bytes:
        chunk: bytes = self.stream.read(size)
        self.allowance.spend(len(chunk))
        return chunk


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


@contextmanager
def _entries(path: Path) -> Iterator[Iterator[_Entry]]:
    start = _start(path)
    opener = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), open)
    entries = _zip_entries(path) if start.startswith(ZIP) else _tar_entries(path, opener)
    with reporting_damage(), closing(entries):
        yield entries


@contextmanager
def reporting_damage() -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (
        *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
        *(EOFError, OSError, ValueError, RuntimeError),
    ) as error:
        if isinstance(error, OSError) and not (
            isinstance(error, gzip.BadGzipFile) or is_about_the_file(error)
        ):
            raise
        raise DataError(f"the archive is truncated or damaged ({error}). Download it again") from error


def _tar_entries(path: Path, opener: Callable[..., Any]) -> Generator[_Entry, None, None]:
    with opener(path, "rb") as raw:
        stream: Any = _Metered(raw, Allowance(path))
        with tarfile.open(fileobj=stream, mode="r|", bufsize=_CHUNK) as members:
            for member in members:
                open_member = partial(members.extractfile, member) if member.isfile() else None
                yield _Entry(PurePosixPath(member.name), member.size, open_member)
            # tarfile takes a cut or damaged header for the end. After the real one come only zeros.
            zeros = members.fileobj.read(tarfile.BLOCKSIZE)
            if zeros != bytes(tarfile.BLOCKSIZE):
                raise EOFError("no end-of-archive marker")
        while stream.read(_CHUNK):  # the checksum comes last
            pass


def _zip_entries(path: Path) -> Generator[_Entry, None, None]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            _check_method(member)
            open_member = None if member.is_dir() else partial(archive.open, member)
            yield _Entry(PurePosixPath(member.filename), member.file_size, open_member)


def _check_method(member: zipfile.ZipInfo) -> None:
    """zipfile cannot bound what other methods expand to."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
        raise DataError("it is encrypted, or not compressed with deflate. Extract it first")


def _content(open_entry: Callable[[], Any], size: int) -> Bytes:
    if not size:
        return b""
    content = blank(size)
    with open_entry() as stream:
        shutil.copyfileobj(stream, content, _CHUNK)
    if content.tell() < size:
        raise EOFError("a file is shorter than its header says")
    return content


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


class Archive(NamedTuple):
    path: Path
    is_zip: bool
    top: Directory
    entries: Array
    """An `unzip.ENTRY` for each place."""

    def read(self, place: int, max_bytes: int) -> bytes:
        """The start of one file."""
        content, entry = mapped_array(self.path), self.entries[place]
        if not self.is_zip:
            return content[entry["start"] :][: min(entry["size"], max_bytes)].tobytes()
        Allowance(self.path).spend(min(int(entry["size"]), max_bytes))
        if (data := _inflate(content, entry, max_bytes)) is None:
            raise DataError(_DAMAGED)
        return data


def open_archive(path: Path) -> Archive | None:
    """None unless the file is a zip or a plain tar."""
    is_zip = (start := _start(path)).startswith(ZIP)
    if not is_zip and not tar.starts_like(start):
        return None
    names, entries = _index_zip(path) if is_zip else _index_tar(path)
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
    return Archive(path, is_zip, top, entries)


def refuse_bomb(path: Path, entries: Array) -> None:
    """By the sizes that a zip declares, beyond which nothing is ever inflated."""
    if entries["size"].max(initial=0) > LARGEST_FILE:
        raise DataError(f"a file in it is over {LARGEST_FILE >> 30} GiB. If you trust it, extract it")
    Allowance(path).spend(int(entries["size"].sum()))
    ordered = np.unique(entries)  # by start. A sheet of labels may list a file twice
    if (np.diff(ordered["start"]) < ordered["packed"][:-1]).any():
        raise DataError("its files overlap, so it is damaged or made to expand without end. Pack it again")


def _index_tar(path: Path) -> tuple[list[str], Array]:
    names, members = tar.entries_of(mapped_array(path))
    entries = np.zeros(len(names), kernels.unzip.ENTRY)
    entries["start"], entries["size"] = members["start"], members["size"]
    return names, entries


def _index_zip(path: Path) -> tuple[list[str], Array]:
    with reporting_damage(), zipfile.ZipFile(path) as opened:
        members = opened.infolist()
    try:
        entries = np.fromiter(map(_zip_entry, members), kernels.unzip.ENTRY, len(members))
        return [*map(_zip_name, members)], entries
    except OverflowError:
        raise DataError("its list of files is damaged. Download it again") from None


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without saying so, and PowerShell writes backslashes."""
    name = member.filename
    if not (name.isascii() or member.flag_bits & _UTF8_FLAG):
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _zip_entry(member: zipfile.ZipInfo) -> tuple[int, ...]:
    _check_method(member)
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

    def groups(self, buffers: Buffers) -> Iterator[tuple[int, ByteRanges]]:
        first = 0
        while first < len(self):
            # Python reads what the kernel would not, and so finds out what is wrong with it.
            group = self._read_together(first, buffers) or ByteRanges.of([self._read(first)])
            yield first, replace(group, paths=self.paths[first : first + len(group)])
            first += len(group)

    def _read_together(self, first: int, buffers: Buffers) -> ByteRanges | None:
        if not kernels.unzip.IS_LINKED:
            return None
        memory = buffers.empty((GROUP_BYTES,), np.uint8)  # pages that stay untouched cost nothing
        addresses, lengths = np.empty((2, len(self) - first), np.int64)
        rows = np.require(self.rows[first:], np.int64, ["C", "W"])
        count = kernels.unzip.read(self.content, self.entries, rows, memory, addresses, lengths)
        return ByteRanges(addresses[:count], lengths[:count], (memory, self.content))

    def _read(self, row: int) -> bytes:
        if (data := _inflate(self.content, self.entries[self.rows[row]], LARGEST_FILE)) is None:
            raise RowError(row, f"{_DAMAGED}.")
        return data


def _inflate(content: Array, entry: Any, max_bytes: int) -> bytes | None:
    """The start of a file in a zip, or None if it is damaged."""
    header, size, packed, crc, is_deflated = entry.item()
    with suppress(struct.error, zlib.error, OverflowError):
        start = header + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(content.data, header))
        stored, limit = content[start : start + packed].data, min(size + 1, max_bytes)
        data = (
            zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, limit) if is_deflated else stored[:limit]
        )
        if size > max_bytes or (len(data) == size and zlib.crc32(data) == crc):
            return bytes(data)
    return None
