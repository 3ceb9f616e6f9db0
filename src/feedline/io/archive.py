"""Zips and tars, read in place. Nothing is extracted, so no name can do harm.

`open_archive` indexes a zip or a plain tar, so that any file of it can be read. `read_members` makes one pass
over an archive of a few files, which is the only way to read a compressed tar.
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
from feedline.core.errors import DataError, RowError, is_file_error
from feedline.core.spec import Array
from feedline.io import tar
from feedline.io.mapping import Bytes, map_anonymous, map_array

ZIP_MAGIC = b"PK\x03\x04"
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}

# Photographs hardly compress. Any archive may expand to the floor, which all of CIFAR fits.
_EXPANSION, _EXPANSION_FLOOR = 20, 300 << 20
_MAX_ENTRIES = 1_000  # of an archive that is read in one pass
_MAX_FILE_BYTES = 1 << 30
_MAX_NAME_LENGTH, _MAX_DEPTH = 4096, 64

_CHUNK = 1 << 16
_FOLDER, _SPECIAL = -1, -2  # in place of a size, as the tar kernel gives them
_UTF8_FLAG = 0x800
_LOCAL_HEADER = struct.Struct("<26xHH")
_LEADS_OUTSIDE = re.compile(r"(^|[/\\])\.\.([/\\]|$)|^[A-Za-z]:[/\\]|\0")
_DAMAGED = "it is damaged, as its checksum shows. Download or copy the archive again"


@dataclass
class Directory:
    """A folder inside an archive."""

    folders: dict[str, "Directory"] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    """Each one's index among the entries. Of two with one name the later counts, as when extracting."""
    special: list[str] = field(default_factory=list)
    """Links and devices, which are never followed."""

    def find_folder(self, parts: list[str] | tuple[str, ...]) -> "Directory | None":
        """Return the folder at these parts of a path, if there is one."""
        directory: Directory | None = self
        for part in parts:
            directory = directory and directory.folders.get(part)
        return directory

    def find_index(self, path: str) -> int:
        """Return the index of the entry at this relative path."""
        *folders, name = path.split(os.sep)
        directory = self
        for folder in folders:
            directory = directory.folders[folder]
        return directory.files[name]

    def make_folder(self, parts: list[str]) -> "Directory":
        """Return the folder at these parts of a path, adding it if need be."""
        directory = self
        for part in parts:
            directory = directory.folders.get(part) or directory.folders.setdefault(part, Directory())
        return directory

    def walk(self) -> Iterator["Directory"]:
        yield self
        for folder in self.folders.values():
            yield from folder.walk()


class Archive(NamedTuple):
    """An indexed zip or plain tar."""

    path: Path
    is_zip: bool
    top: Directory
    entries: Array
    """An `unzip.ENTRY` for each file, folder and link."""

    def read(self, index: int, max_bytes: int) -> bytes:
        """Return the start of one file."""
        content, entry = map_array(self.path), self.entries[index]
        if not self.is_zip:
            return content[entry["start"] :][: min(entry["size"], max_bytes)].tobytes()
        _ExpansionLimit(self.path).spend(min(int(entry["size"]), max_bytes))
        if (data := _inflate(content, entry, max_bytes)) is None:
            raise DataError(_DAMAGED)
        return data


def open_archive(path: Path) -> Archive | None:
    """Index a zip or a plain tar. Returns None for any other file."""
    start = _read_start(path)
    is_zip = start.startswith(ZIP_MAGIC)
    if not is_zip and not tar.is_tar(start):
        return None
    names, entries = _index_zip(path) if is_zip else _index_tar(path)
    top = Directory()
    for index, (name, size) in enumerate(zip(names, entries["size"].tolist(), strict=True)):
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if _LEADS_OUTSIDE.search(name):
            raise DataError(f"the name {name!r:.200} leads out of it. Pack it again from the folder above")
        if len(name) > _MAX_NAME_LENGTH or len(parts) > _MAX_DEPTH:
            raise DataError(
                f"the name {name!r:.80} has over {_MAX_NAME_LENGTH:,} characters or {_MAX_DEPTH} parts"
            )
        if size == _FOLDER or name.endswith("/") or not parts:
            top.make_folder(parts)
        elif size == _SPECIAL:
            top.make_folder(parts[:-1]).special.append(parts[-1])
        else:
            top.make_folder(parts[:-1]).files[parts[-1]] = index
    return Archive(path, is_zip, top, entries)


def is_archive(path: Path) -> bool:
    """Whether the file starts as a zip or a tar does, compressed or not."""
    start = _read_start(path)
    return start.startswith((ZIP_MAGIC, *_DECOMPRESSORS)) or tar.is_tar(start)


def refuse_zip_bomb(path: Path, entries: Array) -> None:
    """Raise if these entries declare too much for the zip's size. Nothing is ever inflated beyond what it declares."""
    if entries["size"].max(initial=0) > _MAX_FILE_BYTES:
        raise DataError(f"a file in it is over {_MAX_FILE_BYTES >> 30} GiB. If you trust it, extract it")
    _ExpansionLimit(path).spend(int(entries["size"].sum()))
    ordered = np.unique(entries)  # by start. A table of labels may list a file twice
    if (np.diff(ordered["start"]) < ordered["packed"][:-1]).any():
        raise DataError("its files overlap, so it is damaged or made to expand without end. Pack it again")


@dataclass(frozen=True, kw_only=True)
class ZippedFiles(Files):
    """A lazy column of the files `entries[rows]` of a mapped zip. The paths only name them."""

    content: Array
    entries: Array
    rows: Array

    def take(self, rows: Array) -> "ZippedFiles":
        return replace(self, paths=[self.paths[row] for row in rows.tolist()], rows=take(self.rows, rows))

    def read_groups(self, buffers: Buffers) -> Iterator[tuple[int, ByteRanges]]:
        first = 0
        while first < len(self):
            # Python reads what the kernel would not, and so finds out what is wrong with it.
            group = self._read_together(first, buffers) or ByteRanges.from_bytes([self._read(first)])
            yield first, replace(group, paths=self.paths[first : first + len(group)])
            first += len(group)

    def _read_together(self, first: int, buffers: Buffers) -> ByteRanges | None:
        """Inflate as many files from `first` on as fit in a group, without the GIL."""
        if not kernels.unzip.IS_LINKED:
            return None
        memory = buffers.empty((GROUP_BYTES,), np.uint8)  # pages that stay untouched cost nothing
        addresses, lengths = np.empty((2, len(self) - first), np.int64)
        rows = np.require(self.rows[first:], np.int64, ["C", "W"])
        count = kernels.unzip.read(self.content, self.entries, rows, memory, addresses, lengths)
        return ByteRanges(addresses[:count], lengths[:count], (memory, self.content))

    def _read(self, row: int) -> bytes:
        if (data := _inflate(self.content, self.entries[self.rows[row]], _MAX_FILE_BYTES)) is None:
            raise RowError(row, f"{_DAMAGED}.")
        return data


def _inflate(content: Array, entry: Any, max_bytes: int) -> bytes | None:
    """Return the start of a file in a zip, or None if it is damaged."""
    header, size, packed, crc, is_deflated = entry.item()
    with suppress(struct.error, zlib.error, OverflowError):
        start = header + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(content.data, header))
        stored = content[start : start + packed].data
        limit = min(size + 1, max_bytes)
        data = (
            zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, limit) if is_deflated else stored[:limit]
        )
        if size > max_bytes or (len(data) == size and zlib.crc32(data) == crc):
            return bytes(data)
    return None


def _index_tar(path: Path) -> tuple[list[str], Array]:
    names, members = tar.list_entries(map_array(path))
    entries = np.zeros(len(names), kernels.unzip.ENTRY)
    entries["start"], entries["size"] = members["start"], members["size"]
    return names, entries


def _index_zip(path: Path) -> tuple[list[str], Array]:
    with _report_damage(), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    try:
        entries = np.fromiter(map(_make_zip_entry, members), kernels.unzip.ENTRY, len(members))
        return [*map(_decode_zip_name, members)], entries
    except OverflowError:
        raise DataError("its list of files is damaged. Download it again") from None


def _decode_zip_name(member: zipfile.ZipInfo) -> str:
    """Return a member's name. macOS writes UTF-8 without saying so, and PowerShell writes backslashes."""
    name = member.filename
    if not (name.isascii() or member.flag_bits & _UTF8_FLAG):
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _make_zip_entry(member: zipfile.ZipInfo) -> tuple[int, ...]:
    _check_method(member)
    size = _SPECIAL if stat.S_ISLNK(member.external_attr >> 16 & 0xFFFF) else member.file_size
    is_deflated = member.compress_type == zipfile.ZIP_DEFLATED
    return member.header_offset, size, member.compress_size, member.CRC, is_deflated


def _check_method(member: zipfile.ZipInfo) -> None:
    """Refuse encryption, and compression other than deflate, whose expansion zipfile cannot bound."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
        raise DataError("it is encrypted, or not compressed with deflate. Extract it first")


def read_members(path: Path, wanted: Callable[[PurePosixPath], bool]) -> dict[PurePosixPath, Bytes | None]:
    """Return every file's name, with the content of the wanted ones, in one pass."""
    files: dict[PurePosixPath, Bytes | None] = {}
    limit = _ExpansionLimit(path)
    with _open_members(path) as entries:
        for count, entry in enumerate(entries, 1):
            if count > _MAX_ENTRIES:
                raise DataError(f"it has more than {_MAX_ENTRIES:,} entries. Extract it, and pass the folder")
            if entry.open and wanted(entry.name):
                limit.spend(entry.size)
                files[entry.name] = _read_member(entry.open, entry.size)
            elif entry.open:
                files[entry.name] = None
    return files


def iter_first_names(path: Path, count: int) -> Iterator[PurePosixPath]:
    """Yield the names of the files among an archive's first entries, reading only as far as they are asked for."""
    with _open_members(path) as entries:
        yield from (entry.name for entry in islice(entries, count) if entry.open)


class _Member(NamedTuple):
    name: PurePosixPath
    size: int
    open: Callable[[], Any] | None  # None for folders and links


@contextmanager
def _open_members(path: Path) -> Iterator[Iterator[_Member]]:
    start = _read_start(path)
    opener = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), open)
    entries = _iter_zip(path) if start.startswith(ZIP_MAGIC) else _iter_tar(path, opener)
    with _report_damage(), closing(entries):
        yield entries


def _iter_tar(path: Path, opener: Callable[..., Any]) -> Generator[_Member, None, None]:
    with opener(path, "rb") as raw:
        stream: Any = _LimitedStream(raw, _ExpansionLimit(path))
        with tarfile.open(fileobj=stream, mode="r|", bufsize=_CHUNK) as members:
            for member in members:
                open_member = partial(members.extractfile, member) if member.isfile() else None
                yield _Member(PurePosixPath(member.name), member.size, open_member)
            # tarfile takes a cut or damaged header for the end. After the real one come only zeros.
            zeros = members.fileobj.read(tarfile.BLOCKSIZE)
            if zeros != bytes(tarfile.BLOCKSIZE):
                raise EOFError("no end-of-archive marker")
        while stream.read(_CHUNK):  # the checksum comes last
            pass


def _iter_zip(path: Path) -> Generator[_Member, None, None]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            _check_method(member)
            open_member = None if member.is_dir() else partial(archive.open, member)
            yield _Member(PurePosixPath(member.filename), member.file_size, open_member)


def _read_member(open_entry: Callable[[], Any], size: int) -> Bytes:
    if not size:
        return b""
    content = map_anonymous(size)
    with open_entry() as stream:
        shutil.copyfileobj(stream, content, _CHUNK)
    if content.tell() < size:
        raise EOFError("a file is shorter than its header says")
    return content


class _ExpansionLimit:
    """The bytes that an archive may expand to."""

    def __init__(self, path: Path) -> None:
        self.max_bytes = max(_EXPANSION_FLOOR, _EXPANSION * path.stat().st_size)
        self.spent = 0

    def spend(self, size: int) -> None:
        self.spent += size
        if self.spent > self.max_bytes:
            raise DataError(
                f"it expands to more than {self.max_bytes >> 20:,} MiB, too much for its size. "
                f"If you trust it, extract it and pass the folder"
            )


class _LimitedStream:
    """A stream that counts every byte against the limit, since tarfile reads headers of any size that they claim."""

    def __init__(self, stream: Any, limit: _ExpansionLimit) -> None:
        self.stream, self.limit = stream, limit

    def read(self, size: int) -> bytes:
        chunk: bytes = self.stream.read(size)
        self.limit.spend(len(chunk))
        return chunk


def _read_start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


@contextmanager
def _report_damage() -> Iterator[None]:
    """Turn the many errors of a damaged archive into a `DataError`."""
    try:
        yield
    except DataError:
        raise
    except (
        *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
        *(EOFError, OSError, ValueError, RuntimeError),
    ) as error:
        if isinstance(error, OSError) and not (isinstance(error, gzip.BadGzipFile) or is_file_error(error)):
            raise
        raise DataError(f"the archive is truncated or damaged ({error}). Download it again") from error
